"""The decorator for compiled kernels, with a disk cache that is keyed on every source file that a kernel can use.

numba keys its cache on the kernel's own file, although the machine code also holds the constants and kernels that the
file imports. After a change to one of those, numba alone would load outdated code.
"""

import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from numba import njit  # noqa: TID251
from numba.core.caching import CompileResultCacheImpl, FunctionCache

_PACKAGE_PARENT = Path(__file__).parents[2]
_PACKAGE_IMPORT = re.compile(r"^from (warmstart[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that compiles a function with `numba.njit(nogil=True, **options)` and caches the result.

    If no cache directory is writable, each process compiles the function at its first call.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        dispatcher = njit(nogil=True, **options)(function)
        with suppress(RuntimeError):  # numba found no writable directory
            dispatcher._cache = _KernelCache(function)
        return dispatcher

    return decorate


class _SourceKeyedFiles(CompileResultCacheImpl):
    """Puts the digest of the sources in the cache's file names, so that another version's files are never opened."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._digest = _compute_source_digest(function.__module__)
        super().__init__(function)

    def get_filename_base(self, fullname: str, abiflags: str) -> str:
        return super().get_filename_base(f"{fullname}-{self._digest}", abiflags)


class _KernelCache(FunctionCache):
    _impl_class = _SourceKeyedFiles

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):  # a full disk costs only a compilation at the next start
            super().save_overload(sig, data)


@cache
def _compute_source_digest(module_name: str) -> str:
    """Return a digest of the source of `module_name` and of each Warmstart module that it imports, at any depth."""
    sources: dict[str, str] = {}
    pending = [module_name]
    while pending:
        name = pending.pop()
        if name in sources:
            continue
        sources[name] = _read_source(name)
        for parent, imported_names in _PACKAGE_IMPORT.findall(sources[name]):
            pending.append(parent)
            pending.extend(f"{parent}.{child}" for child in re.findall(r"\w+", imported_names))
    return hashlib.sha256("\0".join(sources[name] for name in sorted(sources)).encode()).hexdigest()[:16]


@cache
def _read_source(module_name: str) -> str:
    """Return the source of `module_name`, or an empty string if it names a package or a member of a module."""
    path = _PACKAGE_PARENT.joinpath(*module_name.split(".")).with_suffix(".py")
    return path.read_text("utf-8") if path.is_file() else ""
