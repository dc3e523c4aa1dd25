"""The compacted topic, written only by workers, for state that must outlive Redis and the event topics.

Each value is self-contained and can be merged into Redis in any order. Its key is its kind plus the
digest of the value, so a slow worker's record never replaces a newer one, as it would under a shared
key. A record is removed only by a tombstone, which a worker writes after a record that supersedes it.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from confluent_kafka import Consumer, KafkaError, Message, TopicPartition

from warmstart.common.errors import Unavailable, UserError
from warmstart.schemas.kafka import build_client_config
from warmstart.schemas.settings import Settings
from warmstart.worker.kafka import topics
from warmstart.worker.kafka.dead_letters import KafkaProducer
from warmstart.worker.kafka.metadata import KafkaMetadata, MissingTopic, TopicInfo

_MAX_PAGE_RECORDS = 1000
_MAX_PAGE_BYTES = 4 << 20


class ChangelogPage(NamedTuple):
    values: dict[str, list[bytes]]  # by record kind
    next_offsets: list[int]  # by partition, the first offset of the next page


class Changelog:
    """Reads and writes the changelog topic. Thread-safe."""

    def __init__(self, settings: Settings, producer: KafkaProducer, metadata: KafkaMetadata) -> None:
        self.topic_name = settings.changelog_topic
        self.producer = producer
        self.metadata = metadata
        self._settings = settings
        self.was_truncated = False
        """Whether the log was seen to lose acknowledged records. Whoever has it refilled resets this."""
        self._topic_id = ""
        self._known_end_offsets: dict[int, int] = {}  # by partition, as last seen in this topic

    def write_records(self, kind: str, values: Sequence[bytes]) -> list[int]:
        """Write `values` and wait for acknowledgement. Return the indices of those too large for the topic."""
        return self._send_records([(_make_record_key(kind, value), value, []) for value in values])

    def write_tombstones(self, kind: str, values: Sequence[bytes]) -> None:
        """Write a tombstone for each of `values`, so that compaction removes them."""
        self._send_records([(_make_record_key(kind, value), None, []) for value in values])

    def get_end_offsets(self, topic: TopicInfo) -> list[int]:
        """Return the end offset of each partition, and set `was_truncated` if one has moved back."""
        earlier_end_offsets = dict(self._known_end_offsets)
        end_offsets = self.metadata.get_end_offsets(topic)
        if any(end < earlier_end_offsets.get(partition, 0) for partition, end in enumerate(end_offsets)):
            self.was_truncated = True
        self._known_end_offsets.update(enumerate(end_offsets))
        return end_offsets

    def allow_segment_roll(self) -> None:
        """Append an empty record. Kafka compacts only closed segments, and closes an old one only on an append."""
        self.write_tombstones("roll", [b""])

    def describe_topic(self) -> TopicInfo:
        """Return the topic's metadata. If it was deleted, recreate it and raise `MissingTopic`."""
        try:
            topic = self.metadata.describe_topics([self.topic_name])[self.topic_name]
        except MissingTopic:
            self.producer.recreate_topic(self.topic_name)
            raise
        if topic.id != self._topic_id:
            self._topic_id = topic.id
            self._known_end_offsets = {}
            self.was_truncated = False
        return topic

    def require_compaction(self) -> None:
        """Raise `UserError` if the topic's cleanup.policy is anything but "compact"."""
        config = topics.get_topic_configs(self._settings, [self.topic_name]).get(self.topic_name, {})
        policy = config.get("cleanup.policy", "compact")
        if policy != "compact":
            raise UserError(
                f"The topic {self.topic_name} has cleanup.policy={policy}, so Kafka would drop erasures and items "
                "from it. Set cleanup.policy=compact."
            )

    def read_pages(self, offsets: Sequence[int]) -> Iterator[ChangelogPage]:
        """Yield pages of records from `offsets`, one per partition, until every partition reaches its end."""
        options = {"group.id": self._settings.prefix, "enable.auto.commit": False, "enable.partition.eof": True}
        options |= {"auto.offset.reset": "earliest", "fetch.wait.max.ms": 10, "fetch.queue.backoff.ms": 10}
        options |= {"queued.max.messages.kbytes": 1 << 14}
        offsets = list(offsets)
        pending_partitions = set(range(len(offsets)))
        with closing(Consumer(build_client_config(self._settings) | options)) as consumer:
            consumer.assign(
                [TopicPartition(self.topic_name, partition, offset) for partition, offset in enumerate(offsets)]
            )
            while pending_partitions:
                yield ChangelogPage(self._read_page(consumer, offsets, pending_partitions), list(offsets))

    def _send_records(self, records: Sequence[tuple[bytes, bytes | None, list[Any]]]) -> list[int]:
        """Send `records`, and set `was_truncated` if one is given an offset that an earlier record had."""
        earlier_end_offsets = dict(self._known_end_offsets)

        def record_offset(message: Message) -> None:
            partition = message.partition() or 0
            if (offset := message.offset()) is None:
                return
            if offset < earlier_end_offsets.get(partition, 0):
                self.was_truncated = True
            self._known_end_offsets[partition] = offset + 1

        return self.producer.send_records(self.topic_name, records, record_offset)

    def _read_page(
        self, consumer: Consumer, offsets: list[int], pending_partitions: set[int]
    ) -> dict[str, list[bytes]]:
        """Return the next page's values by kind.

        Advances `offsets` in place, and removes partitions that reach their end from `pending_partitions`.
        """
        values = defaultdict(list)
        byte_count = 0
        for _ in range(_MAX_PAGE_RECORDS):
            message = consumer.poll(topics.TIMEOUT_SECONDS)
            error = message.error() if message is not None else None
            if message is None or (error and error.code() != KafkaError._PARTITION_EOF):
                cause = error.str() if error else f"no response in {topics.TIMEOUT_SECONDS} s"
                raise Unavailable(f"Kafka failed to return records of {self.topic_name}: {cause}.")
            partition = message.partition() or 0
            offsets[partition] = (message.offset() or 0) + (not error)
            if error:
                pending_partitions.discard(partition)
            elif value := message.value():
                values[(message.key() or b"").partition(b":")[0].decode(errors="replace")].append(value)
                byte_count += len(value)
            if not pending_partitions or byte_count > _MAX_PAGE_BYTES:
                break
        return values


def _make_record_key(kind: str, value: bytes) -> bytes:
    return f"{kind}:{hashlib.blake2b(value, digest_size=16).hexdigest()}".encode()
