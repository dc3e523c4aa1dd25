"""Erasures with wrong producer clocks, tested in process with random batches, replays and data loss."""

import itertools
import random
import time
import uuid

import msgspec
import pytest
from aiokafka import ConsumerRecord

from tests.support.changelog import open_changelog
from tests.support.in_process_worker import InProcessWorker
from warmstart.cli import redis_export
from warmstart.ranking.model import versions
from warmstart.schemas.settings import Settings
from warmstart.schemas.times import DAY_MS, get_current_time_ms
from warmstart.store.history import history
from warmstart.store.impressions import impression_store
from warmstart.store.user_lookup import get_account
from warmstart.store.users import identity_store, tombstones, user_store
from warmstart.worker.lists.user_lists import UserListWriter
from warmstart.worker.recovery.erasure_records import ErasureRecords

OFFSETS = itertools.count(10_000)


@pytest.fixture(scope="module")
def worker(kafka, redis_url, model_directory):
    settings = Settings(redis=redis_url, prefix=f"test-{uuid.uuid4().hex}", model=str(model_directory))
    changelog = open_changelog(kafka, settings.prefix)
    return InProcessWorker(settings, versions.load_model(model_directory), changelog)


@pytest.mark.parametrize("seed", range(20))
def test_only_events_after_last_erasure_are_retained(worker, seed):
    rng = random.Random(seed)
    user_id = f"user-{seed}"
    records = []
    consumed_count = 0
    expected = set()
    changelog_offsets = worker.changelog.metadata.get_end_offsets(worker.changelog.describe_topic())

    def apply_and_check(start):
        worker.ratings_agent.apply_batch(worker.ratings_agent.decode_batch(records[start:]))
        assert set(identity_store.read_combined_history(worker.client, user_id).decode_item_ids()) == expected

    for n in range(16):
        event = {"user_id": user_id} | ({"op": "forget"} if rng.random() < 0.35 else {"item_id": f"b{n}"})
        expected = set() if "op" in event else expected | {f"b{n}"}
        timestamp_ms = get_current_time_ms() + rng.choice([0, 0, 300_000, 30_000, -30_000, -2 * DAY_MS])
        value = msgspec.json.encode(event)
        records.append(ConsumerRecord("t", 0, 100 * seed + n, timestamp_ms, 0, None, value, None, 0, 0, ()))
        time.sleep(0.002)
        if rng.random() < 0.4 or n == 15:
            apply_and_check(rng.choice([consumed_count, rng.randint(0, consumed_count)]))
            consumed_count = len(records)
            time.sleep(0.002)

    worker.client.delete_many(
        [*user_store.get_history_keys(worker.client, [user_id]), worker.client.get_shared_key("erasures")]
    )
    handler = ErasureRecords(worker.client, worker.changelog, UserListWriter(worker.client, worker.holder))
    for page in worker.changelog.read_pages(changelog_offsets):
        handler.restore_records(page.values[handler.kind])
    apply_and_check(0)


def test_backfill_of_erased_event_from_fast_clock_stays_erased(worker):
    fast_clock_ms = get_current_time_ms() + 300_000
    view = {"user_id": "exported", "item_id": "b1", "timestamp": fast_clock_ms}
    timed_events = [
        (view, fast_clock_ms),
        ({"user_id": "exported", "op": "forget"}, get_current_time_ms()),
        (view, fast_clock_ms + 300_000),
    ]
    for offset, (event, timestamp_ms) in enumerate(timed_events, 9000):
        record = ConsumerRecord("t", 0, offset, timestamp_ms, 0, None, msgspec.json.encode(event), None, 0, 0, ())
        worker.ratings_agent.apply_batch(worker.ratings_agent.decode_batch([record]))
    assert identity_store.read_combined_history(worker.client, "exported").decode_item_ids() == []


def apply_event(worker, event, skew_ms=0, partition=0):
    timestamp_ms = get_current_time_ms() + skew_ms
    value = msgspec.json.encode(event)
    record = ConsumerRecord("t", partition, next(OFFSETS), timestamp_ms, 0, None, value, None, 0, 0, ())
    assert not worker.ratings_agent.apply_batch(worker.ratings_agent.decode_batch([record])).dead_letters
    return record


def make_events(user_id):
    """Return one event of each kind that stores something about `user_id`."""
    return [
        {"user_id": user_id, "item_id": "b1"},
        {"user_id": user_id, "op": "profile", "interests": ["astronomy"]},
        {"user_id": user_id, "op": "merge", "from": f"visitor-of-{user_id}"},
        {"user_id": user_id, "op": "impression", "items": ["b2"]},
    ]


def assert_erased(worker, user_id):
    assert get_account(worker.client, user_id) is None
    assert impression_store.get_newest_time_ms(worker.client, [user_id]) == 0


@pytest.mark.parametrize("event_index", range(4), ids=["view", "profile", "merge", "impression"])
def test_erasure_from_slow_clock_covers_each_kind_of_earlier_record(worker, event_index):
    user_id = f"slow-{event_index}"
    apply_event(worker, make_events(user_id)[event_index])
    assert get_account(worker.client, user_id)
    apply_event(worker, {"user_id": user_id, "op": "forget"}, skew_ms=-30_000)
    assert_erased(worker, user_id)


def test_records_after_erasure_from_fast_clock_count_within_one_fetch(worker):
    now_ms = get_current_time_ms()
    timed_events = [({"user_id": "returning", "op": "forget"}, now_ms + 30_000)]
    timed_events += [(event, now_ms - 1) for event in make_events("returning")]
    records = [
        ConsumerRecord("t", 0, next(OFFSETS), timestamp_ms, 0, None, msgspec.json.encode(event), None, 0, 0, ())
        for event, timestamp_ms in timed_events
    ]
    worker.ratings_agent.apply_batch(worker.ratings_agent.decode_batch(records))
    account = get_account(worker.client, "returning")
    assert (account.profile.interests, account.visitor_ids) == (("astronomy",), ["visitor-of-returning"])
    assert identity_store.read_combined_history(worker.client, "returning").decode_item_ids() == ["b1"]
    assert impression_store.get_newest_time_ms(worker.client, ["returning"]) >= now_ms


def test_erasure_spares_later_dated_events_of_other_partitions_and_obeys_its_own_timestamp(worker):
    for event in make_events("elsewhere"):
        apply_event(worker, event, partition=1)
    apply_event(worker, {"user_id": "elsewhere", "op": "forget"}, skew_ms=-30_000, partition=2)
    apply_event(
        worker, {"user_id": "elsewhere", "op": "forget", "timestamp": get_current_time_ms() - 20_000}, partition=1
    )
    account = get_account(worker.client, "elsewhere")
    assert (account.profile.interests, account.visitor_ids) == (("astronomy",), ["visitor-of-elsewhere"])
    assert identity_store.read_combined_history(worker.client, "elsewhere").decode_item_ids() == ["b1"]


def test_digest_alone_stops_backfill_after_tombstone_has_expired(worker):
    events = [*make_events("expired"), {"user_id": "visitor-of-expired", "item_id": "b3"}]
    backfill = [event | {"timestamp": get_current_time_ms() - DAY_MS} for event in events]
    for event in [*backfill, {"user_id": "expired", "op": "forget"}]:
        apply_event(worker, event)

    def expire_tombstones():
        tombstones.expire_tombstones(worker.client, get_current_time_ms() + DAY_MS, 1000)
        assert list(worker.client.scan_keys(f"{worker.settings.prefix}:*expired*")) == []

    expire_tombstones()
    handler = ErasureRecords(worker.client, worker.changelog, UserListWriter(worker.client, worker.holder))
    dumped_values = [value for page in handler.dump_records() for value in page]
    assert b"expired" not in b"".join(dumped_values)
    worker.client.delete_many([worker.client.get_shared_key("erasures")])
    handler.restore_records(dumped_values)
    for event in backfill:
        apply_event(worker, event, partition=1)
        assert_erased(worker, "expired")
        assert_erased(worker, "visitor-of-expired")
        expire_tombstones()
    apply_event(worker, {"user_id": "expired", "item_id": "b4"})
    assert identity_store.read_combined_history(worker.client, "expired").decode_item_ids() == ["b4"]


@pytest.mark.parametrize("erased_id", ["account", "visitor"])
def test_events_after_erasure_of_linked_ids_with_fast_clock_survive_rebuild(worker, erased_id):
    account_id, visitor_id = user_ids = [f"{role}-{erased_id}" for role in ("account", "visitor")]
    changelog_offsets = worker.changelog.metadata.get_end_offsets(worker.changelog.describe_topic())
    records = [
        apply_event(worker, {"user_id": visitor_id, "item_id": "b1"}, skew_ms=300_000),
        apply_event(worker, {"user_id": account_id, "op": "merge", "from": visitor_id}),
        apply_event(worker, {"user_id": f"{erased_id}-{erased_id}", "op": "forget"}),
        apply_event(worker, {"user_id": account_id, "item_id": "b2"}),
    ]
    assert identity_store.read_combined_history(worker.client, account_id).decode_item_ids() == ["b2"]
    worker.client.delete_many(user_store.get_history_keys(worker.client, user_ids))
    handler = ErasureRecords(worker.client, worker.changelog, UserListWriter(worker.client, worker.holder))
    for page in worker.changelog.read_pages(changelog_offsets):
        handler.restore_records(page.values[handler.kind])
    (visitor_value,), _ = user_store.read_histories(worker.client, [visitor_id])
    assert bool(history.read_identity(visitor_value).own_erasure_cutoff_ms) == (erased_id == "visitor")
    worker.ratings_agent.apply_batch(worker.ratings_agent.decode_batch(records))
    histories = [identity_store.read_combined_history(worker.client, user_id) for user_id in user_ids]
    assert [merged.decode_item_ids() for merged in histories] == [["b2"], []]


def test_retraining_leaves_future_dated_events_to_live_signals(worker):
    apply_event(worker, {"user_id": "punctual", "item_id": "b1"})
    apply_event(worker, {"user_id": "hasty", "item_id": "b1"}, skew_ms=300_000)
    dataset = redis_export.read_dataset(worker.client, worker.holder.snapshot.catalogue.model)
    assert 0 <= get_current_time_ms() - dataset.events.times.max() < 60_000
