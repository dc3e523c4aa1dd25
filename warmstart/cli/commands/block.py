"""`warmstart block` and `warmstart unblock`: publish the event and wait until the lists reflect it."""

import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import msgspec

from warmstart.cli.polling import validate_id, wait_until
from warmstart.cli.publishing import Publisher
from warmstart.cli.terminal import escape_unprintable
from warmstart.common.errors import UserError
from warmstart.common.suggestions import format_suggestion
from warmstart.ranking.model import versions
from warmstart.schemas.events import ItemEvent
from warmstart.schemas.kafka import BLOCK_KEY_PREFIX
from warmstart.schemas.lists import get_item_key
from warmstart.schemas.settings import Settings
from warmstart.store.catalogue import catalogue_store
from warmstart.store.coordination import shared_state
from warmstart.store.redis.client import RedisClient
from warmstart.store.users import user_scans


def run(settings: Settings, options: Namespace) -> None:
    item_id = validate_id(options.id, "the item")
    client = RedisClient(settings)
    deadline = time.monotonic() + options.timeout
    is_block = options.command == "block"
    shared_state.require_state(client)
    if not options.force:
        _require_known_item(client, settings, item_id)
    with Publisher(settings) as publisher:
        event = msgspec.json.encode(ItemEvent(item_id, op=options.command))
        publisher.publish(settings.items_topic, BLOCK_KEY_PREFIX + item_id.encode(), event)
    wait_until(client, lambda: catalogue_store.read_item_changes(client, [item_id])[0].blocked == is_block, deadline)
    catalogue_version = shared_state.read_state(client).catalogue_version
    wait_until(
        client,
        lambda: user_scans.has_reached_version(client, catalogue_version, removals_only=is_block),
        deadline,
    )
    print(
        escape_unprintable(item_id),
        "is in no list, and stays out until it is unblocked." if is_block else "may be listed again.",
    )


def _require_known_item(client: RedisClient, settings: Settings, item_id: str) -> None:
    """Raise a `UserError` that suggests the nearest id, unless Redis or the model has the item `item_id`."""
    has_lists = client.execute("EXISTS", get_item_key(client.prefix, item_id))
    if has_lists or catalogue_store.read_records(client, [item_id]).values[item_id]:
        return
    known_ids = set(_iter_known_ids(client, settings))
    if item_id not in known_ids:
        message = f"There is no item {item_id}.{format_suggestion(item_id, known_ids)}"
        raise UserError(f"{escape_unprintable(message)} For an item that has yet to arrive, add --force.")


def _iter_known_ids(client: RedisClient, settings: Settings) -> Iterator[str]:
    """Yield the ids of the items that have stored lists, and those of the model if this host has it."""
    key_prefix = get_item_key(client.prefix, "")
    yield from (key.decode().removeprefix(key_prefix) for key in client.scan_keys(f"{key_prefix}*"))
    if versions.get_current_identity(Path(settings.model)):
        model_ids = versions.load_model(Path(settings.model)).ids
        yield from map(model_ids.get_id, range(model_ids.size))
