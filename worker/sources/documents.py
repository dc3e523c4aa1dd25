"""Decoded record keys and values, and the schema ids that a Schema Registry's serializers add to them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from warmstart.schemas.decoding import decode_json

# The headers in which Confluent's serializers can put schema ids.
KEY_SCHEMA_HEADER = "__key_schema_id"
VALUE_SCHEMA_HEADER = "__value_schema_id"
Headers = Sequence[tuple[str, bytes | None]]

_json_decoder = msgspec.json.Decoder()


class Document(NamedTuple):
    """A record's key or value, decoded into built-in Python types."""

    value: Any
    semantic_types: Mapping[str, str] = {}  # Kafka Connect type by field name, e.g. io.debezium.time.Date


def parse_json(data: bytes) -> Document:
    return Document(decode_json(_json_decoder, data))


def has_schema_id_prefix(data: bytes) -> bool:
    """Return whether `data` starts with a schema id: byte 0 and a 4-byte id, or byte 1 and a 16-byte GUID."""
    return (len(data) >= 5 and data[0] == 0) or (len(data) >= 17 and data[0] == 1)


def get_schema_id_headers(headers: Headers) -> Headers:
    return [
        (name, value)
        for name, value in headers
        if name in (KEY_SCHEMA_HEADER, VALUE_SCHEMA_HEADER) and len(value or b"") < 256
    ]


def prepend_schema_id(data: bytes | None, headers: Headers, header_name: str) -> bytes | None:
    """Return `data` prefixed with the value of the header `header_name`, if present.

    The header holds exactly the bytes that the prefix framing would put before the data.
    """
    return data if data is None else (dict(headers).get(header_name) or b"") + data
