"""Word search over the titles of a catalogue's items."""

import threading

import numpy as np

from warmstart.ranking.features.tokenization import split_words
from warmstart.ranking.model.catalogue import Catalogue

_MAX_INDEXED_LENGTH = 500  # characters of a title


class TitleIndex:
    """Normalised titles by row. Built on first use; later snapshots update only the changed rows."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._texts: list[str] = []  # by row
        self._revisions = np.zeros(0, np.int64)  # by row: revision of the indexed record

    def search(self, catalogue: Catalogue, text: str) -> list[int]:
        """Return the rows whose title contains every word of `text` as a substring, ignoring case and accents.

        Exact phrase matches come first, then titles with more whole-word or prefix matches, then shorter titles.
        """
        terms = sorted(set(split_words(text) or text.casefold().split()), key=len, reverse=True)
        if not terms:
            return []
        with self._lock:
            self._sync_with_catalogue(catalogue)
            texts = self._texts
            rows = [row for row, title in enumerate(texts) if terms[0] in title and row not in catalogue.deleted]
            for term in terms[1:]:
                rows = [row for row in rows if term in texts[row]]
            matched_titles = [texts[row] for row in rows]
        phrase = _join_padded(text.casefold().split())
        scores = np.array([phrase in title for title in matched_titles], int) * 2 * len(terms)
        for pattern in [f" {term}{end}" for term in terms for end in ("", " ")]:
            scores += np.array([pattern in title for title in matched_titles], bool)
        order = np.lexsort((catalogue.ids.hashes[rows], np.array([*map(len, matched_titles)], int), -scores))
        return np.array(rows, int)[order].tolist()

    def _sync_with_catalogue(self, catalogue: Catalogue) -> None:
        """Reindex the rows whose revision differs from that in `catalogue`."""
        added_count = max(catalogue.size - len(self._texts), 0)
        self._texts[catalogue.size :] = [""] * added_count
        indexed_revisions = np.pad(self._revisions, (0, added_count))[: catalogue.size]
        for row in np.flatnonzero(indexed_revisions != catalogue.revision).tolist():
            item = catalogue.get_item(row)
            title = (item.title or item.item_id)[:_MAX_INDEXED_LENGTH] if item else ""
            normalised = _join_padded(split_words(title))
            casefolded = _join_padded(title.casefold().split())
            self._texts[row] = normalised if normalised == casefolded else normalised + casefolded
        self._revisions = catalogue.revision


def _join_padded(parts: list[str]) -> str:
    """Join `parts` with spaces, with one at each end so that word boundaries can be matched."""
    return f" {' '.join(parts)} "
