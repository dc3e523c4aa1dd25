import json
import os
import subprocess
import sys

import numpy as np
import pytest
from huggingface_hub.errors import RemoteEntryNotFoundError
from scipy.special import erf, softmax

from tests.support.lectures import WORDS, write_encoder
from tests.support.models import NOW, make_dataset, make_ranker
from warmstart.common.errors import UserError
from warmstart.offline.training.content.encoder_files import (
    ENGLISH_ENCODER,
    MULTILINGUAL_ENCODER,
    choose_encoder,
    fetch_encoder,
)
from warmstart.offline.training.pipeline import train_model
from warmstart.offline.training.progress import Progress
from warmstart.ranking.features.encoder import SentenceEncoder, get_model_encoder
from warmstart.ranking.model import versions
from warmstart.ranking.related.item_lists import rank_related_items
from warmstart.schemas.events import Item, ItemChange
from warmstart.schemas.settings import Training

ITEMS = [Item(str(n), "d", " ".join(WORDS[n : n + 3])) for n in range(0, 30, 3)]


def compute_reference_embedding(weights, ids, first_position, pool=lambda states: states.mean(axis=0)):
    """Return the sentence vector of `ids` from the same network, computed in full precision."""

    def apply_linear(states, name):
        return states @ weights[f"encoder.layer.0.{name}.weight"].T + weights[f"encoder.layer.0.{name}.bias"]

    def apply_layer_norm(states, name):
        standardised = (states - states.mean(axis=1, keepdims=True)) / states.std(axis=1, keepdims=True)
        return standardised * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    tables = (weights[f"embeddings.{name}_embeddings.weight"] for name in ("word", "position", "token_type"))
    word_table, position_table, type_table = tables
    states = apply_layer_norm(
        word_table[ids] + position_table[first_position : first_position + len(ids)] + type_table[0], "embeddings"
    )
    projections = (
        np.split(apply_linear(states, f"attention.self.{name}"), 2, axis=1) for name in ("query", "key", "value")
    )
    context = np.hstack([softmax(q @ k.T / 8**0.5, axis=1) @ v for q, k, v in zip(*projections, strict=True)])
    states = apply_layer_norm(
        states + apply_linear(context, "attention.output.dense"), "encoder.layer.0.attention.output"
    )
    intermediate = apply_linear(states, "intermediate.dense")
    states = apply_layer_norm(
        states + apply_linear(intermediate * (1 + erf(intermediate / 2**0.5)) / 2, "output.dense"),
        "encoder.layer.0.output",
    )
    return pool(states) / np.linalg.norm(pool(states))


@pytest.fixture(scope="module")
def encoder_directory(tmp_path_factory):
    write_encoder(path := tmp_path_factory.mktemp("encoder"))
    return path


@pytest.mark.parametrize(("family", "first_position"), [("bert", 0), ("xlm-roberta", 2)])
def test_quantised_graph_matches_full_precision_reference(tmp_path, family, first_position):
    weights = write_encoder(tmp_path, family)
    vector = SentenceEncoder(fetch_encoder(str(tmp_path))).encode("algebra0 algebra4 unknown algebra2")
    assert vector == pytest.approx(compute_reference_embedding(weights, [1, 5, 0, 3], first_position), abs=0.02)


def write_pooling_config(directory, config):
    modules = [{"path": "pool", "type": "sentence_transformers.models.Pooling"}]
    (directory / "modules.json").write_text(json.dumps(modules))
    (directory / "pool").mkdir()
    (directory / "pool" / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("config", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda states: states[0]),
        ({"pooling_mode_max_tokens": True}, lambda states: states.max(axis=0)),
        ({"pooling_mode": "lasttoken"}, lambda states: states[-1]),
    ],
)
def test_pooling_mode_and_prompt_are_read_from_encoder_files(tmp_path, config, pool):
    weights = write_encoder(tmp_path)
    mean_pooling_name = fetch_encoder(str(tmp_path)).name
    write_pooling_config(tmp_path, config)
    prompts = {"query": "algebra1 ", "passage": "algebra0 "}
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps({"prompts": prompts}))
    encoder = SentenceEncoder(fetch_encoder(str(tmp_path)))
    expected = compute_reference_embedding(weights, [1, 5, 3], 0, pool)
    assert encoder.encode("algebra4 algebra2") == pytest.approx(expected, abs=0.03)
    assert encoder.name != mean_pooling_name


def test_unsupported_pooling_mode_is_rejected(tmp_path):
    write_encoder(tmp_path)
    write_pooling_config(tmp_path, {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True})
    with pytest.raises(UserError, match=r"pooling mode is cls\+mean"):
        fetch_encoder(str(tmp_path))


def test_telemetry_is_disabled_before_onnx_runtime_is_imported():
    program = """
import os, sys, types

def exit_on_import(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        os._exit(0 if os.environ.get("ORT_DISABLE_TELEMETRY") == "1" else 1)

sys.addaudithook(exit_on_import)
from warmstart.ranking.features.encoder import SentenceEncoder
SentenceEncoder(types.SimpleNamespace(name="")).load()
"""
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.run([sys.executable, "-c", program], env=environment).returncode == 0


def test_vector_is_independent_of_batch_and_zero_without_text(encoder_directory):
    encoder = SentenceEncoder(fetch_encoder(str(encoder_directory)))
    long_item = Item("long", "d", description="botany1 " * 5000)
    vectors = encoder([long_item, Item("bare", "d"), ITEMS[0]])
    assert np.array_equal(vectors[2], encoder(ITEMS[:1])[0])
    assert np.linalg.norm(vectors, axis=1) == pytest.approx([1, 0, 1], abs=0.01)


def test_encoder_directory_may_hold_onnx_graph_instead_of_weights(encoder_directory, tmp_path):
    encoder_files = fetch_encoder(str(encoder_directory))
    (tmp_path / "model.onnx").write_bytes(encoder_files.graph)
    (tmp_path / "tokenizer.json").write_bytes(encoder_files.tokenizer)
    assert fetch_encoder(str(tmp_path)).name == encoder_files.name


def test_saved_model_encodes_streamed_items_without_encoder_directory(tmp_path):
    write_encoder(source := tmp_path / "encoder")
    model = train_model(make_dataset(ITEMS), Training(encoder=str(source)), Progress())
    source.rename(tmp_path / "elsewhere")
    model = versions.load_model(tmp_path / "model", versions.save_model(model, tmp_path / "model"))
    assert get_model_encoder(model) is get_model_encoder(model)
    # As a description, the text shares no term with the title that it repeats.
    ranker = make_ranker(model, [ItemChange("x", Item("x", "d", description=ITEMS[4].title), arrived_at_ms=NOW)])
    assert rank_related_items(ranker, [len(ITEMS)], 1).items.tolist() == [[4]]


def test_retraining_encodes_only_the_texts_that_changed(encoder_directory):
    training = Training(encoder=str(encoder_directory))
    progress = Progress()
    edited = make_dataset([Item("x", "d", "ethics3"), *ITEMS[1:]])
    model = train_model(edited, training, progress, train_model(make_dataset(ITEMS), training, Progress()))
    assert "1 texts encoded, 9 reused" in "\n".join(progress.notes)
    uncached_model = train_model(edited, training, Progress())
    assert np.array_equal(model.sentences.vectors, uncached_model.sentences.vectors)


@pytest.fixture
def mock_hub(monkeypatch):
    def set_download(download):
        monkeypatch.setattr("huggingface_hub.hf_hub_download", download)

    def raise_connection_error(repository, name, revision):
        raise ConnectionError("no route")

    set_download(raise_connection_error)
    return set_download


def test_failed_download_reports_cause_and_alternatives(mock_hub):
    with pytest.raises(UserError, match=r"Could not download the encoder 'some/name': no route.*directory.*none"):
        train_model(make_dataset(ITEMS), Training(encoder="some/name"), Progress())


@pytest.mark.parametrize(("items", "ranker"), [([Item("a", "d", categories=("x",))], "blend"), (ITEMS, "paper")])
def test_nothing_is_downloaded_without_text_or_for_the_published_method(mock_hub, items, ranker):
    assert (
        get_model_encoder(train_model(make_dataset(items), Training(ranker=ranker, encoder="some/name"), Progress()))
        is None
    )


def serve_directory(directory, requested_revisions):
    """Return a stand-in for `hf_hub_download` that adds each (repository, revision) to `requested_revisions`."""

    def download(repository, name, revision):
        requested_revisions.add((repository, revision))
        if not (directory / name).exists():
            raise RemoteEntryNotFoundError.__new__(RemoteEntryNotFoundError)
        return directory / name

    return download


def test_default_encoders_are_pinned_and_others_may_name_a_revision(mock_hub, encoder_directory):
    mock_hub(serve_directory(encoder_directory, requested_revisions := set()))
    for source in (ENGLISH_ENCODER, MULTILINGUAL_ENCODER, "some/name@v2"):
        fetch_encoder(source)
    revisions = dict(requested_revisions)
    assert len(requested_revisions) == 3
    assert revisions.pop("some/name") == "v2"
    assert [len(bytes.fromhex(commit)) for commit in revisions.values()] == [20, 20]


def test_retraining_needs_no_second_download(mock_hub, encoder_directory):
    mock_hub(serve_directory(encoder_directory, set()))
    first = train_model(make_dataset(ITEMS), Training(encoder="some/name"), Progress())
    mock_hub(None)
    second = train_model(make_dataset(ITEMS), Training(encoder="some/name"), Progress(), first)
    assert get_model_encoder(second).name == get_model_encoder(first).name


def test_invalid_encoder_directory_is_rejected_with_the_cause(tmp_path):
    with pytest.raises(UserError, match="is not a directory"):
        fetch_encoder(str(tmp_path / "absent"))
    with pytest.raises(UserError, match=r"no tokenizer\.json"):
        fetch_encoder(str(tmp_path))
    write_encoder(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"damaged")
    with pytest.raises(UserError, match="Cannot use the encoder"):
        fetch_encoder(str(tmp_path))


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ([("The origin of species", "")] * 9 + [("O izvoru vrst", "")], ENGLISH_ENCODER),
        ([("The origin of species", ""), ("Die Entstehung der Arten", "")], MULTILINGUAL_ENCODER),
        ([("Red kettle", "en-GB")], ENGLISH_ENCODER),
        ([("Red kettle", ""), ("Wool beanie 2 XL", "")], ENGLISH_ENCODER),
        ([("Roter Kessel", ""), ("Wool Mantel", "")], MULTILINGUAL_ENCODER),
        ([("Red kettle", ""), ("Théière en wool", "")], MULTILINGUAL_ENCODER),
        ([("The Origin", "de")], MULTILINGUAL_ENCODER),
        ([("物种起源", "")], MULTILINGUAL_ENCODER),
    ],
)
def test_english_encoder_is_chosen_only_for_mostly_english_catalogue(texts, expected):
    items = [Item("a", "d", title, language=language) for title, language in texts]
    assert choose_encoder(items, lambda: {"red", "kettle", "wool"}) == expected
