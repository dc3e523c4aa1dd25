"""Selection of the blend's signals and weights on the validation cases."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from warmstart.offline.training.blend.features import MIN_CASES, FeatureBuilder, FeatureScales
from warmstart.offline.training.blend.intent_fitting import IntentCandidates, IntentWeights, fit_intent_weights
from warmstart.offline.training.blend.weights import Features, Weights, fit_weights
from warmstart.offline.training.collaborative.signals import COUNT_NAMES, SHORT_TERM_TABLES
from warmstart.ranking.core.batches import Histories
from warmstart.ranking.model.feedback import DISLIKE, LUKEWARM, get_liked_rows
from warmstart.ranking.model.parts import Factors, HistoryRules, TrendWeights
from warmstart.ranking.users.blend import compute_factor_cosines
from warmstart.ranking.users.history_weights import LONG_TERM
from warmstart.ranking.users.transfer import CrossDomainTransfer
from warmstart.schemas.times import DAY_MS

# Gains are in mean log-likelihood per answer. Vectors add cost to every list, so their threshold is higher.
_MIN_GAIN = 0.002
_MIN_VECTOR_GAIN = 0.005
_MIN_REPEAT_CANDIDATES = 500  # needed to fit the repeat weights
_MIN_TABLE_SHARE = 0.03  # of total link evidence; a table below it is not built


class BlendParameters(NamedTuple):
    """Fitted parameters, in the units of the unnormalised tables. None means the model's default."""

    tables: dict[str, np.ndarray]  # each (2,): the weight of cross-domain links, and of links within a domain
    counts: np.ndarray = np.zeros((2, len(COUNT_NAMES)))
    popularity: np.ndarray | None = None
    vectors: Mapping[str, np.ndarray] = {}
    history: HistoryRules = HistoryRules()
    sequence_share: float = 0.25
    trend: TrendWeights | None = None
    live: np.ndarray | None = None
    repeats: np.ndarray | None = None
    intent: IntentWeights | None = None
    case_counts: tuple[int, int] = (0, 0)  # cases fitted on: (users new to a domain, others)

    @staticmethod
    def default() -> "BlendParameters":
        """Return the parameters used when there is too little data to validate on."""
        weights = {"rated together": 0.25, "short diffusion": 1, "content": 0.02, "taken next": 0.05}
        return BlendParameters({name: np.full(2, weight) for name, weight in weights.items()})


class _RulesFit:
    """The features under one set of history rules, with the weights fitted to them and their loss."""

    def __init__(
        self, builder: FeatureBuilder, rules: HistoryRules, initial_weights: Weights, max_iterations: int
    ) -> None:
        self.rules = rules
        self.features, self.scales = builder.build_features(rules)
        self.loss, self.weights = fit_weights(initial_weights, builder.mask_hidden(self.features), max_iterations)


def fit_parameters(
    builder: FeatureBuilder,
    table_names: Sequence[str],
    factors: Factors,
    get_transfer: Callable[[], CrossDomainTransfer | None],
    is_ordered: bool,
    intent_candidates: IntentCandidates | None = None,
) -> BlendParameters:
    """Fit the history rules, the signal weights and the choice of vectors.

    `get_transfer` is called as late as possible, because it may block until word2vec has finished.
    """
    cases = builder.groups.cases
    initial_weights = Weights.initial(builder.side_count, len(table_names), len(COUNT_NAMES), 0)
    fit = _search_history_rules(builder, initial_weights, is_ordered)
    entry_weights = builder.compute_history_weights(fit.rules).weights[LONG_TERM]
    cosines = {
        "factors": builder.compute_cosines(
            lambda lists: compute_factor_cosines(factors, cases.histories, entry_weights, lists)
        )
    }
    if transfer := get_transfer():
        queries = transfer.build_queries(cases.histories.indptr, get_liked_rows(cases.histories, cases.feedback))
        cosines["word2vec"] = builder.compute_cosines(lambda lists: transfer.compute_cosines(queries, lists))
    vector_names, weights = _select_vectors(builder.mask_hidden(fit.features), fit.weights, cosines)

    features = fit.features._replace(
        cosines=np.array([cosines[name] for name in vector_names]).reshape(-1, len(builder.is_hidden))
    )
    if features.labels[builder.is_hidden].any():  # `hide_seen` can be turned off after training
        _, weights = fit_weights(weights, features, max_iterations=30, only_field="repeats")
    newcomer_count = np.count_nonzero(builder.is_newcomer_case)
    answered_count = len(features.starts)
    return convert_to_table_units(weights, features, fit.scales, table_names)._replace(
        vectors={
            name: weights.vectors[:, index] / weights.inverse_temperature for index, name in enumerate(vector_names)
        },
        history=fit.rules,
        intent=intent_candidates and fit_intent_weights(intent_candidates, weights, features),
        case_counts=(int(newcomer_count), int(answered_count - newcomer_count)),
    )


def _search_history_rules(builder: FeatureBuilder, initial_weights: Weights, is_ordered: bool) -> _RulesFit:
    """Return the best fit from a greedy search over one field of `HistoryRules` after another.

    Each field has up to two directions from its default. The first that lowers the loss is followed while it does.
    """
    cases = builder.groups.cases
    directions_by_field: dict[str, list[tuple[float, ...]]] = {
        "daily_decay": [(0.03, 0.3), (0.0,)] if is_ordered and _has_long_histories(cases.histories) else [],
        "recency_decay": [(0.02, 0.0), (0.5,)] if is_ordered else [],
        "lukewarm": [(0.0,), (0.7,)] if (cases.feedback == LUKEWARM).any() else [],
        "dislike": [(-0.3,)] if (cases.feedback == DISLIKE).any() else [],
    }
    best_fit = _RulesFit(
        builder, HistoryRules() if is_ordered else HistoryRules(recency_decay=0), initial_weights, max_iterations=60
    )
    for field_name, directions in directions_by_field.items():
        starting_fit = best_fit
        for values in directions:
            for value in values:
                rules = replace(best_fit.rules, **{field_name: value})
                fit = _RulesFit(builder, rules, best_fit.weights, max_iterations=12)
                if fit.loss >= best_fit.loss - _MIN_GAIN:
                    break
                best_fit = fit
            if best_fit is not starting_fit:
                break
    return best_fit


def _has_long_histories(histories: Histories) -> bool:
    """Return whether enough `histories` span more than a day to fit the decay by elapsed time."""
    indptr = np.unique(histories.indptr)
    spans_ms = histories.times[indptr[1:] - 1] - histories.times[indptr[:-1]]
    return int(np.count_nonzero(spans_ms > DAY_MS)) >= MIN_CASES


def _select_vectors(
    features: Features, initial_weights: Weights, cosines: Mapping[str, np.ndarray]
) -> tuple[list[str], Weights]:
    """Add each feature of `cosines` that lowers the loss by _MIN_VECTOR_GAIN. Return their names and the weights."""
    selected_names: list[str] = []
    loss, weights = fit_weights(initial_weights, features, max_iterations=40)
    for name in cosines:
        extended_features = features._replace(
            cosines=np.stack([cosines[vector_name] for vector_name in (*selected_names, name)])
        )
        extended_fit = fit_weights(
            weights._replace(vectors=np.pad(weights.vectors, ((0, 0), (0, 1)))), extended_features, max_iterations=40
        )
        if extended_fit[0] < loss - _MIN_VECTOR_GAIN:
            selected_names = [*selected_names, name]
            loss, weights = extended_fit
    return selected_names, weights


def convert_to_table_units(
    weights: Weights, features: Features, scales: FeatureScales, table_names: Sequence[str]
) -> BlendParameters:
    """Convert `weights` from normalised features to table units, and drop tables below _MIN_TABLE_SHARE."""
    contributions = weights.tables * np.abs(features.links).sum(axis=2)
    is_used = contributions > _MIN_TABLE_SHARE * contributions.sum(axis=1, keepdims=True)
    strengths = is_used * weights.tables / scales.links * np.exp(-weights.counts @ scales.counts)[:, None]
    short_term_share = (is_used * contributions)[:, np.isin(table_names, SHORT_TERM_TABLES)].sum() / (
        contributions.sum() + 1e-20
    )
    half_lives = tuple(np.exp(weights.half_lives).tolist())
    exponents = tuple(weights.exponents.tolist())
    lone = np.exp(weights.single_user_damping).item()
    trend = TrendWeights(half_lives, lone, weights.power.item(), exponents, np.exp(weights.support).item())
    # A log without repeats may have been deduplicated, so the default repeat weights are kept.
    repeats = (
        weights.repeats
        if features.labels[features.repeat_indices].any() and len(features.repeat_indices) >= _MIN_REPEAT_CANDIDATES
        else None
    )
    return BlendParameters(
        tables={name: strengths[[0, -1], index] for index, name in enumerate(table_names) if is_used[:, index].any()},
        counts=weights.counts[[0, -1]],
        popularity=np.exp(weights.popularity) / scales.prior,
        sequence_share=float(np.clip(short_term_share, 0.25, 0.75) * (short_term_share > 0)),
        trend=trend if features.surges.any() else None,
        live=np.exp(weights.live) / np.where(scales.live > 0, scales.live, np.inf) if scales.live.any() else None,
        repeats=repeats,
    )
