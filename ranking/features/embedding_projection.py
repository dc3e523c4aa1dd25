"""Reduces items' own embeddings to the int8 columns of `ItemFeatures.embedding`.

Embeddings of different lengths come from different encoders, so each length that the model knows has its own
columns. Those of a domain that had none in training are folded into further columns, without centring.
"""

from collections.abc import Sequence

import numpy as np

from warmstart.ranking.features.item_features import quantise_unit_vectors
from warmstart.ranking.model.parts import EmbeddingAxes
from warmstart.schemas.embeddings import decode_embedding, get_embedding_length
from warmstart.schemas.events import Item

MAX_DIMENSIONS = 128  # columns for one length
_FIXED_POINT_SCALE = 1 << 15  # integers multiply exactly, so a result does not depend on its batch


def get_embedding_lengths(items: Sequence[Item]) -> np.ndarray:
    return np.array([get_embedding_length(item.embedding) for item in items], np.int32)


def decode_unit_vectors(items: Sequence[Item], indices: np.ndarray) -> np.ndarray:
    """Return the embeddings of the `items` at `indices`, which have one length, as float64 with norm 1 or 0."""
    vectors = np.array([decode_embedding(items[index].embedding) for index in indices.tolist()], np.float64)
    return vectors / np.maximum(np.sqrt(np.square(vectors).sum(axis=1, keepdims=True)), 1e-300)


def project_embeddings(items: Sequence[Item], domains: np.ndarray, axes: EmbeddingAxes) -> np.ndarray:
    """Return int8 (items, columns). A row is zero without an embedding, or if its domain has another length."""
    lengths = get_embedding_lengths(items)
    trained_lengths = axes.get_lengths(domains)
    trained_width = axes.directions.shape[2]
    is_untrained = (lengths > 0) & (trained_lengths == 0)
    projected = np.zeros((len(items), trained_width + MAX_DIMENSIONS * is_untrained.any()), np.int8)
    is_trained = (lengths > 0) & (lengths == trained_lengths)
    for domain in np.unique(domains[is_trained]).tolist():
        indices = np.flatnonzero(is_trained & (domains == domain))
        vectors = decode_unit_vectors(items, indices)
        length = axes.lengths[domain]
        centred = (vectors - axes.means[domain, :length]) * vectors.any(axis=1, keepdims=True)
        projected[indices, :trained_width] = _multiply_exactly(centred, axes.directions[domain, :length])
    for length in np.unique(lengths[is_untrained]).tolist():
        indices = np.flatnonzero(is_untrained & (lengths == length))
        vectors = decode_unit_vectors(items, indices)
        projected[indices, trained_width:] = _multiply_exactly(vectors, _build_folding_matrix(length))
    return projected


def _multiply_exactly(vectors: np.ndarray, directions: np.ndarray) -> np.ndarray:
    return quantise_unit_vectors(np.rint(vectors * _FIXED_POINT_SCALE) @ directions.astype(np.float64))


def _build_folding_matrix(length: int) -> np.ndarray:
    """Return a (length, MAX_DIMENSIONS) count sketch, which is lossless up to that many values."""
    rng = np.random.RandomState(length)  # unlike `default_rng`, its output is the same in every NumPy version
    columns = np.resize(rng.permutation(MAX_DIMENSIONS), length)
    return np.eye(MAX_DIMENSIONS)[columns] * rng.choice([-1, 1], (length, 1))
