"""Exploration: a new item is explored until 60 users were shown it, or 300 while it converts above average.

An item matches a user if it is more similar to the user's likes than 80% of the catalogue. A list gets the
best matching item that the user has not been shown and that a hash of both ids samples.
"""

from typing import NamedTuple

import numpy as np

from warmstart.ranking.cold_items.content_profiles import build_profiles, select_recent_likes
from warmstart.ranking.core.batches import Histories
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.model.feedback import LIKE, FeedbackLabeller
from warmstart.ranking.ranker import Ranker

TARGET_AUDIENCE_SIZE = 60
_MAX_AUDIENCE_SIZE = 300
_EXTENSION_THRESHOLD = 1.1  # exploration is extended while the item's conversion factor exceeds this
EXPLORATION_POSITION = 3  # 0-based
_MIN_USERS = 10  # with fewer users with impressions, the site is only testing the event and exploration could never end
_MAX_EXPLORED_ITEMS = 500  # newest first
_REFERENCE_SAMPLE_SIZE = 100  # items sampled to represent the catalogue
_MATCH_FRACTION = 0.2  # an item matches a user if it scores in this top fraction of that sample
# Stored lists lag behind the end of exploration, so the hash samples about this many users, and at most half.
_SAMPLED_USERS = 32 * TARGET_AUDIENCE_SIZE
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class ExplorationScores(NamedTuple):
    rows: np.ndarray  # int32 rows of the explored items
    scores: np.ndarray  # float32 (users, explored items); -inf where the user must not get the item

    def select_best(self, users: np.ndarray, allowed: np.ndarray) -> np.ndarray:
        """Return the best row for each of `users`, or -1. `allowed` is a mask parallel to `self.rows`."""
        scores = np.where(allowed, self.scores[users], -np.inf)
        return np.where(scores.max(axis=1) > -np.inf, self.rows[scores.argmax(axis=1)], np.int32(-1))


class Exploration:
    """The items under exploration in one snapshot."""

    def __init__(self, ranker: Ranker, rows: np.ndarray, user_count: int) -> None:
        catalogue = ranker.catalogue
        content = ranker.content
        listed_rows = np.flatnonzero(catalogue.listed)
        sample_size = min(_REFERENCE_SAMPLE_SIZE, len(listed_rows))
        reference_rows = listed_rows[np.argpartition(catalogue.ids.hashes[listed_rows], sample_size - 1)[:sample_size]]
        self._content = content
        self._rows = rows
        self._profile_encoder = content.content_model.similarity_profile_encoder
        self._targets = content.indexes.get_index(
            self._profile_encoder, np.append(rows, np.sort(reference_rows)), (-1, "exploration")
        )
        self._hash_threshold = np.uint64(1 << 64 - max((user_count // _SAMPLED_USERS).bit_length(), 1))

    @staticmethod
    def from_ranker(ranker: Ranker) -> "Exploration | None":
        """Return the exploration for the snapshot of `ranker`, or None if no item is being explored."""
        catalogue = ranker.catalogue
        signals = ranker.impressions
        if not signals or signals.user_count < _MIN_USERS:
            return None
        rows = np.flatnonzero(catalogue.is_new).astype(np.int32)
        audience_sizes, factors = (
            values.take(rows, mode="clip") for values in (signals.audience_sizes, signals.factors)
        )
        rows = rows[
            (rows >= len(signals.audience_sizes))
            | (audience_sizes < np.where(factors > _EXTENSION_THRESHOLD, _MAX_AUDIENCE_SIZE, TARGET_AUDIENCE_SIZE))
        ]
        rows = rows[np.lexsort((catalogue.ids.hashes[rows], -catalogue.new_since[rows]))][:_MAX_EXPLORED_ITEMS]
        return Exploration(ranker, rows, signals.user_count) if len(rows) else None

    def score_users(self, histories: Histories) -> ExplorationScores:
        """Score the explored items for each of `histories`, which must have impressions attached."""
        catalogue = self._content.catalogue
        histories = catalogue.groups.merge_histories(histories)
        assert histories.impressions
        entries = SparseRows(histories.indptr, histories.rows, histories.ratings)
        likes = select_recent_likes(
            entries.with_weights(FeedbackLabeller.from_catalogue(catalogue).label_histories(histories) == LIKE),
            self._profile_encoder.max_likes,
        )
        all_scores = self._targets.compute_scores(build_profiles(self._profile_encoder, self._content.store, likes))
        scores, reference_scores = np.split(all_scores, [len(self._rows)], axis=1)
        quantile_index = int(reference_scores.shape[1] * (1 - _MATCH_FRACTION))
        min_scores = np.partition(reference_scores, quantile_index)[:, quantile_index, None]
        is_match = (scores >= min_scores) & (scores > reference_scores.min(axis=1)[:, None])
        pair_hashes = (histories.impressions.user_hashes[:, None] ^ catalogue.ids.hashes[self._rows]) * _HASH_MULTIPLIER
        is_match &= pair_hashes < self._hash_threshold
        order = np.argsort(self._rows)
        for encountered in (entries, histories.impressions.factors):
            indices = order[np.searchsorted(self._rows, encountered.keys, sorter=order).clip(max=len(order) - 1)]
            is_explored = self._rows[indices] == encountered.keys
            is_match[encountered.row_indices[is_explored], indices[is_explored]] = False
        return ExplorationScores(self._rows, np.where(is_match, scores, np.float32(-np.inf)))
