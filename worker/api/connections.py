"""Limits open HTTP connections, so that clients cannot exhaust the file descriptors for Kafka, Redis and probes."""

import asyncio
import resource
from collections import OrderedDict
from typing import Any

from aiohttp import web

from warmstart.worker.api.error_responses import JsonErrorRequestHandler

_MAX_CONNECTIONS = 10_000
_LISTEN_BACKLOG = 1024
_ACCEPT_BATCH_SIZE = 32


async def listen(runner: web.AppRunner, host: str, port: int) -> asyncio.Server:
    """Serve `runner` at `host`:`port`. Past the connection limit, the longest-idle connection is closed.

    The limit is half of RLIMIT_NOFILE, at most `_MAX_CONNECTIONS`. A new connection is never rejected.
    """
    loop = asyncio.get_running_loop()
    server = runner.server
    assert server
    descriptor_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    max_connections = (
        _MAX_CONNECTIONS if descriptor_limit == resource.RLIM_INFINITY else min(descriptor_limit // 2, _MAX_CONNECTIONS)
    )
    transports: OrderedDict[web.RequestHandler, Any] = OrderedDict()  # least recently active first

    class Connection(JsonErrorRequestHandler):
        def connection_made(self, transport: asyncio.BaseTransport) -> None:
            super().connection_made(transport)
            transports[self] = transport
            if len(transports) > max_connections:
                transports.popitem(last=False)[1].abort()

        def data_received(self, data: bytes) -> None:
            if self in transports:
                transports.move_to_end(self)
            super().data_received(data)

        def connection_lost(self, error: BaseException | None) -> None:
            transports.pop(self, None)
            super().connection_lost(error)

    options: dict[str, Any] = {"loop": loop, "access_log": None}
    # asyncio accepts up to `backlog` connections per loop iteration, before `connection_made` counts them.
    listener = await loop.create_server(lambda: Connection(server, **options), host, port, backlog=_ACCEPT_BATCH_SIZE)
    for listening_socket in listener.sockets:
        with listening_socket.dup() as socket:
            socket.listen(_LISTEN_BACKLOG)
    return listener
