"""Train/test splits of the event log, shared by blend fitting, `evaluate` and `retrain`."""

import numpy as np

from warmstart.offline.data.events import Events, Ratings, get_conversion_mask
from warmstart.offline.data.interactions import compute_user_indptr

MIN_TEST_USERS = 200  # with fewer users after the split time, a few of them would dominate the result
_TEST_FRACTION = 0.2


def has_event_order(rows: Events | Ratings) -> bool:
    """Return whether the timestamps order each user's events. One date per user, as in an export, does not."""
    same_user = np.diff(rows.users) == 0
    is_dated = 2 * np.count_nonzero(rows.times) > len(rows.times)
    return bool(is_dated and 100 * np.count_nonzero(np.diff(rows.times)[same_user]) >= same_user.sum() > 0)


def has_calendar_times(rows: Events | Ratings) -> bool:
    """Return whether timestamps are comparable between users.

    If most users start or end at the same value, the timestamps are only per-user counters.
    """
    if 2 * np.count_nonzero(rows.times) <= len(rows.times):
        return False
    indptr = compute_user_indptr(rows.users)
    boundary_times = rows.times[indptr[:-1]], rows.times[indptr[1:] - 1]
    return all(
        2 * np.unique(times[times > 0], return_counts=True)[1].max() <= len(times)
        for times in boundary_times
        if times.any()
    )


def find_split_time(
    events: Events, test_fraction: float = _TEST_FRACTION, min_test_users: int = MIN_TEST_USERS
) -> int | None:
    """Return the time from which about `test_fraction` of the dated events is held out.

    Returns None if the timestamps allow no such split, or it holds out under `min_test_users` users.
    """
    if not has_calendar_times(events):
        return None
    dated_times = events.times[events.times > 0]
    split_time = int(np.quantile(dated_times, 1 - test_fraction, method="higher"))
    test_user_count = len(np.unique(events.users[events.times >= split_time]))
    return split_time if split_time > dated_times.min() and test_user_count >= min_test_users else None


def get_per_user_test_mask(rows: Events | Ratings, rng: np.random.Generator) -> np.ndarray:
    """Return a mask of each user's latest 20% of rows, rounded up, but never all of a user's rows.

    A user's rows with equal times stay on one side. If the times give no order, rows are chosen randomly,
    and only among the conversions if there is an objective, since the other types lead up to those.
    """
    indptr = compute_user_indptr(rows.users)
    times = rows.times
    if not has_event_order(rows):
        if isinstance(rows, Events) and rows.types is not None:
            return _sample_conversions(rows, rng)
        times = rng.permutation(len(times))
    sorted_times = times[np.lexsort((times, rows.users))]
    row_counts = np.diff(indptr)
    cutoff_times = sorted_times[indptr[1:] - np.ceil(row_counts * _TEST_FRACTION - 1e-9).astype(np.int64)]
    return times >= np.repeat(np.maximum(cutoff_times, sorted_times[indptr[:-1]] + 1), row_counts)


def _sample_conversions(events: Events, rng: np.random.Generator) -> np.ndarray:
    """Return a mask of a random 20% of each user's conversions, rounded up, but never a user's only event."""
    indices = np.flatnonzero(get_conversion_mask(events) & (np.bincount(events.users) > 1)[events.users])
    indices = indices[np.lexsort((rng.random(len(indices)), events.users[indices]))]
    indptr = compute_user_indptr(events.users[indices])
    counts = np.diff(indptr)
    ranks = np.arange(len(indices)) - np.repeat(indptr[:-1], counts)
    is_test = np.zeros(len(events.users), bool)
    is_test[indices] = ranks < np.repeat(counts * _TEST_FRACTION - 1e-9, counts)
    return is_test
