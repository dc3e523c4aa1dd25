"""Event types, orders and withdrawals, from a record to the export and the history route."""

import json

import msgspec
import pytest
from aiokafka import ConsumerRecord

from tests.support.in_process_worker import START_TIME_MS, InProcessWorker
from warmstart.cli import redis_export
from warmstart.schemas.event_types import EventTypeSettings
from warmstart.schemas.settings import Settings
from warmstart.schemas.times import format_time
from warmstart.worker.api.context import ApiContext
from warmstart.worker.api.lookups.users import HistoryQuery, UserHandlers

EVENT_TYPES = {"cart": EventTypeSettings(hide=False), "purchase": EventTypeSettings()}
ORDER = {
    "items": ["b1", {"item_id": "b2", "weight": 2, "value": 19.9}],
    "event_type": "purchase",
    "order_id": "o7",
}


@pytest.fixture
def start_worker(redis_url, prefix, model_directory, model, changelog):
    def start(**options):
        settings = Settings(redis=redis_url, prefix=prefix, model=str(model_directory), **options)
        return InProcessWorker(settings, model, changelog)

    return start


def apply_events(worker, *events, times_ms=None, first_offset=0):
    """Apply `events` of the user "ana" in one fetch, and return the dead letters."""
    records = [
        ConsumerRecord("t", 0, first_offset + index, time_ms, 0, None, value, None, 0, 0, ())
        for index, (event, time_ms) in enumerate(zip(events, times_ms or [START_TIME_MS] * len(events), strict=True))
        for value in [json.dumps({"user_id": "ana", **event}).encode()]
    ]
    return worker.ratings_agent.apply_batch(worker.ratings_agent.decode_batch(records)).dead_letters


def export_events(worker):
    """Return the exported events of "ana" without the user and time, sorted by item."""
    events = redis_export.iter_rating_events(worker.client, "ana", worker.holder.snapshot.event_types)
    rows = [
        {name: value for name, value in event.items() if name not in ("user_id", "timestamp")}
        for event in msgspec.to_builtins(list(events))
    ]
    return sorted(rows, key=lambda row: row["item_id"])


def test_removal_from_cart_leaves_purchase(start_worker):
    worker = start_worker(event_types=EVENT_TYPES)
    carts = {"items": ["b1", "b3"], "event_type": "cart"}
    assert not apply_events(worker, carts, ORDER, {"op": "delete", "item_id": "b1", "event_type": "cart"})
    purchase = {"event_type": "purchase", "order_id": "o7", "hide": True}
    assert export_events(worker) == [
        {"item_id": "b1", **purchase},
        {"item_id": "b2", "weight": 2, "value": 19.9, **purchase},
        {"item_id": "b3", "event_type": "cart", "hide": False},
    ]
    handlers = UserHandlers(ApiContext(worker.settings, worker.holder))
    entries = msgspec.to_builtins(handlers.get_history(worker.holder.snapshot, HistoryQuery(user="ana")).entries)
    assert {entry["item_id"]: entry["hide"] for entry in entries} == {"b1": True, "b2": True, "b3": False}
    assert [entry["events"] for entry in entries if entry["item_id"] == "b2"] == [
        [{"time": format_time(START_TIME_MS), "event_type": "purchase", "order_id": "o7", "value": 19.9}]
    ]
    apply_events(worker, {"op": "delete", "items": ["b1", "b3"]}, first_offset=3)
    assert [row["item_id"] for row in export_events(worker)] == ["b2"]


def test_order_that_is_sent_again_with_its_exported_timestamp_counts_once(start_worker):
    worker = start_worker(event_types=EVENT_TYPES)
    apply_events(worker, ORDER)
    exported = export_events(worker)
    assert not apply_events(worker, ORDER | {"timestamp": format_time(START_TIME_MS)}, first_offset=1)
    assert export_events(worker) == exported
    assert len(exported) == 2


def test_order_value_is_shared_by_lines_without_one(start_worker):
    worker = start_worker()
    assert not apply_events(worker, {"items": ["b1", "b2", {"item_id": "b3", "value": 4}], "value": 10})
    assert [row["value"] for row in export_events(worker)] == [3, 3, 4]


@pytest.mark.parametrize(
    ("fields", "expected_reason"),
    [
        ({"event_type": "wish"}, "event_type 'wish' is not in event_types: cart, purchase"),
        ({"items": []}, "items has 0 entries"),
        ({"items": ["b1"] * 1001}, "items has 1,001 entries"),
        ({"items": ["b1", ""]}, "an id in items is missing"),
        ({"items": ["b1", {"item_id": "b2", "value": "free"}]}, "value 'free' is not a number"),
        ({"order_id": ["o7"]}, "order_id is not a string"),
        ({"rating": 11}, "off the scale"),
    ],
)
def test_invalid_order_is_one_dead_letter_and_stores_no_line(start_worker, fields, expected_reason):
    worker = start_worker(event_types=EVENT_TYPES)
    (dead_letter,) = apply_events(worker, ORDER | fields)
    assert expected_reason in dead_letter.reason
    assert export_events(worker) == []


def test_type_added_later_keeps_stored_types(start_worker):
    apply_events(start_worker(event_types=EVENT_TYPES), {"item_id": "b1", "event_type": "cart"})
    worker = start_worker(event_types={"wish": EventTypeSettings(), **EVENT_TYPES})
    assert not apply_events(worker, {"item_id": "b2", "event_type": "wish", "hide": False}, first_offset=1)
    assert [(row["event_type"], row["hide"]) for row in export_events(worker)] == [("cart", False), ("wish", False)]


def test_site_without_types_ignores_the_fields_as_unknown(start_worker):
    worker = start_worker()
    unrelated = {"item_id": "b1", "rating": 5, "event_type": {"a": 1}, "order_id": [1], "value": "x", "items": 3}
    suspects = [{"item_id": "b2", "event_type": "skip"}, {"item_id": "b2", "value": 1}]
    assert len(apply_events(worker, unrelated, *suspects)) == 2
    assert export_events(worker) == [{"item_id": "b1", "rating": 5}]


@pytest.mark.parametrize("skew_ms", [-30_000, 0, 30_000])
def test_withdrawal_covers_earlier_records_and_no_later_ones(start_worker, skew_ms):
    worker = start_worker()
    events = [
        {"item_id": "b1", "rating": 5},
        {"item_id": "b2", "rating": 5, "timestamp": START_TIME_MS},
        {"op": "delete", "items": ["b1", "b2"]},
        {"item_id": "b1", "rating": 2},
    ]
    apply_events(worker, *events, times_ms=[START_TIME_MS, START_TIME_MS, START_TIME_MS + skew_ms, START_TIME_MS])
    assert export_events(worker) == [{"item_id": "b1", "rating": 2}]


def test_objective_must_be_declared():
    with pytest.raises(ValueError, match="objective is 'buy', which is not in event_types"):
        Settings(event_types=EVENT_TYPES, objective="buy").validate_type_references()
