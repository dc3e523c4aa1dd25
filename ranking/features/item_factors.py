"""Collaborative item features: trained for the model's items, and predicted from content for the rest."""

import numpy as np
from scipy.sparse import csr_array

from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.features.item_features import INT8_SCALE, quantise_unit_vectors
from warmstart.ranking.features.pair_features import sum_by_field
from warmstart.ranking.features.terms import AUTHORS, FIELD_SHIFT, FIELDS, PARENT, find_sorted
from warmstart.ranking.model.parts import FactorMap, ItemFeatures

_TOPIC_FIELD_WEIGHTS = np.array(
    [{"categories": 1, "title": 0.3, "description": 0.3}.get(field, 0) for field in FIELDS], np.float32
)
POPULARITY_COLUMNS = slice(-3, None)  # the last columns of `predict_factors`: two like estimates, then the popularity
_COMMON_TERM_IDF = np.log(20)  # the IDF of a term that one item in twenty has


def normalise_terms(features: ItemFeatures, min_idf: np.ndarray) -> SparseRows:
    """Return the terms that reach their field's `min_idf`, scaled so that a dot product is the field's cosine."""
    terms = features.terms
    terms = terms.with_weights(terms.weights * (terms.weights >= min_idf.take(terms.keys >> FIELD_SHIFT)))
    norms = features.norms.take(terms.row_indices * len(FIELDS) + (terms.keys >> FIELD_SHIFT))
    return terms._replace(weights=terms.weights / norms)


def build_term_matrix(terms: SparseRows, keys: np.ndarray) -> csr_array:
    """Return `terms` as an (items, len(keys)) matrix, dropping terms that are not in the sorted `keys`."""
    columns = find_sorted(keys, terms.keys)
    matched_terms = SparseRows(terms.indptr, columns, terms.weights).with_weights(terms.weights * (columns >= 0))
    return csr_array((matched_terms.weights, matched_terms.keys, matched_terms.indptr), (len(terms.sizes), len(keys)))


def predict_factors(factor_map: FactorMap, features: ItemFeatures) -> np.ndarray:
    """Return float32 (items, dimensions + 3): the factor vector and popularity predicted from content."""
    by_terms = (
        build_term_matrix(normalise_terms(features, factor_map.least_idf), factor_map.keys) @ factor_map.term_weights
    )
    # Both operands hold integers, so the product is exact.
    vectors = np.hstack([features.sentence, features.embedding])[:, : len(factor_map.sentence_weights)]
    by_vectors = vectors.astype(np.float64) @ factor_map.sentence_weights
    return by_terms + (by_vectors * (factor_map.sentence_step / INT8_SCALE)).astype(np.float32) + factor_map.intercept


def compute_factor_features(features: ItemFeatures, values: np.ndarray, popularity_by_row: np.ndarray) -> ItemFeatures:
    """Return the features derived from `values` (laid out as by `predict_factors`) and content neighbours."""
    similar = features.similar
    terms = features.terms
    item_count = len(values)
    vectors = values[:, : POPULARITY_COLUMNS.start]
    popularity = values[:, POPULARITY_COLUMNS]
    row_indices = similar.row_indices
    weights = similar.weights * similar.weights * similar.weights
    weights = (weights / np.maximum(np.bincount(row_indices, weights, item_count), 1e-30)[row_indices]).astype(
        np.float32
    )
    order = np.argsort(row_indices << 32 | similar.keys)
    summary = np.zeros((item_count, 3), np.float32)
    summary[similar.sizes > 0, 0] = similar.weights[similar.indptr[:-1][similar.sizes > 0]]
    summary[:, 1] = np.bincount(row_indices, weights * similar.weights, item_count)
    summary[:, 2] = np.bincount(row_indices, weights * popularity_by_row[similar.keys], item_count)
    creator_min_idf = np.full(len(FIELDS), np.inf, np.float32)
    creator_min_idf[[AUTHORS, PARENT]] = min(_COMMON_TERM_IDF, np.log(len(popularity_by_row) / 50))
    return ItemFeatures(
        factors=quantise_unit_vectors(vectors),
        factor_norm=np.minimum(np.sqrt(np.square(vectors).sum(axis=1)), 4),
        popularity=np.clip(popularity[:, -1], 0, 20),
        like_estimates=popularity[:, :-1].copy(),
        neighbour_shares=SparseRows(similar.indptr, similar.keys[order], weights[order]),
        neighbour_summary=summary,
        term_counts=sum_by_field(terms),
        topic=_compute_topic_vectors(features),
        creators=normalise_terms(features, creator_min_idf),
    )


def _compute_topic_vectors(features: ItemFeatures) -> np.ndarray:
    """Return int8 (items, 32): a random projection of the terms, with signs taken from their hash bits."""
    terms = normalise_terms(features, np.full(len(FIELDS), 1e-6, np.float32))
    terms = terms.with_weights(terms.weights * _TOPIC_FIELD_WEIGHTS.take(terms.keys >> FIELD_SHIFT))
    bits = np.unpackbits(terms.keys.astype("<u4").view(np.uint8)).reshape(-1, 32)  # of each term's hash
    return quantise_unit_vectors(terms.sum_vectors(2 * bits.view(np.int8) - 1))


def build_empty_coview_features(features: ItemFeatures) -> ItemFeatures:
    item_count = len(features.sentence)
    return ItemFeatures(
        top_coviews=np.zeros(item_count, np.float32),
        coviewed=SparseRows.empty(item_count, np.int32),
        coviewed_terms=SparseRows.empty(item_count),
        coviewed_sentence=np.zeros_like(features.sentence),
    )
