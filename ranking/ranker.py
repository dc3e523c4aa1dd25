"""Ranking of users' lists from a model, the current catalogue and their histories."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import NamedTuple

import numpy as np

from warmstart.ranking.cold_items.content_model import (
    ColdScorers,
    ContentModel,
    build_learned_scorers,
    build_regression_scorers,
)
from warmstart.ranking.cold_items.content_snapshot import ContentSnapshot
from warmstart.ranking.core.batches import EMPTY_BATCH, Histories, RankedLists
from warmstart.ranking.core.reasons import Reason
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.core.tie_order import TieOrder
from warmstart.ranking.features.encoder import EmbedFunction
from warmstart.ranking.impressions.conversion_rates import ImpressionSignals, SiteExposures, compute_impression_signals
from warmstart.ranking.live.facts import BehaviourFacts
from warmstart.ranking.live.signals import LiveSignals
from warmstart.ranking.model.catalogue import Catalogue
from warmstart.ranking.model.eligible import EligibleItems
from warmstart.ranking.model.feedback import FeedbackLabeller, hide_low_ratings
from warmstart.ranking.model.model import Model
from warmstart.ranking.objective.signals import ObjectiveSignals
from warmstart.ranking.users.blend import BlendRanker
from warmstart.ranking.users.history_weights import MIN_RANKING_SIZE
from warmstart.ranking.users.paper import PaperRanker
from warmstart.ranking.users.protocol import UserRanker

SCORING_DEPTH = 250  # caller-supplied candidates are scored with the link budget of a list of this size


class RankingMethod(NamedTuple):
    """The components that a value of the `ranker` setting selects."""

    create_user_ranker: Callable[[ContentSnapshot, LiveSignals], UserRanker]
    create_cold_scorers: Callable[[Model], ColdScorers]
    learns_from_stream: bool


RANKING_METHODS = {
    "blend": RankingMethod(BlendRanker, build_learned_scorers, True),
    "paper": RankingMethod(PaperRanker, build_regression_scorers, False),
}


class Ranker:
    """An immutable, thread-safe snapshot. It inherits the live signals of `previous`.

    An `eligible` argument must come from this snapshot's `get_eligible_items`. It defaults to all listed items.
    Arguments may name any variant of a group. Results name its primary row.
    """

    def __init__(
        self, catalogue: Catalogue, embed: EmbedFunction | None = None, previous: "Ranker | None" = None
    ) -> None:
        model = catalogue.model
        if previous and previous.catalogue.model is not model:
            previous = None
        self.method = RANKING_METHODS[model.description.training.ranker]
        content_model = (
            previous.content.content_model if previous else ContentModel(model, self.method.create_cold_scorers(model))
        )
        self.catalogue: Catalogue = catalogue
        self.content: ContentSnapshot = ContentSnapshot(
            catalogue, content_model, embed, previous.content if previous else None
        )
        self._feedback_labeller = FeedbackLabeller.from_catalogue(catalogue)
        tie_order = TieOrder.from_hashes(catalogue.ids.hashes, model.ids.size)
        self.impressions: ImpressionSignals | None = previous.impressions if previous else None
        self.objective: ObjectiveSignals = (
            previous.objective if previous else ObjectiveSignals.from_catalogue(catalogue)
        )
        # `with_activity` merges the counts of changed groups, but only for a method that learns from the stream.
        if previous and (self.method.learns_from_stream or catalogue.groups is previous.catalogue.groups):
            self._set_live_signals(previous.live.with_tie_order(tie_order), previous)
        else:
            self._set_live_signals(self._build_live_signals(EMPTY_BATCH, tie_order), previous)

    def with_activity(self, recent: Histories, exposures: SiteExposures | None = None) -> "Ranker":
        """Return a snapshot with signals from all users' `recent` entries and from `exposures`.

        `warmstart.ranking.live.retention` defines which entries are recent.
        """
        if not self.method.learns_from_stream:
            return self
        updated = copy(self)
        recent = self.catalogue.groups.merge_histories(recent)
        live = self._build_live_signals(recent, self.live.tie_order)
        updated.impressions = exposures and compute_impression_signals(exposures, self.catalogue, live.now)
        feedback = live.activity.feedback
        objective = self.objective.with_activity(recent, feedback, self.catalogue.size)
        updated.objective = objective.with_baskets(recent, feedback)
        updated._set_live_signals(live, self)
        return updated

    def with_signals_from(self, earlier: "Ranker") -> "Ranker":
        """Return this snapshot with the live and impression signals of `earlier`, which has an earlier catalogue."""
        if not self.method.learns_from_stream:
            return self
        updated = copy(self)
        updated.impressions = earlier.impressions
        updated.objective = earlier.objective
        updated._set_live_signals(earlier.live.with_tie_order(self.live.tie_order), self)
        return updated

    def get_eligible_items(self, allowed: np.ndarray | None = None, boost: np.ndarray | None = None) -> EligibleItems:
        """Return the listed items marked in `allowed`, with scores multiplied by `boost`. Both are indexed by row."""
        eligible = self._listed_items if boost is None else self._listed_items.with_boost(boost)
        return eligible if allowed is None else eligible.filter_rows(allowed)

    def rank(
        self,
        histories: Histories,
        size: int,
        eligible: EligibleItems | None = None,
        user_ids: Sequence[str] | None = None,
    ) -> RankedLists:
        """Return lists of shape (users, domains, size). `user_ids` serve only as cache keys."""
        return self._user_ranker.rank(*self._prepare_inputs(histories, eligible), size, user_ids)

    def score(self, histories: Histories, candidates: SparseRows, eligible: EligibleItems | None = None) -> np.ndarray:
        """Return a float32 score per entry of `candidates`, which has a row per user.

        Candidates may be in the history, or unlisted.
        """
        candidates = candidates._replace(keys=self._get_primary_rows(candidates.keys))
        return self._user_ranker.score(*self._prepare_inputs(histories, eligible), candidates, SCORING_DEPTH)

    def compute_affinities(self, histories: Histories, rows: np.ndarray) -> np.ndarray:
        """Return, per user, approximately what the history adds to the scores of `rows`. Much cheaper than `score`."""
        return self._user_ranker.compute_affinities(
            *self._prepare_inputs(histories, None), self._get_primary_rows(rows)
        )

    def rank_popular(self, size: int, eligible: EligibleItems | None = None) -> RankedLists:
        """Return (domains, size) lists of the best items for a user without history, and of the newest items."""
        eligible = eligible or self._listed_items
        items, new = np.full((2, len(self.catalogue.domains), size), -1, np.int32)
        for domain, pool in enumerate(self.catalogue.new_item_pools):
            best = eligible.get_domain_rows(domain)[:size]
            newest = pool[eligible.domain[pool] >= 0][:size]
            items[domain, : len(best)] = best
            new[domain, : len(newest)] = newest
        scores = np.zeros(items.shape, np.float32)
        scores[items >= 0] = eligible.scores[items[items >= 0], 0]
        return RankedLists(items, scores, new)

    def explain(
        self,
        history: Histories,
        rows: Sequence[int],
        size: int = MIN_RANKING_SIZE,
        eligible: EligibleItems | None = None,
    ) -> list[Reason]:
        """Return the breakdown of the score of each of `rows` in one user's `items` list of length `size`."""
        history, feedback, eligible = self._prepare_inputs(history, eligible)
        item_rows = self._get_primary_rows(rows)
        reasons = self._user_ranker.explain(history, feedback, eligible, item_rows, size)
        return list(map(Reason.with_boost, reasons, eligible.get_boosts(item_rows).tolist()))

    def explain_new(
        self,
        history: Histories,
        rows: Sequence[int],
        size: int = MIN_RANKING_SIZE,
        eligible: EligibleItems | None = None,
    ) -> list[Reason]:
        """Return the breakdown of the score of each of `rows` in one user's `new` list of length `size`."""
        return self._user_ranker.explain_new(
            *self._prepare_inputs(history, eligible), self._get_primary_rows(rows), size
        )

    def hide_dislikes(self, histories: Histories) -> Histories:
        """Return `histories` with every rating below `positive` hidden, as `rank` does."""
        return hide_low_ratings(histories, self._feedback_labeller.label_histories(histories))

    def _prepare_inputs(
        self, histories: Histories, eligible: EligibleItems | None
    ) -> tuple[Histories, np.ndarray, EligibleItems]:
        """Merge variants, weight by type and hide low ratings. Return the histories, labels and eligible items."""
        histories = self.catalogue.groups.merge_histories(histories)
        feedback = self._feedback_labeller.label_histories(histories)
        histories = self.objective.type_values.scale_amounts(histories)
        return hide_low_ratings(histories, feedback), feedback, eligible or self._listed_items

    def _get_primary_rows(self, rows: Sequence[int] | np.ndarray) -> np.ndarray:
        return self.catalogue.groups.get_primary_rows(np.asarray(rows, np.int32))

    def _build_live_signals(self, recent: Histories, tie_order: TieOrder) -> LiveSignals:
        model = self.catalogue.model
        domain = self.catalogue.domain
        trend_weights = (model.blend or model.content_blend).weights.trend
        learned_until = model.description.learned_until
        return LiveSignals.from_activity(
            self.catalogue.groups.merge_counts(model.popularity),
            learned_until,
            trend_weights,
            recent,
            self._feedback_labeller.label_histories(recent),
            domain,
            tie_order,
        )

    def _set_live_signals(self, live: LiveSignals, previous: "Ranker | None") -> None:
        catalogue = self.catalogue
        content = self.content
        self.live: LiveSignals = live
        self.facts: BehaviourFacts = BehaviourFacts(catalogue, live)
        self._user_ranker: UserRanker = (
            previous._user_ranker.with_updates(content, live)
            if previous
            else self.method.create_user_ranker(content, live)
        )
        self._listed_items = live.build_eligible_items(
            np.where(catalogue.listed, catalogue.domain, np.int16(-1)), len(catalogue.domains)
        )
        self._listed_items = self.objective.apply_factors(self._listed_items)
        if self.impressions:
            factors = self.impressions.factors.astype(np.float32)
            self._listed_items = self._listed_items.with_scaled_scores(
                np.pad(factors, (0, catalogue.size - len(factors)), constant_values=1)
            )
