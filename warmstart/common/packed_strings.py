"""Byte strings packed into two arrays, for use in compiled kernels and stored formats."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from warmstart.common.kernels import kernel


class PackedStrings(NamedTuple):
    """Concatenated byte strings: string n is `data[indptr[n]:indptr[n + 1]]`."""

    data: np.ndarray  # uint8
    indptr: np.ndarray  # int64 (strings + 1,)

    @staticmethod
    def from_list(values: Sequence[bytes]) -> "PackedStrings":
        indptr = np.fromiter(accumulate(map(len, values), initial=0), np.int64, len(values) + 1)
        return PackedStrings(np.frombuffer(bytearray().join(values), np.uint8), indptr)

    @staticmethod
    def from_spans(data: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> "PackedStrings":
        """Pack a copy of each span `data[starts[n]:ends[n]]`."""
        indptr = np.append(0, np.cumsum(ends - starts))
        return PackedStrings(_gather_spans(data, starts, indptr), indptr)

    def get_bytes(self, index: int) -> bytes:
        return self.data[self.indptr[index] : self.indptr[index + 1]].tobytes()

    def to_list(self) -> list[bytes]:
        indptr = self.indptr.tolist()
        data = self.data[: indptr[-1]].tobytes()
        return list(map(data.__getitem__, map(slice, indptr, indptr[1:])))

    def concatenate(self, other: "PackedStrings") -> "PackedStrings":
        indptr = np.concatenate([self.indptr, other.indptr[1:] + self.indptr[-1]])
        return PackedStrings(np.concatenate([self.data, other.data]), indptr)

    def compute_hashes(self) -> np.ndarray:
        """Return the uint64 `hash_bytes` value of each string."""
        return _hash_all(self.data, self.indptr)


@kernel()
def hash_bytes(data: np.ndarray, start: int, end: int) -> np.uint64:
    """Hash `data[start:end]` with FNV-1a and a final mix. Stored models and histories depend on the result."""
    value = np.uint64(0xCBF29CE484222325)
    for n in range(start, end):
        value = (value ^ np.uint64(data[np.uint64(n)])) * np.uint64(0x100000001B3)
    value = (value ^ (value >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return value ^ (value >> np.uint64(29))


@kernel()
def _hash_all(data: np.ndarray, indptr: np.ndarray) -> np.ndarray:
    hashes = np.empty(len(indptr) - 1, np.uint64)
    for n in range(len(hashes)):
        hashes[n] = hash_bytes(data, indptr[n], indptr[n + 1])
    return hashes


@kernel()
def _gather_spans(data: np.ndarray, starts: np.ndarray, indptr: np.ndarray) -> np.ndarray:
    gathered = np.empty(indptr[-1], np.uint8)
    for n, start in enumerate(starts):
        for offset in range(indptr[n], indptr[n + 1]):
            gathered[offset] = data[start + offset - indptr[n]]
    return gathered
