"""Builds the `Rules` of a list from a request's query parameters."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from warmstart.common.suggestions import format_suggestion
from warmstart.ranking.policy.filtering import bind_time, iter_item_fields
from warmstart.ranking.policy.rules import Rules, combine_caps
from warmstart.schemas.filters import (
    MATCH_ALL,
    AnyOf,
    BadRule,
    Filter,
    Not,
    conjoin_filters,
    parse_filter,
    reject_item_references,
)
from warmstart.schemas.rules import Caps
from warmstart.schemas.times import get_current_time_ms
from warmstart.worker.api.schema import CartQuery, HttpError, ListQuery, RelatedQuery
from warmstart.worker.snapshot.snapshot import Snapshot


def build_domain_rules(snapshot: Snapshot, query: ListQuery, user_id: str | None = None) -> Rules:
    """Return the rules of `query.list` or the requested domains, for `user_id`'s variant, with `query` applied."""
    if query.list:
        return build_rules(snapshot, query, (), user_id)
    default_domain = snapshot.catalogue.model.description.default_domain
    if not query.domain and default_domain not in snapshot.served_domains:
        raise HttpError(400, f"`domain` is missing. Choose from {', '.join(snapshot.served_domains)}.")
    domains = _parse_domains(snapshot, query) or (default_domain,)
    if len(domains) == 1:
        return _apply_query_options(snapshot, query, snapshot.rules[domains[0]].resolve_variant(user_id))
    # A multi-domain feed applies each domain's configured filter to that domain's items.
    domain_filters = {name: snapshot.rules[name].resolve_variant(user_id).filter for name in domains}
    conditional_filters = [
        AnyOf((Not(parse_filter({"domain": name})), domain_filter))
        for name, domain_filter in domain_filters.items()
        if domain_filter != MATCH_ALL
    ]
    return _apply_query_options(
        snapshot, query, replace(_build_default_rules(snapshot, domains), filter=conjoin_filters(*conditional_filters))
    )


def build_rules(
    snapshot: Snapshot, query: ListQuery, default_domains: tuple[str, ...], user_id: str | None = None
) -> Rules:
    """Return the rules of `query.list`, or else default rules for `default_domains`, with `query` applied."""
    domains = _parse_domains(snapshot, query)
    if not query.list:
        return _apply_query_options(snapshot, query, _build_default_rules(snapshot, domains or default_domains))
    if query.list not in snapshot.rules:
        raise HttpError(404, f"There is no such list.{format_suggestion(query.list, snapshot.rules)}")
    rules = snapshot.rules[query.list].resolve_variant(user_id)
    if rules.domains and not set(domains) <= set(rules.domains):
        raise HttpError(400, f"The list {query.list} draws only on {', '.join(rules.domains)}.")
    return _apply_query_options(snapshot, query, replace(rules, domains=domains or rules.domains))


def _build_default_rules(snapshot: Snapshot, domains: tuple[str, ...]) -> Rules:
    return Rules(size=snapshot.settings.list_size, domains=domains)


def _parse_domains(snapshot: Snapshot, query: ListQuery) -> tuple[str, ...]:
    """Return the distinct domains in `query.domain`. Raises `HttpError` (404) if one is not served."""
    requested: Sequence[str] = [query.domain] if isinstance(query.domain, str) else query.domain or ()
    if not set(requested) <= snapshot.served_domains.keys():
        raise HttpError(404, f"There is no such domain. Choose from {', '.join(snapshot.served_domains)}.")
    return tuple(dict.fromkeys(requested))


def _apply_query_options(snapshot: Snapshot, query: ListQuery, rules: Rules) -> Rules:
    """Return `rules` with the filters of `query` added, and with its other options overriding those of `rules`."""
    labels = {"categories": query.category, "language": query.language, "type": query.type}
    caps = _parse_caps_parameter(query)
    try:
        snapshot.filtering.validate_fields(filter(None, [*caps, query.rank_by_value]))
    except BadRule as error:
        raise HttpError(400, str(error)) from None
    if isinstance(query, RelatedQuery | CartQuery):
        rules = rules.with_item_rules(snapshot.item_rules)
    label_filter = parse_filter({field: {"$in": list(values)} for field, values in labels.items() if values})
    return replace(
        rules,
        filter=conjoin_filters(rules.filter, label_filter, _parse_filter_parameter(snapshot, query)),
        max_per=tuple(sorted((dict(rules.max_per) | caps).items())),
        min_score_ratio=rules.min_score_ratio if query.min_score_ratio is None else query.min_score_ratio,
        value_attribute=query.rank_by_value or rules.value_attribute,
        new_share=rules.new_share if query.new_share is None else query.new_share,
    )


def _parse_caps_parameter(query: ListQuery) -> dict[str, int]:
    """Return the caps of `query` by field. Raises `HttpError` (400) if `query.max_per` is invalid."""
    try:
        raw_caps = msgspec.json.decode(query.max_per) if isinstance(query.max_per, str) else query.max_per or {}
        caps = msgspec.convert(raw_caps, Caps)
    except (msgspec.DecodeError, RecursionError) as error:
        raise HttpError(400, f'`max_per` must be an object such as {{"brand": 2}}: {str(error)[:200]}.') from None
    return dict(combine_caps(caps, {"authors": query.max_per_author, "categories": query.max_per_category}))


def _parse_filter_parameter(snapshot: Snapshot, query: ListQuery) -> Filter:
    """Parse and validate `query.filter`, a JSON string or object. Raises `HttpError` (400) if it is invalid."""
    if (raw_filter := query.filter) is None:
        return MATCH_ALL
    try:
        parsed_filter = parse_filter(msgspec.json.decode(raw_filter) if isinstance(raw_filter, str) else raw_filter)
        snapshot.filtering.validate_fields(iter_item_fields(parsed_filter))
        if not isinstance(query, RelatedQuery | CartQuery):
            reject_item_references(parsed_filter)
    except (msgspec.DecodeError, RecursionError) as error:
        raise HttpError(400, f"`filter` is not JSON: {str(error)[:200]}.") from None
    except BadRule as error:
        raise HttpError(400, f"`filter` cannot be used. {error}") from None
    # The catalogue's clock advances only when a configured rule needs it to.
    return bind_time(parsed_filter, get_current_time_ms())
