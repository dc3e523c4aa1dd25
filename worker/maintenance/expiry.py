"""Deletes histories older than `history_days` or `visitor_days`, expired impressions and tombstones."""

from warmstart.schemas.settings import Settings
from warmstart.schemas.times import DAY_MS, get_current_time_ms
from warmstart.store.coordination import shared_state
from warmstart.store.impressions import impression_store
from warmstart.store.users import tombstones, user_store
from warmstart.worker import metrics
from warmstart.worker.background import BackgroundJob
from warmstart.worker.kafka.changelog import Changelog
from warmstart.worker.recovery.identity_records import IdentityRecords
from warmstart.worker.snapshot.holder import SnapshotHolder

_PAGE_SIZE = 400
_IDLE_INTERVAL_SECONDS = 2
_BUSY_INTERVAL_SECONDS = 0.02


class ExpiryJob(BackgroundJob):
    """Runs in its own thread, because it must continue while a full Redis blocks the other jobs."""

    def __init__(self, settings: Settings, holder: SnapshotHolder, changelog: Changelog, tombstone_ttl_ms: int) -> None:
        super().__init__()
        self._settings = settings
        self._holder = holder
        self._tombstone_ttl_ms = tombstone_ttl_ms
        self._client = metrics.create_redis_client(settings)
        self._list_writer = IdentityRecords(self._client, holder, changelog).user_lists

    def run_step(self) -> float:
        if not self._holder.snapshot.is_active(shared_state.read_state(self._client)):
            return _IDLE_INTERVAL_SECONDS
        with self._client.bypass_maxmemory():
            processed_count = self._expire_histories() + self._expire_visitors()
            processed_count += impression_store.expire_impressions(self._client, self._settings.impression_retention_ms)
            processed_count += tombstones.expire_tombstones(
                self._client, get_current_time_ms() - self._tombstone_ttl_ms, _PAGE_SIZE
            )
        return (
            _IDLE_INTERVAL_SECONDS if processed_count < _PAGE_SIZE // user_store.SHARD_COUNT else _BUSY_INTERVAL_SECONDS
        )

    def _expire_visitors(self) -> int:
        if self._settings.visitor_days is None:
            return 0
        cutoff_ms = get_current_time_ms() - round(self._settings.visitor_days * DAY_MS)
        user_ids, cursors = user_store.get_next_inactive_users(
            self._client, cutoff_ms, _PAGE_SIZE // user_store.SHARD_COUNT
        )
        self._list_writer.expire_users(user_ids, cutoff_ms + 1, only_one_view=True)
        user_store.save_inactive_cursors(self._client, cursors)
        return len(user_ids)

    def _expire_histories(self) -> int:
        if self._settings.history_days is None:
            return 0
        cutoff_ms = get_current_time_ms() - round(self._settings.history_days * DAY_MS)
        user_ids = user_store.get_inactive_users(self._client, cutoff_ms, _PAGE_SIZE // user_store.SHARD_COUNT)
        self._list_writer.expire_users(user_ids, cutoff_ms)
        return len(user_ids)
