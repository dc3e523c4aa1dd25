"""Writes dead letters, and records their offsets so that a replay rejects the same records and repeats none."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence

import msgspec

from warmstart.schemas.times import get_current_time_ms
from warmstart.store.coordination import dead_letter_offsets, dead_letter_watermarks
from warmstart.store.coordination.dead_letter_offsets import MAX_OFFSETS_PER_VALUE, DeadLetterOffsets
from warmstart.store.coordination.dead_letter_watermarks import DeadLetterWatermark
from warmstart.store.redis.client import RedisClient
from warmstart.worker.kafka.changelog import Changelog
from warmstart.worker.kafka.dead_letters import DeadLetter

log = logging.getLogger(__name__)


class DeadLetterWatermarkRecords:
    """Tracks the dead letters that every replay produces again, which are those that are not transient."""

    kind = "dead-letter-watermark"

    def __init__(self, client: RedisClient, changelog: Changelog) -> None:
        self._client = client
        self._changelog = changelog

    def select_unwritten(self, dead_letters: Sequence[DeadLetter]) -> tuple[list[DeadLetter], list[bytes]]:
        """Return those of `dead_letters` that are not in their topic yet, and the watermarks to store once they are."""
        stored = dead_letter_watermarks.read_watermarks(self._client)
        advanced: dict[str, DeadLetterWatermark] = {}
        unwritten = []
        for dead_letter in dead_letters:
            partition = self._changelog.metadata.get_partition_id(dead_letter.topic, dead_letter.partition)
            watermark = stored.get(partition, DeadLetterWatermark(partition, -1, -1))
            if dead_letter.is_transient:
                unwritten.append(dead_letter)
            elif not watermark.covers_record(dead_letter.offset, dead_letter.timestamp_ms):
                unwritten.append(dead_letter)
                timestamp_ms = max(dead_letter.timestamp_ms, advanced.get(partition, watermark).timestamp_ms)
                advanced[partition] = DeadLetterWatermark(partition, timestamp_ms, dead_letter.offset)
        return unwritten, list(map(msgspec.json.encode, advanced.values()))

    def restore_records(self, values: Sequence[bytes]) -> None:
        self._changelog.write_tombstones(self.kind, dead_letter_watermarks.advance_watermarks(self._client, values))

    def dump_records(self) -> Iterator[list[bytes]]:
        yield dead_letter_watermarks.read_values(self._client)


class DeadLetterRecords:
    kind = "refusal"

    def __init__(self, client: RedisClient, changelog: Changelog) -> None:
        self._client = client
        self._changelog = changelog
        self.watermark_records = DeadLetterWatermarkRecords(client, changelog)

    def send_dead_letters(self, dead_letters: Sequence[DeadLetter]) -> None:
        """Write the new `dead_letters` to their topic, then store their offsets in the changelog and Redis."""
        unwritten, watermarks = self.watermark_records.select_unwritten(dead_letters)
        if repeat_count := len(dead_letters) - len(unwritten):
            log.info("A replay rejected %d records whose offsets were dead-lettered before", repeat_count)
        if unwritten:
            self._changelog.producer.send_dead_letters(unwritten)
        if watermarks:
            self._changelog.write_records(self.watermark_records.kind, watermarks)
            self.watermark_records.restore_records(watermarks)
        self._store_transient_offsets(unwritten)

    def _store_transient_offsets(self, dead_letters: Sequence[DeadLetter]) -> None:
        offsets_by_partition = defaultdict(list)
        for dead_letter in dead_letters:
            if dead_letter.is_transient:
                partition_id = self._changelog.metadata.get_partition_id(dead_letter.topic, dead_letter.partition)
                offsets_by_partition[partition_id].append(dead_letter.offset)
        values = [
            msgspec.json.encode(
                DeadLetterOffsets(get_current_time_ms(), partition, offsets[start : start + MAX_OFFSETS_PER_VALUE])
            )
            for partition, offsets in offsets_by_partition.items()
            for start in range(0, len(offsets), MAX_OFFSETS_PER_VALUE)
        ]
        if values:
            self._changelog.write_records(self.kind, values)
            self.restore_records(values)

    def get_offsets(self) -> dict[str, set[int]]:
        return dead_letter_offsets.read_offsets(self._client)

    def restore_records(self, values: Sequence[bytes]) -> None:
        self._changelog.write_tombstones(self.kind, dead_letter_offsets.add_values(self._client, values))

    def dump_records(self) -> Iterator[list[bytes]]:
        yield dead_letter_offsets.read_values(self._client)
