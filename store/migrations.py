"""Migration of the data that earlier storage formats left in Redis."""

from collections.abc import Iterator
from itertools import islice

import msgspec

from warmstart.schemas.events import Item
from warmstart.store.catalogue.item_records import IN_MODEL, EventStamp, ItemRecord, StampedValue
from warmstart.store.history.entries import HistoryStatus, get_history_status
from warmstart.store.redis.client import RedisClient, build_script_command
from warmstart.store.users import user_store

_STAMP_LENGTH = 46  # hexadecimal digits at the start of a format 1 value
_decode_item = msgspec.json.Decoder(Item).decode

_RENAME_SCRIPT = "if redis.call('EXISTS', KEYS[1]) == 1 then redis.call('RENAME', KEYS[1], KEYS[2]) end"


def iter_legacy_items(client: RedisClient) -> Iterator[list[ItemRecord]]:
    """Yield pages of records from format 1's `items` and `blocks`. Each is deleted when the next is requested."""
    for name, convert in (("items", _parse_item), ("blocks", _parse_block)):
        for page in client.scan_hash(client.get_shared_key(name)):
            yield [convert(item_id.decode(), value) for item_id, value in page.items()]
            client.execute("HDEL", client.get_shared_key(name), *page)
    if client.execute("HEXISTS", client.get_shared_key("state"), "upgrade_at"):
        upgrade_histories(client)
        client.execute("HDEL", client.get_shared_key("state"), "upgrade_at")


def upgrade_histories(client: RedisClient) -> None:
    """Move format 1 histories out of readers' key patterns, and remove tombstones' TTLs. Idempotent."""
    key_prefix = f"{client.prefix}:{{user:"
    key_suffix = "}#h"
    scanned_keys = (key.decode() for key in client.scan_keys(f"{key_prefix}*{key_suffix}"))
    while keys := list(islice(scanned_keys, 2000)):
        user_ids = [key[len(key_prefix) : -len(key_suffix)] for key in keys]
        moves = zip(keys, user_store.get_history_keys(client, user_ids), strict=True)
        client.execute_stages(
            [
                build_script_command(_RENAME_SCRIPT, [old_key, new_key])
                for old_key, new_key in moves
                if old_key != new_key
            ]
        )
        prefixes = zip(user_ids, user_store.read_history_prefixes(client, user_ids), strict=True)
        tombstones = {
            user_id: prefix for user_id, prefix in prefixes if get_history_status(prefix) == HistoryStatus.TOMBSTONE
        }
        user_store.register_tombstones(client, tombstones)
        client.execute_stages([("PERSIST", key) for key in user_store.get_history_keys(client, list(tombstones))])


def _parse_item(item_id: str, value: bytes) -> ItemRecord:
    """Parse a stamp, the arrival time ("-" if in the model), a space and the JSON (empty if deleted)."""
    stamp = _parse_stamp(value)
    arrival_text, _, item_json = value[_STAMP_LENGTH:].partition(b" ")
    arrived_at_ms = IN_MODEL if arrival_text == b"-" else int(arrival_text) if arrival_text else None
    if not item_json:
        return ItemRecord(item_id, stamp, arrived=arrived_at_ms)
    item = _decode_item(item_json)
    return ItemRecord(
        item_id,
        stamp,
        msgspec.structs.replace(item, domain=""),
        StampedValue(stamp, item.domain),
        arrived=arrived_at_ms,
    )


def _parse_block(item_id: str, value: bytes) -> ItemRecord:
    return ItemRecord(item_id, blocked=StampedValue(_parse_stamp(value), value.endswith(b"1")))


def _parse_stamp(value: bytes) -> EventStamp:
    return EventStamp(*(int(part, 16) for part in (value[:12], value[12:24], value[24:30], value[30:_STAMP_LENGTH])))
