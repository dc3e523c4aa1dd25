import json
import re
from argparse import Namespace
from dataclasses import replace
from math import log2, sqrt

import msgspec
import numpy as np
import pytest
from scipy.sparse import csr_array

from tests.support.models import NOW, make_dataset, make_histories, make_model, make_ranker, make_topic_dataset
from warmstart import sample
from warmstart.cli.commands import evaluate as command
from warmstart.common.errors import UserError
from warmstart.offline.evaluation import metrics
from warmstart.offline.evaluation.holdout import build_holdout
from warmstart.offline.evaluation.lists import as_paper_model
from warmstart.offline.evaluation.personalisation import build_category_matrix, compute_list_measures
from warmstart.offline.evaluation.regression_experiment import (
    compute_lmg_importance,
    cross_validate_error,
    summarise_residuals,
)
from warmstart.offline.evaluation.results import HISTORY_TITLES
from warmstart.offline.evaluation.run import evaluate_dataset
from warmstart.offline.input.dataset_reader import read_dataset
from warmstart.offline.training.cold_items.regression import DesignMatrix
from warmstart.offline.training.progress import Progress
from warmstart.ranking.related.item_lists import rank_related_items
from warmstart.schemas.events import Item, ItemChange
from warmstart.schemas.settings import Settings


def pad_lists(*lists):
    return np.array([[*items, *[-1] * (metrics.LIST_LENGTH - len(items))] for items in lists])


def make_truth_matrix(*counts):
    dense = np.zeros((len(counts), 200))
    for row, counts_by_item in zip(dense, counts, strict=True):
        row[list(counts_by_item)] = list(counts_by_item.values())
    return csr_array(dense)


def test_recall_precision_and_ndcg():
    scores = metrics.compute_query_metrics(
        pad_lists([5, 1, *range(20, 28), 2], []), make_truth_matrix({1: 1, 2: 1, 3: 1}, {0: 1})
    )
    ideal = 1 + 1 / log2(3) + 1 / 2
    assert scores["recall@10"].tolist() == [1 / 3, 0]
    assert scores["recall@50"].tolist() == [2 / 3, 0]
    assert scores["precision@50"].tolist() == [2 / 50, 0]
    assert scores["ndcg@10"] == pytest.approx([1 / log2(3) / ideal, 0])
    assert scores["ndcg@100"] == pytest.approx([(1 / log2(3) + 1 / log2(12)) / ideal, 0])


def test_marp_counts_only_the_most_viewed_and_their_ties():
    truth = make_truth_matrix({1: 9, 2: 8, 3: 7, 4: 6, 5: 5, 6: 5, 7: 2})
    # At 5, items 6 and 1 count, but not 7. From 10 on, all seven are relevant, and four are retrieved.
    assert metrics.compute_query_metrics(pad_lists([7, 6, 50, 1, 51, 2]), truth)["marp"] == pytest.approx(
        [(2 / 5 + 5 * 4 / 7) / 6]
    )


def test_mean_and_coverage_confidence_intervals():
    margin = 3.182446 * sqrt(0.05 / 3) / 2  # Student's t for 3 degrees of freedom
    assert metrics.estimate_mean(np.array([0.3, 0.4, 0.5, 0.6])) == pytest.approx((0.45, 0.45 - margin, 0.45 + margin))
    assert metrics.estimate_mean(np.array([0.5])) == (0.5, 0, 1)
    # Leaving out one list at a time covers 3, 3, 3 and 1 items: the jackknife's error is 1.5 items.
    lists = np.array([[0, -1], [0, -1], [0, -1], [1, 2]])
    assert metrics.estimate_coverage(lists, 100) == pytest.approx((0.03, 0, 0.03 + 3.182446 * 0.015))


def test_calibration_off_topic_share_and_popular_overlap():
    labels = [("a",), ("A", "b"), ("c",), ()]
    categories = build_category_matrix([Item(str(n), "books", categories=names) for n, names in enumerate(labels)])
    profiles = csr_array([[0.5, 0.5, 0], [0, 0, 1], [0, 0, 0], [1, 0, 0]])
    lists = np.array([[0, 1, 2, 3], [2, -1, -1, -1], [0, 1, -1, -1], [-1, -1, -1, -1]])
    measures = compute_list_measures(lists, np.array([0, 3, -1]), profiles, categories)
    assert measures["calibration@10"] == pytest.approx([1 / 2 + 1 / 6, 1])
    assert measures["off_topic@10"] == pytest.approx([1 / 3, 0])
    assert measures["popular_overlap@10"].tolist() == [0.5, 0, 0.5]


def test_lmg_splits_shared_variance_between_features():
    a, b, c = np.array([[1, 1, -1, -1], [1, -1, 1, -1], [1, -1, -1, 1]], float)
    design_matrix = DesignMatrix(np.column_stack([a, a + b]), ["", ""], np.array([3, 4]), np.array([-1, -1]), [], True)
    # Alone they explain 1/2 and 1/4, and together 1/2.
    assert compute_lmg_importance(design_matrix, a + c) == pytest.approx(
        {"title": (1 / 2 + 1 / 4) / 2, "description": (1 / 4 + 0) / 2}
    )


def test_standard_error_is_cross_validated():
    assert cross_validate_error(np.empty((3, 0)), np.array([0.0, 3, 6]), np.arange(3)) == pytest.approx(
        sqrt(2 * 4.5**2 / 3)
    )


def test_whiskers_exclude_outliers():
    assert msgspec.structs.astuple(summarise_residuals(np.array([1.0, 2, 3, 4, 100]))) == (1, 1, 2, 3, 4, 4, 100)


def test_no_answer_is_in_training_or_in_a_history():
    holdout = build_holdout(make_topic_dataset(), None, Settings(), NOW, np.random.default_rng(0))
    training_pairs, history_pairs = (
        set(zip(*ratings[:2], strict=True)) for ratings in (holdout.training.ratings, holdout.histories)
    )
    training_item_count = len(holdout.training.items)
    assert (training_item_count, len({task.name for task in holdout.tasks})) == (108, 5)
    assert training_pairs < history_pairs
    assert max(item for _, item in history_pairs) < training_item_count
    for task in holdout.tasks:
        rows, items = task.truth.nonzero()
        assert set(rows) == set(range(len(task.queries)))
        assert {holdout.items[item].domain for item in items} == {task.domain}
        assert set(items >= training_item_count) == {task.name.startswith("new_for")}
        assert task.name == "new_for_items" or not history_pairs & set(zip(task.queries[rows], items, strict=True))
        if task.name == "new_to_domain":
            assert task.domain not in {
                holdout.items[item].domain for user, item in history_pairs if user in task.queries
            }
        if task.name == "unseen_users":
            assert not {user for user, _ in training_pairs} & set(task.queries)


def test_the_latest_ratings_and_the_newest_items_are_the_ones_held_out():
    items = [Item(str(n), "books", "A title", published_at=f"{1980 + n}-01-01") for n in range(20)]
    dataset = make_dataset(items, [(user, str(n), 5) for user in range(20) for n in (19, 4, 3, 2, 1, 0)])
    holdout = build_holdout(dataset, None, Settings(), NOW, np.random.default_rng(0))
    answers = {task.name: {holdout.items[n].item_id for n in task.truth.indices} for task in holdout.tasks}
    assert {item.item_id for item in holdout.items[18:]} == {"18", "19"}
    assert answers == {"later_ratings": {"0"}, "unseen_users": {"0"}, "new_for_users": {"19"}, "new_for_items": {"19"}}


def test_paper_ranker_from_blend_model_matches_separately_trained_one(tmp_path, monkeypatch):
    monkeypatch.setattr("warmstart.offline.training.cold_items.lambdamart.MIN_LISTS", 1)
    files = {kind: [path] for kind, path in sample.generate_sample(user_count=100).write_files(tmp_path).items()}
    dataset = read_dataset(Settings(), **files)
    lists = []
    arrivals = [
        ItemChange(f"new-{n}", msgspec.structs.replace(item, item_id=f"new-{n}", published_at=""), arrived_at_ms=NOW)
        for n, item in enumerate(dataset.items[::20])
    ]
    for model in (make_model(dataset, "paper"), as_paper_model(make_model(dataset))):
        assert model.regression.fitted
        assert bool(model.cold_start and model.cold_start.trees) == bool(lists), "the blend has all its parts"
        ranker = make_ranker(model, arrivals)
        ranked = ranker.rank(make_histories(ranker, *({item.item_id: 5} for item in dataset.items[::50])), 20)
        lists.append([array.tolist() for array in (*ranked, rank_related_items(ranker, range(60), 5).new)])
    assert lists[0] == lists[1]


def test_too_little_data_raises_and_skipped_tasks_are_reported():
    settings = Settings(encoder="none")
    items_without_content = [Item(item.item_id, "books") for item in make_topic_dataset().items]
    with pytest.raises(UserError, match="too little to hold anything out"):
        evaluate_dataset(
            make_dataset(items_without_content, [(0, items_without_content[0].item_id, 5)]), settings, Progress()
        )
    evaluation = evaluate_dataset(
        replace(make_topic_dataset(40), items=items_without_content), settings, Progress(), papers=True
    )
    assert {result.task for result in evaluation.tasks} == {"replay", "later_ratings"}
    for missing in ("users new to a domain", "new items for items", "No cross-domain experiment", "No regression"):
        assert missing in " ".join(evaluation.notes)


def test_evaluate_command_beats_popularity_and_writes_self_contained_report(tmp_path, capsys):
    (directory := tmp_path / "<b>").mkdir()
    sample_data = sample.generate_sample(user_count=120)
    sample_data.ratings[:] = (msgspec.structs.replace(rating, timestamp=None) for rating in sample_data.ratings)
    files = {kind: [path] for kind, path in sample_data.write_files(directory).items()}
    files["items"][0].write_bytes(
        msgspec.json.Encoder().encode_lines(item for item in sample_data.items if item.domain != "lectures")
    )
    command.run(
        Settings(encoder="none"), Namespace(**files, pairs=[], out=tmp_path / "out", papers=True, split_at=None)
    )
    evaluation = json.loads((tmp_path / "out/evaluation.json").read_text())
    assert len(evaluation["tasks"]) == 10

    def pool_metric(ranker, task, metric):
        results = [result for result in evaluation["tasks"] if result["task"] == task]
        return np.average(
            [task_result["rankers"][ranker][metric][0] for task_result in results],
            weights=[task_result["queries"] for task_result in results],
        )

    assert pool_metric("blend", "later_ratings", "ndcg@10") > 1.5 * pool_metric(
        "popularity", "later_ratings", "ndcg@10"
    )
    assert [len(direction["joint"]) for direction in evaluation["directions"]] == [10, 10]
    # The experiment scores pair by pair, and the worker by sparse products. Only tie-breaking may differ.
    marp = evaluation["regression"]["weightings"]["idf"]["marp"][0]
    assert marp == pytest.approx(pool_metric("paper", "new_for_items", "marp"), abs=0.02)

    page = (tmp_path / "out/report.html").read_text("utf-8")
    printed = capsys.readouterr().out
    assert f"{evaluation['tasks'][0]['rankers']['paper']['recall@50'][0]:.3f} [" in printed
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["data:"] * (10 + 1 + 1)
    results = {(result["history"], result["domain"]): result["rankers"] for result in evaluation["personalisation"]}
    assert results.keys() == {(kind, domain) for kind in HISTORY_TITLES for domain in ("books", "films")}
    rankers = results["full", "books"]
    assert rankers["blend"]["calibration@10"][0] > 1.5 * rankers["popularity"]["calibration@10"][0]
    assert rankers["blend"]["popular_overlap@10"][0] < 0.5 < rankers["popularity"]["popular_overlap@10"][0] == 1
    for output in (printed, page):
        assert "Only new items: films" in output
        assert f"{rankers['blend']['off_topic@10'][0]:.3f} " in output
    assert "&lt;b&gt;" in page
    assert "<b>" not in page
