"""Kernels that merge events into histories. The result depends only on the set of all events.

An entry is dropped only because of newer entries. Their number only grows, so an entry that is dropped
in one order of events is dropped in every order. An entry is dropped if

- an erasure covers it;
- an entry of the same item, kind, details, time and tie group (see `positions`) sorts before it, unless
  both are ordered by the log and its own offset is higher;
- an entry of the same item, kind and type sorts before it, and both are undated, or both are deletions
  with their own timestamps;
- its item has MAX_INTERACTIONS newer entries of its kind and type;
- `limit` distinct (item, kind, type) triples have a newer entry;
- it is a repeat (any entry but the newest of its item, kind and type), and `limit` repeats are newer.

So repeats evict only repeats. Entries that a deletion overrides are kept: dropping them would free
capacity, and which entries filled it would depend on the order of events.
"""

import numpy as np

from warmstart.common.kernels import kernel
from warmstart.common.packed_strings import hash_bytes
from warmstart.schemas.decoding import DELETE, FORGET, RATING
from warmstart.schemas.event_types import UNTYPED
from warmstart.store.history import tally
from warmstart.store.history.entries import (
    HEADER_SIZE,
    MAX_ENTRY_OVERHEAD_BYTES,
    MIN_ENTRY_BYTES,
    StoredEntry,
    find_first_entry,
    read_entry,
    read_type_code,
    write_entry,
)
from warmstart.store.history.positions import NO_POSITION, get_row_version, get_tie_keys, is_withdrawn

# The slot of one item, or of one item and type, in an open-addressing hash table. A slot is free unless `user` is
# the current user.
_SLOT_DTYPE = np.dtype(
    [
        ("hash", "u8"),
        ("counts", "u8"),  # one byte per kind: the number of entries kept, plus _SINGLETON_BIT
        ("user", "i8"),
        ("tally_index", "i4"),  # -1 until the item has a tally
        ("deletion_index", "i4"),  # the head of the item's linked list of kept deletions, or -1
    ]
)
_SINGLETON_BIT = 128  # an undated entry, or a deletion with its own timestamp, has been kept
_TYPE_HASH_MULTIPLIER = 0x9E3779B97F4A7C15

# One entry of the current user that has been kept.
_KEPT_DTYPE = np.dtype(
    [
        ("time", "i8"),
        ("position", "i8"),
        ("id_start", "i8"),
        ("id_end", "i8"),
        ("rating", "f4"),
        ("weight", "f4"),
        ("kind", "i4"),
        ("type_code", "i4"),
        ("slot_index", "i4"),
        ("next_deletion_index", "i4"),
    ]
)


@kernel()
def compute_tie_keys(positions: np.ndarray, details_data: np.ndarray, details_indptr: np.ndarray) -> np.ndarray:
    """Return four rows of sort keys for the events: details' hash, tie group, precedence and row version."""
    keys = np.empty((4, len(positions)), np.int64)
    for n in range(len(positions)):
        keys[0, n] = _hash_details(details_data, details_indptr[n], details_indptr[n + 1])
        keys[1, n], keys[2, n] = get_tie_keys(positions[n])
        keys[3, n] = get_row_version(positions[n])
    return keys


@kernel(_nrt=False, forceinline=True)
def _hash_details(data: np.ndarray, start: int, end: int) -> int:
    return np.int64(hash_bytes(data, start, end)).item() if end > start else 0


@kernel(inline="always")
def _get_sort_key(entry: StoredEntry, item_hash: np.uint64, details_hash: int) -> tuple:
    group, precedence = get_tie_keys(entry.position)
    row_version = get_row_version(entry.position)
    return entry.time, item_hash, entry.kind, details_hash, group, row_version, entry.rating, entry.weight, precedence


@kernel(_nrt=False, forceinline=True)
def _claim_slot(slots: np.ndarray, user: int, slot_hash: np.uint64) -> int:
    """Return the index of the slot of `user` and `slot_hash`, which is initialised if it was free."""
    index = np.int64(slot_hash).item() & len(slots) - 1
    while slots[index]["user"] == user and slots[index]["hash"] != slot_hash:
        index = index + 1 & len(slots) - 1
    slot = slots[index]
    if slot["user"] != user:
        slot["user"] = user
        slot["hash"] = slot_hash
        slot["tally_index"] = -1
        slot["deletion_index"] = -1
        slot["counts"] = 0
    return index


@kernel(_nrt=False, forceinline=True)
def _is_deleted(entries: np.ndarray, index: int, deletion_index: int) -> bool:
    """Return whether a deletion in the linked list that starts at `deletion_index` covers `entries[index]`."""
    entry = entries[index]
    is_covered = False
    while deletion_index >= 0 and not is_covered:
        deletion = entries[deletion_index]
        is_covered = deletion["type_code"] in (UNTYPED, np.int64(entry["type_code"])) and is_withdrawn(
            entry["time"], entry["position"], deletion["time"], deletion["position"]
        )
        deletion_index = deletion["next_deletion_index"]
    return is_covered


@kernel()
def merge_events(
    old_data: np.ndarray,
    old_indptr: np.ndarray,
    erasure_cutoffs_ms: np.ndarray,  # updated in place by the erasures among the events
    order: np.ndarray,  # event indices, sorted by user and then newest first
    user_indices: np.ndarray,
    id_data: np.ndarray,
    id_indptr: np.ndarray,
    hashes: np.ndarray,
    times: np.ndarray,
    kinds: np.ndarray,
    ratings: np.ndarray,
    weights: np.ndarray,
    positions: np.ndarray,
    details_data: np.ndarray,
    details_indptr: np.ndarray,
    limit: int,
) -> tuple[np.ndarray, ...]:
    """Merge the events into the packed histories `old_data`, with a two-way merge per user, newest first.

    Return the indices of the users that have sections; the new values (data and indptr), without sections
    and with unset headers; and the `MergedHistories` arrays from `indptr` to `first_times`.
    """
    data = np.empty(len(old_data) + len(id_data) + len(details_data) + MAX_ENTRY_OVERHEAD_BYTES * len(order), np.uint8)
    value_indptr = np.zeros(len(old_indptr), np.int64)
    indptr = np.zeros(len(old_indptr), np.int64)

    event_counts = np.zeros(len(erasure_cutoffs_ms), np.int64)
    for event in order:
        event_counts[user_indices[event]] += 1
        if kinds[event] == FORGET:
            erasure_cutoffs_ms[user_indices[event]] = max(erasure_cutoffs_ms[user_indices[event]], times[event] + 1)
    table_size = 2
    capacity = 0
    for user in range(len(event_counts)):
        max_entry_count = (old_indptr[user + 1] - old_indptr[user]) // MIN_ENTRY_BYTES + event_counts[user]
        max_item_count = min(max_entry_count, limit)
        capacity += max_item_count
        while table_size <= 2 * max_item_count:  # a typed entry takes two slots
            table_size *= 2
    starts = np.empty(capacity, np.int64)
    ends = np.empty(capacity, np.int64)
    hidden = np.empty(capacity, np.bool_)
    last_times = np.empty(capacity, np.int64)
    first_times = np.empty(capacity, np.int64)
    last_ratings = np.empty(capacity, np.float32)
    interaction_counts = np.empty(capacity, np.float32)
    amounts = np.empty(capacity, np.float32)
    slots = np.empty(table_size, _SLOT_DTYPE)
    kept = np.empty(table_size, _KEPT_DTYPE)
    tallies = np.empty(table_size, tally.TALLY_DTYPE)
    newest_indices = np.empty(table_size, np.int64)  # by tally, into `kept`
    for slot in slots:
        slot["user"] = -1

    sentinel = StoredEntry(-1, 0, np.float32(0), np.float32(0), 0, 0, 0, 0, 0, 0)
    write_offset = output_count = events_end = 0
    has_sections = np.zeros(len(event_counts), np.bool_)
    for user in range(len(event_counts)):
        offset = find_first_entry(old_data, old_indptr[user], old_indptr[user + 1])
        history_end = old_indptr[user + 1]
        has_sections[user] = offset > old_indptr[user] + HEADER_SIZE
        event_cursor = events_end
        events_end += event_counts[user]
        write_offset += HEADER_SIZE
        distinct_count = repeat_count = item_count = previous_precedence = 0
        read_position = written_position = NO_POSITION
        previous_key = (-1, np.uint64(0), 0, 0, 0)
        cutoff_ms = erasure_cutoffs_ms[user]
        while (offset < history_end or event_cursor < events_end) and distinct_count < limit:
            entry = sentinel
            item_hash = np.uint64(0)
            details_hash = 0
            is_new_event = False
            if offset < history_end:
                entry = read_entry(old_data, offset, read_position)
                item_hash = hash_bytes(old_data, entry.start, entry.end)
                details_hash = _hash_details(old_data, entry.details_start, entry.details_end)
            if event_cursor < events_end and times[order[event_cursor]] >= entry.time:
                n = order[event_cursor]
                details_start = details_indptr[n]
                details_end = details_indptr[n + 1]
                new_entry = StoredEntry(
                    times[n],
                    kinds[n],
                    ratings[n],
                    weights[n],
                    positions[n],
                    read_type_code(details_data, details_start, details_end),
                    details_start,
                    details_end,
                    id_indptr[n],
                    id_indptr[n + 1],
                )
                new_details_hash = _hash_details(details_data, details_start, details_end)
                stored_key = _get_sort_key(entry, item_hash, details_hash)
                is_new_event = _get_sort_key(new_entry, hashes[n], new_details_hash) > stored_key
                if is_new_event:
                    entry = new_entry
                    item_hash = hashes[n]
                    details_hash = new_details_hash
                    event_cursor += 1
            if not is_new_event:
                offset = entry.end
                read_position = entry.position or read_position
            if entry.time < cutoff_ms:
                break

            item_slot_index = slot_index = _claim_slot(slots, user, item_hash)
            if entry.type_code != UNTYPED:
                type_hash = np.uint64(entry.type_code) * np.uint64(_TYPE_HASH_MULTIPLIER)
                slot_index = _claim_slot(slots, user, item_hash ^ type_hash)
            slot = slots[slot_index]
            group, precedence = get_tie_keys(entry.position)
            key = (entry.time, item_hash, entry.kind, details_hash, group)
            kind_count = np.int64(slot["counts"]) >> 8 * entry.kind & 255
            is_singleton = not tally.zero_if_undated(entry.time) or (entry.kind == DELETE and not group)
            singleton_bit = _SINGLETON_BIT if is_singleton else 0
            if not kind_count:
                distinct_count += 1
            elif (
                (key == previous_key and (not group or precedence <= previous_precedence))
                or kind_count & singleton_bit
                or kind_count & ~_SINGLETON_BIT == tally.MAX_INTERACTIONS
                or repeat_count == limit
            ):
                continue
            else:
                repeat_count += 1
            slot["counts"] += np.uint64(1 + singleton_bit << 8 * entry.kind)
            previous_key = key
            previous_precedence = precedence
            write_offset = (
                write_entry(data, write_offset, entry, written_position, id_data, details_data)
                if is_new_event
                else write_entry(data, write_offset, entry, written_position, old_data, old_data)
            )
            written_position = entry.position or written_position

            kept_index = distinct_count + repeat_count - 1
            kept_entry = kept[kept_index]
            kept_entry["time"] = entry.time
            kept_entry["position"] = entry.position
            kept_entry["id_start"] = write_offset - (entry.end - entry.start)
            kept_entry["id_end"] = write_offset
            kept_entry["rating"] = entry.rating if entry.kind >= RATING else np.float32(np.nan)
            kept_entry["weight"] = entry.weight
            kept_entry["kind"] = entry.kind
            kept_entry["type_code"] = entry.type_code
            kept_entry["slot_index"] = item_slot_index
            if entry.kind == DELETE:
                kept_entry["next_deletion_index"] = slots[item_slot_index]["deletion_index"]
                slots[item_slot_index]["deletion_index"] = kept_index

        # A deletion can be dated before the entries that it covers, so they are tallied in a second pass.
        for kept_index in range(distinct_count + repeat_count):
            kept_entry = kept[kept_index]
            slot = slots[kept_entry["slot_index"]]
            if kept_entry["kind"] == DELETE or _is_deleted(kept, kept_index, slot["deletion_index"]):
                continue
            time_ms = kept_entry["time"]
            hides = kept_entry["kind"] & 1 == 1
            if slot["tally_index"] < 0:
                tally.start_tally(tallies[item_count], time_ms, kept_entry["rating"], kept_entry["weight"], hides)
                newest_indices[item_count] = kept_index
                slot["tally_index"] = item_count
                item_count += 1
            else:
                tally.add_event(
                    tallies[slot["tally_index"]], time_ms, kept_entry["rating"], kept_entry["weight"], hides
                )
        for n in range(item_count - 1, -1, -1):
            item_tally = tallies[n]
            output_index = np.uint64(output_count)
            starts[output_index] = kept[newest_indices[n]]["id_start"]
            ends[output_index] = kept[newest_indices[n]]["id_end"]
            hidden[output_index] = item_tally["hidden"]
            last_ratings[output_index] = item_tally["rating"]
            last_times[output_index] = item_tally["time"]
            first_times[output_index] = item_tally["first_time"]
            interaction_counts[output_index] = item_tally["interaction_count"]
            amounts[output_index] = tally.get_amount(item_tally)
            output_count += 1
        value_indptr[user + 1] = write_offset
        indptr[user + 1] = output_count
    return (
        np.flatnonzero(has_sections),
        data,
        value_indptr,
        indptr,
        starts[:output_count],
        ends[:output_count],
        last_ratings[:output_count],
        last_times[:output_count],
        hidden[:output_count],
        interaction_counts[:output_count],
        amounts[:output_count],
        first_times[:output_count],
    )


@kernel()
def find_undeleted_events(
    pair_indices: np.ndarray, times: np.ndarray, kinds: np.ndarray, positions: np.ndarray, type_codes: np.ndarray
) -> np.ndarray:
    """Return the indices of the views and ratings that no deletion covers. `pair_indices` number (user, item)."""
    entries = np.empty(len(times), _KEPT_DTYPE)
    deletion_indices = np.full(len(times), -1, np.int32)
    for n in range(len(times)):
        entries[n]["time"] = times[n]
        entries[n]["position"] = positions[n]
        entries[n]["type_code"] = type_codes[n]
        if kinds[n] == DELETE:
            entries[n]["next_deletion_index"] = deletion_indices[pair_indices[n]]
            deletion_indices[pair_indices[n]] = n
    is_undeleted = np.empty(len(times), np.bool_)
    for n in range(len(times)):
        is_undeleted[n] = kinds[n] != DELETE and not _is_deleted(entries, n, deletion_indices[pair_indices[n]])
    return np.flatnonzero(is_undeleted)


@kernel()
def decode_entries(data: np.ndarray, indptr: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """Decode every entry of the packed histories, ordered by user and then oldest first.

    Return rows of user index, id start, id end, time, kind, position and details start (the details end at
    the id); rows of rating and weight; and the index of the first column that is used.
    """
    n = capacity = indptr[-1] // MIN_ENTRY_BYTES
    integers = np.empty((7, capacity), np.int64)
    floats = np.empty((2, capacity), np.float32)
    for user in range(len(indptr) - 2, -1, -1):
        offset = find_first_entry(data, indptr[user], indptr[user + 1])
        position = NO_POSITION
        while offset < indptr[user + 1]:
            entry = read_entry(data, offset, position)
            n -= 1
            offset = entry.end
            position = entry.position or position
            integers[0, n] = user
            integers[1, n] = entry.start
            integers[2, n] = entry.end
            integers[3, n] = entry.time
            integers[4, n] = entry.kind
            integers[5, n] = entry.position
            integers[6, n] = entry.details_start
            floats[0, n] = entry.rating
            floats[1, n] = entry.weight
    return integers, floats, n
