"""Ranking metrics, with 95% confidence intervals."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import stdtrit

CUTOFFS = (10, 50, 100)
LIST_LENGTH = max(CUTOFFS)
_MARP_CUTOFFS = range(5, 31, 5)


class Estimate(NamedTuple):
    """A value with the bounds of its 95% confidence interval."""

    value: float
    low: float
    high: float


def compute_query_metrics(lists: np.ndarray, truth: csr_array) -> dict[str, np.ndarray]:
    """Return each metric's value for each query. `lists` has shape (queries, LIST_LENGTH), padded with -1.

    `truth` has shape (queries, items) and no empty row. Only MARp uses the magnitude of its counts.
    """
    sizes = np.diff(truth.indptr)
    row_indices = np.repeat(np.arange(len(lists)), sizes)
    counts = truth[np.arange(len(lists))[:, None], np.maximum(lists, 0)].toarray() * (lists >= 0)
    hits = counts > 0
    discounts = 1 / np.log2(np.arange(LIST_LENGTH) + 2)
    metrics = {"hit@10": hits[:, :10].any(axis=1).astype(float)}
    for k in CUTOFFS:
        metrics[f"recall@{k}"] = hits[:, :k].sum(axis=1) / sizes
        metrics[f"precision@{k}"] = hits[:, :k].sum(axis=1) / k
        metrics[f"ndcg@{k}"] = hits[:, :k] @ discounts[:k] / np.cumsum(discounts)[np.minimum(sizes, k) - 1]

    sorted_counts = truth.data[np.lexsort((-truth.data, row_indices))]
    precisions = []
    for z in _MARP_CUTOFFS:  # the share of the z highest counts that the top z ranks hold; ties all count
        expected_counts = np.minimum(sizes, z)
        min_counts = sorted_counts[truth.indptr[:-1] + expected_counts - 1]
        precisions.append((counts[:, :z] >= min_counts[:, None]).sum(axis=1) / expected_counts)
    return metrics | {"marp": np.mean(precisions, axis=0)}


def estimate_mean(values: np.ndarray, lower_bound: float = 0) -> Estimate:
    """Return the mean of `values` with its Student's t interval, clipped to [`lower_bound`, 1]."""
    standard_error = values.std(ddof=1) / np.sqrt(len(values)) if len(values) > 1 else np.inf
    return _build_estimate(values.mean(), standard_error, len(values), lower_bound)


def estimate_coverage(lists: np.ndarray, candidate_count: int) -> Estimate:
    """Return the share of candidates that appear in `lists`, with a jackknife interval over the lists."""
    is_filled = lists >= 0
    appearances = np.bincount(lists[is_filled], minlength=1)
    unique_shares = (is_filled & (appearances[np.maximum(lists, 0)] == 1)).sum(axis=1) / candidate_count
    standard_error = np.sqrt(len(lists) - 1) * unique_shares.std()
    return _build_estimate(np.count_nonzero(appearances) / candidate_count, standard_error, len(lists), 0)


def _build_estimate(value: float, standard_error: float, sample_count: int, lower_bound: float) -> Estimate:
    margin = stdtrit(max(sample_count - 1, 1), 0.975) * standard_error
    return Estimate(float(value), float(max(value - margin, lower_bound)), float(min(value + margin, 1)))
