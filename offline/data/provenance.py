"""The training input that a model stores, so that it can be retrained without the files."""

import numpy as np

from warmstart.offline.data.dataset import Dataset, Hierarchy, Pairs
from warmstart.offline.data.interactions import compute_user_indptr
from warmstart.ranking.model.model import Model
from warmstart.ranking.model.parts import TrainingCounts, TrainingInput


def build_training_input(dataset: Dataset) -> TrainingInput:
    """Return the counts, hierarchy and pairs of `dataset`, for storing in the model."""
    counts = TrainingCounts(
        len(dataset.ratings.users), len(compute_user_indptr(dataset.ratings.users)) - 1, len(dataset.items)
    )
    return TrainingInput(counts, dataset.hierarchy, dataset.pairs)


def get_training_counts(model: Model) -> TrainingCounts:
    return model.input.counts


def get_input_hierarchy(model: Model) -> Hierarchy:
    return model.input.hierarchy


def get_input_pairs(model: Model, new_indices: np.ndarray) -> Pairs | None:
    """Return the model's pairs from a pairs file, reindexed, or None if it has none.

    `new_indices` maps each model row to the item's new index, or to -1 if the item was removed.
    """
    if (pairs := model.input.pairs) is None:
        return None
    items_a = new_indices[pairs.a].astype(np.int32)
    items_b = new_indices[pairs.b].astype(np.int32)
    is_retained = (items_a >= 0) & (items_b >= 0)
    return Pairs(items_a[is_retained], items_b[is_retained], pairs.counts[is_retained])
