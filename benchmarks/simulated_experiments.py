"""Simulated experiments with a known lift, among users whose activity and conversion rates vary widely."""

from typing import NamedTuple

import numpy as np

from warmstart.ranking.impressions.lift import GroupCounts, estimate_lift, get_verdict


class Coverage(NamedTuple):
    with_interval: float  # fraction of runs that have an interval
    missed: float  # fraction of all runs whose interval excludes the true lift
    better: float  # fraction of runs with the verdict "better"


def simulate_coverage(
    user_count: int, control_share: float, true_lift: float = 0, run_count: int = 2000, seed: int = 0
) -> Coverage:
    """Simulate `run_count` experiments. Impressions per user are Pareto(1.1), capped at the 1,000 stored."""
    rng = np.random.default_rng(seed)
    outcomes = []
    for _ in range(run_count):
        impressions = np.minimum(1 + rng.pareto(1.1, user_count) * 3, 1000).astype(np.int64)
        is_control = rng.random(user_count) < control_share
        conversions = rng.binomial(
            impressions, np.minimum(rng.beta(0.7, 6, user_count) * np.where(is_control, 1, 1 + true_lift), 1)
        )
        estimate = estimate_lift(
            *(GroupCounts(impressions[members], conversions[members]) for members in (~is_control, is_control))
        )
        bounds = (
            (estimate.low, estimate.high)
            if estimate and estimate.low is not None and estimate.high is not None
            else None
        )
        outcomes.append(
            (bool(bounds), bool(bounds and not bounds[0] <= true_lift <= bounds[1]), get_verdict(estimate) == "better")
        )
    return Coverage(*np.mean(outcomes, axis=0).round(3).tolist())
