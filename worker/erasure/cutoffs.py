"""Raises a new erasure's cutoff past the events that it covers by their position and not by their time."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from warmstart.common.packed_strings import PackedStrings
from warmstart.schemas.decoding import FORGET, Entry
from warmstart.store.coordination import shared_state
from warmstart.store.history import history, positions
from warmstart.store.impressions import impression_store
from warmstart.store.redis.client import RedisClient
from warmstart.store.users import erasure_store, link_graph, user_store
from warmstart.store.users.erasure_store import Erasure
from warmstart.store.users.link_graph import IdentityRecord


def record_partition_times(client: RedisClient, entries: Iterable[Entry]) -> None:
    """Record each partition's newest time in `entries`, which are about to be stored without their positions."""
    times_ms: dict[int, int] = {}
    for entry in entries:
        partition_key = entry.position >> positions.PARTITION_SHIFT
        times_ms[partition_key] = max(entry.time, times_ms.get(partition_key, 0))
    erasure_store.raise_partition_times(client, times_ms)


def cover_unstored_events(erasure: Erasure, entries: Sequence[Entry], earlier_erasures: Sequence[Erasure]) -> Erasure:
    """Return `erasure`, raised past the `entries` of its fetch and the `earlier_erasures` that precede it."""
    if erasure.is_ordered_by_log:
        times_ms = np.array([entry.time for entry in entries if entry.kind != FORGET], np.int64)
        entry_positions = np.array([entry.position for entry in entries if entry.kind != FORGET], np.int64)
        erasure = erasure.raise_time(_get_newest_preceding_time(erasure, times_ms, entry_positions))
    # Events since an earlier erasure may have been dated after its cutoff.
    postdated_ms = [earlier.postdate(erasure.cutoff) for earlier in earlier_erasures if earlier.time < erasure.time]
    return replace(erasure, cutoff=max([erasure.cutoff, *postdated_ms]))


def cover_stored_events(client: RedisClient, erasures: Sequence[Erasure]) -> list[Erasure]:
    """Return `erasures`, raised past the stored events that they cover, once for each id that they erase."""
    own_records = link_graph.read_identity_records(client, (erasure.user for erasure in erasures))
    impression_watermark_ms = shared_state.read_state(client).impression_watermark_ms
    results = []
    for erasure in erasures:
        records = {erasure.user: own_records[erasure.user]}
        if own_records[erasure.user].identity.is_linked:
            records = link_graph.read_identity_records(
                client, link_graph.find_erasure_targets(client, erasure.user, erasure.cutoff + 1)
            )
        if erasure.ends:
            erasure = _cover_stored_records(client, erasure, records, impression_watermark_ms)
        results += [replace(erasure, user=user_id, is_inherited=user_id != erasure.user) for user_id in records]
    return results


def _cover_stored_records(
    client: RedisClient, erasure: Erasure, records: Mapping[str, IdentityRecord], impression_watermark_ms: int
) -> Erasure:
    entry_time_ms = max(history.get_newest_entry_time_ms(record.value) for record in records.values())
    other_time_ms = max(record.identity.get_latest_event_time() for record in records.values())
    if impression_watermark_ms > erasure.cutoff:
        other_time_ms = max(other_time_ms, impression_store.get_newest_time_ms(client, list(records)))
    if erasure.is_ordered_by_log and entry_time_ms > erasure.cutoff:
        for chunk in user_store.iter_history_chunks(client, list(records)):
            events = history.decode_events(PackedStrings.from_list(chunk.stored_values))
            erasure = erasure.raise_time(_get_newest_preceding_time(erasure, events.times, events.get_positions()))
    if erasure.is_ordered_by_log and other_time_ms > erasure.cutoff:
        partition_time_ms = erasure_store.read_partition_time(client, _get_partition_key(erasure))
        erasure = erasure.raise_time(min(other_time_ms, partition_time_ms))
    newest_time_ms = max(entry_time_ms, other_time_ms)
    if newest_time_ms > max(erasure.trusted, erasure.cutoff):
        return replace(erasure, cutoff=newest_time_ms, trusted=erasure.time)
    return erasure


def _get_newest_preceding_time(erasure: Erasure, times_ms: np.ndarray, event_positions: np.ndarray) -> int:
    """Return the newest of `times_ms` whose position precedes `erasure` in its partition, or 0."""
    assert erasure.origin
    first_position = positions.get_base_position(_get_partition_key(erasure))
    own_position = first_position + (erasure.origin.offset << positions.OFFSET_SHIFT)
    return int(times_ms[(first_position < event_positions) & (event_positions < own_position)].max(initial=0))


def _get_partition_key(erasure: Erasure) -> int:
    assert erasure.origin
    return positions.compute_partition_key(erasure.origin.topic, erasure.origin.partition)
