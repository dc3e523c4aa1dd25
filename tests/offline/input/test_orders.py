"""Orders with several lines, profiles, totals and partitioned exports in input files."""

import json

import polars as pl
import pytest

from tests.support.input_files import get_rating_rows, join_notes, parse_settings, read_inputs
from warmstart.cli.commands.send import encode_rating_records
from warmstart.common.errors import UserError
from warmstart.offline.input import inputs
from warmstart.offline.input.ratings import RATINGS_SCHEMA
from warmstart.schemas.decoding import DELETE, PROFILE, VIEW, decode_rating

NOW_MS = 1_800_000_000_000
TYPES_TOML = "event_types = { cart = { hide = false }, purchase = {} }\n"
PRODUCTS = [{"product_id": "b1", "quantity": 2, "price": 1.25}, {"product_id": "007", "quantity": 1, "price": None}]
ORDER = {"userId": "ana", "timestamp": 1000, "properties": {"order_id": "o1", "total": 10, "products": PRODUCTS}}


def encode_file(path, toml):
    """Return the (key, event) pairs that `send` publishes for the ratings in `path`."""
    frames = []
    inputs.read_inputs(parse_settings(toml), [], [path], lambda table: frames.append(table.frame), False)
    return list(encode_rating_records(pl.concat(frames).select(*RATINGS_SCHEMA), 1))


def decode_file(path, toml=""):
    event_types = parse_settings(toml).event_types
    return [decode_rating(value, key, NOW_MS, NOW_MS, event_types) for key, value in encode_file(path, toml)]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    "mapping",
    [
        "items = 'properties.products'",
        "items = 'properties.products'\nitem_id = 'properties.product_id'",
        "item_id = 'properties.products.product_id'\nweight = 'properties.products.quantity'\n"
        "price = 'properties.products.price'",
    ],
)
def test_order_is_sent_as_lines_with_weights_and_values(tmp_path, suffix, mapping):
    path = tmp_path / f"orders.{suffix}"
    path.write_text(json.dumps(ORDER)) if suffix == "jsonl" else pl.DataFrame([ORDER]).write_parquet(path)
    toml = f"[files.ratings]\n{mapping}\norder_id = 'properties.order_id'\nvalue = 'properties.total'"
    assert [(entry.item, entry.weight, *entry.details) for entry in decode_file(path, toml)] == [
        ("b1", 2, "", "o1", 2.5),
        ("007", 1, "", "o1", 7.5),
    ]


def test_list_is_never_an_id_and_bracketed_text_is(tmp_path):
    rows = ['''ana,"['b1', 'b2']"''', "bo,[deleted]", ''',"[""b1"", ""007""]"''', "cy,[]", """"[1, 2]",b1""", "di,b1"]
    dataset = read_inputs(tmp_path, items="item_id\nb1\nb2\n007\n[deleted]", ratings="\n".join(["user,item", *rows]))
    assert [row[:2] for row in get_rating_rows(dataset)] == [
        *((0, "b1"), (0, "b2"), (1, "[deleted]"), (2, "b1")),
        *((3, "007"), (3, "b1")),  # a guest's order
    ]
    assert "user_id is a list" in join_notes(dataset)
    assert "must list 1 to" in join_notes(dataset)


def test_types_and_typed_removals_are_sent_and_guests_are_keyed_by_order(tmp_path):
    path = tmp_path / "events.csv"
    path.write_text("user,item,event,qty,UnitPrice,order_id\nana,b1,add,,,\nana,b1,drop,,,\nana,b2,purchase,3,2.5,o1\n")
    toml = TYPES_TOML + "[files]\ntype_field = 'event'\ntypes = { add = 'cart', drop = 'delete:cart' }\n"
    toml += "ratings.price = 'UnitPrice'"
    assert [(entry.kind, *entry.details) for entry in decode_file(path, toml)] == [
        (VIEW, "cart", "", None),
        (DELETE, "cart", "", None),
        (VIEW + 1, "purchase", "o1", 7.5),
    ]
    path.write_text(path.read_text() + ",b2,purchase,1,2.5,o2\n")
    assert [key for key, _ in encode_file(path, toml)] == [b"ana", b"ana", b"ana", b"o2"]


@pytest.mark.parametrize(
    "text",
    [
        "user_id,op,interests\nana,profile,chess|diving",
        "user_id,interests\nana,chess|diving",
        '{"op": "profile", "user_id": "ana", "interests": ["chess", "diving"]}',
    ],
)
def test_file_of_profiles_needs_no_item_id(tmp_path, text):
    (path := tmp_path / "profiles.txt").write_text(text)
    (entry,) = decode_file(path)
    assert (entry.kind, entry.profile.interests) == (PROFILE, ("chess", "diving"))


@pytest.mark.parametrize("undoing_value", ["refund", "remove_from_cart", "Order Cancelled"])
def test_unmapped_column_is_recognised_by_its_values(tmp_path, undoing_value):
    with pytest.raises(UserError, match='type_field = "se_action"'):
        read_inputs(tmp_path, ratings=f"user,item,se_action\nana,b1,product_view\nana,b1,{undoing_value}")
    assert (
        len(get_rating_rows(read_inputs(tmp_path, ratings="user,item,Financial Status\na,b1,paid\nb,b1,refunded"))) == 2
    )


def test_total_row_is_left_out_unless_it_has_a_title(tmp_path):
    dataset = read_inputs(tmp_path, items="item_id,title,price\nb1,Tea,4\nsum,Sum,5\nGrand Total,,9\n")
    assert [item.item_id for item in dataset.items] == ["b1", "sum"]
    assert "row of totals (line 4 'Grand Total')" in join_notes(dataset)


def test_max_skipped_judges_a_partitioned_export_as_a_whole(tmp_path):
    days = {f"day={day}/part-0.csv": "user,item\nana,b1\nbo,b2\n" for day in range(5)}
    guests_only = "user,item\n,b1\n,b2\n,b2\n"
    unknown_items = "user,item\nana,x\n"
    dataset = read_inputs(tmp_path, ratings=days | {"day=5/part-0.csv": guests_only, "day=6/part-0.csv": unknown_items})
    assert "day=5/part-0.csv alone would pass max_skipped" in join_notes(dataset)
    with pytest.raises(UserError, match=r"export of 6 files.* would lose 12 of its 22 rows: .*day=5/part-0.csv line 2"):
        read_inputs(tmp_path, ratings=days | {"day=5/part-0.csv": guests_only + ",b1\n" * 9})
    with pytest.raises(UserError, match=r"other\.csv has no usable row"):
        read_inputs(tmp_path, ratings=days | {"other.csv": "customer,sku\n,b1\n"})
