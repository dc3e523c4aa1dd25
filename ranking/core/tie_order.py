"""Tie-breaking between items with equal scores, which must be identical on every worker."""

from typing import NamedTuple

import numpy as np


class TieOrder(NamedTuple):
    """Trained items rank by row. Streamed items, whose rows depend on arrival order, follow by id hash."""

    trained_count: int
    streamed_rows: np.ndarray  # int32: the streamed rows in tie order
    streamed_ranks: np.ndarray  # int32: the tie rank of each streamed row, indexed by row - `trained_count`

    @staticmethod
    def from_hashes(hashes: np.ndarray, trained_count: int) -> "TieOrder":
        order = np.argsort(hashes[trained_count:]).astype(np.int32)
        return TieOrder(trained_count, order + trained_count, np.argsort(order).astype(np.int32) + trained_count)

    def get_rows_by_rank(self) -> np.ndarray:
        return np.append(np.arange(self.trained_count, dtype=np.int32), self.streamed_rows)

    def get_ranks_by_row(self) -> np.ndarray:
        return np.append(np.arange(self.trained_count, dtype=np.int32), self.streamed_ranks)

    def sort_rows(self, scores: np.ndarray) -> np.ndarray:
        """Return all rows by descending float32 score. `scores` must be non-negative: they are sorted by their bits."""
        keys = (~scores.view(np.int32)).astype(np.int64) << 32 | self.get_ranks_by_row()
        keys.sort()
        return self.get_rows_by_rank()[keys & 0xFFFFFFFF]
