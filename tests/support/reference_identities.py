"""A reference model of views, deletions, erasures, profiles and merges, computed from all events at once."""

import math
from collections import Counter
from typing import NamedTuple

USER_IDS = ["ana", "bo", "v1", "v2", "v}:3", "v4"]
ITEM_IDS = ["b1", "b2", "b3", "f130", "l60"]


class ExpectedAccount(NamedTuple):
    items: dict[str, int]  # view count by item id
    interests: tuple[str, ...]
    linked_ids: set[str]  # the user ids that resolve to this account


def generate_random_events(rng, count, start_time):
    """Return up to `count` user events in time order, whose result does not depend on the order of delivery."""
    return drop_order_dependent_erasures(list(generate_ordered_events(rng, count, start_time)))


def generate_ordered_events(rng, count, start_time):
    """Yield `count` user events with distinct, ascending timestamps from `start_time`."""
    merged_pairs = []
    for time in range(start_time, start_time + count):
        user, other_user = rng.sample(USER_IDS, 2)
        [fields] = rng.choices(
            [
                {"item_id": rng.choice(ITEM_IDS)},
                {"op": "delete", "item_id": rng.choice(ITEM_IDS)},
                {"op": "merge", "from": other_user},
                {"op": "unmerge"},
                {"op": "profile", "interests": rng.choice([[], ["chess"], ["astronomy"]])},
                {"op": "forget"},
            ],
            [10, 1, 5, 1.5 * bool(merged_pairs), 2, 1.2],
        )
        if fields.get("op") == "merge" and (user, other_user) not in merged_pairs:
            merged_pairs.append((user, other_user))
        elif fields.get("op") == "unmerge":
            user, fields["from"] = merged_pairs.pop(rng.randrange(len(merged_pairs)))
        yield {"user_id": user, "timestamp": time, **fields}


def drop_order_dependent_erasures(events):
    """Return `events` without the erasures that would reach further if they overtook a merge or an unmerge."""

    def is_order_dependent(erasure):
        earlier_links = _get_links(events, "merge", erasure["timestamp"])
        accounts = _follow_links({erasure["user_id"]}, earlier_links)
        maximum_reach = _follow_links(accounts, [link[::-1] for link in _get_links(events, "merge")])
        return maximum_reach != _find_erased_ids(events, erasure)

    return [event for event in events if event.get("op") != "forget" or not is_order_dependent(event)]


def _get_links(events, op, until=math.inf):
    """Return the time of the latest `op` event up to `until`, by (visitor, account)."""
    return {(e["from"], e["user_id"]): e["timestamp"] for e in events if e.get("op") == op and e["timestamp"] <= until}


def _follow_links(user_ids, links):
    while new_ids := {target for source, target in links if source in user_ids} - user_ids:
        user_ids = user_ids | new_ids
    return user_ids


def _find_erased_ids(events, erasure):
    """Follow `erasure` up from each visitor that only one account has claimed, and then down to all visitors."""
    time = erasure["timestamp"]
    unmerges = _get_links(events, "unmerge")
    earlier_links = _get_links(events, "merge", time)
    claim_counts = Counter(visitor for visitor, _ in earlier_links)
    upward_links = [
        link
        for link, merged_at in earlier_links.items()
        if claim_counts[link[0]] == 1 and not merged_at <= unmerges.get(link, -1) <= time
    ]
    downward_links = [
        link[::-1]
        for link, merged_at in _get_links(events, "merge").items()
        if not merged_at <= unmerges.get(link, -1) <= time
    ]
    return _follow_links(_follow_links({erasure["user_id"]}, upward_links), downward_links)


def _collect_user_ids(events):
    return {*USER_IDS, *(event["user_id"] for event in events), *(event["from"] for event in events if "from" in event)}


def compute_erasure_times(events):
    """Return, by user id, the time of the latest erasure that reaches it, or -1."""
    erasure_times = dict.fromkeys(_collect_user_ids(events), -1)
    for erasure in (event for event in events if event.get("op") == "forget"):
        erasure_times |= dict.fromkeys(_find_erased_ids(events, erasure), erasure["timestamp"])
    return erasure_times


def resolve_accounts(events):
    """Return the account of each user id. In a cycle, it is the id with the oldest merge."""
    erasure_times = compute_erasure_times(events)
    latest_merges = {
        e["from"]: e for e in events if e.get("op") == "merge" and e["timestamp"] > erasure_times[e["from"]]
    }
    for (visitor, account), time in _get_links(events, "unmerge").items():
        if (merge := latest_merges.get(visitor)) and merge["user_id"] == account and merge["timestamp"] <= time:
            del latest_merges[visitor]

    def resolve_account(user_id, path=()):
        if user_id in path:
            return min(path[path.index(user_id) :], key=lambda member: latest_merges[member]["timestamp"])
        return (
            resolve_account(latest_merges[user_id]["user_id"], (*path, user_id))
            if user_id in latest_merges
            else user_id
        )

    return {user_id: resolve_account(user_id) for user_id in erasure_times}


def compute_expected_accounts(events):
    """Return the expected state of every account that has lists."""
    erasure_times = compute_erasure_times(events)
    account_by_id = resolve_accounts(events)
    accounts = {}
    for account_id in set(account_by_id.values()):
        items = {}
        interests = ()
        has_entries = False
        for event in events:
            if account_by_id[event["user_id"]] == account_id and event["timestamp"] > erasure_times[event["user_id"]]:
                has_entries |= "item_id" in event
                if event.get("op") == "profile":
                    interests = tuple(event["interests"])
                elif "item_id" in event:
                    view_count = items.pop(event["item_id"], 0)
                    items |= {} if event.get("op") else {event["item_id"]: view_count + 1}
        if has_entries or interests:
            accounts[account_id] = ExpectedAccount(
                items, interests, {user_id for user_id in USER_IDS if account_by_id[user_id] == account_id}
            )
    return accounts
