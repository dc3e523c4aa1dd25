"""An evaluation's results as text tables, for the terminal and the report."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from warmstart.offline.evaluation.metrics import CUTOFFS, Estimate
from warmstart.offline.evaluation.results import (
    HISTORY_TITLES,
    RANKERS,
    TASK_DESCRIPTIONS,
    ExampleList,
    PersonalisationResult,
    RegressionResult,
    TaskResult,
    TransferResult,
)

_METRIC_LABELS = {
    "hit": "Hit rate",
    "recall": "Recall",
    "precision": "Precision",
    "ndcg": "NDCG",
    "marp": "MARp",
    "coverage": "Coverage",
}
_METRICS = [
    "hit@10",
    *(f"{name}@{k}" for name in ("recall", "precision", "ndcg") for k in CUTOFFS),
    "marp",
    *(f"coverage@{k}" for k in CUTOFFS),
]
_PERSONALISATION_MEASURES = {
    "calibration@10": (
        "Calibration@10",
        "How far the categories of the top 10 match those of the user's likes, from 0 to 1. Higher is better.",
    ),
    "off_topic@10": (
        "Off-topic@10",
        "The share of the top 10 that has no category in common with the user's likes. Lower is better.",
    ),
    "popular_overlap@10": (
        "Overlap with the popular list@10",
        "The share of the top 10 that a user without a history gets too. Near 1, the history is being ignored.",
    ),
}


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: list[list[str]]
    caption: str


def build_overview_table(results: Sequence[TaskResult]) -> Table:
    rankers = [name for name in RANKERS if any(name in result.rankers for result in results)]
    rows = [
        [build_task_table(result).title]
        + [_format_estimate(result.rankers[name]["ndcg@10"]) if name in result.rankers else "" for name in rankers]
        for result in results
    ]
    return Table("NDCG@10 at a glance", ["", *rankers], rows, "Brackets hold 95% confidence intervals.")


def build_example_table(example: ExampleList) -> Table:
    marked_titles = [f"{'✓ ' * hit}{title}" for title, hit in zip(example.recommended, example.hits, strict=True)]
    return Table(
        f"{TASK_DESCRIPTIONS[example.task].title}: {example.domain}",
        ["had liked, latest first", "was recommended", "went on to like"],
        list(map(list, zip_longest(example.history, marked_titles, example.liked_later, fillvalue=""))),
        "",
    )


def build_task_table(result: TaskResult) -> Table:
    rows = []
    for metric in _METRICS:
        name, separator, cutoff = metric.partition("@")
        rows.append(
            [
                _METRIC_LABELS[name] + separator + cutoff,
                *(_format_estimate(result.rankers[ranker][metric]) for ranker in result.rankers),
            ]
        )
    leads = "; ".join(
        f"{_describe_lead(lead)} {name} ({_format_estimate(lead, '+')})" for name, lead in result.lead.items()
    )
    return Table(
        f"{TASK_DESCRIPTIONS[result.task].title}: {result.domain}",
        ["", *result.rankers],
        rows,
        f"{result.queries:,} queries, {result.candidates:,} candidates. On NDCG@10 the blend is {leads}.",
    )


def build_personalisation_tables(results: Sequence[PersonalisationResult]) -> list[Table]:
    """Return a table for each measure that some result has."""
    tables = []
    for measure, (title, caption) in _PERSONALISATION_MEASURES.items():
        if measured := [result for result in results if measure in result.rankers["blend"]]:
            rows = [
                [
                    f"{HISTORY_TITLES[result.history]}: {result.domain}",
                    f"{result.queries:,}",
                    *(_format_estimate(estimates.get(measure)) for estimates in result.rankers.values()),
                ]
                for result in measured
            ]
            tables.append(Table(title, ["", "users", *measured[0].rankers], rows, caption))
    return tables


def build_transfer_table(direction: TransferResult) -> Table:
    shares = zip(direction.shares, direction.transfer, direction.joint, strict=True)
    return Table(
        f"Recall@100, {direction.source} to {direction.target}",
        ["common users", "word2vec and M", "joint word2vec"],
        [[f"{share:.0%}", _format_estimate(transfer), _format_estimate(joint)] for share, transfer, joint in shares],
        f"{direction.source_users:,} users in {direction.source}, {direction.target_users:,} in {direction.target}, "
        f"{direction.common_users:,} in both, {direction.queries:,} tested. "
        f"Popularity reaches {_format_estimate(direction.popularity)}.",
    )


def build_regression_tables(result: RegressionResult) -> list[Table]:
    residuals = result.residuals
    lead = result.marp_lead
    rows = [
        [
            name.replace("idf", "IDF"),
            f"{weighting.standard_error:.2f}",
            f"{weighting.r_squared:.4f}",
            _format_estimate(weighting.marp),
        ]
        for name, weighting in result.weightings.items()
    ]
    quartiles = (
        residuals.lowest,
        residuals.first_quartile,
        residuals.median,
        residuals.third_quartile,
        residuals.highest,
    )
    total = sum(result.importance.values()) or 1
    return [
        Table(
            "Regression of co-views",
            ["weighting", "3-fold standard error", "R²", "MARp"],
            [*rows, ["the mean alone", f"{result.standard_error_of_mean:.2f}", "", ""]],
            f"{result.pairs:,} pairs."
            + (
                f" On MARp, IDF is {_describe_lead(lead)} term frequency ({_format_estimate(lead, '+')})."
                if lead
                else ""
            ),
        ),
        Table(
            "Residuals",
            ["", "lowest", "first quartile", "median", "third quartile", "highest"],
            [["co-views", *(f"{value:.2f}" for value in quartiles)]],
            "Observed less predicted, on a tenth of the pairs that the fit did not see.",
        ),
        Table(
            "Importance (LMG)",
            ["feature", "part of R²", "share"],
            [
                [name, f"{importance:.4f}", f"{importance / total:.0%}"]
                for name, importance in sorted(result.importance.items(), key=lambda entry: -entry[1])
            ],
            "A feature that is absent or constant is left out.",
        ),
    ]


def _format_estimate(estimate: Estimate | None, sign: str = "") -> str:
    if estimate is None:
        return "not measured"
    return f"{estimate.value:{sign}.3f} [{estimate.low:{sign}.3f}, {estimate.high:{sign}.3f}]"


def _describe_lead(lead: Estimate) -> str:
    return "ahead of" if lead.low > 0 else "behind" if lead.high < 0 else "not clearly apart from"
