"""The lists that a worker would write for a task's queries."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace

import msgspec
import numpy as np

from warmstart.offline.data.events import Ratings, build_histories
from warmstart.offline.evaluation.metrics import LIST_LENGTH
from warmstart.offline.evaluation.tasks import Task
from warmstart.ranking.core.batches import Histories
from warmstart.ranking.live.retention import MAX_ENTRIES_PER_USER, select_recent_entries
from warmstart.ranking.model.catalogue import Catalogue
from warmstart.ranking.model.model import Model
from warmstart.ranking.pipeline import Pipeline
from warmstart.ranking.policy.rules import Rules
from warmstart.ranking.ranker import Ranker
from warmstart.ranking.related.item_lists import rank_related_items
from warmstart.schemas.events import Item

_USER_BATCH_SIZE = 256


def as_paper_model(model: Model) -> Model:
    """Return `model` with the "paper" ranker. Every model holds its parts, so no retraining is needed."""
    training = msgspec.structs.replace(model.description.training, ranker="paper")
    return replace(model, description=msgspec.structs.replace(model.description, training=training))


class ListGenerator:
    """Ranks with the worker's `Pipeline`. Inputs and outputs identify an item by its index in `items`."""

    def __init__(self, ranker: Ranker, items: Sequence[Item], histories: Ratings, history_size: int) -> None:
        self._ranker = ranker
        self._ratings = histories
        self._history_size = history_size
        self.catalogue: Catalogue = ranker.catalogue
        self._rows = self.catalogue.ids.get_rows([item.item_id for item in items])
        self._item_indices = np.full(self.catalogue.size + 1, -1, np.int32)  # the extra last element maps -1 to -1
        self._item_indices[self._rows[self._rows >= 0]] = np.flatnonzero(self._rows >= 0)

    def rank_queries(self, task: Task, field: str) -> np.ndarray:
        """Return item indices of shape (queries, LIST_LENGTH), from the list `field`: "items" or "new"."""
        if task.name == "new_for_items":
            return self._item_indices[rank_related_items(self._ranker, self._rows[task.queries], LIST_LENGTH).new]
        return self.rank_users(task.queries, task.domain, field)

    def rank_users(self, users: np.ndarray, domain: str, field: str) -> np.ndarray:
        """Return item indices of shape (users, LIST_LENGTH), from the list `field` in `domain`."""
        pipeline = Pipeline(self._ranker)
        default_rules = [Rules(size=LIST_LENGTH, domains=(domain,))]
        lists = [
            getattr(pipeline.rank_for_users(batch, default_rules), field)[:, 0]
            for batch in self._iter_history_batches(users)
        ]
        return self._item_indices[np.concatenate(lists)]

    def rank_popular(self, domain: str) -> np.ndarray:
        """Return the item indices of the list in `domain` for a user without a history."""
        return self._item_indices[self._ranker.rank_popular(LIST_LENGTH).items[self.catalogue.domains.index(domain)]]

    def rank_newest(self, task: Task) -> np.ndarray:
        """Return the `new` part of the domain's popular list, repeated for each query of `task`."""
        newest = self._ranker.rank_popular(LIST_LENGTH).new[self.catalogue.domains.index(task.domain)]
        return np.tile(self._item_indices[newest], (len(task.queries), 1))

    def with_histories(self, histories: Ratings) -> "ListGenerator":
        """Return a copy that ranks users from `histories`."""
        updated = copy(self)
        updated._ratings = histories
        return updated

    def with_live_signals(self, ratings: Ratings) -> "ListGenerator":
        """Return a copy with live signals from those `ratings` that are later than the model's `learned_until`."""
        learned_until = self.catalogue.model.description.learned_until
        users = np.unique(ratings.users[ratings.times > learned_until])
        hashes = self.catalogue.ids.hashes
        activity = build_histories(ratings, users, self._rows, hashes, min(self._history_size, MAX_ENTRIES_PER_USER))
        updated = copy(self)
        updated._ranker = self._ranker.with_activity(select_recent_entries(activity, learned_until))
        return updated

    def _iter_history_batches(self, users: np.ndarray) -> Iterator[Histories]:
        for start in range(0, len(users), _USER_BATCH_SIZE):
            batch = users[start : start + _USER_BATCH_SIZE]
            yield build_histories(self._ratings, batch, self._rows, self.catalogue.ids.hashes, self._history_size)
