"""Starts a worker's components in order, and stops them on a signal or a crash."""

import asyncio
import gc
import logging
import secrets
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from threadpoolctl import threadpool_limits

from warmstart.common.errors import Unavailable, UserError
from warmstart.ranking.model import versions
from warmstart.ranking.model.model import Model
from warmstart.schemas.settings import Settings
from warmstart.schemas.times import DAY_MS
from warmstart.store.coordination import backlog, shared_state
from warmstart.store.redis.client import RedisUnavailable, is_configuration_error
from warmstart.worker import metrics
from warmstart.worker.api import server
from warmstart.worker.api.context import ApiContext
from warmstart.worker.api.status import StatusReporter
from warmstart.worker.background import RETRY_SECONDS
from warmstart.worker.ingest.agents import register_agents
from warmstart.worker.ingest.item_processor import ItemProcessor
from warmstart.worker.ingest.rating_processor import RatingProcessor
from warmstart.worker.kafka import topics
from warmstart.worker.kafka.batch_consumer import BatchConsumer
from warmstart.worker.kafka.changelog import Changelog
from warmstart.worker.kafka.checkpoint import Checkpoint
from warmstart.worker.kafka.dead_letters import KafkaProducer
from warmstart.worker.kafka.faust_app import FetchingApp
from warmstart.worker.kafka.metadata import KafkaMetadata
from warmstart.worker.maintenance.domain_retirement import DomainRetirementJob
from warmstart.worker.maintenance.expiry import ExpiryJob
from warmstart.worker.maintenance.heartbeat import HeartbeatJob
from warmstart.worker.maintenance.redis_monitor import RedisMonitor, UnsafeEvictionPolicy
from warmstart.worker.recovery.restorer import Restorer
from warmstart.worker.refresh.item_list_writer import ItemListWriter
from warmstart.worker.refresh.refresher import Refresher, RefreshTask
from warmstart.worker.refresh.signal_updater import SignalUpdater
from warmstart.worker.refresh.trending_refresh import TrendingRefreshTask
from warmstart.worker.refresh.user_scanner import UserScanner
from warmstart.worker.scheduler import ITEM_BATCH_INTERVAL_SECONDS, Scheduler
from warmstart.worker.snapshot.holder import SnapshotHolder
from warmstart.worker.snapshot.live_signals import LiveSignals
from warmstart.worker.snapshot.membership import FleetMembership
from warmstart.worker.snapshot.model_watcher import ModelWatcher
from warmstart.worker.snapshot.snapshot_loader import SnapshotLoader
from warmstart.worker.snapshot.warm_up import warm_up_items, warm_up_ratings

log = logging.getLogger(__name__)


class Worker:
    def __init__(self, settings: Settings, demo: bool) -> None:
        self._settings = settings
        self._is_demo = demo
        self._holder = SnapshotHolder()
        self._model_watcher = ModelWatcher(settings)
        self._membership = FleetMembership(settings, worker_id=secrets.token_hex(8))
        self._heartbeat = HeartbeatJob(settings, self._holder, self._model_watcher, self._membership)
        self._redis_monitor = RedisMonitor(settings)
        self._status = StatusReporter(
            settings, self._holder, self._model_watcher, [self._heartbeat, self._redis_monitor]
        )
        self._app: FetchingApp | None = None

    async def run(self) -> BaseException | None:
        """Run until SIGTERM or SIGINT and return None, or until a fatal error and return that error."""
        loop = asyncio.get_running_loop()
        exit_reasons: asyncio.Queue[BaseException | None] = asyncio.Queue()
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(signal_number, exit_reasons.put_nowait, None)

        def report_crash(error: BaseException) -> None:
            loop.call_soon_threadsafe(exit_reasons.put_nowait, error)

        async def start_or_report() -> None:
            try:
                await self._start_components(report_crash)
            except Exception as error:
                report_crash(error)

        startup_task = asyncio.create_task(start_or_report())
        exit_reason = await exit_reasons.get()
        startup_task.cancel()
        if self._app:
            log.info("Stopping")
            with suppress(TimeoutError, Unavailable):
                await self._app.leave_group()
                await asyncio.wait_for(asyncio.to_thread(self._heartbeat.release_leadership), 1)
        return exit_reason

    async def _start_components(self, on_crash: Callable[[BaseException], None]) -> None:
        settings = self._settings
        holder = self._holder
        heartbeat = self._heartbeat
        context = ApiContext(settings, holder)
        await server.serve(self._status, context)
        log.info("Loading the model from %s, and checking the Kafka topics.", settings.model)
        model, tombstone_ttl_ms = await asyncio.gather(
            asyncio.to_thread(versions.load_model, Path(settings.model)), asyncio.to_thread(self._prepare_kafka)
        )
        producer = KafkaProducer(settings)
        changelog = Changelog(settings, producer, KafkaMetadata(settings))
        restorer = Restorer(settings, holder, changelog)
        live_signals = LiveSignals(holder)
        loader = SnapshotLoader(
            settings,
            holder,
            self._model_watcher,
            live_signals,
            self._membership,
            restorer.restore_catalogue,
            restorer.restore_erasures,
        )
        await asyncio.to_thread(self._load_initial_snapshot, loader, model)

        context.publish = producer.publish_record if self._is_demo else None
        scheduler = Scheduler(settings.refresh_share, loader.get_busy_seconds)
        tasks: list[RefreshTask] = [
            SignalUpdater(settings, live_signals),
            ItemListWriter(settings, heartbeat),
            TrendingRefreshTask(settings, holder, live_signals, heartbeat),
            UserScanner(settings, holder),
        ]
        self._status.refresher = refresher = Refresher(settings, holder, scheduler, tasks)
        await self._start_agents(changelog, restorer, scheduler, on_crash)

        holder.add_listener(refresher.wake)
        heartbeat.add_term_listener(refresher.wake)
        _tune_interpreter()
        expiry = ExpiryJob(settings, holder, changelog, tombstone_ttl_ms)
        for job in (
            loader,
            heartbeat,
            self._redis_monitor,
            refresher,
            expiry,
            restorer,
            DomainRetirementJob(settings, holder),
        ):
            job.start(on_crash)
        log.info("Serving HTTP at http://%s", settings.http)
        await asyncio.to_thread(warm_up_items, holder.snapshot)

    async def _start_agents(
        self, changelog: Changelog, restorer: Restorer, scheduler: Scheduler, on_crash: Callable[[BaseException], None]
    ) -> None:
        """Start the ratings and items agents, each with its own Redis client and checkpoint."""
        settings = self._settings
        holder = self._holder
        require_safe_policy = self._redis_monitor.require_safe_policy

        checkpoint = Checkpoint(client := metrics.create_redis_client(settings), changelog.metadata, restorer)
        ratings = RatingProcessor(settings, client, holder, changelog, checkpoint.require_restored)
        ratings_consumer = BatchConsumer(
            "ratings",
            ratings,
            checkpoint,
            require_safe_policy,
            scheduler=scheduler,
            apply_removals=ratings.apply_erasures,
        )

        checkpoint = Checkpoint(client := metrics.create_redis_client(settings), changelog.metadata, restorer)
        items = ItemProcessor(settings, client, holder, changelog, checkpoint.require_restored)
        items_consumer = BatchConsumer(
            "items",
            items,
            checkpoint,
            require_safe_policy,
            min_interval_seconds=ITEM_BATCH_INTERVAL_SECONDS,
            apply_removals=items.apply_removals,
        )

        self._app = FetchingApp(
            settings,
            [ratings_consumer, items_consumer],
            scheduler.get_fetch_wait_seconds,
            self._heartbeat.can_write_lists,
            on_crash,
        )
        register_agents(self._app, ratings, items, restorer.dead_letter_records)
        await self._app.start()
        self._app.sensors.remove(self._app.monitor)  # nothing reads its counts
        self._status.batch_consumers = ratings_consumer, items_consumer

    def _load_initial_snapshot(self, loader: SnapshotLoader, model: Model) -> None:
        """Build the first snapshot from `model` and the catalogue, retrying while Redis is unavailable."""
        client = metrics.create_redis_client(self._settings)
        threadpool_limits(1)  # ranking multiplies small matrices, and idle BLAS threads busy-wait
        while True:
            try:
                self._redis_monitor.run_step()
                shared_state.initialise_state(client)
                backlog.retain_topics(client, topics.get_event_topics(self._settings))
                with client.bypass_maxmemory():
                    loader.load_model(model)
                break
            except UnsafeEvictionPolicy as error:
                raise UserError(str(error)) from None
            except Unavailable as error:
                if isinstance(error, RedisUnavailable) and is_configuration_error(error):
                    raise UserError(f"{str(error).rstrip('.')}. Check the setting `redis`.") from None
                log.warning("Startup will retry. %s", error)
                time.sleep(RETRY_SECONDS)
        warm_up_ratings(self._holder.snapshot)

    def _prepare_kafka(self) -> int:
        """Create missing topics, and return the time to live of erasure tombstones in milliseconds.

        It exceeds the retention of every topic that could replay an erased user's events.
        """
        settings = self._settings
        topics.ensure_topics(settings)
        topics.ensure_topics(settings, only=[settings.changelog_topic])
        topics.limit_compaction_lag(settings)
        retention_ms = topics.get_max_retention_ms(settings, topics.get_user_data_topics(settings))
        return min(
            max(round(settings.erasure_days * DAY_MS), 0 if retention_ms is None else retention_ms + DAY_MS),
            36_500 * DAY_MS,
        )


def _tune_interpreter() -> None:
    sys.setswitchinterval(0.0001)  # a batch reacquires the GIL dozens of times, and waits this long each time
    gc.freeze()
    gc.set_threshold(200_000)  # a batch allocates many objects and no reference cycles
