"""The blend's two linear retrievers of cold items. Each computes a weighted sum of signals as one product."""

from collections.abc import Mapping

import numpy as np

from warmstart.ranking.cold_items.content_profiles import pool_terms
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.features.item_factors import normalise_terms
from warmstart.ranking.features.item_features import INT8_SCALE
from warmstart.ranking.features.matching import HybridVectors, TargetIndex, round_to_grid, score_all_pairs
from warmstart.ranking.features.similarity import ContentSimilarity
from warmstart.ranking.features.terms import FIELD_SHIFT, FIELDS, LANGUAGE
from warmstart.ranking.model.parts import ItemFeatures

_INT8_STEP = np.float32(1 / INT8_SCALE)


def _scale_by_field(terms: SparseRows, field_weights: np.ndarray) -> SparseRows:
    return terms.with_weights(terms.weights * field_weights.take(terms.keys >> FIELD_SHIFT))


def _compute_mean_directions(likes: SparseRows, vectors: np.ndarray) -> np.ndarray:
    """Return each user's weighted sum of `vectors`, scaled to norm 1. `vectors` has one row per like."""
    if not vectors.shape[1]:
        return np.zeros((len(likes.sizes), 0), np.float32)
    sums = likes.sum_vectors(vectors)
    # In float64, so that trailing zero columns, which change the order of summation, do not change the result.
    norms = np.sqrt(np.square(sums, dtype=np.float64).sum(axis=1, keepdims=True)).astype(np.float32)
    return sums / np.maximum(norms, 1e-9)


class ItemRetriever:
    """Retrieves the cold items that are likely to be co-viewed with an item."""

    # Default signal weights, and the prior for fitting them.
    PRIOR_WEIGHTS: Mapping[str, float] = (
        {
            "text_similarity": 2,
            "coviewed_text_similarity": 1,
            "factors": 1,
            "predicted_popularity": 0.3,
            "similar_items_coviewed": 1,
        }
        | dict(zip(FIELDS, (0.2, 0.5, 2, 2, 2, 1, 2), strict=True))
        | {f"coviewed_{field}": 0.5 for field in FIELDS}
        | {"embedding_similarity": 4}
    )
    required_features: tuple[str, ...] = (
        *("terms", "norms", "sentence", "embedding", "factors", "popularity"),
        *("neighbour_shares", "coviewed", "coviewed_terms", "coviewed_sentence"),
    )

    def __init__(self, weights: Mapping[str, float], item_count: int) -> None:
        self.weights = {name: np.float32(weights.get(name, 0)) for name in self.PRIOR_WEIGHTS}
        self._field_weights = np.array([self.weights[field] for field in FIELDS])
        self._coviewed_field_weights = np.array([self.weights[f"coviewed_{field}"] for field in FIELDS])
        self._item_count = item_count
        self._min_idf = ContentSimilarity(item_count).min_idf
        # Keep even the most common language, or training would learn that other languages are unpopular.
        self._min_idf[LANGUAGE] = 0

    def encode_query(self, features: ItemFeatures) -> HybridVectors:
        weights = self.weights
        coviewed = features.coviewed
        dense = [
            features.sentence * (weights["text_similarity"] * _INT8_STEP)
            + features.coviewed_sentence * (weights["coviewed_text_similarity"] * _INT8_STEP),
            features.factors * (weights["factors"] * _INT8_STEP),
            np.full((len(coviewed.sizes), 1), weights["predicted_popularity"]),
            features.embedding * (weights["embedding_similarity"] * _INT8_STEP),
        ]
        terms = [
            _scale_by_field(normalise_terms(features, self._min_idf), self._field_weights),
            _scale_by_field(features.coviewed_terms, self._coviewed_field_weights),
            # These keys are row numbers, which are far too small to collide with term keys.
            coviewed.with_weights(coviewed.weights * weights["similar_items_coviewed"]),
        ]
        return HybridVectors(round_to_grid(np.hstack(dense)), SparseRows.hstack(terms))

    def encode_item(self, features: ItemFeatures) -> HybridVectors:
        dense = [
            features.sentence * _INT8_STEP,
            features.factors * _INT8_STEP,
            features.popularity[:, None],
            features.embedding * _INT8_STEP,
        ]
        return HybridVectors(
            round_to_grid(np.hstack(dense)),
            SparseRows.hstack([normalise_terms(features, self._min_idf), features.neighbour_shares]),
        )

    def compute_signals(self, queries: ItemFeatures, targets: ItemFeatures) -> dict[str, np.ndarray]:
        """Return each signal's unweighted scores by name, with shape (queries, targets)."""
        index = TargetIndex(np.arange(len(targets.popularity)), self.encode_item(targets))
        return {
            name: index.compute_scores(ItemRetriever({name: 1}, self._item_count).encode_query(queries))
            for name in self.PRIOR_WEIGHTS
        }


class UserRetriever:
    """Ranks cold items for a user. It runs on every rating, so it reads few features and dimensions."""

    PRIOR_WEIGHTS: Mapping[str, float] = {
        "factors": 1,
        "factor_direction": 1,
        "text_similarity": 2,
        "topic": 2,
        "predicted_popularity": 0.3,
        "creators": 2,
        "embedding_similarity": 4,
    }
    required_features: tuple[str, ...] = (
        *("factors", "factor_norm", "sentence", "embedding"),
        *("topic", "popularity", "creators"),
    )
    max_likes = 200
    log_odds_unit = 1.0
    _SENTENCE_DIMENSIONS = 31  # leading dimensions of the sentence vector

    def __init__(self, weights: Mapping[str, float]) -> None:
        self.weights = {name: np.float32(weights.get(name, 0)) for name in self.PRIOR_WEIGHTS}

    def encode_item(self, features: ItemFeatures) -> HybridVectors:
        factor_scale = self.weights["factors"] * features.factor_norm + self.weights["factor_direction"]
        dense = [
            features.factors * (factor_scale * _INT8_STEP)[:, None],
            features.sentence[:, : self._SENTENCE_DIMENSIONS] * (self.weights["text_similarity"] * _INT8_STEP),
            features.topic * (self.weights["topic"] * _INT8_STEP),
            features.popularity[:, None] * self.weights["predicted_popularity"],
            features.embedding * (self.weights["embedding_similarity"] * _INT8_STEP),
        ]
        creators = features.creators
        return HybridVectors(
            round_to_grid(np.hstack(dense)), creators.with_weights(creators.weights * self.weights["creators"])
        )

    def encode_profiles(self, features: ItemFeatures, likes: SparseRows) -> HybridVectors:
        dense = [
            _compute_mean_directions(likes._replace(weights=features.factor_norm), features.factors),
            _compute_mean_directions(likes, features.sentence[:, : self._SENTENCE_DIMENSIONS]),
            _compute_mean_directions(likes, features.topic),
            np.ones((len(likes.sizes), 1), np.float32),
            _compute_mean_directions(likes, features.embedding),
        ]
        creators = pool_terms(features.creators, likes._replace(weights=np.sqrt(likes.weights)))
        return HybridVectors(round_to_grid(np.hstack(dense)), creators)

    def compute_signals(self, profiles: HybridVectors, targets: ItemFeatures) -> dict[str, np.ndarray]:
        """Return each signal's unweighted scores by name, with shape (users, targets)."""
        return {
            name: score_all_pairs(profiles, UserRetriever({name: 1}).encode_item(targets))
            for name in self.PRIOR_WEIGHTS
        }
