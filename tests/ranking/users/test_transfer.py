from dataclasses import replace

import numpy as np
import pytest

from tests.support.models import make_dataset, make_histories, make_model, make_ranker, rank_item_ids
from warmstart.schemas.events import Item

VECTORS = {
    "a1": (4, 0),
    "a2": (0, 2),
    "b1": (3, 4),
    "c1": (1, 0),
    "c2": (0, 1),
    "c3": (3, 4),
    "c4": (-1, 0),
    "c5": (0, 0),
}


@pytest.fixture(scope="module")
def ranker():
    model = make_model(make_dataset([Item(name, name[0]) for name in VECTORS]), "paper")
    maps = np.zeros((3, 3, 2, 2), np.float32)
    maps[0, 2] = [[0, -1], [1, 0]]  # from a: a 90-degree rotation
    maps[1, 2] = [[2, 0], [0, 0]]  # from b: a projection
    vectors = np.array(list(VECTORS.values()), np.int16)
    embeddings = model.embeddings._replace(vectors=vectors, maps=maps, lengths=np.hypot(*vectors.T))
    return make_ranker(replace(model, embeddings=embeddings))


def get_scores(ranker, history):
    scores = ranker.rank(make_histories(ranker, history), 4).scores[0, 2]
    return dict(zip(rank_item_ids(ranker, history, "c", 4), scores.tolist(), strict=True))


def test_user_vector_is_mapped_into_domain_without_history(ranker):
    assert get_scores(ranker, {"a1": 5}) == pytest.approx({"c2": 1, "c3": 0.8, "c1": 0, "c4": 0}, abs=1e-4)


def test_source_domains_are_weighted_by_like_count(ranker):
    # The means are (2, 1) and (3, 4), mapped to (-1, 2) and (6, 0). Weighted 2 to 1, they point to (1, 1).
    sqrt_half = 0.5**0.5
    expected = {"c3": 1.4 * sqrt_half, "c1": sqrt_half, "c2": sqrt_half, "c4": -sqrt_half}
    assert get_scores(ranker, {"a1": 5, "a2": None, "b1": 4}) == pytest.approx(expected, abs=1e-4)


def test_likes_in_target_domain_bypass_mapping(ranker):
    assert rank_item_ids(ranker, {"a1": 5, "c1": 5}, "c") == ["c3", "c2", "c4", "c5"]


@pytest.mark.parametrize("rating", [3, 9])
def test_low_or_out_of_scale_rating_only_hides_item(ranker, rating):
    assert rank_item_ids(ranker, {"a1": 5, "c3": rating}, "c") == ["c2", "c1", "c4", "c5"]


def test_explanation_splits_cosine_among_likes(ranker):
    # a1 and a2 map to (0, 4) and (-2, 0), whose sum has length sqrt(20); c3 points to (0.6, 0.8).
    [reason] = ranker.explain(
        make_histories(ranker, {"a1": 5, "a2": 5, "b1": 1}), ranker.catalogue.ids.get_rows(["c3"])
    )
    assert reason.signals == pytest.approx({"transfer": 2 / 20**0.5})
    assert reason.history == pytest.approx({0: 3.2 / 20**0.5, 1: -1.2 / 20**0.5})
