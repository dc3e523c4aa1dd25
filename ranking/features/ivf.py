"""An inverted file (IVF) index that finds the model's most similar items to any item.

Each domain's items are clustered by content. A query is compared only with the items of the nearest few
clusters, so the cost hardly grows with the catalogue.
"""

from functools import lru_cache

import numpy as np

from warmstart.ranking.core.sparse_rows import SparseRows, build_indptr
from warmstart.ranking.core.top_k import TopK
from warmstart.ranking.features.item_features import select_features
from warmstart.ranking.features.matching import HybridVectors, TargetIndex, round_to_grid
from warmstart.ranking.features.similarity import ContentSimilarity
from warmstart.ranking.model.parts import ItemFeatures, IvfClusters

MAX_CLUSTER_SIZE = 2048
SAME_DOMAIN_PROBES = 4  # clusters searched in the query item's domain
OTHER_DOMAIN_PROBES = 1  # clusters searched in each other domain
SAME_DOMAIN_NEIGHBOURS = 32  # results from the query item's domain
OTHER_DOMAIN_NEIGHBOURS = 8  # results from each other domain
_SKETCH_DIMENSIONS = 128
_QUERIES_PER_CHUNK = 4096


def compute_sketch(vectors: HybridVectors) -> np.ndarray:
    """Return short dense vectors whose dot products approximate the similarity, by signed hashing of terms."""
    terms = vectors.terms
    count = len(vectors.dense)
    signed = np.where(terms.keys & _SKETCH_DIMENSIONS, terms.weights, -terms.weights)
    sums = np.bincount(
        terms.row_indices * _SKETCH_DIMENSIONS + terms.keys % _SKETCH_DIMENSIONS, signed, count * _SKETCH_DIMENSIONS
    )
    return np.hstack([vectors.dense, round_to_grid(sums.reshape(count, _SKETCH_DIMENSIONS).astype(np.float32))])


class IvfIndex:
    def __init__(self, clusters: IvfClusters, model_features: ItemFeatures, hashes: np.ndarray) -> None:
        self._clusters = clusters
        self._hashes = hashes
        self._embedding_width = model_features.embedding.shape[1]
        # Ignore fields that no model item has: they would lower all of a streamed item's similarities.
        self._similarity = similarity = ContentSimilarity(len(hashes), clusters.fields)

        @lru_cache(maxsize=16)
        def get_cluster_index(cluster: int) -> TargetIndex:
            rows = clusters.rows[clusters.indptr[cluster] : clusters.indptr[cluster + 1]]
            return TargetIndex(
                rows, similarity.encode_item(select_features(model_features, rows, similarity.required_features))
            )

        self._get_cluster_index = get_cluster_index

    def find_similar(self, features: ItemFeatures, rows: np.ndarray, domains: np.ndarray) -> SparseRows:
        """Return the model's most similar rows, best first, for items with these `features`, `rows` and `domains`."""
        vectors = self._similarity.encode_query(
            features._replace(embedding=features.embedding[:, : self._embedding_width])
        )
        nonempty_queries = np.flatnonzero(vectors.dense.any(axis=1) | (vectors.terms.sizes > 0))
        empty = np.empty(0, np.int32)
        row_indices = [empty]
        neighbour_rows = [empty]
        weights = [np.empty(0, np.float32)]
        for domain in np.unique(self._clusters.domain):
            clusters = np.flatnonzero(self._clusters.domain == domain)
            is_same_domain = domains[nonempty_queries] == domain
            for query_indices, probe_count, size in (
                (nonempty_queries[is_same_domain], SAME_DOMAIN_PROBES, SAME_DOMAIN_NEIGHBOURS),
                (nonempty_queries[~is_same_domain], OTHER_DOMAIN_PROBES, OTHER_DOMAIN_NEIGHBOURS),
            ):
                if len(query_indices):
                    top_k = self._search_clusters(
                        vectors,
                        query_indices,
                        rows,
                        self._find_nearest_clusters(vectors, query_indices, clusters, probe_count),
                        size,
                    )
                    is_similar = top_k.scores > 0
                    row_indices.append(np.repeat(query_indices, is_similar.sum(axis=1)))
                    neighbour_rows.append(top_k.rows[is_similar])
                    weights.append(np.minimum(top_k.scores[is_similar], 1))
        query = np.concatenate(row_indices)
        row = np.concatenate(neighbour_rows)
        weight = np.concatenate(weights)
        # The bits of a positive float increase with its value, so one sort orders by query, then by weight.
        order = np.argsort((query.astype(np.int64) << 32) - weight.view(np.int32), kind="stable")
        return SparseRows(build_indptr(np.bincount(query, minlength=len(rows))), row[order], weight[order])

    def _find_nearest_clusters(
        self, vectors: HybridVectors, query_indices: np.ndarray, clusters: np.ndarray, probe_count: int
    ) -> np.ndarray:
        if len(clusters) <= probe_count:
            return np.tile(clusters, (len(query_indices), 1))
        centres = self._clusters.centres[clusters].T
        chunks = (
            compute_sketch(vectors.select(query_indices[start : start + _QUERIES_PER_CHUNK]))
            for start in range(0, len(query_indices), _QUERIES_PER_CHUNK)
        )
        return np.vstack([clusters[np.argsort(-(chunk @ centres), kind="stable")[:, :probe_count]] for chunk in chunks])

    def _search_clusters(
        self,
        vectors: HybridVectors,
        query_indices: np.ndarray,
        rows: np.ndarray,
        nearest_clusters: np.ndarray,
        size: int,
    ) -> TopK:
        top_k = TopK.empty(len(query_indices), size)
        order = np.argsort(nearest_clusters, axis=None, kind="stable")
        clusters, starts = np.unique(nearest_clusters.ravel()[order], return_index=True)
        for cluster, indices in zip(
            clusters.tolist(), np.split(order // nearest_clusters.shape[1], starts[1:]), strict=True
        ):
            cluster_top_k = top_k.select_queries(indices)
            self_pairs = (np.arange(len(indices)), rows[query_indices[indices]])
            self._get_cluster_index(cluster).update_top_k(
                vectors.select(query_indices[indices]), cluster_top_k, self._hashes, self_pairs
            )
            top_k.set_queries(indices, cluster_top_k)
        return top_k
