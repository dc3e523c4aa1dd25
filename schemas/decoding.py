"""Decoding and validation of Kafka records. An invalid record raises BadEvent with the reason."""

import math
import re
from collections.abc import Collection
from contextlib import nullcontext, suppress
from itertools import accumulate
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from warmstart.common.errors import BadEvent, TransientBadEvent
from warmstart.schemas import limits
from warmstart.schemas.event_type_mapping import find_unmapped_feedback
from warmstart.schemas.event_types import DeclaredTypes
from warmstart.schemas.events import (
    EXISTS,
    PLACEHOLDER_IDS,
    FeedbackEvent,
    Item,
    ItemEvent,
    OrderLine,
    OrderLines,
    Patch,
    Profile,
    RatingEvent,
    compute_digest,
    parse_id,
    parse_item,
    parse_patch,
    parse_profile,
)
from warmstart.schemas.guests import get_guest_id
from warmstart.schemas.impressions import parse_impression
from warmstart.schemas.times import DAY_MS, HOUR_MS, parse_time

# Entry kinds. Among one item's entries with equal times, the higher kind sorts as the newer.
# VIEW + 1 and RATING + 1 also hide the item. Kinds above DELETE are not stored as history entries.
VIEW = 0
RATING = 2
DELETE = 4
FORGET = 5
PROFILE = 6
MERGE = 7
UNMERGE = 8
IMPRESSION = 9

MAX_CLOCK_SKEW_MS = HOUR_MS  # how far a record's timestamp may be ahead of the worker's clock; also Kafka 4's default


class EventDetails(NamedTuple):
    """The type, order and revenue of a view or rating, or the type that a deletion is limited to."""

    event_type: str = ""
    order_id: str = ""
    value: float | None = None


class Entry(msgspec.Struct, gc=False):
    """A decoded event from the ratings topic, to be applied to a user's history."""

    user: str
    item: str  # empty for FORGET, PROFILE and IMPRESSION; for MERGE and UNMERGE, the visitor's id
    time: int
    kind: int
    rating: float = 0.0
    weight: float = 1.0
    profile: Profile | None = None
    impression_body: bytes = b""
    has_timestamp: bool = False  # whether `time` is the event's own, and not its record's
    details: EventDetails | None = None
    position: int = 0  # of its record in the log, as `store.history.positions` describes; set by the worker


class ItemUpdate(NamedTuple):
    """A decoded event from the items topic."""

    item_id: str
    op: str | None  # as in the event
    item: Item | None  # the record, when there is no `op`; its domain is empty if the event names none
    time: int
    patch: Patch | None = None
    has_timestamp: bool = False  # whether `time` is the event's own, and not its record's


Event = TypeVar("Event")
_feedback_decoder = msgspec.json.Decoder(FeedbackEvent)
_rating_event_decoder = msgspec.json.Decoder(RatingEvent)
_untyped_decoder = msgspec.json.Decoder(float_hook=float)
_order_lines_decoder = msgspec.json.Decoder(OrderLines)
_RATING_FIELDS = frozenset(FeedbackEvent.__struct_encode_fields__) - set(EventDetails._fields)
_NO_EVENT_TYPES: DeclaredTypes = MappingProxyType({})
_item_decoder = msgspec.json.Decoder(ItemEvent)
_raw_fields_decoder = msgspec.json.Decoder(dict[str, msgspec.Raw])
_NON_BRACKET_PATTERN = re.compile(rb'"(?:[^"\\]|\\.)*+"?|[^"\[\]{}]+', re.DOTALL)


def decode_rating(
    value: bytes | None,
    key: bytes | None,
    record_time_ms: int,
    now_ms: int,
    event_types: DeclaredTypes = _NO_EVENT_TYPES,
    objective: str | None = None,
    anonymous_ids: Collection[str] = (),
) -> Entry | list[Entry]:
    """Decode a record of the ratings topic, whose Kafka timestamp is `record_time_ms`. Raises BadEvent.

    Return a list, with one entry for each line, if the event has `items` in place of `item_id`. An order, or an
    event of the type `objective`, may lack a user. It is a guest's, like the events of `anonymous_ids`.
    """
    event = decode_json(_feedback_decoder, value)
    is_guest_order = event.user_id in (None, "") and _is_order(event, objective)
    user_id = "" if is_guest_order else parse_id(event.user_id, "user_id")
    time_ms = _resolve_event_time(event.timestamp, record_time_ms, now_ms)
    entry = Entry(user_id, "", time_ms, DELETE, has_timestamp=event.timestamp is not None)
    if event.op and event.op != "delete":
        is_ignored = user_id in anonymous_ids and event.op in ("profile", "impression")
        return [] if is_ignored else _decode_operation(event, value, entry)
    lines = _decode_order_lines(value) if event.item_id is None else None
    if not lines:
        if is_guest_order and event.item_id is None:
            raise BadEvent("user_id is missing or empty")
        entry.item = parse_id(event.item_id, "item_id")
    if event_types or lines or event.order_id is not None:
        entry.details = _parse_details(event, event_types)
    if not event.op:
        _decode_feedback(event, value, entry, event_types)
    if is_guest_order or user_id in anonymous_ids:
        return _convert_to_guest_order(event, _split_into_lines(entry, lines) if lines else [entry])
    return _split_into_lines(entry, lines) if lines else entry


def _is_order(event: FeedbackEvent, objective: str | None) -> bool:
    """Return whether `event` is an order, which has an id, lines or the type `objective`, or withdraws from one."""
    if event.op:
        return event.op == "delete" and event.order_id is not None
    return event.order_id is not None or event.item_id is None or (bool(objective) and event.event_type == objective)


def _convert_to_guest_order(event: FeedbackEvent, entries: list[Entry]) -> list[Entry]:
    """Return the `entries` of a guest's `event` as those of its order's own user.

    Without an `order_id`, single events with one `timestamp` are one order, unless that is a bare date, and any
    other event is an order by itself. A deletion without an `order_id` applies to nothing.
    """
    first = entries[0]
    if not (order_id := _parse_order_id(event.order_id)):
        if event.op:
            return []
        is_order_line = event.item_id is not None and first.has_timestamp and first.time % DAY_MS
        order_id = f"guest-{compute_digest((first.time, [] if is_order_line else [entry.item for entry in entries])):x}"
    for entry in entries:
        entry.user = get_guest_id(order_id)
        if not event.op:
            entry.details = (entry.details or EventDetails())._replace(order_id=order_id)
    return entries


def _decode_feedback(event: FeedbackEvent, value: bytes | None, entry: Entry, event_types: DeclaredTypes) -> None:
    """Set the kind, rating and weight of `entry` from the view or rating `event`, whose JSON is `value`."""
    type_settings = event_types.get(entry.details.event_type) if entry.details else None
    hides = (not type_settings or type_settings.hide) if event.hide is None else event.hide
    if event.weight is not None:
        entry.weight = _parse_weight(event.weight)
    if event.rating is None:
        entry.kind = VIEW + hides
        if not type_settings:
            fields = decode_json(_untyped_decoder, value)
            if entry.details and entry.details.value is not None:
                del fields["value"]
            _check_view(fields)
        return
    entry.kind = RATING + hides
    entry.rating = _parse_float_or_nan(event.rating)
    if not abs(entry.rating) <= limits.MAX_RATING_MAGNITUDE:
        raise BadEvent(f"rating {str(event.rating)[:40]!r} is not a number within ±{limits.MAX_RATING_MAGNITUDE:,.0f}")


def _decode_operation(event: FeedbackEvent, value: bytes | None, entry: Entry) -> Entry:
    """Return `entry`, which has the user and time of `event`, with the fields of its `op`."""
    if event.op == "forget":
        return replace(entry, kind=FORGET)
    full_event = decode_json(_rating_event_decoder, value)
    if event.op == "impression":
        return replace(entry, kind=IMPRESSION, impression_body=parse_impression(full_event))
    if event.op == "merge":
        visitor_id = parse_id(full_event.from_, "from")
        for field, user_id in (("user_id", entry.user), ("from", visitor_id)):
            if user_id.lower() in PLACEHOLDER_IDS:
                raise BadEvent(f"{field} is the placeholder {user_id!r}, which cannot take part in a merge")
        return replace(entry, kind=MERGE, item=visitor_id)
    if event.op == "unmerge":
        return replace(entry, kind=UNMERGE, item=parse_id(full_event.from_, "from"))
    return replace(entry, kind=PROFILE, profile=parse_profile(full_event))


def _decode_order_lines(value: bytes | None) -> list[OrderLine] | None:
    """Return the `items` of the event `value`, or None if it has no such field."""
    lines = decode_json(_order_lines_decoder, value).items
    if lines is None:
        return None
    if not 1 <= len(lines) <= limits.MAX_ORDER_LINES:
        raise BadEvent(f"items has {len(lines):,} entries, and must have 1 to {limits.MAX_ORDER_LINES:,}")
    return [line if isinstance(line, OrderLine) else OrderLine(line) for line in lines]


def _split_into_lines(order: Entry, lines: list[OrderLine]) -> list[Entry]:
    """Return a copy of `order` for each of `lines`.

    The order's weight is each line's default. What the lines' own values leave of the order's value is
    divided equally among the lines without one.
    """
    entries = [replace(order, item=parse_id(line.item_id, "an id in items")) for line in lines]
    if order.kind == DELETE:
        return entries
    details = order.details or EventDetails()
    line_values = [_parse_value(line.value) for line in lines]
    default_value = None
    if details.value is not None and None in line_values:
        remainder = details.value - sum(filter(None, line_values))
        default_value = (remainder if details.value < 0 else max(remainder, 0)) / line_values.count(None)
    for entry, line, line_value in zip(entries, lines, line_values, strict=True):
        entry.weight = order.weight if line.weight is None else _parse_weight(line.weight)
        entry.details = _omit_if_empty(details._replace(value=default_value if line_value is None else line_value))
    return entries


def _parse_details(event: FeedbackEvent, event_types: DeclaredTypes) -> EventDetails | None:
    """Return the details of `event`, or None if it has none.

    Without `event_types`, the type is ignored, and so are an `order_id` and a `value` that are invalid.
    """
    event_type = "" if not event_types or event.event_type is None else str(event.event_type)
    if event_type and event_type not in event_types:
        raise TransientBadEvent(f"event_type {event_type[:40]!r} is not in event_types: {', '.join(event_types)}")
    if event.op:
        return _omit_if_empty(EventDetails(event_type))
    with nullcontext() if event_types else suppress(BadEvent):
        return _omit_if_empty(EventDetails(event_type, _parse_order_id(event.order_id), _parse_value(event.value)))
    return None


def _omit_if_empty(details: EventDetails) -> EventDetails | None:
    return details if details.event_type or details.order_id or details.value is not None else None


def _parse_order_id(raw_value: Any) -> str:
    if raw_value is None:
        return ""
    if type(raw_value) not in (str, int) or len(str(raw_value).encode()) > limits.MAX_ORDER_ID_BYTES:
        raise BadEvent(f"order_id is not a string or an integer of at most {limits.MAX_ORDER_ID_BYTES} bytes")
    return str(raw_value)


def _parse_value(raw_value: Any) -> float | None:
    if raw_value is None:
        return None
    value = _parse_float_or_nan(str(raw_value))
    if not abs(value) <= limits.MAX_VALUE_MAGNITUDE:
        raise BadEvent(f"value {str(raw_value)[:40]!r} is not a number within ±{limits.MAX_VALUE_MAGNITUDE:g}")
    return value


def _check_view(fields: dict[str, object]) -> None:
    """Raise BadEvent if an unknown field suggests a dislike, because a view counts as positive feedback."""
    if not fields.keys() <= _RATING_FIELDS and (hint_description := find_unmapped_feedback(fields)):
        raise BadEvent(
            f"there is no rating, but {hint_description}, which may be a dislike; send a `rating`, or use a source"
        )


def _parse_weight(raw_value: float | str) -> float:
    weight = _parse_float_or_nan(raw_value)
    min_weight, max_weight = limits.WEIGHT_RANGE
    if not min_weight <= weight <= max_weight:
        raise BadEvent(f"weight {str(raw_value)[:40]!r} is not a positive number from {min_weight:g} to {max_weight:g}")
    return weight


def _parse_float_or_nan(raw_value: float | str) -> float:
    try:
        return float(raw_value)
    except ValueError:
        return math.nan


def decode_item(value: bytes | None, key: bytes | None, record_time_ms: int, now_ms: int) -> ItemUpdate:
    """Decode a record of the items topic. A null `value` deletes the item in `key`. Raises BadEvent."""
    if value is None:
        try:
            event = ItemEvent(parse_id(key.decode() if key else None, "the key of a null value"), op="delete")
        except UnicodeDecodeError:
            raise BadEvent("the key of a null value is not UTF-8") from None
    else:
        event = decode_json(_item_decoder, value)
    item_id = parse_id(event.item_id, "item_id")
    patch = None
    if value and event.op == "patch":
        patch = parse_patch(event, decode_json(_raw_fields_decoder, value))
    elif event == ItemEvent(event.item_id, available=event.available, timestamp=event.timestamp):
        exists_field = {EXISTS: item_id} if event.available is None else {}
        patch = Patch({"available": event.available is not False, **exists_field}, {})
    item = None if event.op or patch else parse_item(event)
    return ItemUpdate(
        item_id,
        "patch" if patch else event.op,
        item,
        _resolve_event_time(event.timestamp, record_time_ms, now_ms),
        patch,
        event.timestamp is not None,
    )


def decode_json(decoder: "msgspec.json.Decoder[Event]", value: bytes | None) -> Event:
    """Decode `value` with `decoder`. Raise BadEvent if it is empty, malformed, too large or too deep."""
    if not value:
        raise BadEvent("the value is empty")
    if len(value) > limits.MAX_NESTING_DEPTH:
        _check_size_and_nesting(value)
    try:
        return decoder.decode(value)
    except msgspec.DecodeError as error:
        registry_hint = " (a Schema Registry's format needs a `sources` entry)" if value[0] == 0 else ""
        raise BadEvent(f"{str(error)[:200]}{registry_hint}") from None
    except UnicodeDecodeError:
        raise BadEvent("the value is not UTF-8") from None


def _check_size_and_nesting(value: bytes) -> None:
    if len(value) > limits.MAX_EVENT_BYTES:
        raise BadEvent(f"the value is larger than {limits.MAX_EVENT_BYTES} bytes")
    if value.count(b"[") + value.count(b"{") > limits.MAX_NESTING_DEPTH:
        depths = accumulate(1 if bracket in b"[{" else -1 for bracket in _NON_BRACKET_PATTERN.sub(b"", value))
        if any(depth > limits.MAX_NESTING_DEPTH for depth in depths):
            raise BadEvent(f"the value is nested more than {limits.MAX_NESTING_DEPTH} deep")


def _resolve_event_time(timestamp: float | str | None, record_time_ms: int, now_ms: int) -> int:
    """Return the event's `timestamp` in milliseconds, capped at and defaulting to `record_time_ms`."""
    if record_time_ms > now_ms + MAX_CLOCK_SKEW_MS:
        raise TransientBadEvent("the record's time is more than an hour ahead of the worker's clock")
    if timestamp is None:
        return max(record_time_ms, 0)
    event_time_ms = parse_time(timestamp)
    if event_time_ms < 0:
        raise BadEvent("timestamp is before 1970")
    if record_time_ms < 0:  # Kafka's value for a record without a timestamp
        record_time_ms = now_ms
    if event_time_ms > record_time_ms + DAY_MS:
        raise BadEvent("timestamp is more than a day after the record's time")
    return event_time_ms if event_time_ms < record_time_ms else record_time_ms
