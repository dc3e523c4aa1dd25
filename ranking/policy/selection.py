"""The rules that apply during retrieval: which items are allowed, and which are boosted."""

from collections.abc import Sequence
from copy import copy
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np

from warmstart.ranking.core.batches import Histories, RankedLists
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.model.catalogue import Catalogue
from warmstart.ranking.model.eligible import EligibleItems
from warmstart.ranking.policy.attribute_index import AttributeIndex
from warmstart.ranking.policy.filtering import FilterEvaluator
from warmstart.ranking.policy.rules import Boost, Rules
from warmstart.ranking.ranker import Ranker
from warmstart.schemas.events import Profile
from warmstart.schemas.filters import MATCH_ALL, Filter

_MAX_CACHED_ROWS = 8_000_000  # across a snapshot's selections; each uses 7 bytes per row, or 19 with a boost
_MAX_CACHED_SELECTIONS = 256
_VALUE_RANGE = (2.0**-12, 2.0**20)  # relative to a typical value; an item without a value gets the lower end


class SelectionCriteria(NamedTuple):
    """A list's filter and boosts, bound to one user. Users with equal criteria share a selection."""

    filter: Filter = MATCH_ALL
    boosts: tuple[Boost, ...] = ()
    value_attribute: str | None = None


class UserGroup(NamedTuple):
    criteria: SelectionCriteria
    users: np.ndarray  # indices in the batch, ascending


class Selection:
    """The allowed items and boosts that one `SelectionCriteria` gives in one snapshot.

    The arguments are by item. `boost` also chooses between the variants of a group, and `values` does not.
    """

    def __init__(
        self,
        ranker: Ranker,
        allowed: np.ndarray | None = None,
        boost: np.ndarray | None = None,
        values: np.ndarray | None = None,
    ) -> None:
        catalogue = ranker.catalogue
        self._ranker = ranker
        self._groups = catalogue.groups
        self._is_showable = catalogue.is_available if allowed is None else catalogue.is_available & allowed
        self._variants = _select_variants(catalogue, self._is_showable, boost)
        self.allowed = None if allowed is None else self._groups.mark_primaries(self._is_showable)
        """bool by primary row; None allows all."""
        if values is not None:
            boost = values if boost is None else boost * values
        self.boost = boost if boost is None or self._groups.is_empty else boost[self._variants]
        """float32 by primary row: the score multiplier; None if there is none."""

    @cached_property
    def eligible(self) -> EligibleItems:
        return self._ranker.get_eligible_items(self.allowed, self.boost)

    def exclude_rows(self, rows: np.ndarray) -> "Selection":
        """Return this selection without the groups of `rows`."""
        narrowed = copy(self)
        for cached_name in ("eligible", "popularity_ranking"):
            vars(narrowed).pop(cached_name, None)
        narrowed.allowed = np.ones(self._ranker.catalogue.size, bool) if self.allowed is None else self.allowed.copy()
        narrowed.allowed[self._groups.get_primary_rows(rows[rows >= 0])] = False
        return narrowed

    def is_eligible(self, rows: np.ndarray) -> np.ndarray:
        """Return bool for each of `rows`: whether that very item is in the catalogue, available and allowed."""
        return (rows >= 0) & self._is_showable[rows] & (self.eligible.domain[self._groups.get_primary_rows(rows)] >= 0)

    def get_boosts(self, rows: np.ndarray) -> np.ndarray | float:
        """Return the factor that the score of each of `rows` was multiplied by."""
        return 1 if self.boost is None else self.boost[self._groups.get_primary_rows(rows)]

    def get_variants(self, rows: np.ndarray) -> np.ndarray:
        """Return the variant to show for each of the primary `rows`, which may hold -1."""
        return rows if self._groups.is_empty else np.where(rows >= 0, self._variants[rows], np.int32(-1))

    def resolve_variants(self, lists: RankedLists, histories: Histories | None = None) -> RankedLists:
        """Return `lists` with the variant to show in place of each primary row.

        With `histories`, `lists` is (users, lists, length), and a user's latest eligible variant is preferred.
        """
        if self._groups.is_empty:
            return lists
        items, new = (self.get_variants(rows) for rows in (lists.items, lists.new))
        if histories and not histories.hidden.all():
            entries = SparseRows(histories.indptr, histories.rows, histories.ratings)
            entries = entries.with_weights(~histories.hidden & self.is_eligible(histories.rows))
            entry_pairs = entries.row_indices << 32 | self._groups.get_primary_rows(entries.keys)
            order = np.argsort(entry_pairs, kind="stable")
            for variants, primaries in ((items, lists.items), (new, lists.new)):
                pairs = np.arange(len(primaries))[:, None, None] << 32 | primaries
                is_own = np.isin(pairs, entry_pairs)
                variants[is_own] = entries.keys[order[np.searchsorted(entry_pairs[order], pairs[is_own], "right") - 1]]
        return RankedLists(items, lists.scores, new)

    @cached_property
    def popularity_ranking(self) -> RankedLists:
        """All allowed items by popularity, with shape (1, domains, largest domain's count + 1)."""
        return self.rank_popular(int(np.diff(self.eligible.indptr).max()) + 1)

    def rank_popular(self, depth: int) -> RankedLists:
        """Return the most popular allowed items, with shape (1, domains, depth)."""
        lists = self.resolve_variants(self._ranker.rank_popular(depth, self.eligible))
        return RankedLists(*(array[None] for array in lists))

    def apply_boosts(self, lists: RankedLists) -> RankedLists:
        """Return `lists` boosted and re-sorted. They must have been ranked unboosted, with no negative score."""
        if self.boost is None:
            return lists
        boost = self.boost[lists.items]
        scores = lists.scores * boost
        order = np.lexsort((-boost, -scores, lists.items < 0))
        return RankedLists(np.take_along_axis(lists.items, order, -1), np.take_along_axis(scores, order, -1), lists.new)


class SelectionCache:
    """Builds one snapshot's selections, and keeps them in a bounded LRU cache."""

    def __init__(self, ranker: Ranker, filter_evaluator: FilterEvaluator) -> None:
        self._filter_evaluator = filter_evaluator
        cache_size = min(_MAX_CACHED_ROWS // max(ranker.catalogue.size, 1) + 2, _MAX_CACHED_SELECTIONS)
        # A bound method would form a reference cycle; this cache is freed with the snapshot.
        self.get_selection = lru_cache(cache_size)(partial(_build_selection, ranker, filter_evaluator))

    def group_users(self, rules: Rules, profiles: Sequence[Profile | None] | None, user_count: int) -> list[UserGroup]:
        """Group a batch of `user_count` users by the criteria that `rules` give for their `profiles`."""
        attribute_names = rules.user_attributes
        if not attribute_names or profiles is None:
            return [UserGroup(self._bind_criteria(rules, None), np.arange(user_count))]
        users_by_attributes: dict[str, list[int]] = {}
        for user, profile in enumerate(profiles):
            key = repr(profile and [*map(profile.attributes.get, attribute_names)])  # repr, since True == 1.0
            users_by_attributes.setdefault(key, []).append(user)
        groups: dict[SelectionCriteria, list[int]] = {}
        for users in users_by_attributes.values():
            groups.setdefault(self._bind_criteria(rules, profiles[users[0]]), []).extend(users)
        return [UserGroup(criteria, np.array(sorted(users))) for criteria, users in groups.items()]

    def _bind_criteria(self, rules: Rules, profile: Profile | None) -> SelectionCriteria:
        bind = partial(self._filter_evaluator.bind_user, attributes=profile.attributes if profile else {})
        bound_rules = rules.map_filters(bind)
        return SelectionCriteria(bound_rules.filter, bound_rules.boosts, rules.value_attribute)


def _build_selection(ranker: Ranker, filter_evaluator: FilterEvaluator, criteria: SelectionCriteria) -> Selection:
    boost = np.ones(ranker.catalogue.size, np.float32) if criteria.boosts else None
    for boost_rule in criteria.boosts:
        assert boost is not None
        boost *= np.array([1, boost_rule.by], np.float32).take(
            filter_evaluator.compute_mask(boost_rule.filter).view(np.uint8)
        )
    allowed = None if criteria.filter == MATCH_ALL else filter_evaluator.compute_mask(criteria.filter)
    values = _get_values(filter_evaluator.index, criteria.value_attribute) if criteria.value_attribute else None
    return Selection(ranker, allowed, boost, values)


def _get_values(index: AttributeIndex, attribute: str) -> np.ndarray | None:
    """Return float32 by row: `attribute` divided by a typical value, or None if no item has a positive one.

    The divisor is a power of two, which cannot reorder scores, so a change of other items' values does not either.
    """
    column = index.get_column(attribute, "number")
    if not len(positive_values := column.values[column.values > 0]):
        return None
    values = np.zeros(index.catalogue.size, np.float32)
    values[column.rows] = column.values / 2 ** np.rint(np.log2(np.median(positive_values)))
    return values.clip(*_VALUE_RANGE, out=values)


def _select_variants(catalogue: Catalogue, is_showable: np.ndarray, boost: np.ndarray | None) -> np.ndarray:
    """Return int32 by primary row: its showable variant with the highest `boost`, or itself if there is none.

    Among equals the primary comes first, and then id hashes decide. The result is empty without groups.
    """
    groups = catalogue.groups
    variants = np.arange(len(groups.primary_rows), dtype=np.int32)
    if groups.is_empty:
        return variants
    priorities = catalogue.ids.hashes >> np.uint64(33) | (groups.primary_rows == variants).astype(
        np.uint64
    ) << np.uint64(31)
    if boost is not None:  # positive floats have the order of their bits
        priorities |= boost.view(np.uint32).astype(np.uint64) << np.uint64(32)
    priorities *= is_showable
    best_rows = np.flatnonzero(
        is_showable & (priorities == groups.broadcast(groups.reduce_rows(np.maximum, priorities, 0)))
    )
    variants[groups.primary_rows[best_rows]] = best_rows
    return variants
