import numpy as np
import pytest

from benchmarks.simulated_experiments import simulate_coverage
from warmstart.ranking.impressions.lift import (
    Estimate,
    GroupCounts,
    estimate_conversion_rate,
    estimate_lift,
    get_verdict,
)


@pytest.mark.parametrize(("users", "share"), [(400, 0.5), (3000, 0.1)])
def test_false_positive_rate_is_about_five_percent(users, share):
    coverage = simulate_coverage(users, share, run_count=1500)
    assert coverage.with_interval > 0.99
    assert 0.025 < coverage.missed < 0.07


def test_true_lift_is_detected():
    coverage = simulate_coverage(10_000, 0.5, true_lift=0.3, run_count=100)
    assert coverage.better > 0.8


def test_interval_is_clustered_by_user_and_requires_minimum_users():
    single_impressions = GroupCounts(np.ones(1000, int), np.arange(1000) % 5 == 0)
    single_impressions = single_impressions._replace(conversions=single_impressions.conversions.astype(int))
    rate = estimate_conversion_rate(single_impressions)
    assert (rate.value, rate.low, rate.high) == pytest.approx((0.2, 0.177, 0.226), abs=0.001)  # Wilson's interval
    repeated = estimate_conversion_rate(
        GroupCounts(single_impressions.impressions * 50, single_impressions.conversions * 50)
    )
    assert (repeated.low, repeated.high) == pytest.approx((rate.low, rate.high))
    small_group = GroupCounts(np.full(29, 1000), np.full(29, 900))
    assert estimate_conversion_rate(small_group) == Estimate(0.9)
    assert (
        get_verdict(estimate_lift(small_group, single_impressions))
        == get_verdict(estimate_lift(single_impressions, single_impressions))
        == get_verdict(None)
        == "too early to tell"
    )
    assert (
        get_verdict(
            estimate_lift(
                single_impressions._replace(impressions=single_impressions.impressions * 2), single_impressions
            )
        )
        == "worse"
    )
