"""Cross-validation folds that hide rated items, to simulate new ones."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from warmstart.offline.data.coviews import MIN_VIEWERS
from warmstart.offline.training.cold_items.item_factors import ItemInteractions, learn_factors
from warmstart.offline.training.content.ivf import build_ivf
from warmstart.ranking.core.sparse_rows import SparseRows, build_indptr
from warmstart.ranking.features.item_features import FeatureStore, select_features
from warmstart.ranking.features.ivf import IvfIndex
from warmstart.ranking.model.parts import ItemFeatures, Items

HIDDEN_SHARE = 0.2  # of the items, in one fold
MAX_HIDDEN_PER_FOLD = 3000
MAX_FOLDS = 5
TARGET_HIDDEN_COUNT = 6000  # over all folds, so a large catalogue needs fewer folds
QUERIES_PER_FOLD = 2000
USERS_PER_FOLD = 400
_GRADE_CUTOFFS = np.array([5, 10, 20, 30])  # ranks by co-views after which the relevance grade drops by one


class ColdStartFold(NamedTuple):
    """One domain's hidden items, with the query items and users that they are relevant to."""

    store: FeatureStore  # features computed without the hidden items' views
    hidden_rows: np.ndarray
    query_rows: np.ndarray
    grades: np.ndarray  # int8 (queries, hidden): 0 to 4, by co-views
    histories: SparseRows  # the sampled users' likes of other items, oldest first
    liked: np.ndarray  # (users, hidden)


def get_fold_count(item_count: int) -> int:
    """Return how many folds hide TARGET_HIDDEN_COUNT items in total, up to MAX_FOLDS."""
    return min(MAX_FOLDS, -(-TARGET_HIDDEN_COUNT // max(min(int(HIDDEN_SHARE * item_count), MAX_HIDDEN_PER_FOLD), 1)))


def build_folds(
    features: ItemFeatures, interactions: ItemInteractions, items: Items, fold_index: int, seed: int
) -> Iterator[ColdStartFold]:
    """Yield fold `fold_index` for each domain. Fold 0 hides the newest items.

    Items of similar age are hidden together, as they arrive together. Otherwise the views of related items
    published at the same time would leak into the features.
    """
    rng = np.random.default_rng([seed, fold_index])
    domain = items.domain
    item_count = len(items.domain)
    hidden_rows = _select_hidden_rows(interactions, fold_index)
    if not len(hidden_rows):
        return
    is_known = np.ones(item_count, bool)
    is_known[hidden_rows] = False
    features = features._replace(similar=_find_known_neighbours(features, items, is_known))
    rows_by_domain = [
        hidden_rows[domain[hidden_rows] == domain_index] for domain_index in np.unique(domain[hidden_rows])
    ]
    graded_queries = [
        _sample_queries(interactions, rows, QUERIES_PER_FOLD * len(rows) // len(hidden_rows) + 1, rng)
        for rows in rows_by_domain
    ]
    is_query = np.isin(np.arange(item_count), np.concatenate([queries for queries, _ in graded_queries]))
    store = FeatureStore.from_model_features(
        features.with_columns(learn_factors(features, interactions, is_known, is_query, seed).features), item_count
    )
    for rows, (queries, grades) in zip(rows_by_domain, graded_queries, strict=True):
        share = len(rows) / len(hidden_rows)
        histories, liked = _sample_users(interactions.likes, rows, is_known, int(USERS_PER_FOLD * share) + 1, rng)
        if not len(liked):  # without ratings, a query item substitutes for a user who liked it
            query_indices = np.flatnonzero(is_known[queries])[: int(USERS_PER_FOLD * share) + 1]
            histories = SparseRows(
                np.arange(len(query_indices) + 1), queries[query_indices], np.ones(len(query_indices), np.float32)
            )
            liked = grades[query_indices]
        yield ColdStartFold(store, rows, queries, grades, histories, liked)


def _select_hidden_rows(interactions: ItemInteractions, fold_index: int) -> np.ndarray:
    """Return the sorted rows that fold `fold_index` hides. Recently published items are never hidden."""
    mature_rows = np.flatnonzero(~interactions.is_recent)
    mature_rows = mature_rows[np.argsort(interactions.age[mature_rows], kind="stable")]
    # Fold size counts viewed items only, so that no fold consists of unviewed ones.
    is_viewed = np.diff(interactions.coviews.left.indptr)[mature_rows] > 0
    fold_size = max(min(int(HIDDEN_SHARE * is_viewed.sum()), MAX_HIDDEN_PER_FOLD), 1)
    in_fold = np.maximum(np.cumsum(is_viewed) - 1, 0) // fold_size == fold_index
    unviewed_rows = mature_rows[in_fold & ~is_viewed]
    return np.sort(
        np.concatenate([mature_rows[in_fold & is_viewed], unviewed_rows[:: len(unviewed_rows) // fold_size + 1]])
    ).astype(np.int32)


def _find_known_neighbours(features: ItemFeatures, items: Items, is_known: np.ndarray) -> SparseRows:
    """Return the hidden items' content neighbours among the known items, by row. Other rows are empty."""
    hidden_rows = np.flatnonzero(~is_known)
    ivf_index = IvfIndex(build_ivf(features, items.domain, is_known), features, items.ids.hashes)
    neighbours = ivf_index.find_similar(select_features(features, hidden_rows), hidden_rows, items.domain[hidden_rows])
    sizes = np.zeros(len(is_known), np.int64)
    sizes[hidden_rows] = neighbours.sizes
    return neighbours._replace(indptr=build_indptr(sizes))


def _sample_queries(
    interactions: ItemInteractions, hidden_rows: np.ndarray, max_queries: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return up to `max_queries` items co-viewed with `hidden_rows`, and int8 grades of shape (queries, hidden)."""
    left, right = interactions.coviews
    right = right[:, hidden_rows]
    eligible_rows = np.flatnonzero(left @ np.diff(right.indptr).astype(np.float32) >= MIN_VIEWERS)
    queries = rng.permutation(eligible_rows)[: 4 * max_queries].astype(np.int32)
    coviews = (left[queries] @ right).toarray()
    coviews[(coviews < MIN_VIEWERS) | (queries[:, None] == hidden_rows)] = 0
    selected_indices = np.flatnonzero(coviews.any(axis=1))[:max_queries]
    queries = queries[selected_indices]
    coviews = coviews[selected_indices]
    grade_thresholds = -np.sort(-coviews, axis=1)[:, np.minimum(_GRADE_CUTOFFS, len(hidden_rows)) - 1]
    return queries, ((coviews[:, :, None] >= grade_thresholds[:, None]).sum(axis=2) * (coviews > 0)).astype(np.int8)


def _sample_users(
    likes: csr_array, hidden_rows: np.ndarray, is_known: np.ndarray, max_users: int, rng: np.random.Generator
) -> tuple[SparseRows, np.ndarray]:
    """Sample users who like both hidden and known items. Return their known likes and their hidden likes."""
    liked = likes[:, hidden_rows]
    likes_hidden_and_known = (np.diff(liked.indptr) > 0) & (likes @ is_known.astype(np.float32) > 0)
    users = rng.permutation(np.flatnonzero(likes_hidden_and_known))[:max_users]
    histories = SparseRows(likes.indptr.astype(np.int64), likes.indices, likes.data).select_rows(users)
    return histories.with_weights(is_known[histories.keys]), liked[users].toarray()
