"""`warmstart evaluate`: measure the rankers on held-out parts of the user's files."""

import argparse

from rich.console import Console

from warmstart.cli.terminal import print_table
from warmstart.common.errors import UserError
from warmstart.offline.evaluation import report, tables
from warmstart.offline.evaluation.run import evaluate_dataset
from warmstart.offline.input.dataset_reader import read_dataset
from warmstart.offline.training.progress import Progress
from warmstart.schemas.settings import Settings


def run(settings: Settings, options: argparse.Namespace) -> None:
    progress = Progress(Console(stderr=True))
    with progress.track_step("reading"):
        dataset = read_dataset(
            settings, items=options.items, ratings=options.ratings, pairs=options.pairs, hierarchy=options.hierarchy
        )
    print("Read", *dataset.notes, sep="\n  ", end="\n\n", flush=True)
    try:  # fail before the long evaluation
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot create the directory {options.out}: {error.strerror}. Choose another --out.") from None

    evaluation = evaluate_dataset(dataset, settings, progress, options.papers, options.split_at)
    result_tables = [
        *map(tables.build_task_table, evaluation.tasks),
        *tables.build_personalisation_tables(evaluation.personalisation),
        *map(tables.build_transfer_table, evaluation.directions),
    ]
    result_tables += tables.build_regression_tables(evaluation.regression) if evaluation.regression else []
    for table in (*result_tables, tables.build_overview_table(evaluation.tasks)):
        print_table(table.title, table.header, table.rows)
        print(table.caption, end="\n\n")
    report_path = report.save_report(evaluation, dataset.notes, options.out)
    figures_path = options.out / report.JSON_FILE_NAME
    print(
        *evaluation.notes,
        "",
        *evaluation.summary,
        "",
        f"The report is {report_path}, and the figures are in {figures_path}.",
        sep="\n",
    )
