"""For each account, the ids that were ever merged into it: a sorted set, scored by the time of the merge.

It is a key of its own, so that an account's events do not read it. Whether a link still holds is recorded
only in the visitor's identity.
"""

from collections.abc import Mapping, Sequence

from warmstart.store.redis.client import RedisClient


def add_visitors(client: RedisClient, visitors_by_account: Mapping[str, Mapping[str, int]]) -> None:
    """Add each account's visitors, given as merge times by id."""
    commands = [
        ("ZADD", _get_key(client, account_id), time_ms, visitor_id)
        for account_id, visitors in visitors_by_account.items()
        for visitor_id, time_ms in visitors.items()
    ]
    client.execute_stages(commands)


def read_visitor_ids(client: RedisClient, account_ids: Sequence[str]) -> list[list[str]]:
    replies = client.execute_stages([("ZRANGE", _get_key(client, account_id), 0, -1) for account_id in account_ids])
    return [[visitor_id.decode() for visitor_id in reply] for reply in replies]


def count_visitors(client: RedisClient, since_ms_by_account: Mapping[str, int]) -> dict[str, int]:
    """Return, by account, the number of ids that were merged into it at or after its time in the argument."""
    commands = [
        ("ZCOUNT", _get_key(client, account_id), since_ms, "+inf")
        for account_id, since_ms in since_ms_by_account.items()
    ]
    return dict(zip(since_ms_by_account, client.execute_stages(commands), strict=True))


def select_indexed_pairs(client: RedisClient, pairs: Sequence[tuple[str, str]]) -> set[tuple[str, str]]:
    """Return those of the (account id, visitor id) `pairs` that are in the index."""
    commands = [("ZSCORE", _get_key(client, account_id), visitor_id) for account_id, visitor_id in pairs]
    return {pair for pair, score in zip(pairs, client.execute_stages(commands), strict=True) if score is not None}


def delete_indexes(client: RedisClient, account_ids: Sequence[str]) -> None:
    client.delete_many([_get_key(client, account_id) for account_id in account_ids])


def _get_key(client: RedisClient, account_id: str) -> str:
    return f"{client.prefix}:private:{{user:{account_id}}}#v"
