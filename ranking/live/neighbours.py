"""Item-to-item tables from the stream: co-occurrence (`together`) and sequence (`following`).

    together(a, b)  = the sum over users with both items of 1 / (history length) ^ 0.4
    following(a, b) = the sum of 1 / (distance in baskets from a to b), or 0.3 of that if b came first

A basket is a user's entries of one time. Its items do not follow each other, and a step between two baskets
is divided by the geometric mean of their sizes.

No one user can make a strong link. A user with n > 30 entries counts 30 / n, and a link that m users support
is multiplied by m / (m + 1).

Each is divided by (a's ratings + 3) ^ 0.6 and (b's ratings + 3) ^ 0.3, like the trained tables. A pair
counts only if the later of its two entries is newer than the model's training data.
"""

from itertools import pairwise

import numpy as np

from warmstart.common.kernels import kernel
from warmstart.ranking.core.batches import Histories
from warmstart.ranking.core.neighbours import MAX_ROWS, NO_NEIGHBOURS, Neighbours, interleave_domains, quantise_strength
from warmstart.ranking.core.sparse_rows import build_indptr
from warmstart.ranking.core.tie_order import TieOrder
from warmstart.ranking.model.feedback import DISLIKE, LIKE, NO_FEEDBACK

MAX_PAIR_END_ENTRIES = 60_000  # only this many of the newest entries end a pair, which bounds the work
_COOCCURRENCE_WINDOW = 30
_SEQUENCE_WINDOW = 5  # in baskets
_BACKWARD_WEIGHT = 0.3
_FULL_WEIGHT_ENTRIES = 30
_PRIOR_USERS = 1
_USER_COUNT_SHIFT = 40  # a pair's sum holds its number of users above its weight
_PAIRS_PER_CHUNK = 1 << 15  # so that the intermediate arrays stay in the CPU cache
_MAX_NEIGHBOURS = 64  # per item and target domain
_FIXED_POINT_SCALE = 1024  # fixed-point sums are exact in any order
STRENGTH_SCALE = 8  # brings a typical best link to about 1


def build_live_neighbours(
    activity: Histories,
    feedback: np.ndarray,
    after_ms: int,
    ratings: np.ndarray,
    factors: np.ndarray,
    domain: np.ndarray,
    tie_order: TieOrder,
) -> tuple[Neighbours, Neighbours]:
    """Return the co-occurrence and sequence tables. `ratings`, `factors` and `domain` are indexed by row.

    Each row's links are sorted by strength times the target's factor, like scores, so that a short
    prefix contains the trending items.
    """
    entries = np.flatnonzero((feedback != NO_FEEDBACK) & (feedback != DISLIKE) & (activity.rows < MAX_ROWS))
    indptr = np.searchsorted(entries, activity.indptr)
    rows = activity.rows[entries]
    times = activity.times[entries]
    if len(times) > MAX_PAIR_END_ENTRIES:
        after_ms = max(after_ms, int(np.partition(times, -MAX_PAIR_END_ENTRIES)[-MAX_PAIR_END_ENTRIES]) - 1)
    if times.max(initial=after_ms) <= after_ms:
        return NO_NEIGHBOURS, NO_NEIGHBOURS
    half_likes = (feedback[entries] == LIKE) + np.int8(1)
    user_weights = _FIXED_POINT_SCALE * np.minimum(_FULL_WEIGHT_ENTRIES / np.diff(indptr).clip(1), 1)
    active_rows = np.flatnonzero(np.bincount(rows))
    scales = np.zeros((3, len(domain)), np.float32)
    degrees = ratings[active_rows] + np.float64(3)
    scales[:, active_rows] = (
        STRENGTH_SCALE / _FIXED_POINT_SCALE / 2 * degrees**-0.6,
        degrees**-0.3,
        np.sqrt(np.sqrt(factors[active_rows])),
    )
    pairs = (
        _collect_pairs(indptr, rows, times, half_likes, user_weights, after_ms, is_sequence, len(domain))
        for is_sequence in (False, True)
    )
    together, following = (_build_table(offsets, values, scales, domain, tie_order) for offsets, values in pairs)
    return together, following


def _build_table(
    indptr: np.ndarray, pairs: np.ndarray, scales: np.ndarray, domain: np.ndarray, tie_order: TieOrder
) -> Neighbours:
    """Sum the output of `_collect_pairs` and keep the best _MAX_NEIGHBOURS links per source and domain.

    `scales` is (3, rows): the source scale, the target scale, and the fourth root of the target's factor.
    """
    rows = tie_order.get_rows_by_rank()
    tie_ranks = tie_order.get_ranks_by_row()
    domain_count = int(domain.max()) + 1
    sums = np.zeros(len(rows), np.int64)
    chunk_bounds = np.unique([0, *np.searchsorted(indptr, range(0, len(pairs), _PAIRS_PER_CHUNK)), len(indptr) - 1])
    counts = []
    entries = []
    for start_row, end_row in pairwise(chunk_bounds):
        keys = _sum_pairs(indptr, pairs, start_row, end_row, scales, tie_ranks, sums)
        keys.sort()
        sources = (keys >> 40).view(np.int64)
        targets = rows[(keys >> 8 & 0xFFFFFF).view(np.int64)]
        order, rounds = interleave_domains(np.bincount(sources), domain[targets], domain_count)
        order = order[rounds[order] < _MAX_NEIGHBOURS]
        counts.append(np.bincount(sources[order], minlength=end_row - start_row))
        entries.append(targets[order].astype(np.uint32) << 8 | keys[order].astype(np.uint8))
    return Neighbours(build_indptr(np.concatenate(counts)), np.concatenate(entries))


@kernel()
def _collect_pairs(
    indptr: np.ndarray,
    rows: np.ndarray,
    times: np.ndarray,
    half_likes: np.ndarray,
    user_weights: np.ndarray,
    after_ms: int,
    is_sequence: bool,
    item_count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return all users' item pairs as CSR rows by source, each packed as target << 32 | weight.

    This is a two-pass counting sort, which reads the histories sequentially. `is_sequence` selects the
    weights of `following` instead of those of `together`.
    """
    ends = np.zeros(item_count + 1, np.int64)
    pairs = np.empty(0, np.int64)
    baskets = np.empty(np.diff(indptr).max(), np.int64)
    basket_scales = np.empty(len(baskets))
    for is_fill_pass in (False, True):
        for user in range(len(indptr) - 1):
            start = indptr[user]
            end = indptr[user + 1]
            if start == end or times[end - 1] <= after_ms:
                continue
            if is_sequence:
                _find_baskets(times[start:end], baskets, basket_scales)
            forward_weight = backward_weight = int(user_weights[user] * (end - start) ** -0.4)
            for later in range(end - 1, start, -1):
                if times[later] <= after_ms:
                    break
                for earlier in range(later - 1, max(later - _COOCCURRENCE_WINDOW, start) - 1, -1):
                    earlier_row = rows[earlier]
                    later_row = rows[later]
                    if is_sequence:
                        distance = baskets[later - start] - baskets[earlier - start]
                        if distance == 0:
                            continue
                        if distance > _SEQUENCE_WINDOW:
                            break
                        step_weight = basket_scales[earlier - start] * basket_scales[later - start] / distance
                        forward_weight = int(user_weights[user] * step_weight)
                        backward_weight = int(user_weights[user] * step_weight * _BACKWARD_WEIGHT)
                    for source, target, weight in (
                        (earlier_row, later_row, forward_weight),
                        (later_row, earlier_row, backward_weight),
                    ):
                        if is_fill_pass:
                            pair_half_likes = min(half_likes[earlier], half_likes[later])
                            pairs[ends[source + 1]] = np.int64(target) << 32 | weight * pair_half_likes
                        ends[source + 1] += 1
        if not is_fill_pass:
            pairs = np.empty(ends.sum(), np.int64)
            ends[1:] = np.cumsum(ends)[:-1]
    return ends, pairs


@kernel()
def _find_baskets(times: np.ndarray, baskets: np.ndarray, scales: np.ndarray) -> None:
    """Fill `baskets` with the basket number of each of one user's sorted `times`, and `scales` with 1 / sqrt(size)."""
    start = 0
    basket = 0
    for end in range(1, len(times) + 1):
        if end == len(times) or times[end] != times[start]:
            for entry in range(start, end):
                baskets[entry] = basket
                scales[entry] = 1 / np.sqrt(end - start)
            start = end
            basket += 1


@kernel()
def _sum_pairs(
    indptr: np.ndarray,
    pairs: np.ndarray,
    start_row: int,
    end_row: int,
    scales: np.ndarray,
    tie_ranks: np.ndarray,
    sums: np.ndarray,
) -> np.ndarray:
    """Return one sort key per distinct pair whose source is in [`start_row`, `end_row`).

    A key packs source - `start_row` (24 bits), inverted priority (8), the target's tie rank (24) and the
    strength (8). `sums` is a scratch array by row, which must be zero and is left zero.
    """
    source_scales = scales[0]
    target_scales = scales[1]
    factor_roots = scales[2]
    targets = np.empty(indptr[end_row] - indptr[start_row] + 1, np.int32)
    keys = np.empty(len(targets), np.int64)
    key_count = 0
    for source in range(start_row, end_row):
        target_count = 0
        for n in range(indptr[source], indptr[source + 1]):
            targets[target_count] = target = pairs[n] >> 32
            target_count += sums[target] == 0
            sums[target] += (pairs[n] & 0xFFFFFFFF) + (1 << _USER_COUNT_SHIFT)
        for n in range(target_count):
            target = targets[n]
            user_count = sums[target] >> _USER_COUNT_SHIFT
            weight = (sums[target] - (user_count << _USER_COUNT_SHIFT)) * user_count / (user_count + _PRIOR_USERS)
            strength = weight * source_scales[source] * target_scales[target]
            sums[target] = 0
            # The fourth root compresses the range to fit the quantisation levels.
            priority = quantise_strength(np.sqrt(np.sqrt(strength)) * factor_roots[target])
            keys[key_count] = (
                (source - start_row) << 40
                | (255 - priority) << 32
                | tie_ranks[target] << 8
                | quantise_strength(strength)
            )
            key_count += 1
    return keys[:key_count].view(np.uint64)
