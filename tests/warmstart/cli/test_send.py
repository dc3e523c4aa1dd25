import json
import socket
import threading
from argparse import Namespace
from contextlib import closing, suppress

import polars as pl
import pytest
from confluent_kafka import Consumer, KafkaException, TopicPartition

from tests.support.stack import wait_until
from warmstart.cli import publishing, spool
from warmstart.cli.commands import send
from warmstart.cli.publishing import Publisher
from warmstart.common.errors import UserError
from warmstart.demo.servers import MockBroker
from warmstart.schemas.decoding import DELETE, FORGET, RATING, VIEW, Entry, decode_item, decode_rating
from warmstart.schemas.events import Item
from warmstart.schemas.inputs import Files
from warmstart.schemas.kafka import BACKFILL_KEY_PREFIX
from warmstart.schemas.settings import Settings
from warmstart.schemas.times import get_current_time_ms
from warmstart.worker.kafka.topics import ensure_topics

NOW_MS = 1_700_000_001_000
LARGE_VALUE = b"x" * 100_000


@pytest.fixture(scope="module")
def mock_broker_address(tmp_path_factory):
    with MockBroker(tmp_path_factory.mktemp("mock")) as broker:
        yield broker.address


def open_consumer(settings):
    options = {"group.id": settings.prefix, "enable.auto.commit": False, "fetch.wait.max.ms": 10, "log_level": 0}
    return closing(Consumer({"bootstrap.servers": settings.kafka} | options))


def assign_from_beginning(reader, topic):
    """Assign all partitions of `topic` to `reader` at offset 0, and return the topic's record count."""
    partitions = [
        TopicPartition(topic, partition_id, 0)
        for partition_id in reader.list_topics(topic, 30).topics[topic].partitions
    ]
    reader.assign(partitions)

    def get_end_offsets():
        with suppress(KafkaException):  # a newly created partition has no leader yet
            return [reader.get_watermark_offsets(partition, 30)[1] for partition in partitions]

    return sum(wait_until(get_end_offsets, "the topic's offsets"))


def read_records(settings, topic):
    """Return all records of `topic`, in no order across partitions. The mock broker always creates four."""
    with open_consumer(settings) as reader:
        return reader.consume(assign_from_beginning(reader, topic), 30)


def run_send(directory, settings, **files):
    for kind, text in files.items():
        (directory / kind).write_text(text, "utf-8")
    send.run(
        settings,
        Namespace(**{kind: [directory / kind] * (kind in files) for kind in ("items", "ratings")}, impressions=[]),
    )


def test_ratings_are_sent_as_events_grouped_by_user(tmp_path, kafka, prefix, monkeypatch, capsys):
    monkeypatch.setattr(send, "get_current_time_ms", lambda: NOW_MS)
    settings = Settings(kafka=kafka, prefix=prefix, partitions=2)
    lines = [
        '"a""ña",007,4.5,1600000000,,',
        "bo,b1,,,,no",
        '"a""ña",b2,,5,delete,',
        "cy,,,1600000000,forget,",
        "bo,b2,x",
    ]
    run_send(tmp_path, settings, ratings="\n".join(["user,item,stars,time,op,hide", *lines]))
    sent = read_records(settings, settings.ratings_topic)
    entries = [
        decode_rating(record.value(), record.key(), record.timestamp()[1], get_current_time_ms()) for record in sent
    ]
    assert sorted(entries, key=lambda entry: (entry.user, entry.item)) == [
        Entry('a"ña', "007", 1_600_000_000_000, RATING + 1, 4.5, has_timestamp=True),
        Entry('a"ña', "b2", 5000, DELETE, has_timestamp=True),
        Entry("bo", "b1", NOW_MS // 1000, VIEW, has_timestamp=True),
        Entry("cy", "", 1_600_000_000_000, FORGET, has_timestamp=True),
    ]
    assert [record.key().decode() for record in sent] == [entry.user for entry in entries]
    assert [entry.user for entry in entries].index('a"ña') + 1 == [entry.item for entry in entries].index("b2")
    output = capsys.readouterr().out
    assert "(line 6 'x')" in output
    assert "Sent 0 items and 4 ratings" in output


def test_items_use_backfill_keys_and_get_no_implicit_domain(tmp_path, kafka, prefix, monkeypatch):
    monkeypatch.setattr(send, "get_current_time_ms", lambda: NOW_MS)
    settings = Settings(kafka=kafka, prefix=prefix)
    run_send(tmp_path, settings, items="id,domain,genres,timestamp,op\na,,x|y,,\nb,books,,1600000000,\na,,,,block\n")
    sent = {record.key(): record.value() for record in read_records(settings, settings.items_topic)}
    assert len(sent) == 3
    assert all(key.startswith(BACKFILL_KEY_PREFIX) for key in sent)
    assert json.loads(sent[BACKFILL_KEY_PREFIX + b"a"])["timestamp"] == "1970-01-20T16:13:20.001Z"
    updates = [decode_item(value, key, get_current_time_ms(), get_current_time_ms())[:4] for key, value in sent.items()]
    assert sorted(updates, key=lambda update: (update[0], update[1] or "")) == [
        ("a", None, Item("a", "", categories=("x", "y")), NOW_MS // 1000),
        ("a", "block", None, NOW_MS // 1000),
        ("b", None, Item("b", "books"), 1_600_000_000_000),
    ]


def test_weights_profiles_merges_attributes_and_patches_are_sent(tmp_path, kafka, prefix):
    settings = Settings(kafka=kafka, prefix=prefix, files=Files(attributes={"price": "price"}))
    ratings = "user,item,ts,op,plays,from,interests\na,b1,1e9,,12,,\nb,,1e9,merge,,v,\nc,,1e9,profile,,,art|maps\n"
    run_send(tmp_path, settings, items="id,title,price\nb1,Lamp,9.5\n", ratings=ratings)
    run_send(tmp_path, settings, items="id,in_stock,price\nb1,yes,NULL\n")
    sent = [json.loads(record.value()) for record in read_records(settings, settings.ratings_topic)]
    sent.sort(key=lambda event: event["user_id"])
    assert [{name: value for name, value in event.items() if value} for event in sent] == [
        {"user_id": "a", "item_id": "b1", "weight": 12, "timestamp": 10**12},
        {"user_id": "b", "op": "merge", "from": "v", "timestamp": 10**12},
        {"user_id": "c", "op": "profile", "interests": ["art", "maps"], "timestamp": 10**12},
    ]
    updates = [
        decode_item(record.value(), None, get_current_time_ms(), get_current_time_ms())
        for record in read_records(settings, settings.items_topic)
    ]
    full_update, patch = sorted(updates, key=lambda update: update.time)
    assert full_update.item == Item("b1", "", "Lamp", attributes={"price": 9.5})
    assert patch.patch == ({"available": True}, {"price": None})
    assert patch.time > NOW_MS


def test_nothing_is_sent_if_file_may_contain_dislikes(tmp_path, kafka, prefix):
    settings = Settings(kafka=kafka, prefix=prefix, partitions=1)
    with pytest.raises(UserError, match="may tell likes from dislikes"):
        run_send(tmp_path, settings, items="id\nb1\n", ratings="user,item,event\na,b1,dislike\n")
    with open_consumer(settings) as reader:
        assert assign_from_beginning(reader, settings.items_topic) == 0


def test_spool_returns_bounded_frames_grouped_by_user(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "MAX_BUFFERED_ROWS", 100)
    row_spool = spool.Spool(tmp_path)
    for batch in range(10):
        row_spool.add_rows(pl.DataFrame({"user_id": [f"u{n}" for n in range(70)], "batch": batch}))
    frames = list(row_spool)
    assert max(frame.height for frame in frames) < 200
    assert pl.concat(frames).n_unique() == sum(frame.height for frame in frames) == 700
    assert pl.concat(frames)["user_id"].rle().struct.field("len").to_list() == [10] * 70


def test_empty_input_raises_user_error(tmp_path, kafka, prefix):
    for files in ({}, {"ratings": "user,item\n"}):
        with pytest.raises(UserError, match="nothing to send"):
            run_send(tmp_path, Settings(kafka=kafka, prefix=prefix), **files)


def test_record_keeps_timestamp_and_headers(kafka, prefix):
    ensure_topics(settings := Settings(kafka=kafka, prefix=prefix))
    timestamp_ms = get_current_time_ms() - 1000
    with Publisher(settings) as publisher:
        publisher.publish(settings.ratings_topic, b"k", None, timestamp_ms, [("why", b"again")])
    (record,) = read_records(settings, settings.ratings_topic)
    assert (record.value(), record.timestamp()[1], record.headers()) == (None, timestamp_ms, [("why", b"again")])


def test_unreachable_broker_raises_user_error(monkeypatch):
    monkeypatch.setattr(publishing, "CONNECT_TIMEOUT_SECONDS", 0.3)
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match=r"Cannot reach Kafka at 127\.0\.0\.1"):
            Publisher(Settings(kafka=f"127.0.0.1:{unlistening_socket.getsockname()[1]}"))


def test_broker_failure_raises_user_error(tmp_path, monkeypatch):
    monkeypatch.setattr(publishing, "DELIVERY_TIMEOUT_SECONDS", 0.5)
    with MockBroker(tmp_path) as broker:
        publisher = Publisher(Settings(kafka=broker.address))
    with pytest.raises(UserError, match="did not accept every event"), publisher:
        publisher.publish("warmstart.ratings", b"k", b"v")


def test_rejected_record_raises_user_error(real_kafka, prefix):
    ensure_topics(settings := Settings(kafka=real_kafka, prefix=prefix))
    with pytest.raises(UserError, match="did not accept every event"), Publisher(settings) as publisher:
        publisher.publish(settings.items_topic, None, b"a compacted topic needs a key")


def test_mock_broker_throttle_counts_backlog_of_earlier_publishers(mock_broker_address, prefix, monkeypatch):
    monkeypatch.setattr(publishing, "DELIVERY_TIMEOUT_SECONDS", 1)
    ensure_topics(settings := Settings(kafka=mock_broker_address, prefix=prefix))
    with pytest.raises(UserError, match="no worker is reading"):
        for _ in range(10):
            with Publisher(settings) as publisher:
                publisher.publish_all(settings.ratings_topic, [(b"k", LARGE_VALUE)] * 9)
    assert len(read_records(settings, settings.ratings_topic)) == 27


def test_mock_broker_throttle_resumes_as_group_commits(mock_broker_address, prefix):
    ensure_topics(settings := Settings(kafka=mock_broker_address, prefix=prefix))
    offsets = []

    def consume_and_commit():
        with open_consumer(settings) as reader:
            assign_from_beginning(reader, settings.ratings_topic)
            while len(offsets) < 120 and (record := reader.poll(30)) is not None:
                offsets.append(record.offset())
                reader.commit(record, asynchronous=False)

    (consumer_thread := threading.Thread(target=consume_and_commit)).start()
    with Publisher(settings) as publisher:
        publisher.publish_all(settings.ratings_topic, [(b"k", LARGE_VALUE)] * 120)
    consumer_thread.join(60)
    assert offsets == list(range(120))
