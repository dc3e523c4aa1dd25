"""Item-to-item tables from interaction counts: co-occurrence, successors and EASE."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import inv
from scipy.sparse import csr_array, diags_array

from warmstart.offline.training.collaborative.products import OverlappingRows, multiply_pruned, to_sparse_rows
from warmstart.ranking.core.sparse_rows import SparseRows

_COOCCURRENCE_RADIUS = 100  # in entries; bounds the work for a heavy user
# A window is (length, weight). It covers that many entries after a rating's basket, or before it if negative.
_LATER_WINDOWS = [(15, 0.4), (60, 0.5), (-25, 0.1)]
# These sum to about 1 / distance forwards, and to 0.3 / distance backwards.
_SUCCESSOR_WINDOWS = [(1, 0.5), (2, 0.25), (5, 0.14), (15, 0.11), (-1, 0.17), (-3, 0.09), (-15, 0.04)]
MAX_EASE_ITEMS = 3000  # the most rated, since the cost is cubic
_EASE_PENALTY = 200


class Sequences(NamedTuple):
    """Users' dated ratings in time order. A basket is the ratings of one user at one time, and has no inner order."""

    matrix: csr_array
    basket_indptr: np.ndarray  # offsets into the entries of `matrix`


class _Windows(NamedTuple):
    """Ranges of matrix entries, each with a weight. The arrays have shape (source entries, windows)."""

    starts: np.ndarray  # int64
    ends: np.ndarray  # int64
    weights: np.ndarray  # float32


def build_cooccurrence_table(
    matrix: csr_array, row_mask: np.ndarray, domain: np.ndarray, max_neighbours: int, damping: tuple[float, float]
) -> SparseRows:
    """Return, for each item in `row_mask`, the other items that its users rated.

    A count is divided by the user's rating count ** `damping[0]` and the item's degree ** `damping[1]`.
    """
    positions, user_starts, user_ends = _select_source_entries(matrix, row_mask)
    windows = _Windows(
        np.maximum(positions - _COOCCURRENCE_RADIUS, user_starts)[:, None],
        np.minimum(positions + _COOCCURRENCE_RADIUS + 1, user_ends)[:, None],
        ((user_ends - user_starts) ** -damping[0]).astype(np.float32)[:, None],
    )
    return _count_in_windows(matrix, positions, windows, damping[1], domain, max_neighbours)


def build_later_items_table(
    sequences: Sequences, row_mask: np.ndarray, domain: np.ndarray, max_neighbours: int
) -> SparseRows:
    """Return, for each item in `row_mask`, the items in its users' next few dozen interactions."""
    positions, windows = _find_sequence_windows(sequences, row_mask, _LATER_WINDOWS)
    return _count_in_windows(sequences.matrix, positions, windows, 0.85, domain, max_neighbours)


def build_successor_table(
    sequences: Sequences, row_mask: np.ndarray, domain: np.ndarray, max_neighbours: int
) -> SparseRows:
    """Return, for each item in `row_mask`, its immediate successors and, with less weight, nearby items."""
    positions, windows = _find_sequence_windows(sequences, row_mask, _SUCCESSOR_WINDOWS)
    return _count_in_windows(sequences.matrix, positions, windows, 0.6, domain, max_neighbours)


def build_two_hop_table(table: SparseRows, row_mask: np.ndarray, domain: np.ndarray, max_neighbours: int) -> SparseRows:
    """Return, for each item in `row_mask`, its neighbours' neighbours in `table`."""
    first_hop = table.with_weights(table.weights * row_mask[table.row_indices])
    return multiply_pruned(
        first_hop, table, np.ones(len(domain), np.float32), domain, max_neighbours, keep_diagonal=False
    )


def _select_source_entries(matrix: csr_array, row_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the positions of the entries of items in `row_mask`, sorted by item, and their users' entry ranges."""
    positions = np.flatnonzero(row_mask[matrix.indices])
    # Sort by item and then position, with both packed into one key.
    positions = np.sort(matrix.indices[positions].astype(np.int64) << 36 | positions) & (1 << 36) - 1
    users = np.repeat(np.arange(matrix.shape[0], dtype=np.int32), np.diff(matrix.indptr))[positions]
    return positions, matrix.indptr[users], matrix.indptr[users + 1]


def _find_sequence_windows(
    sequences: Sequences, row_mask: np.ndarray, window_sizes: Sequence[tuple[int, float]]
) -> tuple[np.ndarray, _Windows]:
    """Return the positions of the source entries, and their windows for each (length, weight) of `window_sizes`.

    A window that would end inside a basket is extended to all of it, and keeps its total weight.
    """
    positions, user_starts, user_ends = _select_source_entries(sequences.matrix, row_mask)
    basket_sizes = np.diff(sequences.basket_indptr)
    basket_starts = np.repeat(sequences.basket_indptr[:-1], basket_sizes)
    basket_ends = np.repeat(sequences.basket_indptr[1:], basket_sizes)
    own_starts = basket_starts[positions]
    own_ends = basket_ends[positions]
    starts, ends = np.empty((2, len(positions), len(window_sizes)), np.int64)
    weights = np.empty(starts.shape, np.float32)
    for index, (length, weight) in enumerate(window_sizes):
        if length > 0:
            entry_counts = np.minimum(length, user_ends - own_ends)
            starts[:, index] = own_ends
            ends[:, index] = basket_ends[own_ends + entry_counts - 1]
        else:
            entry_counts = np.minimum(-length, own_starts - user_starts)
            starts[:, index] = basket_starts[own_starts - entry_counts]
            ends[:, index] = own_starts
        weights[:, index] = weight * entry_counts / np.maximum(ends[:, index] - starts[:, index], 1)
    return positions, _Windows(starts, ends, weights)


def _count_in_windows(
    matrix: csr_array,
    positions: np.ndarray,
    windows: _Windows,
    source_exponent: float,
    domain: np.ndarray,
    max_neighbours: int,
) -> SparseRows:
    """Return, for the item of each entry at `positions`, the weighted count of the items in its `windows`.

    A link is divided by its source's degree ** `source_exponent` and its target's degree ** 0.3.
    """
    _, items, weights = to_sparse_rows(matrix)
    degrees = matrix.sum(axis=0) + 3
    sources = items[positions]
    source_weights = weights[positions] * (degrees**-source_exponent).astype(np.float32)[sources]
    strengths = windows.weights * source_weights[:, None]
    indptr = strengths.shape[1] * np.searchsorted(sources, np.arange(len(domain) + 1))
    return multiply_pruned(
        SparseRows(indptr, np.arange(strengths.size, dtype=np.int32), strengths.ravel()),
        OverlappingRows(windows.starts.ravel(), windows.ends.ravel(), items, weights),
        (degrees**-0.3).astype(np.float32),
        domain,
        max_neighbours,
        keep_diagonal=False,
    )


def fit_ease(matrix: csr_array, max_neighbours: int) -> SparseRows | None:
    """Return the positive weights of each popular item's ridge regression on the others (Steck 2019).

    Returns None if those items have at most half of the ratings, since most histories would not be covered.
    """
    degrees = matrix.sum(axis=0)
    item_count = matrix.shape[1]
    popular_rows = np.sort(np.argsort(-degrees, kind="stable")[:MAX_EASE_ITEMS])
    if degrees[popular_rows].sum() <= degrees.sum() / 2:
        return None
    lengths = matrix.sum(axis=1) + 1
    scaled_matrix = (diags_array((lengths / lengths.mean()) ** -0.3) @ matrix[:, popular_rows]).astype(np.float32)
    gram = (scaled_matrix.T @ scaled_matrix).toarray()
    gram[np.diag_indices_from(gram)] += max(_EASE_PENALTY, gram.max() / 100)
    weights = inv(gram, overwrite_a=True, assume_a="pos")
    weights /= -weights.diagonal()
    neighbour_count = min(max_neighbours, len(popular_rows))
    thresholds = np.partition(weights, -neighbour_count)[:, -neighbour_count, None]
    sources, targets = np.nonzero((weights >= thresholds) & (weights > 1e-6))
    return to_sparse_rows(
        csr_array((weights[sources, targets], (popular_rows[sources], popular_rows[targets])), (item_count, item_count))
    )
