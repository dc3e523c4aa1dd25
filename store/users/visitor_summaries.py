"""Brings accounts' `VisitorSummary` up to date, reading only the visitors that have changed.

Visitors are read after their account, and a worker that changes one writes the account afterwards. So the
account's compare-and-set rejects a summary that misses a change.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from warmstart.common.packed_strings import PackedStrings
from warmstart.schemas import limits
from warmstart.store.history import history
from warmstart.store.history.entries import HEADER
from warmstart.store.history.history import MergedHistories
from warmstart.store.history.identity import (
    ChangeKind,
    Identity,
    Visitor,
    VisitorChange,
    VisitorSummary,
    select_latest_profile,
)
from warmstart.store.redis.client import RedisClient
from warmstart.store.users import user_store
from warmstart.store.users.link_graph import IdentityRecord, LinkGraph


class BatchTooLargeError(Exception):
    """The visitors' histories of these accounts exceed the memory limit. Retry with fewer accounts."""


def update_summaries(
    client: RedisClient, accounts: Sequence[IdentityRecord], changes: Mapping[str, list[VisitorChange]], limit: int
) -> dict[str, VisitorSummary]:
    """Return the summary of each of the unmerged `accounts` by id, with `changes` (by account id) applied.

    Raises BatchTooLargeError.
    """
    summaries = {}
    changes_to_read = {}
    for account in accounts:
        account_changes = changes.get(account.user_id, [])
        summary = account.identity.visitor_summary
        if not _is_reusable(account, account_changes, limit) or not summary:
            summary = _create_empty_summary(account.erasure_cutoff_ms, limit)
            account_changes = [VisitorChange(ChangeKind.JOINED, account.user_id)]
        summaries[account.user_id] = summary
        if account_changes:
            changes_to_read[account.user_id] = account_changes
    if changes_to_read and (visitors := read_changed_visitors(LinkGraph(client, accounts), changes_to_read)):
        size_bytes = sum(record.size_bytes for records in visitors.values() for record in records)
        if len(accounts) > 1 and size_bytes > user_store.MAX_READ_BYTES:
            raise BatchTooLargeError
        stored_values = [summaries[account_id].history for account_id in visitors]
        values = _merge_visitor_histories(client, stored_values, list(visitors.values()), limit)
        for (account_id, records), value in zip(visitors.items(), values, strict=True):
            summaries[account_id] = _extend_summary(summaries[account_id], records, value)
    return summaries


def read_changed_visitors(
    graph: LinkGraph, changes: Mapping[str, list[VisitorChange]]
) -> dict[str, list[IdentityRecord]]:
    """Return, by account id, the records of the visitors that `changes` name and that count for that account."""
    graph.load_paths(change.visitor_id for account_changes in changes.values() for change in account_changes)
    owner_ids = {}
    max_depths = {}
    for account_id, account_changes in changes.items():
        for kind, visitor_id, _ in account_changes:
            if account_id in (path := graph.get_path(visitor_id)):
                owner_ids[visitor_id] = account_id
                if kind == ChangeKind.JOINED:
                    max_depths[visitor_id] = limits.MAX_MERGE_DEPTH - path.index(account_id)
    for level in graph.iter_visitor_levels(max_depths):
        owner_ids |= {visitor_id: owner_ids[origin_id] for visitor_id, origin_id in level.items()}
    visitors = defaultdict(list)
    for visitor_id, account_id in owner_ids.items():
        if visitor_id != account_id:
            visitors[account_id].append(graph.records[visitor_id])
    return visitors


def convert_to_visitors(records: Sequence[IdentityRecord]) -> list[Visitor]:
    return [Visitor(link, record.user_id, record.erasure_cutoff_ms) for record in records if (link := record.link)]


def merge_values(values: list[bytes], other_values: list[tuple[int, bytes]], limit: int) -> MergedHistories:
    """Merge each (index, history) of `other_values` into the history at that index of `values`."""
    events = history.decode_events(PackedStrings.from_list([value for _, value in other_values]))
    user_indices = np.array([user_index for user_index, _ in other_values], np.int64)
    return history.merge_histories(values, events._replace(user_indices=user_indices[events.user_indices]), limit)


def _is_reusable(account: IdentityRecord, changes: Sequence[VisitorChange], limit: int) -> bool:
    summary = account.identity.visitor_summary
    return (
        summary is not None
        and (summary.history_size, summary.erasure_cutoff_ms) == (limit, account.erasure_cutoff_ms)
        and all(change.kind != ChangeKind.REDUCED for change in changes)
    )


def _create_empty_summary(erasure_cutoff_ms: int, limit: int) -> VisitorSummary:
    header = np.zeros(1, HEADER)
    header["erasure_cutoff_ms"] = erasure_cutoff_ms
    return VisitorSummary(header.tobytes(), limit, erasure_cutoff_ms)


def _extend_summary(summary: VisitorSummary, records: Sequence[IdentityRecord], value: bytes) -> VisitorSummary:
    """Return `summary` with the history `value`, and with the profiles and links of the visitors `records`."""
    identities = [Identity(summary.profile, summary.profile_time_ms), *(record.identity for record in records)]
    latest = select_latest_profile(identities).apply_erasure(summary.erasure_cutoff_ms)
    visitors = {visitor.user_id: visitor for visitor in (*summary.recent_visitors, *convert_to_visitors(records))}
    return VisitorSummary(
        history=value,
        history_size=summary.history_size,
        erasure_cutoff_ms=summary.erasure_cutoff_ms,
        profile=latest.profile,
        profile_time_ms=latest.profile_time_ms,
        recent_visitors=tuple(sorted(visitors.values())[-limits.MAX_RECENT_VISITORS :]),
    )


def _merge_visitor_histories(
    client: RedisClient, values: list[bytes], visitors: list[list[IdentityRecord]], limit: int
) -> list[bytes]:
    """Merge each list of `visitors` into its element of `values`. Large histories are read in chunks."""
    records = [(index, record) for index, account_visitors in enumerate(visitors) for record in account_visitors]
    complete_values = [(index, record.value) for index, record in records if record.is_complete]
    values = merge_values(values, complete_values, limit).encode_without_sections()
    truncated = [(index, record.user_id) for index, record in records if not record.is_complete]
    for chunk in user_store.iter_history_chunks(client, [user_id for _, user_id in truncated]) if truncated else ():
        chunk_values = [(truncated[n][0], value) for n, value in zip(chunk.indices, chunk.stored_values, strict=True)]
        values = merge_values(values, chunk_values, limit).encode_without_sections()
    return values
