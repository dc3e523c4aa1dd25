"""Item factors learned from ratings and co-views, and a map that predicts them from content."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, diags_array, vstack

from warmstart.offline.data.coviews import CoviewFactors
from warmstart.offline.training.cold_items.ridge import fit_ridge
from warmstart.offline.training.collaborative.products import multiply_pruned, to_sparse_rows
from warmstart.offline.training.collaborative.svd import compute_right_singular_vectors
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.features.item_factors import (
    POPULARITY_COLUMNS,
    build_term_matrix,
    compute_factor_features,
    normalise_terms,
    predict_factors,
)
from warmstart.ranking.features.item_features import concatenate_features, quantise_unit_vectors, select_features
from warmstart.ranking.features.similarity import ContentSimilarity
from warmstart.ranking.model.parts import FactorMap, ItemFeatures

DIMENSIONS = 64
MAX_COVIEWED_ITEMS = 64  # per item
MAX_COVIEWED_TERMS = 64  # per item
_PRIOR_LIKES = 1  # likes at which an item's observed vector weighs as much as the one predicted from content
_CHUNK_SIZE = 16_384


class ItemInteractions(NamedTuple):
    """The likes, co-views and ages of the training items."""

    likes: csr_array  # (users, items)
    coviews: CoviewFactors
    has_given_pairs: bool  # whether co-views were given as input, and so are independent of `likes`
    age: np.ndarray  # by row, from 0 for the newest item of its domain to 1 for the oldest
    is_recent: np.ndarray  # bool by row: too recent for its like count to be reliable


class LearnedFactors(NamedTuple):
    factor_map: FactorMap
    popularity: np.ndarray  # float32 by row: ln(1 + likes)
    features: ItemFeatures  # of every item


def learn_factors(
    features: ItemFeatures, interactions: ItemInteractions, is_known: np.ndarray, is_query: np.ndarray, seed: int
) -> LearnedFactors:
    """Learn the factors and the content map, ignoring all views of items outside the mask `is_known`.

    Co-view features are computed only for the items in the mask `is_query`.
    """
    rng = np.random.default_rng(seed)
    mask = diags_array(is_known.astype(np.float32))
    left, right = interactions.coviews
    coviewed = _multiply_top_k((mask @ left).tocsr(), right, is_known, MAX_COVIEWED_ITEMS, keep_diagonal=False)
    view_matrix = (interactions.likes @ mask).tocsr()
    if interactions.has_given_pairs:  # each item's co-viewed items act as one more user who liked them all
        view_matrix = vstack([view_matrix, coviewed.sqrt()], format="csr")
    like_counts = view_matrix.sum(axis=0).astype(np.float32)
    observed = np.column_stack(
        [_compute_factors(view_matrix, like_counts, rng), like_counts > 0, np.sqrt(like_counts), np.log1p(like_counts)]
    )
    factor_map = fit_ridge(features, observed, is_known & ~interactions.is_recent, interactions.age, rng)

    is_cold = interactions.is_recent | ~is_known
    shrinkage = np.where(is_cold, 1, _PRIOR_LIKES / (_PRIOR_LIKES + like_counts)).astype(np.float32)[:, None]
    feature_chunks = []
    for rows in np.array_split(np.arange(len(observed)), len(observed) // _CHUNK_SIZE + 1):
        chunk_features = select_features(features, rows)
        predicted = predict_factors(factor_map, chunk_features)
        values = observed[rows] + shrinkage[rows] * predicted
        values[:, POPULARITY_COLUMNS] = np.maximum(observed[rows], shrinkage[rows] * predicted)[:, POPULARITY_COLUMNS]
        feature_chunks.append(compute_factor_features(chunk_features, values, observed[:, -1]))
    query_features = _build_coview_features(features, (diags_array(is_query.astype(np.float32)) @ coviewed).tocsr())
    return LearnedFactors(
        factor_map, observed[:, -1].copy(), concatenate_features(feature_chunks).with_columns(query_features)
    )


def _multiply_top_k(
    left: csr_array, right: csr_array, column_mask: np.ndarray, max_entries: int, keep_diagonal: bool
) -> csr_array:
    """Return `left @ right`, with each row pruned to its `max_entries` largest entries within `column_mask`."""
    row_count = left.shape[0]
    column_count = right.shape[1]
    size = max(row_count, column_count)
    table = to_sparse_rows(left)
    padded = SparseRows(np.pad(table.indptr, (0, size - row_count), "edge"), table.keys, table.weights)
    scale = np.pad(column_mask.astype(np.float32), (0, size - column_count))
    indptr, column_indices, weights = multiply_pruned(
        padded, to_sparse_rows(right), scale, np.zeros(size, np.int16), max_entries, keep_diagonal
    )
    product = csr_array((weights, column_indices, indptr[: row_count + 1]), (row_count, column_count))
    product.sort_indices()
    return product


def _compute_factors(view_matrix: csr_array, like_counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the leading right singular vectors of `view_matrix`, with heavy users and popular items damped."""
    scaled = diags_array((view_matrix.sum(axis=1) + 1) ** -0.5) @ view_matrix @ diags_array((like_counts + 1) ** -0.25)
    liked_rows = np.flatnonzero(like_counts)
    scaled = scaled.astype(np.float32).tocsr()[:, liked_rows]
    dimensions = min(DIMENSIONS, len(liked_rows) // 12 + 2)  # in a small catalogue, more dimensions would fit noise
    factors = np.zeros((len(like_counts), dimensions), np.float32)
    factors[liked_rows] = compute_right_singular_vectors(scaled, dimensions, 4, rng, np.float64)[:, ::-1]
    return factors / np.float32(
        np.quantile(np.linalg.norm(factors[liked_rows], axis=1), 0.95) + 1e-12 if len(liked_rows) else 1
    )


def _build_coview_features(features: ItemFeatures, coviewed: csr_array) -> ItemFeatures:
    """Return each item's co-viewed items, with the weighted means of their terms and sentence vectors."""
    item_count = coviewed.shape[0]
    max_coviews = coviewed.max(axis=1).toarray().ravel()
    coviewed = (diags_array(1 / np.maximum(max_coviews, 1e-9)) @ coviewed).astype(np.float32).tocsr().sqrt()
    coviewed.sort_indices()
    shares = (diags_array(1 / np.maximum(coviewed.sum(axis=1), 1e-9)) @ coviewed).astype(np.float32).tocsr()
    terms = normalise_terms(features, ContentSimilarity(item_count).min_idf)
    keys = np.unique(terms.keys)
    top_terms = _multiply_top_k(
        shares, build_term_matrix(terms, keys), np.ones(len(keys), bool), MAX_COVIEWED_TERMS, keep_diagonal=True
    )
    return ItemFeatures(
        top_coviews=np.log1p(max_coviews).astype(np.float32),
        coviewed=to_sparse_rows(coviewed),
        coviewed_terms=SparseRows(top_terms.indptr.astype(np.int64), keys[top_terms.indices], top_terms.data),
        coviewed_sentence=quantise_unit_vectors(shares @ features.sentence.astype(np.float32)),
    )
