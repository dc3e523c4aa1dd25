"""A snapshot of item popularity and live neighbours: the trained counts plus the stream since training."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from warmstart.ranking.core.batches import Histories
from warmstart.ranking.core.clock import compute_now_ms
from warmstart.ranking.core.neighbours import NO_NEIGHBOURS, Neighbours
from warmstart.ranking.core.tie_order import TieOrder
from warmstart.ranking.live import trend
from warmstart.ranking.live.counts import add_trained_counts, count_feedback
from warmstart.ranking.live.neighbours import build_live_neighbours
from warmstart.ranking.model.eligible import EligibleItems
from warmstart.ranking.model.parts import Popularity, TrendWeights

_ITEMS_PER_CHUNK = 1 << 13  # so that their features stay in the CPU cache


class LabelledActivity(NamedTuple):
    """The entries that the signals were built from, in CSR layout by user."""

    indptr: np.ndarray
    rows: np.ndarray
    times: np.ndarray
    feedback: np.ndarray


@dataclass(frozen=True, eq=False)
class LiveSignals:
    """Arrays are indexed by catalogue row. `counts` and `_scores` end with a column for items without events."""

    activity: LabelledActivity
    counts: Popularity
    together: Neighbours
    following: Neighbours
    tie_order: TieOrder
    _scores: np.ndarray  # float32 (4, counted rows + 1): popularity, factor, quality and lift

    @staticmethod
    def from_activity(
        trained: Popularity,
        learned_until: int,
        weights: TrendWeights,
        activity: Histories,
        feedback: np.ndarray,
        domain: np.ndarray,
        tie_order: TieOrder,
    ) -> "LiveSignals":
        """Build the signals from `trained` counts and `activity`, as selected by `warmstart.ranking.live.retention`.

        `feedback` labels the entries of `activity`.
        """
        trained_now_ms = trained.now_ms or learned_until
        now = compute_now_ms(activity.indptr, activity.times, learned_until)
        now = now if now > learned_until else trained_now_ms
        counts = add_trained_counts(
            count_feedback(activity, feedback, len(domain) + 1, learned_until, now), trained, now - trained_now_ms
        )
        scores = _compute_scores(counts, trend.SiteTotals.from_counts(counts, trained), weights)
        together = following = NO_NEIGHBOURS
        if len(feedback):
            together, following = build_live_neighbours(
                activity, feedback, learned_until, counts.ratings, scores[1], domain, tie_order
            )
        labelled = LabelledActivity(activity.indptr, activity.rows, activity.times, feedback)
        return LiveSignals(labelled, counts, together, following, tie_order, scores.clip(1e-20, out=scores))

    @property
    def now(self) -> int:
        """The time to which the counts are decayed: see `warmstart.ranking.core.clock`."""
        return self.counts.now_ms

    def with_tie_order(self, tie_order: TieOrder) -> "LiveSignals":
        """Return these signals for a later catalogue, whose additional items have no events yet."""
        return replace(self, tie_order=tie_order)

    def build_eligible_items(self, domain: np.ndarray, domain_count: int) -> EligibleItems:
        """Return the items whose `domain` is not -1, with their popularity and trend factor."""
        return EligibleItems.from_scores(
            domain,
            domain_count,
            np.column_stack([self._get_scores_by_row(0), self._get_scores_by_row(1)]),
            self.tie_order,
        )

    @property
    def quality(self) -> np.ndarray:
        """The quality term of each item's factor: below 1 for a badly rated item, otherwise 1."""
        return self._get_scores_by_row(2)

    @property
    def baseline_popularity(self) -> float:
        """The popularity of an item without events."""
        return float(self._scores[0, -1])

    def get_recent_share(self, rows: np.ndarray) -> np.ndarray:
        """Return the fraction of the popularity of each of `rows` that comes from recent likes."""
        return 1 - 1 / self._scores[3].take(rows, mode="clip")

    def get_trend_deficits(self, rows: np.ndarray) -> np.ndarray:
        """Return, for each of `rows`, how many times its trend is below that of a typical liked item; at least 1."""
        _, factors, quality, _ = self._scores.take(rows, axis=1, mode="clip")
        return np.maximum(self._typical_factor * quality / factors, 1)

    @cached_property
    def _typical_factor(self) -> np.float32:
        """The geometric mean of the items' factors, weighted by their likes; 0 without likes."""
        rows = np.flatnonzero(self.counts.likes)
        log_factors = np.log(self._scores[1, rows], dtype=np.float64)
        return np.float32(np.exp(np.average(log_factors, weights=self.counts.likes[rows])) if len(rows) else 0)

    def _get_scores_by_row(self, component: int) -> np.ndarray:
        size = self.tie_order.trained_count + len(self.tie_order.streamed_rows)
        scores = self._scores[component]
        return scores[:size] if size <= len(scores) else np.pad(scores, (0, size - len(scores)), "edge")


def _compute_scores(counts: Popularity, totals: trend.SiteTotals, weights: TrendWeights) -> np.ndarray:
    """Return float32 (4, items): popularity, factor, quality and lift."""
    scores = np.empty((4, len(counts.likes)), np.float32)
    maxima = np.zeros(2)
    for start in range(0, len(counts.likes), _ITEMS_PER_CHUNK):
        rows = slice(start, start + _ITEMS_PER_CHUNK)
        features = trend.compute_trend_features(counts, rows, totals)
        factors = trend.compute_factors(features, weights)
        popularity = features.prior * factors
        scores[:, rows] = popularity, factors, features.quality, trend.compute_lifts(features, weights)
        maxima = np.maximum(maxima, [features.prior.max(), popularity.max()])
    # Scaling by a power of two preserves the order, and keeps scores near their magnitude without a trend.
    scores[:2] *= np.float32(2 ** np.rint(np.log2(maxima[0] / maxima[1])))
    return scores
