"""Tests that possible dislikes are never read as positive feedback."""

import json

import pytest

from tests.support.input_files import get_rating_rows, join_notes, parse_settings, read_inputs
from warmstart.common.errors import UserError
from warmstart.schemas.decoding import DELETE, RATING, decode_rating
from warmstart.worker.sources.translator import Translator


def read_rating_values(directory, text, toml=""):
    return [row[2] for row in get_rating_rows(read_inputs(directory, toml, ratings=text))]


def build_ratings_csv(columns, *cells):
    """Return a CSV file with one user per entry of `cells`, each with the same item."""
    return f"user,item,{columns}\n" + "".join(f"u{index},b1,{cell}\n" for index, cell in enumerate(cells))


def build_nested_jsonl(*values):
    return "".join(
        json.dumps({"user": f"u{index}", "item": "b1", "review": review}) + "\n" for index, review in enumerate(values)
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (build_ratings_csv("EVENT_TYPE,EVENT_VALUE", "rating,1", "dislike,", "click,1.0"), [1, 1, None]),
        (build_ratings_csv("action,my_stars", "review,2", "like,", "what,"), [2, 5]),
        (build_ratings_csv("what_happened,page", "view,a", "Thumbs Down,b"), [None, 1]),
        (build_ratings_csv("type,rating", "skip,", "rate,4"), [1, 4]),
        (build_ratings_csv("liked,page", "True,a", "False,b"), [5, 1]),
        (build_ratings_csv("skipped,page", "1,a", "0,b"), [1, 5]),
        (build_ratings_csv("vote,page", "up,a", "down,b"), [5, 1]),
        (build_ratings_csv("rating", "dislike", "like"), [1, 5]),
        (build_ratings_csv("review_score,page", "1,a", "5,b"), [1, 5]),
        (build_ratings_csv("arvosana", "1", "4.5"), [1, 4.5]),
        (build_ratings_csv("Punkte,country", "1,de", "5,at", "3,de"), [1, 5, 3]),
        (build_ratings_csv("rating,my_score", "5,5", ",2"), [5, 2]),
        (build_ratings_csv("status,page", "returned,a", "delivered,b"), [None]),
        (build_nested_jsonl({"stars": 1}, {"stars": 5}), [1, 5]),
    ],
)
def test_possible_dislike_column_raises_error_with_working_settings(tmp_path, text, expected):
    with pytest.raises(UserError, match="may tell likes from dislikes, with the values") as error:
        read_inputs(tmp_path, ratings=text)
    assert read_rating_values(tmp_path, text, str(error.value).partition("\n\n")[2]) == expected


@pytest.mark.parametrize(
    ("text", "toml"),
    [
        (build_ratings_csv("event", "a", "b"), "files.type_field = ''"),
        (build_ratings_csv("event", "", "b"), "files.type_field = 'event'\nfiles.types = { '' = 'view', b = 'view' }"),
        (build_ratings_csv("label", "0", "1"), "files.ratings.rating = ''"),
        (build_ratings_csv("country,age_rating,position,Tax 1 Value", "uk,12,1,2", "de,18,2,3"), ""),
    ],
)
def test_rows_remain_views_with_unrelated_or_opted_out_column(tmp_path, text, toml):
    assert read_rating_values(tmp_path, text, toml) == [None, None]


SOURCE_TOML = """
[[sources]]
topic = "shop"
type_field = "event"
types = { view = "view", buy = 5, dislike = 1, review = "rating", unlike = "delete", ping = "ignore" }
hide = ["buy", "review"]
unrated = 0
id_prefix = "b"
fields = { user_id = "actor.id", item_id = "sku", rating = "stars", weight = "n", timestamp = "at" }
[[files.groups]]
match = "ratings.txt"
source = "shop"
"""


def test_topic_and_file_with_same_source_give_same_events(tmp_path):
    typed_ratings = [
        ("view", 1),
        ("BUY", None),
        ("dislike", 5),
        ("review", 2),
        ("review", 0),
        ("ping", None),
        ("unlike", None),
    ]
    records = [
        json.dumps(
            {
                "event": event_type,
                "actor": {"id": index},
                "sku": 1,
                "stars": stars,
                "n": index + 1,
                "at": 1_700_000_000 + index,
            }
        )
        for index, (event_type, stars) in enumerate(typed_ratings)
    ]
    translate = Translator(parse_settings(SOURCE_TOML).sources[0], None)
    now_ms = 2 * 10**12
    entries = [
        decode_rating(translated, None, now_ms, now_ms)
        for record in records
        for translated in translate(record.encode(), None)
    ]
    topic_events = [
        (entry.item, entry.rating if entry.kind >= RATING else None, entry.time, entry.weight, bool(entry.kind % 2))
        for entry in entries
        if entry.kind != DELETE
    ]
    dataset = read_inputs(tmp_path, SOURCE_TOML, ratings="\n".join(records))
    file_events = [
        (dataset.items[item].item_id, None if value != value else value, *rest)
        for _, item, value, *rest in zip(*(column.tolist() for column in dataset.events[:6]), strict=True)
    ]
    assert file_events == topic_events
    assert [row[1] for row in file_events] == [None, 5, 1, 2, None]


def test_row_with_unknown_type_or_missing_rating_is_skipped(tmp_path):
    toml = "[files]\ntype_field = 'event'\ntypes = { view = 'view', rate = 'rating' }"
    files = {
        "a.csv": build_ratings_csv("event,rating", "view,", "view,", "hate,", "rate,"),
        "b.csv": "user,item,stars\nz,b1,2",
    }
    dataset = read_inputs(tmp_path, toml, ratings=files)
    assert [row[2] for row in get_rating_rows(dataset)] == [None, None, 2]
    assert "not in `types` (line 4 'hate')" in join_notes(dataset)
    assert "needs a rating (line 5 'rate')" in join_notes(dataset)


@pytest.mark.parametrize(("toml", "expected"), [("", [5, 0]), ("positive = 1", [1, 0]), ("files.unrated = 0", [5, 0])])
def test_boolean_ratings_map_to_scale_bounds(tmp_path, toml, expected):
    assert read_rating_values(tmp_path, build_ratings_csv("rating", "true", "FALSE"), toml) == expected


def test_rating_column_supports_unrated_markers_and_weight_mapping(tmp_path):
    text = build_ratings_csv("rating", "0", "-1", "9")
    with pytest.raises(UserError, match=r"unrated = \[0, -1\].*`weight`"):
        read_inputs(tmp_path, ratings=text)
    assert read_rating_values(tmp_path, text, "positive = 7\nfiles.unrated = [0, -1]") == [None, None, 9]
    dataset = read_inputs(
        tmp_path, "files.ratings.weight = 'rating'", ratings=build_ratings_csv("rating", "3", "50000")
    )
    assert (dataset.events.weights.tolist(), [row[2] for row in get_rating_rows(dataset)]) == ([3, 50000], [None, None])
