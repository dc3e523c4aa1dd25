"""Orders without a user and events of `anonymous_ids`, tested through the rating processor in process."""

import random

import msgspec
import numpy as np
import pytest

from tests.support.in_process_worker import START_TIME_MS, InProcessWorker, run_until_idle
from warmstart.cli import redis_export
from warmstart.common.errors import BadEvent
from warmstart.schemas.decoding import decode_rating
from warmstart.schemas.event_types import EventTypeSettings
from warmstart.schemas.lists import get_popular_key
from warmstart.schemas.settings import Settings
from warmstart.store import list_codec, user_lookup


@pytest.fixture
def create_worker(redis_url, prefix, model_directory, model, changelog):
    def create(name, events):
        settings = Settings(
            redis=redis_url, prefix=f"{prefix}-{name}", model=str(model_directory), anonymous_ids=("guest",)
        )
        worker = InProcessWorker(settings, model, changelog)
        worker.apply_events(events)
        run_until_idle([worker], random.Random(0))
        return worker

    return create


def read_popular_items(worker):
    [value] = worker.client.get_many([get_popular_key(worker.settings.prefix, "books")])
    return list_codec.decode_list(value).items


def export_events(worker):
    return sorted(map(msgspec.json.encode, redis_export.iter_rating_events(worker.client, None, {})))


def decode_guest_event(**fields):
    event_types = {"view": EventTypeSettings(), "purchase": EventTypeSettings()}
    value = msgspec.json.encode(fields)
    return decode_rating(value, None, START_TIME_MS, START_TIME_MS, event_types, "purchase", {"guest"})


def test_guests_count_as_users_would_but_get_no_history_or_lists(create_worker, model):
    initial_items = read_popular_items(create_worker("empty", []))
    item_ids = initial_items[-2:]
    guest_fields = [{"user_id": None, "order_id": f"o{n}"} if n % 2 else {"user_id": "guest"} for n in range(200)]
    orders = [(n, {"items": item_ids, **fields}) for n, fields in enumerate(guest_fields)]
    guests = create_worker("guests", orders + orders[:50])
    members = create_worker("members", [(n, {"user_id": f"u{n}", "items": item_ids}) for n in range(200)])
    assert read_popular_items(guests) == read_popular_items(members)
    assert set(read_popular_items(guests)[:2]) == set(item_ids)
    assert list(guests.client.scan_keys(f"{guests.settings.prefix}:{{user:*")) == []
    assert user_lookup.get_recent_users(guests.client, 10) == {}
    assert np.bincount(redis_export.read_dataset(guests.client, model).events.users).tolist() == [2] * 200

    exported = export_events(guests)
    assert len(exported) == 400
    assert not any(b"user_id" in event for event in exported)
    resent = [(1000, msgspec.json.decode(event) | {"user_id": None}) for event in exported]
    assert export_events(create_worker("copy", resent)) == exported


def test_deletion_withdraws_a_line_of_a_guest_order(create_worker):
    order = {"user_id": "", "order_id": "o1"}
    worker = create_worker("a", [(0, order | {"items": ["b1", "b2"]}), (1, order | {"op": "delete", "item_id": "b1"})])
    assert [msgspec.json.decode(event)["item_id"] for event in export_events(worker)] == ["b2"]


@pytest.mark.parametrize(
    "fields",
    [{"userId": "ana", "item_id": "b1"}, {"item_id": "b1", "event_type": "view"}, {}, {"op": "forget", "order_id": 1}],
)
def test_event_without_user_is_rejected_unless_it_is_an_order(fields):
    with pytest.raises(BadEvent, match="user_id is missing"):
        decode_guest_event(**fields)


@pytest.mark.parametrize(
    "fields", [{"op": "profile"}, {"op": "impression", "items": ["b1"]}, {"op": "delete", "item_id": "b1"}]
)
def test_other_events_of_anonymous_id_are_ignored(fields):
    assert decode_guest_event(user_id="guest", **fields) == []


@pytest.mark.parametrize(("timestamp", "order_count"), [("2024-05-01T10:00:01Z", 1), ("2024-05-01", 2), (None, 2)])
def test_guest_events_are_one_order_only_at_one_time_of_day(timestamp, order_count):
    entries = [decode_guest_event(item_id=item_id, event_type="purchase", timestamp=timestamp) for item_id in "ab"]
    assert len({entry.user for [entry] in entries}) == order_count
