"""Reads CSV and other delimited text: detects the header and the separator, and splits the rows."""

import csv
import io
import itertools
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import polars as pl

from warmstart.common.errors import UserError
from warmstart.offline.input.columns import REQUIRED_FIELDS, ColumnSpec
from warmstart.offline.input.table import ROW_COLUMN, Table, format_count, quote_value
from warmstart.schemas import limits
from warmstart.schemas.inputs import FIELDS

_SEPARATORS = (",", ";", "\t", "|", "::")
_SPACE_SEPARATOR = " "  # tried only if no other separator matches, since titles contain spaces
_HEADER_WILDCARD = "..."  # as the last name of a configured header, matches any remaining cells
_HEADER_SEARCH_LINES = 50
_BATCH_ROWS = 50_000
_TOO_MANY_CELLS_MESSAGE = "more cells than the header has; put quotes around a cell that holds the separator"


class TextChunk(NamedTuple):
    """Complete lines of text, with the line number of the first."""

    first_line_number: int
    text: str


class Dialect(NamedTuple):
    separator: str
    quote: str

    def create_reader(self, lines: Iterable[str], **options: Any) -> Any:
        if self.separator == _SPACE_SEPARATOR:
            lines = (line.rstrip(" \n") + "\n" for line in lines)
        return csv.reader(
            lines, delimiter=self.separator, quotechar=self.quote, skipinitialspace=True, strict=True, **options
        )

    def split_line(self, line: str) -> list[str] | None:
        """Split a single `line`, trying each style of quote escaping. Returns None if its quoting is invalid."""
        if self.quote and len(self.separator) == 1:
            for options in ({}, {"escapechar": "\\"}):  # MySQL writes a quote inside a cell as \"
                try:
                    return next(self.create_reader([line], **options), [])
                except csv.Error:
                    continue
            if not self.has_rare_separator:
                return None
        return line.split() if self.separator == _SPACE_SEPARATOR else line.rstrip("\n").split(self.separator)

    @property
    def has_rare_separator(self) -> bool:
        """Whether the separator is rare in text. Such files are often written without escaping quotes."""
        return self.separator in ("\t", "|")


class Header(NamedTuple):
    line_number: int  # 0 if the names come from the settings
    dialect: Dialect
    names: list[str]


def read_delimited(
    table: Table, chunks: Iterator[TextChunk], column_spec: ColumnSpec, quote: str, configured_header: Sequence[str]
) -> Iterator[pl.DataFrame]:
    """Yield frames with the row numbers and the columns that `column_spec` matches, as text."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_EVENT_BYTES))
    lines = next(chunks).text.split("\n", _HEADER_SEARCH_LINES)
    leading_lines = lines[:_HEADER_SEARCH_LINES]
    header_line_number, dialect, names = (
        _build_configured_header(table, leading_lines, quote, configured_header)
        if configured_header
        else _detect_header(table, leading_lines, column_spec, quote)
    )
    if preamble_line_count := sum(
        bool(line.strip(f" {dialect.separator}")) for line in lines[: max(header_line_number - 1, 0)]
    ):
        table.add_note(
            f"the header is line {header_line_number}; passed over {format_count(preamble_line_count, 'line')} above it"
        )
    table.columns = list(dict.fromkeys(filter(None, names)))
    used_columns = [(index, name) for index, name in enumerate(names) if name and column_spec.matches_column(name)]
    if duplicate_names := [name for _, name in used_columns if names.count(name) > 1]:
        raise UserError(
            f"{table.format_location(header_line_number)}: two columns are called {quote_value(duplicate_names[0])}. "
            "Rename or remove one."
        )

    body = itertools.chain([TextChunk(header_line_number + 1, "\n".join(lines[header_line_number:]))], chunks)
    for frame in _split_chunks(table, body, dialect, len(names)):
        cell_count = pl.sum_horizontal(pl.exclude(ROW_COLUMN).is_not_null()).alias("cells")
        table.frame = frame.with_columns(cell_count, pl.exclude(ROW_COLUMN).str.strip_chars().replace("", None))
        table.reject_rows(pl.col(str(len(names))).is_not_null(), _TOO_MANY_CELLS_MESSAGE, str(len(names)))
        is_blank = pl.all_horizontal(pl.exclude(ROW_COLUMN, "cells").is_null())
        table.reject_rows(~is_blank & (pl.col("cells") == 1) & (len(names) > 1), "the line has no separator", "0")
        table.record_matching_rows(~is_blank & (pl.col("cells") < len(names)), "ended early; the other cells are empty")
        header_matches = (
            pl.col(str(index)).str.strip_prefix("\ufeff").eq_missing(name) for index, name in used_columns or [(0, "")]
        )
        # Concatenated files repeat the header.
        rows = table.frame.filter(~is_blank & ~pl.all_horizontal(header_matches))
        for index, name in enumerate(names):
            if (
                name
                and not column_spec.matches_column(name)
                and column_spec.kind == "ratings"
                and table.needs_value_samples(name)
            ):
                table.add_value_samples(name, rows[str(index)].unique(maintain_order=True))
        yield rows.select(ROW_COLUMN, *(pl.col(str(index)).alias(name) for index, name in used_columns))


def _detect_header(table: Table, lines: list[str], column_spec: ColumnSpec, quote: str) -> Header:
    """Return the line and dialect that give the most known column names."""

    def find_best_header(separators: Iterable[str]) -> Header:
        dialects = [Dialect(separator, quote) for separator in separators]
        candidates = (
            Header(line_number, dialect, [cell.strip() for cell in dialect.split_line(line) or ()])
            for line_number, line in enumerate(lines, 1)
            for dialect in dialects
        )
        return max(
            candidates,
            key=lambda candidate: (
                column_spec.count_known_names(candidate.names),
                any(candidate.names),
                -candidate.line_number,
                len(candidate.names),
            ),
        )

    header = find_best_header(_SEPARATORS)
    if (
        not column_spec.count_known_names(header.names)
        and column_spec.count_known_names((space_separated_header := find_best_header([_SPACE_SEPARATOR])).names) > 1
    ):
        header = space_separated_header
    is_data = any(cell.replace(".", "").isdigit() for cell in header.names)
    if is_data and column_spec.count_known_names(header.names) < len(REQUIRED_FIELDS[column_spec.kind]):
        example = {"items": ("item_id", "title", "categories")}.get(column_spec.kind, FIELDS[column_spec.kind][:4])
        first_row = ", ".join(map(quote_value, header.names[:10]))
        base_name = table.file_name.rpartition("/")[2]
        raise UserError(
            f"{table.file_name} seems to have no header: its first row is {first_row}. "
            "Name its columns, in order, with the `header` setting in warmstart.toml. For example:\n\n"
            f"[[files.groups]]\nmatch = {base_name!r}\nheader = {[*example[: len(header.names)]]}"
        )
    while header.names and not header.names[-1]:
        header.names.pop()
    return header


def _build_configured_header(table: Table, lines: list[str], quote: str, configured_header: Sequence[str]) -> Header:
    """Return `configured_header` with the separator that gives the most lines the same number of cells."""
    names = [name for name in configured_header if name != _HEADER_WILDCARD]
    lines = [line for line in lines if line.strip()]

    def get_modal_width(separator: str) -> tuple[int, int]:
        """Return the most common number of cells per line, and the number of lines that have it."""
        return Counter(len(Dialect(separator, quote).split_line(line) or ()) for line in lines).most_common(1)[0]

    def score_separator(separator: str) -> tuple[int, ...]:
        width, modal_line_count = get_modal_width(separator)
        is_consistent = modal_line_count >= 0.9 * len(lines)
        plausibility = (width > 1) == (len(configured_header) > 1), separator != _SPACE_SEPARATOR, is_consistent
        return *plausibility, separator in ("::", "\t"), width == len(names), modal_line_count * width

    separator = max((*_SEPARATORS, _SPACE_SEPARATOR), key=score_separator)
    width, _ = get_modal_width(separator)
    is_padded = width == len(names) + 1 and all(line.rstrip(" ").endswith(separator) for line in lines)
    if width < len(names) or (width > len(names) and configured_header[-1] != _HEADER_WILDCARD and not is_padded):
        raise UserError(
            f"{table.file_name} has {format_count(width, 'cell')} in a line, divided by {separator!r}, but "
            f'`header` has {format_count(len(names), "name")}. Name every column; "" passes over one, and a last '
            f'"{_HEADER_WILDCARD}" over the rest.'
        )
    return Header(0, Dialect(separator, quote), names + [""] * (0 if is_padded else width - len(names)))


def _split_chunks(table: Table, chunks: Iterator[TextChunk], dialect: Dialect, width: int) -> Iterator[pl.DataFrame]:
    """Yield frames with ROW_COLUMN, a column per header position, and a last column for any excess cells."""
    column_names = [str(index) for index in range(width + 1)]
    separator = dialect.separator
    for chunk in chunks:
        if dialect.quote and len(separator) == 1 and dialect.quote in chunk.text:
            # Polars rejects a whole file for one stray quote, and does not report a row's first line.
            lines = (line for text_chunk in itertools.chain([chunk], chunks) for line in io.StringIO(text_chunk.text))
            rows = _parse_quoted_rows(table, lines, dialect, chunk.first_line_number, width)
            schema = {**dict.fromkeys(column_names, pl.String), ROW_COLUMN: pl.Int64}
            while True:
                batch = list(itertools.islice(rows, _BATCH_ROWS))
                yield pl.DataFrame(batch, schema, orient="row")
                if len(batch) < _BATCH_ROWS:
                    return
        raw_lines = pl.Series("line", [chunk.text]).str.split("\n").explode()
        if separator == _SPACE_SEPARATOR:
            raw_lines = raw_lines.str.strip_chars().str.replace_all(r"\s+", _SPACE_SEPARATOR)
        cells = raw_lines.str.splitn(separator, width + 1).struct.rename_fields(column_names).struct.unnest()
        yield cells.with_columns(
            pl.col(column_names[-1]).str.strip_chars(f" {separator}"),
            (pl.int_range(pl.len()) + chunk.first_line_number).alias(ROW_COLUMN),
        )


def _parse_quoted_rows(
    table: Table, lines: Iterator[str], dialect: Dialect, line_number: int, width: int
) -> Iterator[list[Any]]:
    """Yield each row as its `width` cells, its excess text and its line number.

    A quote that is unclosed, or closed accidentally on a later line, must not consume the rows between.
    """
    consumed_lines: list[str] = []
    pushed_back_lines: deque[str] = deque()

    def iterate_lines() -> Iterator[str]:
        while text := pushed_back_lines.popleft() if pushed_back_lines else next(lines, None):
            consumed_lines.append(text)
            yield text

    def are_separate_rows() -> bool:
        return dialect.has_rare_separator and all(
            text.count(dialect.separator) == width - 1 > 0 for text in consumed_lines[:2]
        )

    reader = dialect.create_reader(iterate_lines())
    while True:
        line_number += len(consumed_lines)
        consumed_lines.clear()
        parse_error = None
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            parse_error = str(error)
        if parse_error or (len(consumed_lines) > 1 and are_separate_rows()):
            row = dialect.split_line(consumed_lines[0])
            remedy = "double a quote inside a cell, or set quote = '' under [files]"
            if row is None and len(consumed_lines) > 1:
                raise UserError(
                    f"{table.format_location(line_number)}: a quote is not closed properly ({parse_error}); {remedy}."
                )
            pushed_back_lines.extendleft(reversed(consumed_lines[1:]))
            del consumed_lines[1:]
            reader = dialect.create_reader(iterate_lines())
            if row is None:
                table.record_outcome(line_number, f"{parse_error}; {remedy}")
                continue
        if len(row) != width:
            row = [*row[:width], *[None] * (width - len(row)), "".join(row[width:]) or None, line_number]
        else:
            row += None, line_number
        yield row
