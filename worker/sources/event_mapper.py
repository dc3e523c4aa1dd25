"""Maps the fields and event types of a source's record to those of one of Warmstart's events."""

import math
from collections.abc import Collection
from itertools import islice
from typing import Any

from warmstart.common.errors import BadEvent
from warmstart.schemas import limits, order_lines
from warmstart.schemas.event_type_mapping import (
    EventMeaning,
    FieldHint,
    find_unmapped_feedback,
    is_partial_update,
    resolve_event_meaning,
)
from warmstart.schemas.events import parse_id
from warmstart.schemas.inputs import (
    LIST_FIELDS,
    RECORD_KEY_PATH,
    SOURCE_FIELDS,
    Source,
    get_nested_value,
    list_mapped_names,
)
from warmstart.worker.sources import debezium
from warmstart.worker.sources.keys import RecordKey
from warmstart.worker.sources.values import (
    convert_attribute,
    convert_price_to_value,
    flatten_values,
    normalise_item_event,
    parse_number,
    to_json_value,
)

Event = dict[str, Any]
_ABSENT = object()
# The fields that a user event with each `op` may have, besides its `user_id` and `timestamp`.
_FIELDS_BY_OP: dict[str | None, tuple[str, ...]] = {
    None: ("item_id", "items", "rating", "hide", "weight", "event_type", "order_id", "value", "price"),
    "delete": ("item_id", "items", "event_type", "order_id"),
    "forget": (),
    "impression": ("item_id", "items", "list", "variant"),
    "merge": ("from",),
    "unmerge": ("from",),
    "profile": ("interests", "attributes"),
}


class EventMapper:
    """Builds an event in two steps: `extract_fields` reads the record, and `complete_event` validates the result."""

    def __init__(self, source: Source, declared_types: Collection[str], objective: str | None) -> None:
        self._objective = objective
        self.source = source
        self.declared_types = declared_types
        self.id_fields = ("item_id",) if source.kind == "items" else ("user_id", "item_id")
        self._is_debezium = source.format == "debezium"
        paths = {field: list_mapped_names(mapped) for field, mapped in source.fields.items()}
        # An unmapped field is read from the path of the same name, unless that path is already in use.
        self._mapped_paths = {source.type_field, *(path for field_paths in paths.values() for path in field_paths)}
        self._mapped_paths |= {"op"} if source.types or self._is_debezium else set()
        no_default_fields = {"hide", *self._mapped_paths}
        if source.attributes or self._is_debezium:
            no_default_fields.add("attributes")
        if source.type_field is not None or not declared_types:
            no_default_fields.add("event_type")
        if not declared_types:
            no_default_fields |= {"value", "price"}
        default_paths = {field: [field] for field in SOURCE_FIELDS[source.kind] if field not in no_default_fields}
        self.paths_by_field = {
            field: field_paths for field, field_paths in (default_paths | paths).items() if field_paths
        }
        self._line_paths = paths
        self._hints: tuple[FieldHint, ...] = () if "rating" in source.fields else ("rating",)
        self._hints += ("type", "perhaps a type") if source.type_field is None else ()

    def get_path(self, field: str) -> str:
        return self.paths_by_field.get(field, ["(nowhere)"])[0]

    def resolve_path(self, record: Any, key: RecordKey, path: str, default: Any = None) -> Any:
        if path == RECORD_KEY_PATH or path.startswith(f"{RECORD_KEY_PATH}."):
            record = {RECORD_KEY_PATH: key.value}
        get_value = debezium.get_column_value if self._is_debezium else get_nested_value
        return to_json_value(get_value(record, path, default))

    def resolve_meaning(self, record: Any, key: RecordKey) -> EventMeaning:
        """Return what the type of `record` means. Without a `type_field`, that is the default meaning."""
        if not self.source.type_field:
            return EventMeaning()
        type_value = self.resolve_path(record, key, self.source.type_field)
        return resolve_event_meaning(self.source, type_value, self.declared_types)

    def extract_fields(self, record: Any, key: RecordKey, meaning: EventMeaning) -> Event:
        """Return the values of `record` by Warmstart's field names. Only attributes are validated."""
        event: Event = {}
        op = meaning.op or ("op" in self.paths_by_field and self.resolve_path(record, key, self.get_path("op"))) or None
        allowed_fields = self._get_allowed_fields(op)
        for field, paths in self.paths_by_field.items():
            if field not in allowed_fields:
                continue
            values = [
                value for path in paths if (value := self.resolve_path(record, key, path, _ABSENT)) is not _ABSENT
            ]
            if values:
                event[field] = self._merge_labels(values) if field in LIST_FIELDS else values[0]
        if op:
            event["op"] = op
        if meaning.event_type:
            event["event_type"] = meaning.event_type
        if self.source.attributes and "attributes" in allowed_fields:
            event["attributes"] = {
                name: convert_attribute(name, value, column.type)
                for name, column in self.source.get_attribute_columns().items()
                if (value := self.resolve_path(record, key, column.path, _ABSENT)) is not _ABSENT
            }
        if event.get("timestamp") == 0:  # Protobuf's default for an unset timestamp
            del event["timestamp"]
        return event

    def extract_key_ids(self, key: RecordKey) -> Event:
        """Return the ids that `key` holds, by field."""
        ids = {}
        for field in self.id_fields:
            if (path := self.get_path(field)).startswith(RECORD_KEY_PATH):
                ids[field] = self.resolve_path(None, key, path)
            elif key.columns and (field in self.source.fields or field in key.columns or len(self.id_fields) > 1):
                ids[field] = to_json_value(key.columns.get(path.rpartition(".")[2]))
            elif self.source.kind == "items":
                ids[field] = to_json_value(key.scalar)
        return {field: value for field, value in ids.items() if value is not None}

    def complete_event(self, event: Event, record: dict[str, Any], meaning: EventMeaning) -> Event:
        """Turn `event`, the extracted fields of `record`, into a valid event in place, and return it."""
        op = event.get("op")
        if self.source.kind == "items":
            return self._complete_item_event(event)
        if op is None:
            self._resolve_rating(event, record, meaning)
        if op == "impression":
            event["items"] = self._get_impression_item_ids(event.get("items"), event.pop("item_id", None))
        elif "from" in self._get_allowed_fields(op):
            event["from"] = self.parse_id(event.get("from"), "from")
        elif "item_id" in self._get_allowed_fields(op):
            self._resolve_items(event)
        is_order = event.get("order_id") is not None or (op is None and "items" in event)
        is_order |= op is None and self._objective is not None and event.get("event_type") == self._objective
        if not is_order and not self.declared_types:
            event.pop("value", None)
        if (user_id := event.pop("user_id", None)) not in (None, "") or not is_order:
            event["user_id"] = self.parse_id(user_id, "user_id")
        return event

    def parse_id(self, value: Any, field: str) -> str:
        if value is None or value == "":
            raise BadEvent(f"there is no {field} at {self.get_path(field)}")
        if isinstance(value, bool | float | dict | list):
            raise BadEvent(f"the {field} at {self.get_path(field)} is not text or a whole number")
        return parse_id(value.hex() if isinstance(value, bytes) else value, field)

    def _get_allowed_fields(self, op: Any) -> tuple[str, ...]:
        if self.source.kind == "items":
            return ("item_id", "timestamp") if op == "delete" else SOURCE_FIELDS["items"]
        return ("user_id", "timestamp", *_FIELDS_BY_OP.get(op and str(op), ()))

    def _merge_labels(self, values: list[Any]) -> Any:
        """Return the labels in all `values` as one list, or a placeholder if any of them is one."""
        if self._is_debezium:
            values = list(map(debezium.parse_json_column, values))
        return next(filter(debezium.is_unchanged_placeholder, values), None) or list(flatten_values(values))

    def _complete_item_event(self, event: Event) -> Event:
        if not self.source.types and is_partial_update(event.keys()):
            event["op"] = "patch"
        normalise_item_event(event)
        event["item_id"] = self._parse_item_id(event.get("item_id"), "item_id")
        if self.source.domain and not event.get("domain") and event.get("op") != "patch":
            event["domain"] = self.source.domain
        return event

    def _resolve_rating(self, event: Event, record: dict[str, Any], meaning: EventMeaning) -> None:
        """Set the `rating` and `hide` fields of `event`, or raise `BadEvent` if a rating seems to be missing.

        An event without a rating or a declared type counts as a view, which would turn a dislike into a like.
        """
        source = self.source
        rating = event.pop("rating", _ABSENT)
        if meaning.hide is not None:
            event["hide"] = meaning.hide
        if source.types and not meaning.requires_rating:
            rating = meaning.rating
        elif rating is _ABSENT or rating is None:
            is_typed = bool(self.declared_types and event.get("event_type"))
            if meaning.requires_rating or (rating is _ABSENT and source.fields.get("rating") and not is_typed):
                raise BadEvent(f"there is no rating at {self.get_path('rating')}")
            if not is_typed and (unmapped_feedback := find_unmapped_feedback(record, self._hints, self._mapped_paths)):
                raise BadEvent(
                    f"{unmapped_feedback}, which may be a dislike; map it as the source's `rating` or `type_field`"
                )
            rating = None
        elif isinstance(rating, float) and not math.isfinite(rating):
            raise BadEvent(f"the rating at {self.get_path('rating')} is not a number")
        elif parse_number(rating) in source.get_unrated_values():
            rating = None
        if rating is not None:
            event["rating"] = rating

    def _resolve_items(self, event: Event) -> None:
        """Give `event` either a valid `item_id` or the lines of an order as its `items`."""
        id_field = "item_id" if event.get("items") is None or event.get("item_id") else "items"
        lines = order_lines.extract_order_lines(event, self._line_paths)
        if lines:
            lines = [{field: to_json_value(value) for field, value in line.items()} for line in lines]
        for line in lines or [event]:
            line["item_id"] = self._parse_item_id(line.get("item_id"), id_field)
            convert_price_to_value(line)
        if lines:
            event.pop("price", None)
            event["items"] = lines

    def _get_impression_item_ids(self, items: Any, item_id: Any) -> list[str]:
        """Return an impression's item ids, from either a list of `items` or a single `item_id`."""
        if items is None and item_id is None:
            raise BadEvent(
                f"there are no items at {self.get_path('items')}, and no item_id at {self.get_path('item_id')}"
            )
        field, entries = ("item_id", item_id) if items is None else ("items", items)
        return [
            self._parse_item_id(order_lines.read_line(entry, self._line_paths).get("item_id"), field)
            for entry in islice(flatten_values(entries), limits.MAX_IMPRESSION_ITEMS)
        ]

    def _parse_item_id(self, value: Any, field: str) -> str:
        return self.source.id_prefix + self.parse_id(to_json_value(value), field)
