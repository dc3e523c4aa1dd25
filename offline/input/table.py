"""The rows of one input, with statistics on the rows that were read, skipped or excluded."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import polars as pl

from warmstart.common.errors import UserError

ROW_COLUMN = "@row"  # the column of line numbers, or of record numbers where a file has no lines
IMPLIED_ITEM_UNIT = "item"  # `unit` of a table that was derived from rating files
MAX_EVENT_TYPES = 50  # a column with more distinct values is not an event type column
SKIPPED = "skipped"  # an invalid row
EXCLUDED = "left out"  # a row that is filtered out on purpose
DROPPED = "dropped"  # an invalid cell

_MAX_EXAMPLES = 3
_MAX_SAMPLED_COLUMNS = 500
_MAX_LISTED_FILES = 3  # per kind of input; more files are summarised together
_MAX_NOTES = 12

ColumnOrExpression = pl.Expr | pl.Series


class Outcome(NamedTuple):
    """What was done with a row or cell, and why."""

    action: str  # SKIPPED, EXCLUDED or DROPPED; empty if the rows are only reported
    cause: str


@dataclass(eq=False)
class Table:
    """The current batch of one input's rows, and the parsing state and statistics of all its batches."""

    file_name: str
    unit: str = "line"
    frame: pl.DataFrame = field(default_factory=pl.DataFrame)  # ROW_COLUMN, and fields as text until parsed
    columns: list[str] = field(default_factory=list)  # all source columns, used or not
    source_columns: dict[str, str] = field(default_factory=dict)  # frame column -> source column
    text_columns: set[str] = field(default_factory=set)  # source columns that the file format types as text
    unused_values: dict[str, dict[str, None]] = field(default_factory=dict)  # first distinct values per column
    inferences: dict[tuple[str, str], Any] = field(default_factory=dict)  # cached for later batches
    notes: list[str] = field(default_factory=list)
    outcomes: Counter[Outcome] = field(default_factory=Counter)
    examples: dict[Outcome, list[str]] = field(default_factory=lambda: defaultdict(list))
    _flushed_row_count: int = 0

    @property
    def row_count(self) -> int:
        return self._flushed_row_count + self.frame.height

    def count_outcomes(self, action: str) -> int:
        """Return the number of rows or cells to which `action` was applied."""
        return sum(count for outcome, count in self.outcomes.items() if outcome.action == action)

    def flush_rows(self) -> pl.DataFrame:
        """Return the current frame and clear it. Its rows remain counted in `row_count`."""
        frame = self.frame
        self._flushed_row_count = self.row_count
        self.frame = self.frame.clear()
        return frame

    def format_location(self, row_number: int) -> str:
        return f"{self.file_name}, {self.unit} {row_number}"

    def has_column(self, name: str) -> bool:
        return name in self.frame.columns

    def set_columns(self, **columns: ColumnOrExpression) -> None:
        self.frame = self.frame.with_columns(**columns)

    def add_note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def needs_value_samples(self, column: str) -> bool:
        """Return whether more values of the unused `column` should be recorded."""
        return (
            len(self.unused_values[column]) <= MAX_EVENT_TYPES
            if column in self.unused_values
            else len(self.unused_values) < _MAX_SAMPLED_COLUMNS
        )

    def add_value_samples(self, column: str, values: Iterable[str | None]) -> None:
        """Record distinct `values` of an unused column, which may show that it should have been used."""
        distinct = itertools.islice(filter(None, values), MAX_EVENT_TYPES + 1)
        self.unused_values.setdefault(column, {}).update(dict.fromkeys(value[:200] for value in distinct))

    def record_outcome(self, row_number: int, cause: str, value: object = None, action: str = SKIPPED) -> None:
        """Count one outcome, and keep `row_number` and `value` as an example. The frame is not changed."""
        self.outcomes[outcome := Outcome(action, cause)] += 1
        if len(self.examples[outcome]) < _MAX_EXAMPLES:
            self.examples[outcome].append(
                f"{self.unit} {row_number}" + ("" if value is None else f" {quote_value(value)}")
            )

    def record_matching_rows(
        self, condition: ColumnOrExpression, cause: str, column: str | None = None, action: str = ""
    ) -> pl.Series:
        """Record an outcome for each row matching `condition`, and return their mask.

        `column` supplies the values for the examples.
        """
        mask = self.frame.select(condition).to_series() if isinstance(condition, pl.Expr) else condition
        mask = mask.fill_null(False)
        if count := int(mask.sum()):
            examples = self.frame[mask.arg_true().head(_MAX_EXAMPLES)].select(ROW_COLUMN, value=column or pl.lit(None))
            for row_number, value in examples.rows():
                self.record_outcome(row_number, cause, value, action)
            self.outcomes[Outcome(action, cause)] += count - examples.height
        return mask

    def reject_rows(
        self, condition: ColumnOrExpression, cause: str, column: str | None = None, action: str = SKIPPED
    ) -> None:
        """Remove the rows matching `condition`, and record `cause` for them."""
        if (mask := self.record_matching_rows(condition, cause, column, action)).any():
            self.frame = self.frame.filter(~mask)

    def drop_cells(self, name: str, condition: ColumnOrExpression, cause: str) -> None:
        """Set the cells of column `name` that match `condition` to null, and keep their rows."""
        self.set_columns(
            **{name: pl.when(~self.record_matching_rows(condition, cause, name, DROPPED)).then(pl.col(name))}
        )

    def set_parsed_column(self, name: str, values: pl.Series, cause: str, action: str = DROPPED) -> None:
        """Replace the text in column `name` with the parsed `values`.

        A cell that failed to parse becomes null. If `action` is SKIPPED, its row is removed.
        """
        is_invalid = self.record_matching_rows(self.frame[name].is_not_null() & values.is_null(), cause, name, action)
        self.set_columns(**{name: values})
        if action == SKIPPED and is_invalid.any():
            self.frame = self.frame.filter(~is_invalid)

    def describe_first_match(self, condition: ColumnOrExpression, column: str) -> str | None:
        """Return the location and `column` value of the first row matching `condition`, or None."""
        rows = self.frame.lazy().filter(condition).select(ROW_COLUMN, column).head(1).collect().rows()
        name = self.source_columns.get(column, column) if " " in column else column
        return f"{self.format_location(rows[0][0])}: {name} {quote_value(rows[0][1])}" if rows else None

    def exceeds_skip_limit(self, max_skipped: float) -> bool:
        skipped_count = self.count_outcomes(SKIPPED)
        return skipped_count > max_skipped * (skipped_count + self.row_count + self.count_outcomes(EXCLUDED))

    def check_skip_limit(self, max_skipped: float, likely_cause: str = "") -> None:
        """Raise UserError if the fraction of skipped rows exceeds `max_skipped`."""
        if self.exceeds_skip_limit(max_skipped):
            skipped_count = self.count_outcomes(SKIPPED)
            total_row_count = skipped_count + self.row_count + self.count_outcomes(EXCLUDED)
            causes = "; ".join([line for line in _format_outcomes([self]) if line.startswith(SKIPPED)][:5])
            loss = (
                "has no usable row"
                if skipped_count == total_row_count
                else f"would lose {skipped_count:,} of its {total_row_count:,} rows"
            )
            remedy = (
                ""
                if skipped_count == total_row_count
                else " If so many are rightly skipped, raise max_skipped under [files]."
            )
            raise UserError(f"{self.file_name} {loss}: {causes}.{likely_cause and ' '}{likely_cause}{remedy}")


def merge_statistics(tables: Sequence[Table]) -> Table:
    """Return a table without rows that has the row counts and outcomes of all `tables`, or the only one."""
    if len(tables) == 1:
        return tables[0]
    merged = Table(f"The export of {len(tables):,} files, from {tables[0].file_name} to {tables[-1].file_name},")
    for table in tables:
        merged._flushed_row_count += table.row_count
        merged.outcomes += table.outcomes
        for outcome, examples in table.examples.items():
            merged.examples[outcome] += [f"{table.file_name} {example}" for example in examples]
    return merged


def format_table_summaries(tables: Sequence[Table]) -> list[str]:
    """Return summary lines for `tables`, which are all of one kind: row counts, notes and outcomes."""
    lines = []
    for group in [tables] if len(tables) > _MAX_LISTED_FILES else ([table] for table in tables):
        name = (
            group[0].file_name
            if len(group) == 1
            else f"{len(group):,} files, from {group[0].file_name} to {group[-1].file_name}"
        )
        notes = list(dict.fromkeys(note for table in group for note in table.notes))
        if len(notes) > _MAX_NOTES:
            notes[_MAX_NOTES:] = [f"and {format_count(len(notes) - _MAX_NOTES, 'more remark')}"]
        lines.append(f"{name}: {format_count(sum(table.row_count for table in group), 'row')}")
        lines += (f"  {line}" for line in notes + _format_outcomes(group))
    return lines


def format_totals(tables: Sequence[Table]) -> str:
    """Return one line with the row and cell counts of all `tables`."""
    tables = [table for table in tables if table.unit != IMPLIED_ITEM_UNIT]
    skipped, excluded, dropped = (
        sum(table.count_outcomes(action) for table in tables) for action in (SKIPPED, EXCLUDED, DROPPED)
    )
    parts = [
        f"{format_count(sum(table.row_count for table in tables), 'row')} read",
        f"{skipped:,} skipped" if skipped else "none lost",
    ]
    parts += [f"{excluded:,} left out on purpose"] * bool(excluded)
    parts += [f"{format_count(dropped, 'cell')} dropped"] * bool(dropped)
    return f"in all, from {format_count(len({table.file_name for table in tables}), 'file')}: {', '.join(parts)}"


def _format_outcomes(tables: Sequence[Table]) -> list[str]:
    lines = []
    for outcome, count in sum((table.outcomes for table in tables), Counter[Outcome]()).most_common():
        examples = [
            example if len(tables) == 1 else f"{table.file_name} {example}"
            for table in tables
            for example in table.examples.get(outcome, ())
        ][: _MAX_EXAMPLES if outcome.action else 1]
        amount = format_count(count, "cell" if outcome.action == DROPPED else "row")
        description = f"{outcome.action} {amount}: {outcome.cause}" if outcome.action else f"{amount} {outcome.cause}"
        lines.append(f"{description} ({', '.join(examples)}{', ...' if count > len(examples) else ''})")
    return lines


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, in the plural unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def quote_value(value: object) -> str:
    """Return `value` quoted, truncated to 60 characters and escaped for a terminal."""
    text = str(value)
    return repr(text if len(text) <= 60 else f"{text[:57]}...")
