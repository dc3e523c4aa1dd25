import numpy as np
import pytest
from scipy.sparse import csr_array

from tests.support.models import NOW, TOPICS, make_model, make_view_dataset, rank_after_one_view
from warmstart.offline.training.blend.content_prior import build_content_prior
from warmstart.offline.training.collaborative.products import to_csr_array, to_sparse_rows
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.schemas.events import Item
from warmstart.schemas.times import DAY_MS


def test_prior_falls_with_an_items_users_and_prefers_targets_with_more():
    similar = to_sparse_rows(csr_array(0.5 * (1 - np.eye(4))))
    prior = build_content_prior(similar, np.array([0, 1, 50, 1000], np.float32))
    best_strengths = to_csr_array(prior).toarray().max(axis=1)
    assert best_strengths[[0, 3]].tolist() == [0, 0]
    assert best_strengths[2] / best_strengths[1] == pytest.approx(50 / 99)
    assert prior.keys.tolist() == [3, 2, 0, 3, 1, 0]


def test_one_shared_user_does_not_outweigh_content():
    # Users ignore topics, so content predicts nothing and fitting gives it no weight. An item has about four users.
    items = [
        Item(str(row), "a", title=f"{TOPICS[row % 4]} n{row}", categories=(TOPICS[row % 4],)) for row in range(800)
    ]
    rng = np.random.default_rng(0)
    views = [
        (user, NOW - 100 * DAY_MS + user * 1000, row)
        for user in range(200)
        for row in user % 10 * 80 + rng.choice(80, 16, replace=False)
    ]
    rows = np.arange(800)
    lists = rank_after_one_view(make_model(make_view_dataset(items, views)), rows, 10)[:, 0]
    assert np.mean(lists % 4 != rows[:, None] % 4) < 0.05


def test_content_neighbours_are_not_modified():
    similar = SparseRows(np.array([0, 2, 2, 3]), np.array([2, 1, 0], np.int32), np.array([0.9, 0.4, 0.9], np.float32))
    prior = build_content_prior(similar, np.array([5, 5, 5]))
    assert similar.keys.tolist() == prior.keys.tolist() == [2, 1, 0]
    assert similar.weights.tolist() == np.array([0.9, 0.4, 0.9], np.float32).tolist()
