"""The wheel installs one import name, which works beside a user's modules that are named like our directories."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
DIRECTORIES = ["offline", "ranking", "schemas", "store", "worker"]
PROGRAM = """
import importlib, pkgutil, sys

sys.path.insert(1, sys.argv[1])  # after the working directory, as site-packages is
import warmstart

assert warmstart.__file__.startswith(sys.argv[1]), warmstart.__file__
for module in pkgutil.walk_packages(warmstart.__path__, "warmstart."):
    if module.name != "warmstart.__main__":
        assert importlib.import_module(module.name).__file__.startswith(sys.argv[1])
assert callable(warmstart.load)
print(*(importlib.import_module(name).OWNER for name in sys.argv[2:]))
"""


@pytest.fixture(scope="module")
def installation(tmp_path_factory):
    """A directory that holds the unpacked wheel."""
    source = tmp_path_factory.mktemp("source")
    for name in [*DIRECTORIES, "warmstart"]:
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ["pyproject.toml", "README.md"]:
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True)
    directory = tmp_path_factory.mktemp("installation")
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(directory)
    return directory


def test_wheel_has_one_import_name_and_the_data_files(installation):
    assert [path.name for path in installation.iterdir() if path.suffix != ".dist-info"] == ["warmstart"]
    data_files = [*ROOT.glob("worker/api/console/*"), *ROOT.glob("schemas/*.json")]
    assert data_files
    assert [path for path in data_files if not (installation / "warmstart" / path.relative_to(ROOT)).is_file()] == []
    assert (installation / "warmstart" / "py.typed").is_file()


def test_every_module_imports_beside_user_modules_of_the_same_names(installation, tmp_path):
    for name in DIRECTORIES:
        (tmp_path / f"{name}.py").write_text("OWNER = 'user'\n")
    output = subprocess.check_output([sys.executable, "-c", PROGRAM, installation, *DIRECTORIES], cwd=tmp_path)
    assert output.split() == [b"user"] * len(DIRECTORIES)
