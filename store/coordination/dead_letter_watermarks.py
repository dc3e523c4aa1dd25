"""For each partition, how far its dead letters have been written, so that a replay does not write them again.

They are stored in a hash of `DeadLetterWatermark` as JSON, by partition id.
"""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from warmstart.store.redis.client import RedisClient

_ADVANCE_SCRIPT = """
local superseded = {}
for _, value in ipairs(ARGV) do
  local partition, timestamp_ms, offset = unpack(cjson.decode(value))
  local stored = redis.call('HGET', KEYS[1], partition)
  local old = stored and cjson.decode(stored)
  if not old or timestamp_ms > old[2] or (timestamp_ms == old[2] and offset > old[3]) then
    redis.call('HSET', KEYS[1], partition, value)
    superseded[#superseded + 1] = stored or nil
  end
end
return superseded
"""


class DeadLetterWatermark(NamedTuple):
    partition: str
    timestamp_ms: int  # the latest among the dead-lettered records; a truncated log reuses offsets for later ones
    offset: int  # of the last dead-lettered record

    def covers_record(self, offset: int, timestamp_ms: int) -> bool:
        return offset <= self.offset and timestamp_ms <= self.timestamp_ms


_decode = msgspec.json.Decoder(DeadLetterWatermark).decode


def advance_watermarks(client: RedisClient, values: Sequence[bytes]) -> list[bytes]:
    """Store each of the encoded `values` that is later than its partition's, and return those it replaced."""
    with client.bypass_maxmemory():
        return client.execute_script(_ADVANCE_SCRIPT, [_get_key(client)], *values)


def read_values(client: RedisClient) -> list[bytes]:
    return client.execute("HVALS", _get_key(client))


def read_watermarks(client: RedisClient) -> dict[str, DeadLetterWatermark]:
    """Return the watermarks by partition id."""
    return {watermark.partition: watermark for watermark in map(_decode, read_values(client))}


def _get_key(client: RedisClient) -> str:
    return client.get_shared_key("dead_letter_watermarks")
