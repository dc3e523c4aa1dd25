"""Reads an input into a table whose columns are named after Warmstart's fields."""

from collections.abc import Callable, Iterator
from functools import partial

import polars as pl

from warmstart.offline.input import videolectures
from warmstart.offline.input.column_validation import is_valid_column
from warmstart.offline.input.columns import MULTI_COLUMN_FIELDS, REQUIRED_FIELDS, ColumnSpec, get_display_name
from warmstart.offline.input.formats import read_batches
from warmstart.offline.input.layout import Input, InputLayout, get_input_path
from warmstart.offline.input.table import ROW_COLUMN, Table, quote_value
from warmstart.schemas.inputs import FIELDS, EventTypes

EXTRA_PREFIX = "@kept "  # prefix of a column that maps to no field, but that `is_extra_column` selected


def read_fields(source: Input, layout: InputLayout, is_extra_column: Callable[[str], bool] = lambda _: False) -> Table:
    """Read all of `source` into one table."""
    frames = []
    for table in read_field_batches(source, layout, is_extra_column):
        frames.append(table.frame)
    table.frame = pl.concat(frames, how="diagonal")
    return table


def read_field_batches(
    source: Input, layout: InputLayout, is_extra_column: Callable[[str], bool] = lambda _: False
) -> Iterator[Table]:
    """Yield the same table once per batch, with that batch as its frame. Yields at least once."""
    path = get_input_path(source)
    if path and videolectures.is_dataset_directory(path):
        table = videolectures.read_table(path, layout.kind, layout.files.encoding)
        select_field_columns(table, ColumnSpec(layout._replace(columns={}, events=EventTypes())))
        yield table
        return
    table = Table(str(path or f"the frame of {layout.kind}"))
    column_spec = ColumnSpec(layout, is_extra_column)
    for frame in read_batches(table, source, column_spec, layout):
        table.frame = frame
        if column_spec.get_missing_columns(table.columns) and _has_native_columns(table, layout.kind):
            table.add_note("the columns have Warmstart's own names, so those in the settings are not used")
            column_spec = ColumnSpec(layout._replace(columns={}, events=EventTypes()), is_extra_column)
        select_field_columns(table, column_spec)
        yield table


def select_field_columns(table: Table, column_spec: ColumnSpec) -> None:
    """Rename the columns of `table` to their fields, and drop the others. All values remain text.

    The columns of a multi-column field are numbered: `categories 0`, `categories 1` and so on.
    """
    if not table.columns and table.frame.is_empty():
        table.frame = table.frame.with_columns(
            pl.Series(name, [], pl.String) for name in REQUIRED_FIELDS[column_spec.kind]
        )
        return
    table.set_columns(
        **{
            name: pl.lit(None, pl.String)
            for name in table.columns
            if column_spec.matches_column(name) and not table.has_column(name)
        }
    )
    field_columns = column_spec.map_fields_to_columns(table.columns, table.file_name, partial(is_valid_column, table))
    table.source_columns = {
        f"{field} {index}" if field in MULTI_COLUMN_FIELDS else field: column
        for field, columns in field_columns.items()
        for index, column in enumerate(columns)
    }
    ignored_columns = [column for column in table.columns if column not in table.source_columns.values()]
    for column in filter(table.has_column, ignored_columns):
        if table.needs_value_samples(column):
            table.add_value_samples(column, table.frame[column].unique(maintain_order=True))
        if column_spec.is_extra_column(column):
            table.source_columns[EXTRA_PREFIX + column] = column
    if (price_column := table.source_columns.get("price")) and column_spec.is_extra_column(price_column):
        table.source_columns[EXTRA_PREFIX + price_column] = price_column
    table.frame = table.frame.select(
        ROW_COLUMN, *(table.frame[column].alias(name) for name, column in table.source_columns.items())
    )
    mapping_descriptions = (
        field if columns == [field] else f"{' and '.join(map(quote_value, columns))} as {get_display_name(field)}"
        for field, columns in field_columns.items()
    )
    lines = [f"took {', '.join(mapping_descriptions)}"]
    if ignored_columns:
        lines.append(
            f"ignored {', '.join(map(quote_value, ignored_columns[:20]))}{', ...' if ignored_columns[20:] else ''}"
        )
    table.notes = [*lines, *(line for line in table.notes if not line.startswith(("took ", "ignored ")))]


def get_numbered_columns(table: Table, field: str) -> list[str]:
    """Return the names of the columns of the multi-column `field`."""
    return [column for column in table.frame.columns if column.startswith(f"{field} ")]


def _has_native_columns(table: Table, kind: str) -> bool:
    """Return whether `table` is JSON with only Warmstart's field names, such as a copy of an export."""
    return (
        table.unit != "row"
        and bool(table.text_columns)
        and {*REQUIRED_FIELDS[kind]} <= {*table.columns} <= {*FIELDS[kind]}
    )
