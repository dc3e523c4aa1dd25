"""The weight of each history entry, and the number of its links that retrieval reads."""

from typing import NamedTuple

import numpy as np

from warmstart.common.kernels import kernel
from warmstart.ranking.core.batches import Histories
from warmstart.ranking.model.feedback import LIKE, LUKEWARM, NO_FEEDBACK
from warmstart.ranking.model.parts import HistoryRules
from warmstart.schemas.times import DAY_MS, UNDATED_END_MS

LONG_TERM = 0
SHORT_TERM = 1
PRIOR_TERM = 2
TERM_COUNT = 3
MAX_WEIGHTED_ENTRIES = 500  # the latest ones
_SHORT_TERM_ENTRIES = 12
# Strength is this power of an amount's ratio to the user's typical amount, so it has no unit. It is capped.
_STRENGTH_POWER = 0.35
_MAX_STRENGTH = 4.0
_MIN_PRIOR_WEIGHT = 0.02  # an entry with less has no prior-term links, as in a history of 14 equal entries

# A list of n items is built from about LINKS_PER_POSITION * n links, regardless of the catalogue's size.
LINKS_PER_POSITION = 24
MIN_RANKING_SIZE = 30
_MIN_LINKS = 4
# A longer history costs more to fetch anyway, so its link budget grows in proportion, up to _LONG_HISTORY_LENGTH.
_TYPICAL_HISTORY_LENGTH = 30
_LONG_HISTORY_LENGTH = 240
# A small catalogue's links stay in the CPU cache and lead to the same few items, so more of them are read.
_SMALL_CATALOGUE_SIZE = 10_000
_MAX_BUDGET_MULTIPLIER = 10


class HistoryWeights(NamedTuple):
    """Long-term and short-term weights of history entries.

    An entry with n later entries weighs 1 / (1 + n * recency_decay) in the long term and 1 / (1 + n)^2 in
    the short term, times its strength and its feedback weight. Entries with equal times have the same n.
    Both are divided by 1 + days * daily_decay, where days run up to the user's newest weighted entry.
    An undated entry has the age of the oldest dated one.

    The prior term is the long term times `shrinkage`: a long history outvotes wrong links, and needs no prior.
    """

    weights: np.ndarray  # float32 (terms, entries); a user's absolute values sum to 1 in the long and short term
    depths: np.ndarray  # int32 (terms, entries): the number of links to read
    warm: np.ndarray  # int8 (users, domains): 1 if the user has a weighted entry in the domain
    shrinkage: np.ndarray  # float32 per user, scales popularity: 1 / sqrt(n) for n equal entries, 1 for none


def get_link_budget(size: int, item_count: int) -> int:
    """Return the number of links to read for a list of `size`, given a history of typical length."""
    multiplier = min(max((_SMALL_CATALOGUE_SIZE / max(item_count, 1)) ** 2, 1), _MAX_BUDGET_MULTIPLIER)
    return int(LINKS_PER_POSITION * max(size, MIN_RANKING_SIZE) * multiplier)


def compute_history_weights(
    histories: Histories,
    feedback: np.ndarray,
    domain: np.ndarray,
    domain_count: int,
    rules: HistoryRules,
    link_budget: int,
) -> HistoryWeights:
    """Return the weight of each entry of `histories`, and its share of `link_budget`."""
    columns = histories.indptr, histories.rows, histories.times, histories.amounts, histories.ratings
    parameters = rules.recency_decay, rules.daily_decay / DAY_MS, rules.lukewarm, rules.dislike
    return HistoryWeights(*_compute_weights(*columns, feedback, domain, domain_count, *parameters, link_budget))


@kernel(error_model="numpy")
def compute_strengths(indptr: np.ndarray, amounts: np.ndarray, ratings: np.ndarray) -> np.ndarray:
    """Return float32 per entry: (amount / the user's geometric mean amount) ^ _STRENGTH_POWER.

    The result is clipped to [1 / _MAX_STRENGTH, _MAX_STRENGTH], and is at least 1 for a rating.
    """
    strengths = np.ones(len(amounts), np.float32)
    for user in range(len(indptr) - 1):
        start = indptr[user]
        end = indptr[user + 1]
        amounts_differ = False
        for entry in range(start + 1, end):
            amounts_differ |= amounts[entry] != amounts[start]
        if amounts_differ:
            log_sum = 0.0
            for entry in range(start, end):
                strengths[entry] = np.log(amounts[entry]) if amounts[entry] != 1 else 0.0
                log_sum += strengths[entry]
            for entry in range(start, end):
                min_strength = 1 / _MAX_STRENGTH if np.isnan(ratings[entry]) else 1.0
                strengths[entry] = min(
                    max(np.exp(_STRENGTH_POWER * (strengths[entry] - log_sum / (end - start))), min_strength),
                    _MAX_STRENGTH,
                )
    return strengths


@kernel(error_model="numpy")
def _compute_weights(
    indptr: np.ndarray,
    rows: np.ndarray,
    times: np.ndarray,
    amounts: np.ndarray,
    ratings: np.ndarray,
    feedback: np.ndarray,
    domain: np.ndarray,
    domain_count: int,
    recency_decay: float,
    decay_per_ms: float,
    lukewarm: float,
    dislike: float,
    link_budget: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    weights = np.zeros((TERM_COUNT, len(rows)), np.float32)
    depths = np.zeros((TERM_COUNT, len(rows)), np.int32)
    warm = np.zeros((len(indptr) - 1, domain_count), np.int8)
    shrinkage = np.ones(len(indptr) - 1, np.float32)
    strengths = compute_strengths(indptr, amounts, ratings)
    for user in range(len(warm)):
        start = indptr[user + 1]
        weighted_count = 0
        later_count = 0
        time = -1
        age_divisor = 1.0
        long_term_total = short_term_total = sum_of_squares = 0.0
        while start > indptr[user] and weighted_count < MAX_WEIGHTED_ENTRIES:
            start -= 1
            label = feedback[start]
            feedback_weight = (
                strengths[start] if label == LIKE else lukewarm if label == LUKEWARM else min(dislike, 0.0)
            )
            if label == NO_FEEDBACK or not feedback_weight:
                continue
            if times[start] != time:
                if weighted_count and times[start] >= UNDATED_END_MS:
                    age_divisor += (time - times[start]) * decay_per_ms
                later_count = weighted_count
                time = times[start]
            weight = feedback_weight / (age_divisor * (1 + later_count * recency_decay))
            weights[LONG_TERM, start] = weight
            long_term_total += abs(weight)
            sum_of_squares += weight * weight
            if feedback_weight > 0 and weighted_count < _SHORT_TERM_ENTRIES:
                weights[SHORT_TERM, start] = feedback_weight / (age_divisor * (1 + later_count) ** 2)
                short_term_total += weights[SHORT_TERM, start]
            weighted_count += 1
            warm[user, domain[rows[start]]] = 1
        if weighted_count:
            shrinkage[user] = np.sqrt(sum_of_squares) / long_term_total
        budget = (
            link_budget
            * domain_count
            * min(max(weighted_count, _TYPICAL_HISTORY_LENGTH), _LONG_HISTORY_LENGTH)
            / _TYPICAL_HISTORY_LENGTH
        )
        for entry in range(start, indptr[user + 1]):
            if weights[LONG_TERM, entry]:
                weights[LONG_TERM, entry] /= long_term_total
                depths[LONG_TERM, entry] = max(int(budget * abs(weights[LONG_TERM, entry])), _MIN_LINKS * domain_count)
            if weights[LONG_TERM, entry] * shrinkage[user] >= _MIN_PRIOR_WEIGHT:
                weights[PRIOR_TERM, entry] = weights[LONG_TERM, entry] * shrinkage[user]
                depths[PRIOR_TERM, entry] = int(link_budget * domain_count * weights[PRIOR_TERM, entry])
            if weights[SHORT_TERM, entry]:
                weights[SHORT_TERM, entry] /= short_term_total
                depths[SHORT_TERM, entry] = max(
                    int(link_budget * domain_count * weights[SHORT_TERM, entry]), _MIN_LINKS * domain_count
                )
    return weights, depths, warm, shrinkage
