"""Site-wide routes: the overview of model, domains and lists, and the dead letters."""

from typing import Annotated

import numpy as np
from msgspec import Struct

from warmstart.schemas.settings import describe
from warmstart.schemas.times import format_time
from warmstart.worker.api.context import ApiContext
from warmstart.worker.api.schema import Query
from warmstart.worker.snapshot.snapshot import Snapshot

_MAX_DEAD_LETTERS = 20
_VALUE_PREVIEW_BYTES = 300  # of a dead-letter record's value


class DomainSummary(Struct):
    name: str
    items: Annotated[int, describe("how many may be in lists")]
    new: int
    scale: Annotated[tuple[float, float], describe("the lowest and the highest rating")]


class Overview(Struct):
    model: str
    ranker: str
    trained_at: str
    domains: list[DomainSummary]
    lists: Annotated[list[str], describe("the named lists")]
    demo: Annotated[bool, describe("whether events may be published through this API")]


class DeadLetter(Struct):
    reason: str
    topic: str
    partition: int
    offset: int
    time: str
    value: Annotated[str, describe("the start of the record's value")]


class DeadLetters(Struct):
    letters: Annotated[list[DeadLetter], describe("newest first")]
    total: Annotated[int, describe("how many the topic holds, counting those of erased users, which are never listed")]


class SiteHandlers:
    """Handlers of the site-wide routes. Each public method handles one route and may block."""

    def __init__(self, context: ApiContext) -> None:
        self._context = context

    def get_overview(self, snapshot: Snapshot, query: Query) -> Overview:
        """Return the active model, the domains and the named lists."""
        catalogue = snapshot.catalogue
        description = snapshot.catalogue.model.description
        sizes = np.bincount(catalogue.domain[catalogue.is_available], minlength=len(catalogue.domains)).tolist()
        domains = [
            DomainSummary(
                name,
                sizes[index],
                len(catalogue.new_item_pools[index]),
                (description.get_scale(name).low, description.get_scale(name).high),
            )
            for name, index in snapshot.served_domains.items()
        ]
        trained_at = format_time(description.trained_at)
        is_demo = self._context.publish is not None
        list_names = list(snapshot.settings.lists)
        return Overview(catalogue.model.version, description.training.ranker, trained_at, domains, list_names, is_demo)

    def get_dead_letters(self, snapshot: Snapshot, query: Query) -> DeadLetters:
        """Return the newest dead-lettered events, each with its reason."""
        newest = self._context.read_dead_letters(_MAX_DEAD_LETTERS)
        dead_letters = []
        for record in newest.dead_letters:
            value = (record.value or b"")[:_VALUE_PREVIEW_BYTES].decode(errors="backslashreplace")
            time = format_time(record.timestamp_ms)
            dead_letters.append(DeadLetter(record.reason, record.topic, record.partition, record.offset, time, value))
        return DeadLetters(dead_letters, newest.total_count)
