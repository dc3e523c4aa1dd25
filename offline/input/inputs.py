"""Reads items and ratings together, for both training and `send`."""

from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from warmstart.offline.input.fields import read_fields
from warmstart.offline.input.implied_items import ImpliedItemCollector
from warmstart.offline.input.items import ItemRows, read_items
from warmstart.offline.input.layout import Input, InputLayout, expand_part_files, get_input_path, resolve_layout
from warmstart.offline.input.ratings import read_ratings
from warmstart.offline.input.skip_limit import check_skip_limits
from warmstart.offline.input.table import Table
from warmstart.offline.input.variants import find_unused_sku_column, is_variant_column
from warmstart.ranking.model import versions
from warmstart.schemas.inputs import normalise_name
from warmstart.schemas.settings import Settings


class ParsedInputs(NamedTuple):
    items: ItemRows
    ratings: list[tuple[Table, InputLayout]]
    item_inputs: list[tuple[Input, InputLayout]]  # the inputs that contain only items


def read_inputs(
    settings: Settings,
    items: Sequence[Input],
    ratings: Sequence[Input],
    on_ratings_batch: Callable[[Table], object],
    needs_items: bool = True,
) -> ParsedInputs:
    """Read `items` and `ratings`, calling `on_ratings_batch` with each batch of ratings.

    Items are also derived from a ratings input that is listed in `items` too, and from every ratings
    input if `items` is empty and `needs_items` is true.
    """
    items = expand_part_files(items)
    ratings = expand_part_files(ratings)
    item_input_keys, rating_input_keys = ({_get_input_key(source) for source in inputs} for inputs in (items, ratings))
    item_inputs = [
        (source, resolve_layout(source, "items", settings))
        for source in items
        if _get_input_key(source) not in rating_input_keys
    ]
    item_tables = [(read_fields(source, layout, is_variant_column), layout) for source, layout in item_inputs]
    collectors: dict[str, ImpliedItemCollector] = {}
    rating_tables = []
    for source in ratings:
        layout = resolve_layout(source, "ratings", settings)
        collector = None
        if _get_input_key(source) in item_input_keys or (needs_items and not items):
            item_layout = resolve_layout(source, "items", settings)
            collector = collectors.setdefault(repr(item_layout), ImpliedItemCollector(item_layout))
        for table in read_ratings(
            source, layout, settings, collector.is_metadata_column if collector else lambda _: False
        ):
            if collector:
                collector.add_batch(table)
            on_ratings_batch(table)
        rating_tables.append((table, layout))
    has_sku_orders = any(
        normalise_name(table.source_columns.get("item_id", "")) == "lineitemsku" for table, _ in rating_tables
    )
    for index, (source, layout) in enumerate(item_inputs):
        # Shopify's orders name variants by SKU, so the items must too, also when they are sent on their own later.
        if "item_id" not in layout.columns and (sku_column := find_unused_sku_column(item_tables[index][0])):
            layout = layout._replace(columns=layout.columns | {"item_id": sku_column})
            table = read_fields(source, layout, is_variant_column)
            if has_sku_orders or (not needs_items and _is_any_item_trained(table, Path(settings.model))):
                item_tables[index] = (table, layout)
    check_skip_limits(rating_tables)
    return ParsedInputs(
        read_items(chain(item_tables, (collector.build_table() for collector in collectors.values()))),
        rating_tables,
        item_inputs,
    )


def _is_any_item_trained(table: Table, model_directory: Path) -> bool:
    """Return whether `model_directory` has a current model that has any `item_id` of `table`."""
    if not versions.get_current_identity(model_directory):
        return False
    return bool(
        (versions.load_model(model_directory).ids.get_rows(table.frame["item_id"].drop_nulls().to_list()) >= 0).any()
    )


def _get_input_key(source: Input) -> object:
    """Return a key that identifies `source`: its absolute path, or the `id` of a frame."""
    path = get_input_path(source)
    return path.absolute() if path else id(source)
