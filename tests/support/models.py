"""Small datasets, models and histories for tests of ranking and training."""

import numpy as np

from warmstart.offline.data.dataset import Dataset
from warmstart.offline.data.events import Events
from warmstart.offline.training.pipeline import train_model
from warmstart.offline.training.progress import Progress
from warmstart.ranking.core.batches import Histories
from warmstart.ranking.model.catalogue import Catalogue
from warmstart.ranking.ranker import Ranker
from warmstart.schemas.events import Item
from warmstart.schemas.scales import Scale
from warmstart.schemas.settings import Settings, Training
from warmstart.schemas.times import HOUR_MS

NOW = 1_800_000_000_000
TOPICS = ("astronomy", "baking", "chess", "diving")


def make_dataset(items, ratings=(), **dataset_fields):
    """Return a dataset. `ratings` are (user index, item id, rating or None), in time order."""
    row_by_id = {item.item_id: n for n, item in enumerate(items)}
    rows = sorted((user, time, row_by_id[item], value) for time, (user, item, value) in enumerate(ratings, 1))
    users, times, item_rows, values = zip(*rows, strict=True) if rows else ((),) * 4
    columns = (users, np.int32), (item_rows, np.int32), (values, np.float32), (times, np.int64)
    dataset_fields.setdefault("scales", {item.domain: Scale() for item in items})
    events = Events(*(np.array(*column) for column in columns), np.ones(len(rows), "f4"), np.ones(len(rows), bool))
    return Dataset(list(items), events, items[0].domain, **dataset_fields)


def make_topic_dataset(user_count=400, items_per_topic=15, seed=0):
    """Return a dataset of books and films such as `books-chess-3`.

    Each user likes one topic in both domains, and prefers low-numbered items.
    """
    rng = np.random.default_rng(seed)
    items = [
        Item(f"{domain}-{topic}-{n}", domain, title=f"{topic} {domain}{n}", categories=(topic,))
        for domain in ("books", "films")
        for topic in TOPICS
        for n in range(items_per_topic)
    ]
    weights = np.append(1 / np.arange(2, items_per_topic + 1), 0)  # nobody rates the last of each topic
    ratings = [
        (user, f"{domain}-{TOPICS[user % len(TOPICS)]}-{n}", 5)
        for user in range(user_count)
        for domain in ("books", "films")
        for n in rng.choice(items_per_topic, 4, replace=False, p=weights / weights.sum())
    ]
    return make_dataset(items, [ratings[n] for n in rng.permutation(len(ratings))])


def make_model(dataset, ranker="blend", progress=None):
    return train_model(dataset, Training(ranker=ranker, encoder="none"), progress or Progress())


def make_ranker(model, changes=(), previous=None):
    catalogue = previous.catalogue if previous else Catalogue(model, Settings(), NOW)
    return Ranker(catalogue.with_changes(changes, NOW), previous=previous)


def make_histories(ranker, *histories):
    """Return `Histories` from dicts of item id -> rating (None for a view), oldest entry first."""
    item_ids = [item for history in histories for item in history]
    return Histories.from_single_interactions(
        np.cumsum([0, *map(len, histories)]),
        ranker.catalogue.ids.get_rows(item_ids),
        np.array([rating for history in histories for rating in history.values()], np.float32),
        np.array([NOW + n for history in histories for n in range(len(history))], np.int64),
        np.ones(len(item_ids), bool),
    )


def make_activity(ranker, *users):
    """Build histories from `users`, each a list of (item, rating, hours before now), oldest first."""
    entries = [entry for user in users for entry in user]
    return Histories.from_single_interactions(
        np.cumsum([0, *map(len, users)]),
        ranker.catalogue.ids.get_rows([item for item, _, _ in entries]),
        np.array([rating for _, rating, _ in entries], np.float32),
        np.array([NOW - hours * HOUR_MS for _, _, hours in entries], np.int64),
        np.ones(len(entries), bool),
    )


def rank_item_ids(ranker, history, domain, size=10, allowed=None):
    """Return the item ids of the list in `domain` for a user with `history`."""
    lists = ranker.rank(make_histories(ranker, history), size, ranker.get_eligible_items(allowed))
    rows = lists.items[0, ranker.catalogue.domains.index(domain)]
    return [ranker.catalogue.ids.get_id(row) for row in rows if row >= 0]


def make_view_dataset(items, views, **dataset_fields):
    """Return a dataset. `views` are (user index, time in milliseconds, item row)."""
    users, times, rows = np.array(sorted(views)).T
    ones = np.ones(len(views), np.float32)
    events = Events(users.astype(np.int32), rows.astype(np.int32), ones * np.nan, times, ones, ones > 0)
    return Dataset(items, events, items[0].domain, {item.domain: Scale() for item in items}, **dataset_fields)


def rank_after_one_view(model, rows, size):
    """Return (rows, domains, size): the lists of visitors who have each viewed one of `rows`."""
    ranker = make_ranker(model)
    histories = ({item_id: None} for item_id in ranker.catalogue.ids.get_ids(np.asarray(rows, np.int32)))
    return ranker.rank(make_histories(ranker, *histories), size).items
