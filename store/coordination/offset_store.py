"""The applied offset of each partition, stored in Redis so that a restore or a flush is detected.

On a cluster, copies of the offsets (witnesses) are spread over the slots, so that any node with 256
consecutive slots holds one. A partition's name is TOPIC:NUMBER:ID, where ID distinguishes it from a
partition of a deleted topic with the same name.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import chain, count
from typing import NamedTuple

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from warmstart.store.redis.client import RedisClient, build_script_command

_SLOTS_PER_WITNESS = 256

_ADVANCE_SCRIPT = """
for n = 1, #ARGV, 3 do
  if tonumber(redis.call('HGET', KEYS[1], ARGV[n]) or -1) < tonumber(ARGV[n + 1]) then return 0 end
end
for n = 1, #ARGV, 3 do
  if tonumber(redis.call('HGET', KEYS[1], ARGV[n])) < tonumber(ARGV[n + 2]) then
    redis.call('HSET', KEYS[1], ARGV[n], ARGV[n + 2])
  end
end
return 1
"""

_RESET_SCRIPT = """
for n = 1, #ARGV, 2 do
  if redis.call('HEXISTS', KEYS[1], ARGV[n]) == 1 then redis.call('HSET', KEYS[1], ARGV[n], ARGV[n + 1]) end
end
"""

# Format 1 named a partition TOPIC:NUMBER.
_REGISTER_SCRIPT = """
local names_by_prefix, offsets, replaced = {}, {}, {}
for _, name in ipairs(ARGV) do names_by_prefix[string.match(name, '^(.*):')] = name end
for _, field in ipairs(redis.call('HKEYS', KEYS[1])) do
  local name = names_by_prefix[field] or names_by_prefix[string.match(field, '^(.*):') or '']
  if name and name ~= field then
    if names_by_prefix[field] then
      redis.call('HSETNX', KEYS[1], name, redis.call('HGET', KEYS[1], field))
    else
      replaced[#replaced + 1] = name
    end
    redis.call('HDEL', KEYS[1], field)
  end
end
for n, name in ipairs(ARGV) do
  redis.call('HSETNX', KEYS[1], name, 0)
  offsets[n] = tonumber(redis.call('HGET', KEYS[1], name))
end
return {offsets, replaced}
"""


class RegisteredPartitions(NamedTuple):
    offsets: dict[str, int]  # as returned by `read_offsets`
    replaced: set[str]  # the partitions that Redis had stored under another topic id


def register_partitions(client: RedisClient, partitions: Sequence[str]) -> RegisteredPartitions:
    """Start tracking `partitions`, and delete the offsets of any partitions that they replace."""
    with client.bypass_maxmemory():
        commands = [build_script_command(_REGISTER_SCRIPT, [key], *partitions) for key in _get_witness_keys(client)]
        witness_offsets, replaced = zip(*client.execute_stages(commands), strict=True)
    min_offsets = map(min, zip(*witness_offsets, strict=True))
    replaced_partitions = {name.decode() for names in replaced for name in names}
    return RegisteredPartitions(dict(zip(partitions, min_offsets, strict=True)), replaced_partitions)


def read_offsets(client: RedisClient, partitions: Sequence[str]) -> list[int]:
    """Return, for each of `partitions`, the offset below which every Redis node has applied every event."""
    replies = client.execute_stages([("HMGET", key, *partitions) for key in _get_witness_keys(client)])
    return [min(int(offset or 0) for offset in offsets) for offsets in zip(*replies, strict=True)]


def reset_offsets(client: RedisClient, offsets: Mapping[str, int]) -> None:
    """Set the `offsets` of registered partitions. A partition that Redis has since lost is not recreated."""
    arguments = [*chain.from_iterable(offsets.items())]
    with client.bypass_maxmemory():
        commands = [build_script_command(_RESET_SCRIPT, [key], *arguments) for key in _get_witness_keys(client)]
        client.execute_stages(commands)


def delete_offsets(client: RedisClient) -> None:
    """Delete all offsets, so that every agent treats Redis as empty and rebuilds it."""
    client.delete_many(_get_witness_keys(client))


def advance_offsets(client: RedisClient, expected_offsets: Mapping[str, int], new_offsets: Mapping[str, int]) -> bool:
    """Advance to `new_offsets`. Return False if a stored offset is below `expected_offsets` (data loss)."""
    arguments = [
        value for partition, offset in expected_offsets.items() for value in (partition, offset, new_offsets[partition])
    ]
    with client.bypass_maxmemory():
        commands = [build_script_command(_ADVANCE_SCRIPT, [key], *arguments) for key in _get_witness_keys(client)]
        return all(client.execute_stages(commands))


def _get_witness_keys(client: RedisClient) -> list[str]:
    return [f"{client.prefix}:offsets:{{{tag}}}" for tag in (_compute_witness_tags() if client.is_cluster else [0])]


@cache
def _compute_witness_tags() -> list[int]:
    """Return one hash tag for every slot whose number is a multiple of `_SLOTS_PER_WITNESS`."""
    tags: dict[int, int] = {}
    for tag in count():
        if (slot := key_slot(b"%d" % tag)) % _SLOTS_PER_WITNESS == 0:
            tags.setdefault(slot, tag)
        if len(tags) == REDIS_CLUSTER_HASH_SLOTS // _SLOTS_PER_WITNESS:
            break
    return list(tags.values())
