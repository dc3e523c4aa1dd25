"""The training input, read from files or from Redis."""

from dataclasses import dataclass, field
from functools import cached_property

from warmstart.offline.data.events import Events, Ratings, aggregate_events
from warmstart.ranking.model.parts import Hierarchy, Pairs
from warmstart.schemas.events import Item
from warmstart.schemas.scales import Scale


@dataclass(frozen=True)
class Dataset:
    items: list[Item]  # ids are distinct; empty only for a model from `warmstart init`
    events: Events  # may be empty
    default_domain: str
    scales: dict[str, Scale]  # for every domain of `items`
    default_scale: Scale = field(default_factory=Scale)
    pairs: Pairs | None = None  # from a pairs file; stored in the model for retraining
    add_coviews: bool = False  # also count co-views from the ratings when `pairs` is set
    hierarchy: Hierarchy = field(default_factory=dict)
    arrival_times: dict[str, int] = field(default_factory=dict)  # by id, a streamed item's arrival time
    notes: list[str] = field(default_factory=list)  # what was read and skipped, for the final summary
    type_names: tuple[str, ...] = ()  # from `get_type_names`; empty without an objective

    @cached_property
    def ratings(self) -> Ratings:
        """The events aggregated to one row per user and item."""
        return aggregate_events(self.events)
