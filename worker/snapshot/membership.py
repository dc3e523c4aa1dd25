"""Checks that this worker has the fleet's active model and settings. If not, it must write no list."""

import hashlib
import re
import time
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

import msgspec

from warmstart.ranking.model import versions
from warmstart.ranking.model.model import Model
from warmstart.schemas.rules import ItemListSettings
from warmstart.schemas.settings import Settings
from warmstart.schemas.times import DAY_MS
from warmstart.store.coordination import fleet
from warmstart.store.coordination.fleet import ConfigurationMismatch, WorkerConfiguration
from warmstart.store.coordination.shared_state import LEASE_MS
from warmstart.store.redis.client import RedisClient

LIST_AFFECTING_SETTINGS = (
    "list_size",
    "hide_seen",
    "new_days",
    "new_items",
    "history_size",
    "lists",
    "stored_lists",
    "attributes",
)
_RELEASE = version("warmstart")


def compute_fingerprint(model: Model, settings: Settings) -> str:
    """Return a hash of the model, the list-affecting settings and the release."""
    return hashlib.sha256(
        repr((_format_model_id(model), _serialise_list_settings(settings), _RELEASE)).encode()
    ).hexdigest()[:16]


class FleetMembership:
    """Registers this worker's configuration with the fleet, and explains a mismatch."""

    def __init__(self, settings: Settings, worker_id: str) -> None:
        self._settings = settings
        self.worker_id = worker_id
        self._redis_generation = ""
        self._had_settings_mismatch = False
        self._last_heartbeat_at = 0.0
        self._connected_since = 0.0

    def send_heartbeat(
        self, client: RedisClient, model: Model, redis_generation: str, domains: Iterable[str]
    ) -> str | ConfigurationMismatch | None:
        """Return this worker's term as item list writer, None if another has it, or a configuration mismatch."""
        settings = self._settings
        now = time.monotonic()
        sortable_release = "".join(f"{int(number):06d}" for number in re.findall(r"\d+", _RELEASE)[:3])
        local_configuration = WorkerConfiguration(
            fingerprint=compute_fingerprint(model, settings),
            model=_format_model_id(model),
            chosen_at=versions.get_activation_time(Path(settings.model), model),
            settings=_serialise_list_settings(settings),
            release=_RELEASE,
            precedence=f"{settings.settings_version:020d}{sortable_release}",
        )
        # An outage expires the other workers' lease too, so a mismatched worker lets them reconnect first.
        if now - self._last_heartbeat_at > LEASE_MS / 2000 or redis_generation != self._redis_generation:
            self._connected_since = now
            self._redis_generation = redis_generation
        may_take_over = not self._had_settings_mismatch or now - self._connected_since > LEASE_MS / 1000
        response = fleet.send_heartbeat(client, self.worker_id, local_configuration, domains, may_take_over)
        self._last_heartbeat_at = now
        self._had_settings_mismatch = isinstance(response, ConfigurationMismatch) and response.component == "settings"
        return response

    def describe_mismatch(self, mismatch: ConfigurationMismatch, model: Model) -> str:
        """Return a message that names the cause of `mismatch` and how to resolve it."""
        active = mismatch.active_configuration
        model_directory = self._settings.model
        if active is None:
            return "The workers whose settings were active before Redis lost its state have not reconnected yet."
        if mismatch.component == "model":
            return (
                f"The active model is {active.model}, which was made current later than model "
                f"{_format_model_id(model)} in {model_directory}. Update that directory, or activate its model with "
                f"`warmstart model use {model.version}`."
            )
        local_settings, active_settings = (
            msgspec.json.decode(text) for text in (_serialise_list_settings(self._settings), active.settings)
        )
        differing_names = [
            name for name in local_settings | active_settings if local_settings.get(name) != active_settings.get(name)
        ]
        if not differing_names:
            return f"Workers of release {active.release} are still running, and this one is of release {_RELEASE}."
        return (
            f"This worker's settings and the active settings differ in {', '.join(differing_names)}. "
            "Give this worker the others' settings. To change them on purpose, stop the others, "
            "or start this one with a higher `settings_version`."
        )


def _format_model_id(model: Model) -> str:
    return f"{model.version} ({model.checksum[:12]})"


def _serialise_list_settings(settings: Settings) -> str:
    """Return the list-affecting settings as canonical JSON."""
    values = {name: getattr(settings, name) for name in LIST_AFFECTING_SETTINGS} | {
        "new_days": float(settings.new_days)
    }
    values["impression_days"] = settings.impression_retention_ms / DAY_MS
    values["the order of variants"] = {
        name: [*list_settings.variants] for name, list_settings in settings.lists.items() if list_settings.variants
    }
    if settings.item_lists != ItemListSettings():  # absent by default, so that earlier releases' digests stay valid
        values["item_lists"] = settings.item_lists
    return msgspec.json.encode(values, order="sorted").decode()
