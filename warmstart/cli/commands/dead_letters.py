"""`warmstart dead-letters`: list or resend dead-letter records."""

import json
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from contextlib import closing

from confluent_kafka import KafkaException, TopicPartition

from warmstart.cli.publishing import Publisher
from warmstart.cli.terminal import print_table
from warmstart.common.errors import BadEvent, Unavailable
from warmstart.schemas import limits
from warmstart.schemas.kafka import ORIGINAL_TIME_HEADER
from warmstart.schemas.settings import Settings
from warmstart.schemas.times import format_time
from warmstart.store.coordination import shared_state
from warmstart.store.redis.client import RedisClient
from warmstart.worker.kafka import dead_letters
from warmstart.worker.kafka.topics import TIMEOUT_SECONDS, create_translators

_VALUE_PREVIEW_LENGTH = 120  # characters of a value in the table


def run(settings: Settings, options: Namespace) -> None:
    client = RedisClient(settings)
    shared_state.require_state(client)  # Redis is required to filter out erased users
    if options.action == "resend":
        return _resend_dead_letters(client, settings)
    records = dead_letters.read_recent_dead_letters(client, settings, max(options.limit, 0)).dead_letters
    if options.json:
        for record in records:
            print(json.dumps(_to_json_fields(record)))
    else:
        rows = [
            (
                format_time(record.timestamp_ms),
                record.origin,
                record.reason,
                (_decode_for_display(record.value) or "")[:_VALUE_PREVIEW_LENGTH],
            )
            for record in records
        ]
        print_table(f"The newest {len(rows)} dead letters", ["time", "from", "reason", "value"], rows)


def _to_json_fields(record: dead_letters.DeadLetter) -> dict[str, object]:
    """Return the fields that `list --json` prints. Their names are part of the public interface."""
    return {
        "reason": record.reason,
        "topic": record.topic,
        "partition": record.partition,
        "offset": record.offset,
        "time": record.timestamp_ms,
        "key": _decode_for_display(record.key),
        "value": _decode_for_display(record.value),
        "truncated": record.is_truncated,
        "schema_ids": {name: (value or b"").hex() for name, value in record.schema_id_headers},
    }


def _decode_for_display(value: bytes | None) -> str | None:
    return None if value is None else value.decode(errors="backslashreplace")


def _resend_dead_letters(client: RedisClient, settings: Settings) -> None:
    """Resend each dead-letter record once, with its original time, so that it cannot override later events."""
    topic = settings.dead_letters_topic
    outcomes = Counter[str]()
    native_topics = {"ratings": settings.ratings_topic, "items": settings.items_topic}
    sources = {
        name: (native_topics[kind], translator)
        for kind in native_topics
        for name, translator in create_translators(settings, kind).items()
    }
    with closing(dead_letters.create_consumer(settings)) as consumer:
        try:
            topic_ranges = dead_letters.get_offset_ranges(consumer, topic)
            committed = consumer.committed(
                [TopicPartition(topic, partition_id) for partition_id in topic_ranges], TIMEOUT_SECONDS
            )
            offset_ranges = {
                commit.partition: (
                    max(commit.offset, topic_ranges[commit.partition][0]),
                    topic_ranges[commit.partition][1],
                )
                for commit in committed
            }
            with Publisher(settings) as publisher:
                for record in dead_letters.read_dead_letters(consumer, client, settings, offset_ranges):
                    if record.is_truncated or (
                        record.topic not in sources and record.topic not in native_topics.values()
                    ):
                        outcomes["left out, being cut short or of a topic that is no source"] += 1
                        continue
                    target_topic = record.topic
                    key = record.key
                    values: Sequence[bytes | None] = [record.value]
                    if record.topic in sources:  # never write to a source topic, which Warmstart does not own
                        target_topic, translate = sources[record.topic]
                        try:
                            values = translate(record.value, key, record.schema_id_headers, record.timestamp_ms)
                        except BadEvent as error:
                            record = record._replace(reason=str(error))
                            if not publisher.try_publish(topic, key, record.value, headers=record.build_headers()):
                                publisher.publish(
                                    topic, None, None, headers=record._replace(is_truncated=True).build_headers()
                                )
                            outcomes["still unusable, and kept"] += 1
                            continue
                        if not values:
                            outcomes["ignored on purpose"] += 1
                            continue
                        key = key or record.origin.encode()  # the compacted topic requires a key
                    headers: list[tuple[str, bytes | str | None]] = [(ORIGINAL_TIME_HEADER, str(record.timestamp_ms))]
                    fits = all(
                        len(value or b"") <= limits.MAX_EVENT_BYTES
                        and publisher.try_publish(target_topic, key, value, record.timestamp_ms, headers)
                        for value in values
                    )
                    outcomes["sent again" if fits else "left out, being too large"] += 1
            consumer.commit(
                offsets=[TopicPartition(topic, partition_id, end) for partition_id, (_, end) in offset_ranges.items()],
                asynchronous=False,
            )
        except KafkaException as error:
            raise Unavailable(f"Kafka failed to read or commit {topic}: {error.args[0].str()}.") from None
    print("; ".join(f"{count:,} {outcome}" for outcome, count in outcomes.items()) or "No dead letters are waiting.")
