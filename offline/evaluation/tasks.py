"""Evaluation tasks: queries, with the items that are relevant to each."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from warmstart.offline.data.dataset import Dataset
from warmstart.offline.data.events import Events, Ratings, aggregate_events, get_conversion_mask, pack_user_item_keys
from warmstart.offline.data.interactions import get_domains, select_rows
from warmstart.offline.evaluation.event_splits import MAX_QUERIES, sample_sorted


class Task(NamedTuple):
    """Queries, and the items of one domain that their lists should hold."""

    name: str
    domain: str
    queries: np.ndarray  # users, or items for "new_for_items"
    truth: csr_array  # (queries, items); no row is empty


class RelevanceCriteria(NamedTuple):
    """Decides whether an event counts as relevant. The arrays are indexed by item."""

    domains: tuple[str, ...]
    domain: np.ndarray
    is_listed: np.ndarray
    like_thresholds: np.ndarray  # the lowest rating that is a like
    hide_seen: bool

    @staticmethod
    def from_dataset(dataset: Dataset, hide_seen: bool, now_ms: int) -> "RelevanceCriteria":
        is_listed = np.array([item.is_available_at(now_ms) for item in dataset.items])
        like_thresholds = np.array([dataset.scales[item.domain].positive for item in dataset.items], np.float32)
        return RelevanceCriteria(
            get_domains(dataset), get_domain_indices(dataset), is_listed, like_thresholds, hide_seen
        )

    def get_like_mask(self, rows: Events | Ratings) -> np.ndarray:
        """Return, for each of `rows`, whether it is a like. A row without a rating value is one."""
        return ~(rows.values < self.like_thresholds[rows.items])

    def select_conversions(self, events: Events) -> Events:
        """Return the liked conversions among `events`, which the baselines count. Without an objective, the likes."""
        return select_rows(events, self.get_like_mask(events) & get_conversion_mask(events))

    def build_histories(self, events: Events, in_history: np.ndarray) -> Ratings:
        """Return the ratings that a worker would hold after the events in the mask `in_history`."""
        ratings = aggregate_events(events, in_history)
        return ratings._replace(hidden=ratings.hidden & self.hide_seen)

    def select_relevant(self, events: Events, is_test: np.ndarray, histories: Ratings) -> Ratings:
        """Return the likes among the conversions in the mask `is_test`, except items that the user's history hides."""
        test_ratings = aggregate_events(events, is_test & get_conversion_mask(events))
        test_ratings = select_rows(test_ratings, self.get_like_mask(test_ratings) & self.is_listed[test_ratings.items])
        hidden = select_rows(histories, histories.hidden & np.isin(histories.users, test_ratings.users))
        return select_rows(test_ratings, ~np.isin(pack_user_item_keys(test_ratings), pack_user_item_keys(hidden)))


def get_domain_indices(dataset: Dataset) -> np.ndarray:
    """Return each item's domain index, as int16."""
    index_by_domain = {name: index for index, name in enumerate(get_domains(dataset))}
    return np.array([index_by_domain[item.domain] for item in dataset.items], np.int16)


def build_user_tasks(
    name: str,
    answers: Ratings,
    domain: np.ndarray,
    domains: tuple[str, ...],
    rng: np.random.Generator,
    max_queries: int = MAX_QUERIES,
) -> list[Task]:
    """Return one task for each domain that has `answers`, with at most `max_queries` sampled users."""
    tasks = []
    for domain_index in np.unique(domain[answers.items]).tolist():
        domain_answers = select_rows(answers, domain[answers.items] == domain_index)
        users = sample_sorted(np.unique(domain_answers.users), 1, max_queries, rng)
        domain_answers = select_rows(domain_answers, np.isin(domain_answers.users, users))
        entries = (
            np.ones(len(domain_answers.items), np.float32),
            (np.searchsorted(users, domain_answers.users), domain_answers.items),
        )
        tasks.append(Task(name, domains[domain_index], users, csr_array(entries, (len(users), len(domain)))))
    return tasks
