from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from tests.support.models import (
    NOW,
    make_activity,
    make_dataset,
    make_histories,
    make_model,
    make_ranker,
    make_topic_dataset,
    rank_item_ids,
)
from warmstart.common.packed_strings import PackedStrings
from warmstart.offline.data.events import build_histories
from warmstart.offline.input.dataset_reader import read_dataset
from warmstart.ranking.live import retention
from warmstart.ranking.live.counts import drop_recent_counts
from warmstart.ranking.live.retention import select_recent_entries
from warmstart.ranking.live.trend_detection import UncountedLikes
from warmstart.ranking.model.parts import TrendWeights
from warmstart.ranking.ranker import Ranker
from warmstart.sample import generate_sample
from warmstart.schemas.events import Item, ItemChange
from warmstart.schemas.settings import Settings
from warmstart.schemas.times import DAY_MS, HOUR_MS

CHESS = {f"books-chess-{n}": 5 for n in range(3)}
BAKING = {f"books-baking-{n}": 5 for n in range(3)}
ARRIVALS = [ItemChange(name, Item(name, "films"), arrived_at_ms=NOW) for name in ("hit", "other")]


@pytest.fixture(scope="module")
def model():
    trained = make_model(make_topic_dataset())
    return replace(trained, description=structs.replace(trained.description, learned_until=NOW - DAY_MS))


@pytest.fixture(scope="module")
def base_ranker(model):
    return make_ranker(model, ARRIVALS)


def make_audience(item, earlier_likes, count=20, rating=5):
    """Return `count` users who rate `item` now, and whose `earlier_likes` predate the model."""
    return [[*((earlier_item, 5, 48) for earlier_item in earlier_likes), (item, rating, 0)]] * count


def get_popular_ids(ranker, size=10):
    return ranker.catalogue.ids.get_ids(ranker.rank_popular(size).items[1])


def test_new_item_with_many_likes_trends_and_ranks_first_for_its_audience(base_ranker):
    ranker = base_ranker.with_activity(
        make_activity(base_ranker, *make_audience("hit", CHESS), *make_audience("other", BAKING))
    )
    assert set(get_popular_ids(ranker, 2)) == {"hit", "other"}
    assert "hit" not in get_popular_ids(base_ranker, 60)
    for history, expected_id in ((CHESS, "hit"), (BAKING, "other")):
        lists = ranker.rank(make_histories(ranker, history), 5)
        assert (
            ranker.catalogue.ids.get_id(lists.items[0, 1, 0])
            == ranker.catalogue.ids.get_id(lists.new[0, 1, 0])
            == expected_id
        )
    [reason] = ranker.explain(make_histories(ranker, CHESS), ranker.catalogue.ids.get_rows(["hit"]))
    assert {"liked_together_lately", "trending"} <= reason.signals.keys()


def test_signals_built_during_item_arrival_apply_to_later_catalogue(base_ranker):
    ranker_with_signals = base_ranker.with_activity(make_activity(base_ranker, *make_audience("hit", CHESS)))
    later_catalogue = base_ranker.catalogue.with_changes(
        [ItemChange("late", Item("late", "films"), arrived_at_ms=NOW)], NOW
    )
    actual = Ranker(later_catalogue, None, base_ranker).with_signals_from(ranker_with_signals)
    expected = Ranker(later_catalogue, None, ranker_with_signals)
    assert get_popular_ids(actual, 200) == get_popular_ids(expected, 200)
    assert get_popular_ids(actual, 1) == ["hit"]
    assert "late" in get_popular_ids(actual, 200)


def test_single_user_causes_no_trend_even_with_high_trend_weights(model):
    weights = structs.replace(model.blend.weights, trend=TrendWeights(half_lives=(100,) * 5, lone=1))
    counts = drop_recent_counts(model.popularity)
    base_ranker = make_ranker(replace(model, blend=model.blend._replace(weights=weights), popularity=counts), ARRIVALS)
    crawler = [(f"films-diving-{n}", None, 0) for n in range(8, 15)] + [("hit", None, 0)]
    ranker = base_ranker.with_activity(make_activity(base_ranker, crawler))
    assert get_popular_ids(ranker) == get_popular_ids(base_ranker)


def test_events_in_training_data_are_not_counted_again(base_ranker):
    backfill = make_activity(base_ranker, *[[("films-diving-13", 5, 30), ("hit", 5, 24)]] * 500)
    ranker = base_ranker.with_activity(backfill)
    np.testing.assert_array_equal(ranker.get_eligible_items().scores, base_ranker.get_eligible_items().scores)
    assert not len(ranker.live.together.entries)

    repeats = make_activity(base_ranker, *make_audience("hit", ()))
    counts = base_ranker.with_activity(repeats._replace(first_times=repeats.times - 2 * DAY_MS)).live.counts
    row = base_ranker.catalogue.ids.get_rows(["hit"])[0]
    assert (counts.likes[row], counts.recent[0, row]) == (0, 20)


def test_likes_decay_by_event_time_not_wall_clock(base_ranker):
    row = base_ranker.catalogue.ids.get_rows(["hit"])[0]
    earlier = [[("hit", 5, 6)]] * 16
    undecayed = base_ranker.with_activity(make_activity(base_ranker, *earlier))
    assert undecayed.live.counts.recent[:2, row].tolist() == [16, 16]
    later = base_ranker.with_activity(make_activity(base_ranker, *earlier, *make_audience("other", ())))
    assert later.live.counts.recent[:3, row] == pytest.approx([0, 4, 16 * 2**-0.25], abs=0.01)


@pytest.mark.parametrize(("user_count", "entry_count"), [(1, 1), (1, 14), (10, 1)])
def test_few_users_with_fast_clocks_do_not_move_now(base_ranker, user_count, entry_count):
    audience = make_audience("hit", CHESS)
    early_users = [[(f"books-diving-{n}", 5, -59 / 60) for n in range(entry_count)]] * user_count
    expected, actual = (
        base_ranker.with_activity(make_activity(base_ranker, *audience, *users)).live for users in ([], early_users)
    )
    row = base_ranker.catalogue.ids.get_rows(["hit"])[0]
    assert actual.now == expected.now == NOW
    assert actual.counts.recent[:, row].tolist() == expected.counts.recent[:, row].tolist() == [20] * 5


def test_one_late_training_event_does_not_decay_the_trained_counts():
    dataset = make_topic_dataset()
    times = dataset.events.times * 60_000 + NOW - 1000 * DAY_MS
    times[-1] += 500 * DAY_MS
    popularity = make_model(replace(dataset, events=dataset.events._replace(times=times))).popularity
    assert popularity.recent[-1].sum() > 0.9 * len(times)


@pytest.fixture(scope="module", params=["dated", "undated"])
def sample_site(request, tmp_path_factory):
    """A ranker whose training data ended years ago, and the histories of its users."""
    paths = generate_sample(user_count=300).write_files(tmp_path_factory.mktemp("sample"))
    dataset = read_dataset(Settings(), ratings=[paths["ratings"]], items=[paths["items"]])
    dataset = replace(dataset, items=[Item(item.item_id, item.domain) for item in dataset.items])
    if request.param == "undated":
        dataset = replace(dataset, events=dataset.events._replace(times=0 * dataset.events.times))
    ranker = make_ranker(make_model(dataset))
    rows = np.arange(len(dataset.items), dtype=np.int32)
    return ranker, build_histories(dataset.ratings, np.arange(300), rows, ranker.catalogue.ids.hashes, 200)


@pytest.mark.parametrize("popularity_rank", [100, 450])
def test_trend_needs_support_after_a_launch(sample_site, popularity_rank):
    ranker, histories = sample_site
    row = ranker.catalogue.model.popular_rows[popularity_rank]

    def compute_reach(view_count, size):
        audience = make_audience(ranker.catalogue.ids.get_id(row), (), view_count, None)
        lists = ranker.with_activity(make_activity(ranker, *audience)).rank(histories, 10)
        return (lists.items[..., :size] == row).sum() / len(lists.items)

    assert compute_reach(2, 10) - compute_reach(0, 10) <= 0.01
    assert compute_reach(3, 10) - compute_reach(0, 10) <= 0.02
    assert compute_reach(10, 1) < 0.2
    assert compute_reach(30, 10) > 0.8


def test_few_likes_make_a_trend_where_most_likes_go_to_untrained_items():
    arrivals = [ItemChange(str(n), Item(str(n), "films"), arrived_at_ms=NOW) for n in range(40)]
    ranker = make_ranker(make_model(make_dataset([Item("book", "books"), Item("film", "films")])), arrivals)
    earlier_users = [[(str(n), 5, 72)] for n in range(1, 40) for _ in range(8)]
    ranker = ranker.with_activity(
        make_activity(ranker, *earlier_users, *make_audience("0", (), 6), *make_audience("book", (), 6))
    )
    assert get_popular_ids(ranker, 1) == ["0"]


def test_old_export_does_not_enlarge_a_surge(model):
    likes = model.popularity.likes
    counts = model.popularity._replace(recent=np.outer([0.001, 0.01, 0.05, 0.3, 1], likes).astype("f4"), now_ms=0)
    weights = structs.replace(model.blend.weights, trend=TrendWeights(support=1))
    gains = []
    for export_age_ms in (HOUR_MS, 1000 * DAY_MS):
        description = structs.replace(model.description, learned_until=NOW - export_age_ms)
        blend = model.blend._replace(weights=weights)
        ranker = make_ranker(replace(model, description=description, blend=blend, popularity=counts))
        ranker = ranker.with_activity(make_activity(ranker, *make_audience("films-chess-9", (), 12)))
        rows = ranker.catalogue.ids.get_rows(["films-chess-9", "films-chess-0"])
        gains.append(np.divide(*ranker.get_eligible_items().scores[rows, 1]))
    assert gains[0] > 2
    assert 0.5 < gains[1] / gains[0] < 1.1


def test_crawler_makes_far_weaker_links_than_a_few_users(base_ranker):
    def get_strength(table_name, *users):
        table = getattr(base_ranker.with_activity(make_activity(base_ranker, *users)).live, table_name)
        links = table.select_rows(base_ranker.catalogue.ids.get_rows(["hit"]))
        return links.weights.max()

    visit = [("hit", None, 2), ("other", None, 1)]
    item_ids = base_ranker.catalogue.ids.get_ids(np.arange(120))
    crawl = [*((item_id, None, 3 + n / 10) for n, item_id in enumerate(item_ids))][::-1] + visit
    for table_name in ("together", "following"):
        assert get_strength(table_name, crawl) < 0.1 * get_strength(table_name, *[visit] * 3)


def test_items_of_one_basket_do_not_follow_each_other(base_ranker):
    basket = [f"books-chess-{n}" for n in range(8)]
    history = [*((item_id, None, 2) for item_id in basket), ("hit", None, 1)]
    live = base_ranker.with_activity(make_activity(base_ranker, *[history] * 5)).live
    rows = base_ranker.catalogue.ids.get_rows(basket)
    assert base_ranker.catalogue.ids.get_ids(live.following.select_rows(rows).keys) == ["hit"] * 8
    assert live.together.select_rows(rows).sizes.tolist() == [8] * 8


def test_streamed_dislikes_demote_item(base_ranker):
    top_item = rank_item_ids(base_ranker, CHESS, "films", 1)[0]
    ranker = base_ranker.with_activity(
        make_activity(base_ranker, *make_audience(top_item, CHESS, count=1000, rating=1))
    )
    assert top_item not in rank_item_ids(ranker, CHESS, "films", 10) + get_popular_ids(ranker)


def test_sequence_links_are_directional(base_ranker):
    ranker = base_ranker.with_activity(make_activity(base_ranker, *[[("hit", 5, 2), ("other", 5, 1)]] * 10))
    following = ranker.live.following.select_rows(np.arange(ranker.catalogue.size))
    hit, other = ranker.catalogue.ids.get_rows(["hit", "other"])
    forwards, backwards = (following.select_rows(np.array([row])).weights.item() for row in (hit, other))
    assert forwards == pytest.approx(8 * 10 * 10 / 11 / 13**0.9, rel=0.04)
    assert backwards == pytest.approx(0.3 * forwards, rel=0.08)


def test_lists_are_independent_of_user_and_arrival_order(model):
    rng = np.random.default_rng(0)
    arrivals = [
        ItemChange(f"s{n}", Item(f"s{n}", ("books", "films", "maps")[n % 3]), arrived_at_ms=NOW) for n in range(90)
    ]
    item_ids = [change.item_id for change in arrivals] + list(CHESS)
    users = [
        [(item, rng.choice([1, 3, 5, 5]), 20 - n) for n, item in enumerate(rng.choice(item_ids, 12, replace=False))]
        for _ in range(60)
    ]
    results = []
    for step in (1, -1):
        ranker = make_ranker(model, arrivals[::step])
        ranker = ranker.with_activity(make_activity(ranker, *users[::step]))
        lists = ranker.rank(make_activity(ranker, *users), 20)
        order = np.argsort(ranker.catalogue.domains)
        results.append([ranker.catalogue.ids.hashes[lists.items[:, order]], lists.scores[:, order]])
    np.testing.assert_equal(*results)


def test_retention_keeps_recent_entries_and_their_context(base_ranker, monkeypatch):
    long_history = [(f"books-chess-{n}", 5, 100 - n) for n in range(14)] + [("hit", 5, 0)]
    idle_history = [("other", 5, 50)]
    histories = make_activity(base_ranker, long_history, idle_history, [("hit", 5, 1)])
    assert np.diff(select_recent_entries(histories, NOW - DAY_MS).indptr).tolist() == [11, 0, 1]
    monkeypatch.setattr(retention, "MAX_ENTRIES", 11)
    assert np.diff(select_recent_entries(histories, 0).indptr).tolist() == [11, 0, 0]


def test_affinity_is_highest_for_item_audience(base_ranker):
    ranker = base_ranker.with_activity(
        make_activity(base_ranker, *make_audience("hit", CHESS), *make_audience("other", BAKING))
    )
    users = make_activity(ranker, *([(item, 5, 48) for item in likes] for likes in (CHESS, BAKING, ())))
    chess, baking, no_history = ranker.compute_affinities(users, ranker.catalogue.ids.get_rows(["hit"]))
    assert chess > 5 * baking >= no_history == 0


@pytest.mark.parametrize(
    ("user_count", "rating", "read_count", "is_trending"),
    [(20, 5, 1, True), (8, 5, 1, False), (8, 5, 3, False), (20, 1, 1, False)],
    ids=["many likes", "few likes", "few likes read repeatedly", "many dislikes"],
)
def test_trend_detection_requires_new_likes_from_many_users(base_ranker, user_count, rating, read_count, is_trending):
    histories = make_activity(base_ranker, *make_audience("hit", CHESS, user_count, rating))
    uncounted = UncountedLikes()
    item_hashes = PackedStrings.from_list([item.encode() for item in [*CHESS, "hit"] * user_count]).compute_hashes()
    for _ in range(read_count):
        uncounted.add(np.arange(user_count, dtype=np.uint64), histories, item_hashes, np.full(user_count, NOW - DAY_MS))
    trending_rows = uncounted.find_trending_rows(base_ranker.catalogue, base_ranker.live.counts)
    assert base_ranker.catalogue.ids.get_ids(trending_rows) == ["hit"] * is_trending
