"""`warmstart send`: publish files as events."""

import argparse
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import polars as pl

from warmstart.cli.impression_files import read_impression_records
from warmstart.cli.publishing import Publisher
from warmstart.cli.spool import Spool
from warmstart.common.errors import UserError
from warmstart.offline.input.inputs import read_inputs
from warmstart.offline.input.items import ItemRow
from warmstart.offline.input.ratings import RATINGS_SCHEMA
from warmstart.offline.input.table import format_count, format_table_summaries, format_totals
from warmstart.schemas.kafka import BACKFILL_KEY_PREFIX, BLOCK_KEY_PREFIX
from warmstart.schemas.settings import Settings
from warmstart.schemas.times import EPOCH_SECONDS_LIMIT, format_time, get_current_time_ms
from warmstart.store.history.tally import get_undated_time_ms
from warmstart.worker.kafka.topics import ensure_topics

_ENCODE_BATCH_SIZE = 50_000  # ratings

Record = tuple[bytes, bytes]  # (key, value)


def run(settings: Settings, options: argparse.Namespace) -> None:
    if not (options.items or options.ratings or options.impressions):
        raise UserError("There is nothing to send. Name files with --items, --ratings or --impressions.")
    ensure_topics(settings)
    # Read and validate all input before sending anything.
    impression_count = sum(1 for _ in read_impression_records(options.impressions))
    if options.items or options.ratings:
        _send_tables(settings, options)
    if options.impressions:
        with Publisher(settings) as publisher:
            publisher.publish_all(settings.ratings_topic, read_impression_records(options.impressions))
        print(f"Sent {format_count(impression_count, 'impression')} to {settings.kafka}.")


def _send_tables(settings: Settings, options: argparse.Namespace) -> None:
    with TemporaryDirectory(prefix="warmstart-send-") as directory:
        spool = Spool(Path(directory))
        inputs = read_inputs(
            settings,
            options.items,
            options.ratings,
            lambda table: spool.add_rows(table.flush_rows().select(*RATINGS_SCHEMA)),
            False,
        )
        items = inputs.items
        tables = [table for table, _ in inputs.ratings]
        notes = [
            *format_table_summaries(items.tables),
            *items.notes,
            *format_table_summaries(tables),
            format_totals(items.tables + tables),
        ]
        print(*notes, sep="\n", flush=True)
        item_count = len(items.records) + len(items.blocks) + len(items.patches)
        if not item_count and not any(table.row_count for table in tables):
            raise UserError("There is nothing to send: the files have no rows.")

        undated_time_ms = get_undated_time_ms(get_current_time_ms())
        rating_count = 0
        with Publisher(settings) as publisher:
            full_rows = [*items.records.values(), *items.blocks]
            for records in (
                encode_item_records(full_rows, settings.default_domain, undated_time_ms),
                encode_patch_records(items.patches),
            ):
                publisher.publish_all(settings.items_topic, records)
                publisher.flush()
            # A worker ranks each user once per batch, so a backfill is fastest with rows grouped by user.
            for rows in spool:
                if items.excluded_ids:
                    rows = rows.filter(~pl.col("item_id").is_in(items.excluded_ids).fill_null(False))
                rating_count += rows.height
                for ratings in rows.iter_slices(_ENCODE_BATCH_SIZE):
                    publisher.publish_all(settings.ratings_topic, encode_rating_records(ratings, undated_time_ms))
    if excluded_count := sum(table.row_count for table in tables) - rating_count:
        print(f"Left out {format_count(excluded_count, 'rating')} of the items that [files.split] left out.")
    print(f"Sent {format_count(item_count, 'item')} and {format_count(rating_count, 'rating')} to {settings.kafka}.")


def encode_item_records(rows: Iterable[ItemRow], default_domain: str | None, undated_time_ms: int) -> Iterator[Record]:
    """Yield a Kafka record for each of `rows`. Rows without a time get `undated_time_ms`."""
    for item, time_ms, op, *_ in rows:
        event = {"item_id": item.item_id, "op": op} if op else msgspec.to_builtins(item)
        if not op and (domain := event.pop("domain") or default_domain):
            event["domain"] = domain
        event["timestamp"] = format_time(undated_time_ms if time_ms is None else time_ms)
        # Compaction keeps the last record per key, so an old row must not share a key with an event that overrides it.
        key = (BLOCK_KEY_PREFIX if op in ("block", "unblock") else b"") + item.item_id.encode()
        yield BACKFILL_KEY_PREFIX + (b"" if time_ms is None else b"\xfe") + key, msgspec.json.encode(event)


def encode_patch_records(rows: Iterable[ItemRow]) -> Iterator[Record]:
    """Yield a Kafka record for each patch in `rows`. One without a time applies as of its Kafka timestamp."""
    for row in rows:
        fields, attributes = row.patch or ({}, {})
        event: dict[str, Any] = {"item_id": row.item.item_id, "op": "patch", **fields}
        event |= {"attributes": attributes} if attributes else {}
        event |= {} if row.time is None else {"timestamp": format_time(row.time)}
        # The key covers the field names, so that compaction replaces only an earlier patch of the same fields.
        field_checksum = zlib.crc32(msgspec.json.encode([*event, *attributes])).to_bytes(4)
        yield BACKFILL_KEY_PREFIX + b"\xfd" + field_checksum + row.item.item_id.encode(), msgspec.json.encode(event)


def encode_rating_records(ratings: pl.DataFrame, undated_time_ms: int) -> Iterator[Record]:
    """Return Kafka records for `ratings`, keyed by user or else order. Rows without a time get `undated_time_ms`."""
    time = pl.col("timestamp").fill_null(undated_time_ms)
    # Send small timestamps as ISO text, because a small number could be parsed as seconds or as a date.
    if ratings.select((time < 3 * EPOCH_SECONDS_LIMIT).any()).item():
        time = time.cast(pl.Datetime("ms")).dt.to_string("iso:strict") + "Z"
    used_columns = [column.name for column in ratings.drop("timestamp", "profile") if column.null_count() < len(column)]
    events = ratings.select(*used_columns, time)
    values = events.write_ndjson().encode().splitlines()
    for index in ratings["profile"].is_not_null().arg_true():
        values[index] = b"%s,%s" % (values[index][:-1], ratings["profile"][index].encode()[1:])
    keys = ratings.select(pl.coalesce("user_id", "order_id", "item_id").cast(pl.Binary)).to_series()
    return zip(keys.to_list(), values, strict=True)
