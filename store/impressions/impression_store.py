"""Impressions in Redis.

    {user:USER}#i    the user's log (see `impression_logs`), in the same slot as the history
    impressions:N    the ids that have a log, scored by the time of its oldest record

Expiry is relative to the state's `impression_watermark_ms`. Readers apply erasures, limits and expiry
themselves, so the timing of compaction does not affect what they read.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from warmstart.schemas.impressions import Impressions
from warmstart.schemas.times import HOUR_MS
from warmstart.store.coordination import activity_feed, shared_state
from warmstart.store.coordination.shared_state import LUA_PRELUDE, LUA_REQUIRE_STATE
from warmstart.store.history import history
from warmstart.store.history.entries import STATUS_PREFIX_SIZE, HistoryStatus, get_history_status
from warmstart.store.impressions import impression_logs
from warmstart.store.redis.client import Command, RedisClient, build_script_command
from warmstart.store.redis.keys import get_private_user_keys
from warmstart.store.users import identity_store, user_store
from warmstart.store.users.identity_store import AccountHistories

_COMPACTION_INTERVAL_BYTES = 8192  # a log is compacted whenever its size passes a multiple of this
_LOGS_PER_BATCH = 400  # a log is at most 50 kB
_EXPIRY_GRACE_MS = HOUR_MS  # how long an expired record may remain, so that a log is not compacted once per record

_ADVANCE_WATERMARK_SCRIPT = f"""{LUA_PRELUDE}{LUA_REQUIRE_STATE}
if tonumber(get('impressions') or 0) < tonumber(ARGV[1]) then set('impressions', ARGV[1]) end
return get('erasures')
"""

# KEYS are the logs and then the histories. Returns the 1-based index and the history prefix of each user whose log
# needs compaction (the index is then negated), who has an erasure, or who is merged into another id.
_APPEND_SCRIPT = f"""
local flagged, call, user_count = {{}}, redis.call, #ARGV
for n = 1, user_count do
  local needs_compaction = call('APPEND', KEYS[n], ARGV[n]) % {_COMPACTION_INTERVAL_BYTES} < #ARGV[n]
  local prefix = call('GETRANGE', KEYS[user_count + n], '0', '{STATUS_PREFIX_SIZE - 1}')
  local is_ordinary = prefix == '' or prefix:sub(13, 20) == '\\0\\0\\0\\0\\0\\0\\0\\0' and prefix:sub(27) ~= '\\0\\8'
  if needs_compaction or not is_ordinary then flagged[#flagged + 1] = {{needs_compaction and -n or n, prefix}} end
end
return flagged
"""

# ARGV holds each log's value as read, and its replacement. Records appended since the read are kept.
_REPLACE_SCRIPT = """
local conflicts = {}
for n, key in ipairs(KEYS) do
  local old, stored = ARGV[2 * n - 1], redis.call('GET', key) or ''
  if string.sub(stored, 1, #old) == old then
    local new = ARGV[2 * n] .. string.sub(stored, #old + 1)
    if new == '' then redis.call('DEL', key) else redis.call('SET', key, new) end
  else
    conflicts[#conflicts + 1] = n - 1
  end
end
return conflicts
"""


class LogAdditions(NamedTuple):
    """The records that a batch of events appends to users' logs."""

    oldest_times: dict[str, int]  # by user id, the time of the oldest new record
    records: list[bytes]  # parallel to `oldest_times`
    newest_time_ms: int


def get_log_keys(client: RedisClient, user_ids: Sequence[str]) -> list[str]:
    return get_private_user_keys(client.prefix, user_ids, "#i")


def append_impressions(client: RedisClient, additions: LogAdditions) -> int:
    """Append `additions`, and add the users and their accounts to the activity feed.

    Return the state's erasure count after the write.
    """
    user_ids = list(additions.oldest_times)
    oldest_times, logs, newest_time_ms = additions
    log_keys = get_log_keys(client, user_ids)
    history_keys = user_store.get_history_keys(client, user_ids)
    groups = client.split_into_groups(len(user_ids), 2)
    previous_erasure_count, *replies, state_reply = client.execute_stages(
        [build_script_command(_ADVANCE_WATERMARK_SCRIPT, [client.get_shared_key("state")], newest_time_ms + 1)],
        [build_script_command(_APPEND_SCRIPT, log_keys[group] + history_keys[group], *logs[group]) for group in groups],
        _build_index_commands(client, oldest_times, "LT"),
        [activity_feed.build_append_command(client, user_ids), shared_state.build_read_command(client)],
    )
    ids_to_compact = []
    account_ids = []
    for group, flagged_users in zip(groups, replies, strict=False):
        for signed_index, history_prefix in flagged_users:
            user_id = user_ids[group.start + abs(signed_index) - 1]
            if signed_index < 0 or oldest_times[user_id] < history.read_header(history_prefix)["erasure_cutoff_ms"]:
                ids_to_compact.append(user_id)
            if get_history_status(history_prefix) == HistoryStatus.MERGED:
                account_ids.append(identity_store.resolve_owner_id(client, user_id))
    if account_ids:
        client.execute(*activity_feed.build_append_command(client, account_ids))
    erasure_count = shared_state.parse_state(state_reply).erasure_count
    if erasure_count != int(previous_erasure_count or 0):  # a user may have been indexed after an erasure
        sizes = client.execute_stages([("STRLEN", key) for key in log_keys])
        ids_to_compact += [user_id for user_id, size in zip(user_ids, sizes, strict=True) if not size]
    compact_logs(client, ids_to_compact)
    return erasure_count


def read_impressions(
    client: RedisClient, user_ids: Sequence[str], histories: AccountHistories, since_ms: int
) -> Impressions:
    """Return the impressions of `user_ids` from `since_ms` on.

    An account's impressions include those of its visitors. A merged id has none.
    """
    cutoffs_ms = np.maximum(histories.own.headers["erasure_cutoff_ms"], since_ms)
    merged_indices = [user_index for user_index, identity in histories.own.identities.items() if identity.is_merged]
    unmerged_indices = np.delete(np.arange(len(user_ids)), merged_indices)
    records = impression_logs.read_retained_records(
        _read_logs(client, [user_ids[n] for n in unmerged_indices.tolist()]),
        unmerged_indices,
        cutoffs_ms[unmerged_indices],
    )
    for start in range(0, len(histories.visitors), _LOGS_PER_BATCH):
        account_indices, visitors = zip(*histories.visitors[start : start + _LOGS_PER_BATCH], strict=True)
        logs = records.encode_logs(len(user_ids)) + _read_logs(client, [visitor.user_id for visitor in visitors])
        visitor_cutoffs_ms = np.maximum(
            cutoffs_ms[[*account_indices]], [visitor.erasure_cutoff_ms for visitor in visitors]
        )
        records = impression_logs.read_retained_records(
            logs, np.append(np.arange(len(user_ids)), account_indices), np.append(cutoffs_ms, visitor_cutoffs_ms)
        )
    return records.to_impressions(len(user_ids))


def compact_logs(client: RedisClient, user_ids: Sequence[str], since_ms: int = 0) -> None:
    """Remove records that are duplicated, over the limits, erased or older than `since_ms`."""
    for start in range(0, len(user_ids), _LOGS_PER_BATCH):
        batch_ids = pending_ids = list(dict.fromkeys(user_ids[start : start + _LOGS_PER_BATCH]))
        oldest_times: dict[str, int] = {}
        while pending_ids:
            logs, records = _read_retained_records(client, pending_ids, since_ms)
            oldest_times |= zip(pending_ids, records.get_oldest_times(len(pending_ids)).tolist(), strict=True)
            changes = [
                change
                for change in zip(pending_ids, logs, records.encode_logs(len(pending_ids)), strict=True)
                if change[1] != change[2]
            ]
            pending_ids = _replace_logs(client, changes)
        empty_ids_by_shard = user_store.group_by_shard(
            [user_id for user_id, time_ms in oldest_times.items() if time_ms < 0]
        )
        removals = [("ZREM", _get_index_key(client, shard), *members) for shard, members in empty_ids_by_shard.items()]
        index_times = {user_id: time_ms for user_id, time_ms in oldest_times.items() if time_ms >= 0}
        client.execute_stages(removals + _build_index_commands(client, index_times))

        # A concurrent append may have updated the index before the write above.
        _, records = _read_retained_records(client, batch_ids, since_ms)
        changed_times = {
            user_id: time_ms
            for user_id, time_ms in zip(batch_ids, records.get_oldest_times(len(batch_ids)).tolist(), strict=True)
            if time_ms not in (oldest_times[user_id], -1)
        }
        client.execute_stages(_build_index_commands(client, changed_times, "LT"))


def expire_impressions(client: RedisClient, retention_ms: int) -> int:
    """Delete records more than `retention_ms` older than the newest impression, from one batch of logs.

    Return the number of logs in the batch.
    """
    since_ms = shared_state.read_state(client).impression_watermark_ms - retention_ms
    if since_ms <= _EXPIRY_GRACE_MS:
        return 0
    limit_clause = "LIMIT", 0, _LOGS_PER_BATCH // user_store.SHARD_COUNT
    commands = [
        ("ZRANGEBYSCORE", _get_index_key(client, shard), "-inf", since_ms - _EXPIRY_GRACE_MS, *limit_clause)
        for shard in range(user_store.SHARD_COUNT)
    ]
    user_ids = [user_id.decode() for reply in client.execute_stages(commands) for user_id in reply]
    compact_logs(client, user_ids, since_ms)
    return len(user_ids)


def delete_logs(client: RedisClient, user_ids: Sequence[str]) -> None:
    """Delete the logs of `user_ids` and remove the ids from the index."""
    client.delete_many(get_log_keys(client, user_ids))
    compact_logs(client, user_ids)


def has_data_before(client: RedisClient, user_id: str, before_ms: int) -> bool:
    """Return whether `user_id` has an impression before `before_ms`, or an index entry without a log."""
    ((shard, (member,)),) = user_store.group_by_shard([user_id]).items()
    (log,) = _read_logs(client, [user_id])
    if not log:
        return client.execute("ZSCORE", _get_index_key(client, shard), member) is not None
    return bool(impression_logs.read_retained_records([log], *np.zeros((2, 1), np.int64)).times[-1] < before_ms)


def get_newest_time_ms(client: RedisClient, user_ids: Sequence[str]) -> int:
    """Return the time of the newest impression stored for any of `user_ids`, or 0."""
    zeros = np.zeros(len(user_ids), np.int64)
    records = impression_logs.read_retained_records(_read_logs(client, user_ids), user_indices=zeros, cutoffs_ms=zeros)
    return int(records.times.max(initial=0))


def count_logs(client: RedisClient) -> int:
    """Return the number of ids that have a log."""
    return sum(
        client.execute_stages([("ZCARD", _get_index_key(client, shard)) for shard in range(user_store.SHARD_COUNT)])
    )


def iter_owner_ids(client: RedisClient, shard_count: int = user_store.SHARD_COUNT) -> Iterator[list[str]]:
    """Yield pages of the ids that have impressions, each once, with a merged id replaced by its account.

    A lower `shard_count` gives a sample. It is unbiased, except that visitors also lead to accounts.
    """
    yielded_ids: set[str] = set()
    for shard in range(shard_count):
        cursor = None
        while cursor != 0:
            cursor, members = client.execute(
                "ZSCAN", _get_index_key(client, shard), cursor or 0, "COUNT", _LOGS_PER_BATCH
            )
            user_ids = [user_id.decode() for user_id, _ in members]
            prefixes = zip(user_ids, user_store.read_history_prefixes(client, user_ids), strict=True)
            new_ids = {
                identity_store.resolve_owner_id(client, user_id)
                if get_history_status(history_prefix) == HistoryStatus.MERGED
                else user_id
                for user_id, history_prefix in prefixes
            }
            if new_ids := new_ids - yielded_ids:
                yielded_ids |= new_ids
                yield list(new_ids)


def _read_logs(client: RedisClient, user_ids: Sequence[str]) -> list[bytes]:
    return [log or b"" for log in client.get_many(get_log_keys(client, user_ids))]


def _read_retained_records(
    client: RedisClient, user_ids: Sequence[str], since_ms: int
) -> tuple[list[bytes], impression_logs.LogRecords]:
    logs = _read_logs(client, user_ids)
    prefixes = user_store.read_history_prefixes(client, user_ids)
    cutoffs_ms = np.array([history.read_header(prefix)["erasure_cutoff_ms"] for prefix in prefixes])
    return logs, impression_logs.read_retained_records(logs, np.arange(len(user_ids)), np.maximum(cutoffs_ms, since_ms))


def _replace_logs(client: RedisClient, changes: Sequence[tuple[str, bytes, bytes]]) -> list[str]:
    """Apply `changes` of (user id, log as read, new log). Return the ids that another worker has compacted."""
    user_ids = [user_id for user_id, *_ in changes]
    groups = client.split_into_groups(len(changes))
    writes = [
        build_script_command(
            _REPLACE_SCRIPT,
            get_log_keys(client, user_ids[group]),
            *chain.from_iterable(logs for _, *logs in changes[group]),
        )
        for group in groups
    ]
    with client.bypass_maxmemory():
        replies = client.execute_stages(writes)
    return [
        user_ids[group.start + index] for group, conflicts in zip(groups, replies, strict=True) for index in conflicts
    ]


def _get_index_key(client: RedisClient, shard: int) -> str:
    return f"{client.prefix}:impressions:{shard}"


def _build_index_commands(client: RedisClient, times: Mapping[str, int], *options: str) -> list[Command]:
    commands = []
    for shard, encoded_ids in user_store.group_by_shard(list(times)).items():
        members = encoded_ids * 2
        members[::2] = [b"%d" % times[encoded_id.decode()] for encoded_id in encoded_ids]
        members[1::2] = encoded_ids
        commands.append(("ZADD", _get_index_key(client, shard), *options, *members))
    return commands
