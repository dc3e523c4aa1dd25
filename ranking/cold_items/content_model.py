"""The content side of a model: feature extraction for items, and the scorers for each kind of list."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from warmstart.ranking.cold_items.content_profiles import MeanProfileEncoder, ProfileEncoder
from warmstart.ranking.cold_items.regression import RegressionMatcher
from warmstart.ranking.cold_items.reranker import Reranker
from warmstart.ranking.cold_items.retrievers import ItemRetriever, UserRetriever
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.features.embedding_projection import project_embeddings
from warmstart.ranking.features.item_factors import (
    build_empty_coview_features,
    compute_factor_features,
    predict_factors,
)
from warmstart.ranking.features.item_features import quantise_unit_vectors
from warmstart.ranking.features.ivf import IvfIndex
from warmstart.ranking.features.matching import Matcher
from warmstart.ranking.features.pair_features import sum_by_field
from warmstart.ranking.features.similarity import ContentSimilarity
from warmstart.ranking.features.terms import Vocabulary, extract_terms
from warmstart.ranking.model.model import Model
from warmstart.ranking.model.parts import ItemFeatures, SentenceAxes
from warmstart.schemas.events import Item

_TERM_FREQUENCY_WEIGHTS = 1 + np.log(np.arange(100).clip(1), dtype=np.float32)  # indexed by a term's count in an item
_FLOAT16_SCALE = 2.0**24  # every float16 times this is an integer


def compute_base_features(
    term_counts: SparseRows, vectors: np.ndarray, vocabulary: Vocabulary, axes: SentenceAxes
) -> ItemFeatures:
    """Return the features that depend on no other item. `axes` centres and reduces the sentence `vectors`."""
    terms = vocabulary.weight_by_idf(term_counts)
    terms = terms._replace(
        weights=terms.weights * _TERM_FREQUENCY_WEIGHTS.take(term_counts.weights.astype(np.int64), mode="clip")
    )
    # Integers multiply exactly, so a vector does not depend on its batch.
    centred = vectors.astype(np.float64) * _FLOAT16_SCALE - np.rint(axes.mean.astype(np.float64) * _FLOAT16_SCALE)
    sentence = quantise_unit_vectors(centred @ axes.directions.astype(np.float64)) * vectors.any(axis=1, keepdims=True)
    return ItemFeatures(terms, np.sqrt(sum_by_field(terms, np.square(terms.weights))), sentence)


class ColdScorers(NamedTuple):
    """The scorers that rank the `new` lists."""

    item_matcher: Matcher
    profile_encoder: ProfileEncoder
    reranker: Reranker | None = None  # for item lists only


def build_similarity_scorers(model: Model) -> ColdScorers:
    """Return unlearned content-similarity scorers, for a model trained without co-views."""
    similarity = ContentSimilarity(model.ids.size)
    return ColdScorers(similarity, MeanProfileEncoder(similarity))


def build_regression_scorers(model: Model) -> ColdScorers:
    """Return the published regression's scorers, or similarity scorers if it was not fitted."""
    if not model.regression.fitted:
        return build_similarity_scorers(model)
    regression = RegressionMatcher(model.regression, Vocabulary(model.text.keys, model.text.idf, model.ids.size))
    return ColdScorers(regression, MeanProfileEncoder(regression))


def build_learned_scorers(model: Model) -> ColdScorers:
    """Return the blend's trained scorers, or similarity scorers if the model has none."""
    if not (cold_start := model.cold_start):
        return build_similarity_scorers(model)
    reranker = Reranker(cold_start.trees) if cold_start.trees else None
    item_retriever = ItemRetriever(cold_start.item_retriever, model.ids.size)
    user_retriever = UserRetriever(cold_start.user_retriever)
    return ColdScorers(item_retriever, user_retriever, reranker)


class ContentModel:
    """Read-only content scorers and feature extraction, shared by all snapshots of one model."""

    def __init__(self, model: Model, scorers: ColdScorers) -> None:
        self._model = model
        self._vocabulary = Vocabulary(model.text.keys, model.text.idf, model.ids.size)
        self._ivf_index = IvfIndex(model.ivf, model.features, model.ids.hashes)
        self.cold_item_matcher, self.cold_profile_encoder, self.reranker = scorers
        self.similarity = ContentSimilarity(model.ids.size)
        # For domains that the model lacks.
        self.similarity_profile_encoder: ProfileEncoder = MeanProfileEncoder(self.similarity)
        similar = model.features.similar
        best_similarities = similar.weights[similar.indptr[:-1][similar.sizes > 0]]
        self.typical_best_similarity = float(np.median(best_similarities)) if len(best_similarities) else None

    def compute_features(
        self, items: Sequence[Item], vectors: np.ndarray, rows: np.ndarray, domains: np.ndarray
    ) -> ItemFeatures:
        """Return the features of streamed `items`, given their sentence `vectors`, `rows` and `domains`."""
        model = self._model
        features = compute_base_features(
            extract_terms(items, model.text.hierarchy), vectors, self._vocabulary, model.sentence_axes
        )
        features = features._replace(embedding=project_embeddings(items, domains, model.embedding_axes))
        features = features._replace(similar=self._ivf_index.find_similar(features, rows, domains))
        if not (cold_start := model.cold_start):
            return features
        predicted = compute_factor_features(
            features, predict_factors(cold_start.factor_map, features), cold_start.popularity
        )
        return features.with_columns(predicted).with_columns(build_empty_coview_features(features))
