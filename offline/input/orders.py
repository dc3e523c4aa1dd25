"""Expands a row that lists several items into one row for each line of the order."""

import ast
import hashlib
from typing import Any

import msgspec
import polars as pl

from warmstart.common.errors import BadEvent
from warmstart.offline.input.cells import LIST_PATTERN, parse_numbers
from warmstart.offline.input.layout import InputLayout
from warmstart.offline.input.records import build_text_series
from warmstart.offline.input.table import ROW_COLUMN, Table
from warmstart.schemas import limits
from warmstart.schemas.inputs import list_mapped_names
from warmstart.schemas.order_lines import LINE_FIELD_NAMES, extract_order_lines

_ORDER_VALUE_COLUMN = "@order value"


def expand_order_lines(table: Table, layout: InputLayout) -> None:
    """Replace each row whose `item_id` or `items` is a list with a row for each entry. All values remain text."""
    if not table.has_column("item_id"):
        table.set_columns(item_id=pl.lit(None, pl.String))
    ids = pl.coalesce(pl.col("item_id").replace("", None), "items") if table.has_column("items") else pl.col("item_id")
    if not table.frame.select(ids.str.starts_with("[").any()).item():
        return
    is_order = ids.str.contains(LIST_PATTERN).fill_null(False)
    if table.has_column("items"):
        is_order |= ids.str.starts_with("[").fill_null(False) & ids.eq_missing(pl.col("items"))
    if table.source_columns.get("item_id") not in table.text_columns:
        is_order |= ids.str.contains(r"^\[\d+\]$").fill_null(False)
    orders = table.frame.filter(is_order)
    if lines := _read_lines(table, orders, layout):
        used_names = {name for line in lines for name, value in line.items() if value is not None}
        names = sorted(used_names - {ROW_COLUMN})
        line_frame = pl.DataFrame(
            [
                pl.Series(ROW_COLUMN, [line[ROW_COLUMN] for line in lines], pl.Int64),
                *(build_text_series(name, [line.get(name) for line in lines]) for name in names),
            ]
        )
        expanded = line_frame.join(
            orders.drop(*names, *LINE_FIELD_NAMES, strict=False), ROW_COLUMN, maintain_order="left"
        )
    else:
        expanded = orders.clear()
    table.frame = pl.concat([table.frame.filter(~is_order), expanded], how="diagonal").sort(
        ROW_COLUMN, maintain_order=True
    )
    table.add_note("a row that lists several items is read as one row for each")


def read_values(table: Table, layout: InputLayout) -> None:
    """Set `value` to the row's own, else `price` * `weight`, else an equal share of what is left of its order's."""
    names = [name for name in ("value", "price", _ORDER_VALUE_COLUMN) if table.has_column(name)]
    if not names:
        return
    for name in names:
        table.set_parsed_column(name, parse_numbers(table, name), f"{name.lstrip('@')} is not a number")
    value = pl.col("value") if "value" in names else pl.lit(None, pl.Float64)
    if "price" in names:
        value = value.fill_null(pl.col("price") * (pl.col("weight").fill_null(1) if table.has_column("weight") else 1))
    table.set_columns(value=value)
    if _ORDER_VALUE_COLUMN in names:
        remainder = (pl.col(_ORDER_VALUE_COLUMN) - pl.col("value").sum().over(ROW_COLUMN)).clip(0)
        table.set_columns(value=pl.col("value").fill_null(remainder / pl.col("value").null_count().over(ROW_COLUMN)))
    if not layout.declared_types:  # a worker would take a view's `value` for a rating, unless it is an order's
        is_order = pl.col("order_id").is_not_null() if table.has_column("order_id") else pl.lit(False)
        table.set_columns(value=pl.when(is_order).then("value"))


def _read_lines(table: Table, orders: pl.DataFrame, layout: InputLayout) -> list[dict[str, Any]]:
    """Return the lines of all `orders`, with their row numbers. An invalid order is recorded as skipped."""
    paths_by_field = {field: list_mapped_names(names) for field, names in layout.columns.items()}
    list_columns = [name for name in ("items", *LINE_FIELD_NAMES) if name in orders.columns]
    order_columns = [name for name in ("user_id", "timestamp", "order_id") if name in orders.columns]
    all_lines = []
    for row in orders.select(ROW_COLUMN, *order_columns, *list_columns).iter_rows(named=True):
        event = {name: _parse_list(row[name]) for name in list_columns}
        try:
            if not (lines := extract_order_lines(event, paths_by_field)):
                raise BadEvent("the items are not a list")
        except BadEvent as error:
            table.record_outcome(row[ROW_COLUMN], str(error), row["item_id"] or row.get("items"))
            continue
        order_fields = {
            ROW_COLUMN: row[ROW_COLUMN],
            "order_id": row.get("order_id") or _derive_order_id(row),
            _ORDER_VALUE_COLUMN: event.get("value"),
        }
        all_lines += [{**line, **order_fields, "weight": _get_weight(line, event)} for line in lines]
    return all_lines


def _get_weight(line: dict[str, Any], order: dict[str, Any]) -> Any:
    return order.get("weight") if line.get("weight") is None else line["weight"]


def _parse_list(cell: str | None) -> Any:
    """Return `cell` as a list if it is one in JSON or as pandas writes it, and otherwise unchanged."""
    if not cell or not cell.startswith("[") or len(cell) > limits.MAX_EVENT_BYTES:
        return cell
    try:
        return ast.literal_eval(cell) if cell.startswith(("['", "[{'")) else msgspec.json.decode(cell)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError, msgspec.DecodeError):
        return cell


def _derive_order_id(row: dict[str, Any]) -> str:
    """Return an id that keeps the lines of `row` together, and is the same whenever the file is read."""
    parts = [value for name, value in row.items() if name != ROW_COLUMN or not row.get("timestamp")]
    return hashlib.blake2b(msgspec.json.encode(parts), digest_size=8).hexdigest()
