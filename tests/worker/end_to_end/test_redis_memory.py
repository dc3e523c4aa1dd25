"""Tests a Redis that reaches `maxmemory` and either evicts keys or rejects writes."""

import json

import pytest
import redis

from tests.support.redis_servers import connect_admin
from tests.support.stack import Stack, wait_until
from warmstart.demo.servers import HOST

pytestmark = pytest.mark.slow

USER_COUNT = 1500


@pytest.fixture
def server(start_redis):
    return start_redis("--maxmemory-policy", "volatile-lru")


@pytest.fixture
def stack(tmp_path, real_kafka, server, prefix, model_directory):
    with Stack(tmp_path, real_kafka, server.url, prefix, model_directory, client=connect_admin(server)) as stack:
        yield stack


def populate_users(stack):
    stack.publish_ratings(*({"user_id": n, "item_id": "b1"} for n in range(USER_COUNT))).wait_until_idle()


def force_evictions(client):
    client.config_set("maxmemory-policy", "allkeys-lru", "maxmemory", client.info()["used_memory"] - (1 << 20))
    wait_until(lambda: client.ping() and client.info()["evicted_keys"] > 1000, "evictions")


def test_eviction_policy_pauses_worker_and_evicted_keys_are_rebuilt(stack):
    worker = stack.start_worker()
    populate_users(stack)
    expected_keys = stack.scan_keys("{user:*")
    force_evictions(stack.redis)
    worker.wait_until(lambda: "maxmemory-policy is allkeys-lru" in worker.read_log(), "the policy to be detected")
    assert not worker.is_ready()
    assert "Set maxmemory-policy" in stack.run_command("worker", "--http", f"{HOST}:0", status=2)
    assert len(stack.scan_keys("{user:*")) < len(expected_keys)

    stack.redis.config_set("maxmemory", 0, "maxmemory-policy", "noeviction")
    worker.wait_until_ready()
    assert stack.wait_until_idle().scan_keys("{user:*") == expected_keys


def test_key_loss_is_detected_without_info_permission(stack, server):
    stack.redis.execute_command("ACL", "SETUSER", "app", "on", ">app", "~*", "+@all", "-@dangerous")
    worker = stack.start_worker(redis=f"redis://app:app@{HOST}:{server.port}")
    populate_users(stack)
    expected_keys = stack.scan_keys("{user:*")
    force_evictions(stack.redis)
    stack.redis.config_set("maxmemory", 0)
    worker.wait_until(lambda: "has lost keys" in worker.read_log(), "the loss to be detected")
    wait_until(lambda: worker.get_metric("warmstart_redis_rebuilds_total"), "the rebuild")
    assert stack.wait_until_idle().scan_keys("{user:*") == expected_keys


def test_worker_starts_erases_and_expires_on_full_redis(stack):
    first_worker = stack.start_worker()
    populate_users(stack)
    stack.publish_ratings({"op": "forget", "user_id": "erased"}).wait_until_idle().stop_worker(first_worker)
    stack.redis.config_set("maxmemory", stack.redis.info()["used_memory"] - (1 << 20))
    with pytest.raises(redis.OutOfMemoryError):
        stack.redis.set("anything", 1)

    second_worker = stack.start_worker()
    for partition in range(4):
        stack.produce("ratings", {"user_id": "waiting", "item_id": f"b{partition}"}, partition=partition)
    stack.flush()
    stack.run_command("forget", "7")
    assert (stack.read_user_list(7, "books"), stack.read_user_list("waiting", "books"), second_worker.is_ready()) == (
        None,
        None,
        False,
    )
    stack.stop_worker(second_worker)

    stack.start_worker(history_days=1 / 86_400, ready=False)
    wait_until(
        lambda: not stack.scan_keys("{user:*}:books") and stack.is_committed(), "expiry to free memory for the events"
    )
    assert stack.redis.exists(f"{stack.prefix}:{{user:erased}}#h")
    assert stack.redis.info()["evicted_keys"] == 0


def test_block_and_deletion_reach_every_list_on_full_redis(stack):
    worker = stack.start_worker()
    populate_users(stack)
    blocked_id, deleted_id = stack.read_user_list(0, "books")["items"][:2]
    stack.redis.config_set("maxmemory", stack.redis.info()["used_memory"] - (2 << 20))
    for partition in range(4):
        stack.produce("items", {"item_id": f"waiting{partition}", "title": "New"}, "key", partition=partition)
    stack.publish_items({"op": "delete", "item_id": deleted_id}).flush()
    wait_until(lambda: not stack.read_json(f"item:{deleted_id}"), "the deletion")

    stack.run_command("block", blocked_id, "--timeout", 120)
    stored_lists = json.dumps(list(stack.dump_lists().values()))
    for text in (stored_lists, worker.http_get("/v1/user?user=0&list=books")[1]):
        assert '"items"' in text
        assert f'"{blocked_id}"' not in text
        assert f'"{deleted_id}"' not in text
    assert len(stack.read_user_list(0, "books")["items"]) == 30
    assert "Redis is at `maxmemory`" in stack.run_command("unblock", blocked_id, "--timeout", 0, status=2)
    assert not stack.read_json("item:waiting0")

    stack.redis.config_set("maxmemory", 0)
    assert stack.wait_until_idle().read_json("item:waiting0")
    assert blocked_id in stack.read_user_list(0, "books")["items"]
