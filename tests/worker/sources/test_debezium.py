"""Debezium events, encoded as in "Data type mappings" and "Data change events" of its PostgreSQL manual."""

import io
import json
import tomllib

import fastavro
import msgspec
import pytest

from tests.support.mock_registry import MockRegistry
from warmstart.common.errors import BadEvent
from warmstart.schemas.inputs import Source
from warmstart.worker.sources.schema_registry import SchemaRegistry
from warmstart.worker.sources.translator import Translator

RECORD_TIME_MS = 1_800_000_000_000
PRODUCTS_TOML = "kind = 'items'\nfields.title = 'name'\nattributes.price = 'price'"
COLUMN_SCHEMAS = {
    "published_at": {"type": "int32", "name": "io.debezium.time.Date"},
    "timestamp": {"type": "int64", "name": "io.debezium.time.MicroTimestamp"},
    "categories": {"type": "string", "name": "io.debezium.data.Json"},
    "price": {"type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "2"}},
    "rating": {"type": "struct", "name": "io.debezium.data.VariableScaleDecimal"},
}
LAMP_ROW = {"id": 7, "name": "Lamp", "published_at": 20849, "available": 0}
LAMP_EVENT = {"item_id": "7", "title": "Lamp", "published_at": "2027-01-31T00:00:00Z", "available": False}
REVIEW_ROW = {
    "id": 1,
    "user_id": 42,
    "item_id": 7,
    "rating": {"scale": 1, "value": "Dw=="},
    "timestamp": 1529507596945104,
}


def make_envelope(op, row):
    return {"before": row if op == "d" else None, "after": None if op == "d" else row, "source": {}, "op": op}


def make_envelope_with_schema(op, row):
    columns = [{"field": name} | COLUMN_SCHEMAS.get(name, {"type": "string"}) for name in row]
    row_fields = [{"field": row_field, "type": "struct", "fields": columns} for row_field in ("before", "after")]
    return {"schema": {"type": "struct", "fields": row_fields}, "payload": make_envelope(op, row)}


def make_update(before, after):
    return {"before": before, "after": after, "source": {}, "op": "u"}


def make_translator(toml, registry=None, declared_types=()):
    source = msgspec.convert(tomllib.loads(toml) | {"topic": "shop.public.t", "format": "debezium"}, Source)
    return Translator(source, registry, declared_types)


def translate_all(translator, value, key=None):
    key = key or {"schema": {"type": "struct", "fields": [{"field": "id", "type": "int32"}]}, "payload": {"id": 7}}
    encoded = (
        document if document is None or isinstance(document, bytes) else json.dumps(document).encode()
        for document in (value, key)
    )
    return list(map(json.loads, translator(*encoded, (), RECORD_TIME_MS)))


def translate(toml, value, key=None, registry=None):
    (event,) = translate_all(make_translator(toml, registry), value, key) or [None]
    return event


def test_dates_decimals_flags_and_json_columns_are_decoded_by_schema():
    row = LAMP_ROW | {"price": "A7Y=", "categories": '["Home", "brass"]'}
    expected = LAMP_EVENT | {"categories": ["Home", "brass"], "attributes": {"price": 9.5}}
    assert translate(PRODUCTS_TOML, make_envelope_with_schema("r", row)) == expected
    assert translate(PRODUCTS_TOML, make_envelope_with_schema("c", LAMP_ROW | {"price": "/wY="}))["attributes"] == {
        "price": -2.5
    }


@pytest.mark.parametrize("value", [make_envelope("c", LAMP_ROW), LAMP_ROW, LAMP_ROW | {"__deleted": "false"}])
def test_date_is_decoded_as_days_without_schema_or_envelope(value):
    assert translate("kind = 'items'\nfields.title = 'name'", value) == LAMP_EVENT


def test_decimal_without_schema_is_rejected_with_connector_setting():
    with pytest.raises(BadEvent, match=r"price 'A7Y=' .*decimal\.handling\.mode"):
        translate(PRODUCTS_TOML, make_envelope("c", LAMP_ROW | {"price": "A7Y="}))


def test_infinite_date_is_clamped_to_maximum_date():
    value = make_envelope_with_schema("c", LAMP_ROW | {"timestamp": 9223372036825200000})
    toml = "kind = 'items'\nfields.published_at = 'timestamp'"
    assert translate(toml, value)["published_at"].startswith("9999-12-31")


def test_unchanged_column_placeholder_produces_patch():
    unchanged = {"description": "__debezium_unavailable_value", "authors": ["__debezium_unavailable_value"]}
    event = translate(
        PRODUCTS_TOML + "\ndomain = 'shop'", make_envelope_with_schema("u", LAMP_ROW | unchanged | {"price": None})
    )
    assert event == LAMP_EVENT | {"op": "patch", "attributes": {"price": None}}


@pytest.mark.parametrize(
    "value", [make_envelope_with_schema("d", {"id": 7, "name": ""}), {"id": 7, "__deleted": "true"}, None]
)
@pytest.mark.parametrize("key", [None, {"id": 7}, b"Struct{id=7}", b"\0\0\0\x07"])
def test_deletion_or_tombstone_deletes_item(value, key):
    assert translate(PRODUCTS_TOML, value, key) == {"item_id": "7", "op": "delete"}


def test_insert_and_update_use_row_timestamp_and_deletion_has_none():
    ids = {"user_id": "42", "item_id": "7"}
    assert translate("", make_envelope_with_schema("c", REVIEW_ROW)) == ids | {
        "rating": 1.5,
        "timestamp": "2018-06-20T15:13:16.945Z",
    }
    assert translate("", make_envelope_with_schema("u", REVIEW_ROW)) == ids | {
        "rating": 1.5,
        "timestamp": "2018-06-20T15:13:16.946Z",
    }
    assert translate("", make_envelope_with_schema("d", REVIEW_ROW)) == ids | {"op": "delete"}
    assert translate("", make_envelope("d", {}), ids) == translate("", None, ids) == ids | {"op": "delete"}


def test_field_paths_can_refer_to_envelope():
    toml = "type_field = 'op'\ntypes = { d = 'delete', '*' = 'rating' }\nfields.user_id = 'after.id'"
    assert translate(toml, make_envelope_with_schema("d", REVIEW_ROW), {"id": 1}) == {
        "user_id": "1",
        "item_id": "7",
        "op": "delete",
    }


def test_deletion_of_non_rating_row_is_ignored():
    toml = "type_field = 'kind'\ntypes = { like = 5, shown = 'ignore', closed = 'forget' }"
    outcomes = [
        translate(toml, make_envelope("d", REVIEW_ROW | {"kind": kind})) for kind in ("shown", "closed", "like")
    ]
    assert outcomes == [None, None, {"user_id": "42", "item_id": "7", "op": "delete"}]


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (make_envelope("d", {"id": 1}), "REPLICA IDENTITY"),
        (make_envelope("d", {"id": 1, "user_id": 0, "item_id": ""}), "REPLICA IDENTITY"),
        (make_envelope("d", {"id": 1, "user_id": "ana", "item_id": 0}), "REPLICA IDENTITY"),
        (b"null", "delete.tombstone.handling.mode"),
        ({"schema": {}, "payload": None}, "delete.tombstone.handling.mode"),
        (None, "delete.tombstone.handling.mode"),
        (make_envelope("u", REVIEW_ROW | {"rating": "__debezium_unavailable_value"}), "REPLICA IDENTITY"),
        ({"source": {}, "op": "t"}, "truncated"),
        (make_envelope("c", '{"_id": 1}'), "MongoDB"),
        (make_envelope("c", {"user_id": 1, "item_id": 2, "stars": 1}), "stars is '1', which may be a dislike"),
        (make_envelope("c", REVIEW_ROW | {"rating": {"scale": 10**9, "value": "Dw=="}}), "malformed"),
    ],
)
def test_invalid_change_event_raises_bad_event(value, reason):
    with pytest.raises(BadEvent, match=reason):
        translate("", value)


def test_avro_semantic_types_are_decoded():
    avro_types = {
        "id": "int",
        "published_at": ["null", {"type": "int", "connect.name": "io.debezium.time.Date"}],
        "price": {"type": "bytes", "logicalType": "decimal", "precision": 5, "scale": 2},
    }
    row = {
        "type": "record",
        "name": "Value",
        "fields": [{"name": name, "type": kind} for name, kind in avro_types.items()],
    }
    row_fields = [{"name": "before", "type": ["null", row]}, {"name": "after", "type": ["null", "Value"]}]
    schema = {"type": "record", "name": "Envelope", "fields": [*row_fields, {"name": "op", "type": "string"}]}
    change = make_envelope("c", {"id": 7, "published_at": 2000, "price": b"\x03\xb6"})
    fastavro.schemaless_writer(payload := io.BytesIO(), schema, change)
    with MockRegistry() as server:
        event = translate(
            PRODUCTS_TOML, server.register_schema("v", schema) + payload.getvalue(), registry=SchemaRegistry(server.url)
        )
    assert event == {"item_id": "7", "published_at": "1975-06-24T00:00:00Z", "attributes": {"price": 9.5}}


REVIEW = {"user_id": "ana", "item_id": "b1", "rating": 5, "timestamp": "2020-01-01T00:00:00Z"}
UNDATED_REVIEW = {"user_id": "ana", "item_id": "b1", "rating": 5}
WITHDRAWAL = {"op": "delete", "user_id": "ana", "item_id": "b1"}


@pytest.mark.parametrize(
    ("changed_columns", "expected"),
    [
        ({"helpful_votes": 3}, [REVIEW]),
        ({"rating": 1}, [UNDATED_REVIEW | {"rating": 1}]),
        ({"user_id": "bo"}, [WITHDRAWAL, REVIEW | {"user_id": "bo"}]),
        ({"rating": None}, [WITHDRAWAL, {"user_id": "ana", "item_id": "b1"}]),
    ],
)
def test_update_with_old_row_applies_only_what_changed(changed_columns, expected):
    assert translate_all(make_translator(""), make_update(REVIEW, REVIEW | changed_columns)) == expected


def test_unrelated_update_without_timestamp_column_is_undated():
    event = translate("", make_update(UNDATED_REVIEW, UNDATED_REVIEW | {"helpful_votes": 3}))
    assert event == UNDATED_REVIEW | {"timestamp": "1970-01-01T00:00:00Z"}


def test_update_to_ignored_type_withdraws_the_row():
    toml = "type_field = 'state'\ntypes = { public = 'rating', hidden = 'ignore' }"
    assert translate(toml, make_update(REVIEW | {"state": "public"}, REVIEW | {"state": "hidden"})) == WITHDRAWAL


def test_inserted_withdrawal_is_dated_so_that_it_reaches_other_partitions():
    toml = "type_field = 'action'\ntypes = { like = 5, unlike = 'delete' }"
    event = translate(toml, make_envelope("c", {"user_id": "ana", "item_id": "b1", "action": "unlike"}))
    assert event == WITHDRAWAL | {"timestamp": "2027-01-15T08:00:00Z"}


def test_id_zero_is_deleted_only_if_key_or_full_row_shows_it():
    assert translate("", make_envelope("d", REVIEW | {"item_id": 0}))["item_id"] == "0"
    assert translate("kind = 'items'", make_envelope("d", {"id": 0}), {"id": 0})["item_id"] == "0"
    for toml, key in (("", {"user_id": "ana"}), ("kind = 'items'\nfields.item_id = 'item_id'", {"id": 7})):
        with pytest.raises(BadEvent, match="REPLICA IDENTITY"):
            translate(toml, make_envelope("d", {"user_id": "ana", "item_id": 0, "rating": 3}), key)


def test_tombstone_without_ids_is_ignored_only_after_delete_event():
    translator = make_translator("")
    assert translate_all(translator, make_envelope("d", REVIEW)) == [WITHDRAWAL]
    assert translate_all(translator, None) == []
    assert translate_all(translator, REVIEW) == [REVIEW]
    with pytest.raises(BadEvent, match=r"delete\.tombstone\.handling\.mode"):
        translate_all(translator, None)


def test_changed_sku_deletes_old_item_unless_source_only_patches():
    update = make_update({"sku": "a", "name": "Lamp", "price": 1}, {"sku": "b", "name": "Lamp", "price": 1})
    events = translate_all(make_translator(PRODUCTS_TOML + "\nfields.item_id = 'sku'"), update)
    assert [(event["item_id"], event.get("op")) for event in events] == [("a", "delete"), ("b", None)]
    assert translate("kind = 'items'\nfields.item_id = 'sku'\nattributes.price = 'price'", update)["op"] == "patch"


@pytest.mark.parametrize(
    "placeholder",
    [
        "__debezium_unavailable_value",
        ["__debezium_unavailable_value"],
        '{"__debezium_unavailable_value":"__debezium_unavailable_value"}',
    ],
)
def test_path_into_placeholder_is_left_out_of_patch(placeholder):
    toml = "kind = 'items'\nfields = { title = 'name', available = 'large.live', categories = 'after.large.tags' }\n"
    toml += "attributes = { size = 'large.size', price = 'small.price', sale = 'small.sale' }"
    row = {"name": "Lamp", "large": placeholder, "small": '{"price": 8}'}
    expected = {"op": "patch", "item_id": "7", "title": "Lamp", "attributes": {"price": 8, "sale": None}}
    assert translate(toml, make_envelope("u", row)) == expected
    with pytest.raises(BadEvent, match="REPLICA IDENTITY"):  # a change of primary key
        translate(toml, make_envelope("c", row))


def test_deleted_row_withdraws_only_its_own_event_type():
    ids = {"user_id": "ana", "item_id": "b1"}
    cart_table = make_translator("type_field = 'op'\ntypes.'*' = 'cart'", declared_types=["cart"])
    assert translate_all(cart_table, None, ids) == [WITHDRAWAL | {"event_type": "cart"}]
    event_table = make_translator("", declared_types=["cart"])
    deletion = make_envelope("d", ids | {"event_type": "cart"})
    assert translate_all(event_table, deletion, ids) == [WITHDRAWAL | {"event_type": "cart"}]
    assert translate_all(event_table, None, ids) == []
    with pytest.raises(BadEvent, match=r"event_type.*REPLICA IDENTITY"):
        translate_all(event_table, make_envelope("d", ids | {"event_type": ""}), ids)
