"""Warmstart's Python API, which needs no server: `train`, `load` and `evaluate`.

The command line is in `warmstart.cli.main`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from warmstart.common.errors import UserError

__version__ = "0.3.0"
__all__ = ["Recommender", "Report", "UserError", "evaluate", "load", "train"]

if TYPE_CHECKING:
    from warmstart.library.recommender import Recommender, load
    from warmstart.library.training import Report, evaluate, train
else:
    # Import lazily: every command imports this package, and the numerical libraries are slow to load.
    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'warmstart' has no attribute {name!r}")
        module = "recommender" if name in ("Recommender", "load") else "training"
        return getattr(import_module(f"warmstart.library.{module}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
