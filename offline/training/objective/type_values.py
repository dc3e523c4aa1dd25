"""Training of the type values and conversion counts."""

from collections.abc import Sequence

import numpy as np

from warmstart.offline.data.dataset import Dataset
from warmstart.offline.data.events import Events, Ratings, gather_histories, pack_user_item_keys, select_rows
from warmstart.offline.data.interactions import compute_user_indptr
from warmstart.ranking.model.feedback import FeedbackLabeller
from warmstart.ranking.model.parts import ObjectiveModel
from warmstart.ranking.objective.conversions import count_conversions
from warmstart.ranking.objective.type_values import TypeValues, get_default_value
from warmstart.schemas.objective import OBJECTIVE_INDEX

_PRIOR_ENTRIES = 20  # entries that convert at the default rate, added to each type's
_PRIOR_CONVERSIONS = 20  # with this many on the site, a value is the geometric mean of its estimate and its default
_MIN_VALUE = 0.002


def learn_type_values(events: Events, type_names: Sequence[str]) -> dict[str, float]:
    """Return, per type that occurs, the smoothed share of its (user, item) pairs that convert at or after its start.

    The values stay near their defaults while the site has few conversions, since all rates are then near 0.
    """
    assert events.types is not None
    pair_keys, pair_indices = np.unique(pack_user_item_keys(events), return_inverse=True)
    is_conversion = events.types == OBJECTIVE_INDEX
    converted_at = np.full(len(pair_keys), -1)
    np.maximum.at(converted_at, pair_indices[is_conversion], events.times[is_conversion])
    conversion_count = np.count_nonzero(converted_at >= 0)
    confidence = conversion_count / (conversion_count + _PRIOR_CONVERSIONS)
    is_followed = converted_at[pair_indices] >= events.times
    values = {}
    for type_index, name in enumerate(type_names):
        has_type = events.types == type_index
        if type_index != OBJECTIVE_INDEX and has_type.any():
            default = get_default_value(name)
            converted_count = len(np.unique(pair_indices[has_type & is_followed]))
            pair_count = len(np.unique(pair_indices[has_type]))
            rate = max((converted_count + _PRIOR_ENTRIES * default) / (pair_count + _PRIOR_ENTRIES), _MIN_VALUE)
            values[name] = float(rate**confidence * default ** (1 - confidence))
    return values


def train_objective(
    dataset: Dataset, events: Events, selection: np.ndarray | slice, ratings: Ratings, labeller: FeedbackLabeller
) -> ObjectiveModel | None:
    """Return what the `selection` of `events`, which `ratings` aggregate, says about the objective of `dataset`.

    Returns None if the events have no types.
    """
    if events.types is None:
        return None
    type_names = dataset.type_names
    values = learn_type_values(select_rows(events, selection), type_names)
    histories = gather_histories(ratings, compute_user_indptr(ratings.users), np.arange(len(ratings.users)))
    feedback = labeller.label_histories(histories)
    counts = count_conversions(histories, feedback, TypeValues(type_names, values), len(dataset.items), after_ms=-1)
    return ObjectiveModel(type_names[OBJECTIVE_INDEX], values, counts)


def format_objective_summary(objective: ObjectiveModel) -> str:
    """Return a sentence with the objective, its count and each type's value."""
    values = ", ".join(f"{name or 'untyped'} {value:.3f}" for name, value in objective.type_values.items())
    count_text = f"Objective: {objective.name}, by {objective.counts.conversions.sum():,.0f} pairs of user and item."
    return f"{count_text} The probability that it follows each type: {values}." if values else count_text
