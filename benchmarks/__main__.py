"""python -m benchmarks NAME: prints one JSON line per metric."""

import argparse
import json
import os
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks.scenarios import SCENARIOS
from benchmarks.workload import SyntheticSite

parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Set KAFKA to a real broker's address.")
parser.add_argument("scenario", choices=SCENARIOS)
parser.add_argument("--items", type=int, default=100_000)
parser.add_argument("--users", type=int, default=100_000, help="each has about 20 ratings")
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()
output = sys.stdout
site = SyntheticSite(options.items, options.users, options.seed)
kafka = os.environ.get("KAFKA", "127.0.0.1:9092")
with tempfile.TemporaryDirectory() as directory, redirect_stdout(sys.stderr):
    for name, metrics in SCENARIOS[options.scenario](site, Path(directory), kafka):
        print(json.dumps({name: metrics}), file=output, flush=True)
