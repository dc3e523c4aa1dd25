"""The event-time clock by which likes and impressions decay."""

from math import isqrt

import numpy as np

_MIN_IGNORED_USERS = 10
_IGNORED_USERS_DIVISOR = 4  # n users allow sqrt(n) / 4 outliers, since a larger site has more wrong clocks


def compute_now_ms(indptr: np.ndarray, times: np.ndarray, min_time_ms: int) -> int:
    """Return the latest time that more than a few users have reached, and at least `min_time_ms`.

    `indptr` splits `times` by user. Each user counts once, so no few users can advance the result
    beyond the other users' events. Callers treat a later event as having age 0.
    """
    newest_times = np.maximum.reduceat(times, indptr[:-1][np.diff(indptr) > 0])
    rank = 1 + max(_MIN_IGNORED_USERS, isqrt(len(newest_times)) // _IGNORED_USERS_DIVISOR)
    if len(newest_times) < rank:
        return min_time_ms
    return max(int(np.partition(newest_times, -rank)[-rank]), min_time_ms)
