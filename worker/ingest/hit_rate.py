"""Measures the live hit rate: how often a newly liked item was in the user's list just before."""

import time
from collections.abc import Sequence

from warmstart.schemas.decoding import DELETE, RATING, Entry
from warmstart.schemas.lists import get_user_key
from warmstart.schemas.times import HOUR_MS, get_current_time_ms
from warmstart.store import list_codec
from warmstart.store.history import history
from warmstart.store.redis.client import RedisClient
from warmstart.store.users import user_store
from warmstart.worker import metrics
from warmstart.worker.snapshot.snapshot import Snapshot

_SAMPLE_INTERVAL_SECONDS = 0.2
_SAMPLE_SIZE = 32


class HitRateSampler:
    """Samples up to `_SAMPLE_SIZE` events per interval. Backfills and users without a list are excluded."""

    def __init__(self, client: RedisClient) -> None:
        self._client = client
        self._next_sample_time = 0.0

    def sample_batch(self, entries: Sequence[Entry], snapshot: Snapshot) -> None:
        """Count hits and misses among the first of `entries`. Call this before the entries are applied."""
        if time.monotonic() < self._next_sample_time:
            return
        self._next_sample_time = time.monotonic() + _SAMPLE_INTERVAL_SECONDS
        catalogue = snapshot.catalogue
        min_time_ms = get_current_time_ms() - HOUR_MS
        live_entries = [entry for entry in entries[:_SAMPLE_SIZE] if entry.kind < DELETE and entry.time > min_time_ms]
        list_keys = {}
        for entry, row in zip(
            live_entries, catalogue.ids.get_rows([entry.item for entry in live_entries]), strict=True
        ):
            if row >= 0 and catalogue.is_available[row]:
                domain = catalogue.domains[catalogue.domain[row]]
                is_like = entry.kind < RATING or entry.rating >= catalogue.model.description.get_scale(domain).positive
                if is_like and (list_name := _find_list_for_domain(domain, snapshot)):
                    list_keys[entry.user, entry.item] = get_user_key(self._client.prefix, entry.user, list_name)
        stored_values = self._client.get_many(
            [*list_keys.values(), *user_store.get_history_keys(self._client, [user_id for user_id, _ in list_keys])]
        )
        for (_, item_id), list_value, history_value in zip(
            list_keys, stored_values, stored_values[len(list_keys) :], strict=False
        ):
            if list_value and history_value and not _is_in_history(item_id, history_value):
                stored_list = list_codec.decode_list(list_value)
                is_hit = item_id in stored_list.items or item_id in stored_list.new
                metrics.sampled_likes.labels("hit" if is_hit else "miss").inc()


def _is_in_history(item_id: str, history_value: bytes) -> bool:
    """Return whether the encoded history contains `item_id`. The substring test avoids most decoding."""
    return item_id.encode() in history_value and item_id in history.merge_histories([history_value]).decode_item_ids()


def _find_list_for_domain(domain: str, snapshot: Snapshot) -> str | None:
    """Return the name of the domain's own stored list, or else of the first stored list that includes it."""
    matching_names = (
        name for name, rules in snapshot.stored_rules.items() if domain in rules.domains or not rules.domains
    )
    return domain if domain in snapshot.stored_rules else next(matching_names, None)
