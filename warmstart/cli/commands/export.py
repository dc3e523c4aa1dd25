"""`warmstart export`: write the items, ratings and impressions in Redis to JSON Lines files."""

from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

import msgspec

from warmstart.cli import redis_export
from warmstart.cli.polling import validate_id
from warmstart.common.errors import UserError
from warmstart.offline.input.layout import EXPORT_MARKER
from warmstart.ranking.model import versions
from warmstart.schemas.embeddings import format_embedding
from warmstart.schemas.events import Item, RatingEvent
from warmstart.schemas.settings import Settings
from warmstart.store.coordination import shared_state
from warmstart.store.redis.client import RedisClient


def run(settings: Settings, options: Namespace) -> None:
    client = RedisClient(settings)
    model = versions.load_model(Path(settings.model))
    has_impressions = bool(shared_state.require_state(client).impression_watermark_ms)
    items, _ = redis_export.read_current_items(client, model)
    event_types = model.description.training.event_types | settings.event_types
    ratings: Iterable[RatingEvent] = redis_export.iter_rating_events(client, None, event_types)
    if options.user is not None:
        ratings = list(redis_export.iter_rating_events(client, validate_id(options.user, "the user"), event_types))
        rated_ids = {rating.item_id for rating in ratings}
        items = [item for item in items if item.item_id in rated_ids]
    _write_jsonl(options.out / EXPORT_MARKER, [])  # disables the user's [files] settings for this directory
    files: dict[str, Iterable[object]] = {"items": map(_build_item_record, items), "ratings": ratings}
    if has_impressions:
        files["impressions"] = redis_export.iter_impression_events(client, options.user)
    for name, records in files.items():
        path = options.out / f"{name}.jsonl"
        print(f"Wrote {_write_jsonl(path, records):,} {name} to {path}")


def _build_item_record(item: Item) -> dict[str, object]:
    """Return the fields of `item`, with its embedding as numbers."""
    return msgspec.to_builtins(item) | ({"embedding": format_embedding(item.embedding)} if item.embedding else {})


def _write_jsonl(path: Path, records: Iterable[object]) -> int:
    """Write `records` to `path` atomically, and return their count."""
    temporary_path = path.with_name(f".{path.name}")
    record_count = 0
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_path.open("wb") as file:
                for record_count, record in enumerate(records, 1):  # noqa: B007
                    file.write(msgspec.json.encode(record) + b"\n")
            temporary_path.rename(path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None
    return record_count
