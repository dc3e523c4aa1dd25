"""Write the fixtures for the current formats: python -m tests.formats.make KAFKA_ADDRESS

Run it only after incrementing a FORMAT. Never regenerate a released fixture.
"""

import base64
import contextlib
import gzip
import json
import sys
import tarfile
import tempfile
import uuid
from pathlib import Path

from tests.support.lectures import write_encoder
from tests.support.stack import Stack
from tests.support.workload import get_sample, train_sample_model
from warmstart.demo.servers import PrivateRedis
from warmstart.ranking.model import versions
from warmstart.store.coordination import shared_state

FIXTURE_DIRECTORY = Path(__file__).parent
RATINGS = [
    {"user_id": "ana", "item_id": "b1", "rating": 5.0, "timestamp": "2026-05-01T10:00:00Z"},
    {"user_id": "ana", "item_id": "b2", "rating": 4.25, "timestamp": "2026-05-02T10:00:00Z"},
    {"user_id": "ana", "item_id": "né", "timestamp": "2026-05-03T10:00:00Z", "hide": False},
]
SUPERSEDED_EVENTS = [
    {"user_id": "ana", "item_id": "f130", "rating": 5, "timestamp": "2026-05-01T10:00:00Z"},
    {"user_id": "gone", "item_id": "b1", "timestamp": "2026-05-01T10:00:00Z"},
    {"item_id": "f1", "domain": "films", "timestamp": "2026-05-01T10:00:00Z"},
]
REMOVALS = [{"op": "delete", "user_id": "ana", "item_id": "f130"}, {"op": "forget", "user_id": "gone"}]
# From format 2 on.
BO_EVENTS = [
    {"user_id": "bo", "item_id": "b3", "timestamp": "2026-05-01T10:00:00Z", "weight": 2.5},
    {"user_id": "bo", "item_id": "b3", "timestamp": "2026-05-02T10:00:00Z"},
    {"op": "profile", "user_id": "bo", "interests": ["oceans"], "attributes": {"region": "uk"}},
    {"op": "merge", "user_id": "bo", "from": "visitor"},
]
IMPRESSION = {"op": "impression", "user_id": "bo", "items": ["f3", "f4"], "list": "films"}
PATCH = {"op": "patch", "item_id": "b3", "attributes": {"price": 9.5}}
# From format 3 on.
EVENT_TYPE_SETTINGS = 'objective = "purchase"\nevent_types = { cart = { hide = false }, purchase = {} }\n'
PURCHASE = {"user_id": "bo", "item_id": "b5", "event_type": "purchase", "order_id": "o7", "value": 19.5}
VARIANT = {"item_id": "s1-m", "domain": "shirts", "group_id": "s1", "embedding": [0.5, -0.25]}
ITEMS = [
    {"item_id": "né", "domain": "podcasts", "title": "Comets", "categories": [get_sample().items[0].categories[0]]},
    {"op": "delete", "item_id": "f1"},
    {"op": "block", "item_id": "f2"},
]


def encode_base64(value):
    return base64.b64encode(value).decode()


def dump_redis_commands(stack):
    """Yield the state as commands that any later Redis accepts. Offsets are broker-specific, and are omitted."""
    for name in stack.scan_keys("*"):
        key = f"{stack.prefix}:{name}"
        match stack.redis.type(key):
            case b"string" if not name.startswith("item:"):
                yield ["SET", name, encode_base64(stack.redis.get(key))]
            case b"hash" if not name.startswith("offsets:"):
                yield [
                    "HSET",
                    name,
                    *(encode_base64(part) for pair in stack.redis.hgetall(key).items() for part in pair),
                ]
            case b"set":
                yield ["SADD", name, *map(encode_base64, stack.redis.smembers(key))]
            case b"zset":
                members = stack.redis.zrange(key, 0, -1, withscores=True)
                yield [
                    "ZADD",
                    name,
                    *(encode_base64(part) for member, score in members for part in (repr(score).encode(), member)),
                ]


def write_fixtures(directory, kafka):
    write_encoder(directory / "encoder")
    with contextlib.chdir(directory):  # the model records this setting, so it is a relative path
        model_directory = train_sample_model(directory / "model", "--encoder", "encoder")
    train_sample_model(model_directory, "--ranker", "paper")
    versions.activate_version(model_directory, "1")
    with tarfile.open(FIXTURE_DIRECTORY / f"model-{versions.FORMAT}.tar.xz", "w:xz") as archive:
        archive.add(
            model_directory, "model", filter=lambda entry: entry.replace(uname="", gname="", uid=0, gid=0, deep=False)
        )
    with (
        PrivateRedis(directory) as server,
        Stack(directory, kafka, server.url, uuid.uuid4().hex, model_directory) as stack,
    ):
        settings_path = directory / "settings.toml"
        settings_path.write_text(EVENT_TYPE_SETTINGS)
        stack.start_worker(config=settings_path)
        stack.publish_ratings(*RATINGS, *SUPERSEDED_EVENTS[:2], *REMOVALS, *BO_EVENTS, IMPRESSION, PURCHASE)
        stack.publish_items(*ITEMS, PATCH, VARIANT).wait_until_idle()
        commands = json.dumps(list(dump_redis_commands(stack))).encode()
    (FIXTURE_DIRECTORY / f"redis-{shared_state.FORMAT}.json.gz").write_bytes(gzip.compress(commands, mtime=0))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_fixtures(Path(temporary_directory), sys.argv[1])
