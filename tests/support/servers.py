"""A private Apache Kafka node for tests that restart or configure the broker, and prerequisite checks."""

import os
import shutil
from pathlib import Path

import pytest
from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient

from warmstart.demo.servers import HOST, ChildProcess, find_free_port, is_listening

ROOT = Path(__file__).parents[2]
KAFKA_SCRIPT = ROOT / "scripts" / "kafka"


def skip_or_fail(reason):
    """Skip the test for a missing prerequisite, or fail it in CI, where all prerequisites must be present."""
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def require_program(name):
    """Return the path of the executable `name`. Skip or fail the test if it is not on the PATH."""
    return shutil.which(name) or skip_or_fail(f"{name} is not on the PATH")


def is_broker_reachable(address, timeout_seconds=1):
    try:
        return bool(
            AdminClient({"bootstrap.servers": address, "log_level": 0}).list_topics(timeout=timeout_seconds).brokers
        )
    except KafkaException:
        return False


class PrivateKafka:
    """A single Kafka node that keeps its ports and data across restarts.

    `address` is always plaintext. `listeners` adds others by protocol, such as "SSL" or "SASL_SSL", at
    `addresses[protocol]`. `properties` configures the broker, and `users` maps SCRAM names to passwords.
    """

    def __init__(self, directory, properties=None, users=None, listeners=()):
        self.directory = directory
        self.port = find_free_port()
        controller_port = find_free_port()
        self.address = f"{HOST}:{self.port}"
        self.addresses = {"PLAINTEXT": self.address} | {
            protocol: f"{HOST}:{find_free_port()}" for protocol in listeners
        }
        bound_addresses = self.addresses | {"CONTROLLER": f"{HOST}:{controller_port}"}
        properties = {
            "listeners": ",".join(f"{name}://{address}" for name, address in bound_addresses.items()),
            "listener.security.protocol.map": ",".join(
                ["CONTROLLER:PLAINTEXT", *(f"{protocol}:{protocol}" for protocol in self.addresses)]
            ),
        } | (properties or {})
        self.command = [
            KAFKA_SCRIPT,
            "start",
            "--port",
            self.port,
            "--controller-port",
            controller_port,
            "--data",
            directory,
        ]
        for name, value in properties.items():
            self.command += ["--set", f"{name}={value}"]
        for name, password in (users or {}).items():
            self.command += ["--scram", f"{name}:{password}"]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.kill()

    def start(self):
        self.directory.mkdir(parents=True, exist_ok=True)
        self.child = ChildProcess(self.command, self.directory / "kafka.log")
        self.child.wait_until(
            lambda: is_listening(self.port) and is_broker_reachable(self.address), "Kafka to start", 300
        )

    def stop(self):
        self.child.stop()

    def kill(self):
        self.child.kill()
