import json

import pytest
from jsonschema import Draft202012Validator

from warmstart.common.errors import BadEvent
from warmstart.schemas import export
from warmstart.schemas.decoding import decode_item, decode_rating

NOW_MS = 1_800_000_000_000


def load_validator(name):
    schema = json.loads((export.SCHEMA_DIRECTORY / f"{name}.schema.json").read_text())
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


def is_decodable(decode, event, *arguments):
    try:
        return bool(decode(json.dumps(event).encode(), None, NOW_MS, NOW_MS, *arguments))
    except BadEvent:
        return False


def test_schema_files_match_generated_schemas():
    stored = {path: json.loads(path.read_text()) for path in export.SCHEMA_DIRECTORY.glob("*.schema.json")}
    generated = {path: json.loads(text) for path, text in export.generate_documents().items()}
    assert stored == generated, "run: python -m warmstart.schemas.export"


@pytest.mark.parametrize(
    ("event", "expected_valid"),
    [
        ({"user_id": "ana", "item_id": 7, "rating": 4.5, "timestamp": "2026-05-01T10:00:00Z", "more": 1}, True),
        ({"op": "forget", "user_id": "ana"}, True),
        ({"op": "delete", "user_id": "ana"}, False),
        ({"op": "profile", "user_id": "ana", "interests": ["chess"], "attributes": {"age": 15}}, True),
        ({"op": "profile", "user_id": "ana", "attributes": {"home": {"town": "Ely"}}}, False),
        ({"op": "merge", "user_id": "ana", "from": 17}, True),
        ({"op": "merge", "user_id": "ana"}, False),
        ({"user_id": "", "item_id": "b1"}, False),
        ({"user_id": "ana", "item_id": None}, False),
        ({"user_id": "ana", "item_id": "b1", "rating": [5]}, False),
    ],
)
def test_rating_schema_agrees_with_decoder(event, expected_valid):
    assert load_validator("rating-event").is_valid(event) == is_decodable(decode_rating, event) == expected_valid


@pytest.mark.parametrize(
    ("event", "expected_valid"),
    [
        ({"item_id": "l9", "authors": ["Ada"], "published_at": "2026-05-01", "available": False}, True),
        ({"item_id": "l9", "op": "purge"}, False),
        ({"title": "No id"}, False),
    ],
)
def test_item_schema_agrees_with_decoder(event, expected_valid):
    assert load_validator("item-event").is_valid(event) == is_decodable(decode_item, event) == expected_valid


def test_settings_schema_validates_nested_settings():
    assert load_validator("settings").is_valid(
        {"files": {"items": {"title": "name"}}, "sources": [{"topic": "clicks"}]}
    )
    assert not load_validator("settings").is_valid({"sources": [{"topik": "clicks"}]})
