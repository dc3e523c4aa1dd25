from dataclasses import replace as replace_parts

import pytest

from tests.support.models import make_dataset, make_model
from warmstart.ranking.model.catalogue import Catalogue
from warmstart.ranking.model.model import pack_items
from warmstart.schemas.events import Item, ItemChange
from warmstart.schemas.settings import Settings
from warmstart.schemas.times import DAY_MS, HOUR_MS, NEVER, format_time

NOW = 20_000 * DAY_MS


def make_catalogue(*items, arrived=None, **settings):
    model = replace_parts(
        make_model(make_dataset([make_book("any")]), "paper"), items=pack_items(items, ["books"], arrived or {})
    )
    return Catalogue(model, Settings(**settings), NOW)


def make_book(item_id, published=None, **fields):
    return Item(item_id, "books", published_at="" if published is None else format_time(published), **fields)


def get_listed_ids(catalogue):
    return {catalogue.ids.get_id(row) for row in range(catalogue.size) if catalogue.listed[row]}


def get_new_ids(catalogue):
    return catalogue.ids.get_ids(catalogue.new_item_pools[0])


def test_trained_item_is_new_from_publication_or_first_arrival():
    items = (
        make_book("undated"),
        make_book("old", NOW - 31 * DAY_MS),
        make_book("recent", NOW - 29 * DAY_MS),
        make_book("streamed", 0),
    )
    assert get_new_ids(make_catalogue(*items, arrived={"streamed": NOW - DAY_MS})) == ["streamed", "recent"]


def test_streamed_item_is_new_for_thirty_days_unless_marked_not_new():
    changes = [
        ItemChange("a", make_book("a", 0), arrived_at_ms=NOW - 1),
        ItemChange("b", make_book("b", new=False), arrived_at_ms=NOW),
    ]
    catalogue = make_catalogue(make_book("known")).with_changes(
        [*changes, ItemChange("known", make_book("known", title="edited"))], NOW
    )
    assert (get_new_ids(catalogue), catalogue.next_change_ms) == (["a"], NOW + 30 * DAY_MS)
    assert get_new_ids(catalogue.with_changes([], NOW + 30 * DAY_MS - HOUR_MS)) == ["a"]
    assert get_new_ids(catalogue.with_changes([], NOW + 30 * DAY_MS)) == []


def test_new_item_pool_keeps_only_newest_items():
    changes = [
        ItemChange(item_id, make_book(item_id), arrived_at_ms=NOW - age)
        for item_id, age in {"a": 3, "b": 1, "c": 2}.items()
    ]
    assert get_new_ids(make_catalogue(make_book("old"), new_items=2).with_changes(changes, NOW)) == ["b", "c"]


def test_future_item_is_listed_and_new_from_publication_date():
    catalogue = make_catalogue(make_book("soon", NOW + 40 * DAY_MS), make_book("off", available=False))
    assert (get_listed_ids(catalogue), catalogue.next_change_ms) == (set(), NOW + 40 * DAY_MS)
    later = catalogue.with_changes([], NOW + 40 * DAY_MS)
    assert (get_listed_ids(later), get_new_ids(later)) == ({"soon"}, ["soon"])


@pytest.mark.parametrize("removal", [{"deleted": True}, {"blocked": True}])
def test_removal_does_not_mutate_earlier_snapshot(removal):
    before = make_catalogue(make_book("a"), make_book("b"))
    after = before.with_changes([ItemChange("a", **removal), ItemChange("unknown", **removal)], NOW)
    assert (get_listed_ids(before), get_listed_ids(after), after.next_change_ms) == ({"a", "b"}, {"b"}, NEVER)
    assert get_listed_ids(after.with_changes([ItemChange("a")], NOW)) == {"a", "b"}


def test_id_table_lookup_survives_resizing():
    ids = make_catalogue(make_book("a")).ids
    for step in range(12):
        ids = ids.with_ids([f"{step}/{n}" for n in range(2**step)])
    assert ids.get_rows(["a", "0/0", "11/2047", "11/2048", ""]).tolist() == [0, 1, 4095, -1, -1]


def test_attribute_and_availability_changes_keep_content_revision():
    before = make_catalogue(
        make_book("a", attributes={"price": 9.5}), make_book("b", attributes={"sale": True}), make_book("c")
    )
    edits = [
        make_book("a", attributes={"price": 8.0}),
        make_book("b", attributes={"sale": 1.0}),
        make_book("c", available=False),
    ]
    after = before.with_changes([ItemChange(item.item_id, item) for item in edits], NOW)
    assert after.revision.tolist() == before.revision.tolist()
    assert [repr(after.get_item(row)) for row in range(3)] == list(map(repr, edits))
    assert after.find_changed_attribute_rows(before).tolist() == [0, 1]
    assert (get_listed_ids(after), get_new_ids(after)) == ({"a", "b"}, [])
    last = after.with_changes(
        [ItemChange("a"), ItemChange("d", make_book("d", attributes={"price": 1.0})), ItemChange("e", make_book("e"))],
        NOW,
    )
    assert last.find_changed_attribute_rows(after).tolist() == [0, 3]
    assert last.find_changed_attribute_rows().tolist() == [1, 3]
