"""The public Redis keys and the format of their values."""

from collections.abc import Sequence

from msgspec import Struct


class StoredList(Struct, gc=False, omit_defaults=True):
    """Item ids, best first. `scores` is parallel to `items`; `updated_at` is in epoch milliseconds."""

    items: list[str]
    scores: list[float]
    new: list[str]
    model: str
    updated_at: int
    next: list[str] | None = None  # only in an item's value
    bought_together: list[str] | None = None  # likewise
    variant: str | None = None  # only in a user's value, of a list that has variants


def get_user_key(prefix: str, user_id: str, domain: str) -> str:
    return get_user_keys(prefix, [user_id], domain)[0]


def get_user_keys(prefix: str, user_ids: Sequence[str], domain: str) -> list[str]:
    key_prefix = f"{prefix}:{{user:"
    key_suffix = f"}}:{domain}"
    return [f"{key_prefix}{user_id}{key_suffix}" for user_id in user_ids]


def get_item_key(prefix: str, item_id: str) -> str:
    return f"{prefix}:item:{item_id}"


def get_popular_key(prefix: str, domain: str) -> str:
    return f"{prefix}:popular:{domain}"
