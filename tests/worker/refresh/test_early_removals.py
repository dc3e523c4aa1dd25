"""Tests removals from item lists during a long scan, with in-process workers on a real Redis."""

import json
import random

import pytest

from tests.support.changelog import open_changelog
from tests.support.in_process_worker import MAX_STEPS, InProcessWorker, run_until_idle
from warmstart.ranking.model import versions
from warmstart.ranking.related import item_lists
from warmstart.schemas.settings import Settings
from warmstart.store.coordination import shared_state
from warmstart.store.users import user_scans
from warmstart.worker.refresh import early_removals
from warmstart.worker.refresh.item_list_writer import ItemListWriter

ID_NEEDING_ESCAPES = 'a "quoted", odd id'


def read_item_lists(worker):
    keys = list(worker.client.scan_keys(f"{worker.client.prefix}:item:*"))
    values = map(json.loads, worker.client.get_many(keys))
    return {key: value | {"updated_at": 0} for key, value in zip(keys, values, strict=True)}


def find_lists_containing(lists, item_id):
    return {key for key, value in lists.items() if item_id in value["items"] + value["new"] + value["next"]}


@pytest.mark.parametrize("item", ["l20", ID_NEEDING_ESCAPES])
def test_blocked_item_is_removed_during_scan_and_restored_after_unblock(
    kafka, redis_url, prefix, model_directory, item, monkeypatch
):
    settings = Settings(redis=redis_url, prefix=prefix, model=str(model_directory))
    rng = random.Random(0)
    worker = InProcessWorker(settings, versions.load_model(model_directory), open_changelog(kafka, prefix))
    monkeypatch.setattr(item_lists, "_MAX_PAGE_ROWS", 2)
    monkeypatch.setattr(early_removals, "REMOVAL_DELAY_CPU_SECONDS", 0)
    worker.apply_events([(0, {"item_id": ID_NEEDING_ESCAPES, "domain": "lectures", "title": "Comets"})])
    run_until_idle([worker], rng)
    initial_lists = read_item_lists(worker)
    item_lists_version = shared_state.read_state(worker.client).item_lists_version

    worker.apply_events([(1, {"item_id": "arrival", "domain": "lectures", "title": "Black Holes"})])
    worker.run_until(lambda: read_item_lists(worker) != initial_lists, rng)
    worker.apply_events([(2, {"op": "block", "item_id": item})])
    version = shared_state.read_state(worker.client).catalogue_version
    worker.run_until(lambda: user_scans.has_reached_version(worker.client, version, removals_only=True), rng)
    for _ in range(10):
        assert not find_lists_containing(lists := read_item_lists(worker), item)
        worker.run_step(rng)
    assert shared_state.read_state(worker.client).item_lists_version == item_lists_version  # the scan is still running
    assert all(len(value["items"]) == len(value["scores"]) for value in lists.values())

    worker.apply_events([(3, {"op": "unblock", "item_id": item})])
    run_until_idle([worker], rng)
    repaired_lists = read_item_lists(worker)
    worker.tasks = [ItemListWriter(settings, worker.heartbeat)]
    assert any(worker.run_step(rng) is None for _ in range(MAX_STEPS))
    assert find_lists_containing(repaired_lists, item)
    assert repaired_lists == read_item_lists(worker)
