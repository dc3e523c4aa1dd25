"""Invariants that hold for every ranker."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.models import NOW, TOPICS, make_histories, make_model, make_ranker, make_topic_dataset, rank_item_ids
from warmstart.schemas.events import Item, ItemChange

CHESS = {"books-chess-0": 5, "books-chess-1": None, "books-chess-2": 4}


@pytest.fixture(scope="module", params=["blend", "paper"])
def model(request):
    return make_model(make_topic_dataset(), request.param)


def make_arrival(item_id, domain, topic):
    return ItemChange(item_id, Item(item_id, domain, title=f"{topic} again", categories=(topic,)), arrived_at_ms=NOW)


CHANGES = [
    *(
        make_arrival(f"{domain}-{topic}-s{n}", domain, topic)
        for domain in ("films", "games", "maps")
        for topic in TOPICS
        for n in range(3)
    ),
    make_arrival("books-chess-3", "films", "baking"),
    make_arrival("books-diving-0", "games", "diving"),
    ItemChange("films-chess-0", deleted=True),
    ItemChange("films-chess-1", blocked=True),
]


def make_random_histories(ranker, count=30):
    rng = np.random.default_rng(0)
    ids = sorted(map(ranker.catalogue.ids.get_id, range(ranker.catalogue.size)))
    samples = (rng.choice([*ids, "unknown"], rng.integers(12), replace=False) for _ in range(count))
    return [{str(item): [None, 1, 5, 5, 9][rng.integers(5)] for item in items} for items in samples]


def rank_by_domain(ranker, histories, size=12):
    """Return the ranked ids and scores, per user and domain name."""
    lists = ranker.rank(make_histories(ranker, *histories), size)
    get_id = ranker.catalogue.ids.get_id
    return [
        {
            domain: ([get_id(row) for row in items[n] if row >= 0], scores[n].tolist())
            for n, domain in enumerate(ranker.catalogue.domains)
        }
        for items, scores in zip(lists.items, lists.scores, strict=True)
    ]


def test_topic_preference_transfers_across_domains(model):
    assert {item.split("-")[1] for item in rank_item_ids(make_ranker(model), CHESS, "films")} == {"chess"}


@pytest.mark.parametrize("size", [5, 200])
@pytest.mark.parametrize("filtered", [False, True])
def test_lists_are_full_sorted_and_contain_only_eligible_items(model, size, filtered):
    ranker = make_ranker(model, CHANGES)
    catalogue = ranker.catalogue
    histories = [{}, {"films-chess-2": 1}, *make_random_histories(ranker)]
    allowed = np.arange(catalogue.size) % 3 != 0 if filtered else np.ones(catalogue.size, bool)
    lists = ranker.rank(
        make_histories(ranker, *histories), size, ranker.get_eligible_items(allowed) if filtered else None
    )
    assert np.isfinite(lists.scores).all()
    for user, domain in np.ndindex(lists.items.shape[:2]):
        eligible_rows = set(np.flatnonzero(catalogue.listed & allowed & (catalogue.domain == domain)))
        eligible_rows -= set(catalogue.ids.get_rows(list(histories[user])))
        count = min(size, len(eligible_rows))
        items = lists.items[user, domain]
        assert len(set(items[:count]) & eligible_rows) == count
        assert (items[count:] == -1).all()
        assert (np.diff(lists.scores[user, domain, :count]) <= 0).all()


def test_lists_are_independent_of_batch_and_thread(model):
    ranker = make_ranker(model, CHANGES)
    histories = make_random_histories(ranker)
    with ThreadPoolExecutor(3) as pool:
        single_results = list(pool.map(lambda history: rank_by_domain(ranker, [history])[0], histories))
    assert single_results == rank_by_domain(ranker, histories)


def test_lists_are_independent_of_catalogue_change_order(model):
    direct = make_ranker(model, CHANGES)
    incremental = make_ranker(model)
    temporary_changes = [
        make_arrival("temporary", "films", "chess"),
        make_arrival("films-chess-s0", "maps", "diving"),
        make_arrival("films-chess-2", "books", "baking"),
    ]
    reverts = [ItemChange("temporary", deleted=True), ItemChange("films-chess-2")]
    for changes in (temporary_changes, CHANGES[:20:-1], reverts, CHANGES[20::-1]):
        incremental = make_ranker(model, changes, incremental)
    histories = [*make_random_histories(direct), {"temporary": 5}]
    assert rank_by_domain(incremental, histories) == rank_by_domain(direct, histories)


def test_empty_history_gets_most_liked_items(model):
    ranker = make_ranker(model)
    likes = np.bincount(make_topic_dataset().ratings.items, minlength=120)
    popular = ranker.rank_popular(8).items
    assert likes[popular].tolist() == [sorted(domain_likes, reverse=True)[:8] for domain_likes in np.split(likes, 2)]
    np.testing.assert_array_equal(ranker.rank(make_histories(ranker, {}), 8).items[0], popular)


def test_seen_item_is_listed_unless_hidden(model):
    ranker = make_ranker(model)
    history = make_histories(ranker, CHESS)._replace(hidden=np.array([False, True, True]))
    assert np.isin(history.rows, ranker.rank(history, 15).items).tolist() == [True, False, False]


def test_rating_of_streamed_item_affects_ranking(model):
    ranker = make_ranker(model, CHANGES)
    for topic in ("baking", "diving"):
        rows = ranker.catalogue.ids.get_rows(rank_item_ids(ranker, {f"films-{topic}-s0": 5}, "films", 5))
        assert {ranker.catalogue.get_item(row).categories for row in rows} == {(topic,)}


def test_untrained_domain_is_ranked_by_content(model):
    assert sorted(rank_item_ids(make_ranker(model, CHANGES), CHESS, "maps", 3)) == [
        f"maps-chess-s{n}" for n in range(3)
    ]


def test_unrated_items_are_ranked_by_content(model):
    edited = make_arrival("books-baking-14", "books", "chess"), make_arrival("books-chess-14", "books", "diving")
    unrated = [f"books-{topic}-14" for topic in TOPICS]
    for changes, expected_id in (((), "books-chess-14"), (edited, "books-baking-14")):
        assert (
            next(item for item in rank_item_ids(make_ranker(model, changes), CHESS, "books", 60) if item in unrated)
            == expected_id
        )


def test_reasons_sum_to_score_and_cite_only_history_items(model):
    ranker = make_ranker(model, CHANGES)
    history = make_histories(ranker, {"books-chess-0": 5, "unknown": 5})
    lists = ranker.rank(history, 3)
    for domain in ("books", "films", "maps"):
        n = ranker.catalogue.domains.index(domain)
        reasons = ranker.explain(history, lists.items[0, n])
        assert [sum(reason.signals.values()) for reason in reasons] == pytest.approx(lists.scores[0, n], rel=0.02)
        assert all(list(reason.history) == [history.rows[0]] for reason in reasons), domain


def test_top_source_of_signal_is_always_liked_item(model):
    ranker = make_ranker(model, CHANGES)
    history = make_histories(ranker, {"books-baking-0": 1, "books-baking-1": 3, "books-chess-0": 5})
    reasons = ranker.explain(history, np.flatnonzero(ranker.catalogue.listed))
    assert {row for reason in reasons for row in reason.top_sources.values()} == {history.rows[2]}
