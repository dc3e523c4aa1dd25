"""Complements from trained baskets, through the Python interface, and their counts against a reference."""

from collections import defaultdict
from itertools import permutations

import numpy as np
import polars as pl
import pytest

import warmstart
from tests.support.funnel import MINUTE_MS, START_MS, get_ids, train_shop
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.objective.baskets import build_baskets, count_pair_users

ORDERS = [
    *((f"a{n}", ["camera-black", "battery"]) for n in range(6)),
    *((f"b{n}", ["camera-red", "strap"]) for n in range(4)),
    *((f"c{n}", ["tripod", "strap"]) for n in range(5)),
    *((None, ["tripod", "sandbag"]) for _ in range(3)),
    *((f"d{n}", ["camera-black", "camera-red"]) for n in range(2)),
    *(("wholesaler", ["camera-black", "candle"]) for _ in range(9)),
    *((f"e{n}", ["candle", "matches"]) for n in range(20)),
]


def make_order_lines():
    rows = [
        (user_id, item_id, "purchase", f"o{index}", START_MS + index * MINUTE_MS)
        for index, (user_id, item_ids) in enumerate(ORDERS)
        for item_id in item_ids
    ]
    return pl.DataFrame(rows, ["user_id", "item_id", "event_type", "order_id", "timestamp"], orient="row")


@pytest.fixture(scope="module")
def shop():
    lines = make_order_lines()
    views = lines.filter(item_id="battery").with_columns(item_id=pl.lit("matches"), event_type=pl.lit("view"))
    items = lines.select(pl.col("item_id").unique()).with_columns(group_id=pl.col("item_id").str.extract("(.*)-"))
    return train_shop(pl.concat([lines, views]).drop("timestamp"), items)


def test_complements_need_several_buyers_and_exclude_variants_and_views(shop):
    assert get_ids(shop.bought_together("camera-red")) == ["battery", "strap"]


def test_cart_adds_up_its_items_and_counts_guests(shop):
    assert get_ids(shop.bought_together(["camera-black", "tripod"])) == ["strap", "battery", "sandbag"]
    assert get_ids(shop.bought_together(["camera-black", "strap"], exclude=["battery"])) == ["tripod"]
    with pytest.raises(warmstart.UserError, match="no item 'lens'"):
        shop.bought_together(["tripod", "lens"])


def test_equal_times_make_a_basket_unless_they_are_missing(tmp_path):
    lines = make_order_lines().drop("event_type", "order_id").drop_nulls()
    warmstart.train(lines, encoder="none").save(tmp_path)
    assert get_ids(warmstart.load(tmp_path).bought_together("tripod")) == ["strap"]
    assert warmstart.train(lines.drop("timestamp"), encoder="none").bought_together("tripod").is_empty()


def test_pair_counts_equal_the_distinct_users_plus_earlier_counts():
    rng = np.random.default_rng(0)
    users, rows, keys = (rng.integers(limit, size=300) for limit in (25, 20, 4))
    rows_by_basket = defaultdict(set)
    for user, row, key in zip(users, rows, keys, strict=True):
        if key:
            rows_by_basket[user, key].add(row)
    users_by_pair = defaultdict(set, {(0, 1): {"earlier", "users"}})
    for (user, _), basket_rows in rows_by_basket.items():
        for pair in permutations(basket_rows, 2):
            users_by_pair[pair].add(user)
    earlier_counts = SparseRows(np.array([0, 1]), np.array([1], np.int32), np.array([2], np.float32))
    counts = count_pair_users(np.arange(20), build_baskets(users, rows, keys.astype(np.uint64)), earlier_counts, 20)
    assert dict(zip(zip(counts.row_indices, counts.keys, strict=True), counts.weights, strict=True)) == {
        pair: len(pair_users) for pair, pair_users in users_by_pair.items() if len(pair_users) > 1
    }
