"""Content evidence for the history entries that behavioural links do not cover.

Such an entry is linked at ranking time to the eligible items with the most similar content:

    relevance = (similarity / typical best similarity) ^ 3 * ((1 + likes / mean likes) / 2) ^ 0.7
    strength  = (1 - 1 / lift) * relevance / (relevance + 0.25)

`lift` is fitted in training: how many times more often than by chance an item's users view its content
neighbours. These links include the target's likes, so they replace the entry's share of the popularity weight.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from warmstart.ranking.cold_items.content_snapshot import ContentSnapshot
from warmstart.ranking.core.batches import Histories
from warmstart.ranking.core.neighbours import Neighbours
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.core.top_k import TopK
from warmstart.ranking.live.signals import LiveSignals
from warmstart.ranking.model.eligible import EligibleItems
from warmstart.ranking.model.parts import DEFAULT_CONTENT_LIFT
from warmstart.ranking.users.link_coverage import compute_link_budget_factor, compute_link_coverage

SIMILARITY_POWER = 3
_LIKES_POWER = 0.7
_HALF_STRENGTH_RELEVANCE = 0.25
_DEFAULT_BEST_SIMILARITY = 0.5  # for a model without content neighbours
_MIN_UNCOVERED_SHARE = 0.1  # of a history's weight; below it the search would not change the list
_MAX_ENTRIES_PER_USER = 8  # the heaviest uncovered entries, which stand for all of them
# An uncovered entry keeps lift ^ -_POPULARITY_POWER of its popularity weight: all of it if content predicts nothing.
_POPULARITY_POWER = 4
_MIN_POPULARITY_SCALE = 0.01
# Where most items are unlisted, links are read deeper, where they are mostly coincidence, so content counts for more.
_MAX_DEPLETED_SCALE = 8


class FallbackEvidence(NamedTuple):
    entries: np.ndarray  # ascending indices into the histories
    links: SparseRows  # per element of `entries`: evidence by target row
    by_user: SparseRows  # the same links, per user
    popularity_scales: np.ndarray  # float32 per user

    def get_evidence_by_entry(self, entry_count: int, rows: np.ndarray) -> np.ndarray:
        """Return float32 (entries, rows): the evidence for `rows` from each entry of the histories."""
        evidence = np.zeros((entry_count, len(rows)), np.float32)
        link_indices, columns = np.nonzero(self.links.keys[:, None] == rows)
        evidence[self.entries[self.links.row_indices[link_indices]], columns] = self.links.weights[link_indices]
        return evidence


class ContentFallback:
    """Finds content evidence in one catalogue. `trained_tables` hold the model's behavioural links."""

    def __init__(self, content: ContentSnapshot, trained_tables: Sequence[Neighbours]) -> None:
        model = content.catalogue.model
        cold_start = model.cold_start if model.description.training.ranker == "blend" else None
        lift = cold_start.content_lift if cold_start else DEFAULT_CONTENT_LIFT
        self._content = content
        self._trained_tables = trained_tables
        depleted_scale = min(compute_link_budget_factor(content.catalogue), _MAX_DEPLETED_SCALE)
        self._max_strength = (1 - 1 / lift) * depleted_scale
        self._uncovered_popularity_scale = max(lift**-_POPULARITY_POWER, _MIN_POPULARITY_SCALE)
        self._best_similarity = content.content_model.typical_best_similarity or _DEFAULT_BEST_SIMILARITY
        self._mean_likes = max(float(model.popularity.likes.sum()) / max(model.ids.size, 1), 1)

    def compute_evidence(
        self,
        histories: Histories,
        weights: np.ndarray,
        live: LiveSignals,
        eligible: EligibleItems,
        domains: Sequence[int],
        size: int,
    ) -> FallbackEvidence | None:
        """Return the evidence for items of `domains`, or None if no history needs any.

        `weights` is per entry. Each uncovered entry gets up to `size` links from each domain's search pool.
        """
        if not self._content.has_content:
            return None
        entries, shares = self._select_uncovered_entries(histories, weights, live)
        if not len(entries):
            return None
        rows, row_indices = np.unique(histories.rows[entries], return_inverse=True)
        similar = self._find_similar_items(rows, eligible, domains, size)
        likes = live.counts.likes.take(similar.keys, mode="clip")
        relevance = (similar.weights / self._best_similarity) ** SIMILARITY_POWER
        relevance *= ((1 + likes / self._mean_likes) / 2) ** _LIKES_POWER
        strengths = self._max_strength * relevance / (relevance + _HALF_STRENGTH_RELEVANCE)
        links = similar.with_weights(strengths).select_rows(row_indices)
        links = links._replace(weights=links.weights * np.repeat(shares, links.sizes))
        user_indptr = np.searchsorted(entries, histories.indptr)
        linked_shares = SparseRows(user_indptr, entries, shares).sum_vectors(links.sizes > 0).clip(max=1)
        popularity_scales = 1 - linked_shares * (1 - self._uncovered_popularity_scale)
        by_user = links._replace(indptr=links.indptr[user_indptr])
        return FallbackEvidence(entries, links, by_user, popularity_scales.astype(np.float32))

    def _select_uncovered_entries(
        self, histories: Histories, weights: np.ndarray, live: LiveSignals
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return ascending entry indices, and float32 shares that sum to each user's uncovered weight."""
        entries = np.flatnonzero(weights > 0)
        coverage = compute_link_coverage(histories.rows[entries], self._trained_tables, live, self._content.catalogue)
        shares = (weights[entries] * (1 - coverage))[coverage < 1]
        entries = entries[coverage < 1]
        users = np.searchsorted(histories.indptr, entries, "right") - 1
        totals = np.bincount(users, shares)[users]
        ranks = np.empty(len(entries), np.int64)
        ranks[np.lexsort((-entries, -shares, users))] = np.arange(len(entries)) - np.searchsorted(users, users)
        selected = np.flatnonzero((totals >= _MIN_UNCOVERED_SHARE) & (ranks < _MAX_ENTRIES_PER_USER))
        selected_totals = np.bincount(users[selected], shares[selected])[users[selected]]
        return entries[selected], (shares[selected] * totals[selected] / selected_totals).astype(np.float32)

    def _find_similar_items(
        self, rows: np.ndarray, eligible: EligibleItems, domains: Sequence[int], size: int
    ) -> SparseRows:
        """Return the eligible content neighbours of `rows`, from the model's index and from the search pools."""
        content = self._content
        similarity = content.content_model.similarity
        is_eligible = eligible.domain >= 0
        indexed = content.get_similar_items(rows)
        is_usable = is_eligible[indexed.keys] & ~content.is_streamed[indexed.keys]
        pools = {domain: pool for domain in domains if len(pool := content.get_search_pool(domain, is_eligible))}
        if not pools:
            return indexed.with_weights(indexed.weights * is_usable)
        queries = similarity.encode_query(content.store.select(rows, similarity.required_features))
        results = []
        for domain, pool in pools.items():
            top_k = TopK.empty(len(rows), size)
            content.indexes.get_index(similarity, pool, (domain, "search")).update_top_k(
                queries, top_k, content.catalogue.ids.hashes, (np.arange(len(rows)), rows), is_eligible
            )
            padded = SparseRows(np.arange(len(rows) + 1) * size, top_k.rows.ravel(), top_k.scores.ravel())
            results.append(padded.with_weights(padded.weights.clip(0, 1)))
        pooled = SparseRows.hstack(results)
        is_usable &= pooled.get_weights(indexed, 0) == 0
        return SparseRows.hstack([indexed.with_weights(indexed.weights * is_usable), pooled])
