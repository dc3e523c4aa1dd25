"""`warmstart show`: print stored lists or a user's history."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import msgspec

from warmstart.cli import redis_export
from warmstart.cli.polling import validate_id
from warmstart.cli.terminal import escape_unprintable, print_table
from warmstart.common.errors import UserError
from warmstart.ranking.model import versions
from warmstart.schemas.decoding import EventDetails
from warmstart.schemas.event_types import DeclaredTypes
from warmstart.schemas.lists import StoredList, get_item_key, get_popular_key, get_user_key
from warmstart.schemas.settings import Settings
from warmstart.store import list_codec
from warmstart.store.catalogue import catalogue_store
from warmstart.store.coordination import shared_state
from warmstart.store.redis.client import RedisClient
from warmstart.store.users import identity_store


def run(settings: Settings, options: Namespace) -> None:
    client = RedisClient(settings)
    if options.what == "history":
        _show_history(client, settings, options)
        return
    lists = _read_lists(client, options.what, options.id)
    if options.json:
        output = lists[options.id] if options.what == "item" else lists
        print(msgspec.json.format(msgspec.json.encode(output).decode()))
        return
    listed_ids = (
        item_id
        for stored_list in lists.values()
        for item_id in (
            *stored_list.items,
            *stored_list.new,
            *(stored_list.next or ()),
            *(stored_list.bought_together or ()),
        )
    )
    titles = _load_titles(client, settings, [*lists, *listed_ids])
    for name, stored in lists.items():
        headings = {"user": f"{name} for {options.id}", "item": f"related to {titles.get(name) or name}"}
        ranked = zip(stored.items, stored.scores, strict=True)
        rows = [
            (str(rank), item_id, titles.get(item_id, ""), f"{score:g}")
            for rank, (item_id, score) in enumerate(ranked, 1)
        ]
        for field, item_ids in (
            ("new", stored.new),
            ("next", stored.next or []),
            ("bought together", stored.bought_together or []),
        ):
            rows += [
                (f"{field} {rank}", item_id, titles.get(item_id, ""), "") for rank, item_id in enumerate(item_ids, 1)
            ]
        heading = headings.get(options.what, f"popular in {name}")
        print_table(f"{heading} (model {stored.model})", ["", "id", "title", "score"], rows)
    if not titles:
        print(f"There is no model in {settings.model} to take titles from. Name its directory with --model.")


def _show_history(client: RedisClient, settings: Settings, options: Namespace) -> None:
    if options.id is None:
        raise UserError("The user id is missing. Usage: `warmstart show history USER`.")
    shared_state.require_state(client)
    events = list(
        redis_export.iter_rating_events(client, validate_id(options.id, "the user"), _load_event_types(settings))
    )[::-1]
    if options.json:
        print(msgspec.json.format(msgspec.json.encode(events).decode()))
        return
    if not events:
        raise UserError(f"Nothing is known of user {escape_unprintable(options.id)}.")
    titles = _load_titles(client, settings, [str(event.item_id) for event in events if not event.op])
    detail_fields = [name for name in EventDetails._fields if any(getattr(event, name) is not None for event in events)]
    rows = [
        (
            event.timestamp,
            event.item_id,
            titles.get(str(event.item_id), ""),
            "view" if event.rating is None else f"{event.rating:g}",
            f"{event.weight or 1:g}",
            "no" if event.hide is False else "yes",
            *("" if getattr(event, name) is None else str(getattr(event, name)) for name in detail_fields),
        )
        for event in events
        if not event.op
    ]
    print_table(
        f"history of {events[0].user_id}", ["time", "id", "title", "rating", "weight", "hides", *detail_fields], rows
    )
    for event in events:
        if event.op:
            print(escape_unprintable(msgspec.json.encode(event).decode()))


def _read_lists(client: RedisClient, list_kind: str, name: str | None) -> dict[str, StoredList]:
    """Return the stored lists of `list_kind` ("user", "item" or "popular"), keyed by list name or by item id."""
    if list_kind != "popular" and name is None:
        raise UserError(f"The {list_kind} id is missing. Usage: `warmstart show {list_kind} ID`.")
    prefix = client.prefix
    state = shared_state.require_state(client)
    popular_names = sorted(state.popular_lists)
    if name is None:
        keys = {list_name: get_popular_key(prefix, list_name) for list_name in popular_names}
    elif list_kind == "user":
        account_id = identity_store.resolve_owner_id(client, validate_id(name, "the user"))
        keys = {list_name: get_user_key(prefix, account_id, list_name) for list_name in sorted(state.user_lists)}
    else:
        keys = {name: (get_item_key if list_kind == "item" else get_popular_key)(prefix, validate_id(name, "the name"))}
    stored_values = zip(keys, client.get_many(list(keys.values())), strict=True)
    if lists := {name: list_codec.decode_list(value) for name, value in stored_values if value}:
        return lists
    causes = {
        "user": "No event of this user has been applied yet, or `stored_lists` is empty. "
        "Readers fall back to `warmstart show popular`.",
        "item": "It is unknown or deleted, or a worker has yet to write it.",
        "popular": f"The lists are: {', '.join(popular_names)}.",
    }
    raise UserError(f"There is no list for {list_kind} {escape_unprintable(name or 'items')}. {causes[list_kind]}")


def _load_event_types(settings: Settings) -> DeclaredTypes:
    """Return the event types of the current model, if there is one, and of `settings`."""
    directory = Path(settings.model)
    if not versions.get_current_identity(directory):
        return settings.event_types
    manifest = versions.read_manifest(directory, versions.get_current_version(directory))
    return manifest.description.training.event_types | settings.event_types


def _load_titles(client: RedisClient, settings: Settings, item_ids: Sequence[str]) -> dict[str, str]:
    """Return the titles of `item_ids` by id, from the model (if there is one) and the changes in Redis."""
    model_items = {}
    if versions.get_current_identity(Path(settings.model)):
        model = versions.load_model(Path(settings.model))
        model_items = {
            item.item_id: item for item in (model.get_item(row) for row in model.ids.get_rows(item_ids) if row >= 0)
        }
    items = (
        change.apply_to(model_items.get(change.item_id))
        for change in catalogue_store.read_item_changes(client, item_ids)
    )
    return {item.item_id: item.title for item in items if item}
