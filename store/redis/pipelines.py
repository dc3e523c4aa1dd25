"""Pipelined execution of commands on one server or across the nodes of a cluster."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import hiredis
from redis import Redis, RedisCluster, exceptions
from redis.cluster import ClusterNode
from redis.crc import key_slot

Command = tuple[Any, ...]  # the first argument is a key, unless it is an EVAL

_NO_REPLY = exceptions.ConnectionError()


def execute_pipeline(server: Redis | RedisCluster, commands: Sequence[Command]) -> list[Any]:
    """Send `commands` to `server`, and return the reply or the exception for each."""
    replies: list[Any] = [_NO_REPLY] * len(commands)
    if not isinstance(server, RedisCluster):
        _send_and_receive({server: range(len(commands))} if commands else {}, commands, replies)
        return replies
    # redis-py's cluster pipeline routes slowly, so it only retries the failed commands. It handles moved slots and
    # lost nodes. Like this function, it may send a command twice.
    with suppress(exceptions.RedisError, exceptions.RedisClusterException):
        _send_and_receive(_group_by_node(server, commands), commands, replies)
    if failed_indices := [index for index, reply in enumerate(replies) if isinstance(reply, Exception)]:
        pipeline = server.pipeline(transaction=False)
        for index in failed_indices:
            pipeline.execute_command(*commands[index])
        # The error that the pipeline would raise quotes user data.
        for index, reply in zip(failed_indices, pipeline.execute(raise_on_error=False), strict=True):
            replies[index] = reply
    return replies


def _send_and_receive(
    indices_by_server: Mapping[Redis, Sequence[int]], commands: Sequence[Command], replies: list[Any]
) -> None:
    """Fill in `replies`. All servers get their commands before any reply is read, so they run in parallel."""
    connections = []
    try:
        for server, indices in indices_by_server.items():
            connections.append((server, connection := server.connection_pool.get_connection()))
            connection.send_packed_command([b"".join([hiredis.pack_command(commands[index]) for index in indices])])
        for server, connection in connections:
            for index in indices_by_server[server]:
                try:
                    replies[index] = server.parse_response(connection, commands[index][0])
                except exceptions.ResponseError as error:
                    replies[index] = error
    except BaseException:
        for _, connection in connections:
            connection.disconnect()  # the connection has unread replies
        raise
    finally:
        for server, connection in connections:
            server.connection_pool.release(connection)


def _group_by_node(cluster: RedisCluster, commands: Sequence[Command]) -> dict[Redis, list[int]]:
    indices_by_node: dict[ClusterNode, list[int]] = {}
    for index, command in enumerate(commands):
        key = command[3 if command[0] == "EVAL" else 1]
        slot = key_slot(key.encode() if isinstance(key, str) else key)
        indices_by_node.setdefault(cluster.nodes_manager.get_node_from_slot(slot), []).append(index)
    return {cluster.get_redis_connection(node): indices for node, indices in indices_by_node.items()}
