"""Fitting of the evidence for a user's own unconverted items, against the rest of the blend.

Most conversions are of such items, and they say nothing about links. So the other weights are fitted first,
without them, and stay fixed here.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from warmstart.offline.training.blend.candidate_groups import CandidateGroups
from warmstart.offline.training.blend.features import FeatureBuilder
from warmstart.offline.training.blend.weights import Features, Weights, compute_score_terms
from warmstart.ranking.model.parts import BlendWeights, HistoryRules
from warmstart.ranking.objective.intent import compute_intent_features, get_intent_mask
from warmstart.ranking.objective.type_values import TypeValues

_MIN_CANDIDATES = 200
# Toward the default weights, in answers per squared unit. The intercept is in the tables' units, so it has none.
_L2_PENALTIES = np.array([0.0, *[2.0] * 6])
# Whatever the data says, a higher type value, more interactions and recency never lower an item's score.
_BOUNDS = [(-20, 20), (0.2, 3), (0, 3), (-2, 0), (-2, 1), (-2, 2), (-5, 2)]


class IntentCandidates(NamedTuple):
    """The candidates that get intent evidence."""

    indices: np.ndarray  # into the candidates of all groups
    features: np.ndarray  # (features, indices)
    labels: np.ndarray
    sampling_weights: np.ndarray


class IntentWeights(NamedTuple):
    weights: np.ndarray
    is_in_table_units: bool  # otherwise the evidence is already scaled as `BlendWeights` describes


def split_intent_candidates(
    groups: CandidateGroups, type_values: TypeValues
) -> tuple[CandidateGroups, IntentCandidates | None]:
    """Return `groups` with zero weights and labels for the candidates that get intent evidence, and those."""
    histories = groups.cases.histories
    if histories.types is None:
        return groups, None
    has_intent = np.append(get_intent_mask(histories, groups.cases.feedback), False)[groups.history_indices]
    indices = np.flatnonzero(has_intent & ~np.append(histories.hidden, False)[groups.history_indices])
    features = compute_intent_features(histories, groups.history_indices[indices], type_values)
    candidates = groups.candidates
    return (
        groups._replace(
            candidates=candidates._replace(weights=candidates.weights * ~has_intent), labels=groups.labels * ~has_intent
        ),
        IntentCandidates(indices, features, groups.labels[indices], candidates.weights[indices]),
    )


def fit_intent_weights(candidates: IntentCandidates, weights: Weights, features: Features) -> IntentWeights | None:
    """Maximise the likelihood of all labels, with the evidence of `candidates` replaced by exp(fitted · features).

    Returns None if there are too few candidates.
    """
    indices = candidates.indices
    if len(indices) < _MIN_CANDIDATES or not candidates.labels.any():
        return None
    terms = compute_score_terms(weights, features)
    inverse_temperatures = weights.inverse_temperature @ features.regimes
    cosine_terms = ((weights.vectors.T @ features.regimes) * features.cosines).sum(axis=0)
    logits = inverse_temperatures * terms.log_score + cosine_terms
    group_indices = np.searchsorted(features.starts, indices, "right") - 1
    group_count = len(features.starts)
    other_odds = np.add.reduceat(np.exp(logits) * features.sampling_weights, features.starts) + 1e-100
    label_sums = np.add.reduceat(features.labels, features.starts) + np.bincount(
        group_indices, candidates.labels, group_count
    )
    exponents = inverse_temperatures[indices]
    offsets = logits[indices] - exponents * np.log(terms.total[indices])
    background = terms.background[indices]
    defaults = np.array(BlendWeights().intent)

    def compute_loss(vector: np.ndarray) -> tuple[float, np.ndarray]:
        evidence = np.exp(np.minimum(vector @ candidates.features, 30))
        intent_logits = offsets + exponents * np.log(evidence + background)
        odds = np.exp(intent_logits) * candidates.sampling_weights
        odds_sums = other_odds + np.bincount(group_indices, odds, group_count)
        logit_gradient = odds * (label_sums / odds_sums)[group_indices] - candidates.labels
        penalty = _L2_PENALTIES * (vector - defaults)
        loss = label_sums @ np.log(odds_sums) - candidates.labels @ intent_logits + penalty @ (vector - defaults) / 2
        return loss, candidates.features @ (logit_gradient * exponents * evidence / (evidence + background)) + penalty

    return IntentWeights(minimize(compute_loss, defaults, jac=True, method="L-BFGS-B", bounds=_BOUNDS).x, True)


def fit_intent_alone(candidates: IntentCandidates, builder: FeatureBuilder) -> IntentWeights | None:
    """Fit `candidates` against an unfitted blend, in units of a typical case's best evidence from that blend."""
    features = builder.mask_hidden(builder.build_features(HistoryRules())[0])
    weights = Weights.initial(builder.side_count, features.links.shape[1], len(features.counts), 0)
    if not (fitted := fit_intent_weights(candidates, weights, features)):
        return None
    totals = compute_score_terms(weights, features).total * (features.sampling_weights > 0)
    best_totals = np.maximum.reduceat(totals, features.starts)
    if not best_totals.any():
        return None
    fitted.weights[0] -= np.log(np.median(best_totals[best_totals > 0]))
    return fitted._replace(is_in_table_units=False)
