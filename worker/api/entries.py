"""Converts ranked catalogue rows to the entries of an API response, with optional explanations."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from warmstart.ranking.core.batches import EMPTY_HISTORY, Histories, RankedLists
from warmstart.ranking.core.reasons import Reason
from warmstart.ranking.model.catalogue import Catalogue
from warmstart.ranking.model.feedback import FeedbackLabeller, get_liked_rows
from warmstart.ranking.pipeline import Pipeline
from warmstart.ranking.policy.policy import iter_section_ends
from warmstart.ranking.policy.rules import Rules
from warmstart.ranking.ranker import Ranker
from warmstart.ranking.related.bought_together import find_strongest_source
from warmstart.ranking.related.item_lists import explain_item_pairs
from warmstart.ranking.related.item_rules import bind_item
from warmstart.schemas.events import Item
from warmstart.worker.api import explanations
from warmstart.worker.api import schema as api

# Takes primary rows, their field ("items" or "new") and the ranking depth. Returns one explanation per row.
Explainer = Callable[[Sequence[int], str, int], list[api.Why]]


def get_existing_item(catalogue: Catalogue, row: int) -> Item | None:
    """Return the item at `row`, or None if `row` is negative (unknown item) or the item is deleted."""
    return None if row < 0 or row in catalogue.deleted else catalogue.get_item(row)


def build_entries(
    catalogue: Catalogue, lists: RankedLists, rules: Rules, offset: int, explain: Explainer | None
) -> tuple[list[api.Entry], list[api.Entry]]:
    """Return the `items` and `new` entries of `lists`, skipping the first `offset` of each.

    If `explain` is given, it sets each entry's `why`, and is called once per field and ranking depth.
    """
    rows, new_rows = (list_rows[list_rows >= 0][offset:].tolist() for list_rows in (lists.items, lists.new))
    scores = lists.scores[offset : offset + len(rows)].tolist()
    pinned_ids = set(rules.pins)
    items = [_build_entry(catalogue, row, score) for row, score in zip(rows, scores, strict=True)]
    new_entries = [_build_entry(catalogue, row, math.nan) for row in new_rows]
    for entry in items if pinned_ids else ():
        entry.pinned = entry.score is None and entry.item_id in pinned_ids
    if explain:
        section_end_ranks = list(iter_section_ends(rules, len(lists.items)))
        entries_by_ranking: dict[tuple[str, int], list[tuple[int, api.Entry]]] = {}
        for row_entry_pairs in (zip(rows, items, strict=True), zip(new_rows, new_entries, strict=True)):
            for rank, (row, entry) in enumerate(row_entry_pairs, offset):
                if entry.pinned:
                    entry.why = api.Why(explanations.PINNED_TEXT)
                else:
                    field = "new" if entry.score is None else "items"
                    end = next(end for end in section_end_ranks if end > rank)
                    entries_by_ranking.setdefault((field, rules.get_retrieval_depth(end)), []).append((row, entry))
        for field_and_depth, members in entries_by_ranking.items():
            member_explanations = explain(
                [catalogue.groups.get_primary_row(row) for row, _ in members], *field_and_depth
            )
            for (_, entry), explanation in zip(members, member_explanations, strict=True):
                entry.why = explanation
    return items, new_entries


def make_personal_explainer(pipeline: Pipeline, history: Histories, rules: Rules, fixed_depth: int = 0) -> Explainer:
    """Return an explainer for the list of the one user in `history`. A non-zero `fixed_depth` overrides the depth."""
    catalogue = pipeline.catalogue
    (profile,) = history.profiles or [None]

    def build_explanation(row: int, reason: Reason, liked_rows: dict[int, int]) -> api.Why:
        """Explain `row`, citing only likes that contributed to its score."""
        text = explanations.describe_for_user(
            pipeline.ranker, row, reason, liked_rows, profile.interests if profile else ()
        )
        sources = [
            api.Source(item.item_id, item.title, _round_to_float32_precision(reason.history[source_row]))
            for source_row in explanations.select_source_rows(reason, liked_rows)
            if (item := catalogue.get_item(liked_rows[source_row]))
        ]
        return api.Why(text, _round_signals(reason.signals), sources)

    def explain(rows: Sequence[int], field: str, depth: int) -> list[api.Why]:
        labels = FeedbackLabeller.from_catalogue(catalogue).label_histories(history)
        liked_rows = {
            catalogue.groups.get_primary_row(row): row
            for row in get_liked_rows(history, labels).tolist()
            if row >= 0 and row not in catalogue.deleted
        }
        reasons = pipeline.explain(history, rules, rows, field, fixed_depth or depth)
        return [build_explanation(row, reason, liked_rows) for row, reason in zip(rows, reasons, strict=True)]

    return explain


def make_popular_explainer(pipeline: Pipeline, rules: Rules) -> Explainer:
    """Return an explainer for the popular list under `rules`."""

    def explain(rows: Sequence[int], field: str, depth: int) -> list[api.Why]:
        boosts = pipeline.get_eligible_items(EMPTY_HISTORY, rules).get_boosts(np.array(rows))
        return [
            api.Why(explanations.describe_popular_item(pipeline.ranker, row, boost if field == "items" else 1))
            for row, boost in zip(rows, boosts.tolist(), strict=True)
        ]

    return explain


def make_related_explainer(
    pipeline: Pipeline, history: Histories, rules: Rules, row: int, scored_field: str
) -> Explainer:
    """Return an explainer for the related list of `row`. `scored_field` is "items" or "next"."""
    ranker = pipeline.ranker
    rules = bind_item(rules, pipeline.filtering, row)
    row = ranker.catalogue.groups.get_primary_row(row)

    def explain(related_rows: Sequence[int], field: str, depth: int) -> list[api.Why]:
        pair_signals = explain_item_pairs(ranker, row, related_rows, field if field == "new" else scored_field)
        if field != "new":
            boosts = pipeline.get_eligible_items(history, rules).get_boosts(np.array(related_rows))
            pair_signals = [
                Reason.from_contributions(signals, {}).with_boost(boost).signals
                for signals, boost in zip(pair_signals, boosts.tolist(), strict=True)
            ]
        return [
            api.Why(explanations.describe_related_item(ranker, row, related_row, signals), _round_signals(signals))
            for related_row, signals in zip(related_rows, pair_signals, strict=True)
        ]

    return explain


def make_cart_explainer(ranker: Ranker, cart_rows: np.ndarray) -> Explainer:
    """Return an explainer for the list of what is bought together with the items at `cart_rows`."""

    def explain_row(row: int) -> api.Why:
        if not (source := find_strongest_source(ranker, cart_rows, row)):
            return api.Why(explanations.describe_popular_item(ranker, row))
        source_row, score = source
        return api.Why(explanations.describe_complement(ranker, source_row), _round_signals({"bought_together": score}))

    return lambda rows, field, depth: list(map(explain_row, rows))


def _build_entry(catalogue: Catalogue, row: int, score: float) -> api.Entry:
    item = catalogue.get_item(row)
    is_new = bool(catalogue.is_new[catalogue.groups.get_primary_row(row)])
    assert item
    rounded_score = None if math.isnan(score) else _round_to_float32_precision(score)
    return api.Entry(
        item.item_id, item.domain, item.title, item.authors, item.categories, is_new, rounded_score, item.attributes
    )


def _round_signals(signals: dict[str, float]) -> dict[str, float]:
    return {name: _round_to_float32_precision(contribution) for name, contribution in signals.items()}


def _round_to_float32_precision(number: float) -> float:
    """Round `number` to 6 significant digits, about the precision of float32."""
    return float(f"{number:.6g}")
