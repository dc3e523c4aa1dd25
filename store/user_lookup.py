"""User lookups for the console: recently active users, and the account that an id belongs to."""

from itertools import chain, islice
from typing import NamedTuple

from warmstart.schemas.events import Profile
from warmstart.schemas.guests import is_guest_id
from warmstart.store.history import history
from warmstart.store.history.entries import HistoryStatus, get_history_status
from warmstart.store.history.identity import NO_PROFILE
from warmstart.store.impressions import impression_store
from warmstart.store.redis.client import RedisClient
from warmstart.store.users import identity_store, user_store


class Account(NamedTuple):
    user_id: str
    active_at_ms: int  # last write to any of its ids; without a history, the time of the newest impression
    profile: Profile
    visitor_ids: list[str]


def get_recent_users(client: RedisClient, count: int) -> dict[str, int]:
    """Return the `count` most recently active users with their activity times, most recent first."""
    # Ids are hashed to shards, so no shard holds much more than its share of the most recent users.
    # The margin also allows for guests' orders, which are left out.
    last_rank = 2 * count // user_store.SHARD_COUNT + 100
    commands = [
        ("ZREVRANGE", user_store.get_shard_key(client, shard), 0, last_rank, "WITHSCORES")
        for shard in range(user_store.SHARD_COUNT)
    ]
    pairs = (zip(reply[::2], reply[1::2], strict=True) for reply in client.execute_stages(commands))
    sorted_users = sorted((-int(score), user_id) for user_id, score in chain.from_iterable(pairs))
    users = ((user_id.decode(), -score) for score, user_id in sorted_users)
    return dict(islice((user for user in users if not is_guest_id(user[0])), count))


def get_account(client: RedisClient, user_id: str) -> Account | None:
    """Return the account that `user_id` belongs to, or None if it is unknown or erased."""
    user_id = identity_store.resolve_owner_id(client, user_id)
    (value,), _ = user_store.read_histories(client, [user_id])
    if get_history_status(value) in (HistoryStatus.ABSENT, HistoryStatus.TOMBSTONE):
        last_impression_ms = impression_store.get_newest_time_ms(client, [user_id])
        if last_impression_ms > history.read_header(value)["erasure_cutoff_ms"]:
            return Account(user_id, last_impression_ms, NO_PROFILE, [])
        return None
    histories = identity_store.merge_linked_histories(
        client, [user_id], history.merge_histories([value]), history.NO_LIMIT
    )
    visitors = identity_store.with_all_visitors(client, [user_id], histories).visitors
    (profile,) = histories.combined.get_profiles() or [None]
    visitor_ids = [visitor.user_id for _, visitor in visitors]
    return Account(user_id, history.get_write_time_ms(value), profile or NO_PROFILE, visitor_ids)
