"""Guests' orders, and the detection of placeholder user ids that hide them."""

from collections.abc import Collection

import polars as pl

from warmstart.offline.input.table import quote_value
from warmstart.schemas.times import DAY_MS

# An id is named if it has this share of the rows, this many rows, and this multiple of a very active user's rows.
_OUTSIZED_SHARE = 0.01
_MIN_OUTSIZED_ROWS = 30
_OUTSIZED_RATIO = 10
_ACTIVE_USER_QUANTILE = 0.9
_MAX_NAMED_IDS = 5


def number_users(events: pl.DataFrame, anonymous_ids: Collection[str]) -> pl.DataFrame:
    """Replace `user_id` with the integer `user`. Each order of a guest becomes a user of its own.

    A guest has no id, or one of `anonymous_ids`. Without an order id, a guest's rows with the same time of day
    are one order, and any other row is an order of its own.
    """
    is_guest = pl.col("user_id").is_null() | pl.col("user_id").is_in(list(anonymous_ids))
    users = events.select(pl.col("user_id").filter(~is_guest).unique().sort()).with_columns(
        user=pl.int_range(pl.len(), dtype=pl.Int32)
    )
    events = events.join(users, "user_id", "left")
    if events["user"].has_nulls():
        timestamp = pl.col("timestamp")
        order_key = pl.coalesce(
            "o" + pl.col("order_id") if "order_id" in events.columns else None,
            pl.when(timestamp % DAY_MS != 0).then("t" + timestamp.cast(pl.String)),
            pl.int_range(pl.len()).cast(pl.String),
        )
        guest_number = pl.when(is_guest).then(order_key).rank("dense").cast(pl.Int32)
        events = events.with_columns(pl.col("user").fill_null(users.height - 1 + guest_number))
    return events.drop("user_id")


def describe_outsized_ids(user_ids: pl.Series, anonymous_ids: Collection[str]) -> list[str]:
    """Return a note for each id in `user_ids`, which is by row, that has far more rows than any real user would."""
    counts = user_ids.rename("id").value_counts().filter(~pl.col("id").is_in(list(anonymous_ids)))
    counts = counts.sort("count", "id", descending=True)
    active_row_count = counts["count"][1:].quantile(_ACTIVE_USER_QUANTILE, "lower") or 1
    threshold = max(_OUTSIZED_SHARE * len(user_ids), _MIN_OUTSIZED_ROWS, _OUTSIZED_RATIO * active_row_count)
    return [
        f"the user {quote_value(user_id)} has {row_count / len(user_ids):.0%} of the rows, and counts as one user. "
        "If that id stands for guests, add it to the setting `anonymous_ids`"
        for user_id, row_count in counts.filter(pl.col("count") >= threshold).head(_MAX_NAMED_IDS).rows()
    ]
