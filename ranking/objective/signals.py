"""The objective's part of a ranking snapshot: type values, conversion factors and complements, trained plus live."""

from copy import copy
from typing import Self

import numpy as np

from warmstart.ranking.core.batches import Histories
from warmstart.ranking.model.catalogue import Catalogue
from warmstart.ranking.model.eligible import EligibleItems
from warmstart.ranking.model.parts import BasketCounts, ObjectiveModel
from warmstart.ranking.objective.complements import NO_BASKETS, Complements, extract_live_baskets
from warmstart.ranking.objective.conversions import (
    add_conversion_counts,
    compute_conversion_factors,
    count_conversions,
)
from warmstart.ranking.objective.type_values import TypeValues, select_trained_objective


class ObjectiveSignals:
    """An immutable snapshot, for histories whose types are indices into `type_names`."""

    def __init__(
        self,
        type_names: tuple[str, ...],
        trained: ObjectiveModel | None,
        learned_until: int,
        baskets: BasketCounts | None = None,
    ) -> None:
        self.complements = Complements(baskets or BasketCounts(), NO_BASKETS)
        self._trained = select_trained_objective(type_names, trained)
        self._learned_until = learned_until
        self.type_values = TypeValues(type_names, self._trained.type_values)
        self._trained_factors = compute_conversion_factors(self._trained.counts)
        self._factors = self._trained_factors  # by row; later rows have a factor of 1

    @staticmethod
    def from_catalogue(catalogue: Catalogue) -> "ObjectiveSignals":
        model = catalogue.model
        return ObjectiveSignals(catalogue.type_names, model.objective, model.description.learned_until, model.baskets)

    def with_activity(self, activity: Histories, feedback: np.ndarray, item_count: int) -> Self:
        """Return signals from the trained counts and `activity`, whose entries `feedback` labels."""
        updated = copy(self)
        updated._factors = self._trained_factors
        if activity.types is not None:
            live_counts = count_conversions(activity, feedback, self.type_values, item_count, self._learned_until)
            updated._factors = compute_conversion_factors(add_conversion_counts(live_counts, self._trained.counts))
        return updated

    def with_baskets(self, activity: Histories, feedback: np.ndarray) -> Self:
        """Return signals whose complements count the trained baskets and those of `activity`."""
        updated = copy(self)
        updated.complements = self.complements.with_baskets(
            extract_live_baskets(activity, feedback, self._learned_until)
        )
        return updated

    def get_factors(self, rows: np.ndarray) -> np.ndarray:
        """Return the float32 conversion factor of each of `rows`."""
        return np.append(self._factors, np.float32(1)).take(rows, mode="clip")

    def apply_factors(self, eligible: EligibleItems) -> EligibleItems:
        """Return `eligible` with each item's scores multiplied by its conversion factor."""
        if not len(self._factors):
            return eligible
        return eligible.with_scaled_scores(self.get_factors(np.arange(len(eligible.domain))))


NO_OBJECTIVE = ObjectiveSignals((), None, 0)
