from itertools import combinations
from math import log

import numpy as np
import pytest

from tests.support.models import NOW, make_dataset, make_histories, make_model, make_ranker
from warmstart.offline.data import coviews
from warmstart.offline.data.coviews import count_coviews
from warmstart.offline.data.dataset import Pairs
from warmstart.offline.training.progress import Progress
from warmstart.ranking.related.item_lists import explain_item_pairs, rank_related_items
from warmstart.schemas.events import Item, ItemChange

TRUE_WEIGHTS = {"intercept": 2, "type='talk'": 3, "type='demo'": 1, "language='en'": 0.5, "language='sl'": 4}
TRUE_WEIGHTS |= {"parent": 6, "title": 1.5, "description": 0.25, "categories": 2, "authors": 5}


def make_random_item(item_id, rng):
    def sample_labels(kind, count):
        return tuple(f"{kind}{n}" for n in rng.choice(7, count, replace=False))

    kind = str(rng.choice(["talk", "demo"]))
    language = str(rng.choice(["en", "sl"]))
    texts = " ".join(sample_labels("t", 2)), " ".join(sample_labels("d", 3))
    return Item(
        item_id, "d", *texts, sample_labels("a", 1), sample_labels("c", 2), sample_labels("p", 1)[0], kind, language
    )


RNG = np.random.default_rng(0)
TRAINING_ITEMS = [make_random_item(f"old{n}", RNG) for n in range(40)]
NEW_ITEMS = [make_random_item(f"new{n}", RNG) for n in range(25)]
PARENTS = {f"p{n}": [f"series{n % 2}"] for n in range(7)}


def predict_reference_coviews(a, b):
    """Return the co-views of items `a` and `b` by the published formula with TRUE_WEIGHTS, computed with sets."""

    def sum_shared_idf(get_terms):
        return sum(
            log(len(TRAINING_ITEMS) / sum(term in get_terms(item) for item in TRAINING_ITEMS))
            for term in set(get_terms(a)) & set(get_terms(b))
        )

    parents_a, parents_b = ({item.parent, *PARENTS[item.parent]} for item in (a, b))
    values = {
        "intercept": 1,
        f"type={a.type!r}": a.type == b.type,
        f"language={a.language!r}": a.language == b.language,
        "parent": len(parents_a & parents_b) / len(parents_a | parents_b),
        "title": sum_shared_idf(lambda item: item.title.split()),
        "description": sum_shared_idf(lambda item: item.description.split()),
        "categories": sum_shared_idf(lambda item: item.categories),
        "authors": sum_shared_idf(lambda item: item.authors),
    }
    return sum(TRUE_WEIGHTS[name] * value for name, value in values.items())


def make_pairs(rows):
    a, b, counts = zip(*rows, strict=True)
    return Pairs(np.array(a, np.int32), np.array(b, np.int32), np.array(counts, np.float32))


@pytest.fixture(scope="module")
def ranker():
    rows = [
        (a, b, predict_reference_coviews(TRAINING_ITEMS[a], TRAINING_ITEMS[b]) if (a + b) % 5 else 1)
        for a, b in combinations(range(len(TRAINING_ITEMS)), 2)
    ]
    model = make_model(make_dataset(TRAINING_ITEMS, pairs=make_pairs(rows), hierarchy={"parent": PARENTS}), "paper")
    return make_ranker(model, [ItemChange(item.item_id, item, arrived_at_ms=NOW) for item in NEW_ITEMS])


def test_true_weights_are_recovered_from_pairs_with_two_viewers(ranker):
    regression = ranker.catalogue.model.regression
    assert regression.weights == pytest.approx(TRUE_WEIGHTS, abs=1e-4)
    assert "OLS Regression Results" in regression.summary


def test_an_item_gets_the_new_items_with_the_highest_prediction(ranker):
    for old, rows in zip(TRAINING_ITEMS, rank_related_items(ranker, range(len(TRAINING_ITEMS)), 10).new, strict=True):
        expected_scores = sorted((predict_reference_coviews(old, new) for new in NEW_ITEMS), reverse=True)[:10]
        assert [predict_reference_coviews(old, ranker.catalogue.get_item(row)) for row in rows] == pytest.approx(
            expected_scores
        )


def test_explanation_sums_to_prediction_minus_intercept(ranker):
    reasons = explain_item_pairs(ranker, 0, ranker.catalogue.ids.get_rows([item.item_id for item in NEW_ITEMS]))
    assert [sum(parts.values()) for parts in reasons] == pytest.approx(
        [predict_reference_coviews(TRAINING_ITEMS[0], new) - 2 for new in NEW_ITEMS], 1e-4
    )


def test_user_gets_new_items_with_highest_prediction_from_likes(ranker):
    rows = ranker.rank(make_histories(ranker, {"old3": 5, "old4": 1, "unknown": 5}), 5).new[0, 0]
    expected_scores = sorted((predict_reference_coviews(TRAINING_ITEMS[3], new) for new in NEW_ITEMS), reverse=True)[:5]
    assert [
        predict_reference_coviews(TRAINING_ITEMS[3], ranker.catalogue.get_item(row)) for row in rows
    ] == pytest.approx(expected_scores)


def get_coview_counts(dataset, domain):
    a, b, counts = count_coviews(dataset, np.array(domain, np.int16), 0).pairs
    return dict(zip(zip(a.tolist(), b.tolist(), strict=True), counts.tolist(), strict=True))


def test_coviews_come_from_the_pairs_or_the_ratings_or_both():
    items = [Item(name, "d") for name in "abc"] + [Item("x", "e")]
    ratings = [(user, item, 1) for user, viewed_ids in enumerate(["abx", "bax", "abc"]) for item in viewed_ids]
    given_pairs = make_pairs([(2, 0, 1), (1, 2, 7), (0, 3, 9)])
    assert get_coview_counts(make_dataset(items, ratings), [0, 0, 0, 1]) == {(0, 1): 3}
    assert get_coview_counts(make_dataset(items, ratings, pairs=given_pairs), [0, 0, 0, 1]) == {(1, 2): 7}
    combined_dataset = make_dataset(items, ratings, pairs=given_pairs, add_coviews=True)
    assert get_coview_counts(combined_dataset, [0, 0, 0, 1]) == {(0, 1): 3, (0, 2): 2, (1, 2): 8}


def test_a_heavy_user_adds_pairs_in_proportion_to_their_views(monkeypatch):
    monkeypatch.setattr(coviews, "_COVIEWS_PER_BLOCK", 50_000)
    items = [Item(str(n), "d") for n in range(1000)]
    dataset = make_dataset(items, [(user, item.item_id, 5) for user in (0, 1) for item in items])
    assert len(get_coview_counts(dataset, [0] * 1000)) == 5 * 200 * 199 // 2
    monkeypatch.setattr(coviews, "MAX_PAIRS", 10_000)
    sample = get_coview_counts(dataset, [0] * 1000)
    assert 7000 < len(sample) <= 10_000
    assert np.bincount([a // 200 for a, _ in sample]).min() > 1300


TITLED_ITEMS = [Item(str(n), "d", f"topic{n % 3} part{n % 2}", language="en") for n in range(10)]
VIEWS = [(user, str(n), 5) for user in range(12) for n in range(10) if (user + 2) * (n + 1) % 7 < 4]


@pytest.mark.parametrize("method", ["paper", "blend"])
@pytest.mark.parametrize(
    ("dataset", "expected_note"),
    [
        (make_dataset(TITLED_ITEMS), "no two items of a domain have two viewers"),
        (make_dataset(TITLED_ITEMS[:1]), "no two items of a domain have two viewers"),
        (make_dataset([Item(str(n), "d") for n in range(10)], VIEWS), "no text or labels"),
        (make_dataset([Item(str(n), "d", "same") for n in range(10)], VIEWS), "the same for all pairs"),
        (make_dataset(TITLED_ITEMS, pairs=make_pairs([(0, 1, 2), (0, 3, 5)])), "only 2 pairs"),
        (
            make_dataset(TITLED_ITEMS, [(user, str(n), 1) for user in (0, 1) for n in range(10)]),
            "the same number of co-views",
        ),
        (make_dataset(TITLED_ITEMS, VIEWS), "without weight: type, language, parent, description, categories, authors"),
    ],
)
def test_sparse_data_gives_full_lists_and_a_note_on_missing_input(dataset, expected_note, method):
    progress = Progress()
    model = make_model(dataset, method, progress)
    assert expected_note in "\n".join(progress.notes)
    assert "nan" not in model.regression.summary.lower()
    arrays = [value for value in model.to_flat_values().values() if isinstance(value, np.ndarray)]
    assert not any(np.isnan(array).any() for array in arrays)
    new = [Item("x", "d", "topic1"), Item("y", "d"), Item("z", "d", "unheard of", authors=("Ann",))]
    ranker = make_ranker(model, [ItemChange(item.item_id, item, arrived_at_ms=NOW) for item in new])
    lists = rank_related_items(ranker, range(ranker.catalogue.size), 2)
    assert min(lists.items.min(), lists.new.min()) >= 0
    assert np.isfinite(lists.scores).all()
    assert ranker.rank(make_histories(ranker, {}, {"0": 5}, {"0": 1}), 3).new.min() >= 0
