"""Translation of source records into events, by the field and type mappings of a `Source`."""

import io
import json
import tomllib
import uuid
from datetime import UTC, datetime
from decimal import Decimal

import fastavro
import msgspec
import pytest
from msgspec.structs import replace

from tests.support.mock_registry import MockRegistry
from warmstart.common.errors import BadEvent
from warmstart.schemas.decoding import DELETE, FORGET, RATING, VIEW, Entry, decode_item, decode_rating
from warmstart.schemas.embeddings import parse_embedding
from warmstart.schemas.events import Item
from warmstart.schemas.inputs import Source
from warmstart.worker.sources.schema_registry import SchemaRegistry
from warmstart.worker.sources.translator import Translator

NOW_MS = 1_800_000_000_000
SHOP_TOML = """
type_field = "event"
id_prefix = "p-"
hide = ["purchase", "dislike"]
fields = { user_id = "actor.id", item_id = "basket.0.sku", rating = "review.stars", timestamp = "at" }
[types]
view = "view"
purchase = 5
dislike = 1
review = "rating"
unlike = "delete"
erase = "forget"
ping = "ignore"
"""
CATALOGUE_TOML = """
kind = "items"
domain = "shop"
type_field = "op"
types = { d = "delete", "*" = "item" }
fields = { item_id = "@key.id", title = "after.name", categories = ["after.shelf", "after.tags.label"] }
"""


def make_translator(toml, registry=None):
    return Translator(msgspec.convert(tomllib.loads(toml) | {"topic": "theirs"}, Source), registry)


def translate_record(toml, value, key=None):
    """Return the record's only event, or None if it is ignored."""
    encoded = value if value is None or isinstance(value, bytes) else json.dumps(value).encode()
    (event,) = make_translator(toml)(encoded, key) or [None]
    return event


def translate_to_entry(toml, value, key=None):
    return replace(decode_rating(translate_record(toml, value, key), key, NOW_MS, NOW_MS), has_timestamp=False)


@pytest.mark.parametrize("vector", [[0.5, -2], "[0.5,-2]"])
def test_source_of_embeddings_patches_items(vector):
    toml = 'kind = "items"\nfields = { item_id = "sku", embedding = "image.vector" }'
    update = decode_item(translate_record(toml, {"sku": "a", "image": {"vector": vector}}), None, NOW_MS, NOW_MS)
    assert update.patch.fields == {"embedding": parse_embedding([0.5, -2])}


def make_shop_event(event, **fields):
    return {"event": event, "actor": {"id": 42}, "basket": [{"sku": "007"}], "at": 1000} | fields


@pytest.mark.parametrize(
    ("event", "expected"),
    [
        (make_shop_event("view", review={"stars": 1}), Entry("42", "p-007", 10**6, VIEW, 0)),
        (make_shop_event("purchase", op="forget", hide=False), Entry("42", "p-007", 10**6, RATING + 1, 5)),
        (make_shop_event("dislike"), Entry("42", "p-007", 10**6, RATING + 1, 1)),
        (make_shop_event("review", review={"stars": "3.5"}), Entry("42", "p-007", 10**6, RATING, 3.5)),
        (make_shop_event("unlike"), Entry("42", "p-007", 10**6, DELETE, 0)),
        (make_shop_event("erase", basket=[]), Entry("42", "", 10**6, FORGET, 0)),
    ],
)
def test_mapped_types_become_ratings_and_only_configured_types_hide_item(event, expected):
    assert translate_to_entry(SHOP_TOML, event) == expected


def test_ignored_type_requires_no_other_field():
    assert translate_record(SHOP_TOML, {"event": "ping"}) is None


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (make_shop_event("share"), "type 'share' is not in `types`"),
        ({"actor": {"id": 1}}, "no event type at event"),
        (make_shop_event("view", actor="ana"), "no user_id at actor.id"),
        (make_shop_event("view", basket=[]), "no item_id at basket.0.sku"),
        (make_shop_event("view", basket=[{"sku": {"a": 1}}]), "not text or a whole number"),
        (make_shop_event("view", basket=[{"sku": "x" * 999}]), "longer than 1000 bytes"),
        (make_shop_event("review"), "no rating at review.stars"),
        (make_shop_event("review", review={"stars": "great"}), "not a number"),
        ([1], "not an object"),
        (b"{", "truncated"),
        (b'{"a": "' + b"x" * (1 << 20) + b'"}', "larger than"),
        (b"\0\0\0\0\x01{}", "set `schema_registry`"),
        (None, "the value is null"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_event_error_names_source_fields(value, reason):
    with pytest.raises(BadEvent, match=reason):
        translate_to_entry(SHOP_TOML, value)


def test_unmapped_fields_use_default_paths_and_key_can_be_mapped():
    toml = "fields = { user_id = '@key', timestamp = '' }"
    assert translate_to_entry(toml, {"item_id": "b1", "rating": 2, "timestamp": "?"}, b"ana") == Entry(
        "ana", "b1", NOW_MS, RATING + 1, 2
    )
    assert translate_to_entry(toml, {"item_id": "b1", "op": "delete"}, b"ana").kind == DELETE


def test_mapped_rating_may_be_null_but_not_missing():
    event = {"user_id": "ana", "item_id": "b1"}
    assert translate_to_entry("fields.rating = 'stars'", event | {"stars": None}).kind == VIEW + 1
    with pytest.raises(BadEvent, match="no rating at stars"):
        translate_to_entry("fields.rating = 'stars'", event | {"score": 1})


def test_items_are_mapped_and_deleted():
    def translate_to_update(toml, value, key):
        return decode_item(translate_record(toml, value, key), key, NOW_MS, NOW_MS)[:3]

    key = b'{"id": 7}'
    after = {"name": "Lamp", "shelf": "Home", "tags": [{"label": "brass"}, {}, {"label": "tall"}]}
    lamp = Item("7", "shop", "Lamp", categories=("Home", "brass", "tall"))
    assert translate_to_update(CATALOGUE_TOML, {"op": "u", "after": after}, key) == ("7", None, lamp)
    assert (
        translate_to_update(CATALOGUE_TOML, {"op": "d", "after": None}, key)
        == translate_to_update(CATALOGUE_TOML, None, key)
        == ("7", "delete", None)
    )
    assert translate_to_update("kind = 'items'\nid_prefix = 'p-'\nfields.item_id = 'sku'", None, b"7") == (
        "p-7",
        "delete",
        None,
    )
    assert translate_to_update("kind = 'items'\nfields.item_id = 'after.id'", None, key) == ("7", "delete", None)


def test_avro_logical_types_and_keys_are_decoded():
    avro_types = {
        "item_id": {"type": "string", "logicalType": "uuid"},
        "rating": {"type": "bytes", "logicalType": "decimal", "precision": 2, "scale": 1},
        "timestamp": {"type": "long", "logicalType": "timestamp-micros"},
    }
    schema = {
        "type": "record",
        "name": "R",
        "fields": [{"name": name, "type": kind} for name, kind in avro_types.items()],
    }
    record = {"item_id": uuid.UUID(int=1), "rating": Decimal("4.5"), "timestamp": datetime.fromtimestamp(1000, UTC)}
    fastavro.schemaless_writer(payload := io.BytesIO(), schema, record)
    with MockRegistry() as server:
        value = server.register_schema("v", schema) + payload.getvalue()
        key = server.register_schema("k", '"string"') + b"\x06ana"
        translate = make_translator("fields.user_id = '@key'", SchemaRegistry(server.url))
        expected = Entry("ana", "00000000-0000-0000-0000-000000000001", 10**6, RATING + 1, 4.5, has_timestamp=True)
        assert decode_rating(*translate(value, key), key, NOW_MS, NOW_MS) == expected


def translate_to_dict(toml, value, key=None):
    return json.loads(translate_record(toml, value, key))


@pytest.mark.parametrize(
    ("toml", "key", "expected"),
    [
        ("", (7).to_bytes(4), "7"),
        ("", (70_000).to_bytes(8), "70000"),
        ("", b"ABCD", "ABCD"),
        ("", b'"an\\u0061"', "ana"),
        ("", b'"7" vinyl', '"7" vinyl'),
        ("key_format = 'integer'", b"ABCD", "1094861636"),
        ("key_format = 'integer'", (2**40).to_bytes(8), "1099511627776"),
    ],
)
def test_java_integer_key_is_decoded(toml, key, expected):
    assert translate_to_dict(toml + "\nfields.user_id = '@key'", {"item_id": "b1"}, key)["user_id"] == expected


def test_binary_key_is_rejected():
    with pytest.raises(BadEvent, match="key_format"):
        translate_record("fields.user_id = '@key'", {"item_id": "b1"}, b"\x10\0\0\x07")


def test_possible_dislike_field_must_be_mapped_or_explicitly_excluded():
    ids = {"user_id": "ana", "item_id": "b1"}
    for extra, exclusion_toml in (
        ({"review": {"stars": 1}}, "fields.rating = ''"),
        ({"action": "meh"}, "type_field = ''"),
    ):
        with pytest.raises(BadEvent, match="may be a dislike"):
            translate_record("", ids | extra)
        assert translate_to_dict(exclusion_toml, ids | extra) == ids


def test_sign_ups_and_logins_become_profiles_and_merges():
    toml = """
    type_field = "type"
    types = { identify = "profile", alias = "merge" }
    fields = { user_id = "userId", from = "previousId", interests = "traits.likes" }
    attributes = { region = "traits.region" }
    """
    record = {"userId": "ana", "previousId": 17, "traits": {"likes": ["chess"], "region": "uk"}}
    profile = {"op": "profile", "user_id": "ana", "interests": ["chess"], "attributes": {"region": "uk"}}
    assert translate_to_dict(toml, record | {"type": "identify"}) == profile
    assert translate_to_dict(toml, record | {"type": "alias"}) == {"op": "merge", "user_id": "ana", "from": "17"}


def test_weight_is_mapped_and_unrated_value_is_dropped():
    toml = "unrated = 0\nfields.weight = 'plays'"
    ids = {"user_id": "ana", "item_id": "b1"}
    assert translate_to_dict(toml, ids | {"rating": "0", "plays": 12}) == ids | {"weight": 12}
    assert translate_to_dict(toml, ids | {"rating": 1}) == ids | {"rating": 1}


def test_configured_attributes_are_extracted_and_converted():
    toml = "kind = 'items'\n[attributes]\ntier = 'plan.name'\nregions = 'sold_in'\nsize = 'size'\n"
    toml += "price = { from = 'price', type = 'number' }\nsale = { from = 'sale', type = 'flag' }"
    record = {"item_id": 1, "title": "T", "plan": {"name": "free"}, "sold_in": ["uk"], "price": "9.50", "sale": 1}
    assert translate_to_dict(toml, record)["attributes"] == {
        "tier": "free",
        "regions": ["uk"],
        "price": 9.5,
        "sale": True,
    }
    with pytest.raises(BadEvent, match="'price' is 'ask', which is not a number"):
        translate_record(toml, record | {"price": "ask"})


def test_availability_or_price_only_record_becomes_patch():
    toml = "kind = 'items'\ndomain = 'shop'\nfields.available = 'in_stock'\nattributes.price = 'price'"
    expected = {"item_id": "1", "op": "patch", "available": True, "attributes": {"price": 8}}
    assert translate_to_dict(toml, {"item_id": 1, "in_stock": 1, "price": 8}) == expected
    toml += "\ntype_field = 't'\ntypes.renamed = 'patch'"
    expected = {"item_id": "1", "op": "patch", "title": "New", "attributes": {}}
    assert translate_to_dict(toml, {"item_id": 1, "t": "renamed", "title": "New"}) == expected


def test_invalid_date_is_dropped_unless_it_may_be_in_the_future():
    item = {"item_id": "1", "title": "Lamp"}
    for date in ("unknown", 0, "1999-02-30"):
        assert translate_to_dict("kind = 'items'", item | {"published_at": date})["published_at"] is None
    for date, reason in (("2099-02-30", "not ISO"), ("coming soon", "not ISO"), (20849, "format = 'debezium'")):
        with pytest.raises(BadEvent, match=reason):
            translate_record("kind = 'items'", item | {"published_at": date})


def test_user_id_is_extracted_from_invalid_event():
    assert make_translator(SHOP_TOML).extract_user_id(json.dumps(make_shop_event("share")).encode(), None) == "42"
    assert make_translator(SHOP_TOML).extract_user_id(b"{", None) is None


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("fields.customer = 'user_id'", "ratings have no field 'customer'"),
        ("fields.user_id = ['a', 'b']", "takes one name"),
        ("types.like = 5", "go together"),
        ("type_field = 't'\ntypes.like = nan", "cannot mean"),
        ("type_field = 't'\ntypes.like = 5\nkind = 'items'", "cannot mean"),
        ("type_field = 't'\ntypes.like = 5\nhide = ['buy']", "'buy', which is not in `types`"),
    ],
)
def test_invalid_source_configuration_is_rejected(toml, message):
    with pytest.raises(msgspec.ValidationError, match=message):
        make_translator(toml)
