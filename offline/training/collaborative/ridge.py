"""Ridge regressions between items, solved in overlapping blocks so that the cost is linear in the catalogue.

With G the Gram matrix of a block's degree-normalised columns, its links are (G + penalty * I)^-1 G. Unlike a
co-occurrence count, such a link discounts what the other items of the block already explain.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.sparse import csr_array

from warmstart.offline.training.collaborative.diffusion import split_into_groups
from warmstart.offline.training.collaborative.factors import normalise_degrees
from warmstart.offline.training.collaborative.products import RowBlock, concatenate_blocks, get_thread_count
from warmstart.ranking.core.sparse_rows import SparseRows, build_indptr

MAX_RIDGE_ITEMS = 100_000  # rated ones; on a larger catalogue this table would dominate training time
_GROUP_SIZE = 256  # the items whose links one block gives
_BLOCK_SIZE = 896  # a group, and the items that co-occur with it most
_PENALTY = 10  # relative to the mean of the Gram matrix's diagonal
_USER_EXPONENT = 0.35
# A link is multiplied by its source's and its target's degree to these powers.
_SOURCE_EXPONENT = -0.3
_TARGET_EXPONENT = 0.33


def fit_local_ridge(matrix: csr_array, vectors: np.ndarray, max_neighbours: int) -> SparseRows:
    """Return each rated item's largest positive links, in no order. Items with similar `vectors` share a block."""
    degrees = matrix.sum(axis=0).astype(np.float32)
    rated_rows = np.flatnonzero(degrees)
    graph = normalise_degrees(matrix, _USER_EXPONENT, 1).T.tocsr()
    penalty = _PENALTY * np.square(graph.data).sum() / len(rated_rows)

    def solve_block(group: np.ndarray) -> RowBlock:
        cooccurrences = graph @ graph[group].sum(axis=0)
        cooccurrences[group] = 0
        others = np.flatnonzero(cooccurrences)
        rows = np.append(group, others[np.argsort(-cooccurrences[others], kind="stable")])[:_BLOCK_SIZE]
        columns = graph[rows]
        gram = (columns @ columns.T).toarray()
        factor = cho_factor(gram + penalty * np.eye(len(rows), dtype=np.float32), check_finite=False)
        weights = cho_solve(factor, gram[:, : len(group)], check_finite=False).T
        weights *= np.outer(degrees[group] ** _SOURCE_EXPONENT, degrees[rows] ** _TARGET_EXPONENT)
        np.fill_diagonal(weights, 0)
        count = min(max_neighbours, len(rows))
        indices = np.argpartition(weights, -count)[:, -count:]
        weights = np.take_along_axis(weights, indices, axis=1)
        is_positive = weights > 0
        return is_positive.sum(axis=1), rows[indices[is_positive]].astype(np.int32), weights[is_positive]

    groups = split_into_groups(vectors, rated_rows, _GROUP_SIZE)
    with ThreadPoolExecutor(get_thread_count()) as pool:
        table = concatenate_blocks(pool.map(solve_block, groups))
    sizes = np.zeros(len(degrees), np.int64)
    sizes[np.concatenate(groups)] = table.sizes
    return table.select_rows(np.argsort(np.concatenate(groups)))._replace(indptr=build_indptr(sizes))
