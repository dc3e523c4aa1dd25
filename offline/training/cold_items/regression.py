"""The published method for new items: ordinary least squares from the seven pair features to co-views."""

import warnings
from typing import NamedTuple

import numpy as np

from warmstart.offline.data.dataset import Pairs
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.features.pair_features import compute_pair_features, get_levels
from warmstart.ranking.features.terms import FIELDS, LANGUAGE, TYPE, compute_term_keys, find_sorted
from warmstart.ranking.features.tokenization import normalise_label
from warmstart.ranking.model.parts import RegressionFit
from warmstart.schemas.events import Item

MAX_LEVELS = 20  # the most frequently shared types and languages get a column each; the rest share one
_MIN_PAIRS = 8  # fewer leave the summary's statistics undefined


class DesignMatrix(NamedTuple):
    """One row per pair and one column per feature or level, without the intercept and without constant columns."""

    columns: np.ndarray  # float32 (pairs, columns)
    names: list[str]
    fields: np.ndarray  # by column, its feature's index in FIELDS
    levels: np.ndarray  # by column, the term of its type or language, or -1
    constant_features: list[str]  # the features that have no column
    has_content: bool  # whether any item has content


def build_design_matrix(items: list[Item], terms: SparseRows, pairs: Pairs) -> DesignMatrix:
    """Return the regression's design matrix for `pairs`. `terms` are the items' terms, weighted by IDF or count."""
    features = compute_pair_features(terms, pairs.a, pairs.b)
    all_columns: list[tuple[np.ndarray, str, int, int]] = []
    for field, name in enumerate(FIELDS):
        values = features[:, field]
        if field in (TYPE, LANGUAGE) and values.any():
            pair_levels = np.where(values > 0, get_levels(terms, field)[pairs.a], -1)
            keys, counts = np.unique(pair_levels[pair_levels >= 0], return_counts=True)
            frequent_keys = np.sort(keys[np.argsort(-counts, kind="stable")[:MAX_LEVELS]])
            texts = sorted({normalise_label(getattr(item, name)) for item in items})
            label_by_key = dict(zip(compute_term_keys(field, texts).tolist(), texts, strict=True))
            columns = [
                (pair_levels == key, f"{name}={label_by_key[key][:40]!r}", field, key) for key in frequent_keys.tolist()
            ]
            columns.append(
                ((pair_levels >= 0) & (find_sorted(frequent_keys, pair_levels) < 0), f"{name}=other", field, -1)
            )
            columns = [column for column in columns if column[0].any()]
            # If every pair has a level, the first is dropped as the reference level.
            all_columns += columns[1:] if values.all() else columns
        elif len(values) and np.ptp(values) > 1e-6:
            all_columns.append((values, name, field, -1))
    fields = np.array([column[2] for column in all_columns], np.int64)
    return DesignMatrix(
        np.column_stack([features[:, :0], *(column[0] for column in all_columns)]),
        [column[1] for column in all_columns],
        fields,
        np.array([column[3] for column in all_columns], np.int64),
        [name for field, name in enumerate(FIELDS) if field not in fields],
        len(terms.keys) > 0,
    )


def fit_regression(design_matrix: DesignMatrix, counts: np.ndarray) -> tuple[RegressionFit, str]:
    """Regress the co-view `counts` on `design_matrix`. Return the fit and a line for the final summary."""
    skip_reason = _get_skip_reason(design_matrix, counts)
    weights = np.zeros(len(design_matrix.names) + 1)
    summary = f"No regression: {skip_reason}.\n"
    note = f"No regression of co-views on content: {skip_reason}."
    if not skip_reason:
        weights, summary, r_squared = _fit_least_squares(design_matrix, counts)
        note = f"Regression of co-views on content: {len(counts):,} pairs, R² {r_squared:.3f}."
        if design_matrix.constant_features:
            note += f" Absent or constant, so without weight: {', '.join(design_matrix.constant_features)}."
    slopes = np.zeros(len(FIELDS), np.float32)
    is_numeric = design_matrix.levels < 0
    slopes[design_matrix.fields[is_numeric]] = weights[1:][is_numeric]
    return RegressionFit(
        fitted=not skip_reason,
        summary=summary,
        weights=dict(zip(["intercept", *design_matrix.names], weights.tolist(), strict=True)),
        slopes=slopes,
        levels=design_matrix.levels[~is_numeric],
        level_slopes=weights[1:][~is_numeric].astype(np.float32),
    ), note


def _get_skip_reason(design_matrix: DesignMatrix, counts: np.ndarray) -> str | None:
    """Return why the regression cannot be fitted, or None if it can."""
    if not design_matrix.has_content:
        return "the items have no text or labels"
    if not len(counts):
        return "no two items of a domain have two viewers in common"
    if not design_matrix.names:
        return "every feature is the same for all pairs"
    if len(counts) < max(_MIN_PAIRS, len(design_matrix.names) + 2):
        return f"only {len(counts)} pairs of items have two viewers in common"
    return None if np.ptp(counts) else "every pair has the same number of co-views"


def _fit_least_squares(design_matrix: DesignMatrix, counts: np.ndarray) -> tuple[np.ndarray, str, float]:
    """Return the OLS coefficients (intercept first), the summary text and R squared."""
    from statsmodels.regression.linear_model import OLS

    with warnings.catch_warnings(action="ignore"):  # about small samples and collinearity, which the summary notes
        fit = OLS(counts.astype(np.float64), np.column_stack([np.ones(len(counts)), design_matrix.columns])).fit()
        summary = fit.summary(yname="co-views", xname=["intercept", *design_matrix.names]).as_text()
    return fit.params, summary + "\n", float(fit.rsquared)
