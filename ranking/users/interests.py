"""Evidence from the categories and authors in a user's profile. It decays as the history grows."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from warmstart.ranking.cold_items.content_snapshot import ContentSnapshot
from warmstart.ranking.core.batches import Histories
from warmstart.ranking.core.sparse_rows import SparseRows, build_indptr
from warmstart.ranking.features.terms import AUTHORS, CATEGORIES, FIELD_SHIFT, compute_term_keys
from warmstart.ranking.features.tokenization import normalise_label
from warmstart.ranking.model.eligible import EligibleItems
from warmstart.ranking.users.history_weights import MIN_RANKING_SIZE

_INTEREST_WEIGHT = 2  # for an interest's most popular item and an empty history; a typical best link is 1
_DECAY_ENTRIES = 3  # with n entries the weight is multiplied by 1 / (1 + n / 3)^2
_MAX_HISTORY_LENGTH = 100  # from this length on, interests are ignored
_CACHE_SIZE = 4096  # interests
_MAX_USER_ROWS = 500  # per domain, of new items and of others; bounds the memory of a batch

_Match = tuple[np.ndarray, np.ndarray]  # distinct rows, and their positive weights


class LabelIndex:
    """An inverted index from each category (including its descendants) and each author to item rows."""

    def __init__(self, terms: SparseRows, rows: np.ndarray) -> None:
        labels = np.flatnonzero(terms.keys >> FIELD_SHIFT >= CATEGORIES)
        labels = labels[np.argsort(terms.keys[labels], kind="stable")]
        self._keys = terms.keys[labels]
        self._rows = rows[np.searchsorted(terms.indptr, labels, "right") - 1]

    def get_rows(self, interest: str) -> np.ndarray:
        keys = compute_term_keys(np.array([CATEGORIES, AUTHORS]), [normalise_label(interest)] * 2)
        spans = zip(np.searchsorted(self._keys, keys), np.searchsorted(self._keys, keys, "right"), strict=True)
        return np.union1d(*(self._rows[start:end] for start, end in spans))


class InterestRetriever:
    """Retrieves items by profile interest from one catalogue. Indexes are built on first use."""

    def __init__(self, content: ContentSnapshot, previous: "InterestRetriever | None" = None) -> None:
        model = content.catalogue.model
        streamed_rows = content.streamed_rows
        store = content.store
        self._content = content
        self._get_trained_index: Callable[[], LabelIndex] = (
            previous._get_trained_index
            if previous
            else lru_cache(1)(lambda: LabelIndex(model.features.terms, np.arange(model.ids.size, dtype=np.int32)))
        )
        get_trained_index = self._get_trained_index
        get_streamed_index = lru_cache(1)(
            lambda: LabelIndex(store.select(streamed_rows, ["terms"]).terms, streamed_rows)
        )

        @lru_cache(_CACHE_SIZE)
        def get_rows(interest: str) -> np.ndarray:
            trained_rows = get_trained_index().get_rows(interest)
            return np.append(trained_rows[~content.is_streamed[trained_rows]], get_streamed_index().get_rows(interest))

        self._get_rows = get_rows

    def compute_evidence(self, histories: Histories, eligible: EligibleItems, size: int) -> SparseRows:
        """Return per-user evidence for each interest's most popular items in every domain, and for its new items."""
        max_per_domain = 2 * max(size, MIN_RANKING_SIZE)
        get_top_items = lru_cache(None)(lambda interest: self._select_top_items(interest, eligible, max_per_domain))
        rows = [np.empty(0, np.int32)]
        weights = [np.empty(0, np.float32)]
        sizes = []
        for profile, entry_count in zip(histories.profiles or (), np.diff(histories.indptr).tolist(), strict=True):
            matches = (
                [get_top_items(interest) for interest in profile.interests]
                if profile and entry_count < _MAX_HISTORY_LENGTH
                else []
            )
            if sum(len(match_rows) for match_rows, _ in matches) > _MAX_USER_ROWS:
                matches = [self._merge_matches(matches, max(_MAX_USER_ROWS, max_per_domain))]
            rows += [match_rows for match_rows, _ in matches]
            scale = np.float32(_INTEREST_WEIGHT / (1 + entry_count / _DECAY_ENTRIES) ** 2)
            weights += [match_weights * scale for _, match_weights in matches]
            sizes.append(sum(len(match_rows) for match_rows, _ in matches))
        return SparseRows(build_indptr(sizes), np.concatenate(rows), np.concatenate(weights))

    def _merge_matches(self, matches: list[_Match], max_per_group: int) -> _Match:
        """Sum the weights of `matches` by row, and keep the heaviest new rows and other rows of each domain.

        Among equal weights, the newest items are kept.
        """
        catalogue = self._content.catalogue
        sums = np.zeros(catalogue.size, np.float32)
        distinct_rows = []
        for match_rows, match_weights in matches:
            previous_sums = sums[match_rows]
            distinct_rows.append(match_rows[previous_sums == 0])
            sums[match_rows] = previous_sums + match_weights
        rows = np.concatenate(distinct_rows)
        groups = 2 * catalogue.domain[rows] + catalogue.is_new[rows]
        order = np.lexsort((catalogue.ids.hashes[rows], -catalogue.new_since[rows], -sums[rows], groups))
        ranks = np.arange(len(rows)) - np.searchsorted(groups[order], groups[order])
        rows = rows[order[ranks < max_per_group]]
        return rows, sums[rows]

    def _select_top_items(self, interest: str, eligible: EligibleItems, max_per_domain: int) -> _Match:
        """Return the rows for `interest`, with weights from 1 for a domain's most popular item down to 0.5."""
        catalogue = self._content.catalogue
        rows = self._get_rows(interest)
        rows = rows[eligible.domain[rows] >= 0]
        popularity = eligible.scores[rows, 0]
        domain = eligible.domain[rows]
        order = np.lexsort((catalogue.ids.hashes[rows], -popularity, domain))
        rows = rows[order]
        popularity = popularity[order]
        domain_starts = np.searchsorted(domain[order], domain[order])
        is_selected = (np.arange(len(rows)) - domain_starts < max_per_domain) | catalogue.is_new[rows]
        return rows[is_selected], ((1 + np.sqrt(popularity / popularity[domain_starts])) / 2)[is_selected]
