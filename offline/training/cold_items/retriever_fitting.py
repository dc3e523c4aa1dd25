"""Fitting of the linear retrievers' weights, by a softmax loss over each cold-start fold's hidden items."""

from collections.abc import Iterable, Mapping

import numpy as np
from scipy.optimize import minimize

from warmstart.offline.training.cold_items.folds import ColdStartFold
from warmstart.ranking.cold_items.content_profiles import build_profiles, select_recent_likes
from warmstart.ranking.cold_items.retrievers import ItemRetriever, UserRetriever

QUERY_SHARE = 0.08  # of a fold's queries; a few linear weights need far fewer than the trees do
_L2_PENALTY = 0.05  # on the distance from the prior; the loss is summed over lists
# Within these bounds, scores stay in the range where `warmstart.ranking.features.matching` sums exactly.
_MAX_WEIGHT = 25
_MAX_WEIGHT_BY_SIGNAL = {"predicted_popularity": 3, "factors": 15}

TrainingExample = tuple[np.ndarray, np.ndarray]  # signals (signals, lists, hidden), and relevance (lists, hidden)


def fit_item_retriever(folds: list[ColdStartFold]) -> dict[str, float]:
    """Return the weights, by signal name, that retrieve new items for an item."""
    return _fit_softmax_weights(map(_build_item_example, folds), ItemRetriever.PRIOR_WEIGHTS)


def fit_user_retriever(folds: list[ColdStartFold]) -> dict[str, float]:
    """Return the weights, by signal name, that retrieve new items for a user."""
    return _fit_softmax_weights(map(_build_user_example, folds), UserRetriever.PRIOR_WEIGHTS)


def _build_item_example(fold: ColdStartFold) -> TrainingExample:
    max_queries = int(QUERY_SHARE * len(fold.query_rows)) + 20
    query_indices = np.flatnonzero(~np.isin(fold.query_rows, fold.hidden_rows))[:max_queries]
    signals = ItemRetriever({}, len(fold.store.index_in_block)).compute_signals(
        *map(fold.store.select, (fold.query_rows[query_indices], fold.hidden_rows))
    )
    return np.stack(list(signals.values())), fold.grades[query_indices]


def _build_user_example(fold: ColdStartFold) -> TrainingExample:
    retriever = UserRetriever({})
    likes = select_recent_likes(fold.histories, UserRetriever.max_likes)
    profiles = build_profiles(retriever, fold.store, likes)
    signals = retriever.compute_signals(profiles, fold.store.select(fold.hidden_rows, retriever.required_features))
    return np.stack(list(signals.values())), fold.liked


def _fit_softmax_weights(examples: Iterable[TrainingExample], prior: Mapping[str, float]) -> dict[str, float]:
    """Minimise the softmax cross-entropy of `examples`, plus an L2 penalty on the distance from `prior`."""
    prior_weights = np.array(list(prior.values()), np.float64)
    signals = []
    relevant_sums = np.zeros(len(prior_weights))  # each signal's sum over the relevant items
    for values, relevance in examples:
        if len(relevance):
            signals.append(values)
            relevant_sums += np.tensordot(values, relevance / relevance.sum(axis=1, keepdims=True, dtype=np.float32), 2)
    # The signals' standard deviations differ a hundredfold, which would slow convergence.
    signal_scales = np.sqrt(
        sum((values.var(axis=2).sum(axis=1) for values in signals), np.full(len(prior_weights), _L2_PENALTY))
    )

    def compute_loss(scaled_weights: np.ndarray) -> tuple[float, np.ndarray]:
        weights = scaled_weights / signal_scales
        loss = _L2_PENALTY * np.square(weights - prior_weights).sum() - weights @ relevant_sums
        gradient = 2 * _L2_PENALTY * (weights - prior_weights) - relevant_sums
        for values in signals:
            scores = np.tensordot(weights.astype(np.float32), values, 1)
            max_scores = scores.max(axis=1, keepdims=True)
            odds = np.exp(scores - max_scores)
            sums = odds.sum(axis=1, keepdims=True)
            loss += (max_scores + np.log(sums)).sum(dtype=np.float64)
            gradient += np.tensordot(values, odds / sums, 2)
        return loss, gradient / signal_scales

    bounds = [
        (0, _MAX_WEIGHT_BY_SIGNAL.get(name, _MAX_WEIGHT) * scale)
        for name, scale in zip(prior, signal_scales, strict=True)
    ]
    result = minimize(
        compute_loss,
        prior_weights * signal_scales,
        jac=True,
        method="L-BFGS-B",
        bounds=bounds,
        options={"maxiter": 40, "ftol": 1e-6},
    )
    return dict(zip(prior, np.round(result.x / signal_scales, 3).tolist(), strict=True))
