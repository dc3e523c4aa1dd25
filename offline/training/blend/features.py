"""Per-candidate features of each signal, computed by the kernels that serve the blend."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from warmstart.offline.training.blend.candidate_groups import CandidateGroups
from warmstart.offline.training.blend.weights import Features
from warmstart.offline.training.collaborative.products import get_thread_count
from warmstart.offline.training.collaborative.signals import SHORT_TERM_TABLES
from warmstart.ranking.core.neighbours import Neighbours
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.model.feedback import LIKE
from warmstart.ranking.model.parts import HistoryRules
from warmstart.ranking.objective.intent import select_conversions
from warmstart.ranking.users.history_weights import LONG_TERM, SHORT_TERM, HistoryWeights, compute_history_weights
from warmstart.ranking.users.repeats import compute_repeat_features
from warmstart.ranking.users.retrieval import LinkSource, RetrievalQuery, compute_evidence

MIN_CASES = 50
# A list for a user new to its domain has only cross-domain links, so those cases should decide their weights.
_OTHER_CASES_WEIGHT = 0.3  # total weight of all other cases, relative to the newcomers' total
_MAX_LINKS_PER_ENTRY = 1200


class FeatureScales(NamedTuple):
    """Normalisation constants: the mean subtracted from `counts`, and the divisors of the other features."""

    links: np.ndarray  # (tables,)
    counts: np.ndarray  # (counts,)
    live: np.ndarray  # (2,); 0 for a table without links
    prior: float


class FeatureBuilder:
    """Builds the features of candidate groups for any choice of history rules."""

    def __init__(
        self,
        groups: CandidateGroups,
        tables: Mapping[str, SparseRows],
        counts: np.ndarray,
        repeat_rates: np.ndarray,
        domain: np.ndarray,
        replayed: bool,
    ) -> None:
        """Precompute the features that do not depend on history rules.

        `counts` has shape (items, counts). The trend exponents get features only if `replayed` is true.
        """
        self.groups = groups
        self._domain = domain
        self._case_indices = groups.candidates.row_indices
        self.side_count = min(int(domain.max()) + 1, 2)
        self._sources = [_build_source(name, table) for name, table in tables.items()]
        self._counts = np.ascontiguousarray(counts[groups.candidates.keys].T)
        histories = groups.cases.histories
        feedback = groups.cases.feedback
        trend = groups.trend

        warm_by_domain = self.compute_history_weights(HistoryRules()).warm
        self.is_warm = warm_by_domain[np.arange(len(warm_by_domain)), groups.cases.domains]
        self.is_newcomer_case = warm_by_domain.any(axis=1) & (self.is_warm == 0) & (groups.candidates.sizes > 0)
        labels = groups.labels
        is_newcomer = self.is_newcomer_case[self._case_indices]
        if np.count_nonzero(self.is_newcomer_case) >= MIN_CASES:
            other_weight = min(_OTHER_CASES_WEIGHT * labels[is_newcomer].sum() / (labels[~is_newcomer].sum() + 1), 1)
            labels = labels * np.where(is_newcomer, 1, np.float32(other_weight))

        repeat_histories, repeat_feedback = select_conversions(histories, feedback)
        repeat_indices = np.flatnonzero(np.append(repeat_feedback, 0)[groups.history_indices] == LIKE)
        self.is_hidden = np.append(histories.hidden, False)[groups.history_indices]
        self._live_scales = np.abs(groups.live_evidence).mean(axis=1)
        empty_rows = self._counts[:0]
        centred_logs = trend.log_terms - trend.log_terms.mean(axis=1, keepdims=True)
        self._fixed_features = Features(
            starts=groups.candidates.indptr[:-1][groups.candidates.sizes > 0],
            sampling_weights=groups.candidates.weights,
            labels=labels,
            regimes=(self.is_warm[self._case_indices] == np.arange(2)[:, None]).astype(np.float32),
            links=empty_rows,
            counts=self._counts - self._counts.mean(axis=1, keepdims=True),
            live=groups.live_evidence / np.maximum(self._live_scales[:, None], np.float32(1e-20)),
            repeat_indices=repeat_indices,
            repeats=compute_repeat_features(
                repeat_histories, groups.history_indices[repeat_indices], repeat_rates, groups.likes[repeat_indices]
            ),
            prior=(trend.prior / trend.prior.mean()).astype(np.float32),
            surges=trend.surges.astype(np.float32),
            imputed_shares=trend.imputed_shares.astype(np.float32),
            uncertainties=trend.uncertainties.astype(np.float32),
            is_single_user=trend.is_single_user.astype(np.float32),
            log_terms=(centred_logs * replayed).astype(np.float32),
            log_quality=np.log(trend.quality).astype(np.float32),
            cosines=empty_rows,
        )

    def compute_history_weights(self, rules: HistoryRules) -> HistoryWeights:
        """Return the weights of the cases' history entries under `rules`, with a fixed link depth."""
        cases = self.groups.cases
        domain_count = int(self._domain.max()) + 1
        history_weights = compute_history_weights(
            cases.histories, cases.feedback, self._domain, domain_count, rules, link_budget=0
        )
        return history_weights._replace(depths=np.int32(_MAX_LINKS_PER_ENTRY) * (history_weights.weights != 0))

    def build_features(self, rules: HistoryRules) -> tuple[Features, FeatureScales]:
        """Return the features under `rules`, with `cosines` left empty, and their normalisation constants."""
        cases = self.groups.cases
        weights = self.compute_history_weights(rules)
        in_target_domain = self._domain[cases.histories.rows] == np.repeat(
            cases.domains, np.diff(cases.histories.indptr)
        )
        weights_by_side = [
            weights._replace(depths=weights.depths * side)
            for side in (~in_target_domain, in_target_domain)[-self.side_count :]
        ]
        with ThreadPoolExecutor(get_thread_count()) as pool:
            evidence_by_side = [
                pool.map(
                    partial(self._compute_link_evidence, RetrievalQuery.from_histories(cases.histories, side)),
                    self._sources,
                )
                for side in weights_by_side
            ]
            links = np.array(list(map(list, evidence_by_side)))
        # Repeat candidates get no link evidence in serving. Hidden ones are treated as if they were served.
        links[..., self._fixed_features.repeat_indices] = 0
        link_means = np.abs(links).sum(axis=0).mean(axis=1, keepdims=True) + np.float32(1e-20)
        features = self._fixed_features._replace(
            links=links / link_means, prior=self._fixed_features.prior * weights.shrinkage[self._case_indices]
        )
        return features, FeatureScales(
            link_means[:, 0], self._counts.mean(axis=1), self._live_scales, self.groups.trend.prior.mean()
        )

    def _compute_link_evidence(self, query: RetrievalQuery, source: LinkSource) -> np.ndarray:
        return compute_evidence(query, [source], self.groups.candidates, len(self._domain))

    def compute_cosines(self, score_lists: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Return one cosine per candidate. `score_lists` scores padded lists of shape (cases, 1, candidates)."""
        lists, positions = self.groups.candidates.to_padded()
        return score_lists(lists[:, None])[self._case_indices, 0, positions]

    def mask_hidden(self, features: Features) -> Features:
        """Return `features` with zero weights and labels for candidates that are hidden from their user."""
        is_visible = ~self.is_hidden
        return features._replace(
            sampling_weights=features.sampling_weights * is_visible, labels=features.labels * is_visible
        )


def _build_source(name: str, table: SparseRows) -> LinkSource:
    unit = get_median_row_max(table)
    packed = Neighbours.from_sparse_rows(table._replace(weights=table.weights / np.float32(unit)))
    return LinkSource(packed, SHORT_TERM if name in SHORT_TERM_TABLES else LONG_TERM, unit)


def get_row_maxima(table: SparseRows) -> np.ndarray:
    """Return each row's largest weight, or 0 for an empty row. SciPy's `max` would reorder `table.keys` in place."""
    maxima = np.zeros(len(table.sizes), table.weights.dtype)
    has_entries = table.sizes > 0
    maxima[has_entries] = np.maximum.reduceat(table.weights, table.indptr[:-1][has_entries])
    return maxima


def get_median_row_max(table: SparseRows) -> float:
    """Return the median over non-empty rows of each row's largest weight, or 1 for an empty table."""
    maxima = get_row_maxima(table)[table.sizes > 0]
    return float(np.median(maxima)) if len(maxima) else 1.0
