"""Source topics, written by third-party clients and consumed by one running worker."""

import json
import subprocess
import uuid
from datetime import UTC, datetime

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient, header_schema_id_serializer
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from tests.support.mock_registry import MockRegistry
from tests.support.servers import KAFKA_SCRIPT, require_program
from tests.support.stack import Stack, wait_until
from warmstart.offline.input.dataset_reader import read_dataset
from warmstart.schemas.events import Item
from warmstart.schemas.settings import Settings
from warmstart.worker.kafka.topics import ensure_topics

CLICKS_SOURCE = {
    "fields": {"user_id": "actor.id", "item_id": "sku", "timestamp": "at"},
    "type_field": "event",
    "types": {"view": "view", "purchase": 5, "ping": "ignore"},
    "hide": ["purchase"],
}
PRODUCTS_SOURCE = {"kind": "items", "domain": "books", "fields": {"item_id": "@key", "title": "text.name"}}
DEBEZIUM_ITEMS_SOURCE = {"kind": "items", "format": "debezium", "domain": "books", "attributes": {"price": "price"}}
CLICK_AVRO_SCHEMA = {
    "type": "record",
    "name": "Click",
    "fields": [
        {"name": "event", "type": {"type": "enum", "name": "Kind", "symbols": ["view", "purchase"]}},
        {"name": "actor", "type": {"type": "record", "name": "Actor", "fields": [{"name": "id", "type": "string"}]}},
        {"name": "sku", "type": "string"},
        {"name": "at", "type": ["null", {"type": "long", "logicalType": "timestamp-millis"}]},
    ],
}


@pytest.fixture(scope="module")
def stack(tmp_path_factory, kafka, redis_url, model_directory):
    prefix = f"sources-{uuid.uuid4().hex[:8]}"
    # Extra prefixes are the simplest way to create more topics on both the real and the mock broker.
    ensure_topics(shop_settings := Settings(kafka=kafka, prefix=f"{prefix}.shop", partitions=1))
    ensure_topics(database_settings := Settings(kafka=kafka, prefix=f"{prefix}.db", partitions=1))
    sources = [
        CLICKS_SOURCE | {"topic": shop_settings.ratings_topic},
        PRODUCTS_SOURCE | {"topic": shop_settings.items_topic},
    ]
    sources += [
        DEBEZIUM_ITEMS_SOURCE | {"topic": database_settings.items_topic},
        {"format": "debezium", "topic": database_settings.ratings_topic},
    ]
    with MockRegistry("key:hunter2") as registry:
        settings = {"sources": json.dumps(sources), "schema_registry": f"http://key:hunter2@{registry.address}"}
        with Stack(tmp_path_factory.mktemp("sources"), kafka, redis_url, prefix, model_directory, **settings) as stack:
            stack.registry = registry
            stack.clicks = shop_settings.ratings_topic
            stack.worker = stack.start_worker()
            yield stack


def make_click(user, item="b1", event="purchase"):
    return {"event": event, "actor": {"id": user}, "sku": item}


def serialize_record(stack, serializer, schema, record):
    client = SchemaRegistryClient({"url": stack.registry.url, "basic.auth.user.info": "key:hunter2"})
    serialize = serializer(schema_registry_client=client, schema_str=json.dumps(schema))
    return serialize(record, SerializationContext(stack.clicks, MessageField.VALUE))


def assert_matches_native_event(stack, user):
    stack.publish_ratings({"user_id": f"{user}-twin", "item_id": "b1", "rating": 5}).wait_until_idle()
    assert stack.read_user_list(user, "films")["items"] == stack.read_user_list(f"{user}-twin", "films")["items"]
    assert stack.read_user_list(user, "films")["items"] != stack.read_json("popular:films")["items"]


def test_event_from_kcat_is_applied(stack):
    command = [require_program("kcat"), "-P", "-b", stack.kafka, "-t", stack.clicks, "-z", "lz4"]
    subprocess.run(command, input=json.dumps(make_click("kcat")) + "\n", text=True, check=True, timeout=60)
    assert_matches_native_event(stack, "kcat")


def test_event_from_kafka_console_producer_is_applied(stack, real_kafka):
    require_program("java")
    command = [KAFKA_SCRIPT, "produce", "--bootstrap-server", stack.kafka, "--topic", stack.clicks]
    subprocess.run(command, input=json.dumps(make_click("java")) + "\n", text=True, check=True, timeout=300)
    assert_matches_native_event(stack, "java")


def test_event_from_confluent_json_schema_serializer_is_applied(stack):
    stack.produce(
        "shop.ratings", serialize_record(stack, JSONSerializer, {"title": "Click", "type": "object"}, make_click("js"))
    )
    assert_matches_native_event(stack, "js")


def test_avro_event_is_retried_while_registry_is_down(stack):
    value = serialize_record(
        stack, AvroSerializer, CLICK_AVRO_SCHEMA, make_click("avro") | {"at": datetime(2020, 1, 1, tzinfo=UTC)}
    )
    dead_letter_count = len(stack.read_dead_letters())
    request_count = len(stack.registry.requests)
    stack.registry.status = 503
    try:
        stack.produce("shop.ratings", value)
        wait_until(lambda: len(stack.registry.requests) >= request_count + 2, "the worker to ask again")
        ((committed, end), *_) = sorted(stack.get_offsets("shop.ratings"), key=lambda pair: pair[0] - pair[1])
        assert (stack.read_user_list("avro", "films"), end - committed) == (None, 1)
    finally:
        stack.registry.status = None
    assert_matches_native_event(stack, "avro")
    assert len(stack.read_dead_letters()) == dead_letter_count
    assert "Schema Registry" in stack.worker.read_log()
    assert "hunter2" not in stack.worker.read_log()


def test_only_configured_types_hide_item(stack):
    stack.produce("shop.ratings", make_click("browser"))
    top_items = stack.wait_until_idle().read_user_list("browser", "books")["items"][:3]
    for event, is_still_listed in (("view", True), ("purchase", False)):
        for item in top_items:
            stack.produce("shop.ratings", make_click("browser", item, event))
        assert (
            bool(set(top_items) & set(stack.wait_until_idle().read_user_list("browser", "books")["items"]))
            == is_still_listed
        )


def test_unknown_type_is_dead_lettered_and_source_topic_is_not_written(stack):
    before = sum(end for _, end in stack.get_offsets("shop.ratings"))
    for event in ("ping", "share"):
        stack.produce("shop.ratings", make_click("cy", event=event))
    (dead_letter,) = stack.wait_until_idle().read_dead_letters()
    assert json.loads(dead_letter.value()) == make_click("cy", event="share")
    assert dict(dead_letter.headers())["topic"].decode() == stack.clicks
    stack.run_command("dead-letters", "resend")
    assert stack.wait_until_idle().read_user_list("cy", "books") is None
    assert sum(end for _, end in stack.get_offsets("shop.ratings")) == before + 2


def test_schema_id_header_is_decoded_and_preserved_in_dead_letter(stack):
    client = SchemaRegistryClient({"url": stack.registry.url, "basic.auth.user.info": "key:hunter2"})
    serialize = AvroSerializer(
        client, json.dumps(CLICK_AVRO_SCHEMA), conf={"schema.id.serializer": header_schema_id_serializer}
    )
    for user in ("headed", ""):
        context = SerializationContext(stack.clicks, MessageField.VALUE, [])
        stack.produce("shop.ratings", serialize(make_click(user) | {"at": None}, context), headers=context.headers)
    assert_matches_native_event(stack, "headed")
    stack.run_command("dead-letters", "resend")
    header_maps = [dict(dead_letter.headers()) for dead_letter in stack.read_dead_letters()]
    reasons = [dead_letter["reason"] for dead_letter in header_maps if "__value_schema_id" in dead_letter]
    assert reasons == [b"there is no user_id at actor.id"] * 2


def test_items_source_adds_and_deletes_items(stack):
    for value, new in (({"text": {"name": "Comets"}}, ["p1"]), (None, [])):
        stack.produce("shop.items", value, "p1")
        assert stack.wait_until_idle().read_json("popular:books")["new"] == new


def test_debezium_changes_update_catalogue_and_histories(stack, tmp_path):
    def send_change(kind, op, row):
        stack.produce(f"db.{kind}", {"op": op, "before" if op == "d" else "after": row}, b'{"id": 7}')
        stack.wait_until_idle()

    row = {"id": 7, "title": "Comets", "description": "Long", "published_at": 19000, "available": 1, "price": 9}
    send_change("items", "c", row)
    send_change("items", "u", row | {"description": "__debezium_unavailable_value", "price": 8})
    stack.run_command("export", "--out", str(tmp_path))
    (item,) = (item for item in read_dataset(Settings(), items=[tmp_path / "items.jsonl"]).items if item.item_id == "7")
    assert item == Item("7", "books", "Comets", "Long", published_at="2022-01-08T00:00:00Z", attributes={"price": 8})
    send_change("items", "d", {"id": 7})
    assert "7" not in stack.read_json("popular:books")["new"]

    review = {"id": 7, "user_id": "rows", "item_id": "b1", "rating": 5}
    send_change("ratings", "c", review)
    assert_matches_native_event(stack, "rows")
    send_change("ratings", "d", review)
    stack.run_command("export", "--out", str(tmp_path), "--user", "rows")
    assert (tmp_path / "ratings.jsonl").read_text() == ""
    assert not any(
        dict(dead_letter.headers())["topic"].decode().startswith(f"{stack.prefix}.db")
        for dead_letter in stack.read_dead_letters()
    )
