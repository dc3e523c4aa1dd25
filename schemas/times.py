"""Parsing and formatting of times, which are integer milliseconds since the Unix epoch, in UTC."""

import re
import time
from datetime import UTC, datetime, timedelta

from warmstart.common.errors import BadEvent

MINUTE_MS = 60_000
HOUR_MS = 60 * MINUTE_MS
DAY_MS = 24 * HOUR_MS
NEVER = 1 << 62  # a sentinel that is greater than any time or version
UNDATED_END_MS = 1 << 32  # in February 1970; earlier times are counters, or placeholders for undated events

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)
MIN_TIME_MS = -62_135_596_800_000  # the start of the year 1
MAX_TIME_MS = 253_402_300_799_999  # the end of the year 9999
EPOCH_SECONDS_LIMIT = 10**11  # as seconds this is the year 5138, and as milliseconds 1973
# A number's unit is inferred from its magnitude. Each entry is (exclusive upper bound, milliseconds per unit).
EPOCH_UNITS = ((EPOCH_SECONDS_LIMIT, 1e3), (MAX_TIME_MS + 1, 1.0), ((MAX_TIME_MS + 1) * 1000, 1e-3), (1e19, 1e-6))
# Numbers that may be a date without its dashes, from 1900 to 2099: 20270131, 202701311305 or 20270131130500.
COMPACT_DATE_RANGES = tuple((19 * 10**digits, 21 * 10**digits) for digits in (6, 10, 12))
MIN_NUMERIC_DATE = 10**6  # smaller epoch seconds fall in January 1970, so are a day count or a month such as 202701

_EPOCH_TIME_PATTERN = re.compile(r"-?[0-9]{9,20}(\.[0-9]+)?|0")  # eight digits are an ISO 8601 date
_FUTURE_WORDS_PATTERN = re.compile(
    r"(?i)soon|\btb[acd]\b|\bto be\b|coming|embargo|next|tomorrow|future|later|pre-?order|schedul|not yet"
)
_YEAR_OR_MONTH_PATTERN = re.compile(r"([12][0-9]{3})(?:\.0|(-[0-9]{2}))?")


def get_current_time_ms() -> int:
    return time.time_ns() // 1_000_000


def parse_time(value: float | str, field: str = "timestamp") -> int:
    """Parse ISO 8601 (UTC by default) or an epoch time in seconds to nanoseconds. Errors name `field`."""
    if not isinstance(value, str):
        if 1e12 <= value < 1e13:  # fast paths for epoch milliseconds and seconds, which nearly all events use
            return round(value)
        return round(value * 1000) if 1e8 <= value < 1e11 else _parse_numeric_time(value, field)
    if _EPOCH_TIME_PATTERN.fullmatch(value):
        return parse_time(float(value), field)
    try:
        date_time = datetime.fromisoformat(value)
    except ValueError:
        raise BadEvent(f"{field} {value[:40]!r} is not ISO 8601, nor an epoch time") from None
    return _check_time_range((date_time.replace(tzinfo=date_time.tzinfo or UTC) - _EPOCH) // _MILLISECOND, field)


def parse_date(value: float | str) -> int:
    """Parse a publication date like `parse_time`, but also accept a year or a year and month."""
    if year_month := _YEAR_OR_MONTH_PATTERN.fullmatch(str(value)):
        value = f"{year_month[1]}{year_month[2] or '-01'}-01"
    elif not isinstance(value, str) and 0 < abs(value) < MIN_NUMERIC_DATE:
        raise BadEvent(f"published_at {value:g} is no year, date or epoch time; a count of days cannot be read here")
    return parse_time(value, "published_at")


def parse_expiry(value: float | str) -> int:
    """Parse `expires_at`. A small number is rejected: it is a duration or a count of days, not a time in 1970."""
    if not isinstance(value, str) and abs(value) < MIN_NUMERIC_DATE:
        raise BadEvent(f"expires_at {value:g} is not a date or an epoch time")
    return parse_time(value, "expires_at")


def could_be_future(invalid_date: str) -> bool:
    """Return whether the unparseable `invalid_date` may be an embargo: 2099-13-45, 31/01/29 or "soon"."""
    if _FUTURE_WORDS_PATTERN.search(invalid_date):
        return True
    current_year = datetime.now(UTC).year
    numbers = re.findall("[0-9]+", invalid_date[:100])
    if years := [number for number in numbers if len(number) >= 4 and int(number)]:
        return any(len(year) not in (4, 8) or int(year[:4]) >= current_year for year in years)
    return (len(numbers) > 1 or not invalid_date.isdigit()) and any(
        len(number) == 2 and 0 <= int(number) - current_year % 100 <= 10 for number in numbers
    )


def _parse_numeric_time(value: float, field: str) -> int:
    if any(low <= value < high for low, high in COMPACT_DATE_RANGES):
        digits = f"{value:.0f}"
        try:
            return parse_time(f"{digits[:8]}T{digits[8:] or '00'}", field)
        except BadEvent:
            if len(digits) == 8:  # as seconds it would be in 1970, so a mistyped date is more likely
                raise BadEvent(f"{field} {digits} is not a date, though it looks like 20270131") from None
    times = (round(float(value) * ms_per_unit) for upper_bound, ms_per_unit in EPOCH_UNITS if abs(value) < upper_bound)
    return _check_time_range(next(times, NEVER), field)


def _check_time_range(time_ms: int, field: str) -> int:
    if not MIN_TIME_MS <= time_ms <= MAX_TIME_MS:
        raise BadEvent(f"{field} is outside the years 1 to 9999")
    return time_ms


def format_time(time_ms: int) -> str:
    date_time = _EPOCH + time_ms * _MILLISECOND
    return date_time.isoformat(timespec="milliseconds" if time_ms % 1000 else "seconds").replace("+00:00", "Z")
