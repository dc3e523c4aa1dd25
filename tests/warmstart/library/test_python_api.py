import re
import subprocess
import sys

import pandas as pd
import polars as pl
import pytest

import warmstart
from tests.support.models import make_ranker, rank_item_ids
from tests.support.servers import ROOT
from warmstart import sample
from warmstart.cli import main
from warmstart.ranking.model import versions
from warmstart.schemas.times import DAY_MS, get_current_time_ms


@pytest.fixture(scope="module")
def example_namespace(tmp_path_factory):
    """The global namespace after running the examples in docs/python.md in order."""
    directory = tmp_path_factory.mktemp("notebook")
    namespace = {}
    sample.generate_sample(user_count=80).write_files(directory / "sample")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        for block in re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/python.md").read_text("utf-8")):
            exec(block, namespace)
    return namespace | {"directory": directory}


def test_documented_examples_give_documented_results(example_namespace):
    films = example_namespace["films"]
    varied = example_namespace["varied"]
    report = example_namespace["report"]
    assert films.columns == ["item_id", "title", "score", "domain", "authors", "categories"]
    assert (films["domain"].to_list(), films["score"].is_sorted(descending=True)) == (["films"] * 5, True)
    assert (len(varied), varied["authors"].explode().is_unique().all()) == (10, True)
    assert "astronomy" not in varied["categories"].explode()
    assert str(report).startswith("Warmstart learned from")
    assert {"blend", "popularity"} <= set(report.scores["ranker"])
    assert (example_namespace["directory"] / "report/report.html").exists()


def test_recommend_matches_worker_ranker_on_saved_model(example_namespace):
    history = {"b1": 5, "b2": 1, "f3": None}
    ranker = make_ranker(versions.load_model(example_namespace["directory"] / "model"))
    assert example_namespace["model"].recommend(history, 30, domain="films")["item_id"].to_list() == rank_item_ids(
        ranker, history, "films", 30
    )


def test_all_history_formats_give_same_list(example_namespace):
    model = example_namespace["model"]
    rows = {"user": ["a", "a"], "item": ["b2", "b1"], "rating": [1, 5], "timestamp": ["2024-02-02", "2024-02-01"]}
    expected = model.recommend({"b1": 5, "b2": 1})
    assert model.recommend(pl.DataFrame(rows)).equals(expected)
    assert model.recommend(pd.DataFrame(rows)).equals(expected)
    assert model.recommend(pl.Series(["b1"])).equals(model.recommend("b1"))
    assert model.recommend(pl.DataFrame(rows).clear()).equals(model.recommend([]))
    with pytest.warns(UserWarning, match="lacks 1 of the history's items, such as 'missing'"):
        assert model.recommend({"missing": 5, "b1": 5, "b2": 1}).equals(expected)


def test_train_accepts_order_frame_with_integer_ids_and_no_items():
    orders = pd.DataFrame([(user, item) for user in range(9) for item in ((1, 2) if user % 2 else (3, 4))])
    model = warmstart.train(orders.set_axis(["customer_id", "product_id"], axis=1))
    assert model.recommend([1], 1)["item_id"].to_list() == model.similar_items(1, 1)["item_id"].to_list() == ["2"]
    assert sorted(model.popular(exclude=[1, 99])["item_id"]) == ["2", "3", "4"]


@pytest.mark.parametrize(
    ("call", "expected_message"),
    [
        (lambda model: model.recommend(domain="film"), "Choose from books, films, lectures"),
        (lambda model: model.recommend(n=0), "at `n`"),
        (lambda model: model.recommend({"b1": 9}), "9 of 'b1' is not from 0 to 5"),
        (lambda model: model.recommend(filter={"colour": "red"}), "No item has the attribute colour"),
        (lambda model: model.recommend(pl.DataFrame({"user": ["a", "b"], "item": "b1"})), "has 2 users"),
        (lambda model: model.similar_items("nothing"), "no item 'nothing'"),
        (lambda _: warmstart.train("ratings.csv", encodr="none"), "Unknown setting encodr"),
    ],
)
def test_invalid_argument_raises_descriptive_user_error(example_namespace, call, expected_message):
    with pytest.raises(warmstart.UserError, match=expected_message):
        call(example_namespace["model"])


def test_save_rejects_changed_default_domain(example_namespace):
    other_model = warmstart.train(pl.DataFrame({"user": ["a"], "item": ["x"]}), default_domain="toys")
    with pytest.raises(warmstart.UserError, match="Train with default_domain="):
        other_model.save(example_namespace["directory"] / "model")


def test_import_loads_no_numerical_library():
    code = "import sys, warmstart; print({'numpy', 'polars', 'numba'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT).stdout == "set()\n"


def test_version_matches_latest_changelog_entry(capsys):
    with pytest.raises(SystemExit, match="0"):
        main.run_command(["--version"])
    latest_version = re.search(r"(?m)^## (\S+)", (ROOT / "CHANGELOG.md").read_text("utf-8"))[1]
    assert capsys.readouterr().out == f"warmstart {latest_version}\n"


def test_long_lived_model_follows_expiry_and_item_list_rules(monkeypatch):
    now_ms = get_current_time_ms()
    rows = {"item_id": ["a", "b", "c", "d"], "title": ["Bread"] * 4, "language": ["en", "en", "en", "de"]}
    items = pl.DataFrame(rows | {"expires_at": [None, now_ms + DAY_MS, now_ms - DAY_MS, None]})
    item_lists = {"filter": {"language": {"$item": "language"}}}
    model = warmstart.train(items=items, encoder="none", ranker="paper", item_lists=item_lists)
    assert model.similar_items("a")["item_id"].to_list() == ["b"]
    monkeypatch.setattr("warmstart.library.recommender.get_current_time_ms", lambda: now_ms + DAY_MS)
    assert sorted(model.popular()["item_id"]) == ["a", "d"]
