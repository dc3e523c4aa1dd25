from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from tests.support.models import NOW, make_model, make_ranker, make_topic_dataset, make_view_dataset
from warmstart.offline.data.dataset import Dataset
from warmstart.offline.data.events import Events, aggregate_events
from warmstart.offline.training.blend.candidate_groups import CandidateRetriever
from warmstart.offline.training.blend.features import FeatureBuilder
from warmstart.offline.training.blend.fitting import BlendParameters, convert_to_table_units
from warmstart.offline.training.blend.training import assemble_blend
from warmstart.offline.training.blend.validation import ValidationSplit
from warmstart.offline.training.blend.weights import MIN_TREND_SUPPORT, Weights, compute_log_scores
from warmstart.offline.training.collaborative.signals import COUNT_NAMES, CollaborativeSignals
from warmstart.offline.training.progress import Progress
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.model.feedback import FeedbackLabeller
from warmstart.ranking.model.parts import HistoryRules, TrendWeights
from warmstart.schemas.events import Item
from warmstart.schemas.scales import Scale
from warmstart.schemas.times import DAY_MS, HOUR_MS

ONE_DOMAIN = np.zeros(200, np.int16)


def make_dataset(choose_item, hidden=True, item_count=200):
    """Return a dataset with an event every 30 minutes, by a random user, on `choose_item(rng, user, index)`."""
    rng = np.random.default_rng(0)
    event_count = 8000
    users = rng.integers(400, size=event_count).astype(np.int32)
    item_rows = np.array([choose_item(rng, user, index) % item_count for index, user in enumerate(users)], np.int32)
    ones = np.ones(event_count, np.float32)
    times = NOW - 2000 * DAY_MS + np.arange(event_count) * HOUR_MS // 2
    columns = users, item_rows, ones * np.nan, times, ones, np.full(event_count, hidden)
    events = Events(*(column[np.argsort(users, kind="stable")] for column in columns))
    return Dataset([Item(str(index), "a") for index in range(item_count)], events, "a", {"a": Scale()})


def choose_recent_item(rng, user, index):
    return index // 40 - int(rng.exponential(2))


def choose_popular_item(rng, user, index):
    return int(200 * rng.random() ** 3)


def choose_habitual_item(rng, user, index):
    return user * 7 + rng.integers(3) if rng.random() < 0.7 else rng.integers(200)


def make_rarely_repeating_chooser():
    """Return a chooser that picks unseen items from the user's group of 50, and repeats one time in thirty."""
    items_by_user = defaultdict(list)

    def choose_item(rng, user, index):
        unseen_items = np.setdiff1d(np.arange(50) + user % 4 * 50, items_by_user[user])
        items_by_user[user].append(
            rng.choice(items_by_user[user] if items_by_user[user] and rng.random() < 1 / 30 else unseen_items)
        )
        return items_by_user[user][-1]

    return choose_item


def make_validation_split(events, domain, hashes=None):
    hashes = np.arange(len(domain), dtype=np.uint64) if hashes is None else hashes
    return ValidationSplit(events, FeedbackLabeller(domain, [Scale()] * 2), domain, hashes, seed=0)


def split_by_case(indptr, rows, *_):
    return np.split(rows, indptr[1:-1])


def test_per_user_split_holds_out_a_domain_or_the_latest_fifth():
    events = make_topic_dataset().events._replace(times=np.tile(np.arange(1, 9), 400))
    domain = np.arange(120, dtype=np.int16) // 60
    validation = make_validation_split(events, domain)
    held_out_counts = np.bincount(events.users[~validation.is_training])
    assert sorted(held_out_counts) == [2] * 320 + [4] * 80
    for user in np.flatnonzero(held_out_counts == 2):
        assert validation.is_training[events.users == user].tolist() == [True] * 6 + [False] * 2
    [(cases, _)] = validation.iter_steps()
    history_rows = split_by_case(*cases.histories)
    assert sum(target not in domain[rows] for rows, target in zip(history_rows, cases.domains, strict=True)) == 80
    assert not any(
        np.isin(answer_rows, rows).any()
        for rows, answer_rows in zip(history_rows, split_by_case(*cases.answers), strict=True)
    )


def test_replay_does_not_leak_future_events():
    # An item's row equals its event's index in time order.
    events = make_dataset(lambda rng, user, index: index, item_count=8000).events
    validation = make_validation_split(events, np.zeros(8000, np.int16))
    steps = list(validation.iter_steps())[1:]
    assert len(steps) > 100
    for cases, get_activity in steps:
        assert events.items[validation.is_training].max() < get_activity().rows.max() < cases.answers.keys.min()
        for history_rows, answers in zip(split_by_case(*cases.histories), split_by_case(*cases.answers), strict=True):
            assert history_rows.max(initial=0) < answers.min()


def test_default_settings_fit_both_fast_and_static_popularity():
    fast, slow = (
        make_ranker(make_model(make_dataset(choose_item))).rank_popular(5).items[0]
        for choose_item in (choose_recent_item, choose_popular_item)
    )
    assert set(fast) <= set(range(193, 200))
    assert len(set(slow) & set(range(8))) >= 4


@pytest.mark.parametrize("hidden", [False, True])
def test_repeat_rate_is_learned_from_the_data(hidden):
    def measure_repeat_share(choose_item):
        dataset = make_dataset(choose_item, hidden)
        *_, (cases, _) = make_validation_split(dataset.events, ONE_DOMAIN).iter_steps()
        histories = cases.histories._replace(hidden=np.zeros(len(cases.feedback), bool))
        lists = make_ranker(make_model(dataset)).rank(histories, 3).items[:, 0]
        return np.mean([np.isin(top, rows) for top, rows in zip(lists, split_by_case(*histories), strict=True)])

    assert measure_repeat_share(choose_habitual_item) > 0.85
    assert measure_repeat_share(make_rarely_repeating_chooser()) < 0.1


@pytest.mark.parametrize("taste_changes", [True, False])
def test_elapsed_time_counts_only_if_tastes_change_with_it(taste_changes):
    # Each user views one topic, and an hour or 1,000 days later another. The last four views are held out in fitting.
    rng = np.random.default_rng(0)
    end_ms = NOW - 100 * DAY_MS
    views = []
    for user in range(300):
        has_long_gap = user % 2
        old_topic, new_topic = rng.choice(4, 2, replace=False)
        final_topic = new_topic if has_long_gap and taste_changes else old_topic
        topics = [old_topic] * 14 + [new_topic] * 2 + [final_topic] * 4
        times = end_ms + np.arange(20)
        times[:14] -= 1000 * DAY_MS if has_long_gap else HOUR_MS
        views += zip([user] * 20, times, 50 * np.array(topics) + rng.permutation(50)[:20], strict=True)
    model = make_model(make_view_dataset([Item(str(row), "a") for row in range(200)], views))
    assert (model.blend.weights.history.daily_decay > HistoryRules().daily_decay) == taste_changes


def test_fitted_scores_match_served_scores():
    dataset = make_dataset(
        lambda rng, user, index: (choose_recent_item if index % 2 else choose_habitual_item)(rng, user, index),
        hidden=False,
    )
    model = make_model(dataset, "paper")
    labeller = FeedbackLabeller(ONE_DOMAIN, [Scale()])
    validation = make_validation_split(dataset.events, ONE_DOMAIN, model.ids.hashes)
    content = SparseRows.empty(200, np.int32)
    signals = CollaborativeSignals(
        aggregate_events(dataset.events, validation.is_training),
        labeller,
        None,
        ONE_DOMAIN,
        0,
        validation.split_time - 1,
    )
    tables = signals.build_tables(["rated together", "taken next"], signals.is_rated, Progress())
    steps = list(validation.iter_steps())
    trend = TrendWeights((1,) * 5, exponents=(-0.2, -0.1, 1), support=MIN_TREND_SUPPORT)
    default_blend = assemble_blend(
        BlendParameters.default()._replace(trend=trend), tables, content, signals, ONE_DOMAIN
    )
    groups = CandidateRetriever(
        default_blend, signals.popularity, signals.learned_until, labeller, ONE_DOMAIN
    ).retrieve_groups(steps[-9:], False)
    builder = FeatureBuilder(
        groups, tables, signals.compute_log_counts(), signals.repeat_rates, ONE_DOMAIN, replayed=True
    )
    features, scales = builder.build_features(HistoryRules())
    weights = Weights.initial(1, 2, len(COUNT_NAMES), 0)._replace(
        counts=np.full((1, len(COUNT_NAMES)), 0.05), live=np.zeros(2), exponents=np.array(trend.exponents)
    )

    blend = assemble_blend(
        convert_to_table_units(weights, features, scales, list(tables)), tables, content, signals, ONE_DOMAIN
    )
    training = structs.replace(model.description.training, ranker="blend")
    description = structs.replace(model.description, training=training, learned_until=signals.learned_until)
    ranker = make_ranker(replace(model, description=description, blend=blend, popularity=signals.popularity))
    cases, get_activity = steps[-1]
    candidates = groups.candidates.select_rows(np.arange(len(groups.cases.domains))[-len(cases.domains) :])
    served = np.log(ranker.with_activity(get_activity()).score(cases.histories, candidates))
    fitted = compute_log_scores(weights, features)[-len(served) :]
    assert np.std(served - fitted) < 0.02 < 0.5 < np.std(served)  # links are stored to within 2%
