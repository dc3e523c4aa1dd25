"""Events as parallel arrays: the input of a merge, and the output of decoding.

An event's details are stored as bytes: nothing if it has none, else the type's code (2 bytes), and then,
if it has a value or an order, the value (a float64, NaN if absent) and the order's id in UTF-8.
"""

import math
import struct
from typing import NamedTuple

import numpy as np

from warmstart.common.packed_strings import PackedStrings
from warmstart.schemas.decoding import DELETE, RATING, EventDetails
from warmstart.schemas.event_types import get_type_code
from warmstart.store.history.positions import is_ordered_by_log

_VALUE_OFFSET = 2
_ORDER_OFFSET = 10
_NO_BYTES = np.empty(0, np.uint8)


def encode_details(details: EventDetails) -> bytes:
    type_code = get_type_code(details.event_type)
    if details.value is None and not details.order_id:
        return struct.pack("<H", type_code)
    value = math.nan if details.value is None else details.value
    return struct.pack("<Hd", type_code, value) + details.order_id.encode()


class EventBatch(NamedTuple):
    """Events in any order. `user_indices` index the batch of histories."""

    user_indices: np.ndarray  # int64
    item_ids: PackedStrings
    times: np.ndarray  # int64
    kinds: np.ndarray  # int64
    ratings: np.ndarray  # float32
    weights: np.ndarray  # float32
    positions: np.ndarray | None = None  # int64, as `positions` describes; None if no event has one
    details: PackedStrings | None = None  # None if no event has any

    def get_rating_values(self) -> np.ndarray:
        """Return the ratings, with NaN for each view."""
        return np.where(self.kinds < RATING, np.float32(np.nan), self.ratings)

    def get_hide_mask(self) -> np.ndarray:
        return self.kinds % 2 == 1

    def get_positions(self) -> np.ndarray:
        return np.zeros(len(self.times), np.int64) if self.positions is None else self.positions

    def get_details(self) -> PackedStrings:
        return self.details or PackedStrings(_NO_BYTES, np.zeros(len(self.times) + 1, np.int64))

    def get_type_codes(self) -> np.ndarray:
        """Return each event's `get_type_code` as uint16, which is UNTYPED for an event without a type."""
        return self._read_detail_field(0, np.dtype("<u2"), 0)

    def get_values(self) -> np.ndarray:
        """Return each event's revenue as float64, which is NaN for an event without one."""
        return self._read_detail_field(_VALUE_OFFSET, np.dtype("<f8"), np.nan)

    def get_order_ids(self) -> PackedStrings:
        """Return each event's order id, which is empty for an event without one."""
        data, indptr = self.get_details()
        return PackedStrings.from_spans(data, np.minimum(indptr[:-1] + _ORDER_OFFSET, indptr[1:]), indptr[1:])

    def get_order_keys(self) -> np.ndarray:
        """Return the uint64 hash of each event's order id, or 0 for an event without one."""
        order_ids = self.get_order_ids()
        return order_ids.compute_hashes() * (np.diff(order_ids.indptr) > 0)

    def has_deletions_by_offset(self) -> bool:
        """Return whether a deletion may cover entries that are dated later than itself."""
        deletion_positions = self.get_positions()[self.kinds == DELETE]
        return len(deletion_positions) > 0 and bool(is_ordered_by_log(deletion_positions).any())

    def select(self, indices: np.ndarray) -> "EventBatch":
        return EventBatch(
            self.user_indices[indices],
            _select_strings(self.item_ids, indices),
            self.times[indices],
            self.kinds[indices],
            self.ratings[indices],
            self.weights[indices],
            None if self.positions is None else self.positions[indices],
            self.details and _select_strings(self.details, indices),
        )

    def select_users(self, user_indices: list[int]) -> "EventBatch":
        """Return the events of `user_indices`, which must be sorted, with those users renumbered from 0."""
        selected = self.select(np.flatnonzero(np.isin(self.user_indices, user_indices)))
        return selected._replace(user_indices=np.searchsorted(user_indices, selected.user_indices))

    def _read_detail_field(self, offset: int, dtype: np.dtype, default: float) -> np.ndarray:
        column = np.full(len(self.times), default, dtype)
        if self.details:
            data, indptr = self.details
            has_field = np.diff(indptr) > offset
            field_bytes = data[indptr[:-1][has_field, None] + offset + np.arange(dtype.itemsize)]
            column[has_field] = field_bytes.view(dtype)[:, 0]
        return column


def _select_strings(strings: PackedStrings, indices: np.ndarray) -> PackedStrings:
    return PackedStrings.from_spans(strings.data, strings.indptr[indices], strings.indptr[indices + 1])
