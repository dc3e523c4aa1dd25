"""The blend's item-pair features, and the trees that rescore retrieved candidates from them."""

from collections.abc import Iterator

import numpy as np

from warmstart.common.kernels import kernel
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.core.trees import Trees
from warmstart.ranking.features.item_features import INT8_SCALE, FeatureStore
from warmstart.ranking.features.pair_features import compute_jaccard, compute_overlap
from warmstart.ranking.features.terms import FIELDS, PARENT

_COMMON_FEATURES = ("terms", "norms", "term_counts", "sentence", "embedding", "factors", "factor_norm", "popularity")
_QUERY_FEATURES = (*_COMMON_FEATURES, "top_coviews", "coviewed", "coviewed_terms", "coviewed_sentence")
_TARGET_FEATURES = (*_COMMON_FEATURES, "like_estimates", "neighbour_shares", "neighbour_summary")
RERANK_CANDIDATE_COUNT = 96  # cold items rescored per item, or the list size if that is larger
_PAIRS_PER_CHUNK = 16_384  # bounds the memory of the feature matrix


def compute_reranker_features(
    store: FeatureStore, queries: np.ndarray, targets: np.ndarray, retrieval_scores: np.ndarray
) -> dict[str, np.ndarray]:
    """Return feature columns keyed by "reason:name" for the row pairs (`queries[i]`, `targets[i]`).

    `retrieval_scores` has one score per pair. A pair's features do not depend on any other pair.
    """
    query_rows, query_indices = np.unique(queries, return_inverse=True)
    target_rows, target_indices = np.unique(targets, return_inverse=True)
    query = store.select(query_rows, _QUERY_FEATURES)
    target = store.select(target_rows, _TARGET_FEATURES)
    term_overlap = compute_overlap(query.terms, target.terms, query_indices, target_indices)
    coviewed_overlap = compute_overlap(query.coviewed_terms, target.terms, query_indices, target_indices)
    neighbour_overlap = compute_overlap(
        _with_int64_keys(query.coviewed), _with_int64_keys(target.neighbour_shares), query_indices, target_indices
    )
    norms = np.maximum(target.norms[target_indices], np.float32(1e-6))
    term_counts = target.term_counts[target_indices]
    cosines = term_overlap.products / (np.maximum(query.norms[query_indices], np.float32(1e-6)) * norms)
    term_overlap.sums[:, PARENT] = compute_jaccard(
        term_overlap.counts[:, PARENT], query.term_counts[query_indices, PARENT], term_counts[:, PARENT]
    )
    factor_cosines = _compute_cosines(query.factors, target.factors, query_indices, target_indices)
    like_probability, sqrt_likes = target.like_estimates[target_indices].T
    columns = {
        "retrieval_score:score": retrieval_scores,
        "text_similarity:cosine": _compute_cosines(query.sentence, target.sentence, query_indices, target_indices),
        "coviewed_text_similarity:cosine": _compute_cosines(
            query.coviewed_sentence, target.sentence, query_indices, target_indices
        ),
        "factors:cosine": factor_cosines,
        "factors:product": factor_cosines * target.factor_norm[target_indices],
        "similar_items_coviewed:share": neighbour_overlap.products[:, 0],
        "similar_items_coviewed:count": neighbour_overlap.counts[:, 0],
        "predicted_popularity:expected": target.popularity[target_indices],
        "predicted_popularity:factor_norm": target.factor_norm[target_indices],
        "predicted_popularity:of_neighbours": target.neighbour_summary[target_indices, 2],
        "predicted_popularity:chance": like_probability,
        "predicted_popularity:root": sqrt_likes,
        "predicted_popularity:if_any": target.popularity[target_indices]
        / np.maximum(like_probability, np.float32(0.2)),
        "novelty:nearest": target.neighbour_summary[target_indices, 0],
        "novelty:mean": target.neighbour_summary[target_indices, 1],
        "source_popularity:likes": query.popularity[query_indices],
        "source_popularity:coviews": query.top_coviews[query_indices],
    }
    for field, name in enumerate(FIELDS):
        columns[f"{name}:shared"] = term_overlap.sums[:, field]
        columns[f"{name}:cosine"] = cosines[:, field]
        columns[f"coviewed_{name}:cosine"] = coviewed_overlap.products[:, field] / norms[:, field]
        columns[f"record_detail:{name}"] = term_counts[:, field]
    # Trees refer to columns by index, so a new one goes last.
    columns["embedding_similarity:cosine"] = _compute_cosines(
        query.embedding, target.embedding, query_indices, target_indices
    )
    return columns


def stack_columns(columns: dict[str, np.ndarray]) -> np.ndarray:
    """Return `columns` as a C-contiguous float32 matrix of shape (pairs, features)."""
    return np.stack(list(columns.values()), dtype=np.float32).T.copy()


class Reranker:
    """A pair's final score is its retrieval score plus the trees' correction."""

    def __init__(self, trees: Trees) -> None:
        self._trees = trees

    def rescore(
        self, store: FeatureStore, queries: np.ndarray, targets: np.ndarray, retrieval_scores: np.ndarray
    ) -> np.ndarray:
        """Return the final score of each row pair (`queries[i]`, `targets[i]`)."""
        final_scores = retrieval_scores.copy()
        for start in range(0, len(final_scores), _PAIRS_PER_CHUNK):
            chunk = slice(start, start + _PAIRS_PER_CHUNK)
            final_scores[chunk] += self._trees.predict(
                stack_columns(compute_reranker_features(store, queries[chunk], targets[chunk], retrieval_scores[chunk]))
            )
        return final_scores

    def explain_corrections(
        self, store: FeatureStore, queries: np.ndarray, targets: np.ndarray, retrieval_scores: np.ndarray
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Return (reason, contribution to each pair's correction) for every feature."""
        columns = compute_reranker_features(store, queries, targets, retrieval_scores)
        return zip(
            (name.split(":")[0] for name in columns),
            self._trees.compute_contributions(stack_columns(columns)).T,
            strict=True,
        )


def _with_int64_keys(sparse: SparseRows) -> SparseRows:
    return sparse._replace(keys=sparse.keys.astype(np.int64))


@kernel()
def _compute_cosines(
    left: np.ndarray, right: np.ndarray, left_indices: np.ndarray, right_indices: np.ndarray
) -> np.ndarray:
    """Return the cosine of each pair of int8 unit vectors: dot product / INT8_SCALE^2."""
    cosines = np.empty(len(left_indices), np.float32)
    for pair in range(len(left_indices)):
        left_vector = left[left_indices[pair]]
        right_vector = right[right_indices[pair]]
        dot_product = np.int32(0)
        for dimension in range(min(len(left_vector), len(right_vector))):
            dot_product = np.int32(dot_product + np.int32(left_vector[dimension]) * np.int32(right_vector[dimension]))
        cosines[pair] = dot_product / INT8_SCALE**2
    return cosines
