"""The new-item paper's experiments: regression error, residuals, feature importance and the effect of IDF."""

from itertools import combinations
from math import comb

import numpy as np

from warmstart.offline.data.coviews import count_coviews
from warmstart.offline.data.dataset import Dataset
from warmstart.offline.evaluation import metrics
from warmstart.offline.evaluation.holdout import Holdout
from warmstart.offline.evaluation.results import RegressionResult, Residuals, WeightingResult
from warmstart.offline.evaluation.tasks import Task, get_domain_indices
from warmstart.offline.training.cold_items.regression import DesignMatrix, build_design_matrix, fit_regression
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.features.pair_features import compute_pair_features, get_levels
from warmstart.ranking.features.terms import (
    FIELDS,
    LANGUAGE,
    TYPE,
    Vocabulary,
    extract_terms,
    find_sorted,
    normalise_hierarchy,
)
from warmstart.ranking.model.parts import RegressionFit

_FOLD_COUNT = 3
_MIN_PAIRS = 30
_PAIRS_PER_BLOCK = 500_000


def run_regression_experiment(holdout: Holdout, seed: int, notes: list[str]) -> RegressionResult | None:
    """Compare IDF with term-frequency weighting. If no fit is possible, append why to `notes` and return None."""
    training: Dataset = holdout.training
    term_counts = extract_terms(holdout.items, normalise_hierarchy(training.hierarchy))
    vocabulary = Vocabulary.from_terms(term_counts.select_rows(np.arange(len(training.items))))
    pairs = count_coviews(training, get_domain_indices(training), seed).pairs
    observed = pairs.counts.astype(np.float64)
    permutation = np.random.default_rng(seed).permutation(len(observed))
    tasks = [task for task in holdout.tasks if task.name == "new_for_items"]

    weightings = {}
    marps = {}
    for name, terms in (("term frequency", term_counts), ("idf", vocabulary.weight_by_idf(term_counts))):
        design_matrix = build_design_matrix(holdout.items, terms, pairs)
        regression, note = fit_regression(design_matrix, pairs.counts)
        if not regression.fitted or len(observed) < _MIN_PAIRS:
            notes.append(f"No regression experiment: only {len(observed)} pairs." if regression.fitted else note)
            return None
        if tasks:
            marps[name] = np.concatenate([_compute_marp(holdout, task, terms, regression) for task in tasks])
        importance = compute_lmg_importance(design_matrix, observed)
        error = cross_validate_error(design_matrix.columns, observed, permutation % _FOLD_COUNT)
        weightings[name] = WeightingResult(
            error, sum(importance.values()), metrics.estimate_mean(marps[name]) if tasks else None
        )
    return RegressionResult(
        pairs=len(observed),
        standard_error_of_mean=cross_validate_error(design_matrix.columns[:, :0], observed, permutation % _FOLD_COUNT),
        weightings={name: weightings[name] for name in ("idf", "term frequency")},
        marp_lead=metrics.estimate_mean(marps["idf"] - marps["term frequency"], lower_bound=-1) if tasks else None,
        residuals=summarise_residuals(_compute_residuals(design_matrix.columns, observed, permutation % 10 == 0)),
        importance=importance,
    )


def cross_validate_error(columns: np.ndarray, observed: np.ndarray, folds: np.ndarray) -> float:
    """Return the root mean squared residual, with each fold predicted by a fit on the other `folds`."""
    residuals = np.concatenate([_compute_residuals(columns, observed, folds == fold) for fold in np.unique(folds)])
    return float(np.sqrt(np.mean(residuals**2)))


def compute_lmg_importance(design_matrix: DesignMatrix, observed: np.ndarray) -> dict[str, float]:
    """Return each feature's increase of R squared, averaged over all orders of adding the features (LMG)."""
    correlations = np.corrcoef(design_matrix.columns, observed, rowvar=False)
    features = np.unique(design_matrix.fields).tolist()
    r_squared_by_subset = {}
    for subset in (subset for size in range(len(features) + 1) for subset in combinations(features, size)):
        column_indices = np.flatnonzero(np.isin(design_matrix.fields, subset))
        feature_correlations = correlations[np.ix_(column_indices, column_indices)]
        target_correlations = correlations[column_indices, -1]
        r_squared_by_subset[frozenset(subset)] = (
            target_correlations @ np.linalg.pinv(feature_correlations) @ target_correlations if subset else 0.0
        )
    return {
        FIELDS[feature]: sum(
            float(r_squared_by_subset[preceding | {feature}] - value)
            / (len(features) * comb(len(features) - 1, len(preceding)))
            for preceding, value in r_squared_by_subset.items()
            if feature not in preceding
        )
        for feature in features
    }


def summarise_residuals(residuals: np.ndarray) -> Residuals:
    """Return the box-plot statistics of `residuals`."""
    first_quartile, median, third_quartile = np.percentile(residuals, [25, 50, 75])
    whisker_length = 1.5 * (third_quartile - first_quartile)
    inliers = residuals[(residuals >= first_quartile - whisker_length) & (residuals <= third_quartile + whisker_length)]
    return Residuals(
        *map(
            float,
            (residuals.min(), inliers.min(), first_quartile, median, third_quartile, inliers.max(), residuals.max()),
        )
    )


def _compute_residuals(columns: np.ndarray, observed: np.ndarray, is_test: np.ndarray) -> np.ndarray:
    """Fit least squares on the rows outside the mask `is_test`, and return the residuals of those in it."""
    matrix = np.column_stack([np.ones(len(observed)), columns])
    weights = np.linalg.lstsq(matrix[~is_test], observed[~is_test])[0]
    return observed[is_test] - matrix[is_test] @ weights


def _compute_marp(holdout: Holdout, task: Task, terms: SparseRows, regression: RegressionFit) -> np.ndarray:
    """Return MARp for each query. Scores pair by pair, because the worker's sparse products support only IDF."""
    training_item_count = len(holdout.training.items)
    new_items = training_item_count + np.flatnonzero(
        [item.domain == task.domain for item in holdout.items[training_item_count:]]
    )
    slopes = np.tile(regression.slopes, (len(task.queries), 1))
    for field in (TYPE, LANGUAGE):
        level_indices = find_sorted(regression.levels, get_levels(terms, field)[task.queries])
        slopes[level_indices >= 0, field] = regression.level_slopes[level_indices[level_indices >= 0]]
    lists = np.full((len(task.queries), metrics.LIST_LENGTH), -1)
    block_size = max(_PAIRS_PER_BLOCK // len(new_items), 1)
    for block in (slice(start, start + block_size) for start in range(0, len(lists), block_size)):
        queries = task.queries[block]
        features = compute_pair_features(terms, np.repeat(queries, len(new_items)), np.tile(new_items, len(queries)))
        scores = np.einsum("qnf,qf->qn", features.reshape(len(queries), len(new_items), -1), slopes[block])
        lists[block, : len(new_items)] = new_items[np.argsort(-scores, axis=1, kind="stable")[:, : metrics.LIST_LENGTH]]
    return metrics.compute_query_metrics(lists, task.truth)["marp"]
