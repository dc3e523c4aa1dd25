"""Reads identities, and follows the links between them. Each walk takes one round trip per level for all its ids."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from warmstart.schemas import limits
from warmstart.schemas.times import NEVER
from warmstart.store.history import history
from warmstart.store.history.entries import HEADER_SIZE
from warmstart.store.history.history import EMPTY_HISTORY
from warmstart.store.history.identity import AccountLink, Identity, follow_account_links, list_erased_accounts
from warmstart.store.redis.client import RedisClient, build_script_command
from warmstart.store.users import user_store, visitor_index

# Read in addition to the `Identity`. This covers all entries of most visitors, and the newest entries of any user.
_PREFIX_BYTES = 2048

# Returns each value's length and its prefix.
_READ_PREFIXES_SCRIPT = f"""
local reply = {{}}
for n, key in ipairs(KEYS) do
  local value = redis.call('GETRANGE', key, '0', '{_PREFIX_BYTES}')
  local size = #value
  if size > {_PREFIX_BYTES} then
    local length, _, packed = struct.unpack('<I4I2I2', value, {HEADER_SIZE + 1})
    if packed % 1024 == 0 then value = redis.call('GETRANGE', key, 0, length + {_PREFIX_BYTES}) end
    size = redis.call('STRLEN', key)
  end
  reply[2 * n - 1], reply[2 * n] = size, value
end
return reply
"""


class IdentityRecord(NamedTuple):
    """One id's identity and the prefix of its history, as read from Redis."""

    user_id: str
    identity: Identity
    erasure_cutoff_ms: int
    value: bytes = b""  # truncated if large
    size_bytes: int = 0  # of the full value

    @staticmethod
    def from_value(user_id: str, value: bytes, size_bytes: int = 0) -> "IdentityRecord":
        return IdentityRecord(
            user_id,
            history.read_identity(value),
            int(history.read_header(value)["erasure_cutoff_ms"]),
            value,
            size_bytes,
        )

    @property
    def is_complete(self) -> bool:
        return len(self.value) >= self.size_bytes

    @property
    def link(self) -> AccountLink | None:
        return self.identity.get_active_link(self.erasure_cutoff_ms)


def read_identity_records(client: RedisClient, user_ids: Iterable[str]) -> dict[str, IdentityRecord]:
    """Return the record of each of `user_ids`, by id."""
    unique_ids = list(dict.fromkeys(user_ids))
    keys = user_store.get_history_keys(client, unique_ids)
    commands = [
        build_script_command(_READ_PREFIXES_SCRIPT, keys[group]) for group in client.split_into_groups(len(keys))
    ]
    flat_replies = [part for reply in (client.execute_stages(commands) if commands else ()) for part in reply]
    rows = zip(unique_ids, flat_replies[::2], flat_replies[1::2], strict=True)
    return {
        user_id: IdentityRecord.from_value(user_id, value or EMPTY_HISTORY, size_bytes)
        for user_id, size_bytes, value in rows
    }


class LinkGraph:
    """The records that have been read so far. Use a new graph after a write."""

    def __init__(self, client: RedisClient, records: Iterable[IdentityRecord] = ()) -> None:
        self._client = client
        self.records = {record.user_id: record for record in records}

    def load_records(self, user_ids: Iterable[str]) -> None:
        self.records |= read_identity_records(
            self._client, (user_id for user_id in user_ids if user_id not in self.records)
        )

    def read_identity(self, user_id: str) -> Identity:
        self.load_records([user_id])
        return self.records[user_id].identity

    def load_paths(self, user_ids: Iterable[str]) -> None:
        """Load `user_ids` and the accounts above them, as `get_path` and `get_owner_id` require."""
        frontier = set(user_ids)
        visited = set[str]()
        for _ in range(limits.MAX_MERGE_DEPTH + 1):
            self.load_records(frontier)
            visited |= frontier
            frontier = {link.account_id for user_id in frontier if (link := self.records[user_id].link)} - visited

    def get_path(self, user_id: str) -> list[str]:
        """Return `user_id` and the accounts above it, nearest first, up to MAX_MERGE_DEPTH merges away."""
        path = [user_id]
        while len(path) <= limits.MAX_MERGE_DEPTH and (link := self.records[path[-1]].link):
            if link.account_id in path:
                break
            path.append(link.account_id)
        return path

    def get_owner_id(self, user_id: str) -> str:
        """Return the id that owns the lists of `user_id`, which is `user_id` itself unless it was merged."""
        return follow_account_links(user_id, lambda linked_id: self.records[linked_id].link)

    def read_visitor_ids(self, account_ids: Iterable[str]) -> dict[str, list[str]]:
        """Return and load the ids that were ever merged into each of the loaded `account_ids`."""
        account_ids = [account_id for account_id in account_ids if self.records[account_id].identity.has_visitors]
        if not account_ids:
            return {}
        indexed_ids = zip(account_ids, visitor_index.read_visitor_ids(self._client, account_ids), strict=True)
        visitor_ids = {
            account_id: sorted({*ids, *self.records[account_id].identity.visitors}) for account_id, ids in indexed_ids
        }
        self.load_records(visitor_id for ids in visitor_ids.values() for visitor_id in ids)
        return visitor_ids

    def iter_visitor_levels(self, max_depths: Mapping[str, float]) -> Iterator[dict[str, str]]:
        """Yield the current visitors below the loaded ids of `max_depths`, each down to its depth, level by level.

        A level maps each visitor's id to the id in `max_depths` that it was reached from.
        """
        origins = {user_id: user_id for user_id in max_depths}
        depth = 0
        while origins := {user_id: origin for user_id, origin in origins.items() if depth < max_depths[origin]}:
            depth += 1
            origins = {
                visitor_id: origins[account_id]
                for account_id, visitor_ids in self.read_visitor_ids(origins).items()
                for visitor_id in visitor_ids
                if visitor_id not in max_depths
                and (link := self.records[visitor_id].link)
                and link.account_id == account_id
            }
            yield origins


def resolve_owner_ids(client: RedisClient, user_ids: Sequence[str]) -> list[str]:
    """Return, for each of `user_ids`, the id that owns its lists."""
    graph = LinkGraph(client)
    graph.load_paths(user_ids)
    return list(map(graph.get_owner_id, user_ids))


def list_visitors_by_depth(client: RedisClient, accounts: Sequence[IdentityRecord]) -> list[list[str]]:
    """Return the ids of all current visitors of `accounts`, in one list for each depth."""
    max_depths = {account.user_id: math.inf for account in accounts}
    return list(map(list, LinkGraph(client, accounts).iter_visitor_levels(max_depths)))


def find_erasure_targets(client: RedisClient, user_id: str, erasure_cutoff_ms: int = NEVER) -> list[str]:
    """Return every id that an erasure of `user_id` up to `erasure_cutoff_ms` reaches, starting with `user_id`."""
    graph = LinkGraph(client)
    targets = dict.fromkeys(list_erased_accounts(user_id, erasure_cutoff_ms, graph.read_identity))
    frontier = dict(targets)
    while frontier := {
        visitor_id: None
        for account_id, visitor_ids in graph.read_visitor_ids(frontier).items()
        for visitor_id in visitor_ids
        if visitor_id not in targets
        and graph.records[visitor_id].identity.shares_erasure(account_id, erasure_cutoff_ms)
    }:
        targets |= frontier
    return list(targets)
