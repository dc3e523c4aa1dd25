import csv
import io

import pytest

from tests.support.input_files import get_rating_rows, join_notes, read_inputs
from warmstart.common.errors import UserError
from warmstart.schemas.events import Item


def build_items_csv(column, *cells):
    csv.writer(buffer := io.StringIO()).writerows([("id", column), *enumerate(cells)])
    return buffer.getvalue()


def read_publication_dates(directory, *cells, toml=""):
    return [
        item.published_at for item in read_inputs(directory, toml, items=build_items_csv("published_at", *cells)).items
    ]


@pytest.mark.parametrize(
    ("expected", "date_strings"),
    [
        (
            "2024-01-31T00:00:00Z",
            "2024-01-31|2024/1/31|20240131|31.01.2024|31/01/2024|31 Jan 2024|31-JAN-2024|January 31st, 2024"
            "|Jan 31, 2024|2024年1月31日|1706659200|1706659200000|1.7066592e9",
        ),
        (
            "2024-01-31T13:05:00Z",
            "2024-01-31T13:05:00Z|2024-01-31 13:05|2024-01-31 13:05:00.000000 UTC|2024-01-31T18:35:00+05:30"
            "|2024-01-31 08:05:00-05|2024-01-31 14:05:00 +0100|1/31/2024 1:05 PM|Wed, 31 Jan 2024 13:05:00 GMT"
            "|20240131130500",
        ),
        ("1995-01-01T00:00:00Z", "1995|1995.0|1995-01|January 1995"),
        ("", "|NULL|n/a|0000-00-00"),
    ],
)
def test_common_date_formats_are_parsed(tmp_path, expected, date_strings):
    cells = date_strings.split("|")
    assert read_publication_dates(tmp_path, *cells) == [expected] * len(cells)


def test_date_order_is_inferred_from_column(tmp_path):
    assert read_publication_dates(tmp_path, "01/02/2024", "13/02/2024")[0].startswith("2024-02-01")
    assert read_publication_dates(tmp_path, "01/02/2024", "02/13/2024")[0].startswith("2024-01-02")
    assert read_publication_dates(tmp_path, "01.02.2024")[0].startswith("2024-02-01")
    assert read_publication_dates(tmp_path, "01/02/2024", toml="files.date_order = 'month-first'")[0].startswith(
        "2024-01-02"
    )


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["2024-05-05", "01/02/2024"], "line 3: published_at '01/02/2024'.*date_order"),
        (["13/02/2024", "02/13/2024"], "date_order"),
        (["45321", "45322"], "line 2: published_at '45321' looks like a spreadsheet's day number"),
        (["01/02/03", "2024-02-30", "12"], "line 2: published_at '01/02/03' and most of its column cannot be read"),
    ],
)
def test_ambiguous_date_raises_error(tmp_path, cells, message):
    with pytest.raises(UserError, match=message):
        read_publication_dates(tmp_path, *cells)


def test_timestamps_accept_years_and_small_epoch_times(tmp_path):
    assert get_rating_rows(read_inputs(tmp_path, ratings="user,item,date\nana,b1,2001\n"))[0][3] == 978_307_200
    assert [
        row[3] for row in get_rating_rows(read_inputs(tmp_path, ratings="user,item,time\nana,b1,5\nana,b2,2001\n"))
    ] == [5, 2001]


@pytest.mark.parametrize(
    "cell",
    [
        "Sci-Fi|Film noir",
        "Sci-Fi; Film noir",
        "Sci-Fi, Film noir",
        '["Sci-Fi", "Film noir"]',
        "['Sci-Fi', 'Film noir']",
        "['Sci-Fi' 'Film noir']",
        "[Sci-Fi, Film noir]",
        '{Sci-Fi,"Film noir"}',
        "[['Sci-Fi'], ['Sci-Fi', 'Film noir']]",
        "[{'id': 1, 'name': 'Sci-Fi'}, {'id': 2, 'name': 'Film noir'}]",
    ],
)
def test_list_cell_formats_are_parsed(tmp_path, cell):
    items = read_inputs(tmp_path, items=build_items_csv("genres", cell, "[]", "")).items
    assert [item.categories for item in items] == [("Sci-Fi", "Film noir"), (), ()]


def test_comma_separates_labels_only_without_other_separator(tmp_path):
    items = read_inputs(tmp_path, items=build_items_csv("genres", "Arts, Crafts", "Arts, Crafts|Home")).items
    assert [item.categories for item in items] == [("Arts, Crafts",), ("Arts, Crafts", "Home")]
    assert read_inputs(tmp_path, "files.list_separator = ''", items=build_items_csv("genres", "A, B")).items[
        0
    ].categories == ("A, B",)


def test_author_with_comma_is_not_split_and_is_reported(tmp_path):
    dataset = read_inputs(tmp_path, items=build_items_csv("author", "Woolf, Virginia"))
    assert dataset.items[0].authors == ("Woolf, Virginia",)
    assert "'Woolf, Virginia' is one author" in join_notes(dataset)


def test_common_flag_formats_are_parsed(tmp_path):
    dataset = read_inputs(
        tmp_path, items=build_items_csv("available", "TRUE", "no", "0", "", "12", "Out of stock", "perhaps")
    )
    assert [item.available for item in dataset.items] == [True, False, False, True, True, False, False]
    assert "available is not true or false (line 8 'perhaps')" in join_notes(dataset)


def test_invalid_date_is_dropped_and_possible_embargo_is_kept(tmp_path):
    past_or_unknown = ["0", "unknown", "DK Publishing", "1999-02-30", "13/45/1999"]
    possibly_future = ["2099-02-30", "Coming soon"]
    dataset = read_inputs(
        tmp_path, items=build_items_csv("release_date", "1999", "2001", *past_or_unknown, *possibly_future)
    )
    assert [(item.published_at[:4], item.available) for item in dataset.items] == [
        *[("1999", True), ("2001", True)],
        *[("", True)] * 5,
        *[("", False)] * 2,
    ]
    assert "dropped 7 cells: published_at is not a date" in join_notes(dataset)


@pytest.mark.parametrize(("column", "cells"), [("release_date", ["TBA", ""]), ("Published", ["-1", "1"])])
def test_publication_column_without_dates_can_make_item_unavailable(tmp_path, column, cells):
    assert [item.available for item in read_inputs(tmp_path, items=build_items_csv(column, *cells)).items] == [
        False,
        True,
    ]


def test_invalid_optional_cells_are_dropped_without_skipping_rows(tmp_path):
    items = "id,new,domain\nb1,perhaps,books\nb2,no,a/b\n007,no,books\n"
    ratings = "user,item,time,hide,plays\na,b1,soon,maybe,many\na,b2,2999-01-01,no,2\na,007,5,no,3\n"
    dataset = read_inputs(tmp_path, items=items, ratings=ratings)
    assert [(item.domain, item.new) for item in dataset.items] == [("books", False), ("books", True), ("books", False)]
    assert get_rating_rows(dataset) == [(0, "b1", None, 0), (0, "b2", None, 0), (0, "007", None, 5)]
    assert (dataset.events.weights.tolist(), dataset.events.hidden.tolist()) == ([1, 2, 3], [True, False, False])
    assert join_notes(dataset).endswith("6 rows read, none lost, 6 cells dropped")


def test_alias_column_is_used_only_if_values_are_valid(tmp_path):
    items = "id,published,year,status,domain,genre,class\nb1,false,1999,Released,example.com,,Drama\n"
    dataset = read_inputs(tmp_path, items=items, ratings="user,item,time,created_at\na,b1,12:30,2001-09-09 01:46:40\n")
    assert dataset.items == [
        Item("b1", "items", categories=("Drama",), published_at="1999-01-01T00:00:00Z", available=False)
    ]
    assert get_rating_rows(dataset) == [(0, "b1", None, 1e9)]


def test_one_hot_column_name_becomes_category(tmp_path):
    toml = "files.items.categories = ['Action', 'Comedy', 'genre']"
    items = "id,Action,Comedy,genre\na,1,no,0\nb,0,yes,1"
    assert [item.categories for item in read_inputs(tmp_path, toml, items=items).items] == [
        ("Action", "0"),
        ("Comedy", "1"),
    ]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,250", "1,000,000"], [1250, 1e6]),
        (["1,250", "2.5"], [1250, 2.5]),
        (["1,250", "2,5", "1.000,5"], [1.25, 2.5, 1000.5]),
        (["1.250", "1 000", "1'000", "1e3"], [1.25, 1000, 1000, 1000]),
    ],
)
def test_thousands_separator_is_inferred_from_column(tmp_path, cells, expected):
    ratings = "user;item;plays\n" + "".join(f"u{index};b1;{cell}\n" for index, cell in enumerate(cells))
    assert read_inputs(tmp_path, ratings=ratings).events.weights.tolist() == expected


@pytest.mark.parametrize("count", ["1,250", "1.250"])
def test_ambiguous_thousands_separator_raises_error(tmp_path, count):
    with pytest.raises(UserError, match=f"line 2: count '{count}' could be thousands or a decimal"):
        read_inputs(tmp_path, pairs=f"item_a;item_b;count\nb1;b2;{count}\nb1;007;3\n")


def test_item_or_cell_over_size_limit_is_rejected(tmp_path):
    lines = ["id,genres", "x" * 1001 + ",", "many," + "|".join(map(str, range(1001))), "huge," + "y" * (1 << 21), "ok,"]
    dataset = read_inputs(tmp_path, items="\n".join(lines))
    assert dataset.items == [Item("many", "items"), Item("ok", "items")]
    for cause in ("item_id is over 1000 bytes", "categories has more than 1000", "is over 1,048,576 bytes"):
        assert cause in join_notes(dataset)
