"""Access control, on a loopback server whose worker has no model yet: 503 means that a request was authorised."""

import asyncio
import threading
from base64 import b64encode
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient as Client
from aiohttp.test_utils import TestServer as Server

from warmstart.common.errors import Unavailable
from warmstart.schemas.settings import Settings
from warmstart.worker.api import routes


def raise_model_unavailable():
    raise Unavailable("The model is not loaded yet.")


def run_with_server(scenario, get_snapshot=raise_model_unavailable, **settings):
    async def main():
        app = web.Application()
        routes.add_routes(
            app, SimpleNamespace(settings=Settings(**settings), get_snapshot=get_snapshot, publish=None), None
        )
        async with Client(Server(app, host="127.0.0.1")) as client:
            return await scenario(client)

    return asyncio.run(main())


def get_overview_status(headers, **settings):
    async def scenario(client):
        return (await client.get("/v1/overview", headers=headers)).status

    return run_with_server(scenario, **settings)


@pytest.mark.parametrize(("settings", "expected"), [({"http": "0.0.0.0:8080"}, 403), ({"token": "secret"}, 401)])
def test_every_route_rejects_non_loopback_or_missing_token(settings, expected):
    async def scenario(client):
        routes = [(route.method, route.resource.canonical) for route in client.app.router.routes()]
        return {(await client.request(*route, json={})).status for route in routes}

    assert run_with_server(scenario, **settings) == {expected}


@pytest.mark.parametrize(
    ("authorization", "expected"),
    [
        ("Bearer sé:cret", 503),
        ("bearer sé:cret", 503),
        ("Basic " + b64encode("anyone:sé:cret".encode()).decode(), 503),
        ("Bearer sé:cre", 401),
        ("Bearer ", 401),
        ("Basic é", 401),
        ("sé:cret", 401),
    ],
)
def test_valid_token_authorises_any_host_header(authorization, expected):
    headers = {"Authorization": authorization, "Host": "lists.example"}
    assert get_overview_status(headers, http="0.0.0.0:8080", token="sé:cret") == expected


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({}, 503),
        ({"Host": "localhost:8080"}, 503),
        ({"Host": "[::1]:8080"}, 503),
        ({"Host": "[::1]"}, 503),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}, 503),
        ({"Host": "rebound.example:8080"}, 403),
        ({"Host": "127.0.0.1.example"}, 403),
        ({"X-Forwarded-For": "192.0.2.1"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "no-cors"}, 403),
    ],
)
def test_without_token_only_direct_loopback_requests_are_served(headers, expected):
    assert get_overview_status(headers) == expected


def test_publishing_requires_json_content_type_and_demo_mode():
    async def scenario(client):
        event = '{"user_id": "ana", "item_id": "b1"}'
        content_types = ("text/plain", "application/json")
        return [
            (await client.post("/v1/demo/ratings", data=event, headers={"Content-Type": content_type})).status
            for content_type in content_types
        ]

    assert run_with_server(scenario, get_snapshot=lambda: SimpleNamespace(event_types={})) == [415, 403]


def test_openapi_description_matches_registered_routes():
    async def scenario(client):
        paths = (await (await client.get("/v1/openapi.json")).json())["paths"]
        served = {(route.resource.canonical, route.method.lower()) for route in client.app.router.routes()}
        described = {(path, method) for path in paths for method in paths[path]} | {("/v1/openapi.json", "get")}
        assert {route for route in served if route[0].startswith("/v1/")} == described
        operation_ids = {operation["operationId"] for path in paths.values() for operation in path.values()}
        assert {"get_user", "post_rank", "get_dead_letters", "post_publish_rating"} <= operation_ids

    run_with_server(scenario)


def test_slow_requests_do_not_block_event_loop_and_excess_is_rejected(monkeypatch):
    monkeypatch.setattr(routes, "MAX_PENDING_REQUESTS", 4)
    release = threading.Event()

    def block_until_released():
        release.wait(30)
        raise_model_unavailable()

    async def scenario(client):
        requests = [asyncio.ensure_future(client.get("/v1/overview")) for _ in range(5)]
        (rejected,), pending = await asyncio.wait(requests, return_when=asyncio.FIRST_COMPLETED)
        assert "too many" in (await rejected.result().json())["error"]
        assert (await client.get("/")).status == 200
        assert not any(request.done() for request in pending)
        release.set()
        for response in await asyncio.gather(*pending):
            assert (await response.json())["error"] == "The model is not loaded yet."

    run_with_server(scenario, get_snapshot=block_until_released)
