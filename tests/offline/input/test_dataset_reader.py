import json

import msgspec
import pytest

from tests.support.input_files import get_rating_rows, join_notes, parse_settings, read_inputs
from warmstart.common.errors import UserError
from warmstart.offline.input.dataset_reader import read_dataset
from warmstart.offline.input.layout import EXPORT_MARKER
from warmstart.schemas.events import Item
from warmstart.schemas.scales import Scale
from warmstart.schemas.settings import Settings


def encode_json_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def build_ratings_csv(*values, item="b1"):
    return "user,item,rating\n" + "".join(f"u{index},{item},{value}\n" for index, value in enumerate(values))


def test_notes_report_column_mapping(tmp_path):
    toml = "[files.items]\ntitle = 'Heading'\ncategories = ['shelf', 'moods']\nlanguage = ''"
    dataset = read_inputs(tmp_path, toml, items="sku,name,heading,shelf,moods,language\nb1,x,Dune,Sci-Fi,dry|epic,en\n")
    assert dataset.items == [Item("b1", "items", "Dune", categories=("Sci-Fi", "dry", "epic"))]
    assert "took 'sku' as item_id, 'heading' as title, 'shelf' and 'moods' as categories" in join_notes(dataset)
    assert "ignored 'name', 'language'" in join_notes(dataset)


def test_invalid_column_mapping_raises_error(tmp_path):
    with pytest.raises(UserError, match="no column 'heading', which the settings name for title"):
        read_inputs(tmp_path, "files.items.title = 'heading'")
    with pytest.raises(msgspec.ValidationError, match="items have no field 'heading'"):
        parse_settings("files.items.heading = 'title'")


def test_latest_rating_wins_and_view_does_not_override_it(tmp_path):
    ratings = "user,item,rating,time\na,b1,2,20\na,b1,5,10\na,b1,,30\nb,b1,3,10\nb,b1,4,10\nb,b2,,5\n"
    dataset = read_inputs(tmp_path, ratings=ratings)
    assert get_rating_rows(dataset) == [(0, "b1", 2, 30), (1, "b2", None, 5), (1, "b1", 4, 10)]
    assert "3 rows repeated or withdrew" in join_notes(dataset)


def test_deletions_and_erasures_remove_events_up_to_their_time(tmp_path):
    ratings = "user,item,rating,time,op\na,b1,5,10,\na,,,10,forget\nb,b1,5,10,\nb,b1,,20,delete\nb,b1,,30,\nb,b2,4,1,\n"
    assert get_rating_rows(read_inputs(tmp_path, ratings=ratings)) == [(0, "b2", 4, 1), (0, "b1", None, 30)]


def test_latest_item_record_wins(tmp_path):
    items = "id,title,timestamp,op\na,New,20,\na,Old,10,\nb,First,,\nb,Second,,\nc,Gone,10,\nc,,10,delete\n"
    dataset = read_inputs(tmp_path, items=items)
    assert [item.title for item in dataset.items] == ["New", "Second"]
    assert "3 rows repeated an item with other values" in join_notes(dataset)


@pytest.mark.parametrize(
    ("items", "toml", "expected"),
    [
        ("id\na\n", "", ["items"]),
        ("id,domain\na,\nb,Board Games\n", "", ["board-games", "board-games"]),
        ("id,domain\na,\nb,Home & Café\n", "", ["home-cafe", "home-cafe"]),
        ("id,domain\na,\nb,books\nc,films\n", "", ["items", "books", "films"]),
        ("id,domain\na,\nb,books\n", "default_domain = 'shops'", ["shops", "books"]),
    ],
)
def test_item_without_domain_gets_default_domain(tmp_path, items, toml, expected):
    dataset = read_inputs(tmp_path, toml, items=items)
    assert [item.domain for item in dataset.items] == expected
    assert dataset.default_domain == expected[0]


@pytest.mark.parametrize(
    "items", ["id,domain\n1,books\n1,films\n", {"books.csv": "id,title\n1,Emma\n", "films.csv": "id,title\n1,Up\n"}]
)
def test_conflicting_item_id_error_suggests_id_prefix(tmp_path, items):
    with pytest.raises(UserError, match=r"item id '1' .* line 2.*id_prefix"):
        read_inputs(tmp_path, items=items)


def test_per_file_domain_and_prefix_disambiguate_equal_ids(tmp_path):
    toml = "".join(
        f"[[files.groups]]\nmatch = '{domain}/*'\ndomain = '{domain}'\nid_prefix = '{domain[0]}-'\n"
        for domain in ("books", "films")
    )
    dataset = read_inputs(
        tmp_path,
        toml,
        items={"books/items.csv": "id\n1\n2\n", "films/items.csv": "id\n1\n"},
        ratings={"books/ratings.csv": build_ratings_csv(5, item=1), "films/ratings.csv": build_ratings_csv(2, item=1)},
        pairs={"books/pairs.csv": "item_a,item_b,count\n1,2,3\n"},
    )
    assert dataset.items == [Item("b-1", "books"), Item("b-2", "books"), Item("f-1", "films")]
    assert get_rating_rows(dataset) == [(0, "b-1", 5, 0), (0, "f-1", 2, 0)]
    assert [column.tolist() for column in dataset.pairs] == [[0], [1], [3]]


@pytest.mark.parametrize("values", [(0, 1), (1, 1), (-1, 1), (3, 10), (35, 100), (1, 2, 3) * 20])
def test_non_five_star_scale_without_threshold_raises_error(tmp_path, values):
    with pytest.raises(UserError, match=r"Ratings in books run from .*ratings\.txt, line \d+.*--positive"):
        read_inputs(tmp_path, ratings=build_ratings_csv(*values))


@pytest.mark.parametrize(
    ("toml", "values", "expected"),
    [
        ("", (0.5, 2), Scale(0, 5, 4)),
        ("positive = 1", (0, 1), Scale(0, 1, 1)),
        ("positive = 1", (-1, 1), Scale(-1, 1, 1)),
        ("positive = 7", (3, 9), Scale(0, 10, 7)),
        ("positive = 70\nscale = [1, 120]", (3, 99), Scale(1, 120, 70)),
    ],
)
def test_scale_is_inferred_from_threshold_and_ratings(tmp_path, toml, values, expected):
    dataset = read_inputs(tmp_path, toml, ratings=build_ratings_csv(*values))
    assert dataset.scales == {"books": expected, "films": expected}
    assert dataset.default_scale == expected


def test_ratings_outside_domain_scale_are_skipped(tmp_path):
    ratings = {"books.csv": build_ratings_csv(8, 11), "films.csv": build_ratings_csv(4, item="007")}
    dataset = read_inputs(tmp_path, "[domains.books]\npositive = 7\nscale = [1, 10]", ratings=ratings)
    assert dataset.scales == {"books": Scale(1, 10, 7), "films": Scale(0, 5, 4)}
    assert get_rating_rows(dataset) == [(0, "007", 4, 0), (0, "b1", 8, 0)]
    assert "rating is off the `scale` of books, 1 to 10 (line 3 '11.0')" in join_notes(dataset)


@pytest.mark.parametrize("toml", ["scale = [0, 10]", "scale = [0, 5]\npositive = 7", "positive = nan"])
def test_scale_requires_threshold_within_bounds(tmp_path, toml):
    with pytest.raises(UserError, match="`positive`"):
        read_inputs(tmp_path, toml, ratings=build_ratings_csv(4))


def test_pairs_are_deduplicated(tmp_path):
    dataset = read_inputs(tmp_path, pairs="item_a,item_b,count\nb2,b1,3\nb1,b2,3\nb1,b1,9\nb1,zz,2\nb1,007,0\n")
    assert [column.tolist() for column in dataset.pairs] == [[1], [2], [3]]
    assert join_notes(dataset).endswith("5 rows read, 1 skipped, 2 left out on purpose")


def test_hierarchy_allows_multiple_parents_roots_and_cycles(tmp_path):
    links = "Categories,A,B\ncategories,A,C\ncategories,B,A\ncategories,C,\nparent,day,meeting\nauthors,A,B\n"
    dataset = read_inputs(tmp_path, hierarchy="field,child,parent\n" + links)
    assert dataset.hierarchy == {"categories": {"A": ["B", "C"], "B": ["A"]}, "parent": {"day": ["meeting"]}}
    assert "field is not one of categories, parent (line 7 'authors')" in join_notes(dataset)


def test_movielens_format(tmp_path):
    movies = 'movieId,title,genres\r\n1,"Tide, The (1995)",Drama|War\r\n2,Untold (2001),(no genres listed)\r\n'
    dataset = read_inputs(tmp_path, items=movies, ratings="userId,movieId,rating,timestamp\r\n9,1,3.5,964982703\r\n")
    assert dataset.items == [
        Item("1", "items", "Tide, The (1995)", categories=("Drama", "War")),
        Item("2", "items", "Untold (2001)"),
    ]
    assert get_rating_rows(dataset) == [(0, "1", 3.5, 964_982_703)]


def test_yelp_format_with_domain_split_by_category(tmp_path):
    categories_by_id = {"a": "Thai, Restaurants", "b": "Shopping", "c": "Restaurants, Shopping", "d": None}
    businesses = [
        {"business_id": name, "name": name.upper(), "stars": 3.5, "is_open": int(name != "b"), "categories": categories}
        | {"attributes": {"WiFi": "u'no'"}}
        for name, categories in categories_by_id.items()
    ]
    review = {"review_id": "r", "user_id": "u", "stars": 4.0, "text": "Fine.", "date": "2001-09-09 01:46:40"}
    dataset = read_inputs(
        tmp_path,
        "[files.split]\nfood = ['restaurants']\nshops = ['Shopping']",
        items={"business.json": encode_json_lines(*businesses)},
        ratings={"review.json": encode_json_lines(*(review | {"business_id": name} for name in categories_by_id))},
    )
    assert dataset.items == [
        Item("a", "food", "A", categories=("Thai", "Restaurants")),
        Item("b", "shops", "B", categories=("Shopping",), available=False),
    ]
    assert get_rating_rows(dataset) == [(0, "a", 4, 1e9), (0, "b", 4, 1e9)]
    assert "left out 1 in several domains and 1 in none" in join_notes(dataset)


def test_videolectures_challenge_format(tmp_path):
    for name, text in {
        "lectures_train": "#id,type,language,parent_id,views,rec_date,pub_date,name,description,slide_titles\n"
        r"5,'keynote','en',2,90,NULL,'2008-03-04','Ada\'s notes, again','One\nTwo \\n','a;;b'" + "\n",
        "lectures_test": "#id,type,language,parent_id,rec_date,pub_date,name,description,slide_titles\n"
        "6,'lecture','sl',NULL,NULL,NULL,'Čas',NULL,NULL\n",
        "events": "#id,type,parent_id,name\n1,'project',NULL,'All'\n2,'event',1,'Day'\n",
        "categories": "#id,name,parent_id,wikipedia_url\n1,'Top',NULL,NULL\n2,'Maths',1,''\n",
        "categories_lectures": "#category_id,lecture_id\n2,5\n",
        "authors_lectures": "#author_id,lecture_id\n8,5\n9,5\n",
        "pairs": "#lecture1_id,lecture2_id,frequency\n5,6,12\n",
    }.items():
        (tmp_path / f"{name}.csv").write_text(text, "utf-8")
    dataset = read_dataset(Settings(), items=[str(tmp_path)])
    text = ("Ada's notes, again", "One\nTwo \\n")
    assert dataset.items == [
        Item("5", "lectures", *text, ("8", "9"), ("Maths",), "2", "keynote", "en", "2008-03-04T00:00:00Z"),
        Item("6", "lectures", "Čas", type="lecture", language="sl"),
    ]
    assert dataset.hierarchy == {"categories": {"Maths": ["Top"]}, "parent": {"2": ["1"]}}
    assert [column.tolist() for column in dataset.pairs] == [[0], [1], [12]]


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        ("0101 0102 103", "leading zeros.*'0101' is '101'"),
        ("sku-101 sku-102 103", "a prefix"),
        ("101.0 102.0 103", "as decimals"),
        ("L C 103", "under 'code'; name that as item_id"),
        ("x y 103", "leave out --items"),
    ],
)
def test_exceeding_skip_limit_raises_error_with_likely_cause(tmp_path, ids, cause):
    files = {"items": "id,code\n101,L\n102,C\n103,D\n", "ratings": "user,item\na," + ids.replace(" ", "\na,")}
    with pytest.raises(UserError, match=f"would lose 2 of its 3 rows.*{cause}"):
        read_inputs(tmp_path, **files)
    assert len(get_rating_rows(read_inputs(tmp_path, "files.max_skipped = 0.9", **files))) == 1


def test_many_files_are_summarised_together(tmp_path):
    daily_files = {
        f"day-{index:02}.csv": f"user,item,rating\nu{index},b1,5\nu{index},b2,4\nu{index},b2,bad\n"
        for index in range(40)
    }
    summary = read_inputs(tmp_path, ratings=daily_files).notes
    assert len(summary) < 8
    assert summary[2].startswith("40 files, from") and summary[2].endswith("day-39.csv: 80 rows")
    assert "skipped 40 rows: rating is not a usable number" in summary[4] and "day-00.csv line 4 'bad'" in summary[4]
    assert summary[-1] == "in all, from 41 files: 83 rows read, 40 skipped"


def test_scale_can_be_configured_for_domain_without_items(tmp_path):
    assert read_inputs(tmp_path, "[domains.games]\npositive = 7\nscale = [1, 10]").scales["games"] == Scale(1, 10, 7)


def test_attribute_types_are_inferred_unless_configured(tmp_path):
    toml = "[files.attributes]\nprice = 'Price'\nzip = 'zip'\nsale = 'sale'\nregions = 'in'\nhome = 'home'\n"
    toml += "size = { from = 'size', type = 'text' }"
    items = "id,title,Price,zip,sale,in,home,size\na,A,$9.50,01234,TRUE,uk|de,NA,38\nb,B,ask,5,false,uk,NO,40\nc,C,8\n"
    dataset = read_inputs(tmp_path, toml, items=items)
    assert [item.attributes for item in dataset.items] == [
        {"price": 9.5, "zip": "01234", "sale": True, "regions": ("uk", "de"), "home": "NA", "size": "38"},
        {"zip": "5", "sale": False, "regions": ("uk",), "home": "NO", "size": "40"},
        {"price": 8},
    ]
    assert "dropped 1 cell: price is not a number" in join_notes(dataset)


def test_json_attributes_keep_their_types(tmp_path):
    record = {"item_id": "a", "title": "A", "offer": {"code": "12", "n": 12}, "attributes": {"ok": True, "deep": {}}}
    dataset = read_inputs(
        tmp_path, "files.attributes = { code = 'offer.code', n = 'offer.n' }", items=encode_json_lines(record)
    )
    assert dataset.items[0].attributes == {"code": "12", "n": 12, "ok": True}


def test_patch_changes_only_specified_fields(tmp_path):
    full_record = {"title": "Old", "description": "Kept", "attributes": {"price": 9, "tier": "paid"}, "timestamp": 20}
    patch = {"op": "patch", "title": "New", "description": None, "attributes": {"tier": None}}
    items = {
        "stock.csv": "sku,in_stock\nb,0\nunknown,1\n",
        "all.jsonl": encode_json_lines(*({"item_id": name} | full_record for name in "ab")),
        "patches.jsonl": encode_json_lines(
            patch | {"item_id": "a", "timestamp": 30}, patch | {"item_id": "b", "timestamp": 10}
        ),
    }
    assert read_inputs(tmp_path, items=items).items == [
        Item("a", "items", "New", attributes={"price": 9}),
        Item("b", "items", "Old", "Kept", available=False, attributes={"price": 9, "tier": "paid"}),
    ]


def test_merge_reassigns_visitor_rows_to_account(tmp_path):
    ratings = "user,item,ts,op,from\nv1,b1,1,,\nana,b2,2,,\nv2,,3,merge,v1\nana,,4,merge,v2\nbo,,5,profile,\n"
    assert get_rating_rows(read_inputs(tmp_path, ratings=ratings)) == [(0, "b1", None, 1), (0, "b2", None, 2)]


COLUMN_MAPPING_TOML = """
[files]
type_field = "kind"
types = { buy = "view" }
items = { item_id = "Handle", title = "Name" }
ratings = { user_id = "Email" }
attributes = { price = "Price" }
"""
GLOBAL_FILE_SETTINGS_TOML = """
encoding = "utf-16"
unrated = 0
split = { shops = ["Shopping"] }
groups = [{ match = "*", id_prefix = "p-", domain = "other", header = ["a", "b"] }]
"""


@pytest.mark.parametrize(
    ("has_export_marker", "toml"),
    [(True, COLUMN_MAPPING_TOML + GLOBAL_FILE_SETTINGS_TOML), (False, COLUMN_MAPPING_TOML)],
)
def test_file_settings_do_not_apply_to_exported_files(tmp_path, has_export_marker, toml):
    item = Item("1.0", "books", "Zoë", authors=("A; B",), available=False, attributes={"code": "7", "in": ("uk",)})
    if has_export_marker:
        (tmp_path / EXPORT_MARKER).touch()
    events = encode_json_lines(
        *(
            {"user_id": "a", "item_id": "1.0", "timestamp": 5} | extra_fields
            for extra_fields in ({"rating": 0}, {"weight": 2})
        )
    )
    items = {"items.jsonl": msgspec.json.encode(item)}
    dataset = read_inputs(tmp_path, "positive = 4\n" + toml, items=items, ratings={"ratings.jsonl": events})
    assert (dataset.items, get_rating_rows(dataset), sorted(dataset.events.weights)) == (
        [item],
        [(0, "1.0", 0, 5)],
        [1, 2],
    )


def test_export_allows_empty_ratings_file(tmp_path):
    (tmp_path / EXPORT_MARKER).touch()
    assert get_rating_rows(read_inputs(tmp_path, ratings={"ratings.jsonl": ""})) == []


def test_invalid_domain_names_raise_error(tmp_path):
    with pytest.raises(UserError, match="line 2: domain '书' is not up to 64 letters"):
        read_inputs(tmp_path, items="id,domain\na,书\nb,电影\n")
