import numpy as np

from warmstart.offline.data.events import NO_EVENTS, Events, aggregate_events, build_histories
from warmstart.store.history.tally import MAX_INTERACTIONS


def build_events(*rows):
    """Build `Events` from rows of (user, item, rating or None, time, weight, hidden)."""
    return Events(*map(np.array, zip(*rows, strict=True), (column.dtype for column in NO_EVENTS)))


def test_views_accumulate_and_equal_timestamps_count_once():
    events = build_events(
        (0, 7, None, 10, 2, False),
        (0, 7, None, 10, 3, False),
        (0, 7, 4, 20, 100, False),
        (0, 3, 5, 25, 9, True),
        (0, 7, None, 30, 0.5, False),
        (2, 7, None, 5, 1, True),
    )
    ratings = aggregate_events(events)
    assert np.nan_to_num(np.column_stack(ratings[:-1])).tolist() == [
        [0, 3, 5, 25, True, 1, 9, 25],
        [0, 7, 4, 30, False, 3, 3.5, 10],
        [2, 7, 0, 5, True, 1, 1, 5],
    ]
    assert aggregate_events(events, events.times < 20).amounts.tolist() == [3, 1]


def test_only_latest_interactions_are_counted():
    ratings = aggregate_events(build_events((0, 0, 2, 0, 1, True), *((0, 0, None, n, 2, False) for n in range(1, 201))))
    assert np.column_stack(ratings[2:-1]).tolist() == [
        [2, 200, True, MAX_INTERACTIONS, 2 * MAX_INTERACTIONS, 201 - MAX_INTERACTIONS]
    ]


def test_history_keeps_latest_items_and_breaks_ties_by_hash():
    events = build_events(*((1, item, 5, time, 1, True) for item, time in enumerate([1, 1, 1, 2, 3, 3])))
    hashes = np.array([5, 9, 7, 0, 2, 1], np.uint64)
    histories = build_histories(aggregate_events(events), np.array([0, 1]), np.arange(6, dtype=np.int32), hashes, 5)
    assert (histories.indptr.tolist(), histories.rows.tolist()) == ([0, 0, 5], [2, 1, 3, 5, 4])
