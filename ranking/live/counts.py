"""Per-item counts of users who liked, rated and disliked it, in total and with time decay.

A user counts once per item.
"""

import numpy as np

from warmstart.common.kernels import kernel
from warmstart.ranking.core.batches import Histories
from warmstart.ranking.model.feedback import DISLIKE, LIKE, NO_FEEDBACK
from warmstart.ranking.model.parts import HALF_LIVES_MS, Popularity
from warmstart.schemas.times import NEVER

_VIEW_APPROVAL_WEIGHT = 0.1  # a view is weaker evidence of approval than a rating

# Decay weights are integers, so their sums do not depend on the order of users.
_FIXED_POINT_SCALE = 1 << 30
_STEPS_PER_HALF_LIFE = 64
_DECAY_TABLE = np.rint(
    _FIXED_POINT_SCALE * 2 ** -(np.arange(31 * _STEPS_PER_HALF_LIFE + 1) / _STEPS_PER_HALF_LIFE)
).astype(np.int64)


def count_feedback(
    histories: Histories, feedback: np.ndarray, item_count: int, after_ms: int, now_ms: int
) -> Popularity:
    """Count the entries later than `after_ms`, with decay as of `now_ms`.

    An entry whose first interaction was at or before `after_ms` adds only to the decayed counts.
    """
    totals, recent, first_times = _count_feedback(
        histories.rows,
        histories.ratings,
        histories.times,
        histories.first_times,
        feedback,
        item_count,
        after_ms,
        now_ms,
    )
    return Popularity._make([*totals, recent, first_times, now_ms])


def add_trained_counts(live: Popularity, trained: Popularity, elapsed_ms: int) -> Popularity:
    """Add the model's `trained` counts, which are `elapsed_ms` older, to `live` in place and return it."""
    trained_count = len(trained.likes)
    for total, trained_part in zip(live[:4], trained[:4], strict=True):
        total[:trained_count] += trained_part
    decay_factors = (2 ** (-elapsed_ms / np.array(HALF_LIVES_MS))).astype(np.float32)
    for total, trained_part, decay in zip(live.recent, trained.recent, decay_factors, strict=True):
        total[: len(trained_part)] += trained_part * decay
    np.minimum(live.first_times[:trained_count], trained.first_times, out=live.first_times[:trained_count])
    return live


def drop_recent_counts(counts: Popularity) -> Popularity:
    return counts._replace(recent=np.zeros((len(HALF_LIVES_MS), 0), np.float32))


@kernel()
def _count_feedback(
    rows: np.ndarray,
    ratings: np.ndarray,
    times: np.ndarray,
    first_times: np.ndarray,
    feedback: np.ndarray,
    item_count: int,
    after_ms: int,
    now_ms: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return (likes, ratings, dislikes, approvals), the decayed likes, and the first event times, all by row.

    Accumulators are allocated only for items with events; slot 0 serves all the others.
    """
    earliest = np.full(item_count, NEVER, np.int64)
    slots = np.zeros(item_count, np.int32)
    slot_count = 0
    for entry in range(len(rows)):
        if feedback[entry] != NO_FEEDBACK and times[entry] > after_ms and not slots[rows[entry]]:
            slot_count += 1
            slots[rows[entry]] = slot_count
    sums = np.zeros((slot_count + 1, 4), np.int32)
    decayed = np.zeros((slot_count + 1, len(HALF_LIVES_MS)), np.int64)
    for entry in range(len(rows)):
        row = rows[entry]
        label = feedback[entry]
        if label == NO_FEEDBACK or times[entry] <= after_ms:
            continue
        earliest[row] = min(earliest[row], times[entry])
        slot = slots[row]
        if first_times[entry] > after_ms:
            sums[slot, 0] += label == LIKE
            sums[slot, 1] += 1
            sums[slot, 2] += label == DISLIKE
            sums[slot, 3] += np.isnan(ratings[entry])
        half_likes = 0 if label == DISLIKE else 2 if label == LIKE else 1  # a lukewarm rating still shows interest
        age = max(now_ms - times[entry], 0) * _STEPS_PER_HALF_LIFE
        for half_life_index in range(len(HALF_LIVES_MS)):
            decayed[slot, half_life_index] += (
                half_likes * _DECAY_TABLE[min(int(age / HALF_LIVES_MS[half_life_index]), len(_DECAY_TABLE) - 1)]
            )
    totals = np.empty((4, item_count), np.float32)
    recent = np.empty((len(HALF_LIVES_MS), item_count), np.float32)
    for row, slot in enumerate(slots):
        for column in range(4):
            totals[column, row] = sums[slot, column]
        totals[3, row] = totals[1, row] - totals[2, row] - np.float32(1 - _VIEW_APPROVAL_WEIGHT) * totals[3, row]
        for half_life_index in range(len(HALF_LIVES_MS)):
            recent[half_life_index, row] = decayed[slot, half_life_index] / (2 * _FIXED_POINT_SCALE)
    return totals, recent, earliest
