"""Lists over groups of variants, caps on any attribute, and ranking by value."""

from collections import Counter

import msgspec
import numpy as np
import pytest

from tests.support.models import NOW, make_dataset, make_histories, make_model, make_ranker
from tests.support.shop import SIZES, get_group_ids, get_shop_model, make_shop_dataset, make_variant
from warmstart.offline.data.groups import drop_variants
from warmstart.ranking.core.batches import EMPTY_BATCH
from warmstart.ranking.pipeline import Pipeline
from warmstart.ranking.policy.rules import Rules
from warmstart.schemas.events import Item, ItemChange, Patch
from warmstart.schemas.rules import ListSettings


def make_pipeline(*changes):
    return Pipeline(make_ranker(get_shop_model(), changes))


def make_patch(item_id, attributes=None, **fields):
    return ItemChange(item_id, patch=Patch(fields, attributes or {}))


def make_rules(**settings):
    return Rules.from_settings(msgspec.convert({"size": 10, "domains": ["shop"]} | settings, ListSettings), 10)


def get_item_ids(pipeline, rows):
    return pipeline.catalogue.ids.get_ids(rows[rows >= 0])


def rank_item_ids(pipeline, history, **settings):
    """Return a user's list, after checking that the stored list equals the list for a single request."""
    histories = make_histories(pipeline.ranker, history) if isinstance(history, dict) else history
    rules = make_rules(**settings)
    item_ids = get_item_ids(pipeline, pipeline.rank_for_user(histories, rules, rules.size).items)
    assert get_item_ids(pipeline, pipeline.rank_for_users(histories, [rules]).items) == item_ids
    return item_ids


def test_list_holds_the_best_selling_variant_of_each_group():
    pipeline = make_pipeline()
    for item_ids in (rank_item_ids(pipeline, {}), rank_item_ids(pipeline, {"chess5-s": 5})):
        assert len(set(get_group_ids(item_ids))) == 10
        assert all(item_id.endswith("-m") for item_id in item_ids)


@pytest.mark.parametrize("settings", [{}, {"max_per": {"brand": 3}}, {"ranker": "trending"}])
def test_seen_variant_hides_its_group(settings):
    assert "chess0" in get_group_ids(rank_item_ids(make_pipeline(), {"chess1-l": 5}, **settings))
    assert "chess0" not in get_group_ids(rank_item_ids(make_pipeline(), {"chess1-l": 5, "chess0-s": None}, **settings))


@pytest.mark.parametrize("settings", [{"seen": "allow"}, {"seen": "only"}, {"pin": ["chess0-l"]}])
def test_disliked_variant_hides_its_group_even_if_another_is_liked(settings):
    item_ids = rank_item_ids(make_pipeline(), {"chess1-l": 5, "chess0-s": 1, "chess0-m": 5}, **settings)
    assert item_ids and "chess0" not in get_group_ids(item_ids)


def test_excluded_variant_excludes_its_group():
    pipeline = make_pipeline()
    top_ids = get_item_ids(pipeline, pipeline.rank_popular(make_rules(), 10).items)
    excluded = pipeline.catalogue.ids.get_rows([top_ids[0].replace("-m", "-s")])
    assert get_item_ids(pipeline, pipeline.rank_popular(make_rules(), 9, excluded).items) == top_ids[1:]


def test_any_variant_in_a_history_gives_the_same_list():
    new_size = ItemChange("chess4-xl", make_variant("chess", 4, "xl"), arrived_at_ms=NOW)
    pipeline = make_pipeline(new_size)
    expected = rank_item_ids(pipeline, {"chess4-m": 5})
    assert all("chess" in item_id for item_id in expected[:7])
    for history in ({"chess4-s": 5}, {"chess4-xl": 5}, {"chess4-s": 5, "chess4-l": None}):
        assert rank_item_ids(pipeline, history) == expected
    assert not pipeline.catalogue.is_new.any()  # a new size is no new product


def test_another_variant_takes_the_rank_of_an_unavailable_or_filtered_one():
    expected = rank_item_ids(make_pipeline(), {"chess5-s": 5})
    group = get_group_ids(expected)[0]
    pipeline = make_pipeline(make_patch(f"{group}-m", available=False), ItemChange(f"{group}-s", blocked=True))
    assert rank_item_ids(pipeline, {"chess5-s": 5}) == [f"{group}-l", *expected[1:]]
    for settings in ({"filter": {"size": "s"}}, {"boost": [{"filter": {"size": "s"}, "by": 2}]}):
        actual = rank_item_ids(make_pipeline(), {"chess5-s": 5}, **settings)
        assert actual == [item_id.replace("-m", "-s") for item_id in expected]
    sold_out = make_pipeline(*(make_patch(f"{group}-{size}", available=False) for size in SIZES))
    assert rank_item_ids(sold_out, {"chess5-s": 5})[:9] == expected[1:]


def test_user_gets_their_own_variant_again():
    history = {"chess0-s": 5, "chess1-l": 5}
    assert sorted(rank_item_ids(make_pipeline(), history, seen="only")) == [*history]
    assert {*history} <= {*rank_item_ids(make_pipeline(), history, seen="allow")}


def test_pinned_variant_replaces_its_group():
    item_ids = rank_item_ids(make_pipeline(), {"chess5-s": 5}, pin=["chess0-l", "chess0-s"])
    assert item_ids[0] == "chess0-l" and len(set(get_group_ids(item_ids))) == 10


def test_reranking_keeps_one_of_the_given_variants():
    pipeline = make_pipeline()
    rows = pipeline.catalogue.ids.get_rows(["baking0-s", "chess0-l", "chess0-s"])
    lists = pipeline.rerank(make_histories(pipeline.ranker, {"chess1-s": 5}), rows, make_rules())
    assert get_item_ids(pipeline, lists.items) == ["chess0-l", "baking0-s"]


@pytest.mark.parametrize("ranker_name", ["blend", "paper"])
@pytest.mark.parametrize("is_grouped_at_training", [True, False])
def test_group_is_as_popular_as_its_variants_together(ranker_name, is_grouped_at_training):
    items = [Item(f"shirt-{size}", "shop", group_id="shirt" * is_grouped_at_training) for size in SIZES]
    ratings = [(user, f"shirt-{SIZES[user % 3]}", 5) for user in range(12)] + [
        (user, "hat", 5) for user in range(12, 20)
    ]
    model = make_model(make_dataset([*items, Item("hat", "shop")], ratings), ranker_name)
    changes = [make_patch(item.item_id, group_id="shirt") for item in items]
    pipeline = Pipeline(make_ranker(model, changes, make_ranker(model)).with_activity(EMPTY_BATCH))
    assert get_group_ids(rank_item_ids(pipeline, {})) == ["shirt", "hat"]


def test_live_events_count_once_for_each_user_and_group():
    ranker = make_ranker(get_shop_model())
    recent = make_histories(ranker, {"chess7-s": 5, "chess7-l": 5}, {"chess7-l": 5})
    row = ranker.catalogue.groups.get_primary_row(ranker.catalogue.ids.get_rows(["chess7-s"])[0])
    assert ranker.with_activity(recent).live.counts.likes[row] == ranker.live.counts.likes[row] + 2


def test_variant_that_leaves_its_group_is_ranked_by_its_content():
    pipeline = make_pipeline(make_patch("chess3-s", group_id=""))
    (row,) = pipeline.catalogue.ids.get_rows(["chess3-s"])
    assert get_item_ids(pipeline, pipeline.rank_related(row, make_rules(), 10).items)[0] == "chess3-m"


def test_groups_do_not_depend_on_the_order_of_changes():
    changes = [ItemChange(f"chess9-{size}", make_variant("chess", 9, size), arrived_at_ms=NOW) for size in SIZES]
    changes += [make_patch("chess0-m", group_id="chess1"), make_patch("chess2-s", group_id="chess9")]
    at_once = make_pipeline(*changes)
    ranker = make_ranker(get_shop_model())
    for change in reversed(changes):
        ranker = make_ranker(get_shop_model(), [change], ranker)
    one_by_one = Pipeline(ranker.with_activity(EMPTY_BATCH))
    assert rank_item_ids(one_by_one, {"chess9-l": 5}, size=40) == rank_item_ids(at_once, {"chess9-l": 5}, size=40)


def test_evaluation_sees_one_item_for_each_group():
    dataset = make_shop_dataset()
    dataset.items[1] = msgspec.structs.replace(dataset.items[1], available=False)
    products = drop_variants(dataset, NOW)
    assert len(products.items) == len(dataset.items) // len(SIZES) and all(item.available for item in products.items)
    group_ids, expected = (
        np.array([item.group_id for item in data.items])[data.events.items] for data in (products, dataset)
    )
    assert np.array_equal(group_ids, expected)


@pytest.mark.parametrize(
    ("max_per", "length"), [({"brand": 2}, 6), ({"price": 1}, 8), ({"domain": 4}, 4), ({"brand": 3, "city": 2}, 4)]
)
def test_caps_apply_to_any_attribute(max_per, length):
    pipeline = make_pipeline()
    items = [
        pipeline.catalogue.get_item(row)
        for row in pipeline.catalogue.ids.get_rows(rank_item_ids(pipeline, {}, max_per=max_per))
    ]
    assert len(items) == length
    for field, limit in max_per.items():
        assert max(Counter(item.attributes.get(field, item.domain) for item in items).values()) <= limit


def test_cap_on_parent_ignores_items_without_one():
    pipeline = make_pipeline(*(make_patch(f"chess{n}-m", parent="openings") for n in range(4)))
    group_ids = get_group_ids(rank_item_ids(pipeline, {"chess7-m": 5}, max_per={"parent": 1}))
    assert len({*group_ids} & {f"chess{n}" for n in range(4)}) == 1
    assert {"chess4", "chess5", "chess6"} <= {*group_ids}


def test_ranking_by_value_multiplies_scores_by_the_attribute():
    pipeline = make_pipeline(make_patch("chess6-m", {"price": 500.0}), make_patch("chess0-m", {"price": None}))
    history = make_histories(pipeline.ranker, {"chess7-m": 5})
    plain, by_value = (
        pipeline.rank_for_user(history, make_rules(size=31, **settings), 31)
        for settings in ({}, {"rank_by_value": "price"})
    )
    prices = [pipeline.catalogue.get_item(row).attributes.get("price", 0) for row in plain.items]
    expected = dict(zip(plain.items.tolist(), plain.scores * prices, strict=True))
    assert get_item_ids(pipeline, by_value.items)[0] == "chess6-m"
    assert get_item_ids(pipeline, by_value.items).index("chess0-m") >= 6
    ratios = [
        score / expected[row]
        for row, score in zip(by_value.items.tolist(), by_value.scores, strict=True)
        if expected[row]
    ]
    assert ratios == pytest.approx([ratios[0]] * 30, rel=1e-4)
