"""Baskets, and the number of distinct users who had two items in the same one."""

from typing import NamedTuple

import numpy as np

from warmstart.common.kernels import kernel
from warmstart.ranking.core.sparse_rows import SparseRows, build_indptr

MAX_BASKET_SIZE = 100  # a larger one is an import or a restocking, and its pairs are coincidences
MIN_PAIR_USERS = 2


class Baskets(NamedTuple):
    """Baskets of 2 to MAX_BASKET_SIZE distinct items, sorted by user, with an index by item."""

    indptr: np.ndarray  # int64: basket n holds `rows[indptr[n]:indptr[n + 1]]`
    rows: np.ndarray  # int32
    users: np.ndarray  # int64 by basket
    item_indptr: np.ndarray  # int64: row n is in `item_baskets[item_indptr[n]:item_indptr[n + 1]]`
    item_baskets: np.ndarray  # int64, ascending for each row

    def count_users(self) -> int:
        return len(np.unique(self.users))

    def count_item_users(self) -> np.ndarray:
        """Return, by row up to the last one in a basket, the number of distinct users with it in a basket."""
        rows = np.repeat(np.arange(len(self.item_indptr) - 1), np.diff(self.item_indptr))
        is_first = (np.diff(rows, prepend=-1) != 0) | (np.diff(self.users[self.item_baskets], prepend=-1) != 0)
        return np.bincount(rows[is_first]).astype(np.float32)


def get_repeated_time_mask(times: np.ndarray) -> np.ndarray:
    """Return whether each of `times` equals an adjacent one. Without order ids, only those can be in a basket."""
    is_equal = times[1:] == times[:-1]
    mask = np.zeros(len(times), bool)
    mask[1:] = is_equal
    mask[:-1] |= is_equal
    return mask


def build_baskets(users: np.ndarray, rows: np.ndarray, keys: np.ndarray) -> Baskets:
    """Group `rows` by `users` and by `keys` from `get_basket_keys`. All three are by line of a basket."""
    order = np.flatnonzero(keys)
    order = order[np.lexsort((rows[order], keys[order], users[order]))]
    is_start = (np.diff(users[order], prepend=-1) != 0) | (np.diff(keys[order], prepend=np.uint64(0)) != 0)
    is_distinct = is_start | (np.diff(rows[order], prepend=-1) != 0)
    order = order[is_distinct]
    starts = np.flatnonzero(is_start[is_distinct])
    sizes = np.diff(starts, append=len(order))
    is_usable = (sizes > 1) & (sizes <= MAX_BASKET_SIZE)
    basket_rows = rows[order[np.repeat(is_usable, sizes)]].astype(np.int32)
    basket_indices = np.repeat(np.arange(np.count_nonzero(is_usable)), sizes[is_usable])
    return Baskets(
        build_indptr(sizes[is_usable]),
        basket_rows,
        users[order[starts[is_usable]]].astype(np.int64),
        build_indptr(np.bincount(basket_rows)),
        basket_indices[np.argsort(basket_rows, kind="stable")],
    )


def count_pair_users(rows: np.ndarray, baskets: Baskets, earlier_counts: SparseRows, item_count: int) -> SparseRows:
    """Return, for each of `rows`, the items that share a basket with it for at least MIN_PAIR_USERS users.

    The weights are those users in `baskets` plus `earlier_counts`, which is by row. All rows are below `item_count`.
    """
    return SparseRows(*_count_pair_users(rows.astype(np.int64), baskets, earlier_counts, item_count))


@kernel()
def _count_pair_users(
    rows: np.ndarray, baskets: Baskets, earlier: SparseRows, item_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    counts = np.zeros(item_count, np.float32)
    last_users = np.empty(item_count, np.int64)
    touched_rows = np.empty(item_count, np.int32)
    indptr = np.zeros(len(rows) + 1, np.int64)
    keys = np.empty(0, np.int32)
    weights = np.empty(0, np.float32)
    size = 0
    for index, row in enumerate(rows):
        touched_count = 0
        if row < len(earlier.indptr) - 1:
            for entry in range(earlier.indptr[row], earlier.indptr[row + 1]):
                touched_rows[touched_count] = earlier.keys[entry]
                touched_count += 1
                counts[earlier.keys[entry]] = earlier.weights[entry]
                last_users[earlier.keys[entry]] = -1
        if row < len(baskets.item_indptr) - 1:
            for basket in baskets.item_baskets[baskets.item_indptr[row] : baskets.item_indptr[row + 1]]:
                for other_row in baskets.rows[baskets.indptr[basket] : baskets.indptr[basket + 1]]:
                    if not counts[other_row]:
                        touched_rows[touched_count] = other_row
                        touched_count += 1
                    elif last_users[other_row] == baskets.users[basket]:
                        continue
                    counts[other_row] += 1
                    last_users[other_row] = baskets.users[basket]
        if size + touched_count > len(keys):
            keys = np.concatenate((keys, np.empty(size + touched_count, np.int32)))
            weights = np.concatenate((weights, np.empty(size + touched_count, np.float32)))
        for other_row in touched_rows[:touched_count]:
            if counts[other_row] >= MIN_PAIR_USERS and other_row != row:
                keys[size] = other_row
                weights[size] = counts[other_row]
                size += 1
            counts[other_row] = 0
        indptr[index + 1] = size
    return indptr, keys[:size], weights[:size]
