"""Tests that memory and stored data stay bounded under heavy, oversized and long-running input."""

import itertools
import json
import random
import resource
import signal

import numpy as np
import psutil
import pytest
import redis
from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic

from tests.support.stack import Stack, wait_until
from tests.support.workload import get_sample
from warmstart.schemas.times import DAY_MS, get_current_time_ms
from warmstart.store.history import history
from warmstart.store.history.entries import HEADER

pytestmark = pytest.mark.slow


@pytest.fixture
def stack(tmp_path, real_kafka, redis_url, prefix, model_directory):
    admin = AdminClient({"bootstrap.servers": real_kafka})
    topic_configs = {"ratings": {"max.message.bytes": 8 << 20, "retention.ms": 1000 * DAY_MS}, "dead-letters": {}}
    for future in admin.create_topics(
        [NewTopic(f"{prefix}.{kind}", 2, config=config) for kind, config in topic_configs.items()]
    ).values():
        future.result()
    with Stack(tmp_path, real_kafka, redis_url, prefix, model_directory) as stack:
        stack.admin = admin
        yield stack


def test_history_size_new_item_count_and_event_size_are_bounded(stack):
    worker = stack.start_worker(history_size=500, new_items=50, log_format="json")
    start_time_ms = get_current_time_ms() - DAY_MS
    stack.publish_ratings(
        *({"user_id": "heavy", "item_id": f"i{n}", "timestamp": start_time_ms + n} for n in range(100_000))
    )
    stack.publish_items(*({"item_id": f"flood{n}", "domain": "books", "title": f"Comets {n}"} for n in range(3000)))
    # This exceeds both the event size limit and the dead-letter topic's record size limit.
    oversized_value = random.Random(0).randbytes(2 << 20)
    stack.produce("ratings", oversized_value, "heavy")
    stack.publish_ratings({"user_id": "light", "item_id": "b1"}, {"op": "forget", "user_id": "gone"}).wait_until_idle()

    stored_item_ids = history.merge_histories([stack.redis.get(f"{stack.prefix}:{{user:heavy}}#h")]).decode_item_ids()
    assert stored_item_ids == [f"i{n}" for n in range(99_500, 100_000)]
    assert worker.get_metric("warmstart_new_items", domain="books") == 50
    assert len(stack.read_user_list("light", "books")["new"]) == 30
    (dead_letter,) = (dict(dead_letter.headers()) for dead_letter in stack.read_dead_letters())
    assert (dead_letter["reason"], dead_letter["truncated"]) == (b"the value is larger than 1048576 bytes", b"true")
    keys_with_ttl = [key for key in stack.scan_keys("*") if stack.redis.ttl(f"{stack.prefix}:{key}") >= 0]
    assert set(keys_with_ttl) <= {"{shared}:backfill"}  # a volatile-* policy can evict any key with a TTL
    assert {"info", "warning"} <= {json.loads(line)["level"] for line in worker.read_log().splitlines()}
    (future,) = stack.admin.describe_configs([ConfigResource("topic", f"{stack.prefix}.items")]).values()
    assert future.result()["cleanup.policy"].value == "compact"


def test_histories_expire_after_history_days(stack):
    stack.start_worker(history_days=3 / 86_400)
    stack.publish_ratings(
        {"op": "forget", "user_id": "back", "timestamp": 1},
        *({"user_id": user_id, "item_id": "b1"} for user_id in ("back", "idle")),
    )
    stack.flush()
    wait_until(lambda: stack.read_user_list("idle", "books") and stack.read_user_list("back", "books"), "the lists")
    wait_until(
        lambda: stack.scan_keys("{user:*") + stack.scan_keys("users:*") == ["{user:back}#h"],
        "everything except the tombstone to expire",
    )


def test_tombstones_expire_only_after_topic_retention(stack):
    index_key = f"{stack.prefix}:{{shared}}:tombstones"
    age_days_by_user = {"old": 1100, "kept": 900}  # the topic's retention is 1,000 days
    for user_id, days in age_days_by_user.items():
        time = get_current_time_ms() - days * DAY_MS
        stack.redis.set(
            f"{stack.prefix}:{{user:{user_id}}}#h", np.array([(1, 0, time // 1000, time)], HEADER).tobytes()
        )
        stack.redis.zadd(index_key, {user_id: time})
    stack.start_worker()
    stack.publish_ratings({"op": "forget", "user_id": "new"}).wait_until_idle()
    wait_until(lambda: stack.redis.zrange(index_key, 0, -1) == [b"kept", b"new"], "the old tombstone to expire")
    assert stack.scan_keys("{user:*") == ["{user:kept}#h", "{user:new}#h"]


def test_large_events_and_histories_are_applied_within_memory_limit(stack, start_redis):
    # Either set would exceed the memory limit if it were loaded at once.
    large_event_count = 600
    large_history_count = 40
    stack.settings["redis"] = url = start_redis().url
    stack.redis = redis.Redis.from_url(url)
    worker = stack.start_worker()
    stack.publish_ratings(
        *({"user_id": "model", "item_id": f"{n:01000}", "timestamp": n + 1} for n in range(5000))
    ).wait_until_idle()
    full_history = stack.redis.get(f"{stack.prefix}:{{user:model}}#h")
    limit_bytes = psutil.Process(worker.process.pid).memory_info().data + (450 << 20)
    resource.prlimit(worker.process.pid, resource.RLIMIT_DATA, (limit_bytes, limit_bytes))

    worker.process.send_signal(signal.SIGSTOP)  # so that all events are pending when it resumes
    producer = Producer({"bootstrap.servers": stack.kafka, "compression.type": "zstd"})
    for n in range(large_history_count):
        stack.redis.set(f"{stack.prefix}:{{user:heavy{n}}}#h", full_history)
        producer.produce(f"{stack.prefix}.ratings", json.dumps({"user_id": f"heavy{n}", "item_id": "b1"}), partition=0)
    for n in range(large_event_count):
        event = json.dumps({"user_id": f"padded{n}", "item_id": "b1"}).ljust(990_000)
        producer.produce(f"{stack.prefix}.ratings", event, partition=0)
    assert producer.flush(60) == 0
    worker.process.send_signal(signal.SIGCONT)
    stack.wait_until_idle()
    assert len(stack.scan_keys("{user:*}:books")) == 1 + large_event_count + large_history_count


def test_scan_reaches_least_recent_user_during_continuous_item_changes(stack):
    stack.start_worker()
    stack.publish_ratings({"user_id": "oldest", "item_id": "b1"}).wait_until_idle()
    stack.publish_ratings(*({"user_id": n, "item_id": "b1"} for n in range(20_000))).wait_until_idle()
    counter = itertools.count()

    def publish_and_check_list():
        stack.publish_items(
            {"item_id": f"n{next(counter)}", "domain": "books"}, {"op": "delete", "item_id": next(counter)}
        )
        return stack.read_user_list("oldest", "books")["new"]

    wait_until(publish_and_check_list, "a scan to finish")
    assert next(counter) > 4  # several changes arrived during the scan


def test_memory_is_stable_during_soak(stack):
    process = psutil.Process(stack.start_worker().process.pid)
    rng = random.Random(0)
    items = get_sample().items
    rss_mib = []
    for iteration in range(12):
        stack.publish_ratings(
            *({"user_id": f"{iteration}-{n % 1000}", "item_id": rng.choice(items).item_id} for n in range(15_000))
        )
        stack.publish_items(
            *({"item_id": f"n{n}", "domain": "books", "title": f"Comets {iteration} {n}"} for n in range(100))
        )
        stack.wait_until_idle()
        rss_mib.append(process.memory_info().rss >> 20)
    assert max(rss_mib[8:]) - max(rss_mib[:4]) < 25, rss_mib
