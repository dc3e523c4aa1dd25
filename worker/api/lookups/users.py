"""User routes: recently active users, and one user's profile and history."""

import math
from typing import Annotated

from msgspec import Struct

from warmstart.schemas.attributes import Attribute
from warmstart.schemas.event_types import DeclaredTypes, get_names_by_code
from warmstart.schemas.settings import describe
from warmstart.schemas.times import format_time
from warmstart.store.history.event_batch import EventBatch
from warmstart.worker.api.context import ApiContext
from warmstart.worker.api.schema import MAX_LIST_SIZE, Count, HttpError, Id, Query
from warmstart.worker.snapshot.snapshot import Snapshot

_MAX_SEARCHED_USERS = 5000  # substring search covers only this many recent users


class UsersQuery(Query, frozen=True, kw_only=True):
    text: Annotated[
        Id | None, describe(f"a user's id, or a case-insensitive part of one of the {_MAX_SEARCHED_USERS} most recent")
    ] = None
    size: Annotated[Count, describe("the maximum number of users")] = 20


class ActiveUser(Struct):
    user_id: str
    active_at: Annotated[str, describe("when a worker last applied one of their events")]


class Users(Struct):
    users: list[ActiveUser]
    more: Annotated[bool, describe("whether further users match")]


class ProfileQuery(Query, frozen=True, kw_only=True):
    user: Annotated[Id, describe("the user's id")]


class UserDetails(Struct):
    user_id: Annotated[str, describe("the account's id, if the one asked for was merged into it")]
    active_at: str
    interests: tuple[str, ...]
    attributes: dict[str, Attribute]
    merged: Annotated[list[str], describe("the ids that were merged into this one")]


class HistoryQuery(ProfileQuery, frozen=True, kw_only=True):
    size: Annotated[Count, describe("how many of the newest entries to give")] = MAX_LIST_SIZE


class TypedEvent(Struct, omit_defaults=True):
    time: str
    event_type: str | None = None
    order_id: str | None = None
    value: float | None = None


class HistoryEntry(Struct, omit_defaults=True):
    item_id: str
    title: str
    domain: str
    rating: Annotated[float | None, describe("null for a view")]
    time: Annotated[str, describe("when it was last viewed or rated")]
    count: Annotated[int, describe("at how many times it was viewed or rated, up to 50")]
    weight: Annotated[float, describe("the sum of those views' weights, or without a view the rating's")]
    hide: Annotated[bool, describe("whether it is kept out of the user's lists")]
    events: Annotated[list[TypedEvent], describe("its events that have a type, order or value, newest first")] = []


class History(Struct):
    entries: Annotated[list[HistoryEntry], describe("newest first")]
    total: Annotated[int, describe("all entries whose item is in the catalogue")]
    unknown: Annotated[int, describe("entries whose item is unknown or deleted, which are not listed")]


class UserHandlers:
    """Handlers of the user routes. Each public method handles one route and may block."""

    def __init__(self, context: ApiContext) -> None:
        self._context = context

    def search_users(self, snapshot: Snapshot, query: UsersQuery) -> Users:
        """Return the most recently active users, or those whose id equals or contains `text`."""
        if query.text is None:
            active_times = self._context.get_recent_users(query.size + 1)
        else:
            substring = query.text.strip()
            exact_matches = {
                user_id: self._context.get_account(user_id) for user_id in dict.fromkeys([query.text, substring])
            }
            active_times = {user_id: account.active_at_ms for user_id, account in exact_matches.items() if account}
            recent = self._context.get_recent_users(_MAX_SEARCHED_USERS)
            active_times |= {
                user_id: active_at
                for user_id, active_at in recent.items()
                if substring.casefold() in user_id.casefold()
            }
        users = [
            ActiveUser(user_id, format_time(active_at))
            for user_id, active_at in list(active_times.items())[: query.size]
        ]
        return Users(users, len(active_times) > query.size)

    def get_profile(self, snapshot: Snapshot, query: ProfileQuery) -> UserDetails:
        """Return a user's profile and merged ids. Responds with 404 for an unknown or erased id."""
        if not (account := self._context.get_account(query.user)):
            raise HttpError(404, "There is no such user.")
        profile = account.profile
        active_at = format_time(account.active_at_ms)
        return UserDetails(account.user_id, active_at, profile.interests, profile.attributes, account.visitor_ids)

    def get_history(self, snapshot: Snapshot, query: HistoryQuery) -> History:
        """Return the items that a user has rated or viewed."""
        catalogue = snapshot.catalogue
        history = self._context.load_history(snapshot, query.user)
        valid_indices = [
            index for index, row in enumerate(history.rows.tolist()) if row >= 0 and row not in catalogue.deleted
        ]
        typed_events = _group_typed_events(self._context.load_events(query.user), snapshot.event_types)
        entries = []
        for index in valid_indices[::-1][: query.size]:
            if item := catalogue.get_item(int(history.rows[index])):
                rating = None if math.isnan(history.ratings[index]) else float(str(history.ratings[index]))
                time = format_time(int(history.times[index]))
                interaction_fields = (
                    int(history.interaction_counts[index]),
                    float(str(history.amounts[index])),
                    bool(history.hidden[index]),
                    typed_events.get(item.item_id, []),
                )
                entries.append(HistoryEntry(item.item_id, item.title, item.domain, rating, time, *interaction_fields))
        return History(entries, len(valid_indices), len(history.rows) - len(valid_indices))


def _group_typed_events(events: EventBatch, event_types: DeclaredTypes) -> dict[str, list[TypedEvent]]:
    """Return, by item id and newest first, those of `events` that have a type, an order or a value."""
    type_names = get_names_by_code(event_types)
    rows = zip(
        events.item_ids.to_list(),
        events.times.tolist(),
        map(type_names.get, events.get_type_codes().tolist()),
        events.get_order_ids().to_list(),
        events.get_values().tolist(),
        strict=True,
    )
    events_by_item: dict[str, list[TypedEvent]] = {}
    for item_id, time_ms, event_type, order_id, value in reversed(list(rows)):
        details = (event_type, order_id.decode() or None, None if math.isnan(value) else value)
        if details != (None, None, None):
            events_by_item.setdefault(item_id.decode(), []).append(TypedEvent(format_time(time_ms), *details))
    return events_by_item
