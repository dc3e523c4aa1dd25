"""Merges fetches of item events into the catalogue in Redis, from which every worker loads its snapshot."""

from collections.abc import Callable, Sequence

from aiokafka import ConsumerRecord

from warmstart.ranking.features.encoder import get_model_encoder
from warmstart.ranking.model.model import Model
from warmstart.schemas.decoding import ItemUpdate, decode_item
from warmstart.schemas.events import Item
from warmstart.schemas.settings import Settings
from warmstart.schemas.times import get_current_time_ms
from warmstart.store.catalogue import catalogue_store
from warmstart.store.catalogue.catalogue_store import RecordEdit
from warmstart.store.catalogue.item_records import EventStamp, ReceivedItemEvent
from warmstart.store.coordination import shared_state
from warmstart.store.coordination.shared_state import SharedState
from warmstart.store.history.positions import compute_partition_key
from warmstart.store.redis.client import RedisClient
from warmstart.worker import metrics
from warmstart.worker.ingest.item_edits import ItemEditBatch
from warmstart.worker.kafka.changelog import Changelog
from warmstart.worker.kafka.records import DecodedBatch, decode_records, get_original_timestamp, is_backfill
from warmstart.worker.kafka.topics import create_translators
from warmstart.worker.recovery.catalogue_records import ItemRecords
from warmstart.worker.snapshot import item_embeddings
from warmstart.worker.snapshot.holder import SnapshotHolder

_ITEMS_PER_CHUNK = 1000  # per Lua script call, which then blocks Redis for a few milliseconds
_SNAPSHOT_TIMEOUT_SECONDS = 30


class ItemProcessor:
    def __init__(
        self,
        settings: Settings,
        client: RedisClient,
        snapshot_holder: SnapshotHolder,
        changelog: Changelog,
        require_restored: Callable[[SharedState], None],
    ) -> None:
        self._settings = settings
        self._client = client
        self._snapshot_holder = snapshot_holder
        self._changelog = changelog
        self._item_records = ItemRecords(client, changelog)
        self._translators = create_translators(settings, "items")
        self._require_restored = require_restored
        self.topics = [settings.items_topic, *self._translators]

    @property
    def max_records(self) -> int:
        """The batch size limit. Text encoding takes milliseconds per item, and a batch should take seconds."""
        return 250 if get_model_encoder(self._snapshot_holder.snapshot.catalogue.model) else 5000

    def decode_batch(self, records: Sequence[ConsumerRecord]) -> DecodedBatch[ItemUpdate]:
        return decode_records(records, self._translators, decode_item, get_current_time_ms())

    def apply_batch(self, decoded: DecodedBatch[ItemUpdate]) -> DecodedBatch[ItemUpdate]:
        """Merge the updates into the catalogue. Return `decoded` with those that exceed a limit dead-lettered."""
        events = self._annotate_updates(decoded)
        rejection_reasons = dict[int, str]()
        pending_indices = list(range(len(events)))
        while pending_indices:
            chunk_indices = pending_indices[:_ITEMS_PER_CHUNK]
            stored = catalogue_store.read_records(
                self._client, [events[index].update.item_id for index in chunk_indices]
            )
            self._require_restored(stored.state)
            snapshot = self._snapshot_holder.wait_for_version(stored.state, 0, _SNAPSHOT_TIMEOUT_SECONDS)
            edit_batch = ItemEditBatch(
                [events[index] for index in chunk_indices], stored, snapshot.catalogue, self._settings
            )
            chunk_indices = chunk_indices[: edit_batch.processed_count]
            edits = edit_batch.get_edits()
            self._embed_changed_items(snapshot.catalogue.model, edits)
            oversized_ids = self._item_records.log_edits(edits)
            conflicting_ids = catalogue_store.write_edits(
                self._client, stored, [edit for edit in edits if edit.item_id not in oversized_ids]
            )
            unwritten_ids = conflicting_ids | oversized_ids
            self._item_records.discard_superseded([edit for edit in edits if edit.item_id not in unwritten_ids])
            retry_indices = []
            for chunk_position, index in enumerate(chunk_indices):
                if (item_id := events[index].update.item_id) in conflicting_ids:
                    retry_indices.append(index)
                elif item_id in oversized_ids:
                    rejection_reasons[index] = (
                        f"the item would pass the max.message.bytes of {self._changelog.topic_name}"
                    )
                elif chunk_position in edit_batch.rejection_reasons:
                    rejection_reasons[index] = edit_batch.rejection_reasons[chunk_position]
            pending_indices = retry_indices + pending_indices[edit_batch.processed_count :]
            is_last_chunk = edit_batch.processed_count < _ITEMS_PER_CHUNK or not pending_indices
            if is_last_chunk or edit_batch.embedding_lengths.has_new_length:
                self._wait_for_snapshot()
        return decoded.reject_events(rejection_reasons)

    def apply_removals(self, records: Sequence[ConsumerRecord]) -> None:
        """Apply only the blocks, unblocks and deletions in `records`, which must not wait for a full Redis.

        They are applied again when the consumer reaches them, which has no further effect.
        """
        removals = self.decode_batch(records).select_events(lambda update: update.op in ("block", "unblock", "delete"))
        with self._client.bypass_maxmemory():
            self.apply_batch(removals)

    def _annotate_updates(self, decoded: DecodedBatch[ItemUpdate]) -> list[ReceivedItemEvent]:
        model = self._snapshot_holder.snapshot.catalogue.model
        now_ms = get_current_time_ms()
        rows = model.ids.get_rows([update.item_id for update in decoded.events]).tolist()
        description = model.description
        metadata = self._changelog.metadata
        events = []
        for update, record, row in zip(decoded.events, decoded.records, rows, strict=True):
            partition_key = compute_partition_key(metadata.consumed_topics[record.topic].unique_name, record.partition)
            is_original = get_original_timestamp(record) is None
            event = ReceivedItemEvent(
                update,
                EventStamp(update.time, max(record.timestamp, 0), partition_key, record.offset),
                partition_name=metadata.get_partition_id(record.topic, record.partition),
                read_at_ms=now_ms,
                in_model=row >= 0,
                default_domain=description.domains[model.items.domain[row]] if row >= 0 else description.default_domain,
                uses_producer_clock=is_original and not is_backfill(record, update.time),
                is_ordered_by_log=is_original and not update.has_timestamp,
            )
            events.append(event)
        return events

    def _embed_changed_items(self, model: Model, edits: Sequence[RecordEdit]) -> None:
        """Embed new or changed item text before the merge, so that snapshot loaders do not have to."""
        if encoder := get_model_encoder(model):
            changed_items: list[Item] = []
            for edit, row in zip(edits, model.ids.get_rows([edit.item_id for edit in edits]).tolist(), strict=True):
                model_item = model.get_item(row) if row >= 0 else None
                item = edit.after.apply_to(model_item)
                previous_versions = filter(None, (model_item, edit.before.apply_to(model_item)))
                if item and item.get_content() not in map(Item.get_content, previous_versions):
                    changed_items.append(item)
            with metrics.stage_seconds.labels("embed").time():
                item_embeddings.embed_items(self._client, encoder, changed_items)

    def _wait_for_snapshot(self) -> None:
        """Wait until the snapshot reaches Redis's catalogue version.

        This backpressure turns a burst of events into Kafka lag instead of a snapshot that never catches up.
        """
        state = shared_state.read_state(self._client)
        self._snapshot_holder.wait_for_version(state, state.catalogue_version, _SNAPSHOT_TIMEOUT_SECONDS)
