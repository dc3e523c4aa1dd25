"""Unregisters a domain or list once its keys are deleted. Each registered name costs a DEL per user write."""

from collections.abc import Collection

from warmstart.schemas.settings import Settings
from warmstart.store.coordination import shared_state
from warmstart.store.users import user_scans
from warmstart.worker import metrics
from warmstart.worker.background import BackgroundJob
from warmstart.worker.snapshot.holder import SnapshotHolder

_INTERVAL_SECONDS = 1


class DomainRetirementJob(BackgroundJob):
    def __init__(self, settings: Settings, holder: SnapshotHolder) -> None:
        super().__init__()
        self._holder = holder
        self._client = metrics.create_redis_client(settings)
        self._unused_since_version: dict[tuple[shared_state.NameSetField, str], int] = {}  # by (state field, name)

    def run_step(self) -> float:
        snapshot = self._holder.snapshot
        state = shared_state.read_state(self._client)
        names_in_use: dict[shared_state.NameSetField, Collection[str]] = {
            "domains": snapshot.served_domains,
            "user_lists": snapshot.stored_rules,
            "popular_lists": snapshot.rules,
        }
        self._unused_since_version = {
            (field, name): self._unused_since_version.get((field, name), state.catalogue_version)
            for field, names in names_in_use.items()
            for name in getattr(state, field)
            if name not in names and snapshot.is_active(state)
        }
        for (field, name), version in self._unused_since_version.items():
            if snapshot.catalogue_version >= version and user_scans.has_reached_version(
                self._client, version, removals_only=False
            ):
                shared_state.remove_name(self._client, field, name)
        return _INTERVAL_SECONDS
