"""Measures how well behavioural links cover each history entry.

An entry is uncovered if its item is new or unrated, or if the items that were liked with it are no longer listed.
"""

from collections.abc import Iterable

import numpy as np

from warmstart.common.kernels import kernel
from warmstart.ranking.core.neighbours import Neighbours
from warmstart.ranking.live.signals import LiveSignals
from warmstart.ranking.model.catalogue import Catalogue

_INSPECTED_LINKS = 16  # an item's strongest links within its domain
_REQUIRED_LINKS = 8  # listed targets among those, for full coverage
_REQUIRED_LIVE_LIKES = 20  # likes of an item from which its live links count in full
_MAX_BUDGET_FACTOR = 16


def compute_link_budget_factor(catalogue: Catalogue) -> int:
    """Return how many times more links must be read so that as many reach a listed item as if all were listed.

    It is a power of two, so that few changes of availability alter every user's list.
    """
    is_rated = catalogue.model.popularity.ratings > 0
    listed_count = np.count_nonzero(is_rated & catalogue.listed[: len(is_rated)])
    return min(2 ** int(np.log2((np.count_nonzero(is_rated) + 1) / (listed_count + 1))), _MAX_BUDGET_FACTOR)


def compute_link_coverage(
    rows: np.ndarray, trained_tables: Iterable[Neighbours], live: LiveSignals, catalogue: Catalogue
) -> np.ndarray:
    """Return float32 per element of `rows`: from 0 without links to listed items, to 1 with enough of them."""
    coverage = np.zeros(len(rows), np.float32)
    full_support = np.ones(len(rows), np.float32)
    for table in trained_tables:
        _update_coverage(coverage, rows, table, full_support, catalogue.domain, catalogue.listed)
    live_support = np.minimum(live.counts.likes.take(rows, mode="clip") / _REQUIRED_LIVE_LIKES, 1, dtype=np.float32)
    _update_coverage(coverage, rows, live.together, live_support, catalogue.domain, catalogue.listed)
    return coverage


@kernel()
def _update_coverage(
    coverage: np.ndarray,
    rows: np.ndarray,
    table: Neighbours,
    support: np.ndarray,
    domain: np.ndarray,
    listed: np.ndarray,
) -> None:
    """Raise each element of `coverage` to its `support` times the share of the required links that `table` has."""
    indptr, entries = table
    for index, row in enumerate(rows):
        if coverage[index] >= support[index] or row >= len(indptr) - 1:
            continue
        inspected_count = 0
        listed_count = 0
        for link in range(indptr[row], indptr[row + 1]):
            target = entries[link] >> 8
            if domain[target] == domain[row]:
                inspected_count += 1
                listed_count += listed[target]
                if inspected_count == _INSPECTED_LINKS or listed_count == _REQUIRED_LINKS:
                    break
        coverage[index] = max(coverage[index], support[index] * listed_count / _REQUIRED_LINKS)
