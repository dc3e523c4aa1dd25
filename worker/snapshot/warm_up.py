"""Loads or compiles the kernels and opens the encoder at startup, so that no event waits for them."""

from dataclasses import replace

import numpy as np

from warmstart.ranking.core.batches import Histories
from warmstart.ranking.core.type_summary import TYPE_SUMMARY
from warmstart.ranking.live.window import ActivityWindow
from warmstart.ranking.policy.attribute_index import AttributeIndex, warm_up_column_kernels
from warmstart.ranking.policy.filtering import FilterEvaluator
from warmstart.ranking.policy.rules import Rules
from warmstart.ranking.ranker import Ranker
from warmstart.ranking.related.behaviour import get_behaviour_signals
from warmstart.ranking.related.item_lists import rank_next_items, rank_related_items
from warmstart.schemas.events import Item, ItemChange
from warmstart.store.history import history
from warmstart.worker.snapshot.snapshot import Snapshot


def warm_up_ratings(snapshot: Snapshot) -> None:
    """Run every kernel that users' lists need, whether stored or requested through the API."""
    pipeline = snapshot.pipeline
    empty_history = _build_empty_history(snapshot)
    lists = pipeline.rank_for_users(empty_history, list(snapshot.stored_rules.values()))
    snapshot.encode_lists(lists, 0)
    snapshot.compute_digests(lists)
    pipeline.rank_for_user(empty_history, Rules(size=1, new_share=1), 1)
    pipeline.rerank(empty_history, np.flatnonzero(snapshot.catalogue.listed)[-1:].astype(np.int32), Rules(size=1))
    warm_up_column_kernels()


def warm_up_items(snapshot: Snapshot) -> None:
    """Run the kernels for streamed items on a temporary snapshot that has one dummy item.

    The dummy item's id is empty, so it cannot collide with a real one.
    """
    catalogue = snapshot.catalogue
    item = Item("", catalogue.model.description.default_domain, title="Warm up")
    ranker = Ranker(
        catalogue.with_changes([ItemChange("", item, arrived_at_ms=catalogue.now)], catalogue.now),
        None,
        snapshot.ranker,
    )
    rank_related_items(ranker, [0, catalogue.size], snapshot.settings.list_size)
    rank_next_items(ranker, [catalogue.size], snapshot.settings.list_size)
    filtering = FilterEvaluator(AttributeIndex(ranker.catalogue, snapshot.filtering.index))
    warm_up_ratings(replace(snapshot, ranker=ranker, filtering=filtering))
    ranker.explain(_build_empty_history(snapshot), [catalogue.size])
    _warm_up_signals(ranker)


def _warm_up_signals(ranker: Ranker) -> None:
    """Build live signals from one dummy user who has two interactions with the last item."""
    item_ids = ranker.catalogue.ids
    learned_until = ranker.catalogue.model.description.learned_until
    rows = np.full(2, item_ids.size - 1, np.int32)
    window = ActivityWindow(learned_until)
    ratings = np.full(2, np.nan, np.float32)
    times = np.full(2, learned_until + 1)
    histories = Histories.from_single_interactions(np.array([0, 2]), rows, ratings, times, np.ones(2, bool))
    if ranker.catalogue.type_names:
        histories = histories._replace(types=np.ones(2, TYPE_SUMMARY))
    window.put_histories(np.zeros(1, np.uint64), histories, item_ids.hashes[rows])
    ranker = ranker.with_activity(recent_histories := window.get_histories(item_ids))
    ranker.compute_affinities(recent_histories, rows)
    get_behaviour_signals(ranker).compute_fingerprints(item_ids.size)


def _build_empty_history(snapshot: Snapshot) -> Histories:
    return snapshot.build_histories(history.merge_histories([history.EMPTY_HISTORY]))
