"""Turns the changes to a table's rows into events, so that Warmstart ends up with what the table holds."""

import logging
from contextlib import suppress

from warmstart.common.errors import BadEvent
from warmstart.schemas.event_type_mapping import EventMeaning, is_partial_update
from warmstart.schemas.times import format_time, parse_time
from warmstart.worker.sources import debezium
from warmstart.worker.sources.debezium import RowChange
from warmstart.worker.sources.event_mapper import Event, EventMapper
from warmstart.worker.sources.keys import RecordKey

# What Debezium puts in a column whose old value PostgreSQL has not logged.
_FILLER_VALUES = (None, "", 0, "00000000-0000-0000-0000-000000000000")
_FULL_IDENTITY_HINT = "set the table's REPLICA IDENTITY to FULL"
_REWRITE_HINT = "set ExtractNewRecordState's delete.tombstone.handling.mode to rewrite, and " + _FULL_IDENTITY_HINT
_OP_FIELDS = ("op", "__op")  # in the envelope, and as ExtractNewRecordState adds it to a row
_UNDATED = format_time(0)
_IGNORED = EventMeaning("ignore")
log = logging.getLogger(__name__)


class RowChangeTranslator:
    def __init__(self, mapper: EventMapper) -> None:
        self._mapper = mapper
        self._source = mapper.source
        type_path = self._source.type_field or next(iter(mapper.paths_by_field.get("event_type", ())), None)
        self._type_column = None if type_path in _OP_FIELDS else type_path
        self._has_delete_events = False  # whether the topic's last record shows that tombstones follow delete events
        self._has_logged_missing_row = False

    def translate_change(self, change: RowChange, key: RecordKey, record_time_ms: int) -> list[Event]:
        """Return the events for `change`. An update may withdraw the old row before it adds the new one."""
        self._has_delete_events = bool(change.envelope) or "__deleted" in change.row
        if change.op == "m":
            return []
        if change.op == "d":
            return self._build_deletion(change, key)
        record = change.to_record()
        meaning = self._mapper.resolve_meaning(record, key)
        if self._source.kind == "items":
            return self._translate_item_row(change, key, meaning)
        return self._translate_rating_row(change, key, meaning, record_time_ms)

    def translate_tombstone(self, key: RecordKey) -> list[Event]:
        """Return the deletion that a null value stands for, unless only the delete event before it can say."""
        deletion = RowChange("d", {}, {}, has_schema=False)
        is_typed_by_row = self._source.kind == "ratings" and self._type_column not in (None, *key.columns)
        if not is_typed_by_row and (self._has_ids_in_key(key) or self._get_deletion_meaning(deletion, key) == _IGNORED):
            return self._build_deletion(deletion, key)
        if self._has_delete_events:
            return []
        raise BadEvent(f"a tombstone without a delete event does not say what was deleted; {_REWRITE_HINT}")

    def _translate_item_row(self, change: RowChange, key: RecordKey, meaning: EventMeaning) -> list[Event]:
        if meaning == _IGNORED:
            return []
        fields = self._extract_fields(change, key, meaning)
        if change.op != "r":  # the column may be the row's creation time, which would supersede nothing
            fields.pop("timestamp", None)
        old_fields = self._extract_previous_fields(change, key)
        has_new_id = old_fields is not None and old_fields.get("item_id") != fields.get("item_id")
        if debezium.find_placeholders(fields) and not meaning.op and not is_partial_update(fields.keys()):
            if change.op == "c" or has_new_id:
                raise BadEvent(f"a row with a new id lacks its large columns; {_FULL_IDENTITY_HINT}")
            # The event becomes a patch, which must clear what a changed JSON column no longer has.
            fields = dict.fromkeys(filter(self._source.fields.get, self._source.fields)) | fields
            if self._source.attributes:
                fields["attributes"] = dict.fromkeys(self._source.get_attribute_columns()) | fields["attributes"]
        event = self._mapper.complete_event(fields, change.row, meaning)
        return [*self._build_previous_deletion(change, key), event] if has_new_id and not event.get("op") else [event]

    def _translate_rating_row(
        self, change: RowChange, key: RecordKey, meaning: EventMeaning, record_time_ms: int
    ) -> list[Event]:
        old_fields = self._extract_previous_fields(change, key)
        if meaning == _IGNORED:
            return [] if old_fields is None else self._build_previous_deletion(change, key)
        fields = self._extract_fields(change, key, meaning)
        if debezium.find_placeholders(fields):
            raise BadEvent(f"a large column that the update did not change is missing; {_FULL_IDENTITY_HINT}")
        event = self._mapper.complete_event(dict(fields), change.row, meaning)
        op = event.get("op")
        if op == "delete" and change.op != "u" and not self._has_ids_in_key(key):
            # This row withdraws other rows. Without a timestamp it would reach only those in its own partition.
            event["timestamp"] = event.get("timestamp") or format_time(max(record_time_ms, 0))
        elif op == "delete" or (op and change.op == "u") or (op == "profile" and change.op != "r"):
            event.pop("timestamp", None)
        elif not op and change.op == "u":
            return self._translate_rating_update(change, key, event, old_fields)
        return [event]

    def _translate_rating_update(
        self, change: RowChange, key: RecordKey, event: Event, old_fields: Event | None
    ) -> list[Event]:
        """Return `event`, dated so that it supersedes the old row, after a withdrawal of what it cannot supersede."""
        old_event = None
        if old_fields is not None:
            with suppress(BadEvent):
                previous = _get_previous_change(change)
                old_meaning = self._mapper.resolve_meaning(previous.to_record(), key)
                old_event = self._mapper.complete_event(old_fields, previous.row, old_meaning)
        timestamp = event.get("timestamp")
        if old_event is None:
            if self._source.hide is not None:  # rows with equal times replace each other only if `hide` is equal
                event.pop("timestamp", None)
            elif timestamp is not None and "rating" in event:  # supersede a backfill's copy of the row too
                event["timestamp"] = format_time(parse_time(timestamp) + 1)
            return [event]
        if old_event == event:  # a compacted topic may have lost the insert
            return [event | {"timestamp": timestamp or _UNDATED}]
        changed_fields = {field for field in {*event, *old_event} if event.get(field) != old_event.get(field)}
        if changed_fields & {"op", "rating", "hide", "event_type"} and "timestamp" not in changed_fields:
            event.pop("timestamp", None)
        has_lost_rating = "rating" in old_event and "rating" not in event
        if has_lost_rating or changed_fields & {"user_id", "item_id", "items", "event_type"}:
            return [*self._build_previous_deletion(change, key), event]
        return [event]

    def _extract_fields(self, change: RowChange, key: RecordKey, meaning: EventMeaning) -> Event:
        fields = self._mapper.extract_fields(change.to_record(), key, meaning)
        if self._source.kind == "items" and "item_id" not in fields and "item_id" not in self._source.fields:
            fields |= self._mapper.extract_key_ids(key)
        if not change.has_schema:
            for field in fields.keys() & {"published_at", "expires_at"}:
                fields[field] = debezium.decode_untyped_date(fields[field])
            numbers = {field: fields.get(field) for field in ("rating", "weight", "value", "price")}
            attributes = fields.get("attributes")
            for name, value in (numbers | (attributes if isinstance(attributes, dict) else {})).items():
                debezium.reject_untyped_decimal(name, value)
        return fields

    def _extract_previous_fields(self, change: RowChange, key: RecordKey) -> Event | None:
        """Return the fields of the row that `change` replaces, or None if they are unknown or were ignored."""
        if change.op != "u":
            return None
        if not change.previous_row:
            self._log_missing_row(key)
            return None
        previous = _get_previous_change(change)
        with suppress(BadEvent):
            meaning = self._mapper.resolve_meaning(previous.to_record(), key)
            if meaning != _IGNORED:
                fields = self._extract_fields(previous, key, meaning)
                return fields if self._has_logged_ids(fields, previous, key) else None
        return None

    def _log_missing_row(self, key: RecordKey) -> None:
        if not self._has_logged_missing_row and not self._has_ids_in_key(key):
            self._has_logged_missing_row = True
            log.warning(
                "The updates in %s lack the old row, so a change of %s would leave the old one: %s.",
                self._source.topic,
                " or ".join(map(self._mapper.get_path, self._mapper.id_fields)),
                _FULL_IDENTITY_HINT,
            )

    def _build_previous_deletion(self, change: RowChange, key: RecordKey) -> list[Event]:
        envelope = change.envelope | {"op": "d"}
        return self._build_deletion(_get_previous_change(change)._replace(op="d", envelope=envelope), key)

    def _build_deletion(self, change: RowChange, key: RecordKey) -> list[Event]:
        """Return the event that deletes the row of `change`. It has no timestamp, so the log orders it."""
        hint = _FULL_IDENTITY_HINT if change.envelope or change.row else _REWRITE_HINT
        change = change._replace(row=change.row | key.columns)
        meaning = self._get_deletion_meaning(change, key)
        if meaning == _IGNORED:
            return []
        fields = self._mapper.extract_fields(change.to_record(), key, meaning)
        fields = self._mapper.extract_key_ids(key) | {
            name: value for name, value in fields.items() if value is not None
        }
        fields.pop("timestamp", None)
        if meaning.op == "delete" and not self._has_logged_ids(fields, change, key):
            paths = " and ".join(map(self._mapper.get_path, self._mapper.id_fields))
            raise BadEvent(f"the deleted row does not have its {paths}; {hint}")
        if self._source.kind == "ratings" and self._mapper.declared_types and self._lacks_type(change, key):
            raise BadEvent(f"the deleted row does not have its {self._type_column}; {hint}")
        return [self._mapper.complete_event(fields, change.row, meaning)]

    def _get_deletion_meaning(self, change: RowChange, key: RecordKey) -> EventMeaning:
        """Return what deleting the row of `change` means. Deleting a row that was no rating or item has no effect."""
        type_field = self._source.type_field
        record = change.to_record() if change.envelope else dict.fromkeys(_OP_FIELDS, "d") | change.row
        if not type_field or not self._mapper.resolve_path(record, key, type_field):  # a deleted row may lack its type
            return EventMeaning("delete")
        meaning = self._mapper.resolve_meaning(record, key)
        if meaning.op is None:
            return EventMeaning("delete", event_type=meaning.event_type)
        is_literal = type_field in _OP_FIELDS or self._source.kind == "items"
        return meaning if is_literal and meaning.op != "patch" else _IGNORED

    def _lacks_type(self, change: RowChange, key: RecordKey) -> bool:
        """Return whether the type of the deleted row is unknown. A row with no such column has no type."""
        default = None if self._source.type_field or not change.row.keys() - key.columns else "no such column"
        column = self._type_column
        return bool(column) and self._mapper.resolve_path(change.to_record(), key, str(column), default) in (None, "")

    def _has_ids_in_key(self, key: RecordKey) -> bool:
        return len(self._mapper.extract_key_ids(key)) == len(self._mapper.id_fields)

    def _has_logged_ids(self, fields: Event, change: RowChange, key: RecordKey) -> bool:
        """Return whether the ids in `fields`, from the old row of `change`, are real values and not fillers."""
        key_ids = self._mapper.extract_key_ids(key)
        ids = [fields.get(field, fields.get("items")) for field in self._mapper.id_fields if field not in key_ids]
        if all(value not in _FILLER_VALUES for value in ids):
            return True
        # An id of 0 is real in a full row: one with the other id and a further column outside the key.
        logged_count = sum(value not in _FILLER_VALUES for name, value in change.row.items() if name not in key.columns)
        return 0 in ids and any(value not in _FILLER_VALUES for value in ids) and logged_count > 1


def _get_previous_change(change: RowChange) -> RowChange:
    return change._replace(row=change.previous_row or {}, previous_row=None)
