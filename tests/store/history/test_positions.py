"""Withdrawals by log position and by type, against a reference that keeps every record."""

import math
import random
from typing import NamedTuple

import numpy as np
import pytest

from warmstart.common.packed_strings import PackedStrings
from warmstart.schemas.decoding import DELETE, RATING, VIEW, EventDetails
from warmstart.schemas.event_types import get_type_code
from warmstart.store.history import history, positions
from warmstart.store.history.event_batch import EventBatch, encode_details
from warmstart.store.history.positions import BY_OFFSET, BY_ROW, BY_TIMESTAMP

START_MS = 1_700_000_000_000


class Record(NamedTuple):
    item: str
    time: int
    kind: int
    rating: float = 0
    partition: int = 0
    offset: int = 0
    ordering: int = BY_OFFSET
    details: EventDetails | None = None

    @property
    def event_type(self):
        return self.details.event_type if self.details else ""


def merge_records(value, records, limit=1000):
    events = EventBatch(
        np.zeros(len(records), np.int64),
        PackedStrings.from_list([record.item.encode() for record in records]),
        np.array([START_MS + record.time for record in records], np.int64),
        np.array([record.kind for record in records], np.int64),
        np.array([record.rating for record in records], np.float32),
        np.ones(len(records), np.float32),
        np.array([compute_position(record) for record in records], np.int64),
        PackedStrings.from_list([encode_details(record.details) if record.details else b"" for record in records]),
    )
    return history.merge_histories([value], events, limit)


def compute_position(record):
    return positions.get_base_position(record.partition) + (record.offset << positions.OFFSET_SHIFT) + record.ordering


def is_covered(record, deletion):
    if deletion.item != record.item or deletion.event_type not in ("", record.event_type):
        return False
    is_same_log = deletion.ordering != BY_TIMESTAMP and deletion.partition == record.partition
    if is_same_log and (record.offset < deletion.offset or record.ordering != BY_TIMESTAMP):
        return record.offset < deletion.offset
    return record.time <= deletion.time and (record.ordering, deletion.ordering) != (BY_ROW, BY_ROW)


def is_later_version(record, earlier):
    is_same_row = record._replace(rating=earlier.rating, offset=earlier.offset) == earlier
    return is_same_row and record.ordering == BY_ROW and record.offset > earlier.offset


def make_random_log(rng):
    """Return records with random clocks. Those with their own timestamp are never copies of each other."""
    own_times = rng.sample(range(40), 40)
    records = []
    for offset in range(rng.randint(5, 40)):
        kind = rng.choice([VIEW, RATING, RATING, DELETE])
        ordering = rng.choice([BY_TIMESTAMP, BY_OFFSET, BY_OFFSET, BY_ROW])
        time = own_times.pop() if ordering == BY_TIMESTAMP else rng.choice([5, 20, 35])
        details = rng.choice([None, None, EventDetails("cart"), EventDetails("purchase", "o7", 19.9)])
        rating = rng.randint(1, 5) * (kind == RATING)
        partition = rng.choice([0, 0, 1, 2**20 - 1])
        records.append(Record(rng.choice("ab"), time, kind, rating, partition, offset * 10**9, ordering, details))
    return records


def test_surviving_events_match_reference_in_any_order_and_batches():
    for seed in range(300):
        rng = random.Random(seed)
        records = make_random_log(rng)
        merged = merge_records(history.EMPTY_HISTORY, records)
        deletions = [record for record in records if record.kind == DELETE]
        expected = [
            record
            for record in records
            if record.kind != DELETE and not any(is_covered(record, deletion) for deletion in deletions)
        ]
        events = history.decode_undeleted_events(merged.values)
        assert set(zip(events.item_ids.to_list(), events.times - START_MS, events.get_type_codes(), strict=True)) == {
            (record.item.encode(), record.time, get_type_code(record.event_type)) for record in expected
        }, seed
        latest_ratings = {record.item: None for record in expected} | {
            record.item: record.rating
            for record in sorted(expected, key=lambda record: (record.time, record.rating))
            if record.rating and not any(is_later_version(other, record) for other in expected)
        }
        ratings = [None if math.isnan(rating) else rating for rating in merged.ratings]
        assert dict(zip(merged.decode_item_ids(), ratings, strict=True)) == latest_ratings, seed

        limit = rng.choice([3, 8, 1000])
        pending = rng.sample(records * 2, 2 * len(records))
        value = history.EMPTY_HISTORY
        for start in range(0, len(pending), 7):
            (value,) = merge_records(value, pending[start : start + 7], limit).encode()
        assert [value] == merge_records(history.EMPTY_HISTORY, records, limit).encode(), seed
        decoded = history.decode_events(PackedStrings.from_list([value]))
        assert history.merge_histories([history.EMPTY_HISTORY], decoded).encode() == [value], seed


def test_repeat_of_withdrawn_event_with_own_timestamp_stays_withdrawn():
    like = Record("a", 30_000, RATING, 5, ordering=BY_TIMESTAMP)
    records = [like, Record("a", 0, DELETE, offset=1), like._replace(offset=2)]
    assert merge_records(history.EMPTY_HISTORY, records).decode_item_ids() == []


def test_views_do_not_displace_purchase_and_details_are_decoded():
    purchase = Record("a", 0, VIEW + 1, details=EventDetails("purchase", "ö7", 1234567.89))
    views = [Record("a", n, VIEW + 1, offset=n, details=EventDetails("view")) for n in range(1, 200)]
    merged = merge_records(history.EMPTY_HISTORY, [purchase, *views, Record("b", 200, VIEW, offset=200)])
    events = history.decode_undeleted_events(merged.values)
    assert events.get_type_codes().tolist() == [get_type_code("purchase"), *[get_type_code("view")] * 50, 0]
    assert events.get_order_ids().to_list() == ["ö7".encode(), *[b""] * 51]
    assert np.flatnonzero(events.get_order_keys()).tolist() == [0]
    assert events.get_values()[~np.isnan(events.get_values())].tolist() == [1234567.89]


@pytest.mark.parametrize(("offset_step", "position_bytes"), [(1, 1), (1000, 2), (100_000, 3)])
def test_position_takes_few_bytes_within_one_partition(offset_step, position_bytes):
    records = [Record(f"i{n}", n, VIEW, partition=2**19, offset=n * offset_step) for n in range(10)]
    sizes = [len(merge_records(history.EMPTY_HISTORY, records[:count]).encode()[0]) for count in (9, 10)]
    assert sizes[1] - sizes[0] == 8 + len("i9") + position_bytes
