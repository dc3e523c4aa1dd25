"""Scores of items that are bought together, from the model's baskets and the stream's.

    score = ((users with both - 1) / (the query's users + 5) / (the item's users + 5) ^ 0.25) ^ 1.5

Users count once, however many baskets they have. A pair scores 0 if chance would give it more users.
"""

import numpy as np

from warmstart.ranking.core.batches import Histories
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.core.type_summary import get_basket_keys
from warmstart.ranking.model.feedback import LIKE
from warmstart.ranking.model.parts import BasketCounts
from warmstart.ranking.objective.baskets import Baskets, build_baskets, count_pair_users, get_repeated_time_mask

_USER_SMOOTHING = 5


def extract_live_baskets(activity: Histories, feedback: np.ndarray, after_ms: int) -> Baskets:
    """Return the baskets of `activity` that are later than `after_ms`. An entry is only in its newest basket."""
    if activity.types is None:
        entries = np.flatnonzero(get_repeated_time_mask(activity.times))
        entries = entries[(feedback[entries] == LIKE) & (activity.times[entries] > after_ms)]
        keys = get_basket_keys(activity.times[entries], None)
    else:
        entries = np.flatnonzero((feedback == LIKE) & (activity.types["converted_at"] > after_ms))
        keys = activity.types["basket"][entries]
    return build_baskets(np.searchsorted(activity.indptr, entries, "right"), activity.rows[entries], keys)


class Complements:
    """An immutable view of the `trained` counts plus those of `baskets`."""

    def __init__(self, trained: BasketCounts, baskets: Baskets) -> None:
        self.trained = trained
        self._baskets = baskets
        self._user_count = trained.user_count + baskets.count_users()
        live_users = baskets.count_item_users()
        self._item_users = np.zeros(max(len(trained.item_users), len(live_users)))
        self._item_users[: len(trained.item_users)] = trained.item_users
        self._item_users[: len(live_users)] += live_users

    def with_baskets(self, baskets: Baskets) -> "Complements":
        """Return a view of the same trained counts with `baskets` in place of this one's."""
        return Complements(self.trained, baskets) if len(baskets.users) or len(self._baskets.users) else self

    def get_live_affected_rows(self) -> np.ndarray:
        """Return the int32 rows whose scores may differ from those of the trained counts alone."""
        return np.flatnonzero(self._item_users > 1 if len(self._baskets.users) else ()).astype(np.int32)

    def count_users(self, rows: np.ndarray) -> SparseRows:
        """Return, for each of `rows`, the items with enough users who bought both together, and those counts."""
        return count_pair_users(rows, self._baskets, self.trained.pair_users, len(self._item_users))

    def score_counts(self, rows: np.ndarray, counts: SparseRows) -> np.ndarray:
        """Return the float32 score of each entry of `counts`, which is `count_users(rows)`."""
        query_users = self._item_users[np.repeat(rows, counts.sizes)]
        item_users = self._item_users[counts.keys]
        ratios = (counts.weights - 1) / (query_users + _USER_SMOOTHING) / np.sqrt(np.sqrt(item_users + _USER_SMOOTHING))
        is_associated = counts.weights * np.float64(self._user_count) >= query_users * item_users
        return (ratios * np.sqrt(ratios) * is_associated).astype(np.float32)

    def get_links(self, rows: np.ndarray) -> SparseRows:
        """Return the complements of each of `rows`, with their scores, in no particular order."""
        counts = self.count_users(rows)
        return counts.with_weights(self.score_counts(rows, counts))


NO_BASKETS = build_baskets(np.empty(0, np.int64), np.empty(0, np.int32), np.empty(0, np.uint64))
