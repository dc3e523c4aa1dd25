import numpy as np
import pytest

from tests.support.models import NOW, make_dataset, make_histories, make_model, make_ranker, make_topic_dataset
from warmstart.ranking.related.item_lists import (
    ItemListUpdater,
    explain_item_pairs,
    rank_next_items,
    rank_related_items,
)
from warmstart.schemas.events import Item, ItemChange

COURSE = [Item(f"l{n}", "talks", f"Lecture {n}", parent="course") for n in range(1, 13)]
STANDALONE_ITEMS = [Item(item_id, "talks") for item_id in "abcdefgh"]


def get_next_ids(ranker, item_id, size=4):
    ids = ranker.catalogue.ids
    return [ids.get_id(row) for row in rank_next_items(ranker, ids.get_rows([item_id]), size).rows[0] if row >= 0]


def get_related_ids(ranker, item_id, size=4, **options):
    ids = ranker.catalogue.ids
    return ids.get_ids(rank_related_items(ranker, ids.get_rows([item_id]), size, **options).items[0])


def apply_activity(ranker, *histories):
    return ranker.with_activity(make_histories(ranker, *histories))


@pytest.fixture(scope="module")
def unrated_ranker():
    return make_ranker(make_model(make_dataset(COURSE + STANDALONE_ITEMS)))


def test_next_list_contains_successors_but_not_predecessors(unrated_ranker):
    trained = make_ranker(
        make_model(make_dataset(STANDALONE_ITEMS, [(user, item_id, 5) for user in range(9) for item_id in "abcd"]))
    )
    for ranker in (trained, apply_activity(unrated_ranker, *[dict.fromkeys("abcd", 5)] * 9)):
        assert [get_next_ids(ranker, item_id) for item_id in "abcde"] == [["b", "c", "d"], ["c", "d"], ["d"], [], []]


def test_series_order_applies_until_several_users_outweigh_it(unrated_ranker):
    assert get_next_ids(unrated_ranker, "l3") == ["l4", "l5", "l6", "l7"]
    assert get_next_ids(apply_activity(unrated_ranker, {"l3": 5, "a": 5}), "l3", 3) == ["l4", "l5", "a"]
    ranker = apply_activity(unrated_ranker, *[{"l3": 5, "l9": 5}] * 5)
    assert get_next_ids(ranker, "l3", 2) == ["l9", "l4"]
    reasons = explain_item_pairs(ranker, 2, [8, 3], "next")
    assert [list(reason) for reason in reasons] == [["taken_next_lately", "series"], ["series"]]
    assert [sum(reason.values()) for reason in reasons] == pytest.approx(rank_next_items(ranker, [2], 2).scores[0])


def test_cooccurrence_outweighs_content_and_only_affected_lists_are_rewritten():
    new_item = Item("x", "books", "chess again", categories=("chess",))
    ranker = make_ranker(make_model(make_topic_dataset()), [ItemChange("x", new_item, arrived_at_ms=NOW)])
    updater = ItemListUpdater(4)
    list(updater.iter_changed_pages(ranker))
    histories = [{"books-baking-9": 5, "x": 5}] * 40
    assert "chess" in get_related_ids(apply_activity(ranker, histories[0]), "x")[0]
    live_ranker = apply_activity(ranker, *histories)
    assert (get_related_ids(live_ranker, "x")[0], get_related_ids(live_ranker, "books-baking-9")[0]) == (
        "books-baking-9",
        "x",
    )
    [reason] = explain_item_pairs(
        live_ranker,
        *live_ranker.catalogue.ids.get_rows(["x"]),
        live_ranker.catalogue.ids.get_rows(["books-baking-9"]),
        "items",
    )
    assert next(iter(reason)) == "liked_together_lately"
    for snapshot, expected in (
        (live_ranker, {"x", "books-baking-9"}),
        (apply_activity(ranker, *histories, histories[0]), set()),
    ):
        assert {
            item_id
            for page in updater.iter_changed_pages(snapshot)
            for item_id in live_ranker.catalogue.ids.get_ids(page.rows)
        } == expected


def test_low_quality_item_is_ranked_last(unrated_ranker):
    ratings = [(user, item_id, 1 if item_id == "l2" else 5) for user in range(50) for item_id in ("l1", "l2", "l3")]
    trained = make_ranker(make_model(make_dataset(COURSE + STANDALONE_ITEMS, ratings)))
    for ranker in (trained, apply_activity(unrated_ranker, *[{"l1": 5, "l2": 1, "l3": 5}] * 50)):
        assert get_related_ids(ranker, "l1", 19)[::18] == ["l3", "l2"]
        assert get_next_ids(ranker, "l1", 2) == ["l3", "l4"]


def test_related_items_may_come_from_another_domain():
    ranker = make_ranker(make_model(make_topic_dataset()))
    films = ranker.catalogue.domains.index("films")
    assert all(
        item_id.startswith("films-chess") for item_id in get_related_ids(ranker, "books-chess-1", 8, domain=films)
    )
    allowed = np.arange(ranker.catalogue.size) % 2 == 0
    assert allowed[
        ranker.catalogue.ids.get_rows(get_related_ids(ranker, "books-chess-1", 20, allowed=allowed, domain=films))
    ].all()
