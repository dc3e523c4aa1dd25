"""Explains the score of a cold item in a user's list."""

import numpy as np

from warmstart.ranking.cold_items.content_profiles import ProfileEncoder, build_profiles, select_recent_likes
from warmstart.ranking.cold_items.retrievers import UserRetriever
from warmstart.ranking.core.reasons import Reason
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.features.item_features import FeatureStore
from warmstart.ranking.features.matching import score_all_pairs


def explain_profile(
    profile_encoder: ProfileEncoder, store: FeatureStore, likes: SparseRows, rows: np.ndarray
) -> list[Reason]:
    """Explain one user's score for each of `rows`. A like contributes the score drop caused by omitting it."""
    targets = store.select(rows, profile_encoder.required_features)
    like_count = len(likes.keys)
    profile = build_profiles(profile_encoder, store, likes)
    target_vectors = profile_encoder.encode_item(targets)
    signals = {"content": (scores := score_all_pairs(profile, target_vectors))}
    if isinstance(profile_encoder, UserRetriever):
        signals = {
            name: profile_encoder.weights[name] * signal_scores
            for name, signal_scores in profile_encoder.compute_signals(profile, targets).items()
        }
    remaining = np.tile(np.arange(like_count), like_count)[~np.eye(like_count, dtype=bool).ravel()]
    leave_one_out_likes = select_recent_likes(
        SparseRows(np.arange(like_count + 1) * (like_count - 1), likes.keys[remaining], likes.weights[remaining]),
        like_count,
    )
    contributions = scores - score_all_pairs(
        build_profiles(profile_encoder, store, leave_one_out_likes), target_vectors
    )
    return [
        Reason.from_contributions(
            {name: float(signal_scores[0, index]) for name, signal_scores in signals.items()},
            dict(zip(likes.keys.tolist(), contributions[:, index].tolist(), strict=True)),
        )
        for index in range(len(rows))
    ]
