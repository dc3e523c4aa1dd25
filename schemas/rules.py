"""The settings of a named list, and of items' lists."""

from datetime import date
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import asdict, replace

from warmstart.common.errors import BadEvent
from warmstart.schemas import limits
from warmstart.schemas.filters import (
    BadRule,
    Filter,
    UserCondition,
    iter_conditions,
    parse_filter,
    reject_item_references,
)
from warmstart.schemas.inputs import Domain
from warmstart.schemas.times import NEVER, parse_time

MAX_LISTS = 100
MAX_VARIANTS = 10  # per list
_SHARE_TOLERANCE = 1e-9
MAX_LIST_LENGTH = 2000  # including the items that an offset skips

Count = Annotated[int, Meta(ge=1, le=1000)]
RawFilter = Annotated[dict[str, Any], Meta(description="conditions on items, in MongoDB's notation")]
FieldName = Annotated[str, Meta(min_length=1, max_length=limits.MAX_ATTRIBUTE_NAME_LENGTH)]
Caps = Annotated[
    dict[FieldName, Count], Meta(max_length=8, description="by field or attribute, the most items that share a value")
]
SeenPolicy = Literal["hide", "allow", "only"]
RankerName = Literal["personal", "trending"]
DEFAULT_MIN_SCORE_RATIO = 0.5
DEFAULT_VARIANT = "default"  # for users who are assigned to no variant


class Schedule(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    """The period in which a rule is active. Each end is a TOML date, ISO 8601 or an epoch time; UTC by default."""

    from_: Annotated[Any, Meta(description="when it starts; at once by default")] = field(default=None, name="from")
    until: Annotated[Any, Meta(description="when it ends; never by default")] = None

    def __post_init__(self) -> None:
        start_ms, end_ms = self.get_period_ms()
        if start_ms >= end_ms:
            raise ValueError(f"`until` ({self.until}) is not later than `from` ({self.from_})")

    def get_period_ms(self) -> tuple[int, int]:
        """Return the inclusive start and the exclusive end, which are -NEVER and NEVER if absent."""
        return _parse_period_end(self.from_, "from", -NEVER), _parse_period_end(self.until, "until", NEVER)

    def is_active_at(self, time_ms: int) -> bool:
        start_ms, end_ms = self.get_period_ms()
        return start_ms <= time_ms < end_ms


class BoostSettings(Schedule, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    filter: RawFilter
    by: Annotated[float, Meta(ge=0.001, le=1000, description="what those items' scores are multiplied by")]


class PinSettings(Schedule, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    item_id: str | int


Pins = Annotated[tuple[str | int | PinSettings, ...], Meta(max_length=1000, description="item ids that come first")]


class CommonRuleSettings(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    """The rules that both users' lists and items' lists accept."""

    filter: RawFilter = field(default_factory=dict)
    boost: Annotated[tuple[BoostSettings, ...], Meta(max_length=8)] = ()
    max_per: Caps = field(default_factory=dict)
    max_per_author: Annotated[Count | None, Meta(description="the most items by one author")] = None
    max_per_category: Annotated[Count | None, Meta(description="the most items that share a category")] = None
    min_score_ratio: Annotated[
        float, Meta(ge=0, le=1, description="under caps, the lowest score, relative to the last in the uncapped list")
    ] = DEFAULT_MIN_SCORE_RATIO
    rank_by_value: Annotated[
        str | None, Meta(description="a numeric attribute, such as a price, that scores are multiplied by")
    ] = None

    def parse_filters(self) -> list[Filter]:
        """Return the filter, and those of all boosts, active or not. Raise BadRule if one is invalid."""
        return [parse_filter(raw_filter) for raw_filter in (self.filter, *(boost.filter for boost in self.boost))]


class ItemListSettings(CommonRuleSettings, frozen=True, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    """The rules of every item's lists."""

    def validate_filters(self) -> None:
        """Parse every filter. Raise BadRule if one is invalid."""
        if any(isinstance(leaf, UserCondition) for node in self.parse_filters() for leaf in iter_conditions(node)):
            raise BadRule("An item's lists are stored for all users, so they cannot use $user.")


class RuleSettings(CommonRuleSettings, frozen=True, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    domains: Annotated[
        tuple[Domain, ...], Meta(description="the domains that are ranked together; all by default")
    ] = ()
    size: Annotated[Count | None, Meta(description="its length; list_size by default")] = None
    pin: Pins = ()
    new_share: Annotated[float, Meta(ge=0, le=1, description="the share of `items` to take from `new`")] = 0
    seen: Annotated[SeenPolicy, Meta(description="hide what a user has had, allow it, or list only that")] = "hide"
    ranker: Annotated[RankerName, Meta(description="trending lists what is popular now, less what a user has had")] = (
        "personal"
    )
    explore: Annotated[
        bool, Meta(description="give one position to a new item under exploration, if there are impressions")
    ] = True


class VariantSettings(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    """A share of a list's users, and the settings that differ for them."""

    share: Annotated[float, Meta(ge=0, le=1)]
    domains: tuple[Domain, ...] | None = None
    size: Count | None = None
    filter: RawFilter | None = None
    boost: Annotated[tuple[BoostSettings, ...], Meta(max_length=8)] | None = None
    pin: Pins | None = None
    max_per: Caps | None = None
    min_score_ratio: Annotated[float, Meta(ge=0, le=1)] | None = None
    rank_by_value: str | None = None
    max_per_author: Count | None = None
    max_per_category: Count | None = None
    new_share: Annotated[float, Meta(ge=0, le=1)] | None = None
    seen: SeenPolicy | None = None
    ranker: RankerName | None = None
    explore: bool | None = None


class ListSettings(RuleSettings, frozen=True, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    variants: Annotated[dict[Domain, VariantSettings], Meta(max_length=MAX_VARIANTS, description="an experiment")] = (
        field(default_factory=dict)
    )

    def __post_init__(self) -> None:
        total_share = sum(variant.share for variant in self.variants.values())
        if total_share > 1 + _SHARE_TOLERANCE:
            raise ValueError(f"the variants' shares add up to {total_share:g}, which is more than 1")
        if DEFAULT_VARIANT in self.variants and total_share < 1 - _SHARE_TOLERANCE:
            raise ValueError(f"the users whom no variant has are called {DEFAULT_VARIANT!r}; choose another name")

    def resolve_variant(self, name: str) -> "ListSettings":
        """Return these settings with the overrides of the variant `name` applied."""
        overrides = {key: value for key, value in asdict(self.variants[name]).items() if value is not None}
        del overrides["share"]
        return replace(self, variants={}, **overrides)

    def validate_filters(self) -> None:
        """Parse every filter of the list, its boosts and its variants. Raise BadRule if one is invalid."""
        for list_settings in (self, *map(self.resolve_variant, self.variants)):
            for node in list_settings.parse_filters():
                reject_item_references(node)


def _parse_period_end(value: Any, name: str, default_ms: int) -> int:
    if value is None:
        return default_ms
    if isinstance(value, bool) or not isinstance(value, date | str | int | float):
        raise ValueError(f"`{name}` is not a time, such as 2027-03-01T00:00:00Z")
    try:
        return parse_time(value.isoformat() if isinstance(value, date) else value, f"`{name}`")
    except BadEvent as error:
        raise ValueError(str(error)) from None
