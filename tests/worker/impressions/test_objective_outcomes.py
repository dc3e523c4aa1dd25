"""The objective's conversions and value in an experiment's results."""

from argparse import Namespace

import numpy as np
import pytest

from tests.support.in_process_worker import START_TIME_MS, InProcessWorker
from warmstart.cli.commands import results
from warmstart.schemas.event_types import EventTypeSettings
from warmstart.schemas.settings import Settings
from warmstart.worker.impressions.experiment_results import read_results
from warmstart.worker.impressions.objective_outcomes import build_outcome


def test_variant_with_purchases_beats_variant_with_only_views(
    redis_url, prefix, model_directory, model, changelog, capsys
):
    event_types = {"view": EventTypeSettings(), "purchase": EventTypeSettings()}
    settings = Settings(
        redis=redis_url, prefix=prefix, model=str(model_directory), event_types=event_types, objective="purchase"
    )
    worker = InProcessWorker(settings, model, changelog)
    events = []

    def add_event(user_id, delay_ms, **fields):
        events.append((1000, {"user_id": user_id, "timestamp": START_TIME_MS + delay_ms, **fields}))

    for n in range(200):
        for variant in ("control", "shop"):
            add_event(f"{variant}{n}", 0, item_id="b9", event_type="purchase", value=500)  # before the experiment
            for delay_ms in (10, 900):
                add_event(f"{variant}{n}", delay_ms, op="impression", items=["b1"], list="home", variant=variant)
        add_event(f"control{n}", 20, item_id="b1", event_type="view")
        if n < 80:
            add_event(f"shop{n}", 20, items=["b1", "b2"], event_type="purchase", order_id=f"o{n}", value=25)
    worker.apply_events(events)

    control, shop = read_results(worker.client, settings, worker.holder.snapshot.catalogue).results
    assert (control.conversions.total, control.value.total, control.verdict) == (0, 0, None)
    assert (shop.conversions.total, shop.value.total, shop.verdict) == (80, 2000, "better")
    assert shop.lift.high < 0
    per_user = shop.value.per_user
    assert (per_user.low, per_user.value, per_user.high) == pytest.approx((8.4, 10, 11.9), abs=0.1)

    results.run(settings, Namespace(since=None, json=False))
    output = capsys.readouterr().out
    assert "The objective, purchase: value" in output
    assert ("better" in output, "worse" in output) == (True, False)


@pytest.mark.parametrize(("control_size", "user_count"), [(3000, 3000), (500, 4500)])
def test_identical_variants_seldom_get_a_verdict_on_value(control_size, user_count):
    rng = np.random.default_rng(0)

    def draw_values(size):
        return rng.poisson(rng.gamma(0.1, 0.5, size)) * rng.lognormal(3, 0.8, size)

    verdicts = [build_outcome(draw_values(user_count), draw_values(control_size)).verdict for _ in range(600)]
    assert verdicts.count("too early to tell") >= 0.93 * len(verdicts)
