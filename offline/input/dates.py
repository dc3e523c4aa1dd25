"""Parses common date formats to epoch milliseconds. Ambiguous cells are resolved from the whole column.

`warmstart.schemas.times` defines what a date means. Epoch times and ISO 8601 are also parsed here, for speed,
and a test checks that both give the same results.
"""

import polars as pl

from warmstart.common.errors import BadEvent, UserError
from warmstart.offline.input.cells import UNKNOWN_DATE_MARKERS, clear_null_markers
from warmstart.offline.input.table import DROPPED, Table
from warmstart.schemas.times import (
    COMPACT_DATE_RANGES,
    DAY_MS,
    EPOCH_UNITS,
    MAX_TIME_MS,
    MIN_NUMERIC_DATE,
    MIN_TIME_MS,
    get_current_time_ms,
    parse_date,
)

_BATCH_CELLS = 200_000  # cells parsed at once; bounds the memory for copies of their text
_EXPECTED_FORMATS = "a date with a four-digit year, such as 2024-01-31, or an epoch time"
_MAX_INVALID_RATIO = 4  # invalid cells per valid cell; above this, the whole column is an error
_NUMERIC_DATE_PATTERN = r"^(\d{1,2})[-/.] ?(\d{1,2})[-/.] ?(\d{4})\b"
_DATE_FORMATS = ["%Y-%m-%d", "%d %B %Y", "%B %d %Y"]  # %B also matches abbreviated month names
_TIME_FORMATS = ["", " %H:%M:%S%.f", " %H:%M:%S%.f%#z", " %H:%M", " %H:%M%#z", " %I:%M:%S %p", " %I:%M %p"]


def read_dates(table: Table, name: str, date_order: str | None) -> pl.Series:
    """Parse column `name` to epoch milliseconds in place, dropping the cells that are not dates.

    Returns the text of the dropped cells, with null for all others.
    """
    clear_null_markers(table, name)
    text = table.frame[name]
    times = _parse_epoch_times(table, name)
    if len(unparsed_indices := (text.is_not_null() & times.is_null()).arg_true()):
        date_strings = text.gather(unparsed_indices)
        values = []
        date_order = date_order or table.inferences.get(("order", name))
        date_order = date_order or _detect_date_order(
            table, name, date_strings.filter(date_strings.str.contains(_NUMERIC_DATE_PATTERN))
        )
        for batch in (date_strings.slice(start, _BATCH_CELLS) for start in range(0, len(date_strings), _BATCH_CELLS)):
            distinct = batch.unique()
            values.append(
                batch.replace_strict(distinct, _parse_date_strings(distinct, date_order), return_dtype=pl.Int64)
            )
        times = times.scatter(unparsed_indices, pl.concat(values))
    times = times.set(~times.is_between(MIN_TIME_MS, MAX_TIME_MS).fill_null(True), None)
    cause = f"{name} is not {_EXPECTED_FORMATS}"
    is_invalid = text.is_not_null() & times.is_null()
    is_unexpected = (
        is_invalid & ~text.str.to_lowercase().is_in(UNKNOWN_DATE_MARKERS) if is_invalid.any() else is_invalid
    )
    if is_unexpected.sum() > max(_MAX_INVALID_RATIO * times.count(), 2) and not table.inferences.get(("dates", name)):
        raise UserError(
            f"{table.describe_first_match(is_unexpected, name)} and most of its column cannot be read as "
            f"{_EXPECTED_FORMATS}. Save the dates in that form, or leave the column out "
            f"with {name} = '' in the settings."
        )
    table.inferences["dates", name] = times.count() > 0
    table.set_parsed_column(name, times, cause)
    return text.set(~is_invalid, None)


def read_timestamps(table: Table, date_order: str | None) -> None:
    """Parse the `timestamp` column, if any. As on the stream, a time over a day ahead is invalid."""
    if table.has_column("timestamp"):
        table.set_columns(timestamp_text=pl.col("timestamp"))
        read_dates(table, "timestamp", date_order)
        is_future = pl.col("timestamp") > get_current_time_ms() + DAY_MS
        table.record_matching_rows(is_future, "timestamp is more than a day in the future", "timestamp_text", DROPPED)
        table.set_columns(timestamp=pl.when(~is_future).then(pl.col("timestamp").clip(lower_bound=0)))
        table.frame = table.frame.drop("timestamp_text")


def _parse_epoch_times(table: Table, name: str) -> pl.Series:
    """Parse the epoch times in column `name`. Years and dates without dashes stay null, for the text parser."""
    numbers = table.frame[name].cast(pl.Float64, strict=False)
    non_null_numbers = numbers.drop_nulls()
    if len(non_null_numbers) and non_null_numbers.is_between(20_000, 60_000).all():
        first_cell = table.describe_first_match(pl.col(name).cast(pl.Float64, strict=False).is_not_null(), name)
        raise UserError(
            f"{first_cell} looks like a spreadsheet's day number. Save the column as dates, like 2024-01-31."
        )
    number = pl.col("number")
    is_calendar_date = pl.any_horizontal(number.is_between(low, high, "left") for low, high in COMPACT_DATE_RANGES)
    if name != "timestamp":
        is_calendar_date |= number.abs() < MIN_NUMERIC_DATE
    elif non_null_numbers.is_between(1900, 2100).all():
        is_calendar_date |= number.is_not_null()
    milliseconds = pl.coalesce(
        pl.when(number.abs() < upper_bound).then(number * unit_ms) for upper_bound, unit_ms in EPOCH_UNITS
    )
    times = pl.when(~is_calendar_date).then(milliseconds.round().cast(pl.Int64, strict=False))
    return numbers.to_frame("number").select(times).to_series()


def _detect_date_order(table: Table, name: str, cells: pl.Series) -> str:
    """Return "day-first" or "month-first". Raises UserError if `cells` are ambiguous and the order matters."""
    parts = cells.str.extract_groups(_NUMERIC_DATE_PATTERN).struct.unnest().cast(pl.Int32, strict=False).drop_nulls()
    parts = parts.filter(pl.min_horizontal("1", "2") <= 12)
    first = parts["1"]
    second = parts["2"]
    day_first = (first > 12).any()
    month_first = (second > 12).any()
    if day_first != month_first:
        return table.inferences.setdefault(("order", name), "day-first" if day_first else "month-first")
    is_undotted = pl.col(name).str.contains(_NUMERIC_DATE_PATTERN) & ~pl.col(name).str.contains(r"^\d+\.")
    if (first != second).any() and (ambiguous_cell := table.describe_first_match(is_undotted, name)):
        raise UserError(
            f"{ambiguous_cell}: the column does not show whether the day or the month comes first. "
            "Set date_order = 'day-first' or 'month-first' under [files] in the settings."
        )
    return "day-first"


def _parse_date_strings(cells: pl.Series, date_order: str) -> pl.Series:
    """Parse `cells` as ISO 8601, then normalise and parse the other formats. Invalid cells become null."""
    text = cells.str.replace(r"^(\d{4}-\d\d-\d\d)T", "${1} ").str.replace(r"\s*(Z|UTC|GMT)$", "")
    times = _parse_with_formats(text, ["%Y-%m-%d"])
    if times.has_nulls():
        for pattern, replacement in (
            (r"^(\d+)\.0$", "${1}"),
            (r"^(?i:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? ", ""),
            (_NUMERIC_DATE_PATTERN, "${3}-${2}-${1}" if date_order == "day-first" else "${3}-${1}-${2}"),
            (r"^(\d{4})[/.年] ?(\d{1,2})[/.月] ?(\d{1,2})日?", "${1}-${2}-${3}"),
            (r"^(\d{1,2})[-/ ]([A-Za-z]+)\.?[-/ ](\d{4})", "${1} ${2} ${3}"),
            (r"^([A-Za-z]+ \d{4})$", "1 ${1}"),
            (r"(\d)(?:st|nd|rd|th)?,\s+", "${1} "),
        ):
            text = text.str.replace_all(pattern, replacement)
        times = times.fill_null(_parse_with_formats(text, _DATE_FORMATS))
        unparsed_indices = times.is_null().arg_true()
        times = times.scatter(
            unparsed_indices, pl.Series(map(_try_parse_date, text.gather(unparsed_indices)), dtype=pl.Int64)
        )
    return times


def _parse_with_formats(text: pl.Series, date_formats: list[str]) -> pl.Series:
    """Parse `text` with each combination of `date_formats` and _TIME_FORMATS. The first match wins."""
    times = pl.repeat(None, len(text), dtype=pl.Int64, eager=True)
    unparsed_indices = text.str.contains(r"^(\d{4}-|\S+ \S+ \d{4}\b)").arg_true()  # %Y would parse 24 as the year 24
    for datetime_format in (date_format + time_format for date_format in date_formats for time_format in _TIME_FORMATS):
        values = (
            text.gather(unparsed_indices)
            .str.to_datetime(datetime_format, time_unit="ms", strict=False, cache=False)
            .dt.epoch("ms")
        )
        times = times.scatter(unparsed_indices, values)
        unparsed_indices = unparsed_indices.filter(values.is_null())
    return times


def _try_parse_date(text: str) -> int | None:
    """Parse `text` with the parser for stream events. Returns None if it is invalid or "0"."""
    try:
        return None if text == "0" else parse_date(text)
    except BadEvent:
        return None
