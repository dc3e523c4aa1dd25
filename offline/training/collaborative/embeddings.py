"""The published cross-domain method: word2vec in each domain, and a linear map between each pair of domains."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, permutations

import numpy as np
from gensim.models import Word2Vec
from gensim.models.word2vec import MAX_WORDS_IN_BATCH
from scipy.sparse import csr_array

from warmstart.offline.data.events import Ratings
from warmstart.offline.data.interactions import compute_user_indptr, select_rows
from warmstart.offline.training.progress import AdvanceCallback, Progress, run_in_background
from warmstart.ranking.core.cosines import MAX_VECTOR_NORM
from warmstart.ranking.model.parts import Embeddings

DIMENSIONS = 64
WINDOW_SIZE = 5
# A small corpus needs more epochs to move its vectors away from their random initialisation.
_MIN_EPOCHS = 3
_MAX_EPOCHS = 10
_TARGET_WORD_COUNT = 1_000_000


class _UserSentences:
    """A re-iterable corpus of one sentence per user, split at the length where gensim would truncate it."""

    def __init__(self, words: np.ndarray, indptr: np.ndarray, advance: AdvanceCallback) -> None:
        self._words = words
        self._indptr = indptr.tolist()
        self._advance = advance

    def __iter__(self) -> Iterator[list[int]]:
        for start, end in pairwise(self._indptr):
            for chunk_start in range(start, end, MAX_WORDS_IN_BATCH):
                yield self._words[chunk_start : min(chunk_start + MAX_WORDS_IN_BATCH, end)].tolist()
        self._advance(len(self._words))


def train_word2vec(
    likes: Ratings, seed: int, advance: AdvanceCallback = lambda _: None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the liked items' rows and a float32 vector for each. Calls to `advance` sum to the like count."""
    rows, words, counts = np.unique(likes.items, return_inverse=True, return_counts=True)
    if not len(rows):
        return rows, np.empty((0, DIMENSIONS), np.float32)
    rng = np.random.default_rng(seed)
    # Likes with equal or missing timestamps are shuffled, so that the window learns nothing from their input order.
    words = words[np.lexsort((rng.random(len(words)), likes.times, likes.users))]
    epochs = int(np.clip(_TARGET_WORD_COUNT // len(words), _MIN_EPOCHS, _MAX_EPOCHS))
    # One worker, because several would race and make the result depend on their timing.
    model = Word2Vec(vector_size=DIMENSIONS, window=WINDOW_SIZE, sg=1, min_count=1, sample=0, seed=seed, workers=1)
    model.build_vocab_from_freq(dict(enumerate(counts.tolist())))
    sentences = _UserSentences(words, compute_user_indptr(likes.users), lambda count: advance(count / epochs))
    model.train(sentences, total_words=len(words), epochs=epochs)
    return rows[model.wv.index_to_key], model.wv.vectors


def compute_mean_vectors(likes: Ratings, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the users who have likes, and for each the mean of the liked items' `vectors`."""
    indptr = compute_user_indptr(likes.users)
    counts = np.diff(indptr)
    averaging_matrix = csr_array(
        (np.repeat(1 / counts, counts), likes.items, indptr), shape=(len(counts), len(vectors))
    )
    return likes.users[indptr[:-1]], averaging_matrix @ vectors


def fit_map(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the M that minimises the sum of |M source[n] - target[n]|^2, with minimum norm if not unique."""
    return np.linalg.lstsq(source.T @ source, source.T @ target, rcond=1e-12)[0].T


def fit_maps(likes: Sequence[Ratings], vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the maps and the common user counts, both indexed by (source, target). `likes` is by domain."""
    means = [compute_mean_vectors(domain_likes, vectors) for domain_likes in likes]
    maps = np.zeros((len(likes), len(likes), vectors.shape[1], vectors.shape[1]), np.float32)
    common_user_counts = np.diag([len(users) for users, _ in means])
    for source, target in permutations(range(len(likes)), 2):
        _, source_indices, target_indices = np.intersect1d(
            means[source][0], means[target][0], assume_unique=True, return_indices=True
        )
        maps[source, target] = fit_map(means[source][1][source_indices], means[target][1][target_indices])
        common_user_counts[source, target] = len(source_indices)
    return maps, common_user_counts


def train_embeddings(likes: Ratings, domain: np.ndarray, seed: int, progress: Progress) -> Embeddings:
    """Train word2vec in each domain, and fit the maps between domains. `domain` holds each item's domain index."""
    likes_by_domain = [
        select_rows(likes, domain[likes.items] == domain_index) for domain_index in range(domain.max(initial=0) + 1)
    ]
    vectors = np.zeros((len(domain), DIMENSIONS), np.int16)
    with progress.track_step("word2vec", len(likes.items)) as advance:
        for future in [
            run_in_background(train_word2vec, domain_likes, seed, advance) for domain_likes in likes_by_domain
        ]:
            rows, float_vectors = future.result()
            if len(rows):
                # Integer sums are exact in any order. A single scale per domain does not change cosines.
                vectors[rows] = np.rint(float_vectors * (MAX_VECTOR_NORM / np.linalg.norm(float_vectors, axis=1).max()))
    maps, common_user_counts = fit_maps(likes_by_domain, vectors)
    lengths = np.sqrt(np.einsum("ik,ik->i", vectors, vectors, dtype=np.float32))
    return Embeddings(vectors, lengths, maps, common_user_counts)
