import numpy as np

from warmstart.offline.data.events import Events
from warmstart.offline.data.splits import find_split_time, get_per_user_test_mask, has_calendar_times, has_event_order


def build_events(*times_per_user):
    """Build `Events` from one list of times per user."""
    times = np.concatenate(times_per_user).astype(np.int64)
    users_column = np.repeat(np.arange(len(times_per_user), dtype=np.int32), [*map(len, times_per_user)])
    ones = np.ones(len(times), np.float32)
    return Events(users_column, np.arange(len(times), dtype=np.int32), ones, times, ones, ones > 0)


def test_log_with_many_users_has_global_split_time():
    events = build_events(*([n, n + 1000, n + 2000, n + 3000, n + 4000] for n in range(1, 1001)))
    assert find_split_time(events) == 4001


def test_no_split_time_for_few_test_users_undated_rows_or_counters():
    assert find_split_time(build_events(*([n, n + 1000] for n in range(1, 100)))) is None
    assert find_split_time(build_events(*[[0, 0]] * 1000)) is None
    counters = build_events(*[[1, 2, 3, 4, 5]] * 1000)
    assert (has_event_order(counters), has_calendar_times(counters), find_split_time(counters)) == (True, False, None)


def test_equal_time_events_are_held_out_together_unless_user_has_no_others():
    test_mask = get_per_user_test_mask(
        build_events([1, 1, 2, 2, 2], [5, 5, 5], [1, 2, 3, 4, 5, 6], [7]), np.random.default_rng(0)
    )
    assert test_mask.astype(int).tolist() == [0, 0, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 1, 1, 0]


def test_unordered_events_are_held_out_randomly():
    events = build_events(*([n] * 10 for n in range(1, 50)))
    test_mask = get_per_user_test_mask(events, np.random.default_rng(0)).reshape(49, 10)
    assert (test_mask.sum(axis=1) == 2).all()
    assert test_mask.any(axis=0).all()
