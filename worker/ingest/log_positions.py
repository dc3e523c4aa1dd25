"""Gives each decoded user event its position in the Kafka log, by which removals are ordered."""

from collections.abc import Container, Mapping

from warmstart.schemas.decoding import DELETE, Entry
from warmstart.store.history import positions
from warmstart.store.history.positions import BY_OFFSET, BY_ROW, BY_TIMESTAMP, OFFSET_SHIFT
from warmstart.worker.kafka.metadata import TopicInfo
from warmstart.worker.kafka.records import DecodedBatch, get_original_timestamp


def assign_positions(decoded: DecodedBatch[Entry], topics: Mapping[str, TopicInfo], row_topics: Container[str]) -> None:
    """Set the `position` of each event in `decoded`. The records of `row_topics` are changes to database rows."""
    topic = partition = None
    base_position = 0
    has_rows = False
    for entry, record in zip(decoded.events, decoded.records, strict=True):
        if record.partition != partition or record.topic != topic:
            topic = record.topic
            partition = record.partition
            partition_key = positions.compute_partition_key(topics[topic].unique_name, partition)
            base_position = positions.get_base_position(partition_key)
            has_rows = topic in row_topics
        ordering = BY_TIMESTAMP if entry.has_timestamp else BY_OFFSET
        if record.headers and get_original_timestamp(record) is not None:
            ordering = BY_TIMESTAMP  # a resent dead letter is no longer at its original offset
        elif has_rows and (entry.kind < DELETE or (entry.kind == DELETE and not entry.has_timestamp)):
            ordering = BY_ROW
        entry.position = base_position + (record.offset << OFFSET_SHIFT) + ordering
