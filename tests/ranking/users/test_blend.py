from dataclasses import replace

import numpy as np
import pytest
from scipy.sparse import csr_array

from tests.support.models import make_dataset, make_histories, make_model, make_ranker, rank_item_ids
from warmstart.offline.training.collaborative.products import to_sparse_rows
from warmstart.ranking.core.neighbours import STRENGTHS, Neighbours
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.model.parts import PRIOR_LIKES, BlendWeights, Factors, HistoryRules
from warmstart.ranking.users.history_weights import compute_history_weights
from warmstart.schemas.events import Item

ITEM_COUNT = 300


@pytest.fixture(scope="module")
def base_model():
    return make_model(make_dataset([Item(str(n), "ab"[n % 2]) for n in range(ITEM_COUNT)]))


def make_neighbours(links):
    """Build a table from a matrix, or from a dict of strengths by (source, target)."""
    if isinstance(links, dict):
        links = csr_array((list(links.values()), tuple(zip(*links, strict=True))), (ITEM_COUNT, ITEM_COUNT))
    return Neighbours.from_sparse_rows(to_sparse_rows(csr_array(links)))


def make_blend_ranker(
    base_model, links, likes=(), factors=None, like_weights=(0.01, 0.001), sequence=None, vectors=None, **rules
):
    """Return a ranker with the given `links`, and with `likes` as like counts by row."""
    counts = np.array([dict(likes).get(row, 0) for row in range(ITEM_COUNT)], np.float32)
    weights = BlendWeights(
        popularity=tuple(like_weight * (counts.sum() + PRIOR_LIKES) for like_weight in like_weights),
        vectors=vectors or {},
        history=HistoryRules(**{"recency_decay": 0} | rules),
        sequence_share=0.5 if sequence else 0.0,
    )
    blend_model = base_model.blend._replace(weights=weights, collaborative=make_neighbours(links), factors=factors)
    blend_model = blend_model._replace(sequence=make_neighbours(sequence)) if sequence else blend_model
    return make_ranker(replace(base_model, blend=blend_model, popularity=base_model.popularity._replace(likes=counts)))


def get_scores(ranker, history, domain, size, **columns):
    columns = {
        name: np.array(values, getattr(make_histories(ranker, history), name).dtype) for name, values in columns.items()
    }
    lists = ranker.rank(make_histories(ranker, history)._replace(**columns), size)
    domain_index = "ab".index(domain)
    return dict(
        zip(
            ranker.catalogue.ids.get_ids(lists.items[0, domain_index]),
            lists.scores[0, domain_index].tolist(),
            strict=True,
        )
    )


def test_score_is_mean_link_strength_plus_domain_weighted_popularity(base_model):
    ranker = make_blend_ranker(base_model, {(0, 1): 1, (2, 1): 0.5, (2, 3): 2, (0, 4): 1}, {3: 4, 5: 9, 4: 9})
    history = dict.fromkeys(["0", "2", "10", "12"], 5)  # four entries halve popularity
    assert get_scores(ranker, history, "b", 3) == pytest.approx({"3": 0.525, "1": 0.38, "5": 0.05})
    assert get_scores(ranker, history, "a", 2) == pytest.approx({"4": 0.255, "6": 0.0005})


def test_older_entries_decay_and_equal_times_have_equal_weights(base_model):
    ranker = make_blend_ranker(base_model, {(0, 1): 1, (2, 3): 1}, recency_decay=2.0, like_weights=(0, 0))
    history = {"0": 5, "2": 5}
    assert get_scores(ranker, history, "b", 2) == pytest.approx({"3": 0.75, "1": 0.25})  # weights 1 and 1/3
    assert get_scores(ranker, history, "b", 2, times=[7, 7]) == pytest.approx({"1": 0.5, "3": 0.5})


def test_sequence_table_favours_latest_entry(base_model):
    ranker = make_blend_ranker(base_model, {(9, 9): 1}, sequence={(0, 1): 1, (2, 3): 1}, like_weights=(0, 0))
    assert get_scores(ranker, {"0": 5, "2": 5}, "b", 2) == pytest.approx({"3": 0.8, "1": 0.2})  # weights 1 and 1/4


def test_strength_is_damped_and_scale_invariant(base_model):
    ranker = make_blend_ranker(base_model, {(0, 1): 1, (2, 3): 1}, like_weights=(0, 0))
    history = {"0": None, "2": None}
    for amounts in ([50_000, 1], [5e9, 0.1]):
        assert get_scores(ranker, history, "b", 2, amounts=amounts) == pytest.approx({"1": 16 / 17, "3": 1 / 17})
    in_minutes, in_seconds = (get_scores(ranker, history, "b", 2, amounts=[unit, 3 * unit]) for unit in (1, 60))
    assert in_minutes == pytest.approx(in_seconds)
    assert in_minutes["3"] / in_minutes["1"] == pytest.approx(3**0.35)


def test_item_with_cancelled_evidence_is_listed_once(base_model):
    ranker = make_blend_ranker(base_model, {(0, 1): 1, (2, 1): 2, (4, 3): 1}, {1: 5}, dislike=-0.5)
    history = {"0": 5, "2": 1, "4": 5}
    assert rank_item_ids(ranker, history, "b", 3) == ["3", "1", "5"]
    assert ranker.explain(make_histories(ranker, history), [1])[0].signals == pytest.approx(
        {"popularity": 0.06 * 1.5 / 2.5}
    )


def test_dislike_adds_no_evidence_even_with_positive_weight(base_model):
    ranker = make_blend_ranker(base_model, {(0, 9): 1}, sequence={(0, 9): 1}, dislike=1.0, lukewarm=1.0)
    assert rank_item_ids(ranker, {"0": 2}, "b", 3) == rank_item_ids(ranker, {}, "b", 3) == ["1", "3", "5"]
    assert rank_item_ids(ranker, {"0": 3}, "b", 3) == ["9", "1", "3"]


def test_cosines_multiply_shortlist_scores(base_model):
    vectors = np.zeros((ITEM_COUNT, 2), np.int8)
    vectors[[0, 1, 3]] = (100, 0), (0, 100), (60, 80)
    factors = Factors(vectors, np.hypot(*vectors.T.astype(np.float32)))
    ranker = make_blend_ranker(base_model, {(0, 1): 1.5, (0, 3): 1}, factors=factors, vectors={"factors": (1, 0)})
    assert get_scores(ranker, {"0": 5}, "b", 1) == pytest.approx({"3": 1.01 * np.exp(0.6)}, rel=0.01)
    [reason] = ranker.explain(make_histories(ranker, {"0": 5}), [3])
    assert reason.signals == pytest.approx({"liked_together": 1, "factors": 1.01 * 0.822, "popularity": 0.01}, rel=0.02)
    [score] = ranker.score(make_histories(ranker, {"0": 5}), SparseRows.from_single_row(np.array([3], np.int32)))
    assert score == pytest.approx(reason.score)


@pytest.mark.parametrize("size", [1, 7, 160])
def test_lists_match_exhaustive_scoring(base_model, size):
    rng = np.random.default_rng(size)
    links = rng.choice(STRENGTHS[160:190], (ITEM_COUNT, ITEM_COUNT)) * (rng.random((ITEM_COUNT, ITEM_COUNT)) < 0.1)
    likes = rng.integers(5, size=ITEM_COUNT)
    likes[0] += 2048 - PRIOR_LIKES - likes.sum()  # so that every share is exact
    ranker = make_blend_ranker(base_model, links, dict(enumerate(likes)), like_weights=(2**-6, 2**-6))
    for _ in range(10):
        history_rows = rng.choice(ITEM_COUNT, 4, replace=False)
        expected_scores = links[history_rows].sum(axis=0) / 4 + (likes + 1) / 128
        expected_order = [
            row for row in np.argsort(-expected_scores, kind="stable") if row % 2 and row not in history_rows
        ]
        assert rank_item_ids(ranker, dict.fromkeys(map(str, history_rows), 5), "b", size) == [
            str(row) for row in expected_order[:size]
        ]


def test_link_budget_is_bounded_for_long_history(base_model):
    ranker = make_ranker(base_model)
    history = make_histories(ranker, dict.fromkeys(map(str, range(50_000)), 5))._replace(
        rows=np.zeros(50_000, np.int32)
    )
    rules = HistoryRules(recency_decay=0)
    long_term, short_term, _ = compute_history_weights(
        history, np.ones(50_000, np.int8), ranker.catalogue.domain, 2, rules, 720
    ).depths
    assert np.flatnonzero(long_term).tolist() == list(range(49_500, 50_000))
    assert long_term.sum() <= 8 * 2 * 720
    assert short_term.sum() <= 2 * 730


def test_strength_quantisation_error_is_within_four_percent():
    strengths = np.geomspace(0.0003, 15, 500, dtype=np.float32)
    assert make_neighbours(strengths[None]).select_rows(np.arange(1)).weights == pytest.approx(strengths, rel=0.04)
