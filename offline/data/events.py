"""The event log, its aggregation per user and item, and its conversion to the ranker's `Histories`."""

from typing import NamedTuple, TypeVar

import numpy as np

from warmstart.common.kernels import kernel
from warmstart.ranking.core.batches import Histories
from warmstart.ranking.core.type_summary import summarise_types
from warmstart.schemas.objective import OBJECTIVE_INDEX
from warmstart.store.history import tally


class Events(NamedTuple):
    """Views and ratings, including repeats, sorted by user and time. `items` indexes `Dataset.items`."""

    users: np.ndarray  # int32, numbered from 0; user ids are not stored
    items: np.ndarray  # int32
    values: np.ndarray  # float32; NaN for a view
    times: np.ndarray  # int64 milliseconds; 0 where undated
    weights: np.ndarray  # float32, above 0
    hidden: np.ndarray  # bool: the event excludes the item from the user's lists
    types: np.ndarray | None = None  # uint8 index into `Dataset.type_names`; None without an objective
    orders: np.ndarray | None = None  # uint64 hash of the order id, or 0; None if no event has one


class Ratings(NamedTuple):
    """One row per user and item, sorted by user, then time. The last five columns are as in `Histories`."""

    users: np.ndarray  # int32
    items: np.ndarray  # int32
    values: np.ndarray  # float32: the latest rating, or NaN if there are only views
    times: np.ndarray  # int64: time of the latest event
    hidden: np.ndarray
    interaction_counts: np.ndarray
    amounts: np.ndarray
    first_times: np.ndarray
    types: np.ndarray | None = None


Rows = TypeVar("Rows", Events, Ratings)
NO_EVENTS = Events(*(np.empty(0, kind) for kind in ("i4", "i4", "f4", "i8", "f4", "?")))


def select_rows(rows: Rows, selection: np.ndarray | slice) -> Rows:
    """Return `rows` indexed by `selection`, which is a boolean mask, an index array or a slice."""
    columns: list = [None if column is None else column[selection] for column in rows]
    return type(rows)(*columns)


def pack_user_item_keys(rows: Events | Ratings) -> np.ndarray:
    """Return an int64 per row that identifies its user and item."""
    return rows.users.astype(np.int64) << 32 | rows.items


def get_conversion_mask(events: Events) -> np.ndarray:
    """Return, by event, whether it is of the objective's type. Without an objective, every event is."""
    return np.ones(len(events.users), bool) if events.types is None else events.types == OBJECTIVE_INDEX


def clear_synthetic_timestamps(events: Events) -> Events:
    """Reset to 0 the synthetic 1970 timestamps that `send` gives undated events, and sort again."""
    times = tally.zero_if_undated(events.times)
    if np.array_equal(times, events.times):
        return events
    return select_rows(events._replace(times=times), np.lexsort((times, events.users)))


def aggregate_events(events: Events, mask: np.ndarray | None = None) -> Ratings:
    """Aggregate `events` to one row per user and item, using only those where `mask` is true, if given.

    Events with equal times keep their order.
    """
    mask = np.ones(len(events.users), bool) if mask is None else mask
    item_count = int(events.items.max(initial=-1)) + 1
    ratings = Ratings(*_aggregate_by_user_and_item(events._replace(types=None, orders=None), mask, item_count))
    if events.types is None:
        return ratings
    selected = select_rows(events, mask)
    keys = pack_user_item_keys(ratings), pack_user_item_keys(selected)
    return ratings._replace(types=summarise_types(*keys, selected.times, events.types[mask], selected.orders))


def get_source_event_mask(events: Events, ratings: Ratings) -> np.ndarray:
    """Return a mask of the events whose (user, item) pair has a row in `ratings`."""
    return np.isin(pack_user_item_keys(events), pack_user_item_keys(ratings))


def build_histories(
    ratings: Ratings, users: np.ndarray, item_rows: np.ndarray, row_hashes: np.ndarray, max_length: int
) -> Histories:
    """Return the latest `max_length` items of each of `users`, ordered by time and then by id hash.

    This is the order in which a worker stores them. `item_rows` maps each item to its catalogue row,
    and `row_hashes` maps each catalogue row to the hash of its id.
    """
    users = users.astype(ratings.users.dtype)  # otherwise searchsorted converts the whole column
    starts = np.searchsorted(ratings.users, users)
    ends = np.searchsorted(ratings.users, users, "right")
    indptr = np.append(0, np.cumsum(np.minimum(ends - starts, max_length)))
    rating_indices = _select_latest_indices(starts, ends, indptr, ratings.times, ratings.items, item_rows, row_hashes)
    return gather_histories(ratings, indptr, rating_indices)._replace(rows=item_rows[ratings.items[rating_indices]])


def gather_histories(ratings: Ratings, indptr: np.ndarray, rating_indices: np.ndarray) -> Histories:
    """Return the rows `rating_indices` of `ratings` as histories, split into users by `indptr`.

    The catalogue rows of the result are indices into `Dataset.items`.
    """
    *columns, types = select_rows(ratings, rating_indices)[1:]
    return Histories._make([indptr, *columns, None, None, types])


@kernel()
def _aggregate_by_user_and_item(events: Events, mask: np.ndarray, item_count: int) -> tuple[np.ndarray, ...]:
    """Return the columns of `Ratings` for the events where `mask` is true.

    Each user's events are processed from newest to oldest, so the columns are filled from the end.
    """
    size = np.count_nonzero(mask)
    users = np.empty(size, np.int32)
    items = np.empty(size, np.int32)
    hidden = np.empty(size, np.bool_)
    values = np.empty(size, np.float32)
    interaction_counts = np.empty(size, np.float32)
    amounts = np.empty(size, np.float32)
    times = np.empty(size, np.int64)
    first_times = np.empty(size, np.int64)
    tallies = np.empty(item_count, tally.TALLY_DTYPE)
    tally_indices = np.full(item_count, -1, np.int32)
    event_index = len(mask) - 1
    end = size
    while event_index >= 0:
        user = events.users[event_index]
        tally_count = 0
        while event_index >= 0 and events.users[event_index] == user:
            if mask[event_index]:
                item = events.items[event_index]
                time = events.times[event_index]
                value = events.values[event_index]
                weight = events.weights[event_index]
                if tally_indices[item] < 0:
                    tally.start_tally(tallies[tally_count], time, value, weight, events.hidden[event_index])
                    tally_indices[item] = tally_count
                    items[end - 1 - tally_count] = item
                    tally_count += 1
                else:
                    tally.add_event(tallies[tally_indices[item]], time, value, weight, events.hidden[event_index])
            event_index -= 1
        for item_tally in tallies[:tally_count]:
            end -= 1
            users[end] = user
            values[end] = item_tally["rating"]
            times[end] = item_tally["time"]
            hidden[end] = item_tally["hidden"]
            interaction_counts[end] = item_tally["interaction_count"]
            amounts[end] = tally.get_amount(item_tally)
            first_times[end] = item_tally["first_time"]
            tally_indices[items[end]] = -1
    return (
        users[end:],
        items[end:],
        values[end:],
        times[end:],
        hidden[end:],
        interaction_counts[end:],
        amounts[end:],
        first_times[end:],
    )


@kernel()
def _select_latest_indices(
    starts: np.ndarray,
    ends: np.ndarray,
    indptr: np.ndarray,
    times: np.ndarray,
    items: np.ndarray,
    item_rows: np.ndarray,
    row_hashes: np.ndarray,
) -> np.ndarray:
    """Return the indices of each user's latest ratings, ordered by time and then by id hash.

    User u has the ratings `starts[u]:ends[u]`, and fills `indptr[u]:indptr[u + 1]` of the result.
    """
    rating_indices = np.empty(indptr[-1], np.int64)
    for user in range(len(starts)):
        end = ends[user]
        output_end = indptr[user + 1]
        while output_end > indptr[user]:
            start = end - 1
            while start > starts[user] and times[start - 1] == times[start]:
                start -= 1
            count = min(end - start, output_end - indptr[user])
            if end - start == 1:
                rating_indices[output_end - 1] = start
            else:
                rating_indices[output_end - count : output_end] = (
                    start + np.argsort(row_hashes[item_rows[items[start:end]]])[-count:]
                )
            end = start
            output_end = output_end - count
    return rating_indices
