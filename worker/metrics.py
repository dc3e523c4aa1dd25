"""The worker's Prometheus metrics. No label contains a user id or an item id."""

from collections.abc import Callable, Iterator
from time import perf_counter

import numpy as np
from prometheus_client import REGISTRY, Counter, Gauge, Histogram, disable_created_metrics
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector

from warmstart.schemas.settings import Settings
from warmstart.store.redis.client import RedisClient

disable_created_metrics()
_DURATION_BUCKETS_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)
UNNAMED_LABEL = "(none)"  # for an impression without a list or variant name
UNKNOWN_LABEL = "(other)"  # for a list or variant name that is not in the settings
EVENT_KINDS = ("ratings", "items")

events = Counter("warmstart_events", "Events by what became of them; a replay counts again", ["kind", "outcome"])
lag_events = Gauge("warmstart_lag_events", "Events in this worker's partitions that it has yet to apply", ["kind"])
lost_events = Counter("warmstart_lost_events", "Offsets that Kafka dropped before Redis had them, or had them again")
batch_size = Histogram("warmstart_batch_events", "Events per fetch", ["kind"], buckets=[4**n for n in range(9)])
stage_seconds = Histogram(
    "warmstart_stage_seconds", "Time per batch in each stage", ["stage"], buckets=_DURATION_BUCKETS_SECONDS
)
pending_rewrites = Gauge(
    "warmstart_pending_rewrites", "About how many users' lists remain to be rewritten, by any worker"
)
refreshing_users = Gauge(
    "warmstart_refreshing_users", "About how many users' lists have yet to take in what others did"
)
list_age_seconds = Gauge(
    "warmstart_list_age_seconds", "Time since the oldest change that a list has yet to take in", ["lists"]
)
background_cpu_seconds = Counter(
    "warmstart_background_cpu_seconds", "Processor time spent on keeping lists fresh", ["work"]
)
rewrites = Counter("warmstart_rewrites", "Users and items whose lists changed in the background", ["kind"])
catalogue_items = Gauge("warmstart_catalogue_items", "Items that may be listed", ["domain"])
new_items = Gauge("warmstart_new_items", "Items that count as new", ["domain"])
model_info = Gauge("warmstart_model_info", "The model in use", ["version", "ranker"])
model_trained_timestamp = Gauge("warmstart_model_trained_timestamp_seconds", "When the model in use was trained")
model_age_seconds = Gauge("warmstart_model_age_seconds", "Time since the model in use was trained")
model_rejected = Gauge("warmstart_model_refused", "1 while the current version cannot be loaded")
configuration_mismatch = Gauge(
    "warmstart_disagreement", "1 while this worker lacks the model or settings in force", ["about"]
)
redis_errors = Counter("warmstart_redis_errors", "Failed calls to Redis")
redis_rebuilds = Counter("warmstart_redis_rebuilds", "Times that Redis was found to hold less than had been committed")
replaced_topics = Counter(
    "warmstart_replaced_topics", "Times that a topic was found to have been deleted and recreated"
)
truncated_logs = Counter("warmstart_truncated_logs", "Times that a partition was found to have lost its newest records")
ready = Gauge("warmstart_ready", "1 while /readyz answers 200")
sampled_likes = Counter(
    "warmstart_sampled_likes", "Newly liked items, by whether the user's list held them", ["outcome"]
)
impressions = Counter("warmstart_impressions", "Impressions; a replay counts again", ["list", "variant"])
conversions = Counter(
    "warmstart_takes", "Views and likes of an item that was shown within a day before", ["list", "variant"]
)

for _kind in EVENT_KINDS:
    for _outcome in ("applied", "ignored", "dead_letter"):
        events.labels(_kind, _outcome)
for _name in ("users", "items"):
    rewrites.labels(_name)
for _counter in (impressions, conversions):
    _counter.labels(UNNAMED_LABEL, UNNAMED_LABEL)
for _outcome in ("hit", "miss"):
    sampled_likes.labels(_outcome)


class LatencyHistogram(Collector):
    """A histogram that observes a whole array at once. prometheus_client's costs a microsecond per value."""

    def __init__(self) -> None:
        self._bounds = np.array(_DURATION_BUCKETS_SECONDS)
        self._counts = np.zeros(len(_DURATION_BUCKETS_SECONDS) + 1, np.int64)
        self._sum = 0.0

    def observe(self, seconds: np.ndarray) -> None:
        self._counts = self._counts + np.bincount(self._bounds.searchsorted(seconds), minlength=len(self._counts))
        self._sum += float(seconds.sum())

    def get_cumulative_counts(self) -> dict[float | None, int]:
        """Return the number of observations at or below each bucket bound. The bound None is infinity."""
        return dict(zip([*_DURATION_BUCKETS_SECONDS, None], self._counts.cumsum().tolist(), strict=True))

    def collect(self) -> Iterator[HistogramMetricFamily]:
        buckets = [
            (str(float(bound)) if bound else "+Inf", count) for bound, count in self.get_cumulative_counts().items()
        ]
        description = "From a rating's Kafka record to its lists in Redis"
        yield HistogramMetricFamily("warmstart_event_to_list_seconds", description, buckets, self._sum)


event_latency = LatencyHistogram()
REGISTRY.register(event_latency)
_STAGE_HISTOGRAMS = {
    name: stage_seconds.labels(name) for name in ("decode", "read", "merge", "rank", "encode", "write")
}


def start_stage_timer() -> Callable[[str], None]:
    """Return a function that records the time since its previous call under the given stage name."""
    last_time = perf_counter()

    def record_stage(stage_name: str) -> None:
        nonlocal last_time
        started_at = last_time
        last_time = perf_counter()
        _STAGE_HISTOGRAMS[stage_name].observe(last_time - started_at)

    return record_stage


def create_redis_client(settings: Settings) -> RedisClient:
    """Return a client that counts its failures. Each thread that detects reconnections needs its own."""
    return RedisClient(settings, redis_errors.inc)
