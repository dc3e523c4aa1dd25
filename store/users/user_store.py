"""Reads histories, writes each atomically with its lists, and maintains the index of users by activity."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from warmstart.schemas.lists import get_user_keys
from warmstart.store.coordination import shared_state
from warmstart.store.coordination.shared_state import SharedState
from warmstart.store.history import history
from warmstart.store.history.entries import STATUS_PREFIX_SIZE, HistoryStatus, get_history_status
from warmstart.store.history.history import EMPTY_HISTORY
from warmstart.store.redis.client import Command, RedisClient, build_script_command
from warmstart.store.redis.keys import get_private_user_keys

SHARD_COUNT = 16  # the index is sharded so that workers can scan it in parallel
MAX_READ_BYTES = 16 << 20  # of histories per read; merging and writing them needs about six times as much memory

# Returns each value, or its length if that exceeds ARGV[1].
_READ_SCRIPT = """
local values, max_bytes, call = {}, ARGV[1], redis.call
local limit = tonumber(max_bytes)
for n, key in ipairs(KEYS) do
  local value = call('GETRANGE', key, '0', max_bytes)
  values[n] = #value > limit and call('STRLEN', key) or value
end
return values
"""

_READ_PREFIXES_SCRIPT = f"""
local prefixes = {{}}
for n, key in ipairs(KEYS) do prefixes[n] = redis.call('GETRANGE', key, '0', '{STATUS_PREFIX_SIZE - 1}') end
return prefixes
"""

# KEYS and ARGV hold a column of histories, then a column of lists for each domain. An empty value deletes its key.
_WRITE_SCRIPT = """
local user_count, tokens = tonumber(ARGV[#KEYS + 1]), ARGV[#KEYS + 2]
local stored, sub = redis.call('MGET', unpack(KEYS, 1, user_count)), string.sub
local keys, values, key_count = KEYS, ARGV, #KEYS
local writes, count, deletes, conflicts = {}, 0, {}, {}
for user = 1, user_count do
  if sub(stored[user] or '\\0\\0\\0\\0', 1, 4) == sub(tokens, 4 * user - 3, 4 * user) then
    for n = user, key_count, user_count do
      local value = values[n]
      if value == '' then
        deletes[#deletes + 1] = keys[n]
      else
        writes[count + 1], writes[count + 2], count = keys[n], value, count + 2
      end
    end
  else
    conflicts[#conflicts + 1] = user - 1
  end
end
if count > 0 then redis.call('MSET', unpack(writes)) end
if #deletes > 0 then redis.call('DEL', unpack(deletes)) end
return conflicts
"""

# A page includes all users with its last score, so that the score alone is the cursor for the next page.
_READ_PAGE_SCRIPT = """
local after = '(' .. ARGV[1]
local last = redis.call('ZRANGEBYSCORE', KEYS[1], after, ARGV[2], 'WITHSCORES', 'LIMIT', ARGV[3], 1)[2] or ARGV[2]
return {last, redis.call('ZRANGEBYSCORE', KEYS[1], after, last)}
"""


class HistoryChunk(NamedTuple):
    """The stored histories of a subset of the requested users."""

    indices: Sequence[int]  # into the requested user ids, ascending
    stored_values: list[bytes]
    state: SharedState


def get_history_keys(client: RedisClient, user_ids: Sequence[str]) -> list[str]:
    return get_private_user_keys(client.prefix, user_ids, "#h")


def get_shard_key(client: RedisClient, shard: int) -> str:
    return f"{client.prefix}:users:{shard}"


def get_tombstones_key(client: RedisClient) -> str:
    return client.get_shared_key("tombstones")


def read_histories(client: RedisClient, user_ids: Sequence[str]) -> tuple[list[bytes], SharedState]:
    """Return the histories of `user_ids`, and a state read after them. For many, use `iter_history_chunks`."""
    *replies, state_reply = client.execute_stages(
        client.build_get_commands(get_history_keys(client, user_ids)), [shared_state.build_read_command(client)]
    )
    return [value or EMPTY_HISTORY for reply in replies for value in reply], shared_state.parse_state(state_reply)


def read_small_histories(client: RedisClient, user_ids: Sequence[str], max_bytes: int) -> tuple[list[Any], SharedState]:
    """Like `read_histories`, but return the length of a history larger than `max_bytes`, not its value."""
    keys = get_history_keys(client, user_ids)
    commands = [
        build_script_command(_READ_SCRIPT, keys[group], max_bytes) for group in client.split_into_groups(len(keys))
    ]
    *replies, state_reply = client.execute_stages(commands, [shared_state.build_read_command(client)])
    return [value or EMPTY_HISTORY for reply in replies for value in reply], shared_state.parse_state(state_reply)


def read_history_prefixes(client: RedisClient, user_ids: Sequence[str]) -> list[bytes]:
    """Return the first STATUS_PREFIX_SIZE bytes of each history, which give its header and status."""
    keys = get_history_keys(client, user_ids)
    replies = client.execute_stages(
        [build_script_command(_READ_PREFIXES_SCRIPT, keys[group]) for group in client.split_into_groups(len(keys))]
    )
    return [value or EMPTY_HISTORY for reply in replies for value in reply]


def iter_history_chunks(client: RedisClient, user_ids: Sequence[str]) -> Iterator[HistoryChunk]:
    """Lazily read histories in chunks of about MAX_READ_BYTES at most. Typical histories fit one chunk."""
    values, state = read_small_histories(client, user_ids, MAX_READ_BYTES // len(user_ids))
    if int not in map(type, values):
        yield HistoryChunk(range(len(user_ids)), values, state)
        return
    if small_indices := [index for index, value in enumerate(values) if isinstance(value, bytes)]:
        yield HistoryChunk(small_indices, [values[index] for index in small_indices], state)
    for indices in _group_by_size({index: size for index, size in enumerate(values) if isinstance(size, int)}):
        yield HistoryChunk(indices, *read_histories(client, [user_ids[index] for index in indices]))


def write_histories(
    client: RedisClient,
    user_ids: Sequence[str],
    expected_values: Sequence[bytes],
    histories: Sequence[bytes],
    lists: Mapping[str, Sequence[bytes]],
    active_ids: Sequence[str],
    now_ms: int,
    final_commands: Sequence[Command] = (),
) -> tuple[list[int], SharedState]:
    """Write the history and `lists` of each user whose stored history still matches `expected_values`.

    Then index `active_ids` at `now_ms`, and send `final_commands`, which must use the shared slot. Return
    the indices of the users with a write conflict, who must be read again, and the state after all writes.
    """
    keys = [get_history_keys(client, user_ids), *(get_user_keys(client.prefix, user_ids, domain) for domain in lists)]
    columns = [histories, *lists.values()]
    groups = client.split_into_groups(len(user_ids), len(keys))
    writes = [
        build_script_command(
            _WRITE_SCRIPT,
            [*chain.from_iterable(column[group] for column in keys)],
            *chain.from_iterable(column[group] for column in columns),
            len(user_ids[group]),
            b"".join([value[:4] for value in expected_values[group]]),
        )
        for group in groups
    ]
    replies = client.execute_stages(
        writes,
        _build_index_commands(client, active_ids, now_ms),
        [*final_commands, shared_state.build_read_command(client)],
    )
    conflict_indices = [
        group.start + index for group, indices in zip(groups, replies, strict=False) for index in indices
    ]
    return conflict_indices, shared_state.parse_state(replies[-1])


def reconcile_index(client: RedisClient, user_ids: Sequence[str], now_ms: int) -> None:
    """Remove empty and merged histories from the index, and register tombstones for expiry.

    On a cluster, a script cannot update those sets atomically with a history. Call this after emptying a
    history, or after indexing a user while the erasure count rose. A user who gains an entry concurrently
    is either seen by the second read or indexed afterwards by the worker that wrote the entry.
    """
    index_membership = dict.fromkeys(user_ids, True)
    while index_membership:
        prefixes = dict(zip(index_membership, read_history_prefixes(client, list(index_membership)), strict=True))
        statuses = {user_id: get_history_status(prefix) for user_id, prefix in prefixes.items()}
        register_tombstones(
            client,
            {user_id: prefix for user_id, prefix in prefixes.items() if statuses[user_id] == HistoryStatus.TOMBSTONE},
        )
        index_membership = {
            user_id: not was_indexed
            for user_id, was_indexed in index_membership.items()
            if was_indexed != (statuses[user_id] == HistoryStatus.USER)
        }
        removed_by_shard = group_by_shard(
            [user_id for user_id, should_index in index_membership.items() if not should_index]
        )
        removals = [
            ("ZREM", get_shard_key(client, shard), *encoded_ids) for shard, encoded_ids in removed_by_shard.items()
        ]
        ids_to_index = [user_id for user_id, should_index in index_membership.items() if should_index]
        client.execute_stages(removals + _build_index_commands(client, ids_to_index, now_ms))


def register_tombstones(client: RedisClient, tombstones: Mapping[str, bytes]) -> None:
    if arguments := [
        part for user_id, value in tombstones.items() for part in (history.get_write_time_ms(value), user_id)
    ]:
        client.execute("ZADD", get_tombstones_key(client), *arguments)


def is_indexed(client: RedisClient, user_id: str) -> bool:
    ((shard, (encoded_id,)),) = group_by_shard([user_id]).items()
    return client.execute("ZSCORE", get_shard_key(client, shard), encoded_id) is not None


def increment_erasure_count(client: RedisClient) -> None:
    client.execute("HINCRBY", client.get_shared_key("state"), "erasures", 1)


def get_inactive_users(client: RedisClient, before_ms: int, max_per_shard: int) -> list[str]:
    """Return the users last active at or before `before_ms`, at most `max_per_shard` from each shard."""
    commands = [
        ("ZRANGEBYSCORE", get_shard_key(client, shard), "-inf", before_ms, "LIMIT", 0, max_per_shard)
        for shard in range(SHARD_COUNT)
    ]
    return [user_id.decode() for reply in client.execute_stages(commands) for user_id in reply]


def get_next_inactive_users(
    client: RedisClient, before_ms: int, max_per_shard: int
) -> tuple[list[str], dict[int, bytes]]:
    """Like `get_inactive_users`, but resume from stored cursors, and also return the new cursors.

    For callers that leave users in the index. Each user is returned once if the cursors are passed to
    `save_inactive_cursors`.
    """
    cursors = client.execute("HMGET", client.get_shared_key("seen"), *range(SHARD_COUNT))
    commands = [
        build_script_command(_READ_PAGE_SCRIPT, [get_shard_key(client, n)], cursor or 0, before_ms, max_per_shard)
        for n, cursor in enumerate(cursors)
    ]
    pages_by_shard = {shard: page for shard, page in enumerate(client.execute_stages(commands)) if page[1]}
    user_ids = [user_id.decode() for _, encoded_ids in pages_by_shard.values() for user_id in encoded_ids]
    return user_ids, {shard: cursor for shard, (cursor, _) in pages_by_shard.items()}


def save_inactive_cursors(client: RedisClient, cursors: Mapping[int, bytes]) -> None:
    if cursors:
        client.execute("HSET", client.get_shared_key("seen"), *chain.from_iterable(cursors.items()))


def iter_indexed_users(client: RedisClient) -> Iterator[list[str]]:
    """Yield pages of user ids, each id once. Includes every user indexed throughout, even if active meanwhile."""
    for shard in range(SHARD_COUNT):
        cursor = 0
        yielded_ids = set[bytes]()
        while True:
            cursor, members = client.execute("ZSCAN", get_shard_key(client, shard), cursor, "COUNT", 2000)
            new_ids = {user_id for user_id, _ in members} - yielded_ids
            yielded_ids |= new_ids
            yield [user_id.decode() for user_id in new_ids]
            if not cursor:
                break


def iter_all_ids(client: RedisClient) -> Iterator[list[str]]:
    """Yield pages of all ids with a history key, including erased and merged ids. Scans the whole keyspace."""
    keys = client.scan_keys(f"{client.prefix}:*{{user:*}}#h")
    while page := list(islice(keys, 1000)):
        yield [key.decode().partition("{user:")[2].removesuffix("}#h") for key in page]


def _group_by_size(sizes: Mapping[int, int]) -> list[list[int]]:
    """Group the keys of `sizes` into chunks of at most MAX_READ_BYTES. A larger value gets its own chunk."""
    chunks: list[list[int]] = []
    free_bytes = 0
    for index, size in sizes.items():
        if size > free_bytes:
            chunks.append([])
            free_bytes = MAX_READ_BYTES
        chunks[-1].append(index)
        free_bytes -= size
    return chunks


def group_by_shard(user_ids: Sequence[str]) -> dict[int, list[bytes]]:
    shards: dict[int, list[bytes]] = {}
    for encoded_id in map(str.encode, user_ids):
        shards.setdefault(zlib.crc32(encoded_id) % SHARD_COUNT, []).append(encoded_id)
    return shards


def _build_index_commands(client: RedisClient, user_ids: Sequence[str], now_ms: int) -> list[Command]:
    commands = []
    for shard, encoded_ids in group_by_shard(user_ids).items():
        members = [b"%d" % now_ms] * (2 * len(encoded_ids))
        members[1::2] = encoded_ids
        commands.append(("ZADD", get_shard_key(client, shard), *members))
    return commands
