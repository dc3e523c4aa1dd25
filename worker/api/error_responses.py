"""Returns every HTTP error as JSON. Request content is never logged, because it may contain a user id."""

import logging
import traceback
from collections.abc import Awaitable, Callable

import msgspec
from aiohttp import web
from aiohttp.http_exceptions import LineTooLong

from warmstart.worker.api.schema import Problem

log = logging.getLogger(__name__)


def make_error_response(status: int, message: str) -> web.Response:
    return web.Response(status=status, body=msgspec.json.encode(Problem(message)), content_type="application/json")


@web.middleware
async def json_error_middleware(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    """Convert the router's 404 and 405 errors to JSON responses."""
    try:
        return await handler(request)
    except web.HTTPNotFound:
        return make_error_response(404, "There is no such path. /v1/openapi.json lists them.")
    except web.HTTPMethodNotAllowed as error:
        response = make_error_response(405, f"This path takes {' or '.join(sorted(error.allowed_methods))}.")
        response.headers["Allow"] = error.headers["Allow"]
        return response


class JsonErrorRequestHandler(web.RequestHandler):
    """Responds in JSON to errors outside any route: unparsable requests and unhandled exceptions."""

    def handle_error(
        self, request: web.BaseRequest, status: int = 500, exc: BaseException | None = None, message: str | None = None
    ) -> web.StreamResponse:
        if status >= 500:
            self.log_exception(exc_info=exc)
            response = make_error_response(status, "The worker failed to answer. Its log says where.")
        elif isinstance(exc, LineTooLong):
            response = make_error_response(414, "The URL, or a header, is longer than 8 KB. Use POST.")
        else:
            response = make_error_response(status, "This is not a valid HTTP request. Percent-encode the parameters.")
        response.force_close()
        return response

    def log_exception(self, *_: object, **details: object) -> None:
        """Log the exception's type and traceback, but not its message, which may quote the request."""
        error = details.get("exc_info")
        if isinstance(error, BaseException) and not isinstance(error, web.RequestPayloadError | ConnectionError):
            log.error(
                "A request failed with %s:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
            )
