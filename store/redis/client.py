"""One client for standalone Redis, Cluster and Sentinel. After a failure, callers retry the whole step."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain
from typing import Any

from redis import RedisCluster, exceptions

from warmstart.common.errors import Unavailable
from warmstart.schemas.settings import Settings
from warmstart.store.redis.connections import RedisConnection, RedisConnector, UnknownPrimary, is_cross_slot_error
from warmstart.store.redis.pipelines import Command, execute_pipeline

MAX_COMMAND_ARGUMENTS = 3999  # ElastiCache Serverless rejects a longer command
_MAX_SCRIPT_KEYS = 1900  # keys per script call, each of which may have a value

# At `maxmemory`, Redis lets a script continue writing once it has made a write that allocates no memory.
_MAXMEMORY_BYPASS_PREFIX = "redis.call('PERSIST', KEYS[1]) "
_bypasses_maxmemory = ContextVar("bypasses_maxmemory", default=False)

# By URL, shared between clients: a read-only client cannot detect that its server is no longer the primary.
_failover_counts = Counter[str]()


class RedisUnavailable(Unavailable):
    """A Redis request failed, or Redis has lost the shared state."""


class RedisFull(RedisUnavailable):
    """Redis is at `maxmemory`."""


def build_script_command(source: str, keys: Sequence[str | bytes], *arguments: Any) -> Command:
    """Return an EVAL command. It includes `source`, so a new or restarted node needs no SCRIPT LOAD."""
    return ("EVAL", source, len(keys), *keys, *arguments)


def split_command(command: Command, rows: Sequence[Sequence[Any]]) -> list[Command]:
    """Return copies of `command`, each followed by as many of the equally long `rows` as one command may hold."""
    row_count = (MAX_COMMAND_ARGUMENTS - len(command)) // len(rows[0]) if rows else 1
    return [
        (*command, *chain.from_iterable(rows[start : start + row_count])) for start in range(0, len(rows), row_count)
    ]


class RedisClient:
    """A Redis client that connects lazily, follows failovers and raises RedisUnavailable on any error."""

    def __init__(self, settings: Settings, on_failure: Callable[[], None] = lambda: None) -> None:
        self.prefix = settings.prefix
        self._url = settings.redis
        self._on_failure = on_failure
        self.connection_count = 0
        """The number of connections ever opened. While it is unchanged, no server was replaced by an older copy."""
        self._connector = RedisConnector(settings.redis, settings.prefix)
        self.address = self._connector.address
        self._connection: RedisConnection | None = None
        self._failover_count = 0

    def get_shared_key(self, name: str) -> str:
        """Return the private key for `name`. All shared keys are in one hash slot."""
        return f"{self.prefix}:{{shared}}:{name}"

    @property
    def is_cluster(self) -> bool:
        """Whether a command's keys must share a slot: true on a cluster, or behind a proxy that hides shards."""
        if (connection := self._connection) and self._failover_count == _failover_counts[self._url]:
            return connection.is_sharded
        with self._translate_errors():
            return self._get_connection().is_sharded

    def execute(self, *command: Any) -> Any:
        if _bypasses_maxmemory.get():
            return self.execute_stages([command])[0]
        with self._translate_errors():
            return self._get_connection().redis.execute_command(*command)

    def execute_script(self, source: str, keys: Sequence[str | bytes], *arguments: Any) -> Any:
        """Run the Lua script `source` with `keys` as KEYS and `arguments` as ARGV, and return its reply."""
        return self.execute(*build_script_command(source, keys, *arguments))

    def execute_stages(self, *stages: Sequence[Command]) -> list[Any]:
        """Execute `stages` in order, in one round trip if possible, and return all replies as one list."""
        replies = []
        with self._translate_errors():
            connection = self._get_connection()
            bypasses_maxmemory = _bypasses_maxmemory.get()
            if not connection.is_sharded and not bypasses_maxmemory:
                stages = ([command for stage in stages for command in stage],)
            for commands in stages:
                stage_replies = execute_pipeline(connection.redis, commands)
                if bypasses_maxmemory:
                    _retry_maxmemory_errors(connection, commands, stage_replies)
                if first_error := next((reply for reply in stage_replies if isinstance(reply, Exception)), None):
                    raise first_error
                replies += stage_replies
        return replies

    @contextmanager
    def bypass_maxmemory(self) -> Iterator[None]:
        """Let this thread write beyond `maxmemory`. Use it for work that frees memory or uses a fixed amount."""
        token = _bypasses_maxmemory.set(True)
        try:
            yield
        finally:
            _bypasses_maxmemory.reset(token)

    def split_into_groups(self, owner_count: int, keys_per_owner: int = 1) -> list[slice]:
        """Split `owner_count` key owners, such as users, into slices whose keys may share one command."""
        group_size = 1 if self.is_cluster else max(min(_MAX_SCRIPT_KEYS // keys_per_owner, 250), 1)
        return [slice(start, start + group_size) for start in range(0, owner_count, group_size)]

    def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        return [value for reply in self.execute_stages(self.build_get_commands(keys)) for value in reply]

    def build_get_commands(self, keys: Sequence[str]) -> list[Command]:
        return [("MGET", *keys[group]) for group in self.split_into_groups(len(keys))]

    def set_many(self, keys: Sequence[str], values: Sequence[bytes]) -> None:
        arguments = [part for pair in zip(keys, values, strict=True) for part in pair]
        self.execute_stages(
            [("MSET", *arguments[2 * group.start : 2 * group.stop]) for group in self.split_into_groups(len(keys))]
        )

    def delete_many(self, keys: Sequence[str]) -> None:
        self.execute_stages([("UNLINK", *keys[group]) for group in self.split_into_groups(len(keys))])

    def scan_hash(self, key: str) -> Iterator[dict[bytes, bytes]]:
        """Yield pages of the hash `key`. A field that exists throughout the scan is yielded at least once."""
        cursor = None
        while cursor != 0:
            cursor, page = self.execute("HSCAN", key, cursor or 0, "COUNT", 1000)
            if page:
                yield page

    def scan_keys(self, pattern: str) -> Iterator[bytes]:
        with self._translate_errors():
            yield from self._get_connection().redis.scan_iter(pattern, count=2000)

    def get_info(self, section: str) -> list[dict[str, Any]]:
        """Return the INFO `section` of each primary, or [] if the Redis user may not run INFO."""
        with self._translate_errors():
            server = self._get_connection().redis
            try:
                if isinstance(server, RedisCluster):  # use the cluster client, so that it detects a lost node
                    return [server.info(section, target_nodes=node) for node in server.get_primaries()]
                return [server.info(section)]
            except exceptions.ResponseError:
                return []

    def check_sentinel_primary(self) -> None:
        """Reconnect if Sentinel has replaced the primary, which may still accept writes that will be lost."""
        with self._translate_errors():
            if self._get_connection().primary != self._connector.discover_primary():
                _failover_counts[self._url] += 1

    def _get_connection(self) -> RedisConnection:
        connection = self._connection
        failover_count = _failover_counts[self._url]
        if connection is None or (
            failover_count != self._failover_count and not isinstance(connection.redis, RedisCluster)
        ):
            self._connection = connection = self._connector.connect(self._count_connection)
            self._failover_count = failover_count
        return connection

    def _count_connection(self) -> None:
        self.connection_count += 1

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (exceptions.RedisError, exceptions.RedisClusterException, OSError) as error:
            self._on_failure()
            if _is_replica_error(error) or is_cross_slot_error(error):
                _failover_counts[self._url] += 1
            elif self._connection and self._connection.primary and not isinstance(error, exceptions.ResponseError):
                self._connection = None  # ask Sentinel again, in case the primary has changed
            error_type = RedisFull if _is_maxmemory_error(error) else RedisUnavailable
            raise error_type(f"A request to Redis at {self.address} failed: {error}") from error


def is_configuration_error(error: RedisUnavailable) -> bool:
    """Return whether `error` is due to wrong credentials, permissions, certificate or primary name."""
    permanent_errors = exceptions.AuthenticationError | exceptions.NoPermissionError | UnknownPrimary
    return isinstance(error.__cause__, permanent_errors) or "CERTIFICATE" in str(error)


def _retry_maxmemory_errors(connection: RedisConnection, commands: Sequence[Command], replies: list[Any]) -> None:
    """Resend with the bypass each of `commands` that was rejected at `maxmemory`, and update `replies` in place."""
    if rejected_indices := [index for index, reply in enumerate(replies) if _is_maxmemory_error(reply)]:
        retries = [_add_maxmemory_bypass(commands[index]) for index in rejected_indices]
        for index, reply in zip(rejected_indices, execute_pipeline(connection.redis, retries), strict=True):
            replies[index] = reply


def _add_maxmemory_bypass(command: Command) -> Command:
    """Return `command` as a script that may write beyond `maxmemory`."""
    if command[0] == "EVAL":
        return ("EVAL", _MAXMEMORY_BYPASS_PREFIX + command[1], *command[2:])
    return build_script_command(f"{_MAXMEMORY_BYPASS_PREFIX} return redis.call(unpack(ARGV))", [command[1]], *command)


# These match the message text, because Redis 6 wraps errors inside scripts in a generic error type.
def _is_maxmemory_error(reply: Any) -> bool:
    return isinstance(reply, exceptions.ResponseError) and "'maxmemory'" in str(reply)


def _is_replica_error(error: BaseException) -> bool:
    return "read only replica" in str(error) or isinstance(error, exceptions.MasterDownError)
