"""Builds snapshots from the catalogue changes in Redis, and reports their effect on lists to the fleet."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from warmstart.common.errors import Unavailable
from warmstart.ranking.features.encoder import get_model_encoder
from warmstart.ranking.model.catalogue import Catalogue
from warmstart.ranking.model.catalogue_diff import can_affect_lists
from warmstart.ranking.model.model import Model
from warmstart.ranking.policy.attribute_index import AttributeIndex
from warmstart.ranking.policy.filtering import FilterEvaluator
from warmstart.ranking.policy.rule_changes import compute_affected_mask
from warmstart.ranking.ranker import Ranker
from warmstart.schemas.events import ItemChange
from warmstart.schemas.settings import Settings
from warmstart.store.catalogue import catalogue_store
from warmstart.store.coordination import shared_state
from warmstart.store.coordination.shared_state import SharedState
from warmstart.store.redis.client import RedisClient
from warmstart.worker import metrics
from warmstart.worker.snapshot import item_embeddings, named_lists
from warmstart.worker.snapshot.holder import SnapshotHolder
from warmstart.worker.snapshot.membership import compute_fingerprint
from warmstart.worker.snapshot.snapshot import MAX_TRACKED_REMOVALS, RowMappingId, Snapshot

_MAX_CHANGES_PER_BATCH = 50_000


class CatalogueFollower:
    """Builds snapshots, and treats a new Redis generation or a reconnection of `client` as possible data loss."""

    def __init__(
        self, settings: Settings, client: RedisClient, holder: SnapshotHolder, restore_catalogue: Callable[[], None]
    ) -> None:
        """`restore_catalogue` writes back to Redis any catalogue records that it has lost."""
        self._settings = settings
        self._client = client
        self._holder = holder
        self._restore_catalogue = restore_catalogue
        self._connection_count = 0  # of `client`, when the last snapshot was built

    def read_state(self) -> SharedState:
        """Return the shared state, and record whether Redis may have lost data since the snapshot was built."""
        holder = self._holder
        try:
            state = shared_state.read_state(self._client)
        except Unavailable:
            holder.record_data_loss_check(may_have_lost_data=True)
            raise
        expected_identity = (holder.snapshot.redis_generation, self._connection_count) if holder.has_snapshot else None
        holder.record_data_loss_check(expected_identity != (state.redis_generation, self._client.connection_count))
        return state

    def build_snapshot(self, model: Model, previous: Snapshot | None) -> Snapshot:
        """Return a snapshot of the current catalogue in Redis, built incrementally from `previous` if given.

        Without `previous`, the snapshot has a new row mapping and no live signals.
        """
        initial_state = self.read_state()
        expected_identity = (
            (previous.redis_generation, self._connection_count)
            if previous
            else (initial_state.redis_generation, self._client.connection_count)
        )
        if self._holder.may_have_lost_data and not previous:
            self._restore_catalogue()
        catalogue = previous.catalogue if previous else Catalogue(model, self._settings, initial_state.clock_ms)
        after_version = previous.catalogue_version if previous else 0
        catalogue, version_by_row, final_state = self._apply_changes(catalogue, after_version)
        if (final_state.redis_generation, self._client.connection_count) != expected_identity:
            raise Unavailable("Redis reconnected or restarted while the catalogue was read, and may have lost data.")
        ranker = self._build_ranker(catalogue, previous.ranker if previous else None)
        attribute_index = AttributeIndex(catalogue, previous.filtering.index if previous else None)
        filtering = FilterEvaluator(attribute_index, self._settings.attributes)
        removals = self._track_removals(filtering, previous, version_by_row, final_state.catalogue_version)
        self._connection_count = expected_identity[1]
        return Snapshot(
            ranker=ranker,
            filtering=filtering,
            settings=self._settings,
            fingerprint=previous.fingerprint if previous else compute_fingerprint(model, self._settings),
            redis_generation=initial_state.redis_generation,
            catalogue_version=final_state.catalogue_version,
            removals=removals,
            row_mapping_id=previous.row_mapping_id if previous else RowMappingId(),
            last_effective_version=previous.last_effective_version if previous else 0,
            signals_version=previous.signals_version if previous else 0,
        )

    def report_list_impact(self, snapshot: Snapshot, previous: Snapshot | None) -> Snapshot:
        """Record in Redis whether the changes since `previous` can affect any list. If not, no scan starts.

        Return `snapshot`, with `last_effective_version` advanced if items' lists can be affected.
        """
        affects_ranking = (
            previous is None
            or can_affect_lists(previous.catalogue, snapshot.catalogue)
            or compute_affected_mask(
                snapshot.item_rules, snapshot.filtering, previous.item_rules, previous.filtering
            ).any()
        )
        affects_filters = bool(
            previous and named_lists.are_stored_rules_affected(self._settings, snapshot.filtering, previous.filtering)
        )
        previous_version = previous.catalogue_version if previous else 0
        shared_state.record_version_check(
            self._client,
            snapshot.fingerprint,
            previous_version,
            snapshot.catalogue_version,
            bool(affects_ranking or affects_filters),
        )
        return replace(snapshot, last_effective_version=snapshot.catalogue_version) if affects_ranking else snapshot

    def _apply_changes(self, catalogue: Catalogue, after_version: int) -> tuple[Catalogue, dict[int, int], SharedState]:
        """Apply the changes in Redis that are later than `after_version` to `catalogue`.

        Return the new catalogue, the version of each changed row, and the shared state read with the last page.
        """
        changes: dict[str, tuple[int, ItemChange]] = {}
        version_by_row: dict[int, int] = {}
        for page in catalogue_store.iter_changes(self._client, after_version):
            changes |= {
                change.item_id: (catalogue_version, change)
                for catalogue_version, change in zip(page.catalogue_versions, page.changes, strict=True)
            }
            if len(changes) >= _MAX_CHANGES_PER_BATCH or page.is_last:
                catalogue = catalogue.with_changes([change for _, change in changes.values()], page.state.clock_ms)
                rows = zip(catalogue.ids.get_rows(list(changes)).tolist(), changes.values(), strict=True)
                version_by_row |= {row: catalogue_version for row, (catalogue_version, _) in rows if row >= 0}
                changes = {}
        return catalogue, version_by_row, page.state

    def _build_ranker(self, catalogue: Catalogue, previous: Ranker | None) -> Ranker:
        encoder = get_model_encoder(catalogue.model)
        with metrics.stage_seconds.labels("catalogue").time():
            return Ranker(
                catalogue, partial(item_embeddings.embed_items, self._client, encoder) if encoder else None, previous
            )

    def _track_removals(
        self,
        filtering: FilterEvaluator,
        previous: Snapshot | None,
        version_by_row: dict[int, int],
        catalogue_version: int,
    ) -> tuple[tuple[int, int], ...]:
        """Return the latest (catalogue version, row) pairs of items that became unavailable or left a list's rules.

        Also records in Redis the latest removal that only a worker can detect, which triggers a removal scan.
        """
        filtered_out_rows = named_lists.find_filtered_out_rows(
            self._settings, filtering, previous.filtering if previous else None
        )
        # An item can leave a filter through the clock alone, in which case its row has no change.
        removals = [
            (version_by_row.get(row, catalogue_version), row)
            for row in filtered_out_rows
            if previous or row in version_by_row
        ]
        catalogue = filtering.index.catalogue
        expired_rows = np.flatnonzero(catalogue.expires_at <= catalogue.now)
        if previous:
            expired_rows = expired_rows[expired_rows < previous.catalogue.size]
            removals += [
                (catalogue_version, row) for row in expired_rows[previous.catalogue.is_available[expired_rows]].tolist()
            ]
        else:  # versions are times in microseconds, so this is the earliest version that can reflect each expiry
            expired_rows = expired_rows[np.argsort(catalogue.expires_at[expired_rows])[-MAX_TRACKED_REMOVALS:]]
            versions = np.minimum(catalogue.expires_at[expired_rows] * 1000, catalogue_version)
            removals += zip(versions.tolist(), expired_rows.tolist(), strict=True)
        if removals:
            shared_state.record_removal(self._client, max(removals)[0])
        removals += [(version, row) for row, version in version_by_row.items() if not catalogue.is_available[row]]
        return tuple(sorted([*(previous.removals if previous else ()), *removals])[-MAX_TRACKED_REMOVALS:])
