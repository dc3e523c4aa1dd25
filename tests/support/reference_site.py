"""An in-memory reference model of a stream's result, from the manual. It shares no code with the store."""

from collections import defaultdict
from typing import NamedTuple

import msgspec
import numpy as np

from tests.support.reference_catalogue import ReferenceCatalogue
from tests.support.reference_identities import compute_erasure_times, resolve_accounts
from warmstart.common.packed_strings import PackedStrings
from warmstart.ranking.core.batches import Histories
from warmstart.ranking.impressions.attribution import Responses
from warmstart.schemas.events import ItemChange, Profile


class ReferenceAccount(NamedTuple):
    events: list[tuple[int, str, float | None]]  # (time, item id, rating), oldest first
    profile: Profile | None


class ReferenceSite:
    """Expects each event once, in timestamp order, with distinct timestamps."""

    def __init__(self, model):
        trained = {item.item_id: msgspec.to_builtins(item) for item in map(model.get_item, range(model.ids.size))}
        self.catalogue = ReferenceCatalogue(trained, model.description.default_domain)
        self._trained = trained
        self._arrival_times = {}
        self._streamed_item_ids = {}
        self._user_events = []

    def apply_event(self, event, time):
        if "user_id" in event:
            return self._user_events.append(event | {"timestamp": time})
        self.catalogue.apply_event(event)
        self._streamed_item_ids[item_id := event["item_id"]] = True
        if item_id not in self._trained and item_id in self.catalogue.events:
            self._arrival_times.setdefault(item_id, time)

    def get_catalogue_changes(self):
        catalogue = self.catalogue
        return [
            ItemChange(
                item_id,
                catalogue.get_item(item_id),
                item_id in catalogue.deleted,
                item_id in catalogue.blocked,
                self._arrival_times.get(item_id),
            )
            for item_id in self._streamed_item_ids
        ]

    def get_accounts(self):
        """Return every account that has lists, by user id."""
        erasure_times = compute_erasure_times(self._user_events)
        account_by_id = resolve_accounts(self._user_events)
        events = defaultdict(list)
        profiles = {}
        for event in self._user_events:
            account_id = account_by_id[event["user_id"]]
            op = event.get("op")
            if event["timestamp"] <= erasure_times[event["user_id"]] or op in ("merge", "unmerge", "impression"):
                continue
            if op == "profile":
                event_profile = Profile(tuple(event["interests"]), event.get("attributes", {}))
                profiles[account_id] = event_profile if event_profile != Profile() else None
            elif op == "delete":
                events[account_id] = [entry for entry in events[account_id] if entry[1] != event["item_id"]]
            else:
                events[account_id].append((event["timestamp"], event["item_id"], event.get("rating")))
        account_ids = {*events, *(user_id for user_id, profile in profiles.items() if profile)}
        return {user_id: ReferenceAccount(events[user_id], profiles.get(user_id)) for user_id in sorted(account_ids)}

    def get_impressions(self):
        """Return each account's impressions as (time, item ids, list name)."""
        erasure_times = compute_erasure_times(self._user_events)
        account_by_id = resolve_accounts(self._user_events)
        impressions = defaultdict(list)
        for event in self._user_events:
            if event.get("op") == "impression" and event["timestamp"] > erasure_times[event["user_id"]]:
                impressions[account_by_id[event["user_id"]]].append((event["timestamp"], event["items"], ""))
        return impressions


def make_reference_responses(accounts):
    rows = [(index, *event) for index, account in enumerate(accounts) for event in account.events]
    user_indices, times, items, ratings = zip(*rows, strict=True)
    hashes = PackedStrings.from_list([item.encode() for item in items]).compute_hashes()
    return Responses(np.array(user_indices), hashes, np.array(times), np.array(ratings, np.float32))


def make_reference_histories(accounts, item_ids):
    entries = []
    sizes = [0]
    for account in accounts:
        by_item = defaultdict(list)
        for time, item, rating in account.events:
            by_item[item].append((time, rating))
        sizes.append(len(by_item))
        for item, item_events in sorted(by_item.items(), key=lambda pair: pair[1][-1][0]):
            ratings = [rating for _, rating in item_events if rating is not None]
            amount = max(len(item_events) - len(ratings), 1)
            last_rating = ratings[-1] if ratings else np.nan
            first_time = item_events[0][0]
            last_time = item_events[-1][0]
            entries.append((item, last_rating, last_time, len(item_events), amount, first_time))
    items, ratings, times, interaction_counts, amounts, first_times = zip(*entries, strict=True)
    return Histories(
        indptr=np.cumsum(sizes),
        rows=item_ids.get_rows(items),
        ratings=np.array(ratings, np.float32),
        times=np.array(times, np.int64),
        hidden=np.ones(len(items), bool),
        interaction_counts=np.array(interaction_counts, np.float32),
        amounts=np.array(amounts, np.float32),
        first_times=np.array(first_times, np.int64),
        profiles=[account.profile for account in accounts],
    )
