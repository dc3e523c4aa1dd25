"""Checks that a column with a conventional name for a field holds valid values for that field."""

import polars as pl

from warmstart.offline.input.cells import NUMBER_PATTERN, UNKNOWN_DATE_MARKERS, parse_availability, replace_null_markers
from warmstart.offline.input.table import Table
from warmstart.schemas.event_type_mapping import AVAILABILITY_VALUES, FLAG_VALUES
from warmstart.schemas.inputs import normalise_name
from warmstart.schemas.times import could_be_future

_SAMPLE_CELLS = 2000
_DATE_PATTERN = r"\d{4}|^-?\d+(\.\d+)?([eE]\+?\d+)?$|\d[-/.]\d+[-/.]\d|(?i:[a-z]{3}[-/ .]+\d\d)"
# A column with exactly one of these names is always used: ignoring it could list items that must be excluded.
_ALWAYS_ACCEPTED_FIELDS = ("rating", "timestamp", "published_at", "expires_at", "available", "op")


def is_valid_column(table: Table, field: str, column: str) -> bool | None:
    """Return whether `column` can hold `field`, or None if it is empty. The result is cached in `table`."""
    if (field, column) not in table.inferences:
        cells = table.frame[column].drop_nulls()
        cells = cells.gather_every(len(cells) // _SAMPLE_CELLS + 1)
        if cells.is_empty():
            return None
        if field in _ALWAYS_ACCEPTED_FIELDS and normalise_name(column) == normalise_name(field):
            return True
        table.inferences[field, column] = _are_valid_values(
            field, normalise_name(column), replace_null_markers(cells).drop_nulls().str.to_lowercase()
        )
    return table.inferences[field, column]


def _are_valid_values(field: str, column_name: str, cells: pl.Series) -> bool:
    """Return whether enough of the lower-case `cells` are valid for `field`: a fifth for dates, else half."""
    match field:
        case "published_at" | "expires_at" | "timestamp":
            # -1 is WooCommerce's draft status.
            if column_name == "published" and cells.is_in([*FLAG_VALUES, "-1"]).all():
                return False
            date_cells = cells.filter(~cells.is_in(UNKNOWN_DATE_MARKERS))
            is_embargo = field == "published_at" and any(
                map(could_be_future, date_cells.filter(~date_cells.str.contains(r"\d")))
            )
            return is_embargo or date_cells.str.contains(_DATE_PATTERN).sum() >= len(date_cells) / 5
        case "available" if column_name == "status":  # numeric and one-letter statuses are site-specific codes
            is_valid = cells.is_in(list(AVAILABILITY_VALUES.keys() - FLAG_VALUES.keys()))
        case "available":
            is_valid = (
                cells.is_in([*AVAILABILITY_VALUES, "-1"])
                if column_name == "published"
                else parse_availability(cells).is_not_null()
            )
        case "new" | "hide":
            is_valid = cells.is_in(list(FLAG_VALUES))
        case "rating":
            is_valid = cells.str.contains(NUMBER_PATTERN) | cells.is_in(list(FLAG_VALUES))
        case "weight" | "value":
            is_valid = cells.str.contains(NUMBER_PATTERN)
        case "domain":
            is_valid = ~cells.str.contains(r"\w\.\w")  # not an internet domain name
        case "items":
            is_valid = cells.str.starts_with("[")
        case "attributes":
            is_valid = cells.str.starts_with("{")
        case _:
            return True
    return is_valid.sum() >= len(is_valid) / 2
