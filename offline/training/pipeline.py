"""The training pipeline, which builds a model from a dataset."""

from functools import partial
from itertools import combinations

import numpy as np
from threadpoolctl import threadpool_limits

from warmstart.common.errors import UserError
from warmstart.offline.data.dataset import Dataset
from warmstart.offline.data.groups import merge_variants
from warmstart.offline.data.interactions import align_order_times, get_domains, select_rows
from warmstart.offline.data.provenance import build_training_input
from warmstart.offline.training.blend.training import build_content_blend, train_blend
from warmstart.offline.training.cold_items.content_training import train_content
from warmstart.offline.training.cold_items.new_items import train_new_items
from warmstart.offline.training.collaborative.embeddings import train_embeddings
from warmstart.offline.training.collaborative.signals import CollaborativeSignals
from warmstart.offline.training.collaborative.support import build_support
from warmstart.offline.training.content.sentences import EncodedTexts, encode_items
from warmstart.offline.training.objective.baskets import count_baskets
from warmstart.offline.training.objective.type_values import format_objective_summary, train_objective
from warmstart.offline.training.progress import Progress, run_in_background
from warmstart.ranking.core.neighbours import MAX_ROWS, Neighbours
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.live.counts import drop_recent_counts
from warmstart.ranking.model.feedback import LIKE, FeedbackLabeller
from warmstart.ranking.model.model import Description, Model, pack_items
from warmstart.ranking.objective.type_values import TypeValues
from warmstart.schemas.settings import Training
from warmstart.schemas.times import UNDATED_END_MS, get_current_time_ms

_MAX_CONCURRENT_TRAINING_SIZE = 2_000_000  # limit on max(ratings, 20 * items) at which two stages fit in memory
_MAX_REPORTED_DOMAIN_PAIRS = 10  # more pairs are summarised in one line


def train_model(
    dataset: Dataset, training_settings: Training, progress: Progress, previous_model: Model | None = None
) -> Model:
    """Train every part of a model on `dataset`.

    `previous_model` is only a cache: its encoder and its vectors of unchanged texts are reused.
    """
    if len(dataset.items) > MAX_ROWS:
        raise UserError(f"A model holds at most {MAX_ROWS:,} items. Split the domains between several models.")
    domains = get_domains(dataset)
    trained_at_ms = get_current_time_ms()
    seed = training_settings.seed
    learned_until = _get_learned_until(dataset, trained_at_ms)
    description = Description(
        training_settings,
        domains,
        dataset.default_domain,
        dict(dataset.scales),
        dataset.default_scale,
        trained_at_ms,
        learned_until,
    )
    items = pack_items(dataset.items, domains, dataset.arrival_times)
    training_input = build_training_input(dataset)
    dataset = align_order_times(merge_variants(dataset))
    labeller = FeedbackLabeller(items.domain, map(description.get_scale, domains))
    objective = train_objective(dataset, dataset.events, slice(None), dataset.ratings, labeller)
    ratings = TypeValues(dataset.type_names, objective.type_values if objective else {}).scale_amounts(dataset.ratings)
    signals = CollaborativeSignals(ratings, labeller, dataset.pairs, items.domain, seed, learned_until)
    likes = select_rows(dataset.ratings, signals.feedback == LIKE)
    embeddings_future = run_in_background(train_embeddings, likes, items.domain, seed, progress)
    popularity = drop_recent_counts(signals.popularity)

    # Every model holds what the published methods need. The blend adds sentence vectors, `blend` and `cold_start`.
    uses_blend = training_settings.ranker == "blend"
    blend = None
    cold_start = None
    encoded_texts = (
        encode_items(dataset.items, training_settings.encoder, previous_model, progress)
        if uses_blend
        else EncodedTexts()
    )
    content = train_content(dataset, items, encoded_texts.sentences, seed, progress)
    features = content.features
    if uses_blend:
        train_cold_items = partial(train_new_items, dataset, features, items, seed, progress)
        blend_progress = progress.with_separate_notes()
        cold_start_result = (
            train_cold_items()
            if max(len(dataset.ratings.items), 20 * len(dataset.items)) > _MAX_CONCURRENT_TRAINING_SIZE
            else None
        )
        with threadpool_limits(1, "blas"):  # the matrix products are small, and other threads use the cores
            cold_start_future = run_in_background(lambda: cold_start_result or train_cold_items())
            blend, popularity = train_blend(dataset, signals, features.similar, items, seed, blend_progress)
            cold_start, features = cold_start_future.result()
        progress.notes += blend_progress.notes
    link_tables: list[Neighbours | SparseRows] = [signals.neighbours, signals.successors]
    link_tables += [blend.collaborative, blend.sequence] if blend else []
    support = build_support(dataset.ratings, signals.feedback == LIKE, dataset.pairs, link_tables, len(dataset.items))
    model = Model(
        description=description,
        items=items,
        input=training_input,
        popularity=popularity,
        neighbours=signals.neighbours,
        successors=signals.successors,
        embeddings=embeddings_future.result(),
        text=content.text,
        sentence_axes=content.sentence_axes,
        embedding_axes=content.embedding_axes,
        features=features,
        ivf=content.ivf,
        regression=content.regression,
        content_blend=build_content_blend(features.similar, popularity.likes),
        blend=blend,
        cold_start=cold_start,
        encoder=encoded_texts.encoder,
        sentences=encoded_texts.sentences,
        support=support,
        objective=objective,
        baskets=count_baskets(dataset.events, labeller),
    )
    if objective:
        progress.add_note(format_objective_summary(objective))
    _report_embedding_coverage(model, progress)
    return model


def _get_learned_until(dataset: Dataset, trained_at_ms: int) -> int:
    """Return the latest event time up to `trained_at_ms` and at least UNDATED_END_MS, or 0 without events.

    Events up to that time count as learned, so a backfill of the training rows has no effect. The lower
    bound covers the timestamps that `send` assigns to undated rows.
    """
    times = dataset.events.times
    return int(times[times <= trained_at_ms].max(initial=UNDATED_END_MS)) if len(times) else 0


def _report_embedding_coverage(model: Model, progress: Progress) -> None:
    """Add summary notes on each domain's word2vec coverage and on the maps between domains."""
    domains = model.description.domains
    common_user_counts = model.embeddings.common_users
    has_vector = model.embeddings.lengths > 0
    for domain_index, domain_name in enumerate(domains):
        in_domain = model.items.domain == domain_index
        if user_count := common_user_counts[domain_index, domain_index]:
            coverage_text = f"{np.count_nonzero(has_vector & in_domain):,} of {np.count_nonzero(in_domain):,} items"
            progress.add_note(f"{domain_name}: word2vec vectors for {coverage_text}, from {user_count:,} users.")
        else:
            progress.add_note(
                f"{domain_name}: no positive ratings, so no word2vec vectors. Content and popularity rank it."
            )
    domain_pairs = list(combinations(np.flatnonzero(common_user_counts.diagonal()), 2))
    if len(domain_pairs) > _MAX_REPORTED_DOMAIN_PAIRS:
        mapped_pair_count = sum(common_user_counts[pair] > 0 for pair in domain_pairs)
        progress.add_note(
            f"{mapped_pair_count:,} of {len(domain_pairs):,} pairs of domains have common users, and so maps."
        )
        return
    for first_domain, second_domain in domain_pairs:
        map_text = (
            f"maps from common users ({common_user_counts[first_domain, second_domain]:,})"
            if common_user_counts[first_domain, second_domain]
            else "no common users, so no maps"
        )
        progress.add_note(f"{domains[first_domain]} and {domains[second_domain]}: {map_text}.")
