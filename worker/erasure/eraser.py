"""Decides once what each erasure covers, and moves events to the correct side of its cutoff.

An erasure without its own timestamp covers every earlier record of its partition, and no later one that
also has none. Histories are cut by time, so the cutoff is raised past the records that it covers, and
the records that it does not cover are dated after the cutoff. A replay reuses the logged decision.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from aiokafka import ConsumerRecord
from msgspec.structs import replace

from warmstart.schemas.decoding import FORGET, MERGE, UNMERGE, Entry
from warmstart.schemas.kafka import ERASE_ALL_HEADER
from warmstart.schemas.times import HOUR_MS, get_current_time_ms
from warmstart.store.coordination import shared_state
from warmstart.store.coordination.shared_state import SharedState
from warmstart.store.history.positions import BY_OFFSET, get_ordering
from warmstart.store.redis.client import RedisClient
from warmstart.store.users import erasure_store
from warmstart.store.users.erasure_store import Erasure, ErasureWatermarks, RecordPosition
from warmstart.worker.erasure import cutoffs
from warmstart.worker.kafka.metadata import KafkaMetadata
from warmstart.worker.kafka.records import DecodedBatch, is_backfill
from warmstart.worker.recovery.erasure_records import ErasureRecords

_WATERMARKS_TTL_SECONDS = 0.5  # at most the retry delay, so a failed agent never resumes with stale watermarks


class Eraser:
    def __init__(
        self,
        client: RedisClient,
        erasure_records: ErasureRecords,
        metadata: KafkaMetadata,
        topics: Sequence[str],
        require_restored: Callable[[SharedState], None],
    ) -> None:
        """`require_restored` must raise `Unavailable` if Redis may have lost an erasure.

        Otherwise that erasure would be decided a second time, possibly differently.
        """
        self._client = client
        self._erasure_records = erasure_records
        self._metadata = metadata
        self._topics = topics
        self._require_restored = require_restored
        self._watermarks: ErasureWatermarks
        self._watermarks_expire_at = 0.0

    def prepare_entries(self, decoded: DecodedBatch[Entry]) -> list[Entry]:
        """Record any new erasures in `decoded`, and return its entries with the times to apply them at."""
        forget_indices = [index for index, entry in enumerate(decoded.events) if entry.kind == FORGET]
        if forget_indices:
            self._record_new_erasures(decoded, forget_indices)
        if forget_indices or time.monotonic() > self._watermarks_expire_at:
            self._refresh_watermarks()
        return self._adjust_event_times(decoded, forget_indices)

    def get_corrections(
        self, decoded: DecodedBatch[Entry], applied: Sequence[Entry], erasure_count: int
    ) -> list[Entry]:
        """Return extra entries to apply if another worker erased one of these users concurrently.

        `applied` is the result of `prepare_entries`, and `erasure_count` is Redis's erasure counter as of
        the last write of those entries.
        """
        if erasure_count == self._watermarks.state.erasure_count:
            return []
        self._refresh_watermarks()
        pairs = [
            pair for pair in zip(applied, self._adjust_event_times(decoded, ()), strict=True) if pair[0].kind != FORGET
        ]
        escaped_entries = [applied_entry for applied_entry, entry in pairs if entry.time < applied_entry.time]
        erasures_by_user = self._load_erasures(entry.user for entry in escaped_entries)
        extended_erasures = []
        for entry in escaped_entries:
            latest = max(erasures_by_user.get(entry.user, ()), key=lambda erasure: erasure.cutoff, default=None)
            if latest and entry.time > latest.cutoff:
                extended_erasures.append(replace(latest, cutoff=entry.time, trusted=latest.time, is_inherited=False))
        self._erasure_records.write_erasures(extended_erasures)
        postdated_entries = [entry for applied_entry, entry in pairs if entry.time > applied_entry.time]
        return postdated_entries + [Entry(erasure.user, "", erasure.cutoff, FORGET) for erasure in extended_erasures]

    def record_erasures(self, entries: Sequence[Entry]) -> None:
        """Write erasures that have no record in Kafka, such as an erased visitor's account's, to the changelog."""
        erasures_by_user = self._load_erasures(entry.user for entry in entries)
        new_erasures = []
        for entry in entries:
            # An inherited copy of the visitor's erasure spares the events that were dated after its cutoff.
            copies = [erasure for erasure in erasures_by_user.get(entry.user, ()) if erasure.cutoff == entry.time]
            erasure = copies[0] if copies else Erasure(entry.user, entry.time, entry.time)
            new_erasures.append(replace(erasure, is_inherited=False))
        self._erasure_records.write_erasures(new_erasures)

    def _record_new_erasures(self, decoded: DecodedBatch[Entry], forget_indices: Sequence[int]) -> None:
        """Decide and record the scope of each erasure at `forget_indices` that has not been decided before."""
        entries = decoded.events
        erasures_by_user = self._load_erasures(entries[index].user for index in forget_indices)
        new_indices = [
            index
            for index in forget_indices
            if not self._is_decided(
                entries[index], decoded.records[index], erasures_by_user.get(entries[index].user, ())
            )
        ]
        if not new_indices:
            return
        end_offsets = {
            topic.unique_name: self._metadata.get_end_offsets(topic)
            for topic in self._metadata.describe_topics(self._topics).values()
        }
        read_at_ms = get_current_time_ms()
        entries_by_user = defaultdict(list)
        for entry in entries:
            entries_by_user[entry.user].append(entry)
        new_erasures = []
        for index in new_indices:
            forget = entries[index]
            earlier_erasures = erasures_by_user.setdefault(forget.user, [])
            erasure = self._create_erasure(forget, decoded.records[index], end_offsets, read_at_ms)
            erasure = cutoffs.cover_unstored_events(erasure, entries_by_user[forget.user], earlier_erasures)
            earlier_erasures.append(erasure)
            new_erasures.append(erasure)
        # Once recorded, other workers correct their own writes. The second check covers what they wrote before that.
        recorded = cutoffs.cover_stored_events(self._client, new_erasures)
        self._erasure_records.write_erasures(recorded)
        rechecked = cutoffs.cover_stored_events(
            self._client, [erasure for erasure in recorded if not erasure.is_inherited]
        )
        recorded_cutoffs = {(erasure.user, erasure.origin, erasure.cutoff) for erasure in recorded}
        self._erasure_records.write_erasures(
            [erasure for erasure in rechecked if (erasure.user, erasure.origin, erasure.cutoff) not in recorded_cutoffs]
        )

    def _is_decided(self, forget: Entry, record: ConsumerRecord, erasures: Sequence[Erasure]) -> bool:
        """Return whether one of `erasures` is that of `record`, or covers all that the timestamp of `forget` does."""
        origin = self._get_position(record)
        is_dated = get_ordering(forget.position) != BY_OFFSET and not _has_erase_all_header(record)
        return any(
            erasure.origin == origin or (is_dated and forget.time <= erasure.time and not erasure.is_inherited)
            for erasure in erasures
        )

    def _create_erasure(
        self, forget: Entry, record: ConsumerRecord, end_offsets: dict[str, list[int]], read_at_ms: int
    ) -> Erasure:
        """Return the erasure for `forget`, which was first read at `read_at_ms`, with its cutoff not yet raised."""
        origin = self._get_position(record)
        time_ms = min(forget.time, read_at_ms)
        if forget.time < record.timestamp - HOUR_MS:  # a backfilled erasure says nothing about neighbouring records
            return Erasure(forget.user, time_ms, time_ms, origin=origin)
        origin_end_offsets = [
            origin.offset if partition == origin.partition else end
            for partition, end in enumerate(end_offsets.get(origin.topic, ()))
        ]
        return Erasure(
            forget.user,
            time_ms,
            time_ms,
            trusted=time_ms if _has_erase_all_header(record) else read_at_ms,
            ends={**end_offsets, origin.topic: origin_end_offsets},
            origin=origin,
            is_ordered_by_log=get_ordering(forget.position) == BY_OFFSET,
        )

    def _refresh_watermarks(self) -> None:
        watermarks = erasure_store.read_watermarks(self._client)
        self._require_restored(watermarks.state)
        self._watermarks = watermarks
        self._watermarks_expire_at = time.monotonic() + _WATERMARKS_TTL_SECONDS

    def _load_erasures(self, user_ids: Iterable[str]) -> dict[str, list[Erasure]]:
        if not (unique_ids := set(user_ids)):
            return {}
        erasures_by_user = erasure_store.read_erasures(self._client, unique_ids)
        self._require_restored(shared_state.read_state(self._client))
        return erasures_by_user

    def _adjust_event_times(self, decoded: DecodedBatch[Entry], forget_indices: Sequence[int]) -> list[Entry]:
        """Return the entries of `decoded`, with times moved before or after their users' erasure cutoffs.

        Restores any expired tombstone that one of them needs.
        """
        indices = {*self._find_candidates(decoded), *forget_indices}
        entries = decoded.events
        erasures_by_user = self._load_erasures(
            user_id for index in indices for user_id in _get_user_ids(entries[index])
        )
        if not erasures_by_user:
            return entries
        entries = list(entries)
        for index in indices:
            entry = entries[index]
            if erasures := [
                erasure for user_id in _get_user_ids(entry) for erasure in erasures_by_user.get(user_id, ())
            ]:
                entries[index] = replace(entry, time=self._adjust_time(entry, decoded.records[index], erasures))
        origins = {self._get_position(decoded.records[index]) for index in forget_indices}  # this batch applies these
        self._erasure_records.erase_histories(
            [erasure for erasures in erasures_by_user.values() for erasure in erasures if erasure.origin not in origins]
        )
        return entries

    def _find_candidates(self, decoded: DecodedBatch[Entry]) -> list[int]:
        """Return the indices of the events that are early enough for some erasure to affect them."""
        watermark_ms, watermark_offsets, _ = self._watermarks
        if not watermark_ms:
            return []
        topic_names = {topic.unique_name: name for name, topic in list(self._metadata.consumed_topics.items())}
        end_offsets = {
            (topic_names.get(topic), partition): end for (topic, partition), end in watermark_offsets.items()
        }
        return [
            index
            for index, (entry, record) in enumerate(zip(decoded.events, decoded.records, strict=True))
            if entry.time <= watermark_ms or record.offset < end_offsets.get((record.topic, record.partition), 0)
        ]

    def _adjust_time(self, entry: Entry, record: ConsumerRecord, erasures: Sequence[Erasure]) -> int:
        position = self._get_position(record)
        if entry.kind == FORGET:
            own_cutoffs_ms = (erasure.cutoff for erasure in erasures if erasure.origin == position)
            return max(own_cutoffs_ms, default=min(entry.time, get_current_time_ms()))
        adjusted_ms = erasure_store.adjust_event_time(entry.time, position, get_ordering(entry.position), erasures)
        return min(adjusted_ms, entry.time) if is_backfill(record, entry.time) else adjusted_ms  # it may be a copy

    def _get_position(self, record: ConsumerRecord) -> RecordPosition:
        return RecordPosition(self._metadata.consumed_topics[record.topic].unique_name, record.partition, record.offset)


def _has_erase_all_header(record: ConsumerRecord) -> bool:
    return any(name == ERASE_ALL_HEADER for name, _ in record.headers)


def _get_user_ids(entry: Entry) -> tuple[str, ...]:
    return (entry.user, entry.item) if entry.kind in (MERGE, UNMERGE) else (entry.user,)
