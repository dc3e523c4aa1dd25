import numpy as np
import pytest

from warmstart.ranking.core.batches import Histories
from warmstart.ranking.model.feedback import LIKE
from warmstart.ranking.model.parts import HistoryRules
from warmstart.ranking.users.history_weights import LONG_TERM, PRIOR_TERM, compute_history_weights
from warmstart.schemas.times import DAY_MS

NOW_MS = 1_800_000_000_000


def compute_weights(times, rules):
    """Return (terms, entries) for one user with a view at each of `times`."""
    count = len(times)
    rows = np.arange(count, dtype=np.int32)
    histories = Histories.from_single_interactions(
        np.array([0, count]), rows, np.full(count, np.nan, np.float32), np.array(times), np.ones(count, bool)
    )
    feedback = np.full(count, LIKE, np.int8)
    return compute_history_weights(histories, feedback, np.zeros(count, np.int16), 1, rules, 720).weights


def test_entries_decay_with_the_days_before_the_newest():
    times = [NOW_MS - days * DAY_MS for days in (1900, 1100, 1000)]
    weights = compute_weights(times, HistoryRules(recency_decay=0, daily_decay=0.01))[LONG_TERM]
    assert weights / weights[-1] == pytest.approx([0.1, 0.5, 1])


def test_undated_entry_has_the_age_of_the_oldest_dated_one():
    times = [0, NOW_MS // 1000, NOW_MS - 100 * DAY_MS, NOW_MS]
    weights = compute_weights(times, HistoryRules(recency_decay=0, daily_decay=0.01))[LONG_TERM]
    assert weights / weights[-1] == pytest.approx([0.5, 0.5, 0.5, 1])


@pytest.mark.parametrize(("entry_count", "expected"), [(1, 1), (4, 0.5), (30, 0)])
def test_prior_counts_less_as_a_history_grows(entry_count, expected):
    assert compute_weights([NOW_MS] * entry_count, HistoryRules())[PRIOR_TERM].sum() == pytest.approx(expected)
