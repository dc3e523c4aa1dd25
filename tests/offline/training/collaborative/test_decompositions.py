import numpy as np
import pytest
from scipy.sparse import csr_array

from warmstart.offline.training.collaborative.diffusion import split_into_groups
from warmstart.offline.training.collaborative.svd import compute_right_singular_vectors
from warmstart.offline.training.content.ivf import _bisect_into_clusters
from warmstart.ranking.features import ivf


@pytest.mark.parametrize("precision", [np.float32, np.float64])
def test_singular_vectors_match_numpy(precision):
    rng = np.random.default_rng(0)
    matrix = (rng.normal(size=(80, 40)) * 0.9 ** np.arange(40)).astype(np.float32)
    vectors = compute_right_singular_vectors(csr_array(matrix), 3, 12, rng, precision)[:, ::-1]
    assert np.abs(np.linalg.svd(matrix)[2][:3] @ vectors) == pytest.approx(np.eye(3), abs=1e-3)


def test_approximate_diffusion_bisection_matches_exact_ivf_bisection(monkeypatch):
    monkeypatch.setattr(ivf, "MAX_CLUSTER_SIZE", 10)
    rng = np.random.default_rng(0)
    points = (rng.permutation(40)[:, None] * [3, 1, 2] + rng.normal(size=(40, 3)) / 10).astype(np.float32)
    approximate = split_into_groups(points, np.arange(40), 10)
    exact = _bisect_into_clusters(points, np.arange(40))
    assert set(map(frozenset, approximate)) == set(map(frozenset, exact))
