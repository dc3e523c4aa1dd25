"""Evaluates filters on the catalogue for a user. An item for which a filter is undecidable is excluded."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import reduce

import numpy as np

from warmstart.common.suggestions import format_suggestion
from warmstart.ranking.policy.attribute_index import AttributeIndex, get_field_value
from warmstart.schemas.attributes import Attribute
from warmstart.schemas.events import Item
from warmstart.schemas.filters import (
    MATCH_ALL,
    MATCH_NONE,
    ORDERING_OPERATORS,
    AllOf,
    AnyOf,
    BadRule,
    Condition,
    Filter,
    ItemCondition,
    Leaf,
    Not,
    UserCondition,
    iter_conditions,
    parse_value,
)
from warmstart.schemas.times import MINUTE_MS, NEVER

ConditionResolver = Callable[[Leaf], Leaf | None]  # returns None for an undecidable condition


class FilterEvaluator:
    """Evaluates filters on one snapshot. `declared` attributes are valid even while no item has them."""

    def __init__(self, index: AttributeIndex, declared: Collection[str] = ()) -> None:
        self.index = index
        self.valid_fields = index.fields.union(declared)

    def find_unknown_fields(self, node: Filter) -> list[str]:
        return [field for field in iter_item_fields(node) if field not in self.valid_fields]

    def validate_fields(self, fields: Iterable[str]) -> None:
        """Raise BadRule if one of `fields` is not in `valid_fields`."""
        for name in fields:
            if name not in self.valid_fields:
                raise BadRule(f"No item has the attribute {name}.{format_suggestion(name, self.valid_fields)}")

    def bind_item(self, node: Filter, item: Item) -> Filter:
        """Return `node` with every `$item` reference replaced by the value that `item` has."""

        def resolve(condition: Leaf) -> Leaf | None:
            if not isinstance(condition, ItemCondition):
                return condition
            return self._bind_value(condition, get_field_value(item, condition.attribute))

        return _resolve_conditions(node, resolve, MATCH_NONE, MATCH_ALL)

    def bind_user(self, node: Filter, attributes: Mapping[str, Attribute]) -> Filter:
        """Return `node` with every reference to the user replaced by its value in `attributes`."""
        return _resolve_conditions(
            node, lambda condition: self._bind_condition(condition, attributes), MATCH_NONE, MATCH_ALL
        )

    def compute_mask(self, node: Filter) -> np.ndarray:
        """Return bool by row: whether the item passes `node`, a filter from `bind_user`."""
        if isinstance(node, Condition):
            return self.index.match_condition(node)
        if isinstance(node, Not):
            return ~self.compute_mask(node.part)
        assert isinstance(node, AllOf | AnyOf)
        combine = np.logical_and if isinstance(node, AllOf) else np.logical_or
        return reduce(
            combine, map(self.compute_mask, node.parts), np.full(self.index.catalogue.size, isinstance(node, AllOf))
        )

    def find_newly_excluded_rows(self, node: Filter, previous: "FilterEvaluator | None") -> np.ndarray:
        """Return the rows that `node` excludes for some user and may have allowed in the `previous` snapshot."""
        is_excluded = ~self.compute_mask(self.bind_user(node, {}))
        if previous is None:
            return np.flatnonzero(is_excluded)
        permissive_filter = _resolve_conditions(
            node, lambda condition: previous._bind_condition(condition, {}), MATCH_ALL, MATCH_NONE
        )
        return np.flatnonzero(
            self.compute_changed_mask(node, previous)
            & previous.compute_mask(permissive_filter)
            & is_excluded[: previous.index.catalogue.size]
        )

    def compute_changed_mask(self, node: Filter, previous: "FilterEvaluator") -> np.ndarray:
        """Return bool by row of `previous`: whether a condition's result may have changed for some user."""
        size = previous.index.catalogue.size
        is_changed = np.full(size, self.find_unknown_fields(node) != previous.find_unknown_fields(node))
        for condition in iter_conditions(node):
            if isinstance(condition, Condition):
                is_changed |= self.compute_mask(condition)[:size] != previous.compute_mask(condition)
            else:
                is_changed |= self.compute_changed_field_mask(iter_item_fields(condition), previous)
        return is_changed

    def compute_changed_field_mask(self, fields: Iterable[str], previous: "FilterEvaluator") -> np.ndarray:
        """Return bool by row of `previous`: whether its value of any of `fields` has changed."""
        is_changed = np.zeros(previous.index.catalogue.size, bool)
        for field in fields:
            rows = self.index.find_rows_with_changed_field(previous.index, field)
            is_changed[rows[rows < len(is_changed)]] = True
        return is_changed

    def find_next_change_ms(self, node: Filter) -> int:
        """Return the next time at which the clock alone changes the result of `node` for some item, or NEVER."""
        change_times = [NEVER]
        for condition in iter_conditions(node):
            if isinstance(condition, Condition) and (offset_ms := condition.clock_offset_ms) is not None:
                ((_, bound),) = condition.bind_time(self.index.catalogue.now).values
                # The result for a date changes once the bound reaches it ($lte, $gt) or exceeds it ($lt, $gte).
                delay_ms = condition.operator in ("$lt", "$gte")
                dates = self.index.get_column(condition.field, "date").distinct_values
                if np.isfinite(next_date := dates[np.searchsorted(dates, float(bound) - delay_ms, "right")]):
                    change_times.append(-((offset_ms - int(next_date) - delay_ms) // MINUTE_MS) * MINUTE_MS)
        return min(change_times)

    def _bind_condition(self, condition: Leaf, attributes: Mapping[str, Attribute]) -> Condition | None:
        if condition.field not in self.valid_fields or isinstance(condition, ItemCondition):
            return None
        if isinstance(condition, Condition):
            return condition
        return self._bind_value(condition, attributes.get(condition.attribute))

    def _bind_value(self, condition: UserCondition | ItemCondition, value: Attribute | None) -> Condition | None:
        """Return `condition` with `value` as its operand, or None if they cannot be compared."""
        field = condition.field
        operator = condition.operator
        members = value if isinstance(value, tuple) and operator not in ORDERING_OPERATORS else (value,)
        try:
            bound_condition = Condition(
                field, operator, tuple(parse_value(field, operator, member) for member in members)
            )
        except BadRule:  # the attribute is missing, or is text where a number is required
            return None
        return self.index.round_bound(bound_condition) if operator in ORDERING_OPERATORS else bound_condition


def iter_item_fields(node: Filter) -> Iterator[str]:
    """Yield the item fields and attributes that `node` reads, including those that `$item` names."""
    for condition in iter_conditions(node):
        yield condition.field
        if isinstance(condition, ItemCondition):
            yield condition.attribute


def bind_time(node: Filter, now_ms: int) -> Filter:
    """Return `node` with `$now` replaced by `now_ms`. Otherwise it is evaluated at the catalogue's time."""
    return _resolve_conditions(
        node, lambda leaf: leaf.bind_time(now_ms) if isinstance(leaf, Condition) else leaf, MATCH_NONE, MATCH_ALL
    )


def _resolve_conditions(node: Filter, resolve: ConditionResolver, undecided: Filter, negated: Filter) -> Filter:
    """Apply `resolve` to every condition of `node`, with three-valued logic.

    An undecidable condition becomes `undecided`, or `negated` under an odd number of Nots.
    """
    if isinstance(node, Leaf):
        return resolve(node) or undecided
    if isinstance(node, Not):
        return Not(_resolve_conditions(node.part, resolve, negated, undecided))
    return type(node)(tuple(_resolve_conditions(child, resolve, undecided, negated) for child in node.parts))
