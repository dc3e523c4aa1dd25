import json
import random
from collections import Counter

import pytest

from tests.support.input_files import read_inputs
from tests.support.reference_identities import ITEM_IDS, compute_expected_accounts, generate_ordered_events


@pytest.mark.parametrize("seed", range(12))
def test_file_merges_and_erasures_match_reference_model(tmp_path, seed):
    rng = random.Random(seed)
    events = [*generate_ordered_events(rng, 40, 1_700_000_000_000)]
    lines = "\n".join(map(json.dumps, rng.sample(events, len(events))))
    dataset = read_inputs(tmp_path, items="\n".join(["id", *ITEM_IDS]), ratings={"ratings.jsonl": lines})
    items_by_user = {}
    for user, item, interaction_count in zip(
        dataset.ratings.users, dataset.ratings.items, dataset.ratings.interaction_counts, strict=True
    ):
        items_by_user.setdefault(user, []).append((dataset.items[item].item_id, interaction_count))
    expected = [
        tuple(identity.items.items()) for identity in compute_expected_accounts(events).values() if identity.items
    ]
    assert Counter(map(tuple, items_by_user.values())) == Counter(expected)


def test_merge_rows_with_placeholder_ids_are_skipped(tmp_path):
    views = [{"user_id": f"u{n}", "item_id": "b1"} for n in range(500)]
    merges = [
        {"op": "merge", "user_id": "Undefined", "from": "u0"},
        {"op": "merge", "user_id": "Undefined", "from": "u1"},
        {"op": "merge", "user_id": "u2", "from": "u3"},
    ]
    lines = "\n".join(map(json.dumps, views + merges))
    dataset = read_inputs(tmp_path, items="id\nb1", ratings={"ratings.jsonl": lines})
    assert len(set(dataset.ratings.users)) == 499
    assert "user_id is a placeholder id" in " ".join(dataset.notes)
