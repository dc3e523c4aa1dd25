"""Sparse matrix products that keep only the largest entries of each row, so that they stay linear in the data."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numba import uint32, uint64
from scipy.sparse import csr_array

from warmstart.common.kernels import kernel
from warmstart.ranking.core.sparse_rows import SparseRows

RowBlock = tuple[np.ndarray, np.ndarray, np.ndarray]  # consecutive rows of a table: their lengths, columns and weights
_BUCKET_COUNT = 2048
_BUCKET_SHIFT = 20  # a positive float32's leading bits are its bucket; 8 buckets per power of 2
_BLOCK_ROWS = 2048
_MAX_THREADS = 8  # each thread allocates scratch arrays the size of the catalogue


class OverlappingRows(NamedTuple):
    """A table whose rows may overlap: row n is `[starts[n]:ends[n]]` of the other arrays."""

    starts: np.ndarray  # int64
    ends: np.ndarray  # int64
    keys: np.ndarray  # int32
    weights: np.ndarray  # float32


def to_sparse_rows(matrix: csr_array) -> SparseRows:
    """Convert a scipy CSR `matrix` to SparseRows, with int32 keys and float32 weights."""
    columns = matrix.indices.astype(np.int32, copy=False)
    weights = matrix.data.astype(np.float32, copy=False)
    return SparseRows(matrix.indptr.astype(np.int64), columns, weights)


def to_csr_array(table: SparseRows, column_count: int | None = None) -> csr_array:
    """Return a CSR array that shares the arrays of `table`. It is square unless `column_count` is given."""
    indptr = table.indptr.astype(np.int32) if len(table.keys) < 2**31 else table.indptr
    return csr_array((table.weights, table.keys, indptr), shape=(len(indptr) - 1, column_count or len(indptr) - 1))


def get_thread_count() -> int:
    """Return the number of CPUs available to this process, up to _MAX_THREADS."""
    cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cpu_count or 1, _MAX_THREADS)


def concatenate_blocks(blocks: Iterable[RowBlock]) -> SparseRows:
    counts, rows, weights = map(np.concatenate, zip(*blocks, strict=True))
    return SparseRows(np.append(0, np.cumsum(counts)), rows, weights)


def build_in_blocks(row_count: int, compute_block: Callable[[int, int], RowBlock]) -> SparseRows:
    """Build a table of `row_count` rows by calling `compute_block(start_row, end_row)` in a thread pool."""
    with ThreadPoolExecutor(get_thread_count()) as pool:
        return concatenate_blocks(
            pool.map(
                lambda start_row: compute_block(start_row, min(start_row + _BLOCK_ROWS, row_count)),
                range(0, max(row_count, 1), _BLOCK_ROWS),
            )
        )


def get_domain_quotas(domain: np.ndarray, max_neighbours: int) -> np.ndarray:
    """Return a row's entry limits by (source domain, target domain).

    The row's own domain gets `max_neighbours`. The other domains share as many, with at least 4 each.
    """
    domain_count = int(domain.max(initial=0)) + 1
    return np.where(np.eye(domain_count), max_neighbours, max(max_neighbours // max(domain_count - 1, 1), 4))


def multiply_pruned(
    left: SparseRows,
    right: SparseRows | OverlappingRows,
    scale: np.ndarray,
    domain: np.ndarray,
    max_neighbours: int,
    keep_diagonal: bool,
) -> SparseRows:
    """Return left @ right @ diag(scale), of shape (items, items), with each row pruned to its domain quotas.

    Each row is sorted by descending weight. All weights must be non-negative.
    """
    domain_quotas = get_domain_quotas(domain, max_neighbours)

    def compute_block(start_row: int, end_row: int) -> RowBlock:
        return multiply_block(
            start_row,
            left._replace(indptr=left.indptr[start_row : end_row + 1]),
            right,
            scale,
            domain,
            domain_quotas,
            keep_diagonal,
        )

    return build_in_blocks(len(domain), compute_block)


def multiply_block(
    start_row: int,
    left: SparseRows,
    right: SparseRows | OverlappingRows,
    scale: np.ndarray,
    domain: np.ndarray,
    domain_quotas: np.ndarray,
    keep_diagonal: bool,
) -> RowBlock:
    """Return one block of a pruned product. `left` holds the rows of the items from `start_row` on."""
    if isinstance(right, SparseRows):
        right = OverlappingRows(right.indptr[:-1], right.indptr[1:], right.keys, right.weights)
    counts, keys = _multiply_rows(start_row, left, right, scale, domain, domain_quotas, keep_diagonal)
    keys.sort()
    return (
        counts,
        (keys & 0xFFFFFF).astype(np.int32),
        ((~keys >> 24 & 0xFFFFFFF) << 3).astype(np.uint32).view(np.float32),
    )


@kernel()
def _multiply_rows(
    start_row: int,
    left: SparseRows,
    right: OverlappingRows,
    scale: np.ndarray,
    domain: np.ndarray,
    domain_quotas: np.ndarray,
    keep_diagonal: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each pruned row's length, and one uint64 key per entry.

    A key packs the row (12 bits), the inverted weight (28 bits) and the column (24 bits), so keys sort by
    row, descending weight and column. Rows are pruned with a histogram of weights instead of a sort.
    """
    indptr, inner_indices, left_weights = left
    starts, ends, columns, right_weights = right
    counts = np.zeros(len(indptr) - 1, np.int64)
    key_count = uint64(0)
    keys = np.empty(len(counts) * domain_quotas[0].sum() + 1, np.uint64)
    sums = np.zeros(len(domain), np.float32)
    touched_columns = np.empty(len(domain) + 1, np.uint32)
    weight_bits = np.empty(len(domain), np.uint32)
    histograms = np.zeros((len(domain_quotas), _BUCKET_COUNT), np.int32)
    cutoff_buckets = np.empty(len(domain_quotas), np.uint32)
    remaining_quotas = np.empty(len(domain_quotas), np.int64)
    for row in range(len(counts)):
        touched_count = uint64(0)
        top_bucket = np.int64(0)
        for n in range(indptr[row], indptr[row + 1]):
            weight = left_weights[n]
            for m in range(uint64(starts[inner_indices[n]]), uint64(ends[inner_indices[n]])):
                column = uint32(columns[m])
                touched_columns[touched_count] = column
                touched_count += uint64(sums[column] == 0)
                sums[column] += weight * right_weights[m] + np.float32(1e-30)
        for m in range(touched_count):
            column = touched_columns[m]
            column_factor = np.float32(keep_diagonal or column != start_row + row)
            weight_bits[m] = np.float32(sums[column] * scale[column] * column_factor).view(np.uint32)
            sums[column] = 0
            histograms[domain[column], uint32(weight_bits[m] >> _BUCKET_SHIFT)] += 1
            top_bucket = max(top_bucket, np.int64(weight_bits[m]) >> _BUCKET_SHIFT)
        for domain_index in range(len(domain_quotas) if touched_count else 0):
            cutoff_buckets[domain_index], remaining_quotas[domain_index] = _find_cutoff_bucket(
                histograms[domain_index], top_bucket, domain_quotas[domain[start_row + row], domain_index]
            )
        for m in range(touched_count):
            domain_index = domain[touched_columns[m]]
            bucket = uint32(weight_bits[m] >> _BUCKET_SHIFT)
            histograms[domain_index, bucket] = 0
            if bucket > cutoff_buckets[domain_index] or (
                bucket == cutoff_buckets[domain_index] and remaining_quotas[domain_index] > 0
            ):
                remaining_quotas[domain_index] -= bucket == cutoff_buckets[domain_index]
                keys[key_count] = (
                    uint64(row) << 52 | uint64(~(weight_bits[m] >> 3) & 0xFFFFFFF) << 24 | uint64(touched_columns[m])
                )
                key_count += uint64(1)
                counts[row] += 1
    return counts, keys[:key_count]


@kernel()
def _find_cutoff_bucket(histogram: np.ndarray, top_bucket: Any, quota: int) -> tuple[int, int]:
    """Return the lowest bucket of `histogram` that `quota` reaches, and the quota left for that bucket.

    The result is at least 1, so zero weights are never selected.
    """
    bucket = top_bucket
    while bucket > max(top_bucket - 200, 1) and histogram[bucket] < quota:
        quota -= histogram[bucket]
        bucket -= 1
    return max(bucket, 1), quota
