"""Runs real workers against a broker and a Redis, and drives them through their external interfaces."""

import json
import os
import subprocess
import sys
import time
import urllib.error
import urllib.request

import msgspec
import redis
from confluent_kafka import Consumer, Producer, TopicPartition
from prometheus_client.parser import text_string_to_metric_families

from warmstart.common.packed_strings import PackedStrings
from warmstart.demo.servers import HOST, ChildProcess, find_free_port
from warmstart.schemas.settings import Settings
from warmstart.store.history import history
from warmstart.store.history.entries import read_first_section
from warmstart.worker.kafka.topics import ensure_topics

WARMSTART_COMMAND = [sys.executable, "-m", "warmstart"]
TIMEOUT_SECONDS = 180  # long, because a first run compiles the kernels
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_until(condition, description, timeout_seconds=TIMEOUT_SECONDS):
    """Poll `condition`, and return its first truthy value. Fail after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Timed out after {timeout_seconds} s waiting for {description}"
        time.sleep(0.05)
    return value


class WorkerProcess(ChildProcess):
    def __init__(self, arguments, log_path, **options):
        self.address = f"{HOST}:{find_free_port()}"
        super().__init__([*WARMSTART_COMMAND, "worker", "--http", self.address, *arguments], log_path, **options)

    def http_get(self, path):
        """Return the status code and body of GET `path`. The code is 0 if the connection fails."""
        try:
            with _OPENER.open(f"http://{self.address}{path}", timeout=60) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()
        except OSError:
            return 0, ""

    def is_ready(self):
        return self.http_get("/readyz")[0] == 200

    def wait_until_ready(self):
        self.wait_until(self.is_ready, "the worker to be ready", TIMEOUT_SECONDS)
        return self

    def get_status(self):
        code, body = self.http_get("/status")
        return json.loads(body) if code == 200 else None

    def is_idle(self):
        status = self.get_status()
        return status is not None and status["lag"] == status["pending"] == status["refreshing"] == 0

    def get_metric(self, name, **labels):
        """Return the sum of the samples of metric `name` that match `labels`."""
        samples = [
            sample
            for family in text_string_to_metric_families(self.http_get("/metrics")[1])
            for sample in family.samples
        ]
        matching_values = [
            sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items()
        ]
        assert matching_values, f"No sample of metric {name} matches the labels {labels}"
        return sum(matching_values)


def _normalise_history(value):
    """Return the history `value` without what depends on its write time and on its records' offsets."""
    events = history.decode_events(PackedStrings.from_list([value]))._replace(positions=None)
    (entries,) = history.merge_histories([history.EMPTY_HISTORY], events).encode()
    return int(history.read_header(value)["erasure_cutoff_ms"]), read_first_section(value), entries


class Stack:
    """Workers, topics and keys under one prefix.

    `settings` are passed to every worker and command as WARMSTART_ environment variables.
    """

    def __init__(self, directory, kafka, redis_url, prefix, model, client=None, **settings):
        self.directory = directory
        self.kafka = kafka
        self.prefix = prefix
        self.model_directory = model
        self.settings = {"kafka": kafka, "redis": redis_url, "prefix": prefix, "model": model}
        self.settings |= {"partitions": 4, "session_seconds": 6, "refresh_share": 1} | settings
        self.redis = client or redis.Redis.from_url(redis_url)
        self.workers = []
        self._all_workers = []
        ensure_topics(Settings(kafka=kafka, prefix=prefix, partitions=self.settings["partitions"]))
        self.recreate_producer()

    def recreate_producer(self):
        self.producer = Producer(
            {
                "bootstrap.servers": self.kafka,
                "linger.ms": 2,
                "message.max.bytes": 8 << 20,
                "queue.buffering.max.messages": 0,
                "log_level": 0,
            }
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for worker in self._all_workers:
            worker.kill()
            print(worker.read_log())  # pytest shows it if the test fails

    def build_environment(self, **settings):
        values = self.settings | settings
        return os.environ | {f"WARMSTART_{name.upper()}": str(value) for name, value in values.items()}

    def start_worker(self, *arguments, ready=True, **settings):
        log_path = self.directory / f"{self.prefix}-worker-{len(self._all_workers)}.log"
        worker = WorkerProcess(arguments, log_path, env=self.build_environment(**settings), cwd=self.directory)
        self.workers.append(worker)
        self._all_workers.append(worker)
        return worker.wait_until_ready() if ready else worker

    def stop_worker(self, worker, kill=False):
        """Stop or kill `worker`, and return its exit status."""
        self.workers.remove(worker)
        return worker.kill() if kill else worker.stop()

    def run_command(self, *arguments, status=0, **settings):
        """Run a CLI command, assert that it exits with `status`, and return its stdout and stderr."""
        command = [*WARMSTART_COMMAND, *map(str, arguments)]
        result = subprocess.run(
            command,
            env=self.build_environment(**settings),
            cwd=self.directory,
            capture_output=True,
            text=True,
            timeout=2 * TIMEOUT_SECONDS,
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout + result.stderr

    def produce(self, kind, value, key=None, **options):
        """Produce `value` to the topic of `kind`. It is bytes, None, or any JSON-serialisable value."""
        encoded = value if value is None or isinstance(value, bytes) else msgspec.json.encode(value)
        self.producer.produce(f"{self.prefix}.{kind}", encoded, key, **options)

    def publish_ratings(self, *events, **options):
        for event in msgspec.to_builtins(events):
            self.produce("ratings", event, str(event["user_id"]), **options)
        return self

    def publish_items(self, *events, **options):
        for event in msgspec.to_builtins(events):
            self.produce("items", event, str(event["item_id"]), **options)
        return self

    def flush(self):
        assert self.producer.flush(TIMEOUT_SECONDS) == 0

    def wait_until_idle(self):
        """Wait until all produced events are applied and committed, and all lists are rewritten."""
        self.flush()
        for _ in range(2):  # one worker's events can create work for another that was already checked
            for worker in self.workers:
                worker.wait_until(worker.is_idle, "the worker to catch up", TIMEOUT_SECONDS)
        wait_until(self.is_committed, "all offsets to be committed")
        for worker in self.workers:
            worker.wait_until(worker.is_idle, "the lists to be rewritten", TIMEOUT_SECONDS)
        return self

    def get_offsets(self, kind):
        """Return (committed offset, end offset) for each partition of the topic of `kind`."""
        topic = f"{self.prefix}.{kind}"
        consumer = self._create_consumer(self.prefix)
        partitions = [TopicPartition(topic, n) for n in consumer.list_topics(topic, 30).topics[topic].partitions]
        commits = consumer.committed(partitions, 30)
        offsets = [(max(commit.offset, 0), consumer.get_watermark_offsets(commit, 30)[1]) for commit in commits]
        consumer.close()
        return offsets

    def is_committed(self):
        return all(committed == end for kind in ("ratings", "items") for committed, end in self.get_offsets(kind))

    def read_dead_letters(self):
        topic = f"{self.prefix}.dead-letters"
        consumer = self._create_consumer(f"{self.prefix}-reader")
        end_offsets = [end for _, end in self.get_offsets("dead-letters")]
        consumer.assign([TopicPartition(topic, n, 0) for n in range(len(end_offsets))])
        records = consumer.consume(sum(end_offsets), 30) if sum(end_offsets) else []
        consumer.close()
        return records

    def read_json(self, key):
        value = self.redis.get(f"{self.prefix}:{key}")
        return value and json.loads(value)

    def read_user_list(self, user_id, list_name):
        return self.read_json(f"{{user:{user_id}}}:{list_name}")

    def scan_keys(self, pattern="*"):
        return sorted(
            {
                key.decode().removeprefix(f"{self.prefix}:")
                for key in self.redis.scan_iter(f"{self.prefix}:{pattern}", 5000)
            }
        )

    def dump_contents(self):
        """Return all lists and histories by key, without scores and fields that depend on the write time."""
        masked_fields = {"updated_at": 0, "scores": None}
        keys = [key for key in self.scan_keys() if key.startswith(("{user:", "item:", "popular:"))]
        # An impression log's bytes depend on when it was compacted.
        keys = [key for key in keys if not key.endswith("}#i")]
        pipeline = self.redis.pipeline(transaction=False)
        for key in keys:
            pipeline.get(f"{self.prefix}:{key}")
        return {
            key: _normalise_history(value)
            if key.startswith("{") and key.endswith("}#h")
            else json.loads(value) | masked_fields
            for key, value in zip(keys, pipeline.execute(), strict=True)
        }

    def dump_lists(self):
        return {key: value for key, value in self.dump_contents().items() if isinstance(value, dict)}

    def _create_consumer(self, group_id):
        options = {"enable.auto.commit": False, "log_level": 0, "fetch.wait.max.ms": 10}
        return Consumer({"bootstrap.servers": self.kafka, "group.id": group_id} | options)
