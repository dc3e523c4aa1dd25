"""Builds each list's rules from the settings, and reports names in them that the catalogue lacks."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from difflib import get_close_matches
from typing import NamedTuple

from warmstart.common.suggestions import format_suggestion
from warmstart.ranking.policy.filtering import FilterEvaluator, iter_item_fields
from warmstart.ranking.policy.rule_changes import compute_affected_mask
from warmstart.ranking.policy.rules import Rules
from warmstart.schemas.filters import MATCH_ALL
from warmstart.schemas.rules import CommonRuleSettings, ListSettings
from warmstart.schemas.settings import Settings

_TYPO_SIMILARITY_THRESHOLD = 0.75  # minimum similarity to an existing name at which an unknown name counts as a typo


class UnknownName(NamedTuple):
    """An attribute, domain or list that the settings refer to and that does not exist."""

    message: str
    is_misspelt: bool  # if False, a later item may introduce the name


def build_rules_by_name(settings: Settings, domains: Collection[str], now_ms: int | None = None) -> dict[str, Rules]:
    """Return the rules of each domain's list, followed by those of the other named lists, as of `now_ms`."""
    lists = dict.fromkeys(domains, ListSettings()) | settings.lists
    return {
        name: Rules.from_settings(list_settings, settings.list_size, name if name in domains else None, name, now_ms)
        for name, list_settings in lists.items()
    }


def build_item_rules(settings: Settings, now_ms: int) -> Rules:
    return Rules.from_item_settings(settings.item_lists, settings.list_size, now_ms)


def select_stored_rules(settings: Settings, rules: Mapping[str, Rules]) -> dict[str, Rules]:
    """Return the subset of `rules` whose lists are stored for each user."""
    return {
        name: list_rules
        for name, list_rules in rules.items()
        if settings.stored_lists is None or name in settings.stored_lists
    }


def find_filtered_out_rows(
    settings: Settings, filtering: FilterEvaluator, previous: FilterEvaluator | None
) -> set[int]:
    """Return the rows that must be removed from stored user lists, since they left a filter or their pin ended."""
    stored_variants = _get_stored_variants(settings, filtering)
    filters = {rules.filter for rules in stored_variants} - {MATCH_ALL}
    rows = {row for node in filters for row in filtering.find_newly_excluded_rows(node, previous).tolist()}
    if previous:
        for rules, previous_rules in zip(stored_variants, _get_stored_variants(settings, previous), strict=True):
            if ended_pins := {*previous_rules.pins} - {*rules.pins}:
                rows.update(filtering.index.catalogue.ids.get_rows([*ended_pins]).tolist())
    return rows - {-1}


def are_stored_rules_affected(settings: Settings, filtering: FilterEvaluator, previous: FilterEvaluator) -> bool:
    """Return whether the rules of a stored user list may treat any item differently than in `previous`."""
    pairs = zip(_get_stored_variants(settings, filtering), _get_stored_variants(settings, previous), strict=True)
    return any(
        compute_affected_mask(rules, filtering, previous_rules, previous).any() for rules, previous_rules in pairs
    )


def find_unknown_names(settings: Settings, filtering: FilterEvaluator) -> Iterator[UnknownName]:
    """Yield each attribute, domain and stored list that `settings` refers to and that does not exist."""
    domains = filtering.index.catalogue.domains
    yield from _find_unknown_fields("item_lists", [settings.item_lists], filtering)
    for name, list_settings in settings.lists.items():
        variants = [*map(list_settings.resolve_variant, list_settings.variants), list_settings]
        yield from _find_unknown_fields(f"lists.{name}", variants, filtering)
        for domain in dict.fromkeys(domain for variant in variants for domain in variant.domains):
            if domain not in (valid_names := {*domains, *settings.domains}):
                hint = f"If the name is right, add [domains.{domain}] to the settings."
                yield _describe_unknown_name(
                    f"lists.{name} draws on the domain {domain}, which has no item.", domain, valid_names, hint
                )
    for name in settings.stored_lists or ():
        if name not in (valid_names := {*domains, *settings.domains, *settings.lists}):
            hint = f"If it is a domain, add [domains.{name}] to the settings."
            yield _describe_unknown_name(
                f"stored_lists names {name}, which is neither a domain nor a named list.", name, valid_names, hint
            )


def _find_unknown_fields(
    section: str, all_settings: Iterable[CommonRuleSettings], filtering: FilterEvaluator
) -> Iterator[UnknownName]:
    """Yield each attribute that the rules of `section` read, now or on a schedule, and that no item has."""
    effects: dict[str, str] = {}
    for settings in all_settings:
        effects |= dict.fromkeys(
            filter(None, [*settings.max_per, settings.rank_by_value]), "so that rule has no effect"
        )
        filter_fields = (field for node in settings.parse_filters() for field in iter_item_fields(node))
        effects |= dict.fromkeys(filter_fields, "and lets nothing through by it")
    for field, effect in effects.items():
        if field not in filtering.valid_fields:
            problem = f"{section} reads the attribute {field}, which no item has, {effect}."
            hint = "If the name is right, add it to the setting `attributes`."
            yield _describe_unknown_name(problem, field, filtering.valid_fields, hint)


def _get_stored_variants(settings: Settings, filtering: FilterEvaluator) -> list[Rules]:
    """Return the rules of every variant of every stored named list, at the time of the catalogue of `filtering`."""
    return [
        variant
        for rules in select_stored_rules(
            settings, build_rules_by_name(settings, (), filtering.index.catalogue.now)
        ).values()
        for variant in rules.variants
    ]


def _describe_unknown_name(problem: str, name: str, valid_names: Collection[str], hint: str) -> UnknownName:
    is_misspelt = bool(get_close_matches(name, list(valid_names), 1, _TYPO_SIMILARITY_THRESHOLD))
    return UnknownName(f"{problem}{format_suggestion(name, valid_names) if is_misspelt else ''} {hint}", is_misspelt)
