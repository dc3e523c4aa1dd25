"""Expiry of erasure tombstones. They have no TTL, because a `volatile-` policy would then evict them.

`user_store` adds each tombstone to a sorted set, scored by the time of its last write.
"""

from warmstart.store.history import history
from warmstart.store.history.entries import HistoryStatus, get_history_status
from warmstart.store.redis.client import RedisClient
from warmstart.store.users import user_store, visitor_index

_REMOVE_EXPIRED_SCRIPT = """
for n = 2, #ARGV do
  if tonumber(redis.call('ZSCORE', KEYS[1], ARGV[n]) or ARGV[1]) < tonumber(ARGV[1]) then
    redis.call('ZREM', KEYS[1], ARGV[n])
  end
end
"""


def expire_tombstones(client: RedisClient, before_ms: int, max_count: int) -> int:
    """Delete up to `max_count` tombstones last written before `before_ms`. Return how many ids were due.

    A user with new events is only removed from the set, and keeps the cutoff in the history's header.
    """
    key = user_store.get_tombstones_key(client)
    due_ids = [
        user_id.decode()
        for user_id in client.execute("ZRANGEBYSCORE", key, "-inf", f"({before_ms}", "LIMIT", 0, max_count)
    ]
    if not due_ids:
        return 0
    prefixes = zip(due_ids, user_store.read_history_prefixes(client, due_ids), strict=True)
    expired = {
        user_id: prefix
        for user_id, prefix in prefixes
        if get_history_status(prefix) == HistoryStatus.TOMBSTONE and history.get_write_time_ms(prefix) < before_ms
    }
    conflicts, _ = user_store.write_histories(
        client, list(expired), list(expired.values()), [b""] * len(expired), {}, (), 0
    )
    visitor_index.delete_indexes(client, [user_id for index, user_id in enumerate(expired) if index not in conflicts])
    client.execute_script(_REMOVE_EXPIRED_SCRIPT, [key], before_ms, *due_ids)
    return len(due_ids)
