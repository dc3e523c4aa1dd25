"""Checks once a second that Redis is writable, and whether this worker may write user and item lists."""

import logging
from collections.abc import Callable

from warmstart.common.errors import Unavailable
from warmstart.schemas.settings import Settings
from warmstart.store.coordination import shared_state
from warmstart.store.coordination.fleet import ConfigurationMismatch
from warmstart.worker import metrics
from warmstart.worker.background import BackgroundJob
from warmstart.worker.snapshot.holder import SnapshotHolder
from warmstart.worker.snapshot.membership import FleetMembership
from warmstart.worker.snapshot.model_watcher import ModelWatcher

_INTERVAL_SECONDS = 1
log = logging.getLogger(__name__)


class HeartbeatJob(BackgroundJob):
    """Renews this worker's leases. `term` is set while it is the elected writer of item lists."""

    def __init__(
        self, settings: Settings, holder: SnapshotHolder, model_watcher: ModelWatcher, membership: FleetMembership
    ) -> None:
        super().__init__()
        self.term: str | None = None
        self.mismatch: ConfigurationMismatch | None = None  # if set, this worker must write no list
        self._term_listeners: list[Callable[[], None]] = []
        self._model_watcher = model_watcher
        self._membership = membership
        self._holder = holder
        self._client = metrics.create_redis_client(settings)
        self._has_response = False
        self._has_resigned = False

    def add_term_listener(self, listener: Callable[[], None]) -> None:
        """Call `listener` on this job's thread whenever `term` changes."""
        self._term_listeners.append(listener)

    def can_write_lists(self) -> bool:
        return self._has_response and self.mismatch is None

    def run_step(self) -> float:
        if self._has_resigned:
            return _INTERVAL_SECONDS
        previous_term = self.term
        snapshot = self._holder.snapshot
        model = snapshot.catalogue.model
        shared_state.initialise_state(self._client)
        response = self._membership.send_heartbeat(
            self._client, model, shared_state.read_state(self._client).redis_generation, snapshot.served_domains
        )
        self.term = response if isinstance(response, str) else None
        if self.term != previous_term:
            if self.term:
                log.info("This worker is the leader for term %s, and writes the item and popular lists.", self.term)
            else:
                log.info("This worker is no longer the leader, and stops writing the item and popular lists.")
            for listener in self._term_listeners:
                listener()
        # A worker that is loading the next model keeps writing, and those lists are marked stale.
        if not (self._model_watcher.is_model_swap_pending() or self._holder.snapshot.catalogue.model is not model):
            self.mismatch = response if isinstance(response, ConfigurationMismatch) else None
            self._has_response = True
        for subject in ("model", "settings"):
            metrics.configuration_mismatch.labels(subject).set(
                self.mismatch is not None and self.mismatch.component == subject
            )
        if self.mismatch:
            description = self._membership.describe_mismatch(self.mismatch, model)
            raise Unavailable(f"{description} Until that is resolved, this worker writes no list.")
        return _INTERVAL_SECONDS

    def release_leadership(self) -> None:
        """Give up the role of item list writer, so that another worker need not wait for the lease to expire."""
        self._has_resigned = True
        self.term = None
        shared_state.release_writer_lease(self._client, self._membership.worker_id)
