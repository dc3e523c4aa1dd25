"""Translates records of a source topic into Warmstart's JSON events, which are then validated as usual."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import msgspec

from warmstart.common.errors import BadEvent
from warmstart.schemas.event_type_mapping import EventMeaning
from warmstart.schemas.inputs import Source
from warmstart.worker.sources import debezium
from warmstart.worker.sources.documents import (
    KEY_SCHEMA_HEADER,
    VALUE_SCHEMA_HEADER,
    Document,
    Headers,
    has_schema_id_prefix,
    parse_json,
    prepend_schema_id,
)
from warmstart.worker.sources.event_mapper import Event, EventMapper
from warmstart.worker.sources.keys import RecordKey
from warmstart.worker.sources.row_changes import RowChangeTranslator

if TYPE_CHECKING:  # the registry client is slow to import, and most workers have no registry
    from warmstart.worker.sources.schema_registry import SchemaRegistry

_encode_json = msgspec.json.Encoder().encode


class Translator:
    """Translates the records of one `Source`, according to its field and type mappings."""

    def __init__(
        self,
        source: Source,
        registry: "SchemaRegistry | None",
        declared_types: Collection[str] = (),
        objective: str | None = None,
    ) -> None:
        self._source = source
        self._registry = registry
        self._mapper = EventMapper(source, declared_types, objective)
        self._row_changes = RowChangeTranslator(self._mapper) if source.format == "debezium" else None

    def __call__(
        self, value: bytes | None, key: bytes | None, headers: Headers = (), record_time_ms: int = 0
    ) -> list[bytes]:
        """Return the record as JSON events: usually one, and none if the source is configured to ignore it."""
        document, record_key = self._decode_record(value, key, headers)
        if not self._row_changes:
            events = (
                self._translate_document(document, record_key) if document else self._translate_tombstone(record_key)
            )
        elif document:
            events = self._row_changes.translate_change(debezium.parse_change(document), record_key, record_time_ms)
        else:
            events = self._row_changes.translate_tombstone(record_key)
        try:
            return [_encode_json(event) for event in events]
        except (TypeError, ValueError, RecursionError) as error:
            raise BadEvent(f"a field has a value that JSON cannot hold: {error}") from None

    def extract_user_id(self, value: bytes | None, key: bytes | None, headers: Headers = ()) -> str | None:
        """Return the record's user id, even if the record is otherwise invalid, or None if it is unreadable."""
        mapper = self._mapper
        try:
            document, record_key = self._decode_record(value or None, key, headers)
            record: Any = document.value if document else {}
            if self._row_changes:
                record = (debezium.parse_change(document).to_record() if document else {}) | record_key.columns
            return mapper.parse_id(mapper.resolve_path(record, record_key, mapper.get_path("user_id")), "user_id")
        except BadEvent:
            return None

    def _decode_record(
        self, value: bytes | None, key: bytes | None, headers: Headers
    ) -> tuple[Document | None, RecordKey]:
        if headers:
            value = prepend_schema_id(value, headers, VALUE_SCHEMA_HEADER)
            key = prepend_schema_id(key, headers, KEY_SCHEMA_HEADER)
        document = None if value is None else self._decode_document(value)
        return document, RecordKey(key, self._source, self._decode_document)

    def _decode_document(self, data: bytes) -> Document:
        if not has_schema_id_prefix(data):
            return parse_json(data)
        if self._registry is None:
            raise BadEvent("the record is in a Schema Registry's format; set `schema_registry`")
        return self._registry.decode(data)

    def _translate_document(self, document: Document, key: RecordKey) -> list[Event]:
        record = document.value
        if not isinstance(record, dict):
            raise BadEvent("the value is not an object")
        meaning = self._mapper.resolve_meaning(record, key)
        if meaning.op == "ignore":
            return []
        return [self._mapper.complete_event(self._mapper.extract_fields(record, key, meaning), record, meaning)]

    def _translate_tombstone(self, key: RecordKey) -> list[Event]:
        ids = self._mapper.extract_key_ids(key)
        if missing_fields := [field for field in self._mapper.id_fields if field not in ids]:
            raise BadEvent(f"the value is null, and the key has no {missing_fields[0]}")
        return [self._mapper.complete_event({"op": "delete", **ids}, {}, EventMeaning("delete"))]
