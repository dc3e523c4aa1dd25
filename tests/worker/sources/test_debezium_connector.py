"""Applies what real Debezium connectors write for PostgreSQL's tables, and compares the result with the tables."""

import tomllib
import uuid
from contextlib import closing
from itertools import chain
from typing import NamedTuple

import msgspec
import pytest
from aiokafka import ConsumerRecord
from confluent_kafka import Consumer, TopicPartition

from tests.support.debezium import PARTITION_COUNT, PrivatePostgres, run_connectors
from tests.support.in_process_worker import InProcessWorker
from tests.support.stack import wait_until
from warmstart.schemas.inputs import Source
from warmstart.schemas.settings import Settings
from warmstart.schemas.times import parse_time
from warmstart.store.catalogue import catalogue_store
from warmstart.store.users import identity_store

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("real_kafka")]

UNWRAP = {"transforms": "unwrap", "transforms.unwrap.type": "io.debezium.transforms.ExtractNewRecordState"}
JSON_CONVERTER = "org.apache.kafka.connect.json.JsonConverter"
NO_SCHEMAS = {
    "decimal.handling.mode": "double",
    **{f"{part}.converter": JSON_CONVERTER for part in ("key", "value")},
    **{f"{part}.converter.schemas.enable": "false" for part in ("key", "value")},
}
CONNECTORS = {
    "envelope": {},
    "schemaless": NO_SCHEMAS,
    "unwrapped": UNWRAP,
    "rewritten": UNWRAP | NO_SCHEMAS | {"transforms.unwrap.delete.tombstone.handling.mode": "rewrite"},
}
ENVELOPED = ["envelope", "schemaless"]
USER_COUNT = 20
OLD_DATE = "2020-01-01T00:00:00Z"

# Tables named *_full log whole rows, and those named *_pair have the user and item as their primary key.
SCHEMA_SQL = f"""
CREATE TABLE reviews (
    id serial PRIMARY KEY, user_id text NOT NULL, item_id int NOT NULL, rating int NOT NULL DEFAULT 3, votes int,
    created_at timestamp NOT NULL DEFAULT (now() AT TIME ZONE 'America/Los_Angeles'));
CREATE TABLE reviews_full (LIKE reviews INCLUDING ALL);
CREATE TABLE reviews_pair (LIKE reviews INCLUDING DEFAULTS, PRIMARY KEY (user_id, item_id));
CREATE TABLE products (id int PRIMARY KEY, sku int NOT NULL, name text, price numeric(6, 2), details jsonb);
ALTER TABLE products ALTER details SET STORAGE EXTERNAL;
CREATE TABLE products_full (LIKE products INCLUDING ALL);
ALTER TABLE reviews_full REPLICA IDENTITY FULL;
ALTER TABLE products_full REPLICA IDENTITY FULL;
INSERT INTO reviews (user_id, item_id, rating, created_at)
    VALUES ('old', 1, 4, '{OLD_DATE}'), ('rerated', 1, 5, '{OLD_DATE}');
INSERT INTO reviews_full SELECT * FROM reviews;
INSERT INTO reviews_pair SELECT * FROM reviews;
"""
REVIEWS_SQL = """
UPDATE {table} SET votes = 1 WHERE user_id = 'old';
UPDATE {table} SET rating = 1 WHERE user_id = 'rerated';
INSERT INTO {table} (user_id, item_id, rating) VALUES ('deleted', 1, 5), ('relike', 1, 5), ('visitor', 1, 2);
DELETE FROM {table} WHERE user_id IN ('deleted', 'relike');
INSERT INTO {table} (user_id, item_id, rating) VALUES ('relike', 1, 5);
UPDATE {table} SET user_id = 'account' WHERE user_id = 'visitor';
"""
REINSERT_SQL = f"""
BEGIN;
DELETE FROM {{table}} WHERE user_id = 'u{{user}}';
INSERT INTO {{table}} (user_id, item_id, rating, created_at)
    SELECT 'u{{user}}', n, 5 - {{round}}, '{OLD_DATE}' FROM generate_series(1 + {{round}}, 4) n;
COMMIT;
"""
PRODUCTS_SQL = """
INSERT INTO {table} SELECT n, 100 + n, 'Lamp', 9.5,
    jsonb_build_object('live', false, 'colour', 'red', 'manual', repeat('x', 5000)) FROM generate_series(1, 3) n;
UPDATE {table} SET price = 7.25 WHERE id = 1;
UPDATE {table} SET sku = 200 WHERE id = 2;
DELETE FROM {table} WHERE id = 3;
"""
REVIEWS_TOML = "fields.timestamp = 'created_at'"
PRODUCTS_TOML = """
kind = "items"
fields = { item_id = "sku", title = "name", available = "details.live" }
attributes = { price = "price", colour = "details.colour" }
"""


class Capture(NamedTuple):
    records: dict  # by (connector, table)
    ratings: dict  # by table, the final {(user, item): rating}


def read_topic(consumer, topic, last_row_count):
    """Return the records of `topic` up to the rows that mark its end, with "t" as their topic."""
    wait_until(lambda: topic in consumer.list_topics(timeout=30).topics, f"the topic {topic}")
    consumer.assign([TopicPartition(topic, partition, 0) for partition in range(PARTITION_COUNT)])
    records = []

    def poll_until_end():
        nonlocal last_row_count
        for message in consumer.consume(1000, 0.05):
            if b"the end" in (message.value() or b""):
                last_row_count -= 1
            elif not message.error():
                position = message.partition(), message.offset(), message.timestamp()[1]
                records.append(ConsumerRecord("t", *position, 0, message.key(), message.value(), None, 0, 0, ()))
        return not last_row_count

    wait_until(poll_until_end, f"the last rows of {topic}")
    return records


@pytest.fixture(scope="module")
def capture(real_kafka, tmp_path_factory):
    prefix = f"test-{uuid.uuid4().hex[:10]}"
    review_tables = ["reviews", "reviews_full", "reviews_pair"]
    product_tables = ["products", "products_full"]
    end_row_count = 30  # enough to reach every partition
    statements = []
    for table in review_tables:
        statements.append(REVIEWS_SQL.format(table=table))
        statements += [REINSERT_SQL.format(table=table, user=n, round=r) for r in range(3) for n in range(USER_COUNT)]
    statements += [PRODUCTS_SQL.format(table=table) for table in product_tables]
    end_rows = f"SELECT 10000 + n, n, 'the end' FROM generate_series(1, {end_row_count}) n;"
    statements += [f"INSERT INTO {table} (id, item_id, user_id) {end_rows}" for table in review_tables]
    statements += [f"INSERT INTO {table} (id, sku, name) {end_rows}" for table in product_tables]
    connectors = {f"{prefix}-{name}": properties for name, properties in CONNECTORS.items()}
    config = {"bootstrap.servers": real_kafka, "group.id": prefix, "enable.auto.commit": False, "fetch.wait.max.ms": 10}
    with PrivatePostgres() as postgres, closing(Consumer(config)) as consumer:
        postgres.run_sql(SCHEMA_SQL)
        with run_connectors(tmp_path_factory.mktemp("connect"), real_kafka, postgres, connectors):
            postgres.run_sql("".join(statements))
            records = {
                (name, table): read_topic(consumer, f"{prefix}-{name}.public.{table}", end_row_count)
                for name in CONNECTORS
                for table in (*review_tables, *product_tables)
            }
        query = "SELECT user_id, item_id, rating FROM {} WHERE user_id <> 'the end'"
        rows = {table: postgres.run_sql(query.format(table)) for table in review_tables}
    return Capture(records, {table: {row[:2]: float(row[2]) for row in rows[table]} for table in rows})


@pytest.fixture
def apply_records(redis_url, prefix, model_directory, model, changelog):
    """A function that applies records in fetches of `fetch_size`, and returns the Redis client and the dead letters."""

    def apply(toml, records, fetch_size):
        source = msgspec.convert(tomllib.loads(toml) | {"topic": "t", "format": "debezium"}, Source)
        settings = Settings(redis=redis_url, prefix=prefix, model=str(model_directory), sources=(source,))
        worker = InProcessWorker(settings, model, changelog)
        agent = worker.items_agent if source.kind == "items" else worker.ratings_agent
        fetches = [records[start : start + fetch_size] for start in range(0, len(records), fetch_size)]
        dead_letters = [agent.apply_batch(agent.decode_batch(fetch)).dead_letters for fetch in fetches]
        return worker.client, [dead_letter.reason for dead_letter in chain(*dead_letters)]

    return apply


def read_entries(client):
    """Return {(user, item): (rating, time)} for every user in the script."""
    entries = {}
    for user_id in ["old", "rerated", "deleted", "relike", "visitor", "account", *(f"u{n}" for n in range(USER_COUNT))]:
        history = identity_store.read_combined_history(client, user_id)
        for item_id, *entry in zip(history.decode_item_ids(), history.ratings, history.times, strict=True):
            entries[user_id, item_id] = entry
    return entries


@pytest.mark.parametrize("fetch_size", [7, 10_000])
@pytest.mark.parametrize(
    ("connector", "table"),
    [*((name, "reviews_pair") for name in CONNECTORS), *((name, "reviews_full") for name in ENVELOPED)],
)
def test_histories_equal_table(capture, apply_records, connector, table, fetch_size):
    client, reasons = apply_records(REVIEWS_TOML, capture.records[connector, table], fetch_size)
    entries = read_entries(client)
    assert reasons == []
    assert {pair: rating for pair, (rating, _) in entries.items()} == capture.ratings[table]
    assert entries["old", "1"][1] - parse_time(OLD_DATE) in (0, 1)


def test_rewritten_full_rows_miss_only_a_change_of_user(capture, apply_records):
    client, reasons = apply_records(REVIEWS_TOML, capture.records["rewritten", "reviews_full"], 7)
    ratings = {pair: rating for pair, (rating, _) in read_entries(client).items() if pair[0] != "visitor"}
    assert (reasons, ratings) == ([], capture.ratings["reviews_full"])


@pytest.mark.parametrize(
    ("connector", "table", "setting"),
    [
        ("envelope", "reviews", "REPLICA IDENTITY"),
        ("rewritten", "reviews", "REPLICA IDENTITY"),
        ("unwrapped", "reviews_full", "delete.tombstone.handling.mode"),
    ],
)
def test_each_deletion_without_ids_is_one_dead_letter(capture, apply_records, connector, table, setting):
    client, reasons = apply_records(REVIEWS_TOML, capture.records[connector, table], 10_000)
    assert [setting in reason for reason in reasons] == [True] * (2 + USER_COUNT * (4 + 3))
    assert read_entries(client)["rerated", "1"][0] == 1


@pytest.mark.parametrize("connector", CONNECTORS)
def test_price_change_keeps_unchanged_large_column(capture, apply_records, connector):
    client, reasons = apply_records(PRODUCTS_TOML, capture.records[connector, "products"], 1)
    lamp, zero = catalogue_store.read_item_changes(client, ["101", "0"])
    assert (lamp.item.available, lamp.item.attributes) == (False, {"colour": "red", "price": 7.25})
    assert not zero.deleted
    assert ["REPLICA IDENTITY" in reason for reason in reasons] == [True]


@pytest.mark.parametrize("connector", ENVELOPED)
def test_catalogue_equals_table_with_full_rows(capture, apply_records, connector):
    client, reasons = apply_records(PRODUCTS_TOML, capture.records[connector, "products_full"], 1)
    changes = catalogue_store.read_item_changes(client, ["101", "102", "103", "200"])
    assert (reasons, [change.item_id for change in changes if change.item]) == ([], ["101", "200"])
