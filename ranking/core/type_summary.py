"""Aggregation of event types and orders per history entry. Training and the worker share this code."""

import numpy as np

from warmstart.common.kernels import kernel
from warmstart.schemas.objective import OBJECTIVE_INDEX

TYPE_SUMMARY = np.dtype(
    [
        ("converted_at", "i8"),  # time of the newest conversion (an event of the objective), or -1
        ("basket", "u8"),  # basket key of that conversion, or 0
        ("conversion_count", "u4"),  # distinct times with a conversion
        ("pending_types", "u4"),  # bit n: there is an event of type index n after the newest conversion
    ]
)


def get_basket_keys(times: np.ndarray, orders: np.ndarray | None) -> np.ndarray:
    """Return a uint64 key per event that is equal within one basket of a user: the order's hash, or else the time.

    It is 0 for an undated event without an order, which is in no basket.
    """
    time_keys = times.astype(np.uint64)
    return time_keys if orders is None else np.where(orders != 0, orders, time_keys)


def summarise_types(
    entry_keys: np.ndarray, event_keys: np.ndarray, times: np.ndarray, types: np.ndarray, orders: np.ndarray | None
) -> np.ndarray:
    """Return a TYPE_SUMMARY for each of the distinct `entry_keys`, from the events with that key.

    The other arrays are by event, and each entry's events must be in time order. `types` holds type indices.
    """
    order = np.argsort(entry_keys)
    summaries = np.zeros(len(entry_keys), TYPE_SUMMARY)
    summaries["converted_at"] = -1
    entry_indices = order[np.searchsorted(entry_keys[order], event_keys)]
    _add_events(summaries, entry_indices, times, types, get_basket_keys(times, orders))
    return summaries


@kernel()
def _add_events(
    summaries: np.ndarray, entry_indices: np.ndarray, times: np.ndarray, types: np.ndarray, baskets: np.ndarray
) -> None:
    for event in range(len(times)):
        summary = summaries[entry_indices[event]]
        if types[event] == OBJECTIVE_INDEX and times[event] >= summary["converted_at"]:
            if times[event] > summary["converted_at"]:
                summary["converted_at"] = times[event]
                summary["conversion_count"] += 1
                summary["basket"] = 0
            summary["basket"] = max(summary["basket"], baskets[event])
    for event in range(len(times)):
        summary = summaries[entry_indices[event]]
        if times[event] > summary["converted_at"]:
            summary["pending_types"] |= 1 << types[event]
