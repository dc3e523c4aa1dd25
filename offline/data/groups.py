"""Reduces a dataset's groups of variants to their primary items. See `warmstart.ranking.model.groups`."""

from dataclasses import replace

import msgspec
import numpy as np

from warmstart.offline.data.dataset import Dataset
from warmstart.ranking.model.groups import compute_group_keys, select_primary_rows
from warmstart.ranking.model.parts import Pairs
from warmstart.schemas.events import Item


def merge_variants(dataset: Dataset) -> Dataset:
    """Return `dataset` with each group's events and co-views on its primary item. Every item keeps its index.

    The other variants lose their content, since they would otherwise fill each other's content neighbours.
    """
    if (primaries := _find_primaries(dataset)) is None:
        return dataset
    items = [
        item if primary == index else Item(item.item_id, item.domain, available=False)
        for index, (item, primary) in enumerate(zip(dataset.items, primaries.tolist(), strict=True))
    ]
    return _map_items(dataset, items, primaries)


def drop_variants(dataset: Dataset, now_ms: int) -> Dataset:
    """Return `dataset` with one item for each group, which is available at `now_ms` if any of its variants is."""
    if (primaries := _find_primaries(dataset)) is None:
        return dataset
    kept_indices, new_indices = np.unique(primaries, return_inverse=True)
    items = [dataset.items[index] for index in kept_indices.tolist()]
    for item, index in zip(dataset.items, new_indices.tolist(), strict=True):
        if item.group_id and item.is_available_at(now_ms) and not items[index].is_available_at(now_ms):
            items[index] = msgspec.structs.replace(item, item_id=items[index].item_id)
    return _map_items(dataset, items, new_indices.astype(np.int32))


def _find_primaries(dataset: Dataset) -> np.ndarray | None:
    """Return int32 by item: the index of the variant in its group with the most events. None without groups."""
    keys = compute_group_keys(dataset.items)
    if not len(members := np.flatnonzero(keys)):
        return None
    primaries = np.arange(len(keys), dtype=np.int32)
    event_counts = np.bincount(dataset.events.items, minlength=len(keys))
    primaries[members] = select_primary_rows(members, keys[members], event_counts[members], members)
    return primaries


def _map_items(dataset: Dataset, items: list[Item], new_indices: np.ndarray) -> Dataset:
    """Return `dataset` with `items`, and with each reference to item n replaced by `new_indices[n]`."""
    pairs = dataset.pairs
    if pairs:
        ends = np.sort([new_indices[pairs.a], new_indices[pairs.b]], axis=0).astype(np.int64)
        is_distinct = ends[0] != ends[1]
        keys, inverse = np.unique((ends[0] << 32 | ends[1])[is_distinct], return_inverse=True)
        counts = np.bincount(inverse, pairs.counts[is_distinct]).astype(np.float32)
        pairs = Pairs((keys >> 32).astype(np.int32), keys.astype(np.int32), counts) if len(keys) else None
    events = dataset.events._replace(items=new_indices[dataset.events.items])
    return replace(dataset, items=items, events=events, pairs=pairs)
