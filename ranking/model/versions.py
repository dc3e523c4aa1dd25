"""The model directory: numbered, immutable versions and a pointer to the current one."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from warmstart.common.errors import UserError
from warmstart.ranking.model import serialisation
from warmstart.ranking.model.migrations import upgrade_description, upgrade_values
from warmstart.ranking.model.model import Description, Model
from warmstart.schemas.times import get_current_time_ms

FORMAT = 3
POINTER_FILE = "current"
_HISTORY_FILE = "previous"  # the versions that were current before, oldest first
_ACTIVATION_FILE = "chosen"  # when the current version was activated, with its number and checksum
_MANIFEST_FILE = "manifest.json"
_CHECKSUM_FILE = "manifest.sha256"


class Manifest(msgspec.Struct):
    format: int
    description: Description
    files: dict[str, str]  # SHA-256 by file name


def list_versions(directory: Path) -> list[str]:
    return sorted((path.name for path in directory.glob("[0-9]*") if path.name.isdecimal()), key=int)


def get_current_version(directory: Path) -> str:
    try:
        return (directory / POINTER_FILE).read_text(errors="replace").strip()
    except OSError as error:
        raise UserError(
            f"No model in {directory} ({error.strerror}). Run `warmstart train --out {directory}`."
        ) from None


def get_current_identity(directory: Path) -> tuple[str, str] | None:
    """Return the current version and its recorded checksum without verifying it, or None without a pointer."""
    try:
        version = get_current_version(directory)
        return version, (directory / version / _CHECKSUM_FILE).read_text(errors="replace").strip()
    except UserError:
        return None
    except (OSError, ValueError):
        return version, ""


def get_activation_time(directory: Path, model: Model) -> int:
    """Return when a command last made `model` current, or its training time if `directory` has no record."""
    activated_ms, activation = _read_activation(directory)
    return activated_ms if activation == [model.version, model.checksum] else model.description.trained_at


def save_model(model: Model, directory: Path) -> str:
    """Atomically add `model` as a new version and return its number. It does not become current."""
    with _lock_directory(directory):
        staging_directory = directory / ".draft"
        shutil.rmtree(staging_directory, ignore_errors=True)
        staging_directory.mkdir()
        paths = [
            serialisation.write_value(staging_directory, name, value) for name, value in model.to_flat_values().items()
        ]
        manifest = Manifest(FORMAT, model.description, {path.name: serialisation.hash_path(path) for path in paths})
        (staging_directory / _MANIFEST_FILE).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)))
        (staging_directory / _CHECKSUM_FILE).write_text(serialisation.hash_path(staging_directory / _MANIFEST_FILE))
        _fsync_paths(*staging_directory.iterdir(), staging_directory)
        version = str(max(map(int, list_versions(directory)), default=0) + 1)
        staging_directory.rename(directory / version)
        _fsync_paths(directory)
    return version


def activate_version(directory: Path, version: str) -> None:
    """Verify `version` by loading it, and make it current."""
    with _lock_directory(directory):
        load_model(directory, version)
        previous = [get_current_version(directory)] if (directory / POINTER_FILE).exists() else []
        _write_pointer(directory, version, _read_history(directory) + previous)


def publish_model(model: Model, directory: Path, keep: int) -> str:
    """Add `model` as a new version, make it current, and prune `directory` to `keep` versions."""
    version = save_model(model, directory)
    activate_version(directory, version)
    prune_versions(directory, keep)
    return version


def get_default_domain(directory: Path) -> str | None:
    """Return the current model's default domain, or None without a model.

    Streamed items without a domain must stay in the domain that the first model assigned them.
    """
    if not (directory / POINTER_FILE).exists():
        return None
    return read_manifest(directory, get_current_version(directory)).description.default_domain


def roll_back(directory: Path) -> str:
    """Reactivate the version that was current before this one, and return its number."""
    current_version = get_current_version(directory)
    with _lock_directory(directory):
        history = [version for version in _read_history(directory) if version != current_version]
        if not history:
            raise UserError(f"No earlier version was current in {directory}. Name one with `warmstart model use`.")
        load_model(directory, history[-1])
        _write_pointer(directory, history[-1], history[:-1])
    return history[-1]


def prune_versions(directory: Path, keep: int) -> None:
    """Delete all versions but the newest `keep`, the current one and the target of a rollback."""
    with _lock_directory(directory):
        retained = {*list_versions(directory)[-keep:], get_current_version(directory), *_read_history(directory)[-1:]}
        for version in set(list_versions(directory)) - retained:
            shutil.rmtree(directory / version)


def read_manifest(directory: Path, version: str) -> Manifest:
    return _read_verified_manifest(directory, version)[0]


def _read_verified_manifest(directory: Path, version: str) -> tuple[Manifest, str]:
    """Return the manifest of `version` and its checksum."""
    if version not in list_versions(directory):
        available = ", ".join(list_versions(directory)) or "none"
        raise UserError(f"{directory} has no model version {version[:40]!r}. It has: {available}.")
    path = directory / version
    with _wrap_model_errors(path):
        stored_format = msgspec.json.decode((path / _MANIFEST_FILE).read_bytes(), type=dict[str, Any]).get("format")
        if stored_format not in range(1, FORMAT + 1):
            raise UserError(
                f"Model {path} has format {stored_format}, and this release reads 1 to {FORMAT}. Upgrade Warmstart."
            )
        checksum = (path / _CHECKSUM_FILE).read_text().strip()
        manifest_bytes = serialisation.read_verified_bytes(path / _MANIFEST_FILE, checksum)
        return msgspec.json.decode(manifest_bytes, type=Manifest), checksum


def load_model(directory: Path, version: str | None = None) -> Model:
    """Verify and load `version`, by default the current one. The model does not need `directory` afterwards."""
    version = version or get_current_version(directory)
    manifest, checksum = _read_verified_manifest(directory, version)
    path = directory / version
    with _wrap_model_errors(path):
        values = {
            Path(name).stem: serialisation.read_value(path / name, sha256) for name, sha256 in manifest.files.items()
        }
        parts = serialisation.assemble_fields(Model, upgrade_values(values, manifest.format))
        return Model(
            upgrade_description(manifest.description, manifest.format), **parts, version=version, checksum=checksum
        )


def _read_history(directory: Path) -> list[str]:
    """Return the previously current versions that still exist, oldest first."""
    recorded = (directory / _HISTORY_FILE).read_text().split() if (directory / _HISTORY_FILE).exists() else []
    return [version for version in recorded if (directory / version).is_dir()]


def _read_activation(directory: Path) -> tuple[int, list[str]]:
    """Return the last activation's time and [version, checksum]. A renumbered copy has the same checksum."""
    try:
        activated_ms, *activation = (directory / _ACTIVATION_FILE).read_text().split()
        return int(activated_ms), activation
    except (OSError, ValueError):
        return 0, []


def _write_pointer(directory: Path, version: str, history: list[str]) -> None:
    """Replace the history, activation and pointer files in that order, each by an atomic rename."""
    activation = [
        str(max(get_current_time_ms(), _read_activation(directory)[0] + 1)),
        version,
        (directory / version / _CHECKSUM_FILE).read_text().strip(),
    ]
    earlier = [entry for entry in history if entry != version]
    for name, lines in ((_HISTORY_FILE, earlier), (_ACTIVATION_FILE, activation), (POINTER_FILE, [version])):
        temporary_path = directory / f".{name}"
        temporary_path.write_text("".join(f"{line}\n" for line in lines))
        _fsync_paths(temporary_path)
        temporary_path.rename(directory / name)
    _fsync_paths(directory)


def _fsync_paths(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


@contextmanager
def _wrap_model_errors(path: Path) -> Iterator[None]:
    """Convert read and decode errors into a `UserError` that names the model at `path`."""
    try:
        yield
    except (OSError, ValueError, TypeError, msgspec.DecodeError) as error:
        raise UserError(f"Model {path} is damaged: {error}. Copy it again, or use another version.") from None


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with (directory / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
    except OSError as error:
        raise UserError(f"Cannot write models in {directory}: {error.strerror}.") from None
