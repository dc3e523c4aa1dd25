"""Items' lists under `[item_lists]` and with groups of variants."""

import msgspec
import numpy as np
import pytest

from tests.support.models import NOW, TOPICS, make_histories, make_ranker
from tests.support.shop import SIZES, get_group_ids, get_shop_model, make_variant
from warmstart.ranking.pipeline import Pipeline
from warmstart.ranking.policy.rules import Rules
from warmstart.ranking.related.item_lists import ItemListUpdater
from warmstart.schemas.events import ItemChange, Patch
from warmstart.schemas.rules import ItemListSettings

LIST_SIZE = 4
SAME_CITY = {"filter": {"city": {"$item": "city"}}}


def make_rules(settings):
    return Rules.from_item_settings(msgspec.convert(settings, ItemListSettings), LIST_SIZE, NOW)


def get_item_ids(ranker, *fields):
    return [ranker.catalogue.ids.get_ids(rows[rows >= 0]) for rows in fields]


def write_lists(updater, ranker, rules):
    """Return, by item id, the `items`, `new` and `next` that `updater` would store."""
    return {
        ranker.catalogue.ids.get_id(row): get_item_ids(ranker, page.lists.items[n], page.lists.new[n], page.next[n])
        for page in updater.iter_changed_pages(ranker, rules)
        for n, row in enumerate(page.rows)
    }


def rank_on_request(pipeline, item_id, rules):
    (row,) = pipeline.catalogue.ids.get_rows([item_id])
    related = pipeline.rank_related(row, rules, LIST_SIZE)
    return get_item_ids(pipeline.ranker, related.items, related.new, pipeline.rank_next(row, rules, LIST_SIZE).items)


def make_arrivals(topic, number):
    variants = (make_variant(topic, number, size) for size in SIZES)
    return [ItemChange(item.item_id, item, arrived_at_ms=NOW) for item in variants]


def test_every_field_obeys_the_filter_and_holds_no_variant_of_the_item():
    ranker = make_ranker(get_shop_model(), [change for n in (8, 9, 10) for change in make_arrivals("chess", n)])
    lists = write_lists(ItemListUpdater(LIST_SIZE), ranker, make_rules(SAME_CITY))
    assert len(lists) == ranker.catalogue.size
    assert all(lists["chess0-s"]) and lists["chess0-s"] == lists["chess0-l"]
    for item_id, fields in lists.items():
        (group_id,) = get_group_ids([item_id])
        assert len(fields[0]) == LIST_SIZE
        for group_ids in map(get_group_ids, fields):
            assert len({group_id, *group_ids}) == len(group_ids) + 1
            assert all(int(other[-1]) % 2 == int(group_id[-1]) % 2 for other in group_ids)


def test_item_that_lacks_the_attribute_has_empty_lists():
    ranker = make_ranker(get_shop_model(), [ItemChange("chess0-s", patch=Patch({}, {"city": None}))])
    for raw_filter in ({"city": {"$item": "city"}}, {"city": {"$ne": {"$item": "city"}}}):
        assert rank_on_request(Pipeline(ranker), "chess0-s", make_rules({"filter": raw_filter})) == [[], [], []]


def generate_change(rng):
    item = make_variant(TOPICS[rng.integers(2)], int(rng.integers(12)), str(rng.choice(SIZES)))
    other = make_variant(TOPICS[rng.integers(2)], int(rng.integers(12)), "s")
    fields = [
        {},
        {"available": False},
        {"attributes": other.attributes},
        {"group_id": other.group_id},
        {"group_id": ""},
    ]
    item = msgspec.structs.replace(item, **fields[rng.integers(len(fields))])
    is_trained = get_shop_model().ids.get_rows([item.item_id])[0] >= 0
    if rng.random() < 0.1:
        return ItemChange(item.item_id, deleted=True)
    return ItemChange(item.item_id, item, arrived_at_ms=None if is_trained else NOW)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        SAME_CITY | {"max_per": {"brand": 1}},
        {"filter": {"price": {"$lte": {"$item": "price"}}, "size": {"$ne": "m"}}, "rank_by_value": "price"},
        {"boost": [{"filter": {"brand": {"$item": "brand"}}, "by": 5}]},
    ],
)
def test_incrementally_stored_lists_equal_those_ranked_on_request(settings):
    rng = np.random.default_rng(1)
    rules = make_rules(settings)
    updater = ItemListUpdater(LIST_SIZE)
    ranker = make_ranker(get_shop_model())
    stored = write_lists(updater, ranker, rules)
    for step in range(30):
        if step % 5 == 4:
            histories = [{generate_change(rng).item_id: 5 for _ in range(3)} for _ in range(10)]
            ranker = ranker.with_activity(make_histories(ranker, *histories))
        else:
            ranker = make_ranker(get_shop_model(), [generate_change(rng)], ranker)
        stored |= write_lists(updater, ranker, rules)
        pipeline = Pipeline(ranker)
        catalogue = ranker.catalogue
        rows = [row for row in range(catalogue.size) if row not in catalogue.deleted]
        for item_id in catalogue.ids.get_ids(rng.choice(rows, 10, replace=False)):
            assert stored[item_id] == rank_on_request(pipeline, item_id, rules), (step, item_id)
