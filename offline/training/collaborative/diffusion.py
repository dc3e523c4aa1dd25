"""Diffusion: random walks on the user-item graph of all domains. One round trip is item -> user -> item.

A walk's cost is linear in the data, so their number is bounded and each starts from a group of similar items.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from scipy.sparse import csr_array, diags_array

from warmstart.offline.training.collaborative.factors import normalise_degrees
from warmstart.offline.training.collaborative.products import (
    RowBlock,
    concatenate_blocks,
    get_domain_quotas,
    get_thread_count,
    multiply_pruned,
    to_csr_array,
    to_sparse_rows,
)
from warmstart.offline.training.progress import Progress
from warmstart.ranking.core.sparse_rows import SparseRows

_WORK_BUDGET = 1.35e9
_MIN_GROUPS = 512
_ITEM_WORK = 4  # a walk costs 1 per rating, and this much per item
_WALKS_PER_BATCH = 32
_POPULARITY_EXPONENT = 0.25  # a reached item's mass is multiplied by its degree to this power


class Diffusion:
    """The end-point distributions of walks from each item group, after each number of round trips in `trips`."""

    def __init__(
        self,
        matrix: csr_array,
        vectors: np.ndarray,
        domain: np.ndarray,
        trips: Sequence[int],
        max_neighbours: int,
        progress: Progress,
    ) -> None:
        degrees = matrix.sum(axis=0)
        rated_rows = np.flatnonzero(degrees)
        group_size = int(
            np.ceil(len(rated_rows) / max(_WORK_BUDGET / (matrix.nnz + _ITEM_WORK * len(rated_rows)), _MIN_GROUPS))
        )
        groups = [
            group
            for domain_index in np.unique(domain[rated_rows])
            for group in split_into_groups(vectors, rated_rows[domain[rated_rows] == domain_index], group_size)
        ]
        order = np.concatenate(groups)
        indptr = np.cumsum([0, *map(len, groups)])
        self._group_membership = csr_array(
            (np.ones(len(order), np.float32), order, indptr), (len(groups), len(domain))
        ).T.tocsr()
        self._domain = domain
        self._max_neighbours = max_neighbours
        # In this order each domain's items are contiguous, and items with the same users are adjacent.
        graph = normalise_degrees(matrix, 0.4, 1e-9)[:, order]
        degrees = degrees[order]
        domain_quotas = get_domain_quotas(domain, max_neighbours)
        graph_transposed = graph.T.tocsr()
        scale = degrees.astype(np.float32) ** _POPULARITY_EXPONENT
        domain_offsets = np.searchsorted(domain[order], range(len(domain_quotas) + 1))

        def run_walk_batch(first_group: int) -> list[RowBlock]:
            starts = indptr[first_group : first_group + _WALKS_PER_BATCH + 1]
            mass = np.zeros((len(order), len(starts) - 1), np.float32)
            trip_blocks = []
            positions = np.arange(starts[0], starts[-1])
            mass[positions, np.searchsorted(starts, positions, "right") - 1] = np.sqrt(degrees[positions])
            for trip in range(1, max(trips) + 1):
                mass = graph_transposed @ (graph @ mass)
                if trip in trips:
                    counts, columns, shares = _select_top_shares(
                        np.multiply(mass.T, scale, order="C"), domain_offsets, domain_quotas[domain[order[starts[:-1]]]]
                    )
                    trip_blocks.append((counts, order[columns].astype(np.int32), shares))
            advance(len(starts) - 1)
            return trip_blocks

        with progress.track_step("Diffusing", len(groups)) as advance, ThreadPoolExecutor(get_thread_count()) as pool:
            batch_results = list(pool.map(run_walk_batch, range(0, len(groups), _WALKS_PER_BATCH)))
        self._end_distributions = dict(
            zip(sorted(trips), map(concatenate_blocks, zip(*batch_results, strict=True)), strict=True)
        )

    def walk_from_own_group(self, trips: int, row_mask: np.ndarray) -> SparseRows:
        """Return, for each item in `row_mask`, the end-point distribution of its group after `trips` round trips."""
        distributions = self._end_distributions[trips]
        group_indices = self._group_membership.indices[row_mask[np.diff(self._group_membership.indptr) > 0]]
        counts = np.zeros(len(row_mask), np.int64)
        counts[row_mask] = np.diff(distributions.indptr)[group_indices]
        return to_sparse_rows(to_csr_array(distributions, len(row_mask))[group_indices])._replace(
            indptr=np.append(0, np.cumsum(counts))
        )

    def walk_via_neighbours(self, trips: int, row_mask: np.ndarray, neighbours: SparseRows) -> SparseRows:
        """Return, for each item in `row_mask`, the weighted mean of its `neighbours`' groups' distributions.

        This adds one item-specific round trip before the `trips` that a group shares.
        """
        first_step = to_csr_array(neighbours) @ self._group_membership
        first_step = diags_array(row_mask / np.maximum(first_step.sum(axis=1), 1e-20)) @ first_step
        ones = np.ones(len(row_mask), np.float32)
        return multiply_pruned(
            to_sparse_rows(first_step),
            self._end_distributions[trips],
            ones,
            self._domain,
            self._max_neighbours,
            keep_diagonal=False,
        )


def split_into_groups(vectors: np.ndarray, rows: np.ndarray, max_size: int) -> list[np.ndarray]:
    """Split `rows` into groups of at most `max_size`, by recursive bisection along the principal axis."""
    if len(rows) <= max_size or max_size == 1:
        return np.split(rows, range(max_size, len(rows), max_size))
    sample = vectors[rows[:: len(rows) // 1024 + 1]].astype(np.float32)
    sample -= sample.mean(axis=0)
    axis = sample[0]
    for _ in range(3):  # power iteration
        axis = axis @ sample.T @ sample
        axis /= np.abs(axis).max() + 1e-20
    rows = rows[np.argsort(vectors[rows] @ axis, kind="stable")]
    split_index = -(-len(rows) // (2 * max_size)) * max_size
    lower_groups = split_into_groups(vectors, rows[:split_index], max_size)
    upper_groups = split_into_groups(vectors, rows[split_index:], max_size)
    return lower_groups + upper_groups


def _select_top_shares(values: np.ndarray, domain_offsets: np.ndarray, domain_quotas: np.ndarray) -> RowBlock:
    """Return the largest entries of each row of `values`, divided by the row's sum.

    Keeps `domain_quotas[row, n]` entries from the columns `domain_offsets[n]:domain_offsets[n + 1]`.
    """
    counts = []
    columns = []
    shares = []
    for row, row_quotas in zip(values, domain_quotas, strict=True):
        top_columns = np.concatenate(
            [
                start
                + (np.argpartition(row[start:end], -quota)[-quota:] if quota < end - start else np.arange(end - start))
                for start, end, quota in zip(domain_offsets[:-1], domain_offsets[1:], row_quotas, strict=True)
            ]
        )
        top_columns = top_columns[row[top_columns] > 0]
        counts.append(len(top_columns))
        columns.append(top_columns)
        shares.append(row[top_columns] / row.sum())
    return np.array(counts), np.concatenate(columns), np.concatenate(shares)
