"""Lists for histories of new items, and in catalogues where most items are sold."""

from dataclasses import replace

import msgspec
import numpy as np
import pytest

from tests.support.models import NOW, make_dataset, make_histories, make_model, make_ranker, rank_item_ids
from warmstart.offline.data.coviews import build_coview_factors
from warmstart.offline.training.cold_items.content_lift import fit_content_lift
from warmstart.ranking.related.item_lists import ItemListUpdater, explain_item_pairs, rank_related_items
from warmstart.schemas.events import Item, ItemChange

KINDS = ("bike", "sofa", "lamp", "piano", "tent", "drill")
ADS_PER_KIND = 170
IN_STOCK_PER_KIND = 10


def make_ad(kind, number):
    rng = np.random.default_rng([number, *kind.encode()])
    words = " ".join(f"word{index}" for index in rng.integers(60, size=3))
    return Item(f"{kind}-{number}", "ads", title=words, categories=(kind,))


def make_ad_dataset():
    """Return ads of which each user views four of one kind, and one of any kind. Low numbers are more popular."""
    rng = np.random.default_rng(0)
    items = [make_ad(kind, number) for kind in KINDS for number in range(ADS_PER_KIND)]
    shares = 1 / np.arange(10, ADS_PER_KIND + 10)
    ratings = [
        (user, f"{kind}-{rng.choice(ADS_PER_KIND, p=shares / shares.sum())}", None)
        for user in range(400)
        for kind in [KINDS[user % len(KINDS)]] * 4 + [rng.choice(KINDS)]
    ]
    return make_dataset(items, [ratings[index] for index in rng.permutation(len(ratings))])


def is_in_stock(item):
    return int(item.item_id.split("-")[1]) % (ADS_PER_KIND // IN_STOCK_PER_KIND) == 12


def get_kinds(item_ids):
    return {item_id.split("-")[0] for item_id in item_ids}


def to_arrivals(items):
    return [ItemChange(item.item_id, item, arrived_at_ms=NOW) for item in items]


def get_sales(model):
    items = map(model.get_item, range(model.ids.size))
    return [
        ItemChange(item.item_id, msgspec.structs.replace(item, available=False))
        for item in items
        if not is_in_stock(item)
    ]


@pytest.fixture(scope="module")
def model():
    return make_model(make_ad_dataset())


@pytest.fixture(scope="module", params=["most are sold", "all are replaced"])
def depleted_ranker(model, request):
    if request.param == "most are sold":
        return make_ranker(model, get_sales(model))
    deletions = [ItemChange(model.ids.get_id(row), deleted=True) for row in range(model.ids.size)]
    arrivals = to_arrivals(make_ad(kind, 1000 + number) for kind in KINDS for number in range(IN_STOCK_PER_KIND))
    return make_ranker(model, deletions + arrivals)


@pytest.mark.parametrize("history_length", [1, 5, 30])
def test_history_of_streamed_items_gets_items_of_its_kind(model, history_length):
    for kind in KINDS:
        items = [make_ad(kind, 1000 + number) for number in range(history_length)]
        history = dict.fromkeys(item.item_id for item in items)
        assert get_kinds(rank_item_ids(make_ranker(model, to_arrivals(items)), history, "ads")) == {kind}


def test_own_views_of_streamed_items_do_not_cover_them(model):
    items = [make_ad("tent", 1000 + number) for number in range(12)]
    ranker = make_ranker(model, to_arrivals(items))
    history = dict.fromkeys(item.item_id for item in items)
    ranker = ranker.with_activity(make_histories(ranker, history, history))
    assert get_kinds(rank_item_ids(ranker, history, "ads")) == {"tent"}


def test_streamed_item_of_unknown_kind_leads_to_other_streamed_items(model):
    ranker = make_ranker(model, to_arrivals(make_ad(kind, number) for kind in ("kayak", "oven") for number in range(6)))
    assert get_kinds(rank_item_ids(ranker, {"kayak-0": None}, "ads", 5)) == {"kayak"}


def test_streamed_item_without_content_leaves_popular_list(model):
    ranker = make_ranker(model, to_arrivals([Item("blank", "ads")]))
    assert rank_item_ids(ranker, {"blank": None}, "ads") == rank_item_ids(ranker, {}, "ads")


def test_third_lecture_follows_first_two_of_new_course(model):
    lectures = [
        Item(f"lecture-{number}", "ads", title=f"Tuning, lecture {number}", categories=("piano",), parent="tuning")
        for number in range(1, 13)
    ]
    ranker = make_ranker(model, to_arrivals(lectures))
    item_ids = rank_item_ids(ranker, dict.fromkeys(["lecture-1", "lecture-2"]), "ads", 2)
    assert item_ids == ["lecture-3", "lecture-4"]


def test_lift_is_one_if_content_is_unrelated_to_views(model):
    # 17 in 25 co-views are within a kind, which has a sixth of all views.
    assert model.cold_start.content_lift == pytest.approx(17 / 25 * len(KINDS), rel=0.15)
    coviews = build_coview_factors(make_ad_dataset(), model.items.domain)
    similar = model.features.similar
    offsets = np.random.default_rng(0).integers(1, model.ids.size, len(similar.keys))
    shuffled = similar._replace(keys=(similar.row_indices + offsets) % model.ids.size)
    assert fit_content_lift(shuffled, coviews, model.items.domain, 0) < 1.3


def test_content_without_lift_leaves_popular_list(model):
    model = replace(model, cold_start=model.cold_start._replace(content_lift=1.0))
    ranker = make_ranker(model, to_arrivals([make_ad("tent", 1000)]))
    assert rank_item_ids(ranker, {"tent-1000": None}, "ads") == rank_item_ids(ranker, {}, "ads")


def test_buyer_gets_items_in_stock_of_same_kind(depleted_ranker):
    item_ids = [
        rank_item_ids(depleted_ranker, {f"{kind}-{number}": None}, "ads", 5)
        for kind in KINDS
        for number in range(1, 11)
    ]
    is_same_kind = [item_id.startswith(KINDS[index // 10]) for index, ids in enumerate(item_ids) for item_id in ids]
    assert np.mean(is_same_kind) >= 5 / 6  # the share of their own kind in the training users' views


def test_sold_item_is_related_to_items_in_stock_of_same_kind(depleted_ranker):
    ids = depleted_ranker.catalogue.ids
    for kind in KINDS:
        [row] = ids.get_rows([f"{kind}-1"])
        lists = rank_related_items(depleted_ranker, [row], 10)
        assert sum(item_id.startswith(kind) for item_id in ids.get_ids(lists.items[0, :5])) >= 4
        reasons = explain_item_pairs(depleted_ranker, row, lists.items[0], "items")
        if not depleted_ranker.catalogue.is_new.any():
            assert [sum(reason.values()) for reason in reasons] == pytest.approx(lists.scores[0], abs=1e-4)


def test_reasons_add_up_to_scores_and_cite_similar_item(depleted_ranker):
    history = make_histories(depleted_ranker, {"sofa-1": None, "drill-2": None})
    lists = depleted_ranker.rank(history, 6)
    reasons = depleted_ranker.explain(history, lists.items[0, 0])
    assert [reason.score for reason in reasons] == pytest.approx(lists.scores[0, 0], rel=0.02)
    ids = depleted_ranker.catalogue.ids
    for item_id, reason in zip(ids.get_ids(lists.items[0, 0]), reasons, strict=True):
        assert get_kinds([ids.get_id(reason.top_sources["content"])]) == get_kinds([item_id])


def test_stored_item_lists_follow_sales_and_restocking(model):
    sales = get_sales(model)
    restocks = [ItemChange(sale.item_id) for sale in sales]
    updater = ItemListUpdater(10)
    stored = np.full((model.ids.size, 10), -1)
    ranker = None
    for changes in (sales[::4], sales[1::4], sales, restocks[::9], restocks):
        ranker = make_ranker(model, changes, ranker)
        for page in updater.iter_changed_pages(ranker):
            stored[page.rows] = page.lists.items
        np.testing.assert_array_equal(stored, rank_related_items(ranker, np.arange(model.ids.size), 10).items)
