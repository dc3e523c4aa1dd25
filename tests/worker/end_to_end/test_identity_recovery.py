"""Profiles and merges through real Kafka, two workers and a three-node Redis Cluster."""

import json
import random

import msgspec
import redis
from confluent_kafka import TopicPartition
from confluent_kafka.admin import AdminClient

from tests.support.redis_servers import connect_admin, start_cluster
from tests.support.reference_identities import (
    USER_IDS,
    compute_expected_accounts,
    generate_random_events,
    resolve_accounts,
)
from tests.support.stack import Stack
from warmstart.schemas.settings import Settings
from warmstart.schemas.times import HOUR_MS, get_current_time_ms
from warmstart.store.redis.client import RedisClient
from warmstart.store.users import identity_store


def test_identities_survive_topic_retention_and_redis_data_loss(
    tmp_path, real_kafka, prefix, model_directory, start_redis
):
    nodes = start_cluster(start_redis, 3)
    rng = random.Random(0)
    client = RedisClient(Settings(redis=nodes[0].url, prefix=prefix))
    events = [*generate_random_events(rng, 40, get_current_time_ms() - HOUR_MS)]
    with Stack(
        tmp_path, real_kafka, nodes[0].url, prefix, model_directory, redis.RedisCluster.from_url(nodes[0].url)
    ) as stack:
        other_worker = stack.start_worker(ready=False)
        worker = stack.start_worker()
        other_worker.wait_until_ready()
        for event in rng.sample(events * 2, len(events) * 2):
            stack.produce("ratings", event, partition=rng.randrange(4))
        stack.publish_ratings(
            {"op": "profile", "user_id": "cy", "interests": ["astronomy"], "attributes": {"age": 15}},
            {"op": "profile", "user_id": "newcomer", "interests": ["astronomy"]},
            {"op": "merge", "user_id": "cy", "from": "phone"},
            *(
                {"user_id": "phone", "item_id": "b1", "weight": 2, "timestamp": get_current_time_ms() - n * HOUR_MS}
                for n in (1, 2)
            ),
        ).wait_until_idle()

        expected = compute_expected_accounts(events)
        owner_by_id = resolve_accounts(events)
        assert any(len(account.linked_ids) > 2 and account.items for account in expected.values())
        assert {user_id for user_id in USER_IDS if stack.read_user_list(user_id, "films")} == set(expected)
        assert all(
            identity_store.read_combined_history(client, user_id).decode_item_ids() == list(account.items)
            for user_id, account in expected.items()
        )

        def get_json(path):
            return json.loads(worker.http_get(path)[1])

        for user_id in ("cy", "phone"):
            [entry] = get_json(f"/v1/history?user={user_id}")["entries"]
            assert (entry["item_id"], entry["count"], entry["weight"]) == ("b1", 2, 4)
            api_items = get_json(f"/v1/user?user={user_id}&domain=films&size=30")["items"]
            assert [item["item_id"] for item in api_items] == stack.read_user_list("cy", "films")["items"]
        assert '"from":"phone"' in stack.run_command("show", "history", "phone")

        topic = f"{prefix}.ratings"
        end_offsets = [TopicPartition(topic, n, end) for n, (_, end) in enumerate(stack.get_offsets("ratings"))]
        kafka_admin = AdminClient({"bootstrap.servers": real_kafka})
        assert all(future.result().low_watermark for future in kafka_admin.delete_records(end_offsets).values())
        for node in nodes:
            connect_admin(node).flushall()
        stack.publish_ratings({"user_id": "phone", "item_id": "b2"}).wait_until_idle()
        assert {user_id: identity_store.resolve_owner_id(client, user_id) for user_id in USER_IDS} == owner_by_id
        assert stack.read_user_list("newcomer", "films")["items"]
        history = identity_store.read_combined_history(client, "cy")
        assert history.decode_item_ids() == ["b2"]
        assert stack.read_user_list("phone", "films") is None
        assert msgspec.to_builtins(history.get_profiles())[0]["attributes"] == {"age": 15}

        stack.run_command("forget", "phone")
        assert stack.read_user_list("cy", "films") is None
        assert identity_store.read_combined_history(client, "cy").get_profiles() is None
