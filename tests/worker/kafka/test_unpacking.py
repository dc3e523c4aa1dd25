"""The patches to aiokafka's unpacking: empty control batches, and the byte limit per batch."""

import asyncio
import struct

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.consumer import fetcher
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from aiokafka.record.memory_records import MemoryRecords
from aiokafka.record.util import calc_crc32c
from confluent_kafka import Producer

from warmstart.schemas.settings import Settings
from warmstart.worker.kafka import unpacking
from warmstart.worker.kafka.topics import ensure_topics

TRANSACTIONAL_FLAG = 0x10
CONTROL_FLAG = 0x20


def make_empty_control_batch(offset):
    """Return a control batch as compaction leaves it: a header with the producer id, and no records."""
    checksummed = struct.pack(">hiqqqhii", TRANSACTIONAL_FLAG | CONTROL_FLAG, 0, -1, 1, 7, 0, -1, 0)
    return struct.pack(">qiibI", offset, 9 + len(checksummed), 0, 2, calc_crc32c(checksummed)) + checksummed


def test_empty_control_batch_is_skipped():
    builder = DefaultRecordBatchBuilder(2, 0, 0, -1, -1, -1, 1000)
    builder.append(0, 1, b"key", b"after", [])
    batches = MemoryRecords(make_empty_control_batch(4) + struct.pack(">q", 5) + bytes(builder.build())[8:])
    records = fetcher.PartitionRecords(TopicPartition("t", 0), batches, [], 4, None, None, True, fetcher.READ_COMMITTED)
    assert [(record.offset, record.value) for record in records] == [(5, b"after")]


def test_batch_is_limited_by_uncompressed_bytes_and_no_record_is_skipped(kafka, prefix):
    ensure_topics(settings := Settings(kafka=kafka, prefix=prefix, partitions=4))
    # The mock broker returns one producer batch per partition and fetch, so a single batch must exceed the limit.
    batching = {"batch.size": 32 << 20, "message.max.bytes": 32 << 20, "linger.ms": 30_000}
    producer = Producer({"bootstrap.servers": kafka, "compression.type": "zstd"} | batching)
    producer.list_topics(settings.ratings_topic, 30)
    record_bytes = 900_000
    for n in range(80):
        padding = {"headers": {"padding": bytes(record_bytes)}} if n % 2 else {"value": bytes(record_bytes)}
        producer.produce(settings.ratings_topic, key=str(n), partition=n // 20, **padding)
    assert producer.flush(60) == 0

    async def poll_batches():
        async with AIOKafkaConsumer(bootstrap_servers=kafka, auto_offset_reset="earliest") as consumer:
            consumer.assign(partitions := [TopicPartition(settings.ratings_topic, n) for n in range(4)])
            key_batches = []
            while sum(map(len, key_batches)) < 80:
                records = await unpacking.poll_records(consumer, partitions, 30, 1000)
                assert records, f"No record in 30 s, after {sum(map(len, key_batches))} of 80"
                key_batches.append([int(record.key) for record in records])
            return key_batches

    key_batches = asyncio.run(poll_batches())
    assert max(map(len, key_batches)) == unpacking.MAX_BATCH_BYTES // record_bytes + 1
    assert sorted(key for batch in key_batches for key in batch) == list(range(80))
