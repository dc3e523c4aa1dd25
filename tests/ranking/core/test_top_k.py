import numpy as np
import pytest

from warmstart.ranking.core.cosines import sort_by_score
from warmstart.ranking.core.top_k import TopK


@pytest.mark.parametrize(("candidate_count", "size"), [(5, 5), (60, 30), (900, 7)])
def test_top_k_matches_stable_sort(candidate_count, size):
    scores = np.random.default_rng(0).integers(40, size=(6, candidate_count)).astype(np.float32)
    rows = np.tile(np.arange(candidate_count, dtype=np.int32), (6, 1))
    expected = np.argsort(-scores, kind="stable")[:, :size]
    assert np.array_equal(
        TopK.from_candidates(rows, scores, size, np.arange(candidate_count, dtype=np.uint64)).rows, expected
    )
    assert np.array_equal(sort_by_score(rows[None], scores[None], size)[0][0], expected)
