import json

import pytest

from warmstart.common.errors import BadEvent
from warmstart.schemas.decoding import decode_item


def decode_item_with_attributes(attributes):
    return decode_item(json.dumps({"item_id": "a", "attributes": attributes}).encode(), None, 0, 0).item


def test_attributes_are_normalised():
    item = decode_item_with_attributes(
        {"tier": "free", "price": 8, "gone": None, "regions": ["uk", 44, "uk"], "sale": True}
    )
    assert repr(item.attributes) == repr({"price": 8.0, "regions": ("uk", "44"), "sale": True, "tier": "free"})


@pytest.mark.parametrize(
    "attributes, reason",
    [
        ({str(n): n for n in range(101)}, "more than 100 attributes"),
        ({"": 1}, "1 to 64"),
        ({"$or": 1}, "starts with"),
        ({"type": "talk"}, "own field"),
        ({"sku": 2**53 + 1}, "as a string"),
        ({"note": "x" * 2001}, "2000 characters"),
        ({"regions": ["uk"] * 1001}, "1000 entries"),
        ({"price": {"eur": 1}}, "attributes"),
    ],
)
def test_invalid_attribute_is_rejected(attributes, reason):
    with pytest.raises(BadEvent, match=reason):
        decode_item_with_attributes(attributes)
