"""Tests impressions with in-process workers on a real Redis Cluster, and end to end with a worker process."""

import json
import random
import re
import uuid
from contextlib import ExitStack

import msgspec
import pytest

from tests.support.changelog import open_changelog
from tests.support.impressions import learn_from_impressions
from tests.support.in_process_worker import START_TIME_MS, InProcessWorker, run_until_idle
from tests.support.redis_servers import start_single_node_cluster, wait_for_cluster
from tests.support.reference_identities import USER_IDS, compute_erasure_times, generate_random_events, resolve_accounts
from tests.support.stack import Stack, wait_until
from warmstart.cli import redis_export
from warmstart.cli.impression_files import read_impression_records
from warmstart.common.errors import BadEvent, UserError
from warmstart.demo.servers import PrivateRedis
from warmstart.ranking.live.retention import select_recent_entries
from warmstart.ranking.model import versions
from warmstart.ranking.pipeline import Pipeline
from warmstart.ranking.policy import exploration
from warmstart.schemas import limits
from warmstart.schemas.decoding import decode_rating
from warmstart.schemas.impressions import Placement, decode_impression_item_ids
from warmstart.schemas.inputs import Source
from warmstart.schemas.lists import get_popular_key, get_user_key
from warmstart.schemas.settings import Settings
from warmstart.schemas.times import DAY_MS, HOUR_MS, get_current_time_ms, parse_time
from warmstart.store import list_codec
from warmstart.store.impressions import impression_store
from warmstart.store.redis.client import RedisClient
from warmstart.store.users import identity_store
from warmstart.worker.lists.user_lists import UserListWriter
from warmstart.worker.sources.translator import Translator

IMPRESSION_ITEM_IDS = ["b1", "b2", "b3", "b4", "b5", "f130", "n1", "unknown"]
EXPERIMENT_TOML = """
[lists.home]
size = 8
[lists.home.variants.control]
share = 0.5
ranker = "trending"
"""


@pytest.fixture(scope="module")
def start_workers(kafka, model_directory, tmp_path_factory):
    """A factory that creates `count` in-process workers under a new prefix."""
    model = versions.load_model(model_directory)
    changelog = open_changelog(kafka, f"test-{uuid.uuid4().hex}")
    with ExitStack() as servers:
        directory = tmp_path_factory.mktemp("redis")
        server = start_single_node_cluster(lambda *options: servers.enter_context(PrivateRedis(directory, *options)))
        wait_for_cluster(server)

        def create_workers(count=1):
            settings = Settings(redis=server.url, prefix=f"test-{uuid.uuid4().hex}", model=str(model_directory))
            return [InProcessWorker(settings, model, changelog) for _ in range(count)]

        yield create_workers


def make_impression(user, time, items, **fields):
    return {"op": "impression", "user_id": user, "timestamp": time, "items": items, **fields}


def apply_events(worker, *events):
    worker.apply_events([(HOUR_MS // 2, event) for event in events])


def read_impressions(worker, user):
    return [
        (parse_time(event.timestamp), event.items) for event in redis_export.iter_impression_events(worker.client, user)
    ]


def decode_impression(event, translate=lambda value, key: [value]):
    body = decode_rating(
        *translate(msgspec.json.encode(event), None), None, get_current_time_ms(), get_current_time_ms()
    ).impression_body
    return Placement.from_body(body), decode_impression_item_ids(body)


def test_impression_is_truncated_to_limits_or_rejected():
    assert decode_impression(make_impression("ana", 1, ["é", 7, "é"], list="home", variant=2)) == (
        ("home", "2"),
        ["é", "7"],
    )
    assert decode_impression(make_impression("ana", 1, None, item_id="b1")) == (("", ""), ["b1"])
    assert decode_impression(make_impression("ana", 1, [])) == (("", ""), [])
    assert decode_impression(make_impression("ana", 1, [*range(500)]))[1] == [*map(str, range(100))]
    assert decode_impression(make_impression("ana", 1, [f"{n:999}" for n in range(50)]))[1] == [
        f"{n:999}" for n in range(7)
    ]
    for items, fields, cause in (
        (None, {}, "needs `items`"),
        (["b1", ""], {}, "an id in items is missing"),
        (["x" * 1001], {}, "longer than 1000 bytes"),
        ("b1", {}, r"\$\.items"),
        (["b1"], {"list": "x" * 101}, "longer than 100 characters"),
    ):
        with pytest.raises(BadEvent, match=cause):
            decode_impression(make_impression("ana", 1, items, **fields))


def test_source_maps_product_array_or_single_item_to_impression():
    fields = {"user_id": "who", "item_id": "sku", "items": "products.sku", "list": "rail", "variant": "test.arm"}
    types = {"seen": "impression", "click": "view"}
    source = msgspec.convert(
        {"topic": "t", "id_prefix": "p-", "fields": fields, "type_field": "e", "types": types}, Source
    )
    translate = Translator(source, None)
    event = {"e": "seen", "who": 7, "rail": "home", "test": {"arm": "a"}}
    assert decode_impression(event | {"products": [{"sku": 1}, {"sku": "x"}]}, translate) == (
        ("home", "a"),
        ["p-1", "p-x"],
    )
    assert decode_impression(event | {"sku": 3}, translate) == (("home", "a"), ["p-3"])
    assert json.loads(*translate(json.dumps(event | {"e": "click", "sku": 3}).encode(), None)) == {
        "user_id": "7",
        "item_id": "p-3",
    }
    with pytest.raises(BadEvent, match=r"no items at products\.sku"):
        decode_impression(event, translate)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"user_id": "ana", "item_id": "b1", "timestamp": 1700000000}', 'needs "op"'),
        ('{"op": "impression", "user_id": "ana", "items": ["b1"]}', "a `timestamp`"),
        ("ana,b1", "in UTF-8 JSON"),
    ],
)
def test_impression_file_is_rejected_at_first_invalid_line(tmp_path, line, cause):
    (tmp_path / "shown").write_text(
        f"\ufeff{json.dumps(make_impression('ana', 1700000000, ['b1']))}\r\n\r\n{line}", "utf-8"
    )
    with pytest.raises(UserError, match=f"line 3: .*{cause}"):
        list(read_impression_records([str(tmp_path / "shown")]))


@pytest.mark.parametrize("seed", range(6))
def test_impressions_and_lists_depend_only_on_the_set_of_events(start_workers, monkeypatch, seed):
    monkeypatch.setattr(exploration, "_MIN_USERS", 1)
    monkeypatch.setattr(limits, "MAX_IMPRESSION_LOG_SLOTS", 60)
    rng = random.Random(seed)
    workers = start_workers(2)
    events = [
        event | {"timestamp": START_TIME_MS - 999 + 9 * n} for n, event in enumerate(generate_random_events(rng, 25, 0))
    ]
    times = rng.sample(range(START_TIME_MS - 1000, START_TIME_MS - 700), 120)
    impression_events = [
        make_impression(rng.choice(USER_IDS), time, rng.sample(IMPRESSION_ITEM_IDS, 4)) for time in times
    ]
    new_item = {"item_id": "n1", "domain": "books", "title": workers[0].holder.snapshot.catalogue.get_item(0).title}
    pending_events = list(enumerate([*events, *impression_events, new_item, new_item | {"item_id": "n2"}]))
    pending_events += rng.sample(pending_events, len(pending_events) // 2)
    rng.shuffle(pending_events)
    while pending_events:
        batch_size = rng.randint(1, 30)
        rng.choice(workers).apply_events(pending_events[:batch_size])
        del pending_events[:batch_size]
        if rng.random() < 0.3:
            impression_store.compact_logs(workers[0].client, USER_IDS)
        for _ in range(rng.choice([0, 1, 5, 30])):
            rng.choice(workers).run_step(rng)
    run_until_idle(workers, rng)

    erasure_times = compute_erasure_times(events)
    account_by_id = resolve_accounts(events)
    client = workers[0].client
    surviving_impressions = sorted(
        (
            (e["timestamp"], e["items"], account_by_id[e["user_id"]])
            for e in impression_events
            if e["timestamp"] > erasure_times[e["user_id"]]
        ),
        reverse=True,
    )
    expected = [
        [(time, items) for time, items, account_id in surviving_impressions if account_id == user_id][:15]
        for user_id in USER_IDS
    ]
    assert [
        read_impressions(workers[0], user_id) if account_by_id[user_id] == user_id else [] for user_id in USER_IDS
    ] == expected
    assert not any(
        impression_store.has_data_before(client, user_id, erasure_times[user_id] + 1) for user_id in USER_IDS
    )

    ((_, account_histories),) = identity_store.iter_account_histories(client, USER_IDS)
    snapshot = workers[0].holder.snapshot
    histories = snapshot.build_histories(account_histories.combined)
    activity = select_recent_entries(histories, snapshot.learned_until)
    ranker, histories = learn_from_impressions(
        snapshot.ranker,
        histories,
        [[(*impression, "") for impression in user_impressions] for user_impressions in expected],
        activity,
        USER_IDS,
    )
    lists = Pipeline(ranker).rank_for_users(histories, [snapshot.rules["books"]]).items[:, 0]
    stored_values = client.get_many([get_user_key(client.prefix, user_id, "books") for user_id in USER_IDS])
    expected_lists = [
        ranker.catalogue.ids.get_ids(rows) if has_lists else None
        for rows, has_lists in zip(lists, account_histories.combined.has_lists(), strict=True)
    ]
    assert [value and list_codec.decode_list(value).items for value in stored_values] == expected_lists
    popular = ranker.catalogue.ids.get_ids(Pipeline(ranker).rank_popular_lists([snapshot.rules["books"]]).items[0, 0])
    assert list_codec.decode_list(client.get_many([get_popular_key(client.prefix, "books")])[0]).items == popular
    restarted = InProcessWorker(workers[0].settings, ranker.catalogue.model, workers[0].changelog)
    assert restarted.holder.snapshot.ranker.impressions.user_count == ranker.impressions.user_count


def test_impression_log_is_bounded_and_does_not_modify_history(start_workers):
    (worker,) = start_workers()
    apply_events(worker, {"user_id": "ana", "item_id": "b1", "timestamp": START_TIME_MS})
    initial_history = worker.client.get_many([f"{worker.settings.prefix}:{{user:ana}}#h"])
    for batch in range(30):
        apply_events(
            worker,
            *(
                make_impression("ana", START_TIME_MS + 10 * batch + n, [f"item-{m}" for m in range(20)])
                for n in range(10)
            ),
        )
    assert [time for time, _ in read_impressions(worker, "ana")] == [
        *range(START_TIME_MS + 299, START_TIME_MS + 249, -1)
    ]
    assert len(worker.client.get_many(impression_store.get_log_keys(worker.client, ["ana"]))[0]) < 17_000
    assert worker.client.get_many([f"{worker.settings.prefix}:{{user:ana}}#h"]) == initial_history


def test_impressions_expire_relative_to_newest_impression_and_with_their_user(start_workers):
    (worker,) = start_workers()
    old_time_ms = START_TIME_MS - 400 * DAY_MS
    client = worker.client
    retention_ms = worker.settings.impression_retention_ms
    apply_events(
        worker,
        make_impression("ana", old_time_ms, ["b1"]),
        make_impression("ana", old_time_ms + 20 * DAY_MS, ["b2"]),
        make_impression("bo", old_time_ms, ["b1"]),
    )
    assert impression_store.expire_impressions(client, retention_ms) == 0
    apply_events(worker, make_impression("cy", old_time_ms + 31 * DAY_MS, ["b3"]), {"user_id": "cy", "item_id": "b3"})
    assert [impression_store.expire_impressions(client, retention_ms) for _ in range(2)] == [2, 0]
    assert read_impressions(worker, "ana") == [(old_time_ms + 20 * DAY_MS, ["b2"])]
    UserListWriter(client, worker.holder).expire_users(["cy"], get_current_time_ms() + DAY_MS)
    assert [*impression_store.iter_owner_ids(client)] == [["ana"]]
    assert [*client.scan_keys(f"{client.prefix}:*#i")] == [
        key.encode() for key in impression_store.get_log_keys(client, ["ana"])
    ]


def test_worker_applies_fatigue_reports_experiment_erases_and_rebuilds(
    tmp_path, kafka, redis_url, prefix, model_directory
):
    (tmp_path / "warmstart.toml").write_text(EXPERIMENT_TOML)
    users = [f"user-{n}" for n in range(300)]
    start_time_ms = get_current_time_ms() - HOUR_MS
    with Stack(tmp_path, kafka, redis_url, prefix, model_directory) as stack:
        worker = stack.start_worker()
        stack.publish_ratings(
            *({"user_id": user, "item_id": "b1", "timestamp": start_time_ms} for user in users)
        ).wait_until_idle()
        assert stack.scan_keys("*impressions*") == []

        def get_json(path):
            return json.loads(worker.http_get(f"/v1/{path}")[1])

        def api_matches_stored_list(user):
            response = get_json(f"user?list=home&user={user}")
            value = stack.read_user_list(user, "home")
            return ([entry["item_id"] for entry in response["items"]], response["variant"]) == (
                value["items"],
                value["variant"],
            )

        lists = {user: stack.read_user_list(user, "home") for user in users}
        groups = {name: [user for user in users if lists[user]["variant"] == name] for name in ("control", "default")}
        converting_users = groups["control"][:40] + groups["default"][:100]
        ana = groups["default"][-1]
        assert "variant" not in stack.read_user_list(ana, "books")
        stack.publish_ratings(
            *(
                make_impression(user_id, start_time_ms + 1, entry["items"], list="home", variant=entry["variant"])
                for user_id, entry in lists.items()
            )
        )
        stack.publish_ratings(
            *(make_impression(ana, start_time_ms + n, lists[ana]["items"][:1], list="<mail>") for n in range(2, 20))
        ).wait_until_idle()
        stack.publish_ratings(
            *({"user_id": user, "item_id": lists[user]["items"][2]} for user in converting_users)
        ).wait_until_idle()
        assert lists[ana]["items"][0] not in stack.read_user_list(ana, "home")["items"]
        assert all(map(api_matches_stored_list, [ana, *users[:6]]))

        (first_item,) = get_json(f"impressions?user={ana}")["impressions"][0]["items"]
        assert (first_item["item_id"], first_item["taken"], first_item["fatigue"]) == (
            lists[ana]["items"][0],
            False,
            0.0001,
        )
        results = get_json("results")["results"]
        assert results == json.loads(stack.run_command("results", "--json"))["results"]
        assert [
            (
                result["list"],
                result["variant"],
                result["users"],
                result["impressions"],
                result["taken"],
                result["verdict"],
            )
            for result in results
        ] == [
            ("<mail>", "", 1, 18, 0, None),
            ("home", "control", len(groups["control"]), len(groups["control"]), 40, None),
            ("home", "default", len(groups["default"]), len(groups["default"]), 100, "better"),
        ]
        assert worker.get_metric("warmstart_impressions_total", list="(other)", variant="(none)") == 18
        assert worker.get_metric("warmstart_takes_total", list="home", variant="control") == 40
        assert re.search(
            r"home +default .* 100 +\d+\.\d\d% \(.*\) +\+\d+\.\d% \(.*\) +better", stack.run_command("results")
        )

        stack.run_command("export", "--out", tmp_path / "out", "--user", ana)
        assert len((tmp_path / "out" / "impressions.jsonl").read_text().splitlines()) == 19
        copy_path = tmp_path / "copy.jsonl"
        copy_path.write_text((tmp_path / "out" / "impressions.jsonl").read_text().replace(ana, "twin") * 2)
        assert "Sent 38 impressions" in stack.run_command("send", "--impressions", copy_path)
        stack.wait_until_idle()
        assert [entry["time"] for entry in get_json("impressions?user=twin")["impressions"]] == [
            *range(start_time_ms + 19, start_time_ms, -1)
        ]
        stack.publish_ratings(
            make_impression(ana, None, ["b1"]), timestamp=get_current_time_ms() + 600_000
        ).wait_until_idle()  # a clock that is ten minutes ahead
        stack.run_command("forget", ana)
        assert stack.scan_keys(f"{{user:{ana}}}*") == [f"{{user:{ana}}}#h"]
        assert impression_store.count_logs(RedisClient(Settings(redis=redis_url, prefix=prefix))) == len(
            users
        )  # "twin" replaces the erased user
        assert stack.read_dead_letters() == []

        lists_before_loss = stack.wait_until_idle().dump_lists()
        stack.redis.delete(*(f"{prefix}:{name}" for name in stack.scan_keys("*")))
        wait_until(lambda: worker.get_metric("warmstart_redis_rebuilds_total"), "the rebuild")
        wait_until(lambda: stack.wait_until_idle().dump_lists() == lists_before_loss, "the same lists", 60)
        assert get_json(f"impressions?user={ana}")["impressions"] == []
