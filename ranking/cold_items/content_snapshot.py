"""The features of every item in one catalogue snapshot."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from warmstart.ranking.cold_items.content_model import ContentModel
from warmstart.ranking.cold_items.target_index_cache import TargetIndexCache
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.features.encoder import EmbedFunction, SentenceEncoder, get_encoder_text, get_model_encoder
from warmstart.ranking.features.item_features import FeatureStore, get_content_mask
from warmstart.ranking.features.series import SeriesOrder
from warmstart.ranking.model.catalogue import Catalogue
from warmstart.schemas.events import Item

MAX_SEARCH_POOL_SIZE = 5000  # items per domain
_MIN_LISTED_SHARE = 2 / 3  # of a domain's trained items; below it, the listed ones join the search pool
_ITEMS_PER_CHUNK = 2048  # items whose features are computed at once


class ContentSnapshot:
    """Immutable item features. Recomputes only items changed since `previous`, a snapshot of the same model."""

    def __init__(
        self,
        catalogue: Catalogue,
        content_model: ContentModel,
        embed: EmbedFunction | None,
        previous: "ContentSnapshot | None",
    ) -> None:
        model = catalogue.model
        self.catalogue: Catalogue = catalogue
        self.content_model: ContentModel = content_model
        self._encoder: SentenceEncoder | None = get_model_encoder(model)
        self.is_streamed = catalogue.revision != 0
        """bool by row: whether the item's current record is streamed, and differs from the model's."""
        self.is_streamed[: model.ids.size] &= catalogue.revision[: model.ids.size] != model.items.revision
        self.streamed_rows = np.flatnonzero(self.is_streamed).astype(np.int32)
        self.store: FeatureStore = self._build_feature_store(embed or self._encoder, previous)
        self.series: SeriesOrder = SeriesOrder(catalogue, previous.series if previous else None)
        self.indexes: TargetIndexCache = TargetIndexCache(
            self.store, catalogue.revision, previous.indexes if previous else None
        )

    def _build_feature_store(self, embed: EmbedFunction | None, previous: "ContentSnapshot | None") -> FeatureStore:
        catalogue = self.catalogue
        is_unchanged = np.zeros(catalogue.size, bool)
        if previous:
            common_size = min(catalogue.size, previous.catalogue.size)
            is_unchanged[:common_size] = catalogue.revision[:common_size] == previous.catalogue.revision[:common_size]
        is_unchanged &= self.is_streamed
        store = previous.store if previous else FeatureStore.from_model_features(catalogue.model.features, 0)
        store = store.retain_streamed(is_unchanged)
        changed_rows = self.streamed_rows[~is_unchanged[self.streamed_rows]]
        for start in range(0, len(changed_rows), _ITEMS_PER_CHUNK):
            rows = changed_rows[start : start + _ITEMS_PER_CHUNK]
            items = [catalogue.get_streamed_item(row) for row in rows.tolist()]
            features = self.content_model.compute_features(
                items, self._embed_items(items, embed), rows, catalogue.domain[rows]
            )
            store = store.with_features(rows, features)
        return store

    def _embed_items(self, items: Sequence[Item], embed: EmbedFunction | None) -> np.ndarray:
        vectors = np.zeros((len(items), len(self.catalogue.model.sentence_axes.mean)), np.float16)
        if (
            self._encoder
            and embed
            and (indices_with_text := [index for index, item in enumerate(items) if get_encoder_text(item)])
        ):
            vectors[indices_with_text] = embed([items[index] for index in indices_with_text])
        return vectors

    def get_similar_items(self, rows: np.ndarray) -> SparseRows:
        """Return the model's items with the most similar content to each of `rows`."""
        return self.store.select(rows, ["similar"]).similar

    @cached_property
    def has_content(self) -> bool:
        """Whether any item may have content. If not, no search can find anything."""
        is_indexed = len(self.catalogue.model.ivf.rows) > 0
        return is_indexed or any(get_content_mask(block.features).any() for block in self.store.blocks)

    @cached_property
    def is_pooled(self) -> np.ndarray:
        """bool by row: a listed item that the model's content neighbours may miss.

        They lack every streamed item. In a domain with many unlisted items, those crowd out the listed ones.
        """
        catalogue = self.catalogue
        indexed_rows = catalogue.model.ivf.rows
        domain = catalogue.model.items.domain[indexed_rows]
        trained_counts = np.bincount(domain, minlength=len(catalogue.domains))
        listed_counts = np.bincount(domain, catalogue.listed[indexed_rows], len(trained_counts))
        is_depleted = listed_counts < _MIN_LISTED_SHARE * trained_counts
        return catalogue.listed & (self.is_streamed | is_depleted[catalogue.domain])

    @cached_property
    def _search_pools(self) -> list[np.ndarray]:
        catalogue = self.catalogue
        rows = np.flatnonzero(self.is_pooled).astype(np.int32)
        rows = rows[np.lexsort((catalogue.ids.hashes[rows], -catalogue.new_since[rows], ~self.is_streamed[rows]))]
        return [rows[catalogue.domain[rows] == domain] for domain in range(len(catalogue.domains))]

    def get_search_pool(self, domain: int, allowed: np.ndarray | None = None) -> np.ndarray:
        """Return the rows of `domain` that are searched exhaustively: see `is_pooled`. Streamed, then newest first."""
        rows = self._search_pools[domain]
        if allowed is not None and len(rows) > MAX_SEARCH_POOL_SIZE:
            rows = rows[allowed[rows]]
        return rows[:MAX_SEARCH_POOL_SIZE]
