"""The background thread that runs the refresh tasks, one step at a time, in the scheduler's order."""

import logging
import math
import time
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Protocol

from warmstart.schemas.settings import Settings
from warmstart.store.redis.client import RedisFull
from warmstart.store.users import user_scans
from warmstart.store.users.user_scans import ScanProgress
from warmstart.worker import metrics
from warmstart.worker.background import BackgroundJob
from warmstart.worker.refresh.scan_logging import ScanLogger
from warmstart.worker.scheduler import POLL_SECONDS, Scheduler, WorkKind, WorkRequest
from warmstart.worker.snapshot.holder import SnapshotHolder
from warmstart.worker.snapshot.snapshot import Snapshot

# This work takes removed items out of lists, and its memory is bounded by the catalogue's size.
_KINDS_BYPASSING_MAXMEMORY = {WorkKind.POPULAR_LISTS, WorkKind.REMOVALS, WorkKind.ITEM_LISTS, WorkKind.ITEM_REFRESH}
_REDIS_FULL_PAUSE_SECONDS = 2  # of the other kinds of work
log = logging.getLogger(__name__)


class RefreshTask(Protocol):
    def get_requests(self, snapshot: Snapshot, progress: ScanProgress) -> list[WorkRequest]:
        """Return the work that is pending. Performs no I/O."""

    def run_step(self, request: WorkRequest, snapshot: Snapshot, progress: ScanProgress) -> float:
        """Do a few milliseconds of work on `request`.

        Return the fraction of a round completed since the last non-zero return value.
        """


class Refresher(BackgroundJob):
    def __init__(
        self, settings: Settings, holder: SnapshotHolder, scheduler: Scheduler, tasks: Sequence[RefreshTask]
    ) -> None:
        super().__init__()
        self._holder = holder
        self._scheduler = scheduler
        self._tasks = tasks
        self._client = metrics.create_redis_client(settings)
        self._cpu_counters = {kind: metrics.background_cpu_seconds.labels(kind.name.lower()) for kind in WorkKind}
        self._outdated_since: dict[str, float] = {}  # monotonic time by kind of list; infinite while up to date
        self._scan_logger = ScanLogger()
        self._paused_until = 0.0  # monotonic time

    def get_list_ages(self) -> dict[str, float]:
        """Return, for each kind of list, the age in seconds of the oldest change that some list lacks."""
        return {
            kind: max(time.monotonic() - outdated_since, 0) for kind, outdated_since in self._outdated_since.items()
        }

    def run_step(self) -> float:
        started_at = time.thread_time()
        snapshot = self._holder.snapshot
        progress = user_scans.read_progress(self._client)
        self._update_list_ages(progress)
        self._scan_logger.log_transitions(progress)
        if not snapshot.is_active(progress.state):
            return POLL_SECONDS
        task_by_request = {request: task for task in self._tasks for request in task.get_requests(snapshot, progress)}
        is_paused = time.monotonic() < self._paused_until
        requests = [
            request for request in task_by_request if not is_paused or request.kind in _KINDS_BYPASSING_MAXMEMORY
        ]
        selected = self._scheduler.select_request(
            requests, idle_seconds=(progress.now_ms - progress.state.activity_version / 1000) / 1000
        )
        if not isinstance(selected, WorkRequest):
            return selected
        try:
            with self._client.bypass_maxmemory() if selected.kind in _KINDS_BYPASSING_MAXMEMORY else nullcontext():
                round_fraction = task_by_request[selected].run_step(selected, snapshot, progress)
        except RedisFull:
            self._paused_until = time.monotonic() + _REDIS_FULL_PAUSE_SECONDS
            raise
        self._scheduler.record_step(selected, cpu_seconds := time.thread_time() - started_at, round_fraction)
        self._cpu_counters[selected.kind].inc(cpu_seconds)
        log.debug(
            "Ran a %s step at %s priority in %.4f CPU seconds", selected.kind.name, selected.priority.name, cpu_seconds
        )
        return 0

    def _update_list_ages(self, progress: ScanProgress) -> None:
        """Record since when each kind of list has been outdated.

        A version is a timestamp, but after an idle period it overstates the age. So the result is never
        earlier than the moment at which the lists were first observed to be behind.
        """
        now = time.monotonic()
        outdated_since = {}
        for kind, version in progress.get_completed_versions().items():
            version_time = now - (progress.now_ms - version / 1000) / 1000
            first_behind_at = min(self._outdated_since.get(kind, now), now)
            outdated_since[kind] = (
                math.inf if version >= progress.state.target_version else max(version_time, first_behind_at)
            )
        self._outdated_since = outdated_since
