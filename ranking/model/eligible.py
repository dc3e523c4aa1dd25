"""The items that may be listed in each domain, most popular first."""

from typing import NamedTuple

import numpy as np

from warmstart.ranking.core.tie_order import TieOrder

_NO_BOOST = np.empty(0, np.float32)


class EligibleItems(NamedTuple):
    domain: np.ndarray  # int16 by row; -1 for an ineligible item
    indptr: np.ndarray  # int64: domain n's items are `order[indptr[n]:indptr[n + 1]]`
    order: np.ndarray  # int32
    scores: np.ndarray  # float32 (rows, 2): popularity and factor, interleaved because they are read together
    tie_order: TieOrder
    boost: np.ndarray = _NO_BOOST  # float32 by row, or empty: the boost already applied to `scores`

    @staticmethod
    def from_scores(domain: np.ndarray, domain_count: int, scores: np.ndarray, tie_order: TieOrder) -> "EligibleItems":
        order = tie_order.sort_rows(np.ascontiguousarray(scores[:, 0]))
        order = order[np.argsort(domain[order], kind="stable")]
        indptr = np.searchsorted(domain[order], range(domain_count + 1))
        return EligibleItems(domain, indptr - indptr[0], order[indptr[0] :], scores, tie_order)

    def filter_rows(self, allowed: np.ndarray) -> "EligibleItems":
        """Return a copy without the rows where `allowed` is false."""
        indices = np.flatnonzero(allowed[self.order])
        domain = np.where(allowed, self.domain, np.int16(-1))
        return self._replace(domain=domain, order=self.order[indices], indptr=np.searchsorted(indices, self.indptr))

    def with_boost(self, boost: np.ndarray) -> "EligibleItems":
        """Return a copy with each row's scores multiplied by its `boost`, which must be positive."""
        boost = boost.astype(np.float32)
        return self.with_scaled_scores(boost)._replace(boost=boost)

    def get_boosts(self, rows: np.ndarray) -> np.ndarray:
        """Return the boost that is applied to the scores of each of `rows`, or 1."""
        return self.boost[rows] if len(self.boost) else np.ones(len(rows), np.float32)

    def with_scaled_scores(self, factors: np.ndarray) -> "EligibleItems":
        """Return a copy with scores multiplied by float32 `factors`, without recording them as a rule's boost."""
        return EligibleItems.from_scores(
            self.domain, len(self.indptr) - 1, self.scores * factors[:, None], self.tie_order
        )

    def get_domain_rows(self, domain: int) -> np.ndarray:
        return self.order[self.indptr[domain] : self.indptr[domain + 1]]
