"""The read API's list routes. Lists are ranked per request by the same pipeline as the stored lists."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from msgspec.structs import asdict, replace

from warmstart.ranking.core.batches import EMPTY_HISTORY, Histories, RankedLists
from warmstart.ranking.policy.rules import Rules
from warmstart.ranking.ranker import SCORING_DEPTH
from warmstart.schemas.filters import MATCH_ALL
from warmstart.worker.api import schema as api
from warmstart.worker.api.context import ApiContext
from warmstart.worker.api.entries import (
    Explainer,
    build_entries,
    get_existing_item,
    make_cart_explainer,
    make_personal_explainer,
    make_popular_explainer,
    make_related_explainer,
)
from warmstart.worker.api.rules import build_domain_rules, build_rules
from warmstart.worker.snapshot.snapshot import Snapshot

# Takes an item count and the rows to exclude. Returns that many leading items of a list.
ListBuilder = Callable[[int, np.ndarray], RankedLists]


class ListHandlers:
    """Handlers of the list routes. Each public method handles one route and may block."""

    def __init__(self, context: ApiContext) -> None:
        self._context = context

    def get_user_list(self, snapshot: Snapshot, query: api.UserQuery) -> api.ListAnswer:
        """Return a user's list, or the popular list if the user is unknown."""
        history = self._context.load_history(snapshot, query.user, query.item)
        rules = build_domain_rules(snapshot, query, self._context.get_variant_user_id(query.user))
        return (
            _build_personal_response(snapshot, query, rules, history)
            if _has_personal_signals(history)
            else _build_popular_response(snapshot, query, rules)
        )

    def get_visitor_list(self, snapshot: Snapshot, query: api.VisitorQuery) -> api.ListAnswer:
        """Return the list for a visitor who has just viewed the given items. Nothing is stored."""
        history = self._context.load_history(snapshot, None, query.item)
        rules = build_domain_rules(snapshot, query)
        has_known_item = _get_list_source(snapshot, history) == "personal"
        return (
            _build_personal_response(snapshot, query, rules, history)
            if has_known_item
            else _build_popular_response(snapshot, query, rules)
        )

    def get_popular_list(self, snapshot: Snapshot, query: api.ListQuery) -> api.ListAnswer:
        """Return the items that a user without a history is likeliest to like now, and the newest items."""
        return _build_popular_response(snapshot, query, build_domain_rules(snapshot, query))

    def get_related_lists(self, snapshot: Snapshot, query: api.RelatedQuery) -> api.RelatedAnswer:
        """Return the items and new items likeliest to be viewed with an item, and those that users go on to next."""
        catalogue = snapshot.catalogue
        row = int(catalogue.ids.get_rows([query.item])[0])
        if not (item := get_existing_item(catalogue, row)):
            raise api.HttpError(404, "The catalogue has no such item, or it was deleted.")
        rules = build_rules(snapshot, query, (item.domain,), self._context.get_variant_user_id(query.user))
        history = self._context.load_history(snapshot, query.user) if query.user else EMPTY_HISTORY
        next_rules = replace(rules, pins=(), new_share=0)  # no pinned or new item may precede the next episode
        related_response, next_response = (
            _build_response(
                snapshot,
                query,
                list_rules,
                "related",
                partial(build_lists, row, list_rules, history=history),
                make_related_explainer(snapshot.pipeline, history, list_rules, row, scored_field),
            )
            for build_lists, list_rules, scored_field in (
                (snapshot.pipeline.rank_related, rules, "items"),
                (snapshot.pipeline.rank_next, next_rules, "next"),
            )
        )
        return api.RelatedAnswer(**asdict(related_response), next=next_response.items)

    def get_bought_together_list(self, snapshot: Snapshot, query: api.CartQuery) -> api.ListAnswer:
        """Return what was in the same baskets as an item or a cart. Unknown items of a cart are ignored."""
        catalogue = snapshot.catalogue
        rows = catalogue.ids.get_rows([query.item] if isinstance(query.item, str) else query.item)
        items_by_row = {row: item for row in rows.tolist() if (item := get_existing_item(catalogue, row))}
        if not items_by_row:
            raise api.HttpError(404, "The catalogue has no such item, or it was deleted.")
        cart_rows = np.array(list(items_by_row), np.int32)
        domains = tuple(dict.fromkeys(item.domain for item in items_by_row.values()))
        rules = build_rules(snapshot, query, domains, self._context.get_variant_user_id(query.user))
        history = self._context.load_history(snapshot, query.user) if query.user else EMPTY_HISTORY
        build_lists = partial(snapshot.pipeline.rank_bought_together, cart_rows, rules, history=history)
        explain = make_cart_explainer(snapshot.ranker, cart_rows)
        return _build_response(snapshot, query, rules, "related", build_lists, explain)

    def rank_candidates(self, snapshot: Snapshot, query: api.RankQuery) -> api.ListAnswer:
        """Rank the given items for a user, including seen items. Unknown items come last, in the given order."""
        catalogue = snapshot.catalogue
        excluded = set(query.exclude)
        rules = build_rules(snapshot, query, (), self._context.get_variant_user_id(query.user))
        candidate_ids = [item_id for item_id in dict.fromkeys(query.item) if item_id not in excluded]
        rows = catalogue.ids.get_rows(candidate_ids)
        history = self._context.load_history(snapshot, query.user)
        lists = snapshot.pipeline.rerank(history, rows[rows >= 0], rules)
        end = query.offset + (query.size or len(candidate_ids))
        explain = make_personal_explainer(snapshot.pipeline, history, rules, SCORING_DEPTH) if query.why else None
        items, new_entries = build_entries(
            catalogue, RankedLists(*(array[:end] for array in lists)), rules, query.offset, explain
        )
        if rules.filter == MATCH_ALL and not rules.domains:  # unknown items cannot be checked against a filter
            unknown_ids = [candidate_ids[index] for index in np.flatnonzero(rows < 0).tolist()]
            removed_ids = self._context.find_removed_items(unknown_ids)
            ranked_count = int((lists.items >= 0).sum())
            unknown_entries = [
                api.Entry(item_id, None, "", (), (), False, None)
                for item_id in unknown_ids
                if item_id not in removed_ids
            ]
            items += unknown_entries[max(query.offset - ranked_count, 0) : max(end - ranked_count, 0)]
        return api.ListAnswer(
            _get_list_source(snapshot, history),
            _get_single_domain(rules.domains),
            catalogue.model.version,
            items,
            new_entries,
            variant=rules.variant,
        )


def _build_personal_response(
    snapshot: Snapshot, query: api.ListQuery, rules: Rules, history: Histories
) -> api.ListAnswer:
    source = _get_list_source(snapshot, history)
    build_lists = partial(snapshot.pipeline.rank_for_user, history, rules)
    return _build_response(
        snapshot, query, rules, source, build_lists, make_personal_explainer(snapshot.pipeline, history, rules)
    )


def _build_popular_response(snapshot: Snapshot, query: api.ListQuery, rules: Rules) -> api.ListAnswer:
    build_lists = partial(snapshot.pipeline.rank_popular, rules)
    explain = make_popular_explainer(snapshot.pipeline, rules)
    return _build_response(snapshot, query, rules, "popular", build_lists, explain)


def _has_personal_signals(history: Histories) -> bool:
    """Return whether `history` has entries, a profile or fatigue, so that its lists may differ from the popular."""
    has_profile = history.profiles and history.profiles[0] is not None
    return bool(len(history.rows) or has_profile or (history.impressions and len(history.impressions.fatigue.keys)))


def _get_list_source(snapshot: Snapshot, history: Histories) -> api.ListSource:
    """Return "personal" if `history` has a known item or a profile, else "popular"."""
    has_known_item = (snapshot.catalogue.domain[history.rows[history.rows >= 0]] >= 0).any()
    return "personal" if has_known_item or any(history.profiles or ()) else "popular"


def _build_response(
    snapshot: Snapshot,
    query: api.ListQuery,
    rules: Rules,
    source: api.ListSource,
    build_lists: ListBuilder,
    explain: Explainer | None,
) -> api.ListAnswer:
    """Rank with `build_lists`, and return the page that `query.offset` and `query.size` select."""
    catalogue = snapshot.catalogue
    size = query.size or (rules.size if query.list else min(rules.size, api.MAX_LIST_SIZE))
    lists = build_lists(query.offset + size, catalogue.ids.get_rows(query.exclude))
    items, new_entries = build_entries(catalogue, lists, rules, query.offset, explain if query.why else None)
    return api.ListAnswer(
        source, _get_single_domain(rules.domains), catalogue.model.version, items, new_entries, variant=rules.variant
    )


def _get_single_domain(domains: Sequence[str]) -> str | None:
    return domains[0] if len(domains) == 1 else None
