"""Users' word2vec vectors, held as exact integer sums so that an update equals a recomputation."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from warmstart.common.kernels import kernel
from warmstart.ranking.model.parts import Embeddings

MAX_CACHED_USERS = 1024
_NO_ROWS = np.empty(0, np.int32)


class UserVectors:
    """Sums the vectors of each user's likes. An LRU cache avoids adding unchanged likes again."""

    def __init__(self, embeddings: Embeddings, domain: np.ndarray) -> None:
        self._vectors = embeddings.vectors
        self._domain = domain
        self._shape = (len(embeddings.maps), self._vectors.shape[1])
        self._lock = threading.Lock()
        self.cache: OrderedDict[str, tuple[np.ndarray, np.ndarray]] = OrderedDict()

    def compute_sums(self, indptr: np.ndarray, likes: np.ndarray, user_ids: Sequence[str] | None = None) -> np.ndarray:
        """Return int64 (users, trained domains, dimensions). User n's likes are `likes[indptr[n]:indptr[n + 1]]`."""
        sums = np.zeros((len(indptr) - 1, *self._shape), np.int64)
        with self._lock:
            for index, (start, end) in enumerate(pairwise(indptr.tolist())):
                previous_likes = _NO_ROWS
                if user_ids is not None and user_ids[index] in self.cache:
                    previous_likes, sums[index] = self.cache.pop(user_ids[index])
                _update_sums(sums[index], previous_likes, likes[start:end], self._vectors, self._domain)
                if user_ids is not None and end > start:
                    self.cache[user_ids[index]] = likes[start:end].copy(), sums[index].copy()
                    if len(self.cache) > MAX_CACHED_USERS:
                        self.cache.popitem(last=False)
        return sums


@kernel()
def _update_sums(
    sums: np.ndarray, previous_likes: np.ndarray, likes: np.ndarray, vectors: np.ndarray, domain: np.ndarray
) -> None:
    """Update `sums` from `previous_likes` to `likes`, subtracting removed or moved rows and adding the rest.

    The result is exact for any two histories.
    """
    matched_count = 0
    for row in previous_likes:
        if matched_count < len(likes) and likes[matched_count] == row:
            matched_count += 1
        elif 0 <= row < len(vectors):
            for k in range(vectors.shape[1]):
                sums[domain[row], k] -= vectors[row, k]
    for row in likes[matched_count:]:
        if 0 <= row < len(vectors):
            for k in range(vectors.shape[1]):
                sums[domain[row], k] += vectors[row, k]
