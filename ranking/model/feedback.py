"""Classification of history entries as like, lukewarm, dislike or no feedback."""

from collections.abc import Iterable

import numpy as np

from warmstart.common.kernels import kernel
from warmstart.ranking.core.batches import Histories
from warmstart.ranking.model.catalogue import Catalogue
from warmstart.schemas.scales import Scale

# A rating below its domain's `positive` is a dislike in the lower half of the scale, and otherwise lukewarm.
LIKE = 1
NO_FEEDBACK = 0
LUKEWARM = -1
DISLIKE = -2


class FeedbackLabeller:
    """A view is a like. A rating outside its domain's scale, or of an unknown item, is NO_FEEDBACK."""

    def __init__(self, domain: np.ndarray, scales: Iterable[Scale]) -> None:
        """`domain` is indexed by row, and `scales` by domain."""
        thresholds = [(scale.low, scale.positive, scale.high) for scale in scales]
        self._scales = np.array(thresholds, np.float32).reshape(-1, 3)
        self._domain = domain

    @staticmethod
    def from_catalogue(catalogue: Catalogue) -> "FeedbackLabeller":
        return FeedbackLabeller(catalogue.domain, map(catalogue.model.description.get_scale, catalogue.domains))

    def label_histories(self, histories: Histories) -> np.ndarray:
        """Return the int8 label of each entry of `histories`."""
        return self.label_ratings(histories.rows, histories.ratings)

    def label_ratings(self, rows: np.ndarray, ratings: np.ndarray) -> np.ndarray:
        return _label_ratings(rows, ratings, self._domain, self._scales)


def get_liked_rows(histories: Histories, feedback: np.ndarray) -> np.ndarray:
    """Return each entry's row, or -1 if the entry is not a like."""
    return np.where(feedback == LIKE, histories.rows, np.int32(-1))


def hide_low_ratings(histories: Histories, feedback: np.ndarray) -> Histories:
    """Return `histories` with ratings below `positive` hidden, even if seen items are otherwise allowed."""
    return histories._replace(hidden=histories.hidden | (feedback < NO_FEEDBACK))


@kernel()
def _label_ratings(rows: np.ndarray, ratings: np.ndarray, domain: np.ndarray, scales: np.ndarray) -> np.ndarray:
    feedback = np.zeros(len(rows), np.int8)
    for n in range(len(rows)):
        domain_index = domain[rows[n]] if rows[n] >= 0 else -1
        if domain_index >= 0 and not (ratings[n] < scales[domain_index, 0] or ratings[n] > scales[domain_index, 2]):
            is_low = 2 * ratings[n] < scales[domain_index, 0] + scales[domain_index, 2]
            feedback[n] = (DISLIKE if is_low else LUKEWARM) if ratings[n] < scales[domain_index, 1] else LIKE
    return feedback
