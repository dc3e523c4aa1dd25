"""The interface of a ranker of users' lists."""

from collections.abc import Sequence
from typing import Protocol, Self

import numpy as np

from warmstart.ranking.cold_items.content_snapshot import ContentSnapshot
from warmstart.ranking.core.batches import Histories, RankedLists
from warmstart.ranking.core.reasons import Reason
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.live.signals import LiveSignals
from warmstart.ranking.model.eligible import EligibleItems


class UserRanker(Protocol):
    """An immutable snapshot. `feedback` labels each entry of the histories, and `size` is the length of a list."""

    def with_updates(self, content: ContentSnapshot, live: LiveSignals) -> Self:
        """Return the snapshot for a later catalogue of the same model, or for later live signals."""
        ...

    def rank(
        self,
        histories: Histories,
        feedback: np.ndarray,
        eligible: EligibleItems,
        size: int,
        user_ids: Sequence[str] | None,
    ) -> RankedLists:
        """Return lists of shape (users, domains, size), best first, as full as the eligible items allow."""
        ...

    def score(
        self, histories: Histories, feedback: np.ndarray, eligible: EligibleItems, candidates: SparseRows, size: int
    ) -> np.ndarray:
        """Return a positive float32 score per entry of `candidates`, which has a row per user. Higher is better."""
        ...

    def compute_affinities(
        self, histories: Histories, feedback: np.ndarray, eligible: EligibleItems, rows: np.ndarray
    ) -> np.ndarray:
        """Return, per user, the total that all links from the history add to the scores of `rows`."""
        ...

    def explain(
        self, history: Histories, feedback: np.ndarray, eligible: EligibleItems, rows: np.ndarray, size: int
    ) -> list[Reason]:
        """Return the breakdown of the score of each of `rows` in one user's `items` list, before any boost."""
        ...

    def explain_new(
        self, history: Histories, feedback: np.ndarray, eligible: EligibleItems, rows: np.ndarray, size: int
    ) -> list[Reason]:
        """Return the breakdown of the score of each of `rows` in one user's `new` list."""
        ...
