"""Writes, restores and dumps the changelog's erasure records."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from warmstart.store.history import history
from warmstart.store.history.identity import HistoryUpdate, Identity
from warmstart.store.redis.client import RedisClient
from warmstart.store.users import erasure_store, link_graph, user_store
from warmstart.store.users.erasure_store import Erasure
from warmstart.worker.kafka.changelog import Changelog
from warmstart.worker.lists.user_lists import UserListWriter


class ErasureRecords:
    kind = "erasure"

    def __init__(self, client: RedisClient, changelog: Changelog, user_lists: UserListWriter) -> None:
        self._client = client
        self._changelog = changelog
        self._user_lists = user_lists

    def write_erasures(self, erasures: Sequence[Erasure]) -> None:
        """Write `erasures` to the changelog and then to Redis. This changes no history."""
        if erasures:
            self._changelog.write_records(self.kind, list(map(erasure_store.encode_erasure, erasures)))
            erasure_store.add_erasures(self._client, erasures)

    def restore_records(self, values: Sequence[bytes]) -> None:
        restored = list(map(erasure_store.decode_erasure, values))
        erasure_store.add_erasures(self._client, restored)
        self.erase_histories([erasure for erasure in restored if erasure.user])

    def erase_histories(self, erasures: Sequence[Erasure]) -> None:
        """Apply those of `erasures` that their users' histories do not reflect, as when a tombstone has expired."""
        records = link_graph.read_identity_records(self._client, (erasure.user for erasure in erasures))
        updates = defaultdict(list)
        for erasure in erasures:
            record = records[erasure.user]
            cutoff_ms = erasure.cutoff + 1
            own_cutoff_ms = 0 if erasure.is_inherited else cutoff_ms
            if record.erasure_cutoff_ms < cutoff_ms or record.identity.own_erasure_cutoff_ms < own_cutoff_ms:
                identity = Identity(own_erasure_cutoff_ms=own_cutoff_ms)
                updates[erasure.user].append(HistoryUpdate(identity, cutoff_ms, propagates=True))
        if updates:
            with self._client.bypass_maxmemory():
                self._user_lists.apply_identity_updates(updates)

    def dump_records(self) -> Iterator[list[bytes]]:
        """Yield pages of encoded erasures, including those that only a user's history or a digest records."""
        dumped_ids = set[str]()
        for user_ids in user_store.iter_all_ids(self._client):
            prefixes = zip(user_ids, user_store.read_history_prefixes(self._client, user_ids), strict=True)
            erased_records = link_graph.read_identity_records(
                self._client,
                (user_id for user_id, prefix in prefixes if history.read_header(prefix)["erasure_cutoff_ms"]),
            )
            page = [
                erasure
                for user_erasures in erasure_store.read_erasures(self._client, erased_records).values()
                for erasure in user_erasures
            ]
            recorded = {(erasure.user, erasure.cutoff) for erasure in page if not erasure.is_inherited}
            erasure_times = (
                (user_id, record.identity.own_erasure_cutoff_ms - 1) for user_id, record in erased_records.items()
            )
            page += [
                Erasure(user_id, time_ms, time_ms)
                for user_id, time_ms in erasure_times
                if time_ms >= 0 and (user_id, time_ms) not in recorded
            ]
            dumped_ids.update(erased_records)
            yield list(map(erasure_store.encode_erasure, page))
        for page in erasure_store.iter_erasures_except(self._client, dumped_ids):
            yield list(map(erasure_store.encode_erasure, page))
