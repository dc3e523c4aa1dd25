"""Helpers that write input files and read them as a dataset."""

import tomllib

import msgspec

from warmstart.offline.input.dataset_reader import read_dataset
from warmstart.schemas.settings import Settings

DEFAULT_ITEMS_CSV = "item_id,domain\nb1,books\nb2,books\n007,films\n"


def parse_settings(toml):
    return msgspec.convert(tomllib.loads(toml), Settings)


def read_inputs(directory, toml="", **inputs):
    """Write `inputs` to `directory`, and return the dataset read from them.

    Each input is a file's text or bytes, or a dict of those by file name. `items` has a default.
    """
    paths = {}
    for kind, contents in ({"items": DEFAULT_ITEMS_CSV} | inputs).items():
        files = contents if isinstance(contents, dict) else {f"{kind}.txt": contents}
        for name, content in files.items():
            (directory / name).parent.mkdir(exist_ok=True)
            (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        paths[kind] = [str(directory / name) for name in files]
    return read_dataset(parse_settings(toml), **paths)


def get_rating_rows(dataset):
    """Return the ratings as (user index, item id, rating or None, epoch seconds)."""
    return [
        (user, dataset.items[item].item_id, None if value != value else value, time / 1000)
        for user, item, value, time in zip(*(column.tolist() for column in dataset.ratings[:4]), strict=True)
    ]


def join_notes(dataset):
    return "\n".join(dataset.notes)
