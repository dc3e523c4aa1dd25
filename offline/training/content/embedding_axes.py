"""Fits the projection of items' own embeddings: see `warmstart.ranking.features.embedding_projection`."""

from collections.abc import Sequence

import numpy as np

from warmstart.offline.training.progress import Progress
from warmstart.ranking.features.embedding_projection import MAX_DIMENSIONS, decode_unit_vectors, get_embedding_lengths
from warmstart.ranking.model.parts import EmbeddingAxes
from warmstart.schemas.events import Item

_MAX_SAMPLE_SIZE = 10_000  # vectors per domain
_PRIOR_VECTORS = 20  # shrinks a mean toward zero, since that of a small sample is unreliable
_DIRECTION_SCALE = 4096


def fit_embedding_axes(items: Sequence[Item], domain: np.ndarray, progress: Progress) -> EmbeddingAxes:
    """Return each domain's most common length, its mean, and the principal directions of that length."""
    item_lengths = get_embedding_lengths(items)
    if not item_lengths.any():
        return EmbeddingAxes()
    lengths = np.zeros(domain.max() + 1, np.int32)
    means = np.zeros((len(lengths), item_lengths.max()), np.float32)
    scatter_by_length: dict[int, np.ndarray] = {}
    for domain_index in np.unique(domain[item_lengths > 0]).tolist():
        rows = np.flatnonzero((domain == domain_index) & (item_lengths > 0))
        length = lengths[domain_index] = int(np.bincount(item_lengths[rows]).argmax())
        _report_coverage(items, rows, item_lengths[rows] == length, length, progress)
        rows = rows[item_lengths[rows] == length]
        sample = decode_unit_vectors(items, rows[:: len(rows) // _MAX_SAMPLE_SIZE + 1])
        means[domain_index, :length] = sample.sum(axis=0) / (len(sample) + _PRIOR_VECTORS)
        sample -= means[domain_index, :length]
        scatter_by_length[length] = scatter_by_length.get(length, 0) + sample.T @ sample
    total_width = sum(min(length, MAX_DIMENSIONS) for length in scatter_by_length)
    directions = np.zeros((*means.shape, total_width), np.int16)
    start = 0
    for length, scatter in scatter_by_length.items():
        principal = np.linalg.eigh(scatter)[1][:, ::-1][:, :MAX_DIMENSIONS]
        end = start + principal.shape[1]
        directions[lengths == length, :length, start:end] = np.rint(principal * _DIRECTION_SCALE)
        start = end
    return EmbeddingAxes(lengths, means, directions)


def _report_coverage(
    items: Sequence[Item], rows: np.ndarray, is_used: np.ndarray, length: int, progress: Progress
) -> None:
    note = f"{items[rows[0]].domain}: embeddings of {length:,} values for {is_used.sum():,} items"
    if len(ignored_rows := rows[~is_used]):
        note += f"; ignored {len(ignored_rows):,} of another length, such as that of {items[ignored_rows[0]].item_id!r}"
    progress.add_note(f"{note}.")
