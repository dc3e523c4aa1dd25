"""`warmstart results`: print the conversion rate and lift of each list and variant."""

from argparse import Namespace
from pathlib import Path

import msgspec

from warmstart.cli.terminal import print_table
from warmstart.common.errors import BadEvent, UserError
from warmstart.ranking.impressions.lift import MIN_CONVERTING_USERS, Estimate
from warmstart.ranking.model import versions
from warmstart.ranking.model.catalogue import Catalogue
from warmstart.schemas.settings import Settings
from warmstart.schemas.times import format_time, parse_date
from warmstart.store.catalogue import catalogue_store
from warmstart.store.coordination import shared_state
from warmstart.store.redis.client import RedisClient
from warmstart.worker.impressions.experiment_results import Result, Results, read_results

_COLUMNS = ["list", "variant", "users", "impressions", "taken", "take rate", "lift", "verdict"]


def run(settings: Settings, options: Namespace) -> None:
    try:
        since_ms = 0 if options.since is None else parse_date(options.since)
    except BadEvent as error:
        raise UserError(f"--since needs a date such as 2026-03-01: {error}.") from None
    client = RedisClient(settings)
    clock_ms = shared_state.require_state(client).clock_ms
    changes = {change.item_id: change for page in catalogue_store.iter_changes(client) for change in page.changes}
    catalogue = Catalogue(versions.load_model(Path(settings.model)), settings, clock_ms).with_changes(
        [*changes.values()], clock_ms
    )
    report = read_results(client, settings, catalogue, since_ms)
    if options.json:
        print(msgspec.json.format(msgspec.json.encode(report).decode()))
    elif not report.results:
        print('There are no impressions to count. Send what your pages show as {"op": "impression", ...} events.')
    else:
        print_table(
            f"{report.days:g} days up to {format_time(report.as_of)}", _COLUMNS, map(_format_row, report.results)
        )
        if report.objective:
            _print_outcomes(report)
        print("An impression is taken if one of its items is viewed or liked within a day.")
        print(f"Intervals are 95%, by user, and appear once {MIN_CONVERTING_USERS} users have taken something.")
        if any(
            not result.variant and (list_settings := settings.lists.get(result.list)) and list_settings.variants
            for result in report.results
        ):
            print("Impressions that name no variant are left out of the comparison. Send the list's `variant`.")


def _format_row(result: Result) -> list[object]:
    counts = (f"{count:,}" for count in (result.users, result.impressions, result.taken))
    rates = _format_estimate(result.take_rate, ".2%"), _format_estimate(result.lift, "+.1%")
    verdict = None if result.conversions else result.verdict
    return [result.list or "-", result.variant or "-", *counts, *rates, verdict or "control" * result.is_control]


def _print_outcomes(report: Results) -> None:
    """Print a table of the objective's conversions, and one of their value if any has a value."""
    for measure in ("conversions", "value"):
        rows = [
            [
                result.list or "-",
                result.variant or "-",
                f"{result.users:,}",
                f"{outcome.total:,.2f}".removesuffix(".00"),
                _format_estimate(outcome.per_user, ",.3f"),
                _format_estimate(outcome.lift, "+.1%"),
                outcome.verdict or "control" * result.is_control,
            ]
            for result in report.results
            if (outcome := getattr(result, measure))
        ]
        if rows:
            columns = ["list", "variant", "users", measure, "per user", "lift", "verdict"]
            print_table(f"The objective, {report.objective}: {measure}", columns, rows)
    print(f"A conversion is a {report.objective} basket, of any items, after the user was first shown the variant.")


def _format_estimate(estimate: Estimate | None, format_spec: str) -> str:
    if not estimate:
        return ""
    interval = "" if estimate.low is None else f" ({estimate.low:{format_spec}} to {estimate.high:{format_spec}})"
    return f"{estimate.value:{format_spec}}{interval}"
