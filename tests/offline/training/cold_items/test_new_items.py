from dataclasses import replace

import lightgbm
import numpy as np
import pytest
from msgspec import structs

from tests.support.lectures import SUBJECTS, make_arrival, make_lecture_dataset, train_lecture_model
from tests.support.models import NOW, make_dataset, make_histories, make_model, make_ranker
from warmstart.offline.data.interactions import select_rows
from warmstart.offline.training.cold_items import lambdamart, ridge
from warmstart.offline.training.cold_items.folds import build_folds
from warmstart.offline.training.cold_items.new_items import collect_interactions
from warmstart.ranking.features import ivf
from warmstart.ranking.features.item_factors import predict_factors
from warmstart.ranking.features.item_features import FeatureStore, select_features
from warmstart.ranking.features.matching import score_all_pairs
from warmstart.ranking.model.parts import ItemFeatures
from warmstart.ranking.related.item_lists import explain_item_pairs
from warmstart.schemas.events import Item, ItemChange


@pytest.fixture(scope="module")
def ranker():
    """Return a ranker with a new talk and a new keynote on each subject, which differ only in type."""
    changes = []
    for subject in SUBJECTS:
        for item_type in ("talk", "keynote"):
            change = make_arrival(f"{subject} {item_type}", subject)
            changes.append(change._replace(item=structs.replace(change.item, type=item_type)))
    return make_ranker(train_lecture_model(), changes)


def get_new_item_ids(ranker, history, size=2, allowed=None):
    rows = ranker.rank(make_histories(ranker, history), size, ranker.get_eligible_items(allowed)).new[0, 0]
    return [ranker.catalogue.ids.get_id(row) for row in rows if row >= 0]


def test_new_item_factors_and_popularity_are_predicted_from_content(ranker):
    for subject in SUBJECTS:
        assert get_new_item_ids(ranker, {f"{subject}-1": 5, f"{subject}-2": None}) == [
            f"{subject} keynote",
            f"{subject} talk",
        ]
    assert get_new_item_ids(ranker, {}, 1)[0].endswith("keynote")


def test_dislikes_and_unknown_items_give_a_user_no_profile(ranker):
    assert get_new_item_ids(ranker, {"ethics-1": 1, "unknown": 5}, 12) == get_new_item_ids(ranker, {}, 12)


def test_new_lists_exclude_hidden_and_disallowed_items(ranker):
    assert len(item_ids := get_new_item_ids(ranker, {"ethics talk": 5}, 12)) == 11
    assert item_ids[0] == "ethics keynote"
    allowed = np.zeros(ranker.catalogue.size, bool)
    allowed[ranker.catalogue.ids.get_rows(["cinema talk", "cinema-1"])] = True
    assert get_new_item_ids(ranker, {"ethics-1": 5}, 3, allowed) == ["cinema talk"]


def test_new_item_explanation_lists_contributing_likes(ranker):
    history = make_histories(ranker, {"ethics-1": 5, "cinema-1": 5, "botany-1": 1})
    ids = ranker.catalogue.ids
    reasons = ranker.explain_new(history, ranker.rank(history, 12).new[0, 0])
    assert (np.diff([reason.score for reason in reasons]) < 0.05).all()
    (reason,) = ranker.explain_new(history, ids.get_rows(["ethics talk"]))
    assert [ids.get_id(row) for row in reason.history] == ["ethics-1", "cinema-1"]
    assert ranker.explain_new(make_histories(ranker, {}), ids.get_rows(["ethics talk"]))[0].signals.keys() == {
        "predicted_popularity"
    }


def test_explanation_sums_match_scores_up_to_a_constant(ranker):
    content_model = ranker.content.content_model
    store = ranker.content.store
    rows = ranker.catalogue.new_item_pools[0]
    retriever = content_model.cold_item_matcher
    retrieval = score_all_pairs(
        retriever.encode_query(store.select(np.array([0]))), retriever.encode_item(store.select(rows))
    )[0]
    scores = content_model.reranker.rescore(store, np.zeros_like(rows), rows, retrieval)
    explained = [sum(parts.values()) for parts in explain_item_pairs(ranker, 0, rows)]
    assert np.ptp(scores - explained) < 0.1 < np.ptp(scores - retrieval)


def test_views_of_hidden_items_do_not_leak_into_features():
    dataset = make_lecture_dataset()
    model = train_lecture_model()
    items = model.items
    features = model.features
    (fold,) = build_folds(features, collect_interactions(dataset, items), items, 0, 0)
    assert fold.hidden_rows.tolist() == list(range(144, 180))
    events = dataset.events
    reduced_dataset = replace(dataset, events=select_rows(events, (events.items < 144) | (events.users < 300)))
    interactions = collect_interactions(reduced_dataset, items)
    assert np.diff(interactions.coviews.left.indptr).all()
    (reduced_fold,) = build_folds(features, interactions, items, 0, 0)
    assert not np.array_equal(fold.grades, reduced_fold.grades)
    rows = np.union1d(fold.hidden_rows, np.intersect1d(fold.query_rows, reduced_fold.query_rows))
    assert len(rows) > 100
    np.testing.assert_equal(fold.store.select(rows), reduced_fold.store.select(rows))


def test_converted_trees_match_lightgbm_predictions():
    rng = np.random.default_rng(0)
    rows = np.round(rng.normal(size=(3000, 4)), 1).astype(np.float32)
    data = lightgbm.Dataset(rows, (rows[:, 0] * rows[:, 1] > 0.2) + 1 * (rows[:, 1] > 1), group=[30] * 100)
    booster = lightgbm.train(lambdamart.LIGHTGBM_PARAMETERS, data, 20)
    trees = lambdamart.convert_booster(booster)
    assert trees.predict(rows) == pytest.approx(booster.predict(rows, num_threads=1), abs=1e-5)
    assert trees.compute_contributions(rows).sum(axis=1) + trees.values[:, 1].sum() == pytest.approx(
        trees.predict(rows), abs=1e-4
    )


def test_factor_map_matches_closed_form_ridge_solution():
    items = [Item(name, "d", authors=(author,)) for name, author in zip("abcd", "XXXY", strict=True)]
    features = make_model(make_dataset(items)).features
    values = np.array([[1], [2], [3], [6]], np.float32)
    factor_map = ridge.fit_ridge(features, values, np.ones(4, bool), np.zeros(4), np.random.default_rng(0))
    # Relative to the mean of 3, an author's weight is the sum of the residuals divided by (their count + 3).
    assert predict_factors(factor_map, features)[:, 0] == pytest.approx([3 - 3 / 6] * 3 + [3 + 3 / 4], abs=1e-4)


def test_recent_training_item_gets_predicted_popularity():
    dataset = make_lecture_dataset()
    recent = structs.replace(make_arrival("recent", "ethics").item, published_at="2027-01-10")
    streamed_copy = structs.replace(recent, item_id="twin")
    ranker = make_ranker(
        make_model(replace(dataset, items=[*dataset.items, recent])),
        [ItemChange("twin", streamed_copy, arrived_at_ms=NOW)],
    )
    popularity = ranker.content.store.select(ranker.catalogue.ids.get_rows(["recent", "twin"])).popularity
    assert popularity[0] == popularity[1] > 1


def test_ivf_search_recalls_most_exact_nearest_neighbours(monkeypatch):
    dataset = make_dataset(make_lecture_dataset().items)
    exact_neighbours = make_model(dataset).features.similar
    monkeypatch.setattr(ivf, "MAX_CLUSTER_SIZE", 15)
    model = make_model(dataset)
    assert np.diff(model.ivf.indptr).tolist() == [15] * 12
    nearest = (table.keys[table.indptr[:-1]] for table in (exact_neighbours, model.features.similar))
    assert np.equal(*nearest).mean() > 0.9


def test_many_edits_keep_block_count_and_stale_rows_bounded():
    rng = np.random.default_rng(0)
    store = FeatureStore.from_model_features(ItemFeatures(popularity=np.zeros(0)), 0)
    expected_popularity = np.zeros(200)
    is_stored = np.zeros(200, bool)
    for step in range(1, 400):
        rows = rng.choice(200, rng.choice([1, 1, 1, 30]), replace=False)
        is_stored[rows] = False
        expected_popularity[rows] = step
        store = store.retain_streamed(is_stored).with_features(
            rows, select_features(ItemFeatures(popularity=expected_popularity), rows)
        )
        is_stored[rows] = True
        assert len(store.blocks) <= 8
        assert sum(len(block.rows) for block in store.blocks) <= 500
    assert store.select(np.flatnonzero(is_stored)).popularity.tolist() == expected_popularity[is_stored].tolist()
