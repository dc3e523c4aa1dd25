"""The backfill, retrain, export and dead-letter commands, against a running worker."""

import json
import shutil

import pytest

from tests.support.stack import Stack
from tests.support.workload import get_sample
from warmstart.cli.main import main
from warmstart.offline.data import provenance
from warmstart.ranking.model import versions
from warmstart.schemas.settings import Settings
from warmstart.store.coordination import backlog
from warmstart.store.redis.client import RedisClient

pytestmark = pytest.mark.slow


@pytest.fixture
def stack(tmp_path, kafka, redis_url, prefix, model_directory, monkeypatch, capsys):
    with Stack(tmp_path, kafka, redis_url, prefix, shutil.copytree(model_directory, tmp_path / "model")) as stack:
        for name, value in stack.build_environment().items():
            monkeypatch.setenv(name, value)
        monkeypatch.chdir(tmp_path)

        def run_cli(*arguments):
            """Run the command line in this process, to avoid the import time, and return its output."""
            capsys.readouterr()
            try:
                main(list(map(str, arguments)))
            except SystemExit as exit_error:
                assert exit_error.code == 2
                return f"failed: {capsys.readouterr().err}"
            return capsys.readouterr().out

        stack.run_cli = run_cli
        stack.start_worker()
        yield stack


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_retrain_adds_new_items_and_drops_erased_users_and_deleted_items(stack, tmp_path, redis_url):
    assert "failed: warmstart: The data has shrunk" in stack.run_cli("retrain")
    stack.run_cli("send", "--ratings", get_sample().write_files(tmp_path)["ratings"])
    fans = sorted(
        {rating.user_id for rating in get_sample().ratings if rating.item_id == "b130" and rating.rating >= 4}
    )
    stack.publish_items({"item_id": "sequel", "domain": "books"}, {"op": "delete", "item_id": "f7"})
    stack.publish_ratings(
        *({"user_id": fan, "item_id": "sequel", "rating": 5} for fan in fans), {"op": "forget", "user_id": "ana"}
    )
    stack.wait_until_idle()

    client = RedisClient(Settings(redis=redis_url, prefix=stack.prefix))
    backlog.record_lag(client, {"elsewhere:0": 20_000})
    assert "failed: warmstart: A backfill or rebuild is under way" in stack.run_cli("retrain")
    backlog.record_lag(client, {"elsewhere:0": 0})
    assert "Model 2 is current" in stack.run_cli("retrain")
    stack.publish_items(
        {"item_id": "meanwhile", "domain": "books"}, {"op": "delete", "item_id": "f8"}
    ).wait_until_idle()

    first_model, second_model = (versions.load_model(stack.model_directory, version) for version in "12")
    assert [row >= 0 for row in second_model.ids.get_rows(["sequel", "f7"])] == [True, False]
    assert provenance.get_training_counts(second_model).users == provenance.get_training_counts(first_model).users - 1
    assert provenance.get_input_hierarchy(second_model) == provenance.get_input_hierarchy(first_model) != {}
    assert "b130" in stack.read_json("item:sequel")["items"]
    for version, arguments in (("2", ["list"]), ("1", ["rollback"]), ("2", ["use", "2"])):
        stack.run_cli("model", *arguments)
        lists = stack.wait_until_idle().dump_lists()
        assert {value["model"] for value in lists.values()} == {version}
        assert lists["popular:books"]["new"] == ["meanwhile", "sequel"]
        assert not any(
            name in ("item:f7", "item:f8") or {"f7", "f8"} & {*value["items"]} for name, value in lists.items()
        )


def test_export_round_trips_through_send_and_train(stack, tmp_path):
    events = [
        {"user_id": "007", "item_id": "b1", "rating": 4.1, "timestamp": "2026-05-01T10:00:00.250Z"},
        {"user_id": "007", "item_id": "=1+1", "timestamp": "2026-05-02T10:00:00Z", "hide": False},
        {"user_id": "other", "item_id": "b2", "rating": 2.0, "timestamp": "2026-05-03T10:00:00Z"},
    ]
    stack.publish_ratings(*events).publish_items(
        {"item_id": "=1+1", "domain": "books"}, {"op": "delete", "item_id": "f7"}
    ).wait_until_idle()
    stack.run_cli("export", "--out", "all")
    stack.run_cli("export", "--out", "one", "--user", "007")
    assert sorted(read_jsonl(tmp_path / "all/ratings.jsonl"), key=lambda event: event["timestamp"]) == events
    assert read_jsonl(tmp_path / "one/ratings.jsonl") == events[:2]
    assert [item["item_id"] for item in read_jsonl(tmp_path / "one/items.jsonl")] == ["b1", "=1+1"]
    assert len(read_jsonl(tmp_path / "all/items.jsonl")) == len(get_sample().items)

    contents_before = stack.dump_contents()
    file_arguments = ("--items", "all/items.jsonl", "--ratings", "all/ratings.jsonl")
    assert "failed" not in stack.run_cli("send", *file_arguments)
    assert stack.wait_until_idle().dump_contents() == contents_before
    assert "Model 1 is current" in stack.run_cli("train", *file_arguments, "--encoder", "none", "--out", "again")


def test_dead_letters_are_resent_once_except_for_erased_users(stack, tmp_path):
    stack.publish_ratings(
        *({"user_id": user, "item_id": "b1", "rating": 9} for user in ("kept", "erased"))
    ).wait_until_idle()
    stack.run_cli("forget", "erased")
    records = [json.loads(line) for line in stack.run_cli("dead-letters", "list", "--json").splitlines()]
    assert [(record["key"], record["reason"]) for record in records] == [
        ("kept", "rating 9 is off the scale of 0 to 5")
    ]
    assert " ".join(records[0]) == "reason topic partition offset time key value truncated schema_ids"

    files = get_sample().write_files(tmp_path)
    stack.run_cli("train", "--items", files["items"], "--scale", "0,10", "--positive", "7", "--encoder", "none")
    assert stack.wait_until_idle().workers[0].get_status()["model"] == "2"
    assert stack.run_cli("dead-letters", "resend") == "1 sent again\n"
    assert stack.wait_until_idle().read_user_list("kept", "books")
    assert stack.read_user_list("erased", "books") is None
    assert stack.run_cli("dead-letters", "resend") == "No dead letters are waiting.\n"
