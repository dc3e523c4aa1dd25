"""Batch resolution of visitor-to-account merges, by the rules that the worker applies per link."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import polars as pl

from warmstart.schemas.events import LINK_OPS
from warmstart.store.history.identity import (
    EMPTY_IDENTITY,
    Identity,
    follow_account_links,
    list_erased_accounts,
    merge_identities,
)


def resolve_merged_users(events: pl.DataFrame) -> pl.DataFrame:
    """Return the views, ratings and removals, with each visitor's `user_id` replaced by its account's.

    An erasure also covers the linked ids: their events and links up to its time are dropped.
    """
    time = pl.col("timestamp").fill_null(0)
    op = pl.col("op")
    user = pl.col("user_id")
    links = events.filter(op.is_in(LINK_OPS), pl.col("from") != user).select("from", op, user, time)
    events = events.filter(op.is_null() | ~op.is_in(["profile", *LINK_OPS]))
    if links.is_empty():
        return events
    identities = _build_identities(links.iter_rows())
    cutoffs_ms = _propagate_erasures(events.filter(op == "forget").select(user, time + 1).rows(), identities)
    if cutoffs_ms:
        events = events.filter(time >= user.replace_strict(cutoffs_ms, default=0, return_dtype=pl.Int64))
    active_links = {
        visitor_id: link
        for visitor_id, identity in identities.items()
        if (link := identity.get_active_link(cutoffs_ms.get(visitor_id, 0)))
    }
    owners = {visitor_id: follow_account_links(visitor_id, active_links.get) for visitor_id in active_links}
    return events.with_columns(user.replace(owners)) if owners else events


def _build_identities(links: Iterable[tuple[str, str, str, int]]) -> dict[str, Identity]:
    """Return each visitor's identity, given rows of (visitor id, op, account id, time)."""
    parts = defaultdict(list)
    for visitor_id, op, account_id, time_ms in links:
        link = {account_id: time_ms}
        parts[visitor_id].append(Identity(accounts=link) if op == "merge" else Identity(unmerges=link))
    return {
        visitor_id: merge_identities(first, *others) if others else first
        for visitor_id, (first, *others) in parts.items()
    }


def _propagate_erasures(erasures: Iterable[tuple[str, int]], identities: Mapping[str, Identity]) -> dict[str, int]:
    """Return, for each id, the latest cutoff that reaches it from the (user id, cutoff) pairs in `erasures`."""
    visitors_by_account = defaultdict(list)
    for visitor_id, identity in identities.items():
        for account_id in identity.accounts:
            visitors_by_account[account_id].append(visitor_id)
    cutoffs_ms: dict[str, int] = {}
    for user_id, cutoff_ms in erasures:
        pending_ids = list_erased_accounts(
            user_id, cutoff_ms, lambda linked_id: identities.get(linked_id, EMPTY_IDENTITY)
        )
        reached_ids = set(pending_ids)
        while pending_ids:
            account_id = pending_ids.pop()
            cutoffs_ms[account_id] = max(cutoffs_ms.get(account_id, 0), cutoff_ms)
            for visitor_id in visitors_by_account.get(account_id, ()):
                if visitor_id not in reached_ids and identities[visitor_id].shares_erasure(account_id, cutoff_ms):
                    reached_ids.add(visitor_id)
                    pending_ids.append(visitor_id)
    return cutoffs_ms
