"""Fault injection. After each fault, every history and list must equal those of a fault-free run."""

import json
import random
import shutil
import signal
import time
import zlib
from contextlib import ExitStack

import pytest
import redis
from confluent_kafka import Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewPartitions

from tests.support.redis_servers import start_cluster
from tests.support.stack import TIMEOUT_SECONDS, Stack, wait_until
from tests.support.tcp_proxy import TcpProxy
from tests.support.workload import get_sample, train_sample_model
from warmstart.demo.servers import HOST, find_free_port
from warmstart.ranking.model import versions

pytestmark = pytest.mark.slow

APPEND_ONLY_ARGUMENTS = ("--appendonly", "yes")


@pytest.fixture
def create_stack(tmp_path, real_kafka, redis_url, prefix, model_directory):
    with ExitStack() as stacks:
        yield lambda kafka=real_kafka, url=redis_url, **settings: stacks.enter_context(
            Stack(tmp_path, kafka, url, prefix, model_directory, **settings)
        )


def send_gradually(workload, stack, records, duration_seconds):
    for n in range(20):
        workload.send_records(stack, records[n::20])
        time.sleep(duration_seconds / 20)


def test_state_converges_when_workers_are_killed_at_random_times(create_stack, workload):
    stack = create_stack(session_seconds=3)
    rng = random.Random(1)
    stack.start_worker(ready=False)
    for batch in workload.split_records(3):
        stack.start_worker()
        workload.send_records(stack, batch)
        time.sleep(rng.uniform(0, 0.15))
        stack.stop_worker(stack.workers[0], kill=True)  # the oldest, which also writes the item lists
    workload.assert_expected_contents(stack)


def test_workers_share_load_and_rebalance_on_join_and_leave(create_stack, workload):
    stack = create_stack()
    batches = workload.split_records(3)
    initial_workers = [stack.start_worker(ready=False) for _ in range(2)]
    wait_until(
        lambda: all("ratings agent has 2" in worker.read_log() and worker.is_ready() for worker in initial_workers),
        "both workers to join the group",
    )
    workload.send_records(stack, batches[0])
    stack.wait_until_idle()
    event_counts = [worker.get_metric("warmstart_events_total", kind="ratings") for worker in initial_workers]
    assert min(event_counts) > 0.35 * sum(event_counts)

    third_worker = stack.start_worker(ready=False)
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not third_worker.is_ready():
        assert time.monotonic() < deadline, "Timed out waiting for the third worker to be ready"
        send_gradually(workload, stack, batches[1], 0.5)
    initial_workers[0].process.terminate()
    send_gradually(workload, stack, batches[1] + batches[2], 1)
    assert stack.stop_worker(initial_workers[0]) == 0
    workload.assert_expected_contents(stack)


def test_worker_paused_past_session_timeout_rejoins(create_stack, workload):
    stack = create_stack(session_seconds=3)
    batches = workload.split_records(3)
    paused_worker = stack.start_worker()
    stack.start_worker()
    workload.send_records(stack, batches[0])
    paused_worker.process.send_signal(signal.SIGSTOP)
    stack.workers.remove(paused_worker)
    workload.send_records(stack, batches[1])
    stack.wait_until_idle()
    paused_worker.process.send_signal(signal.SIGCONT)
    stack.workers.append(paused_worker)
    send_gradually(workload, stack, batches[2], 1)
    wait_until(lambda: paused_worker.read_log().count("ratings agent has 2") >= 2, "the paused worker to rejoin")
    workload.assert_expected_contents(stack)


def test_flushed_redis_serves_no_lists_until_broker_restarts(create_stack, workload, start_kafka, start_redis):
    broker = start_kafka()
    stack = create_stack(kafka=broker.address, url=start_redis().url)
    batches = workload.split_records(2)
    worker = stack.start_worker()
    workload.send_records(stack, batches[0])
    broker.kill()
    wait_until(lambda: worker.http_get("/readyz")[0] == 503, "the worker to report not ready")
    stack.redis.flushall()
    wait_until(lambda: stack.scan_keys("{shared}:state"), "the worker to initialise the shared state")
    assert (worker.http_get("/v1/popular?domain=films")[0], stack.dump_lists()) == (503, {})
    broker.start()
    workload.send_records(stack, batches[1])
    workload.assert_expected_contents(stack)


def test_state_converges_despite_repeated_broker_connection_resets(create_stack, workload, start_kafka):
    port = find_free_port()
    broker = start_kafka(properties={"advertised.listeners": f"PLAINTEXT://{HOST}:{port}"})
    with TcpProxy(port, broker.port) as proxy:
        stack = create_stack(kafka=broker.address)
        batches = workload.split_records(2)
        rng = random.Random(1)
        stack.start_worker()
        workload.send_records(stack, batches[0])
        for _ in range(60):
            proxy.reset_connections()
            time.sleep(rng.random() / 6)
        workload.send_records(stack, batches[1])
        workload.assert_expected_contents(stack)


def test_no_commit_while_redis_is_down_paused_read_only_or_full(create_stack, workload, start_redis):
    server = start_redis(*APPEND_ONLY_ARGUMENTS)
    unreachable_primary = start_redis("--requirepass", "never lets a replica in")
    stack = create_stack(url=server.url)
    worker = stack.start_worker()
    execute = stack.redis.execute_command
    faults = [
        (server.stop, server.start),
        (lambda: execute("CLIENT", "PAUSE", 600_000, "WRITE"), lambda: execute("CLIENT", "UNPAUSE")),
        (
            lambda: execute("REPLICAOF", "127.0.0.1", unreachable_primary.port),
            lambda: execute("REPLICAOF", "NO", "ONE"),
        ),
        (lambda: stack.redis.config_set("maxmemory", 1), lambda: stack.redis.config_set("maxmemory", 0)),
    ]
    for (inject_fault, clear_fault), batch in zip(faults, workload.split_records(4), strict=True):
        committed = [offset for offset, _ in stack.wait_until_idle().get_offsets("ratings")]
        error_count = worker.get_metric("warmstart_redis_errors_total")
        inject_fault()
        workload.send_records(stack, batch)
        wait_until(
            lambda error_count=error_count: worker.get_metric("warmstart_redis_errors_total") > error_count + 3,
            "Redis errors to be counted",
        )
        assert (worker.http_get("/readyz")[0], worker.http_get("/healthz")[0]) == (503, 200)
        assert [offset for offset, _ in stack.get_offsets("ratings")] == committed
        clear_fault()
        worker.wait_until_ready()
    workload.assert_expected_contents(stack)
    assert worker.get_metric("warmstart_lost_events_total") == worker.get_metric("warmstart_redis_rebuilds_total") == 0


def test_sigterm_exits_without_commit_while_redis_is_unresponsive(create_stack, workload, start_redis):
    server = start_redis()
    stack = create_stack(url=server.url)
    worker = stack.start_worker()
    server.child.process.send_signal(signal.SIGSTOP)
    workload.send_records(stack, workload.records)
    worker.process.terminate()
    assert worker.process.wait(10) == 0
    assert [committed for committed, _ in stack.get_offsets("ratings")] == [0] * 4
    server.child.process.send_signal(signal.SIGCONT)
    stack.stop_worker(worker)
    stack.start_worker()
    workload.assert_expected_contents(stack)


def test_state_is_rebuilt_after_redis_rollback_and_flush(create_stack, workload, start_redis):
    server = start_redis()
    stack = create_stack(url=server.url)
    batches = workload.split_records(2)
    worker = stack.start_worker()
    workload.send_records(stack, batches[0])
    stack.wait_until_idle().redis.save()
    workload.send_records(stack, batches[1])
    stack.wait_until_idle()
    server.kill()
    server.start()
    workload.assert_expected_contents(stack)
    assert worker.get_metric("warmstart_redis_rebuilds_total") >= 1
    assert "Finished replaying" in worker.read_log()

    stack.redis.flushall()
    workload.assert_expected_contents(stack)
    assert worker.get_metric("warmstart_lost_events_total") == 0


def test_events_deleted_from_kafka_are_reported_and_restored_by_backfill(create_stack, workload):
    stack = create_stack()
    batches = workload.split_records(2)
    first_worker = stack.start_worker()
    workload.send_records(stack, batches[0])
    stack.wait_until_idle().stop_worker(first_worker)
    workload.send_records(stack, batches[1])
    offsets = stack.get_offsets("ratings")
    end_offsets = [TopicPartition(f"{stack.prefix}.ratings", n, end) for n, (_, end) in enumerate(offsets)]
    admin = AdminClient({"bootstrap.servers": stack.kafka})
    assert [future.result().low_watermark for future in admin.delete_records(end_offsets).values()]

    worker = stack.start_worker()
    assert worker.get_metric("warmstart_lost_events_total") == sum(end - committed for committed, end in offsets)
    assert "EVENTS LOST" in worker.read_log()
    workload.send_records(stack, batches[1])
    workload.assert_expected_contents(stack)


def test_state_converges_with_reordering_duplicates_repartitioning_and_transactions(create_stack, workload):
    stack = create_stack()
    batches = workload.split_records(4, seed=5)
    rng = random.Random(2)
    for _ in range(2):
        stack.start_worker(ready=False)
    for worker in stack.workers:
        worker.wait_until_ready()
    for kind, value, key, timestamp_ms in batches[0] + batches[1][::3]:
        stack.produce(kind, value, key if kind == "items" else None, timestamp=timestamp_ms, partition=rng.randrange(4))
    admin = AdminClient({"bootstrap.servers": stack.kafka})
    admin.create_partitions([NewPartitions(f"{stack.prefix}.ratings", 7)])[f"{stack.prefix}.ratings"].result()
    wait_until(
        lambda: (
            len(stack.producer.list_topics(f"{stack.prefix}.ratings").topics[f"{stack.prefix}.ratings"].partitions) == 7
        ),
        "the new partitions to be visible",
    )
    for kind, value, key, timestamp_ms in batches[1] + batches[2] + batches[0][::3]:
        stack.produce(
            kind,
            value,
            key,
            timestamp=timestamp_ms,
            partition=zlib.adler32(key.encode()) % (7 if kind == "ratings" else 4),
        )

    producer = Producer({"bootstrap.servers": stack.kafka, "transactional.id": stack.prefix, "log_level": 0})
    producer.init_transactions(60)
    aborted = [
        ("ratings", {"op": "forget", "user_id": key}, key, 0) for kind, _, key, _ in batches[3] if kind == "ratings"
    ]
    for records, end_transaction in ((batches[3], producer.commit_transaction), (aborted, producer.abort_transaction)):
        producer.begin_transaction()
        for kind, value, key, timestamp_ms in records:
            producer.produce(f"{stack.prefix}.{kind}", json.dumps(value), key, timestamp=timestamp_ms)
        producer.flush(60)
        end_transaction(60)
    workload.assert_expected_contents(stack)


def test_state_is_rebuilt_when_one_of_three_cluster_nodes_loses_data(create_stack, workload, start_redis):
    nodes = start_cluster(start_redis, 3)
    stack = create_stack(url=nodes[0].url, client=redis.RedisCluster.from_url(nodes[0].url))
    batches = workload.split_records(2)
    stack.start_worker()
    workload.send_records(stack, batches[0])
    stack.wait_until_idle()
    redis.Redis.from_url(nodes[1].url).flushall()
    workload.send_records(stack, batches[1])
    workload.assert_expected_contents(stack)
    assert min(redis.Redis.from_url(node.url).dbsize() for node in nodes) > 500


def test_model_swap_and_rollback_under_load_with_two_workers(create_stack, workload, model_directory, tmp_path):
    stack = create_stack()
    batches = workload.split_records(3)
    model_copy = stack.settings["model"] = shutil.copytree(model_directory, tmp_path / "model")
    for _ in range(2):
        stack.start_worker(ready=False)
    workload.send_records(stack, batches[0])
    stack.publish_ratings(*(rating for rating in get_sample().ratings if rating.user_id == "ana")).wait_until_idle()
    list_keys = [f"{stack.prefix}:{name}" for name in ("popular:books", "item:b1", "{user:ana}:films")]

    def send_until_model_is_active(batch, version):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not all((worker.get_status() or {}).get("model") == version for worker in stack.workers):
            assert time.monotonic() < deadline, f"Timed out waiting for model version {version} to be active"
            send_gradually(workload, stack, batch, 0.2)
            assert stack.redis.exists(*list_keys) == len(list_keys)
        workload.send_records(stack, batch)
        assert {value["model"] for value in stack.wait_until_idle().dump_lists().values()} == {version}

    train_sample_model(model_copy, "--ranker", "paper")
    send_until_model_is_active(batches[1], "2")
    deleted_ids = {
        value["item_id"] for kind, value, *_ in batches[0] + batches[1] if kind == "items" and value.get("op")
    }
    assert deleted_ids.isdisjoint(
        item for value in stack.dump_lists().values() for item in value["items"] + value["new"]
    )
    versions.roll_back(model_copy)
    send_until_model_is_active(batches[2], "1")
    workload.assert_expected_contents(stack)

    (model_copy / "2" / "items.domain.npy").write_bytes(b"damaged")
    (model_copy / "current").write_text("2")
    for worker in stack.workers:
        wait_until(lambda worker=worker: worker.get_metric("warmstart_model_refused") == 1, "the model to be rejected")
        assert f"{model_copy / '2'} is damaged" in worker.read_log()
    workload.send_records(stack, batches[0])
    workload.assert_expected_contents(stack)
