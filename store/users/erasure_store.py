"""Erasure records, which outlive tombstones and say what each erasure covers besides its time.

    erasures         a digest of the user id -> the user's `Erasure`s without the id, one per line
    erasure_reach    "time" and each partition -> the highest `cutoff` and offset of any erasure
    partition_times  each partition's key, scored by the time of its newest profile, merge or impression

The erasure itself is the cutoff in the history's header.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from warmstart.store.coordination import shared_state
from warmstart.store.coordination.shared_state import LUA_PRELUDE, LUA_REQUIRE_STATE, SharedState
from warmstart.store.history.positions import BY_OFFSET
from warmstart.store.redis.client import RedisClient, split_command

_TIME_COMPRESSION_FACTOR = 100  # maps five minutes of later events to three seconds after the cutoff, in order
_ERASURES_PER_SCRIPT = 500  # leaves room for the watermarks within MAX_COMMAND_ARGUMENTS

_ADD_SCRIPT = f"""{LUA_PRELUDE}{LUA_REQUIRE_STATE}
local count, added = tonumber(ARGV[1]), false
for n = 2, 2 * count, 2 do
  local lines = redis.call('HGET', KEYS[2], ARGV[n]) or ''
  if not string.find(lines, ARGV[n + 1], 1, true) then
    redis.call('HSET', KEYS[2], ARGV[n], lines .. ARGV[n + 1])
    added = true
  end
end
for n = 2 * count + 2, #ARGV, 2 do
  if tonumber(redis.call('HGET', KEYS[3], ARGV[n]) or 0) < tonumber(ARGV[n + 1]) then
    redis.call('HSET', KEYS[3], ARGV[n], ARGV[n + 1])
  end
end
if added then redis.call('HINCRBY', KEYS[1], 'erasures', 1) end
"""
_READ_WATERMARKS_SCRIPT = "return {redis.call('HMGET', KEYS[1], unpack(ARGV)), redis.call('HGETALL', KEYS[2])}"


class RecordPosition(NamedTuple):
    topic: str  # its name and id
    partition: int
    offset: int


class Erasure(msgspec.Struct, frozen=True, omit_defaults=True):
    """Covers events up to `time`, and events dated after `trusted` that were in Kafka when it was read.

    If it `is_ordered_by_log`, it also covers the records before `origin` in that partition.
    """

    user: str  # empty if only `user_digest` is known
    time: int
    cutoff: int  # the latest time in the user's history that it covered, or `time`
    trusted: int = 0
    ends: dict[str, list[int]] = {}  # by topic and partition, the end offsets when the erasure was read
    origin: RecordPosition | None = None  # of the erasure event
    is_inherited: bool = False  # the event named an id that is linked to this one
    is_ordered_by_log: bool = False  # the event had no timestamp of its own
    user_digest: bytes = b""

    @property
    def covers_all_events(self) -> bool:
        """Whether it covers every event that was in Kafka when it was read."""
        return bool(self.ends) and self.trusted == self.time

    def was_read_after(self, position: RecordPosition) -> bool:
        """Return whether the record at `position` was already in Kafka when this erasure was read."""
        end_offsets = self.ends.get(position.topic, ())
        return position.partition < len(end_offsets) and position.offset < end_offsets[position.partition]

    def covers_event(self, time_ms: int, position: RecordPosition) -> bool:
        is_in_future = time_ms > self.trusted and self.was_read_after(position)
        return time_ms <= self.time or is_in_future or self.compare_position(position) < 0

    def compare_position(self, position: RecordPosition) -> int:
        """Return how many offsets `position` is after this erasure, or 0 if the log does not order the two."""
        if self.is_ordered_by_log and self.origin and self.origin[:2] == position[:2]:
            return position.offset - self.origin.offset
        return 0

    def raise_time(self, time_ms: int) -> "Erasure":
        """Return this erasure, extended to a record that precedes it in the log and is dated `time_ms`.

        `time` stays at or before `trusted`, so that the user's next events count. If the cutoff passes
        it, the erasure covers every event that was in Kafka, as some are already stored below the cutoff.
        """
        if time_ms <= self.time:
            return self
        return replace(self, time=min(time_ms, self.trusted), cutoff=max(time_ms, self.cutoff))

    def postdate(self, time_ms: int) -> int:
        """Return `time_ms` if it is after the cutoff, and otherwise a time just after the cutoff."""
        if time_ms > self.cutoff:
            return time_ms
        return self.cutoff + 1 + max(time_ms - self.time, 0) // _TIME_COMPRESSION_FACTOR


class ErasureWatermarks(NamedTuple):
    """An event later than `time_ms`, at or past its partition's offset, is unaffected by any erasure."""

    time_ms: int
    offsets: dict[tuple[str, int], int]  # by topic and partition
    state: SharedState


encode_erasure = msgspec.json.encode
decode_erasure = msgspec.json.Decoder(Erasure).decode
_decode_lines = msgspec.json.Decoder(Erasure).decode_lines


def adjust_event_time(time_ms: int, position: RecordPosition, ordering: int, erasures: Sequence[Erasure]) -> int:
    """Return `time_ms`, moved to or before an erasure that covers the event, or else after all `erasures`."""
    for erasure in erasures:
        is_later_record = ordering == BY_OFFSET and erasure.compare_position(position) > 0
        if erasure.covers_event(time_ms, position) and not is_later_record:
            return min(time_ms, erasure.time)
    return max([time_ms, *(erasure.postdate(time_ms) for erasure in erasures)])


def add_erasures(client: RedisClient, erasures: Sequence[Erasure]) -> None:
    """Store `erasures` and raise the watermarks. Idempotent."""
    lines = [
        part
        for erasure in erasures
        for part in (
            erasure.user_digest or _hash_user_id(erasure.user),
            encode_erasure(replace(erasure, user="", user_digest=b"")) + b"\n",
        )
    ]
    watermarks = {"time": max((erasure.cutoff for erasure in erasures), default=0)}
    for topic, end_offsets in (pair for erasure in erasures for pair in erasure.ends.items()):
        watermarks |= {
            f"{topic}:{partition}": max(end, watermarks.get(f"{topic}:{partition}", 0))
            for partition, end in enumerate(end_offsets)
        }
    keys = [client.get_shared_key(name) for name in ("state", "erasures", "erasure_reach")]
    with client.bypass_maxmemory():
        watermark_arguments = [part for pair in watermarks.items() for part in pair]
        for start in range(0, len(lines), 2 * _ERASURES_PER_SCRIPT):
            chunk = lines[start : start + 2 * _ERASURES_PER_SCRIPT]
            client.execute_script(_ADD_SCRIPT, keys, len(chunk) // 2, *chunk, *watermark_arguments)


def read_erasures(client: RedisClient, user_ids: Iterable[str]) -> dict[str, list[Erasure]]:
    """Return the erasures of each of `user_ids` that has any."""
    unique_ids = list(set(user_ids))
    if not unique_ids:
        return {}
    rows = [(_hash_user_id(user_id),) for user_id in unique_ids]
    replies = client.execute_stages(split_command(("HMGET", client.get_shared_key("erasures")), rows))
    values = [value for reply in replies for value in reply]
    pairs = zip(unique_ids, values, strict=True)
    return {
        user_id: [replace(erasure, user=user_id) for erasure in _decode_lines(lines)]
        for user_id, lines in pairs
        if lines
    }


def iter_erasures_except(client: RedisClient, user_ids: Iterable[str]) -> Iterator[list[Erasure]]:
    """Yield pages of the erasures of all users but `user_ids`, each with only its `user_digest`."""
    excluded_digests = set(map(_hash_user_id, user_ids))
    for page in client.scan_hash(client.get_shared_key("erasures")):
        yield [
            replace(erasure, user_digest=digest)
            for digest, lines in page.items()
            if digest not in excluded_digests
            for erasure in _decode_lines(lines)
        ]


def raise_partition_times(client: RedisClient, times_ms: Mapping[int, int]) -> None:
    """Raise the time of each partition key in `times_ms`."""
    if arguments := [part for partition_key, time_ms in times_ms.items() for part in (time_ms, partition_key)]:
        client.execute("ZADD", client.get_shared_key("partition_times"), "GT", *arguments)


def read_partition_time(client: RedisClient, partition_key: int) -> int:
    return int(float(client.execute("ZSCORE", client.get_shared_key("partition_times"), partition_key) or 0))


def read_watermarks(client: RedisClient) -> ErasureWatermarks:
    keys = [client.get_shared_key("state"), client.get_shared_key("erasure_reach")]
    state_reply, hash_reply = client.execute_script(_READ_WATERMARKS_SCRIPT, keys, *shared_state.HASH_FIELDS)
    fields = dict(zip(hash_reply[::2], hash_reply[1::2], strict=True))
    time_ms = int(fields.pop(b"time", 0))
    parsed_fields = ((name.decode().rpartition(":"), int(offset)) for name, offset in fields.items())
    return ErasureWatermarks(
        time_ms,
        {(topic, int(partition)): offset for (topic, _, partition), offset in parsed_fields},
        shared_state.parse_state(state_reply),
    )


def _hash_user_id(user_id: str) -> bytes:
    return hashlib.blake2b(user_id.encode(), digest_size=16).digest()
