"""The read API's request and response types, from which the OpenAPI description is generated."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from warmstart.schemas import limits
from warmstart.schemas.attributes import Attribute
from warmstart.schemas.settings import describe

MAX_LIST_SIZE = 100
MAX_OFFSET = 1000
MAX_IDS = 1000  # per parameter: excluded, candidate or recently viewed items
MAX_LABELS = 50  # per filter parameter
MAX_BODY_BYTES = 1 << 18

Id = Annotated[str, Meta(min_length=1, max_length=limits.MAX_ID_BYTES)]
Ids = Annotated[tuple[Id, ...], Meta(max_length=MAX_IDS)]
Labels = Annotated[tuple[Id, ...], Meta(max_length=MAX_LABELS)]
Count = Annotated[int, Meta(ge=1, le=MAX_LIST_SIZE)]
Share = Annotated[float, Meta(ge=0, le=1)]
ListSource = Literal["personal", "popular", "related"]


class Query(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """No parameters."""


class ListQuery(Query, frozen=True, kw_only=True):
    """Parameters common to all list routes."""

    list: Annotated[Id | None, describe("the named list whose rules to start from")] = None
    domain: Annotated[Id | Labels | None, describe("one domain, or several that are ranked together")] = ()
    size: Annotated[Count | None, describe("how many items to return; by default as many as the stored list has")] = (
        None
    )
    offset: Annotated[int, Meta(ge=0, le=MAX_OFFSET), describe("how many items to skip")] = 0
    filter: Annotated[dict[str, Any] | str | None, describe("conditions in MongoDB's notation; in a URL, as JSON")] = (
        None
    )
    category: Annotated[Labels, describe("only items in any of these categories, or below one in the hierarchy")] = ()
    language: Annotated[Labels, describe("only items in any of these languages")] = ()
    type: Annotated[Labels, describe("only items of any of these types")] = ()
    exclude: Annotated[Ids, describe("item ids to leave out")] = ()
    max_per: Annotated[
        dict[str, Any] | str | None, describe("by attribute, the most items that share a value; in a URL, as JSON")
    ] = None
    min_score_ratio: Annotated[
        Share | None, describe("under caps, the lowest score, relative to the uncapped list's last")
    ] = None
    rank_by_value: Annotated[Id | None, describe("a numeric attribute, such as a price, to multiply scores by")] = None
    max_per_author: Annotated[Count | None, describe("the maximum number of items by one author")] = None
    max_per_category: Annotated[Count | None, describe("the maximum number of items that share a category")] = None
    new_share: Annotated[Share | None, describe("the share of `items` to take from `new`")] = None
    why: Annotated[bool, describe("explain what contributed to each item's rank")] = False


class UserQuery(ListQuery, frozen=True, kw_only=True):
    """Parameters of a user's list."""

    user: Annotated[Id, describe("the user's id")]
    item: Annotated[Ids, describe("what the user has just viewed, oldest first, before it has come through Kafka")] = ()


class VisitorQuery(ListQuery, frozen=True, kw_only=True):
    """Parameters of the list for a visitor with no stored history."""

    item: Annotated[Ids, describe("the items that the visitor has viewed, oldest first")] = ()


class RelatedQuery(ListQuery, frozen=True, kw_only=True):
    """Parameters of an item's related list."""

    item: Annotated[Id, describe("the item's id")]
    user: Annotated[Id | None, describe("leave out what this user has had, and filter by their profile")] = None


class CartQuery(ListQuery, frozen=True, kw_only=True):
    """Parameters of the list of what is bought together with an item or a cart."""

    item: Annotated[Id | Ids, describe("an item's id, or the ids of a cart")]
    user: Annotated[Id | None, describe("leave out what is hidden from this user, and filter by their profile")] = None


class RankQuery(ListQuery, frozen=True, kw_only=True):
    """Parameters for ranking the caller's candidate items."""

    user: Annotated[Id | None, describe("the user's id; without one the order is the popular one")] = None
    item: Annotated[Ids, describe("the candidates' ids")] = ()
    size: Annotated[
        Annotated[int, Meta(ge=1, le=MAX_IDS)] | None, describe("how many items to return; by default all")
    ] = None


class Source(Struct):
    """An item that the user has liked or viewed, and its contribution to the score."""

    item_id: str
    title: str
    weight: float


class Why(Struct):
    """The contributions to a score, largest first: signals for a user, shared features for an item."""

    text: Annotated[str, describe("the main reason, as an English sentence for the user")]
    signals: dict[str, float] = {}
    history: list[Source] = []


class Entry(Struct, omit_defaults=True):
    item_id: str
    domain: Annotated[str | None, describe("null for a candidate that the catalogue lacks")]
    title: str
    authors: tuple[str, ...]
    categories: tuple[str, ...]
    is_new: bool
    score: Annotated[float | None, describe("null for an item that is pinned, in exploration, or from `new`")]
    attributes: dict[str, Attribute] = {}
    pinned: bool = False
    why: Why | None = None


class ListAnswer(Struct):
    source: Annotated[ListSource, describe("popular when no item of the history is known")]
    domain: Annotated[str | None, describe("null for a list over several domains")]
    model: str
    items: list[Entry]
    new: list[Entry]
    variant: Annotated[str | None, describe("the user's, where the list has variants")] = None


class RelatedAnswer(ListAnswer, kw_only=True):
    next: Annotated[list[Entry], describe("what users go on to after the item, in order")]


class Problem(Struct):
    error: str


class HttpError(Exception):
    """Raised by a handler to respond with the HTTP code `status` and a `Problem` body."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
