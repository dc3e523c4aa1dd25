"""Ranking for an objective, through the Python interface."""

import re

import polars as pl
import pytest

import warmstart
from tests.support.funnel import (
    CART_RATE,
    PURCHASE_RATE,
    SHOP_SETTINGS,
    generate_shop,
    get_ids,
    make_events,
    train_shop,
)
from tests.support.models import NOW, make_dataset, make_model
from warmstart.cli.configuration import load_settings_with_overrides
from warmstart.library.histories import read_history
from warmstart.ranking.model.catalogue import Catalogue
from warmstart.ranking.ranker import Ranker
from warmstart.schemas.events import Item, ItemChange


@pytest.fixture(scope="module")
def shop():
    return train_shop(generate_shop())


def test_type_values_are_the_rates_at_which_conversions_follow(shop):
    view, cart = map(float, re.search(r"view ([\d.]+), cart (\d\.\d+)", "\n".join(shop.notes)).groups())
    assert cart == pytest.approx(PURCHASE_RATE, abs=0.05)
    assert view == pytest.approx(CART_RATE * PURCHASE_RATE * 8 / 9, abs=0.02)
    assert any("own unconverted items" in note for note in shop.notes)


def test_item_that_everyone_views_and_nobody_buys_is_in_no_list(shop):
    assert "browsed" not in get_ids(shop.popular(50))
    assert "browsed" not in get_ids(shop.recommend([("tea-1", "purchase"), ("tea-2", "view")], 25))


def test_cart_outranks_view_and_purchase_is_hidden(shop):
    history = [("tea-1", "cart"), ("tea-1", "purchase"), ("tea-2", "view"), ("tea-2", "cart"), ("tea-3", "view")]
    item_ids = get_ids(shop.recommend(history, 30))
    assert item_ids[:2] == ["tea-2", "tea-3"]
    assert "tea-1" not in item_ids


@pytest.mark.parametrize(("bought", "viewed"), [("tea", "tool"), ("tool", "tea")])
def test_neighbours_of_a_purchase_outrank_those_of_a_view(shop, bought, viewed):
    history = [(f"{bought}-1", "purchase"), (f"{viewed}-1", "view")]
    item_ids = get_ids(shop.recommend(history, 10, exclude=[f"{viewed}-1"]))
    assert sum(item_id.startswith(bought) for item_id in item_ids) >= 7


def test_buy_again_lists_only_conversions(shop):
    history = [("tea-1", "purchase"), ("tea-1", "view"), ("tea-2", "cart"), ("tea-3", "view"), "tea-4"]
    assert get_ids(shop.recommend(history, seen="only")) == ["tea-1"]


def test_saved_model_keeps_its_types_and_takes_a_new_one(shop, tmp_path):
    history = [("tea-1", "purchase"), ("tea-2", "cart"), ("tea-3", "view")]
    shop.save(tmp_path)
    loaded = warmstart.load(tmp_path)
    assert loaded.recommend(history).equals(shop.recommend(history))
    with pytest.raises(warmstart.UserError, match="'wishlist' is not in `event_types`"):
        loaded.recommend([("tea-1", "wishlist")])
    extended = warmstart.load(tmp_path, event_types={"wishlist": {"hide": False}})
    assert extended.recommend(history).equals(shop.recommend(history))
    assert get_ids(extended.recommend([("tool-5", "wishlist")]))[0] == "tool-5"


def test_history_frame_may_have_types(shop):
    frame = make_events([("ana", "tea-1", "purchase"), ("ana", "tea-2", "cart")])
    assert get_ids(shop.recommend(frame))[0] == "tea-2"


@pytest.mark.parametrize(("bought", "viewed"), [("tea", "tool"), ("tool", "tea")])
def test_new_items_follow_the_purchase_rather_than_the_views(bought, viewed):
    items = [Item(f"{topic}-{number}", "shop", f"{topic} {number}") for topic in ("tea", "tool") for number in range(9)]
    settings = load_settings_with_overrides(SHOP_SETTINGS, None)
    arrivals = [ItemChange(topic, Item(topic, "shop", topic), arrived_at_ms=NOW) for topic in ("tea", "tool")]
    catalogue = Catalogue(make_model(make_dataset(items)), settings, NOW).with_changes(arrivals, NOW)
    history = read_history(
        [(f"{bought}-1", "purchase"), (f"{viewed}-1", "view"), (f"{viewed}-2", "view")], catalogue, settings
    )
    assert catalogue.ids.get_ids(Ranker(catalogue).rank(history, 2).new[0, 0]) == [bought, viewed]


def test_variants_share_their_types():
    items = pl.DataFrame({"item_id": ["shirt-m", "shirt-l", "cap"], "group_id": ["shirt", "shirt", None]})
    rows = [(f"u{user}", "cap", "purchase") for user in range(9)]
    model = train_shop(make_events(rows), items, hide_seen=False)
    carted = model.recommend([("shirt-m", "cart"), ("shirt-l", "view")])
    bought = model.recommend([("shirt-m", "cart"), ("shirt-l", "purchase"), ("shirt-m", "view")], seen="only")
    assert carted["score"][0] > model.recommend([("shirt-m", "view"), ("shirt-l", "view")])["score"][0]
    assert get_ids(bought) == ["shirt-l"]


def test_without_conversions_carts_count_for_more_than_views():
    rows = [(f"v{user}", "viewed", "view") for user in range(30)] + [
        (f"c{user}", "carted", "cart") for user in range(20)
    ]
    model = train_shop(make_events(rows))
    assert get_ids(model.popular()) == ["carted", "viewed"]


def test_without_an_objective_types_count_alike():
    events = generate_shop(user_count=40)
    typed = train_shop(events, objective=None)
    hide = pl.col("event_type") == "purchase"
    untyped = warmstart.train(events.with_columns(hide=hide).drop("event_type"), encoder="none")
    assert typed.recommend(["tea-1"]).equals(untyped.recommend(["tea-1"]))
    assert get_ids(typed.popular(1)) == ["browsed"]


def test_replay_scores_conversions():
    report = warmstart.evaluate(generate_shop(user_count=200), encoder="none", **SHOP_SETTINGS)
    assert any("Only events of the objective, purchase" in note for note in report.evaluation.notes)
    assert not any("repeats" in note for note in report.evaluation.notes)
    replay = report.scores.filter(task="replay", measure="recall@10", ranker="blend")
    assert 0 < replay["queries"].item() < 60  # about 40 users come after the split


def test_evaluation_counts_only_conversions_as_hits():
    events = generate_shop(user_count=150).drop("timestamp").filter(pl.col("item_id") != "browsed")
    buyer_count = events.filter(event_type="purchase")["user_id"].n_unique()
    scores = warmstart.evaluate(events, encoder="none", **SHOP_SETTINGS).scores
    later = scores.filter(task="later_ratings", measure="recall@10")
    assert later["queries"][0] <= 0.4 * buyer_count
    assert later.filter(ranker="blend")["value"].item() > 0.9  # every purchase follows a cart
