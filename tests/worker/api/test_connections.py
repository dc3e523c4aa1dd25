import http.client
import socket
import sys
from contextlib import ExitStack, closing

from tests.support.servers import ROOT
from warmstart.demo.servers import HOST, ChildProcess, find_free_port, is_listening

SERVER_SCRIPT = """
import asyncio, os, resource, sys
from aiohttp import web
from warmstart.worker.api import connections

async def open_files(request):
    files = [open(os.devnull) for _ in range(20)]
    return web.Response(text=str(len(files)))

async def serve():
    app = web.Application()
    app.router.add_get("/", open_files)
    await (runner := web.AppRunner(app)).setup()
    await connections.listen(runner, sys.argv[1], int(sys.argv[2]))
    await asyncio.Event().wait()

resource.setrlimit(resource.RLIMIT_NOFILE, (400, 400))
asyncio.run(serve())
"""


def fetch_body(connection):
    connection.request("GET", "/")
    return connection.getresponse().read()


def test_idle_connections_do_not_exhaust_descriptors_or_evict_active_client(tmp_path):
    port = find_free_port()
    command = [sys.executable, "-c", SERVER_SCRIPT, HOST, port]
    with ChildProcess(command, tmp_path / "log", cwd=ROOT) as server, ExitStack() as exit_stack:
        server.wait_until(lambda: is_listening(port), "the server")
        active_connection = exit_stack.enter_context(closing(http.client.HTTPConnection(HOST, port, timeout=30)))
        for index in range(600):
            connection = exit_stack.enter_context(socket.create_connection((HOST, port)))
            if index % 2:
                connection.sendall(b"GET / HTTP/1.1\r\nHost: half a requ")
            if index % 25 == 0:
                assert fetch_body(active_connection) == b"20"
        assert (
            fetch_body(exit_stack.enter_context(closing(http.client.HTTPConnection(HOST, port, timeout=30)))) == b"20"
        )
        assert server.read_log() == ""
