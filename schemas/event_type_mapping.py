"""Interpretation of event types, field names and flag values, shared by source topics and input files."""

import functools
import re
from collections.abc import Container, Mapping, Set
from typing import Any, Literal, NamedTuple, get_args

from warmstart.common.errors import BadEvent
from warmstart.schemas.inputs import BUILT_IN_MEANINGS, TYPED_DELETE_PREFIX, EventTypes, normalise_name

FLAG_VALUES = dict.fromkeys(["true", "t", "yes", "y", "1", "1.0"], True) | dict.fromkeys(
    ["false", "f", "no", "n", "0", "0.0"], False
)
AVAILABILITY_VALUES = (
    FLAG_VALUES
    | dict.fromkeys(["active", "available", "published", "publish", "live", "in stock", "in_stock", "instock"], True)
    | dict.fromkeys(["inactive", "unavailable", "unpublished", "draft", "archived", "unlisted", "private"], False)
    | dict.fromkeys(["discontinued", "sold out", "out of stock", "out_of_stock", "outofstock"], False)
)


def _make_word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Common event type names, as returned by `normalise_name`.
_VIEW_TYPES = _make_word_set(
    "view viewed pageview productview productviewed itemview viewitem detailview click clicked open opened visit read "
    "watch watched play played listen listened stream download share comment bookmark save follow wishlist "
    "addtowishlist cart addtocart addcart productadded checkout purchase purchased buy bought order ordered "
    "ordercompleted transaction paid shipped delivered completed"
)
_LIKE_TYPES = _make_word_set("like liked love loved favorite favourite fav thumbsup thumbup upvote up positive")
_DISLIKE_TYPES = _make_word_set(
    "dislike disliked hate hated thumbsdown thumbdown downvote downvoted down negative notinterested skip skipped "
    "dismiss dismissed dropped"
)
_DELETE_TYPES = _make_word_set(
    "unlike unliked unfavorite unfavourite unrate return returned refund orderrefunded removefromcart cartremove "
    "productremoved removefromwishlist"
)
_RATING_TYPES = _make_word_set("rating rate rated review reviewed")

_RATING_WORDS = _make_word_set(
    "rating stars star thumb thumbs liked dislike disliked skipped feedback sentiment reaction"
)
_RATING_NAME_PATTERN = re.compile(
    "(user|my|review|event|item|product|is|would|overall)?"
    "(score|overall|grade|vote|votedup|rate|rated|ratings|value|label|like|upvote|downvote|preference|opinion"
    "|recommend|recommended|satisfaction|bewertung|sterne|puntuacion|puntuación|nota|voto|оценка|评分|評価)"
)
_NON_RATING_WORDS = _make_word_set("avg average mean count total age content id date time at timestamp text")
_TYPE_NAME_PATTERN = re.compile(
    "(user)?(event|action|interaction|behaviou?r|activity|feedback|reaction|engagement)(type|name|kind)?|verb"
)
_WORD_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# Nested objects whose ratings and types do not describe the event.
ENTITY_FIELDS = _make_word_set("item product user actor")
MAX_SEARCH_DEPTH = 3  # levels of nested objects that are searched in an event

FieldHint = Literal["rating", "type", "perhaps a type"]
FIELD_HINTS: tuple[FieldHint, ...] = get_args(FieldHint)


class EventMeaning(NamedTuple):
    """How an event of a given type is interpreted."""

    op: str | None = None  # an event `op`, or "ignore"
    rating: float | None = None  # a constant rating for this type
    requires_rating: bool = False  # the event must contain a rating
    hide: bool | None = None  # None keeps the default
    event_type: str | None = None  # one of the declared types


def resolve_event_meaning(settings: EventTypes, type_value: Any, declared_types: Container[str] = ()) -> EventMeaning:
    """Return the meaning of `type_value`, an event's value at `settings.type_field`. Raises BadEvent.

    A value that is itself one of `declared_types` has that type, unless `settings.types` names another or an `op`.
    """
    if type_value is None or isinstance(type_value, dict | list):
        raise BadEvent(f"there is no event type at {settings.type_field}")
    type_name = str(type_value)
    own_type = type_name if type_name in declared_types else None
    if own_type and type_name not in settings.types:
        return EventMeaning(event_type=own_type)
    if type_name not in settings.types:  # a flag is true in JSON, True from pandas and TRUE from a spreadsheet
        type_name = next(
            (candidate for candidate in settings.types if candidate.casefold() == type_name.casefold()), "*"
        )
    if type_name not in settings.types:
        raise BadEvent(f"the event type {str(type_value)[:40]!r} is not in `types`")
    meaning = settings.types[type_name]
    hide = None if settings.hide is None else type_name in settings.hide
    if not isinstance(meaning, str):
        return EventMeaning(rating=meaning, hide=hide, event_type=own_type)
    if meaning.startswith(TYPED_DELETE_PREFIX):
        return EventMeaning(op="delete", event_type=meaning.removeprefix(TYPED_DELETE_PREFIX))
    if meaning not in BUILT_IN_MEANINGS:
        return EventMeaning(hide=hide, event_type=meaning)
    if meaning in ("view", "rating", "item"):
        event_type = own_type or (meaning if meaning in declared_types else None)
        return EventMeaning(requires_rating=meaning == "rating", hide=hide, event_type=event_type)
    return EventMeaning(op=meaning)


def is_partial_update(fields: Set[str]) -> bool:
    """Return whether `fields` hold only what rules read or an embedding, which must not replace the full record."""
    data_fields = fields - {"item_id", "timestamp"}
    return bool(data_fields) and data_fields <= {"available", "expires_at", "group_id", "attributes", "embedding"}


@functools.lru_cache(4096)
def guess_type_meaning(type_name: str) -> float | str | None:
    """Return the likely `types` value for `type_name`, with ratings on a five-star scale, or None."""
    common_meanings = (
        (_VIEW_TYPES, "view"),
        (_LIKE_TYPES, 5),
        (_DISLIKE_TYPES, 1),
        (_DELETE_TYPES, "delete"),
        (_RATING_TYPES, "rating"),
    )
    return next((meaning for type_names, meaning in common_meanings if normalise_name(type_name) in type_names), None)


def is_dislike(value: str) -> bool:
    return len(value) < 30 and guess_type_meaning(value) in (1, "delete")


@functools.lru_cache(4096)
def get_field_hint(name: str) -> FieldHint | None:
    """Return what a field or column called `name` may hold, if that could tell a dislike from a like."""
    leaf = name.rpartition(".")[2]
    normalised_leaf = normalise_name(leaf)
    words = {word.lower() for word in _WORD_PATTERN.findall(leaf)}
    if _TYPE_NAME_PATTERN.fullmatch(normalised_leaf):
        return "type"
    if _RATING_NAME_PATTERN.fullmatch(normalised_leaf) or (words & _RATING_WORDS and not words & _NON_RATING_WORDS):
        return "rating"
    return "perhaps a type" if normalise_name(name) in ("type", "kind") else None


def find_unmapped_feedback(
    event: Mapping[str, Any],
    hints: tuple[FieldHint, ...] = FIELD_HINTS,
    mapped_paths: Container[object] = (),
    path_prefix: str = "",
) -> str | None:
    """Return a description of a field of `event` that suggests it is not a view, or None.

    Fields in `mapped_paths` are skipped. The description is for use in an error message.
    """
    for name, value in event.items():
        if path_prefix + name in mapped_paths:
            continue
        if isinstance(value, dict):
            if (
                path_prefix.count(".") < MAX_SEARCH_DEPTH
                and name not in ENTITY_FIELDS
                and (description := find_unmapped_feedback(value, hints, mapped_paths, f"{path_prefix}{name}."))
            ):
                return description
        elif value not in (None, "") and _may_be_dislike((path_prefix + name)[-100:], value, hints):
            return f"{path_prefix}{name} is {str(value)[:40]!r}"
    return None


def _may_be_dislike(name: str, value: Any, hints: tuple[FieldHint, ...]) -> bool:
    if get_field_hint(name) in hints:
        return not (isinstance(value, str) and guess_type_meaning(value[:100]) in ("view", 5))
    return "type" in hints and isinstance(value, str) and not name.endswith("id") and is_dislike(value)
