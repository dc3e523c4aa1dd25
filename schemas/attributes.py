"""Validation and normalisation of attributes, such as an item's price or a user's region."""

import math
import unicodedata
from collections.abc import Mapping

from warmstart.common.errors import BadEvent
from warmstart.schemas import limits

Attribute = str | float | bool | tuple[str, ...]
RawAttribute = str | int | float | bool | list[str | int] | None  # as in an event, where null means absent

# Filters can read these item fields as well as attributes, so they are reserved attribute names.
ITEM_FIELDS = ("domain", "categories", "authors", "language", "type", "published_at", "is_new")
# Rules read these item fields as if they were attributes. Their names are not reserved.
ATTRIBUTE_LIKE_FIELDS = ("parent", "group_id", "expires_at")

_MAX_EXACT_INTEGER = 2**53


def parse_attributes(
    raw_attributes: Mapping[str, RawAttribute] | None, reserved_names: tuple[str, ...] = ()
) -> dict[str, Attribute]:
    """Return `raw_attributes` normalised, sorted by name and without null values."""
    return {
        name: value
        for name, value in parse_attribute_changes(raw_attributes, reserved_names).items()
        if value is not None
    }


def parse_attribute_changes(
    raw_attributes: Mapping[str, RawAttribute] | None, reserved_names: tuple[str, ...] = ()
) -> dict[str, Attribute | None]:
    """Return `raw_attributes` normalised and sorted by name. A None value marks an attribute to remove."""
    if not raw_attributes:
        return {}
    if len(raw_attributes) > limits.MAX_ATTRIBUTES:
        raise BadEvent(f"there are more than {limits.MAX_ATTRIBUTES} attributes")
    return {
        parse_attribute_name(name, reserved_names): _parse_value(name, raw_attributes[name])
        for name in sorted(raw_attributes)
    }


def parse_attribute_name(name: str, reserved_names: tuple[str, ...] = ()) -> str:
    """Return `name`. Raise BadEvent if it is malformed or in `reserved_names`."""
    if not 0 < len(name) <= limits.MAX_ATTRIBUTE_NAME_LENGTH or name.startswith("$"):
        raise BadEvent(
            f"attribute name {name[:80]!r} is not 1 to {limits.MAX_ATTRIBUTE_NAME_LENGTH} characters, or starts with $"
        )
    if name in reserved_names:
        raise BadEvent(f"attribute name {name!r} is taken by the item's own field; use another")
    return name


def _parse_value(name: str, value: RawAttribute) -> Attribute | None:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return _parse_string(name, value)
    if isinstance(value, int | float):
        if abs(value) > _MAX_EXACT_INTEGER or not math.isfinite(value):
            raise BadEvent(f"attribute {name!r} is not a number within ±2^53; send a long id as a string")
        return float(value)
    if len(value) > limits.MAX_LABELS:
        raise BadEvent(f"attribute {name!r} has more than {limits.MAX_LABELS} entries")
    return tuple(dict.fromkeys(_parse_string(name, str(member)) for member in value))


def _parse_string(name: str, value: str) -> str:
    if len(value) > limits.MAX_ATTRIBUTE_TEXT_LENGTH:
        raise BadEvent(f"attribute {name!r} has a string of more than {limits.MAX_ATTRIBUTE_TEXT_LENGTH} characters")
    return unicodedata.normalize("NFC", value)
