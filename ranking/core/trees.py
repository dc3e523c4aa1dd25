"""Boosted regression trees, padded to a uniform depth so that a kernel traverses them without branching."""

from typing import NamedTuple

import numpy as np

from warmstart.common.kernels import kernel

_BLOCK_SIZE = 64  # rows that are traversed together


class Trees(NamedTuple):
    """Node 1 is the root. Node n leads to 2n if its feature is at most its threshold, and else to 2n + 1."""

    features: np.ndarray  # uint8 (trees, leaves); index 0 is unused
    thresholds: np.ndarray  # float32 (trees, leaves)
    values: np.ndarray  # float32 (trees, 2 * leaves): the mean output under each inner node, then the leaf outputs

    def predict(self, rows: np.ndarray) -> np.ndarray:
        """Return the summed output of all trees for `rows`, which is float32 (rows, features)."""
        return _predict(*self, np.ascontiguousarray(rows))

    def compute_contributions(self, rows: np.ndarray) -> np.ndarray:
        """Return (rows, features): how far the splits on each feature moved each prediction from the mean."""
        contributions = np.zeros(rows.shape)
        trees = np.arange(len(self.features))
        nodes = np.ones((len(rows), len(trees)), np.int64)
        row = np.arange(len(rows))[:, None]
        for _ in range(self.features.shape[1].bit_length() - 1):
            feature = self.features[trees, nodes]
            children = 2 * nodes + (rows[row, feature] > self.thresholds[trees, nodes])
            np.add.at(contributions, (row, feature), self.values[trees, children] - self.values[trees, nodes])
            nodes = children
        return contributions


@kernel()
def _predict(features: np.ndarray, thresholds: np.ndarray, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    sums = np.zeros(len(rows), np.float32)
    nodes = np.empty(_BLOCK_SIZE, np.uint32)
    for start in range(0, len(rows), _BLOCK_SIZE):
        block = rows[start : start + _BLOCK_SIZE]
        totals = sums[start : start + _BLOCK_SIZE]
        for tree in range(len(features)):
            for n in range(len(block)):
                nodes[n] = 1
            while nodes[0] < features.shape[1]:
                for n in range(len(block)):
                    node = nodes[n]
                    nodes[n] = 2 * node + (block[n, features[tree, node]] > thresholds[tree, node])
            for n in range(len(block)):
                totals[n] += values[tree, nodes[n]]
    return sums
