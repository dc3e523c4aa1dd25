"""Serialisation of model parts to files and back, driven by their type annotations.

A named tuple's fields get dotted names, such as `items.ids.hashes`. An array is a .npy file, text a .txt
file, and anything else JSON. A field that is None has no file, and one without files takes its default.
"""

import hashlib
import io
from collections.abc import Mapping
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_type_hints

import msgspec
import numpy as np

from warmstart.ranking.model import shared_arrays

FlatValues = dict[str, Any]  # by dotted name
_MIN_SHARED_BYTES = 1 << 20


def flatten_parts(parts: Mapping[str, Any]) -> FlatValues:
    """Return the leaf values of nested named tuples by dotted name, omitting None."""
    values: FlatValues = {}
    for name, part in parts.items():
        if hasattr(part, "_fields"):
            values |= {f"{name}.{key}": value for key, value in flatten_parts(part._asdict()).items()}
        elif part is not None:
            values[name] = part
    return values


def assemble_fields(part_type: type, values: FlatValues) -> dict[str, Any]:
    """Return the constructor arguments for `part_type`, a dataclass or named tuple, from flat `values`."""
    fields = {}
    for name, hint in get_type_hints(part_type).items():
        hint = get_args(hint)[0] if isinstance(hint, UnionType) else hint
        prefix = f"{name}."
        nested_values = {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
        if nested_values:
            fields[name] = hint(**assemble_fields(hint, nested_values))
        elif name in values:
            fields[name] = values[name] if hint is np.ndarray else msgspec.convert(values[name], hint)
    return fields


def write_value(directory: Path, name: str, value: Any) -> Path:
    """Write `value` to `directory` as `name` plus the suffix for its type, and return the path."""
    if isinstance(value, np.ndarray):
        np.save(path := directory / f"{name}.npy", value, allow_pickle=False)
    elif isinstance(value, str):
        (path := directory / f"{name}.txt").write_bytes(value.encode())
    else:
        (path := directory / f"{name}.json").write_bytes(msgspec.json.encode(value))
    return path


def read_value(path: Path, checksum: str) -> Any:
    """Return the value in `path`, whose SHA-256 must equal `checksum`. It is independent of the file afterwards."""
    if path.suffix == ".npy" and path.stat().st_size >= _MIN_SHARED_BYTES:
        _verify_checksum(path, hash_path(path), checksum)  # another process's shared copy must not mask corruption here
        if (shared := shared_arrays.map_shared_array(path, checksum)) is not None:
            return shared
    data = read_verified_bytes(path, checksum)
    if path.suffix == ".npy":
        return np.load(io.BytesIO(data))
    return data.decode() if path.suffix == ".txt" else msgspec.json.decode(data)


def read_verified_bytes(path: Path, checksum: str) -> bytes:
    data = path.read_bytes()
    _verify_checksum(path, hashlib.sha256(data).hexdigest(), checksum)
    return data


def hash_path(path: Path) -> str:
    with path.open("rb") as file:
        return shared_arrays.hash_file(file)


def _verify_checksum(path: Path, actual: str, expected: str) -> None:
    if actual != expected:
        raise ValueError(f"{path.name} does not match its checksum")
