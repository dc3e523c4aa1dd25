"""Logs the start and end of the scans over stored lists, which all workers share."""

import logging
import time

from warmstart.store.users.user_scans import ScanProgress

log = logging.getLogger(__name__)


class ScanLogger:
    """Logs a full rewrite, which follows a model swap or data loss, at the info level.

    A refresh can follow any event, so it is logged at the debug level.
    """

    def __init__(self) -> None:
        self._started_at: dict[tuple[str, str], float] = {}  # monotonic time by (scan type, kind of list)

    def log_transitions(self, progress: ScanProgress) -> None:
        """Log each scan that has started or finished since the previous call."""
        state = progress.state
        for list_kind, version in progress.get_completed_versions().items():
            self._log_transition(logging.INFO, "full rewrite", list_kind, version < state.model_swap_version)
            self._log_transition(logging.DEBUG, "refresh", list_kind, version < state.target_version)

    def _log_transition(self, level: int, scan_type: str, list_kind: str, is_running: bool) -> None:
        key = (scan_type, list_kind)
        if is_running and key not in self._started_at:
            self._started_at[key] = time.monotonic()
            log.log(level, "Started a %s of the lists of %s.", scan_type, list_kind.replace("_", " "))
        elif not is_running and key in self._started_at:
            elapsed_seconds = time.monotonic() - self._started_at.pop(key)
            log.log(
                level,
                "Finished the %s of the lists of %s in %.1f s.",
                scan_type,
                list_kind.replace("_", " "),
                elapsed_seconds,
            )
