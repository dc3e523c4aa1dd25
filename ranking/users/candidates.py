"""Scoring and top-k selection, fused with retrieval so that one user's candidates stay in the CPU cache."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numba import uint32, uint64

from warmstart.common.kernels import kernel
from warmstart.ranking.core.prefetch import prefetch
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.model.eligible import EligibleItems
from warmstart.ranking.users.retrieval import (
    EPSILON_EVIDENCE,
    LinkSource,
    RetrievalQuery,
    add_evidence,
    get_candidate_bounds,
    get_scratch_sums,
    pad_sources,
)

# A sort key is the score's bits, then the inverted tie rank. There are 16 bins per power of two, from 2^-24.
_BIN_COUNT = 512
_BIN_SHIFT = 51
_FIRST_BIN = (127 - 24) << 4
_PREFETCH_DISTANCE = np.uint64(24)  # in candidates


@kernel(inline="always")
def compute_blend_score(evidence: Any, factor: Any, popularity: Any, popularity_weight: Any) -> Any:
    """Return max(evidence, 0) * factor + popularity * popularity_weight, for scalars or arrays.

    Evidence is clipped at 0 because dislikes only cancel likes.
    """
    return np.maximum(evidence, np.float32(0)) * factor + popularity * popularity_weight


def select_top_candidates(
    query: RetrievalQuery,
    sources: Iterable[LinkSource],
    eligible: EligibleItems,
    popularity_weights: np.ndarray,
    size: int,
    fatigue: SparseRows | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the top items and scores, (users, domains, size), among rows with evidence and popular rows.

    `popularity_weights` is float32 (users, domains). `fatigue` has multipliers for some of each user's rows.
    """
    shape = (*popularity_weights.shape, size)
    items = np.empty(shape, np.int32)
    scores = np.empty(shape, np.float32)
    fatigue = fatigue or SparseRows.empty(len(items), np.int32)
    _select_top_candidates(
        query,
        pad_sources(sources),
        eligible,
        popularity_weights,
        fatigue,
        get_scratch_sums(len(eligible.domain)),
        items,
        scores,
    )
    return items, scores


@kernel()
def _select_top_candidates(
    query: RetrievalQuery,
    sources: tuple[LinkSource, ...],
    eligible: EligibleItems,
    popularity_weights: np.ndarray,
    fatigue: SparseRows,
    sums: np.ndarray,
    items: np.ndarray,
    scores: np.ndarray,
) -> None:
    """Fill `items` and `scores`. `sums` is a scratch array by row, which must be zero and is left zero."""
    user_count, domain_count, size = items.shape
    capacity = (
        ((get_candidate_bounds(query, sources) + np.diff(fatigue.indptr)).max() if user_count else 0)
        + domain_count * size
        + 1
    )
    fatigued_evidence = np.empty(len(fatigue.keys), np.float32)
    candidate_rows = np.zeros(capacity, np.uint32)
    buckets = np.empty(capacity, np.uint32)
    keys = np.empty(capacity, np.uint64)
    selected_keys = np.empty(capacity, np.uint64)
    # Bucket d + 1 holds domain d. Bucket 0 collects the ineligible candidates.
    bins = np.empty((domain_count + 1, _BIN_COUNT), np.uint32)
    weights = np.zeros(domain_count + 1, np.float32)
    min_bins = np.empty(domain_count + 1, np.uint64)
    ends = np.empty(domain_count + 1, np.int64)
    rows = query.rows
    order = eligible.order
    domain = eligible.domain
    item_scores = eligible.scores
    tie_order = eligible.tie_order
    streamed_ranks = tie_order.streamed_ranks
    for user in range(user_count):
        start = query.indptr[user]
        end = query.indptr[user + 1]
        for entry in range(start, end):
            if query.hidden[entry] and rows[entry] >= 0:
                sums[rows[entry]] = -np.inf
        candidate_count = add_evidence(query, sources, user, sums, candidate_rows)
        # Fatigued items are masked like hidden ones and scored afterwards, which keeps fatigue out of the hot loops.
        fatigued_entries = range(fatigue.indptr[user], fatigue.indptr[user + 1])
        for entry in fatigued_entries:
            fatigued_evidence[entry] = sums[fatigue.keys[entry]]
            sums[fatigue.keys[entry]] = -np.inf

        for domain_index in range(domain_count):
            weights[domain_index + 1] = popularity_weights[user, domain_index]
            remaining = size
            position = eligible.indptr[domain_index]
            while remaining and position < eligible.indptr[domain_index + 1]:
                candidate_row = uint32(order[position])
                candidate_rows[candidate_count] = candidate_row
                candidate_count += uint64(sums[candidate_row] == 0)
                remaining -= sums[candidate_row] > -np.inf
                sums[candidate_row] += EPSILON_EVIDENCE
                position += 1

        for entry in fatigued_entries:
            sums[fatigue.keys[entry]] = 0
        for index in range(candidate_count):
            candidate_row = candidate_rows[index]
            prefetch(item_scores, 2 * candidate_rows[min(index + _PREFETCH_DISTANCE, candidate_count - uint64(1))])
            evidence = sums[candidate_row]
            sums[candidate_row] = 0
            # A row is recorded twice if its links summed to 0 along the way. The duplicate goes to bucket 0.
            buckets[index] = (domain[candidate_row] + 1) * (evidence != 0)
            score = np.float32(
                compute_blend_score(
                    evidence, item_scores[candidate_row, 1], item_scores[candidate_row, 0], weights[buckets[index]]
                )
            )
            keys[index] = _make_sort_key(score, candidate_row, tie_order.trained_count, streamed_ranks)
        for entry in fatigued_entries:
            candidate_row = uint32(fatigue.keys[entry])
            buckets[candidate_count] = bucket = (domain[candidate_row] + 1) * (fatigued_evidence[entry] > -np.inf)
            score = compute_blend_score(
                fatigued_evidence[entry], item_scores[candidate_row, 1], item_scores[candidate_row, 0], weights[bucket]
            )
            keys[candidate_count] = _make_sort_key(
                np.float32(score * fatigue.weights[entry]), candidate_row, tie_order.trained_count, streamed_ranks
            )
            candidate_count += uint64(1)
        for entry in range(start, end):
            if rows[entry] >= 0:
                sums[rows[entry]] = 0

        _select_top_keys(keys, buckets, candidate_count, size, bins, min_bins, selected_keys, ends)
        for domain_index in range(domain_count):
            for position in range(size):
                items[user, domain_index, position] = -1
                scores[user, domain_index, position] = 0
                if ends[domain_index] + position < ends[domain_index + 1]:
                    key = selected_keys[ends[domain_index] + position]
                    row = np.int32(uint32(~key))
                    items[user, domain_index, position] = (
                        row if row < tie_order.trained_count else tie_order.streamed_rows[row - tie_order.trained_count]
                    )
                    scores[user, domain_index, position] = np.uint32(key >> uint64(32)).view(np.float32)


@kernel(inline="always")
def _make_sort_key(score: np.float32, row: Any, trained_count: int, streamed_ranks: np.ndarray) -> np.uint64:
    tie_rank = uint64(row) if row < trained_count else uint64(streamed_ranks[row - trained_count])
    return uint64(np.float32(score).view(np.uint32)) << uint64(32) | uint64(0xFFFFFFFF) - tie_rank


@kernel(inline="always")
def _get_bin(key: np.uint64) -> np.uint64:
    bin_index: Any = np.int64(key >> uint64(_BIN_SHIFT)) - _FIRST_BIN
    return uint64(min(max(bin_index, 0), _BIN_COUNT - 1))


@kernel()
def _select_top_keys(
    keys: np.ndarray,
    buckets: np.ndarray,
    candidate_count: np.uint64,
    size: int,
    bins: np.ndarray,
    min_bins: np.ndarray,
    selected_keys: np.ndarray,
    ends: np.ndarray,
) -> None:
    """Make `selected_keys[ends[d]:ends[d + 1]]` start with the `size` largest keys of bucket d + 1, descending.

    A counting sort by bin selects and roughly orders them, and an insertion sort finishes the order.
    """
    for bucket in range(len(bins)):
        for bin_index in range(_BIN_COUNT):
            bins[bucket, bin_index] = 0
    for index in range(candidate_count):
        bins[buckets[index], _get_bin(keys[index])] += 1
    min_bins[0] = _BIN_COUNT
    ends[0] = 0
    for bucket in range(1, len(bins)):
        end = ends[bucket - 1]
        bin_index = _BIN_COUNT
        while bin_index and end < ends[bucket - 1] + size:
            bin_index -= 1
            bin_size = bins[bucket, uint64(bin_index)]
            bins[bucket, uint64(bin_index)] = end  # the count becomes the bin's offset in `selected_keys`
            end += bin_size
        min_bins[bucket] = bin_index
        ends[bucket] = end
    retained_count = uint64(0)
    for index in range(candidate_count):
        key = keys[index]
        bucket = buckets[index]
        keys[retained_count] = key
        buckets[retained_count] = bucket
        retained_count += uint64(_get_bin(key) >= min_bins[bucket])
    for index in range(retained_count):
        selected_keys[bins[buckets[index], _get_bin(keys[index])]] = keys[index]
        bins[buckets[index], _get_bin(keys[index])] += 1
    for bucket in range(1, len(bins)):
        start = ends[bucket - 1]
        for n in range(start + 1, ends[bucket]):
            key = selected_keys[uint64(n)]
            position = min(n, start + size)
            while position > start and selected_keys[uint64(position - 1)] < key:
                selected_keys[uint64(position)] = selected_keys[uint64(position - 1)]
                position -= 1
            selected_keys[uint64(position)] = key
