"""Evidence that a user will convert on an own item, such as one in the cart: exp(weights · features)."""

from collections.abc import Sequence

import numpy as np

from warmstart.ranking.core.batches import Histories
from warmstart.ranking.core.sparse_rows import SparseRows, build_indptr
from warmstart.ranking.model.feedback import LIKE, NO_FEEDBACK
from warmstart.ranking.objective.type_values import TypeValues
from warmstart.schemas.times import HOUR_MS


def get_intent_mask(histories: Histories, feedback: np.ndarray) -> np.ndarray:
    """Return, by entry, whether it is a like with an event after its newest conversion, or without a conversion."""
    assert histories.types is not None
    return (feedback == LIKE) & (histories.types["pending_types"] != 0)


def get_converted_mask(histories: Histories) -> np.ndarray:
    """Return, by entry, whether it has a conversion. Without an objective, every entry counts as one."""
    return np.ones(len(histories.rows), bool) if histories.types is None else histories.types["conversion_count"] > 0


def select_conversions(histories: Histories, feedback: np.ndarray) -> tuple[Histories, np.ndarray]:
    """Return `histories` and `feedback` as evidence of repeats: only conversions are counted and labelled."""
    if histories.types is None:
        return histories, feedback
    counts = histories.types["conversion_count"]
    return (
        histories._replace(interaction_counts=np.maximum(counts, 1).astype(np.float32)),
        np.where(counts > 0, feedback, np.int8(NO_FEEDBACK)),
    )


def compute_intent_features(histories: Histories, entries: np.ndarray, type_values: TypeValues) -> np.ndarray:
    """Return float32 (7, entries): a constant 1, followed by the logarithms of six values.

    They are the pending value; the interaction count; 1 + hours from the last interaction to the user's newest
    event; the history length; 1 + the user's converted items; and 1 + the entry's conversions.
    """
    assert histories.types is not None
    indptr = histories.indptr
    user_indices = np.searchsorted(indptr, entries, "right") - 1
    conversion_counts = histories.types["conversion_count"]
    converted_item_counts = np.diff(build_indptr(conversion_counts > 0)[indptr])
    values = (
        np.full(len(entries), np.e),
        type_values.get_pending_values(histories.types[entries]),
        histories.interaction_counts[entries],
        1 + (histories.times[indptr[user_indices + 1] - 1] - histories.times[entries]) / HOUR_MS,
        np.diff(indptr)[user_indices],
        1 + converted_item_counts[user_indices],
        1 + conversion_counts[entries],
    )
    return np.log(values).astype(np.float32)


def compute_intent_evidence(
    histories: Histories, feedback: np.ndarray, weights: Sequence[float], type_values: TypeValues
) -> SparseRows:
    """Return per-user evidence for each entry of `get_intent_mask` that is not hidden."""
    entries = np.flatnonzero(get_intent_mask(histories, feedback) & ~histories.hidden)
    features = compute_intent_features(histories, entries, type_values)
    log_evidence = sum(weight * feature.astype(np.float64) for weight, feature in zip(weights, features, strict=True))
    evidence = np.exp(np.clip(log_evidence, -30, 30)).astype(np.float32)
    return SparseRows(np.searchsorted(entries, histories.indptr), histories.rows[entries], evidence)
