"""Rescoring of shortlists by cosine similarity. Vectors are integers, so results do not depend on the batch."""

import numpy as np

from warmstart.common.kernels import kernel
from warmstart.ranking.core.prefetch import prefetch

MAX_VECTOR_NORM = 32_700  # of an int16 vector, so that a dot product fits in 32 bits
_PREFETCH_DISTANCE = 16  # in vectors


@kernel(inline="always")
def _prefetch_vector(vectors: np.ndarray, row: int) -> None:
    width = vectors.shape[1]
    for k in range(0, width, 64 // vectors.itemsize):
        prefetch(vectors, row * width + k)
    prefetch(vectors, row * width + width - 1)


@kernel(inline="always")
def compute_cosine(
    queries: np.ndarray, user: int, query_index: int, vectors: np.ndarray, norms: np.ndarray, row: int
) -> np.float32:
    """Return the cosine of `queries[user, query_index]` and `vectors[row]`, whose norm is `norms[row]`."""
    dot_product = np.int32(0)
    for k in range(vectors.shape[1]):
        dot_product = np.int32(dot_product + np.int32(queries[user, query_index, k]) * np.int32(vectors[row, k]))
    return np.float32(dot_product) / (norms[row] * np.float32(MAX_VECTOR_NORM))


@kernel(inline="always")
def quantise_query(query: np.ndarray, direction: np.ndarray) -> None:
    """Write `direction`, scaled to MAX_VECTOR_NORM and rounded, into `query`. A zero direction writes nothing."""
    squared_norm = 0.0
    for k in range(len(direction)):
        squared_norm += direction[k] * direction[k]
    if squared_norm:
        scale = MAX_VECTOR_NORM / np.sqrt(squared_norm)
        for k in range(len(direction)):
            query[k] = np.rint(direction[k] * scale)


@kernel()
def build_weighted_queries(
    indptr: np.ndarray, rows: np.ndarray, weights: np.ndarray, vectors: np.ndarray
) -> np.ndarray:
    """Return int16 (users, 1, dimensions): the normalised weighted sum of each history's item vectors."""
    queries = np.zeros((len(indptr) - 1, 1, vectors.shape[1]), np.int16)
    weighted_sum = np.empty(vectors.shape[1], np.float32)
    for user in range(len(queries)):
        for k in range(len(weighted_sum)):
            weighted_sum[k] = 0
        for entry in range(indptr[user], indptr[user + 1]):
            row = rows[entry]
            weight = weights[entry]
            _prefetch_vector(vectors, rows[min(entry + _PREFETCH_DISTANCE, len(rows) - 1)])
            if weight and row < len(vectors):
                for k in range(len(weighted_sum)):
                    weighted_sum[k] += weight * np.float32(vectors[row, k])
        quantise_query(queries[user, 0], weighted_sum)
    return queries


@kernel(error_model="numpy")
def compute_cosines(
    queries: np.ndarray, vectors: np.ndarray, norms: np.ndarray, domain: np.ndarray, items: np.ndarray
) -> np.ndarray:
    """Return the cosine of each of `items` (users, lists, size) with its user's query, or 0 without a vector.

    `queries` has one query per user, or one per user and domain; then `domain[row]` selects it.
    """
    similarities = np.zeros(items.shape, np.float32)
    flat_items = items.ravel()
    flat_index = 0
    for user in range(items.shape[0]):
        for list_index in range(items.shape[1]):
            for position in range(items.shape[2]):
                _prefetch_vector(vectors, flat_items[min(flat_index + _PREFETCH_DISTANCE, len(flat_items) - 1)])
                prefetch(norms, flat_items[min(flat_index + _PREFETCH_DISTANCE, len(flat_items) - 1)])
                row = items[user, list_index, position]
                flat_index += 1
                if 0 <= row < len(vectors) and norms[row]:
                    query_index = domain[row] if queries.shape[1] > 1 else 0
                    similarities[user, list_index, position] = compute_cosine(
                        queries, user, query_index, vectors, norms, row
                    )
    return similarities


@kernel()
def apply_cosine_boost(scores: np.ndarray, cosines: np.ndarray, weights: np.ndarray, warm: np.ndarray) -> None:
    """Multiply `scores` (users, lists, size) in place by exp(weights[warm] * cosine).

    exp(x) is approximated as (1 + x / 32) ^ 32, which rounds identically on every processor.
    """
    for user in range(scores.shape[0]):
        for list_index in range(scores.shape[1]):
            weight = weights[warm[user, list_index]] / np.float32(32)
            for position in range(scores.shape[2]):
                factor = np.float32(1) + weight * cosines[user, list_index, position]
                for _ in range(5):
                    factor *= factor
                scores[user, list_index, position] *= factor


@kernel()
def sort_by_score(items: np.ndarray, scores: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the top `size` items and scores of each list, by stable sort. `scores` must be non-negative."""
    user_count, list_count, length = items.shape
    best_items = np.empty((user_count, list_count, size), np.int32)
    best_scores = np.empty((user_count, list_count, size), np.float32)
    keys = np.empty(length, np.int64)
    order = np.empty(length, np.uint32)
    score_bits = scores.view(np.int32)
    for user in range(user_count):
        for list_index in range(list_count):
            for position in range(length):
                keys[position] = (np.int64(score_bits[user, list_index, position]) << 32) - position
            for position in range(length):
                key = keys[position]
                rank = 0
                for other_position in range(length):  # a branch-free rank count is faster than sorting at these lengths
                    rank += keys[other_position] > key
                order[rank] = position
            for position in range(size):
                best_items[user, list_index, position] = items[user, list_index, order[position]]
                best_scores[user, list_index, position] = scores[user, list_index, order[position]]
    return best_items, best_scores
