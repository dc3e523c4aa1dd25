"""`--ranker paper`: the published method, with content and popularity as the fallback without vectors."""

from collections.abc import Sequence
from copy import copy
from typing import Self

import numpy as np

from warmstart.ranking.cold_items.content_snapshot import ContentSnapshot
from warmstart.ranking.core.batches import Histories, RankedLists, prepend_items
from warmstart.ranking.core.cosines import sort_by_score
from warmstart.ranking.core.reasons import Reason
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.live.signals import LiveSignals
from warmstart.ranking.model.eligible import EligibleItems
from warmstart.ranking.model.feedback import get_liked_rows
from warmstart.ranking.users.blend import BlendRanker
from warmstart.ranking.users.transfer import CrossDomainTransfer

_BOOST_SHORTLIST_FACTOR = 4  # candidates that a boost may reorder, per list position


class PaperRanker:
    """A `UserRanker` that ranks by word2vec cosine, and fills the remaining positions from the content blend."""

    def __init__(self, content: ContentSnapshot, live: LiveSignals) -> None:
        model = content.catalogue.model
        self._domain = content.catalogue.domain
        self._transfer = CrossDomainTransfer(model.embeddings, model.items.domain)
        self._fallback = BlendRanker(content, live, model.content_blend)

    def with_updates(self, content: ContentSnapshot, live: LiveSignals) -> Self:
        updated = copy(self)
        updated._domain = content.catalogue.domain
        updated._fallback = self._fallback.with_updates(content, live)
        return updated

    def rank(
        self,
        histories: Histories,
        feedback: np.ndarray,
        eligible: EligibleItems,
        size: int,
        user_ids: Sequence[str] | None,
    ) -> RankedLists:
        items, scores = self._fallback.rank_items(histories, feedback, eligible, size)
        shape = (*items.shape[:2], size * (_BOOST_SHORTLIST_FACTOR if len(eligible.boost) else 1))
        top_items = np.full(shape, -1, np.int32)
        cosines = np.zeros(shape, np.float32)
        self._transfer.rank(
            self._build_queries(histories, feedback, user_ids), histories, eligible.domain, top_items, cosines
        )
        if len(eligible.boost):
            top_items, cosines = sort_by_score(top_items, np.maximum(cosines, 0) * eligible.boost[top_items], size)
        prepend_items(items, scores, top_items, cosines)
        return RankedLists(items, scores, self._fallback.cold_ranker.rank_new(histories, size, eligible))

    def score(
        self, histories: Histories, feedback: np.ndarray, eligible: EligibleItems, candidates: SparseRows, size: int
    ) -> np.ndarray:
        """Return (2 + cosine) * boost for each candidate with a cosine, and a fallback score below 1 otherwise."""
        padded_rows, columns = candidates.to_padded()
        queries = self._build_queries(histories, feedback)
        cosines = self._transfer.compute_cosines(queries, padded_rows[:, None])[candidates.row_indices, 0, columns]
        fallback_scores = self._fallback.score(histories, feedback, eligible, candidates, size)
        boost = eligible.boost[candidates.keys] if len(eligible.boost) else np.float32(1)
        return np.where(cosines != 0, (2 + cosines) * boost, fallback_scores / (1 + fallback_scores))

    def compute_affinities(
        self, histories: Histories, feedback: np.ndarray, eligible: EligibleItems, rows: np.ndarray
    ) -> np.ndarray:
        return self._fallback.compute_affinities(histories, feedback, eligible, rows)

    def explain(
        self, history: Histories, feedback: np.ndarray, eligible: EligibleItems, rows: np.ndarray, size: int
    ) -> list[Reason]:
        likes = get_liked_rows(history, feedback)
        fallback_reasons = self._fallback.explain(history, feedback, eligible, rows, size)
        transfer_reasons = (self._transfer.explain(likes, row, self._domain[row]) for row in rows.tolist())
        return [
            reason or fallback_reason
            for reason, fallback_reason in zip(transfer_reasons, fallback_reasons, strict=True)
        ]

    def explain_new(
        self, history: Histories, feedback: np.ndarray, eligible: EligibleItems, rows: np.ndarray, size: int
    ) -> list[Reason]:
        return self._fallback.cold_ranker.explain_new(history, rows)

    def _build_queries(
        self, histories: Histories, feedback: np.ndarray, user_ids: Sequence[str] | None = None
    ) -> np.ndarray:
        return self._transfer.build_queries(histories.indptr, get_liked_rows(histories, feedback), user_ids)
