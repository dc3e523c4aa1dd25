"""The rating scale of a domain."""

from msgspec import Struct


class Scale(Struct, frozen=True, forbid_unknown_fields=True):
    """Ratings run from `low` to `high`, and are positive from `positive` up."""

    low: float = 0
    high: float = 5
    positive: float = 4
