"""A non-technical summary of an evaluation: a few sentences and some example lists."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from warmstart.offline.evaluation import metrics
from warmstart.offline.evaluation.holdout import Holdout
from warmstart.offline.evaluation.results import BASELINES, ExampleList
from warmstart.offline.evaluation.scores import ScoredTask
from warmstart.schemas.times import format_time

_TASK_INTRODUCTIONS = {
    "replay": "With lists that keep learning, as in production",
    "later_ratings": "With returning users' lists frozen at that point",
    "new_to_domain": "For users trying a domain for the first time",
    "unseen_users": "For users whom training never saw",
    "new_for_users": "Among new items that nobody has rated",
    "new_for_items": "Among the new items shown beside an older one",
}
_BASELINE_DESCRIPTIONS = {
    "popularity": "showing the most liked items",
    "trending": "showing what is trending",
    "own most taken": "showing each user what they take most",
}
_MAX_TASK_SENTENCES = 3
_MIN_QUERIES = 30  # a task with fewer queries gets no sentence
_EXAMPLE_COUNTS = {"later_ratings": 2, "new_to_domain": 1, "unseen_users": 1}
_EXAMPLE_LENGTH = 10  # items


def build_sentences(holdout: Holdout, scored_tasks: Sequence[ScoredTask]) -> list[str]:
    """Return a sentence on the split, up to _MAX_TASK_SENTENCES task comparisons, and a closing caveat."""
    training_count = len(holdout.training.events.users)
    event_count = len(holdout.events.users)
    if holdout.split_time is not None:
        split_text = (
            format_time(holdout.split_time).removesuffix("T00:00:00Z").replace("T", " at ").replace("Z", " UTC")
        )
        test_count = event_count - training_count
        opening = (
            f"Warmstart learned from the {training_count:,} events before {split_text}, "
            f"and was tested on the {test_count:,} since."
        )
    elif event_count:
        opening = (
            f"Warmstart learned from {training_count:,} of the {event_count:,} events, and was tested on the rest. "
            "The dates allow no split at one moment, so it may have seen what others did later: "
            "expect less from a live site."
        )
    else:
        opening = "Warmstart learned from the co-views of the older items, and was tested on the others."
    task_sentences = (
        _describe_task(task_name, [scored_task for scored_task in scored_tasks if scored_task.task.name == task_name])
        for task_name in _TASK_INTRODUCTIONS
    )
    closing = "Past events reflect what people were shown, so only a live test tells what a list will change."
    return [opening, *islice(filter(None, task_sentences), _MAX_TASK_SENTENCES), closing]


def _describe_task(task_name: str, domain_tasks: Sequence[ScoredTask]) -> str | None:
    """Compare the blend with the best baseline over all domains. Return None below _MIN_QUERIES queries."""
    query_count = sum(len(scored_task.task.queries) for scored_task in domain_tasks)
    if query_count < _MIN_QUERIES:
        return None

    def pool_scores(ranker: str, metric: str) -> np.ndarray:
        return np.concatenate([scored_task.scores[ranker][metric] for scored_task in domain_tasks])

    baseline = max(
        (baseline for baseline in BASELINES if baseline in domain_tasks[0].scores),
        key=lambda baseline_name: pool_scores(baseline_name, "ndcg@10").sum(),
    )
    blend_scores = pool_scores("blend", "ndcg@10")
    baseline_scores = pool_scores(baseline, "ndcg@10")
    lead = metrics.estimate_mean(blend_scores - baseline_scores, lower_bound=-1)
    comparison_text = (
        "clearly better" if lead.low > 0 else "clearly worse" if lead.high < 0 else "not clearly different"
    )
    # The ratio is omitted if the baseline's score may be zero.
    ratio = (
        f" ({blend_scores.sum() / baseline_scores.sum():.2f} times the rule's score)"
        if metrics.estimate_mean(baseline_scores).low > 0
        else ""
    )
    relevance_text = "was viewed with it" if task_name == "new_for_items" else "the user went on to like"
    baseline_text = "showing the newest" if task_name.startswith("new_for") else _BASELINE_DESCRIPTIONS[baseline]
    introduction = (
        "For returning users"
        if task_name == "later_ratings" and "trending" not in domain_tasks[0].scores
        else _TASK_INTRODUCTIONS[task_name]
    )
    return (
        f"{introduction}, the first ten recommendations held something that {relevance_text} in "
        f"{pool_scores('blend', 'hit@10').mean():.1%} of {query_count:,} lists. "
        f"The best simple rule, {baseline_text}, managed "
        f"{pool_scores(baseline, 'hit@10').mean():.1%}. Counting the order too, Warmstart is {comparison_text}{ratio}."
    )


def sample_examples(
    holdout: Holdout, scored_tasks: Sequence[ScoredTask], rng: np.random.Generator
) -> list[ExampleList]:
    """Return the lists of randomly sampled users from each task's largest domain."""

    def get_titles(item_indices: np.ndarray) -> list[str]:
        return [
            (holdout.items[index].title or holdout.items[index].item_id)[:120]
            for index in item_indices[:_EXAMPLE_LENGTH].tolist()
        ]

    histories = holdout.histories
    examples = []
    is_like = holdout.relevance.get_like_mask(histories)
    for task_name, count in _EXAMPLE_COUNTS.items():
        if domain_tasks := [scored_task for scored_task in scored_tasks if scored_task.task.name == task_name]:
            task, _, lists, _ = max(domain_tasks, key=lambda scored_task: len(scored_task.task.queries))
            for index in rng.permutation(len(task.queries))[:count]:
                liked_items = histories.items[(histories.users == task.queries[index]) & is_like][::-1]
                recommended = lists["blend"][index, :_EXAMPLE_LENGTH]
                relevant = task.truth[[index]].indices
                recommended = recommended[recommended >= 0]
                relevant = relevant[np.argsort(~np.isin(relevant, recommended), kind="stable")]
                examples.append(
                    ExampleList(
                        task_name,
                        task.domain,
                        get_titles(liked_items),
                        get_titles(recommended),
                        np.isin(recommended, relevant).tolist(),
                        get_titles(relevant),
                    )
                )
    return examples
