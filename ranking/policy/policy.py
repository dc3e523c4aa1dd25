"""The policy stage: turns ranked candidates into a batch of finished, truncated lists.

A list is built in sections. The first has the rules' size, and each further one quadruples the length. No
section depends on the requested length, so pages never overlap and the first pages equal the stored list.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from warmstart.ranking.core.batches import RankedLists
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.policy.attribute_index import AttributeIndex
from warmstart.ranking.policy.candidates import CandidateSource
from warmstart.ranking.policy.exploration import EXPLORATION_POSITION, ExplorationScores
from warmstart.ranking.policy.list_building import (
    NO_CAPS,
    CandidateRankings,
    PartialLists,
    append_candidates,
    move_to_positions,
)
from warmstart.ranking.policy.rules import Rules
from warmstart.ranking.policy.score_floor import compute_lowest_scores, drop_low_scores
from warmstart.schemas.rules import MAX_LIST_LENGTH

_GROWTH_FACTOR = 4  # between sections, and from a ranking that the caps exhausted to a deeper one


class ExcludedItems(NamedTuple):
    """Each user's rows that retrieval excludes, and that the policy must not add."""

    hidden: SparseRows
    disliked: SparseRows  # excluded even when pinned


def iter_section_ends(rules: Rules, length: int) -> Iterator[int]:
    """Yield the end position of each section, until one reaches `length`."""
    yield (end := rules.size)
    while end < length:
        yield (end := min(end * _GROWTH_FACTOR, max(MAX_LIST_LENGTH, length)))


class Policy:
    """Applies one list's rules to one batch."""

    def __init__(
        self,
        index: AttributeIndex,
        rules: Rules,
        candidates: CandidateSource,
        excluded: ExcludedItems | None = None,
        exploration_scores: ExplorationScores | None = None,
        is_personalised: np.ndarray | bool = True,
    ) -> None:
        """`is_personalised` marks, by user, the rankings that reflect a taste and so have a score floor under caps."""
        self._is_personalised = is_personalised
        self._catalogue = index.catalogue
        self._rules = rules
        self._candidates = candidates
        self._exploration_scores = exploration_scores
        self._no_exclusions = SparseRows.empty(len(candidates.users), np.int32)
        self._excluded = excluded or ExcludedItems(self._no_exclusions, self._no_exclusions)
        self._caps = index.get_caps(rules.max_per)
        self._primary_rows = self._catalogue.groups.primary_rows
        domain_names = sorted(set(self._catalogue.domains).intersection(rules.domains or self._catalogue.domains))
        self._domains = np.array([self._catalogue.domains.index(name) for name in domain_names], np.int64)

    def build_lists(self, length: int) -> RankedLists:
        """Return lists of shape (users, length). Pinned, explored and `new_share` items have the score NaN."""
        rules = self._rules
        all_users = self._candidates.users
        is_unmodified = not (
            rules.has_caps or rules.pins or rules.new_share or self._exploration_scores or rules.is_trending
        )
        if length <= rules.size and len(self._domains) == 1 and is_unmodified:
            ranked = self._candidates.get_ranking(all_users, rules.get_retrieval_depth(rules.size))
            return RankedLists(*(array[:, self._domains[0], :length] for array in ranked))
        ends = list(iter_section_ends(rules, length))
        items = PartialLists.empty(len(all_users), ends[-1])
        new_items = PartialLists.empty(len(all_users), ends[-1])
        # A list ends with its first incomplete section, although the next one has a lower score floor.
        lengths = np.full((2, len(all_users)), ends[-1])
        for start, end in zip([0, *ends], ends, strict=False):
            min_scores = self._compute_min_scores(end)
            self._fill_lists(new_items, end, min_scores, from_new=True)
            self._append_pinned(items, end)
            pinned_end = items.counts.copy()
            if self._exploration_scores and not start and len(self._domains):
                self._append_exploration_item(items, self._exploration_scores)
            new_start = items.counts.copy()
            new_positions = self._get_new_item_positions(start, end)
            if len(new_positions):
                rankings = _to_unscored_rankings(new_items.rows, all_users, all_users)
                append_candidates(
                    items,
                    rankings,
                    np.minimum(new_start + len(new_positions), end),
                    self._caps,
                    self._primary_rows,
                    self._no_exclusions,
                    False,
                )
            new_end = items.counts.copy()
            self._fill_lists(items, end, min_scores)
            move_to_positions(items, new_start, new_end, new_positions)
            if self._exploration_scores:
                move_to_positions(items, pinned_end, new_start, np.array([EXPLORATION_POSITION]))
            counts = np.array([items.counts, new_items.counts])
            lengths = np.where(counts < end, np.minimum(lengths, counts), lengths)
        for lists, list_lengths in zip((items, new_items), lengths, strict=True):
            lists.rows[np.arange(ends[-1]) >= list_lengths[:, None]] = -1
        # A deeper ranking has slightly different scores, so force them to be non-increasing.
        scores = np.minimum(np.fmin.accumulate(items.scores, axis=1), items.scores)
        return RankedLists(items.rows[:, :length], scores[:, :length], new_items.rows[:, :length])

    def _append_pinned(self, items: PartialLists, end: int) -> None:
        if not self._rules.pins:
            return
        rows = self._catalogue.ids.get_rows(self._rules.pins)
        rows = rows[rows >= 0]
        rows = rows[np.isin(self._catalogue.domain[rows], self._domains)]
        max_lengths = np.full(len(items.counts), end)
        for users, selection in self._candidates.iter_selections(self._candidates.users):
            rankings = _to_unscored_rankings(rows[selection.is_eligible(rows)][None], users, np.zeros_like(users))
            append_candidates(items, rankings, max_lengths, NO_CAPS, self._primary_rows, self._excluded.disliked, False)

    def _append_exploration_item(self, items: PartialLists, exploration_scores: ExplorationScores) -> None:
        """Append each user's best exploration item, unless it already ranks at or above EXPLORATION_POSITION."""
        rules = self._rules
        all_users = self._candidates.users
        domains = self._domains
        in_domains = np.isin(self._catalogue.domain[exploration_scores.rows], domains)
        max_lengths = np.full(len(all_users), rules.size)
        top_rows = self._candidates.get_ranking(all_users, rules.get_retrieval_depth(rules.size)).items[
            :, domains, : EXPLORATION_POSITION // len(domains) + 1
        ]
        for users, selection in self._candidates.iter_selections(all_users):
            is_eligible = selection.is_eligible(selection.get_variants(exploration_scores.rows))
            rows = selection.get_variants(exploration_scores.select_best(users, in_domains & is_eligible))
            rows[(top_rows[users] == rows[:, None, None]).any(axis=(1, 2))] = -1
            rankings = _to_unscored_rankings(rows[:, None], users, np.arange(len(users)))
            append_candidates(items, rankings, max_lengths, self._caps, self._primary_rows, self._no_exclusions, False)

    def _get_new_item_positions(self, start: int, end: int) -> np.ndarray:
        """Return the positions in [start, end) for new items: evenly spaced, repeating every `rules.size` items."""
        size = self._rules.size
        count = round(size * self._rules.new_share)
        positions = np.arange(1, (end // size + 1) * count + 1) * size // max(count, 1) - 1
        return positions[(start <= positions) & (positions < end)]

    def _compute_min_scores(self, end: int) -> np.ndarray:
        """Return each user's score floor for the section that ends at `end`, or 0 if there is none."""
        rules = self._rules
        users = self._candidates.users
        if not (rules.has_caps and rules.min_score_ratio and np.any(self._is_personalised)):
            return np.zeros(len(users))
        ranked = self._candidates.get_ranking(users, rules.get_retrieval_depth(end))
        lowest_scores = compute_lowest_scores(self._candidates, ranked, self._domains, end)
        return np.where(self._is_personalised, rules.min_score_ratio * lowest_scores, 0)

    def _fill_lists(self, lists: PartialLists, end: int, min_scores: np.ndarray, from_new: bool = False) -> None:
        """Extend `lists` to `end` items. If the caps exhaust the ranking, use a deeper one.

        Then only users without a floor in `min_scores` go on with popular items.
        """
        users = self._candidates.users
        depth = self._rules.get_retrieval_depth(end)
        max_lengths = np.full(len(lists.counts), end)
        for attempt_depth in (
            () if self._rules.is_trending else (depth, max(min(depth * _GROWTH_FACTOR, 2 * MAX_LIST_LENGTH), depth))
        ):
            ranked = self._candidates.get_ranking(users, attempt_depth)
            has_more = ((ranked.new if from_new else ranked.items)[:, self._domains, -1] >= 0).any(axis=1)
            if min_scores.any() and not from_new:
                ranked = drop_low_scores(self._candidates, users, ranked, min_scores[users])
            rankings = self._to_candidate_rankings(ranked, from_new, users, np.arange(len(users)))
            append_candidates(lists, rankings, max_lengths, self._caps, self._primary_rows, self._no_exclusions, True)
            users = users[has_more & (lists.counts[users] < end)]
            if not len(users):
                return
        users = users[min_scores[users] <= 0]
        for members, selection in self._candidates.iter_selections(users) if self._rules.seen != "only" else ():
            rankings = self._to_candidate_rankings(
                selection.popularity_ranking, from_new, members, np.zeros_like(members)
            )
            append_candidates(lists, rankings, max_lengths, self._caps, self._primary_rows, self._excluded.hidden, True)

    def _to_candidate_rankings(
        self, ranked: RankedLists, from_new: bool, users: np.ndarray, ranking_indices: np.ndarray
    ) -> CandidateRankings:
        rows = np.ascontiguousarray(ranked.new if from_new else ranked.items)
        scores = np.zeros(rows.shape, np.float32) if from_new else np.ascontiguousarray(ranked.scores)
        return CandidateRankings(rows, scores, self._domains, users, ranking_indices)


def _to_unscored_rankings(rows: np.ndarray, users: np.ndarray, ranking_indices: np.ndarray) -> CandidateRankings:
    """Wrap `rows`, of shape (rankings, depth), as single-domain candidates with zero scores."""
    rows = rows.reshape(len(rows), 1, rows.shape[1])
    return CandidateRankings(rows, np.zeros(rows.shape, np.float32), np.zeros(1, np.int64), users, ranking_indices)
