"""Tests that stored lists depend only on the set of events, against a reference model, on a real Redis."""

import random
import uuid

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.in_process_worker import (
    START_TIME_MS,
    InProcessWorker,
    assert_lists_match_fresh_ranking,
    run_until_idle,
)
from tests.support.models import make_ranker
from warmstart.schemas.events import Item, ItemChange
from warmstart.schemas.settings import Settings
from warmstart.store.redis.client import RedisClient
from warmstart.store.users import identity_store

USER_IDS = ["ana", "bo", "cy"]
ITEM_IDS = ["b1", "b2", "f130", "l60", "n1", "n2"]
rating_events = st.fixed_dictionaries(
    {"user_id": st.sampled_from(USER_IDS), "item_id": st.sampled_from(ITEM_IDS)},
    optional={"rating": st.sampled_from([1, 4, 5]), "op": st.sampled_from([None, None, "delete", "delete", "forget"])},
)
item_events = st.fixed_dictionaries(
    {
        "item_id": st.sampled_from(ITEM_IDS),
        "domain": st.sampled_from(["books", "films"]),
        "title": st.sampled_from(["Comets for the Curious", "Notes on Sourdough"]),
        "op": st.sampled_from([None, None, "delete"]),
    }
)


def compute_expected_state(stream):
    """Return each user's history (None if they have no event left), and the catalogue changes."""
    histories = dict.fromkeys(USER_IDS)
    changes = {}
    for offset, event in enumerate(stream):
        item = event["item_id"]
        op = event.get("op")
        if "user_id" not in event:
            first_arrival = changes[item].arrived_at_ms if item in changes else None
            arrived = first_arrival or (None if op or not item.startswith("n") else START_TIME_MS + offset)
            record = None if op else Item(item, event["domain"], event["title"])
            changes[item] = ItemChange(item, record, bool(op), arrived_at_ms=arrived)
        elif op == "forget":
            histories[event["user_id"]] = None
        else:
            history = histories[event["user_id"]] = histories[event["user_id"]] or {}
            previous_rating = history.pop(item, None)
            if not op:
                history[item] = event.get("rating", previous_rating)
    return histories, list(changes.values())


@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(stream=st.lists(rating_events | item_events, min_size=4, max_size=20), seed=st.integers(0, 1000))
def test_lists_depend_only_on_the_set_of_events(redis_url, model_directory, model, changelog, stream, seed):
    config = Settings(redis=redis_url, prefix=f"test-{uuid.uuid4().hex}", model=str(model_directory))
    rng = random.Random(seed)
    client = RedisClient(config)
    workers = [InProcessWorker(config, model, changelog) for _ in range(2)]
    pending_events = list(enumerate(stream))
    pending_events += rng.sample(pending_events, len(pending_events) // 2)
    rng.shuffle(pending_events)
    while pending_events:
        batch_size = rng.randint(1, 4)
        rng.choice(workers).apply_events(pending_events[:batch_size])
        del pending_events[:batch_size]
        leading_worker = rng.choice(workers)  # it may complete scans before the other worker sees the change
        for _ in range(rng.choice([0, 1, 5, 60])):
            leading_worker.run_step(rng)
    run_until_idle(workers, rng)

    histories, changes = compute_expected_state(stream)
    for user, history in histories.items():
        assert identity_store.read_combined_history(client, user).decode_item_ids() == list(history or {})
    assert_lists_match_fresh_ranking(workers[0], make_ranker(model, changes), USER_IDS)
