"""Tests that a worker produces the fault-free histories and lists on each Redis topology."""

import redis

from tests.support import redis_servers
from tests.support.stack import Stack
from warmstart.demo.servers import HOST


def test_cluster_behind_single_endpoint(tmp_path, real_kafka, start_redis, prefix, model_directory, workload):
    with Stack(tmp_path, real_kafka, redis_servers.start_hidden_cluster(start_redis), prefix, model_directory) as stack:
        workload.send_records(stack, workload.records)
        worker = stack.start_worker()
        workload.assert_expected_contents(stack)
        assert worker.get_metric("warmstart_redis_errors_total") == 0


def test_sentinel_failover_after_primary_is_killed(
    tmp_path, real_kafka, start_redis, prefix, model_directory, workload
):
    primary, replica = redis_servers.start_replicated_pair(start_redis)
    parts = workload.split_records(2)
    with redis_servers.Sentinel(tmp_path, primary, "s3cret") as sentinel:
        url = f"redis+sentinel://{HOST}:{sentinel.port}/main?sentinel_password=s3cret"
        with Stack(tmp_path, real_kafka, url, prefix, model_directory, client=redis.Redis(HOST, replica.port)) as stack:
            worker = stack.start_worker()
            workload.send_records(stack, parts[0])
            primary.kill()
            workload.send_records(stack, parts[1])
            workload.assert_expected_contents(stack)
            assert "s3cret" not in worker.read_log()
