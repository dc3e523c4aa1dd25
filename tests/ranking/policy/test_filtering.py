"""Compares columnar filter evaluation with a per-item reference implementation."""

import operator
import random
from dataclasses import replace

import msgspec
import numpy as np
import pytest

from tests.support.models import NOW, make_dataset, make_model
from warmstart.ranking.model.catalogue import Catalogue
from warmstart.ranking.model.model import pack_items
from warmstart.ranking.policy.attribute_index import AttributeIndex
from warmstart.ranking.policy.filtering import FilterEvaluator, iter_item_fields
from warmstart.schemas.events import Item, ItemChange
from warmstart.schemas.filters import BadRule, parse_filter
from warmstart.schemas.settings import Settings

VALUES = {
    "price": [0.0, 1.0, 9.5, 20.0, True, "1"],
    "tier": ["free", "Free", "paid", False],
    "regions": [("uk",), ("uk", "de"), ("fr", "de"), (), "uk"],
}
ORDERINGS = {"$lt": operator.lt, "$lte": operator.le, "$gt": operator.gt, "$gte": operator.ge}
PROFILES = [{}, {"a": 9.5, "b": "uk"}, {"a": 5.0}, {"a": "free", "b": ("de", "fr")}, {"a": True, "b": 20.0}]


@pytest.fixture(scope="module")
def catalogue_factory():
    hierarchy = {"categories": {"comets": ["Astronomy"], "astronomy": ["science"]}}
    model = make_model(make_dataset([Item("any", "books")], hierarchy=hierarchy), "paper")
    return lambda items: Catalogue(replace(model, items=pack_items(items, ["books"], {})), Settings(), NOW)


def generate_item(rng, name):
    attributes = {name: rng.choice(values) for name, values in VALUES.items() if rng.random() < 0.7}
    return Item(name, "books", language=rng.choice(["", "en", "de"]), attributes=attributes)


def generate_filter(rng, depth=0):
    if depth < 3 and rng.random() < 0.5:
        children = [generate_filter(rng, depth + 1) for _ in range(rng.randint(1, 3))]
        return rng.choice([{"$or": children}, {"$and": children}, {"$not": children[0]}])

    def choose_operand(choices):
        return {"$user": rng.choice("ab")} if rng.random() < 0.25 else rng.choice(choices)

    operands = [1, 9.5, True, False, "1", "free", "uk", "de"]
    condition = rng.choice(
        [
            {rng.choice(["$eq", "$ne"]): choose_operand(operands)},
            {rng.choice(["$in", "$nin"]): [choose_operand(operands) for _ in range(rng.randint(0, 4))]},
            {rng.choice(list(ORDERINGS)): choose_operand([0, 1, 9.5, 10])},
            {"$exists": rng.random() < 0.5},
        ]
    )
    return {rng.choice(list(VALUES)): {"$not": condition} if rng.random() < 0.2 else condition}


def evaluate_reference(raw_filter, item, profile):
    """Return 1 if `item` passes, 0 if not, or 0.5 if that depends on an attribute missing from `profile`."""
    ((key, operand),) = raw_filter.items()
    if key in ("$and", "$or"):
        return (min if key == "$and" else max)(evaluate_reference(child, item, profile) for child in operand)
    if key == "$not":
        return 1 - evaluate_reference(operand, item, profile)
    ((operator_name, value),) = operand.items()
    if operator_name in ("$not", "$ne", "$nin"):
        return 1 - evaluate_reference(
            {key: {"$not": value, "$ne": {"$eq": value}, "$nin": {"$in": value}}[operator_name]}, item, profile
        )
    if operator_name == "$in":
        return max((evaluate_reference({key: {"$eq": member}}, item, profile) for member in value), default=0)
    if operator_name == "$exists":
        return (key in item.attributes) == value
    value = profile.get(value["$user"]) if isinstance(value, dict) else float(value) if type(value) is int else value
    if value is None or (operator_name in ORDERINGS and type(value) is not float):
        return 0.5
    item_values, operand_values = (
        (member if isinstance(member, tuple) else (member,)) for member in (item.attributes.get(key), value)
    )
    return any(
        type(item_value) is type(operand_value) and ORDERINGS.get(operator_name, operator.eq)(item_value, operand_value)
        for item_value in item_values
        for operand_value in operand_values
    )


def has_changed_condition(raw_filter, old_item, new_item):
    """Return whether a constant condition has a different result, or a field compared with `$user` has changed."""
    ((key, operand),) = raw_filter.items()
    if key in ("$and", "$or", "$not"):
        children = [operand] if key == "$not" else operand
        return any(has_changed_condition(child, old_item, new_item) for child in children)
    ((operator_name, value),) = operand.items()
    if operator_name == "$not":
        return has_changed_condition({key: value}, old_item, new_item)
    is_list = isinstance(value, list)
    members = value if is_list else [value]
    constants = [member for member in members if not isinstance(member, dict)]
    if len(constants) < len(members) and repr(old_item.attributes.get(key)) != repr(new_item.attributes.get(key)):
        return True
    if not constants:
        return False
    constant_filter = {key: {operator_name: constants if is_list else value}}
    return evaluate_reference(constant_filter, old_item, {}) != evaluate_reference(constant_filter, new_item, {})


def is_newly_excluded(raw_filter, old_item, new_item):
    """Return whether a condition changed, `old_item` may have passed, and `new_item` does not pass for every user."""
    return (
        has_changed_condition(raw_filter, old_item, new_item)
        and evaluate_reference(raw_filter, old_item, {}) > 0
        and evaluate_reference(raw_filter, new_item, {}) < 1
    )


def get_passing_ids(evaluator, raw_filter, profile=None):
    mask = evaluator.compute_mask(evaluator.bind_user(parse_filter(raw_filter), profile or {}))
    return set(evaluator.index.catalogue.ids.get_ids(np.flatnonzero(mask)))


def test_incrementally_updated_index_matches_reference(catalogue_factory):
    rng = random.Random(0)
    items = {f"i{n}": generate_item(rng, f"i{n}") for n in range(40)}
    evaluator = FilterEvaluator(AttributeIndex(catalogue_factory(list(items.values()))))
    for _ in range(30):
        changed = {f"i{n}": generate_item(rng, f"i{n}") for n in rng.sample(range(60), 4)}
        previous = evaluator
        previous_items = items
        items = items | changed
        catalogue = previous.index.catalogue.with_changes(
            [ItemChange(name, item) for name, item in changed.items()], NOW
        )
        evaluator = FilterEvaluator(AttributeIndex(catalogue, previous.index))
        rebuilt = FilterEvaluator(AttributeIndex(catalogue))
        for raw_filter in (generate_filter(rng) for _ in range(8)):
            excluded_for_a_profile = set()
            for profile in PROFILES:
                expected = {name for name, item in items.items() if evaluate_reference(raw_filter, item, profile) == 1}
                assert (
                    get_passing_ids(evaluator, raw_filter, profile)
                    == get_passing_ids(rebuilt, raw_filter, profile)
                    == expected
                ), raw_filter
                excluded_for_a_profile |= get_passing_ids(previous, raw_filter, profile) - expected
            newly_excluded = set(
                catalogue.ids.get_ids(evaluator.find_newly_excluded_rows(parse_filter(raw_filter), previous))
            )
            assert excluded_for_a_profile <= newly_excluded <= changed.keys()
            assert newly_excluded == {
                name
                for name, old_item in previous_items.items()
                if is_newly_excluded(raw_filter, old_item, items[name])
            }, raw_filter


@pytest.fixture(scope="module")
def shop_evaluator(catalogue_factory):
    items = [
        Item("a", "books", authors=("Ann Lee",), categories=("Comets",), published_at="2020-05-01T00:00:00Z"),
        Item("b", "books", categories=("7",), attributes={"sizes": ("41", "42"), "ends": "2027-03-01", "price": 10.0}),
    ]
    streamed = ItemChange(
        "c", Item("c", "films", language="EN", attributes={"ends": "2026-01-01T10:00"}), arrived_at_ms=NOW
    )
    return FilterEvaluator(AttributeIndex(catalogue_factory(items).with_changes([streamed], NOW)), declared=["banned"])


@pytest.mark.parametrize(
    ("raw_filter", "expected"),
    [
        ({}, "abc"),
        ({"domain": {"$ne": "books"}}, "c"),
        ({"is_new": False}, "ab"),
        ({"authors": "ANN LEE"}, "a"),
        ({"language": "en"}, "c"),
        ({"categories": "Science"}, "a"),
        ({"categories": 7}, "b"),
        ({"categories": {"$exists": False}}, "c"),
        ({"published_at": {"$gte": 2020, "$lt": "2020-06"}}, "a"),
        ({"ends": {"$gt": "2027-01-01"}}, "b"),
        ({"sizes": 42}, "b"),
        ({"banned": {"$ne": True}}, "abc"),
        ({"baned": {"$ne": True}}, ""),
    ],
    ids=str,
)
def test_filter_supports_each_field_and_value_kind(shop_evaluator, raw_filter, expected):
    assert get_passing_ids(shop_evaluator, raw_filter) == set(expected)


def test_unknown_attribute_error_suggests_closest_name(shop_evaluator):
    with pytest.raises(BadRule, match=r"prise\. Did you mean price"):
        shop_evaluator.validate_fields(iter_item_fields(parse_filter({"$or": [{"language": "en"}, {"prise": 1}]})))


def test_change_within_bound_excludes_no_item(shop_evaluator):
    node = parse_filter({"price": {"$lte": 20}, "sizes": {"$user": "size"}})
    catalogue = shop_evaluator.index.catalogue

    def find_excluded_rows(**attributes):
        item = msgspec.structs.replace(catalogue.get_item(1), attributes=catalogue.get_item(1).attributes | attributes)
        updated = FilterEvaluator(
            AttributeIndex(catalogue.with_changes([ItemChange("b", item)], NOW), shop_evaluator.index)
        )
        return updated.find_newly_excluded_rows(node, shop_evaluator).tolist()

    assert find_excluded_rows(price=12.0) == []
    assert find_excluded_rows(price=21.0) == [1]
    assert find_excluded_rows(sizes=("41",)) == [1]


def test_equivalent_user_bounds_give_equal_filters(shop_evaluator):
    node = parse_filter({"price": {"$lte": {"$user": "budget"}}})
    assert len({shop_evaluator.bind_user(node, {"budget": float(budget)}) for budget in range(100)}) == 2
