"""Selections and matrix views of a dataset's ratings, for the training algorithms."""

from dataclasses import replace

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from warmstart.offline.data.dataset import Dataset
from warmstart.offline.data.events import Ratings, get_source_event_mask
from warmstart.offline.data.events import select_rows as select_rows


def get_domains(dataset: Dataset) -> tuple[str, ...]:
    """Return the sorted domain names of the items, or the default domain if there are no items."""
    return tuple(sorted({item.domain for item in dataset.items} or {dataset.default_domain}))


def get_positive_mask(dataset: Dataset) -> np.ndarray:
    """Return a mask of the ratings that reach their domain's positive threshold. Views are positive."""
    thresholds = np.array([dataset.scales[item.domain].positive for item in dataset.items], np.float32)
    return ~(dataset.ratings.values < thresholds[dataset.ratings.items])


def filter_dataset_by_ratings(dataset: Dataset, selection: np.ndarray) -> Dataset:
    """Return `dataset` with only the selected ratings, each with all of its source events."""
    event_mask = get_source_event_mask(dataset.events, select_rows(dataset.ratings, selection))
    return replace(dataset, events=select_rows(dataset.events, event_mask))


def align_order_times(dataset: Dataset) -> Dataset:
    """Return `dataset` with each order's events of one type at the time of the last, so that they form one basket."""
    events = dataset.events
    if events.orders is None:
        return dataset
    frame = pl.DataFrame(
        {
            "user": events.users,
            "order": events.orders,
            "type": np.zeros(len(events.users), np.uint8) if events.types is None else events.types,
            "time": events.times,
        }
    )
    last_times = frame.select(pl.col("time").max().over("user", "order", "type")).to_series().to_numpy()
    times = np.where(events.orders != 0, last_times, events.times)
    if np.array_equal(times, events.times):
        return dataset
    return replace(dataset, events=select_rows(events._replace(times=times), np.lexsort((times, events.users))))


def compute_user_indptr(users: np.ndarray) -> np.ndarray:
    """Return CSR offsets for the sorted `users`: the nth distinct user has `indptr[n]:indptr[n + 1]`."""
    return np.append(np.flatnonzero(np.diff(users, prepend=-1)), len(users))


def find_cross_domain_users(positive_ratings: Ratings, item_domains: np.ndarray) -> np.ndarray:
    """Return the users who have `positive_ratings` in more than one domain."""
    is_domain_change = (np.diff(item_domains[positive_ratings.items]) != 0) & (np.diff(positive_ratings.users) == 0)
    return np.unique(positive_ratings.users[1:][is_domain_change])


def build_user_item_matrix(ratings: Ratings, item_count: int, weights: np.ndarray | None = None) -> csr_array:
    """Return a float32 (users with ratings, items) matrix of `weights`, or of ones.

    The entries of each row stay in time order.
    """
    indptr = compute_user_indptr(ratings.users)
    values = np.ones(len(ratings.items), np.float32) if weights is None else weights.astype(np.float32)
    return csr_array((values, ratings.items.copy(), indptr), shape=(len(indptr) - 1, item_count))
