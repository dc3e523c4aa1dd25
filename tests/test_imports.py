"""Imports go one way: a package may import from later layers, and never from its own layer or an earlier one."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Packages that are joined by "+" count as one, and may import each other.
LAYERS = {
    "warmstart": ["cli+demo+library", "worker offline", "ranking store", "schemas", "common"],
    "warmstart.ranking": [
        "related",
        "policy",
        "users",
        "live cold_items impressions",
        "features objective",
        "model",
        "core",
    ],
    "warmstart.store": ["impressions", "users catalogue", "coordination history", "redis"],
    "warmstart.offline": ["evaluation", "training input", "data"],
    "warmstart.offline.training": ["blend cold_items", "content objective", "collaborative"],
    "warmstart.worker": [
        "api",
        "ingest refresh",
        "erasure maintenance",
        "recovery",
        "lists kafka",
        "snapshot sources",
        "impressions",
    ],
}


def find_imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def find_violations(root, parent, layers):
    positions = {
        f"{parent}.{name}": (depth, component)
        for depth, layer in enumerate(layers)
        for component in layer.split()
        for name in component.split("+")
    }
    return [
        f"{path.relative_to(root)} imports {module}"
        for package, (depth, component) in positions.items()
        for path in root.joinpath(*package.split(".")).rglob("*.py")
        for module in find_imports(path)
        for target, (target_depth, target_component) in positions.items()
        if target_component != component and target_depth <= depth and f"{module}.".startswith(f"{target}.")
    ]


@pytest.mark.parametrize("parent", LAYERS)
def test_imports_go_one_way(parent):
    assert find_violations(ROOT, parent, LAYERS[parent]) == []


@pytest.mark.parametrize("parent", LAYERS)
def test_every_subpackage_has_a_layer(parent):
    subpackages = {path.parent.name for path in ROOT.joinpath(*parent.split(".")).glob("*/__init__.py")}
    assert subpackages == set(" ".join(LAYERS[parent]).replace("+", " ").split())


def test_import_from_an_earlier_layer_is_reported(tmp_path):
    package = tmp_path / "app" / "low"
    package.mkdir(parents=True)
    (package / "module.py").write_text("def import_lazily():\n    from app.high import value\n")
    assert find_violations(tmp_path, "app", ["high", "low"]) == ["app/low/module.py imports app.high.value"]
