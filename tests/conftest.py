"""Fixtures for the shared servers. Set KAFKA=HOST:PORT to use a real broker instead of librdkafka's mock."""

import os
import uuid
from contextlib import ExitStack

import pytest

from tests.support.servers import PrivateKafka, is_broker_reachable, require_program
from warmstart.demo.servers import MockBroker, PrivateRedis

pytest_plugins = ["tests.support.workload"]

for variable in [name for name in os.environ if name.startswith("WARMSTART_")]:
    del os.environ[variable]  # a developer's own settings must not point a test at their servers


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects tests
def pytest_collection_modifyitems(items):
    """Add the marker `uses_kafka` to every test that depends on a broker fixture, directly or indirectly."""
    for item in items:
        if {"kafka", "real_kafka"} & set(item.fixturenames):
            item.add_marker(pytest.mark.uses_kafka)


@pytest.fixture(scope="session")
def real_kafka():
    """The address of the real broker at KAFKA. The test is skipped if KAFKA is not set."""
    address = os.environ.get("KAFKA") or pytest.skip("needs a real broker: run scripts/kafka start, and set KAFKA")
    assert is_broker_reachable(address, 60), f"No broker is reachable at KAFKA={address}"
    return address


@pytest.fixture(scope="session")
def kafka(request, tmp_path_factory):
    """The address of the real broker if there is one, else of the mock."""
    if os.environ.get("KAFKA"):
        yield request.getfixturevalue("real_kafka")
    else:
        with MockBroker(tmp_path_factory.mktemp("broker")) as broker:
            yield broker.address


@pytest.fixture
def prefix():
    """A unique prefix that isolates the test's topics, consumer group and keys on shared servers."""
    return f"test-{uuid.uuid4().hex[:10]}"


@pytest.fixture(scope="session")
def redis_url(tmp_path_factory):
    """The URL of a Redis server that tests share."""
    with PrivateRedis(tmp_path_factory.mktemp("redis")) as server:
        yield server.url


@pytest.fixture
def start_redis(tmp_path_factory):
    """A factory that starts a private Redis with extra options. The servers are killed after the test."""
    with ExitStack() as servers:
        yield lambda *options, port=None: servers.enter_context(
            PrivateRedis(tmp_path_factory.mktemp("redis"), *options, port=port)
        )


@pytest.fixture
def start_kafka(real_kafka, tmp_path_factory):
    """A factory that starts a `PrivateKafka`, killed after the test. It is slow, so it requires KAFKA."""
    require_program("java")
    with ExitStack() as servers:
        yield lambda **options: servers.enter_context(PrivateKafka(tmp_path_factory.mktemp("kafka"), **options))


@pytest.fixture(scope="session")
def site(kafka, redis_url, model_directory, tmp_path_factory):
    """A running worker that serves the generated sample."""
    from tests.support.site import Site  # imported late, so that pytest imports its plugin first

    directory = tmp_path_factory.mktemp("site")
    with Site(directory, kafka, redis_url, f"site-{uuid.uuid4().hex[:10]}", model_directory) as stack:
        yield stack.start()
