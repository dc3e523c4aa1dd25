"""The worker's HTTP server: unauthenticated metrics and health probes, the read API and the console."""

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from warmstart.common.errors import UserError
from warmstart.worker.api import connections, routes
from warmstart.worker.api.context import ApiContext
from warmstart.worker.api.status import StatusReporter


async def serve(status: StatusReporter, context: ApiContext) -> None:
    """Start listening at `context.settings.http`. Raises `UserError` if the address cannot be bound."""

    async def handle_metrics(_: web.Request) -> web.Response:
        await status.update_metrics()
        return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def handle_healthz(_: web.Request) -> web.Response:
        return _make_probe_response(status.is_healthy(), "stalled")

    async def handle_readyz(_: web.Request) -> web.Response:
        return _make_probe_response((await status.get_report()).ready, "not ready")

    async def handle_status(_: web.Request) -> web.Response:
        report = await status.get_report()
        counts = {"lag": report.lag, "pending": report.pending, "refreshing": report.refreshing}
        return web.json_response({"model": report.model} | counts, status=503 if None in counts.values() else 200)

    app = web.Application()
    probes = {
        "/metrics": handle_metrics,
        "/healthz": handle_healthz,
        "/readyz": handle_readyz,
        "/status": handle_status,
    }
    app.add_routes(web.get(path, handler) for path, handler in probes.items())
    routes.add_routes(app, context, status)
    runner = web.AppRunner(app)
    await runner.setup()
    address = context.settings.http
    host, _, port = address.rpartition(":")
    try:
        await connections.listen(runner, host.strip("[]"), int(port))
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot serve HTTP at {address}: {error}. Choose another address with --http.") from None


def _make_probe_response(is_ok: bool, failure_text: str) -> web.Response:
    return web.Response(text="ok\n") if is_ok else web.Response(text=f"{failure_text}\n", status=503)
