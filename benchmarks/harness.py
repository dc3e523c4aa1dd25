"""Timing and CPU measurement shared by the benchmarks."""

import os
import subprocess
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from redis import RedisCluster

from benchmarks.workload import DOMAINS, SyntheticSite
from tests.support.redis_servers import start_cluster
from tests.support.stack import WARMSTART_COMMAND, Stack
from warmstart.demo.servers import PrivateRedis
from warmstart.schemas.settings import Settings

Metrics = dict[str, Any]

_TIMEOUT_SECONDS = 3600


def time_command(*arguments: object, environment: dict[str, str] | None = None) -> Metrics:
    """Run `warmstart` with `arguments`, and return its wall time and peak memory."""
    start_time = time.perf_counter()
    child = subprocess.Popen([*WARMSTART_COMMAND, *map(str, arguments)], env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        raise SystemExit(f"`warmstart {arguments[0]}` exited with status {child.returncode}.")
    return {"s": round(time.perf_counter() - start_time, 2), "peak_mb": usage.ru_maxrss >> 10}


class BenchmarkStack(Stack):
    """A test stack with private Redis servers, so that their CPU time can be measured."""

    servers: list[PrivateRedis]

    def get_cpu_seconds(self) -> float:
        children = [*self.workers, *(server.child for server in self.servers)]
        return sum(sum(psutil.Process(child.process.pid).cpu_times()[:2]) for child in children)

    def time_command(self, *arguments: object) -> Metrics:
        return time_command(*arguments, environment=self.build_environment())

    def time_until(self, condition: Callable[[], object], start_time: float) -> float:
        """Wait until `condition` is true, and return the seconds since `start_time`."""
        while not condition():
            for worker in self.workers:
                if worker.process.poll() is not None:
                    raise SystemExit(f"A worker exited with status {worker.process.returncode} during the benchmark.")
            if time.perf_counter() > start_time + _TIMEOUT_SECONDS:
                raise SystemExit(f"The benchmark's condition was not met within {_TIMEOUT_SECONDS} seconds.")
            time.sleep(0.01)
        return round(time.perf_counter() - start_time, 2)

    def time_until_idle(self, start_time: float) -> float:
        self.flush()
        return self.time_until(lambda: all(worker.is_idle() for worker in self.workers), start_time)

    def measure_throughput(self, records: Sequence[tuple[str, bytes]]) -> Metrics:
        """Publish `records` at full speed, and return the throughput and CPU time per event."""
        start_cpu_seconds = self.get_cpu_seconds()
        start_time = time.perf_counter()
        for index, (key, value) in enumerate(records):
            self.produce("ratings", value, key)
            if index % 50_000 == 0:
                self.flush()
        seconds = self.time_until_idle(start_time)
        cpu_seconds_per_event = (self.get_cpu_seconds() - start_cpu_seconds) / len(records)
        return {
            "events_per_s": round(len(records) / seconds),
            "cpu_us_per_event": round(cpu_seconds_per_event * 1e6, 1),
        }

    def measure_latency(
        self, records: Sequence[tuple[str, bytes]], should_stop: Callable[[], bool], events_per_second: int = 1000
    ) -> Metrics:
        """Publish `records` at a constant rate until `should_stop()`, and return latency percentiles.

        Every tenth event is a probe with a new user id, timed until that user's list is in Redis.
        """
        pending_probes: dict[str, float] = {}
        latencies = []
        sent_count = 0
        run_id = uuid.uuid4().hex[:6]
        start_time = time.perf_counter()
        is_stopped = False
        while not is_stopped or pending_probes:
            while not is_stopped and sent_count <= (time.perf_counter() - start_time) * events_per_second:
                key, value = records[sent_count % len(records)]
                if sent_count % 10 == 0:
                    probe = f"probe-{run_id}-{sent_count}"
                    value = value.replace(key.encode(), probe.encode())
                    key = probe
                    pending_probes[f"{self.prefix}:{{user:{probe}}}:{DOMAINS[0]}"] = (
                        start_time + sent_count / events_per_second
                    )
                self.produce("ratings", value, key)
                sent_count += 1
            responses = zip(
                list(pending_probes), self.redis.mget(list(pending_probes)) if pending_probes else [], strict=True
            )
            latencies += [time.perf_counter() - pending_probes.pop(key) for key, value in responses if value]
            if pending_probes and time.perf_counter() > next(iter(pending_probes.values())) + _TIMEOUT_SECONDS:
                raise SystemExit(f"A probe user's list was not written within {_TIMEOUT_SECONDS} seconds.")
            is_stopped = is_stopped or should_stop()
            time.sleep(0.002)
        return {
            f"p{percentile}_ms": round(float(np.percentile(latencies, percentile)) * 1000, 1) for percentile in (50, 99)
        }

    def measure_backfill(self, ratings_path: str, rating_count: int) -> Metrics:
        start_time = time.perf_counter()
        send_metrics = self.time_command("send", "--ratings", ratings_path)
        return {
            "ratings": rating_count,
            "ratings_per_s": round(rating_count / self.time_until_idle(start_time)),
            "send_peak_mb": send_metrics["peak_mb"],
        }

    def stream_items(self, site: SyntheticSite, start: int, count: int, domain: str | None = None) -> None:
        self.publish_items(
            *site.generate_items(site.item_count + start, count, domain=domain).iter_rows(named=True)
        ).flush()


@contextmanager
def start_benchmark_stack(directory: Path, kafka: str, model: Path, cluster_nodes: int = 0) -> Iterator[BenchmarkStack]:
    prefix = f"bench-{uuid.uuid4().hex[:8]}"
    with ExitStack() as exit_stack:

        def start_redis(*options: object) -> PrivateRedis:
            return exit_stack.enter_context(PrivateRedis(directory / uuid.uuid4().hex, *options))

        servers = start_cluster(start_redis, cluster_nodes) if cluster_nodes else [start_redis()]
        url = servers[0].url
        refresh_share = Settings().refresh_share
        client = RedisCluster.from_url(url) if cluster_nodes else None
        with BenchmarkStack(directory, kafka, url, prefix, model, client, refresh_share=refresh_share) as stack:
            stack.servers = servers
            yield stack
