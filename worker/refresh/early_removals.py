"""Deletes removed items from stored item lists while a long rewrite of those lists is running.

An affected list is shorter than usual until a scan ranks it again.
"""

import time
from collections.abc import Callable, Iterator

import numpy as np

from warmstart.schemas.lists import get_item_key
from warmstart.store import list_codec
from warmstart.store.redis.client import RedisClient
from warmstart.worker.snapshot.snapshot import Snapshot

REMOVAL_DELAY_CPU_SECONDS = 0.5  # how long a removal waits for the running scan to finish
_PAGE_SIZE = 4096


class EarlyRemover:
    """Applies removals during one scan of the item lists.

    `on_shortened` receives the rows whose stored lists no longer equal what was ranked for them.
    """

    def __init__(self, client: RedisClient, applied_version: int, on_shortened: Callable[[np.ndarray], None]) -> None:
        self._client = client
        self._on_shortened = on_shortened
        self.applied_version = applied_version
        """No item list contains an item that was removed up to this catalogue version."""
        self._removed_ids: set[bytes] = set()
        self._due_at = time.thread_time() + REMOVAL_DELAY_CPU_SECONDS

    def apply_removals(self, snapshot: Snapshot) -> Iterator[int]:
        """If due, delete the items that `snapshot` has unlisted from all stored item lists.

        Yields after each page, with the number of lists that were shortened.
        """
        if (started_at := time.thread_time()) < self._due_at or snapshot.catalogue_version <= self.applied_version:
            return
        if removed_ids := snapshot.get_unlisted_ids_after(self.applied_version):
            self._removed_ids.update(removed_ids)
            for start in range(0, snapshot.catalogue.size, _PAGE_SIZE):
                yield self._shorten_stored_lists(
                    snapshot, np.arange(start, min(start + _PAGE_SIZE, snapshot.catalogue.size))
                )
        self.applied_version = snapshot.catalogue_version
        now = time.thread_time()
        self._due_at = now + (now - started_at)  # leaves the scan half of the CPU time, however frequent removals are

    def strip_removed_items(self, rows: np.ndarray, lists: list[bytes]) -> list[bytes]:
        """Return `lists`, which the scan ranked from an earlier snapshot, without the items removed since."""
        shortened_lists = self._shorten_affected_lists(rows, lists)
        return [shortened_lists.get(index, value) for index, value in enumerate(lists)]

    def _shorten_stored_lists(self, snapshot: Snapshot, rows: np.ndarray) -> int:
        keys = [get_item_key(self._client.prefix, item_id) for item_id in snapshot.catalogue.ids.get_ids(rows)]
        if shortened_lists := self._shorten_affected_lists(
            rows, [value or b"" for value in self._client.get_many(keys)]
        ):
            self._client.set_many([keys[index] for index in shortened_lists], list(shortened_lists.values()))
        return len(shortened_lists)

    def _shorten_affected_lists(self, rows: np.ndarray, lists: list[bytes]) -> dict[int, bytes]:
        """Return index -> shortened value for each of `lists` that contains a removed item."""
        if indices := sorted(set(list_codec.find_values_containing(lists, list(self._removed_ids)))):
            self._on_shortened(rows[indices])
        return {index: list_codec.remove_ids(lists[index], self._removed_ids) for index in indices}
