"""Converts profile, merge and unmerge events into identity updates, and enforces the rules on merges."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from warmstart.schemas import limits
from warmstart.schemas.decoding import FORGET, MERGE, UNMERGE, Entry
from warmstart.schemas.times import DAY_MS
from warmstart.store.history.identity import Identity, IdentityUpdate, list_erased_accounts
from warmstart.store.history.positions import NO_POSITION, follows_in_log
from warmstart.store.redis.client import RedisClient
from warmstart.store.users import link_graph, visitor_index
from warmstart.store.users.link_graph import IdentityRecord, LinkGraph
from warmstart.worker.kafka.records import DecodedBatch

_YEAR_MS = 365 * DAY_MS


def build_identity_updates(entries: Iterable[Entry]) -> list[IdentityUpdate]:
    """Return an identity update for each profile, merge or unmerge in `entries`, except links of an id to itself.

    A link's update is addressed to the visitor, from which it propagates to the account.
    """
    updates = []
    for entry in entries:
        if entry.profile is not None:
            updates.append(IdentityUpdate(entry.user, Identity(entry.profile, entry.time)))
        elif entry.user != entry.item:
            link = {entry.user: entry.time}
            identity = Identity(accounts=link) if entry.kind == MERGE else Identity(unmerges=link)
            updates.append(IdentityUpdate(entry.item, identity))
    return updates


def check_links(client: RedisClient, entries: Mapping[int, Entry], anonymous_ids: Collection[str]) -> dict[int, str]:
    """Return, by index, the rejection reason of each link with an anonymous id, or that gives an id too many."""
    links = {index: entry for index, entry in entries.items() if entry.kind in (MERGE, UNMERGE)}
    if not links:
        return {}
    records = link_graph.read_identity_records(
        client, (user_id for entry in links.values() for user_id in (entry.user, entry.item))
    )
    visitor_counts = visitor_index.count_visitors(
        client,
        {entry.user: max(entry.time - _YEAR_MS, records[entry.user].erasure_cutoff_ms) for entry in links.values()},
    )
    account_ids = {user_id: _get_accounts_since_erasure(record) for user_id, record in records.items()}
    rejection_reasons = {}
    for index, entry in links.items():
        is_merge = entry.kind == MERGE
        if is_merge and (entry.user in anonymous_ids or entry.item in anonymous_ids):
            field = "user_id" if entry.user in anonymous_ids else "from"
            rejection_reasons[index] = f"{field} is in anonymous_ids, and so cannot take part in a merge"
        elif entry.user in account_ids[entry.item] or entry.user in records[entry.item].identity.accounts:
            continue
        elif is_merge and visitor_counts[entry.user] >= limits.MAX_VISITORS_PER_YEAR:
            rejection_reasons[index] = f"user_id has had {limits.MAX_VISITORS_PER_YEAR:,} ids merged into it in a year"
        elif len(account_ids[entry.item]) >= limits.MAX_ACCOUNTS_PER_VISITOR:
            rejection_reasons[index] = f"from has been merged into {limits.MAX_ACCOUNTS_PER_VISITOR:,} ids already"
        else:
            visitor_counts[entry.user] += is_merge
            account_ids[entry.item].add(entry.user)
    return rejection_reasons


def split_off_earlier_links(decoded: DecodedBatch[Entry]) -> list[DecodedBatch[Entry]]:
    """Return `decoded` as batches to apply in order, so that its links are stored before its erasures follow them."""
    erasure_time_ms = max((entry.time for entry in decoded.events if entry.kind == FORGET), default=-1)
    erasure_positions = {entry.user: entry.position for entry in reversed(decoded.events) if entry.kind == FORGET}

    def is_earlier_link(entry: Entry) -> bool:
        if entry.kind not in (MERGE, UNMERGE) or entry.time > erasure_time_ms:
            return False
        user_ids = (entry.user, entry.item)
        return not any(
            follows_in_log(entry.position, erasure_positions.get(user_id, NO_POSITION)) for user_id in user_ids
        )

    if erasure_time_ms < 0 or not (links := decoded.select_events(is_earlier_link)).events:
        return [decoded]
    return [links, decoded.select_events(lambda entry: not is_earlier_link(entry))]


def find_account_erasures(client: RedisClient, entries: Sequence[Entry]) -> list[Entry]:
    """Return an erasure for each account that an erased visitor's erasure extends to, once `entries` are applied.

    The visitor's erasure is either in `entries`, or has overtaken a merge in `entries`.
    """
    erasures = {(entry.user, entry.time + 1) for entry in entries if entry.kind == FORGET}
    merges = [entry for entry in entries if entry.kind == MERGE]
    graph = LinkGraph(client)
    graph.load_records([*(user_id for user_id, _ in erasures), *(entry.item for entry in merges)])
    for entry in merges:
        if entry.time < (cutoff_ms := graph.read_identity(entry.item).own_erasure_cutoff_ms):
            erasures.add((entry.item, cutoff_ms))
    return [
        Entry(account_id, "", cutoff_ms - 1, FORGET, has_timestamp=True)
        for user_id, cutoff_ms in sorted(erasures)
        for account_id in list_erased_accounts(user_id, cutoff_ms, graph.read_identity)[1:]
    ]


def _get_accounts_since_erasure(record: IdentityRecord) -> set[str]:
    links = (*record.identity.accounts.items(), *record.identity.unmerges.items())
    return {account_id for account_id, time_ms in links if time_ms >= record.erasure_cutoff_ms}
