"""The check of `warmstart block` that its item exists."""

from argparse import Namespace

import pytest

from warmstart.cli.commands import block
from warmstart.common.errors import UserError
from warmstart.schemas.lists import get_item_key
from warmstart.schemas.settings import Settings
from warmstart.store.coordination import shared_state
from warmstart.store.redis.client import RedisClient
from warmstart.worker.kafka.topics import ensure_topics


@pytest.mark.parametrize(
    ("item_id", "is_forced", "expected"),
    [
        ("B3", False, r"There is no item B3\. Did you mean b3\?"),
        ("streamed-itme", False, r"Did you mean streamed-item\?"),
        ("b3", False, "The event is in Kafka"),
        ("streamed-item", False, "The event is in Kafka"),
        ("B3", True, "The event is in Kafka"),
    ],
)
def test_block_of_unknown_item_is_refused_unless_forced(
    kafka, redis_url, prefix, model_directory, item_id, is_forced, expected
):
    settings = Settings(kafka=kafka, redis=redis_url, prefix=prefix, model=str(model_directory), partitions=1)
    ensure_topics(settings)
    client = RedisClient(settings)
    shared_state.initialise_state(client)
    client.set_many([get_item_key(prefix, "streamed-item")], [b"{}"])
    with pytest.raises(UserError, match=expected):
        block.run(settings, Namespace(command="block", id=item_id, force=is_forced, timeout=0))
