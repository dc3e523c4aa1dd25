"""Validation of rule settings, and the digests that must not change while new fields are unused."""

import json
import re

import msgspec
import pytest

from tests.support.input_files import parse_settings
from warmstart.schemas.events import Item
from warmstart.schemas.settings import Settings
from warmstart.worker.snapshot.membership import _serialise_list_settings


@pytest.mark.parametrize(
    "start", ["2027-03-01", "2027-03-01T00:00:00", "2027-03-01T01:00:00+01:00", "'2027-03-01'", "1803859200"]
)
def test_schedule_accepts_each_form_of_a_time(start):
    (pin,) = parse_settings(f"lists.home.pin = [{{ item_id = 3, from = {start} }}]").lists["home"].pin
    assert pin.is_active_at(1_803_859_200_000) and not pin.is_active_at(1_803_859_199_999)


@pytest.mark.parametrize(
    ("toml", "expected_message"),
    [
        ("lists.a.pin = [{ item_id = 3, from = 2027-03-02, until = 2027-03-01 }]", "is not later than `from`"),
        ("lists.a.boost = [{ filter = {}, by = 2, until = 'soon' }]", "`until` 'soon' is not ISO 8601"),
        ("lists.a.filter.city = { '$item' = 'city' }", "only items' lists can use it"),
        ("item_lists.filter.city = { '$user' = 'city' }", "cannot use $user"),
        ("item_lists.pin = ['a']", "unknown field `pin`"),
    ],
)
def test_invalid_rule_error_names_the_cause(toml, expected_message):
    with pytest.raises(msgspec.ValidationError, match=re.escape(expected_message)):
        parse_settings(toml)


def test_item_revision_equals_that_of_release_0_2():
    item = Item("a", "books", "Title", parent="p", attributes={"x": 1.0})
    assert item.compute_revision() == 8401825175073448081
    assert (
        msgspec.structs.replace(item, group_id="g", expires_at="2030-01-01").compute_revision()
        == item.compute_revision()
    )


def test_serialised_list_settings_equal_those_of_release_0_2():
    expected = {
        "attributes": [],
        "hide_seen": True,
        "history_size": 5000,
        "impression_days": 30.0,
        "list_size": 30,
        "lists": {
            "home": {
                "boost": [{"by": 2.0, "filter": {"x": 1}}],
                "max_per_author": 2,
                "pin": ["a", 1],
                "variants": {"b": {"share": 0.1}},
            }
        },
        "new_days": 30.0,
        "new_items": 5000,
        "stored_lists": None,
        "the order of variants": {"home": ["b"]},
    }
    assert json.loads(_serialise_list_settings(msgspec.convert({"lists": expected["lists"]}, Settings))) == expected
    assert "item_lists" in _serialise_list_settings(parse_settings("item_lists.max_per_author = 2"))
