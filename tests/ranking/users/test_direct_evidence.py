"""Behaviour of trained models that a hit rate does not measure: dislikes, repeats, series and interests."""

import tracemalloc

import numpy as np
import pytest

from tests.support.models import (
    NOW,
    make_dataset,
    make_histories,
    make_model,
    make_ranker,
    make_topic_dataset,
    rank_item_ids,
)
from warmstart.schemas.events import Item, ItemChange, Profile


@pytest.fixture(scope="module")
def ranker():
    return make_ranker(make_model(make_topic_dataset()))


def get_item_ids(ranker, rows):
    return ranker.catalogue.ids.get_ids(rows[rows >= 0])


def test_item_disliked_by_all_raters_is_not_listed():
    rng = np.random.default_rng(0)
    items = [Item(f"{topic}{n}", "a") for topic in "xy" for n in range(40)]
    ratings = [(user, f"{'xy'[user % 2]}{n}", 5) for user in range(200) for n in rng.choice(39, 8, replace=False)]
    ratings += [(user, "x39", 1) for user in range(0, 200, 2)]
    ranker = make_ranker(make_model(make_dataset(items, [ratings[n] for n in rng.permutation(len(ratings))])))
    assert "x39" not in rank_item_ids(ranker, {"x0": 5, "x1": 5}, "a", 60)


def test_low_rated_item_is_hidden_when_seen_items_are_allowed(ranker):
    history = make_histories(ranker, {"books-chess-0": 1, "books-chess-1": 3, "books-chess-2": 5})
    lists = ranker.rank(history._replace(hidden=np.zeros(3, bool)), 60)
    assert np.isin(history.rows, lists.items).tolist() == [False, False, True]


def test_dislike_only_history_does_not_promote_disliked_topic(ranker):
    history = {"books-chess-0": 1}
    assert sum("chess" in item for item in rank_item_ids(ranker, history, "films", 12)) <= sum(
        "chess" in item for item in rank_item_ids(ranker, {}, "films", 12)
    )


def test_item_with_twenty_interactions_ranks_first(ranker):
    history = make_histories(ranker, dict.fromkeys(["books-diving-13", *(f"books-chess-{n}" for n in range(8))]))
    interaction_counts = np.array([20, *[1] * 8], np.float32)
    history = history._replace(
        hidden=np.zeros(9, bool), interaction_counts=interaction_counts, amounts=interaction_counts
    )
    assert get_item_ids(ranker, ranker.rank(history, 5).items[0, 0])[0] == "books-diving-13"


def test_next_item_in_series_ranks_first():
    items = [Item(f"l{n}", "a", title=f"Optics, lecture {n}", parent="optics") for n in range(1, 13)]
    ranker = make_ranker(
        make_model(make_dataset([*items, *(Item(f"o{n}", "a", title=f"talk {n}") for n in range(20))]))
    )
    assert rank_item_ids(ranker, dict.fromkeys(["l1", "l2", "l3"]), "a", 3) == ["l4", "l5", "l6"]


def test_interests_rank_empty_history_and_decay_as_history_grows(ranker):
    def get_topics(history):
        histories = make_histories(ranker, history)._replace(profiles=[Profile(interests=("Diving",))])
        return [item.split("-")[1] for item in get_item_ids(ranker, ranker.rank(histories, 5).items[0, 1])]

    assert get_topics({}) == ["diving"] * 5
    assert get_topics({f"books-chess-{n}": 5 for n in range(14)}) == ["chess"] * 5


def test_memory_for_many_interests_in_many_new_items_is_bounded(ranker):
    tags = tuple(f"tag{n}" for n in range(100))
    items = [Item(f"new{n}", "books", categories=tags[: 100 if n < 10 else 30]) for n in range(2000)]
    ranker = make_ranker(ranker.catalogue.model, [ItemChange(item.item_id, item, arrived_at_ms=NOW) for item in items])
    ranker.rank(make_histories(ranker, {})._replace(profiles=[Profile(tags)]), 10)  # loads kernels and indexes
    histories = make_histories(ranker, *[{}] * 200)._replace(profiles=[Profile(tags)] * 200)
    tracemalloc.start()
    lists = ranker.rank(histories, 10)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 30 << 20  # one entry for each user, interest and item takes 92 MiB
    assert set(get_item_ids(ranker, lists.new[-1, 0])) == {item.item_id for item in items[:10]}
