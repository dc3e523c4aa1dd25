"""The evaluation entry point: split once, train once, and score each ranker on each task."""

from collections.abc import Sequence

import msgspec
import numpy as np

from warmstart.common.errors import BadEvent, UserError
from warmstart.offline.data.dataset import Dataset
from warmstart.offline.data.events import Events, Ratings, aggregate_events, get_conversion_mask
from warmstart.offline.data.groups import drop_variants
from warmstart.offline.data.interactions import compute_user_indptr
from warmstart.offline.data.splits import find_split_time, has_event_order
from warmstart.offline.evaluation import summary
from warmstart.offline.evaluation.baselines import TrendingCounts
from warmstart.offline.evaluation.holdout import Holdout, build_holdout
from warmstart.offline.evaluation.lists import ListGenerator, as_paper_model
from warmstart.offline.evaluation.personalisation import measure_personalisation
from warmstart.offline.evaluation.regression_experiment import run_regression_experiment
from warmstart.offline.evaluation.replay import replay_events
from warmstart.offline.evaluation.results import TASK_DESCRIPTIONS, Evaluation
from warmstart.offline.evaluation.scores import BaselineState, ScoredTask
from warmstart.offline.evaluation.tasks import Task
from warmstart.offline.evaluation.transfer_experiment import run_transfer_experiment
from warmstart.offline.training.pipeline import train_model
from warmstart.offline.training.progress import Progress
from warmstart.ranking.features.encoder import EmbedFunction, get_model_encoder
from warmstart.ranking.model.catalogue import Catalogue
from warmstart.ranking.model.model import Model
from warmstart.ranking.ranker import Ranker
from warmstart.schemas.events import Item, ItemChange
from warmstart.schemas.objective import OBJECTIVE_INDEX
from warmstart.schemas.settings import Settings
from warmstart.schemas.times import format_time, get_current_time_ms, parse_date

_MIN_RELIABLE_QUERIES = 30
_REPEAT_WARNING_SHARE = 0.1  # of the events


def evaluate_dataset(
    dataset: Dataset, settings: Settings, progress: Progress, papers: bool = False, split_at: str | None = None
) -> Evaluation:
    """Evaluate the rankers on a holdout of `dataset`.

    `split_at` is a date that overrides the automatic split time. `papers` adds the two papers' experiments.
    """
    now_ms = get_current_time_ms()
    rng = np.random.default_rng(settings.seed)
    dataset = drop_variants(dataset, now_ms)
    events = dataset.events
    split_time = (
        find_split_time(events, min_test_users=_MIN_RELIABLE_QUERIES)
        if split_at is None
        else _parse_split_time(events, split_at)
    )
    with progress.track_step("holding out"):
        holdout = build_holdout(dataset, split_time, settings, now_ms, rng)
    if not holdout.tasks:
        raise UserError(
            "There is too little to hold anything out. Evaluation needs several users with two or more ratings, "
            "or co-views and 20 or more items with content."
        )
    model = train_model(
        holdout.training, msgspec.structs.replace(settings.get_training_settings(), ranker="blend"), progress
    )
    embed = _precompute_embeddings(model, holdout.items[len(holdout.training.items) :])
    generators = _build_generators(model, holdout, settings, now_ms, embed, progress)
    baselines = _build_baselines(holdout)
    scored_tasks = []
    with progress.track_step("ranking", len(holdout.tasks)) as advance:
        for task in holdout.tasks:
            field = "new" if task.name.startswith("new_for") else "items"
            blend, paper = generators[field]
            scored_tasks.append(_score_task(task, field, blend, paper, baselines, len(holdout.training.items)))
            advance(1)
    if split_time is not None:
        ranker = Ranker(Catalogue(model, settings, now_ms), embed)
        scored_tasks = (
            replay_events(holdout, ranker, embed, baselines, settings.history_size, rng, progress) + scored_tasks
        )
    user_count = len(compute_user_indptr(dataset.ratings.users)) - 1
    notes = _build_notes(dataset, holdout)
    if len(holdout.items) > len(holdout.training.items) and not model.regression.fitted:
        notes.append("The paper's regression could not be fitted, so that ranker orders new items by similarity alone.")
    evaluation = Evaluation(
        items=len(dataset.items),
        users=user_count,
        ratings=len(dataset.ratings.users),
        seed=settings.seed,
        tasks=[scored_task.to_result() for scored_task in scored_tasks],
        notes=notes,
        split_at=None if split_time is None else format_time(split_time),
        summary=summary.build_sentences(holdout, scored_tasks),
        examples=summary.sample_examples(holdout, scored_tasks, rng),
    )
    with progress.track_step("measuring personalisation"):
        evaluation.personalisation = measure_personalisation(holdout, generators, rng)
    if papers:
        evaluation.directions = run_transfer_experiment(dataset, model.description, notes, progress)
        with progress.track_step("regressing"):
            evaluation.regression = run_regression_experiment(holdout, settings.seed, notes)
    return evaluation


def _parse_split_time(events: Events, text: str) -> int:
    """Parse `text` as a split time. Raise UserError unless it is a date within the range of `events`."""
    try:
        split_time = parse_date(text)
    except BadEvent:
        raise UserError(
            f"Cannot split at {text[:40]!r}. Give a date, such as 2027-01-31 or 2027-01-31T12:00Z."
        ) from None
    dated_times = events.times[events.times != 0]
    if not len(dated_times):
        raise UserError(
            f"Cannot split at {text}: no rating has a time. Leave the date out to split each user's events."
        )
    if not dated_times.min() < split_time <= dated_times.max():
        first = format_time(int(dated_times.min()))
        last = format_time(int(dated_times.max()))
        raise UserError(f"Cannot split at {text}: the ratings run from {first} to {last}. Choose a date between.")
    return split_time


def _build_generators(
    model: Model, holdout: Holdout, settings: Settings, now_ms: int, embed: EmbedFunction | None, progress: Progress
) -> dict[str, list[ListGenerator]]:
    """Return [blend, paper] generators for the "items" and "new" lists. Only "new" has the held-out items."""
    held_out_items = holdout.items[len(holdout.training.items) :]
    # Ties are shuffled, because input order is not a valid substitute for dates.
    permutation = np.random.default_rng(settings.seed).permutation(len(held_out_items))
    newest_first = sorted((held_out_items[index] for index in permutation), key=Item.get_eligible_from_ms, reverse=True)
    arrivals = [
        ItemChange(item.item_id, msgspec.structs.replace(item, new=True), arrived_at_ms=now_ms - index)
        for index, item in enumerate(newest_first)
    ]
    generators: dict[str, list[ListGenerator]] = {"items": [], "new": []}
    with progress.track_step("adding the held-out items"):
        for ranker_model in (model, as_paper_model(model)):
            base_ranker = Ranker(Catalogue(ranker_model, settings, now_ms), embed)
            ranker_with_new_items = Ranker(base_ranker.catalogue.with_changes(arrivals, now_ms), embed, base_ranker)
            for field, ranker in (("items", base_ranker), ("new", ranker_with_new_items)):
                generators[field].append(ListGenerator(ranker, holdout.items, holdout.histories, settings.history_size))
    return generators


def _precompute_embeddings(model: Model, items: Sequence[Item]) -> EmbedFunction | None:
    """Encode `items` once, and return a function that looks up their vectors. Return None without an encoder."""
    if not items or not (encoder := get_model_encoder(model)):
        return None
    vectors = dict(zip((item.item_id for item in items), encoder(items), strict=True))
    return lambda requested_items: np.array([vectors[item.item_id] for item in requested_items])


def _aggregate_conversions(dataset: Dataset) -> Ratings:
    """Return the ratings of `dataset` from its conversions alone, which are all events if it has no objective."""
    events = dataset.events
    return dataset.ratings if events.types is None else aggregate_events(events, get_conversion_mask(events))


def _build_baselines(holdout: Holdout) -> BaselineState:
    relevance = holdout.relevance
    training = holdout.training
    trending = None
    ratings = _aggregate_conversions(training)
    like_counts = np.bincount(ratings.items[relevance.get_like_mask(ratings)], minlength=len(holdout.items))
    if holdout.split_time is not None:
        trending = TrendingCounts(len(holdout.items))
        trending.add_likes(relevance.select_conversions(training.events))
    allows_repeats = not (relevance.hide_seen and holdout.events.hidden.all())
    return BaselineState(relevance, holdout.histories, like_counts, trending, allows_repeats)


def _score_task(
    task: Task,
    field: str,
    blend: ListGenerator,
    paper: ListGenerator,
    baselines: BaselineState,
    training_item_count: int,
) -> ScoredTask:
    relevance = baselines.relevance
    catalogue = blend.catalogue
    lists = {"blend": [blend.rank_queries(task, field)], "paper": [paper.rank_queries(task, field)]}
    if field == "new":
        pool = catalogue.new_item_pools[catalogue.domains.index(task.domain)]
        return ScoredTask.from_variants(task, len(pool), lists | {"popularity": [blend.rank_newest(task)]})
    is_candidate = relevance.is_listed & (relevance.domain == relevance.domains.index(task.domain))
    is_candidate[training_item_count:] = False
    return ScoredTask.from_variants(
        task, int(is_candidate.sum()), lists | baselines.rank_users(task.queries, is_candidate)
    )


def _build_notes(dataset: Dataset, holdout: Holdout) -> list[str]:
    """Return notes on the tasks that could not be measured and on the limits of this split."""
    is_user_split = holdout.split_time is None
    new_item_requirement = (
        "20 or more items with content in a domain" if is_user_split else "items that came out after the split"
    )
    requirements = {
        "new_to_domain": "several users who like items in two domains",
        "later_ratings": "several users with two or more ratings",
        "unseen_users": "ten or so users with two or more ratings"
        if is_user_split
        else "such users with two or more ratings",
        "new_for_users": f"{new_item_requirement}, and ratings of the newest",
        "new_for_items": f"{new_item_requirement}, and co-views of the newest",
    }
    measured_tasks = {task.name for task in holdout.tasks}
    held_out_items = holdout.items[len(holdout.training.items) :]
    notes = [
        f"Not measured: {TASK_DESCRIPTIONS[name].title.lower()}, which needs {requirement}."
        for name, requirement in requirements.items()
        if name not in measured_tasks
    ]
    if is_user_split and len(dataset.events.users):
        notes.append(
            "Not measured: the replay and the trending list, which need times that compare across users, and "
            f"{_MIN_RELIABLE_QUERIES} users in the last fifth of them. --split-at names a moment anyway."
        )
    if is_user_split and "later_ratings" in measured_tasks and not has_event_order(dataset.events):
        notes.append("The ratings have no order, so a user's last fifth is a random fifth.")
    if undated_count := sum(not item.published_at for item in held_out_items):
        explanation = (
            "were drawn at random" if is_user_split else "count as new because nobody met them before the split"
        )
        notes.append(
            f"{undated_count:,} of the {len(held_out_items):,} held-out items have no date, and {explanation}."
        )
    if not is_user_split and dataset.pairs is not None:
        notes.append("The given co-views have no dates, so they may tell training of what came after the split.")
    if dataset.type_names:
        objective = dataset.type_names[OBJECTIVE_INDEX]
        notes.append(
            f"Only events of the objective, {objective}, are hits, and the popular baselines count only those."
        )
    ratings = _aggregate_conversions(dataset)
    if (
        holdout.relevance.hide_seen
        and (repeat_count := (ratings.interaction_counts - 1)[ratings.hidden].sum())
        > _REPEAT_WARNING_SHARE * ratings.interaction_counts.sum()
    ):
        notes.append(
            f"{repeat_count / ratings.interaction_counts.sum():.0%} of the events are repeats, "
            "which do not count as hits while seen items are hidden. "
            "If items may come back on your site, add --hide-seen false."
        )
    if any(len(task.queries) < _MIN_RELIABLE_QUERIES for task in holdout.tasks):
        notes.append(f"With fewer than {_MIN_RELIABLE_QUERIES} queries, even the intervals are rough.")
    return notes
