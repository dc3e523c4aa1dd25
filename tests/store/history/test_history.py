"""Tests of the compiled history merge against a pure-Python reference implementation."""

import math
import random
from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.input_files import read_inputs
from warmstart.common.packed_strings import PackedStrings
from warmstart.offline.data.events import aggregate_events
from warmstart.schemas.decoding import DELETE, FORGET, RATING, VIEW
from warmstart.store.history import history
from warmstart.store.history.event_batch import EventBatch
from warmstart.store.history.tally import MAX_INTERACTIONS, get_undated_time_ms

HIDING_VIEW = VIEW + 1
HIDING_RATING = RATING + 1
UNDATED_TIMES_MS = [get_undated_time_ms(1_800_000_000_000 + n * 86_400_000) for n in range(2)]
LIVE_TIME_MS = 1_700_000_000_000


class Event(NamedTuple):
    user: int
    item: str
    time: int
    kind: int
    rating: float = 0
    weight: float = 1


class ItemAggregate(NamedTuple):
    item: str
    rating: float | None
    time: int
    hidden: bool
    interaction_count: int
    amount: float
    first_time: int


def apply_events(stored, events, limit=100):
    users, items, *other_columns = zip(*events, strict=True) if events else ((),) * 6
    columns = map(np.array, other_columns, ("i8", "i8", "f4", "f4"))
    return history.merge_histories(
        stored, EventBatch(np.array(users, "i8"), PackedStrings.from_list([*map(str.encode, items)]), *columns), limit
    )


def build_aggregates(items, columns):
    ratings, *other_columns = (column.tolist() for column in columns)
    return [*map(ItemAggregate, items, (None if math.isnan(rating) else rating for rating in ratings), *other_columns)]


def get_user_aggregates(result, user=0):
    columns = result.ratings, result.times, result.hidden, result.interaction_counts, result.amounts, result.first_times
    return build_aggregates(result.decode_item_ids(), columns)[result.indptr[user] : result.indptr[user + 1]]


def get_effective_time(event):
    return 0 if event.time in UNDATED_TIMES_MS else event.time


def compute_expected_aggregates(events, limit):
    erased_at_ms = max((event.time for event in events if event.kind == FORGET), default=-1)
    hashes = {event.item: int(PackedStrings.from_list([event.item.encode()]).compute_hashes()[0]) for event in events}
    events = sorted(
        (candidate for candidate in events if candidate.time > erased_at_ms),
        key=lambda candidate: (candidate.time, hashes[candidate.item], *candidate[3:]),
    )
    retained = []
    counts = Counter()
    for event in sorted(
        {(candidate.item, candidate.kind, get_effective_time(candidate)): candidate for candidate in events}.values(),
        key=events.index,
        reverse=True,
    ):
        is_repeat = (event.item, event.kind) in counts
        if len(counts) < limit and not (is_repeat and (event.kind == DELETE or len(retained) - len(counts) == limit)):
            counts[event.item, event.kind] += 1
            retained.append(event)
    deleted_at_ms = {event.item: event.time for event in retained if event.kind == DELETE}
    by_item = {}
    for event in retained:
        if event.time > deleted_at_ms.get(event.item, -1):
            by_item.setdefault(event.item, []).append(event)
    return [aggregate_item_events(item_events) for item_events in by_item.values()][::-1]


def aggregate_item_events(item_events):
    latest_rating = max(
        (event for event in item_events if event.kind >= RATING),
        key=lambda event: (event.time, event.rating, event.weight),
        default=None,
    )
    views = {
        get_effective_time(event): event.weight
        for event in sorted(item_events, key=lambda event: (event.time, event.weight))
        if event.kind < RATING
    }
    times = {get_effective_time(event): event.time for event in item_events[::-1]}
    amount = sum(views.values()) or latest_rating.weight
    hidden = any(event.kind % 2 for event in item_events)
    return ItemAggregate(
        item_events[0].item,
        latest_rating and latest_rating.rating,
        item_events[0].time,
        hidden,
        len(times),
        amount,
        min(times.values()),
    )


@st.composite
def draw_event(draw, times=(*UNDATED_TIMES_MS, *range(LIVE_TIME_MS, LIVE_TIME_MS + 6))):
    kind = draw(st.sampled_from([*[VIEW, HIDING_VIEW, HIDING_VIEW, RATING, HIDING_RATING, DELETE] * 4, FORGET]))
    item = "" if kind == FORGET else draw(st.sampled_from(["a", "a", "042", "42", "本}:", "x" * 1000]))
    rating = draw(st.sampled_from([0, 0.5, 4, 5, 14, 14.5, 0.25, -1, 100])) if RATING <= kind < DELETE else 0
    weight = draw(st.sampled_from([1, 1, 0.25, 42.5])) if kind < DELETE else 1
    return Event(draw(st.sampled_from([0, 0, 0, 1, 2])), item, draw(st.sampled_from(times)), kind, rating, weight)


@settings(derandomize=True, deadline=None, max_examples=250, database=None)
@given(st.lists(draw_event(), min_size=10, max_size=50), st.integers(1, 12), st.integers(0, 1000))
def test_merge_is_independent_of_order_and_duplicates(stream, limit, seed):
    rng = random.Random(seed)
    shuffled = stream + rng.sample(stream, len(stream) // 2)
    rng.shuffle(shuffled)
    stored = [history.EMPTY_HISTORY] * 3
    while shuffled:
        batch_size = rng.randint(1, 6)
        stored = apply_events(stored, shuffled[:batch_size], limit).encode()
        shuffled = shuffled[batch_size:]

    assert stored == apply_events([history.EMPTY_HISTORY] * 3, stream, limit).encode()
    for user in range(3):
        assert get_user_aggregates(history.merge_histories(stored), user) == compute_expected_aggregates(
            [event for event in stream if event.user == user], limit
        )


@pytest.mark.parametrize("seed", range(5))
def test_file_and_stream_give_equal_aggregates(tmp_path, seed):
    rng = random.Random(seed)
    stream = []
    for _ in range(600):
        [kind] = rng.choices(range(6), [200, 200, 20, 20, 3, 0.5])
        item = rng.choice(["b1"] * 4 + ["b2", "007"])
        rating = rng.randint(1, 5) * (RATING <= kind < DELETE)
        stream.append(Event(rng.randrange(2), item, LIVE_TIME_MS + rng.randrange(200), kind, rating))
    ops = {DELETE: "delete", FORGET: "forget"}
    lines = [
        f"{event.user},{event.item},{event.time},{event.rating or ''},{event.kind % 2},{ops.get(event.kind, '')}"
        for event in stream
    ]
    dataset = read_inputs(tmp_path, ratings="\n".join(["user_id,item_id,timestamp,rating,hide,op", *lines]))
    ratings = aggregate_events(dataset.events)
    result = apply_events([history.EMPTY_HISTORY] * 2, stream, 1000)
    from_file = build_aggregates([dataset.items[item].item_id for item in ratings.items], ratings[2:8])
    assert (
        sorted(from_file, key=str)
        == sorted(get_user_aggregates(result, 0) + get_user_aggregates(result, 1), key=str)
        != []
    )


@pytest.mark.parametrize(
    ("stream", "expected_aggregates"),
    [
        ([(1, HIDING_RATING, 2), (2, HIDING_RATING, 5)], [("a", 5, 2, True, 2, 1, 1)]),
        ([(1, HIDING_RATING, 2), (2, HIDING_VIEW, 0)], [("a", 2, 2, True, 2, 1, 1)]),
        ([(1, RATING, 5), (1, HIDING_RATING, 2)], [("a", 5, 1, True, 1, 1, 1)]),
        ([(1, HIDING_RATING, 5), (1, DELETE, 0)], []),
        ([(1, HIDING_RATING, 5), (2, DELETE, 0), (3, HIDING_VIEW, 0)], [("a", None, 3, True, 1, 1, 3)]),
        ([(1, HIDING_RATING, 5), (2, RATING, 4, 7)], [("a", 4, 2, True, 2, 7, 1)]),
        ([(1, VIEW, 0, 2), (1, VIEW, 0, 2), (2, VIEW, 0, 0.5)], [("a", None, 2, False, 2, 2.5, 1)]),
        (
            [(UNDATED_TIMES_MS[0], VIEW, 0, 9), (UNDATED_TIMES_MS[1], VIEW, 0, 7)],
            [("a", None, UNDATED_TIMES_MS[1], False, 1, 7, UNDATED_TIMES_MS[1])],
        ),
        ([(2, HIDING_RATING, 5), (2, FORGET, 0)], []),
        ([(3, HIDING_RATING, 5), (2, FORGET, 0)], [("a", 5, 3, True, 1, 1, 3)]),
    ],
)
def test_single_item_aggregation_rules(stream, expected_aggregates):
    assert (
        get_user_aggregates(apply_events([history.EMPTY_HISTORY], [Event(0, "a", *event) for event in stream]))
        == expected_aggregates
    )


def test_history_limit_keeps_newest_entries():
    result = apply_events([history.EMPTY_HISTORY], [Event(0, f"i{n}", n, HIDING_VIEW) for n in range(100_000)], limit=3)
    assert [aggregate.item for aggregate in get_user_aggregates(result)] == ["i99997", "i99998", "i99999"]


@pytest.mark.parametrize(("limit", "interaction_count"), [(3, 4), (5000, MAX_INTERACTIONS)])
def test_repeated_item_does_not_evict_other_items(limit, interaction_count):
    stream = [
        Event(0, "old", 1, VIEW),
        Event(0, "older", 0, VIEW),
        *(Event(0, "loop", n, VIEW) for n in range(2, 9000)),
    ]
    result = apply_events([history.EMPTY_HISTORY], stream, limit)
    assert [(aggregate.item, aggregate.interaction_count) for aggregate in get_user_aggregates(result)] == [
        ("older", 1),
        ("old", 1),
        ("loop", interaction_count),
    ]
    assert len(history.decode_events(result.values).times) == interaction_count + 2


def test_undeleted_events_exclude_those_covered_by_deletion():
    stream = [Event(user, "a", time, VIEW, 0, time) for user in (0, 1) for time in (1, 2, 3)] + [
        Event(0, "a", 2, DELETE)
    ]
    undeleted = history.decode_undeleted_events(apply_events([history.EMPTY_HISTORY] * 2, stream).values)
    assert (undeleted.user_indices.tolist(), undeleted.weights.tolist()) == ([0, 1, 1, 1], [3, 1, 2, 3])


def test_encoded_history_matches_documented_format():
    stream = [Event(0, "b7", 0x010203040506, HIDING_RATING, 4.5), Event(0, "c", 9, VIEW, 0, 2), Event(0, "", 1, FORGET)]
    (value,) = apply_events([history.EMPTY_HISTORY], stream).encode()
    unweighted_entry = bytes([6, 5, 4, 3, 2, 1]) + (2 | 1 << 10 | (3 + 9) << 11).to_bytes(2, "little") + b"b7"
    weighted_entry = bytes([9, 0, 0, 0, 0, 128, 1, 0]) + np.float32(2).tobytes() + b"c"
    assert value == bytes(12) + (2).to_bytes(8, "little") + unweighted_entry + weighted_entry
