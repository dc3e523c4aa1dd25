from dataclasses import replace

import msgspec
import numpy as np
import pytest

from tests.support.models import make_model, make_topic_dataset
from warmstart.offline.data.interactions import select_rows
from warmstart.offline.data.splits import find_split_time
from warmstart.offline.evaluation import comparison
from warmstart.offline.evaluation.comparison import compare_models
from warmstart.offline.training.progress import Progress
from warmstart.schemas.settings import Settings
from warmstart.schemas.times import HOUR_MS, parse_date

DATASET = make_topic_dataset()
DATASET = replace(DATASET, events=DATASET.events._replace(times=parse_date("2020") + DATASET.events.times * HOUR_MS))
MEDIAN_TIME = int(np.median(DATASET.events.times))


def train_until(time, dataset):
    return make_model(replace(dataset, events=select_rows(dataset.events, dataset.events.times <= time)))


@pytest.fixture(scope="module")
def current_model():
    return train_until(MEDIAN_TIME, DATASET)


@pytest.fixture(scope="module")
def up_to_date_model():
    return make_model(DATASET)


def test_model_with_more_data_is_accepted_on_held_out_ratings(current_model):
    result = compare_models(current_model, DATASET, Settings(), Progress())
    assert result.is_accepted
    assert "Neither model has seen" in result.reason
    split_time = find_split_time(DATASET.events)
    assert result.candidate_model.input.counts.ratings == np.count_nonzero(DATASET.events.times < split_time)
    assert result.candidate_model.description.learned_until < split_time


@pytest.mark.parametrize("fixture", ["current_model", "up_to_date_model"])
def test_model_trained_on_shuffled_items_is_rejected(request, fixture, monkeypatch):
    def train_on_shuffled_items(dataset, *_, **__):
        permutation = np.random.default_rng(0).permutation(len(dataset.items)).astype(np.int32)
        return make_model(replace(dataset, events=dataset.events._replace(items=permutation[dataset.events.items])))

    monkeypatch.setattr(comparison, "train_model", train_on_shuffled_items)
    result = compare_models(request.getfixturevalue(fixture), DATASET, Settings(), Progress())
    assert not result.is_accepted
    assert "is clearly worse" in result.reason


def test_without_newer_ratings_models_are_compared_in_sample(up_to_date_model):
    result = compare_models(up_to_date_model, DATASET, Settings(), Progress())
    assert result.is_accepted
    assert "difference +0.000 to +0.000" in result.reason


def test_current_model_is_scored_with_the_new_catalogue(current_model):
    renamed = [
        msgspec.structs.replace(item, item_id=f"{item.item_id}!") if n % 10 == 0 else item
        for n, item in enumerate(DATASET.items)
    ]
    assert compare_models(current_model, replace(DATASET, items=renamed), Settings(), Progress()).is_accepted


def test_too_few_users_are_accepted_without_a_comparison(current_model):
    result = compare_models(current_model, make_topic_dataset(user_count=10), Settings(), Progress())
    assert result.is_accepted
    assert "not compared" in result.reason
