"""Loads settings. In order of precedence: flags, environment variables, the settings file, defaults."""

import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect

from warmstart.common.errors import UserError
from warmstart.common.suggestions import format_suggestion
from warmstart.schemas import limits
from warmstart.schemas.settings import Settings

ENV_PREFIX = "WARMSTART_"
DEFAULT_SETTINGS_FILE = Path("warmstart.toml")
SETTING_FIELDS = {field.name: field for field in inspect.type_info(Settings).fields}  # type: ignore[attr-defined]
# Kubernetes sets these variables for a service whose name starts with "warmstart". They are ignored.
_SERVICE_LINK_PATTERN = re.compile(r"(.*_)?(service_host|service_port(_.*)?|port(_[0-9]+_(tcp|udp).*)?)")


def load_settings(
    flags: Mapping[str, str], environment: Mapping[str, str], config: str | None, **defaults: Any
) -> Settings:
    """Return settings from `flags`, `environment`, the file `config` and `defaults`, in that precedence."""
    variables = {
        name.removeprefix(ENV_PREFIX).lower(): value
        for name, value in environment.items()
        if name.startswith(ENV_PREFIX) and value
    }
    config_variable = variables.pop("config", None)
    path = Path(config or config_variable or DEFAULT_SETTINGS_FILE)
    values = defaults
    for name, value in (_read_settings_file(path) if config or config_variable or path.exists() else {}).items():
        values[name] = _validate_setting(name, value, f"{name} in {path}")
    for name, text in variables.items():
        if not _SERVICE_LINK_PATTERN.fullmatch(name):
            values[name] = _validate_setting(name, _parse_text_value(name, text), ENV_PREFIX + name.upper())
    for name, text in flags.items():
        values[name] = _validate_setting(name, _parse_text_value(name, text), f"--{name.replace('_', '-')}")
    return _build_settings(values)


def load_settings_with_overrides(overrides: Mapping[str, Any], config: str | os.PathLike[str] | None) -> Settings:
    """Load settings for the Python API, where `overrides` have the precedence of flags."""
    settings = load_settings({}, os.environ, None if config is None else os.fspath(config))
    converted = {name: _validate_setting(name, value, name) for name, value in overrides.items()}
    return _build_settings(msgspec.structs.asdict(settings) | converted)


def _build_settings(values: Mapping[str, Any]) -> Settings:
    """Return the settings with `values`, each valid on its own. Raises UserError if they contradict each other."""
    try:
        settings = Settings(**values)
        settings.validate_type_references()
    except ValueError as error:
        raise UserError(f"Invalid settings: {error}.") from None
    return settings


def _read_settings_file(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise UserError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML in UTF-8: {error}.") from None


def _flatten_type(type_info: Any) -> list[Any]:
    """Return `type_info` and all the msgspec types nested in it."""
    child_types = [getattr(type_info, name) for name in ("type", "item_type", "value_type") if hasattr(type_info, name)]
    child_types += [*getattr(type_info, "types", ()), *(field.type for field in getattr(type_info, "fields", ()))]
    return [type_info, *(nested_type for child_type in child_types for nested_type in _flatten_type(child_type))]


def get_choices(name: str) -> list[str]:
    """Return the allowed literal values of the setting `name`, or [] if it is not an enumeration."""
    return [
        value
        for nested_type in _flatten_type(SETTING_FIELDS[name].type)
        for value in getattr(nested_type, "values", ())
    ]


def _parse_text_value(name: str, text: str) -> Any:
    """Parse the `text` of a flag or variable: JSON for a table setting, comma-separated for a pair or a list."""
    type_classes = (
        {type(nested_type) for nested_type in _flatten_type(SETTING_FIELDS[name].type)}
        if name in SETTING_FIELDS
        else set()
    )
    if inspect.StructType in type_classes:
        try:
            return msgspec.json.decode(text)
        except msgspec.DecodeError as error:
            raise UserError(f"Outside the settings file, {name} is given as JSON: {error}.") from None
    is_list = type_classes & {inspect.TupleType, inspect.VarTupleType}
    return [element.strip() for element in text.split(",") if element.strip()] if is_list else text


def _validate_setting(name: str, value: Any, origin: str) -> Any:
    """Return `value` converted to the type of the setting `name`. `origin` names its source in a `UserError`."""
    if name not in SETTING_FIELDS:
        raise UserError(f"Unknown setting {origin}.{format_suggestion(name, SETTING_FIELDS)}")
    try:
        return getattr(msgspec.convert({name: value}, Settings, strict=False), name)
    except msgspec.ValidationError as error:
        message = str(error).removesuffix(f" - at `$.{name}`").replace("`$.", "`")
        message = message.replace(f"regex '^{limits.DOMAIN_PATTERN}$'", "a domain: lower-case letters, digits, - and _")
        if unknown_field := re.search(r"unknown field `(.*?)`", message):
            field_names = (
                field.name
                for nested_type in _flatten_type(SETTING_FIELDS[name].type)
                for field in getattr(nested_type, "fields", ())
            )
            hint = format_suggestion(unknown_field[1], field_names)
        else:
            hint = f" Choose from {', '.join(get_choices(name))}." if "enum" in message else ""
        full_stop = "" if message.endswith((".", "?")) else "."
        raise UserError(f"Invalid setting {origin}: {message}{full_stop}{hint}") from None
