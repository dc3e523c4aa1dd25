"""Offsets of dead-lettered records that a replay might otherwise accept.

They are stored in a sorted set of `DeadLetterOffsets` as JSON, scored by time.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from warmstart.store.redis.client import RedisClient

MAX_OFFSETS_PER_VALUE = 100
_MAX_VALUES = 20_000  # the newest are kept: 25 MB at most

_ADD_SCRIPT = f"""
for n = 1, #ARGV, 2 do redis.call('ZADD', KEYS[1], ARGV[n], ARGV[n + 1]) end
local oldest = redis.call('ZRANGE', KEYS[1], 0, -{_MAX_VALUES + 1})
redis.call('ZREMRANGEBYRANK', KEYS[1], 0, -{_MAX_VALUES + 1})
return oldest
"""


class DeadLetterOffsets(NamedTuple):
    time_ms: int
    partition: str
    offsets: list[int]


_decode = msgspec.json.Decoder(DeadLetterOffsets).decode


def add_values(client: RedisClient, values: Sequence[bytes]) -> list[bytes]:
    """Add the encoded `values`, and return the oldest values that were evicted to stay within the limit."""
    arguments = [part for value in values for part in (_decode(value).time_ms, value)]
    with client.bypass_maxmemory():
        return client.execute_script(_ADD_SCRIPT, [client.get_shared_key("refused")], *arguments)


def read_values(client: RedisClient) -> list[bytes]:
    return client.execute("ZRANGE", client.get_shared_key("refused"), 0, -1)


def read_offsets(client: RedisClient) -> dict[str, set[int]]:
    """Return the dead-lettered offsets, by partition name."""
    offsets_by_partition = defaultdict(set)
    for entry in map(_decode, read_values(client)):
        offsets_by_partition[entry.partition].update(entry.offsets)
    return offsets_by_partition
