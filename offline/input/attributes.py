"""Reads attributes from the configured columns and from a column of JSON objects."""

from typing import Any

import msgspec

from warmstart.common.errors import BadEvent
from warmstart.offline.input.cells import (
    NUMBER_PATTERN,
    clear_null_markers,
    parse_flags,
    parse_numbers,
    read_labels,
    replace_null_markers,
)
from warmstart.offline.input.columns import ATTRIBUTE_PREFIX
from warmstart.offline.input.layout import InputLayout
from warmstart.offline.input.records import REMOVAL_MARKER
from warmstart.offline.input.table import DROPPED, ROW_COLUMN, Table
from warmstart.schemas.attributes import ITEM_FIELDS, RawAttribute, parse_attribute_changes
from warmstart.schemas.inputs import AttributeType

_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


def read_attributes(table: Table, layout: InputLayout) -> list[dict[str, RawAttribute]]:
    """Return the attributes of each row. A value of None means that a patch removes the attribute."""
    reserved_names = ITEM_FIELDS if layout.kind == "items" else ()
    row_numbers = table.frame[ROW_COLUMN].to_list()
    row_attributes: list[dict[str, RawAttribute]] = [{} for _ in row_numbers]

    def add_attribute(index: int, name: str, value: Any) -> None:
        try:
            parse_attribute_changes({name: msgspec.convert(value, RawAttribute)}, reserved_names)
            row_attributes[index][name] = value
        except (BadEvent, msgspec.ValidationError):
            cause = "an attribute is not a short text, number, flag or list of texts, or its name is not allowed"
            table.record_outcome(row_numbers[index], cause, name, DROPPED)

    json_cells = replace_null_markers(table.frame["attributes"]) if table.has_column("attributes") else ()
    for index, cell in enumerate(json_cells):
        try:
            decoded = _decode_object(cell) if cell else {}
        except (msgspec.DecodeError, RecursionError):
            table.record_outcome(row_numbers[index], "attributes is not a JSON object", cell, DROPPED)
            continue
        for name, value in decoded.items():
            add_attribute(index, name, value)
    for name, column in layout.events.get_attribute_columns().items():
        if table.has_column(ATTRIBUTE_PREFIX + name):
            is_removed = (table.frame[ATTRIBUTE_PREFIX + name] == REMOVAL_MARKER).to_list()
            for index, value in enumerate(_parse_attribute_column(table, name, column.type, layout)):
                if is_removed[index] or value is not None:
                    add_attribute(index, name, None if is_removed[index] else value)
    return row_attributes


def _parse_attribute_column(
    table: Table, name: str, attribute_type: AttributeType | None, layout: InputLayout
) -> list[Any]:
    """Return the values of attribute `name`, parsed as `attribute_type` or else as the inferred type."""
    column = ATTRIBUTE_PREFIX + name
    attribute_type = attribute_type or _infer_attribute_type(table, column)
    if attribute_type == "list":
        labels = read_labels(table, f"the entries of {name}", column, layout.files.list_separator)
        return [list(row_labels) or None for row_labels in labels]
    if attribute_type == "text":  # "NA" may be a region code, so it is not treated as null
        return table.frame[column].replace(["", "\\N"], [None, None]).to_list()
    clear_null_markers(table, column)
    values = parse_numbers(table, column) if attribute_type == "number" else parse_flags(table.frame[column])
    table.set_parsed_column(
        column, values, f"{name} is not a {attribute_type}; set its `type` to text if the value is correct"
    )
    return values.to_list()


def _infer_attribute_type(table: Table, column: str) -> AttributeType:
    """Infer the type of `column` from its cells, unless the file format declares it to be text."""
    cells = replace_null_markers(table.frame[column]).drop_nulls()
    if table.source_columns[column] in table.text_columns:
        return "text"
    if cells.str.contains(r"(?s)^\[.*\]$|^\{[^:]*\}$|\|").any():
        return "list"
    if cells.str.contains(NUMBER_PATTERN).sum() > len(cells) / 2 and not cells.str.contains(r"^0\d|^\d{16}").any():
        return "number"
    distinct_values = set(cells.str.to_lowercase().unique().head(3))
    return "flag" if distinct_values <= {"true", "false"} or distinct_values in ({"t", "f"}, {"yes", "no"}) else "text"
