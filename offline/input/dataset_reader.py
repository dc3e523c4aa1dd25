"""Builds a `Dataset` from input files and data frames."""

from collections.abc import Sequence

import msgspec
import numpy as np
import polars as pl

from warmstart.common.errors import UserError
from warmstart.offline.data.dataset import Dataset, Hierarchy, Pairs
from warmstart.offline.data.events import NO_EVENTS, Events, clear_synthetic_timestamps
from warmstart.offline.input import videolectures
from warmstart.offline.input.cells import fix_float_ids, parse_numbers, read_enum_column, read_ids
from warmstart.offline.input.fields import read_fields
from warmstart.offline.input.guests import describe_outsized_ids, number_users
from warmstart.offline.input.id_mismatch import diagnose_id_column, diagnose_id_format
from warmstart.offline.input.identity_merges import resolve_merged_users
from warmstart.offline.input.inputs import read_inputs
from warmstart.offline.input.items import ItemRows
from warmstart.offline.input.layout import Input, InputLayout, expand_part_files, get_input_path, resolve_layout
from warmstart.offline.input.ratings import USER_OPS, apply_deletions
from warmstart.offline.input.scales import resolve_scales
from warmstart.offline.input.skip_limit import check_skip_limits
from warmstart.offline.input.table import (
    EXCLUDED,
    ROW_COLUMN,
    SKIPPED,
    Table,
    format_count,
    format_table_summaries,
    format_totals,
)
from warmstart.schemas import limits
from warmstart.schemas.event_type_mapping import is_dislike
from warmstart.schemas.events import LINK_OPS, Item
from warmstart.schemas.objective import UNTYPED_NAME, get_type_names
from warmstart.schemas.settings import Settings


def read_dataset(
    settings: Settings,
    *,
    items: Sequence[Input] = (),
    ratings: Sequence[Input] = (),
    pairs: Sequence[Input] = (),
    hierarchy: Sequence[Input] = (),
    default_domain: str | None = None,
) -> Dataset:
    """Read the inputs into a dataset. `default_domain` is the default domain of an earlier model.

    Items are sorted by id, so the result does not depend on the order of the rows.
    """
    if not items and not ratings:
        raise UserError("There is nothing to learn from. Name files with --ratings, --items or both.")
    challenge_directories = [
        source for source in items if (path := get_input_path(source)) and videolectures.is_dataset_directory(path)
    ]
    frames: dict[Table, list[pl.DataFrame]] = {}

    def collect_batch(table: Table) -> None:
        # Drop unused string columns, since a null string still takes 16 bytes per row.
        unused_columns = [name for name in ("from", "event_type", "order_id") if table.frame[name].is_null().all()]
        frames.setdefault(table, []).append(table.frame.drop("profile", "value", *unused_columns))

    parsed = read_inputs(settings, items, ratings, collect_batch)
    catalogue, resolved_default_domain = _build_catalogue(parsed.items, settings, default_domain)
    domains = sorted({item.domain for item in catalogue})
    item_index = pl.DataFrame(
        {"id": [item.item_id for item in catalogue], "domain": [item.domain for item in catalogue]},
        {"id": pl.String, "domain": pl.Enum(domains)},
    ).with_columns(index=pl.int_range(pl.len(), dtype=pl.Int32))

    rating_tables = [table for table, _ in parsed.ratings]
    unknown_ids = {}
    for table in rating_tables:
        table.frame = pl.concat(frames.pop(table), how="diagonal")
        unknown_ids[table] = _resolve_rating_items(table, item_index, parsed.items.excluded_ids)
    type_mappings = [mapping for _, layout in parsed.ratings for mapping in layout.events.types.items()]
    dislike_ratings = {rating for name, rating in type_mappings if is_dislike(name) and not isinstance(rating, str)}
    scales, default_scale, scale_notes = resolve_scales(
        settings.get_training_settings(), domains, rating_tables, dislike_ratings
    )
    _check_unknown_ids(parsed.ratings, unknown_ids, item_index["id"], parsed.item_inputs)
    pair_tables, coviews = _read_pairs(
        expand_part_files(pairs or challenge_directories), settings, item_index, parsed.item_inputs
    )
    hierarchy_tables, parents = _read_hierarchy(expand_part_files(hierarchy or challenge_directories), settings)
    table_groups = parsed.items.tables, rating_tables, pair_tables, hierarchy_tables
    notes = [
        *(line for table_group in table_groups for line in format_table_summaries(table_group)),
        *parsed.items.notes,
        *(
            describe_outsized_ids(pl.concat(table.frame["user_id"] for table in rating_tables), settings.anonymous_ids)
            if rating_tables
            else ()
        ),
    ]
    dataset = Dataset(
        catalogue,
        _build_events(rating_tables, settings),
        resolved_default_domain,
        scales,
        default_scale,
        coviews,
        hierarchy=parents,
        notes=notes,
        type_names=get_type_names(settings),
    )
    if parsed.items.blocks:
        notes.append(f"passed over {format_count(len(parsed.items.blocks), 'row')} of blocks, which only `send` uses")
    patched_ids = {row.item.item_id for row in parsed.items.patches}
    if unmatched_patch_count := len(patched_ids - {item.item_id for item in catalogue}):
        notes.append(
            f"passed over the patches of {format_count(unmatched_patch_count, 'item')} that the catalogue lacks"
        )
    identity_row_count = sum(int(table.frame["op"].is_in(["profile", *LINK_OPS]).sum()) for table in rating_tables)
    rating_row_count = sum(table.row_count for table in rating_tables) - identity_row_count
    if superseded_row_count := rating_row_count - len(dataset.ratings.users):
        notes.append(
            f"{format_count(superseded_row_count, 'row')} repeated or withdrew a view or rating; "
            "the latest rating stands"
        )
    if coviews and (repeated_pair_count := sum(table.row_count for table in pair_tables) - len(coviews.counts)):
        notes.append(
            f"{format_count(repeated_pair_count, 'row')} repeated a pair, either way round; the higher count stands"
        )
    notes += [*scale_notes, format_totals([table for table_group in table_groups for table in table_group])]
    return dataset


def _build_catalogue(item_rows: ItemRows, settings: Settings, default_domain: str | None) -> tuple[list[Item], str]:
    """Return the items, each with a domain, and the default domain."""
    if not (items := item_rows.build_catalogue()):
        raise UserError(
            f"There is no item in {item_rows.tables[0].file_name.removeprefix('the items in ')}. Export it again."
        )
    named_domains = {item.domain for item in items} - {""}
    resolved_default_domain = (
        settings.default_domain or default_domain or (named_domains.pop() if len(named_domains) == 1 else "items")
    )
    items = [item if item.domain else msgspec.structs.replace(item, domain=resolved_default_domain) for item in items]
    if len(domains := sorted({item.domain for item in items})) > settings.max_domains:
        raise UserError(
            f"The items are in {len(domains):,} domains ({', '.join(domains[:3])}...), and `max_domains` is "
            f"{settings.max_domains}. Raise it, or leave the column out with domain = '' under [files.items]."
        )
    return items, resolved_default_domain


def _look_up_item_indices(table: Table, id_column: str, item_index: pl.DataFrame) -> pl.Series:
    """Return the catalogue index of each id in `id_column`, or null for an unknown id."""
    ids = table.frame.select(id=id_column)
    return ids.join(item_index.drop("domain"), "id", "left", maintain_order="left")["index"]


def _resolve_rating_items(table: Table, item_index: pl.DataFrame, excluded_ids: set[str]) -> pl.Series:
    """Replace the `item_id` column with `item` and `domain`, and return the ids that match no item."""
    table.set_columns(item=_look_up_item_indices(table, "item_id", item_index))
    is_unknown = pl.col("item").is_null() & ~pl.col("op").is_in(USER_OPS).fill_null(False)
    if excluded_ids:
        cause = "[files.split] left the item out"
        table.reject_rows(is_unknown & pl.col("item_id").is_in(excluded_ids), cause, "item_id", EXCLUDED)
    unknown_ids = table.frame.filter(is_unknown)["item_id"]
    table.reject_rows(is_unknown, "item_id is not among the items", "item_id")
    table.frame = table.frame.drop("item_id").with_columns(domain=item_index["domain"].gather(table.frame["item"]))
    return unknown_ids


def _check_unknown_ids(
    parts: Sequence[tuple[Table, InputLayout]],
    unknown_ids: dict[Table, pl.Series],
    known_ids: pl.Series,
    item_inputs: Sequence[tuple[Input, InputLayout]],
) -> None:
    """Raise UserError if too many rows were skipped, with the likely cause if many ids match no item."""
    format_causes = {
        table: diagnose_id_format(ids, known_ids)
        for table, ids in unknown_ids.items()
        if len(ids) > max(table.row_count // 20, table.count_outcomes(SKIPPED) // 3)
    }
    for table, cause in format_causes.items():
        if cause:
            table.add_note(cause)

    def diagnose(table: Table) -> str:
        if table not in format_causes:
            return ""
        return format_causes[table] or diagnose_id_column(unknown_ids[table], item_inputs)

    check_skip_limits(parts, diagnose)


def _build_events(tables: Sequence[Table], settings: Settings) -> Events:
    """Concatenate the rating `tables`, apply merges, deletions and erasures, and number the users."""
    if not tables:
        return NO_EVENTS
    events = pl.concat([table.frame.drop(ROW_COLUMN, "domain") for table in tables], how="diagonal")
    if "from" in events.columns:
        events = resolve_merged_users(events).drop("from")
    elif events["op"].is_not_null().any():
        events = events.filter(pl.col("op").ne_missing("profile"))
    events = apply_deletions(
        number_users(events, settings.anonymous_ids).with_columns(time=pl.col("timestamp").fill_null(0))
    )
    hide = pl.col("hide")
    if "event_type" in events.columns:
        hides_by_type = {name: type_settings.hide for name, type_settings in settings.event_types.items()}
        hide = hide.fill_null(pl.col("event_type").replace_strict(hides_by_type, default=True, return_dtype=pl.Boolean))
    columns = events.select(
        pl.col("user").rle_id().cast(pl.Int32),
        "item",
        pl.col("rating").cast(pl.Float32).fill_null(np.nan),
        "time",
        pl.col("weight").cast(pl.Float32).fill_null(1),
        hide.fill_null(True),
    )
    untyped_events = Events(*(column.to_numpy(writable=True) for column in columns))
    return clear_synthetic_timestamps(
        untyped_events._replace(types=_get_type_indices(events, settings), orders=_get_order_keys(events))
    )


def _get_type_indices(events: pl.DataFrame, settings: Settings) -> np.ndarray | None:
    """Return the `types` column of `Events`."""
    if not (type_names := get_type_names(settings)):
        return None
    names = events.get_column("event_type", default=pl.repeat(None, events.height, dtype=pl.String, eager=True))
    return names.fill_null(UNTYPED_NAME).cast(pl.Enum(type_names)).to_physical().to_numpy().astype(np.uint8)


def _get_order_keys(events: pl.DataFrame) -> np.ndarray | None:
    """Return the `orders` column of `Events`."""
    if "order_id" not in events.columns:
        return None
    return np.where(events["order_id"].is_null().to_numpy(), np.uint64(0), events["order_id"].hash().to_numpy())


def _read_pairs(
    inputs: Sequence[Input],
    settings: Settings,
    item_index: pl.DataFrame,
    item_inputs: Sequence[tuple[Input, InputLayout]],
) -> tuple[list[Table], Pairs | None]:
    """Read the pairs files. A pair that is repeated, in either order, gets its highest count."""
    tables = []
    frames = []
    for source in inputs:
        layout = resolve_layout(source, "pairs", settings)
        unknown_ids = []
        tables.append(table := read_fields(source, layout))
        for id_column, index_column in (("item_a", "a"), ("item_b", "b")):
            read_ids(table, id_column, layout.id_prefix)
            table.set_columns(**{index_column: _look_up_item_indices(table, id_column, item_index)})
            unknown_ids.append(table.frame.filter(pl.col(index_column).is_null())[id_column])
            table.reject_rows(pl.col(index_column).is_null(), f"{id_column} is not among the items", id_column)
        table.set_parsed_column(
            "count", parse_numbers(table, "count", ambiguous_separators=",."), "count is not a usable number", SKIPPED
        )
        table.reject_rows(
            ~pl.col("count").fill_null(0).is_between(0, limits.MAX_RATING_MAGNITUDE), "count is out of range", "count"
        )
        table.reject_rows(pl.col("count").is_null(), "count is missing")
        table.reject_rows(pl.col("count") == 0, "count is 0", action=EXCLUDED)
        table.reject_rows(pl.col("a") == pl.col("b"), "an item is paired with itself", "item_a", EXCLUDED)
        _check_unknown_ids([(table, layout)], {table: pl.concat(unknown_ids)}, item_index["id"], item_inputs)
        frames.append(table.flush_rows().select("count", a=pl.min_horizontal("a", "b"), b=pl.max_horizontal("a", "b")))
    if not sum(frame.height for frame in frames):
        return tables, None
    pairs = pl.concat(frames).group_by("a", "b").agg(pl.col("count").max().cast(pl.Float32)).sort("a", "b")
    return tables, Pairs(*(column.to_numpy(writable=True) for column in pairs))


def _read_hierarchy(inputs: Sequence[Input], settings: Settings) -> tuple[list[Table], Hierarchy]:
    """Read the hierarchy files into a mapping of field to child to parents."""
    tables = []
    links = set()
    for source in inputs:
        layout = resolve_layout(source, "hierarchy", settings)
        tables.append(table := read_fields(source, layout))
        table.set_columns(field=pl.col("field").str.replace(r"(?i)^category$", "categories"))
        read_enum_column(table, "field", ["categories", "parent"])
        table.set_columns(**{name: pl.col(name).str.strip_chars().str.normalize("NFC") for name in ("child", "parent")})
        read_ids(table, "field")
        read_ids(table, "child")
        fix_float_ids(table, "parent")
        table.check_skip_limit(layout.files.max_skipped)
        links |= set(table.flush_rows().select("field", "child", "parent").rows())
    hierarchy: Hierarchy = {}
    for field, child, parent in sorted(link for link in links if link[2] not in (None, "", "NULL", "\\N")):
        hierarchy.setdefault(field, {}).setdefault(child, []).append(parent)
    return tables, hierarchy
