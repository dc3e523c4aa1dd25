"""Reads impression files in JSON Lines, as `export` writes them and `send` publishes them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from warmstart.common.errors import BadEvent, UserError
from warmstart.schemas.decoding import IMPRESSION, decode_rating
from warmstart.schemas.limits import MAX_EVENT_BYTES
from warmstart.schemas.times import get_current_time_ms

_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


def read_impression_records(paths: Sequence[str]) -> Iterator[tuple[bytes, bytes]]:
    """Yield a Kafka (key, value) per line. Raises `UserError` for a line that is not a timestamped impression."""
    for path in paths:
        if not Path(path).is_file():
            raise UserError(f"{path} is not a file.")
        try:
            with Path(path).open("rb") as file:
                for line_number, line in enumerate(iter(lambda: file.readline(MAX_EVENT_BYTES + 2), b""), 1):
                    if value := line.removeprefix(_BYTE_ORDER_MARK).strip():
                        yield _parse_user_id(value, f"{path}, line {line_number}").encode(), value
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def _parse_user_id(value: bytes, location: str) -> str:
    """Validate the impression event `value` and return its user id. `location` prefixes error messages."""
    try:
        entry = decode_rating(value, None, -1, get_current_time_ms())
    except BadEvent as error:
        raise UserError(f"{location}: {error}. Each line must be an impression event in UTF-8 JSON.") from None
    if isinstance(entry, list) or entry.kind != IMPRESSION or not entry.has_timestamp:  # a repeat needs the same time
        raise UserError(f'{location}: the event needs "op": "impression" and a `timestamp`.')
    return entry.user
