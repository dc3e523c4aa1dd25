"""Tests of the Lua scripts on a real Redis, in interleavings that are hard to reproduce with workers."""

import itertools
import random

import numpy as np
import pytest

from warmstart.common.errors import Unavailable, UserError
from warmstart.schemas.decoding import ItemUpdate
from warmstart.schemas.events import Item, ItemChange
from warmstart.schemas.settings import Settings
from warmstart.store.catalogue import catalogue_store, item_records
from warmstart.store.catalogue.item_records import EventStamp, ItemRecord, ReceivedItemEvent
from warmstart.store.coordination import backlog, fleet, offset_store, shared_state
from warmstart.store.history import history
from warmstart.store.history.entries import HEADER
from warmstart.store.redis.client import RedisClient
from warmstart.store.users import tombstones, user_scans, user_store

MAX_STEPS = 10_000  # bounds the loops that drive a scan
CONFIGURATION = fleet.WorkerConfiguration("fingerprint", "model", 1, "{}", "1.0", "1")


@pytest.fixture
def client(redis_url, prefix):
    client = RedisClient(Settings(redis=redis_url, prefix=prefix))
    shared_state.initialise_state(client)
    return client


def build_history(token, entries=b"an entry"):
    return bytes([token]) + history.EMPTY_HISTORY[1:] + entries


def write_test_histories(client, user_ids, expected_values, new_values, now_ms=1):
    return user_store.write_histories(
        client, user_ids, expected_values, new_values, {"books": new_values}, user_ids, now_ms
    )[0]


def build_item_record(time_ms, op=None, item_id="a"):
    update = ItemUpdate(item_id, op, None if op else Item(item_id, "books", title=f"at {time_ms}"), time_ms)
    return item_records.apply_event(
        ItemRecord(item_id), ReceivedItemEvent(update, EventStamp(time_ms, time_ms, 0, 0), "t:0", 9, False, "books")
    )


def test_history_write_conflict_rejects_history_and_lists(client):
    assert write_test_histories(client, ["ana"], [history.EMPTY_HISTORY], [build_history(1)]) == []
    assert write_test_histories(
        client, ["bo", "ana"], [history.EMPTY_HISTORY] * 2, [build_history(2), build_history(3)]
    ) == [1]
    assert user_store.read_histories(client, ["ana", "bo"])[0] == [build_history(1), build_history(2)]
    assert client.execute("GET", f"{client.prefix}:{{user:ana}}:books") == build_history(1)


def test_only_old_tombstones_without_entries_expire(client):
    def build_erased_history(active_seconds, entries=b""):
        return np.array([(1, 0, active_seconds, 1)], HEADER).tobytes() + entries

    user_ids = ["old", "recent", "back", "again"]
    write_test_histories(
        client,
        user_ids,
        [history.EMPTY_HISTORY] * 4,
        [build_erased_history(1), build_erased_history(9), build_erased_history(1), build_erased_history(1)],
    )
    user_store.reconcile_index(client, user_ids, 1)
    write_test_histories(
        client,
        user_ids[2:],
        [build_erased_history(1)] * 2,
        [build_erased_history(2, b"an entry"), build_erased_history(9)],
    )
    assert tombstones.expire_tombstones(client, 5000, 10) == 3
    assert user_store.read_histories(client, user_ids)[0] == [
        history.EMPTY_HISTORY,
        build_erased_history(9),
        build_erased_history(2, b"an entry"),
        build_erased_history(9),
    ]
    assert client.execute("ZRANGE", user_store.get_tombstones_key(client), 0, -1) == [b"recent"]


def test_large_histories_are_read_in_chunks(client, monkeypatch):
    monkeypatch.setattr(user_store, "MAX_READ_BYTES", 1000)
    stored = [build_history(1, bytes(size)) for size in (5, 400, 400, 5, 400, 2000)]
    write_test_histories(client, user_ids := list("abcdef"), [history.EMPTY_HISTORY] * 6, stored)
    chunks = list(user_store.iter_history_chunks(client, user_ids))
    assert [chunk.indices for chunk in chunks] == [[0, 3], [1, 2], [4], [5]]
    assert all(chunk.stored_values == [stored[index] for index in chunk.indices] for chunk in chunks)


def test_removed_source_is_excluded_from_backlog(client):
    backlog.record_lag(client, {"current:0": 20_000, "removed:0": 20_000})
    backlog.retain_topics(client, ["current"])
    assert backlog.is_catching_up(client)
    backlog.record_lag(client, {"current:0": 0})
    assert not backlog.is_catching_up(client)


def test_index_contains_only_users_with_entries(client):
    write_test_histories(client, ["ana", "bo"], [history.EMPTY_HISTORY] * 2, [build_history(1), build_history(1, b"")])
    user_store.reconcile_index(client, ["ana", "bo"], 2)
    assert [user_id for page in user_store.iter_indexed_users(client) for user_id in page] == ["ana"]


def test_recent_and_idle_scans_visit_each_user_once_most_recent_first(client):
    start_ms = user_scans.read_progress(client).now_ms - user_scans.RECENT_WINDOW_MS
    activity_times = {f"u{n}": start_ms + (n // 100 - 4) * 60_000 - 30_000 for n in range(1000)}
    for time_ms in set(activity_times.values()):
        user_ids = [user_id for user_id, active_at_ms in activity_times.items() if active_at_ms == time_ms]
        write_test_histories(client, user_ids, [history.EMPTY_HISTORY] * 100, [build_history(1)] * 100, time_ms)
    visited_by_shard = {}
    version = shared_state.read_state(client).version
    assert not user_scans.read_progress(client).get_available_scans(user_scans.IDLE, version)
    for job, expected_remaining in ((user_scans.RECENT, range(500, 517)), (user_scans.IDLE, [0])):
        for _ in range(MAX_STEPS):
            progress = user_scans.read_progress(client)
            if not (available := progress.get_available_scans(job, version)):
                break
            page = user_scans.lease_page(client, progress, available[0], version, 4)
            assert user_scans.lease_page(client, progress, available[0], version, 4) is None
            visited_by_shard.setdefault(page.scan.shard, []).extend(page.user_ids)
            user_scans.complete_page(client, page)
        else:
            pytest.fail(f"The {job} scan did not finish in {MAX_STEPS} pages.")
        # The estimate includes 1 for the item lists.
        assert user_scans.estimate_remaining_users(client).refreshing - 1 in expected_remaining

    assert sorted(itertools.chain(*visited_by_shard.values())) == sorted(activity_times)
    assert all(
        user_ids == sorted(user_ids, key=activity_times.get, reverse=True) for user_ids in visited_by_shard.values()
    )
    assert shared_state.read_state(client).scan_catalogue_version == version


@pytest.mark.parametrize("seed", range(4))
def test_hundred_workers_share_scans_and_take_over_expired_leases(client, seed):
    rng = random.Random(seed)
    user_ids = [f"u{n}" for n in range(1000)]
    start_ms = user_scans.read_progress(client).now_ms - user_scans.RECENT_WINDOW_MS
    for n, user_id in enumerate(user_ids):
        write_test_histories(client, [user_id], [history.EMPTY_HISTORY], [build_history(1)], start_ms + (n - 200) * 500)
    version = shared_state.read_state(client).version
    leased_pages = []
    visited = []
    max_leased_count = 0
    clock_offset_ms = 0
    for _ in range(MAX_STEPS):
        progress = user_scans.read_progress(client)
        if not progress.get_lagging_scans(user_scans.IDLE, version):
            break
        progress = progress._replace(now_ms=progress.now_ms + clock_offset_ms)
        # A page is completed or abandoned between another worker's read and its lease.
        if leased_pages and (len(leased_pages) == 100 or rng.random() < 0.2):
            page = leased_pages.pop(rng.randrange(len(leased_pages)))
            if rng.random() < 0.9:
                visited += page.user_ids
                user_scans.complete_page(client, page)
        available = progress.get_available_scans(user_scans.RECENT, version) + progress.get_available_scans(
            user_scans.IDLE, version
        )
        if available and (page := user_scans.lease_page(client, progress, available[0], version, rng.randint(1, 6))):
            leased_pages.append(page)
        max_leased_count = max(max_leased_count, len(leased_pages))
        clock_offset_ms += shared_state.LEASE_MS * (not leased_pages)
    else:
        pytest.fail(f"The scans did not finish in {MAX_STEPS} steps.")
    assert max_leased_count == 100
    assert sorted(visited) == sorted(user_ids)


def test_user_marked_again_stays_stale(client):
    user_scans.mark_stale(client, ["ana", "bo"])
    markers = user_scans.sample_stale_users(client, 10)
    user_scans.mark_stale(client, ["bo"])
    user_scans.clear_stale_users(client, markers)
    assert list(user_scans.sample_stale_users(client, 10)) == ["bo"]


def test_item_event_merge_is_order_independent(client):
    steps = [(1, None), (2, "delete"), (3, None), (4, "unblock"), (5, "block")]
    orders = {f"i{n}": order for n, order in enumerate(itertools.permutations(steps))}
    catalogue_store.merge_records(
        client, [build_item_record(*step, item_id) for item_id, order in orders.items() for step in order * 2]
    )
    expected = [ItemChange(item_id, Item(item_id, "books", title="at 3"), False, True, 1) for item_id in orders]
    assert catalogue_store.read_item_changes(client, list(orders)) == expected


def test_no_op_event_does_not_advance_catalogue_version(client):
    catalogue_store.merge_records(client, [build_item_record(5)])
    catalogue_version = shared_state.read_state(client).catalogue_version
    catalogue_store.merge_records(client, [build_item_record(5), build_item_record(4, "delete")])
    assert shared_state.read_state(client).catalogue_version == catalogue_version


def test_changes_are_paged_without_gaps(client):
    item_ids = [f"i{n}" for n in range(2000)]
    catalogue_store.merge_records(client, [build_item_record(1, item_id=item_id) for item_id in item_ids])
    assert [change.item_id for page in catalogue_store.iter_changes(client) for change in page.changes] == item_ids


def test_item_record_write_conflict_is_reported(client):
    stored = catalogue_store.read_records(client, ["a", "b"])
    catalogue_store.merge_records(client, [build_item_record(2, "delete")])
    assert catalogue_store.write_edits(
        client, stored, stored.build_edits([build_item_record(1), build_item_record(1, item_id="b")])
    ) == {"a"}
    assert [change.deleted for change in catalogue_store.read_item_changes(client, ["a", "b"])] == [True, False]


def test_offsets_migrate_from_format_1_but_reset_for_recreated_topic(client):
    client.execute("HSET", f"{client.prefix}:offsets:{{0}}", "t:0", 5, "t:1", 7)
    assert offset_store.register_partitions(client, ["t:0:first"]) == ({"t:0:first": 5}, set())
    assert offset_store.register_partitions(client, ["t:0:second", "t:1:"]) == (
        {"t:0:second": 0, "t:1:": 7},
        {"t:0:second"},
    )


def test_offsets_do_not_advance_after_data_loss(client):
    offset_store.register_partitions(client, ["t:0"])
    offset_store.reset_offsets(client, {"t:0": 5, "t:1": 3})
    assert offset_store.advance_offsets(client, {"t:0": 5}, {"t:0": 9})
    assert offset_store.advance_offsets(client, {"t:0": 5}, {"t:0": 7})  # a worker that resumes after a pause
    assert not offset_store.advance_offsets(client, {"t:0": 12}, {"t:0": 20})
    assert offset_store.read_offsets(client, ["t:0", "t:1"]) == [9, 0]


def test_write_after_expired_term_makes_successor_restart(client):
    first_term = fleet.send_heartbeat(client, "one", CONFIGURATION, [])
    assert fleet.send_heartbeat(client, "two", CONFIGURATION, []) is None
    shared_state.release_writer_lease(client, "one")
    second_term = fleet.send_heartbeat(client, "two", CONFIGURATION, [])
    assert shared_state.confirm_item_lists_write(client, second_term, shared_state.read_state(client).catalogue_version)
    assert not shared_state.confirm_item_lists_write(client, first_term)
    assert shared_state.read_state(client).item_lists_version == 0
    assert fleet.send_heartbeat(client, "two", CONFIGURATION, []) not in (None, first_term, second_term)


def test_catalogue_merge_fails_when_state_is_missing(client):
    client.execute("DEL", client.get_shared_key("state"))
    with pytest.raises(Unavailable):
        catalogue_store.merge_records(client, [build_item_record(1)])


def test_unknown_state_format_error_names_prefix_and_format(client):
    client.execute("HSET", client.get_shared_key("state"), "format", 99)
    for open_state in (shared_state.initialise_state, shared_state.require_state):
        with pytest.raises(UserError, match=f"{client.prefix} .* has format 99"):
            open_state(client)


@pytest.mark.parametrize("url", ["localhost:6379", "redis://:se/cret@127.0.0.1", "redis://:se#cret@127.0.0.1"])
def test_invalid_url_error_omits_password(url):
    with pytest.raises(UserError, match="is not a URL") as error_info:
        RedisClient(Settings(redis=url))
    assert "cret" not in str(error_info.value)


def test_state_attributes_map_to_the_stored_hash_fields():
    assert " ".join(shared_state.HASH_FIELDS) == (
        "incarnation model domains user_lists popular_lists epoch clock removal started erasures item_lists "
        "item_signals item_removals activity assessed noticed swapped refresh_started impressions"
    )
