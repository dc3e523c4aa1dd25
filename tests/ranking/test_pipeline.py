"""Lists under rules. Item ids have the form `books-chess-3`, and the user ANA likes chess."""

from collections import Counter

import msgspec
import numpy as np
import pytest

from tests.support.models import NOW, TOPICS, make_histories, make_model, make_ranker, make_topic_dataset
from warmstart.ranking.pipeline import Pipeline
from warmstart.ranking.policy.rules import Rules
from warmstart.schemas.events import Item, ItemChange, Profile
from warmstart.schemas.rules import ListSettings

ANA = {"books-chess-0": 5, "films-chess-1": None, "books-chess-2": 1}
BO = {"films-baking-0": 5}


@pytest.fixture(scope="module", params=["blend", "paper"])
def pipeline(request):
    dataset = make_topic_dataset(items_per_topic=40)
    for row, item in enumerate(dataset.items):
        n = int(item.item_id.rpartition("-")[2])
        attributes = {"number": float(n), "regions": ("uk",) if n % 2 else ("de", "fr")}
        dataset.items[row] = msgspec.structs.replace(
            item, authors=(f"{item.categories[0]}-{n % 4}",), attributes=attributes
        )
    new_items = [
        Item(f"{domain}-{topic}-new", domain, topic, categories=(topic,))
        for domain in ("books", "films")
        for topic in TOPICS
    ]
    return Pipeline(
        make_ranker(
            make_model(dataset, request.param),
            [ItemChange(item.item_id, item, arrived_at_ms=NOW) for item in new_items],
        )
    )


def make_rules(**settings):
    return Rules.from_settings(msgspec.convert({"size": 10} | settings, ListSettings), 10)


def get_item_ids(pipeline, rows):
    return pipeline.catalogue.ids.get_ids(rows[rows >= 0])


def rank_item_ids(pipeline, history=ANA, length=10, profile=None, **settings):
    history = make_histories(pipeline.ranker, history)._replace(profiles=profile and [Profile(attributes=profile)])
    return get_item_ids(pipeline, pipeline.rank_for_user(history, make_rules(**settings), length).items)


def test_lists_without_rules_equal_ranker_output(pipeline):
    fresh_pipeline = Pipeline(pipeline.ranker)
    histories = make_histories(pipeline.ranker, ANA, BO)
    ranked = fresh_pipeline.ranker.rank(histories, 10)
    assert all(
        map(
            np.array_equal,
            fresh_pipeline.rank_for_users(histories, [make_rules(domains=[domain]) for domain in ("books", "films")]),
            ranked,
        )
    )
    assert np.array_equal(
        fresh_pipeline.rank_for_users(histories, [make_rules(domains=["films"])]).items, ranked.items[:, 1:]
    )
    assert "filtering" not in vars(fresh_pipeline)


def test_multi_domain_feed_is_merged_by_score(pipeline):
    history = make_histories(pipeline.ranker, ANA)
    ranked = pipeline.ranker.rank(history, 10)
    feed = pipeline.rank_for_user(history, make_rules(), 10)
    assert feed.scores.tolist() == sorted(ranked.scores.ravel().tolist(), reverse=True)[:10]
    assert set(feed.items) < set(ranked.items.ravel())
    assert get_item_ids(pipeline, feed.new)[:2] == get_item_ids(pipeline, ranked.new[0, :, 0])


def test_selective_filter_returns_all_matching_items(pipeline):
    assert sorted(rank_item_ids(pipeline, filter={"number": 39})) == [
        f"{domain}-{topic}-39" for domain in ("books", "films") for topic in TOPICS
    ]


def test_user_filter_matches_nothing_without_user_attribute(pipeline):
    other_region_filter = {"regions": {"$ne": {"$user": "region"}}, "is_new": False}
    assert (
        rank_item_ids(pipeline, filter=other_region_filter)
        == rank_item_ids(pipeline, filter=other_region_filter, profile={"age": 9.0})
        == []
    )
    assert [
        int(item[-1]) % 2 for item in rank_item_ids(pipeline, filter=other_region_filter, profile={"region": "uk"})
    ] == [0] * 10
    assert get_item_ids(pipeline, pipeline.rank_popular(make_rules(filter=other_region_filter), 10).items) == []


@pytest.mark.parametrize(
    ("cap", "field", "length"), [("max_per_author", "authors", 10), ("max_per_category", "categories", 4)]
)
def test_capped_list_without_a_score_floor_is_filled_from_deeper_candidates(pipeline, cap, field, length):
    actual = rank_item_ids(pipeline, filter={"is_new": False}, min_score_ratio=0, **{cap: 1})
    labels = Counter(
        getattr(pipeline.catalogue.get_item(row), field) for row in pipeline.catalogue.ids.get_rows(actual)
    )
    assert list(labels.values()) == [1] * length
    assert "chess" in actual[0] and not set(actual) & set(ANA)


@pytest.mark.parametrize("pipeline", ["blend"], indirect=True)
def test_tight_cap_shortens_the_list_instead_of_leaving_the_users_taste(pipeline):
    actual = rank_item_ids(pipeline, max_per_category=2, filter={"is_new": False})
    assert actual == rank_item_ids(pipeline, filter={"is_new": False})[:2]
    assert len(rank_item_ids(pipeline, {}, max_per_category=2)) == 2 * len(TOPICS)
    assert rank_item_ids(pipeline, length=100, max_per_category=2, filter={"is_new": False}) == actual


def test_boost_does_not_raise_the_score_floor(pipeline):
    boost = [{"filter": {"authors": "chess-1"}, "by": 1000}]
    assert len(rank_item_ids(pipeline, max_per_author=2, boost=boost, size=6, length=6)) == 6


def test_cap_fallback_excludes_seen_items(pipeline):
    seen_items = ANA | {f"books-{topic}-{n}": None for topic in TOPICS for n in range(3)}
    history = make_histories(pipeline.ranker, seen_items | {f"books-chess-{n}": 5 for n in range(3, 9)})
    capped_rules = Rules(size=2, domains=("books",), max_per=(("categories", 1),), min_score_ratio=0)
    actual = get_item_ids(pipeline, pipeline.rank_for_user(history, capped_rules, 8).items)
    assert len(actual) == 4 and not set(actual) & set(seen_items)


def test_pins_come_first_unless_filtered_out_or_disliked(pipeline):
    pins = ["films-diving-7", "unknown", "books-chess-2", "books-diving-30", "books-chess-0", "films-diving-7"]
    actual = rank_item_ids(pipeline, pin=pins, filter={"number": {"$lt": 30}})
    assert actual[:2] == ["films-diving-7", "books-chess-0"]
    assert actual[2:] == rank_item_ids(pipeline, filter={"number": {"$lt": 30}})[:8]
    assert rank_item_ids(pipeline, pin=pins, domains=["books"])[:2] == ["books-diving-30", "books-chess-0"]


def test_boost_multiplies_scores(pipeline):
    history = make_histories(pipeline.ranker, ANA)
    odd_item_boost = [{"filter": {"regions": "uk"}, "by": 3}]
    unboosted, boosted = (
        pipeline.rank_for_user(history, make_rules(boost=boost), 10) for boost in ([], odd_item_boost)
    )
    before, after = (
        dict(zip(get_item_ids(pipeline, ranked.items), ranked.scores, strict=True)) for ranked in (unboosted, boosted)
    )
    ratios = {(int(item[-1]) % 2, round(after[item] / before[item], 3)) for item in before.keys() & after.keys()}
    assert (1, 3) in ratios <= {(0, 1), (1, 3)}
    assert boosted.scores.tolist() == sorted(boosted.scores, reverse=True)


def test_new_items_are_evenly_spaced_on_every_page(pipeline):
    actual = pipeline.rank_for_user(make_histories(pipeline.ranker, ANA), make_rules(new_share=0.2), 20)
    assert np.flatnonzero(np.isnan(actual.scores)).tolist()[:2] == [4, 9]
    assert actual.items[[4, 9]].tolist() == actual.new[:2].tolist()
    assert np.isnan(actual.scores[14])


def test_seen_allow_still_excludes_disliked_item(pipeline):
    actual = rank_item_ids(pipeline, filter={"categories": "chess", "number": {"$lt": 3}}, seen="allow")
    assert set(ANA) - set(actual) == {"books-chess-2"}


def test_seen_only_excludes_disliked_item(pipeline):
    assert sorted(rank_item_ids(pipeline, seen="only", max_per_author=1)) == ["books-chess-0", "films-chess-1"]
    assert rank_item_ids(pipeline, seen="only", domains=["films"]) == ["films-chess-1"]
    assert get_item_ids(pipeline, pipeline.rank_popular(make_rules(seen="only"), 10).items) == []


def test_rerank_personalises_order_and_puts_disliked_item_last(pipeline):
    candidate_ids = ["books-chess-2", "films-diving-30", "books-chess-0", "books-baking-30", "films-chess-3"]

    def rerank_ids(**settings):
        rows = pipeline.catalogue.ids.get_rows(candidate_ids)
        history = make_histories(pipeline.ranker, ANA)
        return get_item_ids(pipeline, pipeline.rerank(history, rows, make_rules(**settings)).items)

    actual = rerank_ids()
    assert (set(actual[:2]), actual[4:]) == ({"books-chess-0", "films-chess-3"}, ["books-chess-2"])
    assert rerank_ids(filter={"number": {"$gt": 2}}) == [item for item in actual if item[-2:] not in ("-0", "-2")]
    assert rerank_ids(pin=["books-baking-0", "films-diving-30"])[:3] == ["films-diving-30", *actual[:2]]
    assert rerank_ids(filter={"number": 7}) == []


RULE_SETTINGS = [
    {"domains": ["films"], "size": 7},
    {"max_per_author": 2, "new_share": 0.3, "pin": ["books-baking-1", "books-chess-2"]},
    {
        "filter": {"regions": {"$user": "region"}, "number": {"$gte": {"$user": "age"}}},
        "max_per_category": 3,
        "min_score_ratio": 0,
    },
    {"boost": [{"filter": {"regions": {"$user": "region"}}, "by": 2}], "size": 12, "new_share": 1},
    {"seen": "only", "filter": {"regions": {"$user": "region"}}},
]


@pytest.mark.parametrize("settings", RULE_SETTINGS[:4], ids=range(4))
def test_shorter_list_is_prefix_of_longer_list(pipeline, settings):
    profile = {"region": "uk", "age": 3.0}
    full_list = rank_item_ids(pipeline, length=400, profile=profile, **settings)
    assert len(full_list) == len(set(full_list)) > 10
    for length in (1, 7, 10, 11, 45, 200):
        assert rank_item_ids(pipeline, length=length, profile=profile, **settings) == full_list[:length]


def test_batch_ranking_matches_single_user_ranking(pipeline):
    users = [ANA, BO, {}, ANA, BO, ANA]
    profiles = [{"region": "uk", "age": 3.0}, None, {"region": "de", "age": 30.0}, {"region": "de", "age": 2.5}]
    profiles += [{"region": "uk", "age": 2.5}, {"region": "uk"}]
    histories = make_histories(pipeline.ranker, *users)._replace(
        profiles=[attributes and Profile(attributes=attributes) for attributes in profiles]
    )
    stored = pipeline.rank_for_users(histories, [make_rules(**settings) for settings in RULE_SETTINGS])
    assert (np.diff(stored.scores)[stored.items[..., 1:] >= 0] <= 0).all()
    for lists, history, profile in zip(stored.items, users, profiles, strict=True):
        for rows, settings in zip(lists, RULE_SETTINGS, strict=True):
            assert get_item_ids(pipeline, rows) == rank_item_ids(
                pipeline, history, settings.get("size", 10), profile, **settings
            )
