"""Declared event types, orders and guests in input files."""

import numpy as np
import pytest

from tests.support.input_files import get_rating_rows, join_notes, read_inputs
from warmstart.cli.configuration import load_settings
from warmstart.common.errors import UserError

TYPES_TOML = 'objective = "purchase"\n[event_types]\nview = { hide = false }\ncart = { hide = false }\npurchase = {}\n'


def get_typed_events(dataset):
    events = dataset.events
    return [
        (dataset.items[item].item_id, dataset.type_names[type_index], hidden)
        for item, type_index, hidden in zip(events.items, events.types, events.hidden.tolist(), strict=True)
    ]


def test_column_of_declared_types_needs_no_mapping(tmp_path):
    ratings = "user_id,item_id,event_type,timestamp,hide\na,b1,view,1,\na,b1,purchase,2,\na,b2,cart,3,true\na,007,,4,\n"
    assert get_typed_events(read_inputs(tmp_path, TYPES_TOML, ratings=ratings)) == [
        ("b1", "view", False),
        ("b1", "purchase", True),
        ("b2", "cart", True),
        ("007", "", True),
    ]


def test_undeclared_types_stop_reading_unless_they_are_stray(tmp_path):
    ratings = "user_id,item_id,event_type\na,b1,cart\na,b1,remove_from_cart\n"
    with pytest.raises(UserError, match=r'(?s)delete:TYPE.*"cart" = "cart"\n"remove_from_cart" = '):
        read_inputs(tmp_path, TYPES_TOML, ratings=ratings)
    dataset = read_inputs(tmp_path, TYPES_TOML, ratings=ratings + "a,b2,view\n" * 200)
    assert len(dataset.events.users) == 201
    assert "event_type is not in `event_types`" in join_notes(dataset)


def test_removal_from_the_cart_withdraws_only_the_cart(tmp_path):
    toml = TYPES_TOML + '[files]\ntype_field = "event"\ntypes = { add = "cart", remove = "delete:cart" }'
    rows = ["b1,add", "b2,add", "b1,purchase", "b1,remove", "b2,remove", "007,remove", "007,add"]
    ratings = "user_id,item_id,event,timestamp\n" + "".join(f"a,{row},{time}\n" for time, row in enumerate(rows, 1))
    assert get_typed_events(read_inputs(tmp_path, toml, ratings=ratings)) == [
        ("b1", "purchase", True),
        ("007", "cart", False),
    ]


@pytest.mark.parametrize("meaning", ["basket", "delete:basket"])
def test_mapping_onto_an_undeclared_type_is_refused(tmp_path, meaning):
    path = tmp_path / "warmstart.toml"
    path.write_text(TYPES_TOML + '[files]\ntype_field = "event"\ntypes = { add = "cart" }')
    assert load_settings({}, {}, str(path)).objective == "purchase"
    path.write_text(path.read_text().replace('"cart"', f'"{meaning}"'))
    with pytest.raises(UserError, match=f"cannot mean '{meaning}'"):
        load_settings({}, {}, str(path))


def test_placeholder_id_is_named_and_each_of_its_orders_is_a_user_once_it_is_anonymous(tmp_path):
    rows = [f"-1,{order},b1\n" for order in range(60)] + [f"c{order},x{order},b2\n" for order in range(20)]
    ratings = "customer_id,order_id,product_id\n" + "".join(rows)
    assert "'-1' has 75% of the rows" in join_notes(read_inputs(tmp_path, ratings=ratings))
    dataset = read_inputs(tmp_path, 'anonymous_ids = ["-1"]', ratings=ratings)
    assert "anonymous_ids" not in join_notes(dataset)
    assert np.bincount(dataset.ratings.items).tolist() == [0, 60, 20]


def test_order_without_a_user_is_a_guest_and_a_view_without_one_is_skipped(tmp_path):
    rows = ["a,007,view,", ",b1,purchase,o1", ",b2,purchase,o1", ",b1,purchase,", ",b2,view,"]
    ratings = "\n".join(["user_id,item_id,event_type,order_id", *rows])
    dataset = read_inputs(tmp_path, TYPES_TOML, ratings=ratings)
    assert [row[:2] for row in get_rating_rows(dataset)] == [(0, "007"), (1, "b1"), (2, "b1"), (2, "b2")]
    assert "user_id is missing" in join_notes(dataset)
