"""Reconfigures, truncates, deletes and recreates a stack's topics on a real broker."""

from confluent_kafka import KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource, NewTopic

from tests.support.stack import wait_until


def _create_admin_client(stack):
    return AdminClient({"bootstrap.servers": stack.kafka, "log_level": 0})


def _try_admin_call(action):
    """Return whether `action` succeeded. It can fail until an earlier change has reached the broker."""
    try:
        return all(future.result() or True for future in action().values())
    except KafkaException:
        return False


def configure_topic(stack, kind, **config):
    """Set `config` on the topic and wait until it applies. Underscores in the names stand for dots."""
    admin = _create_admin_client(stack)
    topic = ConfigResource("topic", f"{stack.prefix}.{kind}")
    expected = {name.replace("_", "."): str(value) for name, value in config.items()}
    entries = [ConfigEntry(*pair, incremental_operation=AlterConfigOpType.SET) for pair in expected.items()]
    change = ConfigResource("topic", topic.name, incremental_configs=entries)
    wait_until(
        lambda: _try_admin_call(lambda: admin.incremental_alter_configs([change])),
        "the broker to accept the configuration",
    )

    def is_applied():
        actual = admin.describe_configs([topic])[topic].result()
        return all(actual[name].value == value for name, value in expected.items())

    wait_until(is_applied, "the configuration to apply")


def delete_all_records(stack, kind):
    """Delete every record of the topic, which is the worst case of retention or compaction."""
    configure_topic(stack, kind, cleanup_policy="compact,delete" if kind == "items" else "delete")
    admin = _create_admin_client(stack)
    topic = f"{stack.prefix}.{kind}"
    end_offsets = [TopicPartition(topic, n, end) for n, (_, end) in enumerate(stack.get_offsets(kind))]
    wait_until(lambda: _try_admin_call(lambda: admin.delete_records(end_offsets)), "the records to be deleted")


def delete_topic(stack, kind):
    admin = _create_admin_client(stack)
    topic = f"{stack.prefix}.{kind}"
    admin.delete_topics([topic])[topic].result()


def recreate_topic(stack, kind):
    admin = _create_admin_client(stack)
    topic = NewTopic(f"{stack.prefix}.{kind}", stack.settings["partitions"])
    delete_topic(stack, kind)
    wait_until(lambda: _try_admin_call(lambda: admin.create_topics([topic])), "the topic to be created")
    stack.recreate_producer()
