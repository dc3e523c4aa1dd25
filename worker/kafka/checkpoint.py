"""Offset checkpoints in Redis.

No event is lost because writes go in this order: results to Redis, offsets to Redis, commit to Kafka.
"""

import logging
import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Protocol

from aiokafka import ConsumerRecord, TopicPartition

from warmstart.common.errors import Unavailable
from warmstart.store.coordination import backlog, offset_store, shared_state
from warmstart.store.coordination.shared_state import SharedState
from warmstart.store.redis.client import RedisClient
from warmstart.worker import metrics
from warmstart.worker.kafka.metadata import KafkaMetadata, TopicInfo

Offsets = Mapping[TopicPartition, int]
log = logging.getLogger(__name__)


class PartitionOffsets(NamedTuple):
    """A partition's earliest, committed and end offsets, as reported by Kafka."""

    earliest: int
    committed: int | None
    end: int


class StateRestorer(Protocol):
    changelog_backed_topics: list[str]  # topics whose committed records are all reflected in the changelog

    def restore(self) -> None: ...

    def get_dead_lettered_offsets(self) -> Mapping[str, set[int]]: ...


class Checkpoint:
    """Stores one agent's applied offsets in Redis, and detects data loss there.

    It must share the agent's Redis client and thread, so that a saved offset implies the agent's writes.
    """

    def __init__(self, client: RedisClient, metadata: KafkaMetadata, restorer: StateRestorer) -> None:
        self.saved_offsets: Offsets = {}  # offsets stored in Redis, and so safe to commit
        self._client = client
        self._metadata = metadata
        self._restorer = restorer
        self._restored_generation = ""  # the Redis generation at the last restore
        self._topics: dict[str, TopicInfo] = {}
        self._dead_lettered_offsets: dict[tuple[str, int], set[int]] = {}
        self._connection_count: int | None = None
        self._rebuild_end_offsets: Offsets = {}  # the offsets at which a running rebuild is complete
        self._rebuild_started_at = 0.0

    def resume(self, partition_offsets: Mapping[TopicPartition, PartitionOffsets]) -> Offsets:
        """Return each partition's start offset: the committed one, or Redis's if Redis is behind the commit."""
        self.saved_offsets = {}
        self._topics = self._metadata.describe_topics(
            {*self._topics, *(partition.topic for partition in partition_offsets)}
        )
        self._metadata.consumed_topics.update(self._topics)
        claim = offset_store.register_partitions(self._client, [*map(self._get_partition_id, partition_offsets)])
        stored_offsets = {
            partition: claim.offsets[self._get_partition_id(partition)] for partition in partition_offsets
        }
        _report_recreated_topics(
            {partition.topic for partition in partition_offsets if self._get_partition_id(partition) in claim.replaced}
        )
        lagging_partitions = [
            partition
            for partition, bounds in partition_offsets.items()
            if stored_offsets[partition] < (bounds.committed or 0)
        ]
        # A cluster node may have failed over and lost only rewritten lists, which the offsets would not show.
        has_reconnected = self._connection_count not in (None, self._client.connection_count)
        may_have_failed_over = self._client.is_cluster and has_reconnected
        shared_state.initialise_state(self._client, after_loss=bool(lagging_partitions) or may_have_failed_over)
        start_offsets = {
            partition: _choose_start_offset(bounds, stored_offsets[partition])
            for partition, bounds in partition_offsets.items()
        }
        offset_store.reset_offsets(self._client, self._key_by_partition_id(start_offsets))
        if lagging_partitions:
            self._report_rebuild_start(
                {partition: partition_offsets[partition] for partition in lagging_partitions}, start_offsets
            )
        for partition, bounds in partition_offsets.items():
            log.debug(
                "Partition %s resumes at offset %d (earliest %d, committed %s, end %d, stored in Redis %d)",
                _format_partition(partition),
                start_offsets[partition],
                *bounds,
                stored_offsets[partition],
            )
            _report_truncation(partition, bounds, stored_offsets[partition])
            is_in_changelog = partition.topic in self._restorer.changelog_backed_topics
            _report_lost_events(
                partition, bounds, max(stored_offsets[partition], (bounds.committed or 0) * is_in_changelog)
            )
        self.saved_offsets = start_offsets
        self._connection_count = self._client.connection_count
        return start_offsets

    def restore_state(self) -> None:
        """Replay the changelog into Redis, and load the offsets that were dead-lettered earlier.

        Call this after `resume` and before the first record.
        """
        self._restored_generation = shared_state.read_state(self._client).redis_generation
        self._restorer.restore()
        dead_lettered = self._restorer.get_dead_lettered_offsets()
        offsets_to_skip: dict[tuple[str, int], set[int]] = {}
        for partition, start_offset in self.saved_offsets.items():
            offsets = dead_lettered.get(self._get_partition_id(partition), ())
            if upcoming_offsets := {offset for offset in offsets if offset >= start_offset}:
                offsets_to_skip[partition] = upcoming_offsets
        self._dead_lettered_offsets = offsets_to_skip
        log.debug("The replay will skip %d dead-lettered records", sum(map(len, offsets_to_skip.values())))

    def require_restored(self, state: SharedState) -> None:
        """Raise `Unavailable` if Redis may have lost data since `restore_state`.

        Agents call this between reading `state` and making a permanent decision based on the read.
        """
        self._require_same_connection()
        if state.redis_generation != self._restored_generation:
            raise Unavailable("Redis has lost data since the changelog was restored, and must be rebuilt.")

    def skip_dead_lettered(self, records: list[ConsumerRecord]) -> list[ConsumerRecord]:
        """Return `records` without those already dead-lettered, so that a replay rejects the same ones."""
        if dead_lettered := self._dead_lettered_offsets:
            return [
                record
                for record in records
                if record.offset not in dead_lettered.get((record.topic, record.partition), ())
            ]
        return records

    def has_recreated_topic(self) -> bool:
        """Return whether a topic was deleted and recreated, which its offsets need not reveal. Thread-safe."""
        topic_ids = {name: topic.id for name, topic in self._topics.items() if topic.id}
        return bool(topic_ids) and any(
            topic.id != topic_ids[name] for name, topic in self._metadata.describe_topics(topic_ids).items()
        )

    def save_offsets(self, applied_offsets: Offsets, end_offsets: Offsets) -> None:
        """Store `applied_offsets` and the backlog in Redis. Raise `Unavailable` if Redis may have lost writes."""
        previous_offsets = self._key_by_partition_id(self.saved_offsets)
        new_offsets = self._key_by_partition_id(applied_offsets)
        self._require_same_connection()
        if not offset_store.advance_offsets(self._client, previous_offsets, new_offsets):
            raise Unavailable("Redis has lost recent writes: its offsets are behind the last checkpoint.")
        backlog.record_lag(
            self._client,
            {
                _format_partition(partition): max(end_offsets[partition] - offset, 0)
                for partition, offset in applied_offsets.items()
            },
        )
        self._require_same_connection()
        self.saved_offsets = dict(applied_offsets)
        if self._rebuild_end_offsets:
            self._report_rebuild_progress()

    def is_intact(self, client: RedisClient) -> bool:
        """Return whether Redis still has the saved offsets. Other threads call this with their own `client`."""
        saved_offsets = self.saved_offsets
        stored_offsets = (
            offset_store.read_offsets(client, [*map(self._get_partition_id, saved_offsets)]) if saved_offsets else []
        )
        return all(stored >= expected for stored, expected in zip(stored_offsets, saved_offsets.values(), strict=True))

    def _report_rebuild_start(
        self, lagging_partitions: Mapping[TopicPartition, PartitionOffsets], start_offsets: Offsets
    ) -> None:
        metrics.redis_rebuilds.inc()
        self._rebuild_started_at = time.monotonic()
        self._rebuild_end_offsets = {
            partition: min(bounds.committed or 0, bounds.end) for partition, bounds in lagging_partitions.items()
        }
        log.critical(
            "Redis holds less than was committed for %s. Rebuilding from Kafka: %d offsets to replay.",
            format_partitions(lagging_partitions),
            sum(max(end - start_offsets[partition], 0) for partition, end in self._rebuild_end_offsets.items()),
        )

    def _report_rebuild_progress(self) -> None:
        """Log the progress of the running rebuild, ignoring partitions that were reassigned to other workers."""
        remaining_counts = {
            partition: max(end - self.saved_offsets[partition], 0)
            for partition, end in self._rebuild_end_offsets.items()
            if partition in self.saved_offsets
        }
        if remaining_count := sum(remaining_counts.values()):
            log.debug("The rebuild has %d offsets left to replay", remaining_count)
            return
        if remaining_counts:
            elapsed_seconds = time.monotonic() - self._rebuild_started_at
            log.info("Finished replaying %s into Redis in %.1f s", format_partitions(remaining_counts), elapsed_seconds)
        self._rebuild_end_offsets = {}

    def _key_by_partition_id(self, offsets: Offsets) -> dict[str, int]:
        return {self._get_partition_id(partition): offset for partition, offset in offsets.items()}

    def _get_partition_id(self, partition: TopicPartition) -> str:
        return self._topics[partition.topic].get_partition_id(partition.partition)

    def _require_same_connection(self) -> None:
        if self._client.connection_count != self._connection_count:
            raise Unavailable("Redis was reconnected and may have lost writes, so the latest events will be replayed.")


def format_partitions(partitions: Iterable[TopicPartition]) -> str:
    return ", ".join(map(_format_partition, partitions)) or "no partitions"


def _format_partition(partition: TopicPartition) -> str:
    return f"{partition.topic}:{partition.partition}"


def _choose_start_offset(bounds: PartitionOffsets, stored_offset: int) -> int:
    start = min(bounds.committed or 0, stored_offset)
    is_truncated = max(bounds.committed or 0, stored_offset) > bounds.end
    return start if bounds.earliest <= start and not is_truncated else bounds.earliest


def _report_recreated_topics(topics: Iterable[str]) -> None:
    for topic in topics:
        metrics.replaced_topics.inc()
        log.critical(
            "The topic %s was deleted and recreated, and is consumed from its first offset. "
            "Events in the deleted topic that were not applied to Redis are lost.",
            topic,
        )


def _report_truncation(partition: TopicPartition, bounds: PartitionOffsets, stored_offset: int) -> None:
    if (applied_offset := max(stored_offset, bounds.committed or 0)) > bounds.end:
        metrics.truncated_logs.inc()
        log.critical(
            "Kafka has truncated %s from offset %d to %d, as after an unclean leader election. It is consumed from "
            "its first offset. Truncated events that were not applied to Redis are lost, and a rebuild would lack the "
            "others: back up Redis now.",
            _format_partition(partition),
            applied_offset,
            bounds.end,
        )


def _report_lost_events(partition: TopicPartition, bounds: PartitionOffsets, stored_offset: int) -> None:
    if stored_offset < bounds.earliest and (bounds.committed is not None or stored_offset):
        metrics.lost_events.inc(bounds.earliest - stored_offset)
        log.critical(
            "EVENTS LOST: Kafka no longer has offsets %d to %d of %s, and Redis lacks them. "
            "Restore a backup of Redis, or backfill with `warmstart send`.",
            *(stored_offset, bounds.earliest - 1, _format_partition(partition)),
        )
