"""Exact statements about what users did, from the model's `Support` and the live activity.

Scores are weighted and smoothed, so they cannot tell whether a sentence such as "Trending today" is true.
Every method errs towards false.
"""

from functools import cached_property

import numpy as np
from scipy.sparse import csc_array, csr_array

from warmstart.ranking.live.signals import LiveSignals
from warmstart.ranking.model.catalogue import Catalogue
from warmstart.ranking.model.feedback import LIKE, NO_FEEDBACK
from warmstart.ranking.model.parts import (
    HALF_LIVES_MS,
    LIKED_TOGETHER,
    MIN_SUPPORT_USERS,
    PRIOR_LIKES,
    TAKEN_AFTER,
    TREND_PERIODS_MS,
)

_MIN_TRENDING_LIKES = 3
_MIN_TRENDING_RATIO = 2
_PRECEDING_PERIODS = 7
_MIN_POPULAR_LIKES = 3
_POPULAR_QUANTILE = 0.75


class BehaviourFacts:
    """An immutable view of one snapshot. Its indexes are built on first use, so only reasons pay for them."""

    def __init__(self, catalogue: Catalogue, live: LiveSignals) -> None:
        self._catalogue = catalogue
        self._support = catalogue.model.support
        self._activity = live.activity
        self._counts = live.counts

    def is_liked_together(self, source: int, target: int) -> bool:
        """Return whether MIN_SUPPORT_USERS users liked both rows."""
        if self._get_trained_flags(source, target) & LIKED_TOGETHER:
            return True
        is_like = self._activity.feedback[self._find_common_entries(source, target)] == LIKE
        return bool(is_like.all(axis=0).sum() >= MIN_SUPPORT_USERS)

    def is_taken_after(self, source: int, target: int) -> bool:
        """Return whether MIN_SUPPORT_USERS users interacted with the row `target` later than with `source`."""
        if self._get_trained_flags(source, target) & TAKEN_AFTER:
            return True
        source_times, target_times = self._activity.times[self._find_common_entries(source, target)]
        return bool(np.count_nonzero((source_times > 0) & (target_times > source_times)) >= MIN_SUPPORT_USERS)

    def is_popular(self, row: int) -> bool:
        """Return whether several users like `row`, and it is in the most liked quarter of its domain."""
        likes = self._counts.likes.take(row, mode="clip")
        return bool(likes >= max(_MIN_POPULAR_LIKES, self._popular_thresholds[self._catalogue.domain[row]]))

    def get_trending_period_ms(self, row: int) -> int:
        """Return the shortest of TREND_PERIODS_MS in which `row` is trending, or 0."""
        return next((period_ms for period_ms, rows in self._trending_rows.items() if row in rows), 0)

    def _get_trained_flags(self, source: int, target: int) -> int:
        if self._support is None or source >= self._catalogue.model.ids.size:
            return 0
        indptr, targets, flags = self._support.links
        links = slice(indptr[source], indptr[source + 1])
        return int(flags[links][targets[links] == target].sum())

    @cached_property
    def _entries_by_row(self) -> csc_array:
        """The index of each entry of the activity, as a (users, rows) matrix."""
        activity = self._activity
        entries = np.flatnonzero(activity.feedback != NO_FEEDBACK)
        indptr = np.searchsorted(entries, activity.indptr)
        return csr_array((entries, activity.rows[entries], indptr), (len(indptr) - 1, self._catalogue.size)).tocsc()

    def _find_common_entries(self, source: int, target: int) -> np.ndarray:
        """Return the indices (2, users) of the entries of `source` and `target`, for the users who have both."""
        matrix = self._entries_by_row
        source_span, target_span = (slice(*matrix.indptr[row : row + 2]) for row in (source, target))
        _, source_indices, target_indices = np.intersect1d(
            matrix.indices[source_span], matrix.indices[target_span], assume_unique=True, return_indices=True
        )
        return np.array([matrix.data[source_span][source_indices], matrix.data[target_span][target_indices]])

    @cached_property
    def _popular_thresholds(self) -> np.ndarray:
        """By domain, the _POPULAR_QUANTILE of its listed items' likes."""
        catalogue = self._catalogue
        thresholds = np.zeros(len(catalogue.domains))
        for domain in np.unique(catalogue.domain[catalogue.listed]):
            rows = np.flatnonzero(catalogue.listed & (catalogue.domain == domain))
            thresholds[domain] = np.quantile(self._counts.likes.take(rows, mode="clip"), _POPULAR_QUANTILE)
        return thresholds

    @cached_property
    def _trending_rows(self) -> dict[int, set[int]]:
        """By period, the rows that are trending in it. A period ends with the newest streamed event, or else now."""
        activity = self._activity
        learned_until = self._catalogue.model.description.learned_until
        is_new_like = (activity.feedback == LIKE) & (activity.times > learned_until)
        rows = activity.rows[is_new_like]
        times = activity.times[is_new_like]
        if self._support is not None:
            rows = np.append(rows, self._support.like_rows)
            times = np.append(times, self._support.like_times)
        newest_ms = int(activity.times.max(initial=0))
        end_ms = newest_ms if newest_ms > learned_until else self._catalogue.now
        return {period_ms: self._find_trending_rows(rows, times, end_ms, period_ms) for period_ms in TREND_PERIODS_MS}

    def _find_trending_rows(self, like_rows: np.ndarray, times: np.ndarray, end_ms: int, period_ms: int) -> set[int]:
        """Return the rows that have _MIN_TRENDING_RATIO times their usual likes in the period that ends at `end_ms`.

        `like_rows` and `times` are the latest likes. The usual likes are the largest of four estimates: from
        the preceding periods, the last months, the item's lifetime, and its share of the site's likes.
        """
        counts = self._counts
        start_ms = end_ms - period_ms
        liked_rows = like_rows[times > start_ms]
        rows, likes = np.unique(liked_rows, return_counts=True)
        is_preceding = (times <= start_ms) & (times > start_ms - _PRECEDING_PERIODS * period_ms)
        preceding_likes = np.bincount(like_rows[is_preceding], minlength=self._catalogue.size)[rows]
        preceding_periods = max((start_ms - times[is_preceding].min(initial=start_ms)) / period_ms, 1)
        earlier_likes = np.maximum(counts.likes[rows] - likes, 0)
        earlier_periods = np.maximum((start_ms - counts.first_times[rows]) / period_ms, 1)
        mean_life_periods = HALF_LIVES_MS[-1] / np.log(2) / period_ms
        decayed_periods = -mean_life_periods * np.expm1(-earlier_periods / mean_life_periods)
        earlier_site_likes = max(float(counts.likes.sum()) - len(liked_rows), PRIOR_LIKES)
        usual_likes = np.max(
            [
                preceding_likes / preceding_periods,
                (counts.recent[-1, rows] - likes) / decayed_periods,
                earlier_likes / earlier_periods,
                earlier_likes / earlier_site_likes * len(liked_rows),
            ],
            axis=0,
        )
        mean_likes = len(liked_rows) / max(int(self._catalogue.listed.sum()), 1)
        is_trending = likes >= np.maximum(_MIN_TRENDING_RATIO * usual_likes, max(_MIN_TRENDING_LIKES, mean_likes))
        return set(rows[is_trending].tolist())
