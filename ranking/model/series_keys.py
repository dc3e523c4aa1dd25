"""Sort keys, from an item's record, for its position among the items with the same parent."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from warmstart.common.packed_strings import PackedStrings
from warmstart.schemas.events import Item
from warmstart.schemas.times import NEVER, parse_date

_NUMBER_PATTERN = re.compile(r"\d{1,15}")
_WORD_PATTERN = re.compile(r"\w+")
_MAX_TITLE_NUMBERS = 3  # a title may have several, as in "Season 2, episode 10"
_BITS_PER_NUMBER = 20
_MAX_TITLE_LENGTH = 200  # in characters


class SeriesKeys(NamedTuple):
    """One entry for each item that has a parent. All are int64."""

    rows: np.ndarray
    parent: np.ndarray  # a hash of the domain and the parent
    published: np.ndarray  # milliseconds, or NEVER
    title_number: np.ndarray  # the title's first few numbers packed into one, or NEVER
    numbering: np.ndarray  # a hash of the word before them, such as "lecture"
    id_number: np.ndarray  # the id's last number, or NEVER

    @staticmethod
    def from_items(items: Sequence[Item], rows: Sequence[int] | None = None) -> "SeriesKeys":
        """Return the keys of the `items` that have a parent. `rows` defaults to their indices in `items`."""
        indices = [index for index, item in enumerate(items) if item.parent]
        members = [items[index] for index in indices]
        return SeriesKeys(
            np.array(indices if rows is None else [rows[index] for index in indices], np.int64),
            _hash_texts([f"{item.domain} {item.parent}" for item in members]),
            np.array([parse_date(item.published_at) if item.published_at else NEVER for item in members], np.int64),
            np.array([_parse_title_number(item.title[:_MAX_TITLE_LENGTH]) for item in members], np.int64),
            _hash_texts([_get_numbering_word(item.title[:_MAX_TITLE_LENGTH]) for item in members]),
            np.array([int((_NUMBER_PATTERN.findall(item.item_id) or [NEVER])[-1]) for item in members], np.int64),
        )

    def select(self, selector: np.ndarray) -> "SeriesKeys":
        return SeriesKeys(*(column[selector] for column in self))


def _parse_title_number(title: str) -> int:
    numbers = [
        min(int(text), (1 << _BITS_PER_NUMBER) - 1) for text in _NUMBER_PATTERN.findall(title)[:_MAX_TITLE_NUMBERS]
    ]
    if not numbers:
        return NEVER
    return sum(number << _BITS_PER_NUMBER * (_MAX_TITLE_NUMBERS - n) for n, number in enumerate(numbers, 1))


def _get_numbering_word(title: str) -> str:
    return "".join(_WORD_PATTERN.findall(_NUMBER_PATTERN.split(title, maxsplit=1)[0])[-1:])


def _hash_texts(texts: list[str]) -> np.ndarray:
    return PackedStrings.from_list([text.casefold().encode() for text in texts]).compute_hashes().view(np.int64)
