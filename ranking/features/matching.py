"""Scores many queries against a set of items with one dense and one sparse product, and keeps the top k.

A pair's score is bit-identical in any batch, so lists can be merged as items arrive.
"""

from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from warmstart.common.kernels import kernel
from warmstart.ranking.core.sparse_rows import ALL_KEYS, SparseRows, build_indptr
from warmstart.ranking.core.top_k import TopK, update_top_k
from warmstart.ranking.features.pair_features import compute_jaccard
from warmstart.ranking.features.terms import find_sorted
from warmstart.ranking.model.parts import ItemFeatures

_GRID_STEPS = 256  # products of multiples of 1/256 sum exactly in float32 below 256, in any BLAS summation order
_SCORES_PER_BLOCK = 1 << 18  # one megabyte of scores, which stays in the CPU cache


def round_to_grid(values: np.ndarray) -> np.ndarray:
    """Round `values` to multiples of 1/256. Dot products are then exact if the norms multiply to under 256."""
    steps = np.multiply(values, _GRID_STEPS, dtype=np.float32)
    return np.multiply(np.rint(steps, out=steps), 1 / _GRID_STEPS, out=steps)


class HybridVectors(NamedTuple):
    """Queries or targets. A score is dense · dense + terms · terms + `jaccard_weight` * Jaccard(sets, sets)."""

    dense: np.ndarray  # float32 (count, dimensions), from `round_to_grid`; absent trailing columns are zero
    terms: SparseRows
    sets: SparseRows | None = None
    jaccard_weight: float = 0

    def select(self, indices: np.ndarray) -> "HybridVectors":
        sets = self.sets and self.sets.select_rows(indices)
        return HybridVectors(
            self.dense.take(indices, axis=0), self.terms.select_rows(indices), sets, self.jaccard_weight
        )


class ItemEncoder(Protocol):
    required_features: tuple[str, ...]  # names of the `ItemFeatures` columns that it reads

    def encode_item(self, features: ItemFeatures) -> HybridVectors: ...


class Matcher(ItemEncoder, Protocol):
    """Scores item pairs as the product of a query vector and a target vector."""

    def encode_query(self, features: ItemFeatures) -> HybridVectors: ...


class Postings(NamedTuple):
    """An inverted index: the entries of sparse rows, bucketed by the low bits of their keys."""

    starts: np.ndarray
    keys: np.ndarray
    row_indices: np.ndarray
    weights: np.ndarray

    @staticmethod
    def from_sparse_rows(sparse: SparseRows) -> "Postings":
        bucket_count = 1 << min((8 * len(sparse.keys)).bit_length(), 16)
        buckets = (sparse.keys & (bucket_count - 1)).astype(np.uint16)  # numpy sorts 16 bits in linear time
        order = np.argsort(buckets, kind="stable")
        starts = build_indptr(np.bincount(buckets, minlength=bucket_count))
        return Postings(starts, sparse.keys[order], sparse.row_indices[order].astype(np.uint32), sparse.weights[order])


class ScoreOffsets(NamedTuple):
    """Values that are added to scores."""

    by_target: np.ndarray  # float32
    by_query: SparseRows  # keyed by catalogue row, each at most once per query


class TargetIndex:
    """An index of candidate catalogue rows, against which queries are scored."""

    def __init__(self, rows: np.ndarray, vectors: HybridVectors) -> None:
        self.rows = rows.astype(np.int32)
        self._sort_order = np.argsort(self.rows)
        self._sorted_rows = self.rows[self._sort_order]
        self._dense = np.ascontiguousarray(vectors.dense.T)
        self._terms = Postings.from_sparse_rows(vectors.terms)
        self._sets = vectors.sets and (Postings.from_sparse_rows(vectors.sets), vectors.sets.sizes.astype(np.float32))

    @cached_property
    def key_filter(self) -> np.ndarray:
        """A Bloom filter for selecting sparse rows. It passes every query term that can affect a score."""
        return ALL_KEYS if self._sets else np.diff(self._terms.starts) > 0

    def compute_scores(self, queries: HybridVectors, start: int = 0, end: int | None = None) -> np.ndarray:
        """Return float32 scores of `queries[start:end]`, with shape (end - start, targets)."""
        end = len(queries.dense) if end is None else end
        width = min(queries.dense.shape[1], len(self._dense))
        scores = queries.dense[start:end, :width] @ self._dense[:width]
        _add_sparse_product(scores, queries.terms, start, self._terms)
        if queries.sets and self._sets:
            postings, target_sizes = self._sets
            sets = queries.sets.select_rows(np.arange(start, end))
            intersection_sizes = np.zeros_like(scores)
            _add_sparse_product(intersection_sizes, sets, 0, postings)
            query_sizes = np.bincount(sets.row_indices, sets.weights, end - start).astype(np.float32)
            scores += np.float32(queries.jaccard_weight) * compute_jaccard(
                intersection_sizes, query_sizes[:, None], target_sizes
            )
        return scores

    def update_top_k(
        self,
        queries: HybridVectors,
        top_k: TopK,
        hashes: np.ndarray,
        excluded_pairs: tuple[np.ndarray, np.ndarray],
        allowed: np.ndarray | None = None,
        offsets: ScoreOffsets | None = None,
    ) -> None:
        """Merge the targets into each query's `top_k` in place, breaking ties by `hashes`.

        `excluded_pairs` is (query indices, rows), sorted by query. `allowed` is a bool mask by row.
        """
        by_target = None if allowed is None else np.where(allowed[self.rows], np.float32(0), np.float32(-np.inf))
        adjustments = [self._map_rows_to_targets(*excluded_pairs, np.full(len(excluded_pairs[1]), -np.inf, np.float32))]
        if offsets:
            by_target = offsets.by_target + (0 if by_target is None else by_target)
            _, rows, amounts = offsets.by_query
            adjustments.append(self._map_rows_to_targets(offsets.by_query.row_indices, rows, amounts))
        block_size = max(_SCORES_PER_BLOCK // max(len(self.rows), 1), 1)
        for start in range(0, len(top_k.rows), block_size):
            end = min(start + block_size, len(top_k.rows))
            scores = self.compute_scores(queries, start, end)
            if by_target is not None:
                scores += by_target
            for query_indices, target_indices, amounts in adjustments:
                block_entries = slice(*np.searchsorted(query_indices, (start, end)))
                scores[query_indices[block_entries] - start, target_indices[block_entries]] += amounts[block_entries]
            update_top_k(scores, self.rows[None], hashes, TopK(top_k.rows[start:end], top_k.scores[start:end]))

    def _map_rows_to_targets(
        self, queries: np.ndarray, rows: np.ndarray, amounts: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """Return (queries, target indices, amounts) for the pairs whose row is a target."""
        indices = find_sorted(self._sorted_rows, rows)
        return queries[indices >= 0], self._sort_order[indices[indices >= 0]], amounts[indices >= 0]


def score_all_pairs(queries: HybridVectors, targets: HybridVectors) -> np.ndarray:
    """Return float32 scores with shape (queries, targets)."""
    return TargetIndex(np.arange(len(targets.dense)), targets).compute_scores(queries)


@kernel()
def _add_sparse_product(scores: np.ndarray, queries: SparseRows, first_query: int, postings: Postings) -> None:
    """Add the sparse product of `queries[first_query:]` and `postings` to `scores` in place."""
    indptr, keys, weights = queries
    starts, posting_keys, posting_rows, posting_weights = postings
    mask = len(starts) - 2
    for query in range(len(scores)):
        for entry in range(indptr[first_query + query], indptr[first_query + query + 1]):
            key = keys[entry]
            weight = weights[entry]
            for posting in range(np.uint64(starts[key & mask]), np.uint64(starts[(key & mask) + 1])):
                if posting_keys[posting] == key:
                    scores[query, posting_rows[posting]] += weight * posting_weights[posting]
