"""Detects a new current version in the model directory, and records whether it was loaded or rejected."""

import logging
import math
import time
from collections.abc import Callable
from pathlib import Path

from warmstart.common.errors import Unavailable, UserError
from warmstart.ranking.model import versions
from warmstart.ranking.model.model import Model
from warmstart.schemas.settings import Settings
from warmstart.worker import metrics

_RETRY_SECONDS = 15  # a rejected model version may have been only partly copied
log = logging.getLogger(__name__)


class ModelWatcher:
    def __init__(self, settings: Settings) -> None:
        self.model_load_error: str | None = None  # why the current version was rejected
        self._model_directory = Path(settings.model)
        self._last_attempted_model: tuple[str, str] | None = None  # (version, checksum) last loaded or rejected
        self._retry_at = math.inf

    def is_model_swap_pending(self) -> bool:
        """Return whether the model directory's current version has been neither loaded nor rejected."""
        return versions.get_current_identity(self._model_directory) not in (None, self._last_attempted_model)

    def swap_model_if_due(self, loaded_model: Model, activate: Callable[[Model], None]) -> None:
        """Pass the directory's current model to `activate`, if it is new or due for a retry.

        If reading or activating it fails, `loaded_model` keeps serving and a retry is scheduled.
        `Unavailable` is propagated, since it says nothing about the model.
        """
        if not self.is_model_swap_pending() and time.monotonic() <= self._retry_at:
            return
        requested_model = versions.get_current_identity(self._model_directory)
        is_loaded = requested_model == (loaded_model.version, loaded_model.checksum)
        try:
            activate(loaded_model if is_loaded else versions.load_model(self._model_directory))
        except Unavailable:
            raise
        except Exception as error:
            is_user_error = isinstance(error, UserError)
            self._last_attempted_model = requested_model
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            metrics.model_rejected.set(1)
            self.model_load_error = str(error) if is_user_error else "The worker's log has the cause."
            log.error("Model %s keeps serving. %s", loaded_model.version, error, exc_info=not is_user_error)

    def record_loaded_model(self, model: Model) -> None:
        """Record that `model` is now serving, and export it in the metrics."""
        self._last_attempted_model = (model.version, model.checksum)
        self._retry_at = math.inf
        trained_at_seconds = model.description.trained_at / 1000
        metrics.model_info.clear()
        metrics.model_info.labels(model.version, model.description.training.ranker).set(1)
        metrics.model_trained_timestamp.set(trained_at_seconds)
        metrics.model_age_seconds.set_function(lambda: time.time() - trained_at_seconds)
        metrics.model_rejected.set(0)
        self.model_load_error = None
