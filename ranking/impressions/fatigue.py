"""Impression fatigue: demotes an item that a user is shown repeatedly without interacting with it.

load   = sum over impressions since the last interaction of 2 ^ (-age / 3 days) / (1 + position / 20)
factor = 2 ^ (2 - load), clipped to [1/10,000, 1]
"""

import numpy as np

from warmstart.common.kernels import kernel
from warmstart.ranking.core.batches import Histories, ImpressionBatch
from warmstart.ranking.core.ids import IdTable
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.schemas.impressions import Impressions
from warmstart.schemas.times import DAY_MS

_HALF_LIFE_MS = 3 * DAY_MS
_HALF_WEIGHT_POSITION = 20
_LOAD_THRESHOLD = 2
_MIN_FACTOR = 1e-4


def with_fatigue(
    histories: Histories, user_hashes: np.ndarray, impressions: Impressions, ids: IdTable, now: int
) -> Histories:
    """Return `histories` with fatigue factors attached. Ages count up to `now` or the user's newest impression."""
    newest_times = impressions.times[impressions.indptr[impressions.user_indices]]
    decay_weights = 2 ** ((impressions.times - np.maximum(newest_times, now)) / _HALF_LIFE_MS)
    rows = ids.find_hashes(impressions.item_hashes)
    indptr, impression_rows, loads = _compute_loads(
        SparseRows(histories.indptr, histories.rows, histories.times),
        impressions.indptr,
        impressions.times,
        SparseRows(impressions.slot_indptr, rows, decay_weights),
        np.zeros(ids.size, np.int64),
        np.zeros(ids.size, np.int64),
    )
    factors = np.exp2(_LOAD_THRESHOLD - loads).clip(_MIN_FACTOR, 1).astype(np.float32)
    return histories._replace(impressions=ImpressionBatch(user_hashes, SparseRows(indptr, impression_rows, factors)))


@kernel()
def _compute_loads(
    interactions: SparseRows,
    indptr: np.ndarray,
    times: np.ndarray,
    slots: SparseRows,
    interaction_times: np.ndarray,
    entry_by_row: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the load of each user's shown rows as (indptr, rows, loads).

    The weights of `interactions` are times, and `slots` has one decay weight per impression.
    `interaction_times` and `entry_by_row` are zero-filled scratch arrays, indexed by row.
    """
    starts = np.zeros(len(indptr), np.int64)
    rows = np.empty_like(slots.keys)
    loads = np.zeros(len(slots.keys))
    count = 0
    for user in range(len(indptr) - 1):
        history = range(
            interactions.indptr[user], interactions.indptr[user + 1] if indptr[user + 1] > indptr[user] else 0
        )
        for index in history:
            if interactions.keys[index] >= 0:
                interaction_times[interactions.keys[index]] = interactions.weights[index]
        for index in range(indptr[user], indptr[user + 1]):
            for slot in range(slots.indptr[index], slots.indptr[index + 1]):
                row = slots.keys[slot]
                if row >= 0 and times[index] > interaction_times[row]:
                    if entry_by_row[row] <= starts[user]:  # entry numbers are 1-based
                        rows[count] = row
                        entry_by_row[row] = count + 1
                        count += 1
                    loads[entry_by_row[row] - 1] += slots.weights[index] / (
                        1 + (slot - slots.indptr[index]) / _HALF_WEIGHT_POSITION
                    )
        for index in history:
            if interactions.keys[index] >= 0:
                interaction_times[interactions.keys[index]] = 0
        starts[user + 1] = count
    return starts, rows[:count], loads[:count]
