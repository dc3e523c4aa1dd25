"""Decodes fetches of user events, and applies them to the users' histories and lists."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from aiokafka import ConsumerRecord

from warmstart.common.packed_strings import PackedStrings
from warmstart.ranking.model.catalogue import Catalogue
from warmstart.schemas.decoding import DELETE, FORGET, IMPRESSION, RATING, Entry, decode_rating
from warmstart.schemas.settings import Settings
from warmstart.schemas.times import HOUR_MS, get_current_time_ms
from warmstart.store.coordination import backlog
from warmstart.store.coordination.shared_state import SharedState
from warmstart.store.history.event_batch import EventBatch, encode_details
from warmstart.store.redis.client import RedisClient
from warmstart.worker import metrics
from warmstart.worker.erasure.cutoffs import record_partition_times
from warmstart.worker.erasure.eraser import Eraser
from warmstart.worker.ingest.hit_rate import HitRateSampler
from warmstart.worker.ingest.identity_events import (
    build_identity_updates,
    check_links,
    find_account_erasures,
    split_off_earlier_links,
)
from warmstart.worker.ingest.impression_events import store_impressions
from warmstart.worker.ingest.log_positions import assign_positions
from warmstart.worker.kafka.changelog import Changelog
from warmstart.worker.kafka.records import DecodedBatch, decode_records
from warmstart.worker.kafka.topics import create_translators
from warmstart.worker.recovery.erasure_records import ErasureRecords
from warmstart.worker.recovery.identity_records import IdentityRecords
from warmstart.worker.snapshot.holder import SnapshotHolder

_USERS_PER_CHUNK = 1000  # a chunk fits in the CPU cache, and never blocks Redis for long
_MIN_BACKFILL_EVENTS = 100  # this many old events in one fetch are a backfill, not late arrivals


class RatingProcessor:
    max_records = 20_000

    def __init__(
        self,
        settings: Settings,
        client: RedisClient,
        snapshot_holder: SnapshotHolder,
        changelog: Changelog,
        require_restored: Callable[[SharedState], None],
    ) -> None:
        self._translators = create_translators(settings, "ratings")
        self._snapshot_holder = snapshot_holder
        self._client = client
        self._metadata = changelog.metadata
        self._identity_records = IdentityRecords(client, snapshot_holder, changelog)
        self._user_lists = self._identity_records.user_lists
        self._hit_rate_sampler = HitRateSampler(client)
        self._debezium_topics = {source.topic for source in settings.sources if source.format == "debezium"}
        self.topics = [settings.ratings_topic, *self._translators]
        erasure_records = ErasureRecords(client, changelog, self._user_lists)
        self._eraser = Eraser(client, erasure_records, changelog.metadata, self.topics, require_restored)

    @property
    def has_sources(self) -> bool:
        """Whether source topics are configured, in which case decoding may block on a Schema Registry."""
        return bool(self._translators)

    def decode_batch(self, records: Sequence[ConsumerRecord]) -> DecodedBatch[Entry]:
        record_stage = metrics.start_stage_timer()
        snapshot = self._snapshot_holder.snapshot
        decode = decode_rating
        if snapshot.event_types or snapshot.anonymous_ids:
            objective = snapshot.settings.objective or snapshot.catalogue.model.description.training.objective
            decode = partial(
                decode, event_types=snapshot.event_types, objective=objective, anonymous_ids=snapshot.anonymous_ids
            )
        decoded: DecodedBatch[Entry] = decode_records(records, self._translators, decode, get_current_time_ms())
        decoded = decoded.reject_events(_check_rating_scales(decoded.events, snapshot.catalogue))
        assign_positions(decoded, self._metadata.consumed_topics, self._debezium_topics)
        record_stage("decode")
        return decoded

    def apply_batch(self, decoded: DecodedBatch[Entry]) -> DecodedBatch[Entry]:
        """Update the users' histories and lists. Return `decoded` with any rejected merges dead-lettered."""
        batches = [decoded]
        if operations := {index: entry for index, entry in enumerate(decoded.events) if entry.kind >= FORGET}:
            anonymous_ids = self._snapshot_holder.snapshot.anonymous_ids
            decoded = decoded.reject_events(check_links(self._client, operations, anonymous_ids))
            batches = split_off_earlier_links(decoded)
        for batch in batches:
            erasure_count = self._apply_entries(entries := self._eraser.prepare_entries(batch), bool(operations))
            if corrections := self._eraser.get_corrections(batch, entries, erasure_count):
                self._apply_entries(corrections, bool(operations))
            if operations and (account_erasures := find_account_erasures(self._client, entries + corrections)):
                self._eraser.record_erasures(account_erasures)
                self._apply_entries(account_erasures, True)
        timestamps_ms = np.array([record.timestamp for record in decoded.records], np.int64)
        metrics.event_latency.observe(np.maximum(get_current_time_ms() - timestamps_ms[timestamps_ms >= 0], 0) / 1000)
        return decoded

    def _apply_entries(self, entries: list[Entry], has_non_history_entries: bool) -> int:
        """Apply `entries`, and return Redis's erasure counter as of the last write.

        `has_non_history_entries` is whether they may include impressions, profiles or merges.
        """
        if has_non_history_entries:
            record_partition_times(self._client, (entry for entry in entries if entry.kind > FORGET))
            if impression_entries := [entry for entry in entries if entry.kind == IMPRESSION]:
                self._user_lists.erasure_count = store_impressions(
                    self._client, impression_entries, self._snapshot_holder.snapshot.rules
                )
            self._identity_records.apply_updates(
                build_identity_updates(entry for entry in entries if FORGET < entry.kind < IMPRESSION)
            )
            entries = [entry for entry in entries if entry.kind <= FORGET]
        if len(entries) >= _MIN_BACKFILL_EVENTS and entries[len(entries) // 2].time < get_current_time_ms() - HOUR_MS:
            backlog.mark_backfill_active(self._client)
        self._hit_rate_sampler.sample_batch(entries, self._snapshot_holder.snapshot)
        for user_ids, chunk in _chunk_by_user(entries):
            self._user_lists.apply_events(user_ids, _build_event_arrays(user_ids, chunk))
        return self._user_lists.erasure_count

    def apply_erasures(self, records: Sequence[ConsumerRecord]) -> None:
        """Apply only the erasures in `records`, to free memory in a full Redis.

        They are applied again when the consumer reaches them, which has no further effect.
        """
        erasures = self.decode_batch(records).select_events(lambda entry: entry.kind == FORGET)
        if erasures.events:
            with self._client.bypass_maxmemory():
                self.apply_batch(erasures)


def _check_rating_scales(entries: list[Entry], catalogue: Catalogue) -> dict[int, str]:
    """Return, by index, the rejection reason of each rating outside its item's domain's scale.

    A rating of an unknown item is rejected only if it is outside every scale.
    """
    description = catalogue.model.description
    scales = [description.get_scale(domain) for domain in catalogue.domains]
    low = max(scale.low for scale in scales)
    high = min(scale.high for scale in scales)
    suspect_indices = [
        index
        for index, entry in enumerate(entries)
        if not low <= entry.rating <= high and RATING <= entry.kind < DELETE
    ]
    if not suspect_indices:
        return {}
    rejection_reasons = {}
    all_scales = [description.default_scale, *scales, *description.scales.values()]
    for index, row in zip(
        suspect_indices,
        catalogue.ids.get_rows([entries[index].item for index in suspect_indices]).tolist(),
        strict=True,
    ):
        has_domain = row >= 0 and catalogue.domain[row] >= 0
        rating = entries[index].rating
        candidate_scales = [scales[catalogue.domain[row]]] if has_domain else all_scales
        if not any(scale.low <= rating <= scale.high for scale in candidate_scales):
            rejection_reasons[index] = (
                f"rating {rating:g} is off the scale of {candidate_scales[0].low:g} to {candidate_scales[0].high:g}"
            )
    return rejection_reasons


def _chunk_by_user(entries: list[Entry]) -> list[tuple[list[str], list[Entry]]]:
    """Split `entries` into `(user_ids, entries)` chunks of up to `_USERS_PER_CHUNK` users."""
    user_ids = list(dict.fromkeys([entry.user for entry in entries]))
    chunks: list[tuple[list[str], list[Entry]]] = [
        (user_ids[start : start + _USERS_PER_CHUNK], []) for start in range(0, len(user_ids), _USERS_PER_CHUNK)
    ]
    chunk_by_user = {user_id: chunk_entries for chunk_user_ids, chunk_entries in chunks for user_id in chunk_user_ids}
    for entry in entries:
        chunk_by_user[entry.user].append(entry)
    return chunks


def _build_event_arrays(user_ids: list[str], entries: list[Entry]) -> EventBatch:
    index_by_user = dict(zip(user_ids, range(len(user_ids)), strict=True))
    details = [encode_details(entry.details) if entry.details else b"" for entry in entries]
    return EventBatch(
        np.array([index_by_user[entry.user] for entry in entries], np.int64),
        PackedStrings.from_list([entry.item.encode() for entry in entries]),
        np.array([entry.time for entry in entries], np.int64),
        np.array([entry.kind for entry in entries], np.int64),
        np.array([entry.rating for entry in entries], np.float32),
        np.array([entry.weight for entry in entries], np.float32),
        np.array([entry.position for entry in entries], np.int64),
        PackedStrings.from_list(details) if any(details) else None,
    )
