"""The `Route` type, and the OpenAPI description generated from a list of routes."""

import inspect
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple, get_type_hints

import msgspec

from warmstart.worker.api.schema import MAX_BODY_BYTES, Problem

_ERROR_DESCRIPTIONS = {
    "400": "The request is malformed, or exceeds a limit",
    "401": "The token is missing or wrong",
    "403": "This caller may not access the API",
    "404": "There is no such user, item, domain or list",
    "413": f"The body is larger than {MAX_BODY_BYTES} bytes",
    "414": "The URL is longer than 8 KB",
    "415": "The body is not application/json",
    "503": "The worker is starting or busy, or cannot reach Redis or Kafka; try again",
}


class Route(NamedTuple):
    """An API route. The annotations of `handler(snapshot, query)` give its request and response types.

    The handler's docstring is the OpenAPI summary. A coroutine handler takes only `query` and runs on the
    event loop. Routes with `is_slow` run in a separate thread pool.
    """

    path: str
    methods: tuple[str, ...]
    handler: Callable[..., Any]
    is_slow: bool = False
    name: str | None = None  # in the operationId; by default the last path segment

    def get_operation_id(self, method: str) -> str:
        """Return the OpenAPI operationId, such as "get_dead_letters". Generated clients depend on it."""
        name = self.name or self.path.rpartition("/")[2].replace("-", "_")
        return f"{method.lower()}_{name}"

    def get_types(self) -> tuple[Any, Any]:
        """Return the query type and the response type of `handler`."""
        hints = get_type_hints(self.handler)
        return hints["query"], hints["return"]


def build_openapi_description(routes: Sequence[Route]) -> dict[str, Any]:
    """Return the OpenAPI 3.1 document for `routes`."""
    types = list(dict.fromkeys([Problem, *(struct_type for route in routes for struct_type in route.get_types())]))
    references, schemas = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    content = {
        struct_type: {"application/json": {"schema": reference}}
        for struct_type, reference in zip(types, references, strict=True)
    }

    def describe_operation(route: Route, method: str) -> dict[str, Any]:
        query_type, response_type = route.get_types()
        operation: dict[str, Any] = {
            "operationId": route.get_operation_id(method),
            "summary": inspect.getdoc(route.handler),
            "responses": {"200": {"description": "The response", "content": content[response_type]}}
            | {
                status: {"description": cause, "content": content[Problem]}
                for status, cause in _ERROR_DESCRIPTIONS.items()
            },
        }
        if method == "POST":
            return operation | {"requestBody": {"required": True, "content": content[query_type]}}
        query_schema = schemas[query_type.__name__]
        parameters = [
            {"name": name, "in": "query", "required": name in query_schema["required"], "schema": schema}
            | {"description": schema["description"]}
            for name, schema in query_schema["properties"].items()
        ]
        return operation | {"parameters": parameters}

    return {
        "openapi": "3.1.0",
        "info": {"title": "Warmstart read API", "version": version("warmstart")},
        "paths": {
            route.path: {http_method.lower(): describe_operation(route, http_method) for http_method in route.methods}
            for route in routes
        },
        "components": {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{"token": []}, {}],
    }
