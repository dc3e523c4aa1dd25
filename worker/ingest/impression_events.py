"""Stores impression events. Lists reflect them later, within the refresh budget."""

from collections.abc import Mapping, Sequence

from warmstart.ranking.policy.rules import Rules
from warmstart.schemas.decoding import Entry
from warmstart.store.impressions import impression_logs, impression_store
from warmstart.store.impressions.impression_store import LogAdditions
from warmstart.store.redis.client import RedisClient
from warmstart.worker import metrics
from warmstart.worker.impressions.impression_adapter import count_by_metric_label

_USERS_PER_CHUNK = 2000


def store_impressions(client: RedisClient, entries: Sequence[Entry], rules_by_list: Mapping[str, Rules]) -> int:
    """Append `entries` to their users' impression logs. Return Redis's erasure counter after the last write."""
    entries_by_user: dict[str, list[Entry]] = {}
    for entry in entries:
        entries_by_user.setdefault(entry.user, []).append(entry)
    encode_record = impression_logs.encode_record
    latest_time_ms = max([entry.time for entry in entries])
    erasure_count = 0
    entry_groups = list(entries_by_user.values())
    for start in range(0, len(entry_groups), _USERS_PER_CHUNK):
        chunk = entry_groups[start : start + _USERS_PER_CHUNK]
        logs = [
            b"".join([encode_record(entry.time, entry.impression_body) for entry in user_entries])
            for user_entries in chunk
        ]
        earliest_times_ms = {
            user_entries[0].user: min([entry.time for entry in user_entries]) for user_entries in chunk
        }
        erasure_count = impression_store.append_impressions(
            client, LogAdditions(earliest_times_ms, logs, latest_time_ms)
        )
    for placement, count in count_by_metric_label([entry.impression_body for entry in entries], rules_by_list).items():
        metrics.impressions.labels(*placement).inc(count)
    return erasure_count
