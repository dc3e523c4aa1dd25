"""The baseline rankers. Items are identified by their index in a dataset."""

import numpy as np

from warmstart.offline.data.events import Events, Ratings
from warmstart.offline.evaluation.metrics import LIST_LENGTH
from warmstart.schemas.times import DAY_MS, HOUR_MS

HALF_LIVES_MS = (HOUR_MS, 3 * HOUR_MS, 12 * HOUR_MS, 2 * DAY_MS, 7 * DAY_MS, 30 * DAY_MS, 120 * DAY_MS)


class TrendingCounts:
    """Each item's exponentially decayed like count, for each of HALF_LIVES_MS."""

    def __init__(self, item_count: int) -> None:
        self.decayed_counts = np.zeros((len(HALF_LIVES_MS), item_count))
        self._now = 0

    def add_likes(self, likes: Events) -> None:
        """Decay the counts to the time of the latest of `likes`, and add those likes."""
        now = int(likes.times.max(initial=self._now))
        for counts, half_life in zip(self.decayed_counts, HALF_LIVES_MS, strict=True):
            counts *= 2 ** ((self._now - now) / half_life)
            counts += np.bincount(likes.items, 2 ** ((likes.times - now) / half_life), len(counts))
        self._now = now


class BaselineRanker:
    """Builds lists of shape (users, LIST_LENGTH), padded with -1, of candidates that a history does not hide."""

    def __init__(self, histories: Ratings, users: np.ndarray, is_candidate: np.ndarray) -> None:
        users = users.astype(histories.users.dtype)
        starts = np.searchsorted(histories.users, users)
        ends = np.searchsorted(histories.users, users, "right")
        self._histories = histories
        self._history_slices = list(map(slice, starts.tolist(), ends.tolist()))
        self._is_candidate = is_candidate
        self._max_history_length = int((ends - starts).max(initial=0))

    def rank_by_score(self, scores: np.ndarray) -> np.ndarray:
        """Rank by `scores`, which are by item and the same for all users."""
        candidates = np.flatnonzero(self._is_candidate)
        max_depth = LIST_LENGTH + self._max_history_length
        if len(candidates) > max_depth:
            candidates = np.sort(candidates[np.argpartition(-scores[candidates], max_depth)[:max_depth]])
        ranked_items = candidates[np.argsort(-scores[candidates], kind="stable")]
        lists = np.full((len(self._history_slices), LIST_LENGTH), -1)
        is_hidden = np.zeros(len(scores), bool)
        for output_row, history_slice in zip(lists, self._history_slices, strict=True):
            hidden_items = self._histories.items[history_slice][self._histories.hidden[history_slice]]
            is_hidden[hidden_items] = True
            top_items = ranked_items[: LIST_LENGTH + len(hidden_items)]
            top_items = top_items[~is_hidden[top_items]][:LIST_LENGTH]
            output_row[: len(top_items)] = top_items
            is_hidden[hidden_items] = False
        return lists

    def rank_by_own_frequency(self, is_like: np.ndarray, fallback_lists: np.ndarray) -> np.ndarray:
        """Rank each user's unhidden likes by interaction count and then recency, and fill up from `fallback_lists`."""
        histories = self._histories
        lists = np.full_like(fallback_lists, -1)
        for output_row, fallback, history_slice in zip(lists, fallback_lists, self._history_slices, strict=True):
            items = histories.items[history_slice]
            order = np.lexsort((-histories.times[history_slice], -histories.interaction_counts[history_slice]))
            own_items = items[order][
                (is_like[history_slice] & ~histories.hidden[history_slice] & self._is_candidate[items])[order]
            ]
            combined = np.append(own_items, fallback[~np.isin(fallback, own_items)])[:LIST_LENGTH]
            output_row[: len(combined)] = combined
        return lists
