"""Detects the format of an input and reads it as frames of text."""

import gzip
import io
import itertools
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from warmstart.common.errors import UserError
from warmstart.offline.input import records
from warmstart.offline.input.columns import ColumnSpec
from warmstart.offline.input.delimited import TextChunk, read_delimited
from warmstart.offline.input.layout import Input, InputLayout, get_input_path
from warmstart.offline.input.table import Table

_CHUNK_CHARACTERS = 1 << 22
_TABLE_METADATA_PATTERNS = {"Delta": "_delta_log", "Hudi": ".hoodie", "Iceberg": "metadata/*.metadata.json*"}
_decode_json = msgspec.json.Decoder().decode


def read_batches(table: Table, source: Input, column_spec: ColumnSpec, layout: InputLayout) -> Iterator[pl.DataFrame]:
    """Yield at least one frame, with only the columns that `column_spec` matches, under their source names."""
    pending: list[pl.DataFrame] = []
    for frame in _read_frames(table, source, column_spec, layout):
        if sum(pending_frame.height for pending_frame in pending) >= records.BATCH_ROWS:
            yield pl.concat(pending, how="diagonal")
            pending = []
        pending.append(frame)
    yield pl.concat(pending, how="diagonal")


def _read_frames(table: Table, source: Any, column_spec: ColumnSpec, layout: InputLayout) -> Iterable[pl.DataFrame]:
    if not (path := get_input_path(source)):
        frame = source if isinstance(source, pl.DataFrame | pl.LazyFrame) else records.convert_pandas_frame(source)
        return records.read_lazy_frame(table, frame.lazy(), column_spec)
    if not path.is_dir():
        return _read_file(table, path, column_spec, layout)
    # Spark names its metadata files with a leading _ or dot.
    relative_paths = (part.relative_to(path) for part in path.rglob("*.parquet") if part.is_file())
    parts = sorted(
        path / part for part in relative_paths if not any(name.startswith(("_", ".")) for name in part.parts)
    )
    _reject_managed_table(path, parts)
    if not parts:
        raise UserError(f"{path} is a directory, and not one of plain Parquet. Name its files, as in {path / '*.csv'}.")
    return _read_parquet(table, parts, column_spec)


def _reject_managed_table(path: Path, parts: list[Path]) -> None:
    """Raise UserError if any of `parts` belongs to a table format whose data files still hold deleted rows."""
    part_directories = {directory.resolve() for directory in {part.parent for part in parts}}
    for directory in sorted({path.resolve(), *part_directories}.union(*(leaf.parents for leaf in part_directories))):
        for format_name, pattern in _TABLE_METADATA_PATTERNS.items():
            if next(directory.glob(pattern), None):
                raise UserError(
                    f"{path} holds data files of the {format_name} table {directory}, which include deleted and "
                    "replaced rows. Export the table's current rows as plain Parquet, or pass them to warmstart.train "
                    "as a data frame."
                )


def _read_file(table: Table, path: Path, column_spec: ColumnSpec, layout: InputLayout) -> Iterator[pl.DataFrame]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    with open_decompressed(str(path)) as stream:
        magic_bytes = stream.peek(4)[:4]
        if magic_bytes == b"PAR1" or suffix == ".parquet":
            _reject_managed_table(path, [path])
            is_scannable = path.is_file() and not isinstance(stream, gzip.GzipFile)
            yield from _read_parquet(table, path if is_scannable else stream.read(), column_spec)
            return
        if magic_bytes in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
            raise UserError(f"{path} is a spreadsheet or a zip archive. Save it as CSV, or unpack it.")
        chunks = read_text_chunks(str(path), stream, layout.files.encoding)
        first_chunk = next(chunks, TextChunk(1, ""))
        first_character = first_chunk.text.lstrip()[:1]
        chunks = itertools.chain([first_chunk], chunks)
        if not first_character and not layout.is_export:
            raise UserError(f"{path} is empty. Export it again.")
        if first_character == "[" and suffix not in (".csv", ".tsv"):
            yield _read_json_array(table, "".join(chunk.text for chunk in chunks), column_spec)
        elif first_character == "{" or suffix in (".json", ".jsonl", ".ndjson"):
            yield from (
                records.convert_records(table, _parse_json_lines(table, chunk), column_spec) for chunk in chunks
            )
        else:
            yield from read_delimited(table, chunks, column_spec, layout.files.quote, layout.header)


@contextmanager
def open_decompressed(path: str) -> Iterator[Any]:
    """Open `path` as a binary stream, decompressing it if it is gzipped. Read errors become UserError."""
    try:
        with open(path, "rb") as stream:
            yield gzip.GzipFile(fileobj=stream) if stream.peek(2).startswith(b"\x1f\x8b") else stream
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is a damaged or incomplete gzip file ({error}). Copy it again.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def read_text_chunks(path: str, stream: Any, encoding: str) -> Iterator[TextChunk]:
    """Decode `stream` and yield it in chunks that end at a line boundary."""
    text_stream = io.TextIOWrapper(stream, encoding)
    line_number = 1
    try:
        while chunk := text_stream.read(_CHUNK_CHARACTERS) + text_stream.readline():
            yield TextChunk(line_number, chunk)
            line_number += chunk.count("\n")
    except UnicodeError as error:
        preceding_line_count = error.object[: error.start].count(b"\n") if isinstance(error, UnicodeDecodeError) else 0
        encoding_name = encoding.removesuffix("-sig").upper()
        raise UserError(
            f"{path}, line {line_number + preceding_line_count} or soon after, is not {encoding_name} text. Save "
            "it as UTF-8, or name its encoding under [files] in the settings, as in encoding = 'cp1252' or 'utf-16'."
        ) from None


def _parse_json_lines(table: Table, chunk: TextChunk) -> Iterator[tuple[int, Any]]:
    for line_number, line in enumerate(chunk.text.split("\n"), chunk.first_line_number):
        try:
            yield line_number, _decode_json(line)
        except (msgspec.DecodeError, RecursionError):
            if line.strip():
                table.record_outcome(line_number, "not JSON with one whole object on each line", line)


def _read_json_array(table: Table, text: str, column_spec: ColumnSpec) -> pl.DataFrame:
    table.unit = "record"
    try:
        return records.convert_records(table, enumerate(_decode_json(text), 1), column_spec)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UserError(f"{table.file_name} starts as a JSON array, but is not one: {error}.") from None


def _read_parquet(table: Table, source: Path | list[Path] | bytes, column_spec: ColumnSpec) -> Iterator[pl.DataFrame]:
    try:
        scan = pl.scan_parquet(source, glob=False, hive_partitioning=isinstance(source, list))
        scan.collect_schema()  # validates the footer
        uuid_columns = _find_uuid_columns(source[0] if isinstance(source, list) else source)
        yield from records.read_lazy_frame(table, scan, column_spec, uuid_columns)
    except (pl.exceptions.PolarsError, pa.ArrowException) as error:
        raise UserError(f"{table.file_name} cannot be read as Parquet: {str(error).splitlines()[0]}.") from None


def _find_uuid_columns(source: Path | bytes) -> set[str]:
    """Return the dotted paths of the columns with the logical type UUID, which Polars reads as plain binary."""
    schema = pq.read_metadata(pa.BufferReader(source) if isinstance(source, bytes) else source).schema
    return {column.path for column in schema if column.logical_type.type == "UUID"}
