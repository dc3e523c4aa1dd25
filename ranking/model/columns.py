"""Items' labels and attributes in columnar form, as rules read them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from warmstart.common.packed_strings import PackedStrings
from warmstart.ranking.core.sparse_rows import build_indptr
from warmstart.ranking.model import parts
from warmstart.schemas.attributes import Attribute
from warmstart.schemas.events import Item
from warmstart.schemas.filters import try_parse_iso_date
from warmstart.schemas.times import parse_date

EMPTY_LIST = "empty"  # the kind of an empty list, which exists but matches nothing
_MAX_EXACT_DIGITS = 15


class ColumnKey(NamedTuple):
    field: str
    kind: str  # a `warmstart.schemas.filters.ValueKind`, or EMPTY_LIST


class Column(NamedTuple):
    """One field's values of one kind. An item has one entry per value."""

    rows: np.ndarray  # int32, ascending
    values: np.ndarray  # float64; text is encoded by `hash_texts`


EMPTY_COLUMN = Column(np.empty(0, np.int32), np.empty(0, np.float64))


def hash_texts(texts: Sequence[str]) -> np.ndarray:
    """Return 53-bit hashes of `texts`, which float64 holds exactly. Unlike a dictionary, this needs no state."""
    encoded = PackedStrings.from_list([text.encode(errors="surrogatepass") for text in texts])
    return (encoded.compute_hashes() >> np.uint64(11)).astype(np.float64)


def build_columns(items: Iterable[tuple[int, Item]]) -> dict[ColumnKey, Column]:
    """Return the columns of `items`, which are (row, item) pairs in ascending row order.

    `domain` and `is_new` have no column: they are read from the catalogue's arrays.
    """
    entries: defaultdict[tuple[str, str], tuple[list[int], list[Attribute]]] = defaultdict(lambda: ([], []))

    def add_values(row: int, field: str, kind: str, values: Sequence[Attribute]) -> None:
        if values:
            rows, column_values = entries[field, kind]
            rows += [row] * len(values)
            column_values += values

    for row, item in items:
        labels = {"authors": item.authors, "categories": item.categories}
        for field, texts in (labels | {"language": (item.language,), "type": (item.type,)}).items():
            add_values(row, field, "text", list(dict.fromkeys(text.casefold() for text in texts if text)))
        if item.published_at:
            add_values(row, "published_at", "date", [parse_date(item.published_at)])
        for field, value in item.get_rule_attributes().items():
            for kind, values in _group_by_kind(value).items():
                add_values(row, field, kind, values)
    return {
        ColumnKey(field, kind): Column(np.array(rows, np.int32), _encode_values(kind, values))
        for (field, kind), (rows, values) in entries.items()
    }


def pack_columns(items: Sequence[Item]) -> parts.ItemColumns:
    """Return the columns of `items`, concatenated for storage in a model."""
    columns = build_columns(enumerate(items))
    all_columns = [EMPTY_COLUMN, *columns.values()]
    return parts.ItemColumns(
        keys=[list(key) for key in columns],
        indptr=build_indptr([len(column.rows) for column in columns.values()]),
        rows=np.concatenate([column.rows for column in all_columns]),
        values=np.concatenate([column.values for column in all_columns]),
    )


def unpack_columns(packed: parts.ItemColumns) -> dict[ColumnKey, Column]:
    spans = map(slice, packed.indptr, packed.indptr[1:])
    return {
        ColumnKey(*key): Column(packed.rows[span], packed.values[span])
        for key, span in zip(packed.keys, spans, strict=True)
    }


def _group_by_kind(value: Attribute) -> dict[str, Sequence[Attribute]]:
    if isinstance(value, bool):
        return {"flag": [value]}
    if isinstance(value, str):
        return {"text": [value], "date": [] if (time := try_parse_iso_date(value)) is None else [time]}
    if not isinstance(value, tuple):
        return {"number": [value]}
    # A list holds only strings, so sizes that were sent as [41, 42] must match both 42 and "42".
    numbers = [float(text) for text in value if text.isascii() and text.isdigit() and len(text) <= _MAX_EXACT_DIGITS]
    dates = [time for time in map(try_parse_iso_date, value) if time is not None]
    return {"text": value, "number": numbers, "date": dates} if value else {EMPTY_LIST: [0]}


def _encode_values(kind: str, values: list) -> np.ndarray:
    return hash_texts(values) if kind == "text" else np.array(values, np.float64)
