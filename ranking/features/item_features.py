"""Selection and concatenation of `ItemFeatures`, and the store that holds them by catalogue row."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from warmstart.ranking.core.sparse_rows import ALL_KEYS, SparseRows
from warmstart.ranking.model.parts import ItemFeatures

INT8_SCALE = 127


def quantise_unit_vectors(vectors: np.ndarray) -> np.ndarray:
    """Return `vectors` normalised to length INT8_SCALE and rounded to int8."""
    norms = np.sqrt(np.square(vectors, dtype=np.float64).sum(axis=1, keepdims=True))
    return np.rint(vectors * (INT8_SCALE / np.maximum(norms, 1e-12))).astype(np.int8)


def select_features(
    features: ItemFeatures, indices: np.ndarray, names: Iterable[str] | None = None, key_filter: np.ndarray = ALL_KEYS
) -> ItemFeatures:
    """Return the columns `names` (default: all) at `indices`. `key_filter` filters sparse columns' keys."""
    selected: dict[str, Any] = {}
    for name in features.get_columns() if names is None else names:
        column = getattr(features, name)
        selected[name] = (
            column.select_rows(indices, key_filter) if isinstance(column, SparseRows) else column.take(indices, axis=0)
        )
    return ItemFeatures(**selected)


def concatenate_features(batches: Sequence[ItemFeatures]) -> ItemFeatures:
    joined: dict[str, Any] = {}
    for name, first_column in batches[0].get_columns().items():
        columns = [getattr(features, name) for features in batches]
        if name == "embedding":
            width = max(column.shape[1] for column in columns)
            columns = [_pad_columns(column, width) for column in columns]
        joined[name] = SparseRows.vstack(columns) if isinstance(first_column, SparseRows) else np.concatenate(columns)
    return ItemFeatures(**joined)


def _pad_columns(matrix: np.ndarray, width: int) -> np.ndarray:
    return matrix if matrix.shape[1] == width else np.pad(matrix, ((0, 0), (0, width - matrix.shape[1])))


def get_content_mask(features: ItemFeatures) -> np.ndarray:
    """Return whether each item has any text, label or embedding."""
    return np.any([column.any(axis=1) for column in (features.norms, features.sentence, features.embedding)], axis=0)


class _Block(NamedTuple):
    rows: np.ndarray
    features: ItemFeatures


class FeatureStore(NamedTuple):
    """The features of every catalogue row. Immutable: snapshots share the model's arrays and most of the blocks."""

    model_features: ItemFeatures
    blocks: tuple[_Block, ...]  # streamed items; each block is at most half the size of the previous one
    block_index: np.ndarray  # int8 by row; -1 for the model's features
    index_in_block: np.ndarray  # int32 by row

    @staticmethod
    def from_model_features(model_features: ItemFeatures, size: int) -> "FeatureStore":
        return FeatureStore(model_features, (), np.full(size, -1, np.int8), np.arange(size, dtype=np.int32))

    def select(
        self, rows: np.ndarray, names: Iterable[str] | None = None, key_filter: np.ndarray = ALL_KEYS
    ) -> ItemFeatures:
        """Return the columns `names` (default: all) for the catalogue `rows`."""
        block_index = self.block_index[rows]
        index_in_block = self.index_in_block[rows]
        if not self.blocks or block_index.max(initial=-1) < 0:
            return select_features(self.model_features, index_in_block, names, key_filter)
        sources = [self.model_features, *(features for _, features in self.blocks)]
        groups = [
            (source, np.flatnonzero(block_index == source_index)) for source_index, source in enumerate(sources, -1)
        ]
        batches = [
            select_features(source, index_in_block[group], names, key_filter) for source, group in groups if len(group)
        ]
        if len(batches) == 1:
            return batches[0]
        return select_features(
            concatenate_features(batches), np.argsort(np.concatenate([group for _, group in groups]))
        )

    def retain_streamed(self, is_retained: np.ndarray) -> "FeatureStore":
        """Return a store of `len(is_retained)` rows in which only the marked rows keep their streamed features.

        Once most stored features are outdated, the rest are copied so that the old blocks can be freed.
        """
        block_index = np.full(len(is_retained), -1, np.int8)
        index_in_block = np.arange(len(is_retained), dtype=np.int32)
        rows = np.flatnonzero(is_retained)
        if 2 * len(rows) < sum(len(block.rows) for block in self.blocks):
            compacted = FeatureStore(self.model_features, (), block_index, index_in_block)
            columns = self.blocks[0].features.get_columns()
            return compacted.with_features(rows, self.select(rows, columns)) if len(rows) else compacted
        block_index[rows] = self.block_index[rows]
        index_in_block[rows] = self.index_in_block[rows]
        return FeatureStore(self.model_features, self.blocks, block_index, index_in_block)

    def with_features(self, rows: np.ndarray, features: ItemFeatures) -> "FeatureStore":
        """Return a store in which `rows` have `features`."""
        blocks = list(self.blocks)
        block_index = self.block_index.copy()
        index_in_block = self.index_in_block.copy()
        # Merging blocks of similar size bounds their number, amortises copying, and drops outdated features.
        while blocks:
            live_indices = np.flatnonzero(self._get_live_mask(len(blocks) - 1))
            if len(live_indices) > 2 * len(rows) and 2 * len(live_indices) > len(blocks[-1].rows):
                break
            last_block = blocks.pop()
            rows = np.concatenate([last_block.rows[live_indices], rows])
            features = concatenate_features([select_features(last_block.features, live_indices), features])
        block_index[rows] = len(blocks)
        index_in_block[rows] = np.arange(len(rows))
        return FeatureStore(self.model_features, (*blocks, _Block(rows, features)), block_index, index_in_block)

    def _get_live_mask(self, block_index: int) -> np.ndarray:
        """Return which entries of a block are still the current features of their rows."""
        rows = self.blocks[block_index].rows
        return (rows < len(self.block_index)) & (self.block_index.take(rows, mode="clip") == block_index)
