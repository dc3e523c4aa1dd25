"""The published co-view regression, evaluated from its least-squares weights as sparse products."""

import numpy as np

from warmstart.ranking.features.matching import HybridVectors
from warmstart.ranking.features.terms import FIELD_SHIFT, LANGUAGE, PARENT, Vocabulary, find_sorted
from warmstart.ranking.model.parts import ItemFeatures, RegressionFit


class RegressionMatcher:
    """Scores item pairs by predicted co-views, omitting the intercept, which does not affect the order."""

    required_features: tuple[str, ...] = ("terms",)

    def __init__(self, fit: RegressionFit, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._slopes = fit.slopes
        self._levels = fit.levels
        self._level_slopes = fit.level_slopes

    def encode_query(self, features: ItemFeatures) -> HybridVectors:
        terms = self._vocabulary.weight_by_idf(features.terms)
        fields = terms.keys >> FIELD_SHIFT
        weights = self._slopes[fields] * np.where(fields > PARENT, terms.weights, fields <= LANGUAGE)
        categorical_entries = np.flatnonzero(fields <= LANGUAGE)
        level_indices = find_sorted(self._levels, terms.keys[categorical_entries])
        weights[categorical_entries[level_indices >= 0]] = self._level_slopes[level_indices[level_indices >= 0]]
        return self.encode_item(features)._replace(terms=terms.with_weights(weights))

    def encode_item(self, features: ItemFeatures) -> HybridVectors:
        terms = features.terms
        slope = float(self._slopes[PARENT])
        is_ancestor = terms.keys >> FIELD_SHIFT == PARENT
        dense = np.empty((len(terms.sizes), 0), np.float32)
        return HybridVectors(
            dense, terms.with_weights(~is_ancestor), terms.with_weights(is_ancestor) if slope else None, slope
        )
