"""Measures how well an item's content neighbours predict what else its users view.

The neighbours are found without any ratings, so each sampled item is scored as if it were new.
"""

import numpy as np
from scipy.sparse import csr_array, diags_array

from warmstart.offline.data.coviews import CoviewFactors
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.model.parts import DEFAULT_CONTENT_LIFT
from warmstart.ranking.users.content_fallback import SIMILARITY_POWER

_MAX_SAMPLED_ITEMS = 1000
_PRIOR_ITEMS = 10  # the weight of DEFAULT_CONTENT_LIFT
_MIN_LIFT = 1.05  # so that content still orders equally popular items


def fit_content_lift(similar: SparseRows, coviews: CoviewFactors, domain: np.ndarray, seed: int) -> float:
    """Return the share of an item's co-views that go to its `similar` items, over their share of all co-views.

    Both are summed over a sample of items. A user's co-views with one item add up to 1.
    """
    left, right = coviews
    right = (diags_array(1 / np.maximum(right.sum(axis=1) - 1, 1)) @ right).T.tocsr()  # (items, segments)
    totals = left @ right.sum(axis=0) - left.multiply(right).sum(axis=1)  # without each item's co-views with itself
    rows = np.random.default_rng(seed).permutation(np.flatnonzero((totals > 1e-3) & (similar.sizes > 0)))
    rows = rows[:_MAX_SAMPLED_ITEMS]
    similar = similar.select_rows(rows)
    weights = similar.weights**SIMILARITY_POWER * (domain[similar.keys] == domain[rows[similar.row_indices]])
    neighbours = csr_array((weights, similar.keys, similar.indptr), (len(rows), len(domain)))
    observed = float((left[rows].multiply(neighbours @ right).sum(axis=1) / totals[rows]).sum())
    expected = float(((neighbours @ totals) / np.bincount(domain, totals)[domain[rows]]).sum())
    if expected <= 0:
        return DEFAULT_CONTENT_LIFT
    lift = (len(rows) * observed / expected + _PRIOR_ITEMS * DEFAULT_CONTENT_LIFT) / (len(rows) + _PRIOR_ITEMS)
    return round(max(lift, _MIN_LIFT), 2)
