"""Decodes a fetch of records into events and dead letters, for both agents."""

from collections.abc import Callable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from aiokafka import ConsumerRecord

from warmstart.common.errors import BadEvent, TransientBadEvent
from warmstart.schemas.kafka import ORIGINAL_TIME_HEADER
from warmstart.worker.kafka.dead_letters import DeadLetter
from warmstart.worker.sources.translator import Translator

Event = TypeVar("Event")
_BACKFILL_AGE_MS = 60_000


class DecodedBatch(NamedTuple, Generic[Event]):
    events: list[Event]
    records: list[ConsumerRecord]  # parallel to `events`; a record repeats for each of its events
    dead_letters: list[DeadLetter]

    def reject_events(self, reasons: Mapping[int, str]) -> "DecodedBatch[Event]":
        """Return a batch in which the records of the events at the indices in `reasons` are transient dead letters."""
        if not reasons:
            return self
        rejected = {
            id(self.records[index]): DeadLetter.from_record(self.records[index], reason, True)
            for index, reason in reasons.items()
        }
        accepted_indices = [index for index, record in enumerate(self.records) if id(record) not in rejected]
        return DecodedBatch(
            [self.events[index] for index in accepted_indices],
            [self.records[index] for index in accepted_indices],
            [*self.dead_letters, *rejected.values()],
        )

    def select_events(self, predicate: Callable[[Event], bool]) -> "DecodedBatch[Event]":
        """Return a batch of the events that satisfy `predicate`, with no dead letters."""
        indices = [index for index, event in enumerate(self.events) if predicate(event)]
        return DecodedBatch([self.events[index] for index in indices], [self.records[index] for index in indices], [])


def decode_records(
    records: Sequence[ConsumerRecord],
    translators: dict[str, Translator],
    decode: Callable[[bytes | None, bytes | None, int, int], Event | list[Event]],
    now_ms: int,
) -> DecodedBatch[Event]:
    """Decode each record with `decode(value, key, timestamp, now_ms)`, after any translator for its topic.

    A record that raises `BadEvent` becomes a dead letter. One that its translator ignores is dropped.
    """
    events: list[Event] = []
    accepted_records = []
    dead_letters = []
    for record in records:
        try:
            # With LogAppendTime, the broker has overwritten a resent dead letter's timestamp.
            if record.timestamp_type and (original_timestamp := get_original_timestamp(record)) is not None:
                record.timestamp = min(original_timestamp, record.timestamp)
            if translate := translators.get(record.topic):
                values = translate(record.value, record.key, record.headers, record.timestamp)
                decoded = _flatten_events([decode(value, record.key, record.timestamp, now_ms) for value in values])
            else:
                decoded = decode(record.value, record.key, record.timestamp, now_ms)
            if isinstance(decoded, list):
                events += decoded
                accepted_records += [record] * len(decoded)
            else:
                events.append(decoded)
                accepted_records.append(record)
        except BadEvent as error:
            dead_letters.append(DeadLetter.from_record(record, str(error), isinstance(error, TransientBadEvent)))
    return DecodedBatch(events, accepted_records, dead_letters)


def _flatten_events(results: list[Event | list[Event]]) -> Event | list[Event]:
    if len(results) == 1:
        return results[0]
    return [event for result in results for event in (result if isinstance(result, list) else [result])]


def is_backfill(record: ConsumerRecord, event_time_ms: int) -> bool:
    """Return whether `event_time_ms` precedes the record's timestamp by more than `_BACKFILL_AGE_MS`."""
    return event_time_ms < record.timestamp - _BACKFILL_AGE_MS


def get_original_timestamp(record: ConsumerRecord) -> int | None:
    """Return the original timestamp of a resent dead letter, or None for any other record."""
    header = dict(record.headers).get(ORIGINAL_TIME_HEADER) or b""
    return int(header) if header.isdigit() and len(header) < 20 else None
