"""Propagates updates between linked ids after a write, until all of them are up to date.

A visitor reports each change to its account, which forwards it to the owner of its lists if it is itself
merged. An erasure propagates down to visitors, and never up: extending it to an account is a decision that
the changelog must record. Updates that are already stored are not skipped, so replaying a batch completes a
propagation interrupted by a crash.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from warmstart.store.history.identity import ChangeKind, HistoryUpdate, Identity, VisitorChange
from warmstart.store.redis.client import RedisClient
from warmstart.store.users.link_graph import IdentityRecord, LinkGraph

AddressedUpdates = Iterator[tuple[str, HistoryUpdate]]  # each with the id to apply it to


class LinkPropagator:
    """Propagates one batch's updates along links, one round of writes at a time."""

    def __init__(self, client: RedisClient) -> None:
        self._client = client
        self._sent_erasures: set[tuple[str, int]] = set()  # (visitor id, cutoff), so that a cycle of links ends

    def compute_next_updates(
        self, written: Sequence[IdentityRecord], updates: Mapping[str, list[HistoryUpdate]]
    ) -> dict[str, list[HistoryUpdate]]:
        """Return the next round's updates by user id, given this round's `updates` and their result `written`."""
        if not written:
            return {}
        addressed_updates = [*self._erase_visitors(written, updates), *self._update_owners(written, updates)]
        for record in written:
            addressed_updates += _notify_accounts(record, updates.get(record.user_id, ()))
        next_updates = defaultdict(list)
        for user_id, update in addressed_updates:
            next_updates[user_id].append(update)
        return dict(next_updates)

    def _erase_visitors(
        self, written: Sequence[IdentityRecord], updates: Mapping[str, list[HistoryUpdate]]
    ) -> AddressedUpdates:
        """Pass each account's erasure to its new visitors, or to all of them if the erasure may be new."""
        accounts = [record for record in written if record.erasure_cutoff_ms and record.user_id in updates]
        graph = LinkGraph(self._client, accounts)
        all_visitor_ids = graph.read_visitor_ids(
            account.user_id for account in accounts if any(update.propagates for update in updates[account.user_id])
        )
        pairs = [
            (account, visitor_id)
            for account in accounts
            for visitor_id in all_visitor_ids.get(account.user_id)
            or [visitor_id for update in updates[account.user_id] for visitor_id in update.identity.visitors]
        ]
        graph.load_records(visitor_id for _, visitor_id in pairs)
        for account, visitor_id in pairs:
            cutoff_ms = account.erasure_cutoff_ms
            is_reached = graph.records[visitor_id].identity.shares_erasure(account.user_id, cutoff_ms)
            if is_reached and (visitor_id, cutoff_ms) not in self._sent_erasures:
                self._sent_erasures.add((visitor_id, cutoff_ms))
                yield visitor_id, HistoryUpdate(erasure_cutoff_ms=cutoff_ms, propagates=True)

    def _update_owners(
        self, written: Sequence[IdentityRecord], updates: Mapping[str, list[HistoryUpdate]]
    ) -> AddressedUpdates:
        """Forward the changes that merged accounts have received, and correct `is_merged` after a cycle has changed."""
        account_ids = [record.user_id for record in written if record.identity.has_visitors and record.link]
        graph = LinkGraph(self._client)
        graph.load_paths(account_ids)
        for account_id in account_ids:
            owner_id = graph.get_owner_id(account_id)
            for user_id in graph.get_path(account_id):
                identity = graph.records[user_id].identity
                is_owner = user_id == owner_id
                # The owner as seen from further down may be only the last id within MAX_MERGE_DEPTH.
                if identity.is_merged == is_owner and (user_id == account_id or not is_owner):
                    yield user_id, HistoryUpdate()
            changes = (update.visitor_change for update in updates.get(account_id, ()))
            for change in changes if owner_id != account_id else ():
                if change and not change.is_forwarded:
                    yield owner_id, HistoryUpdate(visitor_change=change._replace(is_forwarded=True))


def _notify_accounts(visitor: IdentityRecord, updates: Sequence[HistoryUpdate]) -> AddressedUpdates:
    """Report the write of `visitor` to its account, and to each account that it may have left."""
    if not visitor.identity.accounts or (updates and all(update.visitor_change for update in updates)):
        return
    links = sorted(zip(visitor.identity.accounts.values(), visitor.identity.accounts, strict=True))
    former_account_ids = set[str]()
    for update in updates:
        former_account_ids.update(update.identity.unmerges)
        for account_id, time_ms in update.identity.accounts.items():
            joined = Identity(visitors={visitor.user_id: time_ms})
            yield account_id, HistoryUpdate(joined, visitor_change=VisitorChange(ChangeKind.JOINED, visitor.user_id))
            former_account_ids.add(account_id)
            # The merge displaced the one before it, which a replay can still identify by time.
            if index := bisect_left(links, (time_ms, account_id)):
                former_account_ids.add(links[index - 1][1])
    if link := visitor.link:
        former_account_ids.discard(link.account_id)
        yield link.account_id, HistoryUpdate(visitor_change=VisitorChange(ChangeKind.EVENTS, visitor.user_id))
    if visitor.erasure_cutoff_ms and any(update.propagates for update in updates):
        former_account_ids.add(links[-1][1])
    for account_id in sorted(former_account_ids):
        yield account_id, HistoryUpdate(visitor_change=VisitorChange(ChangeKind.REDUCED, visitor.user_id))
