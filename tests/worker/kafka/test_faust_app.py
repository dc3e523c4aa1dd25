"""Checks the private APIs of Faust and aiokafka that `faust_app` uses, so that an upgrade fails here."""

import asyncio
import inspect
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO

import faust
import pytest
from aiokafka import AIOKafkaClient
from aiokafka.consumer.fetcher import Fetcher
from aiokafka.protocol.fetch import FetchRequest_v11, FetchResponse_v11
from aiokafka.protocol.types import Schema
from faust.transport.drivers.aiokafka import Consumer

from warmstart.worker.kafka.faust_app import FetchingApp, FetchingConsumer
from warmstart.worker.kafka.fetch import Fetch
from warmstart.worker.kafka.fetch_codec import PackedSchema


@pytest.mark.parametrize(("subclass", "base_class"), [(FetchingApp, faust.App), (FetchingConsumer, Consumer)])
def test_overridden_private_methods_exist_in_base_class(subclass, base_class):
    method_names = [
        name for name, value in vars(subclass).items() if inspect.isfunction(value) and name[0] == "_" != name[1]
    ]
    assert method_names
    for name in method_names:
        assert inspect.signature(getattr(base_class, name)).parameters.keys() == {"self"}
        assert inspect.iscoroutinefunction(getattr(base_class, name)) == inspect.iscoroutinefunction(
            getattr(subclass, name)
        )


def test_aiokafka_has_expected_fetcher_attributes_and_tasks():
    for name in ("_prefetch_backoff", "_fetch_min_bytes", "_fetch_max_wait_ms"):
        assert f"self.{name} =" in inspect.getsource(Fetcher.__init__)
    assert isinstance(Fetcher.error_future, property)
    assert "self._sync_task =" in inspect.getsource(AIOKafkaClient.bootstrap)


def test_agent_exception_is_forwarded_to_batch_consumer():
    async def run_failing_step(executor):
        fetch = Fetch([], executor)
        with fetch.forward_errors():
            await fetch.run_step(divmod, 1, 0)
        assert isinstance(fetch.outcome.exception(), ZeroDivisionError)

    with ThreadPoolExecutor(1) as executor:
        asyncio.run(run_failing_step(executor))


@pytest.mark.parametrize(
    ("message", "partition"),
    [
        (FetchRequest_v11, (3, -1, 1 << 40, -1, 1 << 20)),
        (FetchResponse_v11, (3, 6, 1 << 40, 9, 2, [(7, 8)], -1, b"records")),
        (FetchResponse_v11, (0, 0, 0, 0, 0, None, -1, None)),
    ],
)
def test_packed_schema_matches_aiokafka_wire_format(message, partition):
    packed_schema = message.SCHEMA.fields[message.SCHEMA.names.index("topics")].array_of.fields[1].array_of
    expected_bytes = Schema(*zip(packed_schema.names, packed_schema.fields, strict=True)).encode(partition)
    assert isinstance(packed_schema, PackedSchema)
    assert (packed_schema.encode(partition), packed_schema.decode(BytesIO(expected_bytes))) == (
        expected_bytes,
        partition,
    )
