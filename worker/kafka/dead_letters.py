"""The worker's Kafka producer, and writing and reading of the dead-letter topic."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec
from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer, TopicPartition

from warmstart.common.errors import Unavailable, UserError
from warmstart.schemas import inputs, limits
from warmstart.schemas.kafka import TOO_LARGE_ERRORS, build_client_config
from warmstart.schemas.settings import Settings
from warmstart.store.history import history
from warmstart.store.redis.client import RedisClient
from warmstart.store.users import erasure_store, user_store
from warmstart.store.users.erasure_store import Erasure, RecordPosition
from warmstart.worker.kafka.topics import TIMEOUT_SECONDS, create_translators, ensure_topics
from warmstart.worker.sources.documents import Headers, get_schema_id_headers
from warmstart.worker.sources.translator import Translator

_JSON_SCALAR_PATTERN = rb'\s*:\s*("(?:[^"\\]|\\.)*+"|-?[0-9]+)'
_MAX_USER_ID_MATCHES = 100  # per field name in one value
log = logging.getLogger(__name__)


class RecordTooLarge(Unavailable):
    """A required record exceeds a topic's size limit. The write is retried until the limit is raised."""

    def __init__(self, topic: str) -> None:
        super().__init__(f"Kafka rejected a record as too large for {topic}. Raise the topic's max.message.bytes.")


class DeadLetter(NamedTuple):
    """A rejected record, with the reason and its original position."""

    reason: str
    topic: str
    partition: int
    offset: int
    timestamp_ms: int  # of the original record, or of the dead-letter record if that is earlier
    key: bytes | None
    value: bytes | None
    is_truncated: bool = False
    schema_id_headers: Headers = ()  # the original's schema id headers, which are needed to decode it again
    is_transient: bool = False  # a replay might accept the record; not written to the topic

    def build_headers(self) -> list[tuple[str, bytes | str | None]]:
        origin = {
            "topic": self.topic,
            "partition": self.partition,
            "offset": self.offset,
            "timestamp": self.timestamp_ms,
        }
        fields = {"reason": self.reason} | origin | ({"truncated": "true"} if self.is_truncated else {})
        return [*((name, str(value)) for name, value in fields.items()), *self.schema_id_headers]

    @property
    def origin(self) -> str:
        return f"{self.topic}:{self.partition}@{self.offset}"

    @staticmethod
    def from_record(record: Any, reason: str, is_transient: bool = False) -> "DeadLetter":
        """Create a dead letter from an aiokafka `ConsumerRecord`."""
        origin = record.topic, record.partition, record.offset, record.timestamp
        return DeadLetter(
            reason, *origin, record.key, record.value, False, get_schema_id_headers(record.headers), is_transient
        )


class RecentDeadLetters(NamedTuple):
    dead_letters: list[DeadLetter]  # newest first, excluding erased users
    total_count: int  # of records in the topic


class KafkaProducer:
    """Performs all of a worker's writes to Kafka, and waits for their acknowledgement."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._dead_letters_topic = settings.dead_letters_topic
        self._producer = _create_producer(settings)

    def send_dead_letters(self, dead_letters: Sequence[DeadLetter]) -> None:
        """Write `dead_letters` to the dead-letter topic, and wait until all are acknowledged."""
        # An oversized record would block the stream for ever, so send only its headers, which locate the original.
        oversized_indices = self.send_records(
            self._dead_letters_topic,
            [(dead_letter.key, dead_letter.value, dead_letter.build_headers()) for dead_letter in dead_letters],
        )
        truncated = [dead_letters[index]._replace(is_truncated=True) for index in oversized_indices]
        header_only_records = [(None, None, dead_letter.build_headers()) for dead_letter in truncated]
        if self.send_records(self._dead_letters_topic, header_only_records):
            raise RecordTooLarge(self._dead_letters_topic)
        log.warning(
            "%d dead letters, the first from %s: %r", len(dead_letters), dead_letters[0].origin, dead_letters[0].reason
        )

    def publish_record(self, topic: str, key: bytes, value: bytes) -> None:
        if self.send_records(topic, [(key, value, [])]):
            raise RecordTooLarge(topic)

    def recreate_topic(self, topic: str) -> None:
        """Create `topic` if it was deleted, and replace the producer, whose cached metadata would be stale."""
        try:
            ensure_topics(self._settings, only=[topic])
        except UserError as error:
            raise Unavailable(f"Kafka cannot accept records for {topic}. {error}") from None
        self._producer = _create_producer(self._settings)

    def send_records(
        self, topic: str, records: Sequence[tuple[Any, Any, Any]], on_written: Callable[[Message], None] | None = None
    ) -> list[int]:
        """Send `(key, value, headers)` records and wait for acknowledgement. Each one calls `on_written`.

        Return the indices of records that were too large. Any other failure raises `Unavailable`.
        """
        delivery_errors: dict[int, KafkaError | None] = {}
        producer = self._producer

        def record_delivery(index: int, error: KafkaError | None, message: Message) -> None:
            if on_written and not error:
                on_written(message)
            delivery_errors[index] = error

        for index, (key, value, headers) in enumerate(records):
            try:
                producer.produce(topic, value, key, headers=headers, on_delivery=partial(record_delivery, index))
            except KafkaException as error:
                delivery_errors[index] = error.args[0]
        while len(delivery_errors) < len(records):  # another thread's flush may run the delivery callback
            producer.flush(1)
        failures = {index: error for index, error in delivery_errors.items() if error}
        if delivery_error := next((error for error in failures.values() if error.name() not in TOO_LARGE_ERRORS), None):
            self.recreate_topic(topic)
            raise Unavailable(f"Kafka did not acknowledge records for {topic}: {delivery_error.str()}.")
        return list(failures)


def _create_producer(settings: Settings) -> Producer:
    options = {"acks": "all", "message.timeout.ms": 10_000, "topic.metadata.propagation.max.ms": 1000}
    size_options = {
        "message.max.bytes": limits.MAX_DEAD_LETTER_BYTES,
        "batch.size": 1 << 18,
        "queue.buffering.max.messages": 0,
    }
    return Producer(build_client_config(settings) | options | size_options)


def create_consumer(settings: Settings) -> Consumer:
    """Create a consumer of the dead-letter topic. Its group's offsets record which records were resent."""
    options = {"group.id": settings.dead_letters_topic, "enable.auto.commit": False, "enable.partition.eof": True}
    return Consumer(
        build_client_config(settings) | options | {"auto.offset.reset": "earliest", "fetch.wait.max.ms": 10}
    )


def get_offset_ranges(consumer: Consumer, topic: str) -> dict[int, tuple[int, int]]:
    """Return the first offset and the end offset of each partition of `topic`."""
    try:
        partitions = consumer.list_topics(topic, TIMEOUT_SECONDS).topics[topic].partitions
        return {
            partition: consumer.get_watermark_offsets(TopicPartition(topic, partition), TIMEOUT_SECONDS)
            for partition in partitions
        }
    except KafkaException as error:
        raise Unavailable(f"Kafka failed to return the offsets of {topic}: {error.args[0].str()}.") from None


def read_dead_letters(
    consumer: Consumer, client: RedisClient, settings: Settings, offset_ranges: dict[int, tuple[int, int]]
) -> Iterator[DeadLetter]:
    """Yield the dead letters in each partition's `(start, end)` range.

    Those of since-erased users are skipped, and so is a repeat of one record's dead letter, which a crash can leave.
    """
    seen_digests = set[int]()
    end_offsets = {partition: end for partition, (start, end) in offset_ranges.items() if start < end}
    translators_by_topic = create_translators(settings, "ratings")
    consumer.assign(
        [
            TopicPartition(settings.dead_letters_topic, partition, offset_ranges[partition][0])
            for partition in end_offsets
        ]
    )
    while end_offsets:
        message = consumer.poll(TIMEOUT_SECONDS)
        error = message.error() if message is not None else None
        if message is None or (error and error.code() != KafkaError._PARTITION_EOF):
            cause = error.str() if error else f"no response in {TIMEOUT_SECONDS} s"
            raise Unavailable(f"Kafka failed to return records of {settings.dead_letters_topic}: {cause}.")
        partition = message.partition() or 0
        offset = message.offset() or 0
        end = end_offsets.get(partition, 0)
        if error or offset + 1 >= end:
            end_offsets.pop(partition, None)
        if error or offset >= end:
            continue
        dead_letter = _parse_dead_letter(message)
        digest = hash((dead_letter.origin, dead_letter.timestamp_ms, dead_letter.key, dead_letter.value))
        if digest not in seen_digests and not _is_erased(dead_letter, client, settings, translators_by_topic):
            yield dead_letter
        seen_digests.add(digest)


def read_recent_dead_letters(client: RedisClient, settings: Settings, limit: int) -> RecentDeadLetters:
    """Return up to `limit` of the newest dead letters, and the number of records in the topic."""
    with closing(create_consumer(settings)) as consumer:
        offset_ranges = get_offset_ranges(consumer, settings.dead_letters_topic)
        recent_ranges = {partition: (max(start, end - limit), end) for partition, (start, end) in offset_ranges.items()}
        dead_letters = sorted(
            read_dead_letters(consumer, client, settings, recent_ranges),
            key=lambda dead_letter: dead_letter.timestamp_ms,
        )[::-1][:limit]
    return RecentDeadLetters(dead_letters, sum(end - start for start, end in offset_ranges.values()))


def _parse_dead_letter(message: Message) -> DeadLetter:
    raw_headers: Any = message.headers() or []
    headers = {name: (value or b"").decode(errors="replace") for name, value in raw_headers}
    partition, offset, timestamp_ms = (int(headers.get(name, -1)) for name in ("partition", "offset", "timestamp"))
    written_at_ms = message.timestamp()[1]
    origin = headers.get("reason", ""), headers.get("topic", ""), partition, offset
    timestamp_ms = timestamp_ms if 0 <= timestamp_ms < written_at_ms else written_at_ms
    return DeadLetter(
        *origin,
        timestamp_ms,
        message.key(),
        message.value(),
        "truncated" in headers,
        get_schema_id_headers(raw_headers),
    )


def _is_erased(
    dead_letter: DeadLetter, client: RedisClient, settings: Settings, translators_by_topic: dict[str, Translator]
) -> bool:
    """Return whether an erasure covers `dead_letter`.

    The value may be malformed JSON, so every user id that appears in the value or the key is checked.
    """
    sources = [source for source in settings.sources if source.topic == dead_letter.topic]
    if dead_letter.topic == settings.items_topic or any(source.kind == "items" for source in sources):
        return False
    user_ids = {(dead_letter.key or b"").decode(errors="replace")}
    if translator := translators_by_topic.get(dead_letter.topic):
        user_id = translator.extract_user_id(dead_letter.value, dead_letter.key, dead_letter.schema_id_headers)
        user_ids.add(user_id or "")
    paths = [path for source in sources for path in inputs.list_mapped_names(source.fields.get("user_id", []))]
    for field in {"user_id", *(path.rpartition(".")[2] for path in paths)}:
        pattern = b'"%s"%s' % (re.escape(field.encode()), _JSON_SCALAR_PATTERN)
        for text in re.findall(pattern, dead_letter.value or b"")[:_MAX_USER_ID_MATCHES]:
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                user_ids.add(str(msgspec.json.decode(text)))
    erasures_by_user = erasure_store.read_erasures(client, user_ids)
    prefixes = zip(user_ids, user_store.read_history_prefixes(client, list(user_ids)), strict=True)
    return any(
        _is_covered_by_erasure(
            dead_letter, int(history.read_header(prefix)["erasure_cutoff_ms"]), erasures_by_user.get(user_id, [])
        )
        for user_id, prefix in prefixes
    )


def _is_covered_by_erasure(dead_letter: DeadLetter, erasure_cutoff_ms: int, user_erasures: Sequence[Erasure]) -> bool:
    """Return whether `dead_letter` precedes one of `user_erasures`, by timestamp or by offset.

    A fast clock may have raised `erasure_cutoff_ms` past records that were produced after the erasure.
    In that case the erasure's own timestamp is the cutoff.
    """
    if any(erasure.cutoff + 1 >= erasure_cutoff_ms for erasure in user_erasures):
        erasure_cutoff_ms = max(erasure.time for erasure in user_erasures) + 1
    return max(dead_letter.timestamp_ms, 0) < erasure_cutoff_ms or any(
        erasure.was_read_after(RecordPosition(topic, dead_letter.partition, dead_letter.offset))
        for erasure in user_erasures
        for topic in erasure.ends
        if topic.startswith(f"{dead_letter.topic}:")
    )
