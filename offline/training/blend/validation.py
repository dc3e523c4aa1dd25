"""Validation cases for the blend: a user's history up to some time, and the items liked afterwards.

With an objective, only conversions are answers.

If the timestamps allow, the log is split at one time and the rest is replayed in steps, so that trends can
be fitted too. Otherwise a sample of users has the latest fifth of their events, or one domain, held out.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from warmstart.offline.data.events import Events, aggregate_events, build_histories, get_conversion_mask
from warmstart.offline.data.interactions import compute_user_indptr, select_rows
from warmstart.offline.data.splits import find_split_time, get_per_user_test_mask
from warmstart.ranking.core.batches import EMPTY_BATCH, Histories
from warmstart.ranking.core.sparse_rows import SparseRows, build_indptr
from warmstart.ranking.live.retention import MAX_ENTRIES_PER_USER, select_recent_entries
from warmstart.ranking.model.feedback import LIKE, NO_FEEDBACK, FeedbackLabeller
from warmstart.ranking.users.history_weights import MAX_WEIGHTED_ENTRIES

MAX_CASES = 12_000
_MAX_COLD_USERS = 3000
_COLD_SHARE = 0.2  # of the users who like items of several domains
# Replayed events are withheld from the tables. They are this share of the log, or up to half of a small log.
_REPLAYED_SHARE = 0.25
_REPLAYED_EVENTS = 25_000
_MAX_STEPS = 120
_MIN_STEPS = 12
_REPLAY_WORK_BUDGET = 3_000_000  # a step costs events + items


class ValidationCases(NamedTuple):
    """A batch of cases, each of which is one user's list in one domain."""

    histories: Histories
    feedback: np.ndarray  # by entry; NO_FEEDBACK in the target domain for a simulated newcomer
    domains: np.ndarray
    answers: SparseRows  # the items in that domain that the user liked later


class ValidationStep(NamedTuple):
    """The cases of one replay step."""

    cases: ValidationCases
    get_activity: Callable[[], Histories]  # returns the histories from which live signals are computed


class ValidationSplit:
    """A split of `events` into training events and validation cases. `split_time` is set if they are replayed."""

    def __init__(
        self, events: Events, labeller: FeedbackLabeller, domain: np.ndarray, hashes: np.ndarray, seed: int
    ) -> None:
        self._events = events
        self._labeller = labeller
        self._domain = domain
        self._hashes = hashes
        self._rng = np.random.default_rng(seed)
        self._is_like = labeller.label_ratings(events.items, events.values) == LIKE
        replayed_share = min(max(_REPLAYED_EVENTS / (len(events.users) + 1), _REPLAYED_SHARE), 0.5)
        self.split_time = find_split_time(events) and find_split_time(events, replayed_share)
        self.is_training: np.ndarray = events.times < self.split_time if self.split_time else ~self._hold_out_by_user()
        """By event, whether the tables are trained on it."""

    def iter_steps(self) -> Iterator[ValidationStep]:
        """Yield the replay steps in time order, or a single step if there is no `split_time`."""
        events = self._events
        is_like = self._is_like
        is_validation_user = np.isin(events.users, events.users[~self.is_training])
        events = select_rows(events, is_validation_user)
        is_like = is_like[is_validation_user]
        is_training = self.is_training[is_validation_user]
        is_answer = is_like & get_conversion_mask(events)
        if not self.split_time:
            cases = self._build_cases(events, is_training, ~is_training & is_answer, 0)
            yield ValidationStep(cases, lambda: EMPTY_BATCH)
            return
        step_count = int(np.clip(_REPLAY_WORK_BUDGET // (len(is_training) + len(self._domain)), _MIN_STEPS, _MAX_STEPS))
        step_starts = np.unique(
            np.quantile(events.times[~is_training], np.arange(step_count) / step_count, method="lower")
        )
        for start, end in pairwise([*step_starts.tolist(), events.times.max() + 1]):
            in_step = (events.times >= start) & (events.times < end)
            users = self._select_earliest_users(events, in_step & is_answer, MAX_CASES // len(step_starts))
            is_step_user = np.isin(events.users, users)
            cases = self._build_step_cases(
                select_rows(events, is_step_user), in_step[is_step_user], is_like[is_step_user]
            )
            yield ValidationStep(cases, partial(self._build_activity, events, self.split_time, start))

    def _build_activity(self, events: Events, split_time: int, now: int) -> Histories:
        """Return the recent histories that a worker would hold at `now`, for a model trained until `split_time`."""
        earlier_ratings = aggregate_events(events, events.times < now)
        users = earlier_ratings.users[compute_user_indptr(earlier_ratings.users)[:-1]]
        return select_recent_entries(
            build_histories(earlier_ratings, users, self._rows, self._hashes, MAX_ENTRIES_PER_USER), split_time - 1
        )

    @property
    def _rows(self) -> np.ndarray:
        return np.arange(len(self._domain), dtype=np.int32)

    def _hold_out_by_user(self) -> np.ndarray:
        """Return a mask of held-out events: one whole domain for some users, and the latest fifth for others."""
        events = self._events
        rng = self._rng
        likes = select_rows(events, self._is_like)
        domain = self._domain[events.items]
        user_domain_keys = rng.permutation(np.unique(likes.users.astype(np.int64) << 16 | self._domain[likes.items]))
        users, first_indices, domain_counts = np.unique(user_domain_keys >> 16, return_index=True, return_counts=True)
        multi_domain_indices = np.flatnonzero(domain_counts > 1)
        cold_indices = rng.permutation(multi_domain_indices)[
            : min(int(len(multi_domain_indices) * _COLD_SHARE), _MAX_COLD_USERS)
        ]
        held_out_domain = np.full(int(events.users.max(initial=-1)) + 1, -1)
        held_out_domain[users[cold_indices]] = user_domain_keys[first_indices[cold_indices]] & 0xFFFF
        warm_users = np.setdiff1d(np.flatnonzero(np.bincount(likes.users) > 1), users[cold_indices])
        if events.types is not None:
            warm_users = np.intersect1d(warm_users, events.users[get_conversion_mask(events)])
        # With enough newcomers the other cases are down-weighted, so fewer of them are needed.
        warm_users = rng.permutation(warm_users)[: MAX_CASES // (4 if len(cold_indices) > 100 else 1)]
        return (held_out_domain[events.users] == domain) | (
            np.isin(events.users, warm_users) & get_per_user_test_mask(events, rng)
        )

    def _select_earliest_users(self, events: Events, mask: np.ndarray, max_users: int) -> np.ndarray:
        """Return the `max_users` users with the earliest events in `mask`, when a step's signals are most current."""
        users, first_indices = np.unique(events.users[mask], return_index=True)
        return users[np.lexsort((self._rng.random(len(users)), events.times[mask][first_indices]))[:max_users]]

    def _build_step_cases(self, events: Events, in_step: np.ndarray, is_like: np.ndarray) -> ValidationCases:
        """Build one case per user, with the history cut at one of the user's likes in the step.

        Half of the returning users are cut before their first like in the step, and all others at a random one.
        With an objective, the cut is no later than the user's last conversion in the step, and all conversions
        from the cut to the end of the step are answers.
        """
        indptr = compute_user_indptr(events.users)
        sizes = np.diff(indptr)
        is_relevant = in_step & is_like & get_conversion_mask(events)
        last_relevant_times = np.repeat(np.maximum.reduceat(events.times * is_relevant, indptr[:-1]), sizes)
        like_indices = np.flatnonzero(in_step & is_like & (events.times <= last_relevant_times))
        like_indptr = np.searchsorted(like_indices, indptr)
        offsets = self._rng.integers(np.diff(like_indptr)) * (
            in_step[indptr[:-1]] | (self._rng.random(len(sizes)) < 0.5)
        )
        cut_indices = like_indices[like_indptr[:-1] + offsets]
        # The answers span a quarter of the history's length, as the latest fifth does in a per-user split.
        horizon_indices = np.minimum(cut_indices + (cut_indices - indptr[:-1]) // 4, indptr[1:] - 1)
        in_history = events.times < np.repeat(events.times[cut_indices], sizes)
        is_answer = is_relevant & ~in_history
        if events.types is None:
            is_answer &= events.times <= np.repeat(events.times[horizon_indices], sizes)
        return self._build_cases(events, in_history, is_answer, _COLD_SHARE)

    def _build_cases(
        self, events: Events, in_history: np.ndarray, is_answer: np.ndarray, cold_share: float
    ) -> ValidationCases:
        """Build one case for each user with an answer, in the domain of a randomly chosen answer.

        For `cold_share` of the users who like another domain, the history in the target domain is masked.
        """
        answer_events = select_rows(events, is_answer)
        users, counts = np.unique(answer_events.users, return_counts=True)
        domains = self._domain[answer_events.items[np.cumsum(counts) - 1 - self._rng.integers(counts)]]
        case_indices = np.repeat(np.arange(len(users)), counts)
        answer_keys = np.unique(
            (case_indices << 32 | answer_events.items)[self._domain[answer_events.items] == domains[case_indices]]
        )
        indptr = build_indptr(np.bincount(answer_keys >> 32, minlength=len(users)))

        histories = build_histories(
            aggregate_events(events, in_history), users, self._rows, self._hashes, 2 * MAX_WEIGHTED_ENTRIES
        )
        feedback = self._labeller.label_histories(histories)
        case_indices = np.repeat(np.arange(len(users)), np.diff(histories.indptr))
        in_target_domain = self._domain[histories.rows] == domains[case_indices]
        likes_other_domain = np.bincount(case_indices, ~in_target_domain & (feedback == LIKE), len(users)) > 0
        is_masked = in_target_domain & (likes_other_domain & (self._rng.random(len(users)) < cold_share))[case_indices]
        feedback[is_masked] = NO_FEEDBACK
        histories = histories._replace(hidden=histories.hidden | is_masked | (feedback < NO_FEEDBACK))
        answer_rows = (answer_keys & 0xFFFFFFFF).astype(np.int32)
        return ValidationCases(
            histories, feedback, domains, SparseRows(indptr, answer_rows, np.ones(len(answer_keys), np.float32))
        )
