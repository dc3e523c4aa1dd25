"""Content links from trained items to the items that the stream added or changed."""

import numpy as np

from warmstart.ranking.cold_items.content_snapshot import ContentSnapshot
from warmstart.ranking.core.neighbours import MAX_ROWS, NO_NEIGHBOURS, Neighbours, pack_links
from warmstart.ranking.model.parts import BlendWeights

SIMILARITY_POWER = 2  # a link's strength is this power of the similarity, times a fitted weight


class StreamedNeighbours:
    """An immutable snapshot. Only the links of items that changed since `previous` are looked up and sorted."""

    def __init__(
        self, content: ContentSnapshot, blend: BlendWeights, previous: "StreamedNeighbours | None" = None
    ) -> None:
        catalogue = content.catalogue
        self._revision = np.where(content.is_streamed, catalogue.revision, 0)
        # Sorted by source row, then by descending strength, then by the hash of the target's id.
        self._keys: np.ndarray = previous._keys if previous else np.empty(0, np.uint64)
        # The target of each link.
        self._streamed_rows: np.ndarray = previous._streamed_rows if previous else np.empty(0, np.int32)
        self.links: Neighbours = previous.links if previous else NO_NEIGHBOURS
        previous_revision = previous._revision[: catalogue.size] if previous else np.empty(0, np.int64)
        is_changed = self._revision != np.pad(previous_revision, (0, catalogue.size - len(previous_revision)))
        if is_changed.any():
            self._replace_links(is_changed, content, blend)

    def _replace_links(self, is_changed: np.ndarray, content: ContentSnapshot, blend: BlendWeights) -> None:
        """Drop the links of the rows marked in `is_changed`, and insert their current links in sorted order."""
        rows = np.flatnonzero((is_changed & content.is_streamed)[:MAX_ROWS]).astype(np.int32)
        similar = content.get_similar_items(rows)
        targets = np.repeat(rows, similar.sizes)
        entries = pack_links(targets, similar.weights**SIMILARITY_POWER * blend.to_unrated)
        keys = similar.keys.astype(np.uint64) << 40 | (~entries & 255).astype(np.uint64) << 32
        keys |= content.catalogue.ids.hashes[targets] >> 32
        order = np.argsort(keys)
        is_retained = ~is_changed[self._streamed_rows]
        insert_indices = np.searchsorted(self._keys[is_retained], keys[order])
        self._keys = np.insert(self._keys[is_retained], insert_indices, keys[order])
        self._streamed_rows = np.insert(self._streamed_rows[is_retained], insert_indices, targets[order])
        counts = np.bincount((self._keys >> 40).astype(np.int64))
        self.links = Neighbours(
            np.append(0, np.cumsum(counts)), np.insert(self.links.entries[is_retained], insert_indices, entries[order])
        )
