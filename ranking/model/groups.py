"""Groups of variants. A group is ranked as one item, under its primary row.

Training moves every event to the primary row, and `merge_histories` does so for a history. The policy stage
then replaces the primary row in a list by the variant to show.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from warmstart.common.packed_strings import PackedStrings
from warmstart.ranking.core.batches import Histories
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.model.parts import Popularity
from warmstart.schemas.events import Item
from warmstart.schemas.times import NEVER

# How a column of `Histories` is reduced over one user's variants. Any other column has the latest entry's value.
_COLUMN_REDUCERS: dict[str, np.ufunc] = {
    "ratings": np.fmin,  # so that a dislike of one variant hides all
    "hidden": np.logical_or,
    "interaction_counts": np.add,
    "amounts": np.add,
    "first_times": np.minimum,
}


def compute_group_keys(items: Sequence[Item]) -> np.ndarray:
    """Return uint64 by item: a hash of its domain and `group_id`, or 0 if it has no group."""
    indices = [index for index, item in enumerate(items) if item.group_id]
    keys = np.zeros(len(items), np.uint64)
    if indices:
        names = [f"{items[index].domain} {items[index].group_id}".encode() for index in indices]
        keys[indices] = PackedStrings.from_list(names).compute_hashes() | np.uint64(1)
    return keys


def select_primary_rows(rows: np.ndarray, keys: np.ndarray, counts: np.ndarray, tie_keys: np.ndarray) -> np.ndarray:
    """Return, for each of `rows`, the row of the same key with the highest count, then the lowest tie key."""
    order = np.lexsort((tie_keys, -counts, keys))
    return rows[order[np.searchsorted(keys[order], keys)]]


class ItemGroups(NamedTuple):
    """Both arrays are by row. They are empty if no item has a group, and then no method has any effect."""

    keys: np.ndarray = np.empty(0, np.uint64)  # as from `compute_group_keys`
    primary_rows: np.ndarray = np.empty(0, np.int32)  # an item without a group is its own primary

    @property
    def is_empty(self) -> bool:
        return not len(self.keys)

    def with_keys(self, rows: np.ndarray, keys: np.ndarray, trained: Popularity, hashes: np.ndarray) -> "ItemGroups":
        """Return the groups after `rows` got `keys`. `hashes` has the id hash of every row of the catalogue.

        The primary is the variant with the most `trained` events. Among equals, trained rows come first, in
        order, and then streamed rows by hash.
        """
        if self.is_empty and not keys.any():
            return self
        all_keys = np.pad(self.keys, (0, len(hashes) - len(self.keys)))
        is_changed = all_keys[rows] != keys
        changed_keys = np.append(all_keys[rows], keys)[np.tile(is_changed, 2)]
        all_keys[rows] = keys
        if not all_keys.any():
            return ItemGroups()
        primary_rows = np.append(self.primary_rows, np.arange(len(self.keys), len(hashes), dtype=np.int32))
        primary_rows[rows[is_changed]] = rows[is_changed]
        members = np.flatnonzero(np.isin(all_keys, changed_keys[changed_keys != 0]))
        trained_members = members[members < len(trained.likes)]
        counts = np.full(len(members), -1.0)
        counts[: len(trained_members)] = trained.likes[trained_members] + trained.ratings[trained_members]
        tie_keys = np.where(counts < 0, hashes[members], members.astype(np.uint64))
        primary_rows[members] = select_primary_rows(members, all_keys[members], counts, tie_keys)
        return ItemGroups(all_keys, primary_rows)

    def get_primary_row(self, row: int) -> int:
        return row if self.is_empty else int(self.primary_rows[row])

    def get_primary_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the primary of each of `rows`, which may have any shape and hold -1."""
        return rows if self.is_empty else np.where(rows >= 0, self.primary_rows[rows], np.int32(-1))

    def mark_primaries(self, mask: np.ndarray) -> np.ndarray:
        """Return bool by row: whether it is the primary of a row in `mask`."""
        if self.is_empty:
            return mask
        is_marked = np.zeros(len(mask), bool)
        is_marked[self.primary_rows[mask]] = True
        return is_marked

    def broadcast(self, values: np.ndarray) -> np.ndarray:
        """Return, by row, the value of its primary in `values`."""
        return values if self.is_empty else values[self.primary_rows]

    def reduce_rows(self, reducer: np.ufunc, values: np.ndarray, identity: float) -> np.ndarray:
        """Return `values`, whose last axis is by row, reduced into the primary rows. Other rows get `identity`.

        That axis may lack the streamed rows, since the primary of a trained row is always a trained row.
        """
        if self.is_empty:
            return values
        reduced = np.full(values.shape, identity, values.dtype)
        for output, series in zip(np.atleast_2d(reduced), np.atleast_2d(values), strict=True):
            reducer.at(output, self.primary_rows[: len(series)], series)
        return reduced

    def merge_counts(self, trained: Popularity) -> Popularity:
        """Return the `trained` counts with those of each group on its primary row."""
        if self.is_empty:
            return trained
        sums: dict = {
            name: self.reduce_rows(np.add, getattr(trained, name), 0)
            for name in ("likes", "ratings", "dislikes", "approvals", "recent")
        }
        return trained._replace(**sums, first_times=self.reduce_rows(np.minimum, trained.first_times, NEVER))

    def mark_entries(self, histories: Histories, mask: np.ndarray) -> np.ndarray:
        """Return bool by entry of `histories`: whether `mask` marks any entry of the same user and group."""
        if self.is_empty:
            return mask
        _, order, starts = _sort_duplicates(histories.indptr, self.get_primary_rows(histories.rows))
        return _reduce_duplicates(np.logical_or, mask, order, starts)

    def drop_repeated_groups(self, candidates: SparseRows) -> SparseRows:
        """Return each user's `candidates` with only the first variant of each group."""
        if self.is_empty:
            return candidates
        _, order, starts = _sort_duplicates(candidates.indptr, self.get_primary_rows(candidates.keys))
        return candidates.with_weights(np.bincount(order[starts], minlength=len(order)))

    def merge_histories(self, histories: Histories) -> Histories:
        """Return `histories` with one entry per user and group, under its primary row, at its latest position."""
        if self.is_empty:
            return histories
        histories = histories._replace(rows=self.get_primary_rows(histories.rows))
        if impressions := histories.impressions:
            fatigue = impressions.factors._replace(keys=self.get_primary_rows(impressions.factors.keys))
            is_last, order, starts = _sort_duplicates(fatigue.indptr, fatigue.keys)
            factors = _reduce_duplicates(np.minimum, fatigue.weights, order, starts)
            fatigue = SparseRows(
                np.searchsorted(np.flatnonzero(is_last), fatigue.indptr), fatigue.keys[is_last], factors[is_last]
            )
            histories = histories._replace(impressions=impressions._replace(factors=fatigue))
        is_last, order, starts = _sort_duplicates(histories.indptr, histories.rows)
        if is_last.all():
            return histories
        columns: dict = {
            name: _reduce_duplicates(reducer, getattr(histories, name), order, starts)
            for name, reducer in _COLUMN_REDUCERS.items()
        }
        if histories.types is not None:
            columns["types"] = _merge_type_summaries(histories.types, histories.times, order, starts)
        return histories._replace(**columns).filter_entries(is_last)


def _merge_type_summaries(
    summaries: np.ndarray, times: np.ndarray, order: np.ndarray, starts: np.ndarray
) -> np.ndarray:
    """Return each entry's TYPE_SUMMARY over its group. A conversion of one variant ends the others' earlier types."""
    merged = np.empty_like(summaries)
    converted_at = _reduce_duplicates(np.maximum, summaries["converted_at"], order, starts)
    baskets = summaries["basket"] * (summaries["converted_at"] == converted_at)
    pending_types = summaries["pending_types"] * (times > converted_at)
    merged["converted_at"] = converted_at
    merged["basket"] = _reduce_duplicates(np.maximum, baskets, order, starts)
    merged["conversion_count"] = _reduce_duplicates(np.add, summaries["conversion_count"], order, starts)
    merged["pending_types"] = _reduce_duplicates(np.bitwise_or, pending_types, order, starts)
    return merged


def _sort_duplicates(indptr: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Group the entries of a CSR batch by (user, row). Entries with the row -1 are never grouped.

    Return whether each entry is the last of its group, the entries sorted by group, and each group's start there.
    """
    pairs = np.repeat(np.arange(len(indptr) - 1), np.diff(indptr)) << 32 | rows
    order = np.argsort(pairs, kind="stable")
    is_start = (np.diff(pairs[order], prepend=-1) != 0) | (rows[order] < 0)
    is_last = np.zeros(len(rows), bool)
    is_last[order] = np.roll(is_start, -1)
    return is_last, order, np.flatnonzero(is_start)


def _reduce_duplicates(reducer: np.ufunc, values: np.ndarray, order: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return `values` with each replaced by the reduction over its group from `_sort_duplicates`."""
    reduced = np.empty_like(values)
    reduced[order] = np.repeat(reducer.reduceat(values[order], starts), np.diff(starts, append=len(order)))
    return reduced
