"""Batched top-k selection. Among equal scores, the row with the lower `hashes[row]` ranks first."""

from typing import NamedTuple

import numpy as np

from warmstart.common.kernels import kernel

_BLOCK_SIZE = 64


class TopK(NamedTuple):
    """The best rows so far for each query, best first and padded with -1. Both arrays are (queries, size)."""

    rows: np.ndarray  # int32
    scores: np.ndarray  # float32

    @staticmethod
    def empty(query_count: int, size: int) -> "TopK":
        return TopK(np.full((query_count, size), -1, np.int32), np.full((query_count, size), -np.inf, np.float32))

    @staticmethod
    def from_candidates(rows: np.ndarray, scores: np.ndarray, size: int, hashes: np.ndarray) -> "TopK":
        """Return the top `size` of each query's candidate `rows`, which are padded with -1."""
        best = TopK.empty(len(rows), size)
        update_top_k(np.where(rows >= 0, scores, np.float32(-np.inf)), rows, hashes, best)
        return best

    def select_queries(self, indices: np.ndarray) -> "TopK":
        return TopK(self.rows[indices], self.scores[indices])

    def set_queries(self, indices: np.ndarray, other: "TopK") -> None:
        self.rows[indices], self.scores[indices] = other


def update_top_k(scores: np.ndarray, targets: np.ndarray, hashes: np.ndarray, best: TopK) -> None:
    """Merge `scores` (queries, targets) into `best`. `targets` has one row for all queries, or one per query."""
    size = best.rows.shape[1]
    group_count = 4 * size
    thresholds = np.full(len(scores), -np.inf, np.float32)
    if (group_size := scores.shape[1] // group_count) > 1:
        # The k-th largest group maximum is a lower bound on the k-th best score, which saves most inserts.
        maxima = scores[:, : group_size * group_count].reshape(len(scores), group_size, group_count).max(axis=1)
        thresholds[:] = np.partition(maxima, -size, axis=1)[:, -size]
    _merge_scores(scores, thresholds, targets, hashes, best)


@kernel(inline="always")
def insert_candidate(
    rows: np.ndarray, scores: np.ndarray, query: int, row: int, score: float | np.float32, hashes: np.ndarray
) -> None:
    """Insert `row` into the sorted top-k arrays of `query`, if `score` is high enough."""
    position = rows.shape[1]
    while position > 0 and (
        score > scores[query, position - 1]
        or (score == scores[query, position - 1] and hashes[row] < hashes[rows[query, position - 1]])
    ):
        position -= 1
        if position + 1 < rows.shape[1]:
            rows[query, position + 1] = rows[query, position]
            scores[query, position + 1] = scores[query, position]
    if position < rows.shape[1]:
        rows[query, position] = row
        scores[query, position] = score


@kernel()
def _merge_scores(
    candidate_scores: np.ndarray, thresholds: np.ndarray, targets: np.ndarray, hashes: np.ndarray, best: TopK
) -> None:
    rows, scores = best
    for query in range(len(candidate_scores)):
        min_score = max(scores[query, -1], thresholds[query], np.float32(-3e38))
        for start in range(0, candidate_scores.shape[1], _BLOCK_SIZE):
            block = candidate_scores[query, start : start + _BLOCK_SIZE]
            has_candidate = False
            for n in range(len(block)):  # vectorised, so most blocks are skipped quickly
                has_candidate |= block[n] >= min_score
            for n in range(len(block) * has_candidate):
                if block[n] >= min_score:
                    row = targets[min(query, len(targets) - 1), start + n]
                    insert_candidate(rows, scores, query, row, block[n], hashes)
                    min_score = max(scores[query, -1], min_score)
