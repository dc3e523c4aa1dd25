"""Reads the catalogue, histories and impressions from Redis, for `retrain`, `export` and `show`."""

import math
from collections.abc import Iterator

import numpy as np

from warmstart.offline.data import provenance
from warmstart.offline.data.dataset import Dataset
from warmstart.offline.data.events import NO_EVENTS, Events, clear_synthetic_timestamps
from warmstart.ranking.core.ids import IdTable
from warmstart.ranking.model.model import NOT_NEW, Model
from warmstart.schemas.event_types import DeclaredTypes, get_names_by_code
from warmstart.schemas.events import Item, RatingEvent, build_profile_event
from warmstart.schemas.guests import is_guest_id
from warmstart.schemas.impressions import build_impression_event
from warmstart.schemas.objective import get_type_names
from warmstart.schemas.settings import Training
from warmstart.schemas.times import format_time, get_current_time_ms
from warmstart.store.catalogue import catalogue_store
from warmstart.store.history import history
from warmstart.store.history.history import MergedHistories
from warmstart.store.history.identity import NO_PROFILE
from warmstart.store.impressions import impression_store
from warmstart.store.redis.client import RedisClient
from warmstart.store.users import identity_store, user_store
from warmstart.store.users.identity_store import AccountHistories
from warmstart.worker.snapshot.entry_types import get_type_indices


def read_current_items(client: RedisClient, model: Model) -> tuple[list[Item], dict[str, int]]:
    """Return the model's items with streamed changes and deletions applied, and streamed items' arrival times by id."""
    items = {item.item_id: item for item in map(model.get_item, range(model.ids.size))}
    model_arrival_times = model.items.arrived.tolist()
    arrival_times = {
        item_id: time_ms for item_id, time_ms in zip(items, model_arrival_times, strict=True) if time_ms != NOT_NEW
    }
    for page in catalogue_store.iter_changes(client):
        for change in page.changes:
            if item := change.apply_to(items.get(change.item_id)):
                items[change.item_id] = item
            if change.deleted:
                items.pop(change.item_id, None)
            if change.arrived_at_ms is not None:
                arrival_times[change.item_id] = change.arrived_at_ms
    return list(items.values()), arrival_times


def iter_histories(client: RedisClient, user_id: str | None = None) -> Iterator[tuple[list[str], AccountHistories]]:
    """Yield batches of (user ids, histories) for all users, or for the account of `user_id`."""
    for user_ids in (
        user_store.iter_indexed_users(client)
        if user_id is None
        else [[identity_store.resolve_owner_id(client, user_id)]]
    ):
        yield from identity_store.iter_account_histories(client, user_ids)


def iter_rating_events(client: RedisClient, user_id: str | None, event_types: DeclaredTypes) -> Iterator[RatingEvent]:
    """Yield the current rating, view, profile and merge events of `user_id`, or of all users if None.

    A merged visitor's events are attributed to the account. A type that is not in `event_types` is omitted.
    """
    for user_ids, account_histories in iter_histories(client, user_id):
        yield from _iter_feedback_events(user_ids, account_histories.combined, event_types)
        for index, identity in account_histories.combined.identities.items():
            if identity.profile != NO_PROFILE:
                yield build_profile_event(user_ids[index], identity.profile, identity.profile_time_ms)
        for _, visitor in identity_store.with_all_visitors(client, user_ids, account_histories).visitors:
            time_ms, account = visitor.link
            yield RatingEvent(account, op="merge", timestamp=format_time(time_ms), from_=visitor.user_id)


def iter_impression_events(client: RedisClient, user_id: str | None) -> Iterator[RatingEvent]:
    """Yield the impression events of `user_id`, or of all users if None, each user's newest first."""
    for page in (
        impression_store.iter_owner_ids(client)
        if user_id is None
        else [[identity_store.resolve_owner_id(client, user_id)]]
    ):
        for user_ids, account_histories in identity_store.iter_account_histories(client, page):
            all_histories = identity_store.with_all_visitors(client, user_ids, account_histories)
            stored_impressions = impression_store.read_impressions(client, user_ids, all_histories, 0)
            owner_ids = (user_ids[index] for index in stored_impressions.user_indices.tolist())
            yield from map(
                build_impression_event,
                owner_ids,
                stored_impressions.times.tolist(),
                stored_impressions.bodies.to_list(),
            )


def _iter_feedback_events(
    user_ids: list[str], merged: MergedHistories, event_types: DeclaredTypes
) -> Iterator[RatingEvent]:
    events = history.decode_undeleted_events(merged.values)
    type_names = get_names_by_code(event_types)
    rows = zip(
        events.user_indices.tolist(),
        events.item_ids.to_list(),
        events.times.tolist(),
        events.get_hide_mask().tolist(),
        _to_decimal_floats(events.get_rating_values()),
        _to_decimal_floats(events.weights),
        map(type_names.get, events.get_type_codes().tolist()),
        events.get_order_ids().to_list(),
        events.get_values().tolist(),
        strict=True,
    )
    for user_index, item_id, time_ms, hides, rating, weight, event_type, order_id, value in rows:
        yield RatingEvent(
            None if is_guest_id(user_ids[user_index]) else user_ids[user_index],
            item_id.decode(),
            rating=None if math.isnan(rating) else rating,
            timestamp=format_time(time_ms),
            hide=None if hides and not event_type else hides,
            weight=None if weight == 1 else weight,
            event_type=event_type,
            order_id=order_id.decode() or None,
            value=None if math.isnan(value) else value,
        )


def _to_decimal_floats(values: np.ndarray) -> list[float]:
    """Convert float32 `values` to Python floats through their shortest text, so that 4.1 stays 4.1."""
    return values.astype(str).astype(float).tolist()


def read_dataset(client: RedisClient, model: Model, training: Training | None = None) -> Dataset:
    """Return a training dataset read from Redis, without ratings of unknown or deleted items or off the scale.

    `training` has the event types, and defaults to the settings of `model`. Events dated after the call are left to
    the live signals, which count those later than the dataset's newest.
    """
    started_at_ms = get_current_time_ms()
    type_names = get_type_names(training or model.description.training)
    items, arrival_times = read_current_items(client, model)
    ids = IdTable.from_ids([item.item_id for item in items])
    description = model.description
    scales = description.scales | {domain: description.get_scale(domain) for domain in {item.domain for item in items}}
    # Unknown items (row -1) read the last element, whose range is empty.
    min_ratings = np.array([*(scales[item.domain].low for item in items), np.inf], np.float32)
    max_ratings = np.array([*(scales[item.domain].high for item in items), -np.inf], np.float32)
    pages = [NO_EVENTS._replace(types=np.empty(0, np.uint8), orders=np.empty(0, np.uint64))]
    user_count = skipped_count = 0
    for _, account_histories in iter_histories(client):
        page_events = history.decode_undeleted_events(account_histories.combined.values)
        page_events = page_events.select(np.flatnonzero(page_events.times <= started_at_ms))
        rows = ids.find_encoded(
            page_events.item_ids.data, page_events.item_ids.indptr[:-1], page_events.item_ids.indptr[1:]
        )
        values = page_events.get_rating_values()
        is_valid = (rows >= 0) & ~((values < min_ratings[rows]) | (values > max_ratings[rows]))
        page_users, user_indices = np.unique(page_events.user_indices[is_valid], return_inverse=True)
        columns = (
            rows,
            values,
            page_events.times,
            page_events.weights,
            page_events.get_hide_mask(),
            get_type_indices(page_events.get_type_codes(), type_names),
            page_events.get_order_keys(),
        )
        pages.append(Events((user_indices + user_count).astype(np.int32), *(column[is_valid] for column in columns)))
        user_count += len(page_users)
        skipped_count += int((~is_valid).sum())
    *required_columns, types, orders = map(np.concatenate, zip(*pages, strict=True))
    events = clear_synthetic_timestamps(
        Events._make([*required_columns, types if type_names else None, orders if orders.any() else None])
    )
    note = (
        f"Read {len(items):,} items, and {len(events.users):,} ratings and views by {user_count:,} users, from Redis."
    )
    return Dataset(
        items=items,
        events=events,
        default_domain=description.default_domain,
        scales=scales,
        default_scale=description.default_scale,
        pairs=provenance.get_input_pairs(
            model, ids.find_encoded(model.ids.data, model.ids.indptr[:-1], model.ids.indptr[1:])
        ),
        add_coviews=True,
        hierarchy=provenance.get_input_hierarchy(model),
        arrival_times=arrival_times,
        type_names=type_names,
        notes=[
            note,
            *([f"Left out {skipped_count:,} that are of unknown items or off the scale."] if skipped_count else []),
        ],
    )
