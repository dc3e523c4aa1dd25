import contextlib
import json

import msgspec
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from warmstart.common.errors import BadEvent
from warmstart.schemas.decoding import (
    DELETE,
    FORGET,
    MERGE,
    PROFILE,
    RATING,
    VIEW,
    Entry,
    ItemUpdate,
    decode_item,
    decode_rating,
)
from warmstart.schemas.events import Item, ItemEvent, Profile, RatingEvent

EVENT_TIME_MS = 1_777_629_600_000  # 2026-05-01T10:00:00Z
RECORD_TIME_MS = EVENT_TIME_MS + 1000


def decode_rating_fields(record_time_ms=RECORD_TIME_MS, **fields):
    return decode_rating(
        json.dumps({"user_id": "ana", "item_id": "b17"} | fields).encode(), None, record_time_ms, RECORD_TIME_MS
    )


def test_each_rating_event_kind_is_decoded():
    assert decode_rating_fields(rating=5, unknown={"a": [1]}) == Entry("ana", "b17", RECORD_TIME_MS, RATING + 1, 5)
    assert decode_rating_fields(rating="4.5", hide=False) == Entry("ana", "b17", RECORD_TIME_MS, RATING, 4.5)
    assert decode_rating_fields().kind == VIEW + 1
    assert [decode_rating_fields(weight=weight).weight for weight in (None, 42.5, "3")] == [1, 42.5, 3]
    assert decode_rating_fields(op="delete").kind == DELETE
    assert decode_rating_fields(op="forget", item_id=None).kind == FORGET


def test_profile_and_merge_events_are_decoded():
    profile = Profile(("chess", "7"), {"age": 15.0})
    profile_fields = {"interests": [" chess", 7, "chess"], "attributes": {"age": 15, "tier": None}}
    assert decode_rating_fields(op="profile", **profile_fields) == Entry(
        "ana", "", RECORD_TIME_MS, PROFILE, profile=profile
    )
    assert decode_rating_fields(op="merge", **{"from": 17}) == Entry("ana", "17", RECORD_TIME_MS, MERGE)


def test_rating_ignores_profile_and_merge_fields():
    assert decode_rating_fields(
        rating=5, attributes={"page": {"depth": 2}}, **{"from": ["search"]}
    ) == decode_rating_fields(rating=5)


def test_integer_id_is_converted_to_string():
    assert [decode_rating_fields(user_id=user).user for user in (42, "42", "042", 10**25)] == [
        "42",
        "42",
        "042",
        "1" + "0" * 25,
    ]


@pytest.mark.parametrize(
    "timestamp",
    [
        "2026-05-01T10:00:00Z",
        "2026-05-01 12:00+02:00",
        "2026-05-01T10:00",
        EVENT_TIME_MS,
        EVENT_TIME_MS / 1000,
        "1777629600",
    ],
)
def test_all_timestamp_formats_are_parsed(timestamp):
    assert decode_rating_fields(timestamp=timestamp).time == EVENT_TIME_MS


def test_event_time_is_capped_at_record_time():
    assert decode_rating_fields(timestamp=RECORD_TIME_MS + 86_400_000).time == RECORD_TIME_MS


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"user_id": ""}, "user_id is missing or empty"),
        ({"item_id": None}, "item_id is missing or empty"),
        ({"user_id": 4.5}, "user_id"),
        ({"user_id": "é" * 501}, "longer than 1000 bytes"),
        ({"rating": "nan"}, "not a number"),
        ({"rating": 1e300}, "not a number"),
        ({"rating": True}, "rating"),
        ({"weight": 0}, "not a positive number"),
        ({"weight": "inf"}, "not a positive number"),
        ({"op": "merge"}, "from is missing or empty"),
        ({"op": "profile", "interests": [f"{n:99}x" * 99 for n in range(9)]}, "profile is larger"),
        ({"op": "remove"}, "remove"),
        ({"timestamp": "01/05/2026"}, "not ISO 8601"),
        ({"timestamp": -5}, "before 1970"),
        ({"timestamp": 10**400}, "timestamp"),
        ({"timestamp": RECORD_TIME_MS + 86_400_001}, "more than a day after"),
        ({"record_time_ms": RECORD_TIME_MS + 3_600_001}, "ahead of the worker's clock"),
        ({"extra": json.loads("[" * 128 + "]" * 128)}, "nested more than 128 deep"),
        ({"extra": "x" * (1 << 20)}, "larger than 1048576 bytes"),
    ],
)
def test_invalid_rating_error_names_the_cause(fields, reason):
    with pytest.raises(BadEvent, match=reason):
        decode_rating_fields(**fields)


def test_quoted_and_sibling_brackets_do_not_count_as_nesting():
    assert decode_rating_fields(note='"[{' * 500, rows=[[n] for n in range(500)]).user == "ana"


def test_item_is_normalised():
    event = {"item_id": 9, "title": " Cafe\u0301 ", "authors": "Lee", "categories": ["a", 1, "a"], "published_at": 1995}
    update = decode_item(json.dumps(event).encode(), None, RECORD_TIME_MS, RECORD_TIME_MS)
    assert update.item == Item("9", "", "Café", "", ("Lee",), ("a", "1"), published_at="1995-01-01T00:00:00Z")


def test_null_value_deletes_item_named_by_key():
    assert decode_item(None, b"l9", RECORD_TIME_MS, RECORD_TIME_MS) == ItemUpdate("l9", "delete", None, RECORD_TIME_MS)


@pytest.mark.parametrize(
    ("value", "key"),
    [
        (None, None),
        (None, b"\xff"),
        (b'{"item_id":1,"domain":"Books"}', None),
        (b'{"item_id":1,"domain":"a\\n"}', None),
    ],
)
def test_invalid_item_record_is_rejected(value, key):
    with pytest.raises(BadEvent):
        decode_item(value, key, RECORD_TIME_MS, RECORD_TIME_MS)


scalars = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(st.characters())
    | st.sampled_from(["delete", "0001-01-01T00:00+09:00", "9999-12-31T23:59-09:00", "1999-13"])
)
field_names = st.sampled_from([*RatingEvent.__struct_fields__, *ItemEvent.__struct_fields__])
objects = st.dictionaries(field_names, scalars | st.lists(scalars, max_size=3), max_size=3)
json_values = objects.map(lambda fields: json.dumps({"user_id": 1, "item_id": 1} | fields).encode())
corrupted_values = st.builds(
    lambda text, offset, noise: text[:offset] + noise + text[offset + 1 :],
    json_values,
    st.integers(0, 60),
    st.binary(max_size=3),
)


@settings(derandomize=True, deadline=None, max_examples=1000, database=None)
@given(json_values | corrupted_values | st.binary())
@example(b'{"item_id": 1, "title": " x ", "authors": ["a", " a", ""], "published_at": 1995}')
def test_arbitrary_bytes_decode_to_valid_event_or_raise_bad_event(value):
    with contextlib.suppress(BadEvent):
        entry = decode_rating(value, None, RECORD_TIME_MS, RECORD_TIME_MS)
        assert 0 < len(entry.user.encode()) <= 1000 >= len(entry.item.encode())
        assert 0 <= entry.time <= RECORD_TIME_MS
        assert abs(entry.rating) <= 1e9
    try:
        update = decode_item(value, None, RECORD_TIME_MS, RECORD_TIME_MS)
    except BadEvent:
        return
    assert 0 < len(update.item_id.encode()) <= 1000
    assert 0 <= update.time <= RECORD_TIME_MS
    assert (update.item is None) == (update.op is not None)
    assert (update.patch is not None) == (update.op == "patch")
    if update.item:  # a stored record must decode unchanged, both as an `Item` and as an item event
        encoded_item = msgspec.json.encode(update.item)
        assert msgspec.json.decode(encoded_item, type=Item) == update.item
        assert decode_item(encoded_item, None, RECORD_TIME_MS, RECORD_TIME_MS).item == update.item


@pytest.mark.parametrize(
    "extra_field",
    [
        '"stars": 1',
        '"Rating": 1',
        '"event": "dislike"',
        '"eventType": "meh"',
        '"liked": false',
        '"what": "thumbs_down"',
        '"review": {"score": 2}',
    ],
)
def test_view_with_possible_dislike_field_is_rejected(extra_field):
    with pytest.raises(BadEvent, match="may be a dislike"):
        decode_rating(b'{"user_id": "ana", "item_id": "b1", %s}' % extra_field.encode(), None, 5, 5)


@pytest.mark.parametrize(
    "extra_field",
    ['"event": "Purchase"', '"stars": null', '"age_rating": 12', '"page": 1e999', '"product": {"rating": 2}'],
)
def test_view_with_unrelated_unknown_field_is_accepted(extra_field):
    assert decode_rating(b'{"user_id": "ana", "item_id": "b1", %s}' % extra_field.encode(), None, 5, 5).kind == VIEW + 1
