"""Writes, restores, dumps and migrates the changelog's item records.

A patched item is logged in two parts, which merge back into its record, so that a patch does not repeat its text.
"""

import hashlib
import logging
from collections.abc import Iterator, Sequence

import msgspec

from warmstart.store import migrations
from warmstart.store.catalogue import catalogue_store, item_records
from warmstart.store.catalogue.catalogue_store import RecordEdit
from warmstart.store.redis.client import RedisClient
from warmstart.worker.kafka.changelog import Changelog
from warmstart.worker.kafka.dead_letters import RecordTooLarge

# The keys of a record that change without the item's text.
_PATCH_KEYS = ("fields", "attributes", "blocked", "redated", "removals")
_decode_raw_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
log = logging.getLogger(__name__)


class ItemRecords:
    kind = "item"

    def __init__(self, client: RedisClient, changelog: Changelog) -> None:
        self._client = client
        self._changelog = changelog

    def log_edits(self, edits: Sequence[RecordEdit]) -> set[str]:
        """Write the parts that `edits` change. Return the ids of the items that are too large for the topic."""
        parts = [(edit.item_id, part) for edit in edits for part in _diff_parts(edit.new_value, edit.old_value)]
        return {parts[index][0] for index in self._changelog.write_records(self.kind, [part for _, part in parts])}

    def discard_superseded(self, edits: Sequence[RecordEdit]) -> None:
        """Write tombstones for the parts that `edits` have replaced. The edits must be in Redis."""
        self._changelog.write_tombstones(
            self.kind, [part for edit in edits for part in _diff_parts(edit.old_value, edit.new_value)]
        )

    def restore_records(self, values: Sequence[bytes]) -> None:
        catalogue_store.merge_records(self._client, list(map(item_records.decode_record, values)))

    def dump_records(self) -> Iterator[list[bytes]]:
        for values in catalogue_store.iter_encoded_records(self._client):
            yield [part for value in values for part in _split_record(value)]

    def migrate_records(self) -> None:
        """Convert items stored in an earlier format, and write them to the changelog and then to Redis."""
        catalogue_store.index_deleted_items(self._client)
        migrated_count = 0
        for records in migrations.iter_legacy_items(self._client):
            if self._changelog.write_records(self.kind, list(map(item_records.encode_record, records))):
                raise RecordTooLarge(self._changelog.topic_name)
            catalogue_store.merge_records(self._client, records)
            migrated_count += len(records)
        if migrated_count:
            log.info("Migrated %d items from an earlier storage format", migrated_count)


def _split_record(value: bytes) -> list[bytes]:
    """Return the encoded record `value` as changelog records: its full item, and any patches and blocks.

    The second names the digest of the first, so that no part recurs after its tombstone was written.
    """
    fields = _decode_raw_fields(value)
    if "item" not in fields or fields.keys().isdisjoint(_PATCH_KEYS):
        return [value]
    patches = {key: fields.pop(key) for key in _PATCH_KEYS if key in fields}
    base = msgspec.json.encode(fields)
    base_digest = hashlib.blake2b(base, digest_size=8).hexdigest()
    return [base, msgspec.json.encode({"item_id": fields["item_id"], "base": base_digest, **patches})]


def _diff_parts(value: bytes, other_value: bytes) -> list[bytes]:
    """Return the parts of the record `value` that are not parts of `other_value`. An empty value has none."""
    other_parts = _split_record(other_value) if other_value else []
    return [part for part in _split_record(value) if part not in other_parts] if value else []
