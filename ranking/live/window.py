"""The recent entries of all users in flat arrays, updated incrementally per history."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from warmstart.common.kernels import kernel
from warmstart.ranking.core.batches import Histories
from warmstart.ranking.core.ids import IdTable
from warmstart.ranking.core.sparse_rows import build_indptr
from warmstart.ranking.live import retention

_SPARE_CAPACITY_FRACTION = 0.25  # extra entries that replace removed ones without a reload of all users


class WindowEntries(NamedTuple):
    item_hashes: np.ndarray  # uint64; hashes let an unknown item count once it is in the catalogue
    rows: np.ndarray  # int32; -1 while the item is unknown
    ratings: np.ndarray  # float32
    times: np.ndarray  # int64
    is_learned: np.ndarray  # bool: the trained counts include this user and item
    types: np.ndarray | None = None  # as in `Histories`


class WindowUsers(NamedTuple):
    hashes: np.ndarray  # uint64 hashes of the user ids
    indptr: np.ndarray  # int64 offsets into `entries`
    entries: WindowEntries

    def filter_entries(self, mask: np.ndarray) -> "WindowUsers":
        indices = np.flatnonzero(mask)
        entries = WindowEntries._make(None if column is None else np.take(column, indices) for column in self.entries)
        return WindowUsers(self.hashes, np.searchsorted(indices, self.indptr), entries)


class ActivityWindow:
    """A sliding window over all users' histories.

    While `is_exact()` holds, `get_histories` equals `select_recent_entries` applied to each user's latest
    history, regardless of earlier updates.
    """

    def __init__(self, learned_until: int) -> None:
        self._learned_until = learned_until
        self._cutoff_ms = learned_until  # every entry with a later retention time is stored
        self._count_at_cutoff = 0  # lower bound on the entries whose retention time equals the cutoff
        no_entries = WindowEntries(*(np.empty(0, dtype) for dtype in ("u8", "i4", "f4", "i8", "?")))
        self._merged = WindowUsers(np.empty(0, np.uint64), np.zeros(1, np.int64), no_entries)
        self._pending: list[WindowUsers] = []

    def put_histories(
        self, user_hashes: np.ndarray, histories: Histories, item_hashes: np.ndarray, is_update: bool = True
    ) -> None:
        """Replace the histories of the users with `user_hashes`. `item_hashes` has one id hash per entry.

        Pass `is_update=False` only if none of these users has been put before.
        """
        retention_times = retention.compute_retention_times(histories.indptr, histories.times)
        remaining_at_cutoff = max(
            self._count_at_cutoff - is_update * retention.MAX_ENTRIES_PER_USER * len(user_hashes), 0
        )
        self._count_at_cutoff = remaining_at_cutoff + int((retention_times == self._cutoff_ms).sum())
        is_learned = histories.first_times <= self._learned_until
        entries = WindowEntries(
            item_hashes, histories.rows, histories.ratings, histories.times, is_learned, histories.types
        )
        self._pending.append(
            WindowUsers(user_hashes, histories.indptr, entries).filter_entries(retention_times > self._cutoff_ms)
        )
        pending_size = sum(len(batch.hashes) + batch.indptr[-1] for batch in self._pending)
        if pending_size > retention.MAX_ENTRIES * _SPARE_CAPACITY_FRACTION:
            self._merge_pending()

    def is_exact(self) -> bool:
        """Return False once so many entries were removed that evicted entries belong in the window again."""
        self._merge_pending()
        return (
            self._cutoff_ms == self._learned_until
            or self._merged.indptr[-1] + self._count_at_cutoff > retention.MAX_ENTRIES
        )

    def get_histories(self, ids: IdTable) -> Histories:
        """Return the window's entries. `ids` must extend every table that the stored rows came from."""
        self._merge_pending()
        entries = self._merged.entries
        unknown = np.flatnonzero(entries.rows < 0)
        entries.rows[unknown] = ids.find_hashes(entries.item_hashes[unknown])
        hidden = np.zeros(len(entries.rows), bool)
        histories = Histories.from_single_interactions(
            self._merged.indptr, entries.rows.copy(), entries.ratings, entries.times, hidden
        )
        histories = histories._replace(first_times=entries.times * ~entries.is_learned, types=entries.types)
        if len(entries.rows) > retention.MAX_ENTRIES:
            return retention.select_recent_entries(histories, self._cutoff_ms)
        return histories

    def get_user_hashes(self) -> np.ndarray:
        """Return the id hashes of the users in `get_histories`, in the same order."""
        self._merge_pending()
        return self._merged.hashes

    def get_newest_times(self, user_hashes: np.ndarray) -> np.ndarray:
        """Return the time of each user's newest merged entry, or `learned_until` for a user without entries.

        The result is at least as recent as the last call of `get_histories`.
        """
        merged = self._merged
        times = np.full(len(user_hashes), self._learned_until)
        if len(merged.hashes):
            indices = np.searchsorted(merged.hashes, user_hashes).clip(max=len(merged.hashes) - 1)
            is_present = merged.hashes[indices] == user_hashes
            has_entries = is_present & (merged.indptr[indices] < merged.indptr[indices + 1])
            times[has_entries] = merged.entries.times[merged.indptr[indices[has_entries] + 1] - 1]
        return times

    def _merge_pending(self) -> None:
        """Merge the pending batches, and evict the oldest entries if the spare capacity is exceeded."""
        if not self._pending:
            return
        self._merged = _merge_batches([self._merged, *self._pending])
        self._pending = []
        if self._merged.indptr[-1] > retention.MAX_ENTRIES * (1 + _SPARE_CAPACITY_FRACTION):
            retention_times = retention.compute_retention_times(self._merged.indptr, self._merged.entries.times)
            retained_count = int(retention.MAX_ENTRIES * (1 + _SPARE_CAPACITY_FRACTION / 2))
            self._cutoff_ms = int(np.partition(retention_times, -retained_count - 1)[-retained_count - 1])
            self._merged = self._merged.filter_entries(retention_times > self._cutoff_ms)
            self._count_at_cutoff = int((retention_times == self._cutoff_ms).sum())


def _merge_batches(batches: Sequence[WindowUsers]) -> WindowUsers:
    """Return each user's entries from the last batch that has the user, sorted by hash. Omit empty users."""
    hashes = np.concatenate([batch.hashes for batch in batches])
    sizes = np.concatenate([np.diff(batch.indptr) for batch in batches])
    order = np.argsort(hashes, kind="stable")
    is_last = np.ones(len(order), bool)
    is_last[:-1] = np.diff(hashes[order]) != 0
    order = order[is_last & (sizes[order] > 0)]
    indptr = build_indptr(sizes[order])
    starts = np.full(len(hashes), -1)
    starts[order] = indptr[:-1]
    entries = WindowEntries._make(
        None if column is None else np.empty(indptr[-1], column.dtype) for column in batches[-1].entries
    )
    starts_by_batch = np.split(starts, np.cumsum([len(batch.hashes) for batch in batches[:-1]]))
    for batch, batch_starts in zip(batches, starts_by_batch, strict=True):
        for column, merged in zip(batch.entries, entries, strict=True):
            if column is not None:
                _scatter_column(column, batch.indptr, batch_starts, merged)
    return WindowUsers(hashes[order], indptr, entries)


@kernel()
def _scatter_column(column: np.ndarray, indptr: np.ndarray, starts: np.ndarray, merged: np.ndarray) -> None:
    """Copy each user's slice of `column` to `merged` at `starts[user]`, unless that is -1."""
    for user, start in enumerate(starts):
        for n in range(indptr[user + 1] - indptr[user] if start >= 0 else 0):
            merged[start + n] = column[indptr[user] + n]
