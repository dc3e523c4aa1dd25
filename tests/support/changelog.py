"""A real changelog for tests that call an agent directly with records of a fake topic "t"."""

from warmstart.schemas.settings import Settings
from warmstart.worker.kafka.changelog import Changelog
from warmstart.worker.kafka.dead_letters import KafkaProducer
from warmstart.worker.kafka.metadata import KafkaMetadata, TopicInfo
from warmstart.worker.kafka.topics import ensure_topics

FAKE_TOPIC = TopicInfo("t", "", 1)


class _FakeTopicMetadata(KafkaMetadata):
    """Reads changelog topics' metadata from Kafka, and reports `FAKE_TOPIC` for all others."""

    def __init__(self, settings):
        super().__init__(settings)
        self.consumed_topics["t"] = FAKE_TOPIC
        self.consumed_topics["reviews"] = TopicInfo("reviews", "", 2)

    def describe_topics(self, names):
        is_changelog = all(name.endswith(".changelog") for name in names)
        return super().describe_topics(names) if is_changelog else {"t": FAKE_TOPIC}

    def get_end_offsets(self, topic):
        return [0] if topic == FAKE_TOPIC else super().get_end_offsets(topic)


def open_changelog(kafka, prefix):
    settings = Settings(kafka=kafka, prefix=prefix)
    ensure_topics(settings, only=[settings.changelog_topic])
    return Changelog(settings, KafkaProducer(settings), _FakeTopicMetadata(settings))
