"""Reads the lines of an order from a list of ids or of objects, for source topics and input files alike."""

from collections.abc import Mapping, Sequence
from typing import Any

from warmstart.common.errors import BadEvent
from warmstart.schemas import limits
from warmstart.schemas.inputs import get_nested_value

# The usual names of a line's fields, such as those in Segment's `products` and GA4's `items`.
LINE_FIELD_NAMES = {
    "item_id": ("item_id", "product_id", "sku"),
    "weight": ("quantity", "weight"),
    "value": ("value", "item_revenue"),
    "price": ("price",),
}
PathsByField = Mapping[str, Sequence[str]]


def extract_order_lines(event: dict[str, Any], paths_by_field: PathsByField) -> list[dict[str, Any]] | None:
    """Remove the lines from `event` and return them, or return None if the event is about one item.

    A field whose path leads through the list has one value for each line. Raises BadEvent.
    """
    entries = event.pop("items", None)
    item_id = event.get("item_id")
    if isinstance(item_id, list):
        entries = item_id
    elif item_id not in (None, "") or not isinstance(entries, list):
        return None
    event.pop("item_id", None)
    if not 1 <= len(entries) <= limits.MAX_ORDER_LINES:
        raise BadEvent(f"an order must list 1 to {limits.MAX_ORDER_LINES:,} items")
    lines = [read_line(entry, paths_by_field) for entry in entries]
    for field in LINE_FIELD_NAMES:
        if isinstance(event.get(field), list):
            if len(values := event.pop(field)) != len(lines):
                raise BadEvent(f"{field} does not have one value for each item")
            for line, value in zip(lines, values, strict=True):
                line[field] = value
    return lines


def read_line(entry: Any, paths_by_field: PathsByField) -> dict[str, Any]:
    """Return the fields of `entry`: an id, or an object that has them at their mapped paths or usual names."""
    if not isinstance(entry, dict):
        return {"item_id": entry}
    line = {}
    for field, usual_names in LINE_FIELD_NAMES.items():
        if paths := paths_by_field.get(field, [field]):
            # `weight` is also a product's mass, so a field's own name does not go before the usual names.
            names = [*(path for path in paths if path != field), *usual_names]
            values = (get_nested_value(entry, name) for name in names)
            if (value := next((value for value in values if value is not None), None)) is not None:
                line[field] = value
    return line
