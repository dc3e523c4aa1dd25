"""Decodes the key of a source's record, on first use."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

from warmstart.common.errors import BadEvent
from warmstart.schemas.inputs import Source
from warmstart.worker.sources import debezium
from warmstart.worker.sources.documents import Document, has_schema_id_prefix, parse_json


class RecordKey:
    def __init__(self, data: bytes | None, source: Source, decode_document: Callable[[bytes], Document]) -> None:
        self._data = data
        self._source = source
        self._decode_document = decode_document

    @cached_property
    def value(self) -> Any:
        """The key as a Java integer, a Schema Registry value, a JSON object or string, or else UTF-8 text."""
        data = self._data
        key_format = self._source.key_format
        if not data:
            return None
        # No schema has the id 0, so eight bytes that start with five zeros are a Java Long.
        is_integer = (len(data) == 4 and data[0] < 9) or (len(data) == 8 and not any(data[:5]))
        if key_format == "integer" or (is_integer and key_format is None):
            if len(data) not in (2, 4, 8):
                raise BadEvent("the key is not an integer of 2, 4 or 8 bytes")
            return int.from_bytes(data, signed=True)
        is_document = has_schema_id_prefix(data) or data.startswith((b'{"', b"{ ", b"{\n"))
        document = self._decode_document(data) if is_document else _decode_text(data)
        return debezium.parse_key(document) if self._source.format == "debezium" else document.value

    @property
    def columns(self) -> dict[str, Any]:
        """The key's fields by name. Empty if it is a scalar."""
        return self.value if isinstance(self.value, dict) else {}

    @property
    def scalar(self) -> Any:
        """The value of the key's only column, or else the key itself."""
        return next(iter(self.columns.values())) if len(self.columns) == 1 else self.value


def _decode_text(data: bytes) -> Document:
    if data.startswith(b'"'):
        with suppress(BadEvent):
            return parse_json(data)
    if (text := data.decode(errors="replace")).encode() != data or min(text) < " ":
        raise BadEvent("the key is not UTF-8 text; for Java's Integer or Long, set key_format = 'integer'")
    return Document(text)
