"""`warmstart init`, for a site with no data files."""

import json

import numpy as np
import pytest

from benchmarks.workload import write_stub_encoder
from tests.support.models import make_ranker, rank_item_ids
from tests.support.stack import Stack
from warmstart.cli.main import run_command
from warmstart.common.errors import UserError
from warmstart.ranking.model import versions
from warmstart.schemas.events import Item, ItemChange

TOPICS = {"sky": "Comets and stars", "bread": "Sourdough and rye"}
ITEMS = [{"item_id": f"{name}{n}", "title": f"{title} {n}"} for name, title in TOPICS.items() for n in range(5)]


def test_empty_model_serves_lists_and_retrain_does_not_double_count(tmp_path, kafka, redis_url, prefix):
    model_path = tmp_path / "model"
    run_command(["init", "--model", str(model_path), "--encoder", "none"])
    with pytest.raises(UserError, match="already has a model"):
        run_command(["init", "--model", str(model_path), "--encoder", "none"])

    with Stack(tmp_path, kafka, redis_url, prefix, model_path) as stack:
        worker = stack.start_worker()
        stack.publish_ratings({"user_id": "ana", "item_id": "sky0"}).wait_until_idle()  # arrives before its item
        assert stack.read_json("popular:items")["items"] == stack.read_user_list("ana", "items")["items"] == []
        assert (
            worker.http_get("/v1/user?user=ana&domain=items")[0]
            == worker.http_get("/v1/popular?domain=items")[0]
            == 200
        )

        stack.publish_items(*ITEMS).wait_until_idle()
        assert len(stack.read_json("popular:items")["items"]) == len(ITEMS)
        assert sorted(stack.read_user_list("ana", "items")["items"][:4]) == ["sky1", "sky2", "sky3", "sky4"]
        assert stack.read_json("item:bread0")["items"][0].startswith("bread")

        likes = [{"user_id": f"fan{n}", "item_id": item} for n in range(8) for item in ("sky0", "bread3")]
        stack.publish_ratings(*likes).wait_until_idle()
        assert stack.read_json("popular:items")["items"][:2] == ["sky0", "bread3"]
        assert stack.read_user_list("ana", "items")["items"][0] == "bread3"
        assert worker.get_metric("warmstart_background_cpu_seconds_total", work="signals") > 0

        server_flags = ["--model", str(model_path), "--redis", redis_url, "--prefix", prefix]
        run_command(["retrain", *server_flags])
        model = versions.load_model(model_path)
        assert model.popularity.likes[model.ids.get_rows(["sky0", "bread3"])].tolist() == [9, 8]
        lists_after_swap = stack.wait_until_idle().dump_lists()
        assert lists_after_swap["popular:items"]["model"] == "2"

        # Backfilling events that the model was trained on changes neither the lists nor the scores.
        scores = json.loads(worker.http_get("/v1/popular?domain=items")[1])
        run_command(["export", *server_flags, "--out", str(tmp_path / "out")])
        (ratings_path,) = (tmp_path / "out").glob("ratings*")
        run_command(["send", "--kafka", kafka, "--prefix", prefix, "--ratings", str(ratings_path)])
        assert stack.wait_until_idle().dump_lists() == lists_after_swap
        assert json.loads(worker.http_get("/v1/popular?domain=items")[1]) == scores


def test_empty_model_encodes_streamed_items(tmp_path):
    run_command(
        ["init", "--model", str(tmp_path / "model"), "--encoder", str(write_stub_encoder(tmp_path / "encoder"))]
    )
    items = [Item(f"i{n}", "items", title=f"w{n} w{n + 1}") for n in range(4)]
    ranker = make_ranker(versions.load_model(tmp_path / "model"), [ItemChange(item.item_id, item) for item in items])
    assert ranker.content.store.select(np.arange(4), ["sentence"]).sentence.any(axis=1).all()
    assert rank_item_ids(ranker, {"i0": 5}, "items")[0] == "i1"
