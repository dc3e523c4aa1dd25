import random

import numpy as np
import pytest

from warmstart.ranking.core.batches import Histories
from warmstart.ranking.core.ids import IdTable
from warmstart.ranking.live import retention
from warmstart.ranking.live.window import ActivityWindow

ITEMS = IdTable.from_ids([f"i{n}" for n in range(40)])
LEARNED_UNTIL = 20


def make_histories(user_entries, known_count):
    """Return histories and item hashes from lists of (time, row). Rows from `known_count` on are unknown items."""
    times, rows = (
        np.array([entry for entries_of_user in user_entries for entry in entries_of_user], np.int64).reshape(-1, 2).T
    )
    indptr = np.cumsum([0, *map(len, user_entries)])
    ratings = (rows % 5).astype(np.float32)
    histories = Histories.from_single_interactions(
        indptr, np.where(rows < known_count, rows, -1).astype(np.int32), ratings, times, rows < 0
    )
    return histories._replace(first_times=times - rows % 3), ITEMS.hashes[rows]


def to_entry_lists(histories):
    columns = np.column_stack(
        [histories.rows, histories.ratings, histories.times, histories.first_times <= LEARNED_UNTIL]
    ).tolist()
    return [
        columns[start:end] for start, end in zip(histories.indptr, histories.indptr[1:], strict=False) if start < end
    ]


def load_window(user_entries, known_count):
    window = ActivityWindow(LEARNED_UNTIL)
    for user, entries_of_user in user_entries.items():
        window.put_histories(
            np.array([user], np.uint64), *make_histories([entries_of_user], known_count), is_update=False
        )
    return window


@pytest.mark.parametrize("max_time", [30, 60, 10_000])  # fewer distinct times give more ties
def test_window_matches_full_selection_or_reports_inexact(monkeypatch, max_time):
    for name, value in {"MAX_ENTRIES": 80, "MAX_ENTRIES_PER_USER": 8, "CONTEXT_ENTRIES": 2}.items():
        monkeypatch.setattr(retention, name, value)
    rng = random.Random(max_time)
    user_entries = {}
    window = ActivityWindow(LEARNED_UNTIL)
    reload_count = 0
    for step in range(400):
        known_count = step // 10
        max_length = 12 if step % 200 < 140 else 1
        changed = {
            user: sorted((rng.randrange(max_time), row) for row in rng.sample(range(40), rng.randint(0, max_length)))
            for user in rng.sample(range(40), rng.randint(1, 3))
        }
        user_entries |= changed
        window.put_histories(np.array(list(changed), np.uint64), *make_histories(changed.values(), known_count))
        if not window.is_exact():
            window = load_window(user_entries, known_count)
            reload_count += 1
        all_histories, _ = make_histories([user_entries[user] for user in sorted(user_entries)], known_count)
        ids = IdTable.from_ids([f"i{n}" for n in range(known_count)])
        assert to_entry_lists(window.get_histories(ids)) == to_entry_lists(
            retention.select_recent_entries(all_histories, LEARNED_UNTIL)
        )
    assert 0 < reload_count < 100
