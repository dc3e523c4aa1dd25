"""A TCP proxy on loopback that can reset its connections, like a network failure or a killed server."""

import asyncio
import socket
import struct
import threading
from contextlib import suppress

from warmstart.demo.servers import HOST


class TcpProxy:
    def __init__(self, port, target_port):
        self._port = port
        self.target_port = target_port  # changing the target affects only new connections, like DNS
        self._writers = set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self):
        self._server = self._loop.run_until_complete(asyncio.start_server(self._handle_connection, HOST, self._port))
        self._thread.start()
        return self

    def __exit__(self, *error):
        self._loop.call_soon_threadsafe(self._server.close)
        self.reset_connections()
        self._loop.call_soon_threadsafe(self._loop.call_later, 0.1, self._loop.stop)
        self._thread.join()
        self._loop.close()

    def reset_connections(self):
        self._loop.call_soon_threadsafe(self._abort_connections)

    def _abort_connections(self):
        for writer in self._writers:
            if not writer.is_closing():
                writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                writer.transport.abort()

    async def _handle_connection(self, reader, writer):
        with suppress(OSError):
            upstream_reader, upstream_writer = await asyncio.open_connection(HOST, self.target_port)
            await asyncio.gather(self._copy_stream(reader, upstream_writer), self._copy_stream(upstream_reader, writer))
        writer.close()

    async def _copy_stream(self, reader, writer):
        self._writers.add(writer)
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)
                await writer.drain()
        self._writers.discard(writer)
        writer.close()
