"""Ranks an item's `items`, `next` and `bought_together` lists.

items            co-liked and similar items, padded with popular ones
next             items that users interacted with afterwards, and the next items of its series
bought_together  items that were in the same baskets

Every score is multiplied by the listed item's quality.
"""

from typing import NamedTuple

import numpy as np

from warmstart.common.kernels import kernel
from warmstart.ranking.cold_items.content_snapshot import ContentSnapshot
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.core.top_k import TopK, insert_candidate
from warmstart.ranking.related.behaviour import MIN_QUALITY, BehaviourSignals, CooccurrenceNeighbours

CONTENT_WEIGHT = 0.5  # score of a similarity of 1, where an item's strongest co-occurrence neighbour scores 1
SERIES_DEPTH = 10
SERIES_WEIGHT = 0.8  # score of the immediate successor in a series: more than one user's weight, less than a few users'


class _CandidateSet(NamedTuple):
    factors: np.ndarray  # float32 by row: the quality, or 0 if it is no candidate
    is_streamed: np.ndarray  # bool by row
    hashes: np.ndarray
    popular: np.ndarray  # rows of the most liked candidates
    low_quality: np.ndarray  # badly rated rows, used if `popular` is too short


class RelatedRanker:
    """Ranks one domain's items in one snapshot, for query items of any domain."""

    def __init__(
        self,
        content: ContentSnapshot,
        behaviour: BehaviourSignals,
        domain: int,
        size: int,
        allowed: np.ndarray | None = None,
    ) -> None:
        catalogue = content.catalogue
        self._content = content
        self._behaviour = behaviour
        self._size = size
        is_allowed = catalogue.listed & (catalogue.domain == domain)
        if allowed is not None:
            is_allowed &= allowed
        self._is_candidate = is_allowed & (behaviour.quality >= MIN_QUALITY)
        order = catalogue.model.popular_rows
        popular = order[self._is_candidate[order]][: size + 1]
        low_quality = (
            order[(is_allowed & ~self._is_candidate)[order]][: size + 1] if len(popular) <= size else order[:0]
        )
        self.fallback_rows: tuple[list[int], list[int]] = popular.tolist(), low_quality.tolist()
        """The popular and the low-quality rows that pad a short list."""
        factors = behaviour.quality * self._is_candidate
        self._candidates = _CandidateSet(factors, content.is_streamed, catalogue.ids.hashes, popular, low_quality)

    def rank_related(self, rows: np.ndarray, pooled: TopK) -> TopK:
        """Return the `items` lists of `rows`.

        `pooled` has each row's most similar items in the search pool, which the model's neighbours may miss.
        """
        top_k = TopK.empty(len(rows), self._size)
        _rank_related(
            rows,
            self._behaviour.get_cooccurrences(rows),
            self._content.get_similar_items(rows),
            pooled,
            self._candidates,
            top_k,
        )
        top_k.scores[top_k.rows < 0] = 0
        return top_k

    def rank_next(self, rows: np.ndarray) -> TopK:
        """Return the `next` lists of `rows`. They hold only items with evidence, so they may be short."""
        series = self._content.series.get_successors(rows, SERIES_DEPTH, self._is_candidate)
        series = series._replace(weights=series.weights * np.float32(SERIES_WEIGHT))
        return self.rank_evidence(SparseRows.hstack([*self._behaviour.get_successors(rows), series]))

    def rank_complements(self, rows: np.ndarray) -> TopK:
        """Return the `bought_together` lists of `rows`, which may be short too."""
        return self.rank_evidence(self._behaviour.complements.get_links(rows))

    def rank_evidence(self, evidence: SparseRows) -> TopK:
        """Return one list per row of `evidence`, by the sum of each candidate's weights there."""
        top_k = TopK.empty(len(evidence.indptr) - 1, self._size)
        _rank_by_evidence(evidence, self._candidates, top_k)
        top_k.scores[top_k.rows < 0] = 0
        return top_k


@kernel()
def _rank_related(
    queries: np.ndarray,
    cooccurrences: CooccurrenceNeighbours,
    similar_items: SparseRows,
    pooled_top_k: TopK,
    candidates: _CandidateSet,
    top_k: TopK,
) -> None:
    """Fill `top_k` by score = quality * (trained + live co-occurrence + CONTENT_WEIGHT * similarity)."""
    (indptr, neighbours, weights), divisors, (live_indptr, live, live_weights) = cooccurrences
    similar_indptr, similar, similarity = similar_items
    pooled, pooled_similarity = pooled_top_k
    rows, scores = top_k
    factors, is_streamed, hashes, popular, low_quality = candidates
    size = rows.shape[1]
    totals = np.zeros(len(factors), np.float32)
    touched_rows = np.empty(4 * size + len(similar) + len(live) + 1, np.int32)
    for query_index in range(len(queries)):
        query = queries[query_index]
        count = 0
        if query < len(indptr) - 1:
            for entry in range(indptr[query], indptr[query + 1]):
                if count == 2 * size:
                    break
                if factors[neighbours[entry]]:
                    count = _accumulate(
                        totals, touched_rows, count, neighbours[entry], weights[entry] / divisors[query_index]
                    )
        for entry in range(live_indptr[query_index], live_indptr[query_index + 1]):
            if factors[live[entry]]:
                count = _accumulate(totals, touched_rows, count, live[entry], live_weights[entry])
        for entry in range(similar_indptr[query_index], similar_indptr[query_index + 1]):
            row = similar[entry]
            if factors[row] and not is_streamed[row] and row not in pooled[query_index]:
                count = _accumulate(totals, touched_rows, count, row, CONTENT_WEIGHT * similarity[entry])
        for rank in range(size):
            if pooled_similarity[query_index, rank] > 0 and factors[pooled[query_index, rank]]:
                count = _accumulate(
                    totals,
                    touched_rows,
                    count,
                    pooled[query_index, rank],
                    CONTENT_WEIGHT * pooled_similarity[query_index, rank],
                )
        for row in touched_rows[:count]:
            insert_candidate(rows, scores, query_index, row, totals[row] * factors[row], hashes)
        # Pad a short list with popular items, then pooled ones, then the low-quality items of both kinds.
        for padding_stage in range(4):
            for row in popular if padding_stage == 0 else low_quality if padding_stage == 2 else pooled[query_index]:
                if count >= size:
                    break
                if row >= 0 and row != query and totals[row] == 0 and (padding_stage > 1 or factors[row]):
                    rows[query_index, count] = row
                    scores[query_index, count] = 0
                    count = _accumulate(totals, touched_rows, count, row, 1)
        for row in touched_rows[:count]:
            totals[row] = 0


@kernel()
def _rank_by_evidence(evidence: SparseRows, candidates: _CandidateSet, top_k: TopK) -> None:
    """Fill `top_k` by score = quality * the sum of a row's weights in `evidence`."""
    indptr, keys, weights = evidence
    rows, scores = top_k
    factors = candidates.factors
    hashes = candidates.hashes
    totals = np.zeros(len(factors), np.float32)
    touched_rows = np.empty(len(keys) + 1, np.int32)
    for query_index in range(len(rows)):
        count = 0
        for entry in range(indptr[query_index], indptr[query_index + 1]):
            if factors[keys[entry]]:
                count = _accumulate(totals, touched_rows, count, keys[entry], weights[entry])
        for row in touched_rows[:count]:
            insert_candidate(rows, scores, query_index, row, totals[row] * factors[row], hashes)
            totals[row] = 0


@kernel(inline="always")
def _accumulate(totals: np.ndarray, touched_rows: np.ndarray, count: int, row: int, amount: float) -> int:
    """Add `amount` to `totals[row]`, append a new `row` to `touched_rows`, and return the updated `count`."""
    touched_rows[count] = row
    is_first = totals[row] == 0
    totals[row] += max(amount, 1e-30)
    return count + is_first
