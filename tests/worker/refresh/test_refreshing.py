"""Tests what triggers a scan and what it writes, with in-process workers on a real Redis."""

import random

import msgspec
import pytest

from tests.support.in_process_worker import InProcessWorker, assert_lists_match_fresh_ranking, run_until_idle
from tests.support.models import make_ranker
from tests.support.workload import get_sample
from warmstart.schemas.lists import get_popular_key, get_user_key
from warmstart.schemas.settings import Settings
from warmstart.store import list_codec
from warmstart.store.coordination import activity_feed, shared_state
from warmstart.store.users import user_scans
from warmstart.worker.refresh.user_scanner import UserScanner
from warmstart.worker.scheduler import WorkKind

USER_IDS = [f"u{n}" for n in range(20)]
SCAN_WORK_KINDS = {
    WorkKind.SIGNALS,
    WorkKind.RECENT_USERS,
    WorkKind.IDLE_USERS,
    WorkKind.ITEM_LISTS,
    WorkKind.ITEM_REFRESH,
}


class Fleet:
    """Two in-process workers that share a prefix."""

    def __init__(self, settings, model, changelog):
        self.workers = [InProcessWorker(settings, model, changelog) for _ in range(2)]
        self.first, self.second = self.workers
        self.client = self.first.client
        self._model = model
        self._rng = random.Random(0)
        self._next_offset = 0

    def apply_events(self, *events, to=None):
        (to or self.first).apply_events(list(enumerate(events, self._next_offset)))
        self._next_offset += len(events)
        return self

    def run_until_idle(self, *workers):
        return run_until_idle(workers or self.workers, self._rng)

    def read_list(self, user, domain="books"):
        """Return the stored list of `user` in `domain`, or the popular list if `user` is None."""
        prefix = self.client.prefix
        (stored_value,) = self.client.get_many(
            [get_user_key(prefix, user, domain) if user else get_popular_key(prefix, domain)]
        )
        return stored_value and list_codec.decode_list(stored_value)

    def assert_lists_up_to_date(self, *extra_user_ids):
        assert_lists_match_fresh_ranking(self.first, make_ranker(self._model), [*USER_IDS, *extra_user_ids])


@pytest.fixture
def fleet(redis_url, prefix, model_directory, model, changelog):
    fleet = Fleet(Settings(redis=redis_url, prefix=prefix, model=str(model_directory)), model, changelog)
    fleet.apply_events(
        *({"user_id": user, "item_id": f"b{n}", "timestamp": "2001-01-01"} for n, user in enumerate(USER_IDS))
    )
    fleet.run_until_idle()
    return fleet


def make_view_events(item, users):
    return [{"user_id": user, "item_id": item} for user in users]


def test_changes_that_affect_no_list_start_no_scan(fleet):
    fleet.apply_events(
        *msgspec.to_builtins(get_sample().items[:20]), {"op": "patch", "item_id": "b1", "attributes": {"price": 3}}
    )
    fleet.apply_events(
        {"op": "unblock", "item_id": "b2"}, {"user_id": "u1", "item_id": "b40", "timestamp": "2001-01-02"}
    )
    assert not fleet.run_until_idle() & SCAN_WORK_KINDS
    fleet.apply_events({"op": "patch", "item_id": "b1", "title": "Revised"})
    assert fleet.run_until_idle() >= {WorkKind.SIGNALS, WorkKind.RECENT_USERS, WorkKind.ITEM_LISTS}


def test_reverted_change_seen_by_only_one_worker_is_undone_in_lists(fleet):
    top_item_id = fleet.read_list(None).items[0]
    fleet.apply_events({"op": "block", "item_id": top_item_id}).run_until_idle(fleet.first)
    assert top_item_id not in fleet.read_list("u1").items
    fleet.apply_events({"op": "unblock", "item_id": top_item_id})
    fleet.second.loader.run_step()
    assert (
        shared_state.read_state(fleet.client).last_effective_version
        == shared_state.read_state(fleet.client).catalogue_version
    )
    fleet.run_until_idle()
    fleet.assert_lists_up_to_date()


def test_other_users_likes_refresh_idle_users_and_unchanged_lists_are_not_written(fleet):
    new_user_ids = [f"fan{n}" for n in range(30)]
    item = "b77"
    assert item not in fleet.read_list(None).items[:3]
    fleet.apply_events(*make_view_events(item, new_user_ids))
    assert (
        user_scans.estimate_remaining_users(fleet.client).pending
        == 0
        < user_scans.estimate_remaining_users(fleet.client).refreshing
    )
    fleet.run_until_idle()
    assert fleet.read_list(None).items[0] == item
    fleet.assert_lists_up_to_date(*new_user_ids)

    initial_lists = [fleet.read_list(user) for user in USER_IDS]
    assert WorkKind.RECENT_USERS in fleet.apply_events(*make_view_events("unknown", new_user_ids[:1])).run_until_idle()
    unchanged = [
        (old_list, new_list)
        for old_list, new_list in zip(initial_lists, map(fleet.read_list, USER_IDS), strict=True)
        if old_list.items == new_list.items
    ]
    assert any(old_list == new_list for old_list, new_list in unchanged)

    fleet.apply_events(*({"op": "forget", "user_id": user_id} for user_id in new_user_ids)).run_until_idle()
    assert item not in fleet.read_list(None).items[:3]
    fleet.assert_lists_up_to_date()


def test_write_with_outdated_signals_after_final_scan_is_marked_stale(fleet):
    fleet.apply_events(*make_view_events("b77", USER_IDS[:15])).run_until_idle(fleet.first)
    fleet.apply_events({"user_id": "u19", "item_id": "b41", "timestamp": "2001-01-02"}, to=fleet.second)
    assert user_scans.estimate_remaining_users(fleet.client).refreshing == 1
    assert fleet.run_until_idle(fleet.first) == {WorkKind.STALE_USERS}
    fleet.assert_lists_up_to_date()


def test_truncated_feed_triggers_full_read(fleet, monkeypatch):
    monkeypatch.setattr(activity_feed, "GENERATION_BYTES", 20)
    initial_version = shared_state.read_state(fleet.client).version
    for user in USER_IDS:
        fleet.apply_events(*make_view_events("b77", [user]))
    assert fleet.client.execute("XLEN", fleet.client.get_shared_key("feed")) <= 6
    assert activity_feed.read_changed_users(fleet.client, initial_version) is None
    fleet.run_until_idle()
    fleet.assert_lists_up_to_date()


def test_merged_visitor_and_account_count_as_one_like(fleet):
    fleet.apply_events(*make_view_events("b77", ["visitor", "u1"])).run_until_idle()
    fleet.apply_events({"op": "merge", "user_id": "u1", "from": "visitor"}).run_until_idle()
    fleet.assert_lists_up_to_date("visitor")
    fleet.first.run_step(random.Random(0))
    snapshot = fleet.first.holder.snapshot
    (row,) = snapshot.catalogue.ids.get_rows(["b77"])
    assert snapshot.ranker.live.counts.likes[row] == snapshot.catalogue.model.popularity.likes[row] + 1


def test_items_resent_with_corrected_domain_reach_idle_users(fleet):
    for domain in ("podcats", "podcasts"):
        fleet.apply_events(
            *({"item_id": f"p{n}", "domain": domain, "title": f"Comets {n}"} for n in range(3))
        ).run_until_idle()
    assert sorted(fleet.read_list("u1", "podcasts").items) == ["p0", "p1", "p2"]
    assert fleet.read_list("u1", "podcats") is None


def test_trending_item_reaches_high_affinity_users_without_scan(fleet):
    fleet.apply_events({"item_id": "hit", "domain": "books"}, *make_view_events("b3", ["ana"])).run_until_idle()
    assert "hit" not in fleet.read_list("ana").items[:5]
    new_user_ids = [f"fan{n}" for n in range(30)]
    fleet.apply_events(*make_view_events("b3", new_user_ids), *make_view_events("hit", new_user_ids))
    for worker in fleet.workers:
        worker.tasks = [task for task in worker.tasks if not isinstance(task, UserScanner)]
    work_kinds = {worker.run_step(random.Random(n)) for n in range(40) for worker in fleet.workers}
    assert WorkKind.FITTING_USERS in work_kinds
    assert "hit" in fleet.read_list("ana").items[:5]
