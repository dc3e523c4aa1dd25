"""Registers the routes of the read API and the console, and runs blocking handlers in bounded thread pools."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from typing import Any
from urllib.parse import parse_qs

import msgspec
from aiohttp import web

from warmstart.common.errors import BadEvent, Unavailable
from warmstart.worker.api.access import check_access
from warmstart.worker.api.context import ApiContext
from warmstart.worker.api.demo import DemoHandlers
from warmstart.worker.api.error_responses import json_error_middleware, make_error_response
from warmstart.worker.api.impressions import ImpressionHandlers
from warmstart.worker.api.lists import ListHandlers
from warmstart.worker.api.lookups.health import HealthHandlers
from warmstart.worker.api.lookups.items import ItemHandlers
from warmstart.worker.api.lookups.site import SiteHandlers
from warmstart.worker.api.lookups.users import UserHandlers
from warmstart.worker.api.openapi import Route, build_openapi_description
from warmstart.worker.api.schema import MAX_BODY_BYTES, HttpError
from warmstart.worker.api.status import StatusReporter

THREAD_COUNT = 2  # per pool; more threads would only compete with stream processing for the GIL
MAX_PENDING_REQUESTS = 64  # queued or running, per pool; further requests get 503 immediately

Handler = Callable[[web.Request], Awaitable[web.Response]]

_CONTENT_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}  # by file extension
_COMMON_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": 'Basic realm="Warmstart", charset="UTF-8"'}, 503: {"Retry-After": "1"}}


def add_routes(app: web.Application, context: ApiContext, status: StatusReporter) -> None:
    """Add the API routes, the OpenAPI description and the console's static files to `app`."""
    lists = ListHandlers(context)
    users = UserHandlers(context)
    items = ItemHandlers(context)
    site = SiteHandlers(context)
    demo = DemoHandlers(context)
    impressions = ImpressionHandlers(context)
    routes = [
        Route("/v1/user", ("GET", "POST"), lists.get_user_list),
        Route("/v1/visitor", ("GET", "POST"), lists.get_visitor_list),
        Route("/v1/related", ("GET", "POST"), lists.get_related_lists),
        Route("/v1/bought-together", ("GET", "POST"), lists.get_bought_together_list),
        Route("/v1/popular", ("GET", "POST"), lists.get_popular_list),
        Route("/v1/rank", ("GET", "POST"), lists.rank_candidates),
        Route("/v1/users", ("GET",), users.search_users),
        Route("/v1/profile", ("GET",), users.get_profile),
        Route("/v1/history", ("GET",), users.get_history),
        Route("/v1/item", ("GET",), items.get_item),
        Route("/v1/search", ("GET",), items.search_items),
        Route("/v1/trending", ("GET",), items.get_trending_items),
        Route("/v1/overview", ("GET",), site.get_overview),
        Route("/v1/health", ("GET",), HealthHandlers(status).get_health),
        Route("/v1/impressions", ("GET",), impressions.get_impressions),
        Route("/v1/results", ("GET",), impressions.get_results, is_slow=True),
        Route("/v1/dead-letters", ("GET",), site.get_dead_letters, is_slow=True),
        Route("/v1/demo/ratings", ("POST",), demo.publish_rating, is_slow=True, name="publish_rating"),
        Route("/v1/demo/items", ("POST",), demo.publish_item, is_slow=True, name="publish_item"),
    ]
    # Separate pools, so that lists are served while Kafka hangs or results are computed.
    pool = _RequestPool(context)
    slow_pool = _RequestPool(context)
    app.middlewares.append(json_error_middleware)
    app.on_cleanup.extend([pool.close, slow_pool.close])

    def add_route(method: str, path: str, handler: Handler) -> None:
        app.router.add_route(method, path, _with_access_check(handler, context))

    for route in routes:
        if inspect.iscoroutinefunction(route.handler):
            handler = _make_async_handler(route)
        else:
            handler = (slow_pool if route.is_slow else pool).make_handler(route)
        for method in route.methods:
            add_route(method, route.path, handler)
    description = msgspec.json.encode(build_openapi_description(routes))
    add_route("GET", "/v1/openapi.json", _make_static_handler(description, "application/json"))
    for file in (files("warmstart.worker.api") / "console").iterdir():
        if content_type := _CONTENT_TYPES.get(file.name.rpartition(".")[2]):
            path = "/" if content_type == "text/html" else f"/console/{file.name}"
            add_route("GET", path, _make_static_handler(file.read_bytes(), content_type))


class _RequestPool:
    """Runs request handlers on a thread pool, so that the event loop does only I/O."""

    def __init__(self, context: ApiContext) -> None:
        self._context = context
        self._pending_count = 0
        self._executor = ThreadPoolExecutor(THREAD_COUNT, "api")

    def make_handler(self, route: Route) -> Handler:
        query_type, _ = route.get_types()

        def compute_body(raw_query: bytes | str) -> bytes:
            query = _parse_query(raw_query, query_type)
            try:
                return msgspec.json.encode(route.handler(self._context.get_snapshot(), query))
            except BadEvent as error:
                raise HttpError(400, f"The event cannot be used: {error}.") from None
            except Unavailable as error:
                raise HttpError(503, str(error)) from None

        async def handle_request(request: web.Request) -> web.Response:
            raw_query = await _read_json_body(request) if request.method == "POST" else request.rel_url.raw_query_string
            if self._pending_count >= MAX_PENDING_REQUESTS:
                raise HttpError(503, "The worker has too many pending requests.")
            self._pending_count += 1
            try:
                body = await asyncio.get_running_loop().run_in_executor(self._executor, compute_body, raw_query)
            finally:
                self._pending_count -= 1
            return web.Response(body=body, content_type="application/json")

        return handle_request

    async def close(self, _: web.Application) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)


def _make_async_handler(route: Route) -> Handler:
    """Return an aiohttp handler that awaits the coroutine `route.handler` on the event loop."""
    query_type, _ = route.get_types()

    async def handle_request(request: web.Request) -> web.Response:
        result = await route.handler(_parse_query(request.rel_url.raw_query_string, query_type))
        return web.Response(body=msgspec.json.encode(result), content_type="application/json")

    return handle_request


async def _read_json_body(request: web.Request) -> bytes:
    if request.content_type != "application/json":  # browsers require a CORS preflight for this type
        raise HttpError(415, "Send the body as application/json.")
    try:
        return await request.clone(client_max_size=MAX_BODY_BYTES).read()
    except web.HTTPRequestEntityTooLarge:
        raise HttpError(413, f"The body is larger than {MAX_BODY_BYTES} bytes.") from None
    except web.RequestPayloadError:
        raise HttpError(400, "The body is not encoded as its headers say.") from None


def _parse_query(raw_query: bytes | str, query_type: Any) -> Any:
    """Decode `raw_query` as `query_type`. Bytes are a JSON body; a str is a query string, where lists repeat a key."""
    try:
        if isinstance(raw_query, bytes):
            return msgspec.json.decode(raw_query, type=query_type)
        list_fields = {field.name for field in msgspec.structs.fields(query_type) if field.default == ()}
        values = parse_qs(raw_query, keep_blank_values=True, errors="strict")
        fields = {
            name: field_values if name in list_fields or len(field_values) > 1 else field_values[0]
            for name, field_values in values.items()
        }
        return msgspec.convert(fields, query_type, strict=False)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise HttpError(400, f"{str(error)[:200]}. /v1/openapi.json describes the parameters.") from None


def _make_static_handler(body: bytes, content_type: str) -> Handler:
    async def handle_request(_: web.Request) -> web.Response:
        return web.Response(body=body, content_type=content_type, charset="utf-8")

    return handle_request


def _with_access_check(handler: Handler, context: ApiContext) -> Handler:
    """Wrap `handler` to check access, convert `HttpError` to a JSON response and add the common headers."""

    async def handle_request(request: web.Request) -> web.Response:
        try:
            check_access(request, context.settings)
            response = await handler(request)
        except HttpError as error:
            response = make_error_response(error.status, str(error))
        response.headers.update(_COMMON_HEADERS | _HEADERS_BY_STATUS.get(response.status, {}))
        return response

    return handle_request
