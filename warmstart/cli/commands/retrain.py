"""`warmstart retrain`: train a new model version from the data in Redis."""

import sys
import time
from argparse import Namespace
from pathlib import Path

from rich.console import Console

from warmstart.cli import redis_export
from warmstart.common.errors import Unavailable, UserError
from warmstart.offline.data import provenance
from warmstart.offline.data.dataset import Dataset
from warmstart.offline.evaluation.comparison import compare_models
from warmstart.offline.training.pipeline import train_model
from warmstart.offline.training.progress import Progress
from warmstart.ranking.model import versions
from warmstart.ranking.model.model import Model
from warmstart.schemas.objective import get_retraining_settings
from warmstart.schemas.settings import Settings
from warmstart.store.coordination import backlog, shared_state
from warmstart.store.redis.client import RedisClient

_MIN_DATA_FRACTION = 0.5  # of the ratings, and of the items, that the current model was trained on
_BACKFILL_TIMEOUT_SECONDS = 5  # the delay before a finished backfill is reported as finished


def run(settings: Settings, options: Namespace) -> None:
    if options.every is None:
        return _retrain(settings, options.force)
    if not 0 < options.every <= 24 * 366:
        raise UserError("--every takes a number of hours, above 0 and up to a year.")
    directory = Path(settings.model)
    interval_seconds = options.every * 3600
    # Schedule from the model's training time, so that frequent restarts cannot postpone retraining indefinitely.
    next_run_time = (
        versions.read_manifest(directory, versions.get_current_version(directory)).description.trained_at / 1000
        + interval_seconds
    )
    while True:
        time.sleep(max(next_run_time - time.time(), 0))
        next_run_time = time.time() + interval_seconds
        try:
            _retrain(settings, options.force)
        except (UserError, Unavailable) as error:
            print(f"warmstart: {error}", file=sys.stderr, flush=True)


def _retrain(settings: Settings, force: bool) -> None:
    """Train and save a version, and make it current if it passes the data and score checks, which `force` skips."""
    directory = Path(settings.model)
    client = RedisClient(settings)
    progress = Progress(Console(stderr=True))
    current_model = versions.load_model(directory)
    training = get_retraining_settings(current_model.description.training, settings)
    initial_state = shared_state.require_state(client)
    if not force:
        _require_no_backfill(client, _BACKFILL_TIMEOUT_SECONDS)
    with progress.track_step("reading Redis"):
        dataset = redis_export.read_dataset(client, current_model, training)
    if not dataset.items:
        raise UserError("Every item has been deleted, so there is nothing to train on.")
    if shared_state.read_state(client).redis_generation != initial_state.redis_generation:
        raise UserError("Redis lost data while it was being read. Retrain once the workers have rebuilt it.")
    if not force:
        _require_no_backfill(client, 0)
        _require_enough_data(current_model, dataset)
    comparison = None if force else compare_models(current_model, dataset, settings, progress)
    # Training reuses this model's sentence vectors.
    previous_model = comparison.candidate_model if comparison and comparison.candidate_model else current_model
    version = versions.save_model(train_model(dataset, training, progress, previous_model), directory)
    print(*dataset.notes, *progress.notes, *([comparison.reason] if comparison else []), sep="\n")
    if versions.get_current_version(directory) != current_model.version:
        outcome = f"is not current, because model {versions.get_current_version(directory)} was made current meanwhile"
    elif comparison and not comparison.is_accepted:
        outcome = f"is not current. `warmstart model use {version}` overrules that"
    else:
        versions.activate_version(directory, version)
        outcome = f"is current in {directory}"
    versions.prune_versions(directory, settings.keep_models)
    print(f"Model {version} {outcome}.", flush=True)


def _require_no_backfill(client: RedisClient, timeout_seconds: float) -> None:
    """Raise `UserError` if a backfill or rebuild is still running after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while backlog.is_catching_up(client):
        if time.monotonic() > deadline:
            raise UserError(
                "A backfill or rebuild is under way, so Redis has only part of the data. "
                "Retrain once the workers have caught up, or use --force."
            )
        time.sleep(0.2)


def _require_enough_data(current_model: Model, dataset: Dataset) -> None:
    """Raise `UserError` if `dataset` has under `_MIN_DATA_FRACTION` of the model's ratings or items."""
    previous_counts = provenance.get_training_counts(current_model)
    for name, previous_count, current_count in (
        ("ratings", previous_counts.ratings, len(dataset.ratings.users)),
        ("items", previous_counts.items, len(dataset.items)),
    ):
        if current_count < previous_count * _MIN_DATA_FRACTION:
            raise UserError(
                f"The data has shrunk: there are {current_count:,} {name}, "
                f"and model {current_model.version} learned from {previous_count:,}. "
                "Backfill with `warmstart send`, or use --force if this is expected."
            )
