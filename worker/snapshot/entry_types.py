"""Converts the event types and orders of stored histories to ranking input."""

from collections.abc import Sequence

import numpy as np

from warmstart.ranking.core.ids import hash_ids
from warmstart.ranking.core.type_summary import summarise_types
from warmstart.schemas.event_types import get_type_code
from warmstart.schemas.objective import UNTYPED_INDEX
from warmstart.store.history.history import MergedHistories, decode_undeleted_events
from warmstart.store.history.tally import zero_if_undated


def get_type_indices(type_codes: np.ndarray, type_names: Sequence[str]) -> np.ndarray:
    """Return the uint8 index in `type_names` of each stored code. A type that is no longer declared is untyped."""
    indices = np.full(len(type_codes), UNTYPED_INDEX, np.uint8)
    for type_index, name in enumerate(type_names):
        indices[type_codes == get_type_code(name)] = type_index
    return indices


def summarise_stored_types(merged: MergedHistories, type_names: Sequence[str]) -> np.ndarray | None:
    """Return `Histories.types` for the entries of `merged`, or None if `type_names` is empty."""
    if not type_names:
        return None
    events = decode_undeleted_events(merged.values)
    entry_users = np.repeat(np.arange(len(merged.headers), dtype=np.uint64), np.diff(merged.indptr))
    return summarise_types(
        hash_ids(merged.values.data, merged.id_starts, merged.id_ends) + entry_users,
        events.item_ids.compute_hashes() + events.user_indices.astype(np.uint64),
        zero_if_undated(events.times),
        get_type_indices(events.get_type_codes(), type_names),
        events.get_order_keys(),
    )
