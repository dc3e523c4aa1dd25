"""Reduces impressions to exposures: one observation per user and item, however often the item was shown.

Exposures are stored as `Histories`, oldest first, so that they share the window of recent entries. An
entry's time is that of the item's latest impression, and its `ratings` value is a packed `Exposure`.
"""

from typing import NamedTuple

import numpy as np

from warmstart.common.kernels import kernel
from warmstart.ranking.core.batches import Histories
from warmstart.ranking.impressions.attribution import Responses, attribute_responses, get_positive_thresholds
from warmstart.ranking.model.catalogue import Catalogue
from warmstart.schemas import limits
from warmstart.schemas.impressions import Impressions

# A packed exposure is (grade, list group, position) in 24 bits, which a float32 holds exactly.
POSITION_COUNT = 128
LIST_GROUP_COUNT = 256
_GRADE_COUNT = 512
_HASH_TABLE_SIZE = 1 << (2 * (limits.MAX_IMPRESSION_LOG_SLOTS + limits.MAX_IMPRESSION_ITEMS)).bit_length()
_AGGREGATION_DIVISOR = 4  # an exposure aggregates the impressions of a quarter of the impression TTL


class Exposure(NamedTuple):
    """Unpacked exposures, by entry. Each describes the impression with the best response, or the top position."""

    positions: np.ndarray  # from 0
    list_groups: np.ndarray  # the low bits of the hash of the list's name
    is_converted: np.ndarray

    @staticmethod
    def unpack(exposures: Histories, catalogue: Catalogue) -> "Exposure":
        packed = exposures.ratings.astype(np.int32)
        min_positive_grades = np.searchsorted(
            _get_grade_thresholds(catalogue), get_positive_thresholds(catalogue, np.arange(catalogue.size)), "right"
        )
        grades = packed // (POSITION_COUNT * LIST_GROUP_COUNT)
        return Exposure(
            packed % POSITION_COUNT,
            packed // POSITION_COUNT % LIST_GROUP_COUNT,
            grades >= min_positive_grades[exposures.rows],
        )


def get_exposure_ttl_ms(impression_ttl_ms: int) -> int:
    """Return how long an exposure counts: until the oldest impression that it may aggregate expires."""
    return impression_ttl_ms - impression_ttl_ms // _AGGREGATION_DIVISOR


def build_exposures(
    impressions: Impressions, responses: Responses, catalogue: Catalogue, impression_ttl_ms: int
) -> tuple[Histories, np.ndarray]:
    """Return the users' exposures and their item hashes.

    Only the rows depend on `catalogue`, so the hashes let exposures outlive catalogue changes.
    """
    best_responses = attribute_responses(impressions, responses)
    grades = np.zeros(len(best_responses), np.int64)
    responded_slots = np.flatnonzero(best_responses > -np.inf)
    grades[responded_slots] = np.searchsorted(
        _get_grade_thresholds(catalogue), best_responses[responded_slots], "right"
    )
    indptr, items, times, packed = _aggregate_impressions(
        impressions.indptr,
        impressions.times,
        impressions.list_hashes,
        impressions.slot_indptr,
        impressions.item_hashes,
        grades,
        impression_ttl_ms // _AGGREGATION_DIVISOR,
    )
    rows = catalogue.ids.find_hashes(items)
    return Histories.from_single_interactions(indptr, rows, packed, times, np.zeros(len(rows), bool)), items


def _get_grade_thresholds(catalogue: Catalogue) -> np.ndarray:
    """Return the distinct `positive` ratings of all domains. A response's grade is how many it reaches."""
    description = catalogue.model.description
    scales = [description.default_scale, *description.scales.values()]
    return np.unique(np.array([scale.positive for scale in scales], np.float32))[: _GRADE_COUNT - 1]


@kernel()
def _aggregate_impressions(
    indptr: np.ndarray,
    impression_times: np.ndarray,
    list_hashes: np.ndarray,
    slot_indptr: np.ndarray,
    slot_items: np.ndarray,
    grades: np.ndarray,
    span_ms: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the exposures as (indptr, item hashes, times, packed values), oldest first.

    The outputs are filled backwards, because impressions are ordered newest first.
    """
    items = np.empty(len(slot_items), np.uint64)
    times = np.empty(len(slot_items), np.int64)
    packed = np.empty(len(slot_items), np.int32)
    starts = np.empty(len(indptr), np.int64)
    table = np.full(_HASH_TABLE_SIZE, len(slot_items), np.int64)
    cursor = len(slot_items)
    starts[-1] = cursor
    for user in range(len(indptr) - 2, -1, -1):
        for impression in range(indptr[user], indptr[user + 1]):
            for slot in range(slot_indptr[impression], slot_indptr[impression + 1]):
                bucket = np.int64(slot_items[slot]) & _HASH_TABLE_SIZE - 1
                position = slot - slot_indptr[impression]
                while table[bucket] < starts[user + 1] and items[table[bucket]] != slot_items[slot]:
                    bucket = bucket + 1 & _HASH_TABLE_SIZE - 1
                packed_exposure = (
                    grades[slot] * LIST_GROUP_COUNT + (np.int64(list_hashes[impression]) & LIST_GROUP_COUNT - 1)
                ) * POSITION_COUNT + position
                entry = table[bucket]
                if entry >= starts[user + 1]:  # a later user's entry, so the bucket is free
                    cursor -= 1
                    table[bucket] = cursor
                    items[cursor] = slot_items[slot]
                    times[cursor] = impression_times[impression]
                    packed[cursor] = packed_exposure
                elif impression_times[impression] >= times[entry] - span_ms:
                    grade = packed[entry] // (POSITION_COUNT * LIST_GROUP_COUNT)
                    if grades[slot] > grade or (grades[slot] == grade and position < packed[entry] % POSITION_COUNT):
                        packed[entry] = packed_exposure
        starts[user] = cursor
    return starts - cursor, items[cursor:], times[cursor:], packed[cursor:].astype(np.float32)
