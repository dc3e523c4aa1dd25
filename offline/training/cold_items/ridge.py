"""Ridge regression from an item's terms and dense vectors to its collaborative vector and popularity."""

from collections.abc import Callable

import numpy as np
from scipy.sparse import diags_array

from warmstart.ranking.features.item_factors import build_term_matrix, normalise_terms
from warmstart.ranking.features.item_features import INT8_SCALE, select_features
from warmstart.ranking.features.similarity import ContentSimilarity
from warmstart.ranking.features.terms import FIELD_SHIFT, FIELDS
from warmstart.ranking.model.parts import FactorMap, ItemFeatures

# The prior variance of each field's weights. These and the next two constants were tuned on held-out items.
_FIELD_VARIANCES = {
    "type": 0.1,
    "language": 0.1,
    "parent": 1,
    "title": 1,
    "description": 0.3,
    "categories": 1,
    "authors": 1,
}
_SENTENCE_VARIANCE = 0.4
_NOISE_VARIANCE = 3
# The newest items best resemble future ones, so their sample weight is e² times that of the oldest.
_AGE_DECAY = 2
_EMBEDDING_VARIANCE = 1  # that of a whole field
_MAX_ITEMS = 20_000
_MAX_TERMS = 200_000
_SOLVER_ITERATIONS = 20


def fit_ridge(
    features: ItemFeatures, targets: np.ndarray, is_usable: np.ndarray, age: np.ndarray, rng: np.random.Generator
) -> FactorMap:
    """Fit the map from content to `targets` (items, outputs) on the rows in the mask `is_usable`.

    Solves the dual problem (X V X' + noise) duals = targets - intercept, where V holds the prior variances.
    `warmstart.ranking.features.item_factors` applies the result.
    """
    liked_rows, unliked_rows = (
        rng.permutation(np.flatnonzero(is_usable & group)) for group in (targets[:, -1] > 0, targets[:, -1] == 0)
    )
    rows = np.sort(np.concatenate([liked_rows, unliked_rows[: len(liked_rows)]])[:_MAX_ITEMS])
    min_idf = ContentSimilarity(len(targets)).min_idf
    terms = normalise_terms(select_features(features, rows, ("terms", "norms")), min_idf)
    keys, counts = np.unique(terms.keys, return_counts=True)
    keys = np.sort(keys[np.argsort(-counts, kind="stable")[:_MAX_TERMS]])

    sample_weights = np.exp(-_AGE_DECAY * age[rows]).astype(np.float32)
    sample_weights /= sample_weights.mean() if len(rows) else 1
    intercept = sample_weights @ targets[rows] / max(len(rows), 1)
    term_features = build_term_matrix(terms, keys)
    dense_features = np.hstack([features.sentence[rows], features.embedding[rows]]) * np.float32(1 / INT8_SCALE)
    dense_variance = np.full((dense_features.shape[1], 1), _EMBEDDING_VARIANCE, np.float32)
    dense_variance[: features.sentence.shape[1]] = _SENTENCE_VARIANCE
    variance = np.array([_FIELD_VARIANCES[field] for field in FIELDS], np.float32)[keys >> FIELD_SHIFT]
    dual_to_weights = (term_features @ diags_array(variance)).T

    def apply_kernel(duals: np.ndarray) -> np.ndarray:
        return (
            term_features @ (dual_to_weights @ duals)
            + dense_features @ (dense_features.T @ duals * dense_variance)
            + noise * duals
        )

    noise = (_NOISE_VARIANCE / sample_weights)[:, None]
    duals = _solve_conjugate_gradients(apply_kernel, targets[rows] - intercept, 1 / (noise + 1))
    sentence_weights = dense_features.T @ duals * dense_variance
    quantisation_step = float(np.abs(sentence_weights).max(initial=1e-9)) / 2**20
    return FactorMap(
        keys=keys,
        least_idf=min_idf,
        term_weights=np.ascontiguousarray(dual_to_weights @ duals, np.float32),
        sentence_weights=np.rint(sentence_weights / quantisation_step).astype(np.float64),
        sentence_step=quantisation_step,
        intercept=intercept.astype(np.float32),
    )


def _solve_conjugate_gradients(
    multiply: Callable[[np.ndarray], np.ndarray], targets: np.ndarray, preconditioner: np.ndarray
) -> np.ndarray:
    """Solve `multiply(x) = targets` for all columns at once, which scipy's solver cannot do.

    `preconditioner` is the diagonal of an approximate inverse.
    """

    def dot_columns(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return np.einsum("ij,ij->j", left, right) + np.float32(1e-20)

    solution = np.zeros_like(targets)
    residual = targets.copy()
    direction = targets * preconditioner
    error = dot_columns(residual, direction)
    for _ in range(_SOLVER_ITERATIONS):
        product = multiply(direction)
        step_size = error / dot_columns(direction, product)
        solution += step_size * direction
        residual -= step_size * product
        previous_error = error
        error = dot_columns(residual, residual * preconditioner)
        direction = residual * preconditioner + error / previous_error * direction
    return solution
