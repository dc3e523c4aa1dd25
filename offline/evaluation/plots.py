"""The report's plots, each as the bytes of an SVG file."""

import io
import warnings

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from warmstart.offline.evaluation.metrics import CUTOFFS, Estimate
from warmstart.offline.evaluation.results import RANKERS, RegressionResult, TaskResult, TransferResult

_BLUE = "#0072b2"
_ORANGE = "#e69f00"
_GREY = "#8a8f98"
_GREEN = "#009e73"
_COLOURS = dict(zip(RANKERS, (_BLUE, _ORANGE, _GREY, _GREEN, "#cc79a7"), strict=True))


def plot_task(result: TaskResult) -> bytes:
    """Plot each ranker's recall, precision and NDCG at each cutoff."""
    figure, panels = _create_figure(3, 2.4)
    for axes, (metric, title) in zip(
        panels, (("recall", "Recall"), ("precision", "Precision"), ("ndcg", "NDCG")), strict=True
    ):
        width = 0.8 / len(result.rankers)
        for ranker_index, (ranker, estimates) in enumerate(result.rankers.items()):
            values, errors = _get_error_bars([estimates[f"{metric}@{k}"] for k in CUTOFFS])
            positions = np.arange(len(CUTOFFS)) - 0.4 + width * (ranker_index + 0.5)
            colour = _COLOURS[ranker]
            axes.bar(
                positions, values, 0.92 * width, yerr=errors, color=colour, label=ranker, error_kw={"linewidth": 1}
            )
        axes.set_xticks(range(len(CUTOFFS)), [f"at {k}" for k in CUTOFFS])
        axes.set(title=title, ylim=(0, None))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(RANKERS), frameon=False)
    return _render_svg(figure)


def plot_transfer(directions: list[TransferResult]) -> bytes:
    """Plot recall@100 against the share of common users, with one panel per direction."""
    figure, panels = _create_figure(len(directions), 3.3)
    for axes, direction in zip(panels, directions, strict=True):
        for label, colour, estimates in (
            ("word2vec and M", _ORANGE, direction.transfer),
            ("joint word2vec", _GREEN, direction.joint),
            ("popularity", _GREY, [direction.popularity] * len(direction.shares)),
        ):
            values, low, high = np.array(estimates).T
            axes.plot(direction.shares, values, color=colour, label=label, marker="" if colour == _GREY else "o")
            axes.fill_between(direction.shares, low, high, color=colour, alpha=0.15, linewidth=0)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.set(title=f"{direction.source} to {direction.target}", ylim=(0, None))
        axes.set(xlabel="common users in training", ylabel="recall@100")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(RANKERS), frameon=False)
    return _render_svg(figure)


def plot_regression(result: RegressionResult) -> bytes:
    """Plot the regression's residuals and feature importances."""
    figure, (left, right) = _create_figure(2, 3.0)
    residuals = result.residuals
    box_stats = {
        "whislo": residuals.low_whisker,
        "q1": residuals.first_quartile,
        "med": residuals.median,
        "q3": residuals.third_quartile,
    }
    left.bxp(
        [box_stats | {"whishi": residuals.high_whisker}], widths=0.3, showfliers=False, medianprops={"color": _ORANGE}
    )
    left.axhline(0, color=_GREY, linewidth=0.8, linestyle=":")
    left.set(title="Residuals, without outliers", ylabel="observed less predicted co-views", xticks=[])
    names = sorted(result.importance, key=result.importance.__getitem__)
    right.barh(
        names, [result.importance[name] / (sum(result.importance.values()) or 1) for name in names], color=_ORANGE
    )
    right.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    right.set(title="Importance (LMG)", xlabel="share of R²")
    return _render_svg(figure)


def _get_error_bars(estimates: list[Estimate]) -> tuple[np.ndarray, np.ndarray]:
    """Return the values of `estimates`, and their distances (2, estimates) to the interval bounds."""
    values, low, high = np.array(estimates).T
    return values, np.maximum([values - low, high - values], 0)


def _create_figure(panel_count: int, height_inches: float) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(9.6, height_inches), layout="constrained")
    panels = list(figure.subplots(1, panel_count, squeeze=False)[0])
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _render_svg(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with (
        matplotlib.rc_context({"svg.hashsalt": "warmstart"}),
        warnings.catch_warnings(action="ignore"),
    ):  # ignore layout warnings about long labels
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()
