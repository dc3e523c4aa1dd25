"""Injects random faults into a generated stream. The final state must equal an in-memory reference model.

FAULT_SEED seeds the stream and the faults. FAULT_ROUNDS is the number of faults beyond one of each.
"""

import json
import os
import random
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.client import HTTPException

import msgspec
import pytest
import redis

from tests.support.chaos import FaultInjector, TrafficGenerator
from tests.support.impressions import learn_from_impressions
from tests.support.redis_servers import start_cluster
from tests.support.reference_site import (
    ReferenceAccount,
    ReferenceSite,
    make_reference_histories,
    make_reference_responses,
)
from tests.support.stack import Stack
from warmstart.cli import redis_export
from warmstart.ranking.live.retention import select_recent_entries
from warmstart.ranking.model import versions
from warmstart.ranking.model.catalogue import Catalogue
from warmstart.ranking.pipeline import Pipeline
from warmstart.ranking.ranker import Ranker
from warmstart.ranking.related.item_lists import ItemListUpdater
from warmstart.schemas.settings import Settings
from warmstart.schemas.times import get_current_time_ms, parse_time
from warmstart.store.redis.client import RedisClient
from warmstart.store.users import identity_store
from warmstart.worker.snapshot.named_lists import build_rules_by_name

pytestmark = pytest.mark.slow

SEED = int(os.environ.get("FAULT_SEED", "1"))
EXTRA_FAULT_COUNT = int(os.environ.get("FAULT_ROUNDS", "0"))
SKEWED_ITEMS = ["l1", "l2", "l3"]
SETTINGS_TOML = """
attributes = ["price", "regions"]
[lists.cheap]
filter = { price = { "$lte" = 20 }, regions = { "$user" = "region" } }
"""


@pytest.mark.parametrize("node_count", [1, 3], ids=["server", "cluster"])
def test_state_after_random_faults_matches_reference_model(
    tmp_path, real_kafka, start_redis, prefix, model_directory, node_count
):
    rng = random.Random(SEED + node_count - 1)
    servers = start_cluster(start_redis, node_count) if node_count > 1 else [start_redis()]
    url = servers[0].url
    reader = (redis.RedisCluster if node_count > 1 else redis.Redis).from_url(url)
    model = versions.load_model(model_directory)
    reference = ReferenceSite(model)
    client = RedisClient(Settings(redis=url, prefix=prefix))
    (tmp_path / "warmstart.toml").write_text(SETTINGS_TOML)
    model_copy = shutil.copytree(model_directory, tmp_path / "model")
    with Stack(tmp_path, real_kafka, url, prefix, model_copy, reader, session_seconds=2) as stack:
        for worker in [stack.start_worker(ready=False) for _ in range(2)]:
            worker.wait_until_ready()
        blocked_id = stack.wait_until_idle().read_json("popular:films")["items"][0]
        reference.apply_event(block := {"op": "block", "item_id": blocked_id}, 0)
        stack.publish_items(block).wait_until_idle()
        traffic = TrafficGenerator(stack, reference, rng, excluded_item_ids=[blocked_id, *SKEWED_ITEMS])
        faults = FaultInjector(stack, servers, traffic, reference, rng, SKEWED_ITEMS)
        faults.back_up_redis()
        with record_popular_lists(stack) as served_lists:
            for name in build_fault_schedule(rng):
                print(name, flush=True)
                traffic.send_batch()
                time.sleep(rng.choice([0, 0, 0.02, 0.3, 1]))
                getattr(faults, name)()
            traffic.send_delayed_events()
            stack.wait_until_idle()
        assert {source for source, item_ids in served_lists if item_ids} == {"api", "redis"}
        assert not [source for source, item_ids in served_lists if blocked_id in item_ids]

        assert {
            user: set(identity_store.read_combined_history(client, user).decode_item_ids())
            for user in faults.expected_skewed_items
        } == faults.expected_skewed_items
        stack.publish_ratings(
            *({"op": "forget", "user_id": user} for user in faults.expected_skewed_items)
        ).wait_until_idle()
        assert_state_matches_reference(client, model, reference)
        actual = read_stored_lists(stack)
        expected = compute_expected_lists(model, reference)
        assert actual.keys() == expected.keys()
        mismatched = [name for name in actual if actual[name] != expected[name]]
        assert not mismatched, (len(mismatched), mismatched[:9], actual[mismatched[0]], expected[mismatched[0]])
        assert {worker.get_metric("warmstart_lost_events_total") for worker in stack.workers} == {0}


def build_fault_schedule(rng):
    """Return fault names in random order. The topic expires late, because no Redis flush may follow it."""
    early_faults = [name for name in FaultInjector.NAMES if name != "expire_ratings_topic"]
    fault_names = rng.sample(early_faults, len(early_faults)) + rng.choices(early_faults, k=EXTRA_FAULT_COUNT)
    return [
        *fault_names,
        "expire_ratings_topic",
        "restore_redis",
        *rng.choices(FaultInjector.NAMES, k=EXTRA_FAULT_COUNT // 4),
    ]


@contextmanager
def record_popular_lists(stack):
    """Poll the popular films list in the background, and yield a growing list of `(source, item_ids)`.

    Nothing is served just after a fault. A blocked item could reappear only briefly, during the recovery.
    """
    served_lists = []
    stop_requested = threading.Event()

    def poll_lists():
        while not stop_requested.wait(0.02):
            with suppress(redis.RedisError, redis.exceptions.RedisClusterException):
                if stored_list := stack.read_json("popular:films"):
                    served_lists.append(("redis", stored_list["items"]))
            for worker in list(stack.workers):
                with suppress(HTTPException):  # the worker was killed during its response
                    status_code, body = worker.http_get("/v1/popular?domain=films")
                    if status_code == 200:
                        served_lists.append(("api", [entry["item_id"] for entry in json.loads(body)["items"]]))

    with ThreadPoolExecutor(1) as executor:
        polling = executor.submit(poll_lists)
        try:
            yield served_lists
        finally:
            stop_requested.set()
        polling.result()


def assert_state_matches_reference(client, model, reference):
    items = {item.item_id: item for item in redis_export.read_current_items(client, model)[0]}
    assert items == {name: reference.catalogue.get_item(name) for name in reference.catalogue.events}
    events = [event for event in redis_export.iter_rating_events(client, None, {}) if not event.op]
    actual = sorted((event.user_id, parse_time(event.timestamp), event.item_id, event.rating) for event in events)
    assert actual == [(name, *event) for name, account in reference.get_accounts().items() for event in account.events]
    assert sorted(
        (event.user_id, parse_time(event.timestamp), event.items)
        for event in redis_export.iter_impression_events(client, None)
    ) == sorted((name, time, items) for name, shown in reference.get_impressions().items() for time, items, _ in shown)


def read_stored_lists(stack):
    sections = ("items", "new", "next")
    return {
        name: tuple(value[section] for section in sections if section in value)
        for name, value in stack.dump_lists().items()
    }


def compute_expected_lists(model, reference):
    settings = msgspec.toml.decode(SETTINGS_TOML, type=Settings)
    accounts = reference.get_accounts()
    catalogue = Catalogue(model, settings, get_current_time_ms()).with_changes(
        reference.get_catalogue_changes(), get_current_time_ms()
    )
    impressions = reference.get_impressions()
    # The accounts that have only impressions come last, and have no lists.
    all_accounts = accounts | {user: ReferenceAccount([], None) for user in impressions if user not in accounts}
    histories = make_reference_histories(all_accounts.values(), catalogue.ids)
    ranker, histories = learn_from_impressions(
        Ranker(catalogue),
        histories,
        [impressions[user] for user in all_accounts],
        select_recent_entries(histories, model.description.learned_until),
        list(all_accounts),
        make_reference_responses(all_accounts.values()),
    )
    domains = {*model.description.domains, *(catalogue.domains[n] for n in catalogue.domain[catalogue.listed])}
    rules = build_rules_by_name(settings, domains)
    pipeline = Pipeline(ranker)
    expected = {}
    personal = pipeline.rank_for_users(histories, [*rules.values()])
    popular = pipeline.rank_popular_lists([*rules.values()])

    def to_item_ids(*row_arrays):
        return tuple(catalogue.ids.get_ids(section_rows[section_rows >= 0]) for section_rows in row_arrays)

    for list_index, name in enumerate(rules):
        expected[f"popular:{name}"] = to_item_ids(popular.items[0, list_index], popular.new[0, list_index])
        for n, user in enumerate(accounts):
            expected[f"{{user:{user}}}:{name}"] = to_item_ids(
                personal.items[n, list_index], personal.new[n, list_index]
            )
    for rows, lists, next_rows, _ in ItemListUpdater(settings.list_size).iter_changed_pages(ranker):
        for n, item in enumerate(catalogue.ids.get_ids(rows)):
            expected[f"item:{item}"] = to_item_ids(lists.items[n], lists.new[n], next_rows[n])
    return expected
