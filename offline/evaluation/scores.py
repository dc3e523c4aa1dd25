"""Each ranker's lists for a task, and their metrics."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import vstack

from warmstart.offline.data.events import Ratings
from warmstart.offline.evaluation import metrics
from warmstart.offline.evaluation.baselines import BaselineRanker, TrendingCounts
from warmstart.offline.evaluation.results import RANKERS, TaskResult
from warmstart.offline.evaluation.tasks import RelevanceCriteria, Task

ListVariants = dict[str, list[np.ndarray]]  # by ranker, its lists under each of its settings


class ScoredTask(NamedTuple):
    """A task with each ranker's lists and per-query metrics."""

    task: Task
    candidate_count: int
    lists: dict[str, np.ndarray]  # by ranker, (queries, LIST_LENGTH)
    scores: dict[str, dict[str, np.ndarray]]  # by ranker and metric, one value per query

    @staticmethod
    def from_variants(task: Task, candidate_count: int, variants: ListVariants) -> "ScoredTask":
        """Score each ranker by its variant with the best NDCG@10, which favours the baselines over the blend."""
        lists = {}
        scores = {}
        for name in (name for name in RANKERS if name in variants):
            scored_variants = [
                (variant_lists, metrics.compute_query_metrics(variant_lists, task.truth))
                for variant_lists in variants[name]
            ]
            lists[name], scores[name] = max(
                scored_variants, key=lambda scored_variant: scored_variant[1]["ndcg@10"].sum()
            )
        return ScoredTask(task, candidate_count, lists, scores)

    @staticmethod
    def from_steps(steps: Sequence[tuple[Task, ListVariants]], candidate_count: int) -> "ScoredTask":
        """Score one domain's replay `steps` as a single task."""
        tasks, variants = zip(*steps, strict=True)
        queries = np.concatenate([task.queries for task in tasks])
        truth = vstack([task.truth for task in tasks], "csr")
        stacked = {
            name: list(map(np.vstack, zip(*(step_variants[name] for step_variants in variants), strict=True)))
            for name in variants[0]
        }
        return ScoredTask.from_variants(tasks[0]._replace(queries=queries, truth=truth), candidate_count, stacked)

    def to_result(self) -> TaskResult:
        """Return each metric's mean and confidence interval, and the blend's lead over each other ranker."""
        task = self.task
        scores = self.scores
        rankers = {
            name: {metric: metrics.estimate_mean(values) for metric, values in scores[name].items()}
            | {f"coverage@{k}": metrics.estimate_coverage(ranked[:, :k], self.candidate_count) for k in metrics.CUTOFFS}
            for name, ranked in self.lists.items()
        }
        lead = {
            name: metrics.estimate_mean(scores["blend"]["ndcg@10"] - scores[name]["ndcg@10"], lower_bound=-1)
            for name in scores
            if name != "blend"
        }
        return TaskResult(task.name, task.domain, len(task.queries), self.candidate_count, rankers, lead)


class BaselineState(NamedTuple):
    """The data that the baselines rank from at one point in time."""

    relevance: RelevanceCriteria
    histories: Ratings
    like_counts: np.ndarray  # by item
    trending: TrendingCounts | None  # None without a split time
    allows_repeats: bool  # whether seen items may be recommended again

    def rank_users(self, users: np.ndarray, is_candidate: np.ndarray) -> ListVariants:
        """Return each applicable baseline's lists for `users`, from the items in the mask `is_candidate`."""
        ranker = BaselineRanker(self.histories, users, is_candidate)
        variants = {"popularity": [ranker.rank_by_score(self.like_counts)]}
        if self.trending:
            variants["trending"] = [ranker.rank_by_score(counts) for counts in self.trending.decayed_counts]
        if self.allows_repeats:
            variants["own most taken"] = [
                ranker.rank_by_own_frequency(self.relevance.get_like_mask(self.histories), variants["popularity"][0])
            ]
        return variants
