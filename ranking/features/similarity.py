"""Unlearned content similarity of two items: a weighted cosine over all their fields, from -1 to 1."""

import numpy as np

from warmstart.ranking.features.item_features import INT8_SCALE
from warmstart.ranking.features.matching import HybridVectors, round_to_grid
from warmstart.ranking.features.terms import DESCRIPTION, FIELD_SHIFT, FIELDS, LANGUAGE, TITLE, TYPE
from warmstart.ranking.model.parts import ItemFeatures

# Each field's weight in the cosine, for an item that has every field.
FIELD_WEIGHTS = {
    "type": 0.02,
    "language": 0.04,
    "parent": 0.12,
    "title": 0.12,
    "description": 0.12,
    "categories": 0.16,
    "authors": 0.16,
}
SENTENCE_WEIGHT = 0.26
EMBEDDING_WEIGHT = 0.4
_FIELD_WEIGHT_ARRAY = np.array([FIELD_WEIGHTS[field] for field in FIELDS], np.float32)


class ContentSimilarity:
    """A symmetric matcher: queries and targets have the same encoding."""

    required_features: tuple[str, ...] = ("terms", "norms", "sentence", "embedding")

    def __init__(self, item_count: int, field_mask: np.ndarray | bool = True) -> None:
        """`field_mask` selects the fields that enter the similarity."""
        self._field_weights = _FIELD_WEIGHT_ARRAY * field_mask
        item_count = max(item_count, 1)
        # Very frequent terms would dominate the run time and carry almost no information.
        self.min_idf = np.zeros(len(FIELDS), np.float32)
        self.min_idf[[TITLE, DESCRIPTION]] = np.log(item_count / max(100, 0.03 * item_count))
        self.min_idf[[TYPE, LANGUAGE]] = np.log(item_count / max(100, 0.5 * item_count))

    def encode_query(self, features: ItemFeatures) -> HybridVectors:
        terms = features.terms
        norms = features.norms
        sentence = features.sentence
        sentence_weight = np.float32(SENTENCE_WEIGHT) * sentence.any(axis=1)
        embedding_weight = np.float32(EMBEDDING_WEIGHT) * features.embedding.any(axis=1)
        total_weight = (self._field_weights * (norms > 0)).sum(axis=1) + sentence_weight + embedding_weight
        total_weight = np.maximum(total_weight, np.float32(1e-6))[:, None]
        scales = np.sqrt(self._field_weights / total_weight) / np.maximum(norms, np.float32(1e-6))
        fields = terms.keys >> FIELD_SHIFT
        weights = terms.weights * scales.take(terms.row_indices * len(FIELDS) + fields)
        dense_parts = [
            vectors * (np.sqrt(np.float32(weight) / total_weight) / INT8_SCALE)
            for vectors, weight in ((sentence, SENTENCE_WEIGHT), (features.embedding, EMBEDDING_WEIGHT))
        ]
        dense = round_to_grid(np.hstack(dense_parts))
        return HybridVectors(dense, terms.with_weights(weights * (terms.weights >= self.min_idf.take(fields))))

    encode_item = encode_query
