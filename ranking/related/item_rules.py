"""Applies rules and groups to items' lists, in the same way for stored lists and for a single request."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from warmstart.ranking.core.batches import RankedLists
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.core.top_k import TopK
from warmstart.ranking.policy.attribute_index import get_field_value
from warmstart.ranking.policy.candidates import CandidateSource, RetrieveFunction
from warmstart.ranking.policy.filtering import FilterEvaluator
from warmstart.ranking.policy.policy import ExcludedItems, Policy
from warmstart.ranking.policy.rule_changes import compute_affected_mask
from warmstart.ranking.policy.rules import Rules
from warmstart.ranking.policy.selection import Selection, SelectionCache, UserGroup
from warmstart.ranking.ranker import Ranker
from warmstart.schemas.events import compute_digest

# (ranker, primary query rows, size, allowed, domain) -> lists of shape (rows, size), without the query rows
RankFunction = Callable[[Ranker, np.ndarray, int, np.ndarray | None, int], RankedLists | TopK]


def bind_item(rules: Rules, filtering: FilterEvaluator, row: int) -> Rules:
    """Return `rules` with `$item` replaced by the values of the item at `row`."""
    item = filtering.index.catalogue.get_item(row) if rules.item_attributes else None
    return rules.map_filters(partial(filtering.bind_item, item=item)) if item else rules


def make_item_retriever(
    ranker: Ranker, rank: RankFunction, queries: np.ndarray, domains: Sequence[int]
) -> RetrieveFunction:
    """Return a retriever of boosted candidates in `domains`, whose batch is the primary rows `queries`."""

    def retrieve(indices: np.ndarray, depth: int, selection: Selection) -> RankedLists:
        result = RankedLists.empty(len(indices), len(ranker.catalogue.domains), depth)
        for domain in domains:
            lists = rank(ranker, queries[indices], depth, selection.allowed, domain)
            for output, ranked in zip(result, lists, strict=False):  # a TopK has no `new`
                output[:, domain] = ranked
        return selection.resolve_variants(selection.apply_boosts(result))

    return retrieve


class Partition(NamedTuple):
    """The items of one domain for which `$item` has the same values."""

    domain: int
    key: int  # a digest of those values
    rows: np.ndarray  # int32, ascending


class ItemRules:
    """The rules of all stored item lists in one snapshot. `previous` must have the same row mapping."""

    def __init__(self, ranker: Ranker, filtering: FilterEvaluator, rules: Rules, previous: "ItemRules | None") -> None:
        catalogue = ranker.catalogue
        self._ranker = ranker
        self._filtering = filtering
        self._rules = rules
        self._selections = SelectionCache(ranker, filtering)
        self.depth = rules.get_retrieval_depth(rules.size)
        """The length of the rankings that `apply_policy` takes."""
        self.is_affected: np.ndarray = self._compute_affected_mask(previous)
        """bool by row: whether its rules, or how rules and groups treat it, may differ from `previous`."""
        self.needs_deeper_ranking = np.zeros(catalogue.size, bool)
        """bool by row: whether `apply_policy` had to rank beyond `depth` for it."""
        self._keys: np.ndarray = np.zeros(catalogue.size, np.int64)
        if rules.item_attributes:
            is_outdated = self.is_affected.copy()
            known_keys = previous._keys if previous else self._keys[:0]
            self._keys[: len(known_keys)] = known_keys
            is_outdated[len(known_keys) :] = True
            for row in np.flatnonzero(is_outdated).tolist():
                item = catalogue.get_item(row)
                self._keys[row] = compute_digest(
                    [item and get_field_value(item, name) for name in rules.item_attributes]
                )

    def iter_partitions(self, domain: int, is_present: np.ndarray) -> Iterator[Partition]:
        """Yield the partitions of the rows of `domain` that are marked in `is_present`."""
        rows = np.flatnonzero(is_present & (self._ranker.catalogue.domain == domain)).astype(np.int32)
        rows = rows[np.argsort(self._keys[rows], kind="stable")]
        for members in np.split(rows, np.flatnonzero(np.diff(self._keys[rows])) + 1) if len(rows) else ():
            yield Partition(domain, int(self._keys[members[0]]), members)

    def get_allowed_mask(self, partition: Partition) -> np.ndarray | None:
        """Return bool by primary row: whether the lists of `partition` may hold it. None allows all."""
        return self._selections.get_selection(self._group_queries(partition, 1)[0].criteria).allowed

    def apply_policy(
        self, partition: Partition, rows: np.ndarray, ranked: RankedLists | TopK, rank: RankFunction
    ) -> RankedLists:
        """Return the finished lists of `rows`, from `ranked`: what `rank` gives for their primary rows at `depth`."""
        ranker = self._ranker
        catalogue = ranker.catalogue
        if not len(rows):
            return RankedLists.empty(0, self._rules.size)
        if catalogue.groups.is_empty and self.depth == self._rules.size:
            return ranked if isinstance(ranked, RankedLists) else RankedLists.from_items(*ranked)
        queries = catalogue.groups.get_primary_rows(rows)
        retrieve_first = make_item_retriever(ranker, lambda *_: ranked, queries, [partition.domain])
        retrieve_deeper = make_item_retriever(ranker, rank, queries, [partition.domain])

        def retrieve(indices: np.ndarray, depth: int, selection: Selection) -> RankedLists:
            self.needs_deeper_ranking[rows[indices]] |= depth > self.depth
            return (retrieve_deeper if depth > self.depth else retrieve_first)(indices, depth, selection)

        candidates = CandidateSource(
            retrieve, self._group_queries(partition, len(rows)), self._selections.get_selection
        )
        own_rows = SparseRows(np.arange(len(rows) + 1), queries, np.ones(len(rows), np.float32))
        rules = replace(self._rules, domains=(catalogue.domains[partition.domain],))
        lists = Policy(self._filtering.index, rules, candidates, ExcludedItems(own_rows, own_rows)).build_lists(
            rules.size
        )
        return RankedLists(*map(np.ascontiguousarray, lists._replace(scores=np.nan_to_num(lists.scores))))

    def _group_queries(self, partition: Partition, query_count: int) -> list[UserGroup]:
        rules = bind_item(self._rules, self._filtering, int(partition.rows[0]))
        return self._selections.group_users(rules, None, query_count)

    def _compute_affected_mask(self, previous: "ItemRules | None") -> np.ndarray:
        catalogue = self._ranker.catalogue
        groups = catalogue.groups
        is_affected = np.zeros(catalogue.size, bool)
        if previous is None:
            return is_affected
        earlier = previous._ranker.catalogue
        is_affected[: earlier.size] = compute_affected_mask(
            self._rules, self._filtering, previous._rules, previous._filtering
        )
        if groups.is_empty and earlier.groups.is_empty:
            return is_affected
        # Any change to a variant may change its group's primary row, content or variant to show.
        rows = np.arange(earlier.size)
        primaries = groups.get_primary_rows(rows)
        earlier_primaries = earlier.groups.get_primary_rows(rows)
        is_changed = np.ones(catalogue.size, bool)
        is_changed[rows] = (
            (primaries != earlier_primaries)
            | (catalogue.is_available[rows] != earlier.is_available)
            | (catalogue.revision[rows] != earlier.revision)
        )
        is_affected[rows] |= primaries != earlier_primaries
        is_affected[earlier_primaries[primaries != earlier_primaries]] = True
        if not groups.is_empty:
            is_affected |= is_changed & (groups.keys != 0)
        return groups.broadcast(groups.mark_primaries(is_affected))
