"""The binary format of a user's impression log: concatenated records, in any order, possibly repeated.

    6 bytes  the time in milliseconds
    2 bytes  the length of the body (see `warmstart.schemas.impressions`)
    1 byte   the number of items

An impression is stored by appending it. A reader sorts the log and keeps the newest records within the
limits. Only newer records can evict a record, so the result depends only on the set of impressions.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from warmstart.common.kernels import kernel
from warmstart.common.packed_strings import PackedStrings, hash_bytes
from warmstart.schemas import limits
from warmstart.schemas.impressions import SEPARATOR, Impressions

_RECORD_HEADER_SIZE = 9
_SEPARATOR = SEPARATOR[0]


class LogRecords(NamedTuple):
    """A selection of the impression records in `data`, as parallel arrays."""

    data: np.ndarray  # uint8
    user_indices: np.ndarray  # int64, like the following arrays
    times: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    item_counts: np.ndarray

    def select(self, indices: np.ndarray) -> "LogRecords":
        return LogRecords(self.data, *(column[indices] for column in self[1:]))

    def encode_logs(self, user_count: int) -> list[bytes]:
        """Return one encoded log per user. The records must be sorted by user."""
        data, indptr = _copy_spans(self.data, self.starts, self.ends)
        return PackedStrings(data, indptr[self._compute_user_indptr(user_count)]).to_list()

    def get_oldest_times(self, user_count: int) -> np.ndarray:
        """Return each user's oldest time, or -1. The records must be ordered as by `read_retained_records`."""
        oldest = np.full(user_count, -1)
        indptr = self._compute_user_indptr(user_count)
        has_records = np.diff(indptr) > 0
        oldest[has_records] = self.times[indptr[1:][has_records] - 1]
        return oldest

    def to_impressions(self, user_count: int) -> Impressions:
        """Convert to `Impressions`. The records must be ordered as by `read_retained_records`."""
        bodies = PackedStrings(*_copy_spans(self.data, self.starts + _RECORD_HEADER_SIZE, self.ends))
        slot_indptr = np.append(0, self.item_counts)
        list_hashes, item_hashes = _hash_body_fields(*bodies, np.cumsum(slot_indptr, out=slot_indptr)[-1])
        return Impressions(
            self._compute_user_indptr(user_count), self.times, bodies, list_hashes, slot_indptr, item_hashes
        )

    def _compute_user_indptr(self, user_count: int) -> np.ndarray:
        return np.searchsorted(self.user_indices, np.arange(user_count + 1))


def encode_record(time_ms: int, body: bytes) -> bytes:
    return (time_ms | len(body) << 48 | body.count(SEPARATOR) - 1 << 64).to_bytes(_RECORD_HEADER_SIZE, "little") + body


def read_retained_records(logs: Sequence[bytes], user_indices: np.ndarray, cutoffs_ms: np.ndarray) -> LogRecords:
    """Return the distinct retained records of `logs`, ordered by user and then newest first.

    Log n belongs to `user_indices[n]`, and its records before `cutoffs_ms[n]` are dropped. A record is
    retained while the user's newer records total less than MAX_IMPRESSION_LOG_SLOTS items and
    MAX_IMPRESSION_LOG_BYTES.
    """
    packed_logs = PackedStrings.from_list(logs)
    records = LogRecords(packed_logs.data, *_parse_records(*packed_logs, user_indices, cutoffs_ms))
    records = records.select(np.lexsort((-records.times, records.user_indices)))
    if (ties_with_previous := (np.diff(records.times) == 0) & (np.diff(records.user_indices) == 0)).any():
        is_tied = np.append(ties_with_previous, False) | np.append(False, ties_with_previous)
        hashes = np.zeros(len(records.times), np.uint64)
        hashes[is_tied] = PackedStrings(
            *_copy_spans(records.data, records.starts[is_tied], records.ends[is_tied])
        ).compute_hashes()
        order = np.lexsort((hashes, -records.times, records.user_indices))
        records = records.select(order[np.append(True, ~ties_with_previous | (np.diff(hashes[order]) != 0))])
    user_starts = np.searchsorted(records.user_indices, records.user_indices)
    is_retained = np.ones(len(records.user_indices), bool)
    for sizes, limit in (
        (np.maximum(records.item_counts, 1), limits.MAX_IMPRESSION_LOG_SLOTS),
        (records.ends - records.starts, limits.MAX_IMPRESSION_LOG_BYTES),
    ):
        size_before = np.cumsum(sizes) - sizes
        is_retained &= size_before - size_before[user_starts] < limit
    return records.select(np.flatnonzero(is_retained))


@kernel()
def _parse_records(
    data: np.ndarray, indptr: np.ndarray, user_indices: np.ndarray, cutoffs_ms: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return the user index, time, start, end and item count of each record at or after its log's cutoff."""
    columns = np.empty((5, len(data) // _RECORD_HEADER_SIZE), np.int64)
    count = 0
    for log in range(len(user_indices)):
        offset = indptr[log]
        while offset < indptr[log + 1]:
            time_ms = 0
            end = offset + _RECORD_HEADER_SIZE + np.int64(data[offset + 6]) + 256 * np.int64(data[offset + 7])
            for n in range(6):
                time_ms += np.int64(data[offset + n]).item() << 8 * n
            if time_ms >= cutoffs_ms[log]:
                columns[0, count] = user_indices[log]
                columns[1, count] = time_ms
                columns[2, count] = offset
                columns[3, count] = end
                columns[4, count] = data[offset + 8]
                count += 1
            offset = end
    return columns[0, :count], columns[1, :count], columns[2, :count], columns[3, :count], columns[4, :count]


@kernel()
def _copy_spans(data: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the arrays of `PackedStrings.from_spans(data, starts, ends)`, computed in one kernel."""
    indptr = np.zeros(len(starts) + 1, np.int64)
    for n in range(len(starts)):
        indptr[n + 1] = indptr[n] + ends[n] - starts[n]
    copy = np.empty(indptr[-1], np.uint8)
    for n in range(len(starts)):
        start = np.uint64(starts[n])
        destination = np.uint64(indptr[n])
        for m in range(np.uint64(ends[n] - starts[n])):
            copy[destination + m] = data[start + m]
    return copy, indptr


@kernel()
def _hash_body_fields(data: np.ndarray, indptr: np.ndarray, slot_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the hash of each packed body's list name, and the hash of each item id in the bodies."""
    list_hashes = np.empty(len(indptr) - 1, np.uint64)
    item_hashes = np.empty(slot_count, np.uint64)
    slot = 0
    for n in range(len(list_hashes)):
        start = indptr[n]
        field_index = 0
        for offset in range(indptr[n], indptr[n + 1] + 1):
            if offset == indptr[n + 1] or data[np.uint64(offset)] == _SEPARATOR:
                if field_index == 0:
                    list_hashes[n] = hash_bytes(data, start, offset)
                elif field_index > 1:
                    item_hashes[slot] = hash_bytes(data, start, offset)
                    slot += 1
                start = offset + 1
                field_index += 1
    return list_hashes, item_hashes
