"""Settings that describe the format of input files and source topics."""

import codecs
import re
import unicodedata
from collections.abc import Container
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from warmstart.schemas import limits
from warmstart.schemas.attributes import ITEM_FIELDS, parse_attribute_name
from warmstart.schemas.events import ItemEvent, RatingEvent

Domain = Annotated[str, Meta(pattern=f"^{limits.DOMAIN_PATTERN}$")]
FieldMapping = dict[str, str | list[str]]  # maps a Warmstart field to the input name or names that hold it
Prefix = Annotated[str, Meta(max_length=100, description="put before every item id")]
AttributeType = Literal["text", "number", "flag", "list"]
Encoding = Annotated[str, Meta(description="the encoding of text files")]
Quote = Annotated[Literal['"', "'", ""], Meta(description="what encloses a cell; empty if nothing does")]
DateOrder = Annotated[Literal["day-first", "month-first"] | None, Meta(description="how to read 01/02/2024")]
ListSeparator = Annotated[str | None, Meta(description="what divides a cell's labels; empty if nothing")]

_IMPRESSION_FIELDS = ("list", "variant")  # read from topics only
FIELDS = {
    "items": ItemEvent.__struct_encode_fields__,
    "ratings": (*(name for name in RatingEvent.__struct_encode_fields__ if name not in _IMPRESSION_FIELDS), "price"),
    "pairs": ("item_a", "item_b", "count"),
    "hierarchy": ("field", "child", "parent"),
}
SOURCE_FIELDS = {"items": FIELDS["items"], "ratings": (*FIELDS["ratings"], *_IMPRESSION_FIELDS)}
LIST_FIELDS = ("authors", "categories", "interests")
RECORD_KEY_PATH = "@key"  # in a source's mapping, the record's key
_OPS_BY_KIND = {
    "items": ("item", "patch"),
    "ratings": ("view", "rating", "forget", "profile", "merge", "unmerge", "impression"),
}
BUILT_IN_MEANINGS = ("delete", "ignore", *_OPS_BY_KIND["items"], *_OPS_BY_KIND["ratings"])
TYPED_DELETE_PREFIX = "delete:"  # in `types`, followed by the declared type that is withdrawn
_TYPE_SUFFIX_PATTERN = re.compile(r":(token|float)(_seq)?$")  # RecBole's headers


class AttributeColumn(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The column or path of an attribute, and the type to parse it as."""

    path: Annotated[str, Meta(min_length=1)] = field(name="from")
    type: Annotated[AttributeType | None, Meta(description="by default, what the values show")] = None


class EventTypes(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    """The meaning of each event type in a topic or a file."""

    type_field: Annotated[str | None, Meta(description="where the name of an event's type is; empty if nowhere")] = None
    types: Annotated[
        dict[str, float | str],
        Meta(description="what each type means: a rating, an op or a declared type; * stands for every other type"),
    ] = field(default_factory=dict)
    hide: Annotated[tuple[str, ...] | None, Meta(description="the types that hide an item; by default all")] = None
    unrated: Annotated[float | tuple[float, ...], Meta(description="the ratings that mean seen but not rated")] = ()
    attributes: Annotated[dict[str, str | AttributeColumn], Meta(description="where each attribute is")] = field(
        default_factory=dict
    )

    def get_unrated_values(self) -> tuple[float, ...]:
        return self.unrated if isinstance(self.unrated, tuple) else (self.unrated,)

    def get_attribute_columns(self) -> dict[str, AttributeColumn]:
        configured_columns = self.attributes.items()
        return {
            name: AttributeColumn(column) if isinstance(column, str) else column
            for name, column in configured_columns
            if column
        }

    def validate(self, kind: str, reserved_names: tuple[str, ...]) -> None:
        """Raise ValueError if these settings are invalid for `kind`, which is "items" or "ratings"."""
        if bool(self.types) != bool(self.type_field):
            raise ValueError("`types` and `type_field` go together; set both")
        for name, meaning in self.types.items():
            if meaning not in ("delete", "ignore", *_OPS_BY_KIND[kind]) and (
                kind == "items" or meaning in BUILT_IN_MEANINGS
            ):
                raise ValueError(f"type {name!r} cannot mean {meaning!r} among {kind}")
            if not isinstance(meaning, str) and not abs(meaning) <= limits.MAX_RATING_MAGNITUDE:
                raise ValueError(f"type {name!r} cannot mean a rating of {meaning}")
        if unknown_types := [name for name in self.hide or () if name not in self.types]:
            raise ValueError(f"`hide` names {unknown_types[0]!r}, which is not in `types`")
        if len(self.attributes) > limits.MAX_ATTRIBUTES:
            raise ValueError(f"there are more than {limits.MAX_ATTRIBUTES} attributes")
        for name in self.attributes:
            parse_attribute_name(name, reserved_names)

    def validate_declared_types(self, declared_types: Container[str]) -> None:
        """Raise ValueError if `types` maps onto a name that is neither built in nor in `declared_types`."""
        for name, meaning in self.types.items():
            if not isinstance(meaning, str) or meaning in BUILT_IN_MEANINGS:
                continue
            if meaning.removeprefix(TYPED_DELETE_PREFIX) not in declared_types:
                raise ValueError(
                    f"type {name!r} cannot mean {meaning!r}, which is not in `event_types`, "
                    f"nor one of {', '.join(BUILT_IN_MEANINGS)}"
                )


class Columns(EventTypes, frozen=True, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    """The column that holds each field, by kind of file. An empty name omits the field.

    The event types apply to ratings, and the attributes to items.
    """

    items: FieldMapping = field(default_factory=dict)
    ratings: FieldMapping = field(default_factory=dict)
    pairs: FieldMapping = field(default_factory=dict)
    hierarchy: FieldMapping = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.validate("ratings", ITEM_FIELDS)
        for kind in FIELDS:
            _check_mapping(kind, FIELDS[kind], getattr(self, kind))


class FileGroup(Columns, frozen=True, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    """Settings that apply only to the files whose path matches `match`."""

    match: Annotated[str, Meta(min_length=1, description="a pattern for the end of a path, such as books/*.csv")]
    source: Annotated[str | None, Meta(description="the topic of a source, whose settings these files share")] = None
    domain: Annotated[Domain | None, Meta(description="the domain of every item in these files")] = None
    id_prefix: Prefix = ""
    header: Annotated[tuple[str, ...], Meta(description="the names of the columns, where a file has none")] = ()
    encoding: Encoding | None = None
    quote: Quote | None = None
    date_order: DateOrder = None
    list_separator: ListSeparator = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_encoding(self.encoding or "utf-8")


class Files(Columns, frozen=True, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    """How to read input files."""

    encoding: Encoding = "utf-8-sig"
    quote: Quote = '"'
    date_order: DateOrder = None
    list_separator: ListSeparator = None
    max_skipped: Annotated[float, Meta(ge=0, le=1, description="the largest share of an export that may be lost")] = 0.5
    split: Annotated[dict[Domain, list[str]], Meta(description="domains, and the categories that make each")] = field(
        default_factory=dict
    )
    groups: tuple[FileGroup, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_encoding(self.encoding)


class Source(EventTypes, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """An existing topic that the worker reads and never writes."""

    topic: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.-]{1,249}$")]
    kind: Literal["ratings", "items"] = "ratings"
    fields: Annotated[FieldMapping, Meta(description="where each field is, such as actor.id or @key")] = field(
        default_factory=dict
    )
    format: Annotated[Literal["debezium"] | None, Meta(description="the records are a table's change events")] = None
    key_format: Annotated[Literal["integer"] | None, Meta(description="the keys are Java's Integer or Long")] = None
    domain: Annotated[Domain | None, Meta(description="the domain of an item that names none")] = None
    id_prefix: Prefix = ""

    def __post_init__(self) -> None:
        _check_mapping(self.kind, SOURCE_FIELDS[self.kind], self.fields)
        self.validate(self.kind, ITEM_FIELDS if self.kind == "items" else ())
        if self.kind == "items" and (self.hide is not None or self.get_unrated_values()):
            raise ValueError("`hide` and `unrated` are for sources of ratings")
        if self.kind == "ratings" and self.domain:
            raise ValueError("`domain` is for sources of items; a rating takes the domain of its item")


def normalise_name(name: str) -> str:
    """Return a key for `name` that is equal for `User ID`, `userId`, `user_id` and `user_id:token`."""
    return re.sub(r"[\W_]", "", _TYPE_SUFFIX_PATTERN.sub("", unicodedata.normalize("NFKC", name).casefold()))


def list_mapped_names(mapped_names: str | list[str]) -> list[str]:
    """Return the non-empty names in one value of a field mapping."""
    return [name for name in ([mapped_names] if isinstance(mapped_names, str) else mapped_names) if name]


def get_nested_value(record: Any, path: str, default: Any = None) -> Any:
    """Return the value at the dotted `path` in `record`, or `default` if it is missing.

    In a list, a numeric segment selects one entry, and any other is looked up in every entry.
    """
    if isinstance(record, dict) and path in record:
        return record[path]
    segment, _, remaining_path = path.partition(".")
    if isinstance(record, dict) and segment in record:
        return get_nested_value(record[segment], remaining_path, default)
    if isinstance(record, list) and not re.fullmatch("[0-9]{1,9}", segment):
        return [get_nested_value(entry, path) for entry in record if isinstance(entry, dict)]
    if isinstance(record, list) and int(segment) < len(record):
        entry = record[int(segment)]
        return get_nested_value(entry, remaining_path, default) if remaining_path else entry
    return None if record is None else default


def _check_mapping(kind: str, fields: tuple[str, ...], mapping: FieldMapping) -> None:
    for name, mapped_names in mapping.items():
        if name not in fields:
            raise ValueError(f"{kind} have no field {name!r}; ours go on the left, and are {', '.join(fields)}")
        if len(list_mapped_names(mapped_names)) > 1 and name not in LIST_FIELDS:
            raise ValueError(f"{name} takes one name; only {', '.join(LIST_FIELDS)} take several")


def _check_encoding(encoding: str) -> None:
    try:
        codecs.lookup(encoding)
        "".encode(encoding)
    except LookupError:
        raise ValueError(f"{encoding!r} is not a text encoding, such as utf-8, utf-16 or cp1252") from None
