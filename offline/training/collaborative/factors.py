"""The user-item interaction matrix, and the item factors from its truncated SVD."""

import numpy as np
from scipy.sparse import csr_array, diags_array, vstack

from warmstart.offline.data.dataset import Pairs
from warmstart.offline.data.events import Ratings
from warmstart.offline.data.interactions import build_user_item_matrix, compute_user_indptr, select_rows
from warmstart.offline.training.collaborative.influence import compute_influence_weights, get_latest_mask
from warmstart.offline.training.collaborative.svd import compute_right_singular_vectors
from warmstart.ranking.model.parts import Factors
from warmstart.ranking.users.history_weights import compute_strengths

DISLIKE_WEIGHT = 0.5  # a low rating still indicates interest in the item
DIMENSIONS = 64
MAX_RATINGS_PER_USER = 2000  # the latest are kept
_SVD_ITERATIONS = 12


def build_interaction_matrix(ratings: Ratings, is_like: np.ndarray, pairs: Pairs | None, item_count: int) -> csr_array:
    """Return a float32 (users, items) matrix with each row's entries in time order.

    Each of `pairs` adds one row, as a user of its two items.
    """
    indptr = compute_user_indptr(ratings.users)
    strength = compute_strengths(indptr, ratings.amounts, ratings.values)
    is_retained = get_latest_mask(ratings.users, MAX_RATINGS_PER_USER)
    weights = np.where(is_like, np.sqrt(strength), DISLIKE_WEIGHT) * compute_influence_weights(ratings.users)
    matrix = build_user_item_matrix(select_rows(ratings, is_retained), item_count, weights[is_retained])
    if pairs is not None:
        pair_items = np.column_stack([pairs.a, pairs.b]).ravel()
        weights = np.repeat(np.sqrt(pairs.counts), 2)
        indptr = np.arange(0, len(pair_items) + 1, 2)
        matrix = vstack([matrix, csr_array((weights, pair_items, indptr), (len(pairs.a), item_count))], format="csr")
    return matrix


def normalise_degrees(matrix: csr_array, user_exponent: float, item_smoothing: float) -> csr_array:
    """Scale down heavy users and popular items, which would otherwise be similar to everything.

    Each entry is divided by (row sum + 2) ** `user_exponent` * sqrt(column sum + `item_smoothing`).
    """
    user_scales = (matrix.sum(axis=1) + 2) ** -user_exponent
    item_scales = (matrix.sum(axis=0) + item_smoothing) ** -0.5
    return (diags_array(user_scales) @ matrix @ diags_array(item_scales)).astype(np.float32).tocsr()


def train_factors(matrix: csr_array, seed: int) -> Factors:
    """Return item factors from the leading singular vectors of `matrix`, as unit vectors quantised to int8."""
    rated_rows = np.flatnonzero(matrix.sum(axis=0))
    graph = normalise_degrees(matrix, 0.5, 5)[:, rated_rows]
    basis = compute_right_singular_vectors(graph, DIMENSIONS, _SVD_ITERATIONS, np.random.default_rng(seed))
    # The leading vectors come last, and get the largest weights.
    directions = basis * (np.arange(DIMENSIONS, 0, -1, dtype=np.float32) + 7) ** -0.5
    vectors = np.zeros((matrix.shape[1], DIMENSIONS), np.int8)
    vectors[rated_rows] = np.rint(
        127 * directions / np.maximum(np.linalg.norm(directions, axis=1, keepdims=True), 1e-20)
    )
    return Factors(vectors, np.sqrt(np.einsum("ik,ik->i", vectors, vectors, dtype=np.float32)))
