"""An item's words and labels as sorted numeric terms, and their inverse document frequencies."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from warmstart.ranking.core.ids import IdTable
from warmstart.ranking.core.sparse_rows import SparseRows, build_indptr
from warmstart.ranking.features.tokenization import normalise_label, split_words
from warmstart.schemas import limits
from warmstart.schemas.events import Item

FIELDS = ("type", "language", "parent", "title", "description", "categories", "authors")
TYPE, LANGUAGE, PARENT, TITLE, DESCRIPTION, CATEGORIES, AUTHORS = range(len(FIELDS))
FIELD_SHIFT = 60  # term key = field << FIELD_SHIFT | text hash, so terms unknown to the model still match each other

Parents = Mapping[str, Sequence[str]]
_ITEMS_PER_CHUNK = 4096  # bounds the words held as strings at once


def extract_terms(items: Sequence[Item], hierarchy: Mapping[str, Parents]) -> SparseRows:
    """Return each item's sorted term keys, weighted by count. `hierarchy` comes from `normalise_hierarchy`."""
    starts = range(0, max(len(items), 1), _ITEMS_PER_CHUNK)
    return SparseRows.vstack(
        [_extract_chunk_terms(items[start : start + _ITEMS_PER_CHUNK], hierarchy) for start in starts]
    )


def normalise_hierarchy(hierarchy: Mapping[str, Parents]) -> dict[str, dict[str, list[str]]]:
    """Return `hierarchy` with every label passed through `normalise_label`."""
    normalised: dict[str, dict[str, list[str]]] = {field: {} for field in hierarchy}
    for field, parents in hierarchy.items():
        for child, names in parents.items():
            normalised[field].setdefault(normalise_label(child), []).extend(map(normalise_label, names))
    return normalised


def expand_ancestors(names: Iterable[str], parents: Parents) -> list[str]:
    """Return the normalised `names` and all their ancestors, nearest first. `parents` may have cycles."""
    labels = list(dict.fromkeys(map(normalise_label, filter(None, names))))
    visited = set(labels)
    for name in labels:
        for parent in parents.get(name, ()):
            if parent not in visited and len(labels) < 2 * limits.MAX_LABELS:
                visited.add(parent)
                labels.append(parent)
    return labels


def compute_term_keys(fields: np.ndarray | int, texts: Sequence[str]) -> np.ndarray:
    index_by_text = {text: index for index, text in enumerate(dict.fromkeys(texts))}
    hashes = (IdTable.from_ids(list(index_by_text)).hashes >> np.uint64(64 - FIELD_SHIFT)).astype(np.int64)
    indices = np.fromiter(map(index_by_text.__getitem__, texts), np.int64, len(texts))
    return np.asarray(fields, np.int64) << FIELD_SHIFT | hashes[indices]


def _extract_chunk_terms(items: Sequence[Item], hierarchy: Mapping[str, Parents]) -> SparseRows:
    texts: list[str] = []
    counts: list[int] = []
    sizes = np.zeros((len(items), len(FIELDS)), np.int64)
    for item_index, item in enumerate(items):
        if not any(
            (item.title, item.description, item.authors, item.categories, item.parent, item.type, item.language)
        ):
            continue
        tokens_by_field = (
            expand_ancestors([item.type], {}),
            expand_ancestors([item.language], {}),
            expand_ancestors([item.parent], hierarchy.get("parent", {})),
            split_words(item.title),
            split_words(item.description),
            expand_ancestors(item.categories, hierarchy.get("categories", {})),
            expand_ancestors(item.authors, {}),
        )
        for field, tokens in enumerate(tokens_by_field):
            if tokens:
                token_counts = Counter(tokens)
                texts += token_counts
                counts += token_counts.values()
                sizes[item_index, field] = len(token_counts)
    keys = compute_term_keys(np.repeat(np.tile(np.arange(len(FIELDS)), len(items)), sizes.ravel()), texts)
    terms = SparseRows(build_indptr(sizes.sum(axis=1)), keys, np.array(counts, np.float32))
    order = np.lexsort((keys, terms.row_indices))
    return SparseRows(terms.indptr, keys[order], terms.weights[order])


class Vocabulary(NamedTuple):
    """The terms of a model's items."""

    keys: np.ndarray  # int64, ascending
    idf: np.ndarray  # float32: ln(items / items with the term)
    item_count: int

    @staticmethod
    def from_terms(terms: SparseRows) -> "Vocabulary":
        keys, frequencies = np.unique(terms.keys, return_counts=True)
        item_count = len(terms.sizes)
        return Vocabulary(keys, np.log(item_count / frequencies).astype(np.float32), item_count)

    def weight_by_idf(self, terms: SparseRows) -> SparseRows:
        """Return `terms` with IDF weights. An unknown term gets the IDF of a term that one item has."""
        indices = find_sorted(self.keys, terms.keys)
        idf = np.full(len(indices), np.log(max(self.item_count, 2)), np.float32)
        idf[indices >= 0] = self.idf[indices[indices >= 0]]
        return SparseRows(terms.indptr, terms.keys, idf)


def find_sorted(sorted_keys: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the index of each of `keys` in `sorted_keys`, or -1 if it is absent."""
    if not len(sorted_keys):
        return np.full(len(keys), -1)
    indices = np.minimum(np.searchsorted(sorted_keys, keys), len(sorted_keys) - 1)
    return np.where(sorted_keys[indices] == keys, indices, -1)
