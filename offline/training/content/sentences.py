"""Sentence vectors of the training items, and the PCA projection that reduces their dimension."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from warmstart.offline.training.content.encoder_files import choose_encoder, fetch_encoder
from warmstart.offline.training.progress import Progress
from warmstart.ranking.core.ids import IdTable
from warmstart.ranking.features.encoder import SentenceEncoder, get_encoder_text
from warmstart.ranking.features.terms import find_sorted
from warmstart.ranking.model.model import Model
from warmstart.ranking.model.parts import EncoderFiles, SentenceAxes, SentenceCache
from warmstart.schemas.events import Item

DIMENSIONS = 256  # after the projection
_PCA_SAMPLE_SIZE = 20_000  # vectors
_BATCH_SIZE = 16  # items


class EncodedTexts(NamedTuple):
    """The encoder and its sentence vectors. Either both are set or both are None."""

    encoder: EncoderFiles | None = None
    sentences: SentenceCache | None = None


def encode_items(items: list[Item], source: str, previous_model: Model | None, progress: Progress) -> EncodedTexts:
    """Encode the distinct texts of `items` with the encoder `source`, reusing the vectors of `previous_model`."""
    texts = [get_encoder_text(item) for item in items]
    if (items and not any(texts)) or source.lower() == "none":  # an empty catalogue needs the encoder later
        reason = "the encoder is none" if any(texts) else "no item has a title or description"
        progress.add_note(f"No sentence vectors: {reason}.")
        return EncodedTexts()
    source = choose_encoder(items) if source == "auto" else source
    previous_encoder, previous_sentences = (
        (previous_model.encoder, previous_model.sentences) if previous_model else EncodedTexts()
    )
    if previous_encoder and previous_encoder.source == source and not os.path.isdir(source):
        encoder_files = previous_encoder
    else:
        with progress.track_step("Fetching the encoder"):
            encoder_files = fetch_encoder(source)

    item_by_text = {text: item for text, item in zip(texts, items, strict=True) if text}
    hashes = IdTable.from_ids(list(item_by_text)).hashes
    vectors = np.zeros((len(item_by_text), encoder_files.dimensions), np.float16)
    cached_indices = np.full(len(item_by_text), -1)
    if previous_encoder and previous_sentences and previous_encoder.name == encoder_files.name:
        cached_indices = find_sorted(previous_sentences.hashes, hashes)
        vectors[cached_indices >= 0] = previous_sentences.vectors[cached_indices[cached_indices >= 0]]
    uncached_indices = np.flatnonzero(cached_indices < 0)
    _encode_into(SentenceEncoder(encoder_files), list(item_by_text.values()), uncached_indices, vectors, progress)
    reused_count = np.count_nonzero(cached_indices >= 0)
    progress.add_note(
        f"Sentence vectors by {source}: {len(uncached_indices):,} texts encoded, {reused_count:,} reused."
    )
    order = np.argsort(hashes)
    return EncodedTexts(encoder_files, SentenceCache(hashes[order], vectors[order]))


def _encode_into(
    encoder: SentenceEncoder, items: list[Item], indices: np.ndarray, vectors: np.ndarray, progress: Progress
) -> None:
    """Encode the `items` at `indices`, and write the results to the same rows of `vectors`."""
    batches = [indices[start : start + _BATCH_SIZE] for start in range(0, len(indices), _BATCH_SIZE)]
    cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with progress.track_step("Encoding text", len(indices)) as advance, ThreadPoolExecutor(cpu_count) as pool:
        for batch, batch_vectors in zip(
            batches, pool.map(lambda batch: encoder([items[index] for index in batch]), batches), strict=True
        ):
            vectors[batch] = batch_vectors
            advance(len(batch))


def get_stored_vectors(sentences: SentenceCache | None, items: list[Item]) -> np.ndarray:
    """Return float16 (items, dimensions), with a zero row for a text that is not in `sentences`."""
    if sentences is None:
        return np.zeros((len(items), 0), np.float16)
    texts = [get_encoder_text(item) for item in items]
    distinct_texts = IdTable.from_ids(list(dict.fromkeys(texts)))
    indices = find_sorted(sentences.hashes, distinct_texts.hashes[distinct_texts.get_rows(texts)])
    return np.where((indices >= 0)[:, None], sentences.vectors[indices], np.float16(0))


def fit_sentence_axes(sentences: SentenceCache | None) -> SentenceAxes:
    """Return the mean of the sentence vectors, and their principal directions quantised to int16."""
    if sentences is None:
        return SentenceAxes(np.zeros(0, np.float32), np.zeros((0, 0), np.int16))
    sample = sentences.vectors[:_PCA_SAMPLE_SIZE].astype(np.float64)  # sorted by hash, so a prefix is a random sample
    mean = sample.sum(axis=0) / (len(sample) + 20)  # shrunk toward zero, since a small sample's mean is unreliable
    eigenvalues, directions = np.linalg.eigh((sample - mean).T @ (sample - mean))
    # Damping the high-variance directions lets the others distinguish items on one subject.
    directions *= (1 + 10 * eigenvalues.clip(0) / max(eigenvalues.mean(), 1e-12)) ** -0.25
    return SentenceAxes(
        mean=mean.astype(np.float32),
        directions=np.rint(directions[:, ::-1][:, :DIMENSIONS] * 4096).astype(np.int16),
    )
