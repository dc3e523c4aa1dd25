"""The Redis hash that workers share: the catalogue version, the active model and the item list writer.

Every change to the catalogue, the model or the histories (see `activity_feed`) gets a higher version.
Versions follow the server's clock, in microseconds, so that no version is reused after Redis is
restored from a snapshot.
"""

import secrets
from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple

from warmstart.common.errors import UserError
from warmstart.store.redis.client import Command, RedisClient, RedisUnavailable

NameSetField = Literal["domains", "user_lists", "popular_lists"]  # the fields that are sets of names

FORMAT = 3
LEASE_MS = 6000  # a worker's leases expire after this long without a heartbeat

# Scripts that start with this take the state hash as KEYS[1].
LUA_PRELUDE = """
local function get(field) return redis.call('HGET', KEYS[1], field) end
local function set(...) redis.call('HSET', KEYS[1], ...) end
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local function next_version()
  return math.max((get('epoch') or 0) + 1, (get('activity') or 0) + 1, time[1] * 1000000 + time[2])
end
local function advance_version()
  local version = next_version()
  set('epoch', version, 'clock', math.max(get('clock') or 0, now))
  return version
end
local function record_swap()
  local version = advance_version()
  set('swapped', version, 'noticed', version, 'assessed', version)
end
local function add_name(field, name)
  local names = get(field) or ''
  if not string.find(names .. ' ', ' ' .. name .. ' ', 1, true) then set(field, names .. ' ' .. name) end
end
local function add_domain(name) add_name('domains', name) end
"""
LUA_REQUIRE_STATE = "if not get('incarnation') then return redis.error_reply('LOST the shared state is missing') end\n"

# The `upgrade_at` field exists until `migrations` has converted the data of format 1.
_INITIALISE_SCRIPT = f"""{LUA_PRELUDE}
if get('format') == '1' then
  set('format', ARGV[1], 'upgrade_at', 0)
  set('user_lists', get('domains') or '', 'popular_lists', get('domains') or '')
end
if get('format') == '2' then set('format', ARGV[1]) end
if get('format') and get('format') ~= ARGV[1] then return get('format') end
if ARGV[3] == '1' or not get('incarnation') then
  set('format', ARGV[1], 'incarnation', ARGV[2])
  record_swap()
end
return ARGV[1]
"""

_ADD_NAMES_SCRIPT = f"{LUA_PRELUDE}{LUA_REQUIRE_STATE} for n = 2, #ARGV do add_name(ARGV[1], ARGV[n]) end"
_REMOVE_NAME_SCRIPT = f"""{LUA_PRELUDE}{LUA_REQUIRE_STATE}
set(ARGV[1], (string.gsub(get(ARGV[1]) or '', ' %S+', {{[' ' .. ARGV[2]] = ''}})))
"""
_RECORD_REMOVAL_SCRIPT = f"""{LUA_PRELUDE}{LUA_REQUIRE_STATE}
if tonumber(get('removal') or 0) < tonumber(ARGV[1]) then set('removal', ARGV[1]) end
"""
_RELEASE_LEASE_SCRIPT = f"{LUA_PRELUDE} if get('writer') == ARGV[1] then set('writer_until', 0) end"
_ADVANCE_CLOCK_SCRIPT = f"""{LUA_PRELUDE}{LUA_REQUIRE_STATE}
if tonumber(get('clock')) < tonumber(ARGV[1]) and now >= tonumber(ARGV[1]) then advance_version() end
"""

# Workers skip versions. A worker that saw no difference across a version at which another saw one also reports a
# difference, and a late report applies to the highest version that any worker has checked.
_RECORD_CHECK_SCRIPT = f"""{LUA_PRELUDE}{LUA_REQUIRE_STATE}
if get('model') ~= ARGV[1] then return end
local previous, current, differs = tonumber(ARGV[2]), tonumber(ARGV[3]), ARGV[4] == '1'
local last_checked = tonumber(get('assessed') or 0)
local last_effective = tonumber(get('noticed') or 0)
if previous == 0 then
  differs = current ~= last_checked
else
  differs = differs or (last_effective > previous and last_effective < current)
end
last_checked = math.max(last_checked, current)
set('assessed', last_checked, 'noticed', differs and last_checked or last_effective)
"""

# A writer whose term has ended may have overwritten its successor's lists, so the successor must restart.
_CONFIRM_ITEM_LISTS_SCRIPT = f"""{LUA_PRELUDE}{LUA_REQUIRE_STATE}
if get('term') ~= ARGV[1] then
  set('item_lists', 0, 'item_signals', 0, 'item_removals', 0)
  set('term', string.format('%s%06d', time[1], time[2]))
  return 0
end
if ARGV[2] ~= '' then set('item_lists', ARGV[2], 'item_signals', ARGV[3]) end
if ARGV[4] ~= '' then set('item_removals', ARGV[4]) end
return 1
"""


class SharedState(NamedTuple):
    """The contents of the state hash. HASH_FIELDS gives the Redis field of each attribute."""

    redis_generation: str  # changes when data loss is detected in Redis
    model: str  # the fingerprint of the active model and settings
    domains: list[str]  # the model's domains, and those of streamed items
    user_lists: list[str]  # the name of every list that may be stored for a user
    popular_lists: list[str]
    catalogue_version: int
    clock_ms: int  # the catalogue's current time, the same for every worker
    removal_version: int  # the last catalogue version that removed an item from the lists
    scan_catalogue_version: int  # the highest catalogue version for which a scan has started
    erasure_count: int
    item_lists_version: int  # the catalogue version that the item lists and popular lists have reached
    item_signals_version: int  # the live signals version that they have reached
    item_removals_version: int  # the catalogue version up to which they contain no removed item, if that is later
    activity_version: int  # the version of the activity feed's last entry
    last_checked_version: int  # the catalogue version up to which changes have been checked for an effect on lists
    last_effective_version: int  # the last catalogue version that could affect lists
    model_swap_version: int  # the catalogue version at which the model or `redis_generation` last changed
    scan_signals_version: int  # the highest live signals version for which a scan has started
    impression_watermark_ms: int  # one millisecond after the newest impression, or 0

    @property
    def version(self) -> int:
        return max(self.catalogue_version, self.activity_version)

    @property
    def target_version(self) -> int:
        """The live signals version that lists must be ranked from to be up to date."""
        return max(self.last_effective_version, self.activity_version)


# The Redis field of each attribute whose stored name differs. Stored names are part of FORMAT.
_STORED_NAMES = {
    "redis_generation": "incarnation",
    "catalogue_version": "epoch",
    "clock_ms": "clock",
    "removal_version": "removal",
    "scan_catalogue_version": "started",
    "erasure_count": "erasures",
    "item_lists_version": "item_lists",
    "item_signals_version": "item_signals",
    "item_removals_version": "item_removals",
    "activity_version": "activity",
    "last_checked_version": "assessed",
    "last_effective_version": "noticed",
    "model_swap_version": "swapped",
    "scan_signals_version": "refresh_started",
    "impression_watermark_ms": "impressions",
}
HASH_FIELDS = [_STORED_NAMES.get(name, name) for name in SharedState._fields]


def build_read_command(client: RedisClient) -> Command:
    return ("HMGET", client.get_shared_key("state"), *HASH_FIELDS)


def parse_state(reply: Sequence[Any]) -> SharedState:
    """Parse the values of HASH_FIELDS in `reply`. Raise RedisUnavailable if the state hash is missing."""
    if reply[0] is None:
        raise RedisUnavailable("Redis has lost its state: the shared state hash is missing.")
    redis_generation, model, domains, user_lists, popular_lists = ((value or b"").decode() for value in reply[:5])
    numbers = (int(value or 0) for value in reply[5:])
    return SharedState(redis_generation, model, domains.split(), user_lists.split(), popular_lists.split(), *numbers)


def read_state(client: RedisClient) -> SharedState:
    return parse_state(client.execute(*build_read_command(client)))


def initialise_state(client: RedisClient, after_loss: bool = False) -> None:
    """Create the state if it is missing. `after_loss` makes every worker reload and rewrite every list."""
    _check_format(client, _run_script(client, _INITIALISE_SCRIPT, FORMAT, secrets.token_hex(8), int(after_loss)))


def require_state(client: RedisClient) -> SharedState:
    """Return the state. Raise UserError if no worker has created it, or if it has another format."""
    stored_format, upgrade_at = client.execute("HMGET", client.get_shared_key("state"), "format", "upgrade_at")
    if stored_format in (b"1", b"2") or upgrade_at:
        raise UserError(
            f"The state under {client.prefix} in Redis at {client.address} is of an earlier release. "
            "Upgrade the workers first, and wait until one is ready."
        )
    if stored_format is None:
        raise UserError(
            f"Redis at {client.address} holds nothing under the prefix {client.prefix}. "
            "Start a worker, or check `redis` and `prefix`."
        )
    _check_format(client, stored_format)
    return read_state(client)


def register_list_names(
    client: RedisClient, state: SharedState, field: NameSetField, names: Collection[str]
) -> list[str]:
    """Add `names` to `field`, and return its other names. Call this before writing lists with `names`."""
    registered_names: list[str] = getattr(state, field)
    if new_names := [name for name in names if name not in registered_names]:
        _run_script(client, _ADD_NAMES_SCRIPT, field, *new_names)
    return [name for name in registered_names if name not in names]


def remove_name(client: RedisClient, field: NameSetField, name: str) -> None:
    """Remove `name` from `field`. If it is in use again, the next heartbeat or write restores it."""
    _run_script(client, _REMOVE_NAME_SCRIPT, field, name)


def record_removal(client: RedisClient, catalogue_version: int) -> None:
    """Record that an item stopped matching a list's filter at `catalogue_version`. Only workers can tell."""
    _run_script(client, _RECORD_REMOVAL_SCRIPT, catalogue_version)


def release_writer_lease(client: RedisClient, worker_id: str) -> None:
    """Release the item list writer's lease, if `worker_id` holds it."""
    _run_script(client, _RELEASE_LEASE_SCRIPT, worker_id)


def advance_clock(client: RedisClient, time_ms: int) -> None:
    """Advance the catalogue's clock and version, if the server's clock has reached `time_ms`."""
    _run_script(client, _ADVANCE_CLOCK_SCRIPT, time_ms)


def confirm_item_lists_write(
    client: RedisClient, term: str, catalogue_version: int = 0, signals_version: int = 0, removals_version: int = 0
) -> bool:
    """Return whether `term` was still current after a write of item lists.

    Pass the versions only when all item lists have reached them.
    """
    return bool(
        _run_script(
            client, _CONFIRM_ITEM_LISTS_SCRIPT, term, catalogue_version or "", signals_version, removals_version or ""
        )
    )


def record_version_check(
    client: RedisClient, fingerprint: str, previous_version: int, new_version: int, affects_lists: bool
) -> None:
    """Record whether the changes from `previous_version` (0 if unknown) to `new_version` affect lists.

    Call this before ranking from `new_version`.
    """
    _run_script(client, _RECORD_CHECK_SCRIPT, fingerprint, previous_version, new_version, int(affects_lists))


def _run_script(client: RedisClient, source: str, *arguments: Any) -> Any:
    with client.bypass_maxmemory():  # a worker must be able to start on a full Redis, in order to free memory
        return client.execute_script(source, [client.get_shared_key("state")], *arguments)


def _check_format(client: RedisClient, stored_format: bytes) -> None:
    if stored_format != str(FORMAT).encode():
        raise UserError(
            f"The state under {client.prefix} in Redis at {client.address} has format {stored_format.decode()}, "
            f"and this release reads {FORMAT}. Upgrade Warmstart, or use another prefix."
        )
