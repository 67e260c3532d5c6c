"""A guarded httpx client goes through the proxy that a bare one would, and stays guarded."""

import asyncio
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from guardrail import Refused
from guardrail.outbound.httpx import AsyncGuardedTransport, GuardedTransport
from tests.outbound.support import outcomes, touchy, trip


class Handler(BaseHTTPRequestHandler):
    """Answers by itself. A request that is meant for a proxy has the whole URL as its path."""

    def do_GET(self):
        self.send_response(200)
        self.send_header("Route", f"{self.server.name} {self.path}")
        self.end_headers()

    def log_message(self, *args):
        pass


@contextmanager
def serving(name):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.name = name
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture(scope="module")
def origin():
    with serving("origin") as url:
        yield url


@pytest.fixture(scope="module")
def proxy():
    with serving("proxy") as url:
        yield url


@pytest.fixture(params=["httpx", "httpx2"])
def library(request):
    return pytest.importorskip(request.param)


@pytest.fixture(params=["blocking", "async"])
def route(request, library, origin):
    """Returns who answers a new guarded client's request."""

    def get(api, inner=None, **options):
        with library.Client(transport=GuardedTransport(api, inner), **options) as client:
            return client.get(origin).headers["Route"]

    async def get_async(api, inner=None, **options):
        transport = AsyncGuardedTransport(api, inner)
        async with library.AsyncClient(transport=transport, **options) as client:
            return (await client.get(origin)).headers["Route"]

    return get if request.param == "blocking" else lambda *a, **k: asyncio.run(get_async(*a, **k))


@pytest.fixture
def mock(library):
    return library.MockTransport(lambda request: library.Response(200, headers={"Route": "mock"}))


def test_the_environments_proxy_is_used_as_by_a_bare_client(route, origin, proxy, monkeypatch):
    api, _ = touchy()
    monkeypatch.setenv("HTTP_PROXY", proxy)
    assert (route(api), route(api, trust_env=False)) == (f"proxy {origin}", "origin /")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert route(api) == "origin /"
    assert outcomes(api) == {"success": 3}


def test_a_client_with_a_proxy_is_still_guarded(route, origin, proxy, mock):
    api, _ = touchy()
    assert route(api, mock, proxy=proxy) == f"proxy {origin}"
    trip(api)
    with pytest.raises(Refused):
        route(api, proxy=proxy)


def test_the_users_own_transports_stay_as_they_are(route, proxy, mock, monkeypatch):
    api, _ = touchy()
    monkeypatch.setenv("HTTP_PROXY", proxy)
    assert route(api, mock) == route(api, mock, mounts={"http://": mock}) == "mock"
    assert outcomes(api) == {"success": 1}


def test_the_clients_limits_apply(library, origin):
    transport, timeout = GuardedTransport(touchy()[0]), library.Timeout(60, pool=0.01)
    limits = library.Limits(max_connections=1)
    client = library.Client(transport=transport, limits=limits, timeout=timeout)
    with client, client.stream("GET", origin), pytest.raises(library.PoolTimeout):
        client.get(origin)
