"""Converts stored impressions and events to the inputs of ranking and to metric labels."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from warmstart.common.packed_strings import PackedStrings
from warmstart.ranking.core.batches import Histories
from warmstart.ranking.impressions.attribution import Responses
from warmstart.ranking.impressions.fatigue import with_fatigue
from warmstart.ranking.policy.rules import Rules
from warmstart.ranking.ranker import Ranker
from warmstart.schemas.decoding import DELETE
from warmstart.schemas.impressions import Impressions, Placement
from warmstart.store.history import history
from warmstart.store.history.event_batch import EventBatch
from warmstart.store.history.history import MergedHistories
from warmstart.worker.metrics import UNKNOWN_LABEL, UNNAMED_LABEL


def extract_responses(events: EventBatch) -> Responses:
    """Return the views and ratings in `events`, without deletions and erasures."""
    responses = Responses(
        events.user_indices, events.item_ids.compute_hashes(), events.times, events.get_rating_values()
    )
    return Responses(*(column[events.kinds < DELETE] for column in responses))


def extract_stored_responses(merged: MergedHistories) -> Responses:
    """Return the views and ratings that the stored histories in `merged` still contain."""
    return extract_responses(history.decode_undeleted_events(merged.values))


def apply_impression_fatigue(
    histories: Histories, user_ids: Sequence[str], impressions: Impressions, ranker: Ranker
) -> Histories:
    """Return `histories` with the fatigue that `impressions` cause. `ranker` must have impression signals."""
    assert ranker.impressions
    user_hashes = PackedStrings.from_list([user_id.encode() for user_id in user_ids]).compute_hashes()
    return with_fatigue(histories, user_hashes, impressions, ranker.catalogue.ids, ranker.impressions.now)


def count_by_metric_label(bodies: Iterable[bytes], lists: Mapping[str, Rules]) -> Counter[Placement]:
    """Count the impressions in `bodies` by list and variant.

    Names that are not in `lists` share one label, which bounds the metric's cardinality.
    """
    counts = Counter[Placement]()
    for encoded_placement, count in Counter(map(Placement.get_body_prefix, bodies)).items():
        name, variant = Placement.from_body(encoded_placement)
        variants = [variant_rules.variant for variant_rules in lists[name].variants] if name in lists else []
        counts[Placement(_get_metric_label(name, name in lists), _get_metric_label(variant, variant in variants))] += (
            count
        )
    return counts


def select_bodies(impressions: Impressions, slot_mask: np.ndarray) -> list[bytes]:
    """Return the bodies of the impressions that have at least one slot set in `slot_mask`."""
    return [
        impressions.bodies.get_bytes(index) for index in np.flatnonzero(impressions.has_any_slot(slot_mask)).tolist()
    ]


def _get_metric_label(name: str, is_configured: bool) -> str:
    return name if is_configured else UNKNOWN_LABEL if name else UNNAMED_LABEL
