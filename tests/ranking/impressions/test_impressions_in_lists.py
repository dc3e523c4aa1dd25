"""Fatigue, conversion rates, exploration and variants. Item ids look like `books-chess-3`; ANA likes chess."""

from collections import Counter

import msgspec
import numpy as np
import pytest

from benchmarks.simulated_site import SimulatedSite, SimulationConfig
from tests.support.impressions import learn_from_impressions
from tests.support.models import NOW, make_histories, make_model, make_ranker, make_topic_dataset
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.pipeline import Pipeline
from warmstart.ranking.policy.exploration import EXPLORATION_POSITION, TARGET_AUDIENCE_SIZE
from warmstart.ranking.policy.rules import Rules
from warmstart.ranking.policy.variants import assign_variants
from warmstart.schemas.events import Item, ItemChange
from warmstart.schemas.rules import ListSettings, RuleSettings, VariantSettings
from warmstart.schemas.times import DAY_MS

ANA = {"books-chess-0": 5, "films-chess-1": None}
BO = {"books-baking-0": 5, "films-baking-0": 5}
NEW_ITEMS = [Item(f"new-{n}", "books", "chess", categories=("chess",), attributes={"price": 5.0 * n}) for n in range(2)]
USER_IDS = [f"user-{n}" for n in range(20_000)]


@pytest.fixture(scope="module")
def ranker():
    return make_ranker(make_model(make_topic_dataset(items_per_topic=40)))


@pytest.fixture(scope="module")
def ranker_with_new_items(ranker):
    return make_ranker(
        ranker.catalogue.model, [ItemChange(item.item_id, item, arrived_at_ms=NOW) for item in NEW_ITEMS], ranker
    )


def make_rules(**settings):
    return Rules.from_settings(
        msgspec.convert({"size": 10, "domains": ["books"]} | settings, ListSettings), 10, name="home"
    )


def rank_item_ids(ranker, user_ratings, impressions, /, field="items", **settings):
    ranker, histories = learn_from_impressions(ranker, make_histories(ranker, *user_ratings), impressions)
    ranked_rows = getattr(
        Pipeline(ranker).rank_for_users(histories, [make_rules(**settings)], USER_IDS[: len(user_ratings)]), field
    )
    return [ranker.catalogue.ids.get_ids(rows[rows >= 0]) for rows in ranked_rows[:, 0]]


def repeat_impression(items, count, start_ms=NOW + 100):
    return [(start_ms + n, items) for n in range(count)]


def get_conversion_factors(ranker, user_ratings, impressions, *items):
    return learn_from_impressions(ranker, make_histories(ranker, *user_ratings), impressions)[0].impressions.factors[
        ranker.catalogue.ids.get_rows(items)
    ]


def test_fatigue_is_per_user_and_decays_with_event_time(ranker):
    (baseline,) = rank_item_ids(ranker, [ANA], [[]])
    assert rank_item_ids(ranker, [ANA], [repeat_impression(baseline, 2)]) == [baseline]
    fatigued_list, other_list = rank_item_ids(ranker, [ANA, ANA], [repeat_impression(baseline[:3], 12), []])
    assert other_list == baseline
    assert fatigued_list[:7] == baseline[3:]
    assert len(fatigued_list) == 10
    assert not set(fatigued_list) & set(baseline[:3])
    later_impressions = repeat_impression(["films-diving-9"], 1, NOW + 14 * DAY_MS)
    for later_user_count, expected in ((1, fatigued_list), (11, baseline)):  # no few users move the site's clock
        impressions = [repeat_impression(baseline[:3], 12), *[later_impressions] * later_user_count]
        assert rank_item_ids(ranker, [ANA, *[BO] * later_user_count], impressions)[0] == expected
    assert rank_item_ids(ranker, [ANA], [repeat_impression(baseline[:3], 12) + later_impressions]) == [baseline]


def test_fatigue_applies_before_truncation_and_in_explanations(ranker):
    (all_item_ids,) = rank_item_ids(ranker, [ANA], [[]], size=40)
    impressions = [(NOW + 100 + n, all_item_ids[n % 3 :: 1 + n % 4]) for n in range(14)]
    ranker, history = learn_from_impressions(ranker, make_histories(ranker, ANA), [impressions])
    rows = np.setdiff1d(np.flatnonzero(ranker.catalogue.domain == 0), history.rows).astype(np.int32)
    scores = ranker._user_ranker.score(*ranker._prepare_inputs(history, None), SparseRows.from_single_row(rows), 30)
    ranked = ranker.rank(history, 30)
    assert ranked.scores[0, 0] == pytest.approx(np.sort(scores)[::-1][:30], rel=1e-5)
    reasons = ranker.explain(history, ranked.items[0, 0], 30)
    assert [reason.score for reason in reasons] == pytest.approx(ranked.scores[0, 0], rel=1e-3)
    assert any(reason.signals.get("fatigue", 0) < 0 for reason in reasons)


def test_interaction_resets_fatigue_and_hidden_items_stay_excluded(ranker):
    repeat_lists = rank_item_ids(ranker, [ANA], [[]], seen="only")
    assert (
        rank_item_ids(ranker, [ANA], [repeat_impression(["books-chess-0"], 12)], size=200)[0].count("books-chess-0")
        == 0
    )
    for start_ms, expected in ((NOW - 100, []), (NOW + 100, repeat_lists[0])):
        updated_ranker, history = learn_from_impressions(
            ranker, make_histories(ranker, ANA), [repeat_impression(["books-chess-0"], 12, start_ms)]
        )
        assert updated_ranker.catalogue.ids.get_ids(history.impressions.fatigue.keys) == expected


def test_fatigue_demotes_item_in_new_list(ranker_with_new_items):
    ((first, second),) = rank_item_ids(ranker_with_new_items, [ANA], [[]], "new")
    assert rank_item_ids(ranker_with_new_items, [ANA], [repeat_impression([first], 12)], "new") == [[second, first]]


def test_conversion_factor_is_normalised_by_position_and_list(ranker):
    """Position p converts 1 / p as often as the top position, and "footer" a tenth as often as "home"."""
    average_items = [f"books-diving-{n}" for n in range(8)]
    user_ratings = []
    impressions = []
    rng = np.random.default_rng(0)
    for user in range(6000):
        items = ["books-chess-1", *rng.permutation(average_items)[1:], "books-chess-2", "books-chess-3"]
        items[0] = items[0] if user % 2 else next(iter(set(average_items) - set(items)))
        probabilities = [
            0.3 * {"books-chess-1": 0.4, "books-chess-2": 3}.get(item, 1) / n for n, item in enumerate(items, 1)
        ]
        item_probabilities = zip([*items, "films-chess-5"], [*probabilities, 0.03], strict=True)
        user_ratings.append({item: None for item, probability in item_probabilities if rng.random() < probability})
        impressions.append([(NOW - 1, items), (NOW - 1, ["films-chess-5"], "footer")])
    poor, good, last_position, footer = get_conversion_factors(
        ranker, user_ratings, impressions, *(f"books-chess-{n}" for n in (1, 2, 3)), "films-chess-5"
    )
    assert poor < 0.7 < last_position < 1.2 < 2 < good
    assert footer == pytest.approx(1, abs=0.15)


def test_conversion_rates_reorder_lists_and_ignore_dislikes_and_repeats(ranker):
    ((first, second, *_),) = rank_item_ids(ranker, [ANA], [[]])
    user_ratings = [{second: 5, first: 1}] * 100
    impressions = [[(NOW - 1, [first, second])]] * 100
    assert rank_item_ids(ranker, [ANA, *user_ratings], [[], *impressions])[0][0] == second
    crawler = [(NOW - 1 - n, ["films-diving-1", "films-diving-2"]) for n in range(400)]
    factors = get_conversion_factors(
        ranker, [*user_ratings, {"films-diving-1": None}], [*impressions, crawler], "films-diving-1", "films-diving-2"
    )
    assert 1 < factors[0] <= 1.125
    assert 0.88 <= factors[1] < 1


def test_new_item_is_explored_on_matching_users_until_target_audience(ranker_with_new_items):
    user_ratings = [ANA, BO] * 60
    unrelated_impression = [(NOW + 100, ["films-diving-9"])]
    baseline = rank_item_ids(ranker_with_new_items, user_ratings, [[]] * 120, size=6)
    assert not any(item.startswith("new") for item_ids in baseline for item in item_ids)
    assert (
        rank_item_ids(ranker_with_new_items, user_ratings, [unrelated_impression] * 120, size=6, explore=False)
        == baseline
    )
    explored = rank_item_ids(ranker_with_new_items, user_ratings, [unrelated_impression] * 120, size=6)
    assert explored[1::2] == baseline[1::2]
    counts = Counter(item_ids[EXPLORATION_POSITION] for item_ids in explored[::2])
    assert counts.keys() == {"new-0", "new-1", baseline[0][EXPLORATION_POSITION]}
    assert all(
        item_ids
        in (
            baseline[0],
            [
                *baseline[0][:EXPLORATION_POSITION],
                item_ids[EXPLORATION_POSITION],
                *baseline[0][EXPLORATION_POSITION:-1],
            ],
        )
        for item_ids in explored[::2]
    )

    def get_explored_ids(audience_size, **settings):
        impressions = [
            [(NOW + 100, ["new-0"])] if n % 2 and n < 2 * audience_size else unrelated_impression for n in range(120)
        ]
        return {
            item
            for item_ids in rank_item_ids(ranker_with_new_items, user_ratings, impressions, size=6, **settings)
            for item in item_ids
            if "new" in item
        }

    assert get_explored_ids(TARGET_AUDIENCE_SIZE - 1) == {"new-0", "new-1"}
    assert get_explored_ids(TARGET_AUDIENCE_SIZE) == {"new-1"}
    assert get_explored_ids(0, filter={"$not": {"price": {"$gt": 1}}}) == {"new-0"}
    assert get_explored_ids(0, pin=["books-chess-5"], max_per_category=1) == set()
    assert (
        get_explored_ids(0, domains=["films"])
        == get_explored_ids(0, domains=["later"])
        == get_explored_ids(0, ranker="trending")
        == set()
    )
    already_shown_lists = rank_item_ids(
        ranker_with_new_items,
        user_ratings,
        [[(NOW + 100, ["new-0", "new-1"])]] * 40 + [unrelated_impression] * 80,
        size=6,
    )
    assert already_shown_lists[:40] == baseline[:40]


def test_exploration_is_extended_for_high_conversion_rate(ranker_with_new_items):
    impressions = [[]] * 20 + [[(NOW - 1, ["new-0", "new-1"])]] * TARGET_AUDIENCE_SIZE
    lists = rank_item_ids(
        ranker_with_new_items, [ANA] * 20 + [{"new-1": None}] * TARGET_AUDIENCE_SIZE, impressions, size=6
    )
    ranker, _ = learn_from_impressions(
        ranker_with_new_items,
        make_histories(ranker_with_new_items, *[ANA] * 20, *[{"new-1": None}] * TARGET_AUDIENCE_SIZE),
        impressions,
    )
    assert (
        ranker.impressions.audience_sizes[ranker.catalogue.ids.get_rows(["new-0", "new-1"])].tolist()
        == [TARGET_AUDIENCE_SIZE] * 2
    )
    assert {item for item_ids in lists[:20] for item in item_ids if "new" in item} == {"new-1"}


def test_simulated_exploration_finds_good_items_sooner_without_losing_conversions():
    site = SimulatedSite(
        SimulationConfig(user_count=2000, item_count=300, round_count=20, arrivals_per_round=4), seed=0
    )
    baseline = site.run("no exploration")
    explored = site.run("exploration")
    assert explored.days_to_discovery < baseline.days_to_discovery
    assert explored.conversions > 0.98 * baseline.conversions  # variation between seeds is one or two percent


def test_variant_assignment_is_proportional_stable_and_independent_between_lists():
    before = assign_variants("home", [0.1, 0.3], USER_IDS)
    after = assign_variants("home", [0.25, 0.3], USER_IDS)
    assert np.bincount(before) / len(USER_IDS) == pytest.approx([0.1, 0.3, 0.6], abs=0.01)
    assert set(zip(before.tolist(), after.tolist(), strict=True)) == {(0, 0), (1, 1), (2, 2), (2, 0)}
    assert np.bincount(assign_variants("home", [0.2, 0.3, 0.5], USER_IDS)) / len(USER_IDS) == pytest.approx(
        [0.2, 0.3, 0.5], abs=0.01
    )
    joint_assignment = 2 * assign_variants("home", [0.5], USER_IDS) + assign_variants("homf", [0.5], USER_IDS)
    assert np.bincount(joint_assignment) / len(USER_IDS) == pytest.approx([0.25] * 4, abs=0.01)


def test_users_get_assigned_variant_and_control_is_popular_list_without_history(ranker):
    variants = {"control": {"share": 0.3, "ranker": "trending"}, "long": {"share": 0.3, "size": 12}}
    popular = Pipeline(ranker).rank_popular(make_rules(size=11), 11).items
    history = ANA | {ranker.catalogue.ids.get_id(popular[0]): None}
    expected = {
        "control": [item for item in rank_item_ids(ranker, [{}], [[]], size=20)[0] if item not in history][:10],
        "long": rank_item_ids(ranker, [history], [[]], size=12)[0],
        "default": rank_item_ids(ranker, [history], [[]])[0],
    }
    variant_names = [make_rules(variants=variants).resolve_variant(user).variant for user in USER_IDS[:20]]
    assert set(variant_names) == expected.keys()
    assert rank_item_ids(ranker, [history] * 20, [[]] * 20, variants=variants) == [
        expected[name] for name in variant_names
    ]


def test_variant_can_override_any_setting_and_shares_are_validated():
    assert set(VariantSettings.__struct_fields__) == {"share", *RuleSettings.__struct_fields__}
    with pytest.raises(msgspec.ValidationError, match=r"add up to 1\.2"):
        make_rules(variants={"a": {"share": 0.6}, "b": {"share": 0.6}})
    with pytest.raises(msgspec.ValidationError, match="another name"):
        make_rules(variants={"default": {"share": 0.6}})
