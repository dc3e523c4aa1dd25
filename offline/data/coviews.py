"""Co-view counts: the number of users who viewed both items of a pair within one domain.

The counts come from a pairs file, from the ratings, or from both.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, eye_array, hstack, vstack

from warmstart.offline.data.dataset import Dataset, Pairs

SEGMENT_LENGTH = 200  # longer histories in one domain are split into segments, to keep the cost linear
MIN_VIEWERS = 2
MAX_PAIRS = 2_000_000  # above this, the regression trains on a uniform sample
_COVIEWS_PER_BLOCK = 4_000_000  # bounds the size of one block of the sparse product


class CoviewFactors(NamedTuple):
    """Sparse factors of the co-view matrix: off its diagonal, `left @ right` holds the co-view counts.

    The product may be far larger than its factors.
    """

    left: csr_array  # (items, segments + items)
    right: csr_array


class Coviews(NamedTuple):
    pairs: Pairs  # distinct pairs with at least MIN_VIEWERS viewers; sampled if there are over MAX_PAIRS
    total: int  # number of such pairs before sampling


def count_coviews(dataset: Dataset, item_domains: np.ndarray, seed: int) -> Coviews:
    """Count the co-views of each item pair, and sample uniformly if there are over MAX_PAIRS pairs.

    `item_domains` holds the domain index of each item.
    """
    rng = np.random.default_rng(seed)
    pair_count = 0
    sample_rate = 1.0
    chunks: list[tuple[np.ndarray, ...]] = []
    for first_row, block in _multiply_in_blocks(*build_coview_factors(dataset, item_domains)):
        entries = block.tocoo()
        pair_indices = np.flatnonzero((entries.row + first_row < entries.col) & (entries.data >= MIN_VIEWERS))
        pair_count += len(pair_indices)
        sample_keys = rng.random(len(pair_indices), np.float32)
        pair_indices = pair_indices[sample_keys < sample_rate]
        sample_keys = sample_keys[sample_keys < sample_rate]
        chunks.append(
            (sample_keys, entries.row[pair_indices] + first_row, entries.col[pair_indices], entries.data[pair_indices])
        )
        if pair_count * sample_rate > MAX_PAIRS:
            sample_rate = 0.75 * MAX_PAIRS / pair_count
            chunks = [tuple(column[chunk[0] < sample_rate] for column in chunk) for chunk in chunks]
    _, items_a, items_b, counts = map(np.concatenate, zip(*chunks, strict=True))
    return Coviews(Pairs(items_a.astype(np.int32), items_b.astype(np.int32), counts.astype(np.float32)), pair_count)


def build_coview_factors(dataset: Dataset, item_domains: np.ndarray) -> CoviewFactors:
    """Return `left = [S.T, P]` and `right = [S; I]`, whose product is `S.T @ S + P`.

    S is the (segments, items) view matrix, and P the symmetric matrix of the pairs file's counts.
    """
    segments = _build_segment_matrix(dataset, item_domains)
    pair_counts = _build_pair_matrix(dataset.pairs, item_domains)
    identity = eye_array(len(item_domains), dtype=np.float32, format="csr")
    return CoviewFactors(
        hstack([segments.T.tocsr(), pair_counts], format="csr"), vstack([segments, identity], format="csr")
    )


def _multiply_in_blocks(left: csr_array, right: csr_array) -> Iterator[tuple[int, csr_array]]:
    """Yield `(first row index, block of rows)` of `left @ right`, about _COVIEWS_PER_BLOCK at a time."""
    cumulative_cost = np.cumsum(
        np.add.reduceat(np.append(np.diff(right.indptr)[left.indices], 0), left.indptr[:-1], dtype=np.int64)
    )
    block_starts = np.flatnonzero(np.diff(cumulative_cost // _COVIEWS_PER_BLOCK, prepend=-1)).tolist()
    for start, end in pairwise([*block_starts, len(cumulative_cost)]):
        yield start, left[start:end] @ right


def _build_pair_matrix(pairs: Pairs | None, item_domains: np.ndarray) -> csr_array:
    """Return the symmetric (items, items) count matrix of `pairs`, without self and cross-domain pairs."""
    shape = (len(item_domains), len(item_domains))
    if pairs is None:
        return csr_array(shape, dtype=np.float32)
    is_same_domain = (item_domains[pairs.a] == item_domains[pairs.b]) & (pairs.a != pairs.b)
    one_direction = csr_array((pairs.counts[is_same_domain], (pairs.a[is_same_domain], pairs.b[is_same_domain])), shape)
    return (one_direction + one_direction.T).tocsr()


def _build_segment_matrix(dataset: Dataset, item_domains: np.ndarray) -> csr_array:
    """Return a binary (segments, items) matrix. Every rating counts as a view.

    A segment is up to SEGMENT_LENGTH consecutive views by one user in one domain.
    """
    users = dataset.ratings.users
    items = dataset.ratings.items
    if dataset.pairs is not None and not dataset.add_coviews:
        users = users[:0]
        items = items[:0]
    group_keys = users.astype(np.int64) << 16 | item_domains[items]
    order = np.argsort(group_keys, kind="stable")
    group_starts = np.flatnonzero(np.diff(group_keys[order], prepend=-1))
    positions = np.arange(len(order)) - np.repeat(group_starts, np.diff(group_starts, append=len(order)))
    indptr = np.append(np.flatnonzero(positions % SEGMENT_LENGTH == 0), len(order))
    return csr_array((np.ones(len(order), np.float32), items[order], indptr), (len(indptr) - 1, len(item_domains)))
