"""`warmstart train`: train a model version from files and make it current."""

import argparse
import time
from pathlib import Path

from rich.console import Console

from warmstart.offline.input.dataset_reader import read_dataset
from warmstart.offline.input.table import format_count
from warmstart.offline.training.pipeline import train_model
from warmstart.offline.training.progress import Progress
from warmstart.ranking.model import versions
from warmstart.schemas.settings import Settings


def run(settings: Settings, options: argparse.Namespace) -> None:
    start_time = time.monotonic()
    directory = Path(settings.model)
    progress = Progress(Console(stderr=True))
    with progress.track_step("reading"):
        dataset = read_dataset(
            settings,
            items=options.items,
            ratings=options.ratings,
            pairs=options.pairs,
            hierarchy=options.hierarchy,
            default_domain=settings.default_domain or versions.get_default_domain(directory),
        )
    model = train_model(dataset, settings.get_training_settings(), progress)
    with progress.track_step("saving"):
        version = versions.publish_model(model, directory, settings.keep_models)
    for heading, lines in (("Read", dataset.notes), ("Learned", progress.notes)):
        if lines:
            print(heading, *lines, sep="\n  ")
    items_text = format_count(len(dataset.items), "item")
    users_text = format_count(int(dataset.events.users.max(initial=-1)) + 1, "user")
    print(f"In all: {items_text}, and {len(dataset.events.users):,} ratings and views by {users_text}.")
    print(f"Model {version} is current in {directory} ({time.monotonic() - start_time:.1f} s).")
