"""Generates the JSON Schema files in this directory from the types: `python -m warmstart.schemas.export`."""

import json
from pathlib import Path

import msgspec

from warmstart.schemas.events import LINK_OPS, ItemEvent, RatingEvent
from warmstart.schemas.lists import StoredList
from warmstart.schemas.settings import Settings

SCHEMA_DIRECTORY = Path(__file__).parent
_TYPES = {"rating-event": RatingEvent, "item-event": ItemEvent, "stored-list": StoredList, "settings": Settings}

# Constraints that decoding enforces in addition to the types.
_NOT_EMPTY = {"type": ["string", "integer"], "minLength": 1}
_EXTRA_CONSTRAINTS: dict[str, dict] = {
    "rating-event": {
        "anyOf": [
            {"properties": {"user_id": _NOT_EMPTY}, "required": ["user_id"]},
            {  # a guest's order
                "properties": {"user_id": {"enum": [None, ""]}, "op": {"enum": ["delete", None]}},
                "anyOf": [{"required": [name]} for name in ("order_id", "items", "event_type")],
            },
        ],
        "if": {"properties": {"op": {"enum": ["forget", "profile", *LINK_OPS]}}, "required": ["op"]},
        "then": {
            "if": {"properties": {"op": {"enum": LINK_OPS}}},
            "then": {"properties": {"from": _NOT_EMPTY}, "required": ["from"]},
        },
        "else": {
            "anyOf": [
                {"properties": {"item_id": _NOT_EMPTY}, "required": ["item_id"]},
                {"properties": {"items": {"type": "array"}}, "required": ["items"]},
            ]
        },
    },
    "item-event": {"properties": {"item_id": _NOT_EMPTY}},
}


def generate_documents() -> dict[Path, str]:
    """Return the text of each JSON Schema file, by path."""
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    schemas = {
        name: dialect | _EXTRA_CONSTRAINTS.get(name, {}) | msgspec.json.schema(struct_type)
        for name, struct_type in _TYPES.items()
    }
    return {
        SCHEMA_DIRECTORY / f"{name}.schema.json": json.dumps(schema, indent=2) + "\n"
        for name, schema in schemas.items()
    }


if __name__ == "__main__":
    for path, text in generate_documents().items():
        path.write_text(text, "utf-8")
