"""Keeps caps from filling a list with items that do not suit the user, or the item whose list it is.

A candidate qualifies if its score is at least `min_score_ratio` times the lowest score in the list without caps.
Both scores are taken before boosts, which express the site's preference and not the user's.
"""

import numpy as np

from warmstart.ranking.core.batches import RankedLists
from warmstart.ranking.policy.candidates import CandidateSource


def compute_lowest_scores(
    candidates: CandidateSource, ranked: RankedLists, domains: np.ndarray, length: int
) -> np.ndarray:
    """Return, for every user, the lowest unboosted score among the best `length` items of `ranked` in `domains`."""
    shape = (len(candidates.users), len(domains) * ranked.items.shape[2])
    unboosted_scores = _remove_boosts(candidates, candidates.users, ranked)[:, domains].reshape(shape)
    scores = np.where(ranked.items >= 0, ranked.scores, -np.inf)[:, domains].reshape(shape)
    thresholds = np.sort(scores, axis=1)[:, -length:][:, :1]
    return np.where(scores >= thresholds, unboosted_scores, np.inf).min(axis=1, initial=np.inf, where=scores > -np.inf)


def drop_low_scores(
    candidates: CandidateSource, users: np.ndarray, ranked: RankedLists, min_scores: np.ndarray
) -> RankedLists:
    """Return `ranked`, the ranking of `users`, without items whose unboosted score is below their `min_scores`."""
    is_dropped = _remove_boosts(candidates, users, ranked) < min_scores[:, None, None]
    order = np.argsort(is_dropped, axis=2, kind="stable")
    items = np.where(is_dropped, np.int32(-1), ranked.items)
    return RankedLists(np.take_along_axis(items, order, 2), np.take_along_axis(ranked.scores, order, 2), ranked.new)


def _remove_boosts(candidates: CandidateSource, users: np.ndarray, ranked: RankedLists) -> np.ndarray:
    scores = ranked.scores.copy()
    for members, selection in candidates.iter_selections(users):
        indices = np.searchsorted(users, members)
        scores[indices] /= selection.get_boosts(ranked.items[indices])
    return scores
