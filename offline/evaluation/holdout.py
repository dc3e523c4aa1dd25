"""One split of a dataset that serves every task, so that a single training is enough."""

from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np
from scipy.sparse import diags_array, vstack

from warmstart.offline.data.coviews import MIN_VIEWERS, build_coview_factors
from warmstart.offline.data.dataset import Dataset, Pairs
from warmstart.offline.data.events import Events, Ratings
from warmstart.offline.data.interactions import get_domains, select_rows
from warmstart.offline.evaluation.event_splits import MAX_QUERIES, split_at_time, split_by_user
from warmstart.offline.evaluation.tasks import RelevanceCriteria, Task, build_user_tasks, get_domain_indices
from warmstart.schemas.events import Item
from warmstart.schemas.settings import Settings

_NEW_SHARE = 0.1
_MIN_DOMAIN_ITEMS = 20  # with fewer, no items of a domain are held out


class Holdout(NamedTuple):
    """A split dataset with its tasks. `items` lists the items of `training` first, then the held-out ones."""

    items: list[Item]
    events: Events  # training and test events
    relevance: RelevanceCriteria
    split_time: int | None  # training ends before it; None if the split is per user
    training: Dataset
    histories: Ratings  # the users' histories at ranking time
    tasks: list[Task]


def build_holdout(
    dataset: Dataset, split_time: int | None, settings: Settings, now_ms: int, rng: np.random.Generator
) -> Holdout:
    """Split `dataset` at `split_time`, or per user if that is None, and build the evaluation tasks."""
    is_new = (
        _get_newest_mask(dataset, settings.new_items, now_ms, rng)
        if split_time is None
        else _get_held_out_mask(dataset, split_time, now_ms)
    )
    dataset = _reorder_items(dataset, np.argsort(is_new, kind="stable"))
    events = dataset.events
    training_item_count = int((~is_new).sum())
    relevance = RelevanceCriteria.from_dataset(dataset, settings.hide_seen, now_ms)
    is_training_item = events.items < training_item_count
    if split_time is None:
        split = split_by_user(
            events,
            is_training_item,
            relevance.get_like_mask(events) & relevance.is_listed[events.items],
            relevance.domain,
            rng,
        )
    else:
        split = split_at_time(events, split_time, relevance.domain, rng)
    histories = relevance.build_histories(events, split.in_history)
    # A domain with only held-out items has no `items` list yet.
    has_list = np.isin(relevance.domain, relevance.domain[:training_item_count])[events.items]
    test_masks = {name: mask & has_list for name, mask in split.test_masks.items()}
    test_masks["new_for_users"] = ~is_training_item & ~split.in_history & np.isin(events.users, histories.users)
    tasks = [
        task
        for name, mask in test_masks.items()
        for task in build_user_tasks(
            name, relevance.select_relevant(events, mask, histories), relevance.domain, relevance.domains, rng
        )
    ]
    pairs = dataset.pairs
    if pairs is not None:
        pairs = Pairs(*(column[(pairs.a < training_item_count) & (pairs.b < training_item_count)] for column in pairs))
    training = replace(
        dataset, items=dataset.items[:training_item_count], events=select_rows(events, split.is_training), pairs=pairs
    )
    tasks += _build_item_tasks(dataset, relevance.domain, training_item_count, rng)
    return Holdout(dataset.items, events, relevance, split_time, training, histories, tasks)


def _get_held_out_mask(dataset: Dataset, split_time: int, now_ms: int) -> np.ndarray:
    """Return, by item, whether it has no event before `split_time` and was not published by then.

    An undated item is held out only if it has content and no given co-views.
    """
    events = dataset.events
    items = dataset.items
    has_earlier_event = np.bincount(events.items[events.times < split_time], minlength=len(items)) > 0
    publication_times = np.array([item.get_eligible_from_ms() for item in items])
    is_undated = _get_content_mask(items)
    is_undated &= np.array([not item.published_at for item in items])
    if dataset.pairs is not None:
        is_undated[dataset.pairs.a] = is_undated[dataset.pairs.b] = False
    return ~has_earlier_event & ((publication_times >= split_time) | is_undated) & (publication_times <= now_ms)


def _get_content_mask(items: list[Item]) -> np.ndarray:
    return np.array([any((item.title, item.description, item.authors, item.categories, item.parent)) for item in items])


def _get_newest_mask(dataset: Dataset, max_items: int, now_ms: int, rng: np.random.Generator) -> np.ndarray:
    """Return, by item, whether it is among the newest of its domain, with at most `max_items` per domain.

    Only items with content are held out, because a new item can be recommended by nothing else.
    """
    items = dataset.items
    domain = get_domain_indices(dataset)
    has_content = _get_content_mask(items)
    publication_times = np.array([item.get_eligible_from_ms() for item in items])
    is_new = np.zeros(len(items), bool)
    for domain_index in range(domain.max() + 1):
        rows = rng.permutation(np.flatnonzero((domain == domain_index) & has_content & (publication_times <= now_ms)))
        if len(rows) >= _MIN_DOMAIN_ITEMS:
            rows = rows[np.argsort(-publication_times[rows], kind="stable")]
            is_new[rows[: min(round(_NEW_SHARE * len(rows)), max_items)]] = True
    return is_new


def _reorder_items(dataset: Dataset, order: np.ndarray) -> Dataset:
    """Return `dataset` with its items in `order` and `new` cleared, so that only held-out items will be new."""
    new_indices = np.argsort(order).astype(np.int32)
    pairs = dataset.pairs
    return replace(
        dataset,
        items=[msgspec.structs.replace(dataset.items[index], new=False) for index in order.tolist()],
        events=dataset.events._replace(items=new_indices[dataset.events.items]),
        pairs=None if pairs is None else Pairs(new_indices[pairs.a], new_indices[pairs.b], pairs.counts),
    )


def _build_item_tasks(
    dataset: Dataset, domain: np.ndarray, training_item_count: int, rng: np.random.Generator
) -> list[Task]:
    """Return, for each domain, a task of training items and their co-view counts with held-out items."""
    if training_item_count == len(domain):
        return []
    tasks = []
    left, right = build_coview_factors(dataset, domain)
    right_held_out = right @ diags_array((np.arange(len(domain)) >= training_item_count).astype(np.float32))
    for domain_index in np.unique(domain[training_item_count:]).tolist():
        rows = rng.permutation(np.flatnonzero(domain[:training_item_count] == domain_index))
        queries: list[int] = []
        truths = []
        for block in np.array_split(rows, len(rows) // MAX_QUERIES + 1):
            counts = left[block] @ right_held_out
            counts.data[counts.data < MIN_VIEWERS] = 0
            counts.eliminate_zeros()
            answered_indices = np.flatnonzero(np.diff(counts.indptr))[: MAX_QUERIES - len(queries)]
            queries += block[answered_indices].tolist()
            truths.append(counts[answered_indices])
            if len(queries) == MAX_QUERIES:
                break
        if queries:
            tasks.append(
                Task("new_for_items", get_domains(dataset)[domain_index], np.array(queries), vstack(truths, "csr"))
            )
    return tasks
