"""Reads rating files, and applies deletions and erasures to their events."""

from collections.abc import Callable, Iterator

import msgspec
import polars as pl

from warmstart.common.errors import UserError
from warmstart.offline.input.attributes import read_attributes
from warmstart.offline.input.cells import (
    clear_null_markers,
    parse_flags,
    parse_numbers,
    read_enum_column,
    read_flags,
    read_ids,
    read_labels,
)
from warmstart.offline.input.columns import TYPE_COLUMN
from warmstart.offline.input.dates import read_timestamps
from warmstart.offline.input.event_types import (
    FIXED_RATING_COLUMN,
    OWN_RATING_COLUMN,
    apply_event_types,
    check_unused_feedback_columns,
    read_declared_types,
)
from warmstart.offline.input.fields import EXTRA_PREFIX, get_numbered_columns, read_field_batches
from warmstart.offline.input.layout import Input, InputLayout
from warmstart.offline.input.orders import expand_order_lines, read_values
from warmstart.offline.input.table import EXCLUDED, ROW_COLUMN, SKIPPED, Table
from warmstart.schemas import limits
from warmstart.schemas.events import LINK_OPS, PLACEHOLDER_IDS
from warmstart.schemas.scales import Scale
from warmstart.schemas.settings import Training

USER_OPS = ["forget", "profile", *LINK_OPS]  # the ops that have no item id
RATINGS_SCHEMA = {
    "user_id": pl.String,
    "item_id": pl.String,
    "rating": pl.Float64,
    "timestamp": pl.Int64,  # epoch milliseconds
    "op": pl.String,
    "hide": pl.Boolean,
    "weight": pl.Float64,
    "event_type": pl.String,
    "order_id": pl.String,
    "value": pl.Float64,
    "from": pl.String,
    "profile": pl.String,  # a JSON object, with `interests` and `attributes`
}


def read_ratings(
    source: Input, layout: InputLayout, training: Training, is_extra_column: Callable[[str], bool] = lambda _: False
) -> Iterator[Table]:
    """Yield the same table once per batch, with that batch in RATINGS_SCHEMA as its frame.

    `is_extra_column` selects additional columns to keep.
    """
    for table in read_field_batches(source, layout, is_extra_column):
        if table.has_column("rating"):
            clear_null_markers(table, "rating")
        check_unused_feedback_columns(table, layout)
        if table.has_column("event_type"):
            read_declared_types(table, layout.declared_types)
        if table.has_column(TYPE_COLUMN):
            apply_event_types(table, layout.events, layout.declared_types)
        elif table.has_column("op"):
            read_enum_column(table, "op", ["delete", "impression", *USER_OPS])
        else:
            has_items = table.has_column("item_id") or table.has_column("items")
            table.set_columns(op=pl.lit(None if has_items else "profile", pl.String))
        table.reject_rows(
            pl.col("op").eq_missing("impression"), "they are impressions, which are not likes", None, EXCLUDED
        )
        expand_order_lines(table, layout)
        _read_user_and_order_ids(table, training)
        read_ids(table, "item_id", layout.id_prefix, optional=pl.col("op").is_in(USER_OPS).fill_null(False))
        if table.has_column("hide"):
            read_flags(table, "hide")
        read_timestamps(table, layout.files.date_order)
        _read_rating_values(table, layout, training)
        if table.has_column("weight"):
            _read_weights(table)
        read_values(table, layout)
        _read_identity_fields(table, layout, training)
        table.set_columns(
            **{name: pl.lit(None, dtype) for name, dtype in RATINGS_SCHEMA.items() if not table.has_column(name)}
        )
        table.frame = table.frame.select(
            ROW_COLUMN, *RATINGS_SCHEMA, *(name for name in table.source_columns if name.startswith(EXTRA_PREFIX))
        )
        yield table


def _read_user_and_order_ids(table: Table, training: Training) -> None:
    """Validate both ids. A line of an order, or an event of the objective, may lack a user: it is a guest's."""
    is_order = pl.lit(False)
    if table.has_column("order_id"):
        clear_null_markers(table, "order_id")
        read_ids(table, "order_id", optional=pl.lit(True))
        is_order |= pl.col("order_id").is_not_null()
    if training.objective and table.has_column("event_type"):
        is_order |= pl.col("event_type").eq_missing(training.objective)
    read_ids(table, "user_id", optional=is_order & pl.col("op").is_null())
    table.set_columns(user_id=pl.col("user_id").replace("", None))
    table.record_matching_rows(pl.col("user_id").is_null(), "without a user, taken as guests' orders")


def _read_rating_values(table: Table, layout: InputLayout, training: Training) -> None:
    is_typed = table.has_column(TYPE_COLUMN)
    is_rated = table.has_column("rating")
    rating = pl.col("rating") if is_rated else pl.lit(None, pl.String)
    table.set_columns(rating=pl.when(pl.col(OWN_RATING_COLUMN) if is_typed else pl.col("op").is_null()).then(rating))
    if is_typed:
        table.reject_rows(
            pl.col(OWN_RATING_COLUMN) & pl.col("rating").is_null(), "the event type needs a rating", TYPE_COLUMN
        )
    are_flags = _are_flags(table.frame["rating"])
    values = _convert_flags_to_ratings(table, training) if are_flags else parse_numbers(table, "rating")
    values = values.set((values.abs() > limits.MAX_RATING_MAGNITUDE).fill_null(False), None)
    # Dropping only the rating would turn the row into a view, which is positive.
    table.set_parsed_column("rating", values, "rating is not a usable number", SKIPPED)
    if not are_flags and (unrated_values := layout.events.get_unrated_values()):
        table.set_columns(rating=pl.when(~pl.col("rating").is_in(list(map(float, unrated_values)))).then("rating"))
    if is_typed:
        table.set_columns(rating=pl.coalesce(FIXED_RATING_COLUMN, "rating"))
    elif is_rated:
        table.record_matching_rows(
            pl.col("rating").is_null() & pl.col("op").is_null(), "without a rating, taken as views"
        )
    elif not table.has_column("event_type") and table.frame["op"].has_nulls():
        table.add_note("there is no rating column, so every row is a view, which is positive")


def _are_flags(cells: pl.Series) -> bool:
    sample = cells.drop_nulls().head(1000)
    return (parse_flags(sample).is_not_null() & ~sample.str.contains(r"\d")).sum() > len(sample) / 2


def _convert_flags_to_ratings(table: Table, training: Training) -> pl.Series:
    """Convert true to the maximum of the rating scale, and false to its minimum."""
    if training.domains:
        raise UserError(
            f"{table.file_name} has ratings of true and false, and the domains have scales of their own. "
            "Map them with type_field = 'rating' and types = { true = 5, false = 1 } under [[files.groups]]."
        )
    default_high = Scale().high if training.positive is None else training.positive
    low, high = training.scale or (min(Scale().low, default_high - 1), default_high)
    table.add_note(f"true is a rating of {high:g}, and false one of {low:g}")
    return parse_flags(table.frame["rating"]).replace_strict(
        {True: high, False: low}, default=None, return_dtype=pl.Float64
    )


def _read_weights(table: Table) -> None:
    table.set_columns(weight=pl.when(pl.col("op").is_null()).then("weight"))
    table.set_parsed_column("weight", parse_numbers(table, "weight"), "weight is not a number")
    is_non_positive_view = (pl.col("weight") <= 0) & pl.col("rating").is_null()
    table.reject_rows(is_non_positive_view, "weight is not above 0, so nothing was taken, or it was returned", "weight")
    table.drop_cells(
        "weight", ~pl.col("weight").is_between(*limits.WEIGHT_RANGE), "weight is not a usable positive number"
    )


def _read_identity_fields(table: Table, layout: InputLayout, training: Training) -> None:
    """Parse the `from` column of merge and unmerge rows, and encode the `profile` column of profile rows."""
    is_link = pl.col("op").is_in(LINK_OPS).fill_null(False)
    is_profile = pl.col("op").eq_missing("profile")
    table.set_columns(
        **{"from": pl.when(is_link).then(pl.col("from") if table.has_column("from") else pl.lit(None, pl.String))}
    )
    if table.frame.select(is_link.any()).item():
        read_ids(table, "from", optional=~is_link)
        for column in ("user_id", "from"):
            ids = pl.col(column)
            is_placeholder = ids.str.to_lowercase().is_in(PLACEHOLDER_IDS) | ids.is_in(training.anonymous_ids)
            reason = f"{column} is a placeholder id, which cannot take part in a merge"
            table.reject_rows(pl.col("op").eq_missing("merge") & is_placeholder, reason, column)
    if table.frame.select(is_profile.any()).item():
        full_frame = table.frame
        table.frame = table.frame.filter(is_profile)
        columns = get_numbered_columns(table, "interests")
        column_labels = [read_labels(table, "interests", column, layout.files.list_separator) for column in columns]
        profiles = [
            msgspec.json.encode({"interests": sum(labels, ()), "attributes": attributes}).decode()
            for attributes, *labels in zip(read_attributes(table, layout), *column_labels, strict=True)
        ]
        profile_frame = table.frame.select(ROW_COLUMN, profile=pl.Series(profiles))
        table.frame = full_frame.join(profile_frame, ROW_COLUMN, "left", maintain_order="left")


def apply_deletions(events: pl.DataFrame) -> pl.DataFrame:
    """Return the views and ratings that no deletion or erasure covers, sorted by `user` and `time`."""
    if events["op"].is_not_null().any():
        is_delete = pl.col("op") == "delete"
        removals = [(pl.col("op") == "forget", ["user"]), (is_delete, ["user", "item"])]
        if "event_type" in events.columns:
            removals[1:] = [
                (is_delete & pl.col("event_type").is_null(), ["user", "item"]),
                (is_delete, ["user", "item", "event_type"]),
            ]
        for is_removal, keys in removals:
            cutoffs = events.filter(is_removal).group_by(keys).agg(cutoff=pl.col("time").max())
            events = (
                events.join(cutoffs, keys, "left")
                .filter(pl.col("time") > pl.col("cutoff").fill_null(-1))
                .drop("cutoff")
            )
    return events.sort("user", "time", "item")
