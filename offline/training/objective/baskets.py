"""Training of the counts behind "bought together"."""

import numpy as np

from warmstart.offline.data.events import Events, get_conversion_mask, select_rows
from warmstart.ranking.core.sparse_rows import SparseRows, build_indptr
from warmstart.ranking.core.type_summary import get_basket_keys
from warmstart.ranking.model.feedback import LIKE, FeedbackLabeller
from warmstart.ranking.model.parts import BasketCounts
from warmstart.ranking.objective.baskets import build_baskets, get_repeated_time_mask
from warmstart.ranking.objective.complements import Complements

MAX_COMPLEMENTS = 64  # stored per item
_ROWS_PER_BLOCK = 512


def count_baskets(events: Events, labeller: FeedbackLabeller) -> BasketCounts | None:
    """Return the counts of the baskets of liked conversions in `events`, or None if there is no basket."""
    may_be_line = get_repeated_time_mask(events.times) & (events.times != 0)
    if events.orders is not None:
        may_be_line |= events.orders != 0
    lines = select_rows(events, may_be_line & get_conversion_mask(events))
    lines = select_rows(lines, labeller.label_ratings(lines.items, lines.values) == LIKE)
    baskets = build_baskets(lines.users, lines.items, get_basket_keys(lines.times, lines.orders))
    if not len(baskets.users):
        return None
    complements = Complements(BasketCounts(), baskets)
    item_users = baskets.count_item_users()
    blocks = np.array_split(np.arange(len(item_users)), len(item_users) // _ROWS_PER_BLOCK + 1)
    pair_users = SparseRows.vstack([_select_best_pairs(complements, rows) for rows in blocks])
    return BasketCounts(pair_users, item_users, baskets.count_users())


def _select_best_pairs(complements: Complements, rows: np.ndarray) -> SparseRows:
    """Return the user counts of the MAX_COMPLEMENTS pairs with the highest scores for each of `rows`."""
    counts = complements.count_users(rows)
    order = np.lexsort((-complements.score_counts(rows, counts), counts.row_indices))
    order = order[np.arange(len(order)) - counts.indptr[counts.row_indices] < MAX_COMPLEMENTS]
    return SparseRows(
        build_indptr(np.minimum(counts.sizes, MAX_COMPLEMENTS)), counts.keys[order], counts.weights[order]
    )
