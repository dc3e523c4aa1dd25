"""Kernels that build lists greedily: candidates are appended best first, across domains, within the caps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from warmstart.common.kernels import kernel
from warmstart.ranking.core.sparse_rows import SparseRows, build_indptr
from warmstart.ranking.model.columns import Column

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class DiversityCaps(NamedTuple):
    """Limits on how many items of a list may share a label. Row n has the entries `[indptr[n]:indptr[n + 1]]`."""

    indptr: np.ndarray  # int64; later rows have none
    labels: np.ndarray  # int64, not negative: a hash of the field and the value
    max_items: np.ndarray  # int32
    max_labels_per_row: int

    @staticmethod
    def from_columns(limits: Sequence[tuple[Column, int]]) -> "DiversityCaps":
        """Return the caps for `limits`, which has (column, most items that share one of its values) pairs."""
        rows = np.concatenate([column.rows for column, _ in limits])
        values = np.concatenate([column.values for column, _ in limits]) + 0.0  # converts -0.0 to 0.0
        column_indices = np.repeat(np.arange(len(limits), dtype=np.uint64), [len(column.rows) for column, _ in limits])
        # Swap the halves, since small integers differ only in their high bits and a product keeps the low ones.
        bits = values.view(np.uint64)
        labels = (
            (bits >> np.uint64(32) | bits << np.uint64(32)) * _HASH_MULTIPLIER + (column_indices << np.uint64(1))
        ) >> np.uint64(1)
        max_items = np.array([count for _, count in limits], np.int32)[column_indices]
        order = np.argsort(rows, kind="stable")
        sizes = np.bincount(rows)
        return DiversityCaps(
            build_indptr(sizes), labels[order].view(np.int64), max_items[order], int(sizes.max(initial=0))
        )


NO_CAPS = DiversityCaps(np.zeros(1, np.int64), np.empty(0, np.int64), np.empty(0, np.int32), 0)


class CandidateRankings(NamedTuple):
    """Ranked candidates for some users of a batch. Ties are broken round-robin across domains."""

    rows: np.ndarray  # int32 (rankings, domains, depth), best first and padded with -1
    scores: np.ndarray  # float32, the same shape
    domains: np.ndarray  # int64: the domains to select from
    users: np.ndarray  # int64 indices in the batch
    ranking_indices: np.ndarray  # int64: for each of `users`, an index into the first axis of `rows`


class PartialLists(NamedTuple):
    """The lists of a batch while they are built. `counts` has their current lengths."""

    rows: np.ndarray  # int32 (users, length), padded with -1
    scores: np.ndarray  # float32, the same shape; NaN for an item that was not selected by score
    counts: np.ndarray  # int64 by user

    @staticmethod
    def empty(user_count: int, length: int) -> "PartialLists":
        shape = (user_count, length)
        return PartialLists(
            np.full(shape, -1, np.int32), np.full(shape, np.nan, np.float32), np.zeros(user_count, np.int64)
        )


@kernel()
def append_candidates(
    lists: PartialLists,
    candidates: CandidateRankings,
    max_lengths: np.ndarray,
    caps: DiversityCaps,
    primary_rows: np.ndarray,
    excluded: SparseRows,
    store_scores: bool,
) -> None:
    """Extend each list of `candidates.users` to its `max_lengths`, in place.

    Skips items that would exceed `caps`, and those that share a group with a listed or `excluded` row.
    `primary_rows` is that of `ItemGroups`.
    """
    max_excluded = 0
    for user in candidates.users:
        max_excluded = max(max_excluded, excluded.indptr[user + 1] - excluded.indptr[user])
    table_size = 8
    while table_size < 2 * (lists.rows.shape[1] * (1 + caps.max_labels_per_row) + max_excluded):
        table_size *= 2
    # Hash table of (user, key, count) for rows and labels. A slot of another user counts as free.
    table = np.empty((table_size, 3), np.int64)
    table[:, 0] = -1
    cursors = np.empty(len(candidates.domains), np.int64)
    for index, user in enumerate(candidates.users):
        for entry in range(excluded.indptr[user], excluded.indptr[user + 1]):
            _increment_count(table, user, _get_group_key(excluded.keys[entry], primary_rows))
        for position in range(lists.counts[user]):
            _count_item(table, user, lists.rows[user, position], caps, primary_rows)
        rows = candidates.rows[candidates.ranking_indices[index]]
        scores = candidates.scores[candidates.ranking_indices[index]]
        cursors[:] = 0
        while lists.counts[user] < max_lengths[user]:
            domain_index = _find_best_domain(rows, scores, candidates.domains, cursors)
            if domain_index < 0:
                break
            row = rows[candidates.domains[domain_index], cursors[domain_index]]
            score = scores[candidates.domains[domain_index], cursors[domain_index]]
            cursors[domain_index] += 1
            if _can_append(table, user, row, caps, primary_rows):
                _count_item(table, user, row, caps, primary_rows)
                lists.rows[user, lists.counts[user]] = row
                lists.scores[user, lists.counts[user]] = score if store_scores else np.nan
                lists.counts[user] += 1


@kernel()
def move_to_positions(lists: PartialLists, starts: np.ndarray, ends: np.ndarray, positions: np.ndarray) -> None:
    """Move each user's items `[start:end]` to the ascending `positions`, or as near as the list length allows."""
    for user in range(len(starts)):
        for offset in range(ends[user] - starts[user] - 1, -1, -1):
            source = starts[user] + offset
            max_position = lists.counts[user] - (ends[user] - source)
            row = lists.rows[user, source]
            destination = min(max(positions[offset], source), max_position)
            for position in range(source, destination):
                lists.rows[user, position] = lists.rows[user, position + 1]
                lists.scores[user, position] = lists.scores[user, position + 1]
            lists.rows[user, destination] = row
            lists.scores[user, destination] = np.nan


@kernel()
def _find_best_domain(rows: np.ndarray, scores: np.ndarray, domains: np.ndarray, cursors: np.ndarray) -> int:
    """Return the index in `domains` whose next candidate scores highest, or -1 if all are exhausted."""
    best_index = -1
    best_score = np.float32(0)
    for index in range(len(domains)):
        if cursors[index] < rows.shape[1] and rows[domains[index], cursors[index]] >= 0:
            score = scores[domains[index], cursors[index]]
            if best_index < 0 or score > best_score or (score == best_score and cursors[index] < cursors[best_index]):
                best_index = index
                best_score = score
    return best_index


@kernel()
def _can_append(table: np.ndarray, user: int, row: int, caps: DiversityCaps, primary_rows: np.ndarray) -> bool:
    """Return whether the group of `row` is neither listed nor excluded, and `row` stays within `caps`."""
    can_append = _get_count(table, user, _get_group_key(row, primary_rows)) == 0
    if row + 1 < len(caps.indptr):
        for entry in range(caps.indptr[row], caps.indptr[row + 1]):
            can_append = can_append and _get_count(table, user, caps.labels[entry]) < caps.max_items[entry]
    return can_append


@kernel()
def _count_item(table: np.ndarray, user: int, row: int, caps: DiversityCaps, primary_rows: np.ndarray) -> None:
    """Count the group and the labels of `row` in `table`."""
    _increment_count(table, user, _get_group_key(row, primary_rows))
    if row + 1 < len(caps.indptr):
        for entry in range(caps.indptr[row], caps.indptr[row + 1]):
            _increment_count(table, user, caps.labels[entry])


@kernel()
def _get_group_key(row: int, primary_rows: np.ndarray) -> int:
    """Return the hash table key of the group of `row`. It is negative, unlike a label."""
    return -2 - (primary_rows[row] if 0 <= row < len(primary_rows) else row)


@kernel()
def _find_slot(table: np.ndarray, user: int, key: int | np.int64) -> np.int64:
    slot = np.int64(np.uint64(key) * _HASH_MULTIPLIER >> np.uint64(32)) & len(table) - 1
    while table[slot, 0] == user and table[slot, 1] != key:
        slot = slot + 1 & len(table) - 1
    return slot


@kernel()
def _get_count(table: np.ndarray, user: int, key: int | np.int64) -> int:
    slot = _find_slot(table, user, key)
    return table[slot, 2] if table[slot, 0] == user else 0


@kernel()
def _increment_count(table: np.ndarray, user: int, key: int | np.int64) -> None:
    slot = _find_slot(table, user, key)
    table[slot, 2] = table[slot, 2] + 1 if table[slot, 0] == user else 1
    table[slot, 0] = user
    table[slot, 1] = key
