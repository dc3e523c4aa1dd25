"""Items' own embeddings, from a record on the items topic to the export, on a real Redis."""

import json
from argparse import Namespace
from dataclasses import replace

import numpy as np
import pytest
from aiokafka import ConsumerRecord

from tests.support.in_process_worker import START_TIME_MS, InProcessWorker
from warmstart.cli import redis_export
from warmstart.cli.commands import export
from warmstart.offline.input.dataset_reader import read_dataset
from warmstart.ranking.model.parts import EmbeddingAxes
from warmstart.schemas.settings import Settings


@pytest.fixture
def worker(redis_url, prefix, model_directory, model, changelog):
    """A worker whose model knows embeddings of 3 values in its first domain, books."""
    axes = EmbeddingAxes(np.array([3], np.int32), np.zeros((1, 3), np.float32), np.zeros((1, 3, 0), np.int16))
    settings = Settings(redis=redis_url, prefix=prefix, model=str(model_directory))
    worker = InProcessWorker(settings, replace(model, embedding_axes=axes), changelog)

    def wait_for_version(*_):
        worker.loader.run_step()
        return worker.holder.snapshot

    worker.holder.wait_for_version = wait_for_version
    return worker


def apply_events(worker, events, batch_size):
    """Apply `events` in batches, and return the reasons of the dead letters."""
    records = [
        ConsumerRecord("t", 0, offset, START_TIME_MS + offset, 0, None, json.dumps(event).encode(), None, 0, 0, ())
        for offset, event in enumerate(events)
    ]
    agent = worker.items_agent
    return [
        dead_letter.reason
        for start in range(0, len(records), batch_size)
        for dead_letter in agent.apply_batch(agent.decode_batch(records[start : start + batch_size])).dead_letters
    ]


@pytest.mark.parametrize("batch_size", [1, 100])
def test_domain_has_one_embedding_length(worker, batch_size):
    events = [
        {"item_id": "n1", "domain": "books", "embedding": [1, 2]},
        {"op": "patch", "item_id": "b1", "embedding": [1, 2, 3]},
        {"item_id": "n2", "domain": "songs", "embedding": [1, 2, 3, 4]},
        {"item_id": "n3", "domain": "songs", "embedding": [1]},
        {"op": "patch", "item_id": "b1", "domain": "songs"},
        {"op": "patch", "item_id": "n2", "embedding": None},
        {"item_id": "n4", "domain": "songs", "embedding": [1]},
    ]
    assert apply_events(worker, events, batch_size) == [
        "embedding has 2 values, but those of domain 'books' have 3",
        "embedding has 1 values, but those of domain 'songs' have 4",
        "embedding has 3 values, but those of domain 'songs' have 4",
    ]


def test_export_holds_embeddings_as_numbers_and_reads_back(worker, tmp_path):
    events = [
        {"item_id": "n1", "domain": "songs", "embedding": [0.12, -0.5]},
        {"op": "patch", "item_id": "n1", "title": "Blue"},
        {"op": "patch", "item_id": "b1", "embedding": [0.1, 2, 3e-7]},
    ]
    assert not apply_events(worker, events, 100)
    export.run(worker.settings, Namespace(out=tmp_path, user=None))
    records = map(json.loads, (tmp_path / "items.jsonl").read_text().splitlines())
    embeddings = {record["item_id"]: record["embedding"] for record in records if "embedding" in record}
    assert embeddings == {"n1": [0.12, -0.5], "b1": [0.1, 2, 3e-7]}
    items, _ = redis_export.read_current_items(worker.client, worker.holder.snapshot.catalogue.model)
    exported_items = read_dataset(Settings(), items=[tmp_path / "items.jsonl"]).items
    assert exported_items == sorted(items, key=lambda item: item.item_id)
