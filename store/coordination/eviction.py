"""Detects whether Redis may evict Warmstart's keys, and whether it has done so.

The `volatile-` policies are safe: they evict only keys with a TTL, and no essential key has one.

Reading the policy needs a permission that the Redis user may lack, and does not reveal past evictions.
So there are also canaries: small keys, spread over the slots, that are never accessed. Every policy is
at least as likely to evict a canary as a history.
"""

from typing import NamedTuple

from warmstart.store.redis.client import RedisClient

_CANARY_SLOT_COUNT = 64
_CANARIES_PER_SLOT = 4
_CANARIES_PENDING = b"0"
_CANARIES_WRITTEN = b"1"


class EvictionPolicy(NamedTuple):
    name: str
    has_evicted: bool  # any key, not only Warmstart's, since the server started


def find_unsafe_policy(client: RedisClient) -> EvictionPolicy | None:
    """Return the `allkeys-` policy of any primary, or None. If INFO is denied, only canaries detect loss."""
    names = [server_info.get("maxmemory_policy", "") for server_info in client.get_info("memory")]
    name = next((name for name in names if name.startswith("allkeys")), None)
    if not name:
        return None
    return EvictionPolicy(name, any(server_info.get("evicted_keys") for server_info in client.get_info("stats")))


def is_full(client: RedisClient) -> bool:
    """Return whether any primary is at `maxmemory`. False if INFO is denied."""
    return any(0 < info.get("maxmemory", 0) <= info["used_memory"] for info in client.get_info("memory"))


def has_lost_keys(client: RedisClient) -> bool:
    """Return whether keys were lost. Writes the canaries on first use; after a loss, the caller must."""
    initial_status = _read_canary_status(client)
    # EXISTS does not count as an access for the eviction policy.
    canary_count = sum(client.execute_stages([("EXISTS", *keys) for keys in _get_canary_keys(client)]))
    if canary_count == _CANARY_SLOT_COUNT * _CANARIES_PER_SLOT and initial_status == _CANARIES_WRITTEN:
        return False
    # If canaries exist but their status does not, the state hash has been lost.
    had_canaries = initial_status == _CANARIES_WRITTEN or (initial_status is None and canary_count)
    if had_canaries and _read_canary_status(client) == initial_status:
        return True
    write_canaries(client)
    return False


def write_canaries(client: RedisClient) -> None:
    with client.bypass_maxmemory():
        client.execute_stages(
            [("HSET", client.get_shared_key("state"), "canaries", _CANARIES_PENDING)],
            [("MSET", *(part for key in keys for part in (key, 0))) for keys in _get_canary_keys(client)],
            [("HSET", client.get_shared_key("state"), "canaries", _CANARIES_WRITTEN)],
        )


def mark_keys_lost(client: RedisClient) -> None:
    """Delete some canaries, so that the next worker to find the policy safe rebuilds Redis.

    A small eviction may have missed every canary.
    """
    client.delete_many(_get_canary_keys(client)[0])


def _read_canary_status(client: RedisClient) -> bytes | None:
    return client.execute("HGET", client.get_shared_key("state"), "canaries")


def _get_canary_keys(client: RedisClient) -> list[list[str]]:
    return [
        [f"{client.prefix}:canary:{{{tag}}}:{n}" for n in range(_CANARIES_PER_SLOT)]
        for tag in range(_CANARY_SLOT_COUNT)
    ]
