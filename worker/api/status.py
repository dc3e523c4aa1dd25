"""Computes the worker's status for /status, /readyz and /healthz at request time."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NamedTuple

import numpy as np
from aiokafka.errors import IllegalStateError, KafkaError

from warmstart.common.errors import Unavailable
from warmstart.schemas.settings import Settings
from warmstart.store.redis.client import RedisUnavailable
from warmstart.store.users import user_scans
from warmstart.store.users.user_scans import RemainingUsers
from warmstart.worker import metrics
from warmstart.worker.background import BackgroundJob
from warmstart.worker.kafka.batch_consumer import BatchConsumer
from warmstart.worker.refresh.refresher import Refresher
from warmstart.worker.snapshot.holder import SnapshotHolder
from warmstart.worker.snapshot.model_watcher import ModelWatcher

_PROBE_TIMEOUT_SECONDS = 3
_REDIS_ERROR_PREFIXES = ("Redis", "A request to Redis")  # background jobs report only their error message

Component = Literal["kafka", "redis", "model", "worker"]


class ReadinessBlocker(NamedTuple):
    """One reason why the worker is not ready."""

    component: Component
    cause: str  # a complete sentence


class StatusReport(NamedTuple):
    """The worker's status at one time. A field is None if its value is unknown."""

    model: str | None = None
    lag: int | None = None
    pending: int | None = None
    refreshing: int | None = None
    blockers: tuple[ReadinessBlocker, ...] = (ReadinessBlocker("worker", "The worker is starting."),)

    @property
    def ready(self) -> bool:
        return not self.blockers


class StatusReporter:
    """Collects lag, outstanding work and readiness from the worker's consumers and jobs."""

    def __init__(
        self,
        settings: Settings,
        holder: SnapshotHolder,
        model_watcher: ModelWatcher,
        critical_jobs: Sequence[BackgroundJob],
    ) -> None:
        """The worker is reported as not ready while any of `critical_jobs` is failing."""
        self.batch_consumers: Sequence[BatchConsumer] = ()  # empty until the model is loaded
        self.refresher: Refresher | None = None
        self._snapshot_holder = holder
        self._model_watcher = model_watcher
        self._critical_jobs = critical_jobs
        self._client = metrics.create_redis_client(settings)
        self._kafka_address = settings.kafka
        self._executor = ThreadPoolExecutor(1, "status")

    def is_healthy(self) -> bool:
        return not any(batch_consumer.is_stalled() for batch_consumer in self.batch_consumers)

    def get_model_rejection(self) -> str | None:
        """Return why the newest model was rejected, or None if it was not."""
        return self._model_watcher.model_load_error

    async def get_report(self) -> StatusReport:
        if not self.batch_consumers:
            return StatusReport()
        # Read lag first: an event increases `pending` or `refreshing` before it stops counting towards `lag`.
        lags = await asyncio.gather(*map(self._measure_lag, self.batch_consumers))
        lag = None if None in lags else sum(filter(None, lags))
        pending: int | None = None
        refreshing: int | None = None
        causes = filter(None, (job.waiting_for for job in self._critical_jobs))
        blockers = [
            ReadinessBlocker("redis" if cause.startswith(_REDIS_ERROR_PREFIXES) else "worker", cause)
            for cause in causes
        ]
        try:
            future = asyncio.get_running_loop().run_in_executor(self._executor, self._count_outstanding)
            pending, refreshing = await asyncio.wait_for(future, _PROBE_TIMEOUT_SECONDS)
        except (Unavailable, TimeoutError) as error:
            cause = str(error) or f"Redis at {self._client.address} did not respond in {_PROBE_TIMEOUT_SECONDS} s."
            blockers.append(ReadinessBlocker("redis", cause))
        blockers += self._get_consumer_blockers(lag)
        return StatusReport(
            self._snapshot_holder.snapshot.catalogue.model.version, lag, pending, refreshing, tuple(blockers)
        )

    async def update_metrics(self) -> None:
        report = await self.get_report()
        metrics.ready.set(report.ready)
        metrics.pending_rewrites.set(np.nan if report.pending is None else report.pending)
        metrics.refreshing_users.set(np.nan if report.refreshing is None else report.refreshing)
        for kind, age_seconds in self.refresher.get_list_ages().items() if self.refresher else ():
            metrics.list_age_seconds.labels(kind).set(age_seconds)
        if self.batch_consumers:
            catalogue = self._snapshot_holder.snapshot.catalogue
            sizes = np.bincount(catalogue.domain[catalogue.is_available], minlength=len(catalogue.domains))
            for gauge, counts in (
                (metrics.catalogue_items, sizes),
                (metrics.new_items, map(len, catalogue.new_item_pools)),
            ):
                gauge.clear()
                for domain, count in zip(catalogue.domains, counts, strict=True):
                    gauge.labels(domain).set(count)

    def _get_consumer_blockers(self, lag: int | None) -> list[ReadinessBlocker]:
        """Return the blockers caused by idle consumers, or by Kafka if `lag` is unknown (None)."""
        idle_consumers = [consumer for consumer in self.batch_consumers if not consumer.is_consuming]
        blockers = [
            ReadinessBlocker("redis" if isinstance(error, RedisUnavailable) else "worker", str(error))
            for consumer in idle_consumers
            if isinstance(error := consumer.last_error, Unavailable)
        ]
        if lag is None and not blockers:
            cause = f"Kafka at {self._kafka_address} is not responding, or has not assigned partitions yet."
            return [ReadinessBlocker("kafka", cause)]
        return blockers or [
            ReadinessBlocker("worker", f"The {consumer.kind} consumer has not restored its Kafka offsets yet.")
            for consumer in idle_consumers
        ]

    async def _measure_lag(self, batch_consumer: BatchConsumer) -> int | None:
        """Return the lag of `batch_consumer` and update its gauge. Returns None if Kafka does not respond."""
        try:
            lag = await asyncio.wait_for(batch_consumer.get_lag(), _PROBE_TIMEOUT_SECONDS)
        except (KafkaError, IllegalStateError, TimeoutError):
            lag = None
        metrics.lag_events.labels(batch_consumer.kind).set(np.nan if lag is None else lag)
        return lag

    def _count_outstanding(self) -> RemainingUsers:
        """Return the outstanding list rewrites. A model swap in progress adds 1 to `pending`."""
        if not all(batch_consumer.checkpoint.is_intact(self._client) for batch_consumer in self.batch_consumers):
            raise Unavailable("Redis has lost data and must be rebuilt from Kafka.")
        # Read this first: a finishing swap increases the counts that are read next.
        is_swapping = self._model_watcher.is_model_swap_pending()
        outstanding = user_scans.estimate_remaining_users(self._client, self._snapshot_holder.snapshot.signals_version)
        return outstanding._replace(pending=outstanding.pending + is_swapping)
