"""Keeps profiles and merges in the changelog, because the ratings topic drops them after its retention."""

from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import astuple

from warmstart.store.history.entries import read_first_section
from warmstart.store.history.identity import Identity, IdentityUpdate, group_updates_by_user, split_into_updates
from warmstart.store.redis.client import RedisClient
from warmstart.store.users import link_graph, user_store, visitor_index
from warmstart.store.users.link_graph import IdentityRecord
from warmstart.worker.kafka.changelog import Changelog
from warmstart.worker.kafka.dead_letters import RecordTooLarge
from warmstart.worker.lists.user_lists import UserListWriter
from warmstart.worker.snapshot.holder import SnapshotHolder

_decode_update = msgspec.json.Decoder(IdentityUpdate).decode


class IdentityRecords:
    kind = "person"

    def __init__(self, client: RedisClient, snapshot_holder: SnapshotHolder, changelog: Changelog) -> None:
        self._client = client
        self._changelog = changelog
        self.user_lists = UserListWriter(client, snapshot_holder, self._write_tombstones)
        """Events, erasures and expiry must use this writer, which tombstones superseded changelog records."""

    def apply_updates(self, updates: Sequence[IdentityUpdate]) -> None:
        """Write those `updates` that change the stored state to the changelog, then apply all to Redis."""
        records = link_graph.read_identity_records(self._client, (update.user_id for update in updates))
        new_values = [
            _encode_update(update)
            for update in updates
            if update.would_change(records[update.user_id].identity, records[update.user_id].erasure_cutoff_ms)
        ]
        if new_values and self._changelog.write_records(self.kind, new_values):
            raise RecordTooLarge(self._changelog.topic_name)
        self.user_lists.apply_identity_updates(group_updates_by_user(updates))

    def restore_records(self, values: Sequence[bytes]) -> None:
        updates = list(map(_decode_update, values))
        records = link_graph.read_identity_records(
            self._client, (user_id for update in updates for user_id in (update.user_id, *update.identity.accounts))
        )
        links = [(account_id, update.user_id) for update in updates for account_id in update.identity.accounts]
        indexed_links = visitor_index.select_indexed_pairs(self._client, links)
        unapplied = [update for update in updates if not _is_applied(update, records, indexed_links)]
        self.user_lists.apply_identity_updates(group_updates_by_user(unapplied))

    def dump_records(self) -> Iterator[list[bytes]]:
        for user_ids in user_store.iter_all_ids(self._client):
            prefixes = zip(user_ids, user_store.read_history_prefixes(self._client, user_ids), strict=True)
            records = link_graph.read_identity_records(
                self._client, (user_id for user_id, prefix in prefixes if read_first_section(prefix) is not None)
            )
            yield [
                _encode_update(update)
                for user_id, record in records.items()
                for update in split_into_updates(user_id, record.identity)
            ]

    def _write_tombstones(self, superseded: Sequence[IdentityUpdate]) -> None:
        self._changelog.write_tombstones(self.kind, list(map(_encode_update, superseded)))


def _encode_update(update: IdentityUpdate) -> bytes:
    """Encode `update` without the later fields that it does not need, because a record's key is its digest."""
    field_count = Identity.__struct_fields__.index("unmerges") + bool(update.identity.unmerges)
    return msgspec.json.encode((update.user_id, astuple(update.identity)[:field_count]))


def _is_applied(
    update: IdentityUpdate, records: dict[str, IdentityRecord], indexed_links: set[tuple[str, str]]
) -> bool:
    """Return whether `update` is stored at both ends of its link, and affects no further id.

    A Redis Cluster may have lost one end, and a crash may have interrupted the propagation of an erasure
    or of a visitor's departure.
    """
    record = records[update.user_id]
    if update.identity.unmerges or not update.is_contained_in(record.identity):
        return False
    return all(
        (account_id, update.user_id) in indexed_links
        and len(record.identity.accounts) == 1
        and not record.erasure_cutoff_ms
        and not records[account_id].erasure_cutoff_ms
        for account_id in update.identity.accounts
    )
