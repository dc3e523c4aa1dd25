"""Allocates CPU time among ratings, item lists, live signals and user scans. Policy only, with no I/O.

1. Ratings never wait for other work. While non-routine work runs, they are fetched in fewer and
   larger batches, which cost less.
2. Immediate work runs at once. While ratings are backlogged, it sleeps as long as it has run.
3. Budgeted work stays within `refresh_share` of a core, may accumulate 30 seconds of that budget,
   and pauses while ratings are backlogged.
4. Routine work is budgeted work that incoming events will invalidate again. It runs only as fast as
   its deadline requires. Once events stop, it is treated as budgeted work.

Runnable kinds of work share the CPU in proportion to their weights, so none starves.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import NamedTuple


class WorkKind(Enum):
    """Kinds of background work, in tie-breaking order. The lower-case names are metric labels."""

    POPULAR_LISTS = auto()
    REMOVALS = auto()
    ITEM_LISTS = auto()  # after a change to the catalogue
    ACTIVITY = auto()  # reading users' recent events
    SIGNALS = auto()
    FITTING_USERS = auto()  # users with a high affinity for a trending item
    STALE_USERS = auto()
    RECENT_USERS = auto()
    IDLE_USERS = auto()
    ITEM_REFRESH = auto()  # after a change to the signals


class Priority(Enum):
    IMMEDIATE = auto()
    BUDGETED = auto()
    ROUTINE = auto()


class WorkRequest(NamedTuple):
    kind: WorkKind
    priority: Priority


WEIGHTS = {
    WorkKind.POPULAR_LISTS: 64,
    WorkKind.REMOVALS: 64,
    WorkKind.ITEM_LISTS: 32,
    WorkKind.ACTIVITY: 32,
    WorkKind.SIGNALS: 16,
    WorkKind.FITTING_USERS: 16,
    WorkKind.STALE_USERS: 4,
    WorkKind.RECENT_USERS: 4,
    WorkKind.IDLE_USERS: 1,
    WorkKind.ITEM_REFRESH: 1,
}
# Target duration of one round of routine work. A trending item waits only for ACTIVITY.
DEADLINE_SECONDS = {WorkKind.ACTIVITY: 1, WorkKind.SIGNALS: 30, WorkKind.RECENT_USERS: 120, WorkKind.IDLE_USERS: 600}
POLL_SECONDS = 0.25
ITEM_BATCH_INTERVAL_SECONDS = 0.2  # each batch of items costs every worker a snapshot, whatever its size
_BURST_SECONDS = 30
_ROUTINE_BURST_SECONDS = 3
_CATCH_UP_SECONDS = 0.5  # routine work makes up for a delay of at most this long
# Fraction of the CPU share that each kind of routine work may use to beat its deadline, as on a small site.
_IDLE_CPU_FRACTION = 0.1
_COOLDOWN_SECONDS = 0.5  # delays routine work after idling or overload, since a burst may invalidate it
_IDLE_THRESHOLD_SECONDS = 0.1  # time without events, at a share of 1; ten times as long at a share of 0.1
_OVERLOAD_THRESHOLD_SECONDS = 0.1  # a batch of ratings takes longer only if there is a backlog
_SHORT_STEP_SECONDS = 0.02  # shorter background work does not delay ratings
_CONTENDED_BATCH_INTERVAL_SECONDS = 0.02  # between batches of ratings while longer work runs
# A batch's overhead equals the cost of 50 events, so a fetch waits several batch durations for more.
_FETCH_WAIT_MULTIPLIER = 7
_MAX_FETCH_WAIT_SECONDS = 0.03


class CpuBudget:
    """A token bucket of CPU seconds. A step may overdraw it; the next then waits until `ready_at`."""

    def __init__(self, cpu_share: float, burst_seconds: float, now: float) -> None:
        self._cpu_share = cpu_share
        self._burst_seconds = burst_seconds
        self.ready_at = now - burst_seconds

    def consume_tokens(self, cpu_seconds: float, started_at: float) -> None:
        self.ready_at = max(self.ready_at, started_at - self._burst_seconds) + cpu_seconds / self._cpu_share


class Scheduler:
    """Selects the next step of background work and paces the batches of ratings."""

    def __init__(
        self,
        cpu_share: float,
        get_loader_busy_seconds: Callable[[], float],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`get_loader_busy_seconds` returns how long the snapshot loader's current step has been running.

        The loader is never throttled.
        """
        self._cpu_share = cpu_share
        self._get_loader_busy_seconds = get_loader_busy_seconds
        self._clock = clock
        self._budget = CpuBudget(cpu_share, _BURST_SECONDS, clock())
        self._routine_budget = CpuBudget(cpu_share, _ROUTINE_BURST_SECONDS, clock())
        self._routine_due_at = dict.fromkeys(WorkKind, -math.inf)
        self._virtual_runtime = dict.fromkeys(WorkKind, 0.0)  # CPU seconds divided by weight
        self._min_virtual_runtime = 0.0
        self._stream_idle_at = -math.inf
        self._cooldown_until = -math.inf
        self._overloaded_until = -math.inf
        self._throttled_until = -math.inf
        self._step_started_at = -math.inf
        self._batch_started_at = math.inf
        self._busy_since = math.inf
        self._last_batch_started_at = -math.inf
        self._batch_durations = deque([0.002], maxlen=64)

    @contextmanager
    def track_batch(self) -> Iterator[None]:
        """Time the processing of one batch of ratings, and detect overload from its duration."""
        self._batch_started_at = self._last_batch_started_at = self._clock()
        try:
            yield
        finally:
            now = self._clock()
            self._batch_started_at = math.inf
            self._batch_durations.append(duration_seconds := now - self._last_batch_started_at)
            self._overloaded_until = (
                now + _OVERLOAD_THRESHOLD_SECONDS if duration_seconds > _OVERLOAD_THRESHOLD_SECONDS else -math.inf
            )
            self._cooldown_until = max(self._cooldown_until, self._overloaded_until + _COOLDOWN_SECONDS)

    def get_fetch_wait_seconds(self) -> float:
        """Return how long the broker should accumulate events per fetch while events keep arriving."""
        uncontended_seconds = sorted(self._batch_durations)[len(self._batch_durations) // 8]
        return min(_FETCH_WAIT_MULTIPLIER * uncontended_seconds, _MAX_FETCH_WAIT_SECONDS)

    def get_batch_delay_seconds(self) -> float:
        """Return how long to wait before fetching the next batch of ratings."""
        now = self._clock()
        is_contended = max(now - self._busy_since, self._get_loader_busy_seconds()) > _SHORT_STEP_SECONDS
        return max(self._last_batch_started_at + _CONTENDED_BATCH_INTERVAL_SECONDS - now, 0) if is_contended else 0

    def select_request(self, requests: Iterable[WorkRequest], idle_seconds: float) -> WorkRequest | float:
        """Return the request to run one step of, or the seconds to sleep if none is runnable.

        `idle_seconds` is the time since any worker last applied an event.
        """
        now = self._clock()
        self._stream_idle_at = now - idle_seconds + _IDLE_THRESHOLD_SECONDS / self._cpu_share
        ready_at = {request: self._get_ready_time(request, now) for request in requests}
        if not ready_at:
            self._cooldown_until = now + _COOLDOWN_SECONDS
        if not (runnable := [request for request, ready_time in ready_at.items() if ready_time <= now]):
            self._busy_since = math.inf
            return min([POLL_SECONDS, *(ready_time - now for ready_time in ready_at.values())])
        for kind, _ in runnable:  # idle work accumulates no credit
            self._virtual_runtime[kind] = max(self._virtual_runtime[kind], self._min_virtual_runtime)
        selected = min(runnable, key=lambda request: (self._virtual_runtime[request.kind], request.kind.value))
        self._min_virtual_runtime = self._virtual_runtime[selected.kind]
        self._step_started_at = now
        self._busy_since = math.inf if selected.priority == Priority.ROUTINE else min(self._busy_since, now)
        return selected

    def record_step(self, request: WorkRequest, cpu_seconds: float, round_fraction: float) -> None:
        """Account for a step of `request` that used `cpu_seconds` and completed `round_fraction` of a round."""
        kind = request.kind
        started_at = self._step_started_at
        self._virtual_runtime[kind] += cpu_seconds / WEIGHTS[kind]
        self._throttled_until = self._clock() + cpu_seconds
        if request.priority != Priority.IMMEDIATE:
            self._budget.consume_tokens(cpu_seconds, started_at)
            if request.priority == Priority.ROUTINE and started_at < self._stream_idle_at:
                self._routine_budget.consume_tokens(cpu_seconds, started_at)
        allowed_seconds = DEADLINE_SECONDS[kind] * round_fraction if kind in DEADLINE_SECONDS else math.inf
        previous_due_at = min(max(self._routine_due_at[kind], started_at - _CATCH_UP_SECONDS), started_at)
        self._routine_due_at[kind] = previous_due_at + min(
            cpu_seconds / (self._cpu_share * _IDLE_CPU_FRACTION), allowed_seconds
        )

    def _get_ready_time(self, request: WorkRequest, now: float) -> float:
        """Return the earliest time at which `request` may run."""
        is_overloaded = (
            min(now, self._batch_started_at) < self._overloaded_until
            or now - self._batch_started_at > _OVERLOAD_THRESHOLD_SECONDS
        )
        if request.priority == Priority.IMMEDIATE:
            return self._throttled_until if is_overloaded else now
        ready_at = max(self._budget.ready_at, now + _OVERLOAD_THRESHOLD_SECONDS if is_overloaded else now)
        if request.priority == Priority.BUDGETED:
            return ready_at
        due_at = max(self._routine_due_at[request.kind], self._routine_budget.ready_at, self._cooldown_until)
        return max(ready_at, min(due_at, self._stream_idle_at))
