"""A client that stalls keeps no slot that others need, and holds no probe."""

import io
import select
import socket
from types import MethodType, SimpleNamespace
from wsgiref.util import setup_testing_defaults

import anyio
import pytest

from guardrail import Breaker, Guard, Guardrail, WSGIGuardrail
from guardrail.testing import ManualClock
from tests.support.asgi_client import END, START, Connection, chunk, until


class Site:
    """It reads the whole upload, and answers with the status that the path names."""

    def __init__(self, **options):
        self.clock, self.completed = ManualClock(), 0
        self.guard = Guard(clock=self.clock, adaptive=False, **options)
        self.app = Guardrail(self._app, guard=self.guard)

    async def _app(self, scope, receive, send):
        while (message := await receive()).get("more_body"):
            pass
        if message["type"] == "http.request":
            self.completed += 1
            await send(START | {"status": scope.get("status", 200)})
            await send(END)

    async def upload(self, tasks, **scope):
        connection = Connection(self.app, method="POST", uploading=True, **scope).start(tasks)
        await anyio.wait_all_tasks_blocked()
        return connection

    async def status(self, **scope):
        return (await Connection(self.app, method="POST", **scope).run()).status


def test_a_stalled_upload_loses_its_slot_after_ten_seconds_and_never_goes_on(run):
    async def scenario(tasks):
        site = Site(max_concurrency=1)
        stalled = await site.upload(tasks)
        site.clock.advance(9.5)
        assert await site.status() == 503
        site.clock.advance(0.5)
        assert await site.status() == 200
        stalled.upload(b"at last", more=False)
        await stalled.result()
        outcomes = site.guard.snapshot().routes["(other)"].outcomes
        assert (site.completed, outcomes["abandoned"], outcomes["failure"]) == (1, 1, 0)

    run(scenario)


@pytest.mark.parametrize(("size", "others_get"), [(10, 200), (2000, 503)])
def test_a_trickle_is_a_stall_but_a_slow_upload_is_not(run, size, others_get):
    async def scenario(tasks):
        site = Site(max_concurrency=1)
        upload = await site.upload(tasks)
        for _ in range(30):
            site.clock.advance(1)
            upload.upload(bytes(size)) if not upload.done else None
            await anyio.wait_all_tasks_blocked()
        assert await site.status() == others_get

    run(scenario)


@pytest.mark.parametrize(
    "options", [{"max_concurrency": 3}, {"max_concurrency": 1, "stall_timeout": False}]
)
def test_it_is_left_alone_while_nobody_needs_its_slot_or_if_that_is_turned_off(run, options):
    async def scenario(tasks):
        site = Site(**options)
        stalled = await site.upload(tasks)
        site.clock.advance(600)
        await site.status()
        stalled.upload(b"at last", more=False)
        assert (await stalled.result()).status == 200

    run(scenario)


@pytest.mark.parametrize(("is_read", "others_get"), [(False, 200), (True, 503)])
def test_an_unread_download_is_a_stall_but_an_idle_stream_is_not(run, is_read, others_get):
    async def app(scope, receive, send):
        await send(START)
        if scope["path"] == "/stream":
            await send(chunk(b"an event"))
            await receive()
            await receive()  # it listens for a disconnect
        await send(END)

    async def never_read(message):
        await anyio.sleep_forever()

    async def scenario(tasks):
        clock = ManualClock()
        guarded = Guardrail(app, max_concurrency=1, clock=clock)
        stream = Connection(guarded, "/stream")
        stream._send = stream._send if is_read else never_read
        stream.start(tasks)
        await anyio.wait_all_tasks_blocked()
        clock.advance(11)
        assert (await Connection(guarded).run()).status == others_get

    run(scenario)


def test_an_unread_wsgi_response_loses_its_slot_and_is_not_taken_for_complete():
    def app(environ, start_response):
        start_response("200 OK", [])
        return iter([b"a", b"b"])

    def call():
        environ, statuses = {"wsgi.input": io.BytesIO()}, []
        setup_testing_defaults(environ)
        body = iter(guarded(environ, lambda status, headers: statuses.append(status[:3])))
        next(body)
        return body, statuses[0]

    guarded = WSGIGuardrail(app, max_concurrency=1, clock=(clock := ManualClock()))
    unread, _ = call()
    assert call()[1] == "503"
    clock.advance(11)
    assert call()[1] == "200"
    with pytest.raises(ConnectionAbortedError):
        next(unread)


@pytest.mark.parametrize(("version", "is_left_open"), [("1.1", False), ("2", True)])
def test_a_connection_is_closed_only_if_it_carries_no_other_request(run, version, is_left_open):
    async def scenario(tasks):
        site = Site(max_concurrency=1)
        stalled = Connection(site.app, method="POST", uploading=True, http_version=version)
        # This is where uvicorn has its socket.
        cycle = SimpleNamespace(transport=SimpleNamespace(is_closing=bool))
        cycle.transport.get_extra_info = {"socket": server}.get
        stalled.app = lambda scope, receive, send: site.app(
            scope, MethodType(lambda self: receive(), cycle), send
        )
        stalled.start(tasks)
        await anyio.wait_all_tasks_blocked()
        site.clock.advance(11)
        assert await site.status() == 200
        if is_left_open:
            await until(lambda: stalled.status == 408)

    server, client = socket.socketpair()
    with server, client:
        run(scenario)
        assert (select.select([client], [], [], 0)[0] == []) is is_left_open


def test_stalled_uploads_hold_no_probe(run):
    async def scenario(tasks):
        site = Site(breaker=Breaker(error_count=1))
        assert await site.status(status=500) == 500
        site.clock.advance(10)
        for _ in range(3):
            for _ in range(4):
                await site.upload(tasks)
                site.clock.advance(0.25)
            assert await site.status() == 200
        assert site.guard.snapshot().routes["(other)"].breaker.state == "closed"

    run(scenario)


def test_uploads_that_arrive_promptly_are_probes_like_any_other(run):
    async def scenario(tasks):
        site = Site(breaker=Breaker(error_count=1))
        await site.status(status=500)
        site.clock.advance(10)
        uploads = [await site.upload(tasks) for _ in range(10)]
        assert [each.status for each in uploads] == [None] * 3 + [503] * 7
        site.clock.advance(5)  # their places are free now, and nobody takes them
        for each in uploads[:3]:
            each.upload(b"", more=False)
        await until(lambda: all(each.done for each in uploads))
        assert site.guard.snapshot().routes["(other)"].breaker.state == "closed"

    run(scenario)
