"""Streamed item records in Redis, from which every worker updates its catalogue.

catalogue  id -> its `ItemRecord` as JSON
changes    id, scored by the catalogue version of its last change
deleted    the ids whose record only says that the item is deleted; they do not count toward `max_items`
vectors    id -> an 8-byte digest of its text and the encoder, then its sentence vector in float16
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from warmstart.schemas.events import Item, ItemChange
from warmstart.schemas.times import get_current_time_ms
from warmstart.store.catalogue import item_records
from warmstart.store.catalogue.item_records import ItemRecord
from warmstart.store.coordination import shared_state
from warmstart.store.coordination.shared_state import LUA_PRELUDE, LUA_REQUIRE_STATE, SharedState
from warmstart.store.redis.client import RedisClient, build_script_command, split_command

_PAGE_SIZE = 1000

_READ_SCRIPT = """
local state = redis.call('HMGET', KEYS[1], unpack(ARGV, 2, ARGV[1] + 1))
local live_count = redis.call('HLEN', KEYS[2]) - redis.call('SCARD', KEYS[5])
return {state, live_count, redis.call('HMGET', KEYS[2], unpack(ARGV, ARGV[1] + 2))}
"""

_WRITE_SCRIPT = f"""{LUA_PRELUDE}{LUA_REQUIRE_STATE}
local conflicts = {{}}
for n = 2, #ARGV, 6 do
  local id, old, new, effect, domain, is_deleted = unpack(ARGV, n, n + 5)
  if get('incarnation') ~= ARGV[1] or (redis.call('HGET', KEYS[2], id) or '') ~= old then
    conflicts[#conflicts + 1] = id
  else
    redis.call('HSET', KEYS[2], id, new)
    redis.call(is_deleted == '1' and 'SADD' or 'SREM', KEYS[5], id)
    if domain ~= '' then add_domain(domain) end
    if effect ~= '' then
      local version = advance_version()
      redis.call('ZADD', KEYS[3], version, id)
      if effect ~= 'changes' then set('removal', version) end
      if effect == 'deletes' then redis.call('HDEL', KEYS[4], id) end
    end
  end
end
return conflicts
"""

_INDEX_DELETED_SCRIPT = """
for n = 1, #ARGV, 2 do
  if redis.call('HGET', KEYS[2], ARGV[n]) == ARGV[n + 1] then redis.call('SADD', KEYS[5], ARGV[n]) end
end
"""

_READ_CHANGES_SCRIPT = f"""
local members = redis.call('ZRANGEBYSCORE', KEYS[3], '(' .. ARGV[1], '+inf', 'WITHSCORES', 'LIMIT', 0, {_PAGE_SIZE})
local ids, versions = {{}}, {{}}
for n = 1, #members / 2 do ids[n], versions[n] = members[2 * n - 1], tonumber(members[2 * n]) end
local state = redis.call('HMGET', KEYS[1], unpack(ARGV, 2))
if #ids == 0 then return {{state, ids, ids}} end
return {{state, versions, redis.call('HMGET', KEYS[2], unpack(ids))}}
"""


class RecordEdit(NamedTuple):
    """A pending compare-and-set of one item's record."""

    item_id: str
    old_value: bytes  # empty if there was no record
    new_value: bytes
    before: ItemChange
    after: ItemChange
    domain: str

    def get_effect(self) -> str:
        """Return the effect on lists: "" (none), "changes", "removes" (becomes ineligible) or "deletes"."""
        if item_records.encode_record(self.before) == item_records.encode_record(self.after):
            return ""
        if self.after.deleted and not self.before.deleted:
            return "deletes"
        empty_item = Item(self.item_id, "")
        previous_eligible_ms = max(self.before.get_eligible_from_ms(empty_item), get_current_time_ms())
        return "removes" if self.after.get_eligible_from_ms(empty_item) > previous_eligible_ms else "changes"


class StoredRecords(NamedTuple):
    """The encoded records of some items, as read from Redis."""

    values: dict[str, bytes]  # by item id; empty if there is no record
    catalogue_size: int  # the number of records in the catalogue, without those of deleted items
    state: SharedState

    def get_record(self, item_id: str) -> ItemRecord:
        return item_records.decode_record(value) if (value := self.values[item_id]) else ItemRecord(item_id)

    def build_edits(self, records: Iterable[ItemRecord]) -> list[RecordEdit]:
        """Return an edit for each of `records` that differs from the stored record."""
        encoded = ((record, self.values[record.item_id], item_records.encode_record(record)) for record in records)
        return [
            RecordEdit(
                record.item_id,
                old_value,
                new_value,
                self.get_record(record.item_id).to_change(),
                record.to_change(),
                record.get_explicit_domain(),
            )
            for record, old_value, new_value in encoded
            if old_value != new_value
        ]


class ChangePage(NamedTuple):
    changes: list[ItemChange]
    catalogue_versions: list[int]
    state: SharedState  # on the last page, the changes read so far are exactly those of this state

    @property
    def is_last(self) -> bool:
        return len(self.changes) < _PAGE_SIZE


def read_records(client: RedisClient, item_ids: Sequence[str]) -> StoredRecords:
    """Read the records of `item_ids`, at most a few thousand, atomically with the shared state."""
    state_reply, catalogue_size, values = client.execute_script(
        _READ_SCRIPT, _get_script_keys(client), len(shared_state.HASH_FIELDS), *shared_state.HASH_FIELDS, *item_ids
    )
    return StoredRecords(
        {item_id: value or b"" for item_id, value in zip(item_ids, values, strict=True)},
        catalogue_size,
        shared_state.parse_state(state_reply),
    )


def write_edits(client: RedisClient, stored: StoredRecords, edits: Sequence[RecordEdit]) -> set[str]:
    """Apply each edit whose record is unchanged since it was read, and return the ids of the others.

    The edits must already be in the changelog.
    """
    command = build_script_command(_WRITE_SCRIPT, _get_script_keys(client), stored.state.redis_generation)
    rows = [
        (edit.item_id, edit.old_value, edit.new_value, edit.get_effect(), edit.domain, int(edit.after.deleted))
        for edit in edits
    ]
    replies = client.execute_stages(split_command(command, rows))
    return {item_id.decode() for conflicting_ids in replies for item_id in conflicting_ids}


def index_deleted_items(client: RedisClient) -> None:
    """Fill the set of deleted ids from the records, once. Formats 1 and 2 had no such set."""
    state_key = client.get_shared_key("state")
    if client.execute("HEXISTS", state_key, "deleted_indexed"):
        return
    command = build_script_command(_INDEX_DELETED_SCRIPT, _get_script_keys(client))
    with client.bypass_maxmemory():
        for page in client.scan_hash(client.get_shared_key("catalogue")):
            rows = [row for row in page.items() if item_records.decode_record(row[1]).is_deleted()]
            client.execute_stages(split_command(command, rows))
        client.execute("HSET", state_key, "deleted_indexed", 1)


def merge_records(client: RedisClient, records: Sequence[ItemRecord]) -> None:
    """Merge `records`, which must already be in the changelog, into Redis. Retries on conflict."""
    while records:
        stored = read_records(client, [record.item_id for record in records])
        merged_records = dict[str, ItemRecord]()
        for record in records:
            item_id = record.item_id
            merged_records[item_id] = item_records.merge_records(
                merged_records.get(item_id) or stored.get_record(item_id), record
            )
        conflicting_ids = write_edits(client, stored, stored.build_edits(merged_records.values()))
        records = [record for record in records if record.item_id in conflicting_ids]


def iter_encoded_records(client: RedisClient) -> Iterator[list[bytes]]:
    """Yield all encoded records, in pages."""
    return (list(page.values()) for page in client.scan_hash(client.get_shared_key("catalogue")))


def iter_changes(client: RedisClient, after_version: int = 0) -> Iterator[ChangePage]:
    """Yield pages of the changes since `after_version`, in order. An item that changes meanwhile repeats."""
    while True:
        state_reply, catalogue_versions, records = client.execute_script(
            _READ_CHANGES_SCRIPT, _get_script_keys(client), after_version, *shared_state.HASH_FIELDS
        )
        page = ChangePage(
            [item_records.decode_record(encoded_record).to_change() for encoded_record in records],
            catalogue_versions,
            shared_state.parse_state(state_reply),
        )
        yield page
        if page.is_last:
            return
        after_version = catalogue_versions[-1]


def read_item_changes(client: RedisClient, item_ids: Sequence[str]) -> list[ItemChange]:
    """Return the current `ItemChange` of each of `item_ids`."""
    pages = (
        read_records(client, item_ids[start : start + _PAGE_SIZE]) for start in range(0, len(item_ids), _PAGE_SIZE)
    )
    changes_by_id = {item_id: stored.get_record(item_id).to_change() for stored in pages for item_id in stored.values}
    return [changes_by_id[item_id] for item_id in item_ids]


def read_vectors(client: RedisClient, item_ids: Sequence[str]) -> list[bytes | None]:
    pages = [
        ("HMGET", client.get_shared_key("vectors"), *item_ids[start : start + _PAGE_SIZE])
        for start in range(0, len(item_ids), _PAGE_SIZE)
    ]
    return [value for page in pages for value in client.execute(*page)]


def write_vectors(client: RedisClient, vectors: Mapping[str, bytes]) -> None:
    client.execute_stages(
        [("HSET", client.get_shared_key("vectors"), item_id, vector) for item_id, vector in vectors.items()]
    )


def _get_script_keys(client: RedisClient) -> list[str]:
    return [client.get_shared_key(name) for name in ("state", "catalogue", "changes", "vectors", "deleted")]
