"""Derives `group_id` from the product exports of Shopify and WooCommerce, which list variants in their own ways."""

import polars as pl

from warmstart.offline.input.cells import parse_availability
from warmstart.offline.input.fields import EXTRA_PREFIX
from warmstart.offline.input.layout import InputLayout
from warmstart.offline.input.table import EXCLUDED, ROW_COLUMN, Table, quote_value
from warmstart.schemas.inputs import normalise_name

_HANDLE_NAMES = ("handle", "urlhandle")  # Shopify's key, which the rows of one product share
_SKU_NAMES = ("variantsku", "sku")


def is_variant_column(column: str) -> bool:
    """Return whether `column` may link variants to their product, and so must be read even if it is no field."""
    return normalise_name(column) in (*_HANDLE_NAMES, "id", "sku")


def find_unused_sku_column(table: Table) -> str | None:
    """Return the SKU column of a Shopify product export whose items are identified by handle, otherwise None."""
    if normalise_name(table.source_columns.get("item_id", "")) not in _HANDLE_NAMES:
        return None
    return next((column for column in table.columns if normalise_name(column) in _SKU_NAMES), None)


def link_variants(table: Table, layout: InputLayout, content_columns: list[str]) -> None:
    """Give each variant in `table` its `group_id`, and its product's values for blank `content_columns`."""
    # A handle column is extra only if it is not the item id, which means that each variant is an item.
    handle_column = _find_column(table, _HANDLE_NAMES)
    if handle_column and handle_column.startswith(EXTRA_PREFIX):
        _link_shopify_variants(table, layout, content_columns, handle_column)
    elif _is_woocommerce_export(table):
        _link_woocommerce_variations(table, layout, content_columns)


def _link_shopify_variants(table: Table, layout: InputLayout, content_columns: list[str], handle_column: str) -> None:
    handle = pl.col(handle_column)
    product_keys = [handle, pl.when(handle.is_null()).then(ROW_COLUMN)]
    table.set_columns(
        **{name: pl.col(name).replace("", None).forward_fill().over(product_keys) for name in content_columns}
    )
    is_image = pl.col("item_id").is_null() & ~handle.is_first_distinct()
    table.reject_rows(is_image, "an additional row of a product has no variant id", handle_column, EXCLUDED)
    # Elsewhere a handle may be an account's name.
    if {"variantsku", "option1value"} & {*map(normalise_name, table.columns)}:
        _set_group_ids(table, layout, handle, table.source_columns[handle_column])


def _is_woocommerce_export(table: Table) -> bool:
    return (
        normalise_name(table.source_columns.get("parent", "")) == "parent"
        and table.has_column("type")
        and table.frame["type"].str.contains(r"^variation\b").any()
    )


def _link_woocommerce_variations(table: Table, layout: InputLayout, content_columns: list[str]) -> None:
    """Link variations to their product. `Parent` holds its SKU, or `id:` and its ID."""
    missing = pl.lit(None, pl.String)
    sku_column, id_column = (_find_column(table, (name,)) for name in ("sku", "id"))
    sku = pl.col(sku_column).replace("", None) if sku_column else missing
    id_reference = "id:" + pl.col(id_column) if id_column else missing
    is_variation = pl.col("type").str.contains(r"^variation\b").fill_null(False)
    is_product = pl.col("type").str.contains(r"^variable\b").fill_null(False)
    references = table.frame.select(sku=sku, id=id_reference, is_product=is_product, key=pl.coalesce(sku, id_reference))
    product_indices = {
        reference: index
        for index, (*names, is_parent, _) in enumerate(references.iter_rows())
        for reference in names
        if is_parent and reference
    }
    parents = table.frame.select(pl.when(is_variation).then(pl.col("parent")).alias("parent")).to_series()
    indices = pl.Series([product_indices.get(reference) for reference in parents], dtype=pl.UInt32)
    group_ids = pl.coalesce(references["key"].gather(indices), parents, pl.when(is_product).then(references["key"]))
    _set_group_ids(table, layout, group_ids, table.source_columns["parent"])
    table.set_columns(parent=pl.when(~is_variation).then(pl.col("parent")))
    for name in content_columns:
        inherited = table.frame[name].gather(indices)
        if normalise_name(table.source_columns[name]) == "published":
            # A variation is on sale only while its product is published.
            inherited = inherited.set(parse_availability(inherited).fill_null(True), None)
            table.set_columns(**{name: pl.coalesce(inherited, name)})
        else:
            table.set_columns(**{name: pl.coalesce(pl.col(name).replace("", None), inherited)})
    table.reject_rows(is_product & pl.col("item_id").is_null(), "a product has no id, but variations", action=EXCLUDED)


def _set_group_ids(table: Table, layout: InputLayout, group_ids: pl.Expr, source_column: str) -> None:
    """Set `group_id`, unless the file has that column or the settings leave it out."""
    if not table.has_column("group_id") and "group_id" not in layout.columns:
        table.set_columns(group_id=group_ids)
        table.add_note(f"took {quote_value(source_column)} as group_id, so the variants of a product are one group")


def _find_column(table: Table, normalised_names: tuple[str, ...]) -> str | None:
    """Return the name in `table.frame` of a column that has one of `normalised_names` in the input."""
    columns = table.source_columns.items()
    return next((name for name, column in columns if normalise_name(column) in normalised_names), None)
