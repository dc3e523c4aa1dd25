"""Applies item events to stored item records in memory, and enforces the catalogue's limits."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from warmstart.ranking.model.catalogue import Catalogue
from warmstart.schemas import limits
from warmstart.schemas.events import Item, ItemChange
from warmstart.schemas.settings import Settings
from warmstart.store.catalogue import item_records
from warmstart.store.catalogue.catalogue_store import RecordEdit, StoredRecords
from warmstart.store.catalogue.item_records import ItemRecord, ReceivedItemEvent
from warmstart.worker.ingest.embedding_lengths import EmbeddingLengths, can_add_embedding

_MAX_TRACKED_ATTRIBUTES = 10 * limits.MAX_ATTRIBUTES  # includes attributes that patches have removed
_MAX_RECORD_BYTES = 4 * limits.MAX_EVENT_BYTES


class ItemEditBatch:
    """The edits that result from applying item events to the `stored` records.

    Only the first `processed_count` events were processed. `rejection_reasons` is keyed by event index.
    """

    def __init__(
        self, events: Sequence[ReceivedItemEvent], stored: StoredRecords, catalogue: Catalogue, settings: Settings
    ) -> None:
        self._stored = stored
        self._catalogue = catalogue
        self._settings = settings
        self._item_count = stored.catalogue_size
        self._records: dict[str, ItemRecord] = {}
        self.rejection_reasons: dict[int, str] = {}
        self.processed_count = 0
        self.embedding_lengths = EmbeddingLengths(catalogue)
        may_have_removed_embedding = False
        for event in events:
            item_id = event.update.item_id
            before = self._records.get(item_id) or stored.get_record(item_id)
            after = item_records.apply_event(before, event)
            if after != before:
                was_counted = (item_id in self._records or bool(stored.values[item_id])) and not before.is_deleted()
                count_change = int(not after.is_deleted()) - was_counted
                if reason := self._check_limits(before, after, count_change > 0 and not event.in_model):
                    if self._records and "max_domains" in reason:
                        break  # write the earlier events first, because they may free a domain
                    self.rejection_reasons[self.processed_count] = reason
                elif can_add_embedding(event.update) and (reason := self._check_embedding(after)):
                    trained_length = self.embedding_lengths.get_trained_length(after.get_explicit_domain())
                    if may_have_removed_embedding and not trained_length:
                        break  # likewise, because they may free the domain's length
                    self.rejection_reasons[self.processed_count] = reason
                else:
                    may_have_removed_embedding |= not can_add_embedding(event.update)
                    self._item_count += count_change
                    self._records[item_id] = after
            self.processed_count += 1

    def get_edits(self) -> list[RecordEdit]:
        return self._stored.build_edits(self._records.values())

    def _check_limits(self, before: ItemRecord, after: ItemRecord, is_unknown: bool) -> str | None:
        """Return the reason why replacing `before` with `after` would exceed a limit, or None if it is allowed."""
        if is_unknown and self._item_count >= self._settings.max_items:
            return f"it would pass the setting max_items ({self._settings.max_items})"
        if after.attributes or after.fields:
            if (
                len(after.attributes) > _MAX_TRACKED_ATTRIBUTES
                or self._count_attributes(after.to_change()) > limits.MAX_ATTRIBUTES
            ):
                return f"it would give the item more than {limits.MAX_ATTRIBUTES} attributes"
            if len(item_records.encode_record(after)) > _MAX_RECORD_BYTES:
                return f"it would make the item larger than {_MAX_RECORD_BYTES} bytes"
        domain = after.get_explicit_domain()
        if (
            domain
            and domain != before.get_explicit_domain()
            and domain not in self._catalogue.model.description.domains
        ):
            if domain not in self._domains and len(self._domains) >= self._settings.max_domains:
                return f"it would pass the setting max_domains ({self._settings.max_domains})"
            self._domains.add(domain)
        return None

    def _check_embedding(self, record: ItemRecord) -> str | None:
        item = self._resolve_item(record.to_change())
        return self.embedding_lengths.check_item(item) if item and item.embedding else None

    def _count_attributes(self, change: ItemChange) -> int:
        item = self._resolve_item(change)
        return len(item.attributes) if item else 0

    def _resolve_item(self, change: ItemChange) -> Item | None:
        model = self._catalogue.model
        [row] = model.ids.get_rows([change.item_id]).tolist()
        return change.apply_to(model.get_item(row) if row >= 0 and not change.item else None)

    @cached_property
    def _domains(self) -> set[str]:
        """The model's domains, plus every domain that has an item, whether listed or not."""
        catalogue = self._catalogue
        used_indices = np.flatnonzero(np.bincount(catalogue.domain + 1)[1:]).tolist()
        return {*catalogue.model.description.domains, *(catalogue.domains[index] for index in used_indices)}
