"""The value of each event type: the probability that a conversion of the same item follows it."""

import re
from collections.abc import Mapping, Sequence
from typing import Protocol, Self, TypeVar

import numpy as np

from warmstart.ranking.model.catalogue import Catalogue
from warmstart.ranking.model.parts import ObjectiveModel
from warmstart.schemas.objective import OBJECTIVE_INDEX

_BROWSING_PATTERN = re.compile("^$|view|click|open|visit|detail|search|seen", re.IGNORECASE)
_DEFAULT_BROWSING_VALUE = 0.03
_DEFAULT_VALUE = 0.15
_VALUE_STEP = 2.0**-12  # values are multiples of this, so that their sums do not depend on the order of users


class TypedEntries(Protocol):
    """`Histories`, or the ratings of a dataset."""

    @property
    def amounts(self) -> np.ndarray: ...

    @property
    def types(self) -> np.ndarray | None: ...

    def _replace(self, *, amounts: np.ndarray) -> Self: ...


Entries = TypeVar("Entries", bound=TypedEntries)


def get_default_value(type_name: str) -> float:
    """Return the value of a type that no data describes. Untyped events and names like "view" get a lower one."""
    return _DEFAULT_BROWSING_VALUE if _BROWSING_PATTERN.search(type_name) else _DEFAULT_VALUE


def select_trained_objective(type_names: tuple[str, ...], trained: ObjectiveModel | None) -> ObjectiveModel:
    """Return `trained` if it has the objective of `type_names`, and otherwise an empty model."""
    return trained if trained and type_names[:1] == (trained.name,) else ObjectiveModel("", {})


class TypeValues:
    """Values of history entries. `type_names` is from `get_type_names`; a name not in `learned` gets its default."""

    def __init__(self, type_names: Sequence[str], learned: Mapping[str, float]) -> None:
        values = np.array([learned.get(name, get_default_value(name)) for name in type_names])
        self._values = np.maximum(np.rint(values / _VALUE_STEP), 1).astype(np.float32) * np.float32(_VALUE_STEP)

    @staticmethod
    def from_catalogue(catalogue: Catalogue) -> "TypeValues":
        trained = select_trained_objective(catalogue.type_names, catalogue.model.objective)
        return TypeValues(catalogue.type_names, trained.type_values)

    def get_pending_values(self, summaries: np.ndarray) -> np.ndarray:
        """Return float32 per summary: the highest value of a type since the newest conversion, or 0."""
        values = np.zeros(len(summaries), np.float32)
        for type_index in range(OBJECTIVE_INDEX + 1, len(self._values)):
            has_type = (summaries["pending_types"] & 1 << type_index) != 0
            np.maximum(values, has_type * self._values[type_index], out=values)
        return values

    def get_entry_values(self, summaries: np.ndarray) -> np.ndarray:
        """Return float32 per summary: 1 if it has a conversion, and otherwise its pending value."""
        return np.maximum(self.get_pending_values(summaries), summaries["conversion_count"] > 0)

    def scale_amounts(self, entries: Entries) -> Entries:
        """Return `entries` with each amount multiplied by the entry's squared value, which sets its strength."""
        if entries.types is None:
            return entries
        return entries._replace(amounts=entries.amounts * np.square(self.get_entry_values(entries.types)))
