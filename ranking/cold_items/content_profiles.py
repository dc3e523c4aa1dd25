"""Encodes a user's likes as one content profile, the query vector for cold items."""

from typing import Protocol

import numpy as np

from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.features.item_features import FeatureStore
from warmstart.ranking.features.matching import HybridVectors, ItemEncoder, Matcher, round_to_grid
from warmstart.ranking.model.parts import ItemFeatures


class ProfileEncoder(ItemEncoder, Protocol):
    """Encodes items as targets and users' likes as queries."""

    max_likes: int  # number of a user's most recent likes that enter the profile
    log_odds_unit: float  # the difference in score that makes an item e times as likely to be liked

    def encode_profiles(self, features: ItemFeatures, likes: SparseRows) -> HybridVectors:
        """Return one query per user. `features` has one item for each entry of `likes`."""
        ...


def select_recent_likes(likes: SparseRows, max_likes: int) -> SparseRows:
    """Return the last `max_likes` entries of each row of `likes`, with weights scaled to sum to 1."""
    row_indices = likes.row_indices
    is_recent = likes.indptr[row_indices + 1] - np.arange(len(row_indices)) <= max_likes
    weights = likes.weights * is_recent
    return likes.with_weights(weights / np.bincount(row_indices, weights)[row_indices])


def build_profiles(profile_encoder: ProfileEncoder, store: FeatureStore, likes: SparseRows) -> HybridVectors:
    """Return one query per row of `likes`, reading the liked items' features from `store`."""
    return profile_encoder.encode_profiles(store.select(likes.keys, profile_encoder.required_features), likes)


def pool_terms(terms: SparseRows, likes: SparseRows) -> SparseRows:
    """Concatenate the `terms` of each user's liked items, each scaled by its weight in `likes`."""
    return SparseRows(terms.indptr[likes.indptr], terms.keys, terms.weights * np.repeat(likes.weights, terms.sizes))


class MeanProfileEncoder:
    """Scores an item by the mean of its pair scores with the user's likes."""

    max_likes = 20
    log_odds_unit = 0.1

    def __init__(self, matcher: Matcher) -> None:
        self._matcher = matcher
        self.required_features = matcher.required_features

    def encode_item(self, features: ItemFeatures) -> HybridVectors:
        return self._matcher.encode_item(features)

    def encode_profiles(self, features: ItemFeatures, likes: SparseRows) -> HybridVectors:
        dense, terms, sets, jaccard_weight = self._matcher.encode_query(features)
        sets = sets and pool_terms(sets, likes)
        return HybridVectors(round_to_grid(likes.sum_vectors(dense)), pool_terms(terms, likes), sets, jaccard_weight)
