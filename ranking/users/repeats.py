"""Evidence of a repeat interaction with a history item: exp(weights · features). It replaces link evidence."""

from collections.abc import Sequence

import numpy as np

from warmstart.ranking.core.batches import Histories
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.model.feedback import LIKE
from warmstart.ranking.users.history_weights import compute_strengths
from warmstart.schemas.times import HOUR_MS


def compute_repeat_features(
    histories: Histories, entries: np.ndarray, repeat_rates: np.ndarray, likes: np.ndarray
) -> np.ndarray:
    """Return float32 (8, entries): a constant 1, followed by the logarithms of seven values.

    They are the interaction count; 1 + hours from the last interaction to the user's newest event; 1 + hours
    from the first interaction to the last; the strength; the history length; the item's repeat rate; and
    1 + its `likes`, which has one element per entry of `entries`.
    """
    indptr = histories.indptr
    times = histories.times
    rows = histories.rows[entries]
    user_indices = np.searchsorted(indptr, entries, "right") - 1
    values = (
        np.full(len(entries), np.e),
        histories.interaction_counts[entries],
        1 + (times[indptr[user_indices + 1] - 1] - times[entries]) / HOUR_MS,
        1 + (times[entries] - histories.first_times[entries]) / HOUR_MS,
        compute_strengths(indptr, histories.amounts, histories.ratings)[entries],
        np.diff(indptr)[user_indices],
        np.where(rows < len(repeat_rates), repeat_rates.take(rows, mode="clip"), 1) if len(repeat_rates) else rows**0,
        1 + likes,
    )
    return np.log(values).astype(np.float32)


def compute_repeat_evidence(
    histories: Histories, feedback: np.ndarray, weights: Sequence[float], repeat_rates: np.ndarray, likes: np.ndarray
) -> SparseRows:
    """Return per-user evidence for each liked history item that is not hidden. `likes` is indexed by row."""
    entries = np.flatnonzero((feedback == LIKE) & ~histories.hidden)
    features = compute_repeat_features(
        histories, entries, repeat_rates, likes.take(histories.rows[entries], mode="clip")
    )
    log_evidence = sum(weight * feature.astype(np.float64) for weight, feature in zip(weights, features, strict=True))
    evidence = np.exp(np.clip(log_evidence, -30, 30)).astype(np.float32)
    return SparseRows(np.searchsorted(entries, histories.indptr), histories.rows[entries], evidence)
