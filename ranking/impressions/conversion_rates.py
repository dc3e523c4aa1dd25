"""Per-item score factors from all users' impressions.

expected = sum, over the users who were shown the item, of their list's conversion rate at its position
factor   = (conversions + 8) / (expected + 8), clipped to [1/4, 4]

A list's conversion rate at 1-based position p is its base rate * p ^ -decay, where decay is the site's
maximum a posteriori estimate.
"""

from typing import NamedTuple

import numpy as np

from warmstart.ranking.core.batches import Histories
from warmstart.ranking.core.clock import compute_now_ms
from warmstart.ranking.impressions.exposures import LIST_GROUP_COUNT, POSITION_COUNT, Exposure, get_exposure_ttl_ms
from warmstart.ranking.model.catalogue import Catalogue

_PRIOR_CONVERSIONS = 8
_MAX_FACTOR = 4
_DECAY_GRID = np.arange(21) / 20
_PRIOR_DECAY_MEAN = 0.5
_PRIOR_DECAY_STD = 0.3
_PRIOR_LIST_CONVERSIONS = 20  # prior strength that shrinks a list's rate towards the site's
_FIXED_POINT_SCALE = 1 << 24  # rates are summed as integers, so the order of summation does not matter


class SiteExposures(NamedTuple):
    """All users' exposures."""

    exposures: Histories
    until_ms: int  # later than every impression ever received
    impression_ttl_ms: int


class ImpressionSignals(NamedTuple):
    now: int  # the time to which fatigue is decayed
    since: int  # earlier impressions are ignored
    user_count: int  # users with at least one impression
    audience_sizes: np.ndarray  # int64 by row: users who were shown the item; rows beyond the end have none
    factors: np.ndarray  # float64 by row


def compute_impression_signals(
    site_exposures: SiteExposures, catalogue: Catalogue, now: int
) -> ImpressionSignals | None:
    """Return the signals, or None if no exposure counts. `now` is the clock of the views and ratings."""
    since = max(now, site_exposures.until_ms) - get_exposure_ttl_ms(site_exposures.impression_ttl_ms)
    exposures = site_exposures.exposures.filter_entries(
        (site_exposures.exposures.times >= since) & (site_exposures.exposures.rows >= 0)
    )
    exposures = exposures.filter_entries(catalogue.domain[exposures.rows] >= 0)
    if not len(exposures.rows):
        return None
    rows = catalogue.groups.get_primary_rows(exposures.rows)
    exposure = Exposure.unpack(exposures, catalogue)
    cells = exposure.list_groups * POSITION_COUNT + exposure.positions
    impression_counts, conversion_counts = (
        np.bincount(selected_cells, minlength=LIST_GROUP_COUNT * POSITION_COUNT).reshape(
            LIST_GROUP_COUNT, POSITION_COUNT
        )
        for selected_cells in (cells, cells[exposure.is_converted])
    )
    fixed_point_rates = np.rint(_FIXED_POINT_SCALE * estimate_position_rates(impression_counts, conversion_counts))
    expected_conversions = np.bincount(rows, fixed_point_rates.ravel()[cells], catalogue.size) / _FIXED_POINT_SCALE
    conversions = np.bincount(rows[exposure.is_converted], minlength=catalogue.size)
    factors = (conversions + _PRIOR_CONVERSIONS) / (expected_conversions + _PRIOR_CONVERSIONS)
    return ImpressionSignals(
        now=compute_now_ms(exposures.indptr, exposures.times, now),
        since=since,
        user_count=int(np.count_nonzero(np.diff(exposures.indptr))),
        audience_sizes=np.bincount(rows, minlength=catalogue.size),
        factors=factors.clip(1 / _MAX_FACTOR, _MAX_FACTOR),
    )


def estimate_position_rates(impression_counts: np.ndarray, conversion_counts: np.ndarray) -> np.ndarray:
    """Return smoothed conversion rates from counts of shape (list groups, positions), in the same shape.

    Raw rates by position would absorb item quality if few positions are used or the best items are on top.
    """
    log_positions = np.log(np.arange(1, impression_counts.shape[1] + 1))
    list_conversions = conversion_counts.sum(axis=1)
    curves = np.exp(-_DECAY_GRID[:, None] * log_positions)
    weighted_impressions = np.einsum("dp,lp->dl", curves, impression_counts)  # impressions weighted by position
    log_likelihoods = -_DECAY_GRID * (conversion_counts.sum(axis=0) * log_positions).sum() - (
        list_conversions * np.log(weighted_impressions.clip(1e-9))
    ).sum(axis=1)
    best_decay_index = np.argmax(log_likelihoods - ((_DECAY_GRID - _PRIOR_DECAY_MEAN) / _PRIOR_DECAY_STD) ** 2 / 2)
    site_rate = list_conversions.sum() / weighted_impressions[best_decay_index].sum()
    list_rates = (
        site_rate
        * (list_conversions + _PRIOR_LIST_CONVERSIONS)
        / (site_rate * weighted_impressions[best_decay_index] + _PRIOR_LIST_CONVERSIONS)
    )
    return np.minimum(list_rates[:, None] * curves[best_decay_index], 1)
