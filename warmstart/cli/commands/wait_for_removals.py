"""`warmstart wait-for-removals`: wait until a restored Redis holds nothing that has been removed."""

import time
from argparse import Namespace

from warmstart.cli.polling import wait_until
from warmstart.common.errors import UserError
from warmstart.schemas.settings import Settings
from warmstart.store.coordination import offset_store, shared_state
from warmstart.store.redis.client import RedisClient
from warmstart.store.users import user_scans
from warmstart.worker.kafka.metadata import KafkaMetadata
from warmstart.worker.recovery.follower import get_partition_ids, read_log_id
from warmstart.worker.recovery.restorer import CATALOGUE_FOLLOWER, ERASURE_FOLLOWER


def run(settings: Settings, options: Namespace) -> None:
    client = RedisClient(settings)
    metadata = KafkaMetadata(settings)
    deadline = time.monotonic() + options.timeout
    topic = metadata.describe_topics([settings.changelog_topic])[settings.changelog_topic]
    end_offsets = metadata.get_end_offsets(topic)

    def has_read_changelog(follower_name: str) -> bool:
        redis_generation = shared_state.read_state(client).redis_generation
        partition_ids = get_partition_ids(follower_name, topic, read_log_id(client, topic), redis_generation)
        offsets = offset_store.read_offsets(client, partition_ids)
        return all(offset >= end for offset, end in zip(offsets, end_offsets, strict=True))

    try:
        wait_until(
            client, lambda: has_read_changelog(CATALOGUE_FOLLOWER) and has_read_changelog(ERASURE_FOLLOWER), deadline
        )
        catalogue_version = shared_state.read_state(client).catalogue_version
        wait_until(
            client, lambda: user_scans.has_reached_version(client, catalogue_version, removals_only=True), deadline
        )
    except UserError:
        raise UserError(
            f"Redis at {client.address} may still hold removed users or items. "
            "Check that a worker is running against it, or wait longer with --timeout."
        ) from None
    print("Redis holds no erased user, and no list holds a deleted or blocked item.")
