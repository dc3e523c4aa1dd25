"""Resolves the settings that apply to one input."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import msgspec
import polars as pl

from warmstart.common.errors import UserError
from warmstart.schemas.inputs import (
    RECORD_KEY_PATH,
    EventTypes,
    FieldMapping,
    FileGroup,
    Files,
    Source,
    list_mapped_names,
)
from warmstart.schemas.settings import Settings

EXPORT_MARKER = ".warmstart-export"  # marker file in a directory that `export` wrote
_EXPORT_FILE_NAMES = ("items.jsonl", "ratings.jsonl")


class PandasFrame(Protocol):
    """The part of the pandas DataFrame interface that is used, so that pandas is not a dependency."""

    index: Any

    def reset_index(self) -> Any: ...


Input = str | PathLike[str] | pl.DataFrame | pl.LazyFrame | PandasFrame


class InputLayout(NamedTuple):
    """The resolved settings for reading one input."""

    kind: str  # a key of FIELDS
    columns: FieldMapping
    events: EventTypes  # the types and attributes of this kind of file
    files: Files  # text format options and the limit on skipped rows
    header: tuple[str, ...] = ()
    domain: str | None = None  # overrides the domain of every item
    default_domain: str | None = None  # for items without a domain
    id_prefix: str = ""
    is_export: bool = False
    declared_types: tuple[str, ...] = ()


def resolve_layout(input_source: Input, kind: str, settings: Settings) -> InputLayout:
    """Merge the settings for `input_source`.

    The first matching file group overrides that group's source, and both override [files].
    """
    path = get_input_path(input_source)
    if path and path.name.removesuffix(".gz") in _EXPORT_FILE_NAMES and (path.parent / EXPORT_MARKER).exists():
        # An export includes the ratings of deleted items, which training skips.
        return InputLayout(
            kind, {}, EventTypes(), Files(max_skipped=1), is_export=True, declared_types=tuple(settings.event_types)
        )
    files = settings.files
    group = next((group for group in files.groups if path and path.absolute().match(group.match)), FileGroup(match="*"))
    source = _find_group_source(group, kind, settings)
    # In [files], the event types apply to ratings and the attributes apply to items.
    type_sections = [
        section for section in (group, source, files) if section and (kind == "ratings" or section is source)
    ]
    attribute_sections = [
        section for section in (files, source, group) if section and (kind == "items" or section is source)
    ]
    type_section = next((section for section in type_sections if section.type_field is not None), EventTypes())
    events = EventTypes(
        type_field=type_section.type_field,
        types=type_section.types,
        hide=type_section.hide,
        unrated=next((section.unrated for section in type_sections if section.get_unrated_values()), ()),
        attributes={name: column for section in attribute_sections for name, column in section.attributes.items()},
    )
    text_options = ("encoding", "quote", "date_order", "list_separator")
    return InputLayout(
        kind,
        getattr(files, kind) | _get_source_columns(source) | getattr(group, kind),
        events,
        msgspec.structs.replace(
            files, **{name: group_value for name in text_options if (group_value := getattr(group, name)) is not None}
        ),
        group.header,
        group.domain,
        source.domain if source else None,
        group.id_prefix or (source.id_prefix if source else ""),
        declared_types=tuple(settings.event_types),
    )


def get_input_path(input_source: Input) -> Path | None:
    """Return the path of `input_source`, or None if it is a data frame."""
    return Path(input_source) if isinstance(input_source, str | PathLike) else None


def expand_part_files(inputs: Sequence[Input]) -> list[Input]:
    """Replace each Spark or Hive directory of text files in `inputs` with its part files.

    A directory of Parquet files remains one input.
    """
    expanded_inputs: list[Input] = []
    for input_source in inputs:
        path = get_input_path(input_source)
        parts = sorted(path.glob("part-*")) if path and path.is_dir() else []
        text_parts = [part for part in parts if part.suffix != ".parquet" and part.stat().st_size]
        expanded_inputs += text_parts or [input_source]
    return expanded_inputs


def _find_group_source(group: FileGroup, kind: str, settings: Settings) -> Source | None:
    if group.source is None:
        return None
    for source in settings.sources:
        if source.topic == group.source:
            return source if source.kind == kind else None
    raise UserError(f"The group of files {group.match} names the source {group.source}, which is not in `sources`.")


def _get_source_columns(source: Source | None) -> FieldMapping:
    """Return the field mapping of `source` for a file. Files have no message key, so key fields are columns."""
    fields = source.fields.items() if source else ()
    return {
        field: [name.removeprefix(f"{RECORD_KEY_PATH}.") for name in list_mapped_names(path)]
        for field, path in fields
        if path != RECORD_KEY_PATH
    }
