"""Converts the values of a source's record to the types of Warmstart's events."""

from collections.abc import Iterator
from datetime import date
from decimal import Decimal
from typing import Any

from warmstart.common.errors import BadEvent
from warmstart.schemas.event_type_mapping import AVAILABILITY_VALUES, FLAG_VALUES
from warmstart.schemas.inputs import AttributeType
from warmstart.schemas.times import could_be_future, parse_date
from warmstart.worker.sources import debezium


def normalise_item_event(event: dict[str, Any]) -> None:
    """Convert database-style flags and dates in `event`, in place.

    An event with a placeholder for an unchanged column loses that field and becomes a patch.
    """
    for container, name in debezium.find_placeholders(event):
        del container[name]
        event["op"] = "patch"
    for field, flags in (("available", AVAILABILITY_VALUES), ("new", FLAG_VALUES)):
        if event.get(field) is not None:
            event[field] = flags.get(str(event[field]).strip().lower(), event[field])
    if isinstance(published_at := event.get("published_at"), str | int | float):
        try:
            parse_date(published_at)
        except BadEvent as error:
            if could_be_future(str(published_at)):
                is_day_count = isinstance(published_at, int) and abs(published_at) < 10**5
                raise BadEvent(
                    f"{error}; for Debezium, set format = 'debezium'" if is_day_count else str(error)
                ) from None
            event["published_at"] = None
        else:
            event["published_at"] = published_at or None


def to_json_value(value: Any) -> Any:
    """Convert Avro logical types, and structs that represent decimals or dates, to numbers and strings."""
    if isinstance(value, dict):
        if value.keys() - {"precision"} == {"scale", "value"} and isinstance(value["value"], bytes | str):
            value = debezium.decode_decimal(value["value"], value["scale"])
        elif value.keys() == {"year", "month", "day"}:  # google.type.Date, in which 0 means unspecified
            return "{:0>4}-{:0>2}-{:0>2}".format(*(str(value[part] or 1) for part in ("year", "month", "day")))
    if isinstance(value, Decimal):
        return int(value) if value.adjusted() < 100 and value == value.to_integral_value() else float(value)
    return value.isoformat() if isinstance(value, date) else value


def convert_attribute(name: str, value: Any, attribute_type: AttributeType | None) -> Any:
    if value is None or debezium.is_unchanged_placeholder(value):
        return value
    if attribute_type == "list" or (attribute_type is None and isinstance(value, list)):
        return [str(label) for label in flatten_values(value)]
    if attribute_type == "number":
        converted: Any = parse_number(value)
    elif attribute_type == "flag":
        converted = FLAG_VALUES.get(str(value).strip().lower())
    else:
        converted = str(value) if attribute_type == "text" and not isinstance(value, dict | list) else value
    if converted is None and value != "":
        raise BadEvent(f"attribute {name!r} is {str(value)[:40]!r}, which is not a {attribute_type}")
    return converted


def convert_price_to_value(line: dict[str, Any]) -> None:
    """Replace the unit `price` of `line` with `value` = price * weight, unless it has a value."""
    price = line.pop("price", None)
    if price in (None, "") or line.get("value") is not None:
        return
    if (unit_price := parse_number(price)) is None:
        raise BadEvent(f"price {str(price)[:40]!r} is not a number")
    line["value"] = unit_price * (parse_number(line.get("weight")) or 1)


def parse_number(value: Any) -> float | None:
    try:
        return float(value)
    except (ValueError, TypeError, OverflowError):
        return None


def flatten_values(value: Any) -> Iterator[Any]:
    """Yield the non-null leaves of nested lists, in order."""
    pending = [value]
    while pending:
        if isinstance(entry := pending.pop(), list):
            pending += reversed(entry)
        elif entry is not None:
            yield entry
