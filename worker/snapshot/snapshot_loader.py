"""Keeps this worker's snapshot up to date with the catalogue in Redis and the current model on disk."""

import logging
import time
from collections.abc import Callable

from warmstart.common.errors import UserError
from warmstart.ranking.model.model import Model
from warmstart.schemas.settings import Settings
from warmstart.schemas.times import get_current_time_ms
from warmstart.store.coordination import shared_state
from warmstart.store.coordination.shared_state import SharedState
from warmstart.worker import metrics
from warmstart.worker.background import BackgroundJob
from warmstart.worker.snapshot import named_lists
from warmstart.worker.snapshot.catalogue_follower import CatalogueFollower
from warmstart.worker.snapshot.holder import SnapshotHolder
from warmstart.worker.snapshot.live_signals import LiveSignals
from warmstart.worker.snapshot.membership import FleetMembership
from warmstart.worker.snapshot.model_watcher import ModelWatcher
from warmstart.worker.snapshot.snapshot import Snapshot

_POLL_SECONDS = 0.1
_MAX_DELETED_ROWS = 100_000  # a deleted streamed item keeps its row, of about 200 bytes, until a rebuild
log = logging.getLogger(__name__)


class SnapshotLoader(BackgroundJob):
    """The only thread that publishes snapshots: for a new model, catalogue changes and new live signals."""

    def __init__(
        self,
        settings: Settings,
        holder: SnapshotHolder,
        model_watcher: ModelWatcher,
        live_signals: LiveSignals,
        membership: FleetMembership,
        restore_catalogue: Callable[[], None],
        restore_erasures: Callable[[Snapshot], None],
    ) -> None:
        """`restore_catalogue` and `restore_erasures` write back to Redis any such records that it has lost."""
        super().__init__(holder.update_requested)
        self._settings = settings
        self._holder = holder
        self._model_watcher = model_watcher
        self._live_signals = live_signals
        self._membership = membership
        self._restore_erasures = restore_erasures
        self._client = metrics.create_redis_client(settings)
        self._follower = CatalogueFollower(settings, self._client, holder, restore_catalogue)
        self._last_unknown_names_message = ""

    def load_model(self, model: Model) -> None:
        """Build a snapshot of `model`, make it the fleet's active model if allowed, and switch to it.

        The previous snapshot keeps serving meanwhile. On the first load, raises `UserError` if the
        settings contain a misspelt name.
        """
        started_at = time.monotonic()
        log.debug("Building a snapshot of model %s", model.version)
        snapshot = self._follower.build_snapshot(model, None)
        if not self._holder.has_snapshot:
            self._reject_misspelt_names(snapshot)
        self._membership.send_heartbeat(self._client, model, snapshot.redis_generation, model.description.domains)
        # Activating a model advances the catalogue version, so catch up once more.
        self._publish_with_initial_signals(self._follower.build_snapshot(model, snapshot))
        self._model_watcher.record_loaded_model(model)
        item_count = self._holder.snapshot.catalogue.size
        elapsed_seconds = time.monotonic() - started_at
        log.info("Serving model %s. Its snapshot of %d items took %.1f s.", model.version, item_count, elapsed_seconds)

    def run_step(self) -> float:
        with self._client.bypass_maxmemory():  # a removal reaches the lists only through a new snapshot
            self._update_snapshot()
        return _POLL_SECONDS

    def _update_snapshot(self) -> None:
        self._model_watcher.swap_model_if_due(self._holder.snapshot.catalogue.model, self.load_model)
        snapshot = self._holder.snapshot
        state = self._follower.read_state()
        if self._holder.may_have_lost_data:
            self._rebuild_snapshot(snapshot.catalogue.model, "Redis may have lost data")
        elif _has_retired_domain(snapshot, state):
            self._rebuild_snapshot(snapshot.catalogue.model, "a domain was retired")
        elif _has_mostly_deleted_rows(snapshot):
            self._rebuild_snapshot(snapshot.catalogue.model, "most of its items were deleted")
        elif state.catalogue_version > snapshot.catalogue_version:
            updated_snapshot = self._follower.build_snapshot(snapshot.catalogue.model, snapshot)
            self._publish_snapshot(self._follower.report_list_impact(updated_snapshot, snapshot))
        elif snapshot.next_change_ms <= get_current_time_ms():
            shared_state.advance_clock(self._client, snapshot.next_change_ms)
        if snapshot_with_signals := self._live_signals.apply_pending_signals(self._holder.snapshot):
            self._publish_snapshot(snapshot_with_signals)

    def _rebuild_snapshot(self, model: Model, reason: str) -> None:
        """Publish a snapshot that is built from scratch. `reason` is for the log."""
        started_at = time.monotonic()
        log.debug("Rebuilding the snapshot, because %s", reason)
        self._publish_with_initial_signals(self._follower.build_snapshot(model, None))
        log.info("Rebuilt the snapshot in %.1f s, because %s.", time.monotonic() - started_at, reason)

    def _reject_misspelt_names(self, snapshot: Snapshot) -> None:
        for unknown_name in named_lists.find_unknown_names(self._settings, snapshot.filtering):
            if unknown_name.is_misspelt:
                raise UserError(unknown_name.message)

    def _publish_with_initial_signals(self, snapshot: Snapshot) -> None:
        """Publish the first snapshot of a row mapping."""
        if self._holder.may_have_lost_data:
            self._restore_erasures(snapshot)
        snapshot = self._follower.report_list_impact(snapshot, None)
        self._publish_snapshot(self._live_signals.build_initial_signals(self._client, snapshot))

    def _publish_snapshot(self, snapshot: Snapshot) -> None:
        unknown_names = named_lists.find_unknown_names(self._settings, snapshot.filtering)
        message = " ".join(unknown_name.message for unknown_name in unknown_names)
        if message and message != self._last_unknown_names_message:
            log.error("%s", message)
        self._last_unknown_names_message = message
        self._holder.publish(snapshot)
        log.debug(
            "Published a snapshot: catalogue version %d, signals version %d, %d items",
            snapshot.catalogue_version,
            snapshot.signals_version,
            snapshot.catalogue.size,
        )


def _has_mostly_deleted_rows(snapshot: Snapshot) -> bool:
    """Return whether a rebuild would drop at least half of the catalogue's rows, and more than `_MAX_DELETED_ROWS`."""
    catalogue = snapshot.catalogue
    max_count = max(_MAX_DELETED_ROWS, catalogue.size // 2)
    return len(catalogue.deleted) > max_count and int((catalogue.domain < 0).sum()) > max_count


def _has_retired_domain(snapshot: Snapshot, state: SharedState) -> bool:
    """Return whether the catalogue still has an empty domain that the fleet has retired.

    Such a domain keeps its index until a full rebuild, and every user is ranked for it needlessly.
    """
    catalogue = snapshot.catalogue
    retired_indices = (
        domain_index
        for domain_index, name in enumerate(catalogue.domains)
        if name not in (*snapshot.served_domains, *state.domains)
    )
    return any(domain_index not in catalogue.domain for domain_index in retired_indices)
