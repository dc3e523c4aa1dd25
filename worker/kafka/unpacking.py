"""Patches aiokafka's unpacking of fetched batches, to limit their size and to handle compacted topics.

aiokafka's own limits count records and compressed bytes. Like `faust_app`, this uses its private API.
"""

from contextvars import ContextVar
from typing import Any

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from aiokafka.consumer import fetcher
from aiokafka.record.control_record import ABORT_MARKER, ControlRecord

MAX_BATCH_BYTES = 16 << 20
_HEADER_OVERHEAD_BYTES = 100  # Python's memory use for an empty header
_remaining_bytes = ContextVar("remaining_bytes", default=MAX_BATCH_BYTES)  # one value per agent task


async def poll_records(
    consumer: AIOKafkaConsumer, partitions: list[TopicPartition], timeout_seconds: float, max_records: int
) -> list[ConsumerRecord]:
    """Return fetched records, up to and including the first that exceeds `MAX_BATCH_BYTES` in total.

    Waits up to `timeout_seconds` if none are available.
    """
    _remaining_bytes.set(MAX_BATCH_BYTES)
    fetched = await consumer.getmany(*partitions, timeout_ms=int(1000 * timeout_seconds), max_records=max_records)
    return [record for records in fetched.values() for record in records]


class PartitionRecords(fetcher.PartitionRecords):
    def _contains_abort_marker(self, next_batch: Any) -> bool:
        """Handle an empty control batch, which compaction leaves as a producer's last one (KAFKA-7467)."""
        record = next(next_batch, None)
        return record is not None and ControlRecord.parse(record.key) == ABORT_MARKER


class FetchResult(fetcher.FetchResult):
    _partition_records: Any

    def getall(self, max_records: int | None = None) -> list[ConsumerRecord]:
        records: list[ConsumerRecord] = []
        remaining_bytes = _remaining_bytes.get()
        if remaining_bytes <= 0 or not self.check_assignment(self._topic_partition) or not self.has_more():
            return records
        for record in self._partition_records._records_iterator:
            records.append(record)
            remaining_bytes -= record.serialized_key_size + record.serialized_value_size
            if record.headers:
                remaining_bytes -= sum(
                    _HEADER_OVERHEAD_BYTES + len(name) + len(value or b"") for name, value in record.headers
                )
            if remaining_bytes <= 0 or len(records) == max_records:
                self._update_position()
                break
        else:
            self._update_position()
            self._partition_records = None
        _remaining_bytes.set(remaining_bytes)
        return records


fetcher.PartitionRecords = PartitionRecords
fetcher.FetchResult = FetchResult
