"""Splits of events into training data, users' histories at ranking time, and test data."""

from typing import NamedTuple

import numpy as np

from warmstart.offline.data.events import Events
from warmstart.offline.data.interactions import select_rows
from warmstart.offline.data.splits import get_per_user_test_mask, has_event_order

MAX_QUERIES = 2000  # per task and domain
_NEWCOMER_SHARE = 0.2
_LATER_SHARE = 0.4
_UNSEEN_SHARE = 0.1


class EventSplit(NamedTuple):
    """Boolean masks by event."""

    is_training: np.ndarray
    in_history: np.ndarray  # in the users' histories when they are ranked
    test_masks: dict[str, np.ndarray]  # by task name


def split_at_time(events: Events, split_time: int, domain: np.ndarray, rng: np.random.Generator) -> EventSplit:
    """Split `events` so that training ends before `split_time`. Undated events count as earlier."""
    is_before = events.times < split_time
    event_domains = domain[events.items]
    has_visited_domain = np.zeros((int(events.users.max(initial=-1)) + 1, int(domain.max()) + 1), bool)
    has_visited_domain[events.users[is_before], event_domains[is_before]] = True
    is_returning = np.isin(events.users, events.users[is_before])
    in_visited_domain = has_visited_domain[events.users, event_domains]
    # If each user has one basket, a random fifth would test on predicting part of a basket from the rest of it.
    is_latest = ~is_returning & (get_per_user_test_mask(events, rng) if has_event_order(events) else False)
    test_masks = {
        "later_ratings": ~is_before & in_visited_domain,
        "new_to_domain": is_returning & ~in_visited_domain,
        "unseen_users": is_latest,
    }
    return EventSplit(is_before, is_before | (~is_returning & ~is_latest), test_masks)


def split_by_user(
    events: Events, is_usable: np.ndarray, is_like: np.ndarray, domain: np.ndarray, rng: np.random.Generator
) -> EventSplit:
    """Hold out one domain for some users, and the latest `is_usable` events for others.

    Used when the timestamps do not allow a global split time.
    """
    event_domains = domain[events.items]
    users = events.users
    likes_domain = np.zeros((int(users.max(initial=-1)) + 1, int(domain.max()) + 1), bool)
    likes_domain[users[is_like & is_usable], event_domains[is_like & is_usable]] = True
    max_users = MAX_QUERIES * likes_domain.shape[1]
    newcomers = sample_sorted(np.flatnonzero(likes_domain.sum(axis=1) > 1), _NEWCOMER_SHARE, max_users, rng)
    target_domain = np.full(len(likes_domain), -1)
    target_domain[newcomers] = (likes_domain[newcomers] * (1 + rng.random(likes_domain[newcomers].shape))).argmax(
        axis=1
    )
    in_target_domain = is_usable & (target_domain[users] == event_domains)

    is_latest = mask_latest_fifth(events, is_usable, rng)
    other_users = np.setdiff1d(users[is_latest], newcomers)
    unseen_users = sample_sorted(other_users, _UNSEEN_SHARE, max_users, rng)
    returning_users = sample_sorted(np.setdiff1d(other_users, unseen_users), _LATER_SHARE, max_users, rng)
    is_unseen = np.isin(users, unseen_users)
    is_later = is_latest & np.isin(users, returning_users)
    in_history = is_usable & ~in_target_domain & ~is_later & ~(is_latest & is_unseen)
    test_masks = {"later_ratings": is_later, "new_to_domain": in_target_domain, "unseen_users": is_latest & is_unseen}
    return EventSplit(in_history & ~is_unseen, in_history, test_masks)


def mask_latest_fifth(events: Events, mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return, by event, whether it is in the latest fifth of its user's events within `mask`."""
    is_latest = np.zeros(len(mask), bool)
    if mask.any():
        is_latest[mask] = get_per_user_test_mask(select_rows(events, mask), rng)
    return is_latest


def sample_sorted(values: np.ndarray, share: float, max_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return a sorted random sample of `share` of `values`, with at most `max_count` elements."""
    return np.sort(rng.permutation(values)[: min(round(share * len(values)), max_count)])
