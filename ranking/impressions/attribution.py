"""Attributes views and ratings to the impressions that preceded them."""

from typing import NamedTuple

import numpy as np

from warmstart.common.kernels import kernel
from warmstart.ranking.model.catalogue import Catalogue
from warmstart.schemas.impressions import Impressions
from warmstart.schemas.times import DAY_MS

ATTRIBUTION_WINDOW_MS = DAY_MS


class Responses(NamedTuple):
    """Views and ratings, in any order."""

    users: np.ndarray  # int64 indices in the batch
    items: np.ndarray  # uint64 hashes of ids
    times: np.ndarray  # int64
    ratings: np.ndarray  # float32; NaN for a view


def attribute_responses(impressions: Impressions, responses: Responses) -> np.ndarray:
    """Return float32 by slot: the highest rating attributed to it, inf for a view, or -inf for no response.

    A response belongs to the user's latest impression of its item in the preceding ATTRIBUTION_WINDOW_MS.
    """
    return _attribute_responses(
        impressions.indptr, impressions.times, impressions.slot_indptr, impressions.item_hashes, *responses
    )


def get_conversion_mask(impressions: Impressions, responses: Responses, catalogue: Catalogue) -> np.ndarray:
    """Return bool by slot: whether it led to a view or a positive rating."""
    best_responses = attribute_responses(impressions, responses)
    is_converted = best_responses == np.inf
    rated_slots = np.flatnonzero(np.isfinite(best_responses))
    is_converted[rated_slots] = best_responses[rated_slots] >= get_positive_thresholds(
        catalogue, catalogue.ids.find_hashes(impressions.item_hashes[rated_slots])
    )
    return is_converted


def get_positive_thresholds(catalogue: Catalogue, rows: np.ndarray) -> np.ndarray:
    """Return the lowest positive rating for each of `rows` as float32; row -1 gets the default scale's."""
    description = catalogue.model.description
    scales = [*map(description.get_scale, catalogue.domains), description.default_scale]
    return np.array([scale.positive for scale in scales], np.float32)[np.append(catalogue.domain, -1)[rows]]


@kernel()
def _attribute_responses(
    indptr: np.ndarray,
    impression_times: np.ndarray,
    slot_indptr: np.ndarray,
    slot_items: np.ndarray,
    users: np.ndarray,
    items: np.ndarray,
    times: np.ndarray,
    ratings: np.ndarray,
) -> np.ndarray:
    best_responses = np.full(len(slot_items), -np.inf, np.float32)
    for response in range(len(users)):
        start = indptr[users[response]]
        user_end = indptr[users[response] + 1]
        if start == user_end or times[response] < impression_times[user_end - 1]:
            continue
        while impression_times[start] > times[response]:
            start += 1
        end = start
        while end < user_end and impression_times[end] >= times[response] - ATTRIBUTION_WINDOW_MS:
            end += 1
        for slot in range(slot_indptr[start], slot_indptr[end]):
            if slot_items[np.uint64(slot)] == items[response]:
                best_responses[slot] = (
                    np.inf if np.isnan(ratings[response]) else max(best_responses[slot], ratings[response])
                )
                break
    return best_responses
