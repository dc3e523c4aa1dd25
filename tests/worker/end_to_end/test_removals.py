"""Erasures, deletions and blocks under compaction, data loss, backups and clock skew.

The tests share one worker, and can run in any order.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import time
import uuid
from pathlib import Path

import pytest

from tests.support import topic_admin
from tests.support.stack import Stack, wait_until
from warmstart.demo.servers import PrivateRedis
from warmstart.schemas.settings import Settings
from warmstart.schemas.times import DAY_MS, HOUR_MS, get_current_time_ms
from warmstart.store.catalogue import catalogue_store
from warmstart.store.coordination import shared_state
from warmstart.store.redis.client import RedisClient
from warmstart.store.users import identity_store

OPERATIONS_DOC_PATH = Path(__file__).parents[3] / "docs" / "operations.md"
LECTURE_FIELDS = {"domain": "lectures", "title": "Comets", "categories": ["astronomy"]}
CLOCK_SKEW_MS = 300_000


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with PrivateRedis(tmp_path_factory.mktemp("redis"), "--appendonly", "yes", "--repl-diskless-sync", "no") as server:
        yield server


@pytest.fixture(scope="module")
def stack(tmp_path_factory, real_kafka, server, model_directory):
    directory = tmp_path_factory.mktemp("stack")
    prefix = f"test-{uuid.uuid4().hex[:10]}"
    model = shutil.copytree(model_directory, directory / "model")
    with Stack(directory, real_kafka, server.url, prefix, model, max_domains=4, session_seconds=30) as stack:
        stack.client = RedisClient(Settings(redis=server.url, prefix=prefix))
        allow_fast_clocks(stack)
        stack.start_worker()
        yield stack


def allow_fast_clocks(stack):
    """Let the ratings topic accept future timestamps, as brokers did by default before Kafka 4."""
    topic_admin.configure_topic(stack, "ratings", message_timestamp_after_max_ms=DAY_MS)


def get_history_item_ids(stack, user):
    return sorted(identity_store.read_combined_history(stack.client, user).decode_item_ids())


def read_catalogue_changes(stack):
    return {change.item_id: change for page in catalogue_store.iter_changes(stack.client) for change in page.changes}


def flush_and_rebuild(stack):
    stack.wait_until_idle().redis.flushall()
    return stack.wait_until_idle()


def run_documented_commands(block_index, stack, server):
    """Run the shell code block at `block_index` in the "Backups" section of docs/operations.md."""
    commands = re.findall(r"(?:^    .*\n)+", OPERATIONS_DOC_PATH.read_text().split("## Backups")[1], re.MULTILINE)[
        block_index
    ]
    environment = os.environ | {
        "REDIS_URL": server.url,
        "REDIS_DIR": str(server.directory),
        "BACKUP": str(stack.backup),
    }
    subprocess.run(["sh", "-ec", commands], env=environment, cwd=stack.directory, check=True)


def create_backup(stack, server):
    stack.backup = stack.directory / uuid.uuid4().hex
    run_documented_commands(0, stack, server)


def restore_backup(stack, server):
    server.stop()
    run_documented_commands(1, stack, server)
    server.start()


def test_catalogue_is_rebuilt_from_changelog_when_items_topic_is_empty(stack):
    stack.publish_items(
        {"item_id": "old", **LECTURE_FIELDS}, timestamp=get_current_time_ms() - 90 * DAY_MS
    ).publish_items({"item_id": "old", **LECTURE_FIELDS})
    stack.publish_items({"item_id": "spoilt", **LECTURE_FIELDS}, {"item_id": "spoilt", "domain": "Not A Domain"})
    stack.publish_items(
        {"op": "delete", "item_id": "b3"},
        {"item_id": "b3", "title": "Older", "timestamp": get_current_time_ms() - HOUR_MS},
    )
    stack.publish_items({"op": "block", "item_id": "b4"}, {"item_id": "b5", "available": False})
    stack.publish_items(
        {"op": "patch", "item_id": "b5", "attributes": {"price": 8}}, {"item_id": "b5", "available": True}
    )
    stack.publish_items({"item_id": "f5", "title": "No domain"}).wait_until_idle()
    before = read_catalogue_changes(stack)
    new_item_ids = stack.read_json("popular:lectures")["new"]
    topic_admin.delete_all_records(stack, "items")
    assert read_catalogue_changes(flush_and_rebuild(stack)) == before
    assert stack.read_json("popular:lectures")["new"] == new_item_ids
    assert ("spoilt" in new_item_ids, "old" in new_item_ids, stack.read_json("item:b3")) == (True, False, None)

    stack.run_command("export", "--out", stack.directory)
    exported = {
        item["item_id"]: item for item in map(json.loads, (stack.directory / "items.jsonl").read_text().splitlines())
    }
    assert (exported["b5"]["domain"], exported["b5"]["attributes"], "available" in exported["b5"]) == (
        "books",
        {"price": 8},
        False,
    )
    assert exported["b5"]["title"]
    assert exported["f5"] == {"item_id": "f5", "domain": "films", "title": "No domain"}


def test_removals_cover_earlier_fast_clock_events_but_not_later_events(stack):
    def send_with_fast_clock(*events, skew_ms=CLOCK_SKEW_MS):
        for event in events:  # a different partition from the user's later events
            stack.produce("ratings", event, timestamp=get_current_time_ms() + skew_ms, partition=0)
        stack.flush()

    def send_with_accurate_clock(*events):
        for event in events:
            stack.produce("ratings", event, partition=1)
            time.sleep(0.002)
        stack.flush()

    user_ids = ["read", "unread", "early", "typed", "account"]
    [worker] = stack.workers
    send_with_fast_clock({"user_id": "early", "item_id": "b1"}, skew_ms=HOUR_MS + 3000)
    valid_from_ms = get_current_time_ms() + 3000
    send_with_fast_clock(*({"user_id": user, "item_id": "b1"} for user in ("read", "visitor")))
    send_with_accurate_clock({"op": "merge", "user_id": "account", "from": "visitor"})
    stack.publish_items(
        {"item_id": "gone", **LECTURE_FIELDS},
        {"item_id": "back", **LECTURE_FIELDS},
        timestamp=get_current_time_ms() + CLOCK_SKEW_MS,
    ).wait_until_idle()
    worker.process.send_signal(signal.SIGSTOP)
    send_with_fast_clock({"user_id": "unread", "item_id": "b1"}, {"op": "forget", "user_id": "hasty"})
    send_with_accurate_clock(*({"op": "forget", "user_id": user} for user in ("read", "unread", "early", "account")))
    stack.publish_items({"op": "delete", "item_id": "gone"}, {"op": "delete", "item_id": "back"}).flush()
    worker.process.send_signal(signal.SIGCONT)
    send_with_fast_clock({"user_id": "typed", "item_id": "b1"})
    assert "Erased typed" in stack.run_command("forget", "typed")
    assert stack.read_user_list("typed", "books") is None
    assert [stack.wait_until_idle().read_user_list(user, "books") for user in user_ids] == [None] * len(user_ids)

    send_with_accurate_clock(*({"user_id": user, "item_id": "b2"} for user in [*user_ids, "hasty"]))
    stack.publish_items({"item_id": "back", **LECTURE_FIELDS}).wait_until_idle()
    initial_contents = stack.dump_contents()
    wait_until(lambda: get_current_time_ms() > valid_from_ms, "the record to be less than an hour ahead")
    assert [
        get_history_item_ids(flush_and_rebuild(stack), "hasty"),
        *(get_history_item_ids(stack, user) for user in user_ids),
    ] == [["b2"]] * 6
    assert (
        get_history_item_ids(stack, "visitor"),
        stack.read_json("item:gone"),
        bool(stack.read_json("item:back")),
    ) == ([], None, True)
    assert all(
        stack.dump_contents()[f"{{user:{user}}}#h"] == initial_contents[f"{{user:{user}}}#h"] for user in user_ids
    )


def test_removals_from_slow_clock_cover_earlier_events(stack):
    stack.publish_ratings({"user_id": "slow", "item_id": "b1"}).publish_items(
        {"item_id": "slowly", **LECTURE_FIELDS}
    ).wait_until_idle()
    slow_clock_ms = get_current_time_ms() - 30_000

    def send_removals():
        stack.publish_ratings({"op": "forget", "user_id": "slow"}, timestamp=slow_clock_ms)
        return stack.publish_items({"op": "delete", "item_id": "slowly"}, timestamp=slow_clock_ms).wait_until_idle()

    assert (get_history_item_ids(send_removals(), "slow"), stack.read_json("item:slowly")) == ([], None)
    stack.publish_ratings({"user_id": "slow", "item_id": "b2"}).publish_items(
        {"item_id": "slowly", **LECTURE_FIELDS}
    ).wait_until_idle()
    assert (get_history_item_ids(flush_and_rebuild(stack), "slow"), bool(stack.read_json("item:slowly"))) == (
        ["b2"],
        True,
    )


def test_future_dated_dead_letter_applies_only_on_resend_with_original_timestamp(stack):
    stack.publish_ratings(
        {"user_id": "soon", "item_id": "b1", "rating": 5}, timestamp=get_current_time_ms() + HOUR_MS + 1500
    ).wait_until_idle()
    [dead_letter] = [message for message in stack.read_dead_letters() if message.key() == b"soon"]
    wait_until(
        lambda: get_current_time_ms() > int(dict(dead_letter.headers())["timestamp"]) - HOUR_MS,
        "the dead letter to be less than an hour ahead",
    )
    assert get_history_item_ids(flush_and_rebuild(stack), "soon") == []

    topic_admin.configure_topic(stack, "ratings", message_timestamp_type="LogAppendTime")
    try:
        stack.publish_ratings({"user_id": "soon", "item_id": "b1", "rating": 1}).wait_until_idle().run_command(
            "dead-letters", "resend"
        )
        history = identity_store.read_combined_history(stack.wait_until_idle().client, "soon")
        assert (history.ratings.tolist(), history.interaction_counts.tolist()) == ([1], [2])
    finally:
        topic_admin.configure_topic(stack, "ratings", message_timestamp_type="CreateTime")


def test_backup_and_backfill_do_not_restore_removed_data(stack, server):
    events = [
        {"user_id": user, "item_id": "b1", "timestamp": get_current_time_ms() - HOUR_MS} for user in ("kept", "erased")
    ]
    stack.publish_ratings(*events).wait_until_idle()
    create_backup(stack, server)
    blocked_id = stack.read_json("popular:films")["items"][0]
    stack.publish_ratings({"op": "forget", "user_id": "erased"}).publish_items(
        {"op": "block", "item_id": blocked_id}
    ).wait_until_idle()
    for kind in ("ratings", "items"):
        topic_admin.delete_all_records(stack, kind)
    stack.publish_ratings({"user_id": "kept", "item_id": "b2"}).wait_until_idle()

    [worker] = stack.workers
    worker.process.send_signal(signal.SIGSTOP)
    restore_backup(stack, server)
    assert "may still hold removed" in stack.run_command("wait-for-removals", "--timeout", 0.2, status=2)
    assert stack.read_user_list("erased", "books")
    worker.process.send_signal(signal.SIGCONT)
    _, body = wait_until(
        lambda: (response := worker.http_get("/v1/history?user=erased"))[0] == 200 and response, "the API to answer"
    )
    assert json.loads(body)["entries"] == []
    stack.run_command("wait-for-removals")
    assert (get_history_item_ids(stack, "erased"), stack.read_user_list("erased", "books")) == ([], None)
    assert not any(blocked_id in value["items"] for value in stack.dump_lists().values())
    assert get_history_item_ids(stack.wait_until_idle(), "kept") == ["b1", "b2"]
    assert (stack.backup / "model" / "current").exists()

    flush_and_rebuild(stack).publish_ratings(*events).wait_until_idle()
    assert (get_history_item_ids(stack, "kept"), get_history_item_ids(stack, "erased")) == (["b1", "b2"], [])


def test_recreated_topics_lose_no_data(stack, server):
    [worker] = stack.workers
    stack.publish_ratings({"op": "forget", "user_id": "left"}).publish_items(
        {"op": "block", "item_id": "b6"}
    ).wait_until_idle()
    create_backup(stack, server)
    worker.process.send_signal(signal.SIGSTOP)
    topic_admin.recreate_topic(stack, "ratings")
    topic_admin.delete_topic(stack, "changelog")
    allow_fast_clocks(stack)
    user_ids = [f"new-{n}" for n in range(400)]  # more than the old topic had, so old offsets are in range
    stack.publish_ratings(*({"user_id": user_id, "item_id": "b1"} for user_id in user_ids)).flush()
    worker.process.send_signal(signal.SIGCONT)
    stack.wait_until_idle()
    assert all(stack.read_user_list(user_id, "books") for user_id in user_ids)
    assert "was deleted and recreated" in worker.read_log()
    assert worker.get_metric("warmstart_replaced_topics_total") == 1
    restore_backup(stack, server)
    stack.wait_until_idle()
    assert all(stack.read_user_list(user_id, "books") for user_id in user_ids)

    topic_admin.delete_all_records(stack, "items")
    assert read_catalogue_changes(flush_and_rebuild(stack))["b6"].blocked
    assert (
        get_history_item_ids(
            stack.publish_ratings(
                {"user_id": "left", "item_id": "b1", "timestamp": get_current_time_ms() - HOUR_MS}
            ).wait_until_idle(),
            "left",
        )
        == []
    )


def test_emptied_domain_frees_its_slot_and_leaves_no_keys(stack):
    stack.publish_ratings({"user_id": "reader", "item_id": "b1"})
    stack.publish_items({"item_id": "x", **LECTURE_FIELDS, "domain": "podcats"}).wait_until_idle()
    stack.publish_items({"item_id": "y", **LECTURE_FIELDS, "domain": "podcasts"}).wait_until_idle()
    assert any(b"max_domains (4)" in dict(dead_letter.headers())["reason"] for dead_letter in stack.read_dead_letters())
    stack.publish_items(
        {"op": "delete", "item_id": "x"}, {"item_id": "x", **LECTURE_FIELDS, "domain": "podcasts"}
    ).wait_until_idle()
    wait_until(lambda: "podcats" not in shared_state.read_state(stack.client).domains, "the domain to be retired")
    assert (stack.read_user_list("reader", "podcasts")["new"], stack.scan_keys("*podcats")) == (["x"], [])
    assert "y" not in read_catalogue_changes(flush_and_rebuild(stack))
    stack.publish_items({"op": "delete", "item_id": "x"}).wait_until_idle()
