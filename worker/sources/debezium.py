"""Parses Debezium change events into rows, and decodes Kafka Connect's dates and decimals."""

import base64
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple

from warmstart.common.errors import BadEvent
from warmstart.schemas.inputs import get_nested_value
from warmstart.schemas.times import DAY_MS, MAX_TIME_MS, MIN_NUMERIC_DATE, MIN_TIME_MS, format_time, get_current_time_ms
from warmstart.worker.sources.documents import Document, parse_json

_UNAVAILABLE_VALUE = "__debezium_unavailable_value"
_UNAVAILABLE_VALUE_ENCODINGS = (
    _UNAVAILABLE_VALUE,
    _UNAVAILABLE_VALUE.encode(),  # bytea in Avro
    base64.b64encode(_UNAVAILABLE_VALUE.encode()).decode(),  # bytea in JSON
    [_UNAVAILABLE_VALUE],  # text[]
    list(_UNAVAILABLE_VALUE.encode()),  # integer[]
    ["b68a35a7-17ad-35b3-af2a-ae46edb4545a"],  # uuid[]
    {_UNAVAILABLE_VALUE: _UNAVAILABLE_VALUE},  # hstore
)
_MS_PER_UNIT = {
    "io.debezium.time.Date": DAY_MS,
    "io.debezium.time.Timestamp": 1,
    "io.debezium.time.MicroTimestamp": 1e-3,
    "io.debezium.time.NanoTimestamp": 1e-6,
    "org.apache.kafka.connect.data.Date": DAY_MS,
    "org.apache.kafka.connect.data.Timestamp": 1,
}
_DECIMAL_TYPE = "org.apache.kafka.connect.data.Decimal"
_SHORT_BASE64 = re.compile(r"(?:[A-Za-z0-9+/]{4}){0,2}(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)")
_MAX_DECIMAL_SCALE = 1000


class RowChange(NamedTuple):
    """A change event. Without its envelope, an insert looks like an update, and `op` may be empty."""

    op: str  # Debezium's code: r (snapshot read), c, u, d, or m (a message, which has no row)
    row: dict[str, Any]
    envelope: dict[str, Any]
    has_schema: bool  # whether the event carried a schema
    previous_row: dict[str, Any] | None = None  # of an update, if the database logs it

    def to_record(self) -> dict[str, Any]:
        """Return the mapping that field paths are resolved in: the row's columns plus the envelope.

        `after` holds the row even for a deletion.
        """
        return self.envelope | {"after": self.row} | self.row if self.envelope else self.row


def parse_change(document: Document) -> RowChange:
    """Return the change in `document`. Also accepts a row that ExtractNewRecordState has unwrapped."""
    value, schema = _split_payload_and_schema(document.value)
    has_schema = schema is not None or bool(document.semantic_types)
    if value is None:  # JsonConverter's form of a deletion that ExtractNewRecordState has turned into a tombstone
        return RowChange("d", {}, {}, has_schema)
    if not isinstance(value, dict):
        raise BadEvent("the value is not an object")
    if "op" not in value or value.keys().isdisjoint(("after", "before", "source")):
        op = "d" if value.get("__deleted") in (True, "true") else value.get("__op") or ""
        return RowChange(op, _decode_row(value, schema, document), {}, has_schema)
    op = value["op"]
    if op == "m":
        return RowChange(op, {}, value, has_schema)
    if op == "t":
        raise BadEvent("the table was truncated, which names no rows; delete what it held by other events")

    def decode_row_field(name: str) -> dict[str, Any]:
        if not isinstance(row := value.get(name) or {}, dict):
            raise BadEvent(f"`{name}` is not a row; for MongoDB, add the transformation ExtractNewDocumentState")
        return _decode_row(row, _get_field_schemas(schema).get(name), document)

    row = decode_row_field("before" if op == "d" else "after")
    return RowChange(op, row, value, has_schema, decode_row_field("before") if op == "u" else None)


def get_column_value(record: Any, path: str, default: Any = None) -> Any:
    """Like `get_nested_value`, but a path may also enter JSON text, and one into a placeholder returns that."""
    if is_unchanged_placeholder(record := parse_json_column(record)):
        return _UNAVAILABLE_VALUE
    segment, _, remaining_path = path.partition(".")
    if isinstance(record, dict) and path not in record and segment in record:
        return get_column_value(record[segment], remaining_path, default)
    return get_nested_value(record, path, default)


def parse_json_column(value: Any) -> Any:
    """Return `value` parsed if it is the text of a JSON object or array, as a JSON column is without a schema."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        with suppress(BadEvent):
            return parse_json(value.encode()).value
    return value


def parse_key(document: Document) -> Any:
    """Return a change event's key: a dict of its columns, or the scalar itself."""
    value, schema = _split_payload_and_schema(document.value)
    # StringConverter writes a key as Struct{name=value,...}.
    if isinstance(value, str) and (struct_match := re.fullmatch(r"Struct\{(.{,2000})\}", value)):
        return dict(re.findall(r"(\w+)=(.*?)(?=,\w+=|$)", struct_match[1]))
    return _decode_row(value, schema, document) if isinstance(value, dict) else value


def is_unchanged_placeholder(value: Any) -> bool:
    """Return whether `value` is Debezium's placeholder for a column that an update did not change.

    PostgreSQL omits large unchanged values from its log.
    """
    return value in _UNAVAILABLE_VALUE_ENCODINGS


def find_placeholders(event: dict[str, Any]) -> list[tuple[dict[str, Any], str]]:
    """Return (dict, key) for each field and attribute of `event` that is a placeholder."""
    containers = [container for container in (event, event.get("attributes")) if isinstance(container, dict)]
    return [
        (container, name) for container in containers for name in container if is_unchanged_placeholder(container[name])
    ]


def decode_untyped_date(value: Any) -> Any:
    """Return `value` as an ISO timestamp if it looks like a DATE without a schema, and otherwise unchanged.

    Such a DATE is an integer count of days. Integers that could be a MySQL YEAR (from 1901) are kept.
    """
    if (
        type(value) is not int
        or abs(value) >= 3 * MIN_NUMERIC_DATE
        or 1901 <= value <= 1975 + get_current_time_ms() // (365 * DAY_MS)
    ):
        return value
    return _format_timestamp(value * DAY_MS)


def reject_untyped_decimal(name: str, value: Any) -> None:
    """Raise `BadEvent` if `value` looks like a Base64 decimal, whose scale is unknown without a schema."""
    if isinstance(value, str) and _SHORT_BASE64.fullmatch(value):
        raise BadEvent(
            f"{name} {value!r} looks like a decimal, which cannot be read without its schema; "
            "set the connector's decimal.handling.mode to double"
        )


def decode_decimal(unscaled: bytes | str, scale: Any) -> Decimal:
    """Return `unscaled * 10**-scale`. `unscaled` is big-endian two's complement, Base64-encoded in JSON."""
    try:
        data = base64.b64decode(unscaled, validate=True) if isinstance(unscaled, str) else unscaled
        if abs(int(scale)) <= _MAX_DECIMAL_SCALE and len(data) <= _MAX_DECIMAL_SCALE:
            return Decimal(f"{int.from_bytes(data, signed=True)}e{-int(scale)}")
    except (ValueError, TypeError, OverflowError):
        pass
    raise BadEvent("a decimal is malformed")


def _split_payload_and_schema(value: Any) -> tuple[Any, Any]:
    """Return `(payload, schema)` from JsonConverter's wrapper, or `(value, None)` without `schemas.enable`."""
    if isinstance(value, dict) and value.keys() == {"schema", "payload"}:
        return value["payload"], value["schema"]
    return value, None


def _get_field_schemas(schema: Any) -> dict[str, dict[str, Any]]:
    fields = schema.get("fields") if isinstance(schema, dict) else None
    return (
        {str(field.get("field")): field for field in fields if isinstance(field, dict)} if type(fields) is list else {}
    )


def _decode_row(row: dict[str, Any], schema: Any, document: Document) -> dict[str, Any]:
    schemas = _get_field_schemas(schema) or {
        name: {"name": semantic_type} for name, semantic_type in document.semantic_types.items()
    }
    return row | {
        name: _decode_column(row[name], column_schema)
        for name, column_schema in schemas.items()
        if "name" in column_schema and name in row
    }


def _decode_column(value: Any, schema: dict[str, Any]) -> Any:
    semantic_type = str(schema["name"])
    if semantic_type in _MS_PER_UNIT and type(value) is int:
        return _format_timestamp(max(min(value, 2**63), -(2**63)) * _MS_PER_UNIT[semantic_type])
    if not isinstance(value, str) or is_unchanged_placeholder(value):
        return value
    if semantic_type == _DECIMAL_TYPE and isinstance(schema.get("parameters"), dict):
        return decode_decimal(value, schema["parameters"].get("scale"))
    if semantic_type == "io.debezium.data.Json" and value:
        return parse_json(value.encode()).value
    return value.split(",") if semantic_type == "io.debezium.data.EnumSet" else value


def _format_timestamp(timestamp_ms: float) -> str:
    """Format `timestamp_ms`, clamped to the supported date range to handle PostgreSQL's infinities."""
    return format_time(max(MIN_TIME_MS, min(round(timestamp_ms), MAX_TIME_MS)))
