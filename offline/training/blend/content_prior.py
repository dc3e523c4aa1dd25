"""Content links for items with few users, whose behavioural links are mostly coincidence.

    strength = _MAX_STRENGTH * (1 - users / _SUFFICIENT_USERS) * relevance / the row's best relevance
    relevance = similarity * (1 + the target's users) ^ _USERS_POWER

This is a prior, and is not fitted: a hit rate on long histories does not notice one item's wrong links.
"""

import numpy as np

from warmstart.offline.training.blend.features import get_median_row_max, get_row_maxima
from warmstart.ranking.core.sparse_rows import SparseRows

_MAX_STRENGTH = 4.0  # relative to a typical item's best behavioural link
_SUFFICIENT_USERS = 100
_USERS_POWER = 0.15


def build_content_prior(similar: SparseRows, user_counts: np.ndarray) -> SparseRows:
    """Return the links of each item that has users, but fewer than _SUFFICIENT_USERS, strongest first.

    `similar` holds the content neighbours, and `user_counts` is indexed by row.
    """
    source_weights = _MAX_STRENGTH * np.maximum(1 - user_counts / _SUFFICIENT_USERS, 0) * (user_counts > 0)
    # An item whose best match is weaker than is typical gets weaker links.
    best_similarities = get_row_maxima(similar)
    source_weights *= np.minimum(best_similarities / get_median_row_max(similar), 1)
    relevance = similar.with_weights(similar.weights * (1 + user_counts[similar.keys]) ** _USERS_POWER)
    source_weights /= np.maximum(get_row_maxima(relevance), 1e-20)
    links = relevance.with_weights(relevance.weights * source_weights[relevance.row_indices])
    # The bits of a positive float increase with its value, so one sort orders by source, then by strength.
    order = np.argsort((links.row_indices << 32) - links.weights.view(np.int32), kind="stable")
    return SparseRows(links.indptr, links.keys[order], links.weights[order])
