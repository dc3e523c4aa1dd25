"""Connects to what the `redis` setting names: one server, a cluster, or a primary found through Sentinel."""

import socket
import ssl
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import hiredis
import redis
from redis.backoff import NoBackoff
from redis.connection import ConnectionPool, SSLConnection, parse_url
from redis.exceptions import RedisError, ResponseError
from redis.retry import Retry

from warmstart.common import tls
from warmstart.common.errors import UserError

TIMEOUT_SECONDS = 5
_SENTINEL_TIMEOUT_SECONDS = 1
_DEFAULT_SENTINEL_PORT = 26379


class Address(NamedTuple):
    host: str
    port: int


class RedisConnection(NamedTuple):
    redis: Any  # Redis or RedisCluster
    is_sharded: bool  # the keys of one command must share a slot
    primary: Address | None = None  # as reported by Sentinel


class RedisConnector:
    """Opens connections for a Redis URL. `address` has no credentials, so it is safe to log."""

    def __init__(self, url: str, prefix: str) -> None:
        self._prefix = prefix
        self._sentinels: list[Address] = []
        try:
            url_parts = urlsplit(url)
            if "@" in url_parts.path + url_parts.query + url_parts.fragment:
                raise ValueError
            credentials, separator, hosts = url_parts.netloc.rpartition("@")
            self.address = hosts or url_parts.path
            if url_parts.scheme.endswith("+sentinel"):
                _, name, *database = url_parts.path.split("/")
                self._primary_name = unquote(name)
                self._sentinels = [*map(_parse_sentinel_address, hosts.split(","))]
                scheme = url_parts.scheme.partition("+")[0]
                url = f"{scheme}://{credentials}{separator}primary/{'/'.join(database)}?{url_parts.query}"
            self._url = url
            self._options = parse_url(url)
        except ValueError:
            raise UserError(
                "The setting `redis` is not a URL like redis://USER:PASSWORD@HOST:PORT/DB or "
                "redis+sentinel://USER:PASSWORD@HOST:PORT,HOST:PORT/NAME/DB. "
                "Percent-encode any / ? # or @ in the password."
            ) from None
        self._sentinel_credentials = {
            name: self._options.pop(f"sentinel_{name}", None) for name in ("username", "password")
        }

    def connect(self, on_connection: Callable[[], None]) -> RedisConnection:
        """Discover the primary and the server type, and connect. Each new socket calls `on_connection`."""

        def handle_connect(connection: Any) -> None:
            connection.on_connect()
            on_connection()

        primary = self.discover_primary()
        options = self._build_default_options(TIMEOUT_SECONDS) | self._options | (primary._asdict() if primary else {})
        standalone = redis.Redis.from_pool(
            ConnectionPool(redis_connect_func=handle_connect, command_packer=_HiredisPacker(), **options)
        )
        try:
            standalone.execute_command("CLUSTER", "SLOTS")
        except ResponseError:  # cluster mode is off, or the user lacks a permission that a cluster client needs
            return RedisConnection(standalone, self._is_sharded_proxy(standalone), primary)
        standalone.close()
        options = self._build_default_options(TIMEOUT_SECONDS)
        if self._options.get("connection_class") is SSLConnection:
            options["connection_class"] = _create_node_connection_class(self._options.get("host", "localhost"))
        # Keep the URL's node as a startup node: its host name may be the only address that survives a move.
        cluster = redis.RedisCluster.from_url(
            self._url.replace("rediss://", "redis://", 1),  # that scheme would override `connection_class`
            redis_connect_func=lambda _: on_connection(),
            dynamic_startup_nodes=False,
            **options,
        )
        return RedisConnection(cluster, is_sharded=True)

    def discover_primary(self) -> Address | None:
        """Return the primary's address from the first Sentinel that knows it, or None without Sentinel.

        `redis.sentinel.Sentinel.discover_master` is not equivalent. It raises one MasterNotFoundError for a wrong
        password, an unknown name and an outage, which `is_configuration_error` must tell apart. It also needs the ACL
        permission for SENTINEL MASTERS, and rejects a reachable primary that the Sentinel has flagged as down.
        """
        tls_options = {name: value for name, value in self._options.items() if name.startswith(("ssl_", "connection_"))}
        options = self._build_default_options(_SENTINEL_TIMEOUT_SECONDS) | tls_options | self._sentinel_credentials
        last_error: RedisError | None = None
        for sentinel in self._sentinels:
            try:
                with redis.Redis.from_pool(ConnectionPool(**options | sentinel._asdict())) as server:
                    reply = server.execute_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._primary_name)
            except RedisError as error:
                last_error = error
                continue
            if reply:
                self._sentinels = sorted(self._sentinels, key=lambda address: address != sentinel)
                return Address(reply[0].decode(), int(reply[1]))
            last_error = UnknownPrimary(f"Sentinel knows no primary named {self._primary_name!r}")
        if last_error:
            raise last_error
        return None

    def _build_default_options(self, timeout_seconds: float) -> dict[str, Any]:
        options: dict[str, Any] = {"protocol": 2, "retry": Retry(NoBackoff(), 0), "socket_read_size": 1 << 18}
        if self._options.get("connection_class") is SSLConnection:
            options["ssl_exclude_verify_flags"] = [tls.DISABLED_VERIFY_FLAGS]
        return options | {"socket_timeout": timeout_seconds, "socket_connect_timeout": timeout_seconds}

    def _is_sharded_proxy(self, server: redis.Redis) -> bool:
        """Detect Redis Enterprise, which looks like one server and lets MGET span shards, but not a script."""
        keys = [f"{self._prefix}:{{{n}}}" for n in range(16)]
        try:
            server.execute_command("EVAL", "return 0", len(keys), *keys)
        except ResponseError as error:
            return is_cross_slot_error(error)
        return False


class UnknownPrimary(RedisError):
    """Sentinel monitors no primary with the name in the URL."""


def is_cross_slot_error(error: BaseException) -> bool:
    """Return whether `error` is CROSSSLOT. redis-py strips that code from the message."""
    return "same slot" in str(error)


def _create_node_connection_class(cluster_host: str) -> type[SSLConnection]:
    """Return a TLS connection class that accepts a certificate for the node's own address or for `cluster_host`.

    Nodes announce IP addresses by default, while their certificate usually names only the cluster.
    """

    class NodeConnection(SSLConnection):
        _server_name: str | None = None

        def _connect(self) -> socket.socket:
            try:
                return super()._connect()
            except ssl.SSLCertVerificationError:
                self._server_name = None if self._server_name else cluster_host
                return super()._connect()

        def _wrap_socket_with_ssl(self, sock: socket.socket) -> ssl.SSLSocket:
            node_host = self.host
            self.host = self._server_name or node_host
            try:
                return super()._wrap_socket_with_ssl(sock)
            finally:
                self.host = node_host

    return NodeConnection


class _HiredisPacker:
    """Replaces redis-py's packer, whose three Python loops over the arguments dominate the cost of a write."""

    def pack(self, name: str, *arguments: Any) -> list[bytes]:
        command: Any = (*name.split(), *arguments)
        return [hiredis.pack_command(command)]


def _parse_sentinel_address(text: str) -> Address:
    parts = urlsplit(f"//{text}")
    if not parts.hostname:
        raise ValueError
    return Address(parts.hostname, parts.port or _DEFAULT_SENTINEL_PORT)
