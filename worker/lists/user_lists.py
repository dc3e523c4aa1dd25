"""The single write path for a user's history and lists: read, merge, rank, then compare-and-set."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, filterfalse

import numpy as np

from warmstart.ranking.core.batches import Histories
from warmstart.ranking.impressions.attribution import get_conversion_mask
from warmstart.schemas.decoding import FORGET
from warmstart.schemas.guests import find_guest_indices, is_guest_id
from warmstart.schemas.times import get_current_time_ms
from warmstart.store.history import history
from warmstart.store.history.entries import HEADER_SIZE, HistoryStatus, get_history_status
from warmstart.store.history.event_batch import EventBatch
from warmstart.store.history.history import NO_EVENTS
from warmstart.store.history.identity import (
    EMPTY_IDENTITY,
    HistoryUpdate,
    IdentityUpdate,
    find_superseded_updates,
    split_into_updates,
)
from warmstart.store.impressions import impression_store
from warmstart.store.redis.client import RedisClient
from warmstart.store.users import identity_store, link_graph, user_store, visitor_index
from warmstart.store.users.identity_store import AccountHistories
from warmstart.store.users.link_graph import IdentityRecord
from warmstart.store.users.link_propagation import LinkPropagator
from warmstart.store.users.visitor_summaries import BatchTooLargeError
from warmstart.worker import metrics
from warmstart.worker.impressions.impression_adapter import (
    apply_impression_fatigue,
    count_by_metric_label,
    extract_responses,
    select_bodies,
)
from warmstart.worker.lists.batch_commit import MAX_TIMESTAMP, BatchCommitter, PendingWrite, UserBatch, select_by_index
from warmstart.worker.snapshot.holder import SnapshotHolder

# How long to wait for a snapshot without a removed item. After the timeout, the removal scan repairs the lists.
_REMOVAL_TIMEOUT_SECONDS = 0.3


class UserListWriter:
    """Applies events, identity updates, rewrites and expiry to users' histories and stored lists."""

    def __init__(
        self,
        client: RedisClient,
        holder: SnapshotHolder,
        on_superseded: Callable[[list[IdentityUpdate]], None] = lambda _: None,
    ) -> None:
        """`on_superseded` receives the profiles and merges made obsolete by later ones, erasure or expiry."""
        self._client = client
        self._holder = holder
        self._on_superseded = on_superseded
        self._committer = BatchCommitter(client)

    @property
    def erasure_count(self) -> int:
        """The shared state's erasure count, as read just after the last write."""
        return self._committer.erasure_count

    @erasure_count.setter
    def erasure_count(self, count: int) -> None:
        """Record the count that was read after a write that bypassed this class, such as one of impressions."""
        self._committer.erasure_count = count

    def apply_events(self, user_ids: Sequence[str], events: EventBatch) -> None:
        """Merge `events` into the histories, and write the lists of every account that they affect.

        `events.user_indices` holds indices into `user_ids`.
        """
        erased_indices = events.user_indices[events.kinds == FORGET].tolist()
        self._write_and_propagate(
            user_ids, events, {user_ids[index]: [HistoryUpdate(propagates=True)] for index in erased_indices}
        )

    def apply_identity_updates(self, updates: Mapping[str, list[HistoryUpdate]]) -> None:
        """Apply profile and merge `updates`, keyed by user id, and write the lists of every affected account."""
        self._write_and_propagate(list(updates), NO_EVENTS, updates)

    def rewrite_lists(self, user_ids: Sequence[str]) -> None:
        """Rank `user_ids` from the current snapshot, and write the lists that differ from the stored ones."""
        if find_guest_indices(user_ids):
            user_ids = list(filterfalse(is_guest_id, user_ids))
        for batch in self._read_batches(user_ids):
            if account_histories := self._merge_histories(batch):
                ranking_input = self._build_ranking_input(batch, account_histories)
                self._committer.commit_rewrite(batch, _rank_and_encode(batch, account_histories, ranking_input))

    def expire_users(self, user_ids: Sequence[str], cutoff_ms: int, only_one_view: bool = False) -> None:
        """Delete the users whose last event precedes `cutoff_ms`, and the ids merged into them.

        Erasure tombstones are kept. With `only_one_view`, only histories of a single view are deleted.
        """
        for batch in self._read_batches(user_ids):
            is_expired = np.array(
                [
                    history.get_write_time_ms(stored_value) < cutoff_ms
                    and get_history_status(stored_value) == HistoryStatus.USER
                    for stored_value in batch.stored_histories
                ]
            )
            merged = history.merge_histories(batch.stored_histories)
            if only_one_view:
                is_expired &= history.get_single_view_mask(merged)
            accounts = [
                IdentityRecord.from_value(batch.user_ids[index], batch.stored_histories[index])
                for index in merged.identities
                if is_expired[index]
            ]
            # Delete the deepest links first, so that after a crash the rest are still reachable from the index.
            for visitor_ids in reversed(link_graph.list_visitors_by_depth(self._client, accounts)):
                for visitor_batch in self._read_batches(visitor_ids):
                    write_times_ms = [history.get_write_time_ms(value) for value in visitor_batch.stored_histories]
                    self._delete_expired(visitor_batch, np.array(write_times_ms) < cutoff_ms)
            self._delete_expired(batch, is_expired)

    def _write_and_propagate(
        self, user_ids: Sequence[str], events: EventBatch, updates: Mapping[str, list[HistoryUpdate]]
    ) -> None:
        """Write `user_ids`, then propagate the resulting updates along merge links until none remain."""
        propagator = LinkPropagator(self._client)
        while user_ids:
            updates = propagator.compute_next_updates(self._write_histories(user_ids, events, updates), updates)
            user_ids = list(updates)
            events = NO_EVENTS

    def _write_histories(
        self, user_ids: Sequence[str], events: EventBatch, updates: Mapping[str, list[HistoryUpdate]]
    ) -> list[IdentityRecord]:
        """Merge `events` and `updates` into the histories of `user_ids`, and return the linked ids as written."""
        has_erasures = bool((events.kinds == FORGET).any()) or any(
            update.erasure_cutoff_ms for update in chain(*updates.values())
        )
        commit = self._committer.commit_erasures if has_erasures else self._committer.commit_events
        linked_users = {}
        record_stage = metrics.start_stage_timer()
        for batch in self._read_batches(user_ids):
            record_stage("read")
            batch_events = events if len(batch.user_ids) == len(user_ids) else events.select_users(list(batch.indices))
            batch_updates = (
                {index: updates[user_id] for index, user_id in enumerate(batch.user_ids) if user_id in updates}
                if updates
                else {}
            )
            if not (account_histories := self._merge_histories(batch, batch_events, batch_updates)):
                continue
            # Report these before the write, since a replay cannot tell what the write removed.
            if obsolete_updates := _find_superseded_updates(batch, batch_updates, account_histories):
                self._on_superseded(obsolete_updates)
            headers = account_histories.own.headers
            headers["active"] = batch.time_ms // 1000
            record_stage("merge")
            ranking_input = self._build_ranking_input(batch, account_histories, batch_events)
            pending_write = _rank_and_encode(batch, account_histories, ranking_input, record_stage)
            commit(batch, pending_write, _get_newest_affected_time(account_histories, batch_events, batch_updates))
            for index, identity in account_histories.own.identities.items():
                if identity.is_linked:
                    linked_users[batch.user_ids[index]] = IdentityRecord(
                        batch.user_ids[index], identity, int(headers["erasure_cutoff_ms"][index])
                    )
            record_stage("write")
        return list(linked_users.values())

    def _delete_expired(self, batch: UserBatch, is_expired: np.ndarray) -> None:
        """Delete the entries, impressions and lists of the users in `batch` for whom `is_expired` is set."""
        remaining_histories = [
            value[:HEADER_SIZE] if has_expired else value
            for value, has_expired in zip(batch.stored_histories, is_expired.tolist(), strict=True)
        ]
        if not (account_histories := self._merge_histories(batch._replace(stored_histories=remaining_histories))):
            return
        if is_expired.any() and batch.state.impression_watermark_ms:
            impression_store.delete_logs(
                self._client, select_by_index(batch.user_ids, np.flatnonzero(is_expired).tolist())
            )
        ranking_input = self._build_ranking_input(batch, account_histories)
        pending_write = _rank_and_encode(batch, account_histories, ranking_input)._replace(is_changed=is_expired)
        commit = self._committer.commit_expiry if is_expired.any() else self._committer.commit_rewrite
        commit(batch, pending_write)
        deleted_indices = set(np.flatnonzero(is_expired).tolist()).difference(batch.retry_indices)
        identities = {
            batch.user_ids[index]: history.read_identity(batch.stored_histories[index]) for index in deleted_indices
        }
        if account_ids := [user_id for user_id, identity in identities.items() if identity.has_visitors]:
            visitor_index.delete_indexes(self._client, account_ids)
        if obsolete_updates := [
            update for user_id, identity in identities.items() for update in split_into_updates(user_id, identity)
        ]:
            self._on_superseded(obsolete_updates)

    def _merge_histories(
        self, batch: UserBatch, events: EventBatch = NO_EVENTS, updates: Mapping[int, list[HistoryUpdate]] | None = None
    ) -> AccountHistories | None:
        """Return the batch's histories merged with `events`, `updates` and their linked visitors' histories.

        If the visitors' histories exceed the memory bound, return None and retry the batch in halves.
        """
        history_size = batch.snapshot.settings.history_size
        try:
            return identity_store.merge_linked_histories(
                self._client,
                batch.user_ids,
                history.merge_histories(batch.stored_histories, events, history_size, updates),
                history_size,
                updates,
            )
        except BatchTooLargeError:
            batch.retry_indices.extend(range(len(batch.user_ids)))
            return None

    def _build_ranking_input(
        self, batch: UserBatch, account_histories: AccountHistories, events: EventBatch = NO_EVENTS
    ) -> Histories:
        """Return the histories to rank, with impression fatigue, and count the conversions in `events`.

        Impressions are read after the snapshot was obtained, so they include all that its signals contain.
        """
        snapshot = batch.snapshot
        histories = batch.snapshot.build_histories(account_histories.combined)
        if not (signals := snapshot.ranker.impressions):
            return histories
        user_impressions = impression_store.read_impressions(
            self._client, batch.user_ids, account_histories, signals.since
        )
        if len(events.times):
            bodies = select_bodies(
                user_impressions, get_conversion_mask(user_impressions, extract_responses(events), snapshot.catalogue)
            )
            for placement, count in count_by_metric_label(bodies, snapshot.rules).items():
                metrics.conversions.labels(*placement).inc(count)
        return apply_impression_fatigue(histories, batch.user_ids, user_impressions, snapshot.ranker)

    def _read_batches(self, user_ids: Sequence[str]) -> Iterator[UserBatch]:
        """Yield all of `user_ids` in batches, bounded by the size in bytes of their histories and lists.

        Users whom the caller adds to a batch's `retry_indices` are read and yielded again.
        """
        batch_size = self._holder.snapshot.max_batch_users
        pending_batches: list[Sequence[int]] = [
            range(len(user_ids))[start : start + batch_size] for start in range(0, len(user_ids), batch_size)
        ]
        while pending_batches:
            requested_indices = pending_batches.pop()
            for chunk in user_store.iter_history_chunks(self._client, select_by_index(user_ids, requested_indices)):
                indices = select_by_index(requested_indices, chunk.indices)
                snapshot = self._holder.wait_for_version(
                    chunk.state, chunk.state.removal_version, _REMOVAL_TIMEOUT_SECONDS
                )
                batch_user_ids = select_by_index(user_ids, indices)
                now_ms = get_current_time_ms()
                batch = UserBatch(indices, batch_user_ids, chunk.stored_values, chunk.state, snapshot, now_ms, [])
                yield batch
                if len(batch.retry_indices) == len(indices) > 1:
                    pending_batches += [indices[: len(indices) // 2], indices[len(indices) // 2 :]]
                elif batch.retry_indices:
                    pending_batches.append(select_by_index(indices, batch.retry_indices))


def _rank_and_encode(
    batch: UserBatch,
    account_histories: AccountHistories,
    ranking_input: Histories,
    record_stage: Callable[[str], None] = lambda _: None,
) -> PendingWrite:
    """Rank the users of `batch` from `ranking_input`, and return their encoded histories and lists."""
    snapshot = batch.snapshot
    merged = account_histories.own
    has_lists = account_histories.combined.has_lists()
    if guest_indices := find_guest_indices(batch.user_ids):
        has_lists[guest_indices] = False
    ranked = snapshot.pipeline.rank_for_users(ranking_input, list(snapshot.stored_rules.values()), batch.user_ids)
    record_stage("rank")
    lists = snapshot.encode_user_lists(ranked, batch.user_ids, batch.time_ms)
    digest = snapshot.compute_digests(ranked) * has_lists
    is_changed = merged.headers["digest"] != digest
    merged.headers["digest"] = digest
    merged.headers["token"] = random.getrandbits(32) | 1
    histories = merged.encode()
    indices_without_lists = np.flatnonzero(~has_lists).tolist()
    for index in indices_without_lists:
        for column in lists.values():
            column[index] = b""
        if merged.get_status(index) == HistoryStatus.ABSENT:
            histories[index] = b""
    record_stage("encode")
    return PendingWrite(histories, lists, is_changed, indices_without_lists)


def _find_superseded_updates(
    batch: UserBatch, updates: Mapping[int, list[HistoryUpdate]], account_histories: AccountHistories
) -> list[IdentityUpdate]:
    """Return the profiles and merges, stored or in `updates`, that the merged identities no longer contain."""
    obsolete_updates = []
    for index, user_updates in updates.items():
        if all(update.visitor_change for update in user_updates):
            continue
        identities = [
            history.read_identity(batch.stored_histories[index]),
            *(update.identity for update in user_updates),
        ]
        obsolete_updates += find_superseded_updates(
            batch.user_ids[index], identities, account_histories.own.identities.get(index, EMPTY_IDENTITY)
        )
    return obsolete_updates


def _get_newest_affected_time(
    account_histories: AccountHistories, events: EventBatch, updates: Mapping[int, list[HistoryUpdate]]
) -> int:
    """Return the time of the newest history entry that `events` or `updates` could affect, or 0 if none.

    The result also holds for a replay, in which the change is already stored. A backfill of events
    that the model was trained on yields an old time.
    """
    has_erasures = any(
        update.propagates or update.erasure_cutoff_ms for user_updates in updates.values() for update in user_updates
    )
    if has_erasures or any(identity.is_linked for identity in account_histories.own.identities.values()):
        return MAX_TIMESTAMP
    if not len(events.times):
        return 0
    if events.has_deletions_by_offset():
        return MAX_TIMESTAMP
    return int(max(events.times.max(), account_histories.combined.times.max(initial=0)))
