"""Workers without consumers or threads, on a real Redis, whose steps a test can run in any order."""

import uuid

import msgspec
import numpy as np
from aiokafka import ConsumerRecord

from warmstart.ranking.live.retention import select_recent_entries
from warmstart.schemas.lists import get_popular_key, get_user_key
from warmstart.schemas.times import DAY_MS, get_current_time_ms
from warmstart.store import list_codec
from warmstart.store.coordination import shared_state
from warmstart.store.redis.client import RedisClient
from warmstart.store.users import identity_store, user_scans
from warmstart.worker.ingest.item_processor import ItemProcessor
from warmstart.worker.ingest.rating_processor import RatingProcessor
from warmstart.worker.maintenance.heartbeat import HeartbeatJob
from warmstart.worker.refresh.item_list_writer import ItemListWriter
from warmstart.worker.refresh.signal_updater import SignalUpdater
from warmstart.worker.refresh.trending_refresh import TrendingRefreshTask
from warmstart.worker.refresh.user_scanner import UserScanner
from warmstart.worker.snapshot.holder import SnapshotHolder
from warmstart.worker.snapshot.live_signals import LiveSignals
from warmstart.worker.snapshot.membership import FleetMembership
from warmstart.worker.snapshot.model_watcher import ModelWatcher
from warmstart.worker.snapshot.snapshot_loader import SnapshotLoader

START_TIME_MS = get_current_time_ms() - DAY_MS
MAX_STEPS = 5000


class InProcessWorker:
    def __init__(self, settings, model, changelog):
        membership = FleetMembership(settings, worker_id=uuid.uuid4().hex)
        model_watcher = ModelWatcher(settings)
        self.settings = settings
        self.changelog = changelog
        self.client = RedisClient(settings)
        self.holder = SnapshotHolder()
        live_signals = LiveSignals(self.holder)
        self.loader = SnapshotLoader(
            settings,
            self.holder,
            model_watcher,
            live_signals,
            membership,
            restore_catalogue=lambda: None,
            restore_erasures=lambda _: None,
        )
        shared_state.initialise_state(self.client)
        self.loader.load_model(model)
        # No thread would publish a snapshot during a wait.
        self.holder.wait_for_version = lambda *_: self.holder.snapshot
        self.ratings_agent = RatingProcessor(
            settings, self.client, self.holder, changelog, require_restored=lambda _: None
        )
        self.items_agent = ItemProcessor(settings, self.client, self.holder, changelog, require_restored=lambda _: None)
        self.heartbeat = HeartbeatJob(settings, self.holder, model_watcher, membership)
        self.tasks = [
            SignalUpdater(settings, live_signals),
            ItemListWriter(settings, self.heartbeat),
            TrendingRefreshTask(settings, self.holder, live_signals, self.heartbeat),
            UserScanner(settings, self.holder),
        ]

    def apply_events(self, batch):
        """Apply (offset, event) pairs. A record's timestamp is `START_TIME_MS` + offset."""
        for agent, is_user_agent in ((self.ratings_agent, True), (self.items_agent, False)):
            encoded_events = [
                (offset, msgspec.json.encode(event)) for offset, event in batch if ("user_id" in event) == is_user_agent
            ]
            records = [
                ConsumerRecord("t", 0, offset, START_TIME_MS + offset, 0, None, value, None, 0, 0, ())
                for offset, value in encoded_events
            ]
            agent.apply_batch(decoded := agent.decode_batch(records))
            assert len(set(map(id, decoded.records))) == len(records)

    def run_step(self, rng):
        """Run one step of a random pending work request. Return its kind, or None if nothing is pending."""
        self.heartbeat.run_step()
        self.loader.run_step()
        snapshot = self.holder.snapshot
        progress = user_scans.read_progress(self.client)
        if pending := [(task, request) for task in self.tasks for request in task.get_requests(snapshot, progress)]:
            task, request = rng.choice(pending)
            task.run_step(request, snapshot, progress)
            return request.kind

    def run_until(self, condition, rng):
        """Run steps until `condition()` is true. Fail after `MAX_STEPS`."""
        for _ in range(MAX_STEPS):
            if condition():
                return
            self.run_step(rng)
        raise AssertionError(f"The condition is still false after {MAX_STEPS} steps")


def run_until_idle(workers, rng):
    """Run steps until no rewrite is outstanding, and no further. Return the kinds of work that ran."""
    work_kinds = set()
    for _ in range(MAX_STEPS):
        if not any(user_scans.estimate_remaining_users(workers[0].client)):
            return work_kinds - {None}
        work_kinds.add(rng.choice(workers).run_step(rng))
    raise AssertionError(
        f"List rewrites are still outstanding after {MAX_STEPS} steps: {user_scans.read_progress(workers[0].client)}"
    )


def assert_lists_match_fresh_ranking(worker, ranker, user_ids):
    """Assert that the stored lists equal those of `ranker` with signals built from `user_ids`' histories."""
    client = worker.client
    item_ids = ranker.catalogue.ids
    settings = worker.settings
    ((_, account_histories),) = identity_store.iter_account_histories(client, user_ids)
    combined = account_histories.combined
    rows = item_ids.find_encoded(combined.values.data, combined.id_starts, combined.id_ends)
    histories = worker.holder.snapshot.build_histories(combined)._replace(rows=rows)
    ranker = ranker.with_activity(select_recent_entries(histories, ranker.catalogue.model.description.learned_until))
    personal = ranker.rank(histories, settings.list_size)
    popular = ranker.rank_popular(settings.list_size)

    def read_stored(key):
        (value,) = client.get_many([key])
        return value and (list_codec.decode_list(value).items, list_codec.decode_list(value).new)

    def get_expected(lists, *position):
        return tuple(
            item_ids.get_ids(np.extract(part[position] >= 0, part[position])) for part in (lists.items, lists.new)
        )

    for domain_index, domain in enumerate(ranker.catalogue.domains):
        assert read_stored(get_popular_key(settings.prefix, domain)) == get_expected(popular, domain_index)
        for user_index, (user_id, has_lists) in enumerate(zip(user_ids, combined.has_lists(), strict=True)):
            assert read_stored(get_user_key(settings.prefix, user_id, domain)) == (
                get_expected(personal, user_index, domain_index) if has_lists else None
            )
