"""Topic metadata from the brokers: topic ids, partition counts and end offsets."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from confluent_kafka import KafkaError, KafkaException, TopicCollection, TopicPartition
from confluent_kafka.admin import AdminClient, OffsetSpec

from warmstart.common.errors import Unavailable
from warmstart.schemas.kafka import build_client_config
from warmstart.schemas.settings import Settings

_TIMEOUT_SECONDS = 5


class MissingTopic(Unavailable):
    pass


class TopicInfo(NamedTuple):
    name: str
    id: str  # changes when the topic is recreated; empty if the broker has no topic ids
    partition_count: int

    @property
    def unique_name(self) -> str:
        return f"{self.name}:{self.id}"

    def get_partition_id(self, partition: int) -> str:
        """Return an id for `partition` that differs from that of any earlier or later topic of this name."""
        return f"{self.name}:{partition}:{self.id}"


class KafkaMetadata:
    """Thread-safe. Queries are not cached, and raise `Unavailable` if Kafka fails."""

    def __init__(self, settings: Settings) -> None:
        self._admin = AdminClient(build_client_config(settings) | {"allow.auto.create.topics": False})
        self._is_mock: bool | None = None
        self.consumed_topics: dict[str, TopicInfo] = {}
        """The agents' topics, as of the last time that an agent sought to its checkpoint."""

    def describe_topics(self, names: Iterable[str]) -> dict[str, TopicInfo]:
        with self._translate_errors():
            if self._is_mock is None:
                cluster_id = self._admin.list_topics(timeout=_TIMEOUT_SECONDS).cluster_id or ""
                self._is_mock = cluster_id.startswith("mockCluster")
            if self._is_mock:  # the mock cluster has no controller to describe topics
                cluster_topics = self._admin.list_topics(timeout=_TIMEOUT_SECONDS).topics
                return {name: TopicInfo(name, "", len(cluster_topics[name].partitions)) for name in names}
            futures = self._admin.describe_topics(TopicCollection(list(names)), request_timeout=_TIMEOUT_SECONDS)
            descriptions = [future.result() for future in futures.values()]
        return {
            topic.name: TopicInfo(topic.name, _format_topic_id(topic.topic_id), len(topic.partitions))
            for topic in descriptions
        }

    def get_end_offsets(self, topic: TopicInfo) -> list[int]:
        """Return, for each partition of `topic`, the offset that its next record will have."""
        partitions = [TopicPartition(topic.name, number) for number in range(topic.partition_count)]
        with self._translate_errors():
            offset_specs = dict.fromkeys(partitions, OffsetSpec.latest())
            futures = self._admin.list_offsets(offset_specs, request_timeout=_TIMEOUT_SECONDS)
            return [futures[partition].result().offset for partition in partitions]

    def get_partition_id(self, topic: str, partition: int) -> str:
        """Return the unique id of a partition of one of `consumed_topics`."""
        return self.consumed_topics[topic].get_partition_id(partition)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except KafkaException as error:
            is_missing = error.args[0].code() == KafkaError.UNKNOWN_TOPIC_OR_PART
            error_type = MissingTopic if is_missing else Unavailable
            raise error_type(f"Kafka failed to return topic metadata: {error.args[0].str()}.") from error
        finally:
            self._admin.poll(0)  # drain the queue of errors and log lines, which would otherwise grow


def _format_topic_id(topic_id: object) -> str:
    return "" if set(str(topic_id)) == {"A"} else str(topic_id)  # the zero UUID in Base64
