import numpy as np
import pytest

from tests.support.models import NOW, make_model, make_view_dataset, rank_after_one_view
from warmstart.offline.training.collaborative.influence import compute_influence_weights, get_within_limit_mask
from warmstart.offline.training.progress import Progress
from warmstart.schemas.events import Item
from warmstart.schemas.times import DAY_MS, HOUR_MS

TOPIC_COUNT = 8
ITEMS = [Item(str(row), "a") for row in range(240)]  # an item's topic is its row modulo TOPIC_COUNT
END_MS = NOW - 100 * DAY_MS


def make_views(user_count):
    """Return four views in one topic for each user. Low rows are more popular."""
    rng = np.random.default_rng(0)
    weights = 1 / (np.arange(30) + 2)
    return [
        (user, END_MS - (user + 1) * HOUR_MS + index * 1000, rank * TOPIC_COUNT + user % TOPIC_COUNT)
        for user in range(user_count)
        for index, rank in enumerate(rng.choice(30, 4, replace=False, p=weights / weights.sum()))
    ]


def make_crawl(user, pass_count):
    return [(user, END_MS + index * 1000, index % len(ITEMS)) for index in range(pass_count * len(ITEMS))]


def test_only_outliers_are_limited():
    users = np.repeat(np.arange(102), [5] * 50 + [40] * 50 + [800, 8000])
    expected = [5] * 50 + [40] * 50 + [80, 80]
    assert np.bincount(users, compute_influence_weights(users)) == pytest.approx(expected)
    assert np.bincount(users, get_within_limit_mask(users)).tolist() == expected


def test_crawler_does_not_make_other_visitors_lists_off_topic():
    def measure_off_topic_share(views):
        rows = np.arange(3 * TOPIC_COUNT)
        lists = rank_after_one_view(make_model(make_view_dataset(ITEMS, views)), rows, 8)[:, 0]
        return np.mean(lists % TOPIC_COUNT != rows[:, None] % TOPIC_COUNT)

    views = make_views(48)
    assert measure_off_topic_share(views + make_crawl(48, 1)) <= measure_off_topic_share(views) + 0.02


def test_crawler_at_the_end_of_the_log_does_not_prevent_a_replay_or_make_trends():
    progress = Progress()
    model = make_model(make_view_dataset(ITEMS, make_views(1100) + make_crawl(1100, 10)), progress=progress)
    assert "Trends and live neighbours were fitted by replaying the end of the data." in progress.notes
    # 20 of the crawler's 240 items count, and the 40 or so views of the newest users, which have yet to decay.
    assert model.popularity.recent[0].sum() == pytest.approx(20 + 40, abs=8)
