"""The API handlers' access to the worker's state. Every call blocks and may raise `Unavailable`."""

from collections.abc import Callable, Sequence

import numpy as np

from warmstart.common.packed_strings import PackedStrings
from warmstart.ranking.core.batches import Histories
from warmstart.schemas.decoding import VIEW
from warmstart.schemas.events import ItemChange
from warmstart.schemas.settings import Settings
from warmstart.schemas.times import get_current_time_ms
from warmstart.store import user_lookup
from warmstart.store.catalogue import catalogue_store
from warmstart.store.coordination import shared_state
from warmstart.store.history import history
from warmstart.store.history.event_batch import EventBatch
from warmstart.store.history.history import MergedHistories
from warmstart.store.impressions import impression_store
from warmstart.store.user_lookup import Account
from warmstart.store.users import identity_store
from warmstart.worker import metrics
from warmstart.worker.impressions.impression_adapter import apply_impression_fatigue
from warmstart.worker.kafka import dead_letters
from warmstart.worker.kafka.dead_letters import RecentDeadLetters
from warmstart.worker.snapshot.holder import SnapshotHolder
from warmstart.worker.snapshot.snapshot import Snapshot

_CATCH_UP_TIMEOUT_SECONDS = 2


class ApiContext:
    """Reads snapshots, histories, accounts and dead letters for the API handlers."""

    def __init__(self, settings: Settings, holder: SnapshotHolder) -> None:
        self.settings = settings
        self.publish: Callable[[str, bytes, bytes], None] | None = None  # (topic, key, value); set only with --demo
        self._snapshot_holder = holder
        self._client = metrics.create_redis_client(settings)

    def get_snapshot(self) -> Snapshot:
        """Return a snapshot with every catalogue change now in Redis, or an older one if catching up times out."""
        self._snapshot_holder.require_model()
        state = shared_state.read_state(self._client)
        return self._snapshot_holder.wait_for_version(state, state.catalogue_version, _CATCH_UP_TIMEOUT_SECONDS)

    def load_history(self, snapshot: Snapshot, user_id: str | None, viewed_ids: Sequence[str] = ()) -> Histories:
        """Return the history and profile of `user_id`'s account, with `viewed_ids` appended as unstored views.

        The stored history is empty if `user_id` is None or unknown.
        """
        history_size = self.settings.history_size
        if user_id is None:
            return _append_views(snapshot, history.merge_histories([history.EMPTY_HISTORY]), viewed_ids)
        account_id, account_histories = identity_store.read_account_histories(self._client, user_id, history_size)
        histories = _append_views(snapshot, account_histories.combined, viewed_ids)
        if not (signals := snapshot.ranker.impressions):
            return histories
        return apply_impression_fatigue(
            histories,
            [account_id],
            impression_store.read_impressions(self._client, [account_id], account_histories, signals.since),
            snapshot.ranker,
        )

    def load_events(self, user_id: str) -> EventBatch:
        """Return the views and ratings of `user_id`'s account that are not withdrawn, oldest first."""
        combined = identity_store.read_combined_history(self._client, user_id, self.settings.history_size)
        return history.decode_undeleted_events(combined.values)

    def get_variant_user_id(self, user_id: str | None) -> str | None:
        """Return the id that determines `user_id`'s variants, which is the account's. None if no list has variants."""
        has_variants = any(list_settings.variants for list_settings in self.settings.lists.values())
        return identity_store.resolve_owner_id(self._client, user_id) if user_id is not None and has_variants else None

    def get_account(self, user_id: str) -> Account | None:
        return user_lookup.get_account(self._client, user_id)

    def get_recent_users(self, count: int) -> dict[str, int]:
        return user_lookup.get_recent_users(self._client, count)

    def get_item_change(self, item_id: str) -> ItemChange:
        return catalogue_store.read_item_changes(self._client, [item_id])[0]

    def find_removed_items(self, item_ids: Sequence[str]) -> set[str]:
        """Return those of `item_ids` that are deleted or blocked, including ids with no catalogue record."""
        return {
            change.item_id
            for change in catalogue_store.read_item_changes(self._client, item_ids)
            if change.deleted or change.blocked
        }

    def read_dead_letters(self, limit: int) -> RecentDeadLetters:
        return dead_letters.read_recent_dead_letters(self._client, self.settings, limit)


def _append_views(snapshot: Snapshot, stored: MergedHistories, viewed_ids: Sequence[str]) -> Histories:
    """Return `stored` as ranker input, with views of `viewed_ids` merged in as its newest events."""
    if not viewed_ids:
        return snapshot.build_histories(stored)
    merged = history.merge_histories(
        stored.encode(), _make_view_events(stored, viewed_ids), snapshot.settings.history_size
    )
    return snapshot.build_histories(merged)._replace(profiles=stored.get_profiles())


def _make_view_events(stored: MergedHistories, viewed_ids: Sequence[str]) -> EventBatch:
    """Return view events for `viewed_ids`, except those that already end `stored`, so that none counts twice."""
    already_stored = set(stored.decode_item_ids()[-len(viewed_ids) :])
    encoded_ids = [item_id.encode() for item_id in viewed_ids if item_id not in already_stored]
    count = len(encoded_ids)
    first_time_ms = max(get_current_time_ms(), int(stored.times.max(initial=0)) + 1)
    return EventBatch(
        user_indices=np.zeros(count, np.int64),
        item_ids=PackedStrings.from_list(encoded_ids),
        times=first_time_ms + np.arange(count),
        kinds=np.full(count, VIEW + 1),  # a view that hides its item
        ratings=np.zeros(count, np.float32),
        weights=np.ones(count, np.float32),
    )
