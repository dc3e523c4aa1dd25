"""Benchmark scenarios. Each yields (name, metrics) pairs as it measures them."""

import json
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import quote

import numpy as np
import psutil

from benchmarks.harness import BenchmarkStack, Metrics, start_benchmark_stack, time_command
from benchmarks.simulations import benchmark_exploration, benchmark_intervals
from benchmarks.workload import DOMAINS, REGIONS, SyntheticSite
from warmstart.ranking.model import versions

Results = Iterator[tuple[str, object]]

_IN_STOCK = {"price": {"$lte": 50}, "stock": {"$gt": 0}}
_LISTS = {
    "plain": {},
    "filtered": {"filter": _IN_STOCK},
    "by_region": {"filter": _IN_STOCK | {"regions": {"$user": "region"}}},
    "all_rules": {
        "filter": _IN_STOCK | {"regions": {"$user": "region"}},
        "max_per_author": 2,
        "boost": [{"filter": {"price": {"$gte": 40}}, "by": 1.5}],
        "pin": ["item-9"],
    },
}


def benchmark_training(site: SyntheticSite, directory: Path, kafka: str) -> Results:
    """Time `train` and `evaluate` without text, and `--help`."""
    options = site.write_files(directory, text=False)
    yield "help_s", min(time_command("--help")["s"] for _ in range(3))
    yield "train", time_command("train", *options, "--out", directory / "model")
    if site.user_count <= 100_000:
        yield "evaluate", time_command("evaluate", *options, "--out", directory / "report")


def benchmark_encoder(site: SyntheticSite, directory: Path, kafka: str) -> Results:
    """Measure the training time per item that the default encoder adds. Downloads that encoder."""
    small_site = SyntheticSite(min(site.item_count, 2000), 100, site.seed)
    options = small_site.write_files(directory, text=True)
    stub_metrics, real_metrics = (
        time_command("train", *options, *extra_options, "--out", directory / f"{len(extra_options)}")
        for extra_options in ([], ["--encoder", "auto"])
    )
    yield "ms_per_item", round((real_metrics["s"] - stub_metrics["s"]) / small_site.item_count * 1000, 1)


def benchmark_serving(site: SyntheticSite, directory: Path, kafka: str) -> Results:
    """Measure every feature of a running worker, on a catalogue with text."""
    pool_size = min(site.item_count // 20, 5000)
    with start_benchmark_stack(directory, kafka, directory / "model") as stack:
        yield from _populate_stack(stack, site)
        yield "idle_share_of_a_core", _measure_idle_cpu(stack, min(site.item_count / 2000, 10))
        yield "ratings", _measure_event_cpu(stack, site.generate_rating_records(0))
        yield "first_new_item", _measure_item_arrival(stack, site, 0, 1)
        yield f"burst_of_{pool_size // 5}", _measure_item_arrival(stack, site, 1, pool_size // 5)
        yield (
            "filling_the_pools",
            _measure_item_arrival(stack, site, 1 + pool_size // 5, pool_size - 1 - pool_size // 5),
        )
        yield f"ratings_with_{pool_size}_new_items", _measure_event_cpu(stack, site.generate_rating_records(1))
        yield "one_more_new_item", _measure_item_arrival(stack, site, pool_size, 1)
        yield "takedown", _measure_takedown(stack)
        yield "ratings_beside_a_heavy_user", _measure_heavy_user(stack, site)
        yield "read_api", _measure_read_api(stack, site)
        yield "swap", _measure_model_swap(stack, site)
        stack.stop_worker(stack.workers[0])
        yield "restart_s", _time_worker_start(stack)
        stack.time_until_idle(time.perf_counter())
        _time_worker_start(stack)
        stack.time_until(
            lambda: all("ratings agent has 2" in worker.read_log() and worker.is_idle() for worker in stack.workers),
            time.perf_counter(),
        )
        yield "ratings_two_workers", _measure_event_cpu(stack, site.generate_rating_records(2))
        memory = [psutil.Process(worker.process.pid).memory_full_info() for worker in stack.workers]
        yield (
            "two_workers_mb",
            {"resident": [usage.rss >> 20 for usage in memory], "private": [usage.uss >> 20 for usage in memory]},
        )


def benchmark_large_site(site: SyntheticSite, directory: Path, kafka: str) -> Results:
    """Measure a backfill, a takedown, a stream of one item per second, and retraining."""
    with start_benchmark_stack(directory, kafka, directory / "model") as stack:
        yield from _populate_stack(stack, site)
        yield "takedown", _measure_takedown(stack)
        yield "an_item_a_second", _measure_item_stream(stack, site, min(site.user_count // 1000, 60))
        yield "retrain", stack.time_command("retrain")


def benchmark_cluster(site: SyntheticSite, directory: Path, kafka: str) -> Results:
    """Measure CPU per rating on a single Redis and on a three-node cluster, without live signals."""
    options = site.write_files(directory, text=False)
    time_command("train", *options, "--out", directory / "model")
    for name, node_count in (("single", 0), ("cluster", 3)):
        with start_benchmark_stack(directory, kafka, directory / "model", node_count) as stack:
            _time_worker_start(stack)
            stack.measure_backfill(options[3], len(site.generate_ratings()))
            yield f"{name}_burst", stack.measure_throughput(_backdate_records(site.generate_rating_records(0)))
            yield (
                f"{name}_steady",
                _measure_cpu_at_rate(
                    stack, _backdate_records(site.generate_rating_records(1, min(site.user_count, 10_000)))
                ),
            )


def benchmark_live_signals(site: SyntheticSite, directory: Path, kafka: str) -> Results:
    """Measure how soon 200 likes of a new item reach other lists, under 1,000 ratings per second."""
    with start_benchmark_stack(directory, kafka, directory / "model") as stack:
        yield from _populate_stack(stack, site)
        yield "take_off", _measure_under_load(stack, site, lambda: _measure_trending(stack, site), site.user_count)


def benchmark_rules(site: SyntheticSite, directory: Path, kafka: str) -> Results:
    """Measure CPU per stored list for each kind of rule, the read API from its first request, and patches."""
    with start_benchmark_stack(directory, kafka, directory / "model") as stack:
        stack.settings |= {"lists": json.dumps(_LISTS), "stored_lists": "plain"}
        yield from _populate_stack(stack, site, attributes=True)
        regions = ({"region": REGIONS[n % len(REGIONS)]} for n in range(site.user_count))
        stack.publish_ratings(
            *(
                {"op": "profile", "user_id": f"user-{n}", "attributes": attributes}
                for n, attributes in enumerate(regions)
            )
        )
        for iteration, name in enumerate(_LISTS):
            _restart_worker(stack, stored_lists=name)
            stack.time_until_idle(time.perf_counter())
            yield (
                f"ratings_with_{name}",
                stack.measure_throughput(_backdate_records(site.generate_rating_records(iteration))),
            )
        _restart_worker(stack, stored_lists=f"{DOMAINS[0]},filtered")
        candidates = "&".join(f"item=item-{n}" for n in range(0, site.item_count, max(site.item_count // 200, 1)))
        paths = {
            "rank_of_200": f"/v1/rank?user=user-{{}}&{candidates}",
            "filtered": f"/v1/user?user=user-{{}}&domain=books&filter={quote(json.dumps(_IN_STOCK))}",
            "all_rules": "/v1/user?user=user-{}&list=all_rules",
        }
        yield "read_api", _measure_requests(stack, site, paths)
        stack.time_until_idle(time.perf_counter())
        yield (
            "100_patches_a_second",
            _measure_under_load(stack, site, lambda: _measure_patches(stack, site), site.user_count),
        )


def benchmark_impressions(site: SyntheticSite, directory: Path, kafka: str) -> Results:
    """Measure CPU per 20-item impression, and per rating before and after ten impressions per user."""
    with start_benchmark_stack(directory, kafka, directory / "model") as stack:
        yield from _populate_stack(stack, site)
        yield "ratings", _measure_event_cpu(stack, site.generate_rating_records(0))
        start_memory_bytes = stack.redis.info("memory")["used_memory"]
        stack.measure_throughput(
            [record for iteration in range(9) for record in site.generate_impression_records(iteration)]
        )
        yield "impressions", _measure_event_cpu(stack, site.generate_impression_records(9))
        yield (
            "redis_bytes_per_impression",
            (stack.redis.info("memory")["used_memory"] - start_memory_bytes) // site.user_count // 10,
        )
        yield "ratings_after_impressions", _measure_event_cpu(stack, site.generate_rating_records(1))
        yield "results", stack.time_command("results")


def _measure_event_cpu(stack: BenchmarkStack, records: list[tuple[str, bytes]]) -> Metrics:
    """Return the CPU time to apply `records` (one per user), and separately that of the budgeted refresh."""

    def get_refresh_cpu_seconds() -> float:
        return sum(worker.get_metric("warmstart_background_cpu_seconds_total") for worker in stack.workers)

    def is_applied() -> bool:
        time.sleep(0.2)  # poll slowly, since status requests use worker CPU too
        return all((worker.get_status() or {}).get("lag") == 0 for worker in stack.workers)

    start_refresh_seconds = get_refresh_cpu_seconds()
    start_cpu_seconds = stack.get_cpu_seconds()
    for key, value in records:
        stack.produce("ratings", value, key)
    stack.flush()
    stack.time_until(is_applied, time.perf_counter())
    apply_seconds = stack.get_cpu_seconds() - start_cpu_seconds - (get_refresh_cpu_seconds() - start_refresh_seconds)
    stack.time_until_idle(time.perf_counter())
    cpu_seconds = {
        "cpu_us_per_event": apply_seconds,
        "refresh_us_per_user": get_refresh_cpu_seconds() - start_refresh_seconds,
    }
    return {name: round(seconds / len(records) * 1e6, 1) for name, seconds in cpu_seconds.items()}


def _backdate_records(records: list[tuple[str, bytes]]) -> list[tuple[str, bytes]]:
    return [(key, value[:-1] + b', "timestamp": "2020-01-01"}') for key, value in records]


def _measure_cpu_at_rate(
    stack: BenchmarkStack, records: list[tuple[str, bytes]], events_per_second: int = 1000
) -> Metrics:
    start_cpu_seconds = stack.get_cpu_seconds()
    start_time = time.perf_counter()
    for n, (key, value) in enumerate(records):
        time.sleep(max(start_time + n / events_per_second - time.perf_counter(), 0))
        stack.produce("ratings", value, key)
    stack.time_until_idle(start_time)
    return {"cpu_us_per_event": round((stack.get_cpu_seconds() - start_cpu_seconds) / len(records) * 1e6, 1)}


def _restart_worker(stack: BenchmarkStack, **settings: str) -> None:
    stack.time_until_idle(time.perf_counter())
    stack.stop_worker(stack.workers[0])
    stack.settings |= settings
    _time_worker_start(stack)


def _measure_patches(stack: BenchmarkStack, site: SyntheticSite) -> Metrics:
    """Send 100 random price and stock patches per second. A quarter of them remove an item from the filter."""
    count = 100 * min(site.user_count // 300, 30)
    items = np.random.default_rng([site.seed, 7]).integers(site.item_count, size=count)
    start_time = time.perf_counter()
    start_cpu_seconds = stack.get_cpu_seconds()
    for n, (item, attributes) in enumerate(zip(items, site.generate_attributes(count, 1), strict=True)):
        time.sleep(max(start_time + n / 100 - time.perf_counter(), 0))
        patch = {"price": attributes["price"], "stock": attributes["stock"]}
        stack.publish_items({"op": "patch", "item_id": f"item-{item}", "attributes": patch})
    metrics = {
        "share_of_a_core": round((stack.get_cpu_seconds() - start_cpu_seconds) / (time.perf_counter() - start_time), 2)
    }
    top_item_id = stack.read_json("popular:filtered")["items"][0]
    stack.publish_items({"op": "patch", "item_id": top_item_id, "attributes": {"stock": 0}})
    keys = [
        f"{stack.prefix}:{{user:user-{n}}}:filtered" for n in range(0, site.user_count, max(site.user_count // 200, 1))
    ]
    removal_seconds = stack.time_until(
        lambda: f'"{top_item_id}"'.encode() not in b"".join(stack.redis.mget(keys)), time.perf_counter()
    )
    return metrics | {"sold_out_gone_s": removal_seconds}


def _measure_trending(stack: BenchmarkStack, site: SyntheticSite) -> Metrics:
    """Time how soon a trending item reaches the popular list, one active user and 30 idle users.

    These users share three likes with the 200 users who like the item. The idle users arrive one at a time.
    """
    domain = DOMAINS[0]
    shared_item_ids = [f"item-{site.item_count - n}" for n in (1, 2, 3)]
    fans = [f"fan-{n}" for n in range(200)]
    idle_users = [f"idle-{n}" for n in range(30)]

    def publish_likes(users: list[str], items: list[str]) -> None:
        stack.publish_ratings(*({"user_id": user, "item_id": item} for user in users for item in items))

    def has_trending_item(user: str) -> bool:
        return "hit" in stack.read_user_list(user, domain)["items"]

    publish_likes([*fans, "acting"], shared_item_ids)
    stack.publish_items({"item_id": "hit", "domain": domain})
    for user in idle_users:  # slowly enough for the scan triggered by the new item to finish
        publish_likes([user], shared_item_ids)
        time.sleep(site.user_count / 50_000)
    conditions = {
        "popular_s": lambda: "hit" in stack.read_json(f"popular:{domain}")["items"],
        "acting_user_s": lambda: has_trending_item("acting"),
        "all_idle_users_s": lambda: all(map(has_trending_item, idle_users)),
    }
    metrics: Metrics = {name: "already" if condition() else None for name, condition in conditions.items()}
    publish_likes(fans, ["hit"])
    start_time = time.perf_counter()
    start_cpu_seconds = stack.workers[0].get_metric("warmstart_background_cpu_seconds_total")
    while None in metrics.values() and (seconds := time.perf_counter() - start_time) < min(site.user_count / 20, 180):
        publish_likes(["acting"], shared_item_ids[:1])
        metrics |= {
            name: round(seconds, 1) for name, condition in conditions.items() if metrics[name] is None and condition()
        }
        time.sleep(0.1)
    cpu_seconds = stack.workers[0].get_metric("warmstart_background_cpu_seconds_total") - start_cpu_seconds
    return metrics | {"background_share_of_a_core": round(cpu_seconds / (time.perf_counter() - start_time), 3)}


def _populate_stack(stack: BenchmarkStack, site: SyntheticSite, attributes: bool = False) -> Results:
    """Train, start a worker and backfill."""
    options = site.write_files(stack.directory, text=True, attributes=attributes)
    yield "train", time_command("train", *options, "--out", stack.model_directory)
    start_time = time.perf_counter()
    yield "start", {"ready_s": _time_worker_start(stack), "item_lists_s": stack.time_until_idle(start_time)}
    start_memory_bytes = stack.redis.info("memory")["used_memory"]
    yield "backfill", stack.measure_backfill(options[3], len(site.generate_ratings()))
    yield "redis_bytes_per_user", (stack.redis.info("memory")["used_memory"] - start_memory_bytes) // site.user_count


def _time_worker_start(stack: BenchmarkStack) -> float:
    start_time = time.perf_counter()
    return stack.time_until(stack.start_worker(ready=False).is_ready, start_time)


def _measure_idle_cpu(stack: BenchmarkStack, seconds: float) -> float:
    process = psutil.Process(stack.workers[0].process.pid)
    return round(process.cpu_percent(seconds) / 100, 3)


def _measure_under_load(
    stack: BenchmarkStack, site: SyntheticSite, measure: Callable[[], Metrics], record_count: int = 10_000
) -> Metrics:
    """Return the metrics of `measure`, plus the latency of 1,000 ratings per second sent while it runs."""
    records = site.generate_rating_records(9, record_count)
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(measure)
        latencies = stack.measure_latency(records, future.done)
    return future.result() | {"ratings": latencies}


def _time_list_rewrites(stack: BenchmarkStack, start_time: float) -> Metrics:
    """Return the seconds from `start_time` until item lists, then all user lists, have the next catalogue."""

    def get_state(field: str) -> int:
        return int(stack.redis.hget(f"{stack.prefix}:{{shared}}:state", field))

    stack.time_until(lambda: stack.workers[0].get_metric("warmstart_lag_events", kind="items") == 0, start_time)
    item_lists_seconds = stack.time_until(lambda: get_state("item_lists") == get_state("epoch"), start_time)
    all_lists_seconds = stack.time_until(
        lambda: time.sleep(0.1) or (stack.workers[0].get_status() or {}).get("pending") == 0, start_time
    )
    return {"item_lists_s": item_lists_seconds, "all_lists_s": all_lists_seconds}


def _measure_item_arrival(stack: BenchmarkStack, site: SyntheticSite, start: int, count: int) -> Metrics:
    def measure() -> Metrics:
        stack.stream_items(site, start, count, DOMAINS[0])
        return _time_list_rewrites(stack, time.perf_counter())

    return _measure_under_load(stack, site, measure)


def _measure_item_stream(stack: BenchmarkStack, site: SyntheticSite, count: int) -> Metrics:
    def measure() -> Metrics:
        for n in range(count):
            time.sleep(1)
            stack.stream_items(site, n, 1)
        return {"after_the_last": _time_list_rewrites(stack, time.perf_counter())}

    return _measure_under_load(stack, site, measure)


def _measure_takedown(stack: BenchmarkStack) -> Metrics:
    start_time = time.perf_counter()
    block_metrics = stack.time_command("block", stack.read_json(f"popular:{DOMAINS[1]}")["items"][0])
    return {"gone_s": block_metrics["s"], "all_lists_s": stack.time_until_idle(start_time)}


def _measure_heavy_user(stack: BenchmarkStack, site: SyntheticSite) -> Metrics:
    def measure() -> Metrics:
        start_time = time.perf_counter()
        for n in range(site.item_count):
            stack.produce("ratings", b'{"user_id": "heavy", "item_id": "item-%d"}' % n, "heavy")
            if n % 1000 == 0:
                time.sleep(0.002)  # lets the constant-rate publisher thread run
        return {
            "events": site.item_count,
            "s": stack.time_until(lambda: (stack.workers[0].get_status() or {}).get("lag", 999) < 50, start_time),
        }

    return _measure_under_load(stack, site, measure)


def _measure_read_api(stack: BenchmarkStack, site: SyntheticSite) -> Metrics:
    paths = {
        "user": "/v1/user?domain=books&user=user-{}",
        "filtered": "/v1/user?domain=books&user=user-{}&category=category-3&max_per_author=1&why=true",
        "related": "/v1/related?item=item-{}",
        "visitor": "/v1/visitor?domain=films&item=item-{}",
        "search": "/v1/search?text=w{}",
    }
    return _measure_requests(stack, site, paths)


def _measure_requests(stack: BenchmarkStack, site: SyntheticSite, paths: dict[str, str]) -> Metrics:
    """Return, for each of `paths`, the latency with one client and the throughput with four."""
    metrics = {}
    request_count = min(site.user_count // 10, 300)

    def time_requests(path: str) -> list[float]:
        durations = []
        with closing(HTTPConnection(stack.workers[0].address, timeout=60)) as connection:
            for n in range(request_count):
                start_time = time.perf_counter()
                connection.request("GET", path.format(n))
                response = connection.getresponse()
                response.read()
                if response.status != 200:
                    raise SystemExit(f"GET {path.format(n)} returned HTTP {response.status}; expected 200.")
                durations.append(time.perf_counter() - start_time)
        return durations

    for name, path in paths.items():
        durations = time_requests(path)
        start_time = time.perf_counter()
        with ThreadPoolExecutor(4) as clients:
            rate = sum(map(len, clients.map(time_requests, [path] * 4))) / (time.perf_counter() - start_time)
        latencies = {"median_ms": round(np.median(durations) * 1000, 1), "first_ms": round(durations[0] * 1000)}
        metrics[name] = latencies | {"per_s": round(rate)}
    return metrics


def _measure_model_swap(stack: BenchmarkStack, site: SyntheticSite) -> Metrics:
    version = versions.save_model(versions.load_model(stack.model_directory), stack.model_directory)

    def measure() -> Metrics:
        versions.activate_version(stack.model_directory, version)
        start_time = time.perf_counter()
        switch_seconds = stack.time_until(
            lambda: (stack.workers[0].get_status() or {}).get("model") == version, start_time
        )
        return {"switched_s": switch_seconds} | _time_list_rewrites(stack, start_time)

    return _measure_under_load(stack, site, measure)


SCENARIOS = {
    "training": benchmark_training,
    "encoder": benchmark_encoder,
    "serving": benchmark_serving,
    "site": benchmark_large_site,
    "cluster": benchmark_cluster,
    "live": benchmark_live_signals,
    "rules": benchmark_rules,
    "impressions": benchmark_impressions,
    "exploration": benchmark_exploration,
    "intervals": benchmark_intervals,
}
