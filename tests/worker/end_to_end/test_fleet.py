"""Tests that the fleet's active model and settings change only on an explicit request."""

import shutil

import pytest
from msgspec.structs import replace

from tests.support.stack import Stack, wait_until
from warmstart.ranking.model import versions
from warmstart.schemas.settings import Settings
from warmstart.store.coordination import fleet, shared_state
from warmstart.store.redis.client import RedisClient

pytestmark = pytest.mark.slow

BASE_CONFIGURATION = fleet.WorkerConfiguration("old", "model", 1, '{"list_size":30}', "1.0", "0 1")
OTHER_SETTINGS = replace(BASE_CONFIGURATION, fingerprint="other", settings='{"list_size":10}')
NEXT_RELEASE = replace(BASE_CONFIGURATION, fingerprint="next", release="1.1", precedence="0 2")


def is_on_standby(worker, subject):
    worker.wait_until(lambda: "this worker writes no list" in worker.read_log(), "the mismatch to be logged", 60)
    return worker.get_metric("warmstart_disagreement", about=subject) == 1 and not worker.is_ready()


def test_worker_with_older_model_or_different_settings_writes_no_list(
    tmp_path, real_kafka, redis_url, prefix, model_directory
):
    older_directory, newer_directory = (
        shutil.copytree(model_directory, tmp_path / name) for name in ("older", "newer")
    )
    versions.activate_version(
        newer_directory, versions.save_model(versions.load_model(newer_directory), newer_directory)
    )
    users = [f"u{n}" for n in range(20)]

    def publish_views(item):
        return stack.publish_ratings(*({"user_id": user, "item_id": item} for user in users)).wait_until_idle()

    def get_models_and_list_sizes():
        return {
            (value["model"], len(value["items"])) for name, value in stack.dump_lists().items() if "item:" not in name
        }

    with Stack(tmp_path, real_kafka, redis_url, prefix, newer_directory) as stack:
        first_worker = stack.start_worker()
        publish_views("b1")
        older_model_worker = stack.start_worker(ready=False, model=older_directory)
        other_settings_worker = stack.start_worker(ready=False, list_size=10)
        assert is_on_standby(older_model_worker, "model")
        assert is_on_standby(other_settings_worker, "settings")
        assert "differ in list_size." in other_settings_worker.read_log()
        stack.stop_worker(other_settings_worker)
        stack.workers.remove(older_model_worker)
        publish_views("b2")
        assert get_models_and_list_sizes() == {("2", 30)}

        versions.activate_version(older_directory, "1")
        assert is_on_standby(first_worker, "model")
        stack.workers = [older_model_worker.wait_until_ready()]
        publish_views("b3")
        assert get_models_and_list_sizes() == {("1", 30)}

        stack.workers = [stack.start_worker(model=older_directory, list_size=10, settings_version=1)]
        wait_until(lambda: not older_model_worker.is_ready(), "the worker with the old settings to go on standby")
        publish_views("b4")
        assert is_on_standby(older_model_worker, "settings")
        assert get_models_and_list_sizes() == {("1", 10)}


@pytest.fixture
def client(redis_url, prefix):
    shared_state.initialise_state(client := RedisClient(Settings(redis=redis_url, prefix=prefix)))
    fleet.send_heartbeat(client, "first", BASE_CONFIGURATION, [])
    return client


def get_active_fingerprint_after_heartbeat(client, configuration, **options):
    fleet.send_heartbeat(client, "second", configuration, [], **options)
    return shared_state.read_state(client).model


def test_newer_release_becomes_active_and_older_release_does_not(client):
    assert (
        get_active_fingerprint_after_heartbeat(client, NEXT_RELEASE)
        == get_active_fingerprint_after_heartbeat(client, BASE_CONFIGURATION)
        == "next"
    )


def test_lease_expiry_activates_different_settings_but_not_an_older_model(client):
    assert get_active_fingerprint_after_heartbeat(client, OTHER_SETTINGS) == "old"
    client.execute("HSET", client.get_shared_key("state"), "model_until", 0)
    assert (
        get_active_fingerprint_after_heartbeat(
            client, replace(BASE_CONFIGURATION, fingerprint="older", model="older", chosen_at=0)
        )
        == "old"
    )
    assert get_active_fingerprint_after_heartbeat(client, OTHER_SETTINGS, may_replace_settings=False) == "old"
    assert get_active_fingerprint_after_heartbeat(client, OTHER_SETTINGS) == "other"
