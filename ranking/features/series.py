"""The order of the items that share a parent: the lectures of a course, the episodes of a season.

Where every title is numbered after the same word ("Lecture 4"), the numbers give the order. Otherwise it is that of
publication, and then of any numbers in the titles and the ids.
"""

import numpy as np

from warmstart.common.kernels import kernel
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.model.catalogue import Catalogue
from warmstart.ranking.model.series_keys import SeriesKeys
from warmstart.schemas.times import NEVER

_MAX_SKIPPED_ITEMS = 100  # a series ends after this many items that are not allowed


class SeriesOrder:
    """An immutable snapshot of successors. Re-sorts only the parents whose items changed since `previous`."""

    def __init__(self, catalogue: Catalogue, previous: "SeriesOrder | None" = None) -> None:
        model = catalogue.model
        self._catalogue: Catalogue = catalogue
        self._keys: SeriesKeys = previous._keys if previous else model.items.series
        previous_revisions = previous._catalogue.revision if previous else model.items.revision
        self.successor: np.ndarray = np.full(catalogue.size, -1, np.int32)
        """By row, the next item of its parent, listed or not; -1 for the last."""
        if previous:
            self.successor[: len(previous_revisions)] = previous.successor
        is_changed = catalogue.revision != np.pad(previous_revisions, (0, catalogue.size - len(previous_revisions)))
        changed_parents = self._update_keys(is_changed)
        if previous is None or len(changed_parents):
            self.successor[is_changed] = -1
            members = self._keys.select(np.isin(self._keys.parent, changed_parents)) if previous else self._keys
            _link_successors(members, catalogue.ids.hashes, self.successor)

    def _update_keys(self, is_changed: np.ndarray) -> np.ndarray:
        """Replace the sort keys of the changed rows, and return the parents that lost or gained an item."""
        items = {row: item for row in np.flatnonzero(is_changed).tolist() if (item := self._catalogue.get_item(row))}
        added_keys = SeriesKeys.from_items(list(items.values()), list(items))
        is_outdated = is_changed[self._keys.rows]
        changed_parents = np.append(self._keys.parent[is_outdated], added_keys.parent)
        if len(changed_parents):
            self._keys = SeriesKeys(*map(np.append, self._keys.select(~is_outdated), added_keys))
        return changed_parents

    def get_successors(self, rows: np.ndarray, depth: int, allowed: np.ndarray | None = None) -> SparseRows:
        """Return up to `depth` next listed (or `allowed`) items in each row's series, weighted 1, 1/2, 1/3..."""
        allowed = self._catalogue.listed if allowed is None else allowed
        return SparseRows(*_collect_successors(self.successor, rows.astype(np.int32, copy=False), depth, allowed))


def _link_successors(keys: SeriesKeys, hashes: np.ndarray, successor: np.ndarray) -> None:
    """Sort each parent's items, and write each item's next row (or -1) to `successor`."""
    _, first_indices, series = np.unique(keys.parent, return_index=True, return_inverse=True)
    is_irregular = (keys.title_number == NEVER) | (keys.numbering != keys.numbering[first_indices][series])
    published = np.where(np.bincount(series, is_irregular)[series] > 0, keys.published, 0)
    order = np.lexsort((hashes[keys.rows], keys.id_number, keys.published, keys.title_number, published, series))
    rows = keys.rows[order]
    series = series[order]
    successor[rows] = np.where(np.diff(series, append=-1) == 0, np.roll(rows, -1), -1)


@kernel()
def _collect_successors(
    successor: np.ndarray, rows: np.ndarray, depth: int, allowed: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the (indptr, rows, weights) of `SeriesOrder.get_successors`."""
    indptr = np.zeros(len(rows) + 1, np.int64)
    count = 0
    capacity = 0
    for row in rows:
        capacity += depth * (successor[row] >= 0)
    successor_rows = np.empty(capacity, np.int32)
    weights = np.empty(capacity, np.float32)
    for index in range(len(rows)):
        row = successor[rows[index]]
        skipped_count = 0
        while row >= 0 and count - indptr[index] < depth and skipped_count < _MAX_SKIPPED_ITEMS:
            if allowed[row]:
                successor_rows[count] = row
                weights[count] = 1 / (count - indptr[index] + 1)
                count += 1
            else:
                skipped_count += 1
            row = successor[row]
        indptr[index + 1] = count
    return indptr, successor_rows[:count], weights[:count]
