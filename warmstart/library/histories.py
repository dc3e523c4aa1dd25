"""Converts one user's history from ids, typed events, a mapping of ratings or a data frame to `Histories`."""

import warnings
from collections.abc import Iterable, Mapping

import msgspec
import numpy as np
import polars as pl

from warmstart.common.errors import UserError
from warmstart.offline.data.events import Events, aggregate_events, build_histories
from warmstart.offline.input.dataset_reader import read_dataset
from warmstart.offline.input.layout import PandasFrame
from warmstart.ranking.core.batches import Histories
from warmstart.ranking.model.catalogue import Catalogue
from warmstart.schemas.objective import UNTYPED_NAME, get_type_names
from warmstart.schemas.settings import Settings
from warmstart.schemas.times import get_current_time_ms

ItemId = str | int
TypedEvent = tuple[ItemId, str]  # an item id and an event type
EventList = Iterable[ItemId | TypedEvent] | Mapping[ItemId, float | None]
History = EventList | pl.DataFrame | PandasFrame


def read_history(user_history: History, catalogue: Catalogue, settings: Settings) -> Histories:
    """Return `user_history` as a worker would store it after the same events.

    Warns about unknown items, and raises UserError for a rating outside its domain's scale.
    """
    if isinstance(user_history, Mapping | Iterable) and not hasattr(user_history, "columns"):
        item_ids, events = _build_events(
            user_history, catalogue.model.description.learned_until or get_current_time_ms(), settings
        )
    else:
        item_ids, events = _read_frame(user_history, catalogue, settings)  # type: ignore[arg-type]
    rows = catalogue.ids.get_rows(item_ids)
    if unknown_ids := [item_id for item_id, row in zip(item_ids, rows, strict=True) if row < 0]:
        warnings.warn(
            f"The model lacks {len(unknown_ids)} of the history's items, such as {unknown_ids[0]!r}.", stacklevel=3
        )
    for item, value in zip(events.items.tolist(), events.values.tolist(), strict=True):
        if rows[item] >= 0:
            scale = catalogue.model.description.get_scale(catalogue.domains[catalogue.domain[rows[item]]])
            if value < np.float32(scale.low) or value > np.float32(scale.high):
                raise UserError(
                    f"The rating {value:g} of {item_ids[item]!r} is not from {scale.low:g} to {scale.high:g}."
                )
    ratings = aggregate_events(events, rows[events.items] >= 0)
    history = build_histories(ratings, np.zeros(1, np.int32), rows, catalogue.ids.hashes, settings.history_size)
    return history._replace(hidden=history.hidden & settings.hide_seen)


def to_string_list(values: ItemId | Iterable[ItemId]) -> list[str]:
    """Return one value, or an iterable of values, as a list of strings."""
    return [str(values)] if isinstance(values, str | int) else list(map(str, values))


def _build_events(user_history: EventList, end_time_ms: int, settings: Settings) -> tuple[list[str], Events]:
    """Return the distinct item ids, and events spaced one second apart that end at `end_time_ms`."""
    entries = [user_history] if isinstance(user_history, str) else list(user_history)
    item_ids = [str(entry[0] if isinstance(entry, tuple) else entry) for entry in entries]
    event_types = [entry[1] if isinstance(entry, tuple) else UNTYPED_NAME for entry in entries]
    hides_by_type = {UNTYPED_NAME: True} | {name: declared.hide for name, declared in settings.event_types.items()}
    if undeclared_types := [name for name in event_types if name not in hides_by_type]:
        raise UserError(f"The event type {undeclared_types[0]!r} is not in `event_types`.")
    type_names = get_type_names(settings)
    item_indices = {item_id: index for index, item_id in enumerate(dict.fromkeys(item_ids))}
    count = len(item_ids)
    return list(item_indices), Events(
        users=np.zeros(count, np.int32),
        items=np.array([item_indices[item_id] for item_id in item_ids], np.int32),
        values=np.array(
            list(user_history.values()) if isinstance(user_history, Mapping) else [None] * count, np.float32
        ),
        times=end_time_ms - 1000 * np.arange(count, dtype=np.int64)[::-1],
        weights=np.ones(count, np.float32),
        hidden=np.array([hides_by_type[name] for name in event_types], bool),
        types=np.array([type_names.index(name) for name in event_types], np.uint8) if type_names else None,
    )


def _read_frame(frame: pl.DataFrame, catalogue: Catalogue, settings: Settings) -> tuple[list[str], Events]:
    """Return the item ids and events in `frame`, which must hold one user's rows."""
    if not len(frame):
        return _build_events([], 0, settings)
    # A few rows are not enough to infer the scale, so use the widest range of the model's scales.
    description = catalogue.model.description
    scales = [description.get_scale(domain) for domain in catalogue.domains]
    widest_range = min(scale.low for scale in scales), max(scale.high for scale in scales)
    dataset = read_dataset(
        msgspec.structs.replace(settings, scale=widest_range, positive=widest_range[1], domains={}), ratings=[frame]
    )
    if dataset.events.users.any():
        raise UserError(f"A history is one user's, and this frame has {dataset.events.users.max() + 1:,} users.")
    return [item.item_id for item in dataset.items], dataset.events
