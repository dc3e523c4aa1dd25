import gc
import json
import shutil
import tempfile
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from tests.support.models import make_model, make_topic_dataset
from warmstart.common.errors import UserError
from warmstart.ranking.model import versions


@cache
def get_small_model():
    model = make_model(make_topic_dataset(user_count=40))
    return replace(model, regression=model.regression._replace(summary="résumé\r\n"))


def add_version(directory, activate=True, **parts):
    version = versions.save_model(replace(get_small_model(), **parts), directory)
    if activate:
        versions.activate_version(directory, version)
    return version


def test_save_and_load_round_trip(tmp_path):
    assert [add_version(tmp_path), add_version(tmp_path), add_version(tmp_path, activate=False)] == ["1", "2", "3"]
    model = versions.load_model(tmp_path)
    assert versions.get_current_identity(tmp_path) == ("2", model.checksum)
    np.testing.assert_equal(model.to_flat_values(), get_small_model().to_flat_values())
    assert (model.encoder, model.blend.weights) == (None, get_small_model().blend.weights)


def test_failed_save_leaves_no_version(tmp_path):
    add_version(tmp_path)
    with pytest.raises(ValueError, match="pickle"):
        add_version(tmp_path, popularity=get_small_model().popularity._replace(recent=np.array([object()])))
    assert (versions.list_versions(tmp_path), versions.get_current_version(tmp_path)) == (["1"], "1")
    assert add_version(tmp_path) == "2"


@pytest.mark.parametrize(
    "file_name", ["items.domain.npy", "regression.summary.txt", "manifest.json", "manifest.sha256"]
)
@pytest.mark.parametrize("corrupt", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:-2])])
def test_corrupt_version_is_rejected_with_its_path(tmp_path, file_name, corrupt):
    add_version(tmp_path)
    corrupt(tmp_path / add_version(tmp_path, activate=False) / file_name)
    with pytest.raises(UserError, match=f"{tmp_path / '2'} is damaged"):
        versions.activate_version(tmp_path, "2")
    assert versions.get_current_version(tmp_path) == "1"


def test_unknown_format_is_rejected_with_its_number(tmp_path):
    manifest = tmp_path / add_version(tmp_path) / "manifest.json"
    manifest.write_text(json.dumps({"format": 99}))
    with pytest.raises(UserError, match="has format 99"):
        versions.load_model(tmp_path)


def test_rollback_follows_activation_history(tmp_path):
    for activate in (True, True, False, True):
        add_version(tmp_path, activate=activate)
    assert [versions.roll_back(tmp_path), versions.roll_back(tmp_path)] == ["2", "1"]
    with pytest.raises(UserError, match="No earlier version"):
        versions.roll_back(tmp_path)


def test_pruning_keeps_newest_current_and_previous_versions(tmp_path):
    for n in range(1, 12):
        add_version(tmp_path, activate=n <= 3)
    versions.prune_versions(tmp_path, 2)
    assert versions.list_versions(tmp_path) == ["2", "3", "10", "11"]


@pytest.fixture
def large_array(tmp_path, monkeypatch):
    """The only large array of the current model in `tmp_path`. The temporary directory is `tmp_path/tmp`."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    array = np.asfortranarray(np.arange(400_000).reshape(2, -1))
    add_version(tmp_path, popularity=get_small_model().popularity._replace(recent=array))
    return array


@pytest.mark.parametrize("has_temporary_directory", [True, False])
@pytest.mark.parametrize("make_contents", [lambda size: b"", bytes], ids=["truncated", "overwritten"])
def test_loaded_model_is_unaffected_by_file_modification(tmp_path, large_array, make_contents, has_temporary_directory):
    if not has_temporary_directory:
        shutil.rmtree(tmp_path / "tmp")
    model = versions.load_model(tmp_path)
    for path in (tmp_path / "1").iterdir():
        path.write_bytes(make_contents(path.stat().st_size))
    np.testing.assert_equal(
        model.to_flat_values(), get_small_model().to_flat_values() | {"popularity.recent": large_array}
    )


def test_large_array_copy_is_shared_and_deleted_with_last_model(tmp_path, large_array):
    first = versions.load_model(tmp_path)
    second = versions.load_model(tmp_path)
    (copy_path,) = (tmp_path / "tmp").iterdir()
    assert (first.popularity.recent[1, 0], second.popularity.recent.flags.writeable) == (200_000, True)
    (tmp_path / "1" / "popularity.recent.npy").write_bytes(bytes(copy_path.stat().st_size))
    with pytest.raises(UserError, match="is damaged"):
        versions.load_model(tmp_path)
    del first
    gc.collect()
    assert copy_path.exists()
    del second
    gc.collect()
    assert not copy_path.exists()
