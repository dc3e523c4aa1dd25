import re
import tomllib

import pytest

from warmstart.schemas.filters import MAX_CONDITIONS, MAX_DEPTH, MAX_VALUES, BadRule, parse_filter


def build_nested_filter(depth):
    return {"price": 1} if depth == 1 else {"$not": build_nested_filter(depth - 1)}


@pytest.mark.parametrize(
    ("raw_filter", "expected_message"),
    [
        ({"price": {"$lte ": 1}}, "Did you mean $lte?"),
        ({"price": {"lte": 1}}, "Did you mean $lte?"),
        ({"$ro": []}, "Did you mean $or?"),
        ({"$where": "1 == 1"}, "Unknown operator $where"),
        ({"$lte": 1}, "goes under a field"),
        ({"$or": []}, "one or more filters"),
        ({"$and": [1]}, "A filter is an object"),
        ({"price": {}}, "no operator"),
        ({"price": None}, "Use $exists"),
        ({"regions": ["uk", "de"]}, "Use $in"),
        ({"regions": {"$in": "uk"}}, "takes a list"),
        ({"price": {"$lt": "20"}}, "numbers and ISO 8601 dates"),
        ({"price": {"$lt": float("nan")}}, "beyond"),
        ({"price": 10**400}, "beyond"),
        ({"price": {"$exists": 1}}, "true or false"),
        ({"price": {"$lt": {"$usr": "budget"}}}, '{"$user": NAME}'),
        ({"published_at": {"$gt": "last week"}}, "ISO 8601"),
        ({"published_at": {"$now": "-7d"}}, "$now goes under $lt"),
        ({"published_at": {"$ne": {"$now": "-7d"}}}, "$now goes under $lt"),
        ({"published_at": {"$gt": {"$now": -7}}}, "an offset in s, m, h, d or w"),
        ({"city": {"$item": ""}}, '{"$item": NAME}'),
        ({"is_new": "true"}, "true or false"),
        (build_nested_filter(MAX_DEPTH + 1), "nested"),
        ({f"a{n}": 1 for n in range(MAX_CONDITIONS + 1)}, "conditions"),
        ({"$or": [{}] * (MAX_CONDITIONS + 1)}, "conditions"),
        ({"tier": {"$in": list(range(MAX_VALUES + 1))}}, "values"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_filter_error_names_the_cause(raw_filter, expected_message):
    with pytest.raises(BadRule, match=re.escape(expected_message)):
        parse_filter(raw_filter)


def test_filter_at_each_limit_is_accepted():
    assert parse_filter(build_nested_filter(MAX_DEPTH)) != parse_filter(build_nested_filter(1))
    assert len(parse_filter({f"a{n}": 1 for n in range(MAX_CONDITIONS)}).parts) == MAX_CONDITIONS
    assert len(parse_filter({"tier": {"$in": list(range(MAX_VALUES))}}).values) == MAX_VALUES


def test_toml_date_equals_string_date():
    raw_filter = tomllib.loads('published_at = { "$gte" = 2026-01-31 }\nends = { "$gt" = 2026-01-31T12:00:00Z }')
    assert parse_filter(raw_filter) == parse_filter(
        {"published_at": {"$gte": "2026-01-31"}, "ends": {"$gt": "2026-01-31T13:00+01:00"}}
    )
