"""Word search over item titles."""

import pytest

from tests.support.models import NOW, make_model, make_topic_dataset
from warmstart.ranking.model.catalogue import Catalogue
from warmstart.schemas.events import Item, ItemChange
from warmstart.schemas.settings import Settings
from warmstart.worker.api.lookups.titles import TitleIndex

TITLES = [
    "An Introduction to Black Holes",
    "Black Holes",
    "Holes, Black and White",
    "Wholesome Blackberries",
    "Café Culture",
    "C++ Primer",
    "Straße",
    "量子力学入門",
    "🙂",
]


@pytest.fixture(scope="module")
def catalogue():
    changes = [ItemChange(title, Item(title, "books", title)) for title in TITLES]
    changes.append(ItemChange("sku-17", Item("sku-17", "books")))
    return Catalogue(make_model(make_topic_dataset(), "blend"), Settings(), NOW).with_changes(changes, NOW)


def search_ids(catalogue, text, index=None):
    return [catalogue.get_item(row).item_id for row in (index or TitleIndex()).search(catalogue, text)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("introduction black", ["An Introduction to Black Holes"]),
        ("  black   holes ", [TITLES[1], TITLES[0], TITLES[2], TITLES[3]]),
        ("hole", [TITLES[1], TITLES[0], TITLES[2], TITLES[3]]),
        ("cafe", ["Café Culture"]),
        ("CAFÉ cult", ["Café Culture"]),
        ("strasse", ["Straße"]),
        ("力学", ["量子力学入門"]),
        ("🙂", ["🙂"]),
        ("sku", ["sku-17"]),
        ("black cafe", []),
        ("  ", []),
    ],
)
def test_titles_match_by_words_with_best_match_first(catalogue, text, expected):
    assert search_ids(catalogue, text) == expected


def test_exact_punctuation_match_ranks_first(catalogue):
    assert search_ids(catalogue, "c++")[0] == "C++ Primer"


def test_index_syncs_with_newer_and_older_catalogues(catalogue):
    index = TitleIndex()
    renamed = Item("Straße", "books", "Cafe Street")
    edited_catalogue = catalogue.with_changes(
        [ItemChange("Straße", renamed), ItemChange("Café Culture", deleted=True)], NOW
    )
    for snapshot, expected in ((catalogue, "Café Culture"), (edited_catalogue, "Straße"), (catalogue, "Café Culture")):
        assert search_ids(snapshot, "cafe", index) == [expected]
