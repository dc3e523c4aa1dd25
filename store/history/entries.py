"""The binary format of a stored history: a HEADER, optional sections, and then the entries.

Entries are in descending order of (time, hash of the item id, kind, hash of the details, tie group, rating,
weight, tie precedence). Each is

    6 bytes  the time in milliseconds (45 bits), and whether it has a position, details and a weight (1 bit each)
    2 bytes  the id's length (10 bits), whether the entry hides the item (1 bit), and a code (5 bits):
             0 view, 1 delete, 2 a rating that follows, else the rating (code - 3) / 2
    the position (see `positions`), if present, as a zigzag varint of its difference from the previous one
    a float32 for the rating and one for the weight, if present
    the details (see `event_batch`) after their length in 2 bytes, if present
    the id in UTF-8

A section holds data other than views and ratings. It has separate limits, so it never evicts an entry.
It starts like an entry with an empty id, with its size in the time field and its type as the code.
The first section, if any, is an `Identity`.

Numbers are little-endian. Format 1 had no weights or sections, and format 2 no positions or details,
so their values are valid unchanged.

Kernels that run once per entry use `_nrt=False`, which omits the atomic reference counting of their arrays.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from warmstart.common.kernels import kernel
from warmstart.schemas.decoding import DELETE, RATING, VIEW
from warmstart.schemas.event_types import UNTYPED
from warmstart.store.history.positions import NO_POSITION

HEADER = np.dtype(
    [
        ("token", "<u4"),  # compare-and-set token; changes with every write
        ("digest", "<u4"),  # of the lists written with it
        ("active", "<u4"),  # when the last event was applied, in seconds
        ("erasure_cutoff_ms", "<i8"),  # one millisecond after the last erasure, or 0
    ]
)
HEADER_SIZE = HEADER.itemsize
MIN_ENTRY_BYTES = 9  # with a one-byte id
MAX_ENTRY_OVERHEAD_BYTES = 36  # an entry without its id and details, plus the growth of the next entry's position
STATUS_PREFIX_SIZE = HEADER_SIZE + 8  # the bytes of a value that `get_history_status` needs

_FLOAT_RATING_CODE = 2
_FIRST_HALF_STAR_CODE = 3
_HAS_POSITION_BIT = 1 << 45
_HAS_DETAILS_BIT = 1 << 46
_HAS_WEIGHT_BIT = 1 << 47


class HistoryStatus(IntEnum):
    """The state of a stored history. With an `Identity` section, it is stored as that section's type."""

    USER = 0  # in the activity index
    MERGED = 1  # merged into another id, and expires with it
    TOMBSTONE = 2  # holds only an erasure cutoff
    ABSENT = 3


class StoredEntry(NamedTuple):
    time: int
    kind: int
    rating: np.float32  # 0 unless it is a rating
    weight: np.float32
    position: int
    type_code: int
    details_start: int
    details_end: int
    start: int  # offset of the item id
    end: int


def encode_section(section_type: int, content: bytes) -> bytes:
    return (len(content) | section_type << 59).to_bytes(8, "little") + content


def read_first_section(value: bytes) -> bytes | None:
    """Return the content of the first section of the history `value`, or None if it has no section."""
    word = int.from_bytes(value[HEADER_SIZE:STATUS_PREFIX_SIZE], "little")
    if not word or word >> 48 & 1023:  # an entry has a non-empty id
        return None
    return value[STATUS_PREFIX_SIZE : STATUS_PREFIX_SIZE + (word & _HAS_WEIGHT_BIT - 1)]


def get_history_status(value: bytes) -> HistoryStatus:
    """Return the status of the history `value`. Its first STATUS_PREFIX_SIZE bytes are sufficient."""
    if len(value) <= HEADER_SIZE:
        return HistoryStatus.TOMBSTONE if any(value) else HistoryStatus.ABSENT
    if read_first_section(value) is None:
        return HistoryStatus.USER
    return HistoryStatus(value[STATUS_PREFIX_SIZE - 1] >> 3)


@kernel(inline="always")
def _read_integer(data: np.ndarray, offset: int, size: int) -> int:
    number = 0
    for n in range(size):
        number |= np.int64(data[np.uint64(offset + n)]).item() << 8 * n
    return number


@kernel(inline="always")
def _write_integer(data: np.ndarray, offset: int, size: int, number: int) -> int:
    for n in range(size):
        data[np.uint64(offset + n)] = number >> 8 * n & 255
    return offset + size


@kernel(inline="always")
def _read_varint(data: np.ndarray, offset: int) -> tuple[int, int]:
    """Return the zigzag-encoded number at `offset`, and the offset after it."""
    number = shift = 0
    byte = 128
    while byte & 128:
        byte = np.int64(data[np.uint64(offset)]).item()
        number |= (byte & 127) << shift
        shift += 7
        offset += 1
    return number >> 1 ^ -(number & 1), offset


@kernel(inline="always")
def _write_varint(data: np.ndarray, offset: int, signed_number: int) -> int:
    number = signed_number << 1 ^ signed_number >> 63
    while number > 127:
        data[np.uint64(offset)] = number & 127 | 128
        number >>= 7
        offset += 1
    data[np.uint64(offset)] = number
    return offset + 1


@kernel(inline="always")
def _copy_bytes(data: np.ndarray, offset: int, source: np.ndarray, start: int, end: int) -> int:
    for n in range(end - start):
        data[np.uint64(offset + n)] = source[np.uint64(start + n)]
    return offset + end - start


@kernel(inline="always")
def read_type_code(data: np.ndarray, details_start: int, details_end: int) -> int:
    return _read_integer(data, details_start, 2) if details_end > details_start else UNTYPED


@kernel()
def find_first_entry(data: np.ndarray, start: int, end: int) -> int:
    """Return the offset of the first entry of the history `data[start:end]`, after any sections."""
    offset = start + HEADER_SIZE
    while offset < end and not _read_integer(data, offset + 6, 2) & 1023:
        offset += 8 + _read_integer(data, offset, 6)
    return offset


@kernel(_nrt=False, forceinline=True)
def read_entry(data: np.ndarray, offset: int, previous_position: int) -> StoredEntry:
    """Decode the entry at `offset`. The next entry starts at the result's `end`.

    `previous_position` is that of the last entry before it that has one, or NO_POSITION.
    """
    word = _read_integer(data, offset, 8)
    code = word >> 59 & 31
    hides = word >> 58 & 1
    start = offset + 8
    kind = RATING + hides
    rating = np.float32((code - _FIRST_HALF_STAR_CODE) / 2)
    weight = np.float32(1)
    position = NO_POSITION
    if word & _HAS_POSITION_BIT:
        position, start = _read_varint(data, start)
        position += previous_position
    if code < _FLOAT_RATING_CODE:
        kind = DELETE if code else VIEW + hides
        rating = np.float32(0)
    elif code == _FLOAT_RATING_CODE:
        rating = np.uint32(_read_integer(data, start, 4)).view(np.float32)
        start += 4
    if word & _HAS_WEIGHT_BIT:
        weight = np.uint32(_read_integer(data, start, 4)).view(np.float32)
        start += 4
    details_start = start
    if word & _HAS_DETAILS_BIT:
        details_start = start + 2
        start = details_start + _read_integer(data, start, 2)
    type_code = read_type_code(data, details_start, start)
    time_ms = word & _HAS_POSITION_BIT - 1
    end = start + (word >> 48 & 1023)
    return StoredEntry(time_ms, kind, rating, weight, position, type_code, details_start, start, start, end)


@kernel(_nrt=False, forceinline=True)
def write_entry(
    data: np.ndarray,
    offset: int,
    entry: StoredEntry,
    previous_position: int,
    id_data: np.ndarray,
    details_data: np.ndarray,
) -> int:
    """Write `entry`, with spans of `id_data` and `details_data`, at `offset`, and return the offset after it."""
    code = 1 if entry.kind == DELETE else 0
    id_length = entry.end - entry.start
    has_weight = entry.weight != 1
    has_position = entry.position != NO_POSITION
    has_details = entry.details_end > entry.details_start
    if RATING <= entry.kind < DELETE:
        half_stars = int(entry.rating * 2)
        code = (
            _FIRST_HALF_STAR_CODE + half_stars
            if half_stars == entry.rating * 2 and 0 <= half_stars < 32 - _FIRST_HALF_STAR_CODE
            else _FLOAT_RATING_CODE
        )
    flags = has_position * _HAS_POSITION_BIT | has_details * _HAS_DETAILS_BIT | has_weight * _HAS_WEIGHT_BIT
    word = entry.time | flags | (id_length | (entry.kind & 1) << 10 | code << 11) << 48
    offset = _write_integer(data, offset, 8, word)
    if has_position:
        offset = _write_varint(data, offset, entry.position - previous_position)
    if code == _FLOAT_RATING_CODE:
        offset = _write_integer(data, offset, 4, int(np.float32(entry.rating).view(np.int32)))
    if has_weight:
        offset = _write_integer(data, offset, 4, int(np.float32(entry.weight).view(np.int32)))
    if has_details:
        offset = _write_integer(data, offset, 2, entry.details_end - entry.details_start)
        offset = _copy_bytes(data, offset, details_data, entry.details_start, entry.details_end)
    return _copy_bytes(data, offset, id_data, entry.start, entry.end)
