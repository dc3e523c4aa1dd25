"""Re-ranks, ahead of the scans, the recent users with the highest affinity for a trending item.

The scans reach every user eventually, so the queue need not be persistent. Only the worker that
writes the item lists runs this task, since every worker would select the same users.
"""

from operator import itemgetter

from warmstart.schemas.settings import Settings
from warmstart.store.users.user_scans import ScanProgress
from warmstart.worker import metrics
from warmstart.worker.lists.user_lists import UserListWriter
from warmstart.worker.maintenance.heartbeat import HeartbeatJob
from warmstart.worker.refresh.user_scanner import PAGE_SIZE
from warmstart.worker.scheduler import Priority, WorkKind, WorkRequest
from warmstart.worker.snapshot.holder import SnapshotHolder
from warmstart.worker.snapshot.live_signals import LiveSignals
from warmstart.worker.snapshot.snapshot import Snapshot

_MAX_QUEUED_USERS = 20_000  # about 15 s of the default budget


class TrendingRefreshTask:
    def __init__(
        self, settings: Settings, holder: SnapshotHolder, live_signals: LiveSignals, heartbeat: HeartbeatJob
    ) -> None:
        self._list_writer = UserListWriter(metrics.create_redis_client(settings), holder)
        self._live_signals = live_signals
        self._heartbeat = heartbeat
        self._affinity_by_user: dict[str, float] = {}  # in ascending order of affinity

    def get_requests(self, snapshot: Snapshot, progress: ScanProgress) -> list[WorkRequest]:
        tracker = self._live_signals.get_tracker(snapshot)
        if self._heartbeat.term is None:
            tracker.trending_rows.clear()
            self._affinity_by_user.clear()
        is_current = snapshot.signals_version >= tracker.signals_version and not snapshot.is_stale(progress.state)
        return (
            [WorkRequest(WorkKind.FITTING_USERS, Priority.BUDGETED)]
            if is_current and (tracker.trending_rows or self._affinity_by_user)
            else []
        )

    def run_step(self, request: WorkRequest, snapshot: Snapshot, progress: ScanProgress) -> float:
        tracker = self._live_signals.get_tracker(snapshot)
        if tracker.trending_rows:
            candidates = self._affinity_by_user | tracker.pop_high_affinity_users(snapshot.ranker, _MAX_QUEUED_USERS)
            self._affinity_by_user = dict(sorted(candidates.items(), key=itemgetter(1))[-_MAX_QUEUED_USERS:])
        else:
            self._list_writer.rewrite_lists(
                [self._affinity_by_user.popitem()[0] for _ in range(min(PAGE_SIZE, len(self._affinity_by_user)))]
            )
        return 0
