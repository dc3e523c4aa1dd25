"""Measures of how well lists follow the history that they were ranked for. A hit rate does not show these faults."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from scipy.sparse import csr_array

from warmstart.offline.data.events import Ratings
from warmstart.offline.data.interactions import select_rows
from warmstart.offline.evaluation.event_splits import sample_sorted
from warmstart.offline.evaluation.holdout import Holdout
from warmstart.offline.evaluation.lists import ListGenerator
from warmstart.offline.evaluation.metrics import estimate_mean
from warmstart.offline.evaluation.results import PersonalisationResult
from warmstart.ranking.core.sparse_rows import build_indptr
from warmstart.ranking.features.tokenization import normalise_label
from warmstart.schemas.events import Item

_CUTOFF = 10
_MAX_USERS = 1000  # per kind of history and domain
_MAX_NEW_ITEM_LIKES = 3


def measure_personalisation(
    holdout: Holdout, generators: Mapping[str, Sequence[ListGenerator]], rng: np.random.Generator
) -> list[PersonalisationResult]:
    """Return a result for each domain and kind of history.

    `generators` has the [blend, paper] generators without the held-out items ("items"), and with them ("new").
    """
    relevance = holdout.relevance
    categories = build_category_matrix(holdout.items)
    results = []
    for history_kind, domain_index, histories, likes in _iter_histories(holdout):
        users = sample_sorted(np.unique(likes.users), 1, _MAX_USERS, rng)
        if not len(users):
            continue
        likes = select_rows(likes, np.isin(likes.users, users))
        profiles = _compute_distributions(np.searchsorted(users, likes.users), likes.items, len(users), categories)
        domain = relevance.domains[domain_index]
        blend, paper = generators["new" if history_kind == "new_items" else "items"]
        popular_items = blend.rank_popular(domain)[:_CUTOFF]
        lists = {
            "blend": blend.with_histories(histories).rank_users(users, domain, "items")[:, :_CUTOFF],
            "paper": paper.with_histories(histories).rank_users(users, domain, "items")[:, :_CUTOFF],
            "popularity": np.tile(popular_items, (len(users), 1)),
        }
        rankers = {
            ranker: {
                name: estimate_mean(values)
                for name, values in compute_list_measures(ranked, popular_items, profiles, categories).items()
                if len(values)
            }
            for ranker, ranked in lists.items()
        }
        results.append(PersonalisationResult(history_kind, domain, len(users), rankers))
    return results


def build_category_matrix(items: Sequence[Item]) -> csr_array:
    """Return an (items, categories) matrix in which each item's categories share a weight of 1."""
    labels = [sorted(set(map(normalise_label, item.categories))) for item in items]
    sizes = np.array(list(map(len, labels)))
    names, columns = np.unique([label for item_labels in labels for label in item_labels], return_inverse=True)
    return csr_array((1 / np.repeat(sizes, sizes), columns, build_indptr(sizes)), (len(items), max(len(names), 1)))


def compute_list_measures(
    lists: np.ndarray, popular_items: np.ndarray, profiles: csr_array, categories: csr_array
) -> dict[str, np.ndarray]:
    """Return each measure's values for `lists`, which are padded with -1. `profiles` has each user's category shares.

    calibration      the sum over categories of min(share in the profile, share in the list)
    off_topic        the share of the list's items that have no category of the profile
    popular_overlap  the share of the list that is in `popular_items`

    The first two ignore items without categories, and have no value where a profile or a list has none.
    """
    list_indices, positions = np.nonzero(lists >= 0)
    items = lists[list_indices, positions]
    item_counts = np.bincount(list_indices, minlength=len(lists))
    popular_counts = np.bincount(list_indices, np.isin(items, popular_items), len(lists))
    categorised_counts = np.bincount(list_indices, np.diff(categories.indptr)[items] > 0, len(lists))
    is_on_topic = categories[items].multiply(profiles[list_indices]).sum(axis=1) > 0
    on_topic_counts = np.bincount(list_indices, is_on_topic, len(lists))
    calibration = profiles.minimum(_compute_distributions(list_indices, items, len(lists), categories)).sum(axis=1)
    is_defined = (categorised_counts > 0) & (profiles.sum(axis=1) > 0)
    return {
        f"calibration@{_CUTOFF}": calibration[is_defined].clip(max=1),
        f"off_topic@{_CUTOFF}": 1 - on_topic_counts[is_defined] / categorised_counts[is_defined],
        f"popular_overlap@{_CUTOFF}": popular_counts[item_counts > 0] / item_counts[item_counts > 0],
    }


def _compute_distributions(
    user_indices: np.ndarray, items: np.ndarray, user_count: int, categories: csr_array
) -> csr_array:
    """Return each user's category shares over `items`, which add up to 1 unless no item has a category."""
    weights = csr_array((np.ones(len(items)), (user_indices, items)), (user_count, categories.shape[0])) @ categories
    weights.data /= np.repeat(weights.sum(axis=1), np.diff(weights.indptr))
    return weights


def _iter_histories(holdout: Holdout) -> Iterator[tuple[str, int, Ratings, Ratings]]:
    """Yield (kind of history, domain index, the histories to rank, their likes in that domain)."""
    relevance = holdout.relevance
    training_item_count = len(holdout.training.items)
    new_item_ratings = relevance.build_histories(holdout.events, holdout.events.items >= training_item_count)

    def select_latest_likes(ratings: Ratings, domain_index: int, max_count: int) -> Ratings:
        likes = select_rows(
            ratings, relevance.get_like_mask(ratings) & (relevance.domain[ratings.items] == domain_index)
        )
        user_ends = np.searchsorted(likes.users, likes.users, "right")
        return select_rows(likes, user_ends - np.arange(len(user_ends)) <= max_count)

    for domain_index in np.unique(relevance.domain[:training_item_count]).tolist():
        likes = select_latest_likes(holdout.histories, domain_index, len(holdout.items))
        yield "full", domain_index, holdout.histories, likes
        likes = select_latest_likes(likes, domain_index, 1)
        yield "one_like", domain_index, likes, likes
        likes = select_latest_likes(new_item_ratings, domain_index, _MAX_NEW_ITEM_LIKES)
        yield "new_items", domain_index, likes, likes
