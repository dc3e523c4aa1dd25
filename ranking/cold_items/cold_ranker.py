"""Ranks cold items for users."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from warmstart.ranking.cold_items.content_profiles import ProfileEncoder, build_profiles, select_recent_likes
from warmstart.ranking.cold_items.content_snapshot import ContentSnapshot
from warmstart.ranking.cold_items.profile_reasons import explain_profile
from warmstart.ranking.core.batches import Histories
from warmstart.ranking.core.reasons import Reason
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.core.top_k import TopK
from warmstart.ranking.features.matching import HybridVectors, ScoreOffsets, TargetIndex
from warmstart.ranking.model.eligible import EligibleItems
from warmstart.ranking.model.feedback import LIKE, FeedbackLabeller
from warmstart.ranking.objective.type_values import TypeValues


class LogOddsBonus(NamedTuple):
    """Log odds that are added to cold items' content scores."""

    get_item_log_odds: Callable[[np.ndarray], np.ndarray]  # maps rows to their log odds
    get_boost_log_odds: Callable[[np.ndarray], np.ndarray]  # the part of those that comes from a rule's boost
    by_user: SparseRows
    fatigue: SparseRows | None = None  # also by user

    def to_offsets(self, rows: np.ndarray, profile_encoder: ProfileEncoder) -> ScoreOffsets:
        """Convert the log odds for `rows` to the score units of `profile_encoder`."""
        unit = np.float32(profile_encoder.log_odds_unit)
        by_user = SparseRows.hstack([self.by_user, self.fatigue]).sum_duplicates() if self.fatigue else self.by_user
        return ScoreOffsets(self.get_item_log_odds(rows) * unit, by_user._replace(weights=by_user.weights * unit))


class ColdRanker:
    """Matches a content profile of each user's likes against a pool of items."""

    def __init__(self, content: ContentSnapshot) -> None:
        self._content = content
        self._feedback_labels = FeedbackLabeller.from_catalogue(content.catalogue)
        self._type_values = TypeValues.from_catalogue(content.catalogue)
        for domain, pool in enumerate(content.catalogue.new_item_pools):
            if len(pool):  # build the index now, so that the first rating does not wait for it
                content.indexes.get_index(content.content_model.cold_profile_encoder, pool, (domain, "new"))

    def rank_new(
        self, histories: Histories, size: int, eligible: EligibleItems, bonus: LogOddsBonus | None = None
    ) -> np.ndarray:
        """Return each user's best cold items as int32 rows of shape (users, domains, size), padded with -1."""
        pools = self._content.catalogue.new_item_pools
        profile_encoder = self._content.content_model.cold_profile_encoder
        lists = np.full((len(histories.indptr) - 1, len(pools), size), -1, np.int32)
        if len(lists) and any(map(len, pools)):
            profiles = build_profiles(
                profile_encoder, self._content.store, self._select_likes(profile_encoder, histories)
            )
            for domain, pool in enumerate(pools):
                if len(pool):
                    targets = self._content.indexes.get_index(profile_encoder, pool, (domain, "new"))
                    offsets = bonus and bonus.to_offsets(pool, profile_encoder)
                    lists[:, domain] = self._select_top_k(targets, profiles, histories, size, eligible, offsets).rows
        return lists

    def find_similar_streamed(
        self, histories: Histories, domains: Sequence[int], size: int, eligible: EligibleItems
    ) -> SparseRows:
        """Return, per user, the `size` streamed items of each domain with the highest mean similarity to the likes."""
        content = self._content
        profile_encoder = self._content.content_model.similarity_profile_encoder
        domain_results = []
        profiles = build_profiles(profile_encoder, content.store, self._select_likes(profile_encoder, histories))
        for domain in domains:
            pool = content.get_search_pool(domain, eligible.domain >= 0)
            targets = content.indexes.get_index(profile_encoder, pool, (domain, "search"))
            domain_results.append(self._select_top_k(targets, profiles, histories, size, eligible))
        rows, similarity = (np.hstack(arrays) for arrays in zip(*domain_results, strict=True))
        candidates = SparseRows(np.arange(len(rows) + 1) * rows.shape[1], rows.ravel(), similarity.ravel())
        return candidates.with_weights(np.maximum(candidates.weights, 0))

    def explain_similarity(self, history: Histories, rows: np.ndarray) -> list[dict[int, float]]:
        """Return, for each of `rows`, each like's contribution to one user's `find_similar_streamed` score."""
        profile_encoder = self._content.content_model.similarity_profile_encoder
        return [
            reason.history
            for reason in explain_profile(
                profile_encoder, self._content.store, self._select_likes(profile_encoder, history), rows
            )
        ]

    def explain_new(self, history: Histories, rows: np.ndarray, bonus: LogOddsBonus | None = None) -> list[Reason]:
        """Explain one user's `rank_new` score for each of `rows`."""
        profile_encoder = self._content.content_model.cold_profile_encoder
        reasons = explain_profile(
            profile_encoder, self._content.store, self._select_likes(profile_encoder, history), rows
        )
        if bonus is None:
            return reasons
        unit = np.float32(profile_encoder.log_odds_unit)
        query_rows = SparseRows.from_single_row(rows)
        bonuses = {"boost": bonus.get_boost_log_odds(rows), "own_audience": bonus.by_user.get_weights(query_rows, 0)}
        bonuses["trending"] = bonus.get_item_log_odds(rows) - bonuses["boost"]
        bonuses |= {"fatigue": bonus.fatigue.get_weights(query_rows, 0)} if bonus.fatigue else {}
        return [
            Reason.from_contributions(
                reason.signals | {name: log_odds[index] * unit for name, log_odds in bonuses.items()}, reason.history
            )
            for index, reason in enumerate(reasons)
        ]

    def _select_likes(self, profile_encoder: ProfileEncoder, histories: Histories) -> SparseRows:
        entries = SparseRows(histories.indptr, histories.rows, histories.ratings)
        weights = self._feedback_labels.label_histories(histories) == LIKE
        if histories.types is not None:
            weights = weights * self._type_values.get_entry_values(histories.types)
        return select_recent_likes(entries.with_weights(weights), profile_encoder.max_likes)

    def _select_top_k(
        self,
        targets: TargetIndex,
        profiles: HybridVectors,
        histories: Histories,
        size: int,
        eligible: EligibleItems,
        offsets: ScoreOffsets | None = None,
    ) -> TopK:
        """Return each profile's best `size` targets, excluding hidden and ineligible items."""
        top_k = TopK.empty(len(profiles.dense), size)
        rows = histories.rows
        if not len(targets.rows):
            return top_k
        may_be_target = self._content.is_streamed[rows] | self._content.catalogue.is_new[rows]
        hidden = SparseRows(histories.indptr, rows, histories.ratings).with_weights(histories.hidden & may_be_target)
        is_ineligible = eligible.domain[targets.rows] < 0
        hashes = self._content.catalogue.ids.hashes
        by_target, by_query = offsets or (np.float32(0), SparseRows.empty(len(top_k.rows), np.int32))
        offsets = ScoreOffsets(np.where(is_ineligible, np.float32(-np.inf), by_target), by_query)
        targets.update_top_k(profiles, top_k, hashes, (hidden.row_indices, hidden.keys), offsets=offsets)
        return top_k
