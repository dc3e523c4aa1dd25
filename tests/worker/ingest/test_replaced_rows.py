"""Ratings that a database changes by deleting one row and inserting another."""

import json

import pytest
from aiokafka import ConsumerRecord

from tests.support.in_process_worker import InProcessWorker
from warmstart.schemas.inputs import Source
from warmstart.schemas.settings import Settings
from warmstart.schemas.times import get_current_time_ms
from warmstart.store.users import identity_store

NOW_MS = get_current_time_ms()
RECORD_KEY = json.dumps({"user_id": "ana", "item_id": "b1"}).encode()


def make_change(op, rating=None, partition=0, age_ms=500):
    """Return `(partition, value)` for a Debezium change, or for a tombstone if `op` is None.

    The connector sends all records in the same millisecond, `age_ms` after the transaction.
    """
    row = {"user_id": "ana", "item_id": "b1", "rating": rating, "timestamp": NOW_MS - age_ms}
    return partition, op and json.dumps({"op": op, "before" if op == "d" else "after": row}).encode()


SNAPSHOT_ROW = make_change("r", 5, age_ms=10**8)


@pytest.mark.parametrize(
    ("changes", "expected_ratings"),
    [
        ([SNAPSHOT_ROW, make_change("d"), make_change(None), make_change("c", 1)], [1]),
        ([make_change("c", 1, partition=1), SNAPSHOT_ROW, make_change("d")], [1]),
        ([SNAPSHOT_ROW, make_change("d"), make_change("c", 1), make_change("d")], []),
        ([SNAPSHOT_ROW, make_change("d"), make_change("c", 1, partition=1), make_change("d", partition=1)], []),
        ([make_change("c", 5), make_change("d"), make_change("c", 5)], [5]),
        ([make_change("c", 5, partition=1), make_change("d", partition=1), make_change("c", 5)], [5]),
    ],
    ids=[
        "replaced",
        "replaced under another key",
        "replaced and deleted",
        "both rows deleted",
        "same row",
        "same row, new key",
    ],
)
@pytest.mark.parametrize("fetch_size", [1, 2, 100])
def test_history_matches_final_table_rows(
    redis_url, prefix, model_directory, model, changelog, changes, expected_ratings, fetch_size
):
    sources = (Source(topic="reviews", format="debezium"),)
    worker = InProcessWorker(
        Settings(redis=redis_url, prefix=prefix, model=str(model_directory), sources=sources), model, changelog
    )
    records = [
        ConsumerRecord("reviews", partition, offset, NOW_MS, 0, RECORD_KEY, value, None, 0, 0, ())
        for offset, (partition, value) in enumerate(changes)
    ]
    for start in [*range(0, len(records), fetch_size), 0]:  # the first fetch is replayed
        decoded = worker.ratings_agent.decode_batch(records[start : start + fetch_size])
        assert not worker.ratings_agent.apply_batch(decoded).dead_letters
    assert identity_store.read_combined_history(worker.client, "ana").ratings.tolist() == expected_ratings
