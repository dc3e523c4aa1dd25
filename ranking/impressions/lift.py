"""Conversion rates and lifts, with 95% confidence intervals.

One user's impressions are correlated, so the user is the sampling unit. Variances come from a
leave-one-user-out jackknife, and intervals are Student's t on the log rate, with fewer degrees of
freedom when a few users dominate the variance.
"""

import math
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct
from scipy.special import stdtrit

MIN_CONVERTING_USERS = 30  # a group with fewer gets no interval
_MIN_EXPECTED_CONVERTING_USERS = 10  # in the smaller group, for a comparison without intervals
_MIN_DECISIVE_Z = 3.5  # far above 1.96, because the sum over a few converting users is skewed

Verdict = Literal["better", "worse", "too early to tell"]


class Estimate(Struct, frozen=True):
    value: float
    low: float | None = None
    high: float | None = None


class GroupCounts(NamedTuple):
    """Impression and conversion counts of one experiment group, by user."""

    impressions: np.ndarray
    conversions: np.ndarray  # number of those impressions that converted

    @property
    def rate(self) -> float:
        return float(self.conversions.sum() / self.impressions.sum())


class _Variance(NamedTuple):
    """The jackknife variance of a log rate."""

    value: float
    sum_of_squares: float  # sum of the squares of each user's contribution to `value`


def estimate_conversion_rate(group: GroupCounts) -> Estimate:
    """Return the conversion rate of `group`, with the upper bound capped at 1."""
    estimate = _build_estimate(group.rate, _compute_jackknife_variance(group))
    return Estimate(estimate.value, estimate.low, estimate.high and min(estimate.high, 1))


def estimate_lift(group: GroupCounts, control: GroupCounts) -> Estimate | None:
    """Return `group.rate / control.rate - 1`, or None if `control` has no conversions."""
    if not control.rate:
        return None
    ratio = _build_estimate(
        group.rate / control.rate, _compute_jackknife_variance(group), _compute_jackknife_variance(control)
    )
    return Estimate(ratio.value - 1, *(bound - 1 for bound in (ratio.low, ratio.high) if bound is not None))


def get_verdict(estimate: Estimate | None) -> Verdict:
    """Return "better" or "worse" if the lift's interval excludes 0, and otherwise "too early to tell"."""
    if not estimate or estimate.low is None or estimate.high is None or estimate.low <= 0 <= estimate.high:
        return "too early to tell"
    return "better" if estimate.low > 0 else "worse"


def compare_means(totals: np.ndarray, control_totals: np.ndarray) -> Verdict:
    """Return a verdict on two groups' totals by user, where one has too few converting users for an interval.

    If the groups are alike, the difference of their means has the variance pooled_variance * (1/n + 1/m).
    """
    pooled = np.concatenate([totals, control_totals])
    converting_count = np.count_nonzero(pooled)
    expected_count = converting_count * min(len(totals), len(control_totals)) / len(pooled)
    if converting_count < MIN_CONVERTING_USERS or expected_count < _MIN_EXPECTED_CONVERTING_USERS:
        return "too early to tell"
    margin = _MIN_DECISIVE_Z * math.sqrt(pooled.var(ddof=1) * (1 / len(totals) + 1 / len(control_totals)))
    difference = float(totals.mean() - control_totals.mean())
    return get_verdict(Estimate(difference, difference - margin, difference + margin))


def estimate_mean(totals: np.ndarray) -> Estimate:
    """Return the mean of `totals`, which are by user and not negative."""
    return _build_estimate(float(totals.mean()), _compute_jackknife_variance(count_once_per_user(totals)))


def count_once_per_user(totals: np.ndarray) -> GroupCounts:
    """Return a group whose rate is the mean of `totals`."""
    return GroupCounts(np.ones(len(totals)), totals)


def _compute_jackknife_variance(group: GroupCounts) -> _Variance | None:
    if np.count_nonzero(group.conversions) < MIN_CONVERTING_USERS:
        return None
    # Element i is the log rate without user i.
    log_rates = np.log((group.conversions.sum() - group.conversions) / (group.impressions.sum() - group.impressions))
    contributions = (log_rates - log_rates.mean()) ** 2 * (1 - 1 / len(log_rates))
    return _Variance(float(contributions.sum()), float((contributions**2).sum()))


def _build_estimate(value: float, *optional_variances: _Variance | None) -> Estimate:
    """Return `value` with the interval value * exp(±t * sqrt(variance)), or without if any variance is None."""
    variances = [candidate for candidate in optional_variances if candidate]
    if len(variances) < len(optional_variances):
        return Estimate(value)
    variance, sum_of_squares = map(sum, zip(*variances, strict=True))
    # Satterthwaite's degrees of freedom: for n users with normal errors this is about n.
    margin = float(stdtrit(3 * variance**2 / sum_of_squares, 0.975)) * math.sqrt(variance) if sum_of_squares else 0
    return Estimate(value, value * math.exp(-margin), value * math.exp(margin))
