"""A Kafka producer for the command line that reports every delivery failure."""

import time
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any, Self

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer, TopicPartition

from warmstart.common.errors import UserError
from warmstart.schemas import limits
from warmstart.schemas.kafka import TOO_LARGE_ERRORS, build_client_config
from warmstart.schemas.settings import Settings

CONNECT_TIMEOUT_SECONDS = 10.0
DELIVERY_TIMEOUT_SECONDS = 60.0  # also limits the wait for a worker to consume from the mock broker

# librdkafka's mock broker, which the demo uses, silently retains only the last 5 MiB of a partition.
# That must hold the uncommitted bytes, one check interval and one event of the maximum size.
_MOCK_MAX_UNCOMMITTED_BYTES = 5 << 19
_MOCK_CHECK_INTERVAL_BYTES = 1 << 20
_RECORD_OVERHEAD_BYTES = 20
_SAFE_RECORD_BYTES = 1 << 16  # every topic is assumed to accept records of this size


class RecordTooLargeError(UserError):
    """Kafka rejected a record for exceeding its topic's size limit."""


class Publisher:
    """A single-threaded producer that flushes on leaving its `with` block. It is uncompressed, for Event Hubs."""

    def __init__(self, settings: Settings) -> None:
        self._brokers = settings.kafka
        self._failures: list[tuple[str | None, KafkaError]] = []  # (topic, error)
        self._last_connection_error = "no answer"
        config = build_client_config(settings) | {
            "acks": "all",
            "batch.size": 1 << 18,
            "linger.ms": 20,
            "message.max.bytes": limits.MAX_DEAD_LETTER_BYTES,
            "message.timeout.ms": int(DELIVERY_TIMEOUT_SECONDS * 1000),
            "partitioner": "murmur2_random",
            "queue.buffering.max.kbytes": 1 << 16,
            "error_cb": self._on_client_error,
            "on_delivery": self._on_delivery,
        }
        self._throttle: _MockBrokerThrottle | None = None
        try:
            self._producer = Producer(config | {"delivery.report.only.error": True})
        except KafkaException as error:
            raise UserError(f"The Kafka settings cannot be used: {error.args[0].str()}.") from None
        try:
            cluster_id = self._producer.list_topics(timeout=CONNECT_TIMEOUT_SECONDS).cluster_id or ""
            if cluster_id.startswith("mockCluster"):
                self._producer = Producer(config)
                self._throttle = _MockBrokerThrottle(settings)
        except KafkaException:
            self._producer.poll(0)
            raise UserError(
                f"Cannot reach Kafka at {self._brokers} ({self._last_connection_error}). "
                "Start it, or check the kafka settings."
            ) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        try:
            if exception_type is None:
                self.flush()
        finally:
            self.close()

    def publish(
        self,
        topic: str,
        key: bytes | str | None,
        value: bytes | str | None,
        timestamp_ms: int | None = None,
        headers: list[tuple[str, bytes | str | None]] | None = None,
    ) -> None:
        """Queue one record. `timestamp_ms` is its Kafka timestamp, by default the current time."""
        if self._throttle and self._throttle.add_and_check_due(key, value):
            self.flush()
            self._throttle.wait_for_capacity()
        while True:
            try:
                return self._producer.produce(topic, value, key, timestamp=timestamp_ms or 0, headers=headers)
            except BufferError:
                self._producer.poll(0.01)
                self._raise_on_failure()
            except KafkaException as error:
                self._failures.append((topic, error.args[0]))
                self._raise_on_failure()

    def try_publish(
        self,
        topic: str,
        key: bytes | None,
        value: bytes | None,
        timestamp_ms: int | None = None,
        headers: list[tuple[str, bytes | str | None]] | None = None,
    ) -> bool:
        """Publish one record and return True, or return False if it is too large for `topic`."""
        if _estimate_record_bytes(key, value) <= _SAFE_RECORD_BYTES:
            self.publish(topic, key, value, timestamp_ms, headers)
            return True
        self.flush()  # Kafka rejects whole batches, so send this record in a batch of its own
        try:
            self.publish(topic, key, value, timestamp_ms, headers)
            self.flush()
        except RecordTooLargeError:
            return False
        return True

    def publish_all(self, topic: str, records: Iterable[tuple[bytes, bytes]]) -> None:
        """Queue (key, value) records."""
        for key, value in records:
            self.publish(topic, key, value)
        self._producer.poll(0)
        self._raise_on_failure()

    def flush(self) -> None:
        """Wait until all queued records are delivered. Raises `UserError` if any is rejected or times out."""
        while self._producer.flush(0.2) and not self._failures:  # short timeouts keep Ctrl-C responsive
            pass
        self._raise_on_failure()

    def close(self) -> None:
        """Discard all unflushed records and release the throttle's consumer."""
        self._producer.purge()
        self._producer.poll(0)
        if self._throttle:
            self._throttle.close()

    def _raise_on_failure(self) -> None:
        if self._failures:
            topic, error = self._failures[0]
            self._failures = []
            raise (RecordTooLargeError if error.name() in TOO_LARGE_ERRORS else UserError)(
                f"Kafka at {self._brokers} did not accept every event ({topic}: {error.str()}). "
                "Fix the cause and run the command again; duplicate events are harmless."
            )

    def _on_client_error(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._last_connection_error = error.str()

    def _on_delivery(self, error: KafkaError | None, record: Message) -> None:
        if error:
            self._failures.append((record.topic(), error))
        elif self._throttle:
            self._throttle.track_record(record)


def _estimate_record_bytes(key: Any, value: Any) -> int:
    return _RECORD_OVERHEAD_BYTES + sum(
        len(part.encode() if isinstance(part, str) else part or b"") for part in (key, value)
    )


class _MockBrokerThrottle:
    """Backpressure for the mock broker: tracks, per partition, the bytes that the workers have not committed."""

    def __init__(self, settings: Settings) -> None:
        self._topics = (settings.ratings_topic, settings.items_topic)
        options = {"group.id": settings.prefix, "enable.auto.commit": False, "enable.partition.eof": True}
        self._consumer = Consumer(build_client_config(settings) | options | {"fetch.wait.max.ms": 10})
        self._uncommitted: dict[tuple[Any, Any], deque[tuple[Any, int]]] = defaultdict(deque)  # (offset, bytes)
        self._bytes_since_check = _MOCK_CHECK_INTERVAL_BYTES  # so that the first record checks the existing backlog
        self._load_backlog()

    def add_and_check_due(self, key: Any, value: Any) -> bool:
        """Add a record's size to the running total, and return whether to wait for capacity before sending it."""
        is_due = self._bytes_since_check >= _MOCK_CHECK_INTERVAL_BYTES
        self._bytes_since_check = _estimate_record_bytes(key, value) + (0 if is_due else self._bytes_since_check)
        return is_due

    def track_record(self, record: Message) -> None:
        if record.topic() in self._topics:
            self._uncommitted[record.topic(), record.partition()].append(
                (record.offset(), _estimate_record_bytes(record.key(), record.value()))
            )

    def wait_for_capacity(self) -> None:
        """Block until no partition exceeds `_MOCK_MAX_UNCOMMITTED_BYTES`. Raises `UserError` if commits stall."""
        deadline = time.monotonic() + DELIVERY_TIMEOUT_SECONDS
        while full_partitions := [
            partition
            for partition, records in self._uncommitted.items()
            if sum(size for _, size in records) > _MOCK_MAX_UNCOMMITTED_BYTES
        ]:
            if time.monotonic() > deadline:
                raise UserError(
                    "The demo's broker is full, and no worker is reading from it. Start a worker, then send again."
                )
            time.sleep(0.05)
            for commit in self._fetch_committed_offsets([TopicPartition(*partition) for partition in full_partitions]):
                records = self._uncommitted[commit.topic, commit.partition]
                while records and records[0][0] < commit.offset:
                    records.popleft()
                    deadline = time.monotonic() + DELIVERY_TIMEOUT_SECONDS

    def close(self) -> None:
        self._consumer.close()

    def _fetch_committed_offsets(self, partitions: list[TopicPartition]) -> list[TopicPartition]:
        try:
            return self._consumer.committed(partitions, CONNECT_TIMEOUT_SECONDS) if partitions else []
        except KafkaException as error:
            raise UserError(f"The demo's broker has stopped answering: {error.args[0].str()}.") from None

    def _load_backlog(self) -> None:
        """Track the uncommitted records that earlier commands left on the broker."""
        topic_metadata = self._consumer.list_topics(timeout=CONNECT_TIMEOUT_SECONDS).topics
        partitions = [
            TopicPartition(name, partition_id)
            for name in self._topics
            if name in topic_metadata
            for partition_id in topic_metadata[name].partitions
        ]
        lagging_partitions = []
        for commit in self._fetch_committed_offsets(partitions):
            low_offset, high_offset = self._consumer.get_watermark_offsets(commit, CONNECT_TIMEOUT_SECONDS)
            if (start_offset := max(low_offset, commit.offset)) < high_offset:
                lagging_partitions.append(TopicPartition(commit.topic, commit.partition, start_offset))
        self._consumer.assign(lagging_partitions)
        unfinished = {(partition.topic, partition.partition) for partition in lagging_partitions}
        while unfinished and (record := self._consumer.poll(CONNECT_TIMEOUT_SECONDS)) is not None:
            if record.error():
                unfinished.discard((record.topic() or "", record.partition() or 0))
            else:
                self.track_record(record)
        self._consumer.unassign()
