"""Encodes ranked rows as the JSON of `StoredList`, without creating a Python object for each id."""

from collections.abc import Container, Sequence
from itertools import compress

import msgspec
import numpy as np

from warmstart.common.kernels import kernel
from warmstart.common.packed_strings import PackedStrings
from warmstart.schemas.lists import StoredList

decode_list = msgspec.json.Decoder(StoredList).decode

_FIELD_PREFIXES = (b'{"items":[', b'],"scores":[', b'],"new":[')
_HEX_DIGITS = np.frombuffer(bytearray(b"0123456789abcdef"), np.uint8)
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_ASCII_ZERO = ord("0")
_MAX_IDS_FOR_SEARCH = 8  # up to this many ids, a substring search per id is faster than splitting the value
_MAX_SCORE_BYTES = 42  # the length of the largest float32 without an exponent


def encode_lists(ids: PackedStrings, lists: Sequence[np.ndarray], model_version: str, now_ms: int) -> list[bytes]:
    """Return one JSON value per list, in row-major order.

    `lists` is (items, scores, new), each of shape (..., size). Rows index `ids`, and -1 ends a list.
    """
    items, scores, new = (np.ascontiguousarray(array).reshape(-1, array.shape[-1]) for array in lists)
    fragments = PackedStrings.from_list(
        [*_FIELD_PREFIXES, b'],"model":"%s","updated_at":%d}' % (model_version.encode(), now_ms)]
    )
    return PackedStrings(*_encode_rows(*ids, items, scores, new, *fragments)).to_list()


def append_variants(values: Sequence[bytes], variant_names: Sequence[str], variant_indices: np.ndarray) -> list[bytes]:
    """Return `values` with the field `variant` of value n set to `variant_names[variant_indices[n]]`."""
    suffixes = [b',"variant":%s}' % msgspec.json.encode(name) for name in variant_names]
    return [
        value[:-1] + suffixes[variant_index]
        for value, variant_index in zip(values, variant_indices.tolist(), strict=True)
    ]


def append_id_lists(values: Sequence[bytes], field: str, ids: PackedStrings, rows: np.ndarray) -> list[bytes]:
    """Return `values` with `field` of value n set to the ids of `rows[n]`."""
    fragments = PackedStrings.from_list([b',"%s":[' % field.encode(), b"", b"", b"]}"])
    count = len(rows)
    suffixes = _encode_rows(*ids, rows, np.empty((count, 0), np.float32), np.empty((count, 0), np.int32), *fragments)
    return [value[:-1] + suffix for value, suffix in zip(values, PackedStrings(*suffixes).to_list(), strict=True)]


@kernel()
def compute_list_digests(hashes: np.ndarray, items: np.ndarray, new: np.ndarray, salts: np.ndarray) -> np.ndarray:
    """Return a uint32 digest per user of the ids in `items` and `new`, each of shape (users, lists, size).

    `hashes` holds the id hash of each row, and `salts` one seed per list.
    """
    digests = np.zeros(len(items), np.uint32)
    for user in range(len(items)):
        total = np.uint64(0)
        for list_index in range(len(salts)):
            digest = salts[list_index]
            for rows in (items, new):
                for row in rows[user, list_index]:
                    digest = (digest ^ (hashes[row] if row >= 0 else np.uint64(1))) * _HASH_MULTIPLIER
                    digest ^= digest >> np.uint64(29)
            total += digest
        digests[user] = total >> np.uint64(32)
    return digests


def encode_quoted_ids(ids: PackedStrings, rows: Sequence[int]) -> list[bytes]:
    """Return the ids of `rows` as JSON strings, byte for byte as `encode_lists` writes them."""
    items = np.array(rows, np.int32)[:, None]
    values = encode_lists(ids, [items, np.zeros(items.shape, np.float32), np.full_like(items, -1)], "", 0)
    return [value[len(_FIELD_PREFIXES[0]) : value.rindex(_FIELD_PREFIXES[1])] for value in values]


def find_values_containing(values: Sequence[bytes | None], quoted_ids: Sequence[bytes]) -> list[int]:
    """Return the indices of the `values` that contain any of `quoted_ids`. An index may repeat."""
    if len(quoted_ids) <= _MAX_IDS_FOR_SEARCH:
        return [n for quoted_id in quoted_ids for n, value in enumerate(values) if value and quoted_id in value]
    unquoted_ids = {quoted_id[1:-1] for quoted_id in quoted_ids}  # a quote within an id is written as \u0022
    return [n for n, value in enumerate(values) if value and not unquoted_ids.isdisjoint(value.split(b'"'))]


def remove_ids(value: bytes, quoted_ids: Container[bytes]) -> bytes:
    """Remove `quoted_ids` from an item's `value`. Other ids keep their bytes, for `find_values_containing`."""
    fields = msgspec.json.decode(value, type=dict[str, msgspec.Raw])
    names = [name for name in ("items", "scores", "new", "next", "bought_together") if name in fields]
    lists = {name: msgspec.json.decode(fields[name], type=list[msgspec.Raw]) for name in names}
    keep_masks = {name: [bytes(entry) not in quoted_ids for entry in entries] for name, entries in lists.items()}
    filtered_lists = {
        name: list(compress(entries, keep_masks["items" if name == "scores" else name]))
        for name, entries in lists.items()
    }
    return msgspec.json.encode(fields | filtered_lists)


@kernel(inline="always")
def _write_byte(output: np.ndarray, offset: int, byte: int | np.integer) -> int:
    output[np.uint64(offset)] = byte  # an unsigned index avoids numba's check for a negative index
    return offset + 1


@kernel(inline="always")
def _write_score(output: np.ndarray, offset: int, score: float) -> int:
    """Write `score` with three significant digits, so that 30 short ids fit a 512-byte Redis allocation."""
    magnitude = min(abs(float(score)), 1e38)
    exponent = 0
    if not magnitude > 1e-9:
        return _write_byte(output, offset, _ASCII_ZERO)
    if score < 0:
        offset = _write_byte(output, offset, ord("-"))
    while magnitude < 99.95:
        magnitude *= 10
        exponent -= 1
    while magnitude >= 999.5:
        magnitude /= 10
        exponent += 1
    digits = np.uint32(magnitude + 0.5)
    if exponent <= -3:
        offset = _write_byte(output, _write_byte(output, offset, _ASCII_ZERO), ord("."))
        for _ in range(-3 - exponent):
            offset = _write_byte(output, offset, _ASCII_ZERO)
    offset = _write_byte(output, offset, _ASCII_ZERO + digits // np.uint32(100))
    if exponent == -2:
        offset = _write_byte(output, offset, ord("."))
    offset = _write_byte(output, offset, _ASCII_ZERO + digits // np.uint32(10) % np.uint32(10))
    if exponent == -1:
        offset = _write_byte(output, offset, ord("."))
    offset = _write_byte(output, offset, _ASCII_ZERO + digits % np.uint32(10))
    for _ in range(exponent):
        offset = _write_byte(output, offset, _ASCII_ZERO)
    return offset


@kernel(inline="always")
def _write_id(output: np.ndarray, offset: int, ids: np.ndarray, start: int, end: int) -> int:
    offset = _write_byte(output, offset, ord('"'))
    for n in range(start, end):
        byte = ids[np.uint64(n)]
        if byte < 32 or byte == ord('"') or byte == ord("\\"):
            offset = _write_byte(output, _write_byte(output, offset, ord("\\")), ord("u"))
            offset = _write_byte(
                output,
                _write_byte(output, _write_byte(output, offset, _ASCII_ZERO), _ASCII_ZERO),
                _HEX_DIGITS[byte >> 4],
            )
            byte = _HEX_DIGITS[byte & 15]
        offset = _write_byte(output, offset, byte)
    return _write_byte(output, offset, ord('"'))


@kernel()
def _encode_rows(
    ids: np.ndarray,
    id_indptr: np.ndarray,
    items: np.ndarray,
    scores: np.ndarray,
    new: np.ndarray,
    fragments: np.ndarray,
    fragment_indptr: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the packed values: four `fragments`, with each list's items, scores and new ids between them."""
    capacity = len(items) * len(fragments) + scores.size * _MAX_SCORE_BYTES
    for rows in (items, new):
        for row in rows.ravel():
            if row >= 0:  # unused pages cost no memory, and reading a byte prefetches the id into the cache
                capacity += 6 * (id_indptr[row + 1] - id_indptr[row]) + 3 + (ids[id_indptr[row]] & 1)
    output = np.empty(capacity, np.uint8)
    indptr = np.zeros(len(items) + 1, np.int64)
    offset = 0
    widths = (items.shape[1], scores.shape[1], new.shape[1], 0)
    for list_index in range(len(items)):
        for part in range(4):
            for n in range(fragment_indptr[part], fragment_indptr[part + 1]):
                offset = _write_byte(output, offset, fragments[n])
            source_rows = new if part == 2 else items
            for position in range(widths[part]):
                row = source_rows[list_index, position]
                if row < 0:
                    break
                if position:
                    offset = _write_byte(output, offset, ord(","))
                if part == 1:
                    offset = _write_score(output, offset, scores[list_index, position])
                else:
                    offset = _write_id(output, offset, ids, id_indptr[row], id_indptr[row + 1])
        indptr[list_index + 1] = offset
    return output, indptr
