"""Parses filters in MongoDB's query syntax into a tree of conditions. A filter is never executed as code."""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from warmstart.common.errors import BadEvent
from warmstart.common.suggestions import format_suggestion
from warmstart.schemas import limits
from warmstart.schemas.times import DAY_MS, HOUR_MS, MINUTE_MS, parse_date

# Limits per filter.
MAX_DEPTH = 8
MAX_CONDITIONS = 64
MAX_VALUES = 1000

ValueKind = Literal["text", "number", "flag", "date", "now"]
ORDERING_OPERATORS = ("$lt", "$lte", "$gt", "$gte")
LABEL_FIELDS = ("domain", "categories", "authors", "language", "type")  # text fields, matched case-insensitively

_LOGICAL_OPERATORS = ("$and", "$or", "$not")
_OPERATORS = ("$eq", "$ne", *ORDERING_OPERATORS, "$in", "$nin", "$exists", "$not", "$user", "$item")
_ISO_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_OFFSET_PATTERN = re.compile(r"([+-]?[0-9]{1,7}(?:\.[0-9]{1,6})?)([smhdw])|[+-]?0?")
_OFFSET_UNITS_MS = {"s": 1000, "m": MINUTE_MS, "h": HOUR_MS, "d": DAY_MS, "w": 7 * DAY_MS}
_NOW_USAGE = '$now goes under $lt, $lte, $gt or $gte of a date, as in {"published_at": {"$gte": {"$now": "-7d"}}}.'


class BadRule(ValueError):
    """An invalid filter. The message consists of complete sentences."""


class FilterValue(NamedTuple):
    kind: ValueKind
    value: str | float  # a flag is 0 or 1, a date is in epoch milliseconds, and "now" is an offset in milliseconds


class Condition(Struct, frozen=True):
    field: str
    operator: str  # $in, $exists, or one of ORDERING_OPERATORS
    values: tuple[FilterValue, ...] = ()

    @property
    def clock_offset_ms(self) -> int | None:
        """The offset of the bound from `$now`, or None if the condition does not depend on the clock."""
        return int(self.values[0].value) if self.values and self.values[0].kind == "now" else None

    def bind_time(self, now_ms: int) -> "Condition":
        """Return the condition with `$now` replaced by `now_ms`, rounded down to a minute."""
        if (offset_ms := self.clock_offset_ms) is None:
            return self
        return Condition(self.field, self.operator, (FilterValue("date", now_ms - now_ms % MINUTE_MS + offset_ms),))


class UserCondition(Struct, frozen=True):
    """A condition that compares `field` with the value of `attribute` in the user's profile."""

    field: str
    operator: str  # $in, or one of ORDERING_OPERATORS
    attribute: str


class ItemCondition(Struct, frozen=True):
    """A condition that compares `field` with the value of `attribute` of the item whose lists are ranked."""

    field: str
    operator: str  # $in, or one of ORDERING_OPERATORS
    attribute: str


class AllOf(Struct, frozen=True):
    parts: tuple["Filter", ...]


class AnyOf(Struct, frozen=True):
    parts: tuple["Filter", ...]


class Not(Struct, frozen=True):
    part: "Filter"


Leaf = Condition | UserCondition | ItemCondition
Filter = Leaf | AllOf | AnyOf | Not
MATCH_ALL = AllOf(())
MATCH_NONE = AnyOf(())


def parse_filter(raw_filter: Any) -> Filter:
    """Parse `raw_filter`, which is decoded JSON or TOML. Raises BadRule."""
    return _FilterParser().parse(raw_filter, 1)


def conjoin_filters(*filters: Filter) -> Filter:
    """Return a filter that matches the items that match all of `filters`."""
    parts = tuple(part for part in filters if part != MATCH_ALL)
    return parts[0] if len(parts) == 1 else AllOf(parts)


def iter_conditions(node: Filter) -> Iterator[Leaf]:
    """Yield the leaf conditions of the filter `node`."""
    if isinstance(node, Leaf):
        yield node
    else:
        for part in (node.part,) if isinstance(node, Not) else node.parts:
            yield from iter_conditions(part)


def reject_item_references(node: Filter) -> None:
    """Raise BadRule if `node`, a filter of a list that belongs to no item, uses `$item`."""
    if any(isinstance(condition, ItemCondition) for condition in iter_conditions(node)):
        raise BadRule("$item stands for a value of the item whose lists are ranked, so only items' lists can use it.")


def try_parse_iso_date(text: str) -> int | None:
    """Return `text` as epoch milliseconds if it is an ISO 8601 date, otherwise None."""
    if _ISO_DATE.match(text):
        with suppress(BadEvent):
            return parse_date(text)
    return None


def parse_value(field: str, operator: str, raw_value: Any) -> FilterValue:
    """Parse the operand `raw_value`. Raise BadRule if `operator` cannot compare `field` with it."""
    raw_value = raw_value.isoformat() if isinstance(raw_value, date) else raw_value  # TOML has dates
    if not isinstance(raw_value, str | int | float):
        hint = {type(None): " Use $exists.", list: " Use $in for several."}.get(type(raw_value), "")
        raise BadRule(f"`{field[:80]}` is compared with a string, a number or a flag.{hint}")
    if not isinstance(raw_value, str) and not abs(raw_value) <= 2**53:
        raise BadRule(f"`{field}` is compared with a number beyond ±2^53.")
    if field == "published_at" and not isinstance(raw_value, bool):
        try:
            return FilterValue("date", parse_date(raw_value))
        except BadEvent as error:
            raise BadRule(f"{error}.") from None
    value = _infer_value(field, raw_value)
    if field == "published_at" or (field == "is_new" and value.kind != "flag"):
        raise BadRule(f"`{field}` is {'true or false' if field == 'is_new' else 'a date'}.")
    if operator not in ORDERING_OPERATORS or value.kind == "number":
        return value
    if field not in LABEL_FIELDS and (time_ms := try_parse_iso_date(str(raw_value))) is not None:
        return FilterValue("date", time_ms)
    raise BadRule(f"{operator} compares numbers and ISO 8601 dates, not `{field}` with {str(raw_value)[:40]!r}.")


def _infer_value(field: str, raw_value: str | float) -> FilterValue:
    if isinstance(raw_value, bool):
        return FilterValue("flag", float(raw_value))
    if field in LABEL_FIELDS:
        text = str(raw_value).removesuffix(".0") if isinstance(raw_value, float) else str(raw_value)
        return FilterValue("text", unicodedata.normalize("NFC", text.strip()).casefold())
    if isinstance(raw_value, str):
        return FilterValue("text", unicodedata.normalize("NFC", raw_value))
    return FilterValue("number", float(raw_value))


class _FilterParser:
    """Parses one filter, and raises BadRule as soon as it exceeds a size limit."""

    def __init__(self) -> None:
        self._condition_count = self._value_count = 0

    def parse(self, raw_filter: Any, depth: int) -> Filter:
        if not isinstance(raw_filter, dict):
            raise BadRule('A filter is an object, such as {"price": {"$lte": 20}}.')
        self._count_and_check_limits(depth, conditions=not raw_filter)
        return conjoin_filters(*(self._parse_entry(str(key), value, depth) for key, value in raw_filter.items()))

    def _parse_entry(self, key: str, raw_value: Any, depth: int) -> Filter:
        if not key.startswith("$"):
            if len(key) > limits.MAX_ATTRIBUTE_NAME_LENGTH:
                raise BadRule(f"No attribute has a name of more than {limits.MAX_ATTRIBUTE_NAME_LENGTH} characters.")
            return self._parse_field(key, raw_value, depth)
        if key == "$not":
            return Not(self.parse(raw_value, depth + 1))
        if key in _OPERATORS:
            raise BadRule(f'{key} goes under a field, as in {{"price": {{"{key}": ...}}}}.')
        if key not in _LOGICAL_OPERATORS:
            raise BadRule(f"Unknown operator {key[:40]}.{format_suggestion(key[:40], _LOGICAL_OPERATORS)}")
        if not isinstance(raw_value, list) or not raw_value:
            raise BadRule(f"{key} takes a list of one or more filters.")
        parts = tuple(self.parse(raw_filter, depth + 1) for raw_filter in raw_value)
        return AnyOf(parts) if key == "$or" else conjoin_filters(*parts)

    def _parse_field(self, field: str, raw_value: Any, depth: int) -> Filter:
        self._count_and_check_limits(depth)
        if not isinstance(raw_value, dict):
            return self._build_comparison(field, "$in", [raw_value])
        if not raw_value:
            raise BadRule(f"`{field}` has no operator.")
        return conjoin_filters(
            *(self._parse_operator(field, str(name), operand, depth) for name, operand in raw_value.items())
        )

    def _parse_operator(self, field: str, operator: str, raw_value: Any, depth: int) -> Filter:
        match operator:
            case "$user" | "$item":
                return self._build_comparison(field, "$in", [{operator: raw_value}])
            case "$not":
                return Not(self._parse_field(field, raw_value, depth + 1))
            case "$exists":
                if not isinstance(raw_value, bool):
                    raise BadRule("$exists takes true or false.")
                self._count_and_check_limits(depth, conditions=1)
                return Condition(field, operator) if raw_value else Not(Condition(field, operator))
            case "$eq" | "$ne" | "$in" | "$nin":
                takes_list = operator in ("$in", "$nin") and not isinstance(raw_value, dict)
                if takes_list and not isinstance(raw_value, list):
                    raise BadRule(f"{operator} takes a list.")
                membership = self._build_comparison(field, "$in", raw_value if takes_list else [raw_value])
                return Not(membership) if operator in ("$ne", "$nin") else membership
            case _ if operator in ORDERING_OPERATORS:
                return self._build_comparison(field, operator, [raw_value])
            case "$now":
                raise BadRule(_NOW_USAGE)
            case "$and" | "$or":
                raise BadRule(f"{operator} joins whole filters, and does not go under a field.")
        raise BadRule(f"Unknown operator {operator[:40]}.{format_suggestion(operator[:40], _OPERATORS)}")

    def _build_comparison(self, field: str, operator: str, operands: list[Any]) -> Filter:
        self._count_and_check_limits(0, values=len(operands))
        parts: list[Filter] = [
            _parse_reference(field, operator, operand) for operand in operands if isinstance(operand, dict)
        ]
        values = tuple(parse_value(field, operator, operand) for operand in operands if not isinstance(operand, dict))
        if values or not parts:
            parts.append(Condition(field, operator, values))
        self._count_and_check_limits(0, conditions=len(parts))
        return parts[0] if len(parts) == 1 else AnyOf(tuple(parts))

    def _count_and_check_limits(self, depth: int, conditions: int = 0, values: int = 0) -> None:
        self._condition_count += conditions
        self._value_count += values
        if depth > MAX_DEPTH:
            raise BadRule(f"The filter is nested more than {MAX_DEPTH} deep.")
        if self._condition_count > MAX_CONDITIONS:
            raise BadRule(f"The filter has more than {MAX_CONDITIONS} conditions.")
        if self._value_count > MAX_VALUES:
            raise BadRule(f"The filter has more than {MAX_VALUES} values.")


def _parse_reference(field: str, operator: str, raw_value: dict[Any, Any]) -> Leaf:
    """Parse the comparison of `field` with `raw_value`, an object that stands for a value."""
    match [*raw_value.items()]:
        case [("$user", str(name))] if name:
            return UserCondition(field, operator, name)
        case [("$item", "is_new")]:
            raise BadRule("$item cannot read `is_new`.")
        case [("$item", str(name))] if name:
            return ItemCondition(field, operator, name)
        case [("$now", offset)]:
            if operator not in ORDERING_OPERATORS or field in (*LABEL_FIELDS, "is_new"):
                raise BadRule(_NOW_USAGE)
            return Condition(field, operator, (FilterValue("now", _parse_offset_ms(str(offset))),))
    raise BadRule('The only objects that stand for a value are {"$user": NAME}, {"$item": NAME} and {"$now": OFFSET}.')


def _parse_offset_ms(text: str) -> int:
    if not (offset := _OFFSET_PATTERN.fullmatch(text)):
        raise BadRule(f'$now takes "0" or an offset in s, m, h, d or w, such as "-7d", not {text[:40]!r}.')
    return round(float(offset[1]) * _OFFSET_UNITS_MS[offset[2]]) if offset[1] else 0
