import json
import subprocess
import sys

import pytest

from tests.support.servers import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("scenario", "last_metric"),
    [
        ("training", "evaluate"),
        ("serving", "two_workers_mb"),
        ("site", "retrain"),
        ("cluster", "cluster_steady"),
        ("live", "take_off"),
        ("rules", "100_patches_a_second"),
        ("impressions", "results"),
    ],
)
def test_benchmark_scenario_completes(real_kafka, scenario, last_metric):
    command = [sys.executable, "-m", "benchmarks", scenario, "--items", "600", "--users", "300"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert last_metric in json.loads(result.stdout.splitlines()[-1])
