"""The event types that a site declares, such as view, cart and purchase."""

import zlib
from collections.abc import Iterable, Mapping
from typing import Annotated

from msgspec import Meta, Struct

MAX_EVENT_TYPES = 16
UNTYPED = 0  # the code of an event without a type

EventTypeName = Annotated[str, Meta(min_length=1, max_length=64)]


class EventTypeSettings(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """One entry of the `event_types` setting."""

    hide: Annotated[bool, Meta(description="whether such an event keeps the item out of the user's lists")] = True


DeclaredTypes = Mapping[str, EventTypeSettings]


def get_type_code(name: str) -> int:
    """Return the 16-bit code under which histories store the type `name`, or UNTYPED if `name` is empty.

    The code depends only on the name, so that types can be added and reordered on a running site.
    """
    return zlib.crc32(name.encode()) % 0xFFFF + 1 if name else UNTYPED


def get_names_by_code(names: Iterable[str]) -> dict[int, str]:
    return {get_type_code(name): name for name in names}


def validate_event_types(event_types: DeclaredTypes) -> None:
    """Raise ValueError if two names in `event_types` have the same code."""
    names_by_code = get_names_by_code(event_types)
    for name in event_types:
        if (other_name := names_by_code[get_type_code(name)]) != name:
            raise ValueError(f"the event types {name!r} and {other_name!r} have the same stored code; rename one")
