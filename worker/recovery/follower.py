"""Reads the changelog from the offsets stored in Redis, and merges its records into Redis."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Protocol

from warmstart.common.errors import Unavailable
from warmstart.store.coordination import offset_store, shared_state
from warmstart.store.redis.client import RedisClient
from warmstart.worker import metrics
from warmstart.worker.kafka.changelog import Changelog
from warmstart.worker.kafka.dead_letters import RecordTooLarge
from warmstart.worker.kafka.metadata import TopicInfo

_LARGE_BACKLOG_OFFSETS = 10_000  # a smaller incremental catch-up is routine, and is logged at debug level
_TRUNCATION_COUNT_FIELD = "changelog_truncations"
log = logging.getLogger(__name__)


class ChangelogHandler(Protocol):
    """Restores and dumps one kind of changelog record.

    Every change to this state must be written to the changelog first, and to Redis second.
    """

    kind: str

    def restore_records(self, values: Sequence[bytes]) -> None:
        """Merge `values` into Redis. They arrive in any order, and most are already applied or superseded."""

    def dump_records(self) -> Iterator[list[bytes]]:
        """Yield pages of records that represent all of this state in Redis, to populate a new changelog."""


def read_log_id(client: RedisClient, topic: TopicInfo) -> str:
    """Return the changelog's id. A truncated log gets a new one, so that every follower refills and rereads it."""
    truncation_count = client.execute("HGET", client.get_shared_key("state"), _TRUNCATION_COUNT_FIELD) or b""
    return topic.id + truncation_count.decode()


def get_partition_ids(follower_name: str, topic: TopicInfo, log_id: str, redis_generation: str) -> list[str]:
    """Return the ids under which Redis stores a follower's offsets in the changelog `topic`.

    Offsets of an earlier Redis generation say nothing about this one, so each generation has its own.
    """
    return [
        f"{topic.name}#{follower_name}:{partition}:{log_id}{redis_generation}"
        for partition in range(topic.partition_count)
    ]


class ChangelogFollower:
    """Thread-safe. Several workers may follow concurrently, because every merge is idempotent."""

    def __init__(
        self, name: str, handlers: Sequence[ChangelogHandler], client: RedisClient, changelog: Changelog
    ) -> None:
        self._name = name
        self._handlers = handlers
        self._client = client
        self._changelog = changelog
        self._lock = threading.Lock()

    def catch_up(self) -> None:
        """Merge into Redis every record of the handlers' kinds that was written before this call."""
        with self._lock:
            while not self._try_catch_up():
                self._record_truncation()

    def _try_catch_up(self) -> bool:
        """Catch up and return True, or return False if the log has lost records that Redis has."""
        client = self._client
        topic = self._changelog.describe_topic()
        redis_generation = shared_state.read_state(client).redis_generation
        connection_count = client.connection_count
        log_id = read_log_id(client, topic)
        self._populate_if_new(topic, log_id)
        partition_ids = get_partition_ids(self._name, topic, log_id, redis_generation)
        stored_offsets = offset_store.register_partitions(client, partition_ids).offsets
        end_offsets = self._changelog.get_end_offsets(topic)
        lags = [end - start for start, end in zip(stored_offsets.values(), end_offsets, strict=True)]
        if min(lags) < 0 or self._changelog.was_truncated:
            return False
        if backlog := sum(lags):
            self._replay_pages(stored_offsets, backlog, connection_count)
        return True

    def _record_truncation(self) -> None:
        with self._client.bypass_maxmemory():
            self._client.execute("HINCRBY", self._client.get_shared_key("state"), _TRUNCATION_COUNT_FIELD, 1)
        self._changelog.was_truncated = False
        metrics.truncated_logs.inc()
        log.critical(
            "Kafka has truncated %s, as after an unclean leader election. Refilling it from Redis.",
            self._changelog.topic_name,
        )

    def _replay_pages(self, stored_offsets: dict[str, int], backlog: int, connection_count: int) -> None:
        """Restore the records after `stored_offsets`, and advance those offsets in Redis after each page.

        Raises `Unavailable` if Redis lost the offsets, or the client has reconnected since `connection_count`.
        """
        is_routine = any(stored_offsets.values()) and backlog < _LARGE_BACKLOG_OFFSETS
        log_level = logging.DEBUG if is_routine else logging.INFO
        log.log(log_level, "Restoring %s state from the changelog: %d offsets to read", self._name, backlog)
        started_at = time.monotonic()
        record_count = 0
        for page in self._changelog.read_pages(list(stored_offsets.values())):
            for handler in self._handlers:
                if values := page.values.get(handler.kind):
                    handler.restore_records(values)
                    record_count += len(values)
                    log.debug("Restored %d %s records, up to offsets %s", len(values), handler.kind, page.next_offsets)
            next_offsets = dict(zip(stored_offsets, page.next_offsets, strict=True))
            has_reconnected = self._client.connection_count != connection_count
            if has_reconnected or not offset_store.advance_offsets(self._client, stored_offsets, next_offsets):
                raise Unavailable("Redis may have lost writes while the changelog was being restored.")
            stored_offsets = next_offsets
        elapsed_seconds = time.monotonic() - started_at
        log.log(log_level, "Restored %s state from %d records in %.2f s", self._name, record_count, elapsed_seconds)

    def _populate_if_new(self, topic: TopicInfo, log_id: str) -> None:
        """Dump Redis's state into the changelog if `log_id` is new: after an upgrade, a deletion or a truncation."""
        field = f"changelog:{self._name}"
        if self._client.execute("HGET", self._client.get_shared_key("state"), field) != log_id.encode():
            self._changelog.require_compaction()
            log.info("The changelog %s is new or truncated; copying %s state into it", topic.name, self._name)
            started_at = time.monotonic()
            record_count = 0
            for handler in self._handlers:
                for values in handler.dump_records():
                    if self._changelog.write_records(handler.kind, values):
                        raise RecordTooLarge(topic.name)
                    record_count += len(values)
            with self._client.bypass_maxmemory():
                self._client.execute("HSET", self._client.get_shared_key("state"), field, log_id)
            elapsed_seconds = time.monotonic() - started_at
            log.info("Copied %d records of %s state in %.2f s", record_count, self._name, elapsed_seconds)
