"""Models and Redis state of every released format load without loss."""

import base64
import gzip
import json
import tarfile

import pytest

from tests.formats.make import (
    BO_EVENTS,
    EVENT_TYPE_SETTINGS,
    FIXTURE_DIRECTORY,
    IMPRESSION,
    PATCH,
    PURCHASE,
    RATINGS,
    SUPERSEDED_EVENTS,
    VARIANT,
)
from tests.support.models import make_ranker, rank_item_ids
from tests.support.stack import Stack
from warmstart.ranking.model import versions

MODEL_FORMATS = sorted(
    int(path.name.split(".")[0].removeprefix("model-")) for path in FIXTURE_DIRECTORY.glob("model-*")
)
REDIS_FORMATS = sorted(
    int(path.name.split(".")[0].removeprefix("redis-")) for path in FIXTURE_DIRECTORY.glob("redis-*")
)


def extract_model(format_number, directory):
    with tarfile.open(FIXTURE_DIRECTORY / f"model-{format_number}.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory / "model"


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("version", ["1", "2"], ids=["blend", "paper"])
@pytest.mark.parametrize("format_number", MODEL_FORMATS)
def test_model_of_every_format_loads_and_ranks(tmp_path, format_number, version):
    model = versions.load_model(extract_model(format_number, tmp_path), version)
    top_items = rank_item_ids(make_ranker(model), {"b1": 5, "b2": 5, "b3": 4}, "films", 5)
    topics = {model.get_item(row).categories[0] for row in model.ids.get_rows(["b1", *top_items])}
    assert (len(top_items), topics) == (5, {"astronomy"})


@pytest.mark.parametrize("format_number", REDIS_FORMATS)
def test_redis_state_of_every_format_keeps_histories_items_and_removals(
    tmp_path, kafka, redis_url, prefix, format_number
):
    model_directory = extract_model(format_number, tmp_path)
    no_expiry = dict.fromkeys(("new_days", "impression_days"), 36_500)  # the fixtures age
    settings_path = tmp_path / "settings.toml"
    settings_path.write_text(EVENT_TYPE_SETTINGS if format_number > 2 else "")
    with Stack(
        tmp_path, kafka, redis_url, prefix, model_directory, list_size=200, config=settings_path, **no_expiry
    ) as stack:
        commands = json.loads(gzip.decompress((FIXTURE_DIRECTORY / f"redis-{format_number}.json.gz").read_bytes()))
        for command, name, *arguments in commands:
            stack.redis.execute_command(command, f"{prefix}:{name}", *map(base64.b64decode, arguments))
        unescaped_key = f"{prefix}:{{user:ana}}:films}}#h"
        tombstone_key = f"{prefix}:{{user:gone}}#h"
        if format_number == 1:  # format 1's key for a user "ana}:films", and a TTL, which the fixture's commands lack
            stack.redis.copy(f"{prefix}:{{user:ana}}#h", unescaped_key)
            stack.redis.expire(tombstone_key, 86_400)
        stack.start_worker(erasure_days=36_500)
        if format_number == 1:
            assert (stack.redis.exists(unescaped_key), stack.redis.ttl(tombstone_key)) == (0, -1)
            assert stack.redis.zrange(f"{prefix}:{{shared}}:tombstones", 0, -1) == [b"gone"]
            assert "né" in stack.run_command("show", "history", "ana}:films")
        # The list is rewritten only if the user is in the user index.
        assert len(stack.wait_until_idle().read_user_list("ana", "films")["items"]) == 198
        stack.publish_ratings(*SUPERSEDED_EVENTS[:2]).publish_items(SUPERSEDED_EVENTS[2]).wait_until_idle()
        stack.run_command("export", "--out", tmp_path)

        ratings = read_jsonl(tmp_path / "ratings.jsonl")
        assert [row for row in ratings if row["user_id"] != "bo"] == RATINGS
        if format_number > 1:
            exported = [row for path in tmp_path.glob("*.jsonl") for row in read_jsonl(path)]
            expected_events = [*BO_EVENTS, IMPRESSION, {name: PATCH[name] for name in ("item_id", "attributes")}]
            if format_number > 2:
                expected_events += [PURCHASE, VARIANT]
            for event in expected_events:
                assert any(event.items() <= row.items() for row in exported), event
        assert {"f1", "f2"}.isdisjoint(stack.read_user_list("ana", "films")["items"])
        assert stack.read_user_list("ana", "podcasts")["new"] == ["né"]
        assert stack.read_user_list("gone", "films") is None

        stack.redis.delete(*(f"{prefix}:{name}" for name in stack.scan_keys("*")))  # now only the changelog has them
        films = stack.wait_until_idle().read_json("popular:films")["items"]
        assert (len(films), {"f1", "f2"} & set(films), stack.read_user_list("gone", "films")) == (198, set(), None)
        assert stack.read_json("popular:podcasts")["new"] == ["né"]


@pytest.mark.parametrize("format_number", [1, 2])
def test_model_from_before_format_3_keeps_its_decay_by_position_alone(tmp_path, format_number):
    model = versions.load_model(extract_model(format_number, tmp_path), "1")
    assert model.blend.weights.history.daily_decay == 0
