"""Aggregates a user's views and ratings of one item. Stored histories and training share this code."""

from typing import Any

import numpy as np

from warmstart.common.kernels import kernel
from warmstart.schemas.times import UNDATED_END_MS

MAX_INTERACTIONS = 50  # only this many of a user's newest interactions with one item are counted

# `send` gives an undated row a time in January or February 1970: the current epoch seconds, read as milliseconds.
# That is before every live event and after every earlier send. Multiples of 1000 are for files that count from 0.
_UNDATED_START_MS = 1_600_000_000

TALLY_DTYPE = np.dtype(
    [
        ("time", "i8"),  # of the newest event
        ("first_time", "i8"),  # of the oldest counted interaction
        ("rated_at", "i8"),  # -1 without a rating
        ("rating", "f4"),  # NaN without a rating
        ("rating_weight", "f4"),
        ("interaction_count", "f4"),
        ("later_weight", "f4"),  # the sum over the views after `first_time`
        ("first_weight", "f4"),  # the largest weight of a view at `first_time`
        ("hidden", "?"),
    ],
    align=True,
)


def get_undated_time_ms(now_ms: int) -> int:
    """Return the placeholder time for an undated row that is sent at `now_ms`."""
    return now_ms // 1000 + (now_ms // 1000 % 1000 == 0)


@kernel(inline="always")
def zero_if_undated(time_ms: Any) -> Any:
    """Return `time_ms`, or 0 if it is a placeholder for an undated row. Also accepts an array."""
    return time_ms * ((time_ms < _UNDATED_START_MS) | (time_ms >= UNDATED_END_MS) | (time_ms % 1000 == 0))


@kernel(inline="always")
def start_tally(tally: np.void, time_ms: int, rating: np.float32, weight: np.float32, hides: bool) -> None:
    """Initialise `tally` with the item's newest event. `rating` is NaN for a view."""
    is_view = np.isnan(rating)
    tally["time"] = time_ms
    tally["first_time"] = time_ms
    tally["rated_at"] = -1 if is_view else time_ms
    tally["rating"] = rating
    tally["rating_weight"] = weight
    tally["hidden"] = hides
    tally["interaction_count"] = 1
    tally["later_weight"] = 0
    tally["first_weight"] = weight if is_view else 0


@kernel()
def add_event(tally: np.void, time_ms: int, rating: np.float32, weight: np.float32, hides: bool) -> None:
    """Add an event that is no later than those already added. Events with equal times are one interaction."""
    tally["hidden"] |= hides
    current_rating_key = (tally["rated_at"], tally["rating"], tally["rating_weight"])
    if not np.isnan(rating) and (time_ms, rating, weight) > current_rating_key:
        tally["rated_at"] = time_ms
        tally["rating"] = rating
        tally["rating_weight"] = weight
    if zero_if_undated(time_ms) != zero_if_undated(tally["first_time"]):
        if tally["interaction_count"] == MAX_INTERACTIONS:
            return
        tally["interaction_count"] += 1
        tally["later_weight"] += tally["first_weight"]
        tally["first_time"] = time_ms
        tally["first_weight"] = 0
    if np.isnan(rating) and (time_ms == tally["first_time"] or not tally["first_weight"]):
        tally["first_weight"] = max(tally["first_weight"], weight)


@kernel(inline="always")
def get_amount(tally: np.void) -> float:
    """Return the sum of the views' weights, or the rating's weight if there is no view."""
    view_weight = tally["later_weight"] + tally["first_weight"]
    return view_weight if view_weight else tally["rating_weight"]
