"""Event types and orders with several lines, from sources in the shapes of Segment and GA4."""

import json
import re
import tomllib

import msgspec
import pytest

from tests.support.servers import ROOT
from warmstart.common.errors import BadEvent
from warmstart.schemas.decoding import DELETE, VIEW, decode_rating
from warmstart.schemas.settings import Settings
from warmstart.worker.kafka.topics import create_translators

NOW_MS = 1_800_000_000_000
SEGMENT_TOML = re.search(r"## Orders.*?```toml\n(.*?)```", (ROOT / "docs/sources.md").read_text(), re.DOTALL)[1]
TYPES_TOML = "event_types = { view = { hide = false }, cart = { hide = false }, purchase = {} }\n"
SOURCE_TOML = "[[sources]]\ntopic = 't'\n"
GA4_TOML = f"""{TYPES_TOML}{SOURCE_TOML}
type_field = "event_name"
types = {{ view_item = "view", remove_from_cart = "delete:cart" }}
fields = {{ user_id = "user_pseudo_id", order_id = "ecommerce.transaction_id", value = "ecommerce.purchase_revenue" }}
id_prefix = "p-"
"""


def translate_event(toml, record):
    settings = msgspec.convert(tomllib.loads(toml), Settings)
    (translator,) = create_translators(settings, "ratings").values()
    (event,) = translator(json.dumps(record).encode(), None)
    return event, settings


def decode_lines(toml, record):
    """Return (item, kind, weight, event type, order id, value) for each entry that `record` becomes."""
    event, settings = translate_event(toml, record)
    entries = decode_rating(event, None, NOW_MS, NOW_MS, settings.event_types, settings.objective)
    return [
        (entry.item, entry.kind, entry.weight, *(entry.details or ("", "", None)))
        for entry in (entries if isinstance(entries, list) else [entries])
    ]


def test_documented_segment_source_reads_single_products_and_orders():
    def decode(name, **properties):
        return decode_lines(SEGMENT_TOML, {"event": name, "userId": "ana", "properties": properties})

    assert decode("Product Added", product_id="p1") == [("p1", VIEW, 1, "cart", "", None)]
    assert decode("Product Removed", product_id="p1") == [("p1", DELETE, 1, "cart", "", None)]
    products = [{"product_id": "p1", "sku": "x", "quantity": 2, "price": 9.5, "weight": 0.3}, {"sku": 7}]
    assert decode("Order Completed", order_id="o7", products=products) == [
        ("p1", VIEW + 1, 2, "purchase", "o7", 19),
        ("7", VIEW + 1, 1, "purchase", "o7", None),
    ]


def test_ga4_items_need_no_mapping_and_share_the_remaining_revenue():
    items = [{"item_id": "a", "quantity": 2, "price": 6, "item_revenue": 10}, {"item_id": "b", "price": None}]
    record = {"user_pseudo_id": "1.2", "items": items, "ecommerce": {"transaction_id": 7, "purchase_revenue": 25}}
    assert decode_lines(GA4_TOML, record | {"event_name": "purchase"}) == [
        ("p-a", VIEW + 1, 2, "purchase", "7", 10),
        ("p-b", VIEW + 1, 1, "purchase", "7", 15),
    ]
    assert decode_lines(GA4_TOML, record | {"event_name": "remove_from_cart"}) == [
        ("p-a", DELETE, 1, "cart", "", None),
        ("p-b", DELETE, 1, "cart", "", None),
    ]


@pytest.mark.parametrize(
    "fields",
    [
        "item_id = 'lines.article', weight = 'lines.qty', price = 'lines.each'",
        "items = 'lines.article', weight = 'lines.qty', price = 'lines.each'",
        "items = 'lines', item_id = 'article', weight = 'qty', price = 'each'",
    ],
)
def test_line_fields_are_mapped_through_the_list_or_within_a_line(fields):
    record = {"user_id": "ana", "lines": [{"article": "a", "qty": 3, "each": "2.5"}, {"article": "b"}]}
    assert decode_lines(f"{SOURCE_TOML}fields = {{ {fields} }}", record) == [
        ("a", VIEW + 1, 3, "", "", 7.5),
        ("b", VIEW + 1, 1, "", "", None),
    ]


def test_event_type_and_value_are_read_only_where_types_are_declared():
    record = {"user_id": "ana", "item_id": "a", "event_type": "cart", "value": 4}
    assert decode_lines(TYPES_TOML + SOURCE_TOML, record) == [("a", VIEW, 1, "cart", "", 4)]
    with pytest.raises(BadEvent, match="value is '4', which may be a dislike"):
        decode_lines(SOURCE_TOML, record)
    toml = SOURCE_TOML + "type_field = 'kind'\ntypes.click = 'view'"
    assert decode_lines(toml, record | {"kind": "click", "event_type": "track"}) == [("a", VIEW + 1, 1, "", "", None)]


def test_only_an_order_may_lack_its_user():
    record = {"event": "Order Completed", "userId": None, "properties": {"products": ["a", "b"]}}
    assert [line[0] for line in decode_lines(SEGMENT_TOML, record)] == ["a", "b"]
    assert len(decode_lines(SEGMENT_TOML, record | {"properties": {"product_id": "a"}})) == 1
    with pytest.raises(BadEvent, match="no user_id at userId"):
        translate_event(SEGMENT_TOML, record | {"event": "Product Viewed", "properties": {"product_id": "a"}})


@pytest.mark.parametrize(
    ("products", "reason"),
    [
        ([], "must list 1 to"),
        (["a"] * 100_000, "must list 1 to"),
        ([{"name": "Lamp"}], "no items at properties.products"),
        ([["a"]], "not text or a whole number"),
        ([{"sku": "a", "price": "free"}], "price 'free' is not a number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_order_is_rejected_whole(products, reason):
    with pytest.raises(BadEvent, match=reason):
        decode_lines(SEGMENT_TOML, {"event": "Order Completed", "userId": "ana", "properties": {"products": products}})
