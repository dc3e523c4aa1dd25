import msgspec

from warmstart.schemas import limits
from warmstart.schemas.events import ItemEvent, parse_item


def test_long_text_truncation_is_idempotent():
    item = parse_item(ItemEvent("a", description=" " + "abcd " * 200_000), "books")
    assert len(item.description) == limits.MAX_TEXT_LENGTH - 1
    assert parse_item(msgspec.json.decode(msgspec.json.encode(item), type=ItemEvent), "books") == item
