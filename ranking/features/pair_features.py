"""Per-field term overlap of item pairs, and the published method's seven pair features."""

from typing import NamedTuple

import numpy as np

from warmstart.common.kernels import kernel
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.features.terms import FIELD_SHIFT, FIELDS, LANGUAGE, PARENT, TYPE

_FIELD_COUNT = len(FIELDS)
_BLOOM_FILTER_SIZE = 1 << 14  # indexed by the low bits of a term key


class TermOverlap(NamedTuple):
    """Statistics of the terms that both items of a pair have. Each is float32 (pairs, fields)."""

    counts: np.ndarray  # number of shared terms
    sums: np.ndarray  # sum over shared terms of (left weight + right weight) / 2
    products: np.ndarray  # sum over shared terms of left weight * right weight


def compute_overlap(
    left: SparseRows, right: SparseRows, left_indices: np.ndarray, right_indices: np.ndarray
) -> TermOverlap:
    """Return the overlap of `left[left_indices[i]]` and `right[right_indices[i]]`. Rows must be sorted by key."""
    return TermOverlap(*_compute_overlap(left, right, left_indices.astype(np.int64), right_indices.astype(np.int64)))


def sum_by_field(terms: SparseRows, values: np.ndarray | None = None) -> np.ndarray:
    """Return float32 (items, fields): the sum of `values` (one per term), or the term count if it is None."""
    cell_indices = terms.row_indices * _FIELD_COUNT + (terms.keys >> FIELD_SHIFT)
    return (
        np.bincount(cell_indices, values, len(terms.sizes) * _FIELD_COUNT).astype(np.float32).reshape(-1, _FIELD_COUNT)
    )


def compute_jaccard(intersection_size: np.ndarray, left_size: np.ndarray, right_size: np.ndarray) -> np.ndarray:
    """Return intersection / (left + right - intersection), or 0 for two empty sets."""
    return intersection_size / np.maximum(left_size + right_size - intersection_size, np.float32(1e-6))


def compute_pair_features(terms: SparseRows, left_indices: np.ndarray, right_indices: np.ndarray) -> np.ndarray:
    """Return float32 (pairs, fields). Type and language are 1 if equal; `get_levels` gives their values.

    IDF-weighted `terms` give the published features; count-weighted ones give term frequencies.
    """
    overlap = compute_overlap(terms, terms, left_indices, right_indices)
    ancestor_counts = sum_by_field(terms)[:, PARENT]
    features = overlap.sums
    features[:, [TYPE, LANGUAGE]] = overlap.counts[:, [TYPE, LANGUAGE]]
    features[:, PARENT] = compute_jaccard(
        overlap.counts[:, PARENT], ancestor_counts[left_indices], ancestor_counts[right_indices]
    )
    return features


def get_levels(terms: SparseRows, field: int) -> np.ndarray:
    """Return each item's term key for the categorical `field` (type or language), or -1 if it has none."""
    levels = np.full(len(terms.sizes), -1)
    in_field = terms.keys >> FIELD_SHIFT == field
    levels[terms.row_indices[in_field]] = terms.keys[in_field]
    return levels


@kernel()
def _compute_overlap(
    left: SparseRows, right: SparseRows, left_indices: np.ndarray, right_indices: np.ndarray
) -> np.ndarray:
    """Return the `TermOverlap` arrays, stacked as (3, pairs, fields).

    Consecutive pairs usually share a left row. Its terms are put in a Bloom filter, which rejects most of
    a right row's terms before the merge.
    """
    left_indptr, left_keys, left_weights = left
    right_indptr, right_keys, right_weights = right
    overlap = np.zeros((3, len(left_indices), _FIELD_COUNT), np.float32)
    bloom_filter = np.zeros(_BLOOM_FILTER_SIZE, np.bool_)
    start = end = 0
    for pair in range(len(left_indices)):
        if pair == 0 or left_indices[pair] != left_indices[pair - 1]:
            for key in left_keys[start:end]:
                bloom_filter[np.uint64(key & (_BLOOM_FILTER_SIZE - 1))] = False
            start = left_indptr[left_indices[pair]]
            end = left_indptr[left_indices[pair] + 1]
            for key in left_keys[start:end]:
                bloom_filter[np.uint64(key & (_BLOOM_FILTER_SIZE - 1))] = True
        left_entry = start
        for right_entry in range(right_indptr[right_indices[pair]], right_indptr[right_indices[pair] + 1]):
            key = right_keys[np.uint64(right_entry)]
            if bloom_filter[np.uint64(key & (_BLOOM_FILTER_SIZE - 1))]:
                while left_entry < end and left_keys[np.uint64(left_entry)] < key:
                    left_entry += 1
                if left_entry < end and left_keys[left_entry] == key:
                    field = key >> FIELD_SHIFT
                    overlap[0, pair, field] += 1
                    overlap[1, pair, field] += (left_weights[left_entry] + right_weights[right_entry]) / 2
                    overlap[2, pair, field] += left_weights[left_entry] * right_weights[right_entry]
                    left_entry += 1
    return overlap
