"""Reads item files."""

import html
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import msgspec
import polars as pl

from warmstart.common.errors import BadEvent, UserError
from warmstart.offline.input.attributes import read_attributes
from warmstart.offline.input.cells import (
    UNKNOWN_DATE_MARKERS,
    clear_null_markers,
    fix_float_ids,
    normalise_domain_names,
    parse_availability,
    read_enum_column,
    read_flags,
    read_ids,
    read_labels,
)
from warmstart.offline.input.columns import ATTRIBUTE_PREFIX, TYPE_COLUMN
from warmstart.offline.input.dates import read_dates, read_timestamps
from warmstart.offline.input.event_types import apply_event_types
from warmstart.offline.input.fields import EXTRA_PREFIX, get_numbered_columns
from warmstart.offline.input.layout import InputLayout
from warmstart.offline.input.records import REMOVAL_MARKER
from warmstart.offline.input.skip_limit import check_skip_limits
from warmstart.offline.input.table import DROPPED, EXCLUDED, ROW_COLUMN, Table, quote_value
from warmstart.offline.input.variants import link_variants
from warmstart.schemas import limits
from warmstart.schemas.event_type_mapping import is_partial_update
from warmstart.schemas.events import Item, ItemEvent, Patch, parse_item, parse_patch
from warmstart.schemas.inputs import FIELDS, LIST_FIELDS
from warmstart.schemas.times import NEVER, could_be_future

_CONTENT_FIELDS = [name for name in FIELDS["items"] if name not in ("item_id", "timestamp", "op")]
_REMOVED_FIELDS_COLUMN = "@removals"
_NO_EXPIRY_MARKERS = [*UNKNOWN_DATE_MARKERS, "never", "infinity"]
_HTML_TAG_PATTERN = re.compile(r"(?is)<(script|style)\b[^<]*|<[^<>]*>")
_TOTAL_PATTERN = r"(?i)^((grand|sub)[ -]?)?(totals?|sum|summe|gesamt(ergebnis)?|totale|totaal|total g[ée]n[ée]ral):?$"
_PREFIX_REMEDY = (
    "If they are different items, give each file (and its ratings) a domain and an id_prefix "
    "under [[files.groups]] in the settings"
)


class ItemRow(NamedTuple):
    item: Item  # its domain is empty if neither the row nor the file settings give one
    time: int | None
    op: str | None
    table: Table
    row_number: int
    patch: Patch | None = None


class ItemRows(NamedTuple):
    records: dict[str, ItemRow]  # by item id, the latest record or deletion
    patches: list[ItemRow]  # in order of application
    blocks: list[ItemRow]
    excluded_ids: set[str]  # ids excluded by `files.split`
    tables: list[Table]
    notes: list[str]

    def build_catalogue(self) -> list[Item]:
        """Return the items that are not deleted, patched and sorted by id.

        If there are only patches, the items are created from them.
        """
        rows = dict(self.records) or {row.item.item_id: row._replace(op=None, time=None) for row in self.patches}
        for patch_row in self.patches:
            row = rows.get(patch_row.item.item_id)
            if row and patch_row.patch and (patch_row.time is None or patch_row.time >= (row.time or 0)):
                rows[row.item.item_id] = row._replace(item=patch_row.patch.apply_to(row.item))
        return [rows[item_id].item for item_id in sorted(rows) if not rows[item_id].op]


def read_items(tables: Iterable[tuple[Table, InputLayout]]) -> ItemRows:
    """Parse `tables`, which have the item fields as text, into records, patches and blocks."""
    item_rows = ItemRows({}, [], [], set(), [], [])
    splitter = None
    layouts = []
    for table, layout in tables:
        _parse_item_columns(table, layout)
        splitter = splitter or (_DomainSplitter(layout.files.split) if layout.files.split else None)
        for row in _iterate_item_rows(table, layout):
            item_id = row.item.item_id
            if row.op in ("block", "unblock", "patch"):
                (item_rows.patches if row.op == "patch" else item_rows.blocks).append(row)
                continue
            if splitter and layout.files.split and not row.op:
                if not (domain := splitter.assign_domain(row.item)):
                    item_rows.excluded_ids.add(item_id)
                    continue
                row = row._replace(item=msgspec.structs.replace(row.item, domain=domain))
            if (earlier := item_rows.records.setdefault(item_id, row)) is not row:
                item_rows.records[item_id] = _resolve_duplicate(earlier, row)
                difference_note = " with other values; the latest stands" if earlier.item != row.item else ""
                table.record_outcome(row.row_number, f"repeated an item{difference_note}", item_id, action="")
        table.flush_rows()
        item_rows.tables.append(table)
        layouts.append(layout)
    check_skip_limits(zip(item_rows.tables, layouts, strict=True))
    item_rows.patches.sort(key=lambda row: NEVER if row.time is None else row.time)
    if splitter and (item_rows.records or item_rows.excluded_ids):
        item_rows.notes.append(splitter.format_summary())
    return item_rows


def _parse_item_columns(table: Table, layout: InputLayout) -> None:
    """Validate and convert the columns of `table` in place."""
    fields = [name for name in table.source_columns if not name.startswith(EXTRA_PREFIX)]
    present_fields = {"attributes" if name.startswith(ATTRIBUTE_PREFIX) else name.partition(" ")[0] for name in fields}
    if table.has_column(TYPE_COLUMN):
        apply_event_types(table, layout.events)
    elif table.has_column("op"):
        read_enum_column(table, "op", ["delete", "block", "unblock", "patch"])
    else:
        table.set_columns(op=pl.lit("patch" if is_partial_update(present_fields) else None, pl.String))
        if is_partial_update(present_fields):
            table.add_note(
                "the rows are patches, since they have nothing but availability, groups, embeddings or attributes"
            )
    content_columns = [
        name
        for name in table.source_columns
        if name.startswith(ATTRIBUTE_PREFIX) or name.partition(" ")[0] in _CONTENT_FIELDS
    ]
    _exclude_total_rows(table)
    link_variants(table, layout, content_columns)
    read_ids(table, "item_id", layout.id_prefix)
    if table.frame["item_id"].is_duplicated().any():
        _forward_fill_blanks(
            table, content_columns, [name for name in ("item_id", "op", "timestamp") if table.has_column(name)]
        )
    _extract_removed_fields(table, [name for name in content_columns if not name.startswith(ATTRIBUTE_PREFIX)])
    for name in filter(table.has_column, ("domain", "description", "parent", "type", "language")):
        table.set_columns(**{name: pl.col(name).replace(["NULL", "\\N"], [None, None])})
    for name in filter(table.has_column, ("parent", "group_id")):
        fix_float_ids(table, name)
    if table.has_column("group_id"):  # a placeholder such as NaN would join all items that have no group
        clear_null_markers(table, "group_id")
    if table.has_column("embedding"):
        clear_null_markers(table, "embedding")
    if "html" in table.source_columns.get("description", "").lower():
        table.set_columns(description=pl.Series(map(_strip_html, table.frame["description"]), dtype=pl.String))
    _read_domains(table, layout)
    if table.has_column("new"):
        read_flags(table, "new")
    _read_availability(table, layout)
    read_timestamps(table, layout.files.date_order)
    size_bytes = pl.sum_horizontal(pl.col(pl.String).str.len_bytes())
    table.reject_rows(
        size_bytes > limits.MAX_EVENT_BYTES, f"the item is over {limits.MAX_EVENT_BYTES:,} bytes", "item_id"
    )


def _exclude_total_rows(table: Table) -> None:
    """Exclude a spreadsheet's totals: rows with an id such as "Total" and no title."""
    if table.source_columns.get("item_id") not in table.text_columns:
        is_total = pl.col("item_id").str.contains(_TOTAL_PATTERN)
        if table.has_column("title"):
            is_total &= pl.col("title").replace("", None).is_null()
        table.reject_rows(is_total, "it is a row of totals", "item_id", EXCLUDED)


def _forward_fill_blanks(table: Table, columns: list[str], group_keys: list[Any]) -> None:
    """Forward-fill blank `columns` within each group of rows."""
    table.set_columns(**{name: pl.col(name).replace("", None).forward_fill().over(group_keys) for name in columns})


def _extract_removed_fields(table: Table, columns: list[str]) -> None:
    """List the fields that each patch removes in _REMOVED_FIELDS_COLUMN, and set their cells to null."""
    removal_masks = {name: (pl.col("op") == "patch") & (pl.col(name) == REMOVAL_MARKER) for name in columns}
    fields = [pl.when(mask).then(pl.lit(name.partition(" ")[0])) for name, mask in removal_masks.items()]
    table.set_columns(
        **{_REMOVED_FIELDS_COLUMN: pl.concat_str([pl.col("op").str.head(0), *fields], separator=" ", ignore_nulls=True)}
    )
    table.set_columns(
        **{name: pl.when(~mask.fill_null(False)).then(pl.col(name)) for name, mask in removal_masks.items()}
    )


def _read_domains(table: Table, layout: InputLayout) -> None:
    if layout.domain:
        table.set_columns(domain=pl.lit(layout.domain))
    elif table.has_column("domain"):
        table.set_columns(domain=normalise_domain_names(table.frame["domain"]).replace("", None))
        is_invalid = ~table.frame["domain"].str.contains(f"^{limits.DOMAIN_PATTERN}$")
        cause = "is not up to 64 letters a to z, digits, '-' and '_'"
        if is_invalid.sum() > is_invalid.count() / 2:
            raise UserError(
                f"{table.describe_first_match(is_invalid, 'domain')} {cause}, nor is most of its column. "
                "Rename the domains, or leave the column out with domain = '' under [files.items]."
            )
        table.drop_cells("domain", is_invalid, f"domain {cause}")
    if layout.default_domain:
        row_domain = pl.col("domain") if table.has_column("domain") else pl.lit(None, pl.String)
        table.set_columns(
            domain=row_domain.fill_null(pl.when(pl.col("op").is_null()).then(pl.lit(layout.default_domain)))
        )


def _read_availability(table: Table, layout: InputLayout) -> None:
    """Parse `available`, `published_at` and `expires_at`.

    An invalid cell that may have been meant to exclude the item from lists makes it unavailable.
    """
    availability_columns = []
    for name in get_numbered_columns(table, "available"):
        clear_null_markers(table, name)
        cells = table.frame[name]
        values = parse_availability(table.frame[name])
        is_invalid = cells.is_not_null() & values.is_null()
        if is_invalid.sum() > max(values.count(), 1):
            raise UserError(
                f"{table.describe_first_match(is_invalid, name)} and most of its column is not true or "
                "false. Save it so, or leave the column out with available = '' under [files.items]."
            )
        table.record_matching_rows(is_invalid, "kept out of the lists, since available is not true or false", name)
        availability_columns.append(values.set(is_invalid, False))
    if table.has_column("published_at"):
        invalid_dates = read_dates(table, "published_at", layout.files.date_order)
        table.set_columns(published_at=pl.col("published_at").cast(pl.Datetime("ms")).dt.to_string("iso:strict"))
        embargo_dates = [text for text in invalid_dates.drop_nulls().unique() if could_be_future(text)]
        may_be_future = invalid_dates.is_in(embargo_dates).fill_null(False)
        table.record_matching_rows(
            may_be_future, "kept out of the lists, since an unreadable published_at may be an embargo", "item_id"
        )
        availability_columns.append((~may_be_future).set(~may_be_future, None))
    if table.has_column("expires_at"):
        table.set_columns(
            expires_at=pl.when(~pl.col("expires_at").str.to_lowercase().is_in(_NO_EXPIRY_MARKERS)).then("expires_at")
        )
        is_invalid = read_dates(table, "expires_at", layout.files.date_order).is_not_null()
        table.set_columns(expires_at=pl.col("expires_at").cast(pl.Datetime("ms")).dt.to_string("iso:strict"))
        table.record_matching_rows(is_invalid, "kept out of the lists, since expires_at is unreadable", "item_id")
        availability_columns.append((~is_invalid).set(~is_invalid, None))
    if availability_columns:
        table.set_columns(
            available=pl.select(
                pl.min_horizontal(column.alias(str(index)) for index, column in enumerate(availability_columns))
            ).to_series()
        )


def _strip_html(text: str | None) -> str | None:
    """Return `text` without tags, scripts and styles, and with entities decoded and whitespace collapsed.

    A regular expression takes linear time. HTML parsers (`html.parser`, Lexbor) take quadratic time on unclosed tags.
    """
    return text and " ".join(html.unescape(_HTML_TAG_PATTERN.sub(" ", text)).split())


def _iterate_item_rows(table: Table, layout: InputLayout) -> Iterator[ItemRow]:
    """Yield an ItemRow for each valid row of `table`, and remove the invalid rows from its frame."""
    row_numbers = table.frame[ROW_COLUMN].to_list()

    def get_field_values(name: str) -> list[Any]:
        if name == "attributes":
            return read_attributes(table, layout)
        if name not in LIST_FIELDS:
            return table.frame[name].to_list() if table.has_column(name) else [None] * len(row_numbers)
        column_labels = [
            read_labels(table, name, column, layout.files.list_separator)
            for column in get_numbered_columns(table, name)
        ]
        labels = (
            [[*chain(*row_labels)] or None for row_labels in zip(*column_labels, strict=True)]
            if column_labels
            else [None] * len(row_numbers)
        )
        for index, row_labels in enumerate(labels):
            if row_labels and len(row_labels) > limits.MAX_LABELS:
                cause = f"{name} has more than {limits.MAX_LABELS} entries"
                table.record_outcome(row_numbers[index], cause, action=DROPPED)
                labels[index] = None
        return labels

    events = map(ItemEvent, *map(get_field_values, ItemEvent.__struct_fields__))
    invalid_row_numbers = []
    for row_number, event, removed_fields in zip(
        row_numbers, events, table.frame[_REMOVED_FIELDS_COLUMN].to_list(), strict=True
    ):
        try:
            item = parse_item(event)
        except BadEvent as error:
            table.record_outcome(row_number, str(error), event.item_id)
            invalid_row_numbers.append(row_number)
            continue
        patch = None
        if event.op == "patch":
            patched_fields = [
                name for name in _CONTENT_FIELDS if getattr(event, name) not in (None, "", {})
            ] + removed_fields.split()
            patch = parse_patch(msgspec.structs.replace(event, attributes=event.attributes or None), patched_fields)
        yield ItemRow(item, event.timestamp, event.op, table, row_number, patch)  # type: ignore[arg-type]
    table.frame = table.frame.filter(~pl.col(ROW_COLUMN).is_in(invalid_row_numbers))


def _resolve_duplicate(earlier: ItemRow, later: ItemRow) -> ItemRow:
    """Return the row that wins, of two with the same id. Raises UserError if they may be different items."""
    if earlier.item != later.item and not (earlier.op or later.op):
        quoted_id = quote_value(later.item.item_id)
        earlier_location = earlier.table.format_location(earlier.row_number)
        later_location = later.table.format_location(later.row_number)
        if earlier.item.domain != later.item.domain and earlier.item.domain and later.item.domain:
            raise UserError(
                f"The item id {quoted_id} is in two domains: {earlier.item.domain} ({earlier_location}) and "
                f"{later.item.domain} ({later_location}). An id must be unique across domains. {_PREFIX_REMEDY}."
            )
        if earlier.table is not later.table and earlier.time == later.time:
            raise UserError(
                f"The item id {quoted_id} has different records in two files ({earlier_location}, and "
                f"{later_location}). {_PREFIX_REMEDY}; if one replaces the other, add a timestamp column."
            )
    return max(later, earlier, key=lambda row: (row.time or 0, row.op == "delete"))


class _DomainSplitter:
    """Assigns domains by category. An item that matches several domains, or none, is excluded."""

    def __init__(self, split: dict[str, list[str]]) -> None:
        self._categories = {domain: {name.casefold() for name in names} for domain, names in split.items()}
        self._counts: Counter[tuple[str, ...]] = Counter()

    def assign_domain(self, item: Item) -> str | None:
        item_categories = [name.casefold() for name in item.categories]
        matching_domains = tuple(
            domain for domain, names in self._categories.items() if not names.isdisjoint(item_categories)
        )
        self._counts[matching_domains] += 1
        return matching_domains[0] if len(matching_domains) == 1 else None

    def format_summary(self) -> str:
        """Return a summary of the split. Raises UserError if no item matched exactly one domain."""
        sizes = ", ".join(f"{domain} {self._counts[domain,]:,}" for domain in self._categories)
        if not any(len(matching_domains) == 1 for matching_domains in self._counts):
            raise UserError("[files.split] leaves no item: none has the categories of exactly one of its domains.")
        multi_domain_count = sum(count for matching_domains, count in self._counts.items() if len(matching_domains) > 1)
        return (
            f"split by category into {sizes}; left out {multi_domain_count:,} in several domains "
            f"and {self._counts[()]:,} in none"
        )
