"""Replay of the events after the split, in time order, with live signals as in a worker and no retraining.

Before each step, the lists of its active users are scored against their likes in that step.
"""

from collections import defaultdict
from itertools import pairwise

import msgspec
import numpy as np

from warmstart.offline.data.events import get_conversion_mask, pack_user_item_keys
from warmstart.offline.data.interactions import select_rows
from warmstart.offline.evaluation.holdout import Holdout
from warmstart.offline.evaluation.lists import ListGenerator
from warmstart.offline.evaluation.scores import BaselineState, ListVariants, ScoredTask
from warmstart.offline.evaluation.tasks import Task, build_user_tasks
from warmstart.offline.training.progress import Progress
from warmstart.ranking.features.encoder import EmbedFunction
from warmstart.ranking.ranker import Ranker
from warmstart.schemas.events import ItemChange
from warmstart.schemas.times import NEVER

_EVENTS_PER_STEP = 50
_MAX_STEPS = 100
# Each step rebuilds the histories, so a long log gets fewer steps.
_MIN_LONG_LOG_STEPS = 10
_WORK_BUDGET = 100_000_000
_MAX_TOTAL_QUERIES = 10_000  # in each domain, over all steps


def replay_events(
    holdout: Holdout,
    ranker: Ranker,
    embed: EmbedFunction | None,
    baselines: BaselineState,
    history_size: int,
    rng: np.random.Generator,
    progress: Progress,
) -> list[ScoredTask]:
    """Return each domain's scores over all replay steps.

    `ranker` and `baselines` hold the state at the split. The counts of `baselines` are updated in place.
    """
    events = holdout.events
    relevance = holdout.relevance
    arrival_times = _get_arrival_times(holdout)
    is_after_split = events.times >= holdout.split_time
    starts = _get_step_starts(events.times[is_after_split], len(events.times))
    events = select_rows(events, np.isin(events.users, events.users[is_after_split]))
    is_available = np.arange(len(holdout.items)) < len(holdout.training.items)
    is_conversion = get_conversion_mask(events)
    is_like = relevance.get_like_mask(events) & is_conversion
    is_first_interaction = np.zeros(len(is_like), bool)
    first_indices = np.unique(pack_user_item_keys(events)[is_conversion], return_index=True)[1]
    is_first_interaction[np.flatnonzero(is_conversion)[first_indices]] = True
    steps_by_domain: dict[str, list[tuple[Task, ListVariants]]] = defaultdict(list)
    with progress.track_step("replaying", len(starts)) as advance:
        for start, end in pairwise([*starts, NEVER]):
            if arrived_indices := np.flatnonzero(~is_available & (arrival_times < start)).tolist():
                is_available[arrived_indices] = True
                items = (msgspec.structs.replace(holdout.items[index], new=True) for index in arrived_indices)
                changes = [
                    ItemChange(item.item_id, item, arrived_at_ms=int(arrival_time))
                    for item, arrival_time in zip(items, arrival_times[arrived_indices], strict=True)
                ]
                ranker = Ranker(ranker.catalogue.with_changes(changes, ranker.catalogue.now), embed, ranker)
            histories = relevance.build_histories(events, events.times < start)
            in_step = (events.times >= start) & (events.times < end)
            generator = ListGenerator(ranker, holdout.items, histories, history_size).with_live_signals(histories)
            # An item published during the step counts as relevant only in later steps.
            answers = relevance.select_relevant(events, in_step & is_available[events.items], histories)
            for task in build_user_tasks(
                "replay", answers, relevance.domain, relevance.domains, rng, _MAX_TOTAL_QUERIES // len(starts)
            ):
                candidates = (
                    is_available & relevance.is_listed & (relevance.domain == relevance.domains.index(task.domain))
                )
                baseline_lists = baselines._replace(histories=histories).rank_users(task.queries, candidates)
                steps_by_domain[task.domain].append(
                    (task, {"blend": [generator.rank_queries(task, "items")]} | baseline_lists)
                )
            np.add.at(baselines.like_counts, events.items[in_step & is_like & is_first_interaction], 1)
            if baselines.trending:
                baselines.trending.add_likes(select_rows(events, in_step & is_like))
            advance(1)
    candidate_counts = np.bincount(
        relevance.domain[is_available & relevance.is_listed], minlength=len(relevance.domains)
    )
    return [
        ScoredTask.from_steps(steps_by_domain[name], int(size))
        for name, size in zip(relevance.domains, candidate_counts, strict=True)
        if steps_by_domain[name]
    ]


def _get_step_starts(times: np.ndarray, total_event_count: int) -> list[int]:
    """Return the start times of steps with about equal event counts. Events with equal times share a step."""
    step_count = min(
        len(times) // _EVENTS_PER_STEP + 1, _MAX_STEPS, max(_WORK_BUDGET // total_event_count, _MIN_LONG_LOG_STEPS)
    )
    return np.unique(np.sort(times)[np.arange(step_count) * len(times) // step_count]).tolist()


def _get_arrival_times(holdout: Holdout) -> np.ndarray:
    """Return each item's publication time, or the time of its first event if that is earlier."""
    times = np.array([item.get_eligible_from_ms() if item.published_at else NEVER for item in holdout.items])
    np.minimum.at(times, holdout.events.items, holdout.events.times)
    return times
