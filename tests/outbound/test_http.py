"""The three HTTP clients, against a real server."""

import asyncio
import copy
import gc
import gzip
import io
import ssl
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from email.utils import formatdate
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socket import socket

import httpx
import pytest
import requests
import urllib3
from anyio.from_thread import start_blocking_portal

from guardrail import ConfigError, Dependency, Refused, Retry
from guardrail.outbound.httpx import AsyncGuardedTransport, GuardedTransport
from guardrail.outbound.requests import GuardedAdapter
from guardrail.testing import ManualClock
from tests.outbound.support import answer, attempt, outcomes, touchy
from tests.support.waiting import eventually

AT_ONCE = Retry(attempts=3, backoff=0)


class Handler(BaseHTTPRequestHandler):
    """The path is a status, or /gzip, /hang, /hang-up, /two-lengths or /broken[-chunks]."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.seen.append((self.command, time.monotonic()))
        self.close_connection, self.path = True, self.path.partition("?")[0]
        if self.headers["Transfer-Encoding"]:
            while self.rfile.readline() not in (b"0\r\n", b""):
                pass
            self.rfile.readline()
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        if self.path == "/hang-up":
            return
        if self.path == "/hang":
            self.server.may_answer.wait()
        self.send_response(int(self.path[1:]) if self.path[1:].isdigit() else 200)
        self.send_header("Connection", "close")
        if retry_after := self.headers["Say-Retry-After"]:
            self.send_header("Retry-After", retry_after)
        body = b"1\r\na\r\n"
        if self.path == "/gzip":
            body = gzip.compress(body)
            self.send_header("Content-Encoding", "gzip")
            self.send_header("Set-Cookie", "a=b")
        if self.path == "/two-lengths":
            self.send_header("Content-Length", "1")
        if self.path == "/broken-chunks":
            self.send_header("Transfer-Encoding", "chunked")
        else:
            self.send_header("Content-Length", "99" if self.path == "/broken" else len(body))
        with suppress(OSError):
            self.end_headers()
            self.wfile.write(body)

    do_POST = do_PUT = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.may_answer = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        yield server
        server.may_answer.set()
        server.shutdown()


class Client:
    def __init__(self, kind, stack, url, dependency):
        self.kind, self._url, self._portal = kind, url, None
        if kind == "requests":
            self._client = stack.enter_context(requests.Session())
            self._client.trust_env = False
            self._client.mount("http://", GuardedAdapter(dependency))
        elif kind == "httpx":
            transport = GuardedTransport(dependency, httpx.HTTPTransport(verify=False))
            self._client = stack.enter_context(httpx.Client(transport=transport, timeout=60))
        else:
            self._portal = stack.enter_context(start_blocking_portal(kind))
            transport = AsyncGuardedTransport(dependency, httpx.AsyncHTTPTransport(verify=False))
            self._client = httpx.AsyncClient(transport=transport, timeout=60)
            stack.callback(self._portal.call, self._client.aclose)

    def send(self, path, method="GET", body=None, retry_after="", stream=False, headers=None):
        url, client = path if "//" in path else self._url + path, self._client
        headers = {"Say-Retry-After": retry_after, **(headers or {})}
        if self.kind == "requests":
            return client.request(method, url, data=body, headers=headers, stream=stream)
        if self._portal and not isinstance(body, bytes | None):
            body = _async_chunks(body)
        request = client.build_request(method, url, content=body, headers=headers)
        if self._portal:
            return self._portal.call(lambda: client.send(request, stream=stream))
        return client.send(request, stream=stream)

    def read(self, response):
        if self.kind == "requests":
            return response.content
        return self._portal.call(response.aread) if self._portal else response.read()

    def close(self, response):
        return self._portal.call(response.aclose) if self._portal else response.close()


async def _async_chunks(chunks):
    for chunk in chunks:
        yield chunk


@pytest.fixture(params=["httpx", "asyncio", "trio", "requests"])
def client_of(request, server):
    with ExitStack() as stack:
        yield lambda dependency: Client(request.param, stack, server.url, dependency)


@contextmanager
def dead_end():
    with socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}/"


def test_server_errors_are_failures_and_client_errors_are_not(client_of, server):
    api, _ = touchy()
    client = client_of(api)
    assert [client.send(f"/{s}").status_code for s in (200, 404, 429, 502)] == [200, 404, 429, 502]
    assert outcomes(api) == {"success": 3, "failure": 1}
    assert isinstance(attempt(client.send, "/200"), Refused)
    assert len(server.seen) == 4


def test_a_connection_error_is_a_failure_and_is_retried(client_of):
    api = Dependency("api", retry=AT_ONCE)
    with dead_end() as url, pytest.raises((httpx.ConnectError, requests.ConnectionError)):
        client_of(api).send(url)
    assert outcomes(api) == {"failure": 3}


def test_only_idempotent_requests_whose_body_can_be_replayed_are_retried(client_of, server):
    client = client_of(Dependency("api", retry=AT_ONCE, max_concurrency=1))
    assert client.send("/500", "PUT", b"whole").content == b"1\r\na\r\n"
    client.send("/503", "POST", b"whole")
    assert Counter(method for method, _ in server.seen) == {"PUT": 3, "POST": 1}
    client.send("/500", "PUT", iter([b"a stream"]))
    client.send("/404")
    assert len(server.seen) == 6


def test_a_retry_waits_for_retry_after(client_of, server):
    api = Dependency("api", retry=Retry(attempts=2, backoff=0))
    assert client_of(api).send("/429", retry_after="0.1").status_code == 429
    (_, first), (_, second) = server.seen
    assert second - first >= 0.1
    assert outcomes(api) == {"success": 2}


def test_a_long_retry_after_ends_the_retries_and_nonsense_does_not(client_of, server):
    client = client_of(Dependency("api", retry=Retry(attempts=2, backoff=0), max_retry_after=False))
    for long in ("3600", "9" * 400, formatdate(time.time() + 3600, usegmt=True)):
        assert client.send("/503", retry_after=long).status_code == 503
    assert len(server.seen) == 3
    for nonsense in ("soon", "-5", "nan", formatdate(0, usegmt=True)):
        client.send("/503", retry_after=nonsense)
    assert len(server.seen) == 3 + 8


def test_a_streamed_body_holds_its_slot_until_it_is_read_closed_or_dropped(client_of):
    api = Dependency("api", max_concurrency=1)
    client = client_of(api)
    for let_go in (client.read, client.close):
        response = client.send("/200", stream=True)
        assert attempt(client.send, "/200").reason == "concurrency"
        let_go(response)
        assert api.snapshot().in_flight == 0
    client.send("/200", stream=True)
    eventually(lambda: gc.collect() >= 0 and not api.snapshot().in_flight)
    assert outcomes(api) == {"success": 3}


@pytest.mark.parametrize("path", ["/broken", "/broken-chunks"])
def test_a_body_that_breaks_off_is_a_failure(client_of, path):
    api = Dependency("api")
    with pytest.raises((httpx.RemoteProtocolError, requests.exceptions.ChunkedEncodingError)):
        client_of(api).send(path)
    assert (outcomes(api), api.snapshot().breaker.failures) == ({"failure": 1}, 1)


@pytest.mark.parametrize("path", ["/broken", "/broken-chunks"])
@pytest.mark.parametrize("method", ["read", "read1", "readinto", "readline"])
def test_a_raw_body_that_breaks_off_is_a_failure(server, path, method):
    api = Dependency("api")
    with ExitStack() as stack, pytest.raises(urllib3.exceptions.ProtocolError):
        raw = Client("requests", stack, server.url, api).send(path, stream=True).raw
        while getattr(raw, method)(bytearray(4) if method == "readinto" else 4):
            pass
    assert (outcomes(api), api.snapshot().in_flight) == ({"failure": 1}, 0)


def test_chunks_that_break_off_are_a_failure(server):
    api = Dependency("api")
    with ExitStack() as stack, pytest.raises(urllib3.exceptions.ProtocolError):
        response = Client("requests", stack, server.url, api).send("/broken-chunks", stream=True)
        list(response.raw.read_chunked())
    assert (outcomes(api), api.snapshot().in_flight) == ({"failure": 1}, 0)


def test_conflicting_lengths_are_a_failure(client_of):
    api = Dependency("api")
    with pytest.raises((httpx.RemoteProtocolError, requests.exceptions.InvalidHeader)):
        client_of(api).send("/two-lengths")
    assert outcomes(api) == {"failure": 1}


@pytest.mark.anyio
@pytest.mark.parametrize("in_the_body", [False, True])
async def test_a_tls_error_on_a_read_is_a_failure(in_the_body):
    class Garbled(httpx.AsyncByteStream):
        async def __aiter__(self):
            yield answer(ssl.SSLError("bad record mac"))

    def respond(request):
        return answer(httpx.Response(200, stream=Garbled()) if in_the_body else ssl.SSLError())

    api = Dependency("api")
    transport = AsyncGuardedTransport(api, httpx.MockTransport(respond))
    with pytest.raises(ssl.SSLError):
        await httpx.AsyncClient(transport=transport).get("https://127.0.0.1/")
    assert outcomes(api) == {"failure": 1}


def test_a_raw_body_is_still_urllib3s_and_takes_attributes(server):
    api = Dependency("api", max_concurrency=1)
    with requests.Session() as session:
        session.trust_env = False
        session.mount("http://", GuardedAdapter(api))
        raw = session.get(f"{server.url}/gzip", stream=True).raw
        assert isinstance(raw, urllib3.HTTPResponse) and session.cookies["a"] == "b"
        raw.decode_content, raw.auto_close = True, False
        assert list(io.TextIOWrapper(raw)) == ["1\n", "a\n"]

        raw = session.get(f"{server.url}/gzip", stream=True).raw
        raw.read = partial(raw.read, decode_content=True)
        assert raw.read() == b"1\r\na\r\n"
    assert outcomes(api) == {"success": 2}


def test_the_timeout_raises_the_clients_own_exception(client_of, server):
    api = Dependency("api", timeout="50ms", isolation="thread")
    with pytest.raises((httpx.TimeoutException, requests.Timeout)):
        client_of(api).send("/hang")
    server.may_answer.set()
    eventually(lambda: outcomes(api) == {"failure": 1})


def test_a_server_that_is_down_sees_at_most_a_fifth_more_requests(server):
    with ExitStack() as stack:
        api = Dependency("api", retry=AT_ONCE, breaker=False)
        client = Client("httpx", stack, server.url, api)
        assert {client.send("/503").status_code for _ in range(100)} == {503}
    assert 110 <= len(server.seen) <= 120


def test_a_mocked_response_and_a_bad_url_leave_no_trace():
    api = Dependency("api")
    mock = httpx.MockTransport(lambda request: httpx.Response(200, text="mocked"))
    response = httpx.Client(transport=GuardedTransport(api, mock)).get("http://127.0.0.1/")
    with pytest.raises(httpx.UnsupportedProtocol):
        httpx.Client(transport=GuardedTransport(api)).get("/no/host")
    assert (response.text, outcomes(api)) == ("mocked", {"success": 1, "ignored": 1})


@pytest.mark.parametrize("blocking", [GuardedTransport, GuardedAdapter])
def test_a_timeout_that_a_blocking_client_cannot_keep_is_an_error(blocking):
    with pytest.raises(ConfigError, match='isolation="thread"'):
        blocking(Dependency("api", timeout=1))


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize(("asked", "kept"), [("20", 20), ("3600", 60)])
def test_no_call_goes_out_during_retry_after_up_to_a_bound(client_of, server, status, asked, kept):
    client = client_of(Dependency("api", clock=(clock := ManualClock())))
    assert client.send(f"/{status}", retry_after=asked).status_code == status
    clock.advance(kept - 1)
    refused = attempt(client.send, "/200")
    assert (refused.reason, refused.retry_after, len(server.seen)) == ("rate_limit", 1, 1)
    clock.advance(1)
    assert client.send("/200").status_code == 200


def test_retry_after_holds_off_only_that_host_and_credential(client_of, server):
    client = client_of(Dependency("api", clock=ManualClock()))
    ann, bob = {"Authorization": "Bearer ann"}, {"Authorization": "Bearer bob"}
    client.send("/429", retry_after="20", headers=ann)
    assert attempt(client.send, "/200?page=2", headers=ann).reason == "rate_limit"
    assert [client.send("/200", headers=each).status_code for each in (bob, None)] == [200, 200]
    with dead_end() as other_host, pytest.raises((httpx.ConnectError, requests.ConnectionError)):
        client.send(other_host, headers=ann)


def test_a_post_is_retried_if_it_never_connected_and_only_then(client_of, server):
    api = Dependency("api", retry=AT_ONCE)
    with dead_end() as url:
        attempt(client_of(api).send, url, "POST", b"whole")
    assert outcomes(api) == {"failure": 3}
    error = attempt(client_of(api).send, "/hang-up", "POST", b"whole")
    assert isinstance(error, httpx.RemoteProtocolError | requests.ConnectionError)
    assert len(server.seen) == 1


@pytest.mark.parametrize("name", ["httpx", "httpx2"])
def test_a_full_pool_of_the_callers_own_is_no_failure(server, name):
    library = pytest.importorskip(name)  # the oldest anyio is too old for httpx2
    api, _ = touchy()
    inner = library.HTTPTransport(verify=False, limits=library.Limits(max_connections=1))
    timeout = library.Timeout(60, pool=0.01)
    with library.Client(transport=GuardedTransport(api, inner), timeout=timeout) as client:
        with client.stream("GET", f"{server.url}/200"), pytest.raises(library.PoolTimeout):
            client.get(f"{server.url}/200")
        assert isinstance(
            attempt(api.protect(answer), library.PoolTimeout("")), library.PoolTimeout
        )
    assert outcomes(api) == {"success": 1, "ignored": 2}


def test_the_transports_work_in_httpx2(server):
    httpx2 = pytest.importorskip("httpx2")

    async def get(url):
        async with httpx2.AsyncClient(transport=AsyncGuardedTransport(api)) as client:
            return await client.get(url)

    api = Dependency("api", retry=AT_ONCE, max_concurrency=1)
    with httpx2.Client(transport=GuardedTransport(api)) as client, dead_end() as url:
        assert (
            client.get(f"{server.url}/200").content == asyncio.run(get(f"{server.url}/200")).content
        )
        with pytest.raises(httpx2.ConnectError):
            client.post(url)
    assert outcomes(api) == {"success": 2, "failure": 3}


def test_a_copy_of_a_session_calls_the_same_dependency(server):
    api = Dependency("api")
    with requests.Session() as session:
        session.trust_env = False
        session.mount("http://", adapter := GuardedAdapter(api))
        shallow = copy.copy(session)
        shallow.mount("http://", copy.copy(adapter))
        for each in shallow, copy.deepcopy(session):
            assert each.get(f"{server.url}/200").status_code == 200
    assert outcomes(api) == {"success": 2}
