"""Benchmarks that need no servers. They have fixed sizes, and their results do not depend on the machine."""

from collections.abc import Iterator

from benchmarks.simulated_experiments import simulate_coverage
from benchmarks.simulated_site import MODES, SimulatedSite, SimulationConfig

_SEED_COUNT = 6


def benchmark_exploration(*_: object) -> Iterator[tuple[str, object]]:
    """Yield conversions and the time to discover good new items, for users with and without fatigue."""
    for repeat_decay in (0.7, 1):
        for seed in range(_SEED_COUNT):
            site = SimulatedSite(SimulationConfig(repeat_decay=repeat_decay), seed)
            yield f"repeat_decay_{repeat_decay}_seed_{seed}", {mode: site.run(mode)._asdict() for mode in MODES}


def benchmark_intervals(*_: object) -> Iterator[tuple[str, object]]:
    """Yield how often a lift's interval excludes the true value, in A/A tests and with a real lift."""
    for user_count, control_share in ((200, 0.5), (500, 0.5), (2000, 0.1), (2000, 0.5), (20_000, 0.1)):
        for true_lift in (0, 0.2):
            yield (
                f"{user_count}_users_control_{control_share}_lift_{true_lift}",
                simulate_coverage(user_count, control_share, true_lift)._asdict(),
            )
