"""Helpers for commands that publish an event about an id and poll until the workers have applied it."""

import time
from collections.abc import Callable
from contextlib import suppress

from warmstart.common.errors import BadEvent, Unavailable, UserError
from warmstart.schemas.events import parse_id
from warmstart.store.coordination import eviction
from warmstart.store.redis.client import RedisClient


def validate_id(text: str, label: str) -> str:
    """Return `text` as an id, or raise a `UserError` that refers to it as `label`."""
    try:
        return parse_id(text.encode().decode(), label)
    except (BadEvent, UnicodeError) as error:
        raise UserError(f"Invalid id: {error}.") from None


def wait_until(client: RedisClient, condition: Callable[[], bool], deadline: float) -> None:
    """Poll `condition`, ignoring `Unavailable`, until it is true. Raises `UserError` after `deadline` (monotonic)."""
    while True:
        with suppress(Unavailable):
            if condition():
                return
        if time.monotonic() > deadline:
            raise UserError(f"The event is in Kafka, but has not been fully applied yet. {_describe_delay(client)}")
        time.sleep(0.05)


def _describe_delay(client: RedisClient) -> str:
    with suppress(Unavailable):
        if eviction.is_full(client):
            return "Redis is at `maxmemory`, where workers apply only removals. Raise it, or use a longer --timeout."
    return "It will be once the workers catch up; check that one is running, or wait longer with --timeout."
