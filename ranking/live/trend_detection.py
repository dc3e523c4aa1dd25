"""Detection of items that started trending since the live signals were built, without rebuilding them.

An item is trending once its new likes reach 10 + 3 * (the likes its popularity predicts) + 0.1 * (its
recent likes). The last term makes an item that keeps trending trigger at increasing intervals.
"""

import numpy as np

from warmstart.ranking.core.batches import Histories
from warmstart.ranking.model.catalogue import Catalogue
from warmstart.ranking.model.feedback import LIKE, FeedbackLabeller
from warmstart.ranking.model.parts import PRIOR_LIKES, Popularity

_MIN_LIKES = 10
_EXPECTED_LIKES_FACTOR = 3
_RECENT_LIKES_FACTOR = 0.1
_MAX_ENTRIES = 500_000
# Items are stored by id hash, so that an unknown item counts once it is in the catalogue.
_ENTRY_DTYPE = np.dtype([("pair", "u8"), ("item", "u8"), ("rating", "f4")])


class UncountedLikes:
    """Entries that the live signals do not include yet. A user counts once per item, however often added."""

    def __init__(self) -> None:
        self._entries = np.empty(0, _ENTRY_DTYPE)

    def add(
        self, user_hashes: np.ndarray, histories: Histories, item_hashes: np.ndarray, counted_until: np.ndarray
    ) -> None:
        """Record the entries of `histories` whose first interaction is later than the user's `counted_until`.

        `user_hashes` and `counted_until` are per user; `item_hashes` is per entry.
        """
        user_indices = np.repeat(np.arange(len(user_hashes)), np.diff(histories.indptr))
        uncounted = np.flatnonzero(histories.first_times > counted_until[user_indices])
        added = np.rec.fromarrays(
            [
                user_hashes[user_indices[uncounted]] - item_hashes[uncounted],
                item_hashes[uncounted],
                histories.ratings[uncounted],
            ],
            _ENTRY_DTYPE,
        )
        self._entries = np.concatenate([self._entries, added])[-_MAX_ENTRIES:]

    def find_trending_rows(self, catalogue: Catalogue, counts: Popularity) -> np.ndarray:
        """Return the rows of listed items that are trending relative to `counts`.

        The last column of `counts` applies to all later rows.
        """
        self._entries = entries = self._entries[np.unique(self._entries["pair"], return_index=True)[1]]
        rows = catalogue.groups.get_primary_rows(catalogue.ids.find_hashes(entries["item"].copy()))
        feedback = FeedbackLabeller.from_catalogue(catalogue).label_ratings(rows, entries["rating"].copy())
        liked_rows = rows[feedback == LIKE]
        rows, likes = np.unique(liked_rows, return_counts=True)
        expected_likes = len(liked_rows) * counts.likes.take(rows, mode="clip") / (counts.likes.sum() + PRIOR_LIKES)
        thresholds = (
            _MIN_LIKES
            + _EXPECTED_LIKES_FACTOR * expected_likes
            + _RECENT_LIKES_FACTOR * counts.recent[0].take(rows, mode="clip")
        )
        return rows[(likes >= thresholds) & catalogue.listed[rows]]
