"""Tests the scheduler's priorities on a simulated clock."""

from collections import Counter

import pytest

from warmstart.worker.scheduler import DEADLINE_SECONDS, WEIGHTS, Priority, Scheduler, WorkKind, WorkRequest

# Seconds since the last event.
STREAM_ACTIVE = 0
STREAM_IDLE = 60
REMOVALS = WorkRequest(WorkKind.REMOVALS, Priority.IMMEDIATE)
ITEM_LISTS = WorkRequest(WorkKind.ITEM_LISTS, Priority.IMMEDIATE)
NEW_ITEM = WorkRequest(WorkKind.RECENT_USERS, Priority.BUDGETED)
REFRESH = WorkRequest(WorkKind.RECENT_USERS, Priority.ROUTINE)
SIGNALS = WorkRequest(WorkKind.SIGNALS, Priority.ROUTINE)
STEP_SECONDS = 0.01


class Simulation:
    def __init__(self, cpu_share=0.1):
        self.time = 1000.0
        self.loader_busy_seconds = 0
        self.scheduler = Scheduler(cpu_share, lambda: self.loader_busy_seconds, lambda: self.time)

    def run(self, seconds, *requests, idle_seconds=STREAM_ACTIVE, round_fraction=0.01):
        """Simulate `seconds`, and return the fraction of that time that each of `requests` ran.

        Each step completes `round_fraction` of a round.
        """
        cpu_shares = Counter()
        end_time = self.time + seconds
        while self.time < end_time:
            selected = self.scheduler.select_request(requests, idle_seconds)
            self.time += STEP_SECONDS if isinstance(selected, WorkRequest) else max(selected, 1e-6)
            if isinstance(selected, WorkRequest):
                self.scheduler.record_step(selected, STEP_SECONDS, round_fraction)
                cpu_shares[selected] += STEP_SECONDS / seconds
        return cpu_shares


def test_immediate_work_shares_cpu_by_weight_and_consumes_no_budget():
    simulation = Simulation()
    cpu_shares = simulation.run(20, REMOVALS, ITEM_LISTS, NEW_ITEM)
    total_weight = sum(WEIGHTS[work_request.kind] for work_request in cpu_shares)
    assert cpu_shares == pytest.approx(
        {work_request: WEIGHTS[work_request.kind] / total_weight for work_request in cpu_shares}, rel=0.02
    )
    assert len(cpu_shares) == 3
    assert simulation.run(2, NEW_ITEM)[NEW_ITEM] == pytest.approx(1, rel=0.02)


def test_previously_idle_work_does_not_starve_other_work():
    simulation = Simulation(cpu_share=1)
    simulation.run(100, NEW_ITEM)
    assert simulation.run(1, REMOVALS, NEW_ITEM)[NEW_ITEM] > 0.04


@pytest.mark.parametrize(("work_request", "idle_seconds"), [(NEW_ITEM, STREAM_ACTIVE), (REFRESH, STREAM_IDLE)])
def test_budgeted_work_bursts_then_is_limited_to_share_without_delaying_removals(work_request, idle_seconds):
    simulation = Simulation()
    assert simulation.run(3, work_request, idle_seconds=idle_seconds)[work_request] == pytest.approx(1, rel=0.02)
    simulation.run(1, work_request, idle_seconds=idle_seconds)
    assert simulation.run(100, work_request, idle_seconds=idle_seconds)[work_request] == pytest.approx(0.1, rel=0.02)
    assert simulation.scheduler.select_request([work_request, REMOVALS], idle_seconds) == REMOVALS


@pytest.mark.parametrize(
    ("round_cost", "expected"), [(0.1, 0.01), (5.4, 5.4 / DEADLINE_SECONDS[WorkKind.RECENT_USERS]), (100, 0.1)]
)
def test_routine_refresh_is_paced_by_deadline_within_share_while_events_arrive(round_cost, expected):
    assert Simulation().run(90, REFRESH, round_fraction=STEP_SECONDS / round_cost)[REFRESH] == pytest.approx(
        expected, rel=0.05
    )


def test_signals_are_not_starved_by_refresh_that_exceeds_share():
    cpu_shares = Simulation().run(90, REFRESH, SIGNALS, round_fraction=1e-4)
    assert sum(cpu_shares.values()) == pytest.approx(0.1, rel=0.05)
    assert cpu_shares[SIGNALS] == pytest.approx(4 * cpu_shares[REFRESH], rel=0.05)


def test_overload_limits_immediate_work_to_half_and_pauses_budgeted_work():
    simulation = Simulation()
    with simulation.scheduler.track_batch():
        simulation.time += 0.2
        assert simulation.run(10, REMOVALS, NEW_ITEM, REFRESH) == pytest.approx({REMOVALS: 0.5}, rel=0.02)
    with simulation.scheduler.track_batch():
        assert not simulation.run(0.05, NEW_ITEM)
    assert simulation.run(1, NEW_ITEM)[NEW_ITEM] > 0.8


def test_rating_batches_are_delayed_only_during_long_background_work():
    def measure_delay():
        with simulation.scheduler.track_batch():
            simulation.time += 0.005
        return simulation.scheduler.get_batch_delay_seconds()

    simulation = Simulation()
    uncontended_delay = measure_delay()
    simulation.run(1, REMOVALS)
    contended_delay = measure_delay()
    simulation.run(1)
    assert uncontended_delay == measure_delay() < contended_delay
    simulation.loader_busy_seconds = 1
    assert measure_delay() == pytest.approx(contended_delay)


def test_routine_work_does_not_delay_rating_batches():
    simulation = Simulation(cpu_share=1)
    simulation.run(1, REFRESH, idle_seconds=STREAM_IDLE)
    with simulation.scheduler.track_batch():
        simulation.time += 0.005
    assert simulation.scheduler.get_batch_delay_seconds() == 0


def test_routine_work_waits_for_cooldown_after_idling_and_after_overload():
    simulation = Simulation()
    simulation.run(1)
    assert not simulation.run(0.2, SIGNALS)
    assert simulation.run(0.5, SIGNALS)
    with simulation.scheduler.track_batch():
        simulation.time += 20
    assert not simulation.run(0.4, SIGNALS)
    assert simulation.run(0.5, SIGNALS)


def test_fetch_wait_scales_with_batch_duration_and_ignores_outliers():
    def measure_fetch_wait(*batch_durations):
        simulation = Simulation()
        for seconds in batch_durations * 100:
            with simulation.scheduler.track_batch():
                simulation.time += seconds
        return simulation.scheduler.get_fetch_wait_seconds()

    assert (
        measure_fetch_wait(0.002)
        == pytest.approx(2 * measure_fetch_wait(0.001))
        == pytest.approx(measure_fetch_wait(0.002, 0.002, 0.5))
    )
    assert measure_fetch_wait(1) == 0.03
