"""Commits a batch of histories and lists with compare-and-set, and updates the state that depends on them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from warmstart.schemas.times import NEVER
from warmstart.store.coordination import activity_feed, shared_state
from warmstart.store.coordination.shared_state import SharedState
from warmstart.store.history import history
from warmstart.store.impressions import impression_store
from warmstart.store.redis.client import RedisClient
from warmstart.store.users import user_scans, user_store
from warmstart.worker import metrics
from warmstart.worker.snapshot.snapshot import Snapshot

Value = TypeVar("Value")
MAX_TIMESTAMP = NEVER - 1  # later than any model's training cutoff, unless the model ignores the stream


class UserBatch(NamedTuple):
    """Users as read from Redis, with the snapshot to rank them from."""

    indices: Sequence[int]  # into the requested user ids
    user_ids: Sequence[str]
    stored_histories: list[bytes]
    state: SharedState
    snapshot: Snapshot
    time_ms: int
    retry_indices: list[int]  # append a user's index in this batch to retry that user in a later batch


class PendingWrite(NamedTuple):
    """The values to store for each user of a batch. An empty value deletes its key."""

    histories: list[bytes]
    lists: Mapping[str, Sequence[bytes]]  # by list name
    is_changed: np.ndarray  # bool per user: whether the lists differ from the stored ones
    indices_without_lists: list[int]


class _Selection(NamedTuple):
    """The users of a batch who are written, with their values."""

    indices: Sequence[int]  # into the batch
    user_ids: Sequence[str]
    stored_histories: Sequence[bytes]
    histories: Sequence[bytes]
    lists: Mapping[str, Sequence[bytes]]
    active_user_ids: Sequence[str]  # the users whose time of last activity is updated


class BatchCommitter:
    """Each `commit_*` method adds the users that another worker wrote first to `batch.retry_indices`.

    `newest_entry_ms` is the time of the newest history entry that the write could affect, or 0 if none.
    """

    def __init__(self, client: RedisClient) -> None:
        self._client = client
        self.erasure_count = 0  # the shared state's erasure count, as read just after the last write

    def commit_events(self, batch: UserBatch, pending_write: PendingWrite, newest_entry_ms: int) -> None:
        """Write every user of `batch`, and record them as active."""
        state_after = self._write_selection(batch, _select_all(batch, pending_write), newest_entry_ms)
        self._reconcile_index(batch, pending_write, state_after)

    def commit_erasures(self, batch: UserBatch, pending_write: PendingWrite, newest_entry_ms: int) -> None:
        """Like `commit_events`, for events that include an erasure."""
        selection = _select_all(batch, pending_write)
        state_after = self._write_selection(batch, selection, newest_entry_ms)
        self._complete_erasure(selection, state_after)
        self._reconcile_index(batch, pending_write, state_after)

    def commit_rewrite(self, batch: UserBatch, pending_write: PendingWrite) -> None:
        """Write the users marked in `pending_write.is_changed`, whose history entries are unchanged."""
        state_after = self._write_selection(batch, _select_changed(batch, pending_write), newest_entry_ms=0)
        self._reconcile_index(batch, pending_write, state_after)

    def commit_expiry(self, batch: UserBatch, pending_write: PendingWrite) -> None:
        """Write the users marked in `pending_write.is_changed`, whose history entries have been deleted."""
        selection = _select_changed(batch, pending_write)
        state_after = self._write_selection(batch, selection, MAX_TIMESTAMP)
        self._complete_erasure(selection, state_after)
        self._reconcile_index(batch, pending_write, state_after)

    def _write_selection(self, batch: UserBatch, selection: _Selection, newest_entry_ms: int) -> SharedState:
        """Write `selection` and its entry in the activity feed, and return the shared state after the write."""
        client = self._client
        lists = self._register_lists(batch, selection)
        # No model is trained on conversions, so once there are impressions every change affects the signals.
        cutoff_ms = 0 if batch.state.impression_watermark_ms else batch.snapshot.learned_until
        affects_signals = newest_entry_ms > cutoff_ms
        feed_commands = [activity_feed.build_append_command(client, batch.user_ids)] if affects_signals else []
        conflicts, state_after = user_store.write_histories(
            client,
            selection.user_ids,
            selection.stored_histories,
            selection.histories,
            lists,
            selection.active_user_ids,
            batch.time_ms,
            feed_commands,
        )
        if newest_entry_ms and not affects_signals:
            self._append_to_feed_if_cutoff_changed(batch, state_after)
        self._mark_stale_if_outdated(batch, selection, state_after)
        self.erasure_count = state_after.erasure_count
        batch.retry_indices.extend(select_by_index(selection.indices, conflicts))
        return state_after

    def _register_lists(self, batch: UserBatch, selection: _Selection) -> Mapping[str, Sequence[bytes]]:
        """Register the list names, and return the lists plus empty values that delete the obsolete ones."""
        obsolete_names = shared_state.register_list_names(self._client, batch.state, "user_lists", selection.lists)
        return {**selection.lists, **{name: [b""] * len(selection.user_ids) for name in obsolete_names}}

    def _append_to_feed_if_cutoff_changed(self, batch: UserBatch, state_after: SharedState) -> None:
        """Cover the race with the first impression, or with a model that has an earlier training cutoff."""
        if state_after.impression_watermark_ms or not batch.snapshot.is_active(state_after):
            self._client.execute(*activity_feed.build_append_command(self._client, batch.user_ids))

    def _mark_stale_if_outdated(self, batch: UserBatch, selection: _Selection, state_after: SharedState) -> None:
        """Queue the written users for a rewrite if a scan is ahead of the snapshot that ranked them."""
        if selection.user_ids and batch.snapshot.is_stale(state_after):
            # The list names may have been retired during the write.
            shared_state.register_list_names(self._client, state_after, "user_lists", selection.lists)
            user_scans.mark_stale(self._client, selection.user_ids)

    def _complete_erasure(self, selection: _Selection, state_after: SharedState) -> None:
        """Announce the erasure to concurrent writers, and delete the erased users' earlier impressions."""
        user_store.increment_erasure_count(self._client)
        if state_after.impression_watermark_ms:
            erased_user_ids = [
                user_id
                for user_id, value in zip(selection.user_ids, selection.histories, strict=True)
                if value and history.read_header(value)["erasure_cutoff_ms"]
            ]
            impression_store.compact_logs(self._client, erased_user_ids)

    def _reconcile_index(self, batch: UserBatch, pending_write: PendingWrite, state_after: SharedState) -> None:
        """Reconcile the user index for users without lists, or for the whole batch after a concurrent erasure."""
        if state_after.erasure_count != batch.state.erasure_count:
            user_store.reconcile_index(self._client, batch.user_ids, batch.time_ms)
        elif pending_write.indices_without_lists:
            user_ids = select_by_index(batch.user_ids, pending_write.indices_without_lists)
            user_store.reconcile_index(self._client, user_ids, batch.time_ms)


def _select_all(batch: UserBatch, pending_write: PendingWrite) -> _Selection:
    return _Selection(
        indices=range(len(batch.user_ids)),
        user_ids=batch.user_ids,
        stored_histories=batch.stored_histories,
        histories=pending_write.histories,
        lists=pending_write.lists,
        active_user_ids=batch.user_ids,
    )


def _select_changed(batch: UserBatch, pending_write: PendingWrite) -> _Selection:
    """Select the users marked in `pending_write.is_changed`, and count them in the rewrites metric."""
    indices = np.flatnonzero(pending_write.is_changed).tolist()
    metrics.rewrites.labels("users").inc(len(indices))
    return _Selection(
        indices=indices,
        user_ids=select_by_index(batch.user_ids, indices),
        stored_histories=select_by_index(batch.stored_histories, indices),
        histories=select_by_index(pending_write.histories, indices),
        lists={name: select_by_index(values, indices) for name, values in pending_write.lists.items()},
        active_user_ids=(),
    )


def select_by_index(values: Sequence[Value], indices: Sequence[int]) -> Sequence[Value]:
    """Return `values` at `indices`, which must be sorted and unique. Avoids a copy if all are selected."""
    return values if len(indices) == len(values) else [values[index] for index in indices]
