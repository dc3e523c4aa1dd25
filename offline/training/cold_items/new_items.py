"""Training of the blend's scorers for new items."""

import numpy as np

from warmstart.offline.data.coviews import build_coview_factors
from warmstart.offline.data.dataset import Dataset
from warmstart.offline.data.interactions import build_user_item_matrix, get_positive_mask, select_rows
from warmstart.offline.training.cold_items.content_lift import fit_content_lift
from warmstart.offline.training.cold_items.folds import ColdStartFold, build_folds, get_fold_count
from warmstart.offline.training.cold_items.item_factors import ItemInteractions, learn_factors
from warmstart.offline.training.cold_items.lambdamart import fit_trees
from warmstart.offline.training.cold_items.retriever_fitting import fit_item_retriever, fit_user_retriever
from warmstart.offline.training.progress import Progress
from warmstart.ranking.cold_items.retrievers import ItemRetriever
from warmstart.ranking.features.item_features import get_content_mask
from warmstart.ranking.model.parts import ColdStart, ItemFeatures, Items
from warmstart.schemas.times import DAY_MS

_RECENT_AGE_MS = 30 * DAY_MS


def train_new_items(
    dataset: Dataset, features: ItemFeatures, items: Items, seed: int, progress: Progress
) -> tuple[ColdStart | None, ItemFeatures]:
    """Return the cold-start scorers, and `features` with the columns that they need.

    The scorers are None if the items have no content or no co-views.
    """
    item_count = len(dataset.items)
    interactions = collect_interactions(dataset, items) if get_content_mask(features).any() else None
    if interactions is None or not interactions.coviews.left.nnz:
        missing_input = "ratings or co-views" if interactions else "text or labels"
        progress.add_note(
            f"New items are ranked by the similarity of their content alone: "
            f"there are no {missing_input} to learn from."
        )
        return None, features
    fold_count = get_fold_count(item_count)
    with progress.track_step("Learning from hidden items", fold_count + 3) as advance:
        folds: list[ColdStartFold] = []
        for fold_index in range(fold_count):
            folds += build_folds(features, interactions, items, fold_index, seed)
            advance(1)
        item_weights = fit_item_retriever(folds)
        user_weights = fit_user_retriever(folds)
        content_lift = fit_content_lift(features.similar, interactions.coviews, items.domain, seed)
        advance(1)
        trees = fit_trees(folds, ItemRetriever(item_weights, item_count), items.ids.hashes, seed)
        advance(1)
        all_items = np.ones(item_count, bool)
        factor_map, popularity, factor_features = learn_factors(features, interactions, all_items, all_items, seed)
    hidden_count = sum(len(fold.hidden_rows) for fold in folds)
    list_count = sum(len(fold.query_rows) for fold in folds)
    tree_note = f"{len(trees.features)} trees reorder items' lists" if trees else "that is too few for trees"
    progress.add_note(
        f"New items: learned from {list_count:,} lists of co-views with {hidden_count:,} hidden items; {tree_note}."
    )
    progress.add_note(f"An item's users view its content neighbours {content_lift:.1f} times as often as others do.")
    cold_start = ColdStart(factor_map, popularity, item_weights, user_weights, trees, content_lift)
    return cold_start, features.with_columns(factor_features)


def collect_interactions(dataset: Dataset, items: Items) -> ItemInteractions:
    """Return the likes, co-views and relative ages of the items of `dataset`."""
    domain = items.domain
    new_since = items.new_since
    # Undated items count as older than dated ones. They are ordered by id if all ids are numeric, else by input order.
    has_numeric_ids = all(item.item_id.isdecimal() for item in dataset.items)
    input_order = np.array(
        [float(item.item_id) if has_numeric_ids else index for index, item in enumerate(dataset.items)]
    )
    order = np.lexsort((input_order, new_since, domain))
    domain_sizes = np.bincount(domain)
    age = np.empty(len(domain), np.float32)
    age[order] = (np.cumsum(domain_sizes)[domain[order]] - 1 - np.arange(len(order))) / domain_sizes[domain[order]]
    is_recent = new_since > max(dataset.ratings.times.max(initial=0) or new_since.max(), 0) - _RECENT_AGE_MS
    return ItemInteractions(
        build_user_item_matrix(select_rows(dataset.ratings, get_positive_mask(dataset)), len(domain)),
        build_coview_factors(dataset, domain),
        dataset.pairs is not None,
        age,
        is_recent & (is_recent.mean() < 0.5),
    )
