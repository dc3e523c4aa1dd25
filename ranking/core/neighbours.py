"""Packed item-to-item tables for the blend. Four bytes per entry keep cache misses per history low."""

from typing import NamedTuple

import numpy as np

from warmstart.common.kernels import kernel
from warmstart.ranking.core.sparse_rows import SparseRows, build_indptr

MAX_ROWS = 1 << 24
# A quantisation level is an 8-bit slice of a float32: 16 steps per power of two, from 2^-12 to 2^4.
_LEVEL_SHIFT = 19
_MIN_LEVEL_BITS = (127 - 12) << 4
STRENGTHS = ((np.arange(256, dtype=np.uint32) + _MIN_LEVEL_BITS) << _LEVEL_SHIFT).view(np.float32)


class Neighbours(NamedTuple):
    """Row n's links are `entries[indptr[n]:indptr[n + 1]]`, most useful first. Rows beyond `indptr` have none."""

    indptr: np.ndarray  # int64
    entries: np.ndarray  # uint32: the neighbour's row << 8 | the index of the link's strength in STRENGTHS

    @staticmethod
    def from_sparse_rows(table: SparseRows) -> "Neighbours":
        return Neighbours(table.indptr, pack_links(table.keys, table.weights))

    def select_rows(self, rows: np.ndarray) -> SparseRows:
        """Return the links of `rows`, unpacked into neighbour rows and strengths."""
        starts = self.indptr.take(rows, mode="clip")
        ends = self.indptr.take(rows + 1, mode="clip")
        indptr = build_indptr(ends - starts)
        return SparseRows(indptr, *_unpack_links(self.entries, starts, indptr))


NO_NEIGHBOURS = Neighbours(np.zeros(1, np.int64), np.empty(0, np.uint32))


@kernel()
def pack_links(rows: np.ndarray, strengths: np.ndarray) -> np.ndarray:
    """Return uint32 entries that combine each of `rows` with its quantised strength."""
    entries = np.empty(len(rows), np.uint32)
    for n in range(len(rows)):
        entries[n] = rows[n] << 8 | quantise_strength(strengths[n])
    return entries


@kernel()
def _unpack_links(entries: np.ndarray, starts: np.ndarray, indptr: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    keys = np.empty(indptr[-1], np.int32)
    weights = np.empty(indptr[-1], np.float32)
    for row, start in enumerate(starts):
        for n in range(indptr[row], indptr[row + 1]):
            entry = entries[start + n - indptr[row]]
            keys[n] = entry >> 8
            weights[n] = STRENGTHS[entry & 255]
    return keys, weights


@kernel(inline="always")
def quantise_strength(strength: float) -> int:
    """Return the index of the value in STRENGTHS that is nearest to `strength`."""
    bits = np.int64(np.float32(strength).view(np.int32))
    return min(max(int((bits + (1 << _LEVEL_SHIFT - 1)) >> _LEVEL_SHIFT) - _MIN_LEVEL_BITS, 0), 255)


@kernel()
def interleave_domains(row_sizes: np.ndarray, domain: np.ndarray, domain_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the permutation that orders each row's entries round-robin by domain, and each entry's round.

    Any prefix of a row in that order covers all domains. `row_sizes` has the number of entries in each
    row, and `domain` the domain of each entry.
    """
    order = np.empty(len(domain), np.int64)
    rounds = np.empty(len(domain), np.int64)
    domain_counts = np.zeros(domain_count, np.int64)
    round_offsets = np.zeros(len(domain) + 1, np.int64)
    start = 0
    for row_size in row_sizes:
        domain_counts[:] = 0
        round_offsets[: row_size + 1] = 0
        for entry in range(start, start + row_size):
            rounds[entry] = domain_counts[domain[entry]]
            domain_counts[domain[entry]] += 1
            round_offsets[rounds[entry] + 1] += 1
        for round_index in range(row_size):
            round_offsets[round_index + 1] += round_offsets[round_index]
        for entry in range(start, start + row_size):
            order[start + round_offsets[rounds[entry]]] = entry
            round_offsets[rounds[entry]] += 1
        start += row_size
    return order, rounds
