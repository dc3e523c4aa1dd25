"""Selection of the history entries from which the live signals are computed."""

import numpy as np

from warmstart.ranking.core.batches import Histories

MAX_ENTRIES_PER_USER = 200  # the latest ones
CONTEXT_ENTRIES = 10  # entries retained before a recent one, because they identify its audience
MAX_ENTRIES = 2_000_000


def compute_retention_times(indptr: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return each entry's retention time: the time of the entry CONTEXT_ENTRIES later, or of the user's newest.

    It is -1 for entries before the user's latest MAX_ENTRIES_PER_USER.
    """
    last_indices = np.repeat(indptr[1:] - 1, np.diff(indptr))
    indices = np.arange(len(times))
    return np.where(
        last_indices - indices < MAX_ENTRIES_PER_USER, times[np.minimum(indices + CONTEXT_ENTRIES, last_indices)], -1
    )


def select_recent_entries(histories: Histories, after_ms: int) -> Histories:
    """Return the entries whose retention time is later than `after_ms`, at most the newest MAX_ENTRIES.

    Entries with equal retention times are kept or dropped together.
    """
    retention_times = compute_retention_times(histories.indptr, histories.times)
    if len(retention_times) > MAX_ENTRIES:
        after_ms = max(after_ms, int(np.partition(retention_times, -MAX_ENTRIES - 1)[-MAX_ENTRIES - 1]))
    return histories.filter_entries(retention_times > after_ms)
