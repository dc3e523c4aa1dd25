"""Tests that a deleted dead-letter topic or an oversized record cannot block an agent or a resend."""

import random

from confluent_kafka.admin import AdminClient, NewTopic

from tests.support.stack import Stack, wait_until
from warmstart.schemas import limits


def test_dead_letter_topic_is_recreated_and_resend_skips_oversized_records(
    tmp_path, real_kafka, redis_url, prefix, model_directory
):
    admin = AdminClient({"bootstrap.servers": real_kafka})
    dead_letter_topic = f"{prefix}.dead-letters"
    admin.create_topics([NewTopic(f"{prefix}.ratings", 1)])[f"{prefix}.ratings"].result()
    with Stack(tmp_path, real_kafka, redis_url, prefix, model_directory) as stack:
        stack.start_worker()
        stack.produce("ratings", b"first")
        stack.wait_until_idle()
        admin.delete_topics([dead_letter_topic])[dead_letter_topic].result()
        wait_until(lambda: dead_letter_topic not in admin.list_topics(timeout=30).topics, "the topic to be deleted")
        stack.produce("ratings", b"second")
        stack.publish_ratings({"user_id": "ana", "item_id": "b1"}).wait_until_idle()
        assert stack.read_user_list("ana", "books")
        assert [record.value() for record in stack.read_dead_letters()] == [b"second"]

        headers = {"reason": "none", "topic": f"{prefix}.ratings"}
        for size in (3 << 20, limits.MAX_EVENT_BYTES):  # too large for an event, and for this ratings topic
            stack.produce("dead-letters", random.Random(0).randbytes(size), headers=headers)
        for _ in range(2):  # as after a crash
            origin = {"partition": "0", "offset": "9", "timestamp": "1700000000000"}
            stack.produce("dead-letters", {"user_id": "bo", "item_id": "b1"}, headers=headers | origin)
        stack.flush()
        assert stack.run_command("dead-letters", "resend") == "2 sent again; 2 left out, being too large\n"
        assert stack.wait_until_idle().read_user_list("bo", "books")

        dead_letter_count = len(stack.read_dead_letters())
        stack.redis.delete(*(f"{prefix}:{key}" for key in stack.scan_keys()))
        wait_until(lambda: stack.read_user_list("bo", "books"), "the rebuild")
        assert len(stack.wait_until_idle().read_dead_letters()) == dead_letter_count
