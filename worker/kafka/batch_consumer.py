"""Delivers whole fetches to one agent, and commits the offsets whose results are stored in Redis."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from typing import Any, Protocol

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from aiokafka.errors import KafkaError

from warmstart.common.errors import Unavailable
from warmstart.store.redis.client import RedisFull
from warmstart.worker import metrics
from warmstart.worker.background import RETRY_SECONDS
from warmstart.worker.kafka import unpacking
from warmstart.worker.kafka.checkpoint import Checkpoint, Offsets, PartitionOffsets, format_partitions
from warmstart.worker.kafka.fetch import Fetch, FetchOutcome
from warmstart.worker.scheduler import Scheduler

RecordHandler = Callable[[Sequence[ConsumerRecord]], None]
_CHECKPOINT_INTERVAL_SECONDS = 0.5  # while events are arriving
_IDLE_FLUSH_SECONDS = 0.1  # idle time after which the last batch is checkpointed
_IDLE_CHECKPOINT_INTERVAL_SECONDS = 1  # an idle checkpoint detects data loss in Redis
_READ_AHEAD_SECONDS = 2  # between attempts to write to a full Redis
_TOPIC_CHECK_INTERVAL_SECONDS = 3  # between checks for recreated topics
_RELEASE_TIMEOUT_SECONDS = 3
_STALL_TIMEOUT_SECONDS = 120
log = logging.getLogger(__name__)


class Subscription(Protocol):
    """The topics that an agent consumes, and its limit on records per batch."""

    topics: list[str]

    @property
    def max_records(self) -> int: ...


class BatchConsumer:
    """The consume loop of one agent.

    After any failure it resumes from the committed offsets. This is safe because events are idempotent.
    """

    def __init__(
        self,
        kind: str,
        subscription: Subscription,
        checkpoint: Checkpoint,
        require_writable: Callable[[], None],
        *,
        scheduler: Scheduler | None = None,
        min_interval_seconds: float = 0,
        apply_removals: RecordHandler | None = None,
    ) -> None:
        self.kind = kind
        self.topics = subscription.topics
        self.checkpoint = checkpoint
        self.is_consuming = self._is_restoring = self._must_seek = False
        self.last_error: Exception | None = None  # the error being retried, until the next success
        self._require_writable = require_writable  # raises Unavailable while writes are not allowed
        self._scheduler = scheduler  # measures each batch, and may delay the next
        self._min_interval_seconds = min_interval_seconds  # from one batch's start to the next one's
        self._apply_removals = apply_removals  # applies only the removals, even if Redis is full
        self._last_batch_time = 0.0
        self._subscription = subscription
        self._executor = ThreadPoolExecutor(1, kind)  # one thread orders batches and checkpoints
        self._partitions: list[TopicPartition] = []
        self._applied_offsets: Offsets = {}
        self._read_ahead_offsets: Offsets = {}
        self._batch_lock = asyncio.Lock()
        self._commit_requested = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []
        self._last_progress_time = time.monotonic()
        self._outcome_counters = [metrics.events.labels(kind, name) for name in FetchOutcome._fields]
        self._batch_size_histogram = metrics.batch_size.labels(kind)

    def assign_partitions(
        self,
        consumer: AIOKafkaConsumer,
        assigned: set[TopicPartition],
        deliver_fetch: Callable[[Fetch], Awaitable[None]],
    ) -> list[asyncio.Task[None]]:
        """Start consuming this agent's partitions among `assigned`, and return the tasks that were started."""
        self._consumer = consumer
        self._deliver_fetch = deliver_fetch
        self._partitions = sorted(partition for partition in assigned if partition.topic in self.topics)
        log.info("The %s agent has %d partitions", self.kind, len(self._partitions))
        log.debug("The %s agent was assigned %s", self.kind, format_partitions(self._partitions))
        self._applied_offsets = {}
        self._read_ahead_offsets = {}
        self.checkpoint.saved_offsets = {}
        self._last_progress_time = time.monotonic()
        self.is_consuming = not self._partitions
        self._tasks = [
            asyncio.create_task(job())
            for job in (self._run, self._run_commit_loop, self._watch_topics)
            if self._partitions
        ]
        return self._tasks

    async def release_partitions(self) -> None:
        """Stop consuming, after finishing and committing the current batch.

        If that takes longer than `_RELEASE_TIMEOUT_SECONDS`, the partitions' next owner replays the batch.
        """
        started_at = time.monotonic()
        is_committed = False
        with suppress(TimeoutError, Unavailable, KafkaError):
            async with asyncio.timeout(_RELEASE_TIMEOUT_SECONDS), self._batch_lock:
                self._cancel_tasks()
                if self.is_consuming and self._applied_offsets:
                    await self._save_checkpoint()
                    await self._consumer.commit(self._applied_offsets)
                    is_committed = True
        self._cancel_tasks()
        if self._partitions:
            log.info(
                "The %s agent released %d partitions in %.2f s, %s a final commit",
                self.kind,
                len(self._partitions),
                time.monotonic() - started_at,
                "with" if is_committed else "without",
            )
        self._partitions = []
        self._applied_offsets = {}
        self.is_consuming = False

    async def get_lag(self) -> int | None:
        """Return the number of unapplied records in the assigned partitions, or None if it is unknown."""
        if not self._applied_offsets:
            return None if self._partitions or not self.is_consuming else 0
        end_offsets = await self._consumer.end_offsets(self._partitions)
        # Between batches, the consumer's position is also past transaction markers and aborted records.
        applied_offsets = (
            await self._get_positions()
            if self.is_consuming and not self._batch_lock.locked()
            else self._applied_offsets
        )
        lag = (
            sum(max(end_offsets[partition] - applied_offsets[partition], 0) for partition in end_offsets)
            if applied_offsets.keys() == end_offsets.keys()
            else None
        )
        return lag if lag != 0 or await self._verify_topic_ids() else None

    def is_busy(self, window_seconds: float) -> bool:
        """Return whether a batch is in progress or finished within the last `window_seconds`."""
        return self._batch_lock.locked() or time.monotonic() - self._last_batch_time < window_seconds

    def is_stalled(self) -> bool:
        """Return whether assigned partitions have made no progress for `_STALL_TIMEOUT_SECONDS`."""
        return (
            bool(self._partitions)
            and not self._is_restoring
            and time.monotonic() - self._last_progress_time > _STALL_TIMEOUT_SECONDS
        )

    async def _run(self) -> None:
        while True:
            try:
                self._require_writable()
                started_at = time.monotonic()
                await self._seek_to_checkpoint()
                await self._restore_state()
                log.info(
                    "The %s agent starts consuming %d partitions, after %.2f s to seek and restore",
                    self.kind,
                    len(self._partitions),
                    time.monotonic() - started_at,
                )
                await self._consume_batches()
            except (Unavailable, KafkaError) as error:
                self.is_consuming = False
                self.last_error = error
                log.warning("The %s agent failed and will retry: %s", self.kind, error)
                if isinstance(error, RedisFull) and self._apply_removals:
                    await self._read_ahead(self._apply_removals)
                await asyncio.sleep(RETRY_SECONDS)

    async def _read_ahead(self, apply_removals: RecordHandler) -> None:
        """Pass later records to `apply_removals` while Redis is full, without committing their offsets.

        Erasures, blocks and deletions may be queued behind the events that do not fit.
        """
        deadline = time.monotonic() + _READ_AHEAD_SECONDS
        with suppress(Unavailable, KafkaError):
            for partition, offset in self._applied_offsets.items():
                self._consumer.seek(partition, max(offset, self._read_ahead_offsets.get(partition, 0)))
            while time.monotonic() < deadline and (records := await self._poll_records(RETRY_SECONDS)):
                await self._run_in_executor(apply_removals, records)
                self._read_ahead_offsets = await self._get_positions()

    async def _seek_to_checkpoint(self) -> None:
        consumer = self._consumer
        partitions = self._partitions
        self._must_seek = False
        committed_offsets = await asyncio.gather(*map(consumer.committed, partitions))
        start_offsets, end_offsets = await asyncio.gather(
            consumer.beginning_offsets(partitions), consumer.end_offsets(partitions)
        )
        partition_offsets = {
            partition: PartitionOffsets(start_offsets[partition], offset, end_offsets[partition])
            for partition, offset in zip(partitions, committed_offsets, strict=True)
        }
        self._applied_offsets = await self._run_in_executor(self.checkpoint.resume, partition_offsets)
        for partition, offset in self._applied_offsets.items():
            consumer.seek(partition, offset)
        self._commit_requested.set()

    async def _restore_state(self) -> None:
        self.is_consuming = False
        self._is_restoring = True
        try:
            await self._run_in_executor(self.checkpoint.restore_state)
            self._last_progress_time = time.monotonic()
        finally:
            self._is_restoring = False

    async def _consume_batches(self) -> None:
        """Poll, deliver and checkpoint batches until a topic is found to have been recreated."""
        saved_at = time.monotonic()
        while not self._must_seek:
            has_unsaved_offsets = self._applied_offsets != self.checkpoint.saved_offsets
            records = await self._poll_records(
                _IDLE_FLUSH_SECONDS
                if has_unsaved_offsets or not self.is_consuming
                else _IDLE_CHECKPOINT_INTERVAL_SECONDS
            )
            next_batch_time = time.monotonic() + self._min_interval_seconds
            self._require_writable()
            async with self._batch_lock:
                positions = await self._get_positions()
                has_dead_letters = False
                if records:
                    fetch = Fetch(records, self._executor)
                    with self._scheduler.track_batch() if self._scheduler else nullcontext():
                        await self._deliver_fetch(fetch)
                        self._record_metrics(outcome := await fetch.outcome)
                    has_dead_letters = bool(outcome.dead_letter)
                    self._last_batch_time = time.monotonic()
                self._applied_offsets = positions
                # Checkpoint at once after dead letters, because a replay would duplicate them.
                if has_dead_letters or not records or time.monotonic() - saved_at >= _CHECKPOINT_INTERVAL_SECONDS:
                    has_advanced = positions != self.checkpoint.saved_offsets
                    await self._save_checkpoint()
                    saved_at = time.monotonic()
                    if has_advanced:
                        self._commit_requested.set()
                self._last_progress_time = time.monotonic()
                self.is_consuming = True
                self.last_error = None
            if self._scheduler and (pause_seconds := self._scheduler.get_batch_delay_seconds()):
                await asyncio.sleep(pause_seconds)
            if records and (pause_seconds := next_batch_time - time.monotonic()) > 0:
                await asyncio.sleep(pause_seconds)

    async def _poll_records(self, timeout_seconds: float) -> list[ConsumerRecord]:
        records = await unpacking.poll_records(
            self._consumer, self._partitions, timeout_seconds, self._subscription.max_records
        )
        return self.checkpoint.skip_dead_lettered(records)

    def _record_metrics(self, outcome: FetchOutcome) -> None:
        for counter, count in zip(self._outcome_counters, outcome, strict=True):
            if count:
                counter.inc(count)
        self._batch_size_histogram.observe(sum(outcome))

    async def _save_checkpoint(self) -> None:
        end_offsets = {partition: self._consumer.highwater(partition) or 0 for partition in self._partitions}
        await self._run_in_executor(self.checkpoint.save_offsets, self._applied_offsets, end_offsets)

    async def _run_commit_loop(self) -> None:
        while await self._commit_requested.wait():
            self._commit_requested.clear()
            try:
                if self.checkpoint.saved_offsets:
                    await self._consumer.commit(self.checkpoint.saved_offsets)
            except KafkaError as error:
                log.warning("An offset commit failed and will be retried: %r", error)
                self._commit_requested.set()
                await asyncio.sleep(RETRY_SECONDS)

    async def _watch_topics(self) -> None:
        while True:
            await asyncio.sleep(_TOPIC_CHECK_INTERVAL_SECONDS)
            await self._verify_topic_ids()

    async def _verify_topic_ids(self) -> bool:
        """Return whether Kafka confirms that no topic was recreated. If one was, request a new seek."""
        with suppress(Unavailable):
            if await asyncio.to_thread(self.checkpoint.has_recreated_topic):
                self._must_seek = True
            return not self._must_seek
        return False

    async def _get_positions(self) -> Offsets:
        return {partition: await self._consumer.position(partition) for partition in self._partitions}

    def _run_in_executor(self, function: Callable[..., Any], *arguments: Any) -> Awaitable[Any]:
        return asyncio.get_running_loop().run_in_executor(self._executor, function, *arguments)

    def _cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()
