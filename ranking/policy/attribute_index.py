"""A columnar index of items' current fields and attributes, which evaluates single filter conditions."""

import threading
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

import numpy as np
from cachetools import LRUCache, cached

from warmstart.common.kernels import kernel
from warmstart.ranking.model.catalogue import Catalogue
from warmstart.ranking.model.columns import (
    EMPTY_COLUMN,
    EMPTY_LIST,
    Column,
    ColumnKey,
    build_columns,
    hash_texts,
    unpack_columns,
)
from warmstart.ranking.model.model import Model
from warmstart.ranking.policy.list_building import NO_CAPS, DiversityCaps
from warmstart.schemas.attributes import ATTRIBUTE_LIKE_FIELDS, ITEM_FIELDS, Attribute
from warmstart.schemas.events import Item
from warmstart.schemas.filters import Condition, FilterValue

_VALUE_KINDS = ("text", "number", "flag", "date", EMPTY_LIST)
_CAP_KINDS = ("text", "number", "flag")  # an attribute that is a date is also text
_MASK_CACHE_BYTES = 32 << 20
_MAX_CACHED_CAPS = 16


class IndexedColumn:
    """A column with cached derived arrays. Snapshots share it until one of its values changes."""

    def __init__(self, column: Column) -> None:
        self.rows, self.values = column
        self.cache_key = object()  # using the column itself as the key would keep it alive

    @cached_property
    def distinct_values(self) -> np.ndarray:
        """The distinct values in ascending order, with -inf prepended and inf appended."""
        return np.concatenate([[-np.inf], np.unique(self.values), [np.inf]])


class _ModelIndex:
    """The columns, category tree and mask cache that all snapshots of one model share."""

    def __init__(self, model: Model) -> None:
        self.columns = {key: IndexedColumn(column) for key, column in unpack_columns(model.items.columns).items()}
        self.subcategories: dict[str, list[str]] = defaultdict(list)
        for child, parents in model.input.hierarchy.get("categories", {}).items():
            for parent in parents:
                self.subcategories[parent.casefold()].append(child.casefold())
        self.match_intervals = cached(
            LRUCache(_MASK_CACHE_BYTES, lambda mask: max(mask.nbytes, 1 << 16)),
            lambda column, lows, highs, size: (column.cache_key, lows.tobytes(), highs.tobytes(), size),
            threading.Lock(),
        )(_match_indexed_column)
        self.build_caps = cached(
            LRUCache(_MAX_CACHED_CAPS),
            lambda limits: tuple((column.cache_key, max_items) for column, max_items in limits),
            threading.Lock(),
        )(_build_caps)


_EMPTY_COLUMN = IndexedColumn(EMPTY_COLUMN)


class AttributeIndex:
    """An immutable snapshot, which reads only the items that changed since `previous`."""

    def __init__(self, catalogue: Catalogue, previous: "AttributeIndex | None" = None) -> None:
        if previous and previous.catalogue.model is not catalogue.model:
            previous = None
        self.catalogue: Catalogue = catalogue
        self._model_index: _ModelIndex = previous._model_index if previous else _ModelIndex(catalogue.model)
        self._columns: dict[ColumnKey, IndexedColumn] = dict(
            previous._columns if previous else self._model_index.columns
        )
        self._apply_changes(previous.catalogue if previous else None)

    @cached_property
    def fields(self) -> frozenset[str]:
        """The built-in item fields, and the attributes that some item has or had at training time."""
        return frozenset(
            [*ITEM_FIELDS, *ATTRIBUTE_LIKE_FIELDS, *(key.field for key in [*self._columns, *self._model_index.columns])]
        )

    def get_column(self, field: str, kind: str) -> IndexedColumn:
        return self._columns.get(ColumnKey(field, kind), _EMPTY_COLUMN)

    def match_condition(self, condition: Condition) -> np.ndarray:
        """Return bool by row: whether the item satisfies `condition`."""
        catalogue = self.catalogue
        condition = condition.bind_time(catalogue.now)
        field = condition.field
        exists = condition.operator == "$exists"
        if field == "domain":
            domain_matches = [exists or FilterValue("text", name) in condition.values for name in catalogue.domains]
            return np.array([*domain_matches, False]).take(catalogue.domain)
        if field == "is_new":
            old_matches, new_matches = (exists or FilterValue("flag", flag) in condition.values for flag in (0, 1))
            return np.where(_get_new_mask(catalogue), new_matches, old_matches)
        mask = np.zeros(catalogue.size, bool)
        for kind in _VALUE_KINDS if exists else {value.kind for value in condition.values}:
            if len((column := self.get_column(field, kind)).rows):
                mask |= self._model_index.match_intervals(column, *self._get_intervals(condition, kind), catalogue.size)
        return mask

    def get_caps(self, max_per: tuple[tuple[str, int], ...]) -> DiversityCaps:
        """Return the caps for `max_per`, which has (field, most items that share a value) pairs."""
        if not max_per:
            return NO_CAPS
        return self._model_index.build_caps(
            tuple((column, max_items) for field, max_items in max_per for column in self._get_value_columns(field))
        )

    def _get_value_columns(self, field: str) -> list[IndexedColumn]:
        """Return the columns that together hold each value of `field`."""
        if field == "domain":
            return [self._domain_column]
        if field == "is_new":
            return [self._new_column]
        return [self.get_column(field, kind) for kind in (("date",) if field == "published_at" else _CAP_KINDS)]

    @cached_property
    def _domain_column(self) -> IndexedColumn:
        return _build_dense_column(self.catalogue.domain)

    @cached_property
    def _new_column(self) -> IndexedColumn:
        return _build_dense_column(_get_new_mask(self.catalogue))

    def round_bound(self, condition: Condition) -> Condition:
        """Return an equivalent comparison whose bound is a column value, so that many users share one filter."""
        ((kind, bound),) = condition.values
        distinct_values = self.get_column(condition.field, kind).distinct_values
        if condition.operator in ("$lte", "$gt"):
            index = np.searchsorted(distinct_values, bound, "right") - 1
        else:
            index = np.searchsorted(distinct_values, bound)
        return Condition(condition.field, condition.operator, (FilterValue(kind, float(distinct_values[index])),))

    def find_rows_with_changed_field(self, previous_index: "AttributeIndex", field: str) -> np.ndarray:
        """Return the rows whose value of `field` differs from that in `previous_index`."""
        current = self.catalogue
        previous = previous_index.catalogue
        if field == "is_new":
            return np.flatnonzero(_get_new_mask(current)[: previous.size] != _get_new_mask(previous))
        rows = _find_changed_rows(current, previous).tolist()
        return np.array(
            [
                row
                for row in rows
                if _get_field_repr(current.get_item(row), field) != _get_field_repr(previous.get_item(row), field)
            ],
            int,
        )

    def _get_intervals(self, condition: Condition, kind: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the sorted lower and upper bounds of the closed intervals that satisfy `condition`."""
        values = [value.value for value in condition.values if value.kind == kind]
        if condition.operator == "$in":
            texts = (
                self._expand_subcategories(map(str, values)) if condition.field == "categories" else map(str, values)
            )
            points = np.sort(hash_texts(list(texts)) if kind == "text" else np.array(values, np.float64))
            return points, points
        bound = float(values[0]) if values else 0
        low, high = {
            "$exists": (-np.inf, np.inf),
            "$lt": (-np.inf, np.nextafter(bound, -np.inf)),
            "$lte": (-np.inf, bound),
            "$gt": (np.nextafter(bound, np.inf), np.inf),
            "$gte": (bound, np.inf),
        }[condition.operator]
        return np.array([low]), np.array([high])

    def _expand_subcategories(self, categories: Iterable[str]) -> set[str]:
        visited = frontier = set(categories)
        while frontier:
            frontier = {
                child for category in frontier for child in self._model_index.subcategories.get(category, ())
            } - visited
            visited = visited | frontier
        return visited

    def _apply_changes(self, previous: Catalogue | None) -> None:
        """Update the columns for the items that changed since the `previous` catalogue, or since training."""
        catalogue = self.catalogue
        model = self.catalogue.model
        rows = _find_changed_rows(catalogue, previous)
        if not len(rows):
            return
        previous_size, get_previous_item = (
            (previous.size, previous.get_item) if previous else (model.ids.size, model.get_item)
        )
        old_columns = build_columns(
            (row, item) for row in rows[rows < previous_size].tolist() if (item := get_previous_item(row))
        )
        new_columns = build_columns((row, item) for row in rows.tolist() if (item := catalogue.get_item(row)))
        is_changed = np.zeros(catalogue.size, bool)
        is_changed[rows] = True
        for key in old_columns.keys() | new_columns.keys():
            old_entries = old_columns.get(key, EMPTY_COLUMN)
            new_entries = new_columns.get(key, EMPTY_COLUMN)
            if not all(map(np.array_equal, old_entries, new_entries)):
                column = self._columns.pop(key, _EMPTY_COLUMN)
                spliced = Column(*_splice_column(Column(column.rows, column.values), is_changed, new_entries))
                if len(spliced.rows):
                    self._columns[key] = IndexedColumn(spliced)


def get_field_value(item: Item, field: str) -> Attribute | None:
    """Return the value that rules read for `field`, which must not be `is_new`, or None if `item` has none."""
    return (getattr(item, field) or None) if field in ITEM_FIELDS else item.get_rule_attributes().get(field)


def warm_up_column_kernels() -> None:
    """Load the kernels now. A catalogue without labels or changes would defer that to the first filter."""
    _match_intervals(
        Column(*_splice_column(EMPTY_COLUMN, np.zeros(0, bool), EMPTY_COLUMN)), np.zeros(1), np.zeros(1), 0
    )


def _find_changed_rows(catalogue: Catalogue, previous: Catalogue | None) -> np.ndarray:
    """Return the rows whose content or attributes differ from `previous`, or from the model if it is None."""
    revisions = previous.revision if previous else catalogue.model.items.revision
    edited = np.flatnonzero(catalogue.revision[: len(revisions)] != revisions)
    added = np.arange(len(revisions), catalogue.size)
    return np.unique(np.concatenate([edited, added, catalogue.find_changed_attribute_rows(previous)]))


def _get_field_repr(item: Item | None, field: str) -> str:
    """Return the repr of the item's `field`, for comparisons in which True must differ from 1.0."""
    return repr(item and get_field_value(item, field))


def _get_new_mask(catalogue: Catalogue) -> np.ndarray:
    """Return bool by row: whether the item, or its group, is new."""
    return catalogue.groups.broadcast(catalogue.is_new)


def _build_dense_column(values: np.ndarray) -> IndexedColumn:
    return IndexedColumn(Column(np.arange(len(values), dtype=np.int32), values.astype(np.float64)))


def _build_caps(limits: tuple[tuple[IndexedColumn, int], ...]) -> DiversityCaps:
    return DiversityCaps.from_columns([(Column(column.rows, column.values), count) for column, count in limits])


@kernel()
def _splice_column(column: Column, is_changed: np.ndarray, new_entries: Column) -> tuple[np.ndarray, np.ndarray]:
    """Return the (rows, values) of `column`, with the changed rows' entries replaced by `new_entries`."""
    rows = np.empty(len(column.rows) + len(new_entries.rows), np.int32)
    values = np.empty(len(rows), np.float64)
    count = 0
    new_index = 0
    for entry in range(len(column.rows) + 1):
        row = column.rows[entry] if entry < len(column.rows) else len(is_changed)
        while new_index < len(new_entries.rows) and new_entries.rows[new_index] < row:
            rows[count] = new_entries.rows[new_index]
            values[count] = new_entries.values[new_index]
            count += 1
            new_index += 1
        if row < len(is_changed) and not is_changed[row]:
            rows[count] = row
            values[count] = column.values[entry]
            count += 1
    return rows[:count], values[:count]


def _match_indexed_column(column: IndexedColumn, lows: np.ndarray, highs: np.ndarray, size: int) -> np.ndarray:
    return _match_intervals(Column(column.rows, column.values), lows, highs, size)


@kernel()
def _match_intervals(column: Column, lows: np.ndarray, highs: np.ndarray, size: int) -> np.ndarray:
    """Return bool by row: whether any of its values is in any interval. There must be at least one interval."""
    mask = np.zeros(size, np.bool_)
    for entry in range(len(column.rows)):
        value = column.values[entry]
        index = 0
        span = len(lows)
        while span > 1:  # branchless binary search for the last interval that starts at or below the value
            half = span >> 1
            index += half * (lows[np.uint64(index + half)] <= value)
            span -= half
        mask[np.uint64(column.rows[entry])] |= (lows[np.uint64(index)] <= value) & (value <= highs[np.uint64(index)])
    return mask
