"""Converts JSON records, Parquet files and data frames to frames of text."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
import polars as pl

from warmstart.common.errors import UserError
from warmstart.offline.input.columns import ColumnSpec
from warmstart.offline.input.layout import PandasFrame
from warmstart.offline.input.table import ROW_COLUMN, Table
from warmstart.schemas.event_type_mapping import ENTITY_FIELDS, MAX_SEARCH_DEPTH
from warmstart.schemas.inputs import get_nested_value

REMOVAL_MARKER = "NULL"  # in a patch, the cell value that removes a field
BATCH_ROWS = 500_000


def convert_records(table: Table, numbered_records: Iterable[tuple[int, Any]], column_spec: ColumnSpec) -> pl.DataFrame:
    """Convert `(row number, JSON record)` pairs to a frame of the columns that `column_spec` matches."""
    row_numbers = []
    records = []
    for row_number, record in numbered_records:
        if type(record) is not dict:
            table.record_outcome(row_number, "not a JSON object", _format_value(record))
            continue
        if column_spec.kind == "items" and record.get("op") == "patch":
            record = {name: REMOVAL_MARKER if value is None else value for name, value in record.items()}
        row_numbers.append(row_number)
        records.append(record)
    keys = dict.fromkeys(itertools.chain.from_iterable(records))
    columns = {key: [record.get(key) for record in records] for key in keys if column_spec.matches_column(key)}
    for path in (name for name in column_spec.configured_names if "." in name):
        values = [get_nested_value(record, path) for record in records]
        if any(value is not None for value in values):
            columns[path] = values
    if column_spec.kind == "ratings":
        _sample_unused_keys(table, records, [key for key in keys if key not in columns], "")
    table.columns = list(dict.fromkeys([*table.columns, *keys, *columns]))
    table.text_columns |= {name for name, values in columns.items() if _is_text(values)}
    return pl.DataFrame(
        [pl.Series(ROW_COLUMN, row_numbers, pl.Int64), *itertools.starmap(build_text_series, columns.items())]
    )


def read_lazy_frame(
    table: Table, scan: pl.LazyFrame, column_spec: ColumnSpec, uuid_columns: Collection[str] = ()
) -> Iterator[pl.DataFrame]:
    """Yield `scan` in batches of text columns. Struct fields are flattened to dotted names.

    The binary columns in `uuid_columns` become dashed UUIDs, as Avro UUIDs do in a Kafka source.
    """
    table.unit = "row"
    scan = scan.with_row_index(ROW_COLUMN, 1)
    schema = scan.collect_schema()
    leaf_columns = {}
    pending: list[tuple[str, pl.Expr, Any]] = [
        (name, pl.col(name), dtype) for name, dtype in reversed(schema.items()) if name != ROW_COLUMN
    ]
    while pending:
        name, column, dtype = pending.pop()
        if isinstance(dtype, pl.Struct):
            pending += [
                (f"{name}.{field.name}", column.struct.field(field.name), field.dtype)
                for field in reversed(dtype.fields)
            ]
        if isinstance(dtype, pl.List) and isinstance(dtype.inner, pl.Struct):
            pending += [
                (path, column.list.eval(pl.element().struct.field(field.name)), pl.List(field.dtype))
                for field in dtype.inner.fields
                if (path := f"{name}.{field.name}") in column_spec.configured_names
            ]
        if not isinstance(dtype, pl.Struct) or (name == "attributes" and column_spec.matches_column(name)):
            text = _format_uuids(column) if name in uuid_columns else _cast_to_text(column, dtype)
            leaf_columns[name] = text.alias(name)
            table.text_columns |= {name} if dtype in (pl.String, pl.Categorical, pl.Enum) else set()
    table.columns = list(leaf_columns)
    unused_columns = [
        name
        for name in leaf_columns
        if not column_spec.matches_column(name) and name.partition(".")[0] not in ENTITY_FIELDS
    ]
    for start in range(0, max(scan.select(pl.len()).collect().item(), 1), BATCH_ROWS):
        sampled_columns = [
            name for name in unused_columns if column_spec.kind == "ratings" and table.needs_value_samples(name)
        ]
        columns = (
            leaf_columns[name] for name in leaf_columns if column_spec.matches_column(name) or name in sampled_columns
        )
        frame = scan.slice(start, BATCH_ROWS).select(pl.col(ROW_COLUMN).cast(pl.Int64), *columns).collect()
        for name in sampled_columns:
            table.add_value_samples(name, frame[name].unique(maintain_order=True))
        yield frame.drop(sampled_columns)


def convert_pandas_frame(pandas_frame: PandasFrame) -> pl.DataFrame:
    """Convert `pandas_frame` to Polars. A named index becomes a column.

    Polars' own conversion rejects columns of mixed types.
    """
    if not hasattr(pandas_frame, "reset_index") or not hasattr(pandas_frame, "columns"):
        raise UserError(f"An input is a path, or a pandas or Polars frame, and not a {type(pandas_frame).__name__}.")
    frame: Any = pandas_frame
    if any(name is not None and name not in frame.columns for name in pandas_frame.index.names):
        frame = pandas_frame.reset_index()
    if frame.columns.has_duplicates:
        raise UserError(f"The frame has two columns called {frame.columns[frame.columns.duplicated()][0]!r}.")
    columns = []
    for name, column in frame.items():
        if getattr(column.dtype, "tz", None):
            column = column.dt.tz_convert(None)
        if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biufM":
            values = column.to_numpy()
            columns.append(pl.Series(str(name), values.astype("M8[us]") if values.dtype.kind == "M" else values))
        else:
            cells = column.astype(object).where(column.notna(), None).tolist()
            text_series = build_text_series(str(name), cells)
            # Only a string column is typed as text. Other columns are parsed like CSV cells.
            columns.append(text_series if _is_text(cells) else text_series.cast(pl.Binary))
    return pl.DataFrame(columns)


def _sample_unused_keys(table: Table, records: Sequence[dict[str, Any]], keys: Iterable[str], path_prefix: str) -> None:
    """Record sample values of `keys` in `table`, recursing into nested objects."""
    for key in (key for key in keys if table.needs_value_samples(path_prefix + key)):
        values = [record.get(key) for record in records]
        scalars = dict.fromkeys(value for value in values if value is not None and not isinstance(value, dict | list))
        table.add_value_samples(path_prefix + key, map(_format_value, scalars))
        nested_records = [value for value in values if type(value) is dict]
        if nested_records and key not in ENTITY_FIELDS and path_prefix.count(".") < MAX_SEARCH_DEPTH:
            _sample_unused_keys(
                table,
                nested_records,
                dict.fromkeys(itertools.chain.from_iterable(nested_records)),
                f"{path_prefix}{key}.",
            )


def _is_text(values: Iterable[Any]) -> bool:
    """Return whether the first non-null value is a string."""
    return type(next((value for value in values if value is not None), None)) is str


def build_text_series(name: str, values: Iterable[Any]) -> pl.Series:
    return pl.Series(
        name, [value if value is None or type(value) is str else _format_value(value) for value in values], pl.String
    )


def _convert_to_builtin(value: Any) -> Any:
    """Convert a value that JSON cannot encode, such as a NumPy array, to one that it can."""
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


_encode_json = msgspec.json.Encoder(enc_hook=_convert_to_builtin).encode


def _format_value(value: Any) -> str:
    text = _encode_json(value).decode()
    return msgspec.json.decode(text) if text.startswith('"') else text.removesuffix(".0")


def _cast_to_text(column: pl.Expr, dtype: Any) -> pl.Expr:
    if dtype.is_nested():
        record = pl.struct(column.alias("v")).struct.json_encode()
        return pl.when(column.is_not_null()).then(record.str.strip_prefix('{"v":').str.strip_suffix("}"))
    if dtype.is_float():
        return column.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    if dtype == pl.Binary:
        # Not elementwise: Polars would then split the batch, and its parts could get different encodings.
        return column.map_batches(_decode_binary, pl.String)
    if dtype == pl.Duration:
        return column.dt.total_seconds().cast(pl.String)
    return column.cast(pl.String) if dtype != pl.Object else column.map_elements(_format_value, pl.String)


def _format_uuids(column: pl.Expr) -> pl.Expr:
    return column.bin.encode("hex").str.replace(r"^(.{8})(.{4})(.{4})(.{4})", "${1}-${2}-${3}-${4}-")


def _decode_binary(cells: pl.Series) -> pl.Series:
    """Decode binary `cells` without a logical type as UTF-8, or else hex-encode them as a Kafka source does."""
    try:
        return cells.cast(pl.String)
    except pl.exceptions.PolarsError:
        return cells.bin.encode("hex")
