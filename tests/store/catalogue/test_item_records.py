import json
import random
from functools import reduce

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.reference_catalogue import ReferenceCatalogue
from warmstart.schemas.decoding import decode_item
from warmstart.schemas.events import Item
from warmstart.store.catalogue import item_records
from warmstart.store.catalogue.item_records import EventStamp, ItemRecord, ReceivedItemEvent

NOW_MS = 1_800_000_000_000
MODEL_ITEM = Item("a", "films", "Trained", attributes={"price": 3.0, "tier": "free"})


def build_event(event, time_ms, offset, read_at_ms=NOW_MS, in_model=False, partition=0, **options):
    update = decode_item(json.dumps({"item_id": "a"} | event).encode(), None, time_ms, time_ms)
    stamp = EventStamp(update.time, time_ms, partition, offset)
    domain = "films" if in_model else "books"
    return ReceivedItemEvent(update, stamp, f"items:{partition}", read_at_ms, in_model, domain, **options)


def apply_events(*item_events, record=None):
    for item_event in item_events:  # round-trip through JSON, as in Redis
        record = item_records.decode_record(
            item_records.encode_record(item_records.apply_event(record or ItemRecord("a"), item_event))
        )
    return record


attribute_values = st.sampled_from([None, 1, True, "x", ["uk", "de"]])
optional_fields = {
    "domain": st.sampled_from(["books", "films", "talks"]),
    "categories": st.sampled_from([None, ["x"], "y"]),
    "available": st.sampled_from([None, False, True]),
    "attributes": st.none() | st.dictionaries(st.sampled_from(["price", "tier"]), attribute_values),
}
titles = st.sampled_from(["One", "Two"])
events = (
    st.fixed_dictionaries({"title": titles}, optional=optional_fields)
    | st.fixed_dictionaries({"op": st.just("patch")}, optional=optional_fields | {"title": st.none() | titles})
    | st.fixed_dictionaries({"available": st.booleans()})
    | st.fixed_dictionaries({"op": st.sampled_from(["delete", "block", "unblock"])})
)


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.lists(events, min_size=1, max_size=7), st.booleans(), st.integers(0, 99))
def test_merge_matches_reference_for_any_order_and_duplicates(stream, in_model, seed):
    reference = ReferenceCatalogue({"a": msgspec.to_builtins(MODEL_ITEM)} if in_model else {}, "books")
    rng = random.Random(seed)
    for event in stream:
        reference.apply_event({"item_id": "a"} | event)
    item_events = [build_event(event, NOW_MS - 100 + n, n, in_model=in_model) for n, event in enumerate(stream)]
    shuffled = rng.sample(item_events * 2, 2 * len(item_events))
    intermediate_records = [apply_events(*shuffled[: n + 1]) for n in range(len(shuffled))]
    rebuilt = reduce(
        item_records.merge_records, rng.sample(intermediate_records, len(intermediate_records)), ItemRecord("a")
    )
    assert item_records.encode_record(rebuilt) == item_records.encode_record(intermediate_records[-1])
    for record in (intermediate_records[-1], reduce(item_records.merge_records, map(apply_events, shuffled))):
        change = record.to_change()
        actual_item = None if change.deleted else change.apply_to(MODEL_ITEM if in_model else None)
        assert (repr(actual_item), change.blocked) == (repr(reference.get_item("a")), "a" in reference.blocked)


def test_id_only_event_creates_item_and_keeps_existing_fields():
    assert apply_events(build_event({}, NOW_MS, 0)).to_change().apply_to(None) == Item("a", "books")
    assert apply_events(build_event({}, NOW_MS, 0, in_model=True)).to_change().apply_to(MODEL_ITEM) == MODEL_ITEM
    assert (
        apply_events(build_event({"title": "One"}, NOW_MS - 1, 0), build_event({}, NOW_MS, 1)).to_change().item.title
        == "One"
    )
    assert (
        not apply_events(build_event({"op": "delete"}, NOW_MS - 1, 0), build_event({}, NOW_MS, 1)).to_change().deleted
    )


def test_arrival_time_is_unaffected_by_later_model():
    first = build_event({"title": "One"}, NOW_MS - 9, 0)
    repeated = build_event({"title": "One"}, NOW_MS, 1, in_model=True)
    assert apply_events(first, repeated).to_change().arrived_at_ms == NOW_MS - 9
    assert apply_events(repeated._replace(stamp=first.stamp), first).to_change().arrived_at_ms is None


def test_fast_clock_event_does_not_override_later_events_even_on_replay():
    stream = [({"title": "Fast"}, NOW_MS + 300_000), ({"op": "delete"}, NOW_MS - 5), ({"title": "Back"}, NOW_MS - 4)]
    for count, title in ((1, "Fast"), (2, None), (3, "Back")):
        record = apply_events(*(build_event(*item_event, n) for n, item_event in enumerate(stream[:count])))
        assert getattr(record.to_change().item, "title", None) == title
        replay = [
            build_event(*item_event, n, read_at_ms=NOW_MS + 999_999) for n, item_event in enumerate(stream[:count])
        ]
        assert apply_events(*replay, record=record) == record


def test_fast_clock_correction_does_not_redate_backfill_or_resent_record():
    fast_clock_delete = build_event({"op": "delete"}, NOW_MS + 300_000, 0)
    resent_event = build_event({"title": "Resent"}, NOW_MS - 5, 2, uses_producer_clock=False)
    later_event = build_event({"title": "Later"}, NOW_MS + 1, 0, NOW_MS + 2, partition=1)
    assert apply_events(fast_clock_delete, resent_event).to_change().deleted
    assert not apply_events(fast_clock_delete, later_event).to_change().deleted


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(st.lists(events, min_size=1, max_size=8), st.integers(0, 99))
def test_removal_is_ordered_by_offset_whatever_its_clock(stream, seed):
    reference = ReferenceCatalogue({}, "books")
    rng = random.Random(seed)
    item_events = []
    for offset, event in enumerate(stream):
        reference.apply_event({"item_id": "a"} | event)
        skew_ms = rng.choice([-30_000, 30_000]) if event.get("op") in ("delete", "block") else 0
        item_events.append(build_event(event, NOW_MS - 60_000 + offset + skew_ms, offset, is_ordered_by_log=True))
    record = apply_events(*item_events)
    change = record.to_change()
    actual_item = None if change.deleted else change.apply_to(None)
    assert (repr(actual_item), change.blocked) == (repr(reference.get_item("a")), "a" in reference.blocked)
    assert apply_events(*item_events[rng.randrange(len(stream)) :], record=record) == record


def test_deletion_is_ordered_by_time_with_own_timestamp_or_in_another_partition():
    edit = build_event({"title": "Edit"}, NOW_MS - 1, 1)
    for options in ({"partition": 1, "is_ordered_by_log": True}, {"is_ordered_by_log": False}):
        assert not apply_events(edit, build_event({"op": "delete"}, NOW_MS - 30_000, 2, **options)).to_change().deleted
