"""Computes each list's and variant's take rate, objective outcomes and lift from the data in Redis."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Annotated

import numpy as np
from msgspec import Struct

from warmstart.ranking.impressions.attribution import get_conversion_mask
from warmstart.ranking.impressions.lift import (
    Estimate,
    GroupCounts,
    Verdict,
    estimate_conversion_rate,
    estimate_lift,
    get_verdict,
)
from warmstart.ranking.model.catalogue import Catalogue
from warmstart.schemas.impressions import Impressions, Placement
from warmstart.schemas.rules import DEFAULT_VARIANT, ListSettings
from warmstart.schemas.settings import Settings, describe
from warmstart.schemas.times import DAY_MS
from warmstart.store.coordination import shared_state
from warmstart.store.history import history
from warmstart.store.impressions import impression_store
from warmstart.store.redis.client import RedisClient
from warmstart.store.users import identity_store
from warmstart.store.users.user_store import SHARD_COUNT
from warmstart.worker.impressions.impression_adapter import extract_responses
from warmstart.worker.impressions.objective_outcomes import ConversionIndex, Outcome, UserTotals, build_outcome

_MAX_RESULT_ROWS = 500  # lists and variants named in the settings get a row regardless
_OVERFLOW_PLACEMENT = Placement("(other)", "")

# Maps (impression count, converted impression count, objective's conversions, their value) to a number of users.
ConversionHistogram = Counter[tuple[float, ...]]


class Result(Struct):
    list: Annotated[str, describe("empty for impressions that name none, like `variant`")]
    variant: str
    users: int
    impressions: int
    taken: Annotated[int, describe("the impressions that led to a view, or a positive rating, of one of their items")]
    take_rate: Annotated[Estimate, describe("taken over impressions, with a 95% interval once 30 users have taken any")]
    is_control: bool = False
    lift: Annotated[Estimate | None, describe("over the control's take rate: 0.1 is a tenth more")] = None
    verdict: Annotated[Verdict | None, describe("on `conversions` if there is an objective, else on `lift`")] = None
    conversions: Annotated[Outcome | None, describe("the objective's baskets since each user's first impression")] = (
        None
    )
    value: Annotated[Outcome | None, describe("the sum of those baskets' `value`")] = None


class Results(Struct):
    as_of: Annotated[int, describe("the time of the newest impression, in epoch milliseconds")]
    days: Annotated[float, describe("how far back from that impressions count")]
    sample: Annotated[float, describe("the share of users who were read")]
    results: list[Result]
    objective: Annotated[str | None, describe("the event type that `conversions` and `value` count")] = None


def read_results(
    client: RedisClient, settings: Settings, catalogue: Catalogue, since: int = 0, shards: int = SHARD_COUNT
) -> Results:
    """Return the results for impressions at or after `since` (epoch ms), read from `shards` user shards."""
    end_ms = shared_state.read_state(client).impression_watermark_ms
    since = max(since, end_ms - settings.impression_retention_ms)
    objective = settings.objective or catalogue.model.description.training.objective
    histograms: dict[Placement, ConversionHistogram] = defaultdict(Counter)
    for page in impression_store.iter_owner_ids(client, shards):
        for user_ids, account_histories in identity_store.iter_account_histories(client, page, settings.history_size):
            user_impressions = impression_store.read_impressions(client, user_ids, account_histories, since)
            events = history.decode_undeleted_events(account_histories.combined.values)
            is_converted = user_impressions.has_any_slot(
                get_conversion_mask(user_impressions, extract_responses(events), catalogue)
            )
            for placement, counts in _count_by_user(user_impressions, is_converted, ConversionIndex(events, objective)):
                rules = settings.lists.get(placement.list)
                is_configured = rules and placement.variant in ("", DEFAULT_VARIANT, *rules.variants)
                has_row = is_configured or placement in histograms or len(histograms) < _MAX_RESULT_ROWS
                histograms[placement if has_row else _OVERFLOW_PLACEMENT][counts] += 1
    columns = {placement: _expand_histogram(histogram) for placement, histogram in histograms.items()}
    groups = {placement: GroupCounts(*user_columns[:2]) for placement, user_columns in columns.items()}
    results = compare_variants(groups, settings.lists)
    if objective:
        _add_outcomes(
            results, {placement: UserTotals(*user_columns[2:]) for placement, user_columns in columns.items()}
        )
    days = round(max(end_ms - since, 0) / DAY_MS, 2)
    return Results(max(end_ms - 1, 0), days, shards / SHARD_COUNT, results, objective)


def compare_variants(groups: Mapping[Placement, GroupCounts], lists: Mapping[str, ListSettings]) -> list[Result]:
    """Return one result for each placement in `groups`, with the lift over its list's control variant."""
    results = []
    for (name, variant), group in sorted(groups.items()):
        counts = len(group.conversions), int(group.impressions.sum()), int(group.conversions.sum())
        result = Result(name, variant, *counts, estimate_conversion_rate(group))
        variants = sorted(placement.variant for placement in groups if placement.list == name and placement.variant)
        if variant and len(variants) > 1:
            control = _select_control_variant(variants, lists.get(name))
            result.is_control = variant == control
            if not result.is_control:
                result.lift = estimate_lift(group, groups[Placement(name, control)])
                result.verdict = get_verdict(result.lift)
        results.append(result)
    return results


def _add_outcomes(results: list[Result], totals: Mapping[Placement, UserTotals]) -> None:
    """Set the `conversions` and `value` of each of `results`, and base its verdict on the conversions."""
    controls = {result.list: totals[Placement(result.list, result.variant)] for result in results if result.is_control}
    has_values = any(user_totals.values.any() for user_totals in totals.values())
    for result in results:
        user_totals = totals[Placement(result.list, result.variant)]
        control = controls[result.list] if result.verdict else None
        result.conversions = build_outcome(user_totals.conversions, control.conversions if control else None)
        result.verdict = result.conversions.verdict
        if has_values:
            result.value = build_outcome(user_totals.values, control.values if control else None)


def _expand_histogram(histogram: ConversionHistogram) -> np.ndarray:
    """Return one column for each user of `histogram`, sorted so that sums do not depend on the read order."""
    keys, user_counts = zip(*sorted(histogram.items()), strict=True)
    return np.repeat(keys, user_counts, axis=0).T


def _select_control_variant(variants: list[str], settings: ListSettings | None) -> str:
    trending_variants = (
        [name for name, variant_settings in settings.variants.items() if variant_settings.ranker == "trending"]
        if settings
        else []
    )
    return next(name for name in ("control", *trending_variants, DEFAULT_VARIANT, *variants) if name in variants)


def _count_by_user(
    user_impressions: Impressions, is_converted: np.ndarray, conversions: ConversionIndex
) -> Iterator[tuple[Placement, tuple[float, ...]]]:
    """Yield the placement and the `ConversionHistogram` key of each pair of user and placement."""
    keys = list(
        zip(
            user_impressions.user_indices.tolist(),
            map(Placement.get_body_prefix, user_impressions.bodies.to_list()),
            strict=True,
        )
    )
    conversion_counts = Counter(keys[index] for index in np.flatnonzero(is_converted).tolist())
    first_times_ms = dict(zip(keys, user_impressions.times.tolist(), strict=True))  # impressions are newest first
    for key, count in Counter(keys).items():
        user_index, encoded_placement = key
        totals = conversions.sum_conversions(user_index, first_times_ms[key])
        yield Placement.from_body(encoded_placement), (count, conversion_counts[key], *totals)
