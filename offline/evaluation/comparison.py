"""The check of whether a model trained on new data is significantly worse than the current model."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np

from warmstart.offline.data.dataset import Dataset
from warmstart.offline.data.events import Events, Ratings
from warmstart.offline.data.groups import drop_variants
from warmstart.offline.data.interactions import select_rows
from warmstart.offline.data.splits import find_split_time, has_calendar_times
from warmstart.offline.evaluation import metrics
from warmstart.offline.evaluation.event_splits import MAX_QUERIES, mask_latest_fifth, sample_sorted, split_at_time
from warmstart.offline.evaluation.lists import ListGenerator
from warmstart.offline.evaluation.tasks import RelevanceCriteria, Task, build_user_tasks
from warmstart.offline.training.pipeline import train_model
from warmstart.offline.training.progress import Progress
from warmstart.ranking.model.catalogue import Catalogue
from warmstart.ranking.model.model import Model
from warmstart.ranking.ranker import Ranker
from warmstart.schemas.events import Item, ItemChange
from warmstart.schemas.objective import get_retraining_settings
from warmstart.schemas.settings import Settings
from warmstart.schemas.times import format_time, get_current_time_ms

METRIC = "ndcg@50"
MIN_USERS = 30
# Users rate what the current model recommended, which biases the metric in its favour, so a small loss is tolerated.
HELD_OUT_TOLERANCE = 0.05
# On ratings that both were trained on, the model that memorises more scores higher without being better.
# Content alone keeps about three quarters of the metric, so a larger tolerance would accept a failed training.
IN_SAMPLE_TOLERANCE = 0.15


class ComparisonResult(NamedTuple):
    """Whether to accept the new model, with the reason as a sentence for the user."""

    is_accepted: bool
    reason: str
    candidate_model: Model | None = None  # as `previous_model`, it saves the final training from encoding new texts


class _ComparisonSplit(NamedTuple):
    """A split to compare the models on. The first three fields are masks by event."""

    is_training: np.ndarray
    in_history: np.ndarray
    is_test: np.ndarray
    tolerance: float
    description: str


def compare_models(current_model: Model, dataset: Dataset, settings: Settings, progress: Progress) -> ComparisonResult:
    """Train a candidate on `dataset` with the settings of `current_model`, and score both on held-out likes."""
    now_ms = get_current_time_ms()
    dataset = drop_variants(dataset, now_ms)
    events = dataset.events
    rng = np.random.default_rng(current_model.description.training.seed)
    relevance = RelevanceCriteria.from_dataset(dataset, settings.hide_seen, now_ms)
    for split in _iter_splits(events, current_model.description.learned_until, relevance.domain, rng):
        histories = relevance.build_histories(events, split.in_history)
        answers = relevance.select_relevant(events, split.is_test, histories)
        if len(np.unique(answers.users)) >= MIN_USERS:
            break
    else:
        return ComparisonResult(
            True, f"The models were not compared: fewer than {MIN_USERS} users have a like to hold out."
        )

    with progress.track_step("training a candidate model"):
        training_data = replace(dataset, events=select_rows(events, split.is_training))
        training = get_retraining_settings(current_model.description.training, settings)
        candidate_model = train_model(training_data, training, Progress(), previous_model=current_model)
    with progress.track_step("comparing the models"):
        tasks = build_user_tasks("", answers, relevance.domain, relevance.domains, rng)
        # The current model is scored as it serves: with live signals from all of the candidate's training events.
        training_ratings = relevance.build_histories(events, split.is_training)
        current_scores, candidate_scores = (
            _score_users(model, dataset, histories, training_ratings, tasks, settings, now_ms)
            for model in (current_model, candidate_model)
        )
    difference = metrics.estimate_mean(candidate_scores - current_scores, lower_bound=-1)
    is_accepted = difference.high >= -split.tolerance * current_scores.mean()
    return ComparisonResult(
        bool(is_accepted),
        f"The new model is {'not ' if is_accepted else ''}clearly worse: "
        f"{METRIC.upper()} is {candidate_scores.mean():.3f} against {current_scores.mean():.3f} "
        f"(95% interval of the difference {difference.low:+.3f} to {difference.high:+.3f}), "
        f"on likes of {len(current_scores):,} users. {split.description}",
        candidate_model,
    )


def _iter_splits(
    events: Events, learned_until: int, domain: np.ndarray, rng: np.random.Generator
) -> Iterator[_ComparisonSplit]:
    """Yield the splits to compare the models on, least biased first."""
    is_new = events.times > learned_until
    all_events = np.ones(len(events.times), bool)
    if is_new.any() and has_calendar_times(events):
        # The candidate gets at least half of the new events, since they are all that distinguishes it.
        median_time = int(np.quantile(events.times[is_new], 0.5, method="higher"))
        split_time = max(median_time, find_split_time(events, min_test_users=MIN_USERS) or median_time)
        split = split_at_time(events, split_time, domain, rng)
        description = f"Neither model has seen them: they date from {format_time(split_time)} on."
        yield _ComparisonSplit(split.is_training, split.in_history, ~split.in_history, HELD_OUT_TOLERANCE, description)
    is_latest = mask_latest_fifth(events, all_events, rng)
    is_held_out = is_latest & is_new
    is_held_out &= np.isin(events.users, sample_sorted(np.unique(events.users[is_held_out]), 0.5, MAX_QUERIES, rng))
    yield _ComparisonSplit(~is_held_out, ~is_held_out, is_held_out, HELD_OUT_TOLERANCE, "Neither model has seen them.")
    # The current model was trained on these ratings, so the candidate is trained on them too.
    is_held_out = is_latest & ~is_new
    is_held_out &= np.isin(events.users, sample_sorted(np.unique(events.users[is_held_out]), 1, MAX_QUERIES, rng))
    description = "Few ratings are newer, so these were withheld from neither model; that shows only a failed training."
    yield _ComparisonSplit(all_events, ~is_held_out, is_held_out, IN_SAMPLE_TOLERANCE, description)


def _is_changed(trained_item: Item, item: Item) -> bool:
    """Return whether `item` differs from `trained_item` in more than its attributes."""
    return item != msgspec.structs.replace(trained_item, attributes=item.attributes)


def _score_users(
    model: Model,
    dataset: Dataset,
    histories: Ratings,
    training_ratings: Ratings,
    tasks: list[Task],
    settings: Settings,
    now_ms: int,
) -> np.ndarray:
    """Return each user's mean METRIC over their domains, with `model` serving the catalogue of `dataset`."""
    rows = model.ids.get_rows([item.item_id for item in dataset.items])
    changes = [
        ItemChange(item.item_id, item, arrived_at_ms=dataset.arrival_times.get(item.item_id))
        for item, row in zip(dataset.items, rows.tolist(), strict=True)
        if row < 0 or _is_changed(model.get_item(row), item)
    ]
    changes += [
        ItemChange(model.ids.get_id(row), deleted=True) for row in np.setdiff1d(np.arange(model.ids.size), rows)
    ]
    ranker = Ranker(Catalogue(model, settings, now_ms).with_changes(changes, now_ms))
    generator = ListGenerator(ranker, dataset.items, histories, settings.history_size).with_live_signals(
        training_ratings
    )
    scores = np.concatenate(
        [metrics.compute_query_metrics(generator.rank_queries(task, "items"), task.truth)[METRIC] for task in tasks]
    )
    _, user_indices = np.unique(np.concatenate([task.queries for task in tasks]), return_inverse=True)
    return np.bincount(user_indices, scores) / np.bincount(user_indices)
