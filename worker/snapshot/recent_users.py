"""Remembers the ids of recently active users, since the activity windows hold only their hashes."""

from collections import deque
from typing import NamedTuple

import numpy as np

from warmstart.common.packed_strings import PackedStrings
from warmstart.schemas.times import get_current_time_ms
from warmstart.store.users.user_scans import RECENT_WINDOW_MS

_MAX_USERS = 1_000_000  # a user counts once for each time they are added


class _UserChunk(NamedTuple):
    last_active_ms: int
    user_ids: PackedStrings
    hashes: np.ndarray


class RecentUsers:
    """A queue of user ids, bounded by age and by `_MAX_USERS`."""

    def __init__(self) -> None:
        self._chunks: deque[_UserChunk] = deque()
        self._user_count = 0

    def add_users(self, user_ids: PackedStrings, last_active_ms: np.ndarray) -> None:
        """Add the recently active users among `user_ids`, and evict expired or excess chunks.

        `last_active_ms` holds, for each user, the time at which their last event was applied.
        """
        cutoff_ms = get_current_time_ms() - RECENT_WINDOW_MS
        if len(indices := np.flatnonzero(last_active_ms >= cutoff_ms)):
            recent_ids = PackedStrings.from_spans(user_ids.data, user_ids.indptr[indices], user_ids.indptr[indices + 1])
            self._chunks.append(_UserChunk(int(last_active_ms.max()), recent_ids, recent_ids.compute_hashes()))
            self._user_count += len(indices)
        while self._chunks and (self._chunks[0].last_active_ms < cutoff_ms or self._user_count > _MAX_USERS):
            self._user_count -= len(self._chunks.popleft().hashes)

    def get_top_users(self, user_hashes: np.ndarray, scores: np.ndarray, count: int) -> dict[str, float]:
        """Return id -> score for the `count` recent users in `user_hashes` with the highest positive `scores`."""
        if not self._chunks:
            return {}
        positive_indices = np.flatnonzero(scores > 0)
        recent_hashes = np.concatenate([chunk.hashes for chunk in self._chunks])
        _, match_indices, recent_indices = np.intersect1d(
            user_hashes[positive_indices], recent_hashes, return_indices=True
        )
        top_indices = np.argsort(-scores[positive_indices[match_indices]])[:count]
        chunk_starts = np.cumsum([0, *(len(chunk.hashes) for chunk in self._chunks)])
        chunk_indices = np.searchsorted(chunk_starts, recent_indices[top_indices], "right") - 1
        chunks = list(self._chunks)
        locations = zip(
            chunk_indices.tolist(), (recent_indices[top_indices] - chunk_starts[chunk_indices]).tolist(), strict=True
        )
        user_ids = (chunks[chunk_index].user_ids.get_bytes(offset).decode() for chunk_index, offset in locations)
        return dict(zip(user_ids, scores[positive_indices[match_indices[top_indices]]].tolist(), strict=True))
