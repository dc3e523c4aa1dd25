from dataclasses import replace

import numpy as np
import pytest

from tests.support.models import NOW, make_dataset
from warmstart.common.errors import UserError
from warmstart.offline.data.events import Events, aggregate_events
from warmstart.offline.evaluation import report
from warmstart.offline.evaluation.baselines import BaselineRanker, TrendingCounts
from warmstart.offline.evaluation.holdout import build_holdout
from warmstart.offline.evaluation.run import evaluate_dataset
from warmstart.offline.training.progress import Progress
from warmstart.schemas.events import Item
from warmstart.schemas.settings import Settings
from warmstart.schemas.times import DAY_MS, HOUR_MS, format_time, parse_date

START = parse_date("2021-01-01")
SHOP_ITEMS = [Item(str(n), "shop", f"<Thing {n}>") for n in range(150)]


def make_events(rows):
    """Return events from `rows` of (user, item, days since START)."""
    users, items, days = np.array(sorted(rows, key=lambda row: (row[0], row[2]))).T
    ones = np.ones(len(users), np.float32)
    times = START + np.rint(days * DAY_MS).astype(np.int64)
    return Events(users.astype("i4"), items.astype("i4"), ones * np.nan, times, ones, ones > 0)


def make_dated_dataset(rows, items=SHOP_ITEMS):
    return replace(make_dataset(items), events=make_events(rows))


def get_answers_by_task(holdout):
    return {
        task.name: {(task.queries[n], holdout.items[item].item_id) for n, item in np.argwhere(task.truth.toarray())}
        for task in holdout.tasks
    }


@pytest.mark.parametrize("hide_seen", [True, False])
def test_training_ends_at_split_time_and_baskets_are_not_split(hide_seen):
    items = [Item("a", "shop"), Item("b", "shop"), Item("c", "shop"), Item("f", "films")]
    items.append(Item("late", "shop", published_at=format_time(START + 6 * DAY_MS)))
    returning = [(0, 0, 1), (0, 0, 5), (0, 1, 5), (0, 3, 6), (0, 4, 7)]
    newcomer = [(2, 0, 6), (2, 1, 7), (2, 2, 7)]
    dataset = make_dated_dataset([*returning, (1, 1, 2), (1, 3, 2), *newcomer], items)
    holdout = build_holdout(dataset, START + 5 * DAY_MS, Settings(hide_seen=hide_seen), NOW, np.random.default_rng(0))
    assert holdout.training.events.times.tolist() == [START + DAY_MS, START + 2 * DAY_MS, START + 2 * DAY_MS]
    assert [item.item_id for item in holdout.training.items] == ["a", "b", "c", "f"]
    assert get_answers_by_task(holdout) == {
        "later_ratings": {(0, "b"), (0, "late")} | (set() if hide_seen else {(0, "a")}),
        "new_to_domain": {(0, "f")},
        "unseen_users": {(2, "b"), (2, "c")},
        "new_for_users": {(0, "late")},
    }


def test_basket_is_not_split_if_every_new_user_has_only_one():
    returning_rows = [(user, item, item) for user in range(5) for item in range(9)]
    dataset = make_dated_dataset(returning_rows + [(user, item, 8) for user in range(5, 50) for item in range(20)])
    holdout = build_holdout(dataset, START + 5 * DAY_MS, Settings(), NOW, np.random.default_rng(0))
    assert "unseen_users" not in get_answers_by_task(holdout)


def test_baselines_rank_by_decayed_likes_and_own_interaction_counts():
    events = make_events([(0, 0, 0), (0, 1, 0), (0, 1, 1), (1, 0, 0), (2, 0, 0), (2, 2, 9)])
    trending = TrendingCounts(4)
    histories = aggregate_events(events)
    trending.add_likes(events)
    hiding_ranker = BaselineRanker(histories, np.array([1, 7]), np.array([True, True, True, False]))
    assert hiding_ranker.rank_by_score(trending.decayed_counts[0])[:, :4].tolist() == [[2, 1, -1, -1], [2, 1, 0, -1]]
    assert hiding_ranker.rank_by_score(trending.decayed_counts[-1])[1, :3].tolist() == [0, 1, 2]
    repeating_ranker = BaselineRanker(histories._replace(hidden=~histories.hidden), np.array([0]), np.ones(4, bool))
    fallback_lists = repeating_ranker.rank_by_score(np.array([1, 0, 3, 2]))
    assert repeating_ranker.rank_by_own_frequency(histories.hidden, fallback_lists)[0, :5].tolist() == [1, 0, 2, 3, -1]


def test_repeat_purchases_are_reported_and_used_as_a_baseline():
    rng = np.random.default_rng(0)
    habitual_items = [rng.choice(150, 3, replace=False) for _ in range(60)]
    dataset = make_dated_dataset(
        [(user, item, week * 7 + user / 10) for user in range(60) for week in range(6) for item in habitual_items[user]]
    )
    evaluation = evaluate_dataset(dataset, Settings(encoder="none", hide_seen=False), Progress(), split_at="2021-02-01")
    [later_result] = (result for result in evaluation.tasks if result.task == "later_ratings")
    assert later_result.rankers["own most taken"]["ndcg@10"].value == pytest.approx(1)
    assert later_result.rankers["popularity"]["ndcg@10"].value < 0.3
    assert "events before 2021-02-01," in evaluation.summary[0]
    assert "showing each user what they take most, managed 100.0%" in evaluation.summary[1]
    for example in evaluation.examples:
        assert set(example.history) == set(example.liked_later)
        assert example.hits == [title in example.liked_later for title in example.recommended]
    page = report.render_report(evaluation, [])
    assert page.index(evaluation.summary[0]) < page.index("&lt;Thing") < page.index("NDCG@10 at a glance")

    repeat_dataset = make_dated_dataset([(user, user, day) for user in range(9) for day in (1, 2, 40)] + [(0, 5, 40)])
    assert "--hide-seen false" in " ".join(
        evaluate_dataset(repeat_dataset, Settings(encoder="none"), Progress(), split_at="2021-02").notes
    )


def test_replay_learns_from_earlier_steps_but_not_the_current_step():
    """Every user views one new item each day. The items of the last five days have no training events."""
    rng = np.random.default_rng(0)
    dataset = make_dated_dataset([(user, day, day + rng.random()) for user in range(100) for day in range(25)])
    evaluation = evaluate_dataset(dataset, Settings(encoder="none"), Progress())
    scores = {result.task: result.rankers for result in evaluation.tasks}
    assert abs(parse_date(evaluation.split_at) - START - 20 * DAY_MS) < HOUR_MS
    assert min(scores["replay"][name]["ndcg@10"].value for name in ("blend", "trending")) > 0.8
    assert scores["later_ratings"]["blend"]["ndcg@10"].value < 0.5

    # Here all of an item's events have the same timestamp, so no ranker can predict them.
    simultaneous_dataset = make_dated_dataset(
        [(user, 149 - day, day) for user in range(60) for day in range(25)], [Item(str(n), "shop") for n in range(150)]
    )
    [replayed, *_] = evaluate_dataset(
        simultaneous_dataset, Settings(encoder="none"), Progress(), split_at="2021-01-21"
    ).tasks
    assert (replayed.task, replayed.queries) == ("replay", 300)
    assert [replayed.rankers[name]["hit@10"].value for name in ("blend", "trending")] == [0, 0]


@pytest.mark.parametrize(
    ("split_at", "expected_message"), [("soon", "Give a date"), ("2030-01-01", "run from 2021-01-02.* to 2021-01-03")]
)
def test_invalid_split_time_is_rejected(split_at, expected_message):
    with pytest.raises(UserError, match=expected_message):
        evaluate_dataset(make_dated_dataset([(0, 0, 1), (0, 1, 2)]), Settings(), Progress(), split_at=split_at)
