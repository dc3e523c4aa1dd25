"""The worker's topics: creation, translators for source topics, and retention."""

import logging
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Producer
from confluent_kafka.admin import AdminClient, ClusterMetadata
from confluent_kafka.admin._config import AlterConfigOpType, ConfigEntry, ConfigResource
from confluent_kafka.cimpl import NewTopic

from warmstart.common.errors import UserError
from warmstart.schemas import limits
from warmstart.schemas.kafka import build_client_config
from warmstart.schemas.settings import Settings
from warmstart.schemas.times import DAY_MS, NEVER
from warmstart.worker.sources.translator import Translator

TIMEOUT_SECONDS = 15
# The maximum that Confluent Cloud allows.
_TOMBSTONE_RETENTION_MS = 701 * DAY_MS
_MAX_RECORD_BYTES = 8 << 20
_ITEMS_COMPACTION_CONFIG = {
    "cleanup.policy": "compact",
    "delete.retention.ms": str(_TOMBSTONE_RETENTION_MS),  # a null value must delete its item even if read late
    "min.compaction.lag.ms": str(7 * DAY_MS),  # a patch must not compact away a record that no worker has read
}
_MAX_COMPACTION_LAG_MS = 7 * DAY_MS  # how long an erased profile may stay readable in the changelog
_CHANGELOG_CONFIG = {
    "cleanup.policy": "compact",
    "max.message.bytes": str(_MAX_RECORD_BYTES),
    "max.compaction.lag.ms": str(_MAX_COMPACTION_LAG_MS),
}
log = logging.getLogger(__name__)


def ensure_topics(settings: Settings, only: Collection[str] = ()) -> None:
    """Create any missing event and dead-letter topics, or just the Warmstart topics named in `only`.

    Topics that already exist need no admin rights.
    """
    size_config = {"max.message.bytes": str(2 * limits.MAX_EVENT_BYTES)}  # the largest event, with its key
    topic_configs = {
        settings.ratings_topic: size_config,
        settings.items_topic: size_config | _ITEMS_COMPACTION_CONFIG,
        settings.dead_letters_topic: {"max.message.bytes": str(_MAX_RECORD_BYTES)},
    }
    required_topics = set(only or topic_configs)
    topic_configs[settings.changelog_topic] = _CHANGELOG_CONFIG
    admin, cluster = _connect_admin_client(settings)
    for source in settings.sources:
        if source.topic in topic_configs:
            raise UserError(f"The source topic {source.topic} is one of Warmstart's own. Choose another `prefix`.")
        if source.topic not in cluster.topics:
            raise UserError(f"The source topic {source.topic} does not exist, or may not be read. Check `sources`.")
    for topic in required_topics - cluster.topics.keys():
        if (cluster.cluster_id or "").startswith("mockCluster"):  # the mock creates topics on a producer's request
            Producer(build_client_config(settings)).list_topics(topic, TIMEOUT_SECONDS)
        else:
            partition_count = settings.partitions if topic in (settings.ratings_topic, settings.items_topic) else 1
            _create_topic(admin, NewTopic(topic, partition_count, -1, config=topic_configs[topic]))


def limit_compaction_lag(settings: Settings) -> None:
    """Lower the changelog's `max.compaction.lag.ms` to `_MAX_COMPACTION_LAG_MS`, or log that Kafka refused."""
    topic = settings.changelog_topic
    name = "max.compaction.lag.ms"
    if int(get_topic_configs(settings, [topic]).get(topic, {}).get(name, 0)) <= _MAX_COMPACTION_LAG_MS:
        return
    entry = ConfigEntry(name, _CHANGELOG_CONFIG[name], incremental_operation=AlterConfigOpType.SET)
    resource = ConfigResource(ConfigResource.Type.TOPIC, topic, incremental_configs=[entry])
    admin = AdminClient(build_client_config(settings))
    try:
        admin.incremental_alter_configs([resource], request_timeout=TIMEOUT_SECONDS)[resource].result()
    except KafkaException as error:
        log.warning(
            "Erased profiles stay readable in %s until you set %s=%s on it. Kafka refused the change: %s",
            *(topic, name, entry.value, error.args[0].str()),
        )


def _connect_admin_client(settings: Settings) -> tuple[AdminClient, ClusterMetadata]:
    client_errors: list[KafkaError] = []
    config: dict[str, Any] = build_client_config(settings) | {"error_cb": client_errors.append}
    try:
        admin = AdminClient(config)
    except KafkaException as error:
        raise UserError(f"The Kafka settings are wrong: {error.args[0].str()}") from None
    for timeout_seconds in (1, 2, 4, 8):
        try:
            return admin, admin.list_topics(timeout=timeout_seconds)
        except KafkaException as error:
            admin.poll(0)
            causes = [cause for cause in client_errors if cause.code() != KafkaError._ALL_BROKERS_DOWN] or error.args
            if causes[-1].code() == KafkaError._AUTHENTICATION:
                break
    raise UserError(
        f"Cannot reach Kafka at {settings.kafka}: {causes[-1].str()}. Check `kafka`, and the TLS and SASL settings."
    )


def _create_topic(admin: AdminClient, topic: NewTopic) -> None:
    try:
        admin.create_topics([topic], request_timeout=TIMEOUT_SECONDS)[topic.topic].result()
    except KafkaException as error:
        if error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
            config = ", ".join(f"{name}={value}" for name, value in (topic.config or {}).items())
            raise UserError(
                f"The topic {topic.topic} is missing and cannot be created: {error.args[0].str()} "
                f"Have it created, with {config}."
            ) from None


def create_translators(settings: Settings, kind: str) -> dict[str, Translator]:
    """Return a translator by topic name for each configured source of `kind` ("ratings" or "items")."""
    registry = None
    if settings.schema_registry:  # the registry client is slow to import
        from warmstart.worker.sources.schema_registry import SchemaRegistry

        registry = SchemaRegistry(settings.schema_registry)
    sources = [source for source in settings.sources if source.kind == kind]
    return {source.topic: Translator(source, registry, settings.event_types, settings.objective) for source in sources}


def get_event_topics(settings: Settings) -> list[str]:
    """Return the topics that the agents consume."""
    return [settings.ratings_topic, settings.items_topic, *(source.topic for source in settings.sources)]


def get_user_data_topics(settings: Settings) -> list[str]:
    """Return the topics that can hold users' events, including the dead-letter topic."""
    sources = [source.topic for source in settings.sources if source.kind == "ratings"]
    return [settings.ratings_topic, settings.dead_letters_topic, *sources]


def get_max_retention_ms(settings: Settings, topics: Iterable[str]) -> int | None:
    """Return the longest time that any of `topics` retains a record, or None if Kafka does not report it."""
    with suppress(KeyError):
        return max(map(_get_retention_ms, get_topic_configs(settings, topics).values()), default=None)
    return None


def get_topic_configs(settings: Settings, topics: Iterable[str]) -> dict[str, dict[str, str]]:
    """Return each topic's configuration by name, or an empty dict if Kafka does not report it."""
    admin = AdminClient(build_client_config(settings))
    try:
        if (admin.list_topics(timeout=TIMEOUT_SECONDS).cluster_id or "").startswith("mockCluster"):
            return {}
        resources = [ConfigResource(ConfigResource.Type.TOPIC, topic) for topic in topics]
        futures = admin.describe_configs(resources, request_timeout=TIMEOUT_SECONDS).items()
        return {topic.name: {name: entry.value for name, entry in future.result().items()} for topic, future in futures}
    except KafkaException as error:
        log.info("Kafka did not return the topic configurations: %s", error)
        return {}


def _get_retention_ms(config: dict[str, str]) -> int:
    expires = "delete" in config["cleanup.policy"] and int(config["retention.ms"]) >= 0
    # A record is deleted only with its segment, which may stay open for `segment.ms`.
    return min(int(config["retention.ms"]) + int(config["segment.ms"]), NEVER) if expires else NEVER
