"""Adapts Faust to deliver whole fetches to agents. Only this module uses Faust's private API.

Faust's own consumer delivers record by record, at over 100 µs each, and its acknowledgements lose
events when an agent raises. Its table recovery can hang a rebalance. So its conductor, topics and
agents are kept, and its consumer thread is replaced by a `GroupMember` on the app's event loop,
whose batch consumers decide what is read and committed.
"""

import asyncio
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import faust
from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition
from aiokafka.errors import InvalidSessionTimeoutError, KafkaError
from faust.app.base import BootStrategy
from faust.transport.drivers.aiokafka import Consumer
from faust.types import TP, Message
from mode import Service

from warmstart.common import tls
from warmstart.common.errors import UserError
from warmstart.schemas.kafka import get_security_protocol, uses_tls
from warmstart.schemas.settings import Settings
from warmstart.worker.kafka import fetch_codec
from warmstart.worker.kafka.batch_consumer import BatchConsumer
from warmstart.worker.kafka.fetch import Fetch

_NO_PARTITION = TopicPartition("", -1)
# (fetch_min_bytes, fetch_max_wait_ms). The broker answers a connection's requests in order, so
# /status can also wait for fetch_max_wait_ms.
_IDLE_FETCH_LIMITS = (1, 50)
_BUSY_FETCH_MIN_BYTES = 1 << 16
_BUSY_WINDOW_SECONDS = 0.05  # an agent is busy for this long after a batch
_PREFETCH_BACKOFF_SECONDS = 0.02  # how long a busy agent delays the other agent's fetch
log = logging.getLogger(__name__)
fetch_codec.install_codec()


class GroupMember(Service, ConsumerRebalanceListener):
    """This worker's membership of the consumer group. Replaces Faust's consumer thread."""

    def __init__(self, app: "FetchingApp", **options: Any) -> None:
        super().__init__(**options)
        self.app = app
        self._kafka_consumer: AIOKafkaConsumer | None = None
        self._topics: set[str] = set()

    async def subscribe(self, topics: Iterable[str]) -> None:
        if not self._topics:
            self._topics = set(topics)
            self._membership_task = asyncio.create_task(self._maintain_membership())
            self._watch_tasks(self._membership_task)

    def assignment(self) -> set[TP]:
        return set()  # so that Faust manages no partitions and commits nothing

    async def leave_group(self) -> None:
        if self._topics:
            self._membership_task.cancel()
            await self._disconnect()

    async def on_partitions_assigned(self, assigned: Iterable[TopicPartition]) -> None:
        partitions = set(assigned)
        await self.app.topics.on_partitions_assigned({TP(*partition) for partition in partitions})
        self.app.flow_control.resume()
        for consumer in self.app.consumers:
            self._watch_tasks(*consumer.assign_partitions(self._kafka_consumer, partitions, self._deliver_fetch))

    async def on_partitions_revoked(self, revoked: Iterable[TopicPartition]) -> None:
        await asyncio.gather(*(consumer.release_partitions() for consumer in self.app.consumers))

    async def _maintain_membership(self) -> None:
        """Stay in the consumer group while the app may write, and rejoin after a Kafka error."""
        while True:
            while not self.app.may_write():
                await asyncio.sleep(0.05)
            self._kafka_consumer = _create_kafka_consumer(self.app.settings)
            try:
                await self._kafka_consumer.start()
                log.debug("Joining the consumer group %s", self.app.settings.prefix)
                self._kafka_consumer._fetcher._prefetch_backoff = _PREFETCH_BACKOFF_SECONDS
                self._kafka_consumer.subscribe(list(self._topics), listener=self)
                # The coordinator pauses until a poll retrieves its error, and the batch consumers may not be polling.
                while self.app.may_write():
                    await self._kafka_consumer.getmany(_NO_PARTITION)
                    for task in (self._kafka_consumer._fetcher.error_future, self._kafka_consumer._client._sync_task):
                        if task.done():  # without this task, aiokafka would wait for ever for fetches or metadata
                            task.result()
                    fetcher = self._kafka_consumer._fetcher
                    is_busy = any(consumer.is_busy(_BUSY_WINDOW_SECONDS) for consumer in self.app.consumers)
                    fetch_limits = (
                        (_BUSY_FETCH_MIN_BYTES, math.ceil(1000 * self.app.get_fetch_wait_seconds()))
                        if is_busy
                        else _IDLE_FETCH_LIMITS
                    )
                    fetcher._fetch_min_bytes, fetcher._fetch_max_wait_ms = fetch_limits
                    await asyncio.sleep(0.25)
            except InvalidSessionTimeoutError:
                raise UserError(
                    f"Kafka refuses the setting session_seconds ({self.app.settings.session_seconds:g}). It must lie "
                    "between the broker's group.min.session.timeout.ms, which is 6 s by default, "
                    "and its group.max.session.timeout.ms."
                ) from None
            except KafkaError as error:
                log.warning("Rejoining the consumer group after an error: %r", error)
            await self._disconnect()
            await asyncio.sleep(1)

    async def _disconnect(self) -> None:
        await self.on_partitions_revoked(())
        with suppress(TimeoutError, KafkaError):
            if self._kafka_consumer:
                await asyncio.wait_for(self._kafka_consumer.stop(), 2)

    async def _deliver_fetch(self, fetch: Fetch) -> None:
        last_record = fetch.records[-1]
        value: Any = fetch
        generation = self.app.consumer_generation_id  # a stream skips messages of other generations
        message = Message(
            last_record.topic,
            last_record.partition,
            last_record.offset,
            0,
            0,
            [],
            None,
            value,
            None,
            generation_id=generation,
        )
        await self.app.consumer.callback(message)  # type: ignore[attr-defined]

    def _watch_tasks(self, *tasks: asyncio.Task[None]) -> None:
        def report_crash(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                self.app.on_crash(error)

        for task in tasks:
            task.add_done_callback(report_crash)


class FetchingConsumer(Consumer):
    def _new_consumer_thread(self) -> Any:
        return GroupMember(self.app, loop=self.loop, beacon=self.beacon)  # type: ignore[arg-type]


class TablelessBootStrategy(BootStrategy):
    enable_kafka_producer = False
    enable_sensors = False

    def tables(self) -> list[Service]:
        return []


class FetchingApp(faust.App):
    """A Faust app whose agents receive each `Fetch` as one event."""

    BootStrategy = TablelessBootStrategy

    def __init__(
        self,
        settings: Settings,
        consumers: Sequence[BatchConsumer],
        get_fetch_wait_seconds: Callable[[], float],
        may_write: Callable[[], bool],
        on_crash: Callable[[BaseException], None],
    ) -> None:
        """While `may_write()` is false, the worker leaves the group so that others get its partitions."""
        options: dict[str, Any] = {"value_serializer": "raw", "web_enabled": False, "topic_disable_leader": True}
        super().__init__(settings.prefix, broker="kafka://127.0.0.1", loop=asyncio.get_running_loop(), **options)
        self.settings = settings
        self.consumers = consumers
        self.may_write = may_write
        self.on_crash = on_crash
        self.get_fetch_wait_seconds = get_fetch_wait_seconds

    async def leave_group(self) -> None:
        await self.consumer._thread.leave_group()  # type: ignore[attr-defined]

    def _new_transport(self) -> Any:
        transport = super()._new_transport()
        transport.Consumer = FetchingConsumer  # type: ignore[misc]
        return transport

    def _create_directories(self) -> None:
        """Create nothing: there are no tables, so the worker needs no writable directory."""
        self.tables._tables_registered.set()  # type: ignore[attr-defined]

    async def _wait_for_table_recovery_completed(self) -> bool:
        return False


def _create_kafka_consumer(settings: Settings) -> AIOKafkaConsumer:
    tls_files = settings.kafka_ca, settings.kafka_certificate, settings.kafka_key
    ssl_context = tls.create_context(*tls_files) if uses_tls(settings) else None
    session_timeout_ms = int(settings.session_seconds * 1000)
    return AIOKafkaConsumer(
        bootstrap_servers=[address.strip() for address in settings.kafka.split(",")],
        client_id="warmstart",
        group_id=settings.prefix,
        enable_auto_commit=False,
        auto_offset_reset="none",  # the checkpoint must detect and report an offset gap
        isolation_level="read_committed",
        fetch_max_wait_ms=_IDLE_FETCH_LIMITS[1],
        fetch_max_bytes=8 << 20,
        metadata_max_age_ms=5000,  # bounds the delay until new partitions are discovered
        session_timeout_ms=session_timeout_ms,
        heartbeat_interval_ms=min(session_timeout_ms // 4, 1000),
        rebalance_timeout_ms=session_timeout_ms + 5000,
        request_timeout_ms=session_timeout_ms + 10_000,
        security_protocol=get_security_protocol(settings),
        ssl_context=ssl_context,
        sasl_mechanism=settings.kafka_sasl or "PLAIN",
        sasl_plain_username=settings.kafka_user,
        sasl_plain_password=settings.kafka_password,
    )
