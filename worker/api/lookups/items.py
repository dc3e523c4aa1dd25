"""Item routes: lookup by id, search by title, and trending items."""

from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct

from warmstart.ranking.model.catalogue import Catalogue
from warmstart.ranking.model.parts import HALF_LIVES_MS
from warmstart.schemas.events import Item
from warmstart.schemas.settings import describe
from warmstart.schemas.times import DAY_MS
from warmstart.worker.api.context import ApiContext
from warmstart.worker.api.entries import get_existing_item
from warmstart.worker.api.lookups.titles import TitleIndex
from warmstart.worker.api.schema import Count, HttpError, Id, Query
from warmstart.worker.snapshot.snapshot import Snapshot

ItemStatus = Literal["listed", "blocked", "deleted", "unavailable", "scheduled", "expired"]
_MIN_RECENT_LIKES = 1.5  # time-decayed likes; above 1, so that one user is not enough


class ItemQuery(Query, frozen=True, kw_only=True):
    item: Annotated[Id, describe("the item's id")]


class ItemDetails(Struct):
    record: Annotated[Item | None, describe("null for an item that is deleted, or was blocked before it arrived")]
    status: Annotated[ItemStatus, describe("whether it may be in lists, or why not")]
    is_new: bool = False
    likes: Annotated[int, describe("how many users have liked or viewed it, or any variant of it")] = 0


class SearchQuery(Query, frozen=True, kw_only=True):
    text: Annotated[Id, describe("an item's id, or words of its title, whole or in part and in any order")]
    size: Annotated[Count, describe("the maximum number of items")] = 20
    offset: Annotated[int, Meta(ge=0), describe("how many items to skip")] = 0


class Found(Struct):
    items: list[Item]
    total: Annotated[int, describe("how many items match")]


class TrendingQuery(Query, frozen=True, kw_only=True):
    size: Annotated[Count, describe("the maximum number of items")] = 20


class TrendingItem(Struct):
    item_id: str
    domain: str
    title: str
    recent_likes: Annotated[float, describe("its likes and views, each worth half as much with every day since")]


class Trending(Struct):
    items: list[TrendingItem]


class ItemHandlers:
    """Handlers of the item routes. Each public method handles one route and may block."""

    def __init__(self, context: ApiContext) -> None:
        self._context = context
        self._title_index = TitleIndex()

    def get_item(self, snapshot: Snapshot, query: ItemQuery) -> ItemDetails:
        """Return an item's record and whether it may be listed."""
        ranker = snapshot.ranker
        catalogue = snapshot.catalogue
        change = self._context.get_item_change(query.item)
        row = int(catalogue.ids.get_rows([query.item])[0])
        if not (record := get_existing_item(catalogue, row)):
            if not (change.deleted or change.blocked):
                raise HttpError(404, "The catalogue has no such item.")
            return ItemDetails(None, "deleted" if change.deleted else "blocked")
        status = "blocked" if change.blocked else _get_item_status(catalogue, row, record)
        primary_row = catalogue.groups.get_primary_row(row)
        like_count = round(float(ranker.live.counts.likes.take(primary_row, mode="clip")))
        return ItemDetails(record, status, bool(catalogue.is_new[primary_row]), like_count)

    def search_items(self, snapshot: Snapshot, query: SearchQuery) -> Found:
        """Return the item with this id, then the items with these words in their title, best match first."""
        catalogue = snapshot.catalogue
        id_match_rows = [
            row
            for row in catalogue.ids.get_rows([query.text, query.text.strip()]).tolist()
            if get_existing_item(catalogue, row)
        ]
        rows = list(dict.fromkeys(id_match_rows + self._title_index.search(catalogue, query.text)))
        return Found(
            [item for row in rows[query.offset :][: query.size] if (item := catalogue.get_item(row))], len(rows)
        )

    def get_trending_items(self, snapshot: Snapshot, query: TrendingQuery) -> Trending:
        """Return the most liked items of all domains, over about one day before the newest event."""
        catalogue = snapshot.catalogue
        recent_likes = snapshot.ranker.live.counts.recent[HALF_LIVES_MS.index(DAY_MS)]
        likes = recent_likes.take(np.arange(catalogue.size), mode="clip")
        rows = np.flatnonzero(catalogue.listed & (likes >= _MIN_RECENT_LIKES))
        top_rows = rows[np.lexsort((catalogue.ids.hashes[rows], -likes[rows]))[: query.size]].tolist()
        items = ((item, round(float(likes[row]), 1)) for row in top_rows if (item := catalogue.get_item(row)))
        return Trending(
            [
                TrendingItem(item.item_id, item.domain, item.title, recent_like_count)
                for item, recent_like_count in items
            ]
        )


def _get_item_status(catalogue: Catalogue, row: int, record: Item) -> ItemStatus:
    if catalogue.is_available[row]:
        return "listed"
    if record.get_expiry_ms() <= catalogue.now:
        return "expired"
    return "scheduled" if record.available else "unavailable"
