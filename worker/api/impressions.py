"""The read API's routes for impressions and their conversion results."""

import threading
import time
from typing import Annotated

from msgspec import Struct

from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.impressions.attribution import get_conversion_mask
from warmstart.schemas.impressions import Placement, decode_impression_item_ids
from warmstart.schemas.settings import describe
from warmstart.store.coordination import shared_state
from warmstart.store.impressions import impression_store
from warmstart.store.users import identity_store
from warmstart.store.users.user_store import SHARD_COUNT
from warmstart.worker import metrics
from warmstart.worker.api import schema as api
from warmstart.worker.api.context import ApiContext
from warmstart.worker.api.entries import get_existing_item
from warmstart.worker.impressions.experiment_results import Results, read_results
from warmstart.worker.impressions.impression_adapter import extract_stored_responses
from warmstart.worker.snapshot.snapshot import Snapshot

_MAX_IMPRESSIONS = 50
_SAMPLE_USER_COUNT = 20_000  # approximate; at least one shard of the user index is read
_CACHE_TIME_FACTOR = 20  # results are cached for this multiple of their computation time
_UNCACHED_COMPUTE_SECONDS = 0.1  # subtracted from that time, so that fast results are not cached


class ImpressionsQuery(api.Query, frozen=True, kw_only=True):
    user: Annotated[api.Id, describe("the user's id")]


class ShownItem(Struct):
    item_id: str
    title: str
    taken: bool
    fatigue: Annotated[float, describe("what the item's score is now multiplied by for this user")]


class Impression(Struct):
    time: Annotated[int, describe("in epoch milliseconds")]
    items: list[ShownItem]
    list: str
    variant: str


class UserImpressions(Struct):
    impressions: Annotated[list[Impression], describe(f"the newest {_MAX_IMPRESSIONS}, newest first")]


class ImpressionHandlers:
    """Handlers of the impression routes. Each public method handles one route and may block."""

    def __init__(self, context: ApiContext) -> None:
        self._context = context
        self._client = metrics.create_redis_client(context.settings)
        self._settings = context.settings
        self._lock = threading.Lock()
        self._cache_expiry = 0.0
        self._cached_results: Results

    def get_impressions(self, snapshot: Snapshot, query: ImpressionsQuery) -> UserImpressions:
        """Return a user's most recent impressions."""
        catalogue = snapshot.catalogue
        since_ms = (
            shared_state.read_state(self._client).impression_watermark_ms - self._settings.impression_retention_ms
        )
        account_id, account_histories = identity_store.read_account_histories(
            self._client, query.user, self._settings.history_size
        )
        stored_impressions = impression_store.read_impressions(self._client, [account_id], account_histories, since_ms)
        rows = catalogue.ids.find_hashes(stored_impressions.item_hashes)
        impression_state = self._context.load_history(snapshot, account_id).impressions
        fatigue_factors = (
            impression_state.factors.get_weights(SparseRows.from_single_row(rows), 1).tolist()
            if impression_state
            else [1] * len(rows)
        )
        responses = extract_stored_responses(account_histories.combined)
        conversion_mask = get_conversion_mask(stored_impressions, responses, catalogue)
        # One iterator over the items of all impressions; each impression below consumes its own.
        slots = zip(rows.tolist(), conversion_mask.tolist(), fatigue_factors, strict=True)
        user_impressions = []
        for time_ms, body in zip(
            stored_impressions.times[:_MAX_IMPRESSIONS].tolist(), stored_impressions.bodies.to_list(), strict=False
        ):
            items = [
                ShownItem(
                    item_id,
                    item.title if (item := get_existing_item(catalogue, row)) else "",
                    is_converted,
                    round(factor, 4),
                )
                for item_id, (row, is_converted, factor) in zip(decode_impression_item_ids(body), slots, strict=False)
            ]
            user_impressions.append(Impression(time_ms, items, *Placement.from_body(body)))
        return UserImpressions(user_impressions)

    def get_results(self, snapshot: Snapshot, query: api.Query) -> Results:
        """Return each list's and variant's take rate and lift. Large sites get a sample, cached for minutes."""
        with self._lock:
            if (start_time := time.monotonic()) >= self._cache_expiry:
                shard_count = min(
                    SHARD_COUNT * _SAMPLE_USER_COUNT // max(impression_store.count_logs(self._client), 1) + 1,
                    SHARD_COUNT,
                )
                self._cached_results = read_results(
                    self._client, self._settings, snapshot.catalogue, shards=shard_count
                )
                self._cache_expiry = start_time + _CACHE_TIME_FACTOR * (
                    time.monotonic() - start_time - _UNCACHED_COMPUTE_SECONDS
                )
            return self._cached_results
