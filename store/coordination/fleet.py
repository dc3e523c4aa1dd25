"""Agreement between workers on the active model and settings, and election of the item list writer.

A model becomes active if it was made current later than the active one. Settings become active with a
higher `settings_version` or release, or when no worker with the old settings remains. Starting a worker
does not in itself change either.
"""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from warmstart.store.coordination.shared_state import LEASE_MS, LUA_PRELUDE, LUA_REQUIRE_STATE
from warmstart.store.redis.client import RedisClient

_HEARTBEAT_SCRIPT = f"""{LUA_PRELUDE}{LUA_REQUIRE_STATE}
local worker, lease_end, may_replace, encoded = ARGV[1], now + ARGV[2], ARGV[3] == '1', ARGV[4]
local offered = cjson.decode(encoded)
local active = cjson.decode(get('fleet') or '{{"chosen_at": 0, "precedence": ""}}')
local function mismatch(component) return {{component, get('fleet') or ''}} end
if offered.model ~= active.model and offered.chosen_at <= active.chosen_at then return mismatch('model') end
if not active.model and not may_replace then return mismatch('settings') end
local differs = offered.settings ~= active.settings or offered.release ~= active.release
if differs and offered.precedence <= active.precedence then
  if not may_replace or tonumber(get('model_until') or 0) > now then return mismatch('settings') end
end
if get('model') ~= offered.fingerprint then
  set('model', offered.fingerprint, 'writer_until', 0, 'fleet', encoded)
  record_swap()
elseif offered.chosen_at >= active.chosen_at and offered.precedence >= active.precedence then
  set('fleet', encoded)
end
set('model_until', lease_end)
for n = 5, #ARGV do add_domain(ARGV[n]) end
if get('writer') ~= worker and tonumber(get('writer_until') or 0) > now then return {{}} end
if get('writer') ~= worker then set('writer', worker, 'term', string.format('%s%06d', time[1], time[2])) end
set('writer_until', lease_end)
return {{get('term')}}
"""


class WorkerConfiguration(msgspec.Struct, frozen=True):
    """Everything except the events that determines a worker's lists. Stored as JSON, by field name."""

    fingerprint: str  # of the model, the settings and the release
    model: str  # its version and checksum
    chosen_at: int  # when it was made current
    settings: str  # a JSON object
    release: str
    precedence: str  # `settings_version`, then the release, as a sortable string


class ConfigurationMismatch(NamedTuple):
    """The reason why a worker may not write lists: its model or settings are not the active ones."""

    component: str  # "model" or "settings"
    active_configuration: WorkerConfiguration | None  # None if Redis has lost it


def send_heartbeat(
    client: RedisClient,
    worker_id: str,
    configuration: WorkerConfiguration,
    domains: Iterable[str],
    may_replace_settings: bool = True,
) -> str | ConfigurationMismatch | None:
    """Renew the worker's leases, and return its term if it is the item list writer, otherwise None.

    Return a ConfigurationMismatch if the worker may write no lists. `may_replace_settings` lets its
    settings replace those of workers that have stopped.
    """
    arguments = worker_id, LEASE_MS, int(may_replace_settings), msgspec.json.encode(configuration), *domains
    with client.bypass_maxmemory():
        reply = client.execute_script(_HEARTBEAT_SCRIPT, [client.get_shared_key("state")], *arguments)
    if len(reply) == 2:
        return ConfigurationMismatch(
            reply[0].decode(), msgspec.json.decode(reply[1], type=WorkerConfiguration) if reply[1] else None
        )
    return reply[0].decode() if reply else None
