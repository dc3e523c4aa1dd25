"""The parsed rules of one list, as the policy stage reads them."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict, replace

from warmstart.ranking.policy.filtering import iter_item_fields
from warmstart.ranking.policy.variants import assign_variants
from warmstart.schemas.filters import (
    MATCH_ALL,
    Filter,
    ItemCondition,
    UserCondition,
    conjoin_filters,
    iter_conditions,
    parse_filter,
)
from warmstart.schemas.rules import (
    DEFAULT_MIN_SCORE_RATIO,
    DEFAULT_VARIANT,
    ItemListSettings,
    ListSettings,
    PinSettings,
    RankerName,
    SeenPolicy,
)
from warmstart.schemas.times import get_current_time_ms

_CAP_DEPTH_FACTOR = 2  # with a diversity cap, the first ranking is this many times as long as the list


class Boost(Struct, frozen=True):
    filter: Filter
    by: float


class Rules(Struct, frozen=True, kw_only=True, dict=True):
    size: int  # of the stored list, which is a prefix of any longer list under the same rules
    min_depth: int = 0  # scores depend on the ranking depth, so lists of different sizes share a minimum
    domains: tuple[str, ...] = ()  # empty means all domains
    filter: Filter = MATCH_ALL
    boosts: tuple[Boost, ...] = ()
    pins: tuple[str, ...] = ()
    max_per: tuple[tuple[str, int], ...] = ()  # sorted (field, most items that share a value) pairs
    min_score_ratio: float = DEFAULT_MIN_SCORE_RATIO  # see `score_floor`
    value_attribute: str | None = None  # the numeric attribute that scores are multiplied by
    new_share: float = 0
    seen: SeenPolicy = "hide"
    ranker: RankerName = "personal"
    explore: bool = True
    variant: str | None = None  # the name of these rules in an experiment
    experiment: "Experiment | None" = None  # read only when ranking a batch of users; elsewhere call `resolve_variant`

    @staticmethod
    def from_settings(
        settings: ListSettings, list_size: int, domain: str | None = None, name: str = "", now_ms: int | None = None
    ) -> "Rules":
        """Parse `settings`, with the pins and boosts that are active at `now_ms`, by default the current time.

        `domain` is the domain whose list they define, if any. `name` seeds variant assignment.
        """
        now_ms = get_current_time_ms() if now_ms is None else now_ms
        pins = (pin if isinstance(pin, PinSettings) else PinSettings(pin) for pin in settings.pin)
        rules = Rules(
            size=settings.size or list_size,
            min_depth=list_size,
            domains=settings.domains or ((domain,) if domain else ()),
            filter=parse_filter(settings.filter),
            boosts=tuple(
                Boost(parse_filter(boost.filter), boost.by) for boost in settings.boost if boost.is_active_at(now_ms)
            ),
            pins=tuple(str(pin.item_id) for pin in pins if pin.is_active_at(now_ms)),
            max_per=combine_caps(
                settings.max_per, {"authors": settings.max_per_author, "categories": settings.max_per_category}
            ),
            min_score_ratio=settings.min_score_ratio,
            value_attribute=settings.rank_by_value or None,
            new_share=settings.new_share,
            seen=settings.seen,
            ranker=settings.ranker,
            explore=settings.explore,
        )
        if not settings.variants:
            return rules
        variant_rules = [
            replace(
                Rules.from_settings(settings.resolve_variant(variant), list_size, domain, now_ms=now_ms),
                variant=variant,
            )
            for variant in settings.variants
        ]
        shares = tuple(variant.share for variant in settings.variants.values())
        return replace(
            rules, experiment=Experiment(name, shares, (*variant_rules, replace(rules, variant=DEFAULT_VARIANT)))
        )

    @staticmethod
    def from_item_settings(settings: ItemListSettings, list_size: int, now_ms: int) -> "Rules":
        """Parse the rules of items' lists. Their retrieval depth does not depend on `now_ms`."""
        rules = Rules.from_settings(ListSettings(**asdict(settings)), list_size, now_ms=now_ms)
        # An item's candidates are boosted after retrieval, so retrieve more of them than are listed.
        return (
            replace(rules, min_depth=_CAP_DEPTH_FACTOR * list_size)
            if settings.boost or rules.value_attribute
            else rules
        )

    def with_item_rules(self, item_rules: "Rules") -> "Rules":
        """Return these rules with the filter, boosts and caps of `item_rules` added."""
        return replace(
            self,
            min_depth=max(self.min_depth, item_rules.min_depth),
            filter=conjoin_filters(item_rules.filter, self.filter),
            boosts=item_rules.boosts + self.boosts,
            max_per=combine_caps(dict(item_rules.max_per), dict(self.max_per)),
            min_score_ratio=(item_rules if item_rules.has_caps else self).min_score_ratio,
            value_attribute=self.value_attribute or item_rules.value_attribute,
        )

    def map_filters(self, transform: Callable[[Filter], Filter]) -> "Rules":
        """Return these rules with `transform` applied to the filter and to each boost's."""
        boosts = tuple(Boost(transform(boost.filter), boost.by) for boost in self.boosts)
        return replace(self, filter=transform(self.filter), boosts=boosts)

    @property
    def variants(self) -> tuple["Rules", ...]:
        """The rules of every variant, or just these rules if there is no experiment."""
        return self.experiment.variants if self.experiment else (self,)

    def resolve_variant(self, user_id: str | None) -> "Rules":
        """Return the rules of the variant assigned to `user_id`, or these rules without an experiment or user."""
        return (
            self.variants[self.experiment.assign_users([user_id])[0]]
            if self.experiment and user_id is not None
            else self
        )

    @property
    def filters(self) -> list[Filter]:
        return [self.filter, *(boost.filter for boost in self.boosts)]

    @cached_property
    def user_attributes(self) -> list[str]:
        """The sorted names of the profile attributes that the filters read."""
        return self._find_references(UserCondition)

    @cached_property
    def item_attributes(self) -> list[str]:
        """The sorted names of the fields and attributes that the filters read through `$item`."""
        return self._find_references(ItemCondition)

    @property
    def unfiltered_fields(self) -> list[str]:
        """The item fields and attributes whose values the caps and the ranking by value read."""
        return [*dict(self.max_per), *filter(None, [self.value_attribute])]

    @property
    def item_fields(self) -> list[str]:
        """All item fields and attributes that these rules read."""
        return [*(field for node in self.filters for field in iter_item_fields(node)), *self.unfiltered_fields]

    @property
    def has_caps(self) -> bool:
        return bool(self.max_per)

    @property
    def is_trending(self) -> bool:
        """Whether the list is the popular list, excluding the user's hidden items."""
        return self.ranker == "trending" and self.seen != "only"

    @cached_property
    def is_unmodified_ranking(self) -> bool:
        """Whether the list equals one domain's ranking, provided that no item is being explored."""
        default_rules = Rules(
            size=self.size,
            min_depth=min(self.min_depth, self.size),
            domains=self.domains,
            min_score_ratio=self.min_score_ratio,
            explore=self.explore,
            variant=self.variant,
        )
        return len(self.domains) == 1 and self == default_rules

    def get_retrieval_depth(self, length: int) -> int:
        """Return how many candidates per domain to retrieve first for a list of `length` items."""
        return max(length * (_CAP_DEPTH_FACTOR if self.has_caps else 1), self.min_depth)

    def _find_references(self, kind: type[UserCondition | ItemCondition]) -> list[str]:
        conditions = (condition for node in self.filters for condition in iter_conditions(node))
        return sorted({condition.attribute for condition in conditions if isinstance(condition, kind)})


class Experiment(Struct, frozen=True):
    name: str  # of the list
    shares: tuple[float, ...]
    variants: tuple[Rules, ...]  # one per share, then the default variant

    def assign_users(self, user_ids: Sequence[str]) -> np.ndarray:
        """Return each user's index into `variants`."""
        return assign_variants(self.name, self.shares, user_ids)


def combine_caps(*caps: Mapping[str, int | None]) -> tuple[tuple[str, int], ...]:
    """Return the sorted (field, limit) pairs with the lowest limit that any of `caps` has for each field."""
    pairs = sorted(((field, limit) for limits in caps for field, limit in limits.items() if limit), reverse=True)
    return tuple(sorted(dict(pairs).items()))
