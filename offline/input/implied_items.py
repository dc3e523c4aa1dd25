"""Derives a catalogue from rating files: the item ids, and any item metadata in their columns."""

from collections import defaultdict
from collections.abc import Iterator

import polars as pl

from warmstart.offline.input.columns import ColumnSpec, get_alias_tiers
from warmstart.offline.input.fields import EXTRA_PREFIX, select_field_columns
from warmstart.offline.input.layout import InputLayout
from warmstart.offline.input.table import IMPLIED_ITEM_UNIT, ROW_COLUMN, Table
from warmstart.schemas.inputs import FIELDS, EventTypes, list_mapped_names, normalise_name

_METADATA_FIELDS = ("domain", "title", "description", "authors", "categories")
_METADATA_ALIASES = {name for field in _METADATA_FIELDS for tier in get_alias_tiers("items", field) for name in tier}
_AMBIGUOUS_TITLE_NAMES = ("name", "title")  # may belong to the order, the customer or the review
_ID_COLUMN = "@id"


class ImpliedItemCollector:
    """Collects item metadata from batches of ratings whose files share one item layout."""

    def __init__(self, layout: InputLayout) -> None:
        unmapped = {field: "" for field in FIELDS["items"] if field not in _METADATA_FIELDS}
        columns = unmapped | layout.columns | {"item_id": "", "op": "", "timestamp": ""}
        events = EventTypes(attributes=layout.events.attributes)
        self._layout = layout._replace(columns=columns, events=events, id_prefix="")
        self._configured_names = set(map(normalise_name, ColumnSpec(self._layout).configured_names))
        self._ids: list[pl.Series] = []
        self._value_counts: dict[str, list[pl.DataFrame]] = defaultdict(list)
        self._text_columns: set[str] = set()
        self._file_names: dict[str, None] = {}

    def is_metadata_column(self, column: str) -> bool:
        return normalise_name(column) in _METADATA_ALIASES or normalise_name(column) in self._configured_names

    def add_batch(self, table: Table) -> None:
        """Count the values in the metadata columns of `table`, and remove those columns from it."""
        rows = table.frame.filter(pl.col("op").is_null()).rename({"item_id": _ID_COLUMN})
        metadata_columns = [name for name in rows.columns if name.startswith(EXTRA_PREFIX)]
        self._ids.append(rows[_ID_COLUMN].unique())
        for name in metadata_columns:
            self._value_counts[name.removeprefix(EXTRA_PREFIX)].append(
                rows.group_by(_ID_COLUMN, value=name).agg(n=pl.len().cast(pl.Int64))
            )
        self._text_columns |= table.text_columns
        self._file_names[table.file_name] = None
        table.frame = table.frame.drop(metadata_columns)

    def build_table(self) -> tuple[Table, InputLayout]:
        """Return a table with one row per collected item, and the layout for parsing it."""
        frame = pl.concat(self._ids).unique().sort().to_frame()
        for column, values in self._iterate_modal_values():
            frame = frame.join(values.rename({"value": column}), _ID_COLUMN, "left", maintain_order="left")
        first_file, *other_files = self._file_names
        table = Table(
            f"the items in {first_file}{' and the other files' if other_files else ''}",
            IMPLIED_ITEM_UNIT,
            text_columns=self._text_columns | {_ID_COLUMN},
        )
        table.columns = frame.columns
        table.frame = frame.with_row_index(ROW_COLUMN, 1).cast({ROW_COLUMN: pl.Int64})
        layout = self._restrict_layout(table.columns)
        select_field_columns(table, ColumnSpec(layout))
        table.notes[0] = table.notes[0].replace(f"{_ID_COLUMN!r} as ", "")
        return table, layout

    def _iterate_modal_values(self) -> Iterator[tuple[str, pl.DataFrame]]:
        """Yield each metadata column with the most common value per item.

        Unless it is configured, a column that is mostly empty or varies per item (a review title) is omitted.
        """
        for column, parts in self._value_counts.items():
            counts = pl.concat(parts).group_by(_ID_COLUMN, "value").agg(pl.col("n").sum())
            non_null_counts = counts.drop_nulls().sort("n", "value", descending=[True, False])
            items = non_null_counts.group_by(_ID_COLUMN).agg(
                pl.col("value").first(), modal_count=pl.col("n").first(), n=pl.col("n").sum()
            )
            is_consistent = 2 * (items["modal_count"] - 1).sum() >= (items["n"] - 1).sum()
            if normalise_name(column) in self._configured_names or (
                is_consistent and 2 * items["n"].sum() >= counts["n"].sum()
            ):
                yield column, items.select(_ID_COLUMN, "value")

    def _restrict_layout(self, columns: list[str]) -> InputLayout:
        """Return the item layout without the settings for columns that are not in `columns`."""
        present_names = set(map(normalise_name, columns))
        layout = self._layout
        mapping = {
            field: names
            for field, names in layout.columns.items()
            if {*map(normalise_name, list_mapped_names(names))} <= present_names
        }
        mapping = (
            {field: "" for field in FIELDS["items"] if field not in _METADATA_FIELDS}
            | mapping
            | {"item_id": _ID_COLUMN}
        )
        if "title" not in mapping:
            title_aliases = set().union(*get_alias_tiers("items", "title"))
            title_columns = sorted(
                (column for column in columns if normalise_name(column) in title_aliases),
                key=lambda column: normalise_name(column) in _AMBIGUOUS_TITLE_NAMES,
            )
            # In invoices, the "description" column holds the title.
            title_columns += [
                column for column in columns if normalise_name(column) == "description" and "description" not in mapping
            ]
            mapping["title"] = title_columns[:1]
        attributes = {
            name: attribute
            for name, attribute in layout.events.get_attribute_columns().items()
            if normalise_name(attribute.path) in present_names
        }
        return layout._replace(columns=mapping, events=EventTypes(attributes=dict(attributes)))
