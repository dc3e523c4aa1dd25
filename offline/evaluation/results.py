"""The result types of an evaluation, which define the format of its JSON file."""

from typing import NamedTuple

from msgspec import Struct

from warmstart.offline.evaluation.metrics import Estimate

RANKERS = ("blend", "paper", "popularity", "trending", "own most taken")
BASELINES = RANKERS[2:]


class TaskDescription(NamedTuple):
    title: str
    time_split: str  # the description for a split at one time
    user_split: str  # the description for a per-user split


TASK_DESCRIPTIONS = {
    "replay": TaskDescription(
        "Replay in order of time",
        "The events after the split were played in steps, with no retraining. Before each step, users' lists were "
        "scored against what they liked in it. The blend and the rules kept learning, as a worker does.",
        "",
    ),
    "later_ratings": TaskDescription(
        "Later ratings",
        "Returning users' lists as they stood at the split, against all that they liked afterwards.",
        "The last fifth of these users' ratings was hidden.",
    ),
    "new_to_domain": TaskDescription(
        "Users new to a domain",
        "Returning users who first tried the domain after the split.",
        "All that these users rated in the domain was hidden.",
    ),
    "unseen_users": TaskDescription(
        "Users who came after training",
        "Users who first appeared after the split. They are ranked from their ratings, less the last fifth.",
        "Training never saw these users. They are ranked from their ratings, less the last fifth.",
    ),
    "new_for_users": TaskDescription(
        "New items for users",
        "Items that came out after the split, ranked before anybody rated them. Here popularity means newest first.",
        "A tenth of the items arrived after training, with no ratings. Here popularity means newest first.",
    ),
    "new_for_items": TaskDescription(
        "New items for items",
        *["The same new items, ranked for old items and judged by co-views. Here popularity means newest first."] * 2,
    ),
}


HISTORY_TITLES = {"full": "Whole history", "one_like": "One like", "new_items": "Only new items"}


class TaskResult(Struct):
    task: str
    domain: str
    queries: int
    candidates: int
    rankers: dict[str, dict[str, Estimate]]  # by ranker, then metric
    lead: dict[str, Estimate]  # the blend's NDCG@10 minus each other ranker's, paired by query


class PersonalisationResult(Struct):
    history: str  # a key of HISTORY_TITLES
    domain: str
    queries: int
    rankers: dict[str, dict[str, Estimate]]  # by ranker, then measure; two of those need categories


class TransferResult(Struct):
    """Recall@100 from `source` to `target`. `transfer` and `joint` are parallel to `shares`."""

    source: str
    target: str
    source_users: int
    target_users: int
    common_users: int
    queries: int
    shares: list[float]
    transfer: list[Estimate]
    joint: list[Estimate]
    popularity: Estimate


class Residuals(Struct):
    """Box-plot statistics of observed minus predicted co-views. Whiskers extend at most 1.5 times the IQR."""

    lowest: float
    low_whisker: float
    first_quartile: float
    median: float
    third_quartile: float
    high_whisker: float
    highest: float


class WeightingResult(Struct):
    standard_error: float  # of the predicted co-views, over three folds
    r_squared: float
    marp: Estimate | None  # on the held-out items


class RegressionResult(Struct):
    pairs: int
    standard_error_of_mean: float  # the same folds, predicting the mean for every pair
    weightings: dict[str, WeightingResult]  # "idf" and "term frequency"
    marp_lead: Estimate | None  # IDF's MARp minus term frequency's, paired by query
    residuals: Residuals  # on a tenth of the pairs
    importance: dict[str, float]  # LMG: each feature's part of R squared


class ExampleList(Struct):
    """The list of one randomly sampled user. Items are titles, or ids if they have no title."""

    task: str
    domain: str
    history: list[str]  # the latest likes, newest first
    recommended: list[str]
    hits: list[bool]  # parallel to `recommended`
    liked_later: list[str]


class Evaluation(Struct):
    items: int
    users: int
    ratings: int
    seed: int
    tasks: list[TaskResult]
    notes: list[str]
    split_at: str | None  # None if the split was per user
    summary: list[str]
    examples: list[ExampleList]
    personalisation: list[PersonalisationResult] = []
    directions: list[TransferResult] = []
    regression: RegressionResult | None = None
