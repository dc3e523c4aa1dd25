"""Measures an experiment by its objective: each user's conversions and their value, once shown a variant."""

from collections import defaultdict
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Struct

from warmstart.ranking.impressions.lift import (
    Estimate,
    Verdict,
    compare_means,
    count_once_per_user,
    estimate_lift,
    estimate_mean,
    get_verdict,
)
from warmstart.schemas.event_types import get_type_code
from warmstart.schemas.settings import describe
from warmstart.store.history.event_batch import EventBatch


class Outcome(Struct):
    total: float
    per_user: Annotated[Estimate, describe("the mean, with a 95% interval once 30 users have any")]
    lift: Annotated[Estimate | None, describe("over the control's mean: 0.1 is a tenth more")] = None
    verdict: Verdict | None = None


class UserTotals(NamedTuple):
    """One variant's totals, by user."""

    conversions: np.ndarray
    values: np.ndarray


class ConversionIndex:
    """The events of the type `objective` in a batch of histories, by user."""

    def __init__(self, events: EventBatch, objective: str | None) -> None:
        self._events_by_user: dict[int, list[tuple[int, int, float]]] = defaultdict(list)
        if objective:
            events = events.select(np.flatnonzero(events.get_type_codes() == get_type_code(objective)))
            columns = events.user_indices, events.times, events.get_order_keys(), np.nan_to_num(events.get_values())
            for user_index, time_ms, order_key, value in zip(*(column.tolist() for column in columns), strict=True):
                self._events_by_user[user_index].append((time_ms, order_key or time_ms, value))

    def sum_conversions(self, user_index: int, since_ms: int) -> tuple[int, float]:
        """Return the user's number of baskets from `since_ms` on, and their value, which is at least 0.

        Every item counts, shown or not. Otherwise a variant would gain by showing what the user buys anyway.
        """
        events = [event for event in self._events_by_user.get(user_index, ()) if event[0] >= since_ms]
        return len({basket_key for _, basket_key, _ in events}), max(sum(value for *_, value in events), 0)


def build_outcome(totals: np.ndarray, control_totals: np.ndarray | None) -> Outcome:
    """Return the outcome of `totals`, which are by user, compared with `control_totals` if there are any."""
    outcome = Outcome(float(totals.sum()), estimate_mean(totals))
    if control_totals is not None:
        outcome.lift = estimate_lift(count_once_per_user(totals), count_once_per_user(control_totals))
        has_interval = outcome.lift is not None and outcome.lift.low is not None
        outcome.verdict = get_verdict(outcome.lift) if has_interval else compare_means(totals, control_totals)
    return outcome
