"""The score factor that turns an item's audience into its expected conversions.

    prior  = the mean entry value of the item's users, relative to the site's
    factor = (conversions + c * prior) / (users * the site's conversion rate + c),  c = _PRIOR_CONVERSIONS

So the factor is the prior while few conversions are expected, then the item's relative conversion rate, and 1
for an item without events.
"""

import numpy as np

from warmstart.ranking.core.batches import Histories
from warmstart.ranking.model.feedback import LIKE
from warmstart.ranking.model.parts import ConversionCounts
from warmstart.ranking.objective.type_values import TypeValues
from warmstart.schemas.objective import UNTYPED_INDEX

_PRIOR_CONVERSIONS = 2.0
_PRIOR_USERS = 5.0  # users with the site's mean entry value, added to each item's


def count_conversions(
    histories: Histories, feedback: np.ndarray, type_values: TypeValues, item_count: int, after_ms: int
) -> ConversionCounts:
    """Count the typed likes in `histories`, which must have `types`, that are later than `after_ms`.

    An entry that began at or before `after_ms` adds only a later conversion.
    """
    assert histories.types is not None
    summaries = histories.types
    is_like = feedback == LIKE
    is_conversion = is_like & (summaries["converted_at"] > after_ms)
    is_typed = is_conversion | (summaries["pending_types"] & ~np.uint32(1 << UNTYPED_INDEX) != 0)
    is_new = is_like & is_typed & (histories.first_times > after_ms)
    is_valued = is_new | is_conversion
    values = type_values.get_entry_values(summaries[is_valued])
    return ConversionCounts(
        users=np.bincount(histories.rows[is_new], minlength=item_count).astype(np.float64),
        conversions=np.bincount(histories.rows[is_conversion], minlength=item_count).astype(np.float64),
        values=np.bincount(histories.rows[is_valued], values, item_count).astype(np.float64),
    )


def add_conversion_counts(live: ConversionCounts, trained: ConversionCounts) -> ConversionCounts:
    """Add `trained`, which may have fewer rows, to `live` in place and return it."""
    for total, trained_part in zip(live, trained, strict=True):
        total[: len(trained_part)] += trained_part
    return live


def compute_conversion_factors(counts: ConversionCounts) -> np.ndarray:
    """Return each item's float32 factor, by the formula in the module docstring."""
    user_count = counts.users.sum()
    if not user_count:
        return np.ones(len(counts.users), np.float32)
    mean_value = counts.values.sum() / user_count
    prior = (counts.values / mean_value + _PRIOR_USERS) / (counts.users + _PRIOR_USERS)
    expected_conversions = counts.users * (counts.conversions.sum() / user_count)
    factors = (counts.conversions + _PRIOR_CONVERSIONS * prior) / (expected_conversions + _PRIOR_CONVERSIONS)
    return factors.astype(np.float32)
