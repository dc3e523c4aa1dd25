"""The learned blend ranker.

    score = (evidence + popularity) * item factor * fatigue * exp(weights · cosines)

Evidence is the weighted mean strength of the links from a history to an item, plus direct evidence: the
user has interacted with it before, it is next in a series, or it matches a profile interest. Entries
without usable links get them from `warmstart.ranking.users.content_fallback`. The weight of popularity
falls with the history's length. The item factor comes from `warmstart.ranking.live.trend` and from
conversion rates, which are in `warmstart.ranking.impressions` with fatigue. Cosines, if validation gave them a
weight, only rescore the best candidates.
"""

from collections.abc import Sequence
from copy import copy
from typing import NamedTuple, Self

import numpy as np

from warmstart.ranking.cold_items.cold_ranker import ColdRanker, LogOddsBonus
from warmstart.ranking.cold_items.content_snapshot import ContentSnapshot
from warmstart.ranking.core.batches import Histories, RankedLists
from warmstart.ranking.core.cosines import apply_cosine_boost, build_weighted_queries, compute_cosines, sort_by_score
from warmstart.ranking.core.reasons import Reason
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.live.signals import LiveSignals
from warmstart.ranking.model.eligible import EligibleItems
from warmstart.ranking.model.feedback import get_liked_rows
from warmstart.ranking.model.parts import BlendModel, Factors
from warmstart.ranking.objective.intent import compute_intent_evidence, select_conversions
from warmstart.ranking.objective.type_values import TypeValues
from warmstart.ranking.users.candidates import compute_blend_score, select_top_candidates
from warmstart.ranking.users.content_fallback import ContentFallback, FallbackEvidence
from warmstart.ranking.users.history_weights import (
    LONG_TERM,
    MIN_RANKING_SIZE,
    PRIOR_TERM,
    SHORT_TERM,
    compute_history_weights,
    get_link_budget,
)
from warmstart.ranking.users.interests import InterestRetriever
from warmstart.ranking.users.link_coverage import compute_link_budget_factor
from warmstart.ranking.users.repeats import compute_repeat_evidence
from warmstart.ranking.users.retrieval import (
    LinkSource,
    RetrievalQuery,
    compute_evidence,
    compute_evidence_by_entry,
    compute_total_evidence,
    retrieve_masked_rows,
)
from warmstart.ranking.users.series import compute_series_evidence
from warmstart.ranking.users.streamed_neighbours import StreamedNeighbours
from warmstart.ranking.users.transfer import CrossDomainTransfer

SHORTLIST_FACTOR = 2  # candidates that are rescored by cosine, per list position
_LIVE_DEPTH_FRACTION = 0.5
_CONTENT_SOURCES = ("content", "content_prior", "streamed")
_SIMILARITY_WEIGHT = 0.5  # converts similarity to evidence in a domain that the model lacks
# The fraction of the log odds from behaviour that is added to a new item's score in `new`.
_BEHAVIOUR_WEIGHT = 0.5


class _PreparedBatch(NamedTuple):
    histories: Histories
    feedback: np.ndarray
    query: RetrievalQuery
    direct_evidence: dict[str, SparseRows]  # the query's direct evidence, by signal
    popularity_weights: np.ndarray  # float32 (users, domains)
    fatigue: SparseRows | None
    fallback: FallbackEvidence | None


class BlendRanker:
    """The default `UserRanker`. `blend_model` defaults to the blend of the catalogue's model."""

    def __init__(self, content: ContentSnapshot, live: LiveSignals, blend_model: BlendModel | None = None) -> None:
        model = content.catalogue.model
        self._blend_model = blend_model = blend_model or model.blend or model.content_blend
        self._transfer = CrossDomainTransfer(model.embeddings, model.items.domain)
        self._popularity_weights = np.array(blend_model.weights.popularity, np.float32)
        self._cosine_weights = {
            name: np.array(weights, np.float32) for name, weights in blend_model.weights.vectors.items()
        }
        self._trained_domains = np.unique(model.items.domain).tolist()
        self._type_values = TypeValues.from_catalogue(content.catalogue)
        self._trained_domains = np.unique(model.items.domain).tolist()
        self._set_content(content, None)
        self._set_live_signals(live)

    def with_updates(self, content: ContentSnapshot, live: LiveSignals) -> Self:
        updated = copy(self)
        if content is not self._content:
            updated._set_content(content, self)
        updated._set_live_signals(live)
        return updated

    def rank(
        self,
        histories: Histories,
        feedback: np.ndarray,
        eligible: EligibleItems,
        size: int,
        user_ids: Sequence[str] | None,
    ) -> RankedLists:
        batch = self._prepare_batch(histories, feedback, eligible, size)
        new_items = self.cold_ranker.rank_new(histories, size, eligible, self._compute_behaviour_bonus(batch, eligible))
        return RankedLists(*self._rank_batch(batch, eligible, size, user_ids), new_items)

    def rank_items(
        self, histories: Histories, feedback: np.ndarray, eligible: EligibleItems, size: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the `items` and `scores` of `rank`, without ranking new items."""
        return self._rank_batch(self._prepare_batch(histories, feedback, eligible, size), eligible, size, None)

    def score(
        self, histories: Histories, feedback: np.ndarray, eligible: EligibleItems, candidates: SparseRows, size: int
    ) -> np.ndarray:
        batch = self._prepare_batch(histories, feedback, eligible, size)
        rows = candidates.keys
        user_indices = candidates.row_indices
        evidence = compute_evidence(batch.query, self._sources.values(), candidates, len(eligible.domain))
        popularity, factor = eligible.scores[rows].T
        domain = self._content.catalogue.domain[rows]
        scores = compute_blend_score(evidence, factor, popularity, batch.popularity_weights[user_indices, domain])
        for factors in self._compute_user_factors(batch, candidates).values():
            scores *= factors
        return scores

    def compute_affinities(
        self, histories: Histories, feedback: np.ndarray, eligible: EligibleItems, rows: np.ndarray
    ) -> np.ndarray:
        catalogue = self._content.catalogue
        rules = self._blend_model.weights.history
        row_weights = np.zeros(len(eligible.domain))
        row_weights[rows] = eligible.scores[rows, 1]
        weights = compute_history_weights(histories, feedback, catalogue.domain, len(catalogue.domains), rules, 0)
        return compute_total_evidence(
            RetrievalQuery.from_histories(histories, weights), self._sources.values(), row_weights
        )

    def explain(
        self, history: Histories, feedback: np.ndarray, eligible: EligibleItems, rows: np.ndarray, size: int
    ) -> list[Reason]:
        batch = self._prepare_batch(history, feedback, eligible, size)
        popularity, factor = eligible.scores[rows].T / eligible.get_boosts(rows)
        links = {
            name: compute_evidence_by_entry(batch.query, source, rows, len(eligible.domain))
            for name, source in self._sources.items()
        }
        links["content"] += links.pop("streamed") + links.pop("content_prior")
        if batch.fallback:
            links["content"] += batch.fallback.get_evidence_by_entry(len(history.rows), rows)
        contributions = {name: by_entry.sum(axis=0) for name, by_entry in links.items()}
        for name, direct in batch.direct_evidence.items():
            contributions[name] = contributions.get(name, 0) + (rows[:, None] == direct.keys) @ direct.weights
        factor = factor * (sum(contributions.values()) > 0)
        contributions = {name: evidence * factor for name, evidence in contributions.items()}
        popularity = popularity * batch.popularity_weights[0, self._content.catalogue.domain[rows]]
        contributions["trending"] = popularity * self._live.get_recent_share(rows)
        contributions["popularity"] = popularity - contributions["trending"]
        for name, factors in self._compute_user_factors(batch, SparseRows.from_single_row(rows)).items():
            contributions[name] = sum(contributions.values()) * (factors - 1)
        entry_contributions = sum(links.values(), np.zeros((len(history.rows), len(rows)))) * factor
        history_contributions = [
            {int(history.rows[entry]): item_contributions[entry] for entry in np.flatnonzero(item_contributions)}
            for item_contributions in entry_contributions.T
        ]
        if similar := batch.direct_evidence.get("content"):
            indices = np.flatnonzero(np.isin(rows, similar.keys))
            for index, similarity_contributions in zip(
                indices, self.cold_ranker.explain_similarity(history, rows[indices]), strict=True
            ):
                history_contributions[index] |= {
                    row: history_contributions[index].get(row, 0) + contribution * _SIMILARITY_WEIGHT * factor[index]
                    for row, contribution in similarity_contributions.items()
                }
        reasons = [
            Reason.from_contributions(
                {name: contribution[index] for name, contribution in contributions.items()}, item_contributions
            )
            for index, item_contributions in enumerate(history_contributions)
        ]
        likes = get_liked_rows(history, feedback)
        return [
            reason._replace(top_sources=_find_top_sources(links, likes, index)) for index, reason in enumerate(reasons)
        ]

    def explain_new(
        self, history: Histories, feedback: np.ndarray, eligible: EligibleItems, rows: np.ndarray, size: int
    ) -> list[Reason]:
        batch = self._prepare_batch(history, feedback, eligible, size)
        return self.cold_ranker.explain_new(history, rows, self._compute_behaviour_bonus(batch, eligible))

    def _set_content(self, content: ContentSnapshot, previous: "BlendRanker | None") -> None:
        """Rebuild the state that depends on the catalogue, reusing the caches of `previous`."""
        self._content = content
        self.cold_ranker = ColdRanker(content)
        self._has_series = bool((content.series.successor >= 0).any())
        self._fallback = ContentFallback(content, (self._blend_model.collaborative, self._blend_model.sequence))
        self._link_budget_factor = compute_link_budget_factor(content.catalogue)
        weights = self._blend_model.weights
        self._streamed_neighbours: StreamedNeighbours = StreamedNeighbours(
            content, weights, previous._streamed_neighbours if previous else None
        )
        self._interests: InterestRetriever = InterestRetriever(content, previous._interests if previous else None)

    def _set_live_signals(self, live: LiveSignals) -> None:
        """Rebuild the link sources from the trained tables and `live`."""
        blend_model = self._blend_model
        weights = self._blend_model.weights
        self._live = live
        self._sources = {
            "liked_together": LinkSource(blend_model.collaborative, depth_fraction=1 - weights.sequence_share / 2),
            "taken_next": LinkSource(blend_model.sequence, SHORT_TERM, depth_fraction=weights.sequence_share),
            "content": LinkSource(blend_model.content, outdated=self._content.is_streamed),
            "content_prior": LinkSource(blend_model.content_prior, PRIOR_TERM, outdated=self._content.is_streamed),
            "streamed": LinkSource(self._streamed_neighbours.links),
            "liked_together_lately": LinkSource(live.together, LONG_TERM, weights.live_together, _LIVE_DEPTH_FRACTION),
            "taken_next_lately": LinkSource(live.following, SHORT_TERM, weights.live_following, _LIVE_DEPTH_FRACTION),
        }

    def _prepare_batch(
        self, histories: Histories, feedback: np.ndarray, eligible: EligibleItems, size: int
    ) -> _PreparedBatch:
        """Compute the history weights, direct evidence, popularity weights and fatigue of `histories`."""
        catalogue = self._content.catalogue
        blend_model = self._blend_model
        direct_evidence = {}
        domain_count = len(catalogue.domains)
        link_budget = get_link_budget(size, catalogue.model.ids.size) * self._link_budget_factor
        weights = compute_history_weights(
            histories, feedback, catalogue.domain, domain_count, blend_model.weights.history, link_budget
        )
        if not histories.hidden.all():
            direct_evidence["taken_before"] = compute_repeat_evidence(
                *select_conversions(histories, feedback),
                blend_model.weights.repeats,
                blend_model.repeat_rates,
                self._live.counts.likes,
            )
            if histories.types is not None:
                direct_evidence["intent"] = compute_intent_evidence(
                    histories, feedback, blend_model.weights.intent, self._type_values
                )
        if self._has_series:
            direct_evidence["next_in_series"] = compute_series_evidence(
                histories, weights.weights[SHORT_TERM], self._content.series, self._live
            )
        if histories.profiles:
            direct_evidence["interests"] = self._interests.compute_evidence(histories, eligible, size)
        shortlist_size = SHORTLIST_FACTOR * max(size, MIN_RANKING_SIZE)
        if untrained_domains := [domain for domain in range(domain_count) if domain not in self._trained_domains]:
            similar = self.cold_ranker.find_similar_streamed(histories, untrained_domains, shortlist_size, eligible)
            direct_evidence["content"] = similar._replace(weights=similar.weights * np.float32(_SIMILARITY_WEIGHT))
        popularity_weights = self._popularity_weights[weights.warm] * weights.shrinkage[:, None]
        all_evidence = list(direct_evidence.values())
        if fallback := self._fallback.compute_evidence(
            histories, weights.weights[LONG_TERM], self._live, eligible, self._trained_domains, shortlist_size
        ):
            all_evidence.append(fallback.by_user)
            popularity_weights *= fallback.popularity_scales[:, None]
        query = RetrievalQuery.from_histories(histories, weights, all_evidence)
        fatigue = histories.impressions and histories.impressions.fatigue
        return _PreparedBatch(histories, feedback, query, direct_evidence, popularity_weights, fatigue, fallback)

    def _rank_batch(
        self, batch: _PreparedBatch, eligible: EligibleItems, size: int, user_ids: Sequence[str] | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the top `size` items and scores per user and domain, after any rescoring by cosine."""
        shortlist_size = SHORTLIST_FACTOR * max(size, MIN_RANKING_SIZE) if self._cosine_weights else size
        items, scores = select_top_candidates(
            batch.query, self._sources.values(), eligible, batch.popularity_weights, shortlist_size, batch.fatigue
        )
        for name, similarities in self._compute_cosines(batch, items, user_ids).items():
            apply_cosine_boost(scores, similarities, self._cosine_weights[name], batch.query.history_weights.warm)
        return sort_by_score(items, scores, size) if self._cosine_weights else (items, scores)

    def _compute_behaviour_bonus(self, batch: _PreparedBatch, eligible: EligibleItems) -> LogOddsBonus | None:
        """Return what behaviour adds to the content score of each new item, or None if there are no new items.

        The bonus is zero for an item without events.
        """
        catalogue = self._content.catalogue
        baseline_popularity = self._live.baseline_popularity
        if not any(map(len, catalogue.new_item_pools)):
            return None
        query = RetrievalQuery.from_histories(
            batch.histories,
            batch.query.history_weights,
            (direct for name, direct in batch.direct_evidence.items() if name != "content"),
        )
        sources = (source for name, source in self._sources.items() if name not in _CONTENT_SOURCES)
        evidence = retrieve_masked_rows(query, sources, catalogue.is_new)
        popularity, factor = eligible.scores[evidence.keys].T
        user_indices = evidence.row_indices
        weights = batch.popularity_weights[user_indices, catalogue.domain[evidence.keys]]
        if batch.fallback:  # its evidence is not part of these odds, so neither is its cut of popularity
            weights /= batch.fallback.popularity_scales[user_indices]
        odds = compute_blend_score(evidence.weights, factor, popularity, weights) / (popularity * weights)
        user_bonus = evidence._replace(weights=_compute_weighted_log_odds(odds))
        fatigue_penalty = batch.fatigue and batch.fatigue.with_weights(
            np.log(batch.fatigue.weights) * catalogue.is_new[batch.fatigue.keys]
        )
        return LogOddsBonus(
            lambda rows: _compute_weighted_log_odds(eligible.scores[rows, 0] / np.float32(baseline_popularity)),
            lambda rows: _compute_weighted_log_odds(eligible.get_boosts(rows)),
            user_bonus,
            fatigue_penalty,
        )

    def _compute_cosines(
        self, batch: _PreparedBatch, items: np.ndarray, user_ids: Sequence[str] | None = None
    ) -> dict[str, np.ndarray]:
        similarities = {}
        histories = batch.histories
        if factors := self._blend_model.factors:
            similarities["factors"] = compute_factor_cosines(
                factors, histories, batch.query.history_weights.weights[LONG_TERM], items
            )
        if "word2vec" in self._cosine_weights:
            queries = self._transfer.build_queries(
                histories.indptr, get_liked_rows(histories, batch.feedback), user_ids
            )
            similarities["word2vec"] = self._transfer.compute_cosines(queries, items)
        return similarities

    def _compute_user_factors(self, batch: _PreparedBatch, candidates: SparseRows) -> dict[str, np.ndarray]:
        """Return the score multiplier of each candidate, for each kind of vector and for fatigue."""
        user_indices = candidates.row_indices
        factors = {}
        warm = batch.query.history_weights.warm[user_indices, self._content.catalogue.domain[candidates.keys]]
        padded_rows, columns = candidates.to_padded()
        for name, similarities in self._compute_cosines(batch, padded_rows[:, None]).items():
            factors[name] = np.ones(len(user_indices), np.float32)
            apply_cosine_boost(
                factors[name][:, None, None],
                similarities[user_indices, 0, columns][:, None, None],
                self._cosine_weights[name],
                warm[:, None],
            )
        if batch.fatigue:
            factors["fatigue"] = batch.fatigue.get_weights(candidates, 1)
        return factors


def compute_factor_cosines(
    factors: Factors, histories: Histories, weights: np.ndarray, items: np.ndarray
) -> np.ndarray:
    """Return the cosine between each user's weighted history and each of `items` (users, lists, size)."""
    queries = build_weighted_queries(histories.indptr, histories.rows, weights, factors.vectors)
    return compute_cosines(queries, factors.vectors, factors.lengths, np.empty(0, np.int16), items)


def _find_top_sources(links: dict[str, np.ndarray], likes: np.ndarray, item_index: int) -> dict[str, int]:
    """Return, per signal, the liked row whose link contributes most to the item at `item_index`.

    Each array in `links` is (entries, items). `likes` has each entry's row, or -1 if it is not a like.
    """
    contributions = {name: by_entry[:, item_index] * (likes >= 0) for name, by_entry in links.items()}
    return {name: int(likes[values.argmax()]) for name, values in contributions.items() if values.max(initial=0) > 0}


def _compute_weighted_log_odds(odds: np.ndarray) -> np.ndarray:
    return (_BEHAVIOUR_WEIGHT * np.log(odds, dtype=np.float64)).astype(np.float32)
