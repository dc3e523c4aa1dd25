"""Caches the `TargetIndex` of each item pool across snapshots while its items are unchanged."""

from typing import NamedTuple

import numpy as np

from warmstart.ranking.features.item_features import FeatureStore
from warmstart.ranking.features.matching import ItemEncoder, TargetIndex

PoolKey = tuple[int, str]  # (domain, pool name)


class _CacheEntry(NamedTuple):
    revisions: np.ndarray
    targets: TargetIndex


class TargetIndexCache:
    def __init__(self, store: FeatureStore, revision: np.ndarray, previous: "TargetIndexCache | None") -> None:
        self._store = store
        self._revision = revision
        self._entries: dict[tuple[ItemEncoder, PoolKey], _CacheEntry] = dict(previous._entries if previous else {})

    def get_index(self, encoder: ItemEncoder, rows: np.ndarray, pool_key: PoolKey | None = None) -> TargetIndex:
        """Return an index of `rows`. With `pool_key`, it is cached until the rows or their revisions change."""
        revisions = self._revision[rows]
        cached = self._entries.get((encoder, pool_key)) if pool_key else None
        if cached and np.array_equal(cached.revisions, revisions) and np.array_equal(cached.targets.rows, rows):
            return cached.targets
        targets = TargetIndex(rows, encoder.encode_item(self._store.select(rows, encoder.required_features)))
        if pool_key:
            self._entries[encoder, pool_key] = _CacheEntry(revisions, targets)
        return targets
