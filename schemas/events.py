"""Event types of the ratings and items topics, and the normalised item and profile records."""

import hashlib
import re
import unicodedata
from collections.abc import Collection
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from warmstart.common.errors import BadEvent
from warmstart.schemas import limits
from warmstart.schemas.attributes import ITEM_FIELDS, Attribute, RawAttribute, parse_attribute_changes, parse_attributes
from warmstart.schemas.times import NEVER, format_time, parse_date, parse_expiry

Id = Annotated[str | int, Meta(description='Any non-empty string; 42 and "42" are one id')]
Time = Annotated[int | float | str | None, Meta(description="ISO 8601, or an epoch time, seconds to nanoseconds")]
Labels = list[str | int] | str | int | None

LINK_OPS = ("merge", "unmerge")  # the ops that have a `from`
# What programs send for a missing id, in lower case. Many people share each, so a merge would join their histories.
PLACEHOLDER_IDS = frozenset({"undefined", "null", "none", "nan", "anonymous", "unknown", "guest"})


class FeedbackEvent(Struct, gc=False, omit_defaults=True):
    """The fields decoded from every event on the ratings topic. A rating or view may have any other fields."""

    user_id: Annotated[Id | None, Meta(description="Absent only in a guest's order")] = None
    item_id: Id | None = None
    rating: float | str | None = None
    timestamp: Time = None
    op: Literal["delete", "forget", "profile", "merge", "unmerge", "impression"] | None = None
    hide: Annotated[bool | None, Meta(description="Whether this event keeps the item out of the user's lists")] = None
    weight: Annotated[float | str | None, Meta(description="How much of it, in any unit; above 0, and 1 if absent")] = (
        None
    )
    # These accept any JSON, because a site without `event_types` may use the names for other data.
    event_type: Annotated[Any, Meta(description="One of the setting event_types")] = None
    order_id: Annotated[Any, Meta(description="The id of the order that the event is a line of")] = None
    value: Annotated[Any, Meta(description="Revenue, as a number in the site's own unit")] = None


class OrderLine(Struct, gc=False, omit_defaults=True):
    """An entry of a rating event's `items`, with its own weight and value."""

    item_id: Id
    weight: float | str | None = None
    value: float | str | None = None


class OrderLines(Struct, gc=False):
    """The field that is decoded from a view, rating or deletion without an `item_id`."""

    items: list[str | int | OrderLine] | None = None


class RatingEvent(FeedbackEvent, gc=False, omit_defaults=True):
    """A rating, a view (no rating), the deletion of either, an impression, or a profile, merge or erasure."""

    interests: Annotated[Labels, Meta(description="Of a profile: categories or authors")] = None
    attributes: Annotated[dict[str, RawAttribute] | None, Meta(description="Of a profile: what filters read")] = None
    from_: Annotated[str | int | None, Meta(description="Of a merge or unmerge: the visitor's id")] = msgspec.field(
        default=None, name="from"
    )
    items: Annotated[
        list[str | int | OrderLine] | None,
        Meta(description="The lines of an order, or the ids that an impression showed, in order"),
    ] = None
    list_: Annotated[str | int | None, Meta(description="Of an impression: the list that was shown")] = msgspec.field(
        default=None, name="list"
    )
    variant: Annotated[str | int | None, Meta(description="Of an impression: that list's variant")] = None


class ItemEvent(Struct, omit_defaults=True):
    """An item's full record, a patch of some fields, its deletion, or a block that later records do not clear."""

    item_id: Id
    domain: str | None = None
    title: str | int | None = None
    description: str | None = None
    authors: Labels = None
    categories: Labels = None
    parent: str | int | None = None
    type: str | None = None
    language: str | None = None
    published_at: Time = None
    available: bool | None = None
    new: bool | None = None
    timestamp: Time = None
    op: Literal["patch", "delete", "block", "unblock"] | None = None
    attributes: dict[str, RawAttribute] | None = None
    group_id: Annotated[str | int | None, Meta(description="The product of which this item is a variant")] = None
    expires_at: Time = None
    embedding: Annotated[list[float] | str | None, Meta(description="The site's own vector")] = None


class Item(Struct, frozen=True, gc=False, omit_defaults=True):
    """A normalised item record. Its JSON is a valid item event."""

    item_id: str
    domain: str
    title: str = ""
    description: str = ""
    authors: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    parent: str = ""
    type: str = ""
    language: str = ""
    published_at: str = ""
    available: bool = True
    new: bool = True
    attributes: dict[str, Attribute] = {}
    group_id: str = ""
    expires_at: str = ""
    embedding: str = ""  # see `warmstart.schemas.embeddings`

    def get_content(self) -> "Item":
        """Return the record without the fields that only rules read."""
        return msgspec.structs.replace(self, available=True, attributes={}, group_id="", expires_at="")

    def get_rule_attributes(self) -> dict[str, Attribute]:
        """Return `attributes`, plus the fields in ATTRIBUTE_LIKE_FIELDS. An attribute shadows a field of its name."""
        if not (self.parent or self.group_id or self.expires_at):
            return self.attributes
        ids: dict[str, Attribute] = {
            name: (value,) for name in ("parent", "group_id") if (value := getattr(self, name))
        }
        return ids | ({"expires_at": self.expires_at} if self.expires_at else {}) | self.attributes

    def compute_revision(self) -> int:
        """Return a positive 63-bit digest of `get_content()`."""
        return compute_digest(self.get_content())

    def get_eligible_from_ms(self) -> int:
        """Return the time from which the item may be listed: NEVER if unavailable, -NEVER if undated."""
        if not self.available:
            return NEVER
        return parse_date(self.published_at) if self.published_at else -NEVER

    def get_expiry_ms(self) -> int:
        """Return the time from which the item is unavailable, or NEVER."""
        return parse_date(self.expires_at) if self.expires_at else NEVER

    def is_available_at(self, time_ms: int) -> bool:
        return self.get_eligible_from_ms() <= time_ms < self.get_expiry_ms()


# Markers in `Patch.fields`. EXISTS: the item exists even without a record. NO_ATTRIBUTES: clear earlier attributes.
EXISTS = "item_id"
NO_ATTRIBUTES = "attributes"
_PATCHABLE_FIELDS = [name for name in Item.__struct_fields__ if name not in ("item_id", "domain", "attributes")]


class Patch(NamedTuple):
    """Normalised new values for some of an item's fields and attributes. None removes an attribute."""

    fields: dict[str, Attribute | None]
    attributes: dict[str, Attribute | None]

    def apply_to(self, item: Item) -> Item:
        """Return a copy of `item` with this patch applied."""
        attributes = self.attributes if NO_ATTRIBUTES in self.fields else item.attributes | self.attributes
        non_null_attributes = {name: value for name, value in sorted(attributes.items()) if value is not None}
        return msgspec.structs.replace(item, **self.fields | {"attributes": non_null_attributes})


class Profile(Struct, frozen=True, gc=False, omit_defaults=True):
    """A user's normalised profile, as provided by the site."""

    interests: tuple[str, ...] = ()  # categories or authors
    attributes: dict[str, Attribute] = {}


class ItemChange(NamedTuple):
    """The net effect of all streamed events for one item."""

    item_id: str
    item: Item | None = None  # None keeps the model's record, if there is one
    deleted: bool = False
    blocked: bool = False
    arrived_at_ms: int | None = None  # when the stream first delivered it, if the model did not have it
    patch: Patch | None = None  # applies to the model's record

    def apply_to(self, model_item: Item | None) -> Item | None:
        """Return the item's current record, given the model's record `model_item`, or None if it has none."""
        if self.item or not self.patch:
            return self.item or model_item
        model_item = model_item or (Item(self.item_id, "") if EXISTS in self.patch.fields else None)
        return model_item and self.patch.apply_to(model_item)

    def get_eligible_from_ms(self, model_item: Item | None) -> int:
        """Return the time from which the item may be listed, or NEVER if it is deleted, blocked or unknown."""
        item = self.apply_to(model_item)
        return NEVER if self.deleted or self.blocked or not item else item.get_eligible_from_ms()


def compute_digest(value: object) -> int:
    """Return a positive 63-bit digest of the JSON encoding of `value`."""
    return int.from_bytes(hashlib.blake2b(msgspec.json.encode(value), digest_size=8).digest()) >> 1 | 1


def parse_id(value: str | int | None, field: str) -> str:
    """Return `value` as a string id. Raise BadEvent, naming `field`, if it is empty or too long."""
    if value is None or value == "":
        raise BadEvent(f"{field} is missing or empty")
    text = str(value)
    if len(text) * 4 > limits.MAX_ID_BYTES and len(text.encode()) > limits.MAX_ID_BYTES:
        raise BadEvent(f"{field} is longer than {limits.MAX_ID_BYTES} bytes")
    return text


def parse_domain(name: str) -> str:
    if not re.fullmatch(limits.DOMAIN_PATTERN, name):
        raise BadEvent(f"domain {name[:80]!r} is not 1 to 64 lower-case letters, digits, '-' and '_'")
    return name


def parse_item(event: ItemEvent, default_domain: str = "") -> Item:
    """Return the normalised record of `event`. Raises BadEvent."""
    from warmstart.schemas.embeddings import parse_embedding  # loads NumPy, which `--help` must not wait for

    published = event.published_at
    return Item(
        item_id=parse_id(event.item_id, "item_id"),
        domain=parse_domain(event.domain) if event.domain else default_domain,
        title=_normalise_text(event.title),
        description=_normalise_text(event.description),
        authors=_parse_labels(event.authors, "authors"),
        categories=_parse_labels(event.categories, "categories"),
        parent=_normalise_text(event.parent),
        type=_normalise_text(event.type),
        language=_normalise_text(event.language),
        published_at="" if published is None or published == "" else format_time(parse_date(published)),
        available=event.available is not False,
        new=event.new is not False,
        attributes=parse_attributes(event.attributes, ITEM_FIELDS),
        group_id="" if event.group_id in (None, "") else parse_id(event.group_id, "group_id"),
        expires_at=format_time(parse_expiry(event.expires_at)) if event.expires_at else "",
        embedding=parse_embedding(event.embedding),
    )


def parse_patch(event: ItemEvent, present_keys: Collection[str]) -> Patch:
    """Return the patch of `event`, whose JSON has `present_keys`. A null resets its field to the default."""
    item = parse_item(msgspec.structs.replace(event, attributes=None))
    fields = {name: getattr(item, name) for name in _PATCHABLE_FIELDS if name in present_keys}
    if item.domain:
        fields["domain"] = item.domain
    if "attributes" in present_keys and event.attributes is None:
        fields[NO_ATTRIBUTES] = None
    return Patch(fields, parse_attribute_changes(event.attributes, ITEM_FIELDS))


def parse_profile(event: RatingEvent) -> Profile:
    profile = Profile(_parse_labels(event.interests, "interests"), parse_attributes(event.attributes))
    if len(msgspec.json.encode(profile)) > limits.MAX_PROFILE_BYTES:
        raise BadEvent(f"the profile is larger than {limits.MAX_PROFILE_BYTES} bytes")
    return profile


def build_profile_event(user_id: str, profile: Profile, time_ms: int) -> RatingEvent:
    return msgspec.convert(
        {"op": "profile", "user_id": user_id, "timestamp": format_time(time_ms), **msgspec.to_builtins(profile)},
        RatingEvent,
    )


def _normalise_text(value: str | int | None) -> str:
    """Strip, NFC-normalise and truncate `value`, since every worker keeps all streamed items in memory."""
    return "" if value is None else unicodedata.normalize("NFC", str(value).strip())[: limits.MAX_TEXT_LENGTH].rstrip()


def _parse_labels(values: Labels, field: str) -> tuple[str, ...]:
    if values is None:
        return ()
    labels = values if isinstance(values, list) else [values]
    if len(labels) > limits.MAX_LABELS:
        raise BadEvent(f"{field} has more than {limits.MAX_LABELS} entries")
    return tuple(dict.fromkeys(filter(None, map(_normalise_text, labels))))
