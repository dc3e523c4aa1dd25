"""Many items' top targets in a pool, maintained exactly as items enter and leave the pool."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from warmstart.ranking.cold_items.content_snapshot import ContentSnapshot
from warmstart.ranking.cold_items.target_index_cache import PoolKey
from warmstart.ranking.core.top_k import TopK
from warmstart.ranking.features.matching import Matcher, TargetIndex

# (query rows, target rows, retrieval scores) -> final scores
RescoreFunction = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


class Shortlist(NamedTuple):
    """Each query's top targets. All arrays have shape (queries, width) and are ordered by `scores`."""

    rows: np.ndarray  # int32, padded with -1
    scores: np.ndarray  # float32 retrieval scores
    final_scores: np.ndarray  # float32 reranker scores, NaN where missing; zero width without a reranker

    @staticmethod
    def empty(query_count: int, width: int, is_rescored: bool) -> "Shortlist":
        return Shortlist(
            *TopK.empty(query_count, width), np.full((query_count, width * is_rescored), np.nan, np.float32)
        )

    def select(self, indices: np.ndarray) -> "Shortlist":
        return Shortlist(*(array.take(indices, axis=0) for array in self))

    def assign(self, indices: np.ndarray | slice, other: "Shortlist") -> None:
        for array, values in zip(self, other, strict=True):
            array[indices] = values

    def get_top_k(self, size: int, hashes: np.ndarray) -> TopK:
        """Return the best `size` targets, by final score if there is a reranker. `hashes` break ties."""
        if self.final_scores.shape[1]:
            return TopK.from_candidates(self.rows, self.final_scores, size, hashes)
        return TopK(self.rows[:, :size].copy(), self.scores[:, :size].copy())


class TargetPool:
    """One domain's targets in one snapshot, and their difference from those the shortlists were built from."""

    def __init__(
        self,
        content: ContentSnapshot,
        matcher: Matcher,
        rows: np.ndarray,
        pool_key: PoolKey,
        rescore: RescoreFunction | None = None,
        allowed: np.ndarray | None = None,
    ) -> None:
        self.rows = rows
        self.rescore = rescore
        self._content = content
        self._matcher = matcher
        self._pool_key = pool_key
        self._allowed = allowed
        self._added_rows = self._removed_rows = rows[:0]

    def diff_against(self, previous_rows: np.ndarray, is_edited: np.ndarray) -> int:
        """Record the rows added and removed since `previous_rows`, and return their count. `is_edited` is by row."""
        unchanged_rows = np.intersect1d(previous_rows[~is_edited[previous_rows]], self.rows)
        self._added_rows = np.setdiff1d(self.rows, unchanged_rows)
        self._removed_rows = np.setdiff1d(previous_rows, unchanged_rows)
        return len(self._added_rows) + len(self._removed_rows)

    @cached_property
    def _added_targets(self) -> TargetIndex:
        return self._content.indexes.get_index(self._matcher, self._added_rows)

    @cached_property
    def _change_masks(self) -> np.ndarray:
        """(is_added, is_removed) by row, each with an extra last element that is read for the padding row -1."""
        masks = np.zeros((2, self._content.catalogue.size + 1), bool)
        masks[0, self._added_rows] = True
        masks[1, self._removed_rows] = True
        return masks

    def update_shortlists(self, queries: np.ndarray, shortlist: Shortlist, needs_rebuild: np.ndarray) -> np.ndarray:
        """Update the `shortlist` of `queries` in place, and return a mask of those that changed.

        Those marked in `needs_rebuild` are computed from scratch.
        """
        is_added, is_removed = self._change_masks
        dropped = is_removed[shortlist.rows] if len(self._removed_rows) else np.zeros(shortlist.rows.shape, bool)
        dropped[needs_rebuild] = True
        # Targets beyond a full shortlist are unknown, so after a removal it is refilled from the whole pool.
        has_removals = dropped.any(axis=1)
        needs_refill = needs_rebuild | (has_removals & (shortlist.rows[:, -1] >= 0))
        _compact_shortlists(shortlist, np.flatnonzero(has_removals), dropped)
        previous_rows = shortlist.rows.copy()
        if len(self.rows) and needs_refill.any():
            targets = self._content.indexes.get_index(self._matcher, self.rows, self._pool_key)
            self._merge_targets(targets, queries, shortlist, np.flatnonzero(needs_refill), previous_rows)
        if len(self._added_rows) and not needs_refill.all():
            self._merge_targets(
                self._added_targets, queries, shortlist, np.flatnonzero(~needs_refill), previous_rows[:, :0]
            )
        has_additions = (shortlist.rows != previous_rows).any(axis=1)
        if self.rescore and has_additions.any():
            indices = np.flatnonzero(has_additions)
            rows = shortlist.rows[indices]
            # Existing targets keep their order, and targets from a refill come after them.
            added = is_added[rows]
            final_scores = np.take_along_axis(shortlist.final_scores[indices], np.cumsum(~added, axis=1) - 1, axis=1)
            final_scores[added] = np.nan
            row_indices, columns = np.nonzero(np.isnan(final_scores) & (rows >= 0))
            final_scores[row_indices, columns] = self.rescore(
                queries[indices[row_indices]],
                rows[row_indices, columns],
                shortlist.scores[indices[row_indices], columns],
            )
            shortlist.final_scores[indices] = final_scores
        return has_removals | has_additions

    def _merge_targets(
        self,
        targets: TargetIndex,
        queries: np.ndarray,
        shortlist: Shortlist,
        indices: np.ndarray,
        existing_rows: np.ndarray,
    ) -> None:
        """Merge `targets` into the shortlists at `indices`, skipping each query itself and its `existing_rows`."""
        content = self._content
        top_k = TopK(shortlist.rows, shortlist.scores)
        vectors = self._matcher.encode_query(
            content.store.select(queries[indices], self._matcher.required_features, targets.key_filter)
        )
        excluded = np.column_stack([queries[indices], existing_rows[indices]])
        row_indices, columns = np.nonzero(excluded >= 0)
        selected_top_k = top_k.select_queries(indices)
        targets.update_top_k(
            vectors,
            selected_top_k,
            content.catalogue.ids.hashes,
            (row_indices, excluded[row_indices, columns]),
            self._allowed,
        )
        top_k.set_queries(indices, selected_top_k)


def _compact_shortlists(shortlist: Shortlist, indices: np.ndarray, dropped: np.ndarray) -> None:
    """Remove the `dropped` entries from the shortlists at `indices`, and pad their ends."""
    order = np.argsort(dropped[indices], axis=1, kind="stable")
    gaps = np.take_along_axis(dropped[indices], order, axis=1)
    for array, padding in zip(shortlist, (-1, -np.inf, np.nan), strict=True):
        if array.shape[1]:
            array[indices] = np.where(gaps, padding, np.take_along_axis(array[indices], order, axis=1))
