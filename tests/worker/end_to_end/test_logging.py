"""Tests that a worker logs each phase, at the configured level and without user ids."""

import pytest

from tests.support.stack import Stack

USER_ID = "user-that-must-not-be-logged"
INFO_MESSAGES = ("INFO Serving model 1.", "INFO This worker is the leader", "INFO Finished the full rewrite")


@pytest.mark.parametrize("log_level", ["info", "debug"])
def test_worker_logs_each_phase(tmp_path, kafka, redis_url, prefix, model_directory, log_level):
    with Stack(tmp_path, kafka, redis_url, prefix, model_directory) as stack:
        worker = stack.start_worker("--log-level", log_level)
        stack.publish_ratings({"user_id": USER_ID, "item_id": "b1"}).wait_until_idle()
        worker.wait_until(lambda: all(message in worker.read_log() for message in INFO_MESSAGES), "the phase messages")
        assert ("DEBUG Published a snapshot" in worker.read_log()) == (log_level == "debug")
        assert USER_ID not in worker.read_log()
