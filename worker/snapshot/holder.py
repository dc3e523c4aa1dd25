"""Holds the current snapshot for all of a worker's threads."""

import threading
from collections.abc import Callable

from warmstart.common.errors import Unavailable
from warmstart.store.coordination.shared_state import SharedState
from warmstart.worker.snapshot.snapshot import Snapshot


class SnapshotHolder:
    """The loader's thread publishes snapshots here, and any thread can read the latest without a lock."""

    def __init__(self) -> None:
        self.update_requested = threading.Event()  # wakes the loader
        self._snapshot: Snapshot | None = None
        self._may_have_lost_data = False
        self._published = threading.Condition()
        self._listeners: list[Callable[[], None]] = []

    @property
    def has_snapshot(self) -> bool:
        return self._snapshot is not None

    @property
    def snapshot(self) -> Snapshot:
        """The latest snapshot. Raises `Unavailable` until the first is published."""
        return self.require_model()

    @property
    def may_have_lost_data(self) -> bool:
        """Whether Redis, and anything read from it, may lack removals that the fleet has already applied."""
        return self._may_have_lost_data

    def require_model(self) -> Snapshot:
        """Return the latest snapshot, or raise `Unavailable` if no model has been loaded yet."""
        if self._snapshot is None:
            raise Unavailable("The model has not been loaded yet.")
        return self._snapshot

    def record_data_loss_check(self, may_have_lost_data: bool) -> None:
        """Record the result of the latest check of Redis. Publishing a snapshot resets it."""
        self._may_have_lost_data = may_have_lost_data

    def add_listener(self, listener: Callable[[], None]) -> None:
        """Call `listener` on the loader's thread after each publication."""
        self._listeners.append(listener)

    def publish(self, snapshot: Snapshot) -> None:
        with self._published:
            self._snapshot = snapshot
            self._may_have_lost_data = False
            self._published.notify_all()
        for listener in self._listeners:
            listener()

    def wait_for_version(self, state: SharedState, catalogue_version: int, timeout_seconds: float) -> Snapshot:
        """Return the snapshot, waiting up to `timeout_seconds` for it to reach `catalogue_version`.

        After the timeout, an older snapshot is returned. Raises `Unavailable` while the catalogue is being
        restored, so that no removed item is listed. `state` is the shared state as the caller last read it.
        """

        def is_consistent() -> bool:
            is_newer = self.snapshot.catalogue_version > state.catalogue_version
            is_same_generation = self.snapshot.redis_generation == state.redis_generation
            return not self._may_have_lost_data and (is_same_generation or is_newer)

        def is_up_to_date() -> bool:
            return is_consistent() and self.snapshot.catalogue_version >= catalogue_version

        if not is_up_to_date():
            self.update_requested.set()
            with self._published:
                if not self._published.wait_for(is_up_to_date, timeout_seconds) and not is_consistent():
                    raise Unavailable("The catalogue is being restored from the changelog.")
        return self.snapshot
