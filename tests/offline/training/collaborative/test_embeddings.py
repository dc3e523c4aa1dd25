import numpy as np

from tests.support.models import make_topic_dataset
from warmstart.offline.data.events import Events, aggregate_events
from warmstart.offline.training.collaborative.embeddings import compute_mean_vectors, fit_map, fit_maps, train_word2vec


def make_likes(users, items):
    ones = np.ones(len(users), "f4")
    return aggregate_events(
        Events(np.array(users, "i4"), np.array(items, "i4"), 5 * ones, ones.astype(int), ones, ones > 0)
    )


def test_a_users_vector_is_the_mean_of_their_liked_items():
    users, means = compute_mean_vectors(make_likes([3, 3, 8], [0, 2, 1]), np.array([[2, 0], [5, 7], [4, -6]], np.int16))
    assert users.tolist() == [3, 8]
    assert means.tolist() == [[3, -3], [5, 7]]


def test_true_map_is_recovered_from_common_users_in_both_directions():
    rng = np.random.default_rng(0)
    true_map = rng.normal(size=(6, 6))
    source = rng.normal(size=(60, 6))
    vectors = np.concatenate([source, source[:50] @ true_map.T, rng.normal(size=(10, 6))])
    # Users 0 to 49 like one item in each domain; 50 to 59 only in the first, and 60 to 69 only in the second.
    maps, common_user_counts = fit_maps(
        [make_likes(range(60), range(60)), make_likes([*range(50), *range(60, 70)], range(60, 120))], vectors
    )
    np.testing.assert_allclose(maps[0, 1], true_map, atol=1e-5)
    np.testing.assert_allclose(maps[1, 0], np.linalg.inv(true_map), atol=1e-4)
    assert common_user_counts.tolist() == [[60, 50], [50, 60]]


def test_a_map_minimises_the_squared_error_where_none_fits_exactly():
    # The slope through the origin is (1 * 2 + 2 * 3) / (1 * 1 + 2 * 2); the unused dimension gets nothing.
    fitted_map = fit_map(np.array([[1.0, 0], [2, 0]]), np.array([[2.0, 0], [3, 0]]))
    np.testing.assert_allclose(fitted_map, [[1.6, 0], [0, 0]], atol=1e-12)


def test_without_common_users_the_map_is_zero():
    maps, common_user_counts = fit_maps([make_likes([0], [0]), make_likes([1], [1])], np.eye(2))
    assert not maps.any()
    assert common_user_counts[0, 1] == 0


def test_word2vec_gives_similar_vectors_to_items_with_the_same_users():
    ratings = make_topic_dataset().ratings
    rows, vectors = train_word2vec(ratings, seed=0)
    assert sorted(rows) == sorted(set(ratings.items))
    unit_vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    nearest = rows[(unit_vectors @ unit_vectors.T - 2 * np.eye(len(rows))).argmax(axis=1)]
    assert (nearest // 15 % 4 == rows // 15 % 4).all()
