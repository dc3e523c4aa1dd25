"""The base class for background threads that repeat one step and retry while a dependency is down."""

import logging
import math
import threading
import time
from collections.abc import Callable

from warmstart.common.errors import Unavailable

RETRY_SECONDS = 0.5
log = logging.getLogger(__name__)


class BackgroundJob:
    """Calls `run_step` in a loop on a daemon thread. Subclasses implement `run_step`."""

    def __init__(self, wake_event: threading.Event | None = None) -> None:
        """Setting `wake_event`, if one is given, has the same effect as calling `wake`."""
        self.waiting_for: str | None = None  # the `Unavailable` message of the last step, if it failed
        self._wake_event = wake_event or threading.Event()
        self._step_started_at = math.inf

    def run_step(self) -> float:
        """Do one unit of work, and return the seconds to sleep unless `wake` is called."""
        raise NotImplementedError

    def get_busy_seconds(self) -> float:
        """Return how long the current step has been running, or a negative number between steps."""
        return time.monotonic() - self._step_started_at

    def wake(self) -> None:
        self._wake_event.set()

    def start(self, on_crash: Callable[[BaseException], None]) -> None:
        """Start the thread. Any exception other than `Unavailable` ends it and is passed to `on_crash`."""
        threading.Thread(target=self._run_loop, args=(on_crash,), name=type(self).__name__, daemon=True).start()

    def _run_loop(self, on_crash: Callable[[BaseException], None]) -> None:
        while True:
            self._wake_event.clear()
            self._step_started_at = time.monotonic()
            try:
                sleep_seconds = self.run_step()
                self.waiting_for = None
            except Unavailable as error:
                log.warning("%s will retry. %s", type(self).__name__, error)
                sleep_seconds = RETRY_SECONDS
                self.waiting_for = str(error)
            except BaseException as error:
                return on_crash(error)
            self._step_started_at = math.inf
            self._wake_event.wait(sleep_seconds)
