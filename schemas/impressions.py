"""Impression formats: the encoded body of one impression, and arrays for a batch of users."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from warmstart.common.errors import BadEvent
from warmstart.common.packed_strings import PackedStrings
from warmstart.schemas import limits
from warmstart.schemas.events import OrderLine, RatingEvent, parse_id
from warmstart.schemas.times import format_time

SEPARATOR = b"\xff"  # never occurs in UTF-8
_ESCAPED_SEPARATOR = SEPARATOR.decode(errors="surrogateescape")


class Placement(NamedTuple):
    """The list and variant of an impression. A name that the event omitted is empty."""

    list: str
    variant: str

    @staticmethod
    def from_body(body: bytes) -> "Placement":
        list_name, variant, *_ = body.split(SEPARATOR, 2)
        return Placement(list_name.decode(), variant.decode())

    @staticmethod
    def get_body_prefix(body: bytes) -> bytes:
        """Return the prefix of `body` that `from_body` reads, which is a faster key to group by."""
        end = body.find(SEPARATOR, body.find(SEPARATOR) + 1)
        return body if end < 0 else body[:end]


def parse_impression(event: RatingEvent) -> bytes:
    """Return the encoded body of the impression `event`. A repeated item keeps its first position."""
    if event.items is None and event.item_id is None:
        raise BadEvent("an impression needs `items`, the ids that were shown")
    raw_item_ids = (
        [parse_id(event.item_id, "item_id")] if event.items is None else event.items[: limits.MAX_IMPRESSION_ITEMS]
    )
    if OrderLine in map(type, raw_item_ids):
        raise BadEvent("the `items` of an impression must be ids, not objects")
    list_name = "" if event.list_ is None else str(event.list_)
    variant = "" if event.variant is None else str(event.variant)
    if max(len(list_name), len(variant)) > limits.MAX_PLACEMENT_NAME_LENGTH:
        raise BadEvent(f"list or variant is longer than {limits.MAX_PLACEMENT_NAME_LENGTH} characters")
    item_ids = dict.fromkeys(map(str, raw_item_ids))
    body = _ESCAPED_SEPARATOR.join([list_name, variant, *item_ids]).encode(errors="surrogateescape")
    if "" in item_ids or len(body) > limits.MAX_ID_BYTES:
        for item_id in item_ids:
            parse_id(item_id, "an id in items")
        if len(body) > limits.MAX_IMPRESSION_BODY_BYTES:
            body = body[: body.rindex(SEPARATOR, 0, limits.MAX_IMPRESSION_BODY_BYTES + 1)]
    return body


def build_impression_event(user_id: str, time_ms: int, body: bytes) -> RatingEvent:
    list_name, variant = Placement.from_body(body)
    return RatingEvent(
        user_id,
        None,
        None,
        format_time(time_ms),
        "impression",
        items=[*decode_impression_item_ids(body)],
        list_=list_name or None,
        variant=variant or None,
    )


def decode_impression_item_ids(body: bytes) -> Sequence[str]:
    return [item.decode() for item in body.split(SEPARATOR)[2:]]


class Impressions(NamedTuple):
    """The impressions of a batch of users, each user's newest first. A slot is one item in one impression.

    A body is the list name, the variant name and the item ids, joined by SEPARATOR.
    """

    indptr: np.ndarray  # int64 (users + 1,) into the impressions
    times: np.ndarray  # int64 by impression
    bodies: PackedStrings  # by impression
    list_hashes: np.ndarray  # uint64 by impression: the hash of the list's name
    slot_indptr: np.ndarray  # int64 (impressions + 1,) into the slots
    item_hashes: np.ndarray  # uint64 by slot, in rank order: the hash of the item's id

    @property
    def user_indices(self) -> np.ndarray:
        """The index of each impression's user in the batch."""
        return np.repeat(np.arange(len(self.indptr) - 1), np.diff(self.indptr))

    def has_any_slot(self, slot_mask: np.ndarray) -> np.ndarray:
        """Return, for each impression, whether `slot_mask` is true for any of its slots."""
        return np.diff(np.searchsorted(np.flatnonzero(slot_mask), self.slot_indptr)) > 0
