"""The ranking pipeline that stored lists, the read API and evaluation all use.

retrieve, score   `Ranker`, over the items that the rules' filter allows, with the rules' boosts
policy            `Policy`: pins, exploration, a share of new items, caps, and merging of domains
truncate          to the requested length
"""

from collections.abc import Sequence
from functools import cache, cached_property, partial

import numpy as np
from msgspec.structs import replace

from warmstart.ranking.core.batches import EMPTY_HISTORY, Histories, RankedLists
from warmstart.ranking.core.reasons import Reason
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.model.catalogue import Catalogue
from warmstart.ranking.model.eligible import EligibleItems
from warmstart.ranking.model.feedback import NO_FEEDBACK, FeedbackLabeller
from warmstart.ranking.objective.intent import get_converted_mask
from warmstart.ranking.policy.attribute_index import AttributeIndex
from warmstart.ranking.policy.candidates import CandidateSource, RetrieveFunction
from warmstart.ranking.policy.exploration import EXPLORATION_POSITION, Exploration, ExplorationScores
from warmstart.ranking.policy.filtering import FilterEvaluator
from warmstart.ranking.policy.policy import ExcludedItems, Policy
from warmstart.ranking.policy.rules import Rules
from warmstart.ranking.policy.selection import Selection, SelectionCache
from warmstart.ranking.ranker import Ranker
from warmstart.ranking.related.bought_together import rank_cart_complements
from warmstart.ranking.related.item_lists import rank_next_items, rank_related_items
from warmstart.ranking.related.item_rules import RankFunction, bind_item, make_item_retriever

NO_ROWS = np.empty(0, np.int32)


class Pipeline:
    """An immutable, thread-safe snapshot.

    A single list is returned as `RankedLists` of shape (length,), in which a pinned item or one inserted
    from `new` has a score of NaN. `exclude` holds rows to omit from it.
    """

    def __init__(self, ranker: Ranker, filtering: FilterEvaluator | None = None) -> None:
        self.ranker = ranker
        self.catalogue = ranker.catalogue
        self._provided_filtering = filtering

    @cached_property
    def filtering(self) -> FilterEvaluator:
        return self._provided_filtering or FilterEvaluator(AttributeIndex(self.catalogue))

    def rank_for_users(
        self, histories: Histories, list_rules: Sequence[Rules], user_ids: Sequence[str] | None = None
    ) -> RankedLists:
        """Return lists in stored form, (users, lists, largest size). `user_ids` determine experiment variants."""
        if user_ids is not None and any(rules.experiment for rules in list_rules):
            return self._rank_by_variant(histories, list_rules, user_ids)
        exploration_scores = self._compute_exploration_scores(histories, list_rules)
        if not exploration_scores and (domains := self._get_unmodified_domains(list_rules)) is not None:
            # There are no rules to apply, so the ranking is the list.
            ranked = self.ranker.rank(histories, list_rules[0].size, user_ids=user_ids)
            ranked = self._default_selection.resolve_variants(ranked, histories)
            if domains == [*range(ranked.items.shape[1])]:
                return ranked
            return RankedLists(*(array[:, domains] for array in ranked))
        candidates_by_key: dict[object, CandidateSource] = {}
        results = []
        for rules in list_rules:
            if (
                key := (rules.filter, rules.boosts, rules.value_attribute, rules.seen, rules.ranker)
            ) not in candidates_by_key:
                retrieve = self._make_personal_retriever(histories, rules, user_ids)
                candidates_by_key[key] = self._create_candidates(retrieve, histories, rules)
            policy = self._create_policy(
                rules, candidates_by_key[key], histories, exploration_scores, _find_personalised_users(histories, rules)
            )
            results.append(policy.build_lists(rules.size))
        return _stack_for_storage(results, len(histories.indptr) - 1)

    def rank_popular_lists(self, list_rules: Sequence[Rules]) -> RankedLists:
        """Return the popular lists in stored form, (1, lists, largest size)."""
        return _stack_for_storage(
            [RankedLists(*(array[None] for array in self.rank_popular(rules, rules.size))) for rules in list_rules], 1
        )

    def rank_for_user(
        self, history: Histories, rules: Rules, length: int, exclude: np.ndarray = NO_ROWS
    ) -> RankedLists:
        """Return one user's list of `length` under `rules`."""
        return self._rank_single_list(
            self._make_personal_retriever(history, rules),
            history,
            rules,
            length,
            exclude,
            self._compute_exploration_scores(history, [rules]),
            _find_personalised_users(history, rules),
        )

    def rank_popular(self, rules: Rules, length: int, exclude: np.ndarray = NO_ROWS) -> RankedLists:
        """Return the list of `length` for an anonymous user under `rules`."""

        def retrieve(_: np.ndarray, depth: int, selection: Selection) -> RankedLists:
            return selection.rank_popular(depth)

        if rules.seen == "only":  # an empty history has no seen items
            return self.rank_for_user(EMPTY_HISTORY, rules, length)
        return self._rank_single_list(retrieve, EMPTY_HISTORY, rules, length, exclude)

    def rank_related(
        self, row: int, rules: Rules, length: int, exclude: np.ndarray = NO_ROWS, history: Histories = EMPTY_HISTORY
    ) -> RankedLists:
        """Return the items related to `row`, excluding those in `history`. The default domain is that of `row`."""
        return self._rank_for_item(rank_related_items, row, rules, length, exclude, history)

    def rank_next(
        self, row: int, rules: Rules, length: int, exclude: np.ndarray = NO_ROWS, history: Histories = EMPTY_HISTORY
    ) -> RankedLists:
        """Return the items that come next after `row`, like `rank_related` but with an empty `new`."""
        return self._rank_for_item(rank_next_items, row, rules, length, exclude, history)

    def rank_bought_together(
        self,
        cart_rows: np.ndarray,
        rules: Rules,
        length: int,
        exclude: np.ndarray = NO_ROWS,
        history: Histories = EMPTY_HISTORY,
    ) -> RankedLists:
        """Return the complements of the items at `cart_rows`, without those and without what `history` hides.

        The default domains are the cart's, and `$item` in `rules` is its last item.
        """
        catalogue = self.catalogue
        cart_domains = tuple(catalogue.domains[index] for index in np.unique(catalogue.domain[cart_rows]).tolist())
        return self._rank_for_item(
            partial(rank_cart_complements, cart_rows),
            int(cart_rows[-1]),
            replace(rules, domains=rules.domains or cart_domains),
            length,
            np.append(exclude, cart_rows),
            history.filter_entries(history.hidden),
        )

    def rerank(self, history: Histories, rows: np.ndarray, rules: Rules, exclude: np.ndarray = NO_ROWS) -> RankedLists:
        """Order caller-supplied `rows`, which must be distinct and known, for one user. Other pins are ignored.

        Of several variants of one group, only the first eligible one is kept.
        """
        candidate_ids = set(self.catalogue.ids.get_ids(rows))
        rules = replace(rules, size=max(len(rows), 1), pins=tuple(pin for pin in rules.pins if pin in candidate_ids))
        retrieve = self._make_candidate_retriever(history, SparseRows.from_single_row(rows), rules)
        return self._rank_single_list(retrieve, history, replace(rules, ranker="personal"), rules.size, exclude)

    def explain(self, history: Histories, rules: Rules, rows: Sequence[int], field: str, depth: int) -> list[Reason]:
        """Return the score breakdown of `rows` in one user's `field` ("items" or "new"), ranked to `depth`."""
        eligible = self.get_eligible_items(history, rules)
        explain = self.ranker.explain_new if field == "new" else self.ranker.explain
        return explain(_get_ranker_histories(self._apply_seen_rule(history, rules), rules), rows, depth, eligible)

    def get_eligible_items(self, history: Histories, rules: Rules) -> EligibleItems:
        """Return the items that `rules` allow for the one user in `history`, with their boosts."""
        criteria = self._selections.group_users(rules, history.profiles, 1)[0].criteria
        return self._selections.get_selection(criteria).eligible

    @cached_property
    def _selections(self) -> SelectionCache:
        return SelectionCache(self.ranker, self.filtering)

    @cached_property
    def _default_selection(self) -> Selection:
        return Selection(self.ranker)

    @cached_property
    def exploration(self) -> Exploration | None:
        return Exploration.from_ranker(self.ranker)

    def _compute_exploration_scores(
        self, histories: Histories, list_rules: Sequence[Rules]
    ) -> ExplorationScores | None:
        if histories.impressions and any(map(_allows_exploration, list_rules)) and self.exploration:
            return self.exploration.score_users(histories)
        return None

    def _rank_by_variant(
        self, histories: Histories, list_rules: Sequence[Rules], user_ids: Sequence[str]
    ) -> RankedLists:
        """Rank like `rank_for_users`, applying each user's variant of every list that has an experiment."""
        result = RankedLists.empty(
            len(user_ids), len(list_rules), max(variant.size for rules in list_rules for variant in rules.variants)
        )

        def fill_lists(user_indices: np.ndarray, list_indices: list[int], rules: Sequence[Rules]) -> None:
            if len(user_indices) and list_indices:
                selected_ids = [user_ids[user_index] for user_index in user_indices.tolist()]
                lists = self.rank_for_users(histories.select_users(user_indices), rules, selected_ids)
                for output, ranked in zip(result, lists, strict=True):
                    output[user_indices[:, None], list_indices, : ranked.shape[2]] = ranked

        common_indices = [list_index for list_index, rules in enumerate(list_rules) if not rules.experiment]
        fill_lists(np.arange(len(user_ids)), common_indices, [list_rules[list_index] for list_index in common_indices])
        for list_index, rules in enumerate(list_rules):
            if rules.experiment:
                variant_indices = rules.experiment.assign_users(user_ids)
                for variant_index, variant in enumerate(rules.variants):
                    fill_lists(np.flatnonzero(variant_indices == variant_index), [list_index], [variant])
        return result

    def _get_unmodified_domains(self, list_rules: Sequence[Rules]) -> list[int] | None:
        """Return each list's domain index if every list is the unmodified ranking of one domain, else None."""
        domains = self.catalogue.domains
        if list_rules and all(
            rules.is_unmodified_ranking and rules.size == list_rules[0].size and rules.domains[0] in domains
            for rules in list_rules
        ):
            return [domains.index(rules.domains[0]) for rules in list_rules]
        return None

    def _make_personal_retriever(
        self, histories: Histories, rules: Rules, user_ids: Sequence[str] | None = None
    ) -> RetrieveFunction:
        histories = self._apply_seen_rule(histories, rules)
        if rules.seen == "only":
            is_hidden = self.catalogue.groups.mark_entries(histories, histories.hidden)
            is_candidate = ~is_hidden & get_converted_mask(histories)
            return self._make_candidate_retriever(histories, _select_history_rows(histories, is_candidate), rules)

        def retrieve(user_indices: np.ndarray, depth: int, selection: Selection) -> RankedLists:
            selected_ids = user_ids and [user_ids[index] for index in user_indices.tolist()]
            selected_histories = histories.select_users(user_indices)
            ranked = self.ranker.rank(selected_histories, depth, selection.eligible, selected_ids)
            return selection.resolve_variants(ranked, selected_histories)

        return retrieve

    def _make_candidate_retriever(self, histories: Histories, candidates: SparseRows, rules: Rules) -> RetrieveFunction:
        """Return a retriever that only scores each user's `candidates`. Disliked items rank last."""
        groups = self.catalogue.groups

        def retrieve(user_indices: np.ndarray, depth: int, selection: Selection) -> RankedLists:
            selected_histories = histories.select_users(user_indices)
            user_candidates = candidates.select_rows(user_indices)
            user_candidates = user_candidates.with_weights(selection.is_eligible(user_candidates.keys))
            user_candidates = groups.drop_repeated_groups(user_candidates)
            scores = self.ranker.score(
                _get_ranker_histories(selected_histories, rules), user_candidates, selection.eligible
            )
            disliked = _select_history_rows(selected_histories, self._get_disliked_mask(selected_histories))
            lowest_score = min(np.nextafter(scores.min(initial=1), -np.inf), 0)
            primary_rows = groups.get_primary_rows(user_candidates.keys)
            disliked_pairs = disliked.row_indices << 32 | groups.get_primary_rows(disliked.keys)
            scores[np.isin(user_candidates.row_indices << 32 | primary_rows, disliked_pairs)] = lowest_score
            items, ranked_scores = _rank_by_domain(self.catalogue, user_candidates, scores, depth)
            is_new = self.catalogue.is_new[primary_rows]
            return RankedLists(
                items,
                ranked_scores,
                _rank_by_domain(self.catalogue, user_candidates.with_weights(is_new), scores[is_new], depth)[0],
            )

        return retrieve

    def _rank_for_item(
        self,
        rank: RankFunction,
        row: int,
        rules: Rules,
        length: int,
        exclude: np.ndarray,
        history: Histories,
    ) -> RankedLists:
        domain_names = self.catalogue.domains
        requested_domains = [index for index, name in enumerate(domain_names) if name in rules.domains]
        requested_domains = requested_domains or [int(self.catalogue.domain[row])]

        queries = self.catalogue.groups.get_primary_rows(np.array([row], np.int32))
        retrieve = make_item_retriever(self.ranker, rank, queries, requested_domains)
        rules = bind_item(rules, self.filtering, row)
        return self._rank_single_list(
            retrieve, history, rules, length, np.concatenate([exclude, history.rows, [row]]), is_personalised=True
        )

    def _rank_single_list(
        self,
        retrieve: RetrieveFunction,
        history: Histories,
        rules: Rules,
        length: int,
        exclude: np.ndarray,
        exploration_scores: ExplorationScores | None = None,
        is_personalised: np.ndarray | bool = False,
    ) -> RankedLists:
        policy = self._create_policy(
            rules,
            self._create_candidates(retrieve, history, rules, exclude),
            history,
            exploration_scores,
            is_personalised,
        )
        return RankedLists(*(array[0] for array in policy.build_lists(length)))

    def _create_candidates(
        self, retrieve: RetrieveFunction, histories: Histories, rules: Rules, exclude: np.ndarray = NO_ROWS
    ) -> CandidateSource:
        groups = self._selections.group_users(rules, histories.profiles, len(histories.indptr) - 1)
        select = self._selections.get_selection
        return CandidateSource(
            retrieve, groups, cache(lambda key: select(key).exclude_rows(exclude)) if len(exclude) else select
        )

    def _create_policy(
        self,
        rules: Rules,
        candidates: CandidateSource,
        histories: Histories,
        exploration_scores: ExplorationScores | None,
        is_personalised: np.ndarray | bool,
    ) -> Policy:
        excluded = None
        if rules.has_caps or rules.pins or rules.is_trending:
            disliked = self._get_disliked_mask(histories)
            excluded = ExcludedItems(
                _select_history_rows(histories, self._apply_seen_rule(histories, rules).hidden | disliked),
                _select_history_rows(histories, disliked),
            )
        return Policy(
            self.filtering.index,
            rules,
            candidates,
            excluded,
            exploration_scores if _allows_exploration(rules) else None,
            is_personalised,
        )

    def _apply_seen_rule(self, histories: Histories, rules: Rules) -> Histories:
        """Return `histories` unchanged if `rules` hide seen items, and otherwise with only low ratings hidden."""
        return histories if rules.seen == "hide" else histories._replace(hidden=self._get_disliked_mask(histories))

    def _get_disliked_mask(self, histories: Histories) -> np.ndarray:
        return FeedbackLabeller.from_catalogue(self.catalogue).label_histories(histories) < NO_FEEDBACK


def _allows_exploration(rules: Rules) -> bool:
    return rules.explore and rules.ranker == "personal" and rules.seen != "only" and rules.size > EXPLORATION_POSITION


def _find_personalised_users(histories: Histories, rules: Rules) -> np.ndarray | bool:
    """Return bool by user: whether caps apply to a ranking that a known item or an interest has shaped."""
    if not rules.has_caps or rules.ranker != "personal" or rules.seen == "only":
        return False
    has_interests = [bool(profile and profile.interests) for profile in histories.profiles or [None]]
    return (_select_history_rows(histories, histories.rows >= 0).sizes > 0) | has_interests


def _get_ranker_histories(histories: Histories, rules: Rules) -> Histories:
    """Return `histories` for the personal ranker, and empty histories for any other."""
    return histories if rules.ranker == "personal" else EMPTY_HISTORY._replace(indptr=np.zeros_like(histories.indptr))


def _select_history_rows(histories: Histories, mask: np.ndarray) -> SparseRows:
    return SparseRows(histories.indptr, histories.rows, histories.ratings).with_weights(mask)


def _rank_by_domain(
    catalogue: Catalogue, candidates: SparseRows, scores: np.ndarray, depth: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return rows and scores of `candidates`, (users, domains, depth), best first. The sort is stable."""
    shape = (len(candidates.indptr) - 1, len(catalogue.domains), depth)
    list_indices = candidates.row_indices * shape[1] + catalogue.domain[candidates.keys]
    order = np.lexsort((-scores, list_indices))
    ranks = np.arange(len(order)) - np.searchsorted(list_indices[order], list_indices[order])
    selected = order[ranks < depth]
    result = RankedLists.empty(*shape)
    flat_indices = list_indices[selected] * depth + ranks[ranks < depth]
    result.items.flat[flat_indices] = candidates.keys[selected]
    result.scores.flat[flat_indices] = scores[selected]
    return result.items, result.scores


def _stack_for_storage(lists: Sequence[RankedLists], user_count: int) -> RankedLists:
    """Stack `lists` into shape (users, lists, largest size) and fill in NaN scores.

    An unscored item gets the score of the preceding item, or at the top that of the first scored item.
    """
    stored = RankedLists.empty(user_count, len(lists), max((ranked.items.shape[1] for ranked in lists), default=1))
    for list_index, ranked in enumerate(lists):
        for output, values in zip(stored, ranked, strict=True):
            output[:, list_index, : values.shape[1]] = values
    if np.isnan(stored.scores).any():
        scores = np.fmin.accumulate(stored.scores, axis=2)
        top_scores = np.fmax.reduce(stored.scores, axis=2, keepdims=True)
        stored.scores[:] = np.where(np.isnan(scores), np.nan_to_num(top_scores), scores)
    return stored
