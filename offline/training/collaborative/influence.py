"""The limit on one user's influence in training, which keeps a crawler from linking every item to every other."""

import numpy as np

from warmstart.offline.data.interactions import compute_user_indptr

# The limit is a multiple of the row count of the heaviest user who is not among the possible outliers.
_OUTLIER_SHARE = 0.01
_MIN_OUTLIER_COUNT = 3
_LIMIT_MULTIPLIER = 2
_MIN_ROW_LIMIT = 20


def compute_row_limit(users: np.ndarray) -> int:
    """Return the most rows that one user counts for. `users` is sorted, and has one element per row."""
    row_counts = np.sort(np.diff(compute_user_indptr(users)))
    outlier_count = max(int(_OUTLIER_SHARE * len(row_counts)), _MIN_OUTLIER_COUNT)
    reference_count = row_counts[: max(len(row_counts) - outlier_count, 1)].max(initial=0)
    return max(_LIMIT_MULTIPLIER * int(reference_count), _MIN_ROW_LIMIT)


def compute_influence_weights(users: np.ndarray) -> np.ndarray:
    """Return a weight of at most 1 per row, such that no user's weights sum to more than the row limit."""
    row_counts = np.diff(compute_user_indptr(users))
    return np.repeat(np.minimum(compute_row_limit(users) / row_counts, 1), row_counts)


def get_latest_mask(users: np.ndarray, max_rows: int) -> np.ndarray:
    """Return a mask of the last `max_rows` rows of each of the sorted `users`."""
    indptr = compute_user_indptr(users)
    return np.repeat(indptr[1:], np.diff(indptr)) - np.arange(len(users)) <= max_rows


def get_within_limit_mask(users: np.ndarray) -> np.ndarray:
    """Return a mask of each user's last rows up to the row limit, for steps that cannot weight rows."""
    return get_latest_mask(users, compute_row_limit(users))
