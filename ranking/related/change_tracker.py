"""Finds the items whose lists may have changed between two snapshots, so that only those are ranked again."""

import numpy as np

from warmstart.common.kernels import kernel
from warmstart.ranking.cold_items.content_snapshot import ContentSnapshot
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.related.behaviour import MIN_QUALITY, BehaviourSignals, update_digests
from warmstart.ranking.related.related_ranker import SERIES_DEPTH
from warmstart.ranking.related.shortlists import Shortlist


class ChangeTracker:
    """Tracks the inputs of `RelatedRanker` other than the model and the shortlists."""

    def __init__(self) -> None:
        self._behaviour: BehaviourSignals | None = None
        self._live_fingerprints = self._fingerprints = np.zeros(0, np.uint64)  # by row; the second also covers series
        self._item_state = np.zeros((3, 0), np.float32)  # by row: listed, domain and quality

    def detect_stale_rows(
        self, content: ContentSnapshot, behaviour: BehaviourSignals, pooled: Shortlist | None
    ) -> np.ndarray:
        """Return bool by row: whether its lists may have changed since the previous call.

        `pooled` has each row's most similar items in the search pool, as of that call.
        """
        catalogue = content.catalogue
        size = content.catalogue.size
        item_state = np.array([catalogue.listed, catalogue.domain, behaviour.quality], np.float32)
        # Added rows are detected by their pools. The extra last element is read for the padding row -1.
        is_changed = np.zeros(size + 1, bool)
        previous_size = self._item_state.shape[1]
        is_changed[:previous_size] = (item_state[:, :previous_size] != self._item_state).any(axis=0)
        if not (self._behaviour and behaviour.has_same_signals(self._behaviour)):
            self._live_fingerprints = behaviour.compute_fingerprints(size)
        self._behaviour = behaviour
        fingerprints = np.pad(self._live_fingerprints, (0, size - len(self._live_fingerprints)))
        update_digests(*self._get_series_successors(content, behaviour), fingerprints)
        is_stale = fingerprints != np.pad(self._fingerprints, (0, size - len(self._fingerprints)))
        self._fingerprints = fingerprints
        self._item_state = item_state
        if not is_changed.any():
            return is_stale

        model = catalogue.model
        all_rows = np.arange(size, dtype=np.int32)
        for links in behaviour.get_live_tables():
            _mark_stale_rows(
                all_rows[: len(links.indptr) - 1],
                links.indptr,
                (links.entries >> 8).view(np.int32),
                is_changed,
                is_stale,
            )
        # A pair that only the stream supports has the same count in both directions.
        is_stale[behaviour.complements.count_users(np.flatnonzero(is_changed)).keys] = True
        if is_changed[: model.ids.size].any():
            similar = content.get_similar_items(content.streamed_rows)
            _mark_stale_rows(content.streamed_rows, similar.indptr, similar.keys, is_changed, is_stale)
            for table in (
                model.neighbours,
                model.successors,
                model.features.similar,
                behaviour.complements.trained.pair_users,
            ):
                _mark_stale_rows(all_rows[: len(table.indptr) - 1], table.indptr, table.keys, is_changed, is_stale)
        if pooled:
            is_stale[: len(pooled.rows)] |= is_changed[pooled.rows[:size]].any(axis=1)
        return is_stale

    @staticmethod
    def _get_series_successors(content: ContentSnapshot, behaviour: BehaviourSignals) -> tuple[np.ndarray, SparseRows]:
        rows = np.flatnonzero(content.series.successor >= 0).astype(np.int32)
        successors = content.series.get_successors(
            rows, SERIES_DEPTH, content.catalogue.listed & (behaviour.quality >= MIN_QUALITY)
        )
        return rows, successors._replace(weights=behaviour.quality[successors.keys])


@kernel()
def _mark_stale_rows(
    rows: np.ndarray, indptr: np.ndarray, keys: np.ndarray, is_changed: np.ndarray, is_stale: np.ndarray
) -> None:
    """Set `is_stale` for each of `rows` that has a key marked in `is_changed`."""
    for index, row in enumerate(rows):
        for entry in range(indptr[index], indptr[index + 1]):
            is_stale[row] |= is_changed[keys[entry]]
