"""Tracks whether a backfill or a rebuild is still loading histories into Redis."""

from collections.abc import Collection, Mapping
from itertools import chain

from warmstart.store.redis.client import RedisClient

_BACKFILL_TIMEOUT_MS = 3000  # a backfill ends after this long without old events
_MAX_NORMAL_LAG = 10_000  # events; a smaller backlog is normal traffic


def mark_backfill_active(client: RedisClient) -> None:
    client.execute("SET", client.get_shared_key("backfill"), 1, "PX", _BACKFILL_TIMEOUT_MS)


def record_lag(client: RedisClient, lag_by_partition: Mapping[str, int]) -> None:
    """Store each partition's count of unapplied events. The counts persist if the worker stops."""
    with client.bypass_maxmemory():
        client.execute("HSET", client.get_shared_key("backlog"), *chain.from_iterable(lag_by_partition.items()))


def retain_topics(client: RedisClient, topics: Collection[str]) -> None:
    """Delete the lag of partitions outside `topics`. A worker that still reads one records it again."""
    partitions = client.execute("HKEYS", client.get_shared_key("backlog"))
    if obsolete_partitions := [
        partition for partition in partitions if partition.decode().partition(":")[0] not in topics
    ]:
        client.execute("HDEL", client.get_shared_key("backlog"), *obsolete_partitions)


def is_catching_up(client: RedisClient) -> bool:
    """Return whether a backfill is active or the total lag exceeds `_MAX_NORMAL_LAG`."""
    backfill_active, lags = client.execute_stages(
        [("EXISTS", client.get_shared_key("backfill")), ("HVALS", client.get_shared_key("backlog"))]
    )
    return bool(backfill_active) or sum(map(int, lags)) > _MAX_NORMAL_LAG
