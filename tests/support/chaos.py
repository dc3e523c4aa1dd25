"""A random event stream, and the faults to inject into a stack while it consumes the stream."""

import shutil
import signal
import time

import msgspec

from tests.support import topic_admin
from tests.support.redis_servers import connect_admin, wait_for_cluster
from tests.support.stack import wait_until
from tests.support.workload import get_sample
from warmstart.ranking.model import versions
from warmstart.schemas.times import DAY_MS, HOUR_MS, get_current_time_ms

CLOCK_SKEW_MS = 300_000


class TrafficGenerator:
    """Sends events late, duplicated, to random partitions and out of order.

    The reference model receives each event once, in order.
    """

    def __init__(self, stack, reference, rng, excluded_item_ids):
        self._stack = stack
        self._reference = reference
        self._rng = rng
        self._item_records = [
            msgspec.to_builtins(item) for item in get_sample().items if item.item_id not in excluded_item_ids
        ]
        self._item_ids = [record["item_id"] for record in rng.sample(self._item_records, 25)]
        self._item_ids += [f"new-{n}" for n in range(25)]
        self._user_ids = [f"u{n}" for n in range(150)]
        self._time_ms = get_current_time_ms() - 1000
        self._delayed_events = []
        self._sent_events = []

    def send_batch(self, count=120):
        """Generate `count` events, delay a tenth of them, and send the rest with some duplicates."""
        rng = self._rng
        wait_until(lambda: get_current_time_ms() > self._time_ms + count, "the clock to pass the previous batch")
        self._time_ms = get_current_time_ms() - count - 1
        for _ in range(count):
            self._time_ms += 1
            event = self._generate_item_event() if rng.random() < 0.2 else self._generate_user_event()
            self._reference.apply_event(event, self._time_ms)
            self._delayed_events.append((event, self._time_ms))
        rng.shuffle(self._delayed_events)
        due_events = self._delayed_events[count // 10 :]
        self._delayed_events = self._delayed_events[: count // 10]
        self._sent_events += due_events
        self._send_events(due_events + rng.sample(self._sent_events, count // 10))

    def send_delayed_events(self):
        """Send what is still delayed, and an impression that is newer than any that has been erased."""
        self._time_ms += 1
        impression = {"user_id": "last", "op": "impression", "items": self._item_ids[:1]}
        self._reference.apply_event(impression, self._time_ms)
        self._send_events([*self._delayed_events, (impression, self._time_ms)])

    def backfill_user_events(self):
        """Send all user events again with explicit timestamps, as a backfill from a file does."""
        for event, timestamp_ms in self._sent_events:
            if "user_id" in event:
                self._stack.publish_ratings(event | {"timestamp": timestamp_ms})

    def _send_events(self, events):
        for event, timestamp_ms in events:
            kind = "ratings" if "user_id" in event else "items"
            partition = self._rng.randrange(4)
            self._stack.produce(
                kind,
                event | {"timestamp": timestamp_ms},
                event.get("user_id") or event["item_id"],
                timestamp=timestamp_ms,
                partition=partition,
            )
        self._stack.flush()

    def _generate_user_event(self):
        rng = self._rng
        user = rng.choice(self._user_ids)
        item = rng.choice([*self._item_ids, *(record["item_id"] for record in self._item_records[::9])])
        user_group = self._user_ids[self._user_ids.index(user) // 5 * 5 :][:5]
        attributes = {"region": rng.choice(["uk", "de"])}
        weighted_fields = [
            (50, {"item_id": item}),
            (35, {"item_id": item, "rating": rng.choice([1, 4, 5, 5])}),
            (6, {"item_id": item, "op": "delete"}),
            (3, {"op": "profile", "interests": rng.choice(self._item_records)["categories"], "attributes": attributes}),
            (4, {"op": "merge", "from": rng.choice([member for member in user_group[2:] if member != user])}),
            # A visitor's erasure reaches its account only if no second claim was delivered before it.
            (2 * (user in user_group[:2]), {"op": "forget"}),
            (10, {"op": "impression", "items": list(dict.fromkeys([item, *rng.sample(self._item_ids, 3)]))}),
        ]
        return {"user_id": user} | self._choose_weighted(weighted_fields)

    def _generate_item_event(self):
        rng = self._rng
        record = {name: value for name, value in rng.choice(self._item_records).items() if name != "domain"}
        attributes = {"price": rng.choice([None, 5, 50]), "regions": rng.choice([None, ["uk"], ["uk", "de"]])}
        weighted_fields = [
            (4, record | {"domain": rng.choice(["books", "films", "podcasts"]), "attributes": attributes}),
            (2, record),
            (6, {"op": "patch", "attributes": dict([rng.choice(list(attributes.items()))])}),
            (1, {"op": "patch", "title": record["title"]}),
            (2, {"available": rng.random() < 0.7}),
            (2, {"op": rng.choice(["delete", "block", "unblock", "unblock"])}),
        ]
        return self._choose_weighted(weighted_fields) | {"item_id": rng.choice(self._item_ids)}

    def _choose_weighted(self, weighted_choices):
        weights, choices = zip(*weighted_choices, strict=True)
        return self._rng.choices(choices, weights)[0]


class FaultInjector:
    """Each method named in `NAMES` injects one fault. A fault of Redis affects one of `servers`.

    `expected_skewed_items` maps each user with a skewed clock to the item ids expected in the history.
    """

    NAMES = (
        "kill_worker",
        "pause_worker",
        "back_up_redis",
        "flush_redis",
        "restore_redis",
        "compact_items_topic",
        "send_skewed_events",
        "resend_dead_letters",
        "swap_model",
        "expire_ratings_topic",
    )

    def __init__(self, stack, servers, traffic, reference, rng, skewed_items):
        self._stack = stack
        self._servers = servers
        self._traffic = traffic
        self._reference = reference
        self._rng = rng
        self._skewed_items = skewed_items
        self._backups = []
        self._needs_backup = False
        self.expected_skewed_items = {f"fast-{n}": set() for n in range(4)}
        self._dead_lettered_items = {user: set() for user in self.expected_skewed_items}
        topic_admin.configure_topic(stack, "ratings", message_timestamp_after_max_ms=DAY_MS)
        eager_compaction = {"segment_ms": 1000, "min_cleanable_dirty_ratio": 0.0, "delete_retention_ms": 0}
        topic_admin.configure_topic(stack, "changelog", **eager_compaction)

    def kill_worker(self):
        self._stack.stop_worker(self._rng.choice(self._stack.workers), kill=True)
        self._stack.start_worker(ready=False)

    def pause_worker(self):
        """Suspend a worker, either briefly or for longer than its session timeout."""
        process = self._rng.choice(self._stack.workers).process
        process.send_signal(signal.SIGSTOP)
        for _ in range(self._rng.choice([1, 8])):
            self._traffic.send_batch(30)
            time.sleep(0.4)
        process.send_signal(signal.SIGCONT)

    def back_up_redis(self):
        for server in self._servers:
            connect_admin(server).save()
            path = self._stack.directory / f"{time.monotonic_ns()}.rdb"
            self._backups.append((server, shutil.copy(server.directory / "dump.rdb", path)))

    def flush_redis(self):
        """Delete all keys. If Kafka has dropped ratings, restore a backup instead, as a replay is not enough."""
        if self._needs_backup:
            return self.restore_redis()
        connect_admin(self._rng.choice(self._servers)).flushall()

    def restore_redis(self):
        server, backup_path = self._rng.choice(self._backups)
        server.kill()
        shutil.copy(backup_path, server.directory / "dump.rdb")
        server.start()
        if len(self._servers) > 1:
            wait_for_cluster(server)

    def swap_model(self):
        """Activate a copy of the model as a new version, so that backups refer to inactive versions."""
        directory = self._stack.model_directory
        versions.activate_version(directory, versions.save_model(versions.load_model(directory), directory))

    def compact_items_topic(self):
        topic_admin.delete_all_records(self._stack.wait_until_idle(), "items")

    def expire_ratings_topic(self):
        self._stack.wait_until_idle()
        self._backups = []
        self._needs_backup = True
        self.back_up_redis()
        topic_admin.delete_all_records(self._stack, "ratings")
        self._traffic.backfill_user_events()

    def send_skewed_events(self):
        """Send keyed events in their true order, from clocks that are behind, accurate or ahead."""
        rng = self._rng
        stack = self._stack
        for _ in range(12):
            user = rng.choice(list(self.expected_skewed_items))
            item = f"b{rng.randrange(1, 99)}"
            skew_ms = rng.choice([0, CLOCK_SKEW_MS, CLOCK_SKEW_MS, 2 * HOUR_MS])
            removal_time_ms = get_current_time_ms() + rng.choice([0, -30_000, -CLOCK_SKEW_MS])
            if self.expected_skewed_items[user] and rng.random() < 0.2:
                item = rng.choice(sorted(self.expected_skewed_items[user]))
                self.expected_skewed_items[user].remove(item)
                stack.publish_ratings({"op": "delete", "user_id": user, "item_id": item}, timestamp=removal_time_ms)
            elif rng.random() < 0.3:
                self.expected_skewed_items[user] = set()
                self._dead_lettered_items[user] = set()
                stack.publish_ratings({"op": "forget", "user_id": user}, timestamp=removal_time_ms)
            else:
                (self._dead_lettered_items if skew_ms > HOUR_MS else self.expected_skewed_items)[user].add(item)
                stack.publish_ratings({"user_id": user, "item_id": item}, timestamp=get_current_time_ms() + skew_ms)
            fields = rng.choice([{"op": "delete"}, {"title": item}, {"op": "patch", "description": item}])
            self._reference.apply_event(event := {"item_id": rng.choice(self._skewed_items), **fields}, 0)
            item_time_ms = get_current_time_ms() + rng.choice([0, CLOCK_SKEW_MS])
            stack.publish_items(
                event, timestamp=removal_time_ms if fields.get("op") == "delete" else item_time_ms
            ).flush()
            time.sleep(0.003)

    def resend_dead_letters(self):
        self._stack.publish_ratings({"user_id": "u0", "item_id": "b1", "rating": 99})
        self._stack.publish_items({"item_id": "b1", "domain": "?"})
        self._stack.wait_until_idle().run_command("dead-letters", "resend")
        for user, items in self._dead_lettered_items.items():
            self.expected_skewed_items[user] |= items
            items.clear()
