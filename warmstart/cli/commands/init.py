"""`warmstart init`: create an empty model, for a site that has no data yet."""

import argparse
from pathlib import Path

from rich.console import Console

from warmstart.common.errors import UserError
from warmstart.offline.data.dataset import Dataset
from warmstart.offline.data.events import NO_EVENTS
from warmstart.offline.input.scales import resolve_scales
from warmstart.offline.training.pipeline import train_model
from warmstart.offline.training.progress import Progress
from warmstart.ranking.model import versions
from warmstart.schemas.settings import Settings


def run(settings: Settings, options: argparse.Namespace) -> None:
    directory = Path(settings.model)
    training = settings.get_training_settings()
    domain = settings.default_domain or "items"
    if versions.list_versions(directory):
        raise UserError(
            f"{directory} already has a model. Use `warmstart retrain`, or name another directory with --model."
        )
    scales, default_scale, _ = resolve_scales(training, sorted({domain, *training.domains}), [])
    model = train_model(Dataset([], NO_EVENTS, domain, scales, default_scale), training, Progress(Console(stderr=True)))
    versions.activate_version(directory, version := versions.save_model(model, directory))
    similarity_basis = (
        f"the encoder {model.encoder.source}" if model.encoder else "their words and labels, with no encoder"
    )
    print(f"Model {version} is current in {directory}. It is empty, and compares items by {similarity_basis}.")
    print("Start `warmstart worker`, and send items and ratings. Later, `warmstart retrain` learns more from them.")
