"""The retrieval stage: follow the links from each history, and sum the evidence for each target item.

Only linked items are visited. In the hot loops, indices are unsigned to avoid numba's check for negative
indices, and counters are incremented by a boolean to avoid branch mispredictions.
"""

import threading
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numba import uint32, uint64

from warmstart.common.kernels import kernel
from warmstart.ranking.core.batches import Histories
from warmstart.ranking.core.neighbours import NO_NEIGHBOURS, STRENGTHS, Neighbours
from warmstart.ranking.core.prefetch import prefetch
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.users.history_weights import LONG_TERM, TERM_COUNT, HistoryWeights

EPSILON_EVIDENCE = np.float32(1e-30)  # marks a candidate without evidence
_SOURCE_COUNT = 7  # kernels always receive this many sources, so each is compiled once
_LINKS_PER_CACHE_LINE = 16
_NONE_OUTDATED = np.empty(0, bool)
_thread_state = threading.local()


class LinkSource(NamedTuple):
    """A neighbour table with the parameters for reading it."""

    table: Neighbours = NO_NEIGHBOURS
    term: int = LONG_TERM  # which history weights apply: LONG_TERM, SHORT_TERM or PRIOR_TERM
    weight: float = 1.0
    depth_fraction: float = 1.0  # the fraction of an entry's depth that is read
    outdated: np.ndarray = _NONE_OUTDATED  # bool by row, or empty: links from or to these items are skipped


class RetrievalQuery(NamedTuple):
    """The retrieval input for a batch of users."""

    indptr: np.ndarray  # these three arrays are those of `Histories`
    rows: np.ndarray
    hidden: np.ndarray
    history_weights: HistoryWeights
    direct_evidence: SparseRows  # per user: evidence that does not come from links

    @staticmethod
    def from_histories(
        histories: Histories, weights: HistoryWeights, direct_evidence: Iterable[SparseRows] = ()
    ) -> "RetrievalQuery":
        non_empty = [evidence for evidence in direct_evidence if len(evidence.keys)]
        combined = SparseRows.hstack(non_empty) if non_empty else SparseRows.empty(len(weights.warm), np.int32)
        return RetrievalQuery(histories.indptr, histories.rows, histories.hidden, weights, combined)


def pad_sources(sources: Iterable[LinkSource]) -> tuple[LinkSource, ...]:
    """Return `sources` padded with empty sources to _SOURCE_COUNT."""
    source_tuple = tuple(sources)
    return source_tuple + (LinkSource(),) * (_SOURCE_COUNT - len(source_tuple))


def get_scratch_sums(item_count: int) -> np.ndarray:
    """Return this thread's accumulator array, indexed by row. Every kernel must leave it zeroed."""
    if len(getattr(_thread_state, "sums", ())) <= item_count:
        _thread_state.sums = np.zeros(2 * item_count + 1, np.float32)
    return _thread_state.sums


def compute_evidence(
    query: RetrievalQuery, sources: Iterable[LinkSource], candidates: SparseRows, item_count: int
) -> np.ndarray:
    """Return float32 evidence per entry of `candidates`, which has a row per user. Hidden items are included."""
    return _compute_evidence(
        query, pad_sources(sources), candidates.indptr, candidates.keys, get_scratch_sums(item_count)
    )


def compute_evidence_by_entry(
    query: RetrievalQuery, source: LinkSource, rows: np.ndarray, item_count: int
) -> np.ndarray:
    """Return float32 (entries, rows): the evidence for `rows` from each entry of one history, via `source`."""
    entry_count = len(query.rows)
    per_entry_query = query._replace(
        indptr=np.arange(entry_count + 1), direct_evidence=SparseRows.empty(entry_count, np.int32)
    )
    tiled = np.tile(rows, entry_count)
    candidates = SparseRows(np.arange(entry_count + 1) * len(rows), tiled, np.ones(len(tiled), np.float32))
    evidence = compute_evidence(per_entry_query, [source], candidates, item_count).reshape(entry_count, len(rows))
    return evidence * ~np.isin(rows, query.rows[~query.hidden])


def retrieve_masked_rows(query: RetrievalQuery, sources: Iterable[LinkSource], row_mask: np.ndarray) -> SparseRows:
    """Return, per user, the rows marked in `row_mask` that have positive evidence, with that evidence."""
    return SparseRows(*_retrieve_masked_rows(query, pad_sources(sources), row_mask, get_scratch_sums(len(row_mask))))


def compute_total_evidence(query: RetrievalQuery, sources: Iterable[LinkSource], row_weights: np.ndarray) -> np.ndarray:
    """Return, per user, the sum over all rows of evidence times `row_weights`.

    Each table is read once, regardless of the number of users.
    """
    link_totals = np.zeros((TERM_COUNT, len(row_weights) + 1))  # by term and row; the last column is for unknown items
    for source in sources:
        _add_weighted_links(source, row_weights, link_totals[source.term])
    by_entry = (query.history_weights.weights * link_totals[:, query.rows]).sum(axis=0)
    user_count = len(query.indptr) - 1
    return np.bincount(np.repeat(np.arange(user_count), np.diff(query.indptr)), by_entry, user_count)


@kernel()
def get_candidate_bounds(query: RetrievalQuery, sources: tuple[LinkSource, ...]) -> np.ndarray:
    """Return, per user, an upper bound on the number of rows that `add_evidence` records."""
    bounds = np.diff(query.direct_evidence.indptr) + 1
    table_counts = np.zeros(TERM_COUNT, np.int64)
    for source in sources:
        table_counts[source.term] += len(source.table.entries) > 0
    for user in range(len(bounds)):
        for term in range(TERM_COUNT):
            for n in range(query.indptr[user], query.indptr[user + 1]):
                bounds[user] += table_counts[term] * query.history_weights.depths[term, n]
    return bounds


@kernel()
def add_evidence(
    query: RetrievalQuery, sources: tuple[LinkSource, ...], user: int, sums: np.ndarray, candidate_rows: np.ndarray
) -> np.uint64:
    """Add one user's evidence to `sums`, and return the number of rows recorded in `candidate_rows`.

    A row is recorded whenever its sum was zero before an addition.
    """
    history_start = query.indptr[user]
    history_end = query.indptr[user + 1]
    rows = query.rows
    candidate_count = uint64(0)
    weights = query.history_weights.weights
    depths = query.history_weights.depths
    _prefetch_links(query, sources, user + 1 if user else 0, user + 2)
    for source in sources:
        indptr = source.table.indptr
        entries = source.table.entries
        outdated = source.outdated
        term = source.term
        if not len(entries):
            continue
        for entry in range(history_start, history_end):
            row = rows[entry]
            if not depths[term, entry] or row >= len(indptr) - 1 or (len(outdated) and outdated[row]):
                continue
            weight = np.float32(source.weight * weights[term, entry])
            end = min(indptr[row + 1], indptr[row] + int(depths[term, entry] * source.depth_fraction))
            for index in range(uint64(indptr[row]), uint64(end)):
                target = uint32(entries[index] >> 8)
                if not (len(outdated) and outdated[target]):
                    previous_sum = sums[target]
                    candidate_rows[candidate_count] = target
                    sums[target] = previous_sum + weight * STRENGTHS[uint32(entries[index] & 255)]
                    candidate_count += uint64(previous_sum == 0)
    # Discard link evidence for the user's own items: the tables may have learned those links from this user.
    for entry in range(history_start, history_end):
        if not query.hidden[entry] and rows[entry] >= 0 and sums[rows[entry]] != 0:
            sums[rows[entry]] = EPSILON_EVIDENCE
    direct = query.direct_evidence
    for index in range(direct.indptr[user], direct.indptr[user + 1]):
        previous_sum = sums[direct.keys[index]]
        candidate_rows[candidate_count] = direct.keys[index]
        sums[direct.keys[index]] = previous_sum + direct.weights[index]
        candidate_count += uint64(previous_sum == 0)
    return candidate_count


@kernel(inline="always")
def _prefetch_links(query: RetrievalQuery, sources: tuple[LinkSource, ...], start_user: int, end_user: int) -> None:
    """Prefetch the links of users `start_user` to `end_user` (exclusive), and the next user's link offsets."""
    rows = query.rows
    depths = query.history_weights.depths
    user_count = len(query.indptr) - 1
    start = query.indptr[start_user]
    end = query.indptr[min(end_user, user_count)]
    next_end = query.indptr[min(end_user + 1, user_count)]
    for source in sources:
        indptr = source.table.indptr
        entries = source.table.entries
        term = source.term
        if not len(entries):
            continue
        for entry in range(end, next_end):
            prefetch(indptr, rows[entry])
        for entry in range(start, end):
            if depths[term, entry] and rows[entry] < len(indptr) - 1:
                stop = min(
                    indptr[rows[entry] + 1], indptr[rows[entry]] + int(depths[term, entry] * source.depth_fraction)
                )
                for link in range(indptr[rows[entry]] & -_LINKS_PER_CACHE_LINE, stop, _LINKS_PER_CACHE_LINE):
                    prefetch(entries, link)


@kernel()
def _compute_evidence(
    query: RetrievalQuery, sources: tuple[LinkSource, ...], indptr: np.ndarray, rows: np.ndarray, sums: np.ndarray
) -> np.ndarray:
    evidence = np.empty(len(rows), np.float32)
    bounds = get_candidate_bounds(query, sources)
    candidate_rows = np.zeros(bounds.max() if len(bounds) else 0, np.uint32)
    for user in range(len(bounds)):
        candidate_count = add_evidence(query, sources, user, sums, candidate_rows)
        for n in range(indptr[user], indptr[user + 1]):
            evidence[n] = sums[rows[n]]
        for index in range(candidate_count):
            sums[candidate_rows[index]] = 0
    return evidence


@kernel()
def _add_weighted_links(source: LinkSource, row_weights: np.ndarray, link_totals: np.ndarray) -> None:
    """Add to `link_totals[row]` the strength of each link from `row`, times its target's weight."""
    indptr = source.table.indptr
    entries = source.table.entries
    outdated = source.outdated
    has_weight = row_weights != 0
    for row in range(min(len(indptr) - 1, len(row_weights))):
        for link in range(uint64(indptr[row]), uint64(indptr[row + 1])):
            target = uint32(entries[link] >> 8)
            if has_weight[target] and not (len(outdated) and (outdated[row] or outdated[target])):
                link_totals[row] += source.weight * STRENGTHS[uint32(entries[link] & 255)] * row_weights[target]


@kernel()
def _retrieve_masked_rows(
    query: RetrievalQuery, sources: tuple[LinkSource, ...], row_mask: np.ndarray, sums: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    bounds = get_candidate_bounds(query, sources)
    size = 0
    candidate_rows = np.zeros(bounds.max() if len(bounds) else 0, np.uint32)
    indptr = np.zeros(len(bounds) + 1, np.int64)
    rows = np.empty(bounds.sum(), np.int32)
    evidence = np.empty(bounds.sum(), np.float32)
    for user in range(len(bounds)):
        for index in range(add_evidence(query, sources, user, sums, candidate_rows)):
            rows[size] = candidate_rows[index]
            evidence[size] = sums[candidate_rows[index]]
            sums[candidate_rows[index]] = 0
            size += row_mask[candidate_rows[index]] and evidence[size] > 0
        indptr[user + 1] = size
    return indptr, rows[:size], evidence[:size]
