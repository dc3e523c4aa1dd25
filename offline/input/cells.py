"""Parses ids, numbers, flags and label lists from the text of cells."""

import ast
import csv
import functools
import re
import warnings
from collections.abc import Iterator
from typing import Any

import msgspec
import polars as pl

from warmstart.common.errors import UserError
from warmstart.offline.input.columns import get_alias_tiers
from warmstart.offline.input.table import SKIPPED, Table, quote_value
from warmstart.schemas import limits
from warmstart.schemas.event_type_mapping import AVAILABILITY_VALUES, FLAG_VALUES
from warmstart.schemas.inputs import normalise_name

NUMBER_PATTERN = r"^[-+−]?\p{Sc}? ?[\d.,][\d.,'’\s]*([eE][-+]?\d+)? ?\p{Sc}?$"
UNKNOWN_DATE_MARKERS = ["0", "0.0", "0000", "-1", "-", "--", "?", "unknown", "undated", "n.d.", "nd"]  # lower case
_NULL_MARKERS = ["", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "\\n", "0000-00-00", "0000-00-00 00:00:00"]
_NULL_LABELS = {"NULL", "\\N", "N/A", "(no genres listed)"}
_QUOTED_STRING_PATTERN = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)(\s+(?=['"]))?""", re.DOTALL)
LIST_PATTERN = r"""(?s)^\[\s*(["'{\[]|-?\d+\s*,|\]$)"""  # the start of a list; an id such as [deleted] is text


def read_ids(table: Table, name: str, prefix: str = "", optional: pl.Expr | None = None) -> None:
    """Validate the ids in column `name` and prepend `prefix`. Rows with a bad or missing id are rejected.

    The id may be missing in rows where `optional` is true.
    """
    fix_float_ids(table, name)
    is_missing = pl.col(name).is_null() | (pl.col(name) == "")
    table.reject_rows(is_missing if optional is None else is_missing & ~optional, f"{name} is missing")
    if table.frame[name].str.starts_with("[").any():
        table.reject_rows(pl.col(name).str.contains(LIST_PATTERN), f"{name} is a list", name)
    if table.source_columns.get(name) not in table.text_columns:
        is_rounded = pl.col(name).str.contains(r"^\d[.,]\d+[eE]\+\d\d$")
        table.reject_rows(is_rounded, f"{name} is a number that a spreadsheet has rounded; export ids as text", name)
    if prefix:
        table.set_columns(**{name: pl.lit(prefix) + pl.col(name)})
    table.reject_rows(
        pl.col(name).str.len_bytes() > limits.MAX_ID_BYTES, f"{name} is over {limits.MAX_ID_BYTES} bytes", name
    )


def fix_float_ids(table: Table, name: str) -> None:
    """Strip the ".0" if every id in column `name` has it. pandas writes 501 as 501.0 in a column with nulls."""
    cells = table.frame[name]
    float_id_pattern = r"^(-?\d+)[.,]0+$"
    if ("floats", name) not in table.inferences and len(non_null_cells := cells.drop_nulls()):
        # The first 100 cells rule out nearly every column, which avoids a full scan.
        float_checks = (
            replace_null_markers(sample).str.contains(float_id_pattern).min()
            for sample in (non_null_cells.head(100), non_null_cells)
        )
        is_typed_as_text = table.source_columns.get(name) in table.text_columns
        table.inferences["floats", name] = not is_typed_as_text and all(float_checks)
    if table.inferences.get(("floats", name)):
        table.set_columns(**{name: replace_null_markers(cells).str.replace(float_id_pattern, "${1}")})
        table.add_note(f"every {name} ends in .0, which was taken off")


def replace_null_markers(cells: pl.Series) -> pl.Series:
    """Return `cells` trimmed, with markers such as "n/a" replaced by null. Not for free-text columns."""
    text = cells.str.strip_chars()
    return text.set(text.str.to_lowercase().is_in(_NULL_MARKERS).fill_null(False), None)


def clear_null_markers(table: Table, name: str) -> None:
    """Apply `replace_null_markers` to column `name` of `table`."""
    table.set_columns(**{name: replace_null_markers(table.frame[name])})


def parse_numbers(table: Table, name: str, ambiguous_separators: str = ",") -> pl.Series:
    """Parse column `name` as floats, with null where a cell is not a finite number.

    `ambiguous_separators` are the characters that may be either a thousands or a decimal separator.
    """
    clear_null_markers(table, name)
    cells = table.frame[name]
    values = cells.cast(pl.Float64, strict=False)
    if values.null_count() > cells.null_count() or "." in ambiguous_separators:
        text = cells.str.replace_all(r"[\s'’\p{Sc}]", "").str.replace("−", "-", literal=True)
        text = text.set(~cells.str.contains(NUMBER_PATTERN).fill_null(True), None)
        thousands_separator = _detect_thousands_separator(table, name, text, ambiguous_separators)
        for separator, decimal_separator in (",.", ".,"):
            group_pattern = rf"[{separator}]\d{{3}}"
            tail_pattern = rf"({group_pattern})+|({group_pattern})*[{decimal_separator}]\d*" + (
                "|" if separator == thousands_separator else ""
            )
            is_grouped = text.str.contains(rf"^[-+]?[1-9]\d{{0,2}}{group_pattern}({tail_pattern})$")
            text = text.zip_with(~is_grouped.fill_null(False), text.str.replace_all(separator, "", literal=True))
        values = text.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    return values.set(~values.is_finite().fill_null(True), None)


def _detect_thousands_separator(table: Table, name: str, text: pl.Series, ambiguous_separators: str) -> str:
    """Return the thousands separator that the unambiguous cells of the column imply, or "".

    Raises UserError if a cell such as 1,250 or 1.250 remains ambiguous.
    """
    if ("grouping", name) in table.inferences:
        return table.inferences["grouping", name]
    candidates = []
    for separator, decimal_separator in (",.", ".,"):
        decimal_pattern = (
            rf"[{decimal_separator}](\d\d?|\d{{4,}})$|(^-?0|\d{{4}}|[{separator}]\d{{3}})[{decimal_separator}]\d+$"
        )
        candidates += [separator] * text.str.contains(rf"([{separator}]\d{{3}}){{2}}|{decimal_pattern}").any()
    if len(candidates) == 1:
        return table.inferences.setdefault(("grouping", name), candidates[0])
    if ambiguous_cell := table.describe_first_match(
        text.str.contains(rf"^[-+]?[1-9]\d{{0,2}}[{ambiguous_separators}]\d{{3}}$"), name
    ):
        raise UserError(
            f"{ambiguous_cell} could be thousands or a decimal. Save numbers without a thousands separator."
        )
    return ""


def parse_flags(cells: pl.Series, spellings: dict[str, bool] = FLAG_VALUES) -> pl.Series:
    """Map `cells` to booleans through `spellings`, ignoring case. Other values become null."""
    return cells.str.to_lowercase().replace_strict(spellings, default=None, return_dtype=pl.Boolean)


def parse_availability(cells: pl.Series) -> pl.Series:
    """Parse `cells` as booleans. A cell may be a flag, a status such as "draft", or a stock count."""
    return parse_flags(cells, AVAILABILITY_VALUES).fill_null(cells.cast(pl.Int32, strict=False) > 0)


def normalise_domain_names(cells: pl.Series) -> pl.Series:
    """Convert `cells` to domain names: `Home & Café` becomes `home-cafe`."""
    unaccented = cells.str.strip_chars().str.to_lowercase().str.normalize("NFKD").str.replace_all(r"\p{Mn}|['’]", "")
    return unaccented.str.replace_all(r"[\s&,]+", "-")


def read_flags(table: Table, name: str) -> None:
    """Parse column `name` as booleans in place. Invalid cells are dropped."""
    clear_null_markers(table, name)
    table.set_parsed_column(name, parse_flags(table.frame[name]), f"{name} is not true or false")


def read_enum_column(table: Table, name: str, allowed_values: list[str]) -> None:
    """Convert column `name` to lower case in place, and skip rows whose value is not in `allowed_values`."""
    clear_null_markers(table, name)
    values = table.frame[name].str.to_lowercase()
    values = values.set(~values.is_in(allowed_values).fill_null(True), None)
    table.set_parsed_column(name, values, f"{name} is not one of {', '.join(allowed_values)}", SKIPPED)


def read_labels(table: Table, name: str, column: str, separator: str | None) -> list[tuple[str, ...]]:
    """Return the labels of each row. If `separator` is None, it is detected from the whole column."""
    cells = table.frame[column].str.strip_chars().fill_null("")
    source_column = table.source_columns[column]
    if name == "categories" and not any(
        normalise_name(source_column) in tier for tier in get_alias_tiers("items", name)
    ):
        non_blank_cells = replace_null_markers(cells)
        flags = parse_flags(non_blank_cells)
        if flags.null_count() == non_blank_cells.null_count() < len(non_blank_cells):  # a one-hot column
            return [(source_column,) if is_set else () for is_set in flags.to_list()]
    unbracketed_cells = cells.filter(~cells.str.contains(r"(?s)^(\[.*\]|\{.*\})$"))
    if separator is None:
        # A comma is as likely inside an author's name as between two. RecBole separates tokens by spaces.
        candidate_separators = "|;" if name == "authors" else "|;, " if source_column.endswith(":token_seq") else "|;,"
        separator = next(
            (
                candidate
                for candidate in candidate_separators
                if unbracketed_cells.str.contains(candidate, literal=True).any()
            ),
            "",
        )
        if separator:
            table.add_note(f"{name} are divided at {separator!r} (list_separator under [files] changes that)")
        elif len(cells_with_comma := unbracketed_cells.filter(unbracketed_cells.str.contains(",", literal=True))):
            table.add_note(
                f"{quote_value(cells_with_comma[0])} is one author (list_separator under [files] changes that)"
            )

    @functools.lru_cache(1 << 16)
    def parse_labels(cell: str) -> tuple[str, ...]:
        stripped_labels = (label.strip() for label in _split_list_cell(cell, separator))
        return tuple(label for label in stripped_labels if label and label not in _NULL_LABELS)

    return list(map(parse_labels, cells.to_list()))


def _split_list_cell(cell: str, separator: str) -> list[str]:
    """Split `cell` as a JSON, Python or PostgreSQL list if it is bracketed, and otherwise at `separator`."""
    if cell[:1] + cell[-1:] not in ("[]", "{}"):
        return cell.split(separator) if separator else [cell]
    for parse in (msgspec.json.decode, _parse_python_literal):
        try:
            return list(_flatten_labels(parse(cell)))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError, msgspec.DecodeError):
            continue
    try:  # [a, b], or PostgreSQL's {a,"b c"}
        return next(csv.reader([cell[1:-1].replace("\n", " ")], skipinitialspace=True), [])
    except csv.Error:
        return [cell]


def _parse_python_literal(cell: str) -> Any:
    if cell.startswith("{") and ":" not in cell:
        raise ValueError("A set literal is not parsed as Python, because that would lose the order of its labels.")
    # NumPy prints arrays without commas, and Python would concatenate the adjacent strings.
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(_QUOTED_STRING_PATTERN.sub(lambda match: match[1] + ("," if match[2] else ""), cell))


def _flatten_labels(value: Any) -> Iterator[str]:
    """Yield the scalars of nested lists as strings. A dict contributes its "name", or else its keys."""
    if isinstance(value, dict):  # {"id": 16, "name": "Animation"}, or {"Animation": 3}
        value = value.get("name", list(value))
    if isinstance(value, list | tuple):
        for entry in value:
            yield from _flatten_labels(entry)
    elif value is not None:
        yield str(value)
