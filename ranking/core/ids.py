"""The mapping between item ids and rows, held in arrays that kernels can read and files can store."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from warmstart.common.kernels import kernel
from warmstart.common.packed_strings import PackedStrings, hash_bytes


class IdTable(NamedTuple):
    """Ids in UTF-8, with an open-addressing hash table from id to row."""

    data: np.ndarray  # uint8
    indptr: np.ndarray  # int64 (rows + 1,)
    hashes: np.ndarray  # uint64 (rows,); unlike the row of a streamed item, the same on every worker
    slots: np.ndarray  # int32, a power of two long; -1 is empty

    @staticmethod
    def from_ids(ids: Sequence[str]) -> "IdTable":
        empty = IdTable(*PackedStrings.from_list([]), np.empty(0, np.uint64), np.full(2, -1, np.int32))
        return empty.with_ids(ids)

    @property
    def size(self) -> int:
        return len(self.hashes)

    def with_ids(self, ids: Sequence[str]) -> "IdTable":
        """Return a table with `ids` appended in the next rows. They must be distinct and not yet present."""
        if not ids:
            return self
        added = PackedStrings.from_list([item_id.encode() for item_id in ids])
        hashes = np.concatenate([self.hashes, added.compute_hashes()])
        if 2 * len(hashes) <= len(self.slots):
            slots = self.slots.copy()
            first_row = self.size
        else:
            slots = np.full(1 << (2 * len(hashes)).bit_length(), -1, np.int32)
            first_row = 0
        _insert_rows(slots, hashes, first_row)
        return IdTable(*PackedStrings(self.data, self.indptr).concatenate(added), hashes, slots)

    def get_rows(self, ids: Sequence[str]) -> np.ndarray:
        """Return the int32 row of each of `ids`, or -1 for an unknown id."""
        data, indptr = PackedStrings.from_list([item_id.encode() for item_id in ids])
        return self.find_encoded(data, indptr[:-1], indptr[1:])

    def find_encoded(self, data: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Return the row of each UTF-8 id at `data[starts[n]:ends[n]]`, or -1 for an unknown id."""
        return self.find_hashes(hash_ids(data, starts, ends))

    def find_hashes(self, hashes: np.ndarray) -> np.ndarray:
        """Return the row of the id with each of `hashes`, or -1 for an unknown hash."""
        return _find_rows(self.hashes, self.slots, hashes)

    def get_id(self, row: int) -> str:
        return PackedStrings(self.data, self.indptr).get_bytes(row).decode()

    def get_ids(self, rows: np.ndarray) -> list[str]:
        data = self.data.data
        starts = self.indptr[rows].tolist()
        ends = self.indptr[rows + 1].tolist()
        return [str(data[start:end], "utf-8") for start, end in zip(starts, ends, strict=True)]


@kernel()
def _insert_rows(slots: np.ndarray, hashes: np.ndarray, first_row: int) -> None:
    """Insert the rows from `first_row` onwards into `slots`, with linear probing."""
    mask = len(slots) - 1
    for row in range(first_row, len(hashes)):
        slot = np.int64(hashes[row]) & mask
        while slots[slot] >= 0:
            slot = (slot + 1) & mask
        slots[slot] = row


@kernel()
def hash_ids(data: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return the uint64 hash of each id at `data[starts[n]:ends[n]]`."""
    hashes = np.empty(len(starts), np.uint64)
    for n in range(len(hashes)):
        hashes[n] = hash_bytes(data, starts[n], ends[n])
    return hashes


@kernel()
def _find_rows(hashes: np.ndarray, slots: np.ndarray, query_hashes: np.ndarray) -> np.ndarray:
    # Equal 64-bit hashes are treated as equal ids, which saves two cache misses per id. Separate loops let the
    # processor overlap the remaining misses.
    mask = len(slots) - 1
    rows = np.empty(len(query_hashes), np.int32)
    for n in range(len(rows)):
        rows[n] = slots[np.int64(query_hashes[n]) & mask]
    for n in range(len(rows)):
        slot = np.int64(query_hashes[n]) & mask
        while rows[n] >= 0 and hashes[rows[n]] != query_hashes[n]:
            slot = (slot + 1) & mask
            rows[n] = slots[slot]
    return rows
