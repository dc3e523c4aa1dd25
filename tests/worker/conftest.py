"""Fixtures that the worker's tests share."""

import uuid

import pytest

from tests.support.changelog import open_changelog
from warmstart.ranking.model import versions


@pytest.fixture(scope="module")
def model(model_directory):
    return versions.load_model(model_directory)


@pytest.fixture(scope="module")
def changelog(kafka):
    return open_changelog(kafka, f"test-{uuid.uuid4().hex}")
