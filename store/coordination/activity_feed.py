"""The activity feed: the users whose histories recently changed in a way that affects the live signals.

It is a Redis stream. An entry's id is a state version, and its value is a JSON list of user ids. It
holds two generations, each of one minute or 8 MiB. A reader that lags further gets None.
"""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from warmstart.store.coordination import shared_state
from warmstart.store.coordination.shared_state import LUA_PRELUDE, LUA_REQUIRE_STATE, SharedState
from warmstart.store.redis.client import Command, RedisClient, build_script_command

GENERATION_BYTES = 8 << 20
_GENERATION_MICROSECONDS = 60_000_000
_PAGE_SIZE = 200
_decode_user_ids = msgspec.json.Decoder(list[str]).decode

_APPEND_SCRIPT = f"""{LUA_PRELUDE}{LUA_REQUIRE_STATE}
local version = next_version()
redis.call('XADD', KEYS[2], string.format('%.0f', version), 'users', ARGV[1])
local generation_start, bytes = get('feed_began') or '0', (get('feed_bytes') or 0) + #ARGV[1]
if bytes > tonumber(ARGV[2]) or version - generation_start > {_GENERATION_MICROSECONDS} then
  redis.call('XTRIM', KEYS[2], 'MINID', generation_start)
  set('activity', version, 'feed_bytes', #ARGV[1], 'feed_began', version, 'feed_from', generation_start)
else
  set('activity', version, 'feed_bytes', bytes)
end
"""

_READ_SCRIPT = f"""
local entries = redis.call('XRANGE', KEYS[2], ARGV[1], '+', 'COUNT', {_PAGE_SIZE})
local values, last_id = {{}}, ''
for n, entry in ipairs(entries) do values[n], last_id = entry[2][2], entry[1] end
return {{redis.call('HGET', KEYS[1], 'feed_from'), last_id, values, redis.call('HMGET', KEYS[1], unpack(ARGV, 2))}}
"""


class ChangedUsers(NamedTuple):
    user_ids: set[str]
    state: SharedState  # `user_ids` is complete up to its `activity_version`


def build_append_command(client: RedisClient, user_ids: Sequence[str]) -> Command:
    """Return the command that appends `user_ids`. Send it after writing histories and before the offsets."""
    return build_script_command(
        _APPEND_SCRIPT, _get_script_keys(client), msgspec.json.encode(user_ids), GENERATION_BYTES
    )


def read_changed_users(client: RedisClient, after_version: int) -> ChangedUsers | None:
    """Return the users changed since `after_version`, or None if the feed has been trimmed past it."""
    user_ids: set[str] = set()
    while True:
        oldest_version, last_entry_id, values, state_reply = client.execute_script(
            _READ_SCRIPT, _get_script_keys(client), after_version + 1, *shared_state.HASH_FIELDS
        )
        if int(oldest_version or 0) > after_version:
            return None
        user_ids.update(*map(_decode_user_ids, values))
        if len(values) < _PAGE_SIZE:
            return ChangedUsers(user_ids, shared_state.parse_state(state_reply))
        after_version = int(last_entry_id.partition(b"-")[0])


def _get_script_keys(client: RedisClient) -> list[str]:
    return [client.get_shared_key("state"), client.get_shared_key("feed")]
