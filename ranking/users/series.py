"""Evidence for the items that follow a user's latest items in a series. It decays as ratings accumulate."""

import numpy as np

from warmstart.ranking.core.batches import Histories
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.features.series import SeriesOrder
from warmstart.ranking.live.signals import LiveSignals

_LOOKAHEAD_ITEMS = 3
_SERIES_WEIGHT = 4  # for the immediate successor; a typical best link is 1, and content links come near that
_HALF_WEIGHT_RATINGS = 10  # the evidence is halved once both items have this many ratings


def compute_series_evidence(
    histories: Histories, weights: np.ndarray, series: SeriesOrder, live: LiveSignals
) -> SparseRows:
    """Return per-user evidence for series successors. `weights` is per entry.

    Evidence is later multiplied by its item's trend. A successor that nobody has seen has none, so it gets the typical.
    """
    ratings = live.counts.ratings
    entries = np.flatnonzero(weights > 0)
    successors = series.get_successors(histories.rows[entries], _LOOKAHEAD_ITEMS)
    sources = entries[successors.row_indices]
    min_ratings = np.minimum(
        ratings.take(histories.rows[sources], mode="clip"), ratings.take(successors.keys, mode="clip")
    )
    evidence = _SERIES_WEIGHT * weights[sources] * successors.weights / (1 + min_ratings / _HALF_WEIGHT_RATINGS)
    deficits = live.get_trend_deficits(successors.keys)
    return SparseRows(np.searchsorted(sources, histories.indptr), successors.keys, evidence * deficits)
