"""Clustering of each domain's items by content, for `warmstart.ranking.features.ivf`."""

import numpy as np

from warmstart.ranking.core.sparse_rows import build_indptr
from warmstart.ranking.features import ivf
from warmstart.ranking.features.item_features import get_content_mask, select_features
from warmstart.ranking.features.matching import round_to_grid
from warmstart.ranking.features.similarity import ContentSimilarity
from warmstart.ranking.model.parts import ItemFeatures, IvfClusters

_CHUNK_SIZE = 16_384


def build_ivf(features: ItemFeatures, domain: np.ndarray, is_known: np.ndarray | bool = True) -> IvfClusters:
    """Cluster the items of each domain. Items without content or outside the mask `is_known` are left out."""
    similarity = ContentSimilarity(len(domain))
    content_rows = np.flatnonzero(get_content_mask(features) & is_known)
    chunks = np.array_split(content_rows, len(content_rows) // _CHUNK_SIZE + 1)
    sketches = np.vstack(
        [
            ivf.compute_sketch(similarity.encode_item(select_features(features, rows, similarity.required_features)))
            for rows in chunks
        ]
    )
    clusters = [
        cluster
        for domain_index in np.unique(domain[content_rows])
        for cluster in _bisect_into_clusters(sketches, np.flatnonzero(domain[content_rows] == domain_index))
    ]
    centres = np.array([sketches[cluster].mean(axis=0) for cluster in clusters]).reshape(
        len(clusters), sketches.shape[1]
    )
    return IvfClusters(
        centres=round_to_grid(centres / np.maximum(np.linalg.norm(centres, axis=1, keepdims=True), 1e-9)),
        domain=np.array([domain[content_rows[cluster[0]]] for cluster in clusters], np.int16),
        fields=np.count_nonzero(features.norms, axis=0) > 0,
        indptr=build_indptr([len(cluster) for cluster in clusters]),
        rows=content_rows[np.concatenate([content_rows[:0], *clusters])].astype(np.int32),
    )


def _bisect_into_clusters(sketches: np.ndarray, members: np.ndarray) -> list[np.ndarray]:
    """Split `members` recursively along the principal axis of their `sketches`, down to the cluster size."""
    cluster_count = -(-len(members) // ivf.MAX_CLUSTER_SIZE)
    if cluster_count == 1:
        return [members]
    sample = sketches[members[:: len(members) // 2000 + 1]]
    direction = np.linalg.eigh(np.cov(sample, rowvar=False))[1][:, -1].astype(np.float32)
    ordered = members[np.argsort(sketches[members] @ direction, kind="stable")]
    split_index = cluster_count // 2 * len(members) // cluster_count
    return _bisect_into_clusters(sketches, ordered[:split_index]) + _bisect_into_clusters(
        sketches, ordered[split_index:]
    )
