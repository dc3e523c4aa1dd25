"""A snapshot of all items: those of the model, overridden by changes from the stream."""

from collections.abc import Sequence
from copy import copy

import numpy as np

from warmstart.ranking.model.groups import ItemGroups, compute_group_keys
from warmstart.ranking.model.model import NOT_NEW, Model, get_new_since
from warmstart.schemas.embeddings import get_embedding_length
from warmstart.schemas.events import Item, ItemChange, compute_digest
from warmstart.schemas.objective import get_type_names, inherit_event_types
from warmstart.schemas.settings import Settings
from warmstart.schemas.times import DAY_MS, NEVER

_PAGE_SIZE = 256  # rows; a snapshot copies only the pages of records that change
_NO_ITEM = Item("", "")
_EXPIRY_STEPS = 720  # with 30 days, newness expires on the hour, so that expiries share one rewrite


class Catalogue:
    """An immutable snapshot. Trained items keep their rows, and streamed items follow.

    The rows of streamed items and the indices of streamed domains depend on the order of arrival.
    Rankings must not, so `ids.hashes` breaks ties.

    Arrays, by row:
        domain        int16 index into `domains`; -1 for a deleted streamed item, which is ignored
        revision      int64 digest of the item's content, or 0 without a record; equal for equal content
        is_available  bool: may appear in a list
        listed        bool: may be ranked. It equals `is_available`, except that a group has only its primary row
        new_since     int64 milliseconds: when the item, or the first of its group, became new; or NOT_NEW
        is_new        bool: listed, and among its domain's new items
        expires_at    int64 milliseconds, or NEVER; empty if no item has had an expiry
        embedding_lengths  int16: of an item with streamed changes; 0 without an embedding, and for other items
    """

    def __init__(self, model: Model, settings: Settings, now: int) -> None:
        items = model.items
        self.model = model
        self.ids = model.ids
        self.domains = model.description.domains
        self.domain: np.ndarray = items.domain
        self._item_revision: np.ndarray = items.revision
        self._item_new_since: np.ndarray = items.new_since
        self._listed_from: np.ndarray = items.listed_from
        self.expires_at: np.ndarray = items.listed_until
        self.groups = self._trained_groups = ItemGroups().with_keys(
            np.arange(len(items.group_keys)), items.group_keys, model.popularity, self.ids.hashes
        )
        self._apply_groups()
        self._attribute_digests = np.zeros(self.size, np.int64)  # 0 where the attributes are the model's
        self.embedding_lengths = np.zeros(self.size, np.int16)
        self._pages: dict[int, dict[int, Item]] = {}  # by page and row: records that differ from the model's
        self.deleted: frozenset[int] = frozenset()
        self._new_window_ms = max(round(settings.new_days * DAY_MS), 1)
        self._max_new_items = settings.new_items
        self.type_names = get_type_names(inherit_event_types(settings, model.description.training))
        """The event types by the index that histories use. It is empty on a site without an objective."""
        self._set_time(now)

    @property
    def size(self) -> int:
        return self.ids.size

    def get_item(self, row: int) -> Item | None:
        """Return the record of `row`, or None for a deleted streamed item.

        A deleted trained item keeps the model's record, so that it still informs its users' lists.
        """
        streamed = self._pages.get(row // _PAGE_SIZE, {}).get(row)
        return streamed or (self.model.get_item(row) if row < self.model.ids.size else None)

    def get_streamed_item(self, row: int) -> Item:
        """Return the record of a `row` whose features the model lacks or holds in a different form."""
        item = self.get_item(row)
        assert item
        return item

    def find_changed_attribute_rows(self, earlier: "Catalogue | None" = None) -> np.ndarray:
        """Return the rows whose attributes differ from those in `earlier`, an ancestor snapshot, or in the model."""
        earlier_digests = np.pad(earlier._attribute_digests, (0, self.size - earlier.size)) if earlier else 0
        return np.flatnonzero(self._attribute_digests != earlier_digests)

    def with_changes(self, changes: Sequence[ItemChange], now: int) -> "Catalogue":
        """Return the snapshot at time `now` after `changes`, which has at most one change per item."""
        updated = copy(self)
        if changes:
            updated._apply_changes(changes)
        updated._set_time(now)
        return updated

    def _apply_changes(self, changes: Sequence[ItemChange]) -> None:
        item_ids = [change.item_id for change in changes]
        unknown = (change for change, row in zip(changes, self.ids.get_rows(item_ids), strict=True) if row < 0)
        self.ids = self.ids.with_ids([change.item_id for change in unknown if change.apply_to(None)])
        arrays = (self.domain, self._item_revision, self._item_new_since, self._listed_from, self._attribute_digests)
        self.domain, self._item_revision, self._item_new_since, self._listed_from, self._attribute_digests = (
            np.pad(array, (0, self.size - len(array))) for array in arrays
        )
        self.embedding_lengths = np.pad(self.embedding_lengths, (0, self.size - len(self.embedding_lengths)))
        rows = self.ids.get_rows(item_ids).tolist()
        deleted = set(self.deleted)
        self._pages = self._pages | {
            page: dict(self._pages.get(page, {})) for page in {row // _PAGE_SIZE for row in rows}
        }
        items = {}
        for change, row in zip(changes, rows, strict=True):
            if row >= 0:
                items[row] = self._set_row(row, change) or _NO_ITEM
                (deleted.add if change.deleted else deleted.discard)(row)
        self.deleted = frozenset(deleted)
        changed_rows = np.fromiter(items, np.int64)
        expiry_times = [item.get_expiry_ms() for item in items.values()]
        if len(self.expires_at) or min(expiry_times, default=NEVER) < NEVER:
            self.expires_at = np.pad(self.expires_at, (0, self.size - len(self.expires_at)), constant_values=NEVER)
            self.expires_at[changed_rows] = expiry_times
        group_keys = compute_group_keys([*items.values()])
        self.groups = self.groups.with_keys(changed_rows, group_keys, self.model.popularity, self.ids.hashes)
        self._apply_groups()

    def _apply_groups(self) -> None:
        """Compute `new_since` and `revision` from the items' own values and `groups`."""
        self.new_since: np.ndarray = self.groups.broadcast(
            self.groups.reduce_rows(np.minimum, self._item_new_since, NEVER)
        )
        self.revision: np.ndarray = self._item_revision
        if not self._trained_groups.is_empty:
            # The model has no features for other variants, so one that became a primary must count as streamed.
            rows = np.arange(self.model.ids.size)
            is_promoted = (self._trained_groups.primary_rows != rows) & (self.groups.get_primary_rows(rows) == rows)
            self.revision = self.revision.copy()
            self.revision[rows[is_promoted]] ^= 2

    def _set_row(self, row: int, change: ItemChange) -> Item | None:
        """Apply `change` to `row`, and return its record."""
        trained = self.model.items
        in_model = row < self.model.ids.size
        trained_item = self.model.get_item(row) if in_model else None
        item = change.apply_to(trained_item)
        self._pages[row // _PAGE_SIZE].pop(row, None)
        attribute_digest = compute_digest((item or _NO_ITEM).get_rule_attributes())
        self._attribute_digests[row] = (
            attribute_digest != compute_digest((trained_item or _NO_ITEM).get_rule_attributes()) and attribute_digest
        )
        self.embedding_lengths[row] = get_embedding_length(item.embedding) if item else 0
        if item is None:
            self.domain[row] = -1
            self._item_revision[row] = 0
            self._item_new_since[row] = NOT_NEW
            self._listed_from[row] = NEVER
            return None
        if item.domain not in self.domains:
            self.domains += (item.domain,)
        arrived = int(trained.arrived[row]) if change.arrived_at_ms is None and in_model else change.arrived_at_ms
        self.domain[row] = self.domains.index(item.domain)
        self._item_revision[row] = (
            trained.revision[row]
            if trained_item and trained_item.get_content() == item.get_content()
            else item.compute_revision()
        )
        self._item_new_since[row] = get_new_since(item, arrived)
        self._listed_from[row] = NEVER if change.deleted or change.blocked else item.get_eligible_from_ms()
        if item != trained_item or self._attribute_digests[row]:  # `!=` misses a change from True to 1.0
            self._pages[row // _PAGE_SIZE][row] = item
        return item

    def _set_time(self, now: int) -> None:
        """Recompute which items are listed and new at `now`, and when that next changes."""
        self.now = now
        is_published = self._listed_from <= now
        self.is_available: np.ndarray = is_published & (now < self.expires_at) if len(self.expires_at) else is_published
        self.listed: np.ndarray = self.groups.mark_primaries(self.is_available)
        step_ms = max(self._new_window_ms // _EXPIRY_STEPS, 1)
        rows = np.flatnonzero(self.listed & (self.new_since + self._new_window_ms > now // step_ms * step_ms))
        rows = rows[np.lexsort((self.ids.hashes[rows], -self.new_since[rows]))].astype(np.int32)
        self.new_item_pools = [
            rows[self.domain[rows] == domain_index][: self._max_new_items] for domain_index in range(len(self.domains))
        ]
        """Each domain's new items, newest first."""
        self.is_new = np.zeros(self.size, bool)
        for pool in self.new_item_pools:
            self.is_new[pool] = True
        expiry = -(-(self.new_since[self.is_new] + self._new_window_ms) // step_ms) * step_ms
        item_expiry = self.expires_at[self.is_available[: len(self.expires_at)]]
        change_times = (self._listed_from[~is_published], expiry, item_expiry)
        self.next_change_ms = int(min(times.min(initial=NEVER) for times in change_times))
        """The next time at which an item is published, expires or stops being new, without any change event."""
