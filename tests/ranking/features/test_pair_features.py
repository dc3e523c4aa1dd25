from math import log

import numpy as np
import pytest

from warmstart.ranking.features.pair_features import compute_pair_features
from warmstart.ranking.features.terms import FIELDS, Vocabulary, extract_terms, normalise_hierarchy
from warmstart.ranking.features.tokenization import split_words
from warmstart.schemas.events import Item

ITEMS = [
    Item("a", "d", "Kernel methods, kernel tricks", "On margins", ("Ann", "Bo"), ("SVM",), "day-1", "talk", "en"),
    Item("b", "d", "Kernel Methods", "Wide margins on data", ("ann",), ("Trees",), "day-2", "talk", "sl"),
    Item("c", "d", "Methods of cooking", "On soup", ("Bo", "Cy"), ("Food",), "fair", "demo", "sl"),
    Item("d", "d"),
]
HIERARCHY = normalise_hierarchy(
    {
        "categories": {"SVM": ["Learning"], "Trees": ["Learning"], "Learning": ["Top"], "Food": ["Top"]},
        "parent": {"day-1": ["school"], "day-2": ["school"], "school": ["series"]},
    }
)


def compute_features_by_field(left_index, right_index, idf=True, items=ITEMS, hierarchy=HIERARCHY):
    terms = extract_terms(items, hierarchy)
    features = compute_pair_features(
        Vocabulary.from_terms(terms).weight_by_idf(terms) if idf else terms,
        np.array([left_index]),
        np.array([right_index]),
    )
    return dict(zip(FIELDS, features[0], strict=True))


@pytest.mark.parametrize(
    ("name", "a_with_b", "b_with_c"),
    [
        ("type", 1, 0),
        ("language", 0, 1),
        ("parent", 2 / 4, 0),  # school and series, of those and the two days
        ("title", log(4 / 2) + log(4 / 3), log(4 / 3)),  # kernel and methods; methods
        ("description", log(4 / 3) + log(4 / 2), log(4 / 3)),  # on and margins; on
        ("categories", log(4 / 2) + log(4 / 3), log(4 / 3)),  # Learning and Top; Top
        ("authors", log(4 / 2), 0),
    ],
)
def test_pair_features_match_published_definitions(name, a_with_b, b_with_c):
    assert compute_features_by_field(0, 1)[name] == compute_features_by_field(1, 0)[name] == pytest.approx(a_with_b)
    assert compute_features_by_field(1, 2)[name] == pytest.approx(b_with_c)


def test_missing_values_do_not_overlap():
    assert set(compute_features_by_field(0, 3).values()) == set(compute_features_by_field(3, 3).values()) == {0}


def test_count_weighted_terms_give_term_frequencies():
    assert compute_features_by_field(0, 1, idf=False)["title"] == (2 + 1) / 2 + 1


def test_ancestors_are_found_through_cycles_and_several_parents():
    hierarchy = {"parent": {"x": ["y", "z"], "y": ["x"], "w": ["z"]}}
    items = [Item("a", "d", parent="x"), Item("b", "d", parent="w")]
    assert compute_features_by_field(0, 1, items=items, hierarchy=hierarchy)["parent"] == 1 / 4


def test_unknown_term_has_maximum_idf_and_matches():
    terms = extract_terms([Item("x", "d", authors=("Zed",)), Item("y", "d", authors=("Zed",))], {})
    weighted = Vocabulary.from_terms(extract_terms(ITEMS, {})).weight_by_idf(terms)
    assert compute_pair_features(weighted, np.array([0]), np.array([1]))[0, -1] == pytest.approx(log(4))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Deep_Learning, part 2!", ["deep", "learning", "part", "2"]),
        ("Café CAFE\u0301 Straße Łódź_x", ["cafe", "cafe", "strasse", "lodz", "x"]),
        ("Ｆｕｌｌ ﬁeld", ["full", "field"]),
        ("Ελληνικά ΚΕΙΜΕΝΟ", ["ελληνικα", "κειμενο"]),
        ("हिन्दी भाषा", ["हिन्दी", "भाषा"]),
        ("كَتَبَ", ["كتب"]),
        ("AI机器学", ["ai", "机器", "器学", "机", "器", "学"]),
        ("データ", ["デー", "ータ"]),
        ("학습을", ["학습", "습을"]),
        ("ภาษา", ["ภา", "าษ", "ษา"]),
        ("猫。", ["猫"]),
        (" … ", []),
    ],
)
def test_split_words_supports_any_script(text, expected):
    assert split_words(text) == expected


def test_split_words_truncates_long_text():
    assert len(split_words("abc " * 100_000)) == 5000
