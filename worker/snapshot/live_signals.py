"""Passes live signals between the loader's thread, which publishes snapshots, and the refresher's thread."""

from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from warmstart.ranking.ranker import Ranker
from warmstart.store.redis.client import RedisClient
from warmstart.worker.snapshot.activity import ActivityTracker
from warmstart.worker.snapshot.holder import SnapshotHolder
from warmstart.worker.snapshot.snapshot import RowMappingId, Snapshot


class _SignalsUpdate(NamedTuple):
    """New live signals that are waiting to be applied to the snapshot."""

    row_mapping_id: RowMappingId
    ranker: Ranker  # may be based on an earlier catalogue version
    signals_version: int


class LiveSignals:
    """Owns one `ActivityTracker` per row mapping, for as long as any snapshot has that mapping.

    The loader uses a tracker until it publishes the first snapshot of the mapping. After that, only the refresher does.
    """

    def __init__(self, holder: SnapshotHolder) -> None:
        self._holder = holder
        self._trackers: WeakKeyDictionary[RowMappingId, ActivityTracker] = WeakKeyDictionary()
        self._pending_update: _SignalsUpdate | None = None

    def build_initial_signals(self, client: RedisClient, snapshot: Snapshot) -> Snapshot:
        """Return `snapshot`, which must have a new row mapping, with signals built from all recent activity."""
        tracker = ActivityTracker(snapshot.learned_until, snapshot.settings)
        while not (
            tracker.synced_state and (ranker := tracker.build_signals(snapshot.ranker, snapshot.catalogue_version))
        ):
            tracker.read_next_page(client, snapshot.ranker)
        self._trackers[snapshot.row_mapping_id] = tracker
        self._pending_update = None
        return replace(snapshot, ranker=ranker, signals_version=tracker.signals_version)

    def get_tracker(self, snapshot: Snapshot) -> ActivityTracker:
        """Return the tracker for the row mapping of `snapshot`, which must have been published."""
        return self._trackers[snapshot.row_mapping_id]

    def submit_signals(self, row_mapping_id: RowMappingId, ranker: Ranker, signals_version: int) -> None:
        """Queue the live signals of `ranker` for the snapshots that have this `row_mapping_id`."""
        self._pending_update = _SignalsUpdate(row_mapping_id, ranker, signals_version)
        self._holder.update_requested.set()

    def apply_pending_signals(self, snapshot: Snapshot) -> Snapshot | None:
        """Return `snapshot` with the queued signals, or None unless they are newer and of its row mapping."""
        update = self._pending_update
        if not update or update.row_mapping_id is not snapshot.row_mapping_id:
            return None
        if update.signals_version <= snapshot.signals_version:
            return None
        has_same_catalogue = update.ranker.catalogue is snapshot.catalogue
        ranker = update.ranker if has_same_catalogue else snapshot.ranker.with_signals_from(update.ranker)
        return replace(snapshot, ranker=ranker, signals_version=update.signals_version)
