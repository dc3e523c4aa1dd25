"""The parts of a model. Each field is one file of a saved version: see `warmstart.ranking.model.serialisation`."""

from typing import Any, NamedTuple

import msgspec
import numpy as np

from warmstart.common.packed_strings import PackedStrings
from warmstart.ranking.core.ids import IdTable
from warmstart.ranking.core.neighbours import NO_NEIGHBOURS, Neighbours
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.core.trees import Trees
from warmstart.ranking.model.series_keys import SeriesKeys
from warmstart.schemas.times import DAY_MS, HOUR_MS

# For "categories" and "parent", each child's direct parents. There may be cycles.
Hierarchy = dict[str, dict[str, list[str]]]


class ItemColumns(NamedTuple):
    """Column n of `warmstart.ranking.model.columns` is `[indptr[n]:indptr[n + 1]]` of `rows` and `values`."""

    keys: list[list[str]]  # each column's field and kind
    indptr: np.ndarray  # int64
    rows: np.ndarray  # int32
    values: np.ndarray  # float64


class Items(NamedTuple):
    """The items that the model was trained on. Each array is by row."""

    ids: IdTable
    records: PackedStrings  # each item as JSON
    domain: np.ndarray  # int16 index into the description's domains
    revision: np.ndarray  # int64 digest of the content
    listed_from: np.ndarray  # int64 milliseconds
    arrived: np.ndarray  # int64 milliseconds; NOT_NEW for an item that came in a file
    new_since: np.ndarray  # int64 milliseconds, or NOT_NEW
    series: SeriesKeys  # not by row
    columns: ItemColumns  # not by row
    listed_until: np.ndarray = np.empty(0, np.int64)  # milliseconds, or NEVER; empty if no item expires
    group_keys: np.ndarray = np.empty(0, np.uint64)  # see `compute_group_keys`; empty if no item has a group


class Pairs(NamedTuple):
    """Co-views, each pair once."""

    a: np.ndarray  # int32
    b: np.ndarray  # int32
    counts: np.ndarray  # float32


class TrainingCounts(msgspec.Struct, frozen=True):
    """The size of a model's training data."""

    ratings: int
    users: int
    items: int


class TrainingInput(NamedTuple):
    """Training inputs that a retraining cannot recover from Redis."""

    counts: TrainingCounts
    hierarchy: Hierarchy
    pairs: Pairs | None = None


HALF_LIVES_MS = (HOUR_MS // 4, 3 * HOUR_MS, DAY_MS, 7 * DAY_MS, 60 * DAY_MS)  # of recent likes
PRIOR_LIKES = 1000  # added to a site's total likes, so that the first few likes do not get a large share


class Popularity(NamedTuple):
    """Counts of users, by row: see `warmstart.ranking.live.counts`. The first four are float32."""

    likes: np.ndarray
    ratings: np.ndarray  # views and ratings of any value
    dislikes: np.ndarray
    approvals: np.ndarray  # the other ratings, and a tenth of the views
    recent: np.ndarray  # float32 (half-lives, rows): decayed likes. It has no rows if the dates are uninformative
    first_times: np.ndarray  # int64 milliseconds, or NEVER
    now_ms: int = 0  # the time to which `recent` is decayed; 0 stands for the model's `learned_until`


MIN_SUPPORT_USERS = 2  # the fewest users of whom a reason says "people"
LIKED_TOGETHER = 1  # flag: that many users liked both items
TAKEN_AFTER = 2  # flag: that many users interacted with the target later than with the source
TREND_PERIODS_MS = (DAY_MS, 7 * DAY_MS)  # the periods for which a reason may say that an item is trending


class Support(NamedTuple):
    """Facts about the training ratings, against which reasons are checked."""

    links: SparseRows  # by row: linked rows, each with uint8 flags as its weight
    like_rows: np.ndarray  # int32: the item of each like in the longest of TREND_PERIODS_MS
    like_times: np.ndarray  # int64 milliseconds


class ConversionCounts(NamedTuple):
    """Sums over the users with a typed like, as float64 by row: see `warmstart.ranking.objective.conversions`."""

    users: np.ndarray = np.empty(0)
    conversions: np.ndarray = np.empty(0)
    values: np.ndarray = np.empty(0)


class ObjectiveModel(NamedTuple):
    """What training learned from event types."""

    name: str
    type_values: dict[str, float]  # see `warmstart.ranking.objective.type_values`
    counts: ConversionCounts = ConversionCounts()


class BasketCounts(NamedTuple):
    """Numbers of distinct users with baskets of several items: see `warmstart.ranking.objective.complements`."""

    pair_users: SparseRows = SparseRows.empty(0, np.int32)  # by row: its best complements, and the users with both
    item_users: np.ndarray = np.empty(0, np.float32)  # by row, up to the last one that is in a basket
    user_count: int = 0


class Embeddings(NamedTuple):
    """The published cross-domain method: word2vec vectors, and a linear map between each two domains."""

    vectors: np.ndarray  # int16 (items, dimensions); zero for an item that nobody liked
    lengths: np.ndarray  # float32
    maps: np.ndarray  # float32 (source domain, target domain, dimensions, dimensions)
    common_users: np.ndarray  # (source domain, target domain); the diagonal counts all users with a like there


class Factors(NamedTuple):
    """Singular vectors of the matrix of users and items."""

    vectors: np.ndarray  # int8 (items, dimensions)
    lengths: np.ndarray  # float32


class HistoryRules(msgspec.Struct, frozen=True):
    """Parameters for weighting history entries: see `warmstart.ranking.users.history_weights`."""

    recency_decay: float = 0.1  # per later entry
    daily_decay: float = 0.003  # per day before the user's newest entry
    lukewarm: float = 0.25  # relative to a like
    dislike: float = 0.0  # never above 0


class TrendWeights(msgspec.Struct, frozen=True):
    """See `warmstart.ranking.live.trend`. The defaults apply if the dates are too uninformative to fit these."""

    half_lives: tuple[float, ...] = (3.0, 2.5, 2.0, 1.0, 0.2)
    lone: float = 0.02  # the fraction of a surge that counts if it comes from a single user
    power: float = 1.0
    exponents: tuple[float, ...] = (0.0, 0.0, 0.0)
    support: float = 20.0  # the recent likes at which a surge counts for 1 / e


class BlendWeights(msgspec.Struct, frozen=True):
    """Evidence is scaled so that a typical item's best link is 1. The defaults are for a site without data.

    A pair of weights is for users new to the list's domain, and for those with history there.
    """

    popularity: tuple[float, ...] = (30.0, 30.0)  # the weight of an item that has all the likes
    vectors: dict[str, tuple[float, ...]] = {}  # for the "factors" and "word2vec" cosines, if validation kept them
    history: HistoryRules = HistoryRules()
    trend: TrendWeights = TrendWeights()
    repeats: tuple[float, ...] = (-1.0, 1.5, -0.1, 0.0, 1.0, -0.5, 0.5, 0.0)  # see `warmstart.ranking.users.repeats`
    intent: tuple[float, ...] = (5.0, 1.0, 0.5, -0.15, -0.75, 0.0, 0.0)  # see `warmstart.ranking.objective.intent`
    live_together: float = 0.5
    live_following: float = 0.3
    sequence_share: float = 0.0  # the fraction of the evidence that comes from `BlendModel.sequence`
    from_unrated: float = 1.0  # link strength for a content similarity of 1, from an item without ratings
    to_unrated: float = 0.05  # likewise, to such an item


class BlendModel(NamedTuple):
    weights: BlendWeights
    collaborative: Neighbours  # read with a history's long-term weights
    content: Neighbours
    sequence: Neighbours = NO_NEIGHBOURS  # read with its short-term weights
    factors: Factors | None = None
    repeat_rates: np.ndarray = np.empty(0, np.float32)  # by row: mean interactions per user; empty without repeats
    content_prior: Neighbours = NO_NEIGHBOURS  # from items with few users; read with a history's prior-term weights


class TextModel(NamedTuple):
    """The vocabulary and hierarchy that convert an item's words and labels into weighted terms."""

    keys: np.ndarray  # int64 terms, ascending
    idf: np.ndarray  # float32
    hierarchy: Hierarchy  # with normalised labels


class EncoderFiles(NamedTuple):
    source: str  # the model name or directory that it was loaded from
    name: str  # a digest of everything that determines its vectors
    graph: np.ndarray  # uint8: ONNX
    tokenizer: np.ndarray  # uint8: JSON
    dimensions: int
    pooling: str = "mean"  # a key of POOLING_FUNCTIONS
    prompt: str = ""  # goes before every text


class SentenceCache(NamedTuple):
    """The encoder's output for each distinct text, so that a retraining need not encode it again."""

    hashes: np.ndarray  # uint64, ascending
    vectors: np.ndarray  # float16 (texts, dimensions)


class SentenceAxes(NamedTuple):
    """The projection that centres sentence vectors and reduces their dimensions. Empty without an encoder."""

    mean: np.ndarray  # float32
    directions: np.ndarray  # int16 (encoder dimensions, retained dimensions)


class EmbeddingAxes(NamedTuple):
    """By domain, the projection that centres items' own embeddings and reduces their dimensions."""

    lengths: np.ndarray = np.zeros(0, np.int32)  # 0 for a domain without embeddings
    means: np.ndarray = np.zeros((0, 0), np.float32)  # (domains, greatest length)
    directions: np.ndarray = np.zeros((0, 0, 0), np.int16)  # (domains, greatest length, columns)

    def get_lengths(self, domains: np.ndarray) -> np.ndarray:
        """Return the trained length of each of `domains`, or 0."""
        return np.append(self.lengths, 0).take(domains, mode="clip")


class IvfClusters(NamedTuple):
    """Cluster n holds `rows[indptr[n]:indptr[n + 1]]`."""

    centres: np.ndarray  # float32 (clusters, dimensions)
    domain: np.ndarray  # int16 by cluster
    indptr: np.ndarray  # int64
    rows: np.ndarray  # int32
    fields: np.ndarray  # bool by field: some item has it


ABSENT: Any = None  # a column that was not requested, or that the model lacks


class ItemFeatures(NamedTuple):
    """Feature columns for a set of items. Each column has an entry for every item, or is ABSENT."""

    terms: SparseRows = ABSENT  # weighted by IDF times 1 + ln(count)
    norms: np.ndarray = ABSENT  # float32 (items, fields): the norm of each field's weight vector
    sentence: np.ndarray = ABSENT  # int8 (items, dimensions), with norm INT8_SCALE, or zero
    # Likewise, from the item's own embedding. A batch may lack trailing columns, which are then zero.
    embedding: np.ndarray = ABSENT
    similar: SparseRows = ABSENT  # content neighbours: the most similar trained rows, best first

    # The remaining columns require a `ColdStart`. They are observed for trained items, and predicted for others.
    factors: np.ndarray = ABSENT  # int8 (items, dimensions): the direction of the item's collaborative vector
    factor_norm: np.ndarray = ABSENT  # float32: that vector's norm, about 1 for a popular item
    popularity: np.ndarray = ABSENT  # float32: ln(1 + likes)
    like_estimates: np.ndarray = ABSENT  # float32 (items, 2): the probability of any like, and sqrt(likes)
    top_coviews: np.ndarray = ABSENT  # float32: ln(1 + its highest co-view count with one item)
    coviewed: SparseRows = ABSENT  # the most co-viewed rows, ascending
    coviewed_terms: SparseRows = ABSENT  # their highest-weighted terms
    coviewed_sentence: np.ndarray = ABSENT  # int8: the direction of their mean sentence vector
    neighbour_shares: SparseRows = ABSENT  # `similar` by ascending row, with weights that add up to 1
    neighbour_summary: np.ndarray = ABSENT  # float32 (items, 3): their top and mean similarity, and mean popularity
    term_counts: np.ndarray = ABSENT  # float32 (items, fields)
    topic: np.ndarray = ABSENT  # int8 (items, 32): a random projection of its categories and, weakly, its words
    creators: SparseRows = ABSENT  # its uncommon authors and ancestors

    def get_columns(self) -> dict[str, Any]:
        return {name: column for name, column in zip(self._fields, self, strict=True) if column is not ABSENT}

    def with_columns(self, other: "ItemFeatures") -> "ItemFeatures":
        """Return a copy in which the columns present in `other` are added or replaced."""
        return self._replace(**other.get_columns())


class RegressionFit(NamedTuple):
    """The published regression of co-views on content."""

    fitted: bool
    summary: str  # as statsmodels prints it
    weights: dict[str, float]  # by column name, for display
    slopes: np.ndarray  # float32 by field; for type and language, that of the rarer levels
    levels: np.ndarray  # int64 terms, ascending: the types and languages with a slope of their own
    level_slopes: np.ndarray  # float32


class FactorMap(NamedTuple):
    """A ridge regression from content to an item's factors and popularity, which are its outputs."""

    keys: np.ndarray  # int64 terms, ascending
    least_idf: np.ndarray  # float32 by field; terms with a lower IDF are omitted
    term_weights: np.ndarray  # float32 (terms, outputs)
    sentence_weights: np.ndarray  # float64 integers (sentence and embedding columns, outputs), of `sentence_step`
    sentence_step: float
    intercept: np.ndarray  # float32


DEFAULT_CONTENT_LIFT = 4.0  # see `warmstart.ranking.users.content_fallback`


class ColdStart(NamedTuple):
    """The blend's scorers for items without ratings."""

    factor_map: FactorMap
    popularity: np.ndarray  # float32 by row: ln(1 + likes)
    item_retriever: dict[str, float]  # weights by signal
    user_retriever: dict[str, float]
    trees: Trees | None = None
    content_lift: float = DEFAULT_CONTENT_LIFT
