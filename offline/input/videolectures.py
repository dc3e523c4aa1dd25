"""Reads the VideoLectures.Net challenge dataset (ECML/PKDD 2011) as items, pairs and hierarchy."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from warmstart.common.errors import UserError
from warmstart.offline.input.formats import open_decompressed, read_text_chunks
from warmstart.offline.input.table import ROW_COLUMN, Table

_LECTURE_FILES = ("lectures_train.csv", "lectures_test.csv")
# The files are MySQL dumps with one row per line. CSV readers do not support their backslash escapes.
_CELL_PATTERN = re.compile(r"(?:^|,)(?:'((?:[^'\\]|\\.|'')*+)'|([^,]*))")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "0": "", "Z": "", "b": ""}


def is_dataset_directory(path: Path) -> bool:
    return any((path / name).is_file() for name in _LECTURE_FILES)


def read_table(directory: Path, kind: str, encoding: str) -> Table:
    """Read the "items", "pairs" or "hierarchy" table, as `kind` selects, from `directory`."""
    table = Table(str(directory), unit="record")

    def read_optional_file(name: str, *columns: str) -> list[list[Any]]:
        if not (directory / name).exists():
            table.notes.append(f"{name} is not in the directory")
            return []
        return _read_dump_rows(str(directory / name), columns, encoding)

    records: list[list[Any]]
    if kind == "pairs":
        table.columns = ["lecture1_id", "lecture2_id", "frequency"]
        records = read_optional_file("pairs.csv", *table.columns)
    elif kind == "hierarchy":
        table.columns = ["field", "child", "parent"]
        categories = read_optional_file("categories.csv", "id", "name", "parent_id")
        category_names = {category_id: name for category_id, name, _ in categories}
        records = [
            ["categories", child, category_names[parent_id]]
            for _, child, parent_id in categories
            if parent_id in category_names
        ]
        records += [
            ["parent", event, parent_id]
            for event, parent_id in read_optional_file("events.csv", "id", "parent_id")
            if parent_id
        ]
    elif kind == "items":
        category_names = {row[0]: row[1] for row in read_optional_file("categories.csv", "id", "name")}
        authors = defaultdict(list)
        labels = defaultdict(list)
        for author, lecture in read_optional_file("authors_lectures.csv", "author_id", "lecture_id"):
            authors[lecture].append(author)
        for category, lecture in read_optional_file("categories_lectures.csv", "category_id", "lecture_id"):
            labels[lecture].append(category_names.get(category, category))
        lecture_columns = ["id", "type", "language", "parent_id", "pub_date", "name", "description"]
        table.columns = [*lecture_columns, "authors", "categories", "domain"]
        records = [
            [
                *row,
                *(msgspec.json.encode(values_by_lecture[row[0]]).decode() for values_by_lecture in (authors, labels)),
                "lectures",
            ]
            for file in _LECTURE_FILES
            for row in read_optional_file(file, *lecture_columns)
        ]
    else:
        raise UserError(f"{directory} has no {kind}. Give the VideoLectures.Net directory as --items.")
    frame = pl.DataFrame(records, dict.fromkeys(table.columns, pl.String), orient="row")
    table.frame = frame.with_row_index(ROW_COLUMN, 1).cast({ROW_COLUMN: pl.Int64})
    return table


def _read_dump_rows(path: str, columns: tuple[str, ...], encoding: str) -> list[list[Any]]:
    with open_decompressed(path) as stream:
        header, *lines = "".join(chunk.text for chunk in read_text_chunks(path, stream, encoding)).split("\n")
    names = header.strip().removeprefix("#").split(",")
    if missing := [column for column in columns if column not in names]:
        raise UserError(f"{path} has no column {missing[0]}. Use the challenge's files as they were published.")
    rows = []
    indices = [names.index(column) for column in columns]
    for line_number, line in enumerate(lines, 2):
        cells = _CELL_PATTERN.findall(line)
        if len(cells) == len(names):
            rows.append([_unescape_cell(*cells[index]) for index in indices])
        elif line.strip():
            raise UserError(f"{path}, line {line_number}, has {len(cells)} cells, but the header has {len(names)}.")
    return rows


def _unescape_cell(quoted: str, unquoted: str) -> str | None:
    text = re.sub(r"\\(.)|'(')", lambda match: match[2] or _ESCAPES.get(match[1], match[1]), quoted)
    return None if unquoted == "NULL" else text or unquoted
