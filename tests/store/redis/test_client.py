"""Tests of `RedisClient` on standalone Redis, Cluster and Sentinel, including failovers."""

from contextlib import suppress

import pytest
import redis

from tests.support import redis_servers
from tests.support.redis_servers import Sentinel, connect_admin
from tests.support.stack import wait_until
from tests.support.tcp_proxy import TcpProxy
from warmstart.common.errors import Unavailable, UserError
from warmstart.demo.servers import HOST, find_free_port
from warmstart.schemas.settings import Settings
from warmstart.store.redis.client import (
    RedisClient,
    RedisFull,
    RedisUnavailable,
    build_script_command,
    is_configuration_error,
)


def create_client(url):
    return RedisClient(Settings(redis=url))


def retry_until_available(function, *arguments):
    def try_call():
        with suppress(Unavailable):
            return function(*arguments)

    return wait_until(try_call, "the client to recover", 20)


def test_writer_and_reader_reconnect_when_primary_becomes_replica(start_redis):
    old_server = start_redis()
    new_server = start_redis()
    port = find_free_port()
    with TcpProxy(port, old_server.port) as proxy:
        writer = create_client(f"redis://{HOST}:{port}")
        reader = create_client(f"redis://{HOST}:{port}")
        writer.execute("SET", "key", "old")
        assert reader.execute("GET", "key") == b"old"
        proxy.target_port = new_server.port
        connect_admin(old_server).execute_command("REPLICAOF", HOST, find_free_port())
        retry_until_available(
            writer.execute, *build_script_command("return redis.call('SET', KEYS[1], 'new')", ["key"])
        )
        assert connect_admin(new_server).get("key") == reader.execute("GET", "key") == b"new"


def test_cluster_is_rediscovered_from_url_after_all_nodes_move(start_redis):
    old_server, new_server = (redis_servers.start_single_node_cluster(start_redis) for _ in range(2))
    for server in (old_server, new_server):
        connect_admin(server).config_set("cluster-announce-ip", HOST)
        redis_servers.wait_for_cluster(server)
    with TcpProxy(port := find_free_port(), old_server.port) as proxy:
        clients = [create_client(f"redis://{HOST}:{port}") for _ in range(3)]
        for client in clients:
            client.execute("SET", "key", "old")
        old_server.kill()
        proxy.target_port = new_server.port
        retry_until_available(clients[0].execute, "SET", "key", "new")
        assert retry_until_available(clients[1].get_many, ["key"]) == [b"new"]
        assert retry_until_available(clients[2].get_info, "server")[0]["tcp_port"] == new_server.port


def test_pipeline_keeps_order_during_and_after_slot_migration(start_redis):
    source, target = map(connect_admin, nodes := redis_servers.start_cluster(start_redis, 2))
    client = create_client(nodes[0].url)
    keys = [f"clé {n}" for n in range(40)]
    client.set_many(keys, expected_values := [key.encode() for key in keys])
    slot = source.execute_command("CLUSTER", "KEYSLOT", source.keys()[0])
    source_id, target_id = (node.execute_command("CLUSTER", "MYID") for node in (source, target))
    target.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
    source.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
    source.migrate(HOST, nodes[1].port, source.execute_command("CLUSTER", "GETKEYSINSLOT", slot, 40), 0, 5000)
    assert client.get_many(keys) == expected_values
    for node in (target, source):
        node.execute_command("CLUSTER", "SETSLOT", slot, "NODE", target_id)
    assert (
        client.execute_stages([build_script_command("return redis.call('GET', KEYS[1])", [key]) for key in keys])
        == expected_values
    )
    with pytest.raises(RedisUnavailable, match="WRONGTYPE"):
        client.execute_stages([("HGET", keys[0], "field"), *client.build_get_commands(keys)])
    assert client.get_many(keys) == expected_values


def test_client_follows_sentinel_failover_from_live_and_dead_primary(start_redis, tmp_path):
    primary, replica = redis_servers.start_replicated_pair(start_redis)
    with Sentinel(tmp_path, primary, "s3cret") as sentinel:
        url = f"redis+sentinel://{HOST}:{find_free_port()},{HOST}:{sentinel.port}/main/2?sentinel_password=s3cret"
        polling_client = create_client(url)
        other_client = create_client(f"{url}&client_name=other")
        for client in (polling_client, other_client):
            client.execute("SET", "key", "old")
        assert redis.Redis(HOST, primary.port, db=2).get("key") == b"old"

        for invalid_url in (url.replace("main", "mian"), url.replace("s3cret", "wrong-s3cret")):
            with pytest.raises(RedisUnavailable) as error_info:
                create_client(invalid_url).execute("PING")
            assert is_configuration_error(error_info.value)
            assert "s3cret" not in str(error_info.value)

        sentinel.admin.execute_command("SENTINEL", "FAILOVER", "main")
        wait_until(lambda: sentinel.admin.sentinel_master("main")["port"] == replica.port, "the failover")
        polling_client.check_sentinel_primary()
        polling_client.execute("SET", "key", "new")
        assert redis.Redis(HOST, replica.port, db=2).get("key") == b"new"
        primary.kill()
        assert retry_until_available(other_client.execute, "GET", "key") == b"new"


@pytest.mark.parametrize("url", ["redis+sentinel://host", "redis+sentinel://a,,b/main", "redis+sentinel://a:b/main"])
def test_sentinel_url_requires_addresses_and_primary_name(url):
    with pytest.raises(UserError, match="is not a URL"):
        create_client(url)


def test_full_redis_accepts_writes_only_with_maxmemory_bypass(start_redis):
    client = create_client(start_redis("--maxmemory", 1).url)
    writes = [("HSET", "hash", "a", 1), build_script_command("return redis.call('HINCRBY', KEYS[1], 'a', 1)", ["hash"])]
    with client.bypass_maxmemory():
        assert client.execute_stages(writes, [("HGET", "hash", "a")]) == [1, 2, b"2"]
        assert client.execute("ZADD", "set", 1, "a") == 1
    for write in writes:
        with pytest.raises(RedisFull):
            client.execute(*write)
