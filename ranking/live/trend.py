"""The user-independent score factor that is derived from an item's counts.

prior  = (1 + likes) / (all likes + 1000)
surge  = for each half-life, the item's share of the recent likes, divided by its prior, times its confidence
lift   = 1 + the weighted sum of its surges
factor = lift ^ power * (1 + likes) ^ a * (1 + hours since its first like) ^ b * (share of likes) ^ c * quality

With r recent likes, confidence = r / (r + 4) * exp(-(support * stability / r) ^ 2), so a surge well below the
fitted `support` has no effect. Stability is 1 while users like the items that training knew. It falls as their
likes go to other items, as on a news site or at day zero, where the prior says little.

If the site has fewer recent likes than at training, as after a launch from an old export, the missing ones are
imputed in proportion to the prior. So a lack of other traffic does not enlarge a surge.
"""

from typing import NamedTuple

import numpy as np

from warmstart.common.kernels import kernel
from warmstart.ranking.model.parts import HALF_LIVES_MS, PRIOR_LIKES, Popularity, TrendWeights
from warmstart.schemas.times import DAY_MS, HOUR_MS, NEVER

_MAX_AGE_HOURS = 24 * 365
_MIN_RECENT_LIKES = 0.5  # as a divisor
_MAX_CONFIDENCE_EXPONENT = 30  # avoids subnormal numbers, which are slow
# Quality falls once an item's dislike share exceeds the tolerated share, or the site's share if that is higher.
_TOLERATED_DISLIKE_SHARE = 0.3
_PRIOR_RATINGS = 3
_QUALITY_POWER = 4
_STABILITY_POWER = 4
_WEEK_INDEX = HALF_LIVES_MS.index(7 * DAY_MS)


class TrendFeatures(NamedTuple):
    """Inputs of the trend factor. Items are along the last axis."""

    prior: np.ndarray
    surges: np.ndarray  # (half-lives, items), before `compute_confidences`
    imputed_shares: np.ndarray  # (half-lives, items), the same for all items: the surge from imputed likes
    uncertainties: np.ndarray  # (half-lives, items): (stability / the recent likes) ^ 2
    is_single_user: np.ndarray  # bool: at most one user has liked the item recently
    log_terms: np.ndarray  # (3, items): logarithms of the terms with the exponents a, b and c
    quality: np.ndarray  # 1, or less for a badly rated item


class SiteTotals(NamedTuple):
    """Site-wide totals by which an item's counts are normalised."""

    likes: float
    recent_likes: np.ndarray  # per half-life: the recent likes, with the imputed ones and a smoothing term
    imputed_likes: np.ndarray  # per half-life: how far the recent likes fall short of those at training
    multi_user_likes: np.ndarray  # as `recent_likes`, but only of items that several users liked recently
    stability: float  # from 1, if all recent likes are of items that were liked in training, towards 0
    tolerated_dislike_share: float  # as a fraction of ratings

    @staticmethod
    def from_counts(counts: Popularity, trained: Popularity) -> "SiteTotals":
        is_multi_user = counts.recent[-1] > 1
        observed_likes = np.array([_sum_fixed_point(recent) for recent in counts.recent])
        imputed_likes = np.maximum(_compute_usual_likes(trained) - observed_likes, 0)
        recent_likes = observed_likes + imputed_likes + _compute_pseudo_likes(trained)
        multi_user_likes = np.array([_sum_fixed_point(recent[is_multi_user]) for recent in counts.recent])
        is_unknown = is_multi_user.copy()
        is_unknown[: len(trained.likes)] &= trained.likes == 0
        unknown_likes = _sum_fixed_point(counts.recent[_WEEK_INDEX, is_unknown])
        stability = (1 - unknown_likes / recent_likes[_WEEK_INDEX]) ** _STABILITY_POWER
        dislikes = _sum_fixed_point(counts.dislikes)
        approvals = _sum_fixed_point(counts.approvals)
        tolerated_share = max(_TOLERATED_DISLIKE_SHARE, dislikes / (dislikes + approvals + PRIOR_LIKES))
        likes = _sum_fixed_point(counts.likes) + PRIOR_LIKES
        return SiteTotals(likes, recent_likes, imputed_likes, multi_user_likes, stability, tolerated_share)


def compute_trend_features(counts: Popularity, rows: np.ndarray | slice, totals: SiteTotals) -> TrendFeatures:
    """Return the trend features of `rows`."""
    likes = counts.likes[rows] + np.float64(1)
    recent = counts.recent[:, rows].astype(np.float64)
    prior = likes / totals.likes
    is_single_user = recent[-1] <= 1
    surges = recent * recent / (recent + 4) / totals.recent_likes[:, None] / prior  # damps the first few likes
    # A single user's like counts only in proportion to other traffic; otherwise it would dominate a quiet site.
    surges *= np.where(is_single_user, (totals.multi_user_likes / (totals.multi_user_likes + 1))[:, None], 1)
    first_times = counts.first_times[rows]
    age_hours = np.where(first_times == NEVER, _MAX_AGE_HOURS, np.maximum(counts.now_ms - first_times, 0) / HOUR_MS)
    log_terms = np.log(
        [likes, 1 + np.minimum(age_hours, _MAX_AGE_HOURS), likes / np.maximum(counts.ratings[rows] + 1, likes)]
    )
    uncertainties = np.square(totals.stability / np.maximum(recent, _MIN_RECENT_LIKES))
    quality = _compute_quality(counts, rows, totals.tolerated_dislike_share)
    imputed_shares = np.broadcast_to((totals.imputed_likes / totals.recent_likes)[:, None], surges.shape)
    return TrendFeatures(prior, surges, imputed_shares, uncertainties, is_single_user, log_terms, quality)


def compute_confidences(uncertainties: np.ndarray, support: float) -> np.ndarray:
    """Return the fraction of each surge that counts: exp(-`support` ^ 2 * `uncertainties`)."""
    return np.exp(-np.minimum(support**2 * uncertainties, _MAX_CONFIDENCE_EXPONENT))


def compute_lifts(features: TrendFeatures, weights: TrendWeights) -> np.ndarray:
    """Return 1 + the weighted sum of each item's surges, relative to an item that has only imputed likes."""
    surges = features.surges * compute_confidences(features.uncertainties, weights.support)
    surge = sum(weight * surge for weight, surge in zip(weights.half_lives, surges, strict=True))
    baseline = 1 + np.dot(weights.half_lives, features.imputed_shares[:, 0])
    return 1 + surge * np.where(features.is_single_user, weights.lone, 1) / baseline


def compute_factors(features: TrendFeatures, weights: TrendWeights) -> np.ndarray:
    """Return each item's trend factor, by the formula in the module docstring."""
    log_sum = sum(exponent * log_term for exponent, log_term in zip(weights.exponents, features.log_terms, strict=True))
    return np.exp(weights.power * np.log(compute_lifts(features, weights)) + log_sum) * features.quality


def _compute_usual_likes(trained: Popularity) -> np.ndarray:
    """Return the site's recent likes at training by half-life, without any peak above the last week's rate."""
    likes = np.array([_sum_fixed_point(recent) for recent in trained.recent])
    return np.minimum(likes, likes[_WEEK_INDEX] * np.array(HALF_LIVES_MS) / HALF_LIVES_MS[_WEEK_INDEX])


def _compute_pseudo_likes(trained: Popularity) -> float:
    """Return the smoothing term that is added to the site's recent likes.

    It grows with the training data, so a larger model needs more likes to show a trend. It is much
    larger if the trend weights were not fitted by a replay.
    """
    per_like = 0.002 if trained.recent.size else 0.05
    return 30 + 0.05 * len(trained.likes) + per_like * _sum_fixed_point(trained.likes)


def _compute_quality(counts: Popularity, rows: np.ndarray | slice, tolerated_share: float) -> np.ndarray:
    dislikes = counts.dislikes[rows].astype(np.float64)
    dislike_share = dislikes / (dislikes + counts.approvals[rows] + _PRIOR_RATINGS)
    return np.minimum((1 - dislike_share) / (1 - tolerated_share), 1) ** _QUALITY_POWER


@kernel()
def _sum_fixed_point(values: np.ndarray) -> float:
    """Sum `values` in fixed point, so that the result does not depend on a worker's order of streamed items."""
    total = 0
    for value in values:
        total += int(value * np.float32(1 << 16))
    return total / (1 << 16)
