"""Merging of the weighted tables into one, so that ranking cost does not depend on the number of signals."""

from collections.abc import Mapping

import numpy as np

from warmstart.offline.training.collaborative.products import (
    OverlappingRows,
    RowBlock,
    build_in_blocks,
    get_domain_quotas,
    multiply_block,
)
from warmstart.ranking.core.neighbours import interleave_domains
from warmstart.ranking.core.sparse_rows import SparseRows


def merge_tables(
    tables: Mapping[str, SparseRows],
    weights: Mapping[str, np.ndarray],
    item_multipliers: np.ndarray,
    domain: np.ndarray,
    max_neighbours: int,
) -> SparseRows:
    """Return the weighted sum of `tables`, with domains interleaved in each row so that any prefix covers all.

    Each table's `weights` (2,) and `item_multipliers` (2, items) apply to cross-domain links at index 0,
    and to links within a domain at index 1.
    """
    domain_quotas = get_domain_quotas(domain, max_neighbours)
    ones = np.ones(len(domain), np.float32)

    def merge_block(start_row: int, end_row: int) -> RowBlock:
        weighted = [
            scale_links(table, weights[name], item_multipliers, domain, start_row, end_row)
            for name, table in tables.items()
        ]
        offsets = np.cumsum([0, *(len(table.keys) for table in weighted[:-1])])
        indptr = np.column_stack([table.indptr for table in weighted]) + offsets
        _, rows, strengths = map(np.concatenate, zip(*weighted, strict=True))
        right = OverlappingRows(indptr[:-1].ravel(), indptr[1:].ravel(), rows, strengths)
        window_indices = np.arange(len(right.starts), dtype=np.int32)
        summation_matrix = SparseRows(
            len(tables) * np.arange(end_row - start_row + 1), window_indices, np.ones(len(window_indices), np.float32)
        )
        counts, rows, strengths = multiply_block(
            start_row, summation_matrix, right, ones, domain, domain_quotas, keep_diagonal=False
        )
        order, _ = interleave_domains(counts, domain[rows], len(domain_quotas))
        return counts, rows[order], strengths[order]

    return build_in_blocks(len(domain), merge_block) if tables else SparseRows.empty(len(domain), np.int32)


def scale_links(
    table: SparseRows,
    weights: np.ndarray,
    item_multipliers: np.ndarray,
    domain: np.ndarray,
    start_row: int,
    end_row: int,
) -> SparseRows:
    """Return rows `start_row:end_row` of `table`, each link scaled by its weight and its target's multiplier."""
    indptr = table.indptr[start_row : end_row + 1]
    rows = table.keys[indptr[0] : indptr[-1]]
    strengths = table.weights[indptr[0] : indptr[-1]]
    is_same_domain = np.repeat(domain[start_row:end_row], np.diff(indptr)) == domain[rows]
    multipliers = np.where(
        is_same_domain,
        np.float32(weights[1]) * item_multipliers[1, rows],
        np.float32(weights[0]) * item_multipliers[0, rows],
    )
    return SparseRows(indptr - indptr[0], rows, strengths * multipliers)
