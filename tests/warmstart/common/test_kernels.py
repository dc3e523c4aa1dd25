"""The kernel cache, in processes that import a copy of the decorator from a small package."""

import os
import shutil
import subprocess
import sys

import pytest

from warmstart.common import kernels

SOURCES = {
    "__init__.py": "",
    "limits.py": "FACTOR = 2\n",
    "unrelated.py": "",
    "inner.py": """
from warmstart import limits
from warmstart.common.kernels import kernel

@kernel()
def scale(value):
    return value * limits.FACTOR
""",
    "outer.py": """
from warmstart.common.kernels import kernel
from warmstart.inner import (
    scale,
)

@kernel()
def scale_and_increment(value):
    return scale(value) + 1
""",
}
PROGRAM = "from warmstart.outer import scale_and_increment as f; print(f(10), sum(f.stats.cache_hits.values()))"


@pytest.fixture
def package(tmp_path):
    directory = tmp_path / "warmstart"
    (directory / "common").mkdir(parents=True)
    shutil.copy(kernels.__file__, directory / "common")
    for name, source in SOURCES.items():
        (directory / name).write_text(source)
    return directory


def run_kernel(package, **variables):
    """Return the kernel's result and its number of cache hits, from a new process."""
    environment = os.environ | {"NUMBA_CACHE_DIR": "", "NUMBA_CACHE_LOCATOR_CLASSES": ""} | variables
    output = subprocess.check_output([sys.executable, "-B", "-c", PROGRAM], cwd=package.parent, env=environment)
    return tuple(map(int, output.split()))


def test_kernel_is_recompiled_only_when_an_imported_source_changes(package):
    assert run_kernel(package) == (21, 0)
    (package / "unrelated.py").write_text("VALUE = 1\n")
    assert run_kernel(package) == (21, 1)
    (package / "limits.py").write_text("FACTOR = 3\n")
    assert run_kernel(package) == (31, 0)


def test_kernel_runs_without_a_writable_cache_directory(package):
    blocker = package / "__pycache__"
    blocker.touch()  # a file in place of a directory stops root too
    assert run_kernel(package, HOME=str(blocker), XDG_CACHE_HOME=str(blocker), NUMBA_CACHE_DIR=str(blocker)) == (21, 0)
    assert not list(package.parent.rglob("*.nbi"))
