"""Combines each account's history with those of the visitors that were merged into it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from warmstart.store.history import history
from warmstart.store.history.history import EMPTY_HISTORY, NO_LIMIT, MergedHistories
from warmstart.store.history.identity import (
    ChangeKind,
    HistoryUpdate,
    Identity,
    Visitor,
    VisitorChange,
    select_latest_profile,
)
from warmstart.store.redis.client import RedisClient
from warmstart.store.users import link_graph, user_store, visitor_index, visitor_summaries
from warmstart.store.users.link_graph import IdentityRecord, LinkGraph
from warmstart.store.users.visitor_summaries import BatchTooLargeError


class AccountHistories(NamedTuple):
    """A batch of histories, both as stored and combined with those of linked visitors."""

    own: MergedHistories  # each id's own history, to be stored
    # To be ranked: an account's includes its visitors' events and profiles, and a visitor's is empty.
    combined: MergedHistories
    # Each with its account's index in the batch. Only the most recent ones, except after `with_all_visitors`.
    visitors: Sequence[tuple[int, Visitor]] = ()


def iter_account_histories(
    client: RedisClient, user_ids: Sequence[str], limit: int = NO_LIMIT
) -> Iterator[tuple[list[str], AccountHistories]]:
    """Yield (ids, histories) for `user_ids`, in chunks of bounded size."""
    for chunk in user_store.iter_history_chunks(client, user_ids) if user_ids else ():
        chunk_ids = [user_ids[user_index] for user_index in chunk.indices]
        try:
            histories = merge_linked_histories(
                client, chunk_ids, history.merge_histories(chunk.stored_values, limit=limit), limit
            )
        except BatchTooLargeError:
            yield from iter_account_histories(client, chunk_ids[: len(chunk_ids) // 2], limit)
            yield from iter_account_histories(client, chunk_ids[len(chunk_ids) // 2 :], limit)
        else:
            yield chunk_ids, histories


def read_combined_history(client: RedisClient, user_id: str, limit: int = NO_LIMIT) -> MergedHistories:
    """Return the history of the account that `user_id` belongs to, including all of its visitors."""
    return read_account_histories(client, user_id, limit)[1].combined


def read_account_histories(client: RedisClient, user_id: str, limit: int) -> tuple[str, AccountHistories]:
    """Return the id that owns the lists of `user_id`, and that id's histories."""
    own_histories = history.merge_histories(user_store.read_histories(client, [user_id])[0], limit=limit)
    if (
        0 in own_histories.identities
        and own_histories.identities[0].accounts
        and (account_id := resolve_owner_id(client, user_id)) != user_id
    ):
        user_id = account_id
        own_histories = history.merge_histories(user_store.read_histories(client, [account_id])[0], limit=limit)
    return user_id, merge_linked_histories(client, [user_id], own_histories, limit)


def resolve_owner_id(client: RedisClient, user_id: str) -> str:
    """Return the id that owns the lists of `user_id`, which is `user_id` itself unless it was merged."""
    return link_graph.resolve_owner_ids(client, [user_id])[0]


def with_all_visitors(client: RedisClient, user_ids: Sequence[str], histories: AccountHistories) -> AccountHistories:
    """Return `histories` with every visitor of each account in `visitors`."""
    records = _get_linked_records(user_ids, histories.own)
    account_indices = {user_ids[user_index]: user_index for user_index, _ in histories.visitors}
    changes = {account_id: [VisitorChange(ChangeKind.JOINED, account_id)] for account_id in account_indices}
    visitor_records = visitor_summaries.read_changed_visitors(LinkGraph(client, records.values()), changes)
    visitors = [
        (account_indices[account_id], visitor)
        for account_id, account_records in visitor_records.items()
        for visitor in visitor_summaries.convert_to_visitors(account_records)
    ]
    return histories._replace(visitors=visitors)


def merge_linked_histories(
    client: RedisClient,
    user_ids: Sequence[str],
    own_histories: MergedHistories,
    limit: int,
    updates: Mapping[int, Sequence[HistoryUpdate]] | None = None,
) -> AccountHistories:
    """Combine `own_histories` with the histories of their visitors. Raises BatchTooLargeError.

    A writer passes the `updates`, by user index, that it has merged into `own_histories`.
    """
    records = _get_linked_records(user_ids, own_histories)
    if not records:
        return AccountHistories(own_histories, own_histories)
    updates = updates or {}
    records |= _apply_link_changes(client, {index: records[index] for index in updates if index in records})
    changes = {
        user_ids[user_index]: [update.visitor_change for update in user_updates if update.visitor_change]
        for user_index, user_updates in updates.items()
    }
    accounts = [record for record in records.values() if record.identity.has_visitors and not record.identity.is_merged]
    summaries = visitor_summaries.update_summaries(client, accounts, changes, limit)

    values = own_histories.encode_without_sections()
    own_identities = dict(own_histories.identities)
    combined_identities = dict(own_histories.identities)
    visitor_values = []
    visitors = []
    for user_index, record in records.items():
        summary = summaries.get(record.user_id)
        own_identities[user_index] = replace(record.identity, visitor_summary=summary)
        if record.identity.is_merged:
            values[user_index] = EMPTY_HISTORY
            del combined_identities[user_index]
        elif summary:
            profiles = record.identity, Identity(summary.profile, summary.profile_time_ms)
            combined_identities[user_index] = select_latest_profile(profiles)
            visitor_values.append((user_index, summary.history))
            visitors += [(user_index, visitor) for visitor in summary.recent_visitors]
    combined = visitor_summaries.merge_values(values, visitor_values, limit)
    return AccountHistories(
        own_histories._replace(identities=own_identities), combined._replace(identities=combined_identities), visitors
    )


def _get_linked_records(user_ids: Sequence[str], histories: MergedHistories) -> dict[int, IdentityRecord]:
    cutoffs_ms = histories.headers["erasure_cutoff_ms"]
    return {
        user_index: IdentityRecord(user_ids[user_index], identity, int(cutoffs_ms[user_index]))
        for user_index, identity in histories.identities.items()
        if identity.is_linked
    }


def _apply_link_changes(client: RedisClient, records: Mapping[int, IdentityRecord]) -> dict[int, IdentityRecord]:
    """Move the new visitors of `records` to `visitor_index`, and return the records with `is_merged` decided."""
    if visitors := {
        record.user_id: record.identity.visitors for record in records.values() if record.identity.visitors
    }:
        visitor_index.add_visitors(client, visitors)
    graph = LinkGraph(client, records.values())
    graph.load_paths(record.user_id for record in records.values() if record.identity.has_visitors)
    updated_records = {}
    for user_index, record in records.items():
        identity = record.identity
        # Only an id with visitors can be part of a cycle, and so own its lists despite a link.
        is_merged = graph.get_owner_id(record.user_id) != record.user_id if identity.has_visitors else bool(record.link)
        latest_visitor_ms = max([identity.latest_visitor_ms, *identity.visitors.values()])
        identity = replace(identity, visitors={}, latest_visitor_ms=latest_visitor_ms, is_merged=is_merged)
        updated_records[user_index] = record._replace(identity=identity)
    return updated_records
