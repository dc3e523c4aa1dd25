"""Diagnoses why the item ids in one file do not match those in another."""

from collections.abc import Callable, Sequence

import polars as pl

from warmstart.offline.input.columns import ColumnSpec
from warmstart.offline.input.formats import read_batches
from warmstart.offline.input.layout import Input, InputLayout, get_input_path
from warmstart.offline.input.table import ROW_COLUMN, Table, quote_value
from warmstart.offline.input.videolectures import is_dataset_directory

_SAMPLE_IDS = 1000
_MIN_MATCH_FRACTION = 0.3  # fraction of the sampled ids that a diagnosis must explain

# Pairs of an id normaliser and the cause to report if it makes the ids match.
_ID_NORMALISERS: list[tuple[Callable[[pl.Series], pl.Series], str]] = [
    (lambda ids: ids.str.strip_chars_start("0"), "one file has lost the ids' leading zeros; export them as text"),
    (lambda ids: ids.str.replace(r"[.,]0+$", ""), "one file writes ids as decimals; export them as text"),
    (lambda ids: ids.str.to_lowercase(), "the ids differ in upper and lower case"),
    (lambda ids: ids.str.replace_all(r"[\W_]", ""), "the ids differ in spaces or punctuation"),
    (
        lambda ids: ids.str.replace(r"^\D*0*(\d+)$", "${1}"),
        "the ids have a prefix in one file only; `id_prefix` under [[files.groups]] adds one",
    ),
]


def diagnose_id_format(unknown_ids: pl.Series, known_ids: pl.Series) -> str:
    """Return a sentence that explains how `unknown_ids` differ in format from `known_ids`, or ""."""
    unknown_ids = unknown_ids.unique(maintain_order=True).head(_SAMPLE_IDS)
    for normalise, cause in _ID_NORMALISERS if len(unknown_ids) else ():
        normalised_ids = normalise(known_ids)
        matched_ids = unknown_ids.filter(normalise(unknown_ids).is_in(normalised_ids.implode()))
        if len(matched_ids) >= _MIN_MATCH_FRACTION * len(unknown_ids):
            intended_id = known_ids.filter(normalised_ids == normalise(matched_ids.head(1))[0])[0]
            return (
                f"It seems that {cause}: {quote_value(matched_ids[0])} is {quote_value(intended_id)} among the items."
            )
    return ""


def diagnose_id_column(unknown_ids: pl.Series, item_inputs: Sequence[tuple[Input, InputLayout]]) -> str:
    """Return a sentence that names the item column containing `unknown_ids`, or else gives general advice."""
    unknown_ids = unknown_ids.unique(maintain_order=True).head(_SAMPLE_IDS)
    for source, layout in item_inputs[:3]:
        path = get_input_path(source)
        if path and (is_dataset_directory(path) or not path.is_file()):  # a pipe cannot be read twice
            continue
        frame = next(read_batches(Table(str(path)), source, ColumnSpec(layout, lambda _: True), layout))
        for column in frame.drop(ROW_COLUMN):
            if unknown_ids.is_in(column.implode()).sum() >= _MIN_MATCH_FRACTION * len(unknown_ids):
                quoted_name = quote_value(column.name)
                return f"The items have these ids under {quoted_name}; name that as item_id under [files.items]."
    return "Check that the items are the whole catalogue, or leave out --items to take them from the ratings."
