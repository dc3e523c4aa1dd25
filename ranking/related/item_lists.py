"""The lists of each item: computed on demand, or incrementally for the whole catalogue."""

from collections.abc import Container, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from warmstart.ranking.cold_items.content_snapshot import ContentSnapshot
from warmstart.ranking.cold_items.reranker import RERANK_CANDIDATE_COUNT
from warmstart.ranking.core.batches import RankedLists
from warmstart.ranking.core.top_k import TopK
from warmstart.ranking.model.catalogue import Catalogue
from warmstart.ranking.policy.attribute_index import AttributeIndex
from warmstart.ranking.policy.filtering import FilterEvaluator
from warmstart.ranking.policy.rules import Rules
from warmstart.ranking.ranker import Ranker
from warmstart.ranking.related.behaviour import MIN_QUALITY, BehaviourSignals, get_behaviour_signals
from warmstart.ranking.related.bought_together import rank_bought_together
from warmstart.ranking.related.change_tracker import ChangeTracker
from warmstart.ranking.related.item_rules import ItemRules, Partition
from warmstart.ranking.related.pair_reasons import explain_item_pairs
from warmstart.ranking.related.related_ranker import RelatedRanker
from warmstart.ranking.related.shortlists import Shortlist, TargetPool

__all__ = ["ItemListUpdater", "ItemPage", "explain_item_pairs", "rank_next_items", "rank_related_items"]

_MAX_PAGE_ROWS = 1024
_MAX_PAGE_ENTRIES = 1 << 16  # bound on a page's rows * list size
_SMALL_UPDATE_THRESHOLD = 32  # with at most this many changes, rows are cheap enough to double the page size

Shortlists = dict[str, Shortlist]  # by pool name


class ItemPage(NamedTuple):
    """The lists to store for a page of items."""

    rows: np.ndarray
    lists: RankedLists  # (rows, size)
    next: np.ndarray  # int32 (rows, size), padded with -1
    bought_together: np.ndarray  # likewise

    def select_rows(self, selection: np.ndarray | slice) -> "ItemPage":
        lists = RankedLists(*(array[selection] for array in self.lists))
        return ItemPage(self.rows[selection], lists, self.next[selection], self.bought_together[selection])


def rank_related_items(
    ranker: Ranker,
    rows: Sequence[int] | np.ndarray,
    size: int,
    allowed: np.ndarray | None = None,
    domain: int | None = None,
) -> RankedLists:
    """Return the `items` and `new` lists of `rows`, with shape (rows, size).

    Candidates come from `domain`, or from each row's own domain if it is None.
    """
    rows = np.asarray(rows, np.int32)
    behaviour = get_behaviour_signals(ranker)
    lists = RankedLists.empty(len(rows), size)
    for domain_index, members in _group_by_target_domain(ranker.catalogue, rows, domain):
        domain_ranker = _DomainRanker(ranker.content, behaviour, domain_index, size, allowed)
        for indices in domain_ranker.split_pages(members):
            shortlists = {name: domain_ranker.create_shortlist(name, len(indices)) for name in domain_ranker.pools}
            for name, pool in domain_ranker.pools.items():
                pool.update_shortlists(rows[indices], shortlists[name], np.ones(len(indices), bool))
            for array, values in zip(lists, domain_ranker.build_lists(rows[indices], shortlists), strict=True):
                array[indices] = values
    return lists


def rank_next_items(
    ranker: Ranker,
    rows: Sequence[int] | np.ndarray,
    size: int,
    allowed: np.ndarray | None = None,
    domain: int | None = None,
) -> TopK:
    """Return the `next` lists of `rows`, from `domain` or each row's own. Lists are not padded with popular items."""
    rows = np.asarray(rows, np.int32)
    behaviour = get_behaviour_signals(ranker)
    top_k = TopK(np.full((len(rows), size), -1, np.int32), np.zeros((len(rows), size), np.float32))
    for domain_index, indices in _group_by_target_domain(ranker.catalogue, rows, domain):
        top_k.set_queries(
            indices, RelatedRanker(ranker.content, behaviour, domain_index, size, allowed).rank_next(rows[indices])
        )
    return top_k


def _group_by_target_domain(
    catalogue: Catalogue, rows: np.ndarray, domain: int | None
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield (target domain, indices into `rows`) for each domain that candidates come from."""
    row_domains = catalogue.domain[rows]
    target_domains = row_domains if domain is None else np.where(row_domains >= 0, domain, -1)
    return (
        (domain_index, np.flatnonzero(target_domains == domain_index))
        for domain_index in np.unique(target_domains[target_domains >= 0]).tolist()
    )


class _DomainRanker:
    """Builds lists from one domain's items in one snapshot."""

    def __init__(
        self,
        content: ContentSnapshot,
        behaviour: BehaviourSignals,
        domain_index: int,
        size: int,
        allowed: np.ndarray | None = None,
    ) -> None:
        content_model = content.content_model
        self._size = size
        self._hashes = content.catalogue.ids.hashes
        self.groups = content.catalogue.groups
        rescore = partial(content_model.reranker.rescore, content.store) if content_model.reranker else None
        new_rows = content.catalogue.new_item_pools[domain_index]
        search_rows = content.get_search_pool(domain_index, allowed)
        self.pools = {
            "new": TargetPool(
                content, content_model.cold_item_matcher, new_rows, (domain_index, "new"), rescore, allowed
            ),
            "search": TargetPool(
                content, content_model.similarity, search_rows, (domain_index, "search"), None, allowed
            ),
        }
        self.related_ranker = RelatedRanker(content, behaviour, domain_index, size, allowed)

    def create_shortlist(self, pool_name: str, query_count: int) -> Shortlist:
        is_rescored = self.pools[pool_name].rescore is not None
        return Shortlist.empty(query_count, max(self._size, RERANK_CANDIDATE_COUNT * is_rescored), is_rescored)

    def split_pages(self, rows: np.ndarray, is_small_update: bool = False) -> Iterator[np.ndarray]:
        page_size = min(_MAX_PAGE_ROWS, _MAX_PAGE_ENTRIES // self._size) * (2 if is_small_update else 1)
        return (rows[start : start + page_size] for start in range(0, len(rows), page_size))

    def build_lists(self, rows: np.ndarray, shortlists: Shortlists) -> RankedLists:
        new, pooled = (shortlists[name].get_top_k(self._size, self._hashes) for name in ("new", "search"))
        return RankedLists(*self.related_ranker.rank_related(rows, pooled), new.rows)


class _PartitionInputs(NamedTuple):
    """What the lists of one partition were last built from."""

    pool_rows: dict[str, np.ndarray]  # by pool name
    fallback_rows: object


class ItemListUpdater:
    """Keeps every item's shortlists, so that an arriving item is scored once against each item of its domain."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._salts = np.random.default_rng(0).integers(1 << 63, size=4 * size, dtype=np.uint64) * 2 + 1
        self._reset()

    def _reset(self) -> None:
        self._catalogue: Catalogue | None = None  # as of the last scan
        self._item_rules: ItemRules | None = None  # likewise
        self._partition_inputs: dict[tuple[str, int], _PartitionInputs] = {}  # likewise, by (domain, partition key)
        self._candidate_state = np.zeros(0, bool)  # likewise: what the inputs of all partitions are selected by
        self._shortlists: Shortlists = {}  # by row
        self._digests = np.zeros(0, np.uint64)  # hash of the items in each row's lists; 0 if it has none
        self._change_tracker = ChangeTracker()
        self._unfinished_scan: Iterator[ItemPage] | None = None
        self._unconfirmed_rows: list[np.ndarray] = []  # rows that changed since the last completed `iter_changed_pages`
        self._invalidated_rows: list[np.ndarray] = []

    def invalidate_rows(self, rows: np.ndarray) -> None:
        """Make the next `iter_changed_pages` yield `rows` even if unchanged: their stored lists were modified."""
        self._invalidated_rows.append(rows)

    def iter_changed_pages(
        self, ranker: Ranker, rules: Rules | None = None, filtering: FilterEvaluator | None = None
    ) -> Iterator[ItemPage]:
        """Yield pages of the rows whose lists changed since the last call that was iterated to its end.

        A page may be empty, so that the caller can pause between any two. `rules` must have this updater's size,
        and the same retrieval depth in every call.
        """
        if self._catalogue and not _has_same_row_mapping(ranker.catalogue, self._catalogue):
            self._reset()
        try:
            # Finish an abandoned scan first. Yield only empty pages for it, so that the caller can stop again.
            for page in self._unfinished_scan or ():
                self._unconfirmed_rows.append(page.rows)
                yield page.select_rows(slice(0))
            filtering = filtering or FilterEvaluator(AttributeIndex(ranker.catalogue))
            item_rules = ItemRules(ranker, filtering, rules or Rules(size=self._size), self._item_rules)
            self._unfinished_scan = self._scan_catalogue(ranker.content, get_behaviour_signals(ranker), item_rules)
            for page in self._unfinished_scan:
                self._unconfirmed_rows.append(page.rows)
                yield page
        except Exception:  # a scan that fails halfway leaves shortlists from two snapshots
            self._reset()
            raise
        self._unfinished_scan = None
        self._unconfirmed_rows = []

    def _scan_catalogue(
        self, content: ContentSnapshot, behaviour: BehaviourSignals, item_rules: ItemRules
    ) -> Iterator[ItemPage]:
        catalogue = content.catalogue
        previous = self._catalogue
        trained_count = content.catalogue.model.ids.size
        is_edited = np.ones(catalogue.size, bool)
        is_model_item_changed = np.zeros(trained_count, bool)
        if previous:
            is_edited[: previous.size] = catalogue.revision[: previous.size] != previous.revision
            is_model_item_changed = is_edited[:trained_count] | (
                catalogue.listed[:trained_count] != previous.listed[:trained_count]
            )
        is_edited |= item_rules.is_affected
        # A changed model item may appear in the model's tables for any row of its domain. The same goes for an
        # item that rules treat differently, since nothing tracks which lists hold it.
        invalidated_domains = {
            domain_name
            for snapshot in filter(None, (previous, catalogue))
            for row_mask in (is_model_item_changed, item_rules.is_affected[: snapshot.size])
            for domain_name in _get_domain_names(snapshot, row_mask)
        }
        is_present = catalogue.domain >= 0
        is_present[list(catalogue.deleted)] = False
        self._digests = np.pad(self._digests, (0, catalogue.size - len(self._digests))) * is_present
        needs_rebuild = is_edited | (self._digests == 0)
        is_pending = np.zeros(catalogue.size, bool)
        for rows in [*self._unconfirmed_rows, *self._invalidated_rows]:
            is_pending[rows] = True
            self._digests[rows] = 0
        self._invalidated_rows = []
        has_changed_inputs = self._change_tracker.detect_stale_rows(content, behaviour, self._shortlists.get("search"))
        is_stale = needs_rebuild | is_pending | has_changed_inputs | catalogue.groups.broadcast(has_changed_inputs)
        if self._item_rules:  # the inputs of a deeper ranking are not tracked
            is_stale[np.flatnonzero(self._item_rules.needs_deeper_ranking)] = True
        candidate_state = np.array([catalogue.listed, catalogue.is_new, behaviour.quality >= MIN_QUALITY])
        has_same_candidates = (
            previous is not None
            and not is_edited.any()
            and np.array_equal(candidate_state, self._candidate_state)
            and np.array_equal(catalogue.new_since, previous.new_since)
        )
        previous_inputs = self._partition_inputs
        self._partition_inputs = {}
        self._candidate_state = candidate_state
        self._catalogue = catalogue
        self._item_rules = item_rules

        for domain_index, domain_name in enumerate(catalogue.domains):
            for partition in item_rules.iter_partitions(domain_index, is_present):
                rows = partition.rows
                inputs = previous_inputs.get((domain_name, partition.key), _PartitionInputs({}, None))
                if has_same_candidates and not is_stale[rows].any():
                    self._partition_inputs[domain_name, partition.key] = inputs
                    continue
                allowed = item_rules.get_allowed_mask(partition)
                domain_ranker = _DomainRanker(content, behaviour, domain_index, item_rules.depth, allowed)
                pool_change_counts = self._diff_pools(content, domain_ranker, inputs, is_edited)
                fallback_rows = domain_ranker.related_ranker.fallback_rows
                pool_rows = {pool_name: pool.rows for pool_name, pool in domain_ranker.pools.items()}
                self._partition_inputs[domain_name, partition.key] = _PartitionInputs(pool_rows, fallback_rows)
                is_stale[rows] |= domain_name in invalidated_domains or inputs.fallback_rows != fallback_rows
                rows = rows if pool_change_counts else rows[is_stale[rows]]
                is_small_update = (
                    sum(pool_change_counts.values()) + needs_rebuild[rows].sum() <= _SMALL_UPDATE_THRESHOLD
                )
                # An empty page lets the caller pause between partitions that have nothing to update.
                for page in domain_ranker.split_pages(rows, is_small_update) if len(rows) else [rows]:
                    yield self._update_page(
                        domain_ranker,
                        item_rules,
                        partition,
                        page,
                        pool_change_counts,
                        needs_rebuild[page],
                        is_stale[page],
                    )

    def _diff_pools(
        self, content: ContentSnapshot, domain_ranker: _DomainRanker, inputs: _PartitionInputs, is_edited: np.ndarray
    ) -> dict[str, int]:
        """Compare each pool with that of `inputs`, and return the number of changes in those that have any."""
        change_counts = {}
        for pool_name, pool in domain_ranker.pools.items():
            if change_count := pool.diff_against(inputs.pool_rows.get(pool_name, pool.rows[:0]), is_edited):
                change_counts[pool_name] = change_count
            # A model with a reranker expects new items, so allocate before the first one arrives.
            if len(pool.rows) or pool_name in self._shortlists or content.content_model.reranker:
                self._reserve_capacity(domain_ranker, pool_name, content.catalogue.size)
        return change_counts

    def _reserve_capacity(self, domain_ranker: _DomainRanker, pool_name: str, size: int) -> None:
        shortlist = self._shortlists.get(pool_name) or domain_ranker.create_shortlist(pool_name, 0)
        if len(shortlist.rows) < size:
            self._shortlists[pool_name] = domain_ranker.create_shortlist(pool_name, size + size // 8)
            self._shortlists[pool_name].assign(slice(len(shortlist.rows)), shortlist)

    def _update_page(
        self,
        domain_ranker: _DomainRanker,
        item_rules: ItemRules,
        partition: Partition,
        rows: np.ndarray,
        changed_pools: Container[str],
        needs_rebuild: np.ndarray,
        is_stale: np.ndarray,
    ) -> ItemPage:
        """Return the lists of `rows` that changed.

        Rows in `needs_rebuild` get new shortlists; rows in `is_stale` are re-ranked even with unchanged ones.
        """
        queries = domain_ranker.groups.get_primary_rows(rows)
        shortlists = {}
        for pool_name, pool in domain_ranker.pools.items():
            shortlists[pool_name] = (
                self._shortlists[pool_name].select(rows)
                if pool_name in self._shortlists
                else domain_ranker.create_shortlist(pool_name, len(rows))
            )
            if pool_name in self._shortlists and (pool_name in changed_pools or needs_rebuild.any()):
                changed_indices = np.flatnonzero(pool.update_shortlists(queries, shortlists[pool_name], needs_rebuild))
                self._shortlists[pool_name].assign(rows[changed_indices], shortlists[pool_name].select(changed_indices))
                is_stale[changed_indices] = True
        indices = np.flatnonzero(is_stale)
        rows = rows[indices]
        queries = queries[indices]
        apply_policy = partial(item_rules.apply_policy, partition, rows)
        related = domain_ranker.build_lists(queries, {name: shortlists[name].select(indices) for name in shortlists})
        lists = apply_policy(related, rank_related_items)
        next_rows = apply_policy(domain_ranker.related_ranker.rank_next(queries), rank_next_items).items
        complements = apply_policy(domain_ranker.related_ranker.rank_complements(queries), rank_bought_together).items
        digests = np.hstack([lists.items, lists.new, next_rows, complements]).view(np.uint32) @ self._salts
        digests[digests == 0] = 1
        is_different = digests != self._digests[rows]
        self._digests[rows] = digests
        return ItemPage(rows, lists, next_rows, complements).select_rows(is_different)


def _has_same_row_mapping(catalogue: Catalogue, previous: Catalogue) -> bool:
    """Return whether both catalogues have the same model, and every row of `previous` is the same item in both."""
    return catalogue.model is previous.model and np.array_equal(
        catalogue.ids.hashes[: previous.size], previous.ids.hashes
    )


def _get_domain_names(catalogue: Catalogue, row_mask: np.ndarray) -> list[str]:
    return [
        catalogue.domains[domain_index]
        for domain_index in np.unique(catalogue.domain[: len(row_mask)][row_mask])
        if domain_index >= 0
    ]
