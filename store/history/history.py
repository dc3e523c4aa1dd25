"""Batch operations on encoded histories: merging events into them and aggregating them by item."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from warmstart.common.packed_strings import PackedStrings
from warmstart.schemas.decoding import DELETE, FORGET
from warmstart.schemas.events import Profile
from warmstart.schemas.times import DAY_MS
from warmstart.store.history.entries import (
    HEADER,
    HEADER_SIZE,
    HistoryStatus,
    encode_section,
    find_first_entry,
    read_entry,
    read_first_section,
)
from warmstart.store.history.event_batch import EventBatch
from warmstart.store.history.identity import (
    NO_PROFILE,
    HistoryUpdate,
    Identity,
    decode_identity,
    encode_identity,
    merge_identities,
)
from warmstart.store.history.merging import compute_tie_keys, decode_entries, find_undeleted_events, merge_events
from warmstart.store.history.positions import NO_POSITION

EMPTY_HISTORY = bytes(HEADER_SIZE)
NO_LIMIT = 1 << 30
NO_EVENTS = EventBatch(
    user_indices=np.empty(0, np.int64),
    item_ids=PackedStrings.from_list([]),
    times=np.empty(0, np.int64),
    kinds=np.empty(0, np.int64),
    ratings=np.empty(0, np.float32),
    weights=np.empty(0, np.float32),
)
_HEADER_OFFSETS = np.arange(HEADER_SIZE)


class MergedHistories(NamedTuple):
    """A batch of encoded histories, and each user's distinct items with their aggregates, oldest first."""

    values: PackedStrings  # without sections
    headers: np.ndarray  # HEADER (users,); `encode` copies them into the values
    indptr: np.ndarray  # int64 (users + 1,) into the arrays below
    id_starts: np.ndarray  # where in `values.data` the item's id starts
    id_ends: np.ndarray
    ratings: np.ndarray  # this and the following arrays are as in `Histories`
    times: np.ndarray
    hidden: np.ndarray
    interaction_counts: np.ndarray
    amounts: np.ndarray
    first_times: np.ndarray
    identities: dict[int, Identity]  # by user index, for users with a profile or a link

    def has_entries(self) -> np.ndarray:
        return self.values.indptr[1:] - self.values.indptr[:-1] > HEADER_SIZE

    def has_lists(self) -> np.ndarray:
        """Return, for each user, whether the user has entries or a profile, and therefore stored lists."""
        mask = self.has_entries()
        for user_index, identity in self.identities.items():
            mask[user_index] |= identity.profile != NO_PROFILE
        return mask

    def get_profiles(self) -> list[Profile | None] | None:
        """Return each user's profile or None, or None instead of a list if no user has a profile."""
        profiles_by_index = {
            user_index: identity.profile
            for user_index, identity in self.identities.items()
            if identity.profile != NO_PROFILE
        }
        return [*map(profiles_by_index.get, range(len(self.headers)))] if profiles_by_index else None

    def get_status(self, user_index: int) -> HistoryStatus:
        identity = self.identities.get(user_index)
        erasure_cutoff_ms = int(self.headers["erasure_cutoff_ms"][user_index])
        if identity and identity.is_merged:
            return HistoryStatus.MERGED
        has_entries = self.values.indptr[user_index + 1] - self.values.indptr[user_index] > HEADER_SIZE
        if has_entries or (identity and not identity.is_erased(erasure_cutoff_ms)):
            return HistoryStatus.USER
        return HistoryStatus.TOMBSTONE if erasure_cutoff_ms else HistoryStatus.ABSENT

    def encode_without_sections(self) -> list[bytes]:
        """Return each user's header and entries, without the identity section."""
        self.values.data[self.values.indptr[:-1, None] + _HEADER_OFFSETS] = self.headers[:, None].view(np.uint8)
        return self.values.to_list()

    def encode(self) -> list[bytes]:
        """Return each user's value as stored in Redis: header, identity section and entries."""
        values = self.encode_without_sections()
        for user_index, identity in self.identities.items():
            value = values[user_index]
            values[user_index] = (
                value[:HEADER_SIZE]
                + encode_section(self.get_status(user_index), encode_identity(identity))
                + value[HEADER_SIZE:]
            )
        return values

    def decode_item_ids(self) -> list[str]:
        data = self.values.data.tobytes()
        return [
            data[start:end].decode() for start, end in zip(self.id_starts.tolist(), self.id_ends.tolist(), strict=True)
        ]


def merge_histories(
    stored_values: Sequence[bytes],
    events: EventBatch = NO_EVENTS,
    limit: int = NO_LIMIT,
    updates: Mapping[int, Sequence[HistoryUpdate]] | None = None,
) -> MergedHistories:
    """Merge `events`, and `updates` by user index, into `stored_values` (EMPTY_HISTORY for a new user).

    `limit` bounds the entries per user, as `merging` describes. Without events or updates, this decodes.
    """
    packed_values = PackedStrings.from_list(stored_values)
    updates = updates or {}
    headers = packed_values.data[packed_values.indptr[:-1, None] + _HEADER_OFFSETS].view(HEADER)[:, 0]
    erasure_cutoffs_ms = headers["erasure_cutoff_ms"].copy()
    hashes = events.item_ids.compute_hashes()
    for user_index, user_updates in updates.items():
        erasure_cutoffs_ms[user_index] = max(
            erasure_cutoffs_ms[user_index], *(update.erasure_cutoff_ms for update in user_updates)
        )
    positions = events.get_positions()
    details = events.get_details()
    details_hashes, tie_groups, precedences, row_versions = compute_tie_keys(positions, *details)
    tie_keys = (precedences, events.weights, events.ratings, row_versions, tie_groups, details_hashes, events.kinds)
    order = np.lexsort((*tie_keys, hashes, events.times, -events.user_indices))[::-1].copy()
    users_with_sections, data, value_indptr, *item_columns = merge_events(
        *packed_values,
        erasure_cutoffs_ms,
        order,
        events.user_indices,
        *events.item_ids,
        hashes,
        events.times,
        events.kinds,
        events.ratings,
        events.weights,
        positions,
        *details,
        limit,
    )
    headers["erasure_cutoff_ms"] = erasure_cutoffs_ms
    identities = {
        user_index: read_identity(stored_values[user_index]) for user_index in {*users_with_sections.tolist(), *updates}
    }
    return MergedHistories._make(
        [
            PackedStrings(data, value_indptr),
            headers,
            *item_columns,
            _update_identities(identities, events, updates, erasure_cutoffs_ms),
        ]
    )


def _update_identities(
    identities: dict[int, Identity],
    events: EventBatch,
    updates: Mapping[int, Sequence[HistoryUpdate]],
    erasure_cutoffs_ms: np.ndarray,
) -> dict[int, Identity]:
    """Apply `updates` and erasures to `identities`, and return those with a profile, a link or an inherited erasure."""
    if not identities:
        return identities
    for user_index, user_updates in updates.items():
        identities[user_index] = merge_identities(identities[user_index], *(update.identity for update in user_updates))
    is_erasure = events.kinds == FORGET
    for user_index, time_ms in zip(
        events.user_indices[is_erasure].tolist(), events.times[is_erasure].tolist(), strict=True
    ):
        if user_index in identities:
            identities[user_index] = merge_identities(
                identities[user_index], Identity(own_erasure_cutoff_ms=time_ms + 1)
            )
    after_erasure = {
        user_index: identity.apply_erasure(int(erasure_cutoffs_ms[user_index]))
        for user_index, identity in identities.items()
    }
    return {
        user_index: identity
        for user_index, identity in after_erasure.items()
        if identity.is_linked
        or identity.profile_time_ms >= 0
        or identity.own_erasure_cutoff_ms < erasure_cutoffs_ms[user_index]
    }


def read_identity(value: bytes) -> Identity:
    """Return the identity in the history `value`, or an empty one with the header's erasure cutoff."""
    content = read_first_section(value)
    return (
        decode_identity(content)
        if content
        else Identity(own_erasure_cutoff_ms=int(read_header(value)["erasure_cutoff_ms"]))
    )


def decode_events(values: PackedStrings) -> EventBatch:
    """Return every entry of the histories `values`, ordered by user and then oldest first."""
    integers, floats, first_index = decode_entries(*values)
    user_indices, starts, ends, times, kinds, positions, details_starts = integers[:, first_index:]
    ratings, weights = floats[:, first_index:]
    item_ids = PackedStrings.from_spans(values.data, starts, ends)
    details = PackedStrings.from_spans(values.data, details_starts, starts) if (details_starts < starts).any() else None
    return EventBatch(user_indices, item_ids, times, kinds, ratings, weights, positions, details)


def decode_undeleted_events(values: PackedStrings) -> EventBatch:
    """Return the views and ratings in `values` that no deletion covers, by user and then oldest first."""
    events = decode_events(values)
    if not (events.kinds == DELETE).any():
        return _drop_copies(events)
    _, pair_indices = np.unique(
        events.item_ids.compute_hashes() + events.user_indices.astype(np.uint64), return_inverse=True
    )
    indices = find_undeleted_events(
        pair_indices, events.times, events.kinds, events.get_positions(), events.get_type_codes()
    )
    return _drop_copies(events.select(indices))


def _drop_copies(events: EventBatch) -> EventBatch:
    """Return `events` without those that differ from the previous one only in their position.

    A history keeps both, such as an event and its exported copy, since a deletion may cover only one of them.
    """
    is_copy = events.times[1:] == events.times[:-1]
    if not is_copy.any():
        return events
    hashes = (events.item_ids.compute_hashes(), events.get_details().compute_hashes())
    for column in (events.user_indices, events.kinds, events.ratings, events.weights, *hashes):
        is_copy &= column[1:] == column[:-1]
    return events.select(np.flatnonzero(np.append(True, ~is_copy))) if is_copy.any() else events


def read_header(value: bytes) -> np.void:
    return np.frombuffer(value, HEADER, 1)[0]


def get_write_time_ms(value: bytes) -> int:
    """Return when the last event was applied to the history `value`, with a resolution of one second."""
    return int(read_header(value)["active"]) * 1000


def get_newest_entry_time_ms(value: bytes) -> int:
    """Return the time of the newest entry in the history `value`, or 0 if it has none."""
    data = PackedStrings.from_list([value]).data
    offset = find_first_entry(data, 0, len(data))
    return read_entry(data, offset, NO_POSITION).time if offset < len(data) else 0


def get_single_view_mask(merged: MergedHistories) -> np.ndarray:
    """Return, for each user, whether the history is only views of one item within a day, with no identity."""
    mask = np.diff(merged.indptr) == 1
    item_indices = merged.indptr[:-1][mask]
    mask[mask] = np.isnan(merged.ratings[item_indices]) & (
        merged.times[item_indices] - merged.first_times[item_indices] < DAY_MS
    )
    mask[list(merged.identities)] = False
    return mask
