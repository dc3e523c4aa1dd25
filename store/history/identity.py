"""A user's identity: the profile, and the merges that link the id to other ids.

Every id keeps its own events. A merge only links two ids, so it needs no cross-slot transaction, a late
merge can override another, and an unmerge can undo it. Every field that events set is monotonic, so updates
are commutative and idempotent.
"""

from collections.abc import Callable, Iterable, Mapping
from enum import Enum, auto
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from warmstart.schemas import limits
from warmstart.schemas.events import Profile

NO_PROFILE = Profile()


class AccountLink(NamedTuple):
    time_ms: int  # of the merge
    account_id: str


class Visitor(NamedTuple):
    """An id whose events count as an account's."""

    link: AccountLink
    user_id: str
    erasure_cutoff_ms: int


class VisitorSummary(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """What an account's visitors contribute to it. It is cached, so that the account's events read no visitor."""

    history: bytes  # the union of the visitors' entries, as an encoded history
    history_size: int  # the summary is valid only for this limit on entries, and for this cutoff of the account
    erasure_cutoff_ms: int
    profile: Profile = NO_PROFILE  # the latest among the visitors
    profile_time_ms: int = -1
    recent_visitors: tuple[Visitor, ...] = ()  # those merged last, whose impressions count


class Identity(msgspec.Struct, frozen=True, gc=False, array_like=True, omit_defaults=True):
    """Stored as a MessagePack array. Links survive an erasure, so that a late erasure still reaches both ids."""

    profile: Profile = NO_PROFILE
    profile_time_ms: int = -1
    accounts: dict[str, int] = {}  # the ids that this id was merged into, each with the time of the latest such merge
    visitors: dict[str, int] = {}  # likewise for ids merged into this id, until a write moves them to `visitor_index`
    own_erasure_cutoff_ms: int = 0  # the history's erasure cutoff, excluding erasures inherited from an account
    is_merged: bool = False  # as of the last write: whether another id owns this id's lists
    unmerges: dict[str, int] = {}  # by account, the time of the latest unmerge
    first_merges: dict[str, int] = {}  # by account, the time of the first merge, if that is not the latest
    latest_visitor_ms: int = -1  # the time of the latest merge in `visitor_index`
    visitor_summary: VisitorSummary | None = None

    @property
    def has_visitors(self) -> bool:
        """Whether any id was ever merged into this one."""
        return self.latest_visitor_ms >= 0 or bool(self.visitors)

    @property
    def is_linked(self) -> bool:
        return bool(self.accounts or self.unmerges) or self.has_visitors

    def get_latest_link(self) -> AccountLink | None:
        latest = max(zip(self.accounts.values(), self.accounts, strict=True), default=None)
        return latest and AccountLink(*latest)

    def get_active_link(self, erasure_cutoff_ms: int) -> AccountLink | None:
        """Return the link of the latest merge, unless an unmerge has undone it or it precedes `erasure_cutoff_ms`."""
        link = self.get_latest_link()
        if link and link.time_ms >= erasure_cutoff_ms and link.time_ms > self.unmerges.get(link.account_id, -1):
            return link
        return None

    def shares_erasure(self, account_id: str, erasure_cutoff_ms: int) -> bool:
        """Return whether this id was merged into `account_id`, and not unmerged before `erasure_cutoff_ms`."""
        merge_time_ms = self.accounts.get(account_id)
        return merge_time_ms is not None and not merge_time_ms <= self.unmerges.get(account_id, -1) < erasure_cutoff_ms

    def get_erased_account(self, erasure_cutoff_ms: int) -> str | None:
        """Return the account that this id's erasure extends to: the only one that claimed the id before the cutoff."""
        claimants = [
            account_id
            for account_id, time_ms in (self.accounts | self.first_merges).items()
            if time_ms < erasure_cutoff_ms
        ]
        return claimants[0] if len(claimants) == 1 and self.shares_erasure(claimants[0], erasure_cutoff_ms) else None

    def apply_erasure(self, erasure_cutoff_ms: int) -> "Identity":
        """Return this identity without its profile, if the profile is older than `erasure_cutoff_ms`."""
        if 0 <= self.profile_time_ms < erasure_cutoff_ms:
            return replace(self, profile=NO_PROFILE, profile_time_ms=-1)
        return self

    def get_latest_event_time(self) -> int:
        """Return the time of the latest profile, merge or unmerge, or -1."""
        link_times_ms = (*self.accounts.values(), *self.unmerges.values(), *self.visitors.values())
        return max(self.profile_time_ms, self.latest_visitor_ms, *link_times_ms)

    def is_erased(self, erasure_cutoff_ms: int) -> bool:
        """Return whether the profile and all links are older than `erasure_cutoff_ms`."""
        return self.get_latest_event_time() < erasure_cutoff_ms


EMPTY_IDENTITY = Identity()
encode_identity = msgspec.msgpack.Encoder().encode
decode_identity = msgspec.msgpack.Decoder(Identity).decode


class ChangeKind(Enum):
    EVENTS = auto()  # the visitor has new events
    JOINED = auto()  # the visitor and its own visitors may be new to the account
    REDUCED = auto()  # the visitor may have left or been erased, so the summary must be computed again


class VisitorChange(NamedTuple):
    """Tells an account which part of its `VisitorSummary` is outdated."""

    kind: ChangeKind
    visitor_id: str
    is_forwarded: bool = False  # from an account that is itself merged


class HistoryUpdate(NamedTuple):
    """A change to one id's identity, erasure cutoff or visitors, from an event or from a linked id."""

    identity: Identity = EMPTY_IDENTITY
    erasure_cutoff_ms: int = 0
    propagates: bool = False  # caused by a merge or an erasure, so this id's erasure must be propagated
    visitor_change: VisitorChange | None = None


class IdentityUpdate(NamedTuple):
    """The content of one event: `identity` has a profile, or exactly one entry in `accounts` or in `unmerges`."""

    user_id: str
    identity: Identity

    def is_contained_in(self, identity: Identity) -> bool:
        if merges := self.identity.accounts.items():
            return merges <= identity.accounts.items() or merges <= identity.first_merges.items()
        if unmerges := self.identity.unmerges.items():
            return unmerges <= identity.unmerges.items()
        return (self.identity.profile_time_ms, self.identity.profile) == (identity.profile_time_ms, identity.profile)

    def would_change(self, identity: Identity, erasure_cutoff_ms: int) -> bool:
        """Return whether applying this update would change `identity`, given `erasure_cutoff_ms`."""
        for account_id, time_ms in self.identity.accounts.items():
            latest_ms = identity.accounts.get(account_id, -1)
            return not identity.first_merges.get(account_id, latest_ms) <= time_ms <= latest_ms
        return not self.is_contained_in(identity) and self.is_contained_in(
            merge_identities(identity, self.identity).apply_erasure(erasure_cutoff_ms)
        )


def find_superseded_updates(
    user_id: str, previous_identities: Iterable[Identity], current_identity: Identity
) -> list[IdentityUpdate]:
    """Return the updates in `previous_identities` that `current_identity` does not contain."""
    return [
        update
        for identity in previous_identities
        for update in split_into_updates(user_id, identity)
        if not update.is_contained_in(current_identity)
    ]


def split_into_updates(user_id: str, identity: Identity) -> list[IdentityUpdate]:
    """Return one update for each profile, merge and unmerge event that `identity` retains."""
    profiles = [Identity(identity.profile, identity.profile_time_ms)] if identity.profile_time_ms >= 0 else []
    merges = [Identity(accounts=dict([link])) for link in (*identity.accounts.items(), *identity.first_merges.items())]
    unmerges = [Identity(unmerges=dict([link])) for link in identity.unmerges.items()]
    return [IdentityUpdate(user_id, part) for part in profiles + merges + unmerges]


def group_updates_by_user(identity_updates: Iterable[IdentityUpdate]) -> dict[str, list[HistoryUpdate]]:
    updates: dict[str, list[HistoryUpdate]] = {}
    for user_id, identity in identity_updates:
        updates.setdefault(user_id, []).append(HistoryUpdate(identity, propagates=bool(identity.accounts)))
    return updates


def follow_account_links(user_id: str, get_link: Callable[[str], AccountLink | None]) -> str:
    """Return the id that owns the lists of `user_id`. In a cycle of merges, the oldest merge is ignored."""
    path: dict[str, int] = {}
    while user_id not in path and len(path) <= limits.MAX_MERGE_DEPTH and (link := get_link(user_id)):
        path[user_id] = link.time_ms
        user_id = link.account_id
    cycle = list(path)[list(path).index(user_id) :] if user_id in path else [user_id]
    return min(cycle, key=lambda member_id: (path.get(member_id), member_id))


def list_erased_accounts(user_id: str, erasure_cutoff_ms: int, get_identity: Callable[[str], Identity]) -> list[str]:
    """Return `user_id`, followed by the chain of accounts that its erasure up to `erasure_cutoff_ms` extends to."""
    chain: dict[str, None] = {}
    account_id: str | None = user_id
    while account_id is not None and account_id not in chain:
        chain[account_id] = None
        account_id = get_identity(account_id).get_erased_account(erasure_cutoff_ms)
    return list(chain)


def merge_identities(first: Identity, *others: Identity) -> Identity:
    """Return the latest profile, links and cutoff of all arguments, with the derived fields of `first`."""
    identities = (first, *others)
    latest = select_latest_profile(identities)
    accounts = _merge_links(identity.accounts for identity in identities)
    merges = (link for identity in identities for link in (*identity.accounts.items(), *identity.first_merges.items()))
    return replace(
        first,
        profile=latest.profile,
        profile_time_ms=latest.profile_time_ms,
        accounts=accounts,
        visitors=_merge_links(identity.visitors for identity in identities),
        own_erasure_cutoff_ms=max(identity.own_erasure_cutoff_ms for identity in identities),
        unmerges=_merge_links(identity.unmerges for identity in identities),
        first_merges=dict(sorted((link for link in merges if link[1] < accounts[link[0]]), reverse=True)),
    )


def select_latest_profile(identities: Iterable[Identity]) -> Identity:
    """Return the identity with the latest profile. Ties are broken by the encoded profile."""
    return max(identities, key=lambda identity: (identity.profile_time_ms, encode_identity(identity.profile)))


def _merge_links(link_maps: Iterable[Mapping[str, int]]) -> dict[str, int]:
    return dict(sorted(link for links in link_maps for link in links.items()))
