"""Ids for guests' orders. Each order is stored as a user of its own, which has no lists.

So live signals, retraining, expiry and rebuilds treat it as any other history.
"""

from collections.abc import Sequence

# The suffix moves the key out of the `{user:` namespace, as `store.redis.keys` describes.
_PREFIX = "\0"
_SUFFIX = "}:"


def get_guest_id(order_id: str) -> str:
    return f"{_PREFIX}{order_id}{_SUFFIX}"


def is_guest_id(user_id: str) -> bool:
    return user_id.startswith(_PREFIX) and user_id.endswith(_SUFFIX)


def find_guest_indices(user_ids: Sequence[str]) -> list[int]:
    """Return the indices of the guests among `user_ids`. Avoids a loop in Python if there are none."""
    if _PREFIX not in "".join(user_ids):
        return []
    return [index for index, user_id in enumerate(user_ids) if is_guest_id(user_id)]
