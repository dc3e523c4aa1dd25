"""Profiles and merges, tested through the rating processor in process against a real Redis Cluster."""

import functools
import itertools
import random
import uuid
from collections import defaultdict
from contextlib import ExitStack

import msgspec
import pytest
from aiokafka import ConsumerRecord

from tests.support.in_process_worker import (
    START_TIME_MS,
    InProcessWorker,
    assert_lists_match_fresh_ranking,
    run_until_idle,
)
from tests.support.models import make_ranker
from tests.support.redis_servers import start_single_node_cluster, wait_for_cluster
from tests.support.reference_identities import (
    USER_IDS,
    compute_erasure_times,
    compute_expected_accounts,
    generate_ordered_events,
    generate_random_events,
    resolve_accounts,
)
from warmstart.cli import redis_export
from warmstart.cli.commands import forget
from warmstart.demo.servers import PrivateRedis
from warmstart.ranking.model import versions
from warmstart.schemas import limits
from warmstart.schemas.events import Profile
from warmstart.schemas.lists import get_user_key
from warmstart.schemas.settings import Settings
from warmstart.schemas.times import DAY_MS, get_current_time_ms
from warmstart.store import list_codec
from warmstart.store.history.entries import HEADER_SIZE, HistoryStatus, encode_section, get_history_status
from warmstart.store.redis.client import RedisClient
from warmstart.store.users import identity_store, link_graph, user_store
from warmstart.worker.ingest.rating_processor import RatingProcessor
from warmstart.worker.lists.user_lists import UserListWriter
from warmstart.worker.maintenance import expiry
from warmstart.worker.recovery.erasure_records import ErasureRecords
from warmstart.worker.recovery.identity_records import IdentityRecords

MAX_BATCH_ATTEMPTS = 1000
load_model_cached = functools.cache(versions.load_model)


class FakeChangelog:
    """Records every value written to it, and the values that would remain after compaction."""

    def __init__(self, real_changelog):
        self.written = defaultdict(list)
        self.retained = defaultdict(set)
        self.metadata = real_changelog.metadata

    def write_records(self, kind, values):
        self.written[kind] += values
        self.retained[kind].update(values)

    def write_tombstones(self, kind, values):
        self.retained[kind].difference_update(values)


class CrashError(Exception):
    pass


class IdentityWorker(InProcessWorker):
    def __init__(self, url, model_directory, changelog, **settings):
        config = Settings(redis=url, prefix=f"test-{uuid.uuid4().hex}", model=str(model_directory), **settings)
        super().__init__(config, load_model_cached(model_directory), changelog)
        self._offsets = itertools.count()

    def create_processor(self, client):
        return RatingProcessor(self.settings, client, self.holder, self.changelog, require_restored=lambda _: None)

    def send_events(self, *events, processor=None):
        """Apply `events` as one batch, and return the reasons of any dead letters."""
        processor = processor or self.ratings_agent
        encode = msgspec.json.encode
        records = [
            ConsumerRecord("t", 0, next(self._offsets), get_current_time_ms(), 0, None, encode(event), None, 0, 0, ())
            for event in events
        ]
        return [
            dead_letter.reason for dead_letter in processor.apply_batch(processor.decode_batch(records)).dead_letters
        ]

    def get_film_list(self, user_id):
        [value] = self.client.get_many([get_user_key(self.settings.prefix, user_id, "films")])
        return value and list_codec.decode_list(value).items

    def get_item_ids(self, user_id):
        history_size = self.settings.history_size
        return identity_store.read_combined_history(self.client, user_id, history_size).decode_item_ids()

    def get_indexed_ids(self):
        return {user_id for page in user_store.iter_indexed_users(self.client) for user_id in page}

    def get_stored_ids(self, user_ids):
        return {
            user_id
            for user_id, record in link_graph.read_identity_records(self.client, user_ids).items()
            if any(record.value)
        }

    def assert_matches_reference(self, events):
        expected = compute_expected_accounts(events)
        owner_by_id = resolve_accounts(events)
        records = link_graph.read_identity_records(self.client, USER_IDS)
        erased_at_ms = compute_erasure_times(events)
        for user_id in USER_IDS:
            history = identity_store.read_combined_history(self.client, user_id)
            assert self.get_item_ids(user_id) == history.decode_item_ids()  # the cached summary, and a full read
            reference = expected.get(owner_by_id[user_id])
            assert (identity_store.resolve_owner_id(self.client, user_id), records[user_id].erasure_cutoff_ms) == (
                owner_by_id[user_id],
                erased_at_ms[user_id] + 1,
            )
            assert list(zip(history.decode_item_ids(), history.interaction_counts, strict=True)) == list(
                reference.items.items() if reference else ()
            )
            assert (history.get_profiles()[0].interests if history.get_profiles() else ()) == (
                reference.interests if reference else ()
            )
            assert (get_history_status(records[user_id].value) == HistoryStatus.MERGED) == (
                owner_by_id[user_id] != user_id
            )
        [(_, account_histories)] = identity_store.iter_account_histories(self.client, USER_IDS)
        assert account_histories.combined.has_lists().tolist() == [user_id in expected for user_id in USER_IDS]
        snapshot = self.holder.snapshot
        ranked = snapshot.ranker.rank(snapshot.build_histories(account_histories.combined), self.settings.list_size)
        for user_id, rows in zip(USER_IDS, ranked.items[:, snapshot.catalogue.domains.index("films")], strict=True):
            assert self.get_film_list(user_id) == (
                snapshot.catalogue.ids.get_ids(rows) if user_id in expected else None
            )
        # An event that races with a merge may put the merged id back into the index, until the next scan.
        stale_index_ids = [user_id for user_id in self.get_indexed_ids() if owner_by_id[user_id] != user_id]
        UserListWriter(self.client, self.holder).rewrite_lists(stale_index_ids)
        assert (
            self.get_indexed_ids()
            == {user_id for user_id in USER_IDS if get_history_status(records[user_id].value) == HistoryStatus.USER}
            >= set(expected)
        )


class FaultInjectingClient(RedisClient):
    """A Redis client that, between any two commands, may crash or call `interleave` to run another worker."""

    def __init__(self, settings, rng, interleave):
        super().__init__(settings)
        self.rng = rng
        self.interleave = interleave

    def execute_stages(self, *stages):
        replies = []
        for stage in stages:
            replies_by_index = {}
            for index in self.rng.sample(range(len(stage)), len(stage)):  # cluster nodes reply in any order
                if (draw := self.rng.random()) < 0.01:
                    raise CrashError
                if draw > 0.96:
                    self.interleave()
                [replies_by_index[index]] = super().execute_stages([stage[index]])
            replies += [replies_by_index[index] for index in range(len(stage))]
        return replies


@pytest.fixture(scope="module")
def cluster_url(tmp_path_factory):
    """A one-node Redis Cluster, which rejects cross-slot commands as a larger one would."""
    with ExitStack() as servers:
        directory = tmp_path_factory.mktemp("cluster")
        wait_for_cluster(
            server := start_single_node_cluster(
                lambda *arguments: servers.enter_context(PrivateRedis(directory, *arguments))
            )
        )
        yield server.url


@pytest.fixture
def worker(redis_url, model_directory, changelog):
    return IdentityWorker(redis_url, model_directory, changelog)


def make_view(user, item, **fields):
    return {"user_id": user, "item_id": item, **fields}


def make_merge(account, visitor, **fields):
    return {"op": "merge", "user_id": account, "from": visitor, **fields}


def make_profile(user, **fields):
    return {"op": "profile", "user_id": user, **fields}


@pytest.mark.parametrize("seed", range(24))
def test_result_depends_only_on_event_set_despite_crashes_and_races(cluster_url, model_directory, changelog, seed):
    """Most seeds run without live signals, whose user scan would repair any list that an event had missed."""
    worker = IdentityWorker(cluster_url, model_directory, changelog)
    rng = random.Random(seed)
    uses_live_signals = seed < 4
    events = list(generate_random_events(rng, rng.randint(8, 30), START_TIME_MS))
    pending = events + rng.sample(events, len(events) // 4)

    def pop_batch():
        rng.shuffle(pending)
        return [pending.pop() for _ in range(min(rng.randint(1, 4), len(pending)))]

    def run_other_worker():
        worker.run_step(rng) if uses_live_signals and rng.random() < 0.5 else worker.send_events(*pop_batch())

    faulty_processor = worker.create_processor(FaultInjectingClient(worker.settings, rng, run_other_worker))
    for _ in range(MAX_BATCH_ATTEMPTS):
        if not (batch := pop_batch()):
            break
        try:
            worker.send_events(*batch, processor=faulty_processor)
        except CrashError:
            pending += batch
    assert not pending, f"{len(pending)} events remain after {MAX_BATCH_ATTEMPTS} attempts"
    if uses_live_signals:
        run_until_idle([worker], rng)
        assert_lists_match_fresh_ranking(worker, make_ranker(load_model_cached(model_directory)), USER_IDS)
    worker.assert_matches_reference(events)


@pytest.mark.parametrize("seed", range(2))
def test_changelog_retains_exactly_the_current_profiles_and_merges(redis_url, model_directory, changelog, seed):
    worker = IdentityWorker(redis_url, model_directory, fake_changelog := FakeChangelog(changelog))
    rng = random.Random(seed)
    events = list(generate_random_events(rng, 70, START_TIME_MS))
    for event in rng.sample(events, 10) + events + rng.sample(events, 20):
        worker.send_events(event)
    dumped = {
        value for page in IdentityRecords(worker.client, worker.holder, fake_changelog).dump_records() for value in page
    }
    assert fake_changelog.retained["person"] == dumped < set(fake_changelog.written["person"])

    rebuilt = IdentityWorker(redis_url, model_directory, fake_changelog)
    identity_records = IdentityRecords(rebuilt.client, rebuilt.holder, fake_changelog)
    handlers = identity_records, ErasureRecords(rebuilt.client, rebuilt.changelog, identity_records.user_lists)
    records = [(handler, value) for handler in handlers for value in fake_changelog.written[handler.kind]]
    for handler, value in rng.sample(records, len(records)):
        handler.restore_records([value])
    rebuilt.assert_matches_reference([event for event in events if "item_id" not in event])
    assert fake_changelog.retained["person"] == dumped


@pytest.mark.parametrize("seed", range(12))
def test_erasures_of_shared_and_unmerged_visitors_match_reference_in_any_batches(worker, seed):
    rng = random.Random(seed)
    events = list(generate_ordered_events(rng, 40, START_TIME_MS))
    erasures = [event for event in events if event.get("op") == "forget"]
    events = [event for event in events if event not in erasures[:-1]]  # a later merge passes on only the last
    boundaries = [0, *sorted(rng.sample(range(1, 40), seed)), 40]
    for start, end in itertools.pairwise(boundaries):
        worker.send_events(*events[start:end])
    worker.assert_matches_reference(events)


def test_account_lists_equal_those_of_user_with_combined_history(worker):
    views = [("v1", "b1"), ("ana", "b2"), ("v2", "f130")]
    for user in (None, "twin"):
        worker.send_events(
            *(
                make_view(user or viewer_id, item, timestamp=START_TIME_MS + n)
                for n, (viewer_id, item) in enumerate(views)
            )
        )
    assert worker.get_film_list("ana") != worker.get_film_list("twin")
    worker.send_events(make_merge("v1", "v2"), make_merge("ana", "v1"), make_merge("ana", "ana"))
    assert (worker.get_film_list("ana"), worker.get_film_list("v1"), worker.get_film_list("v2")) == (
        worker.get_film_list("twin"),
        None,
        None,
    )
    assert worker.get_indexed_ids() == {"ana", "twin"}


def test_later_merge_reassigns_visitor_and_its_erasure_covers_neither_account(worker):
    worker.send_events(
        make_view("ana", "b1", timestamp=START_TIME_MS),
        make_view("twin", "b1", timestamp=START_TIME_MS),
        make_merge("ana", "phone"),
    )
    worker.send_events(make_view("tablet", "f130"), make_merge("phone", "tablet", timestamp=START_TIME_MS))
    assert worker.get_film_list("ana") != worker.get_film_list("twin")
    worker.send_events(make_merge("bo", "tablet", timestamp=START_TIME_MS + 1))
    assert (
        worker.get_film_list("ana"),
        identity_store.read_combined_history(worker.client, "bo").decode_item_ids(),
    ) == (worker.get_film_list("twin"), ["f130"])
    worker.send_events({"op": "forget", "user_id": "tablet"})
    assert (worker.get_film_list("ana"), worker.get_film_list("bo")) == (worker.get_film_list("twin"), None)


def test_erasing_account_retains_other_account_on_shared_device(worker):
    worker.send_events(
        make_view("ana", "b1"),
        make_view("bo", "b2"),
        make_view("tablet", "b3"),
        make_merge("ana", "tablet"),
        make_merge("bo", "tablet"),
    )
    worker.send_events({"op": "forget", "user_id": "ana"})
    assert (identity_store.read_combined_history(worker.client, "bo").decode_item_ids(), worker.get_indexed_ids()) == (
        ["b2"],
        {"bo"},
    )
    assert sorted(link_graph.find_erasure_targets(worker.client, "ana")) == ["ana", "tablet"]
    assert sorted(link_graph.find_erasure_targets(worker.client, "tablet")) == ["tablet"]


def test_erasure_of_visitor_shared_by_many_accounts_erases_none_of_them(worker, capsys):
    accounts = [f"account{n}" for n in range(300)]
    worker.send_events(*(make_view(user_id, "b1") for user_id in accounts), make_view("kiosk", "b2"))
    worker.send_events(*(make_merge(account, "kiosk") for account in accounts), {"op": "forget", "user_id": "kiosk"})
    worker.send_events(make_merge("account0", "kiosk", timestamp=get_current_time_ms() + 1000))
    assert {tuple(worker.get_item_ids(account)) for account in accounts} == {("b1",)}
    forget.print_erased_ids(worker.client, "kiosk")
    assert capsys.readouterr().out.splitlines() == [
        "Erased kiosk from Redis.",
        "Accounts that shared this id and keep their own events: 300. Erase an account by its own id.",
    ]


@pytest.mark.parametrize("is_merge_late", [False, True])
def test_erasure_of_visitor_extends_to_its_only_account_and_survives_rebuild(
    redis_url, model_directory, changelog, capsys, is_merge_late
):
    worker = IdentityWorker(redis_url, model_directory, fake_changelog := FakeChangelog(changelog))
    views = [make_view(user_id, "b1", timestamp=START_TIME_MS) for user_id in ("ana", "phone", "laptop", "bo")]
    worker.send_events(*views, make_merge("ana", "laptop", timestamp=START_TIME_MS))
    events = [
        make_merge("ana", "phone", timestamp=START_TIME_MS),
        {"op": "forget", "user_id": "phone", "timestamp": START_TIME_MS + 1},
    ]
    for event in events[::-1] if is_merge_late else events:
        worker.send_events(event)
    forget.print_erased_ids(worker.client, "phone")
    assert capsys.readouterr().out.split()[1::4] == ["phone", "ana", "laptop"]
    worker.send_events(make_merge("bo", "phone"))

    rebuilt = IdentityWorker(redis_url, model_directory, fake_changelog)
    identity_records = IdentityRecords(rebuilt.client, rebuilt.holder, fake_changelog)
    for handler in (identity_records, ErasureRecords(rebuilt.client, rebuilt.changelog, identity_records.user_lists)):
        handler.restore_records(list(fake_changelog.retained[handler.kind]))
    rebuilt.send_events(*views)
    for target in (worker, rebuilt):
        assert [target.get_item_ids(user_id) for user_id in ("ana", "laptop", "bo")] == [[], [], ["b1"]]


def test_unmerge_returns_each_id_its_own_events_and_ends_shared_erasure(worker):
    worker.send_events(make_view("ana", "b1"), make_view("twin", "b1"), make_view("bo", "f130"))
    visitor_list = worker.get_film_list("bo")
    worker.send_events(make_merge("ana", "bo"))
    assert (worker.get_item_ids("bo"), worker.get_film_list("bo")) == (worker.get_item_ids("ana"), None)
    worker.send_events(unmerge := make_merge("ana", "bo") | {"op": "unmerge"})
    assert (worker.get_film_list("ana"), worker.get_film_list("bo")) == (worker.get_film_list("twin"), visitor_list)
    exported = [(event.user_id, event.item_id) for event in redis_export.iter_rating_events(worker.client, None, {})]
    assert sorted(exported) == [("ana", "b1"), ("bo", "f130"), ("twin", "b1")]
    worker.send_events(make_merge("ana", "bo"))
    worker.send_events(unmerge, {"op": "forget", "user_id": "ana"})
    assert (worker.get_film_list("ana"), worker.get_film_list("bo")) == (None, visitor_list)


def test_merges_with_placeholder_ids_are_dead_lettered(redis_url, model_directory, changelog):
    worker = IdentityWorker(redis_url, model_directory, changelog, anonymous_ids=("0",))
    assert worker.send_events(make_merge("undefined", "v1"), make_merge("ana", "NULL"), make_merge("ana", 0)) == [
        "user_id is the placeholder 'undefined', which cannot take part in a merge",
        "from is the placeholder 'NULL', which cannot take part in a merge",
        "from is in anonymous_ids, and so cannot take part in a merge",
    ]
    assert worker.get_stored_ids(["undefined", "v1", "ana", "NULL", "0"]) == set()


def test_changelog_records_of_profiles_and_merges_keep_the_bytes_of_format_2(redis_url, model_directory, changelog):
    """A record's key is the digest of these bytes, so other bytes could not delete an older record."""
    worker = IdentityWorker(redis_url, model_directory, fake_changelog := FakeChangelog(changelog))
    worker.send_events(
        make_merge("ana", "v1", timestamp=10**12), make_profile("ana", interests=["chess"], timestamp=10**12)
    )
    assert fake_changelog.written["person"] == [
        b'["v1",[{},-1,{"ana":1000000000000},{},0,false]]',
        b'["ana",[{"interests":["chess"]},1000000000000,{},{},0,false]]',
    ]


def test_links_stored_in_format_2_still_count_and_are_erased(worker):
    """In that format an identity has six fields, and an account's holds all of its visitors."""
    worker.send_events(make_view("ana", "b1"), make_view("v1", "b2"), make_view("v2", "b3"))
    sections = {
        "ana": (HistoryStatus.USER, [{}, -1, {}, {"v1": START_TIME_MS, "v2": START_TIME_MS}, 0, False]),
        **dict.fromkeys(["v1", "v2"], (HistoryStatus.MERGED, [{}, -1, {"ana": START_TIME_MS}, {}, 0, True])),
    }
    keys = user_store.get_history_keys(worker.client, list(sections))
    values = [
        value[:HEADER_SIZE] + encode_section(status, msgspec.msgpack.encode(fields)) + value[HEADER_SIZE:]
        for value, (status, fields) in zip(worker.client.get_many(keys), sections.values(), strict=True)
    ]
    worker.client.set_many(keys, values)
    assert sorted(worker.get_item_ids("v1")) == ["b1", "b2", "b3"]
    worker.send_events(make_view("v1", "b4"))
    worker.send_events(make_merge("bo", "v2"))
    assert (sorted(worker.get_item_ids("ana")), worker.get_item_ids("bo")) == (["b1", "b2", "b4"], ["b3"])
    worker.send_events({"op": "forget", "user_id": "ana"})
    assert [worker.get_item_ids(user_id) for user_id in sections] == [[], [], []]


class CountingClient(RedisClient):
    """Counts round trips, and the approximate bytes of commands and replies."""

    round_trip_count = 0
    byte_count = 0

    def execute_stages(self, *stages):
        replies = super().execute_stages(*stages)
        self.round_trip_count += any(stages)
        self.byte_count += len(msgspec.msgpack.encode([stages, replies], enc_hook=str))
        return replies


def measure_events(worker, *events):
    client = CountingClient(worker.settings)
    assert worker.send_events(*events, processor=worker.create_processor(client)) == []
    return client


def test_chains_of_merges_take_few_round_trips(worker):
    worker.send_events(*(make_view(f"{chain}-{n}", f"b{n}") for chain in range(10) for n in range(31)))
    merges = [make_merge(f"{chain}-{n + 1}", f"{chain}-{n}") for chain in range(10) for n in range(30)]
    assert measure_events(worker, *merges).round_trip_count < 50
    assert len(worker.get_item_ids("0-0")) == 31


def test_cost_of_event_does_not_grow_with_visitors_or_claims(worker):
    for name, count in (("small", 30), ("large", 1100)):
        visitors = [f"{name}-visitor{n}" for n in range(count)]
        worker.send_events(*(make_view(visitor, "b1", timestamp=START_TIME_MS) for visitor in visitors))
        assert worker.send_events(*(make_merge(name, visitor) for visitor in visitors)) == []
    for make_event in (
        lambda name: make_view(name, "b2"),
        lambda name: make_view(f"{name}-visitor0", "b3"),
        lambda name: make_merge(name, f"{name}-new"),
    ):
        small, large = (measure_events(worker, make_event(name)).byte_count for name in ("small", "large"))
        assert large < 1.2 * small
    worker.send_events(*(make_merge(f"account{n}", "kiosk") for n in range(999)))
    assert measure_events(worker, make_merge("last", "kiosk")).byte_count < 150_000


def test_profile_without_history_produces_lists_and_is_passed_to_ranker(worker):
    worker.send_events(
        make_profile("ana", interests=["chess"], attributes={"age": 15}, timestamp=START_TIME_MS), make_view("bo", "b1")
    )
    assert len(worker.get_film_list("ana")) == 30
    [(_, both_users)] = identity_store.iter_account_histories(worker.client, ["bo", "ana"])
    [(_, user_without_profile)] = identity_store.iter_account_histories(worker.client, ["bo"])
    assert worker.holder.snapshot.build_histories(both_users.combined).profiles == [
        None,
        Profile(("chess",), {"age": 15}),
    ]
    assert worker.holder.snapshot.build_histories(user_without_profile.combined).profiles is None
    worker.send_events(make_profile("ana"))
    assert worker.get_film_list("ana") is None


def test_export_of_linked_id_covers_whole_identity_and_can_be_resent(worker, redis_url, model_directory, changelog):
    worker.send_events(
        make_view("v1", "b1", weight=2.5, hide=False, timestamp=START_TIME_MS),
        make_view("ana", "b1", timestamp=START_TIME_MS + 1),
        make_view("bo", "b2"),
        make_profile("ana", interests=["chess"], attributes={"regions": ["uk"]}),
        make_merge("ana", "v1"),
    )
    exported = msgspec.to_builtins(list(redis_export.iter_rating_events(worker.client, "v1", {})))
    assert [{name: event[name] for name in event if name != "timestamp"} for event in exported] == [
        make_view("ana", "b1", weight=2.5, hide=False),
        make_view("ana", "b1"),
        make_profile("ana", interests=["chess"], attributes={"regions": ["uk"]}),
        make_merge("ana", "v1"),
    ]
    fresh_worker = IdentityWorker(redis_url, model_directory, changelog)
    for target in (fresh_worker, worker):
        target.send_events(*exported)
        assert msgspec.to_builtins(list(redis_export.iter_rating_events(target.client, "ana", {}))) == exported
    ratings = redis_export.read_dataset(worker.client, worker.holder.snapshot.catalogue.model).ratings
    assert sorted(zip(ratings.interaction_counts, ratings.amounts, strict=True)) == [(1, 1), (2, 3.5)]


def test_accounts_with_large_visitor_histories_are_read_in_chunks(worker, monkeypatch):
    items = [f"{n:0900}" for n in range(12)]
    accounts = [f"account{n}" for n in range(5)]
    visitors = {f"{account}-{n}": account for account in accounts for n in range(3)}
    worker.send_events(*(make_view(name, name + item) for name in visitors for item in items))
    worker.send_events(*(make_profile(name, interests=["chess" * 1000]) for name in visitors))
    monkeypatch.setattr(user_store, "MAX_READ_BYTES", 20_000)
    worker.send_events(*(make_merge(account, name) for name, account in visitors.items()))
    chunks = list(identity_store.iter_account_histories(worker.client, accounts))
    assert [(user_ids, account_histories.combined.indptr.tolist()) for user_ids, account_histories in chunks] == [
        ([account], [0, 36]) for account in accounts
    ]
    assert (
        worker.get_indexed_ids()
        == {name for name in [*accounts, *visitors] if worker.get_film_list(name)}
        == set(accounts)
    )


def test_merges_over_the_limit_are_dead_lettered(worker, monkeypatch):
    monkeypatch.setattr(limits, "MAX_VISITORS_PER_YEAR", 2)
    monkeypatch.setattr(limits, "MAX_ACCOUNTS_PER_VISITOR", 2)
    worker.send_events(make_merge("cy", "v0", timestamp=get_current_time_ms() - 400 * DAY_MS))
    assert worker.send_events(*(make_merge("cy", f"v{n}") for n in (1, 2, 3, 1))) == [
        "user_id has had 2 ids merged into it in a year"
    ]
    assert worker.send_events(make_merge("ana", "v1"), make_merge("bo", "v1")) == [
        "from has been merged into 2 ids already"
    ]
    assert worker.get_stored_ids(["v3", "bo"]) == set()
    worker.send_events({"op": "forget", "user_id": "cy"})
    assert worker.send_events(make_merge("cy", "v3"), make_merge("bo", "v1")) == []


def test_merge_chain_is_followed_to_depth_limit_and_erased_entirely(worker):
    worker.send_events(*(make_view(f"s{n}", f"b{n}", timestamp=START_TIME_MS + n) for n in range(41)))
    worker.send_events(*(make_merge(f"s{n + 1}", f"s{n}") for n in range(40)))
    assert identity_store.read_combined_history(worker.client, "s40").decode_item_ids() == [
        f"b{n}" for n in range(40 - limits.MAX_MERGE_DEPTH, 41)
    ]
    worker.send_events({"op": "forget", "user_id": "s4"})
    records = link_graph.read_identity_records(worker.client, [f"s{n}" for n in range(41)])
    assert {get_history_status(record.value) for record in records.values()} == {HistoryStatus.TOMBSTONE}


def test_single_view_visitors_expire_first_and_merged_ids_expire_with_account(
    redis_url, model_directory, changelog, monkeypatch
):
    worker = IdentityWorker(
        redis_url, model_directory, fake_changelog := FakeChangelog(changelog), visitor_days=1, history_days=10
    )
    long_lived_ids = {"regular", "reader", "rater", "member", "ana", "v1", "v2"}
    worker.send_events(
        *(make_view(user, "b1") for user in long_lived_ids | {"passer"}),
        make_view("reader", "b2"),
        make_view("rater", "b1", rating=5),
    )
    worker.send_events(
        make_view("regular", "b1", timestamp=get_current_time_ms() - 2 * DAY_MS),
        make_view("passer", "b1", timestamp=get_current_time_ms() - 5000),
    )
    worker.send_events(make_profile("member", interests=["chess"]), make_merge("ana", "v1"), make_merge("v1", "v2"))
    job = expiry.ExpiryJob(worker.settings, worker.holder, fake_changelog, 20 * DAY_MS)
    for days, remaining_ids in ((0.9, long_lived_ids | {"passer"}), (1.1, long_lived_ids), (10.1, set())):
        monkeypatch.setattr(
            expiry, "get_current_time_ms", lambda days=days: get_current_time_ms() + round(days * DAY_MS)
        )
        job.run_step()
        assert worker.get_stored_ids(long_lived_ids | {"passer"}) == remaining_ids
        assert (
            {name for name in long_lived_ids | {"passer"} if worker.get_film_list(name)}
            == worker.get_indexed_ids()
            == remaining_ids - {"v1", "v2"}
        )
        assert len(fake_changelog.retained["person"]) == (3 if remaining_ids else 0)

    worker.send_events(make_merge("ana", "v1"), {"op": "forget", "user_id": "ana"})
    for days, remaining_ids in ((19, {"ana", "v1"}), (21, set())):
        monkeypatch.setattr(expiry, "get_current_time_ms", lambda days=days: get_current_time_ms() + days * DAY_MS)
        job.run_step()
        assert worker.get_stored_ids(long_lived_ids) == remaining_ids
        assert len(list(worker.client.scan_keys(f"{worker.settings.prefix}:*#v"))) == bool(remaining_ids)
