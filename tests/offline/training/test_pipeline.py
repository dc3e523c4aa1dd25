from dataclasses import replace

import numpy as np
import pytest

from tests.support.models import make_dataset, make_model, make_ranker, make_topic_dataset, rank_item_ids
from warmstart.library.recommender import Recommender
from warmstart.offline.data.dataset import Pairs
from warmstart.offline.data.provenance import get_input_hierarchy, get_input_pairs, get_training_counts
from warmstart.offline.training.progress import Progress
from warmstart.ranking.model import versions
from warmstart.ranking.model.parts import TrainingCounts
from warmstart.schemas.events import Item
from warmstart.schemas.scales import Scale
from warmstart.schemas.settings import Settings
from warmstart.schemas.times import DAY_MS, get_current_time_ms

TEN_ITEMS = [Item(f"{domain}{n}", domain) for domain in "ab" for n in range(5)]
SPARSE_DATA_CASES = {
    "no ratings": ([], "a: no positive ratings"),
    "only dislikes": ([(0, "a0", 1), (0, "b0", 2)], "b: no positive ratings"),
    "one rating": ([(0, "a0", 5)], "Too few ratings to fit the blend"),
    "no common users": ([(0, "a0", 5), (0, "a1", 5), (1, "b0", 5), (1, "b1", None)], "a and b: no common users"),
    "one common user": ([(0, "a0", 5), (0, "b0", 5)], "a and b: maps from common users (1)"),
    "identical users": ([(user, item.item_id, 5) for user in range(80) for item in TEN_ITEMS], "no text"),
}


@pytest.mark.parametrize(("ratings", "expected_note"), SPARSE_DATA_CASES.values(), ids=SPARSE_DATA_CASES)
def test_sparse_data_gives_full_lists_and_a_note_on_missing_input(ratings, expected_note):
    progress = Progress()
    model = make_model(make_dataset(TEN_ITEMS, ratings), progress=progress)
    assert expected_note in "\n".join(progress.notes)
    arrays = [value for value in model.to_flat_values().values() if isinstance(value, np.ndarray)]
    assert all(np.isfinite(array).all() for array in arrays)
    assert sorted(rank_item_ids(make_ranker(model), {"a0": 5}, "b")) == ["b0", "b1", "b2", "b3", "b4"]


def test_single_item_catalogue_trains():
    assert rank_item_ids(make_ranker(make_model(make_dataset(TEN_ITEMS[:1], [(0, "a0", 5)]))), {}, "a") == ["a0"]


def test_like_threshold_is_per_domain():
    scales = {"a": Scale(), "b": Scale(0, 10, 7)}
    ratings = [(0, "a0", 4), (0, "a1", 3.5), (0, "b0", 6), (0, "b1", 7), (0, "b2", None)]
    model = make_model(make_dataset(TEN_ITEMS, ratings, scales=scales), "paper")
    assert np.flatnonzero(model.embeddings.lengths).tolist() == [0, 6, 7]


def test_scale_of_domain_without_items_is_stored():
    scales = {"a": Scale(), "b": Scale(), "games": Scale(1, 10, 7)}
    assert make_model(make_dataset(TEN_ITEMS, scales=scales), "paper").description.get_scale("games") == Scale(1, 10, 7)


def test_given_pairs_set_popularity_alongside_ratings():
    pairs = Pairs(np.array([2, 3], np.int32), np.array([3, 4], np.int32), np.array([40, 9], np.float32))
    model = make_model(make_dataset(TEN_ITEMS, [(0, "a0", 5)], pairs=pairs))
    assert model.popularity.likes[:5].tolist() == [1, 0, 40, 40, 9]


def test_domain_from_pairs_does_not_fill_the_mixed_feeds_of_other_users():
    rated = make_topic_dataset()
    rows = np.arange(120, 180, dtype=np.int32)
    dataset = replace(
        rated,
        items=[*rated.items, *(Item(f"lecture-{row}", "lectures") for row in rows)],
        scales=rated.scales | {"lectures": Scale()},
        pairs=Pairs(rows[:-1], rows[1:], 50_000 / np.arange(1, 60, dtype=np.float32)),
    )
    recommender = Recommender(make_model(dataset), Settings())
    feeds = [recommender.recommend([item.item_id])["domain"].to_list() for item in rated.items[::7]]
    assert np.mean(np.array(feeds) == "lectures") < 0.05
    assert recommender.popular(domain="lectures", n=3)["item_id"].to_list() == [f"lecture-{row}" for row in rows[:3]]


def test_given_pairs_affect_ranking_and_are_stored_for_retraining(tmp_path):
    pairs = Pairs(np.array([0, 1], np.int32), np.array([3, 2], np.int32), np.array([4, 9], np.float32))
    hierarchy = {"categories": {"chess": ["games"]}}
    dataset = make_dataset(TEN_ITEMS, [(0, "a1", 5), (0, "b0", 1), (7, "a1", 5)], pairs=pairs, hierarchy=hierarchy)
    model = versions.load_model(tmp_path, versions.save_model(make_model(dataset), tmp_path))
    assert rank_item_ids(make_ranker(model), {"a0": None}, "a", 1) == ["a3"]
    assert get_training_counts(model) == TrainingCounts(ratings=3, users=2, items=10)
    assert get_input_hierarchy(model) == hierarchy
    new_indices = np.array([5, 4, -1, 0, *range(6, 12)])
    assert [column.tolist() for column in get_input_pairs(model, new_indices)] == [[5], [0], [4]]


def test_future_dated_event_does_not_move_training_cutoff():
    dataset = make_dataset(TEN_ITEMS, [(0, "a0", 5), (1, "a0", 5)])
    dataset.events.times[:] = get_current_time_ms() + np.array([-DAY_MS, DAY_MS])
    assert make_model(dataset, "paper").description.learned_until == dataset.events.times[0]


def test_training_is_deterministic():
    first = make_model(make_topic_dataset())
    second = make_model(make_topic_dataset())
    np.testing.assert_equal(first.to_flat_values(), second.to_flat_values())
    assert {"embeddings.vectors", "regression.slopes"} <= first.to_flat_values().keys()


def make_session_dataset(ordered):
    """Return a dataset in which each user rates consecutive items of a ring, in order or shuffled."""
    rng = np.random.default_rng(0)
    items = [Item(str(n), "a") for n in range(100)]
    sessions = [(rng.integers(100) + (np.arange(10) if ordered else rng.permutation(10))) % 100 for _ in range(300)]
    return make_dataset(items, [(user, str(item), 5) for user, session in enumerate(sessions) for item in session])


def test_sequence_weight_is_nonzero_only_if_order_is_predictive():
    ordered, shuffled = (make_model(make_session_dataset(ordered)) for ordered in (True, False))
    assert set(rank_item_ids(make_ranker(ordered), dict.fromkeys(["40", "41", "42", "43"], 5), "a", 2)) == {"44", "45"}
    assert shuffled.blend.weights.sequence_share == 0
