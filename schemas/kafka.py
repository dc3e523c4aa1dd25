"""The librdkafka configuration, and the record keys and headers that Warmstart's commands use."""

from typing import Any

from warmstart.common.errors import UserError
from warmstart.schemas.settings import Settings

# Compaction keeps one record per key. These prefixes are not UTF-8, so no item id can collide with such a key,
# and an undated backfill row cannot compact away the update or deletion that overrides it.
BLOCK_KEY_PREFIX = b"\xffblock:"
BACKFILL_KEY_PREFIX = b"\xffbackfill:"

# Holds the original timestamp of a resent dead-letter record, which a `LogAppendTime` topic would overwrite.
ORIGINAL_TIME_HEADER = "warmstart-first-time"
# Marks an erasure sent by `warmstart forget`. It covers every event already in Kafka, regardless of timestamp.
ERASE_ALL_HEADER = "warmstart-erase-all"
TOO_LARGE_ERRORS = ("MSG_SIZE_TOO_LARGE", "RECORD_LIST_TOO_LARGE")  # the names of librdkafka's errors


def uses_tls(settings: Settings) -> bool:
    return settings.kafka_tls or bool(settings.kafka_ca or settings.kafka_certificate)


def get_security_protocol(settings: Settings) -> str:
    sasl_settings_present = [
        bool(value) for value in (settings.kafka_sasl, settings.kafka_user, settings.kafka_password)
    ]
    if any(sasl_settings_present) and not all(sasl_settings_present):
        raise UserError("SASL needs all of kafka_sasl, kafka_user and kafka_password; set the missing ones.")
    return ("SASL_" if settings.kafka_sasl else "") + ("SSL" if uses_tls(settings) else "PLAINTEXT")


def build_client_config(settings: Settings) -> dict[str, Any]:
    """Return the connection options shared by all confluent-kafka clients."""
    config = {
        "bootstrap.servers": settings.kafka,
        "client.id": "warmstart",
        "log_level": 2,
        # Azure silently drops a connection that has been idle for four minutes.
        "socket.keepalive.enable": True,
        "metadata.max.age.ms": 180_000,
        "security.protocol": get_security_protocol(settings),
        "ssl.ca.location": settings.kafka_ca,
        "ssl.certificate.location": settings.kafka_certificate,
        "ssl.key.location": settings.kafka_key or settings.kafka_certificate,
        "sasl.mechanism": settings.kafka_sasl,
        "sasl.username": settings.kafka_user,
        "sasl.password": settings.kafka_password,
    }
    return {name: value for name, value in config.items() if value is not None}
