"""The progress of scans over all users, shared so that any worker can lease the next page.

A scan covers one shard of the activity index, from the most recently active user down. Its state is the
time spans whose users it has not yet visited. A worker splits a page off an unleased span and leases
it, so any number of workers can share a shard.

    REMOVAL  rewrites the lists that contain a removed item
    RECENT   re-ranks the users who were active in the last ten minutes
    IDLE     continues where a finished RECENT scan stopped, so idle users never delay recent ones

The `stale` set holds users whose lists were written from an older snapshot than a scan's, after that
scan had visited them.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from warmstart.schemas.times import NEVER
from warmstart.store.coordination import shared_state
from warmstart.store.coordination.shared_state import LEASE_MS, LUA_PRELUDE, LUA_REQUIRE_STATE, SharedState
from warmstart.store.redis.client import RedisClient, split_command
from warmstart.store.users.user_store import SHARD_COUNT, get_shard_key

REMOVAL = "removal"
RECENT = "recent"
IDLE = "idle"
RECENT_WINDOW_MS = 600_000
_MAX_SCORE = 1 << 50
_JOB_SHARD_PAIRS = [(job, shard) for job in (REMOVAL, RECENT, IDLE) for shard in range(SHARD_COUNT)]
_HASH_FIELDS = [*shared_state.HASH_FIELDS, *(f"pass:{job}:{shard}" for job, shard in _JOB_SHARD_PAIRS)]
_INITIAL_SCAN_VALUE = "0 0 0 0"

# ARGV: a scan's field, its expected value, versions for `started` and `refresh_started`, then the pairs to set.
# Returns the field's actual value on a mismatch, otherwise nothing.
_COMPARE_AND_SET_SCRIPT = f"""{LUA_PRELUDE}{LUA_REQUIRE_STATE}
local actual = get(ARGV[1]) or '{_INITIAL_SCAN_VALUE}'
if actual ~= ARGV[2] then return actual end
set('started', math.max(get('started') or 0, ARGV[3]),
    'refresh_started', math.max(get('refresh_started') or 0, ARGV[4]), unpack(ARGV, 5))
"""
_READ_SCRIPT = f"{LUA_PRELUDE} return {{now, redis.call('HMGET', KEYS[1], unpack(ARGV)), redis.call('ZCARD', KEYS[2])}}"

# A page includes all users with its last score, so that the score alone is the cursor for the next page.
_FIND_BOUNDARY_SCRIPT = """
local max, min = '(' .. ARGV[1], ARGV[2]
local last = redis.call('ZREVRANGEBYSCORE', KEYS[1], max, min, 'WITHSCORES', 'LIMIT', ARGV[3], 1)[2] or min
return {last, redis.call('ZCOUNT', KEYS[1], min, '+inf'), redis.call('ZCOUNT', KEYS[1], '-inf', '(' .. last)}
"""

_CLEAR_STALE_SCRIPT = """
for n = 1, #ARGV, 2 do
  if redis.call('ZSCORE', KEYS[1], ARGV[n]) == ARGV[n + 1] then redis.call('ZREM', KEYS[1], ARGV[n]) end
end
"""
_SAMPLE_STALE_SCRIPT = "return redis.call('ZRANDMEMBER', KEYS[1], ARGV[1], 'WITHSCORES')"


class TimeSpan(NamedTuple):
    """The users whose last activity is in [`start_ms`, `end_ms`)."""

    end_ms: int
    start_ms: int = 0
    leased_until_ms: int = 0


class ShardScan(NamedTuple):
    """The state of one job's scan over one shard."""

    job: str
    shard: int
    completed_version: int = 0  # the version that the last complete scan reached
    target_version: int = 0  # of the scan in progress
    round: int = 0  # shards in the same round advance together, in order of activity
    stopped_at_ms: int = 0  # the last scan skipped users who were last active before this time
    spans: tuple[TimeSpan, ...] = ()  # the latest first; empty between scans

    @staticmethod
    def parse(job: str, shard: int, text: bytes) -> "ShardScan":
        completed_version, target_version, round_number, stopped_at_ms, *span_values = map(int, text.split())
        spans = tuple(map(TimeSpan, span_values[::3], span_values[1::3], span_values[2::3])) if span_values else ()
        return ShardScan(job, shard, completed_version, target_version, round_number, stopped_at_ms, spans)

    def get_hash_field(self) -> str:
        return f"pass:{self.job}:{self.shard}"

    def encode(self) -> str:
        return " ".join(
            map(str, chain((self.completed_version, self.target_version, self.round, self.stopped_at_ms), *self.spans))
        )

    def find_unleased_span(self, now_ms: int) -> TimeSpan | None:
        return next((span for span in self.spans if span.leased_until_ms < now_ms), None)

    def replace_span(self, span: TimeSpan, *replacements: TimeSpan) -> "ShardScan":
        index = self.spans.index(span)
        return self._replace(spans=(*self.spans[:index], *replacements, *self.spans[index + 1 :]))


class ScanPage(NamedTuple):
    scan: ShardScan  # its state when the page was leased
    span: TimeSpan
    user_ids: list[str]
    total_user_count: int  # the number of the shard's users who were active recently enough for this scan


class _PageBoundary(NamedTuple):
    start_ms: int  # 0 if no user in the shard was last active before the page
    is_last: bool
    total_user_count: int


class RemainingUsers(NamedTuple):
    """Approximate counts of users still to be scanned. Each is 0 only if no list of any kind is outdated."""

    pending: int  # for changes to the catalogue and the model
    refreshing: int  # for those changes, and for user activity


class ScanProgress(NamedTuple):
    state: SharedState
    now_ms: int  # the server's time
    scans: dict[str, list[ShardScan]]  # by job, then shard
    stale_user_count: int

    def get_lagging_scans(self, job: str, version: int) -> list[ShardScan]:
        return [scan for scan in self.scans[job] if scan.completed_version < version]

    def get_completed_versions(self) -> dict[str, int]:
        """Return, for each kind of list, the version that all lists of that kind have reached."""
        user_versions = {
            f"{job}_users": min(scan.completed_version for scan in self.scans[job]) for job in (RECENT, IDLE)
        }
        return user_versions | {"items": self.state.item_signals_version}

    def get_available_scans(self, job: str, version: int) -> list[ShardScan]:
        """Return the scans of `job` that a worker at `version` can lease from, highest priority first.

        A scan that is due but has not started is returned in the state that it would start in.
        """
        required_version = min(version, self.state.removal_version if job == REMOVAL else self.state.target_version)
        latest_round = max(scan.round for scan in self.scans[job])
        candidates = []
        for scan in self.scans[job]:
            if not scan.spans and scan.completed_version < required_version:
                recent_scan = self.scans[RECENT][scan.shard]
                target_version, end_ms = (
                    (recent_scan.completed_version, recent_scan.stopped_at_ms) if job == IDLE else (version, _MAX_SCORE)
                )
                spans = (TimeSpan(end_ms),) if end_ms else ()
                scan = scan._replace(
                    target_version=target_version, spans=spans, round=latest_round + (scan.round == latest_round)
                )
            if scan.completed_version < scan.target_version <= version and (
                span := scan.find_unleased_span(self.now_ms)
            ):
                candidates.append(((scan.round, len(scan.spans), -span.end_ms), scan))
        return [scan for _, scan in sorted(candidates)]


def read_progress(client: RedisClient) -> ScanProgress:
    now_ms, values, stale_user_count = client.execute_script(
        _READ_SCRIPT, [client.get_shared_key("state"), client.get_shared_key("stale")], *_HASH_FIELDS
    )
    state_reply = values[: len(SharedState._fields)]
    encoded_scans = values[len(SharedState._fields) :]
    scans: dict[str, list[ShardScan]] = {REMOVAL: [], RECENT: [], IDLE: []}
    for (job, shard), encoded_scan in zip(_JOB_SHARD_PAIRS, encoded_scans, strict=True):
        scans[job].append(ShardScan.parse(job, shard, encoded_scan) if encoded_scan else ShardScan(job, shard))
    return ScanProgress(shared_state.parse_state(state_reply), now_ms, scans, stale_user_count)


def lease_page(
    client: RedisClient, progress: ScanProgress, scan: ShardScan, catalogue_version: int, page_size: int
) -> ScanPage | None:
    """Lease about `page_size` users of `scan` for a worker at `catalogue_version`.

    Return None if another worker leased the span first.
    """
    stored_scan = progress.scans[scan.job][scan.shard]
    span = scan.find_unleased_span(progress.now_ms)
    assert span
    is_final_span = not span.start_ms
    min_time_ms = progress.now_ms - RECENT_WINDOW_MS if is_final_span and scan.job == RECENT else span.start_ms
    boundary = _find_page_boundary(client, scan.shard, span.end_ms, min_time_ms, page_size)
    leased_span = TimeSpan(span.end_ms, max(boundary.start_ms, span.start_ms), progress.now_ms + LEASE_MS)

    def apply_lease(current_scan: ShardScan) -> list[ShardScan]:
        current_scan = scan if current_scan == stored_scan else current_scan
        if current_scan.target_version != scan.target_version or span not in current_scan.spans:
            return []
        if not boundary.is_last:
            return [current_scan.replace_span(span, leased_span, TimeSpan(boundary.start_ms, span.start_ms))]
        return [
            current_scan.replace_span(span, leased_span)._replace(
                stopped_at_ms=boundary.start_ms if is_final_span else current_scan.stopped_at_ms
            )
        ]

    scan_catalogue_version = 0 if stored_scan.spans else catalogue_version
    scan_signals_version = 0 if stored_scan.job == REMOVAL else scan.target_version
    leased_scan = _update_scan(client, stored_scan, apply_lease, scan_catalogue_version, scan_signals_version)
    if not leased_scan:
        return None
    # Read the users only after leasing: from now on, a worker that writes from an older snapshot detects the scan.
    return ScanPage(
        leased_scan, leased_span, _read_span_users(client, leased_scan.shard, leased_span), boundary.total_user_count
    )


def complete_page(client: RedisClient, page: ScanPage) -> None:
    """Remove the span of `page` from its scan, and complete the scan if that was its last span."""

    def release_span(scan: ShardScan) -> list[ShardScan]:
        if scan.target_version != page.scan.target_version or page.span not in scan.spans:
            return []
        if (scan := scan.replace_span(page.span)).spans:
            return [scan]
        completed_scans = [scan._replace(completed_version=scan.target_version)]
        if scan.job == RECENT and not scan.stopped_at_ms:  # the shard has no idle users
            completed_scans.append(ShardScan(IDLE, scan.shard, scan.target_version, scan.target_version))
        return completed_scans

    _update_scan(client, page.scan, release_span)


def iter_active_users(client: RedisClient, since_ms: int, page_size: int) -> Iterator[list[str]]:
    """Yield pages of the users last active at or after `since_ms`. Users active meanwhile may be missed."""
    for shard in range(SHARD_COUNT):
        boundary = _PageBoundary(_MAX_SCORE, False, 0)
        while not boundary.is_last:
            end_ms = boundary.start_ms
            boundary = _find_page_boundary(client, shard, boundary.start_ms, since_ms, page_size)
            if boundary.total_user_count and (
                user_ids := _read_span_users(client, shard, TimeSpan(end_ms, boundary.start_ms))
            ):
                yield user_ids


def mark_stale(client: RedisClient, user_ids: Sequence[str]) -> None:
    """Queue `user_ids` for a rewrite of their lists."""
    marker = time.time_ns() // 1000
    rows = [(marker, user_id) for user_id in user_ids]
    client.execute_stages(split_command(("ZADD", client.get_shared_key("stale")), rows))


def sample_stale_users(client: RedisClient, max_count: int) -> dict[str, bytes]:
    """Return up to `max_count` stale users with their markers, at random so that workers rarely overlap."""
    reply = client.execute_script(_SAMPLE_STALE_SCRIPT, [client.get_shared_key("stale")], max_count)
    return {user_id.decode(): marker for user_id, marker in zip(reply[::2], reply[1::2], strict=True)}


def clear_stale_users(client: RedisClient, markers: dict[str, bytes]) -> None:
    """Remove the users in `markers` from the stale set, except those that were marked again since."""
    client.execute_script(
        _CLEAR_STALE_SCRIPT,
        [client.get_shared_key("stale")],
        *(value for pair in markers.items() for value in pair),
    )


def has_reached_version(client: RedisClient, catalogue_version: int, removals_only: bool) -> bool:
    """Return whether every list reflects `catalogue_version`, or with `removals_only` its removals."""
    progress = read_progress(client)
    state = progress.state
    job, target_version = (REMOVAL, state.removal_version) if removals_only else (IDLE, state.last_effective_version)
    item_version = (
        max(state.item_lists_version, state.item_removals_version) if removals_only else state.item_lists_version
    )
    is_up_to_date = min(item_version, state.last_checked_version) >= catalogue_version and not progress.stale_user_count
    return is_up_to_date and not progress.get_lagging_scans(job, min(target_version, catalogue_version))


def estimate_remaining_users(client: RedisClient, signals_version: int = NEVER) -> RemainingUsers:
    """Estimate the remaining work. The calling worker's `signals_version` must be up to date too."""
    progress = read_progress(client)
    state = progress.state
    removals = [(scan, state.removal_version) for scan in progress.get_lagging_scans(REMOVAL, state.removal_version)]
    changes, refreshes = (
        [
            (_get_pending_scan(progress, scan, target_version), target_version)
            for scan in progress.get_lagging_scans(IDLE, target_version)
        ]
        for target_version in (state.last_effective_version, state.target_version)
    )
    pending = _count_remaining_users(client, removals + changes) + (
        min(state.item_lists_version, state.last_checked_version) < state.catalogue_version
    )
    refreshing = _count_remaining_users(client, refreshes) + (
        min(state.item_signals_version, signals_version) < state.target_version
    )
    return RemainingUsers(pending + progress.stale_user_count, refreshing + progress.stale_user_count)


def _get_pending_scan(progress: ScanProgress, idle_scan: ShardScan, target_version: int) -> ShardScan:
    """Return the scan whose spans cover the users of this shard who have not reached `target_version`."""
    recent_scan = progress.scans[RECENT][idle_scan.shard]
    if recent_scan.completed_version < target_version:
        return recent_scan
    if idle_scan.target_version >= target_version:
        return idle_scan
    idle_span = TimeSpan(recent_scan.stopped_at_ms or _MAX_SCORE)
    return idle_scan._replace(target_version=target_version, spans=(idle_span,))


def _count_remaining_users(client: RedisClient, lagging_scans: list[tuple[ShardScan, int]]) -> int:
    upper_bounds = [
        (scan.shard, scan.spans[0].end_ms if scan.spans and scan.target_version >= target_version else _MAX_SCORE)
        for scan, target_version in lagging_scans
    ]
    counts = client.execute_stages(
        [("ZCOUNT", get_shard_key(client, shard), "-inf", end_ms) for shard, end_ms in upper_bounds]
    )
    return sum(max(count, 1) for count in counts)


def _find_page_boundary(
    client: RedisClient, shard: int, end_ms: int, min_time_ms: int, page_size: int
) -> _PageBoundary:
    min_time_ms = min(min_time_ms, end_ms)
    last_score, total_user_count, remaining_count = client.execute_script(
        _FIND_BOUNDARY_SCRIPT, [get_shard_key(client, shard)], end_ms, min_time_ms, page_size
    )
    start_ms = int(float(last_score)) if remaining_count else 0
    return _PageBoundary(start_ms, start_ms <= max(min_time_ms, 0), total_user_count)


def _read_span_users(client: RedisClient, shard: int, span: TimeSpan) -> list[str]:
    reply = client.execute("ZREVRANGEBYSCORE", get_shard_key(client, shard), f"({span.end_ms}", span.start_ms)
    return [user_id.decode() for user_id in reply]


def _update_scan(
    client: RedisClient,
    scan: ShardScan,
    transform: Callable[[ShardScan], list[ShardScan]],
    scan_catalogue_version: int = 0,
    scan_signals_version: int = 0,
) -> ShardScan | None:
    """Store the scans from `transform(scan)` by compare-and-set, retrying on conflict. Return the first.

    Return None if `transform` returns [].
    """
    while updated_scans := transform(scan):
        values = [
            part for updated_scan in updated_scans for part in (updated_scan.get_hash_field(), updated_scan.encode())
        ]
        arguments = scan.get_hash_field(), scan.encode(), scan_catalogue_version, scan_signals_version, *values
        actual_value = client.execute_script(_COMPARE_AND_SET_SCRIPT, [client.get_shared_key("state")], *arguments)
        if not actual_value:
            return updated_scans[0]
        scan = ShardScan.parse(scan.job, scan.shard, actual_value)
    return None
