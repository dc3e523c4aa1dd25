"""Batched inputs and outputs of ranking. Items are identified by catalogue row."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from warmstart.ranking.core.sparse_rows import SparseRows, build_indptr
from warmstart.schemas.events import Profile


class ImpressionBatch(NamedTuple):
    """Impression data for a batch of users."""

    user_hashes: np.ndarray  # uint64 hashes of the user ids
    factors: SparseRows  # per user: the fatigue multiplier of each row shown since the last interaction with it

    @property
    def fatigue(self) -> SparseRows:
        """The entries of `factors` that are below 1."""
        return self.factors.with_weights(self.factors.weights * (self.factors.weights < 1))


class Histories(NamedTuple):
    """A batch of user histories in CSR layout.

    User n's entries are `[indptr[n]:indptr[n + 1]]` of the other arrays, oldest first, one per item.
    """

    indptr: np.ndarray  # int64 (users + 1,)
    rows: np.ndarray  # int32; -1 for an item that is not in the catalogue, which must be ignored
    ratings: np.ndarray  # float32; NaN for a view
    times: np.ndarray  # int64 milliseconds: time of the last view or rating
    hidden: np.ndarray  # bool: the item is excluded from this user's lists
    interaction_counts: np.ndarray  # float32: number of distinct view or rating times, from 1 to 50
    amounts: np.ndarray  # float32: sum of the view weights; a rating without views gives its own weight
    first_times: np.ndarray  # int64 milliseconds: time of the first view or rating
    profiles: Sequence[Profile | None] | None = None  # per user; None if no user in the batch has a profile
    impressions: ImpressionBatch | None = None  # None on a site without impressions
    types: np.ndarray | None = None  # a TYPE_SUMMARY per entry; None on a site without an objective

    @property
    def columns(self) -> tuple[np.ndarray, ...]:
        """The arrays that have one element per entry, except `types`."""
        return self[1:-3]

    @staticmethod
    def from_single_interactions(
        indptr: np.ndarray, rows: np.ndarray, ratings: np.ndarray, times: np.ndarray, hidden: np.ndarray
    ) -> "Histories":
        """Return histories in which every entry is one interaction of weight 1."""
        ones = np.ones(len(rows), np.float32)
        return Histories(indptr, rows, ratings, times, hidden, ones, ones, times)

    def filter_entries(self, mask: np.ndarray) -> "Histories":
        """Return the same users with only the entries where the boolean `mask` is true."""
        entries = np.flatnonzero(mask)
        return self._take_entries(np.searchsorted(entries, self.indptr), entries)

    def select_users(self, user_indices: np.ndarray) -> "Histories":
        """Return the histories of the users at `user_indices`, which must be sorted and unique."""
        if len(user_indices) == len(self.indptr) - 1:
            return self
        starts = self.indptr[user_indices]
        sizes = self.indptr[user_indices + 1] - self.indptr[user_indices]
        indptr = build_indptr(sizes)
        entries = np.arange(indptr[-1]) + np.repeat(starts - indptr[:-1], sizes)
        profiles = self.profiles and [self.profiles[index] for index in user_indices.tolist()]
        impressions = self.impressions and ImpressionBatch(
            self.impressions.user_hashes[user_indices], self.impressions.factors.select_rows(user_indices)
        )
        return self._take_entries(indptr, entries)._replace(profiles=profiles, impressions=impressions)

    def _take_entries(self, indptr: np.ndarray, entries: np.ndarray) -> "Histories":
        columns = (np.take(column, entries) for column in self.columns)
        types = None if self.types is None else np.take(self.types, entries)
        return Histories._make([indptr, *columns, self.profiles, self.impressions, types])


EMPTY_BATCH = Histories.from_single_interactions(
    np.zeros(1, np.int64), *(np.empty(0, dtype) for dtype in ("i4", "f4", "i8", "?"))
)
EMPTY_HISTORY = EMPTY_BATCH._replace(indptr=np.zeros(2, np.int64))  # one user with no entries


class RankedLists(NamedTuple):
    """Ranked item rows, best first along the last axis and padded with -1.

    The shape is (users, domains, size) for users' lists and (lists, size) otherwise.
    """

    items: np.ndarray  # int32
    scores: np.ndarray  # float32, finite; aligned with `items`
    new: np.ndarray  # int32: the list of new items

    @staticmethod
    def empty(*shape: int) -> "RankedLists":
        return RankedLists(np.full(shape, -1, np.int32), np.zeros(shape, np.float32), np.full(shape, -1, np.int32))

    @staticmethod
    def from_items(items: np.ndarray, scores: np.ndarray) -> "RankedLists":
        """Return `items` and `scores` with empty lists of new items."""
        return RankedLists(items, scores, np.full_like(items, -1))


def prepend_items(items: np.ndarray, scores: np.ndarray, prefix: np.ndarray, prefix_scores: np.ndarray) -> None:
    """Prepend the padded lists `prefix` to `items` in place, dropping duplicates and keeping the length.

    Where a prefix fills only part of a list, `scores` are capped so that they never increase.
    """
    is_full = prefix[..., -1] >= 0
    items[is_full] = prefix[is_full]
    scores[is_full] = prefix_scores[is_full]
    is_partial = (prefix[..., 0] >= 0) & ~is_full
    if not is_partial.any():
        return
    head = prefix[is_partial]
    tail = items[is_partial]
    list_offsets = np.arange(len(head))[:, None] << 32
    is_duplicate = np.isin(list_offsets + tail, (list_offsets + head)[head >= 0])
    order = np.argsort(np.hstack([head < 0, is_duplicate]), kind="stable")[:, : items.shape[-1]]
    items[is_partial] = np.take_along_axis(np.hstack([head, tail]), order, axis=1)
    merged_scores = np.take_along_axis(np.hstack([prefix_scores[is_partial], scores[is_partial]]), order, axis=1)
    scores[is_partial] = np.where(items[is_partial] >= 0, np.minimum.accumulate(merged_scores, axis=1), 0)
