import numpy as np
import pytest

from tests.support.models import NOW, make_dataset, make_model, make_ranker
from warmstart.schemas.events import Item, ItemChange


def make_series_item(item_id, title="", published="", parent="course", domain="talks"):
    return Item(item_id, domain, title, parent=parent, published_at=published)


def get_successor_ids(ranker, item_id, depth=20):
    ids = ranker.catalogue.ids
    return ids.get_ids(ranker.content.series.get_successors(ids.get_rows([item_id]), depth).keys)


@pytest.mark.parametrize(
    "items",
    [
        [
            make_series_item("c", "Lecture 2"),
            make_series_item("b", "Lecture 10: the 3 laws"),
            make_series_item("a", "lecture 11"),
        ],
        [
            make_series_item("c", "S1E9", "2020-03-01"),
            make_series_item("b", "S1E10", "2020-01-01"),
            make_series_item("a", "S2E1", "2020-02-01"),
        ],
        [
            make_series_item("c", "Top 10", "2020-01-01"),
            make_series_item("b", "Apollo 8", "2020-02-01"),
            make_series_item("a", "Farewell", "2020-03-01"),
        ],
        [make_series_item("v9"), make_series_item("v10"), make_series_item("v100")],
    ],
    ids=["titles", "numbering before dates", "dates before stray numbers", "ids"],
)
def test_series_is_ordered_by_number_or_publication_date(items):
    unrelated_items = [
        make_series_item("x", "Lecture 3", parent="other"),
        make_series_item("y", "Lecture 3", domain="books"),
        make_series_item("z", parent=""),
    ]
    ranker = make_ranker(make_model(make_dataset(unrelated_items + items[::-1]), "paper"))
    assert get_successor_ids(ranker, items[0].item_id) == [item.item_id for item in items[1:]]
    assert get_successor_ids(ranker, items[2].item_id) == get_successor_ids(ranker, "z") == []


def test_series_includes_added_items_and_skips_removed_items():
    model = make_model(make_dataset([make_series_item(str(n), f"Lecture {n}") for n in (1, 2, 3, 5, 6)]), "paper")
    changes = [
        ItemChange("4", make_series_item("4", "Lecture 4"), arrived_at_ms=NOW),
        ItemChange("2", blocked=True),
        ItemChange("5", make_series_item("5", "Lecture 5", parent=""), arrived_at_ms=NOW),
    ]
    incremental_ranker = make_ranker(model)
    for change in changes:
        incremental_ranker = make_ranker(model, [change], incremental_ranker)
    assert (
        get_successor_ids(incremental_ranker, "1")
        == get_successor_ids(make_ranker(model, changes), "1")
        == ["3", "4", "6"]
    )
    assert get_successor_ids(incremental_ranker, "5") == []
    assert incremental_ranker.content.series.get_successors(np.array([0]), 2).weights.tolist() == [1, 0.5]
