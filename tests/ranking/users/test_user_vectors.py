import numpy as np
import pytest

from tests.support.models import make_model, make_topic_dataset
from warmstart.ranking.users import user_vectors
from warmstart.ranking.users.user_vectors import UserVectors


@pytest.fixture(scope="module")
def model():
    return make_model(make_topic_dataset(user_count=40), "paper")


def compute_sums(cache, user_id, rows):
    return cache.compute_sums(np.array([0, len(rows)]), np.array(rows, np.int32), [user_id])[0]


def test_incremental_vectors_equal_recomputed_ones(model):
    rng = np.random.default_rng(0)
    cache = UserVectors(model.embeddings, model.items.domain)
    rows = []
    vectors = model.embeddings.vectors.astype(np.int64)
    domain = model.items.domain
    for _ in range(300):
        row = int(rng.integers(len(vectors)))
        if row in rows:
            rows.remove(row)
        if rng.random() < 0.7:
            rows.insert(int(rng.integers(len(rows) + 1)), row)
        expected = [vectors[[row for row in rows if domain[row] == n]].sum(axis=0) for n in range(2)]
        np.testing.assert_array_equal(compute_sums(cache, "ana", rows), expected)


def test_update_processes_only_changed_items(model):
    cache = UserVectors(model.embeddings, model.items.domain)
    vectors = model.embeddings.vectors.astype(np.int64)
    compute_sums(cache, "ana", [0, 1, 2])
    cache.cache["ana"][1][:] = 0
    np.testing.assert_array_equal(compute_sums(cache, "ana", [0, 2, 3])[0], vectors[3] - vectors[1])


def test_cache_evicts_least_recent_user_and_empty_history(model, monkeypatch):
    monkeypatch.setattr(user_vectors, "MAX_CACHED_USERS", 2)
    cache = UserVectors(model.embeddings, model.items.domain)
    for user in ("ana", "bo", "ana", "cy"):
        compute_sums(cache, user, [0])
    assert list(cache.cache) == ["ana", "cy"]
    assert not compute_sums(cache, "ana", []).any()
    assert list(cache.cache) == ["cy"]
