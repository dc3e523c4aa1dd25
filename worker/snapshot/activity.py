"""Keeps in-memory windows of all users' recent entries and impressions in sync with Redis, page by page."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from warmstart.common.packed_strings import PackedStrings
from warmstart.ranking.core.batches import Histories
from warmstart.ranking.core.ids import hash_ids
from warmstart.ranking.impressions.conversion_rates import SiteExposures
from warmstart.ranking.impressions.exposures import build_exposures
from warmstart.ranking.live.trend_detection import UncountedLikes
from warmstart.ranking.live.window import ActivityWindow
from warmstart.ranking.model.catalogue import Catalogue
from warmstart.ranking.ranker import Ranker
from warmstart.schemas.settings import Settings
from warmstart.schemas.times import DAY_MS, NEVER
from warmstart.store.coordination import activity_feed, shared_state
from warmstart.store.coordination.shared_state import SharedState
from warmstart.store.history.history import MergedHistories
from warmstart.store.impressions import impression_store
from warmstart.store.redis.client import RedisClient
from warmstart.store.users import identity_store, user_scans
from warmstart.worker.impressions.impression_adapter import extract_stored_responses
from warmstart.worker.snapshot.entry_types import summarise_stored_types
from warmstart.worker.snapshot.recent_users import RecentUsers

_PAGE_SIZE = 4000
_IMPRESSION_PAGE_SIZE = 500
_MAX_CLOCK_SKEW_MS = DAY_MS  # maximum lead of an event's timestamp over the clock of the worker that applied it


class UserPage(NamedTuple):
    """Users to read together, and the windows to update with their data."""

    user_ids: list[str]
    updates_entries: bool
    updates_impressions: bool
    is_last: bool = False  # True only if it is known that no page follows


class ActivityTracker:
    """Reads users' recent activity from Redis and builds live signals from it.

    Reading proceeds in rounds. A round covers the users named in the change feed, or all users if the
    feed is insufficient. Signals can be built only between rounds, and cost far more than a round.

    Not thread-safe. All rankers passed to one instance must share a row mapping.
    """

    def __init__(self, learned_until: int, settings: Settings) -> None:
        """Only entries later than `learned_until` (epoch milliseconds) affect the live signals."""
        self._learned_until = learned_until
        self._entry_window = ActivityWindow(self._learned_until)
        self._exposure_window = ActivityWindow(-1)
        self._settings = settings
        self._recent_users = RecentUsers()
        self._uncounted_likes = UncountedLikes()
        self._pending_trending_rows = list[int]()
        self._feed_position: int | None = None  # None while a full read is required
        self._changed_user_ids: set[str] = set()  # since the current round started
        self._pending_pages: Iterator[UserPage] | None = None  # None between rounds
        self._is_full_read = False
        self._full_read_version = 0
        self._round_start_state: SharedState
        self.last_round_version = 0
        """The version at which the last complete round started."""
        self.signals_version = 0
        """The latest signals include every history and catalogue change up to this version."""
        self.trending_rows: set[int] = set()
        """The rows that those signals detected as trending, until `pop_high_affinity_users` clears them."""

    @property
    def synced_state(self) -> SharedState | None:
        """The state that the windows reflect, or None during a round or while a full read is required."""
        return self._round_start_state if self._pending_pages is None and self._feed_position is not None else None

    @property
    def needs_immediate_rebuild(self) -> bool:
        """Whether the last round was a full read or detected trending items, so that signals are due now."""
        return self._is_full_read or bool(self._pending_trending_rows)

    def get_attainable_version(self, catalogue_version: int) -> int:
        """Return the version that signals would have if built between rounds on `catalogue_version`."""
        return (
            self._round_start_state.version
            if catalogue_version >= self._round_start_state.catalogue_version
            else catalogue_version
        )

    def read_next_page(self, client: RedisClient, ranker: Ranker) -> None:
        """Read one page of users into the windows, starting a new round if none is in progress."""
        changes = None if self._feed_position is None else activity_feed.read_changed_users(client, self._feed_position)
        # Until a model is active, the feed omits some of the changes that it has not been trained on.
        if changes is None or changes.state.model_swap_version > self._full_read_version:
            self._start_full_read(client)
        else:
            self._changed_user_ids |= changes.user_ids
            self._feed_position = changes.state.version
            if self._pending_pages is None:
                self._round_start_state = changes.state
                self._is_full_read = False
                self._pending_pages = _paginate_users(self._changed_user_ids, self._reads_impressions)
                self._changed_user_ids = set()
        if not self._load_next_page(client, ranker):
            self._pending_pages = None
            self.last_round_version = self._round_start_state.version
            self._pending_trending_rows = self._uncounted_likes.find_trending_rows(
                ranker.catalogue, ranker.live.counts
            ).tolist()

    def build_signals(self, ranker: Ranker, catalogue_version: int) -> Ranker | None:
        """Return `ranker` with new live signals, or None if a full read is required first.

        Call this only between rounds.
        """
        if not self._is_full_read and not (self._entry_window.is_exact() and self._exposure_window.is_exact()):
            self._feed_position = None
            return None
        self.signals_version = max(self.signals_version, self.get_attainable_version(catalogue_version))
        self.trending_rows.update(self._pending_trending_rows)
        self._uncounted_likes = UncountedLikes()
        self._pending_trending_rows = []
        item_ids = ranker.catalogue.ids
        exposure_data = None
        if self._reads_impressions:
            exposure_data = SiteExposures(
                self._exposure_window.get_histories(item_ids),
                self._round_start_state.impression_watermark_ms,
                self._settings.impression_retention_ms,
            )
        return ranker.with_activity(self._entry_window.get_histories(item_ids), exposure_data)

    def pop_high_affinity_users(self, ranker: Ranker, count: int) -> dict[str, float]:
        """Return up to `count` recent users with their affinity for `trending_rows`, and clear those rows.

        `ranker` must hold the latest signals.
        """
        rows = np.fromiter(self.trending_rows, np.int32)
        self.trending_rows = set()
        affinities = ranker.compute_affinities(self._entry_window.get_histories(ranker.catalogue.ids), rows)
        return self._recent_users.get_top_users(self._entry_window.get_user_hashes(), affinities, count)

    @property
    def _reads_impressions(self) -> bool:
        return self._round_start_state.impression_watermark_ms > 0 and self._learned_until != NEVER

    def _start_full_read(self, client: RedisClient) -> None:
        self._round_start_state = shared_state.read_state(client)
        self._is_full_read = True
        self._entry_window = ActivityWindow(self._learned_until)
        self._feed_position = self._round_start_state.version
        self._changed_user_ids = set()
        self._full_read_version = self._round_start_state.version
        self._exposure_window = ActivityWindow(-1)
        active_user_pages = user_scans.iter_active_users(client, self._learned_until - _MAX_CLOCK_SKEW_MS, _PAGE_SIZE)
        impression_user_pages = impression_store.iter_owner_ids(client) if self._reads_impressions else ()
        self._pending_pages = chain(
            (UserPage(user_ids, True, False) for user_ids in active_user_pages),
            (UserPage(user_ids, False, True) for user_ids in impression_user_pages),
        )

    def _load_next_page(self, client: RedisClient, ranker: Ranker) -> bool:
        """Load the next pending page into the windows, and return whether more pages may remain."""
        assert self._pending_pages is not None
        feed_position = self._feed_position
        self._feed_position = None  # a failure loses the page and forces a full read
        page = next(self._pending_pages, UserPage([], False, False, is_last=True))
        is_update = not self._is_full_read
        for user_ids, account_histories in identity_store.iter_account_histories(
            client, page.user_ids, self._settings.history_size
        ):
            combined = account_histories.combined
            packed_user_ids = PackedStrings.from_list([user_id.encode() for user_id in user_ids])
            user_hashes = packed_user_ids.compute_hashes()
            if page.updates_entries:
                entries = _extract_entries(combined, ranker.catalogue)
                if is_update:
                    self._uncounted_likes.add(user_hashes, *entries, self._entry_window.get_newest_times(user_hashes))
                self._entry_window.put_histories(user_hashes, *entries, is_update)
                self._recent_users.add_users(packed_user_ids, account_histories.own.headers["active"] * np.int64(1000))
            if page.updates_impressions:
                user_impressions = impression_store.read_impressions(client, user_ids, account_histories, 0)
                retention_ms = self._settings.impression_retention_ms
                self._exposure_window.put_histories(
                    user_hashes,
                    *build_exposures(
                        user_impressions, extract_stored_responses(combined), ranker.catalogue, retention_ms
                    ),
                    is_update,
                )
        self._feed_position = feed_position
        return not page.is_last


def _extract_entries(combined: MergedHistories, catalogue: Catalogue) -> tuple[Histories, np.ndarray]:
    """Return the entries of `combined` as `Histories`, and the hash of each entry's item id."""
    item_hashes = hash_ids(combined.values.data, combined.id_starts, combined.id_ends)
    histories = Histories.from_single_interactions(
        combined.indptr, catalogue.ids.find_hashes(item_hashes), combined.ratings, combined.times, combined.hidden
    )
    types = summarise_stored_types(combined, catalogue.type_names)
    return histories._replace(first_times=combined.first_times, types=types), item_hashes


def _paginate_users(changed_user_ids: set[str], updates_impressions: bool) -> Iterator[UserPage]:
    user_ids = list(changed_user_ids)
    page_size = _IMPRESSION_PAGE_SIZE if updates_impressions else _PAGE_SIZE
    for start in range(0, len(user_ids), page_size):
        yield UserPage(
            user_ids[start : start + page_size], True, updates_impressions, start + page_size >= len(user_ids)
        )
