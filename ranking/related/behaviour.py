"""Item-pair evidence from user behaviour: the model's and the stream's neighbour tables, on one scale."""

from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from warmstart.common.kernels import kernel
from warmstart.ranking.core.neighbours import Neighbours
from warmstart.ranking.core.sparse_rows import SparseRows, build_indptr
from warmstart.ranking.live.neighbours import STRENGTH_SCALE
from warmstart.ranking.live.signals import LiveSignals
from warmstart.ranking.model.model import Model
from warmstart.ranking.objective.complements import Complements

if TYPE_CHECKING:
    from warmstart.ranking.ranker import Ranker

MIN_QUALITY = 1 / 16  # an item of lower quality is only used to pad a short list
_QUALITY_STEPS_PER_OCTAVE = 2  # with finer steps, every rating of a disliked item would reorder lists
# Both kinds of table divide by a power of (the source's ratings + 3), which is undone here.
_COUNT_SMOOTHING = 3
_SOURCE_POWER = 0.6
_TARGET_POWER = 0.3
_LIVE_USER_WEIGHT = 0.5  # relative to a user in the model: the stream's table down-weights heavy users less
_PRIOR_WEIGHT = 1.0  # about four users, so that a new item's first user does not outweigh its content
_ROWS_PER_CHUNK = 2048
_MIN_FORWARD_RATIO = 0.6  # forward / reverse weight; users who only went in reverse give 0.3 to 0.5


class CooccurrenceNeighbours(NamedTuple):
    """The neighbours of some query items. `live` is indexed by query; `trained` is the model's table, by row."""

    trained: SparseRows
    divisors: np.ndarray  # float32 by query: divides its trained weights, so that its best neighbour has about 1
    live: SparseRows


class BehaviourSignals:
    """An immutable view of one model and one state of the live signals."""

    def __init__(self, model: Model, live: LiveSignals, complements: Complements) -> None:
        self.complements = complements
        self._model = model
        self._live = live

    @cached_property
    def quality(self) -> np.ndarray:
        """float32 by row: 1, or less for a badly rated item, rounded up to half octaves."""
        quality = self._live.quality.copy()
        low_quality_rows = np.flatnonzero(quality < 1)
        quality[low_quality_rows] = 2 ** (
            np.ceil(np.log2(quality[low_quality_rows], dtype=np.float64) * _QUALITY_STEPS_PER_OCTAVE)
            / _QUALITY_STEPS_PER_OCTAVE
        )
        return quality

    def get_cooccurrences(self, rows: np.ndarray) -> CooccurrenceNeighbours:
        """Return the neighbours of `rows`, scaled so that a user weighs about the same in the model and the stream."""
        trained = self._model.neighbours
        live = self._live.together.select_rows(rows)
        divisors = _get_first_weights(trained, rows)
        if len(live.keys):
            rating_counts = self._get_smoothed_trained_counts(rows)
            scales = (
                _LIVE_USER_WEIGHT
                * self._get_smoothed_live_counts(rows) ** _SOURCE_POWER
                / STRENGTH_SCALE
                / rating_counts
            )
            priors = _PRIOR_WEIGHT / rating_counts * (divisors == 0)
            max_live_weights = _get_first_weights(live, np.arange(len(rows))) * scales + priors
            divisors = np.where(live.sizes > 0, np.maximum(divisors, max_live_weights), divisors).astype(np.float32)
            live = _scale_rows(live, scales / np.maximum(divisors, 1e-30))
        return CooccurrenceNeighbours(trained, divisors, live)

    def get_successors(self, rows: np.ndarray) -> list[SparseRows]:
        """Return [trained, live] tables of the items that users interacted with after `rows`, weighted in users."""
        trained = SparseRows(*_select_forward_links(self._model.successors, rows, self._model.popularity.ratings))
        return [
            _scale_rows(trained, self._get_smoothed_trained_counts(rows) ** _SOURCE_POWER),
            self._get_live_successors(rows),
        ]

    def compute_fingerprints(self, size: int) -> np.ndarray:
        """Return uint64 by row: a hash of its live neighbours and complements, comparable within one model."""
        fingerprints = np.zeros(size, np.uint64)
        linked_rows = np.flatnonzero(np.diff(self._live.together.indptr)).astype(np.int32)
        for rows in np.array_split(linked_rows, len(linked_rows) // _ROWS_PER_CHUNK + 1):
            cooccurrences = self.get_cooccurrences(rows)
            fingerprints[rows] = cooccurrences.divisors.view(np.uint32)
            update_digests(rows, cooccurrences.live, fingerprints)
        rows = np.flatnonzero(np.diff(self._live.following.indptr)).astype(np.int32)
        update_digests(rows, self._get_live_successors(rows), fingerprints)
        basket_rows = self.complements.get_live_affected_rows()
        for rows in np.array_split(basket_rows, len(basket_rows) // _ROWS_PER_CHUNK + 1):
            update_digests(rows, self.complements.get_links(rows), fingerprints)
        return fingerprints

    def has_same_signals(self, other: "BehaviourSignals") -> bool:
        """Return whether `other` has the same live signals, so that only the catalogue can differ."""
        return self._live.counts is other._live.counts

    def get_live_tables(self) -> list[Neighbours]:
        return [self._live.together, self._live.following]

    def _get_live_successors(self, rows: np.ndarray) -> SparseRows:
        table = self._live.following
        # Unpack only `rows` and their successors.
        required_rows = np.flatnonzero(np.bincount(np.append(rows, table.select_rows(rows).keys)))
        unpacked = table.select_rows(required_rows)
        sizes = np.zeros(required_rows.max(initial=-1) + 1, np.int64)
        sizes[required_rows] = unpacked.sizes
        successors = SparseRows(
            *_select_forward_links(unpacked._replace(indptr=build_indptr(sizes)), rows, self._live.counts.ratings)
        )
        return _scale_rows(successors, self._get_smoothed_live_counts(rows) ** _SOURCE_POWER / STRENGTH_SCALE)

    def _get_smoothed_live_counts(self, rows: np.ndarray) -> np.ndarray:
        return self._live.counts.ratings.take(rows, mode="clip").astype(np.float64) + _COUNT_SMOOTHING

    def _get_smoothed_trained_counts(self, rows: np.ndarray) -> np.ndarray:
        counts = self._model.popularity
        is_trained = rows < self._model.ids.size
        smoothed_counts = np.full(len(rows), float(_COUNT_SMOOTHING))
        smoothed_counts[is_trained] += np.maximum(counts.ratings[rows[is_trained]], counts.likes[rows[is_trained]])
        return smoothed_counts


def get_behaviour_signals(ranker: "Ranker") -> BehaviourSignals:
    return BehaviourSignals(ranker.catalogue.model, ranker.live, ranker.objective.complements)


def _get_first_weights(table: SparseRows, rows: np.ndarray) -> np.ndarray:
    """Return the first weight of each of `rows` in `table`, or 0 for an empty row."""
    starts = table.indptr.take(rows, mode="clip")
    ends = table.indptr.take(rows + 1, mode="clip")
    weights = np.zeros(len(rows), np.float32)
    weights[ends > starts] = table.weights[starts[ends > starts]]
    return weights


def _scale_rows(table: SparseRows, factors: np.ndarray) -> SparseRows:
    return table._replace(weights=table.weights * np.repeat(factors.astype(np.float32), table.sizes))


@kernel()
def _select_forward_links(
    table: SparseRows, rows: np.ndarray, rating_counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `rows` of `table` as (indptr, keys, weights), without links that users mostly follow in reverse.

    `rating_counts` is indexed by row, and is used to put both directions on one scale.
    """
    starts, keys, weights = table
    capacity = 0
    count = 0
    table_size = len(starts) - 1
    for row in rows:
        capacity += starts[row + 1] - starts[row] if row < table_size else 0
    indptr = np.zeros(len(rows) + 1, np.int64)
    successor_rows = np.empty(capacity, np.int32)
    successor_weights = np.empty(capacity, np.float32)
    for index, row in enumerate(rows):
        for entry in range(starts[min(row, table_size)], starts[min(row + 1, table_size)]):
            successor = keys[entry]
            reverse_weight = 0.0
            for reverse_entry in range(starts[successor], starts[successor + 1]):
                if keys[reverse_entry] == row:
                    count_ratio = (np.float64(rating_counts[successor]) + _COUNT_SMOOTHING) / (
                        np.float64(rating_counts[row]) + _COUNT_SMOOTHING
                    )
                    reverse_weight = weights[reverse_entry] * count_ratio ** (_SOURCE_POWER - _TARGET_POWER)
                    break
            if weights[entry] >= _MIN_FORWARD_RATIO * reverse_weight:
                successor_rows[count] = successor
                successor_weights[count] = weights[entry]
                count += 1
        indptr[index + 1] = count
    return indptr, successor_rows[:count], successor_weights[:count]


@kernel()
def update_digests(rows: np.ndarray, table: SparseRows, digests: np.ndarray) -> None:
    """Mix the nth row of `table` into `digests[rows[n]]`."""
    indptr, keys, weights = table
    bits = weights.view(np.uint32)
    for index, row in enumerate(rows):
        for entry in range(indptr[index], indptr[index + 1]):
            mixed = (digests[row] ^ (np.uint64(keys[entry]) << np.uint64(32) | bits[entry])) * np.uint64(
                0x9E3779B97F4A7C15
            )
            digests[row] = mixed ^ (mixed >> np.uint64(29))
        digests[row] += np.uint64(1)
