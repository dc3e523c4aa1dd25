"""Reads users' activity, and rebuilds this worker's live signals when it or the catalogue changes."""

from warmstart.schemas.settings import Settings
from warmstart.store.users.user_scans import ScanProgress
from warmstart.worker import metrics
from warmstart.worker.refresh.user_scanner import get_priority
from warmstart.worker.scheduler import Priority, WorkKind, WorkRequest
from warmstart.worker.snapshot.live_signals import LiveSignals
from warmstart.worker.snapshot.snapshot import Snapshot


class SignalUpdater:
    def __init__(self, settings: Settings, live_signals: LiveSignals) -> None:
        self._live_signals = live_signals
        self._client = metrics.create_redis_client(settings)

    def get_requests(self, snapshot: Snapshot, progress: ScanProgress) -> list[WorkRequest]:
        state = progress.state
        tracker = self._live_signals.get_tracker(snapshot)
        requests = []
        synced_state = tracker.synced_state
        if synced_state and tracker.signals_version < min(
            tracker.get_attainable_version(snapshot.catalogue_version), state.target_version
        ):
            priority = get_priority(
                tracker.signals_version, state if synced_state.version >= state.target_version else synced_state
            )
            if tracker.needs_immediate_rebuild:
                return [WorkRequest(WorkKind.SIGNALS, Priority.BUDGETED if priority == Priority.ROUTINE else priority)]
            requests.append(WorkRequest(WorkKind.SIGNALS, priority))
        if not synced_state or synced_state.version < state.target_version:
            requests.append(
                WorkRequest(
                    WorkKind.ACTIVITY, get_priority(max(tracker.signals_version, tracker.last_round_version), state)
                )
            )
        return requests

    def run_step(self, request: WorkRequest, snapshot: Snapshot, progress: ScanProgress) -> float:
        tracker = self._live_signals.get_tracker(snapshot)
        if request.kind == WorkKind.ACTIVITY:
            tracker.read_next_page(self._client, snapshot.ranker)
            return float(tracker.synced_state is not None)
        if ranker := tracker.build_signals(snapshot.ranker, snapshot.catalogue_version):
            self._live_signals.submit_signals(snapshot.row_mapping_id, ranker, tracker.signals_version)
        return 1
