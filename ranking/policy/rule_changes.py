"""Finds what changes the result of a list's rules: edits of the catalogue, and the clock."""

from collections.abc import Iterable

import numpy as np

from warmstart.ranking.policy.filtering import FilterEvaluator
from warmstart.ranking.policy.rules import Rules
from warmstart.schemas.rules import CommonRuleSettings, ListSettings, Schedule
from warmstart.schemas.times import NEVER


def compute_affected_mask(
    rules: Rules, filtering: FilterEvaluator, previous_rules: Rules, previous_filtering: FilterEvaluator
) -> np.ndarray:
    """Return bool by row of the previous snapshot: whether `rules` may treat it differently than `previous_rules`."""
    is_affected = filtering.compute_changed_field_mask(rules.unfiltered_fields, previous_filtering)
    for node in rules.filters:
        is_affected |= filtering.compute_changed_mask(node, previous_filtering)
    return is_affected | (rules != previous_rules)


def find_next_change_ms(all_settings: Iterable[CommonRuleSettings], filtering: FilterEvaluator) -> int:
    """Return the next time at which a schedule or `$now` in `all_settings` changes a list, or NEVER."""
    now_ms = filtering.index.catalogue.now
    change_times = [NEVER]
    for settings in all_settings:
        pins = settings.pin if isinstance(settings, ListSettings) else ()
        schedules = (rule for rule in (*settings.boost, *pins) if isinstance(rule, Schedule))
        change_times += [time_ms for schedule in schedules for time_ms in schedule.get_period_ms() if time_ms > now_ms]
        change_times += map(filtering.find_next_change_ms, settings.parse_filters())
        if isinstance(settings, ListSettings):
            change_times.append(find_next_change_ms(map(settings.resolve_variant, settings.variants), filtering))
    return min(change_times)
