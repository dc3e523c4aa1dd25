"""Candidate groups for the validation cases, retrieved by the serving code with provisional blend weights."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from warmstart.offline.training.blend.validation import ValidationCases, ValidationStep
from warmstart.ranking.core.batches import Histories
from warmstart.ranking.core.sparse_rows import SparseRows, build_indptr
from warmstart.ranking.core.tie_order import TieOrder
from warmstart.ranking.live.signals import LiveSignals
from warmstart.ranking.live.trend import SiteTotals, TrendFeatures, compute_trend_features
from warmstart.ranking.model.feedback import LIKE, FeedbackLabeller
from warmstart.ranking.model.parts import BlendModel, Popularity
from warmstart.ranking.objective.intent import compute_intent_evidence, select_conversions
from warmstart.ranking.objective.signals import NO_OBJECTIVE, ObjectiveSignals
from warmstart.ranking.users.candidates import select_top_candidates
from warmstart.ranking.users.history_weights import LONG_TERM, SHORT_TERM, compute_history_weights, get_link_budget
from warmstart.ranking.users.repeats import compute_repeat_evidence
from warmstart.ranking.users.retrieval import LinkSource, RetrievalQuery, compute_evidence

_CANDIDATES_PER_CASE = 500
_UNSAMPLED_RANKS = 30  # later negatives are subsampled, to leave about _TARGET_CANDIDATE_COUNT in total
_TARGET_CANDIDATE_COUNT = 400_000
_MAX_STRIDE = 16
_POPULARITY_WEIGHT = np.float32(30)  # high, so that popular items are candidates whatever weight is fitted


class CandidateGroups(NamedTuple):
    """One group of candidates per case. The last five fields are indexed by candidate on their last axis."""

    cases: ValidationCases
    candidates: SparseRows  # each weighted by its inverse sampling rate
    labels: np.ndarray  # float32: above 0 for a relevant candidate
    history_indices: np.ndarray  # the candidate's index in the histories if its user has interacted with it, else -1
    live_evidence: np.ndarray  # float32 (2, candidates): evidence from the two live tables
    likes: np.ndarray  # float32: the candidate's like count at the time of its case
    trend: TrendFeatures


class CandidateRetriever:
    """Retrieves candidates. `blend` and `popularity` come from training events up to `learned_until` only."""

    def __init__(
        self,
        blend: BlendModel,
        popularity: Popularity,
        learned_until: int,
        labeller: FeedbackLabeller,
        domain: np.ndarray,
        objective: ObjectiveSignals = NO_OBJECTIVE,
    ) -> None:
        self._blend = blend
        self._objective = objective
        self._popularity = popularity
        self._learned_until = learned_until
        self._labeller = labeller
        self._domain = domain
        self._domain_count = int(domain.max()) + 1
        self._tie_order = TieOrder.from_hashes(domain, len(domain))

    def retrieve_groups(self, steps: Sequence[ValidationStep], include_hidden: bool) -> CandidateGroups:
        """Return the candidate groups of all `steps`. With `include_hidden`, hidden likes can be candidates."""
        case_count = sum(len(step.cases.domains) for step in steps)
        stride = int(np.clip(case_count * _CANDIDATES_PER_CASE // _TARGET_CANDIDATE_COUNT, 4, _MAX_STRIDE))
        return _concatenate_groups([self._retrieve_step_groups(step, include_hidden, stride) for step in steps])

    def _build_live_signals(self, activity: Histories, feedback: np.ndarray) -> LiveSignals:
        trend_weights = self._blend.weights.trend
        return LiveSignals.from_activity(
            self._popularity, self._learned_until, trend_weights, activity, feedback, self._domain, self._tie_order
        )

    def _retrieve_step_groups(self, step: ValidationStep, include_hidden: bool, stride: int) -> CandidateGroups:
        """Retrieve and label the candidates of the cases of `step`.

        Keeps the relevant candidates, the top _UNSAMPLED_RANKS, and one in `stride` of the rest. A case with no
        relevant candidate gets an empty group.
        """
        blend = self._blend
        item_count = len(self._domain)
        weights = self._blend.weights
        activity = step.get_activity()
        activity_feedback = self._labeller.label_histories(activity)
        live_signals = self._build_live_signals(activity, activity_feedback)
        objective = self._objective.with_activity(activity, activity_feedback, item_count)
        cases = step.cases._replace(histories=objective.type_values.scale_amounts(step.cases.histories))
        histories = cases.histories._replace(
            hidden=cases.histories.hidden & ~(include_hidden & (cases.feedback == LIKE))
        )
        link_budget = get_link_budget(_CANDIDATES_PER_CASE // 4, item_count)
        history_weights = compute_history_weights(
            histories, cases.feedback, self._domain, self._domain_count, weights.history, link_budget
        )
        direct_evidence = [
            compute_repeat_evidence(
                *select_conversions(histories, cases.feedback),
                weights.repeats,
                blend.repeat_rates,
                live_signals.counts.likes,
            )
        ]
        if histories.types is not None:
            direct_evidence.append(
                compute_intent_evidence(histories, cases.feedback, weights.intent, objective.type_values)
            )
        live_sources = LinkSource(live_signals.together, LONG_TERM), LinkSource(live_signals.following, SHORT_TERM)
        sources = (
            LinkSource(blend.collaborative),
            LinkSource(blend.sequence, SHORT_TERM),
            LinkSource(blend.content),
            *live_sources,
        )
        popularity_weights = np.repeat(
            _POPULARITY_WEIGHT * history_weights.shrinkage[:, None], self._domain_count, axis=1
        )
        query = RetrievalQuery.from_histories(histories, history_weights, direct_evidence)
        eligible = objective.apply_factors(live_signals.build_eligible_items(self._domain, self._domain_count))
        lists = select_top_candidates(query, sources, eligible, popularity_weights, _CANDIDATES_PER_CASE)[0]
        case_indices = np.arange(len(lists))[:, None]
        ranks = np.arange(_CANDIDATES_PER_CASE)
        lists = lists[case_indices[:, 0], cases.domains]

        answers = cases.answers
        is_relevant = np.isin(case_indices << 32 | lists, answers.row_indices << 32 | answers.keys)
        is_unsampled = is_relevant | (ranks < _UNSAMPLED_RANKS)
        is_selected = (
            (is_unsampled | (ranks % stride == case_indices % stride))
            & (lists >= 0)
            & is_relevant.any(axis=1, keepdims=True)
        )
        candidates = SparseRows(
            build_indptr(is_selected.sum(axis=1)),
            lists[is_selected],
            np.where(is_unsampled, 1, np.float32(stride))[is_selected],
        )
        # Labels are divided by sqrt(answer count), so that heavy users do not dominate.
        labels = (is_relevant / np.sqrt(answers.sizes)[:, None])[is_selected].astype(np.float32)
        evidence = [
            compute_evidence(
                RetrievalQuery.from_histories(histories, history_weights), [source], candidates, item_count
            )
            for source in live_sources
        ]
        trend = compute_trend_features(
            live_signals.counts, candidates.keys, SiteTotals.from_counts(live_signals.counts, self._popularity)
        )
        trend = trend._replace(quality=trend.quality * objective.get_factors(candidates.keys))
        history_indices = _find_history_indices(histories, candidates)
        likes = live_signals.counts.likes[candidates.keys]
        return CandidateGroups(cases, candidates, labels, history_indices, np.array(evidence), likes, trend)


def _find_history_indices(histories: Histories, candidates: SparseRows) -> np.ndarray:
    """Return each candidate's index in `histories`, or -1 if it is not in the history of its case."""
    history_keys = np.repeat(np.arange(len(histories.indptr) - 1), np.diff(histories.indptr)) << 32 | histories.rows
    candidate_keys = candidates.row_indices << 32 | candidates.keys
    order = np.argsort(history_keys)
    indices = np.append(order, -1)[np.searchsorted(history_keys[order], candidate_keys)]
    return np.where(np.append(history_keys, -1)[indices] == candidate_keys, indices, -1)


def _concatenate_groups(step_groups: Sequence[CandidateGroups]) -> CandidateGroups:
    cases, candidates, labels, history_indices, live_evidence, likes, trends = zip(*step_groups, strict=True)
    histories, feedback, domains, answers = zip(*cases, strict=True)
    offsets = np.cumsum([0, *map(len, feedback)])
    indptr = build_indptr(np.concatenate([np.diff(step_histories.indptr) for step_histories in histories]))
    columns = (
        np.concatenate(column) for column in zip(*(step_histories.columns for step_histories in histories), strict=True)
    )
    types = None if histories[0].types is None else np.concatenate([batch.types for batch in histories])
    return CandidateGroups(
        ValidationCases(
            Histories._make([indptr, *columns, None, None, types]),
            np.concatenate(feedback),
            np.concatenate(domains),
            SparseRows.vstack(answers),
        ),
        SparseRows.vstack(candidates),
        np.concatenate(labels),
        np.concatenate(
            [
                np.where(indices >= 0, indices + offset, -1)
                for indices, offset in zip(history_indices, offsets, strict=False)
            ]
        ),
        np.hstack(live_evidence),
        np.concatenate(likes),
        TrendFeatures(*(np.concatenate(column, axis=-1) for column in zip(*trends, strict=True))),
    )
