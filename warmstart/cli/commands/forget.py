"""`warmstart forget`: erase a user and wait until Redis no longer holds their data."""

import time
from argparse import Namespace

import msgspec

from warmstart.cli.polling import validate_id, wait_until
from warmstart.cli.publishing import Publisher
from warmstart.cli.terminal import escape_unprintable
from warmstart.schemas.events import RatingEvent
from warmstart.schemas.kafka import ERASE_ALL_HEADER
from warmstart.schemas.settings import Settings
from warmstart.schemas.times import DAY_MS, NEVER
from warmstart.store.coordination import shared_state
from warmstart.store.history import history
from warmstart.store.history.entries import HistoryStatus, get_history_status
from warmstart.store.impressions import impression_store
from warmstart.store.redis.client import RedisClient
from warmstart.store.users import erasure_store, link_graph, user_store
from warmstart.worker.kafka import topics


def run(settings: Settings, options: Namespace) -> None:
    user_id = validate_id(options.id, "the user")
    client = RedisClient(settings)
    deadline = time.monotonic() + options.timeout
    shared_state.require_state(client)

    earlier_erasures = erasure_store.read_erasures(client, [user_id]).get(user_id, [])

    def is_erased() -> bool:
        new_erasures = [
            erasure
            for erasure in erasure_store.read_erasures(client, [user_id]).get(user_id, [])
            if erasure.covers_all_events and erasure not in earlier_erasures
        ]
        erased_ids = _find_erased_ids(client, user_id)
        return bool(new_erasures) and all(
            history.read_header(header_bytes)["erasure_cutoff_ms"] > max(erasure.cutoff for erasure in new_erasures)
            and (get_history_status(header_bytes) == HistoryStatus.USER or not user_store.is_indexed(client, erased_id))
            and not impression_store.has_data_before(
                client, erased_id, int(history.read_header(header_bytes)["erasure_cutoff_ms"])
            )
            for erased_id, header_bytes in zip(
                erased_ids, user_store.read_history_prefixes(client, erased_ids), strict=True
            )
        )

    with Publisher(settings) as publisher:  # workers record the erasure in the changelog, which outlives Redis
        event = msgspec.json.encode(RatingEvent(user_id, op="forget"))
        publisher.publish(settings.ratings_topic, user_id, event, headers=[(ERASE_ALL_HEADER, "")])
    wait_until(client, is_erased, deadline)

    user_topics = topics.get_user_data_topics(settings)
    retention_ms = topics.get_max_retention_ms(settings, user_topics)
    expiry_text = (
        "its retention removes them" if retention_ms is None else f"up to {retention_ms / DAY_MS:,.0f} days from now"
    )
    print_erased_ids(client, user_id)
    print(f"{settings.changelog_topic} keeps the id, so that no backup or backfill brings their events back.")
    print(
        f"Kafka keeps their events in {', '.join(user_topics)}",
        "for good." if retention_ms == NEVER else f"until {expiry_text}.",
    )
    print("Models hold no user ids, and the next `warmstart retrain` drops this user's influence.")


def _find_erased_ids(client: RedisClient, user_id: str) -> list[str]:
    """Return the ids that the stored erasure of `user_id` reaches."""
    erasure_cutoff_ms = link_graph.read_identity_records(client, [user_id])[user_id].erasure_cutoff_ms
    return link_graph.find_erasure_targets(client, user_id, erasure_cutoff_ms)


def print_erased_ids(client: RedisClient, user_id: str) -> None:
    """Print every id that the erasure of `user_id` has reached, and how many linked accounts it has not."""
    erased_ids = _find_erased_ids(client, user_id)
    for erased_id in erased_ids:
        print(f"Erased {escape_unprintable(erased_id)} from Redis.")
    account_ids = link_graph.read_identity_records(client, [user_id])[user_id].identity.accounts
    if kept_count := len(account_ids.keys() - set(erased_ids)):
        print(
            f"Accounts that shared this id and keep their own events: {kept_count:,}. Erase an account by its own id."
        )
