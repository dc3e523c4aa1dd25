"""Compressed sparse rows (CSR): an item's terms or neighbours, or a user's items, each with a weight."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from warmstart.common.kernels import kernel

ALL_KEYS = np.ones(1, bool)


def build_indptr(sizes: np.ndarray | Sequence[int]) -> np.ndarray:
    """Return the int64 CSR offsets for rows of the given `sizes`."""
    indptr = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=indptr[1:], dtype=np.int64)
    return indptr


class SparseRows(NamedTuple):
    """Row n is `[indptr[n]:indptr[n + 1]]` of the other arrays."""

    indptr: np.ndarray  # int64 (rows + 1,), from 0
    keys: np.ndarray  # int64 terms, or int32 catalogue rows
    weights: np.ndarray  # float32

    @staticmethod
    def empty(row_count: int, dtype: type = np.int64) -> "SparseRows":
        return SparseRows(np.zeros(row_count + 1, np.int64), np.empty(0, dtype), np.empty(0, np.float32))

    @staticmethod
    def from_single_row(keys: np.ndarray) -> "SparseRows":
        """Return one row that holds `keys`, each with weight 1."""
        return SparseRows(np.array([0, len(keys)]), keys, np.ones(len(keys), np.float32))

    @staticmethod
    def vstack(matrices: Sequence["SparseRows"]) -> "SparseRows":
        """Return the rows of all `matrices`, one matrix after another."""
        return SparseRows(
            build_indptr(np.concatenate([matrix.sizes for matrix in matrices])),
            np.concatenate([matrix.keys for matrix in matrices]),
            np.concatenate([matrix.weights for matrix in matrices]),
        )

    @staticmethod
    def hstack(matrices: Sequence["SparseRows"]) -> "SparseRows":
        """Concatenate the entries of corresponding rows of `matrices`, which must have equal row counts."""
        row_count = len(matrices[0].sizes)
        indptr, keys, weights = SparseRows.vstack(matrices).select_rows(
            np.arange(len(matrices) * row_count).reshape(len(matrices), row_count).T.ravel()
        )
        return SparseRows(indptr[:: len(matrices)].copy(), keys, weights)

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.indptr)

    @property
    def row_indices(self) -> np.ndarray:
        """The row of each entry."""
        return np.repeat(np.arange(len(self.indptr) - 1), self.sizes)

    def select_rows(self, indices: np.ndarray, key_filter: np.ndarray = ALL_KEYS) -> "SparseRows":
        """Return the rows at `indices`, keeping only keys whose low bits index a true element of `key_filter`.

        The length of `key_filter` must be a power of two.
        """
        starts = self.indptr[indices]
        ends = self.indptr[indices + 1]
        return SparseRows(*_gather_rows(starts, ends, self.keys, self.weights, key_filter))

    def to_padded(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the keys as a dense matrix padded with -1, and the column of each entry in that matrix."""
        columns = np.arange(len(self.keys)) - np.repeat(self.indptr[:-1], self.sizes)
        matrix = np.full((len(self.sizes), self.sizes.max(initial=0)), -1, self.keys.dtype)
        matrix[self.row_indices, columns] = self.keys
        return matrix, columns

    def sum_vectors(self, vectors: np.ndarray) -> np.ndarray:
        """Return each row's weighted sum of `vectors`, which has one vector per entry.

        Unlike BLAS, the order of summation does not depend on the batch.
        """
        entry_count = len(self.keys)
        matrix = csr_array((self.weights, np.arange(entry_count), self.indptr), (len(self.indptr) - 1, entry_count))
        return matrix @ vectors

    def sum_duplicates(self) -> "SparseRows":
        """Sum the weights of duplicate keys in each row and sort the keys, which must be catalogue rows."""
        pairs, inverse = np.unique(self.row_indices << 32 | self.keys, return_inverse=True)
        indptr = np.searchsorted(pairs >> 32, np.arange(len(self.indptr)))
        sums = np.bincount(inverse, self.weights)
        return SparseRows(indptr, pairs.astype(np.int32), sums.astype(np.float32))

    def get_weights(self, requested: "SparseRows", default: float) -> np.ndarray:
        """Return the float32 weight in this matrix of each entry of `requested`, or `default` if it is absent.

        Both must have the same row count, and catalogue rows as keys, each at most once per row here.
        """
        pairs = self.row_indices << 32 | self.keys
        requested_pairs = requested.row_indices << 32 | requested.keys
        order = np.append(np.argsort(pairs), -1)
        indices = order[np.searchsorted(pairs, requested_pairs, sorter=order[:-1])]
        is_present = np.append(pairs, -1)[indices] == requested_pairs
        return np.append(self.weights, np.float32(default))[np.where(is_present, indices, -1)]

    def with_weights(self, weights: np.ndarray) -> "SparseRows":
        """Return a copy with `weights`, dropping the entries whose new weight is zero."""
        nonzero = np.flatnonzero(weights != 0)
        return SparseRows(
            np.searchsorted(nonzero, self.indptr), self.keys.take(nonzero), weights.take(nonzero).astype(np.float32)
        )


@kernel()
def _gather_rows(
    starts: np.ndarray, ends: np.ndarray, keys: np.ndarray, weights: np.ndarray, key_filter: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    max_entries = 0
    entry_count = np.uint64(0)
    mask = len(key_filter) - 1
    for row in range(len(starts)):
        max_entries += ends[row] - starts[row]
    indptr = np.empty(len(starts) + 1, np.int64)
    output_keys = np.empty(max_entries, keys.dtype)
    output_weights = np.empty(max_entries, np.float32)
    for row in range(len(starts)):
        indptr[row] = entry_count
        for entry in range(np.uint64(starts[row]), np.uint64(ends[row])):
            if key_filter[np.uint64(keys[entry] & mask)]:
                output_keys[entry_count] = keys[entry]
                output_weights[entry_count] = weights[entry]
                entry_count += np.uint64(1)
    indptr[-1] = entry_count
    return indptr, output_keys[:entry_count], output_weights[:entry_count]
