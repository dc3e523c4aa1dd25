"""Training of the model parts that the blend ranks with."""

from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from warmstart.offline.data.dataset import Dataset
from warmstart.offline.data.events import Events, aggregate_events, get_conversion_mask
from warmstart.offline.data.interactions import select_rows
from warmstart.offline.training.blend.candidate_groups import CandidateRetriever
from warmstart.offline.training.blend.content_prior import build_content_prior
from warmstart.offline.training.blend.features import MIN_CASES, FeatureBuilder, get_median_row_max
from warmstart.offline.training.blend.fitting import BlendParameters, fit_parameters
from warmstart.offline.training.blend.intent_fitting import fit_intent_alone, split_intent_candidates
from warmstart.offline.training.blend.merging import merge_tables, scale_links
from warmstart.offline.training.blend.validation import ValidationSplit
from warmstart.offline.training.blend.weights import MIN_TREND_SUPPORT
from warmstart.offline.training.collaborative.embeddings import train_embeddings
from warmstart.offline.training.collaborative.influence import get_within_limit_mask
from warmstart.offline.training.collaborative.signals import SHORT_TERM_TABLES, TABLE_NAMES, CollaborativeSignals
from warmstart.offline.training.objective.type_values import train_objective
from warmstart.offline.training.progress import Progress, run_in_background
from warmstart.ranking.core.neighbours import NO_NEIGHBOURS, Neighbours
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.live.counts import drop_recent_counts
from warmstart.ranking.model.feedback import LIKE
from warmstart.ranking.model.parts import (
    PRIOR_LIKES,
    BlendModel,
    BlendWeights,
    HistoryRules,
    Items,
    Popularity,
    TrendWeights,
)
from warmstart.ranking.objective.signals import ObjectiveSignals
from warmstart.ranking.users.streamed_neighbours import SIMILARITY_POWER
from warmstart.ranking.users.transfer import CrossDomainTransfer

_DEFAULTS = BlendWeights()
_MIN_LIVE_WEIGHT_FRACTION = 0.2  # of the defaults: new items may become popular even if none did in the replay
_MAX_VALIDATION_WORD2VEC_LIKES = 400_000  # above this, a second word2vec would dominate training time


def build_content_blend(similar: SparseRows, likes: np.ndarray) -> BlendModel:
    """Return a blend of content and popularity only, used where the paper's ranker has no vector."""
    weight = 0.05 * (float(likes.sum()) + PRIOR_LIKES) / (float(likes.max(initial=0)) + 1)
    history = HistoryRules(recency_decay=0, daily_decay=0, lukewarm=0)
    weights = BlendWeights(popularity=(weight, weight), history=history, to_unrated=_DEFAULTS.from_unrated)
    return BlendModel(weights, NO_NEIGHBOURS, Neighbours.from_sparse_rows(_sharpen_similarities(similar)))


def train_blend(
    dataset: Dataset, signals: CollaborativeSignals, similar: SparseRows, items: Items, seed: int, progress: Progress
) -> tuple[BlendModel, Popularity]:
    """Return the fitted blend and its popularity counts.

    `signals` is built from all ratings, and `similar` holds the content neighbours. The counts include
    recent likes only if a replay has fitted their weights.
    """
    content = _sharpen_similarities(similar)
    parameters = _fit_on_validation(dataset, dataset.events, signals, content, items, seed, progress)
    if dataset.events.types is not None and not (parameters and parameters.tables):
        # Too few conversions are of items outside the user's history, so links are fitted on events of any type.
        untyped_events = dataset.events._replace(types=None)
        untyped_fit = _fit_on_validation(dataset, untyped_events, signals, content, items, seed, progress)
        intent = parameters and parameters.intent
        parameters = (untyped_fit or BlendParameters.default())._replace(repeats=None, intent=intent)
    parameters = parameters or BlendParameters.default()
    tables = signals.build_tables(parameters.tables, signals.is_rated, progress)
    with progress.track_step("Merging tables"):
        blend = assemble_blend(parameters, tables, content, signals, items.domain)
        content_prior = Neighbours.from_sparse_rows(build_content_prior(content, signals.user_counts))
        blend = blend._replace(content_prior=content_prior)
    for line in _format_summary(parameters):
        progress.add_note(line)
    return blend, signals.popularity if parameters.trend else drop_recent_counts(signals.popularity)


def _fit_on_validation(
    dataset: Dataset,
    events: Events,
    full_signals: CollaborativeSignals,
    content: SparseRows,
    items: Items,
    seed: int,
    progress: Progress,
) -> BlendParameters | None:
    """Fit the parameters on a validation split of `events`. Return None with fewer than MIN_CASES cases.

    If nearly all answers are of users' own items, the result has only `intent`, and no tables.
    """
    domain = items.domain
    events = select_rows(events, get_within_limit_mask(events.users))
    validation = ValidationSplit(events, full_signals.labeller, domain, items.ids.hashes, seed)
    if len(np.unique(events.users[~validation.is_training & get_conversion_mask(events)])) < MIN_CASES:
        return None
    training_ratings = aggregate_events(events, validation.is_training)
    learned_until = (validation.split_time or 1) - 1
    trained_objective = train_objective(
        dataset, events, validation.is_training, training_ratings, full_signals.labeller
    )
    objective = ObjectiveSignals(dataset.type_names, trained_objective, learned_until)
    training_ratings = objective.type_values.scale_amounts(training_ratings)
    signals = CollaborativeSignals(training_ratings, full_signals.labeller, dataset.pairs, domain, seed, learned_until)
    likes = select_rows(training_ratings, signals.feedback == LIKE)
    embeddings_future = (
        run_in_background(train_embeddings, likes, domain, seed, progress)
        if len(likes.items) <= _MAX_VALIDATION_WORD2VEC_LIKES
        else None
    )
    with progress.track_step("Replaying" if validation.split_time else "Holding out"):
        steps = list(validation.iter_steps())
    is_query_item = (
        np.bincount(np.concatenate([step.cases.histories.rows for step in steps]), minlength=len(domain)) > 0
    )
    tables = signals.build_tables(TABLE_NAMES, is_query_item, progress)

    with progress.track_step("Fitting the blend"):
        provisional_blend = assemble_blend(_build_uniform_parameters(tables), tables, content, signals, domain)
        popularity = signals.popularity if validation.split_time else drop_recent_counts(signals.popularity)
        retriever = CandidateRetriever(
            provisional_blend, popularity, signals.learned_until, full_signals.labeller, domain, objective
        )
        groups = retriever.retrieve_groups(steps, include_hidden=len(full_signals.repeat_rates) > 0)
        if np.count_nonzero(groups.candidates.sizes) < MIN_CASES:
            return None
        groups, intent_candidates = split_intent_candidates(groups, objective.type_values)
        tables["content"] = content
        builder = FeatureBuilder(
            groups, tables, signals.compute_log_counts(), signals.repeat_rates, domain, bool(validation.split_time)
        )
        if np.count_nonzero(groups.labels[~builder.is_hidden]) < MIN_CASES:
            return intent_candidates and BlendParameters({}, intent=fit_intent_alone(intent_candidates, builder))

        def get_transfer() -> CrossDomainTransfer | None:
            return CrossDomainTransfer(embeddings_future.result(), domain) if embeddings_future else None

        return fit_parameters(
            builder, list(tables), signals.factors, get_transfer, full_signals.is_ordered, intent_candidates
        )


def _build_uniform_parameters(tables: Mapping[str, SparseRows]) -> BlendParameters:
    """Return parameters that weight all tables equally, except the "often" tables, which are powers of others."""
    weights = {name: np.full(2, 1 / get_median_row_max(table)) for name, table in tables.items() if "often" not in name}
    return BlendParameters(weights | {"content": np.full(2, 1.0)}, trend=TrendWeights(support=MIN_TREND_SUPPORT))


def assemble_blend(
    parameters: BlendParameters,
    tables: Mapping[str, SparseRows],
    content: SparseRows,
    signals: CollaborativeSignals,
    domain: np.ndarray,
) -> BlendModel:
    """Merge `tables` and `content` into a BlendModel, normalised so that a median row's largest weight is 1."""
    item_multipliers = np.exp(parameters.counts @ signals.compute_log_counts().T).astype(np.float32)
    used_tables = {name: table for name, table in tables.items() if name in parameters.tables}
    long_term_tables = {name: table for name, table in used_tables.items() if name not in SHORT_TERM_TABLES}
    short_term_tables = {name: table for name, table in used_tables.items() if name in SHORT_TERM_TABLES}
    collaborative = merge_tables(long_term_tables, parameters.tables, item_multipliers, domain, signals.width)
    sequence = merge_tables(short_term_tables, parameters.tables, item_multipliers, domain, signals.width)
    merged_tables = [table for table in (collaborative, sequence) if len(table.keys)]
    unit = max(map(get_median_row_max, merged_tables), default=1.0)
    for table in merged_tables:
        table.weights[:] /= unit

    content_weights = parameters.tables.get("content", np.zeros(2)) / unit
    weights = _build_blend_weights(parameters, unit, max(float(content_weights.max()), _DEFAULTS.to_unrated))
    is_unlinked = collaborative.sizes + sequence.sizes == 0
    return BlendModel(
        weights,
        Neighbours.from_sparse_rows(collaborative),
        Neighbours.from_sparse_rows(
            _build_content_links(content, content_weights, item_multipliers, weights.to_unrated, is_unlinked, domain)
        ),
        Neighbours.from_sparse_rows(sequence),
        signals.factors if "factors" in parameters.vectors else None,
        signals.repeat_rates,
    )


def _sharpen_similarities(similar: SparseRows) -> SparseRows:
    return similar._replace(weights=similar.weights**SIMILARITY_POWER)


def _build_content_links(
    content: SparseRows,
    weights: np.ndarray,
    item_multipliers: np.ndarray,
    to_unrated: float,
    is_unlinked: np.ndarray,
    domain: np.ndarray,
) -> SparseRows:
    """Return `content` at its fitted weights, with a minimum for links from or to items without rating links."""
    min_multipliers = np.where(
        np.repeat(is_unlinked, content.sizes), _DEFAULTS.from_unrated, is_unlinked[content.keys] * to_unrated
    )
    strengths = np.maximum(
        scale_links(content, weights, item_multipliers, domain, 0, len(domain)).weights,
        min_multipliers * content.weights,
    )
    return content.with_weights(strengths)


def _build_blend_weights(parameters: BlendParameters, unit: float, to_unrated: float) -> BlendWeights:
    """Convert `parameters` to the stored BlendWeights, with evidence divided by `unit`."""
    weights = BlendWeights(
        vectors={name: tuple(vector_weights.tolist()) for name, vector_weights in parameters.vectors.items()},
        history=parameters.history,
        trend=parameters.trend or _DEFAULTS.trend,
        sequence_share=parameters.sequence_share,
        to_unrated=to_unrated,
    )
    if parameters.popularity is not None:
        weights = replace(weights, popularity=tuple((parameters.popularity / unit).tolist()))
    if parameters.live is not None:
        min_live_weights = _MIN_LIVE_WEIGHT_FRACTION * np.array([_DEFAULTS.live_together, _DEFAULTS.live_following])
        together, following = np.maximum(parameters.live / unit, min_live_weights).tolist()
        weights = replace(weights, live_together=together, live_following=following)
    if parameters.repeats is not None:
        intercept, *coefficients = parameters.repeats.tolist()
        weights = replace(weights, repeats=(intercept - float(np.log(unit)), *coefficients))
    if parameters.intent is not None:
        intercept, *coefficients = parameters.intent.weights.tolist()
        intent_unit = unit if parameters.intent.is_in_table_units else 1
        weights = replace(weights, intent=(intercept - float(np.log(intent_unit)), *coefficients))
    return weights


def _format_summary(parameters: BlendParameters) -> list[str]:
    if not any(parameters.case_counts):
        return ["Too few ratings to fit the blend on, so it has default weights."]
    newcomer_count, other_count = parameters.case_counts
    signal_names = [*parameters.tables, *parameters.vectors, "popularity"]
    if parameters.history.recency_decay:
        signal_names.append("recency")
    if parameters.history.daily_decay > HistoryRules().daily_decay:
        signal_names.append("elapsed time")
    if parameters.repeats is not None:
        signal_names.append("repeats")
    if parameters.intent is not None:
        signal_names.append("own unconverted items")
    live_note = (
        "Trends and live neighbours were fitted by replaying the end of the data."
        if parameters.trend
        else "The dates allow no replay, so trends and live neighbours have default weights."
    )
    return [
        f"Blend fitted on {newcomer_count:,} lists of users new to a domain and {other_count:,} other lists.",
        f"It uses: {', '.join(signal_names)}.",
        live_note,
    ]
