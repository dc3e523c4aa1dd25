"""Routes that publish events to Kafka, for the console of a worker started with --demo."""

import msgspec

from warmstart.schemas.decoding import decode_item, decode_rating
from warmstart.schemas.events import ItemEvent, RatingEvent
from warmstart.schemas.kafka import BLOCK_KEY_PREFIX
from warmstart.schemas.times import get_current_time_ms
from warmstart.worker.api.context import ApiContext
from warmstart.worker.api.schema import HttpError
from warmstart.worker.snapshot.snapshot import Snapshot


class Published(msgspec.Struct):
    topic: str


class DemoHandlers:
    """Handlers of the demo routes. Each public method handles one route and may block."""

    def __init__(self, context: ApiContext) -> None:
        self._context = context

    def publish_rating(self, snapshot: Snapshot, query: RatingEvent) -> Published:
        """Publish a rating to Kafka. Requires a worker started with --demo."""
        value = msgspec.json.encode(query)
        decode_rating(value, None, get_current_time_ms(), get_current_time_ms(), snapshot.event_types)
        return self._publish(self._context.settings.ratings_topic, str(query.user_id).encode(), value)

    def publish_item(self, snapshot: Snapshot, query: ItemEvent) -> Published:
        """Publish an item to Kafka. Requires a worker started with --demo."""
        value = msgspec.json.encode(query)
        update = decode_item(value, None, get_current_time_ms(), get_current_time_ms())
        key = (BLOCK_KEY_PREFIX if update.op in ("block", "unblock") else b"") + update.item_id.encode()
        return self._publish(self._context.settings.items_topic, key, value)

    def _publish(self, topic: str, key: bytes, value: bytes) -> Published:
        if not self._context.publish:
            raise HttpError(403, "Only a worker started with --demo publishes events. Send yours to Kafka.")
        self._context.publish(topic, key, value)
        return Published(topic)
