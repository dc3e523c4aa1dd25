"""The blend's weights, and the likelihood of the validation answers that fitting maximises.

    evidence = the sum over both sides of (tables · links) * exp(counts · the item's counts)
               + exp(live) · the live tables' links + exp(repeats · features)
    score    = (evidence + exp(popularity) * prior) * the item's factor, as in `warmstart.ranking.live.trend`
    odds     = score ^ inverse_temperature * exp(vectors · cosines)

This is the formula of `warmstart.ranking.users.blend` with its gradient, and a test checks that the two agree.
A link's side is 0 if it comes from another domain, and 1 within one. A regime is 0 for users new to the list's
domain, and 1 for the others.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize

from warmstart.ranking.live.trend import compute_confidences
from warmstart.ranking.model.parts import BlendWeights

# L2 penalties toward the initial weights, in answers per squared unit. An exponent may be fitted on a narrow range
# (as when all items are old) and applied on a wide one, so its penalty is much larger.
_L2_PENALTY = 1.0
_EXPONENT_PENALTY = 200.0
# Only clear evidence lowers the support, and never so far that two users make a trend. The search starts at that
# minimum, since a surge far below the support has no gradient.
_SUPPORT_PENALTY = 5.0
MIN_TREND_SUPPORT = 3.0
# Added to each answer's probability, so that answers far below the top of a list hardly affect the weights.
# It is not added for users new to a domain, since nearly all of their answers are that far down.
_NOISE_PROBABILITY = 0.005
_DEFAULTS = BlendWeights()


class Weights(NamedTuple):
    """The optimised parameters, named as in the module's formula. The field names are the keys of _BOUNDS."""

    tables: np.ndarray  # (sides, tables)
    counts: np.ndarray  # (sides, counts)
    live: np.ndarray  # (2,) logarithms
    repeats: np.ndarray
    popularity: np.ndarray  # (regimes,) logarithms
    half_lives: np.ndarray  # logarithms
    single_user_damping: np.ndarray  # (1,) the logarithm of TrendWeights.lone
    support: np.ndarray  # (1,) the logarithm of TrendWeights.support
    power: np.ndarray  # (1,)
    exponents: np.ndarray
    inverse_temperature: np.ndarray  # (regimes,)
    vectors: np.ndarray  # (regimes, vectors)

    @staticmethod
    def initial(side_count: int, table_count: int, count_feature_count: int, vector_count: int) -> "Weights":
        """Return the starting point of the optimisation, and but for `support` the centre of the L2 penalty."""
        trend = _DEFAULTS.trend
        return Weights(
            tables=np.full((side_count, table_count), 1 / max(table_count, 1)),
            counts=np.zeros((side_count, count_feature_count)),
            live=np.full(2, -2.0),
            repeats=np.array(_DEFAULTS.repeats),
            popularity=np.full(2, -2.0),
            half_lives=np.zeros(len(trend.half_lives)),
            single_user_damping=np.log([trend.lone]),
            support=np.log([MIN_TREND_SUPPORT]),
            power=np.array([trend.power]),
            exponents=np.array(trend.exponents),
            inverse_temperature=np.ones(2),
            vectors=np.zeros((2, vector_count)),
        )

    def flatten(self) -> np.ndarray:
        """Return all fields concatenated into one vector."""
        return np.concatenate([array.ravel() for array in self])

    def unflatten(self, vector: np.ndarray) -> "Weights":
        """Return views of `vector` with the shapes of this instance's fields."""
        segments = np.split(vector, np.cumsum([array.size for array in self])[:-1])
        return Weights(*(segment.reshape(array.shape) for segment, array in zip(segments, self, strict=True)))


# Bounds by field of Weights. Whatever the data says, an item's repeat count and like count never lower its score, and
# a surge of likes has some weight: a replay of a period without surges cannot rule one out.
_BOUNDS: dict[str, tuple[Any, Any]] = {
    "tables": (0, 50),
    "counts": (-2, 2),
    "live": (-7, 4),
    "repeats": ([-20, 0.3, -2, -1, 0, -2, 0, 0], [20, 4, 0.5, 1, 3, 1, 5, 1]),
    "popularity": (-7, 4),
    "half_lives": ([-4, np.log(0.5), -4, -4, -4], 7),
    "single_user_damping": (-6, 0),
    "support": (np.log(MIN_TREND_SUPPORT), np.log(_DEFAULTS.trend.support)),
    "power": (0.6, 1.3),
    "exponents": ([-0.9, -1, 0], [0.5, 0, 3]),
    "inverse_temperature": (0.3, 8),
    "vectors": (0, 20),
}


class Features(NamedTuple):
    """Features scaled to about 1, as float32 with candidates on the last axis. Group n starts at `starts[n]`."""

    starts: np.ndarray
    sampling_weights: np.ndarray  # inverse sampling rates
    labels: np.ndarray
    regimes: np.ndarray  # (2, candidates): 1 in the row that applies
    links: np.ndarray  # (sides, tables, candidates)
    counts: np.ndarray  # (counts, candidates), centred
    live: np.ndarray  # (2, candidates)
    repeat_indices: np.ndarray  # indices of the candidates that the user has interacted with before
    repeats: np.ndarray  # (features, repeat candidates)
    prior: np.ndarray  # times the history's shrinkage
    surges: np.ndarray  # (half-lives, candidates)
    imputed_shares: np.ndarray  # (half-lives, candidates)
    uncertainties: np.ndarray  # (half-lives, candidates)
    is_single_user: np.ndarray  # 1 if the item's surge comes from one user, else 0
    log_terms: np.ndarray  # (exponents, candidates)
    log_quality: np.ndarray
    cosines: np.ndarray  # (vectors, candidates)


class _ScoreTerms(NamedTuple):
    """Intermediate values of the score formula, by candidate."""

    item_multipliers: np.ndarray  # (sides, candidates): exp(counts · ...)
    link_evidence: np.ndarray  # (sides, candidates)
    evidence_mask: np.ndarray  # 0 where dislikes outweigh the likes, and else 1
    repeat_evidence: np.ndarray  # by repeat candidate
    background: np.ndarray
    total: np.ndarray  # evidence plus background
    surges: np.ndarray  # (half-lives, candidates), discounted by their support
    damping: np.ndarray
    surge_sum: np.ndarray
    lift: np.ndarray
    log_score: np.ndarray


def compute_score_terms(weights: Weights, features: Features) -> _ScoreTerms:
    """Evaluate the formula in the module docstring, up to the log score."""
    item_multipliers = np.exp(weights.counts @ features.counts)
    link_evidence = item_multipliers * (weights.tables[:, None] @ features.links)[:, 0]
    evidence = link_evidence.sum(axis=0) + np.exp(weights.live) @ features.live
    repeat_evidence = np.exp(np.minimum(weights.repeats @ features.repeats, 30))
    evidence[features.repeat_indices] += repeat_evidence
    evidence_mask = (evidence >= 0).astype(np.float32)
    background = (np.exp(weights.popularity) @ features.regimes) * features.prior
    total = evidence * evidence_mask + background
    damping = 1 + features.is_single_user * (np.exp(weights.single_user_damping) - 1)
    surges = features.surges * compute_confidences(features.uncertainties, np.exp(weights.support).item())
    # Serving divides the lift by its value without a surge. That is constant in a group, so the softmax ignores it.
    half_life_weights = np.exp(weights.half_lives)
    surge_sum = (half_life_weights @ surges) * damping
    lift = 1 + half_life_weights @ features.imputed_shares + surge_sum
    log_score = (
        np.log(total) + weights.power * np.log(lift) + weights.exponents @ features.log_terms + features.log_quality
    )
    return _ScoreTerms(
        item_multipliers,
        link_evidence,
        evidence_mask,
        repeat_evidence,
        background,
        total,
        surges,
        damping,
        surge_sum,
        lift,
        log_score,
    )


def compute_log_scores(weights: Weights, features: Features) -> np.ndarray:
    """Return each candidate's log score, without the vector term."""
    return compute_score_terms(weights, features).log_score


def compute_softmax_loss(weights: Weights, features: Features) -> tuple[float, Weights]:
    """Return the sum of -label * ln(softmax probability in its group + noise probability), and its gradient."""
    weights = weights.unflatten(weights.flatten().astype(np.float32))
    terms = compute_score_terms(weights, features)
    regimes = features.regimes
    starts = features.starts
    sizes = np.diff(starts, append=len(features.labels))
    inverse_temperatures = weights.inverse_temperature @ regimes
    logits = inverse_temperatures * terms.log_score + ((weights.vectors.T @ regimes) * features.cosines).sum(axis=0)
    logits -= np.repeat(np.maximum.reduceat(logits, starts), sizes)
    odds = np.exp(logits) * features.sampling_weights
    odds_sums = np.add.reduceat(odds, starts) + np.float32(1e-30)
    probabilities = odds / np.repeat(odds_sums, sizes)
    likelihoods = probabilities + np.float32(_NOISE_PROBABILITY) * regimes[1] + np.float32(1e-20)
    loss = -np.sum(features.labels * np.log(likelihoods), dtype=np.float64)

    explained_labels = features.labels * probabilities / likelihoods
    logit_gradient = probabilities * np.repeat(np.add.reduceat(explained_labels, starts), sizes) - explained_labels
    log_score_gradient = logit_gradient * inverse_temperatures
    total_gradient = log_score_gradient / terms.total
    lift_gradient = log_score_gradient * weights.power / terms.lift
    surge_gradient = lift_gradient * terms.damping
    support_slopes = np.exp(weights.half_lives) @ (terms.surges * features.uncertainties)
    evidence_gradient = total_gradient * terms.evidence_mask
    return float(loss), Weights(
        tables=(features.links @ (evidence_gradient * terms.item_multipliers)[:, :, None])[:, :, 0],
        counts=(evidence_gradient * terms.link_evidence) @ features.counts.T,
        live=np.exp(weights.live) * (features.live @ evidence_gradient),
        repeats=features.repeats @ (evidence_gradient[features.repeat_indices] * terms.repeat_evidence),
        popularity=regimes @ (total_gradient * terms.background),
        half_lives=np.exp(weights.half_lives)
        * (terms.surges @ surge_gradient + features.imputed_shares @ lift_gradient),
        single_user_damping=np.array([lift_gradient @ (terms.surge_sum * features.is_single_user)]),
        support=-2 * np.exp(2 * weights.support) * (support_slopes @ surge_gradient),
        power=np.array([log_score_gradient @ np.log(terms.lift)]),
        exponents=features.log_terms @ log_score_gradient,
        inverse_temperature=regimes @ (logit_gradient * terms.log_score),
        vectors=(regimes * logit_gradient) @ features.cosines.T,
    )


def fit_weights(
    initial_weights: Weights, features: Features, max_iterations: int, only_field: str | None = None
) -> tuple[float, Weights]:
    """Minimise the penalised loss with L-BFGS-B. Return the mean loss per answer and the fitted weights.

    If `only_field` is given, all other fields keep their values from `initial_weights`.
    """
    label_sum = float(features.labels.sum())
    centre = Weights.initial(
        len(initial_weights.tables),
        initial_weights.tables.shape[1],
        initial_weights.counts.shape[1],
        initial_weights.vectors.shape[1],
    ).flatten()
    initial_weights.unflatten(centre).support[:] = np.log(_DEFAULTS.trend.support)
    penalties = np.full(len(centre), _L2_PENALTY)
    initial_weights.unflatten(penalties).exponents[:] = _EXPONENT_PENALTY
    initial_weights.unflatten(penalties).support[:] = _SUPPORT_PENALTY

    def compute_objective(vector: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = compute_softmax_loss(initial_weights.unflatten(vector), features)
        penalty = penalties * (vector - centre)
        return (loss + penalty @ (vector - centre) / 2) / label_sum, (gradient.flatten() + penalty) / label_sum

    bounds = [
        [
            np.broadcast_to(bound if only_field in (None, name) else array, array.shape).ravel()
            for bound in _BOUNDS[name]
        ]
        for name, array in initial_weights._asdict().items()
    ]
    options = {"maxiter": max_iterations, "maxcor": 30, "ftol": 1e-6}
    result = minimize(
        compute_objective,
        initial_weights.flatten(),
        jac=True,
        method="L-BFGS-B",
        bounds=np.hstack(bounds).T,
        options=options,
    )
    return float(result.fun), initial_weights.unflatten(result.x)
