"""Items' own embeddings as content: in training, on the stream, and in files."""

import json

import msgspec
import numpy as np
import polars as pl
import pytest

from tests.support.models import NOW, make_dataset, make_histories, make_model, make_ranker, rank_item_ids
from warmstart.common.errors import BadEvent
from warmstart.offline.input.dataset_reader import read_dataset
from warmstart.offline.training.progress import Progress
from warmstart.ranking.model import versions
from warmstart.ranking.related.item_lists import explain_item_pairs, rank_related_items
from warmstart.schemas.decoding import decode_item
from warmstart.schemas.embeddings import format_embedding, parse_embedding
from warmstart.schemas.events import Item, ItemChange
from warmstart.schemas.settings import Settings

STYLES = ("baroque", "jazz", "punk", "techno")
LENGTHS = {"songs": 200, "covers": 32, "clips": 150}


def make_item(style, number, domain="songs", length=None):
    """Return an item whose only content is its embedding. As in many encoders, all vectors share a large offset."""
    length = length or LENGTHS[domain]
    centre = np.random.default_rng(list(style.encode())).normal(size=length)
    noise = np.random.default_rng([number, *style.encode()]).normal(size=length)
    return Item(f"{style}-{domain}-{number}", domain, embedding=parse_embedding((2 + centre + noise / 2).tolist()))


def make_arrivals(domain):
    items = (make_item(style, number, domain) for style in STYLES for number in range(100, 106))
    return [ItemChange(item.item_id, item, arrived_at_ms=NOW) for item in items]


def get_styles(ranker, rows):
    return {item_id.split("-")[0] for item_id in ranker.catalogue.ids.get_ids(rows)}


@pytest.fixture(scope="module")
def progress():
    return Progress()


@pytest.fixture(scope="module")
def model(progress, tmp_path_factory):
    rng = np.random.default_rng(0)
    items = [
        make_item(style, number, domain) for domain in ("songs", "covers") for style in STYLES for number in range(15)
    ]
    items += [make_item("jazz", 99, length=3), Item("silence", "songs"), Item("poster", "posters")]
    ratings = [
        (user, f"{STYLES[user % 4]}-{domain}-{number}", None)
        for user in range(80)
        for domain in ("songs", "covers")
        for number in rng.choice(15, 4, replace=False)
    ]
    directory = tmp_path_factory.mktemp("model")
    versions.publish_model(make_model(make_dataset(items, ratings), progress=progress), directory, 1)
    return versions.load_model(directory)


@pytest.mark.parametrize("domain", LENGTHS)
def test_embedding_alone_ranks_every_list(model, domain):
    ranker = make_ranker(model, make_arrivals(domain))
    domain_index = ranker.catalogue.domains.index(domain)
    for style in STYLES:
        history = make_histories(ranker, {f"{style}-{domain}-100": None})
        for_user = ranker.rank(history, 5)
        for_item = rank_related_items(ranker, history.rows, 5)
        for rows in (
            for_user.items[0, domain_index],
            for_user.new[0, domain_index],
            for_item.items[0],
            for_item.new[0],
        ):
            assert get_styles(ranker, rows) == {style}
        reasons = explain_item_pairs(ranker, history.rows[0], for_item.items[0], "items")
        assert [reason["embedding_similarity"] for reason in reasons] == pytest.approx(for_item.scores[0], abs=1e-3)


def test_trained_items_lead_to_new_items_of_their_style(model):
    ranker = make_ranker(model, make_arrivals("songs"))
    history = make_histories(ranker, {"punk-songs-1": None, "punk-songs-2": None})
    assert get_styles(ranker, ranker.rank(history, 6).new[0, ranker.catalogue.domains.index("songs")]) == {"punk"}


def test_embeddings_of_different_lengths_are_not_compared(model):
    similar = model.features.similar
    assert len(similar.keys)
    np.testing.assert_array_equal(model.items.domain[similar.keys], model.items.domain[similar.row_indices])


def test_training_reports_and_ignores_minority_length(model, progress):
    note = "songs: embeddings of 200 values for 60 items; ignored 1 of another length, such as that of 'jazz-songs-99'."
    assert note in progress.notes
    assert not model.features.embedding[model.ids.get_rows(["jazz-songs-99", "silence"])].any()


def test_lists_do_not_depend_on_batches_of_arrivals(model):
    changes = [*make_arrivals("songs"), *make_arrivals("clips"), ItemChange("blank", Item("blank", "songs"))]
    direct = make_ranker(model, changes)
    incremental = None
    for change in reversed(changes):
        incremental = make_ranker(model, [change], incremental)
    for history in ({"jazz-songs-100": None}, {"punk-clips-101": None, "jazz-songs-1": None}):
        for domain in ("songs", "clips"):
            assert rank_item_ids(incremental, history, domain, 20) == rank_item_ids(direct, history, domain, 20)


@pytest.mark.parametrize("value", [[0.12, -5, 3e-9], "[0.12,-5,3e-9]", "{0.12, -5, 3e-09}", "[ 0.12 -5.\n 3e-9]"])
def test_embedding_is_parsed_from_every_notation(value):
    item = decode_item(json.dumps({"item_id": "a", "embedding": value}).encode(), None, NOW, NOW).item
    assert format_embedding(item.embedding) == [0.12, -5, 3e-9]
    assert decode_item(msgspec.json.encode(item), None, NOW, NOW).item == item


@pytest.mark.parametrize(
    "value",
    ["[1, null]", '[1, "2"]', "[[1], [2]]", "[1e39]", "[1e999]", '"[1, NaN]"', '"[1,,2]"', '"none"', [0] * 4097],
)
def test_invalid_embedding_is_rejected(value):
    with pytest.raises(BadEvent, match="embedding"):
        decode_item(f'{{"item_id": "a", "embedding": {value}}}'.encode(), None, NOW, NOW)


@pytest.mark.parametrize("source_type", ["csv", "jsonl", "parquet", "polars", "pandas"])
def test_file_of_embeddings_patches_catalogue(tmp_path, source_type):
    vectors = np.array([[0.12, -0.5], [1, 3e-9]], np.float32)
    frame = pl.DataFrame({"item_id": ["a", "b"], "embedding": vectors})
    source = tmp_path / f"vectors.{source_type}"
    if source_type == "csv":
        source.write_text('item_id,embedding\na,"[0.12,-0.5]"\nb,"[1,3e-9]"\nc,NULL\n')
    elif source_type in ("jsonl", "parquet"):
        (frame.write_ndjson if source_type == "jsonl" else frame.write_parquet)(source)
    else:
        source = frame if source_type == "polars" else frame.to_pandas()
    titles = pl.DataFrame({"item_id": ["a", "b", "c"], "title": ["A", "B", "C"]})
    items = read_dataset(Settings(), items=[titles, source]).items
    expected = [("A", [0.12, -0.5]), ("B", [1, 3e-9]), ("C", [])]
    assert [(item.title, format_embedding(item.embedding)) for item in items] == expected
