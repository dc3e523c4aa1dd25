"""A model of the generated sample, a stream with every kind of event, and its fault-free result in Redis."""

import fcntl
import os
import pickle
import random
import uuid
from contextlib import contextmanager
from functools import cache

import msgspec
import pytest

from tests.support.stack import Stack
from warmstart import sample
from warmstart.cli.main import main
from warmstart.schemas.times import DAY_MS, HOUR_MS, get_current_time_ms, parse_time

USER_COUNT = 400


@cache
def get_sample():
    return sample.generate_sample(user_count=USER_COUNT)


def train_sample_model(directory, *options):
    files = get_sample().write_files(directory.parent)
    inputs = [part for kind, path in files.items() for part in (f"--{kind}", str(path))]
    main(["train", *inputs, "--encoder", "none", "--out", str(directory), *options])
    return directory


@contextmanager
def _lock_shared_directory(tmp_path_factory, name):
    """Yield a directory that all processes of one test run share, while holding an exclusive lock on it."""
    root = tmp_path_factory.getbasetemp()
    directory = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / name
    directory.mkdir(exist_ok=True)
    with (directory / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield directory


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory):
    """The directory of a model trained on the sample. Shared between tests: copy it before modifying it."""
    with _lock_shared_directory(tmp_path_factory, "trained") as directory:
        return (
            directory / "model"
            if (directory / "model" / "current").exists()
            else train_sample_model(directory / "model")
        )


class Workload:
    """Records as (kind, value, key, timestamp). Events have timestamps, so order must not affect the result."""

    def __init__(self):
        rng = random.Random(7)
        start_time_ms = get_current_time_ms() - HOUR_MS
        items = get_sample().items
        ratings = msgspec.to_builtins(get_sample().ratings)
        users = sorted({rating["user_id"] for rating in ratings})
        copies = [msgspec.to_builtins(item) | {"item_id": f"new-{item.item_id}"} for item in rng.sample(items, 40)]
        for item in copies[:5]:
            item["domain"] = "podcasts"
        edits = [msgspec.to_builtins(item) for item in rng.sample(items, 12)]
        item_events = [
            *copies,
            *(item | {"title": "Revised"} for item in edits[:3]),
            *(item | {"domain": "films"} for item in edits[3:6]),
            *(item | {"available": False} for item in edits[6:8]),
            *({"op": "block", "item_id": item["item_id"]} for item in edits[8:9]),
            *({"op": "delete", "item_id": item["item_id"]} for item in edits[9:] + copies[-5:]),
        ]
        for rating in rng.sample(ratings, 600):
            shifted_time = {"timestamp": parse_time(rating["timestamp"]) + rng.choice([-DAY_MS, 0, DAY_MS])}
            ratings.append(rating | shifted_time | rng.choice([{"op": "delete"}, {"rating": 1}, {"rating": None}]))
        ratings += [{"user_id": rng.choice(users), "item_id": rng.choice(copies)["item_id"]} for _ in range(300)]
        ratings += [{"op": "forget", "user_id": user} for user in users[10:20]]
        ratings += [{"user_id": user, "item_id": "b1", "rating": 5} for user in users[15:20]]
        records = [("items", event, event.get("op", "") + event["item_id"]) for event in item_events]
        records += [("ratings", event, event["user_id"]) for event in ratings]
        self.records = [
            (kind, {"timestamp": start_time_ms + n} | event, key, start_time_ms + n)
            for n, (kind, event, key) in enumerate(records)
        ]
        self.expected_contents = {}  # filled in by the `workload` fixture, from a fault-free run

    def split_records(self, count, seed=0):
        """Return the records, shuffled and split into `count` parts."""
        shuffled = random.Random(seed).sample(self.records, len(self.records))
        return [shuffled[n::count] for n in range(count)]

    @staticmethod
    def send_records(stack, records):
        for kind, value, key, time in records:
            stack.produce(kind, value, key, timestamp=time)
        stack.flush()

    def assert_expected_contents(self, stack):
        """Assert that every history and list equals that of the fault-free run."""
        actual = stack.wait_until_idle().dump_contents()
        assert actual.keys() == self.expected_contents.keys()
        mismatched_keys = [key for key, value in self.expected_contents.items() if actual[key] != value]
        assert not mismatched_keys, (
            len(mismatched_keys),
            mismatched_keys[0],
            actual[mismatched_keys[0]],
            self.expected_contents[mismatched_keys[0]],
        )


@pytest.fixture(scope="session")
def workload(tmp_path_factory, kafka, redis_url, model_directory):
    with _lock_shared_directory(tmp_path_factory, "fault-free-run") as directory:
        if not (directory / "result").exists():
            result = Workload()
            with Stack(directory, kafka, redis_url, f"clean-{uuid.uuid4().hex[:8]}", model_directory) as stack:
                result.send_records(stack, result.records)
                stack.start_worker()
                result.expected_contents = stack.wait_until_idle().dump_contents()
                assert stack.read_dead_letters() == []
            assert sum(key.endswith("#h") for key in result.expected_contents) >= USER_COUNT
            (directory / "result").write_bytes(pickle.dumps(result))
        return pickle.loads((directory / "result").read_bytes())
