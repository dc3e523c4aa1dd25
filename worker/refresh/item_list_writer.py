"""Writes the popular lists and every item's lists. Only the elected worker does so, during its term."""

from collections.abc import Iterator
from itertools import islice

from warmstart.ranking.related.item_lists import ItemListUpdater
from warmstart.schemas.lists import get_item_key, get_popular_key
from warmstart.schemas.settings import Settings
from warmstart.schemas.times import get_current_time_ms
from warmstart.store.coordination import shared_state
from warmstart.store.coordination.shared_state import SharedState
from warmstart.store.users.user_scans import ScanProgress
from warmstart.worker import metrics
from warmstart.worker.maintenance.heartbeat import HeartbeatJob
from warmstart.worker.refresh.early_removals import EarlyRemover
from warmstart.worker.refresh.user_scanner import get_priority
from warmstart.worker.scheduler import Priority, WorkKind, WorkRequest
from warmstart.worker.snapshot.snapshot import RowMappingId, Snapshot


class ItemListWriter:
    _term: str | None
    _popular_snapshot: Snapshot | None  # the source of the popular lists in Redis
    _item_lists_snapshot: Snapshot | None  # the source of the last complete scan of item lists
    _scan_pages: Iterator[int] | None  # the scan in progress

    def __init__(self, settings: Settings, heartbeat: HeartbeatJob) -> None:
        self._settings = settings
        self._heartbeat = heartbeat
        self._client = metrics.create_redis_client(settings)
        self._reset_progress(None, None)

    def get_requests(self, snapshot: Snapshot, progress: ScanProgress) -> list[WorkRequest]:
        term = self._heartbeat.term
        written_snapshot = self._item_lists_snapshot
        if term != self._term or snapshot.row_mapping_id is not self._row_mapping_id:
            self._reset_progress(term, snapshot.row_mapping_id)
            written_snapshot = None
        if term is None:
            return []
        requests = (
            [WorkRequest(WorkKind.POPULAR_LISTS, Priority.IMMEDIATE)] if snapshot is not self._popular_snapshot else []
        )
        if written_snapshot is None or written_snapshot.last_effective_version < snapshot.last_effective_version:
            requests.append(WorkRequest(WorkKind.ITEM_LISTS, Priority.IMMEDIATE))
        elif self._scan_pages or written_snapshot.signals_version < min(
            snapshot.signals_version, progress.state.target_version
        ):
            requests.append(
                WorkRequest(WorkKind.ITEM_REFRESH, get_priority(written_snapshot.signals_version, progress.state))
            )
        return requests

    def run_step(self, request: WorkRequest, snapshot: Snapshot, progress: ScanProgress) -> float:
        term = self._term
        self._term = None  # restored on success; a failure forces a full rewrite
        assert term
        if not shared_state.confirm_item_lists_write(self._client, term):
            return 0
        # The popular lists come first, since every fallback reads them.
        if request.kind == WorkKind.POPULAR_LISTS or self._popular_snapshot is None:
            self._write_popular_lists(snapshot, progress.state)
            self._popular_snapshot = snapshot
        else:
            self._scan_pages = self._scan_pages or self._scan_item_lists(snapshot)
            if next(self._scan_pages, None) is None:
                self._scan_pages = None
        if shared_state.confirm_item_lists_write(
            self._client, term, *self._get_written_versions(), self._removals_version
        ):
            self._term = term
        return 0

    def _reset_progress(self, term: str | None, row_mapping_id: RowMappingId | None) -> None:
        self._term = term
        self._row_mapping_id = row_mapping_id
        self._item_lists = ItemListUpdater(self._settings.list_size)
        self._popular_snapshot = None
        self._item_lists_snapshot = None
        self._scan_pages = None
        self._removals_version = 0  # removals up to this catalogue version have been applied

    def _get_written_versions(self) -> tuple[int, int]:
        """Return the (catalogue, signals) versions that both the item lists and the popular lists reflect."""
        item_snapshot = self._item_lists_snapshot
        popular_snapshot = self._popular_snapshot
        if not (item_snapshot and popular_snapshot):
            return 0, 0
        is_equivalent = item_snapshot.last_effective_version == popular_snapshot.last_effective_version
        catalogue_version = (
            popular_snapshot.catalogue_version
            if is_equivalent
            else min(item_snapshot.catalogue_version, popular_snapshot.catalogue_version)
        )
        return catalogue_version, min(item_snapshot.signals_version, popular_snapshot.signals_version)

    def _scan_item_lists(self, snapshot: Snapshot) -> Iterator[int]:
        """Bring the item lists up to `snapshot`, yielding the number of lists written or deleted per page."""
        if self._item_lists_snapshot:
            self._delete_item_lists(snapshot, snapshot.catalogue.deleted - self._item_lists_snapshot.catalogue.deleted)
        else:
            yield from self._delete_orphaned_lists(snapshot)
        applied_version = max(
            self._removals_version, self._item_lists_snapshot.catalogue_version if self._item_lists_snapshot else 0
        )
        remover = EarlyRemover(self._client, applied_version, self._item_lists.invalidate_rows)
        for page in self._item_lists.iter_changed_pages(snapshot.ranker, snapshot.item_rules, snapshot.filtering):
            keys = [get_item_key(self._client.prefix, item_id) for item_id in snapshot.catalogue.ids.get_ids(page.rows)]
            if keys:
                self._client.set_many(
                    keys,
                    remover.strip_removed_items(page.rows, snapshot.encode_item_lists(page, get_current_time_ms())),
                )
            metrics.rewrites.labels("items").inc(len(keys))
            yield len(keys)
            # Use the popular lists' snapshot, since a removal is complete only once they reflect it too.
            yield from remover.apply_removals(self._popular_snapshot or snapshot)
            self._removals_version = remover.applied_version
        self._item_lists_snapshot = snapshot

    def _write_popular_lists(self, snapshot: Snapshot, state: SharedState) -> None:
        prefix = self._client.prefix
        rules = snapshot.rules
        obsolete_lists = shared_state.register_list_names(self._client, state, "popular_lists", rules)
        values = snapshot.encode_lists(
            snapshot.pipeline.rank_popular_lists(list(rules.values())), get_current_time_ms()
        )
        self._client.set_many([get_popular_key(prefix, name) for name in rules], values)
        self._client.delete_many([get_popular_key(prefix, name) for name in obsolete_lists])

    def _delete_item_lists(self, snapshot: Snapshot, rows: frozenset[int]) -> None:
        self._client.delete_many(
            [get_item_key(self._client.prefix, snapshot.catalogue.ids.get_id(row)) for row in rows]
        )

    def _delete_orphaned_lists(self, snapshot: Snapshot) -> Iterator[int]:
        """Delete the lists of items that are deleted or not in the catalogue, yielding the count per page."""
        key_prefix = get_item_key(self._client.prefix, "")
        catalogue = snapshot.catalogue
        keys = (key.decode() for key in self._client.scan_keys(f"{key_prefix}*"))
        while page := list(islice(keys, 2000)):
            rows = catalogue.ids.get_rows([key.removeprefix(key_prefix) for key in page]).tolist()
            orphaned_keys = [key for key, row in zip(page, rows, strict=True) if row < 0 or row in catalogue.deleted]
            self._client.delete_many(orphaned_keys)
            yield len(orphaned_keys)
