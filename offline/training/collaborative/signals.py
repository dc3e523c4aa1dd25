"""The signals available to the blend, learned from all ratings or from a validation split's training part."""

from collections.abc import Collection
from functools import cached_property

import numpy as np

from warmstart.offline.data.dataset import Pairs
from warmstart.offline.data.events import Ratings, gather_histories
from warmstart.offline.data.interactions import compute_user_indptr, find_cross_domain_users, select_rows
from warmstart.offline.data.splits import has_event_order
from warmstart.offline.training.collaborative.diffusion import Diffusion
from warmstart.offline.training.collaborative.factors import (
    MAX_RATINGS_PER_USER,
    build_interaction_matrix,
    train_factors,
)
from warmstart.offline.training.collaborative.influence import get_latest_mask, get_within_limit_mask
from warmstart.offline.training.collaborative.neighbours import (
    Sequences,
    build_cooccurrence_table,
    build_later_items_table,
    build_successor_table,
    build_two_hop_table,
    fit_ease,
)
from warmstart.offline.training.collaborative.ridge import MAX_RIDGE_ITEMS, fit_local_ridge
from warmstart.offline.training.progress import Progress
from warmstart.ranking.core.clock import compute_now_ms
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.live.counts import count_feedback
from warmstart.ranking.model.feedback import LIKE, NO_FEEDBACK, FeedbackLabeller
from warmstart.ranking.model.parts import PRIOR_LIKES, Factors, Popularity

SHORT_TERM_TABLES = ("taken next", "often taken next", "two steps on")
_ORDERED_TABLES = ("taken later", "taken nearby", *SHORT_TERM_TABLES)
_UNORDERED_TABLES = (
    "rated together",
    "often rated together",
    "short diffusion",
    "long diffusion",
    "EASE",
    "local ridge",
)
TABLE_NAMES = (*_UNORDERED_TABLES, *_ORDERED_TABLES)
COUNT_NAMES = ("likes", "likes from users of several domains", "ratings", "recent likes", "users' latest likes")

NEIGHBOUR_COUNT = 48  # links per row within its domain, for large data; the other domains share as many
_MAX_WIDTH = 600
_FULL_WIDTH_ITEM_COUNT = 25_000  # tables have _MAX_WIDTH up to this many rated items
_NARROW_WIDTH = 200  # for the tables whose weak links do not improve ranking
_RECENT_SHARE = 0.1
_PRIOR_USERS = 2  # the links of an item with this many users count half


class CollaborativeSignals:
    """Lazily computed tables, factors and counts of `ratings`. No rating is later than `learned_until`."""

    def __init__(
        self,
        ratings: Ratings,
        labeller: FeedbackLabeller,
        pairs: Pairs | None,
        domain: np.ndarray,
        seed: int,
        learned_until: int,
    ) -> None:
        self._ratings = ratings
        self._pairs = pairs
        self._domain = domain
        self._seed = seed
        self.labeller = labeller
        self.learned_until = learned_until
        self.feedback = labeller.label_ratings(ratings.items, ratings.values)
        self._matrix = build_interaction_matrix(ratings, self.feedback == LIKE, pairs, len(domain))
        self.user_counts: np.ndarray = self._matrix.sum(axis=0)
        """By item, the number of its users, weighted as in the tables."""
        self.is_rated: np.ndarray = self.user_counts > 0
        self.is_ordered = has_event_order(ratings)
        self.width = int(
            np.clip(_MAX_WIDTH * (_FULL_WIDTH_ITEM_COUNT / (self.is_rated.sum() + 1)) ** 2, NEIGHBOUR_COUNT, _MAX_WIDTH)
        )

    @cached_property
    def factors(self) -> Factors:
        return train_factors(self._matrix, self._seed)

    @cached_property
    def neighbours(self) -> SparseRows:
        """Return the co-occurrence neighbours that related-item lists use."""
        return build_cooccurrence_table(self._matrix, self.is_rated, self._domain, NEIGHBOUR_COUNT, damping=(0.8, 1))

    @cached_property
    def successors(self) -> SparseRows:
        """Return the items that users interact with after each item, by descending weight."""
        if not self.is_ordered:
            return SparseRows.empty(len(self._domain), np.int32)
        return build_successor_table(self._sequences, self.is_rated, self._domain, NEIGHBOUR_COUNT)

    @cached_property
    def popularity(self) -> Popularity:
        """Return the items' counts. An item's like count is at least the estimate from its given co-views."""
        ratings = self._ratings
        histories = gather_histories(ratings, compute_user_indptr(ratings.users), np.arange(len(ratings.users)))
        now_ms = min(compute_now_ms(histories.indptr, histories.times, 0) or self.learned_until, self.learned_until)
        counts = count_feedback(histories, self.feedback, len(self._domain), -1, now_ms)
        if not (is_within_limit := get_within_limit_mask(ratings.users)).all():
            feedback = np.where(is_within_limit, self.feedback, NO_FEEDBACK).astype(self.feedback.dtype)
            counts = counts._replace(recent=count_feedback(histories, feedback, len(self._domain), -1, now_ms).recent)
        if self._pairs is not None:
            np.maximum(counts.likes, _estimate_likes(self._pairs, counts.likes), out=counts.likes)
        return counts

    @cached_property
    def repeat_rates(self) -> np.ndarray:
        """Return each item's mean interactions per user, smoothed toward 1. Empty if at most 0.1% are repeated."""
        ratings = self._ratings
        item_count = len(self._domain)
        if ratings.types is not None:  # only conversions are repeated
            counts = ratings.types["conversion_count"]
            ratings = select_rows(ratings._replace(interaction_counts=counts), counts > 0)
        if 1000 * np.count_nonzero(ratings.interaction_counts > 1) <= len(ratings.interaction_counts):
            return np.empty(0, np.float32)
        interaction_counts = np.bincount(ratings.items, ratings.interaction_counts, item_count)
        user_counts = np.bincount(ratings.items, minlength=item_count)
        return ((interaction_counts + 2) / (user_counts + 2)).astype(np.float32)

    def compute_log_counts(self) -> np.ndarray:
        """Return log(1 + count) as float32 of shape (items, len(COUNT_NAMES))."""
        ratings = self._ratings
        likes = select_rows(ratings, (self.feedback == LIKE) & get_within_limit_mask(ratings.users))
        is_multi_domain = np.isin(likes.users, find_cross_domain_users(likes, self._domain))
        is_recent = likes.times > (np.quantile(likes.times, 1 - _RECENT_SHARE) if len(likes.times) else 0)
        indptr = compute_user_indptr(likes.users)
        is_latest = (likes.times == np.repeat(likes.times[indptr[1:] - 1], np.diff(indptr))) & self.is_ordered
        item_arrays = (
            likes.items,
            likes.items[is_multi_domain],
            ratings.items,
            likes.items[is_recent],
            likes.items[is_latest],
        )
        return np.log1p([np.bincount(items, minlength=len(self._domain)) for items in item_arrays], dtype=np.float32).T

    def build_tables(self, names: Collection[str], row_mask: np.ndarray, progress: Progress) -> dict[str, SparseRows]:
        """Return the tables in `names` that the data supports, with rows for at least the items in `row_mask`."""
        row_mask = row_mask & self.is_rated
        if not row_mask.any():
            return {}
        with progress.track_step("Finding neighbours"):
            tables = self._build_unordered_tables(names, row_mask)
            if self.is_ordered:
                tables |= self._build_ordered_tables(names, row_mask)
        if {"short diffusion", "long diffusion"} & set(names):
            trips = [2] * ("short diffusion" in names) + [4] * ("long diffusion" in names)
            diffusion = Diffusion(self._matrix, self.factors.vectors, self._domain, trips, self.width, progress)
            if "short diffusion" in names:
                with progress.track_step("Diffusing"):
                    tables["short diffusion"] = diffusion.walk_via_neighbours(2, row_mask, self.neighbours)
            if "long diffusion" in names:
                tables["long diffusion"] = diffusion.walk_from_own_group(4, row_mask)
        support = (self.user_counts / (self.user_counts + _PRIOR_USERS)).astype(np.float32)
        return {
            name: table._replace(weights=table.weights * np.repeat(support, table.sizes))
            for name, table in tables.items()
            if name in names and len(table.keys)
        }

    @cached_property
    def _sequences(self) -> Sequences:
        is_dated = self._ratings.times != 0
        ratings = select_rows(self._ratings, is_dated)
        matrix = build_interaction_matrix(ratings, self.feedback[is_dated] == LIKE, None, len(self._domain))
        times = ratings.times[get_latest_mask(ratings.users, MAX_RATINGS_PER_USER)]
        is_basket_boundary = np.diff(times, prepend=0, append=0) != 0
        is_basket_boundary[matrix.indptr] = True
        return Sequences(matrix, np.flatnonzero(is_basket_boundary))

    def _build_unordered_tables(self, names: Collection[str], row_mask: np.ndarray) -> dict[str, SparseRows]:
        tables: dict[str, SparseRows] = {}
        if {"rated together", "often rated together"} & set(names):
            base_table = build_cooccurrence_table(
                self._matrix, row_mask, self._domain, min(self.width, _NARROW_WIDTH), damping=(0.4, 0.6)
            )
            # Cubing emphasises pairs shared by several users, which are unlikely to be coincidences.
            tables |= {"rated together": base_table, "often rated together": _raise_weights(base_table, 3)}
        if "EASE" in names and (table := fit_ease(self._matrix, _NARROW_WIDTH)):
            tables["EASE"] = table
        elif "local ridge" in names and np.count_nonzero(self.is_rated) <= MAX_RIDGE_ITEMS:
            tables["local ridge"] = fit_local_ridge(self._matrix, self.factors.vectors, _NARROW_WIDTH)
        return tables

    def _build_ordered_tables(self, names: Collection[str], row_mask: np.ndarray) -> dict[str, SparseRows]:
        tables: dict[str, SparseRows] = {}
        max_neighbours = min(self.width, _NARROW_WIDTH)
        if "taken later" in names:
            tables["taken later"] = build_later_items_table(self._sequences, row_mask, self._domain, self.width)
        if {"taken next", "often taken next", "taken nearby"} & set(names):
            base_table = build_successor_table(self._sequences, row_mask, self._domain, max_neighbours)
            tables |= {
                "taken next": base_table,
                "often taken next": _raise_weights(base_table, 2),
                "taken nearby": _raise_weights(base_table, 0.5),
            }
        if "two steps on" in names:
            tables["two steps on"] = _raise_weights(
                build_two_hop_table(self.successors, row_mask, self._domain, max_neighbours), 0.5
            )
        return tables


def _estimate_likes(pairs: Pairs, likes: np.ndarray) -> np.ndarray:
    """Return each item's largest co-view count, scaled down so that the largest is about that of `likes`.

    Co-views may cover a larger audience or a longer period than the ratings, and would outrank every rated domain.
    With far fewer than PRIOR_LIKES `likes`, the ratings are too few to set the scale.
    """
    coviews = np.zeros_like(likes)
    for pair_items in (pairs.a, pairs.b):
        np.maximum.at(coviews, pair_items, pairs.counts)
    if not likes.any():
        return coviews
    max_likes = likes.max() * (1 + PRIOR_LIKES / likes.sum())
    return coviews / max(coviews.max() / max_likes, 1)


def _raise_weights(table: SparseRows, exponent: float) -> SparseRows:
    return table._replace(weights=table.weights**exponent)
