"""Training of the LambdaMART reranker (LightGBM) on the candidates retrieved in the cold-start folds."""

from typing import Any, NamedTuple

import numpy as np

from warmstart.offline.training.cold_items.folds import ColdStartFold
from warmstart.offline.training.collaborative.products import get_thread_count
from warmstart.ranking.cold_items.reranker import RERANK_CANDIDATE_COUNT, compute_reranker_features, stack_columns
from warmstart.ranking.cold_items.retrievers import ItemRetriever
from warmstart.ranking.core.top_k import TopK
from warmstart.ranking.core.trees import Trees
from warmstart.ranking.features.matching import TargetIndex

TREE_DEPTH = 5
BOOSTING_ROUNDS = 80
MIN_LISTS = 300  # with fewer, no trees are trained and the retrieval score is final
LIGHTGBM_PARAMETERS = {
    "objective": "lambdarank",
    "metric": "ndcg",
    "eval_at": [30],
    "label_gain": [0, 1, 2, 3, 4],
    "learning_rate": 0.12,
    "lambdarank_norm": False,
    "extra_trees": True,
    "max_depth": TREE_DEPTH,
    "num_leaves": 16,
    "min_data_in_leaf": 200,
    "feature_fraction": 0.5,
    "lambda_l2": 10,
    "max_bin": 63,
    "use_missing": False,
    "deterministic": True,  # for any number of threads
    "force_col_wise": True,
    "verbosity": -1,
}


class TrainingCandidates(NamedTuple):
    features: np.ndarray  # float32 (pairs, features); the first is the retrieval score
    grades: np.ndarray
    weights: np.ndarray
    sizes: np.ndarray  # of the lists


def retrieve_candidates(fold: ColdStartFold, retriever: ItemRetriever, hashes: np.ndarray) -> TrainingCandidates:
    """Retrieve hidden items for each query of `fold`, and return the lists that have a relevant candidate."""
    store = fold.store
    top_k = TopK.empty(len(fold.query_rows), RERANK_CANDIDATE_COUNT)
    targets = TargetIndex(
        fold.hidden_rows, retriever.encode_item(store.select(fold.hidden_rows, retriever.required_features))
    )
    self_exclusions = np.arange(len(fold.query_rows)), fold.query_rows
    targets.update_top_k(
        retriever.encode_query(store.select(fold.query_rows, retriever.required_features)),
        top_k,
        hashes,
        self_exclusions,
    )
    grades = np.take_along_axis(fold.grades, np.searchsorted(fold.hidden_rows, top_k.rows), axis=1) * (top_k.rows >= 0)
    is_used = (top_k.rows >= 0) & grades.any(axis=1, keepdims=True)
    columns = compute_reranker_features(
        store, fold.query_rows[np.nonzero(is_used)[0]], top_k.rows[is_used], top_k.scores[is_used]
    )
    # A few popular items are relevant to most queries. At full weight the trees would memorise them.
    relevant_counts = np.bincount(top_k.rows[is_used], grades[is_used] > 0)[top_k.rows[is_used]]
    return TrainingCandidates(
        stack_columns(columns),
        grades[is_used],
        (1 + relevant_counts / 10) ** -0.6,
        is_used.sum(axis=1)[is_used.any(axis=1)],
    )


def fit_trees(folds: list[ColdStartFold], retriever: ItemRetriever, hashes: np.ndarray, seed: int) -> Trees | None:
    """Train the reranker on `folds`. Return None if they give fewer than MIN_LISTS lists."""
    fold_candidates = [retrieve_candidates(fold, retriever, hashes) for fold in folds]
    features, grades, weights, sizes = map(np.concatenate, zip(*fold_candidates, strict=True))
    if len(sizes) < MIN_LISTS:
        return None
    import lightgbm

    training_set = lightgbm.Dataset(
        features, grades, weight=weights / weights.mean(), group=sizes, init_score=features[:, 0]
    )
    return convert_booster(
        lightgbm.train(
            LIGHTGBM_PARAMETERS | {"seed": seed, "num_threads": get_thread_count()}, training_set, BOOSTING_ROUNDS
        )
    )


def convert_booster(booster: Any) -> Trees:
    """Convert a LightGBM `booster` to array form, in which node n has the children 2n and 2n + 1."""
    roots = [tree["tree_structure"] for tree in booster.dump_model()["tree_info"]]
    leaf_count = 1 << TREE_DEPTH
    trees = Trees(
        np.zeros((len(roots), leaf_count), np.uint8),
        np.full((len(roots), leaf_count), np.inf, np.float32),
        np.zeros((len(roots), 2 * leaf_count), np.float32),
    )

    def copy_node(tree_index: int, node_index: int, node: dict[str, Any]) -> None:
        is_split = "split_feature" in node
        trees.values[tree_index, node_index] = node["internal_value" if is_split else "leaf_value"]
        if is_split:
            # The largest float32 at or below LightGBM's float64 threshold splits float32 features identically.
            threshold = np.float32(node["threshold"])
            rounded_threshold = (
                np.nextafter(threshold, np.float32(-np.inf)) if float(threshold) > node["threshold"] else threshold
            )
            trees.features[tree_index, node_index] = node["split_feature"]
            trees.thresholds[tree_index, node_index] = rounded_threshold
            copy_node(tree_index, 2 * node_index, node["left_child"])
            copy_node(tree_index, 2 * node_index + 1, node["right_child"])
        elif node_index < leaf_count:
            copy_node(tree_index, 2 * node_index, node)

    for root_index, root in enumerate(roots):
        copy_node(root_index, 1, root)
    return trees
