"""The facts about the training ratings that reasons may state.

A link proves nothing about its two items: diffusion joins items without a common user, and low ratings and
reverse steps add to it. So links are checked against the ratings, which the model does not keep.
"""

from collections.abc import Sequence

import numpy as np

from warmstart.common.kernels import kernel
from warmstart.offline.data.dataset import Pairs
from warmstart.offline.data.events import Ratings
from warmstart.offline.data.interactions import compute_user_indptr
from warmstart.ranking.core.neighbours import Neighbours
from warmstart.ranking.core.sparse_rows import SparseRows, build_indptr
from warmstart.ranking.model.parts import LIKED_TOGETHER, MIN_SUPPORT_USERS, TAKEN_AFTER, TREND_PERIODS_MS, Support

# These limits can only omit a true fact.
_MAX_LINKS_PER_TABLE = 128  # per item, strongest first
_MAX_USERS_PER_ITEM = 500
_MAX_DISTANCE = 200  # in entries of a history
_MAX_LATEST_LIKES = 1_000_000


def build_support(
    ratings: Ratings,
    is_like: np.ndarray,
    pairs: Pairs | None,
    tables: Sequence[Neighbours | SparseRows],
    item_count: int,
) -> Support:
    """Return the facts about the links of `tables`, and the latest likes. A co-view in `pairs` is a common like."""
    indptr = compute_user_indptr(ratings.users)
    item_ratings = _group_ratings_by_item(indptr, ratings.items, item_count)
    links = SparseRows(
        *_verify_links(
            tuple(_get_link_targets(table, item_count) for table in tables),
            _build_coview_table(pairs, item_count),
            *item_ratings,
            indptr,
            ratings.items,
            ratings.times,
            is_like,
        )
    )
    period_start_ms = max(int(ratings.times.max(initial=0)) - max(TREND_PERIODS_MS), 0)
    latest = np.flatnonzero(is_like & (ratings.times > period_start_ms))
    latest = latest[np.argsort(ratings.times[latest], kind="stable")[-_MAX_LATEST_LIKES:]]
    return Support(links, ratings.items[latest], ratings.times[latest])


def _get_link_targets(table: Neighbours | SparseRows, item_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `table` as (indptr, target rows), with `item_count` rows."""
    targets = (table.entries >> 8).view(np.int32) if isinstance(table, Neighbours) else table.keys
    indptr = np.pad(table.indptr, (0, item_count + 1 - len(table.indptr)), "edge")
    return indptr.astype(np.int64, copy=False), np.require(targets, np.int32, ["C", "W"])


def _build_coview_table(pairs: Pairs | None, item_count: int) -> SparseRows:
    """Return the counts of `pairs` by item, in both directions."""
    if pairs is None:
        return SparseRows.empty(item_count, np.int32)
    sources = np.append(pairs.a, pairs.b)
    order = np.argsort(sources, kind="stable")
    indptr = build_indptr(np.bincount(sources, minlength=item_count))
    return SparseRows(indptr, np.append(pairs.b, pairs.a)[order], np.tile(pairs.counts, 2)[order])


@kernel()
def _group_ratings_by_item(
    indptr: np.ndarray, items: np.ndarray, item_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return CSR rows by item of at most _MAX_USERS_PER_ITEM ratings: (indptr, user indices, rating indices)."""
    remaining = np.zeros(item_count, np.int64)
    for item in items:
        remaining[item] += remaining[item] < _MAX_USERS_PER_ITEM
    item_indptr = np.zeros(item_count + 1, np.int64)
    item_indptr[1:] = np.cumsum(remaining)
    users = np.empty(item_indptr[-1], np.int32)
    rating_indices = np.empty(item_indptr[-1], np.int64)
    for user in range(len(indptr) - 1):
        for index in range(indptr[user], indptr[user + 1]):
            item = items[index]
            if remaining[item]:
                remaining[item] -= 1
                users[item_indptr[item] + remaining[item]] = user
                rating_indices[item_indptr[item] + remaining[item]] = index
    return item_indptr, users, rating_indices


@kernel()
def _verify_links(
    tables: tuple[tuple[np.ndarray, np.ndarray], ...],
    coviews: SparseRows,
    item_indptr: np.ndarray,
    item_users: np.ndarray,
    rating_indices: np.ndarray,
    user_indptr: np.ndarray,
    items: np.ndarray,
    times: np.ndarray,
    is_like: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return (indptr, targets, flags) of the links in `tables` that have LIKED_TOGETHER or TAKEN_AFTER."""
    item_count = len(item_indptr) - 1
    capacity = 0
    for table_indptr, _ in tables:
        for source in range(item_count):
            capacity += min(table_indptr[source + 1] - table_indptr[source], _MAX_LINKS_PER_TABLE)
    indptr = np.zeros(item_count + 1, np.int64)
    targets = np.empty(capacity, np.int32)
    flags = np.empty(capacity, np.uint8)
    # By target: the users who liked both items, and who took it later. Only the source's targets are reset and read.
    user_counts = np.zeros((item_count, 2), np.int32)
    link_count = 0
    for source in range(item_count):
        for table_indptr, keys in tables:
            for target in keys[table_indptr[source] : table_indptr[source + 1]][:_MAX_LINKS_PER_TABLE]:
                user_counts[target, 0] = 0
                user_counts[target, 1] = 0
        for entry in range(item_indptr[source], item_indptr[source + 1]):
            index = rating_indices[entry]
            start = max(user_indptr[item_users[entry]], index - _MAX_DISTANCE)
            end = min(user_indptr[item_users[entry] + 1], index + _MAX_DISTANCE)
            for other in range(start, end):
                user_counts[items[other], 0] += is_like[index] & is_like[other]
                user_counts[items[other], 1] += times[other] > times[index] > 0
        for entry in range(coviews.indptr[source], coviews.indptr[source + 1]):
            if coviews.weights[entry] >= MIN_SUPPORT_USERS:
                user_counts[coviews.keys[entry], 0] = MIN_SUPPORT_USERS
        for table_indptr, keys in tables:
            for target in keys[table_indptr[source] : table_indptr[source + 1]][:_MAX_LINKS_PER_TABLE]:
                link_flags = LIKED_TOGETHER * (user_counts[target, 0] >= MIN_SUPPORT_USERS)
                link_flags += TAKEN_AFTER * (user_counts[target, 1] >= MIN_SUPPORT_USERS)
                if link_flags:
                    targets[link_count] = target
                    flags[link_count] = link_flags
                    link_count += 1
                    user_counts[target, 0] = 0  # so that a later table does not repeat the link
                    user_counts[target, 1] = 0
        indptr[source + 1] = link_count
    return indptr, targets[:link_count].copy(), flags[:link_count].copy()
