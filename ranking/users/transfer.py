"""The published cross-domain ranker: map a user's mean vector through M, then rank all items by cosine."""

from collections.abc import Sequence

import numpy as np

from warmstart.common.kernels import kernel
from warmstart.ranking.core.batches import Histories
from warmstart.ranking.core.cosines import compute_cosine, compute_cosines, quantise_query
from warmstart.ranking.core.reasons import Reason
from warmstart.ranking.core.top_k import TopK, insert_candidate
from warmstart.ranking.model.parts import Embeddings
from warmstart.ranking.users.user_vectors import UserVectors


class CrossDomainTransfer:
    """One model's embeddings and domain maps. `likes` is a history's rows, with -1 for entries that are not likes."""

    def __init__(self, embeddings: Embeddings, domain: np.ndarray) -> None:
        self._vectors = embeddings.vectors
        self._norms = embeddings.lengths
        self._maps = embeddings.maps
        self._domain = domain
        self.user_vectors = UserVectors(embeddings, domain)

    def build_queries(self, indptr: np.ndarray, likes: np.ndarray, user_ids: Sequence[str] | None = None) -> np.ndarray:
        """Return int16 (users, trained domains, dimensions) queries of equal norm; zero for a user without vectors."""
        return _build_queries(self.user_vectors.compute_sums(indptr, likes, user_ids), self._maps)

    def rank(
        self,
        queries: np.ndarray,
        histories: Histories,
        eligible_domain: np.ndarray,
        items: np.ndarray,
        scores: np.ndarray,
    ) -> None:
        """Write the best items that have a vector into the padded lists `items` and `scores`."""
        hidden = np.where(histories.hidden, histories.rows, np.int32(-1))
        best = TopK.empty(items.shape[0] * items.shape[1], items.shape[2])
        is_eligible = (eligible_domain[: len(self._domain)] == self._domain) & (self._norms > 0)
        domain = np.where(is_eligible, self._domain, np.int16(-1))
        _scan_items(queries, histories.indptr, hidden, self._vectors, self._norms, domain, best)
        items[:] = best.rows.reshape(items.shape)
        scores[:] = np.where(items < 0, 0, best.scores.reshape(items.shape))

    def compute_cosines(self, queries: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return the cosine for each of `items` (users, lists, size); 0 if the user or the item has no vector."""
        return compute_cosines(queries, self._vectors, self._norms, self._domain, items)

    def explain(self, likes: np.ndarray, row: int, domain: int) -> Reason | None:
        """Return one user's cosine with `row`, split among `likes`, or None if the cosine is undefined."""
        if row >= len(self._domain) or self._domain[row] != domain or not self._norms[row]:
            return None
        likes = likes[(likes >= 0) & (likes < len(self._domain))]
        likes = likes[self._norms[likes] > 0]
        if has_domain_likes := bool((self._domain[likes] == domain).any()):
            likes = likes[self._domain[likes] == domain]
        like_vectors = self._vectors[likes].astype(np.float64)
        for source in () if has_domain_likes else np.unique(self._domain[likes]):
            like_vectors[self._domain[likes] == source] @= self._maps[source, domain].T
        if not (norm := np.linalg.norm(like_vectors.sum(axis=0))):
            return None
        contributions = like_vectors @ self._vectors[row] / (norm * self._norms[row])
        return Reason.from_contributions(
            {"word2vec" if has_domain_likes else "transfer": contributions.sum()},
            dict(zip(likes.tolist(), contributions, strict=True)),
        )


@kernel()
def _build_queries(sums: np.ndarray, maps: np.ndarray) -> np.ndarray:
    # Each sum is the mean times the number of likes, which is the intended weight of that source domain.
    user_count, domain_count, dimensions = sums.shape
    queries = np.zeros(sums.shape, np.int16)
    query = np.empty(dimensions)
    has_likes = np.empty(domain_count, np.bool_)
    for user in range(user_count):
        for domain in range(domain_count):
            has_likes[domain] = sums[user, domain].any()
        for target in range(domain_count):
            for k in range(dimensions):
                query[k] = sums[user, target, k]
            for source in range(domain_count):
                if has_likes[source] and not has_likes[target]:
                    for j in range(dimensions):
                        for k in range(dimensions):
                            query[k] += np.float64(maps[source, target, k, j]) * sums[user, source, j]
            quantise_query(queries[user, target], query)
    return queries


@kernel()
def _scan_items(
    queries: np.ndarray,
    indptr: np.ndarray,
    hidden: np.ndarray,
    vectors: np.ndarray,
    norms: np.ndarray,
    domain: np.ndarray,
    best: TopK,
) -> None:
    """Score every item for every user. `best` has a list per user and domain; `domain` is -1 for ineligible rows."""
    rows, scores = best
    tie_ranks = np.arange(len(vectors))
    hidden_for_user = np.full(len(vectors), -1, np.int32)
    has_query = np.empty(queries.shape[1], np.bool_)
    for user in range(len(queries)):
        for n in range(indptr[user], indptr[user + 1]):
            if 0 <= hidden[n] < len(vectors):
                hidden_for_user[hidden[n]] = user
        for domain_index in range(len(has_query)):
            has_query[domain_index] = queries[user, domain_index].any()
        first_list = user * (len(rows) // len(queries))
        for row in range(len(vectors)):
            domain_index = domain[row]
            if domain_index >= 0 and has_query[domain_index] and hidden_for_user[row] != user:
                score = compute_cosine(queries, user, domain_index, vectors, norms, row)
                if score > scores[first_list + domain_index, -1]:
                    insert_candidate(rows, scores, first_list + domain_index, row, score, tie_ranks)
