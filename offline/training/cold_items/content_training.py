"""Training of the model parts that are derived from item content."""

from typing import NamedTuple

import numpy as np

from warmstart.offline.data.coviews import count_coviews
from warmstart.offline.data.dataset import Dataset, Pairs
from warmstart.offline.training.cold_items.regression import build_design_matrix, fit_regression
from warmstart.offline.training.content.embedding_axes import fit_embedding_axes
from warmstart.offline.training.content.ivf import build_ivf
from warmstart.offline.training.content.sentences import fit_sentence_axes, get_stored_vectors
from warmstart.offline.training.progress import Progress
from warmstart.ranking.cold_items.content_model import compute_base_features
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.features.embedding_projection import project_embeddings
from warmstart.ranking.features.item_features import concatenate_features, get_content_mask, select_features
from warmstart.ranking.features.ivf import IvfIndex
from warmstart.ranking.features.terms import Vocabulary, extract_terms, normalise_hierarchy
from warmstart.ranking.model.parts import (
    EmbeddingAxes,
    ItemFeatures,
    Items,
    IvfClusters,
    RegressionFit,
    SentenceAxes,
    SentenceCache,
    TextModel,
)

_CHUNK_SIZE = 65_536  # items
_EMBEDDINGS_PER_CHUNK = 4096


class ContentParts(NamedTuple):
    text: TextModel
    sentence_axes: SentenceAxes
    embedding_axes: EmbeddingAxes
    features: ItemFeatures
    ivf: IvfClusters
    regression: RegressionFit


def train_content(
    dataset: Dataset, items: Items, sentences: SentenceCache | None, seed: int, progress: Progress
) -> ContentParts:
    """Build the vocabulary, item features, IVF index, content neighbours and co-view regression."""
    text, axes, features = _extract_features(dataset, sentences, progress)
    embedding_axes = fit_embedding_axes(dataset.items, items.domain, progress)
    features = features._replace(embedding=_project_in_chunks(dataset, items.domain, embedding_axes))
    # Unavailable items include the variants that `merge_variants` has emptied.
    empty_rows = np.flatnonzero(~get_content_mask(features)).tolist()
    if empty_item_count := sum(dataset.items[row].available for row in empty_rows):
        progress.add_note(
            f"{empty_item_count:,} of {len(dataset.items):,} items have no text or labels, "
            "so nothing is like them in content."
        )
    ivf = build_ivf(features, items.domain)
    features = features._replace(similar=_find_content_neighbours(features, ivf, items, progress))
    terms = Vocabulary(text.keys, text.idf, len(dataset.items)).weight_by_idf(features.terms)
    regression = _train_regression(dataset, terms, items.domain, seed, progress)
    return ContentParts(text, axes, embedding_axes, features, ivf, regression)


def _split_into_chunks(item_count: int) -> list[np.ndarray]:
    return np.array_split(np.arange(item_count), item_count // _CHUNK_SIZE + 1)


def _extract_features(
    dataset: Dataset, sentences: SentenceCache | None, progress: Progress
) -> tuple[TextModel, SentenceAxes, ItemFeatures]:
    items = dataset.items
    hierarchy = normalise_hierarchy(dataset.hierarchy)
    with progress.track_step("Reading content"):
        term_counts = extract_terms(items, hierarchy)
        vocabulary = Vocabulary.from_terms(term_counts)
        axes = fit_sentence_axes(sentences)
        feature_chunks = []
        for rows in _split_into_chunks(len(items)):
            vectors = get_stored_vectors(sentences, [items[row] for row in rows.tolist()])
            feature_chunks.append(compute_base_features(term_counts.select_rows(rows), vectors, vocabulary, axes))
    return TextModel(vocabulary.keys, vocabulary.idf, hierarchy), axes, concatenate_features(feature_chunks)


def _project_in_chunks(dataset: Dataset, domain: np.ndarray, axes: EmbeddingAxes) -> np.ndarray:
    chunks = (
        slice(start, start + _EMBEDDINGS_PER_CHUNK) for start in range(0, max(len(domain), 1), _EMBEDDINGS_PER_CHUNK)
    )
    return np.vstack([project_embeddings(dataset.items[chunk], domain[chunk], axes) for chunk in chunks])


def _find_content_neighbours(
    features: ItemFeatures, ivf_clusters: IvfClusters, items: Items, progress: Progress
) -> SparseRows:
    """Return each item's most similar items by content, indexed by row."""
    ivf_index = IvfIndex(ivf_clusters, features, items.ids.hashes)
    domain = items.domain
    # Items of one cluster probe mostly the same clusters, so in this order each index is built only a few times.
    order = np.concatenate(
        [ivf_clusters.rows, np.setdiff1d(np.arange(len(domain)), ivf_clusters.rows, assume_unique=True)]
    )
    neighbour_chunks = []
    with progress.track_step("Comparing content", len(order)) as advance:
        for rows in (order[positions] for positions in _split_into_chunks(len(order))):
            neighbour_chunks.append(ivf_index.find_similar(select_features(features, rows), rows, domain[rows]))
            advance(len(rows))
    return SparseRows.vstack(neighbour_chunks).select_rows(np.argsort(order))


def _train_regression(
    dataset: Dataset, terms: SparseRows, domain: np.ndarray, seed: int, progress: Progress
) -> RegressionFit:
    with progress.track_step("Regressing co-views"):
        pairs = Pairs(np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0, np.float32))
        if len(terms.keys):  # without terms no regression is possible, and counting is expensive
            pairs = count_coviews(dataset, domain, seed).pairs
        regression, note = fit_regression(build_design_matrix(dataset.items, terms, pairs), pairs.counts)
    progress.add_note(note)
    return regression
