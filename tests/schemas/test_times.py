import random

import polars as pl
import pytest

from warmstart.common.errors import BadEvent
from warmstart.offline.input.dates import read_dates
from warmstart.offline.input.table import ROW_COLUMN, Table
from warmstart.schemas.times import format_time, parse_date, parse_time


@pytest.mark.parametrize(
    ("expected", "values"),
    [
        ("2027-01-31T00:00:00Z", [20270131, 20270131.0, "20270131", *(1801353600 * 1000**n for n in range(4))]),
        ("2027-01-31T13:05:00Z", [202701311305, 20270131130500, "202701311305", "1801400700000000"]),
        ("1976-01-10T00:00:00Z", [190080000, 190080000000]),
        ("9999-12-31T00:00:00Z", [253402214400000, 253402214400000000]),
    ],
)
def test_number_parses_as_compact_date_or_epoch_time(expected, values):
    assert {format_time(parse(value)) for value in values for parse in (parse_date, parse_time)} == {expected}


@pytest.mark.parametrize("value", [20849, 202701, 20270231, -3, 1e30, float("nan"), 10**400])
def test_number_that_is_not_a_plausible_date_is_rejected(value):
    with pytest.raises(BadEvent, match="published_at"):
        parse_date(value)


def test_file_and_event_dates_parse_identically():
    rng = random.Random(0)
    numbers = [sign * rng.randrange(10**digits) for digits in range(1, 21) for sign in (1, -1) for _ in range(20)]
    numbers += [1995, 20270131, 20270231, 202701311305, 202713311305, 20270131130500, 1801353600.25]
    timestamps = [format_time(rng.randrange(-(10**13), 10**13)).removesuffix("Z") for _ in range(50)]
    date_strings = [timestamp + zone for timestamp in timestamps for zone in ("", "Z", "+05:30", "-0800")]
    date_strings += [timestamp[:length].replace("T", " ") for timestamp in timestamps for length in (4, 7, 10, 16, 19)]
    values = [value for value in numbers + date_strings if value]

    def parse_event_date(value):
        try:
            return parse_date(value)
        except BadEvent:
            return None

    table = Table("file", frame=pl.DataFrame({ROW_COLUMN: range(len(values)), "published_at": map(str, values)}))
    read_dates(table, "published_at", None)
    file_dates = dict(table.frame.select(ROW_COLUMN, "published_at").rows())
    assert [value for row, value in enumerate(values) if file_dates.get(row) != parse_event_date(value)] == []
