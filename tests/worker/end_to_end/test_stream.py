"""The documented event-to-list behaviour, through one running worker. Each test has its own ids."""

import json
import time
import uuid

import pytest
from confluent_kafka import Producer

from tests.support.stack import Stack, wait_until
from tests.support.workload import get_sample
from warmstart.schemas.times import DAY_MS, format_time, get_current_time_ms

DOMAINS = ("books", "films", "lectures")
CATEGORY_BY_ITEM = {item.item_id: item.categories[0] for item in get_sample().items}
ITEMS_BY_ID = {item.item_id: item for item in get_sample().items}


@pytest.fixture(scope="module")
def stack(tmp_path_factory, kafka, redis_url, model_directory):
    prefix = f"stream-{uuid.uuid4().hex[:8]}"
    with Stack(tmp_path_factory.mktemp("stream"), kafka, redis_url, prefix, model_directory, max_domains=4) as stack:
        stack.start_worker()
        yield stack.publish_ratings(*get_sample().ratings[:2000]).wait_until_idle()


def make_likes(user, *items, **fields):
    return [{"user_id": user, "item_id": item, "rating": 5} | fields for item in items]


def make_lecture(item_id, similar_to="l1", **fields):
    template = ITEMS_BY_ID[similar_to]
    content = {"title": template.title, "description": template.description, "categories": template.categories}
    return (
        {"item_id": item_id, "domain": "lectures", "authors": template.authors, "parent": template.parent}
        | content
        | fields
    )


def find_lists_containing(stack, item):
    return {name for name, value in stack.dump_lists().items() if item in value["items"] + value["new"]}


def read_dead_letters_since(stack, skip_count):
    dead_letters = sorted(stack.read_dead_letters(), key=lambda dead_letter: dead_letter.timestamp()[1])[skip_count:]
    return [
        (dead_letter.key(), dead_letter.value(), {name: value.decode() for name, value in dead_letter.headers()})
        for dead_letter in dead_letters
    ]


def test_popular_and_item_lists_exist_at_startup(stack):
    for name in ("popular:books", "popular:films", "item:l7"):
        value = stack.read_json(name)
        assert (len(set(value["items"])), len(value["scores"]), value["model"]) == (30, 30, "1")
    assert "l7" not in stack.read_json("item:l7")["items"]


def test_ratings_in_one_domain_personalise_lists_in_all_domains(stack):
    started_at_ms = get_current_time_ms()
    stack.publish_ratings(*make_likes("reader", "b1", "b2", "b3")).wait_until_idle()
    for domain in DOMAINS:
        value = stack.read_user_list("reader", domain)
        assert len(set(value["items"]) - {"b1", "b2", "b3"}) == 30
        assert {ITEMS_BY_ID[item].domain for item in value["items"]} == {domain}
        assert CATEGORY_BY_ITEM[value["items"][0]] == CATEGORY_BY_ITEM["b1"]
        assert value["scores"] == sorted(value["scores"], reverse=True)
        assert started_at_ms <= value["updated_at"] <= get_current_time_ms()


def test_view_hides_item_until_view_is_deleted(stack):
    before = (
        stack.publish_ratings(*make_likes("viewer", "b30", "b31")).wait_until_idle().read_user_list("viewer", "films")
    )
    view = {"user_id": "viewer", "item_id": before["items"][0]}
    assert (
        view["item_id"] not in stack.publish_ratings(view).wait_until_idle().read_user_list("viewer", "films")["items"]
    )
    after = stack.publish_ratings(view | {"op": "delete"}).wait_until_idle().read_user_list("viewer", "films")
    assert after["items"] == before["items"]


def test_new_item_is_added_to_idle_user_and_item_lists_and_removed_on_delete(stack):
    stack.publish_ratings(*make_likes("idle", "l1", "l2")).wait_until_idle()
    stack.publish_items(make_lecture("fresh")).wait_until_idle()
    assert "fresh" in stack.read_user_list("idle", "lectures")["new"]
    assert "fresh" in stack.read_json("item:l1")["new"]
    assert stack.read_json("popular:lectures")["new"][0] == "fresh"
    assert (
        CATEGORY_BY_ITEM.get(stack.read_json("item:fresh")["items"][0], CATEGORY_BY_ITEM["l1"])
        == CATEGORY_BY_ITEM["l1"]
    )

    stack.produce("items", None, "fresh")
    assert (find_lists_containing(stack.wait_until_idle(), "fresh"), stack.read_json("item:fresh")) == (set(), None)


def test_deleted_item_is_removed_from_all_lists_and_lists_are_refilled(stack):
    top_item = next(
        item for item in stack.read_json("popular:films")["items"] if CATEGORY_BY_ITEM[item] != CATEGORY_BY_ITEM["f1"]
    )
    list_names = find_lists_containing(stack, top_item)
    assert {name.split(":")[0] for name in list_names} == {"popular", "item", "{user"}
    stack.publish_items({"op": "delete", "item_id": top_item}).wait_until_idle()
    assert find_lists_containing(stack, top_item) == set()
    assert {len(stack.read_json(name)["items"]) for name in list_names} == {30}


def test_rating_of_unknown_item_takes_effect_once_item_is_published(stack):
    stack.publish_ratings(*make_likes("early", "late-item")).wait_until_idle()
    stack.publish_items(make_lecture("late-item", similar_to="l130", new=False)).wait_until_idle()
    value = stack.read_user_list("early", "lectures")
    assert CATEGORY_BY_ITEM[value["items"][0]] == CATEGORY_BY_ITEM["l130"]
    assert "late-item" not in value["items"] + value["new"] + stack.read_json("popular:lectures")["new"]


def test_domains_absent_from_model_are_served_up_to_max_domains(stack):
    dead_letter_count = len(stack.publish_ratings(*make_likes("listener", "l1")).wait_until_idle().read_dead_letters())
    stack.publish_items(
        *(make_lecture(f"p{n}", like, domain="podcasts") for n, like in enumerate(["l130", "l1", "l60"]))
    ).wait_until_idle()
    assert stack.read_user_list("listener", "podcasts")["items"][0] == "p1"
    assert len(stack.read_json("popular:podcasts")["items"]) == 3

    stack.publish_items(make_lecture("g1", domain="games")).wait_until_idle()
    assert [
        "max_domains" in headers["reason"] for _, _, headers in read_dead_letters_since(stack, dead_letter_count)
    ] == [True]
    stack.publish_items(*({"op": "delete", "item_id": f"p{n}"} for n in range(3))).wait_until_idle()
    assert stack.scan_keys("*podcasts") == []


def test_moved_item_is_listed_only_in_new_domain(stack):
    stack.publish_items(make_lecture("mover")).wait_until_idle().publish_items(
        make_lecture("mover", domain="books")
    ).wait_until_idle()
    list_names = find_lists_containing(stack, "mover")
    assert "popular:books" in list_names
    assert not any(
        name.endswith(":lectures") or name.startswith("item:l")
        for name in list_names
        if name[5:] in ITEMS_BY_ID or "{" in name
    )


def test_item_is_listed_from_its_publication_time(stack):
    stack.publish_items(make_lecture("someday", published_at=format_time(get_current_time_ms() + DAY_MS)))
    stack.publish_items(make_lecture("soon", published_at=format_time(get_current_time_ms() + 1500))).wait_until_idle()
    wait_until(lambda: "soon" in stack.read_json("popular:lectures")["new"], "the publication")
    assert find_lists_containing(stack.wait_until_idle(), "someday") == set()


def test_special_characters_in_ids_cause_no_key_collisions(stack):
    user_ids = ["a", "a}", "a}:books", "a}#h", "{a}", "a b/c", "用户", "*", 42, "042", "x" * 1000]
    special_item_id = 'é "\\\n{}:/'
    stack.publish_items(make_lecture(special_item_id))
    stack.publish_ratings(
        *(event for n, user in enumerate(user_ids) for event in make_likes(user, f"l{n + 1}"))
    ).wait_until_idle()
    lists = [stack.read_user_list(user, "lectures") for user in user_ids]
    assert all(special_item_id in value["new"] and f"l{n + 1}" not in value["items"] for n, value in enumerate(lists))
    assert len({tuple(value["items"]) for value in lists}) == len(user_ids)
    assert len(stack.read_json(f"item:{special_item_id}")["items"]) == 30


def test_invalid_events_are_dead_lettered_and_adjacent_events_are_applied(stack):
    dead_letter_count = len(stack.read_dead_letters())
    worker = stack.workers[0]
    initial_metric = worker.get_metric("warmstart_events_total", outcome="dead_letter")
    invalid_values = [
        b"{",
        b"\xff\xfe",
        None,
        b'{"user_id": "tidy"}',
        json.dumps(make_likes("tidy", "b9", rating=7)[0]).encode(),
    ]
    stack.publish_ratings(*make_likes("tidy", "b1"))
    for value in invalid_values:
        stack.produce("ratings", value, "tidy")
    stack.publish_ratings(
        *make_likes("tidy", "b2"), *make_likes("twin", "b1"), *make_likes("twin", "b2")
    ).wait_until_idle()

    dead_letters = read_dead_letters_since(stack, dead_letter_count)
    assert [(key, value) for key, value, _ in dead_letters] == [(b"tidy", value) for value in invalid_values]
    assert dead_letters[-1][2]["reason"] == "rating 7 is off the scale of 0 to 5"
    assert dead_letters[0][2]["topic"] == f"{stack.prefix}.ratings"
    assert int(dead_letters[4][2]["offset"]) - int(dead_letters[0][2]["offset"]) >= 4
    assert set(stack.read_user_list("tidy", "books")["items"]).isdisjoint({"b1", "b2"})
    assert worker.get_metric("warmstart_events_total", outcome="dead_letter") == initial_metric + 5


@pytest.mark.parametrize("codec", ["gzip", "snappy", "lz4", "zstd"])
def test_compressed_batches_are_consumed(stack, codec):
    producer = Producer({"bootstrap.servers": stack.kafka, "compression.type": codec, "linger.ms": 100})
    for event in make_likes(codec, *(f"b{n}" for n in range(1, 100))):
        producer.produce(f"{stack.prefix}.ratings", json.dumps(event), codec)
    assert producer.flush(60) == 0
    assert {f"b{n}" for n in range(1, 100)}.isdisjoint(stack.wait_until_idle().read_user_list(codec, "books")["items"])


def test_erasure_leaves_one_tombstone_that_survives_replays_and_backfills(stack, tmp_path):
    old_events = make_likes("gone", "b1", "b2", timestamp=get_current_time_ms() - DAY_MS)
    stack.publish_ratings(*old_events)
    stack.produce("ratings", b'{"user_id": "gone", "item_id": ', "some other key")
    stack.publish_ratings(
        *make_likes("gone", "b3"), timestamp=get_current_time_ms() + 5000
    ).wait_until_idle()  # a producer whose clock is ahead
    assert "gone" in stack.run_command("dead-letters", "list", "--json")

    assert "Kafka keeps their events" in stack.run_command("forget", "gone")
    (tmp_path / "old.csv").write_text("user_id,item_id,rating\ngone,b4,5\n")
    stack.run_command("send", "--ratings", tmp_path / "old.csv")
    stack.publish_ratings(*old_events).wait_until_idle()
    (tombstone,) = stack.scan_keys("*gone*")
    assert tombstone == "{user:gone}#h"
    assert stack.redis.zscore(f"{stack.prefix}:{{shared}}:tombstones", "gone")
    assert not any(stack.redis.zscore(f"{stack.prefix}:{shard}", "gone") for shard in stack.scan_keys("users:*"))
    assert "gone" not in stack.run_command("dead-letters", "list", "--json")

    stack.publish_ratings(
        *make_likes("gone", "f130"), *make_likes("fresh-twin", "f130"), timestamp=get_current_time_ms() + 10_000
    ).wait_until_idle()
    assert stack.read_user_list("gone", "books")["items"] == stack.read_user_list("fresh-twin", "books")["items"]


def test_block_persists_across_edits_until_unblocked(stack):
    stack.publish_items(make_lecture("disputed")).wait_until_idle()
    stack.run_command("block", "disputed")
    assert find_lists_containing(stack, "disputed") == set()
    assert (
        find_lists_containing(
            stack.publish_items(make_lecture("disputed", title="Edited")).wait_until_idle(), "disputed"
        )
        == set()
    )
    stack.run_command("unblock", "disputed")
    assert "popular:lectures" in find_lists_containing(stack, "disputed")


def test_show_escapes_control_characters_and_markup_in_titles(stack):
    stack.publish_items(make_lecture("loud", title="\x1b[31m[bold]Loud")).publish_ratings(
        *make_likes("shown", "l1")
    ).wait_until_idle()
    output = stack.run_command("show", "user", "shown")
    assert "\\x1b[31m[bold]Loud" in output
    assert ITEMS_BY_ID[stack.read_user_list("shown", "films")["items"][0]].title in output
    assert json.loads(stack.run_command("show", "item", "loud", "--json")) == stack.read_json("item:loud")
    assert "no list for user nobody" in stack.run_command("show", "user", "nobody", status=2)


def test_like_of_listed_item_counts_as_hit(stack):
    worker = stack.publish_ratings(*make_likes("pleased", "b1")).wait_until_idle().workers[0]

    def like_and_get_metric_increase(outcome, select_item):
        before = worker.get_metric("warmstart_sampled_likes_total", outcome=outcome)
        time.sleep(0.25)  # longer than the sampling interval
        stack.publish_ratings(
            *make_likes("pleased", select_item(stack.read_user_list("pleased", "books")))
        ).wait_until_idle()
        return worker.get_metric("warmstart_sampled_likes_total", outcome=outcome) - before

    assert like_and_get_metric_increase("hit", lambda value: value["items"][0]) == 1
    assert (
        like_and_get_metric_increase("miss", lambda value: min({f"b{n}" for n in range(150, 200)} - {*value["items"]}))
        == 1
    )


def test_metrics_and_health_endpoints_report_ready_worker(stack):
    worker = stack.wait_until_idle().workers[0]
    assert [worker.http_get(path)[0] for path in ("/healthz", "/readyz")] == [200, 200]
    assert worker.get_status() == {"model": "1", "lag": 0, "pending": 0, "refreshing": 0}
    applied_count = worker.get_metric("warmstart_events_total", kind="ratings", outcome="applied")
    assert worker.get_metric("warmstart_event_to_list_seconds_count") >= applied_count >= 2000
    assert (
        worker.get_metric("warmstart_model_info", version="1", ranker="blend")
        == worker.get_metric("warmstart_ready")
        == 1
    )
    assert worker.get_metric("warmstart_catalogue_items", domain="books") >= 200
