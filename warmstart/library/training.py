"""Training and evaluation on files or data frames."""

from dataclasses import dataclass, field
from datetime import date
from html import escape
from os import PathLike
from pathlib import Path
from typing import Any

import polars as pl
from rich.console import Console

from warmstart.cli.configuration import load_settings_with_overrides
from warmstart.library.recommender import Recommender
from warmstart.offline.data.dataset import Dataset
from warmstart.offline.evaluation import report, run
from warmstart.offline.evaluation.results import Evaluation, PersonalisationResult, TaskResult
from warmstart.offline.input.dataset_reader import read_dataset
from warmstart.offline.input.layout import Input
from warmstart.offline.training import pipeline
from warmstart.offline.training.progress import Progress
from warmstart.schemas.settings import Settings

Inputs = Input | list[Input] | tuple[Input, ...] | None


def train(
    ratings: Inputs = None,
    items: Inputs = None,
    *,
    pairs: Inputs = None,
    hierarchy: Inputs = None,
    config: str | PathLike[str] | None = None,
    **settings: Any,
) -> Recommender:
    """Train a model, as `warmstart train` does.

    Each input is a path, a pandas or Polars frame, or a list of those. Additional keyword arguments are
    settings, such as `encoder="none"`. They override the environment and the settings file.
    """
    resolved_settings = load_settings_with_overrides(settings, config)
    progress = Progress(Console(stderr=True))
    dataset = _read_inputs(resolved_settings, ratings=ratings, items=items, pairs=pairs, hierarchy=hierarchy)
    model = pipeline.train_model(dataset, resolved_settings.get_training_settings(), progress)
    return Recommender(model, resolved_settings, [*dataset.notes, *progress.notes])


@dataclass(frozen=True)
class Report:
    """The result of `evaluate`. `str` gives the summary, and a notebook displays the full HTML report."""

    evaluation: Evaluation = field(repr=False)  # the content of evaluation.json
    input_notes: list[str] = field(repr=False)  # what was read and skipped

    @property
    def scores(self) -> pl.DataFrame:
        """One row per task, domain, ranker and measure. `low` and `high` bound a 95% interval."""
        results_by_task: list[tuple[str, TaskResult | PersonalisationResult]] = [
            *((result.task, result) for result in self.evaluation.tasks),
            *((f"history_{result.history}", result) for result in self.evaluation.personalisation),
        ]
        rows = [
            (task, result.domain, ranker, measure, *estimate, result.queries)
            for task, result in results_by_task
            for ranker, estimates in result.rankers.items()
            for measure, estimate in estimates.items()
        ]
        column_names = ["task", "domain", "ranker", "measure", "value", "low", "high", "queries"]
        return pl.DataFrame(rows, column_names, orient="row")

    def save(self, directory: str | PathLike[str]) -> Path:
        """Write report.html and evaluation.json to `directory`, and return the path of report.html."""
        return report.save_report(self.evaluation, self.input_notes, Path(directory))

    def __str__(self) -> str:
        return "\n".join(self.evaluation.summary)

    def _repr_html_(self) -> str:
        # The iframe isolates the report's styles from the notebook.
        page = escape(report.render_report(self.evaluation, self.input_notes))
        return f'<iframe sandbox srcdoc="{page}" style="width: 100%; height: 40rem; border: 0"></iframe>'


def evaluate(
    ratings: Inputs = None,
    items: Inputs = None,
    *,
    pairs: Inputs = None,
    hierarchy: Inputs = None,
    split_at: str | date | None = None,
    config: str | PathLike[str] | None = None,
    **settings: Any,
) -> Report:
    """Train on the earlier events and test on the later ones, as `warmstart evaluate` does.

    The inputs and settings are as in `train`.
    """
    resolved_settings = load_settings_with_overrides(settings, config)
    split_time = split_at.isoformat() if isinstance(split_at, date) else split_at
    dataset = _read_inputs(resolved_settings, ratings=ratings, items=items, pairs=pairs, hierarchy=hierarchy)
    return Report(
        run.evaluate_dataset(dataset, resolved_settings, Progress(Console(stderr=True)), split_at=split_time),
        dataset.notes,
    )


def _read_inputs(settings: Settings, **inputs: Inputs) -> Dataset:
    input_lists: dict[str, Any] = {
        kind: value if isinstance(value, list | tuple) else [value]
        for kind, value in inputs.items()
        if value is not None
    }
    return read_dataset(settings, **input_lists)
