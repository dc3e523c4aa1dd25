"""The /v1/health route, which works without a model or Redis."""

from typing import Annotated

from msgspec import Struct

from warmstart.schemas.settings import describe
from warmstart.worker import metrics
from warmstart.worker.api.schema import Query
from warmstart.worker.api.status import Component, StatusReporter


class Trouble(Struct):
    part: Component
    message: str


class DelayBucket(Struct):
    seconds: Annotated[float | None, describe("null for no bound")]
    ratings: Annotated[int, describe("how many reached their lists within that time, since this worker started")]


class Health(Struct):
    ready: bool
    problems: Annotated[list[Trouble], describe("why it is not ready, and any model that it has rejected")]
    lag: Annotated[int | None, describe("this and the next two are as in /status; null is unknown")]
    pending: int | None
    refreshing: int | None
    list_ages: Annotated[
        dict[str, float], describe("seconds since the oldest change that each kind of list still lacks")
    ]
    events: Annotated[int, describe("since this worker started")]
    delays: list[DelayBucket]


class HealthHandlers:
    def __init__(self, status: StatusReporter) -> None:
        self._status = status

    async def get_health(self, query: Query) -> Health:
        """Return whether this worker is ready, the reasons if it is not, and its lag."""
        status = self._status
        report = await status.get_report()
        causes = dict(reversed(report.blockers))  # first cause per component: jobs share outages
        problems = [Trouble(component, cause) for component, cause in causes.items()]
        if rejection := status.get_model_rejection():
            problems.append(
                Trouble("model", f"A new model was refused, and version {report.model} keeps serving. {rejection}")
            )
        list_ages = status.refresher.get_list_ages() if status.refresher else {}
        event_count = sum(sample.value for family in metrics.events.collect() for sample in family.samples)
        delays = [DelayBucket(*bucket) for bucket in metrics.event_latency.get_cumulative_counts().items()]
        return Health(
            report.ready, problems, report.lag, report.pending, report.refreshing, list_ages, int(event_count), delays
        )
