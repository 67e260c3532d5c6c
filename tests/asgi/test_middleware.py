"""What only ASGI has: cancellation, disconnects, uploads as messages and `response_timeout`."""

import asyncio
import contextvars
import socket
import threading
from collections import defaultdict
from contextvars import ContextVar

import anyio
import pytest

from guardrail import Breaker, Guardrail, RateLimit, Rule, mark_failure
from guardrail._adapter.exchange import current
from guardrail.testing import ManualClock
from tests.support.asgi_client import END, START, Connection, chunk, until

pytestmark = pytest.mark.anyio
QUEUE = {"max_concurrency": 1, "max_queueing_time": 60}
SLOW = Breaker(slow_call_duration=1, min_calls=1)


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture
def clock():
    return ManualClock()


class Echo:
    """Sends the body back. A path that starts with /hold first waits to be released."""

    def __init__(self):
        self.entered, self.release = [], defaultdict(anyio.Event)

    async def __call__(self, scope, receive, send):
        self.entered.append(path := scope["path"])
        if path.startswith("/hold"):
            await self.release[path].wait()
        messages = [await receive()]
        while messages[-1].get("more_body"):
            messages.append(await receive())
        if messages[-1]["type"] == "http.disconnect":
            raise ConnectionError("the client left")
        await send(START)
        await send({**END, "body": b"".join(each["body"] for each in messages)})


def route(app):
    return app.guard.snapshot().routes["(other)"]


async def arrive(app, tasks, *arguments, **details):
    def present():
        snapshot = app.guard.snapshot()
        return snapshot.in_flight + snapshot.queued

    before, connection = present(), Connection(app, *arguments, **details).start(tasks)
    await until(lambda: connection.done or present() > before)
    return connection


@pytest.mark.parametrize("options", [{}, {"response_timeout": 60}])
async def test_an_admitted_request_is_untouched(options):
    variable, error, seen = ContextVar("variable"), KeyError(), []
    messages = [{"type": "http.response.early_hint"}, START, chunk(b"a"), END]

    async def inner(scope, receive, send):
        seen.extend([scope, variable.get()])
        variable.set("inside")
        for message in messages:
            await send(message)
        raise error

    variable.set("outside")
    connection = Connection(app := Guardrail(inner, max_concurrency=1, **options))
    before = dict(connection.scope)
    await connection.run()
    assert seen[0] is connection.scope and connection.scope == before
    assert (seen[1], variable.get()) == ("outside", "inside")
    assert all(ours is theirs for ours, theirs in zip(messages, connection.sent, strict=True))
    assert connection.error is error
    assert route(app).outcomes["success"] == 1


@pytest.mark.parametrize("turns", range(5))
async def test_a_slot_granted_to_a_cancelled_waiter_goes_to_the_next(turns):
    app = Guardrail(echo := Echo(), **QUEUE)
    async with anyio.create_task_group() as tasks:
        _, second, third = [await arrive(app, tasks, p) for p in ("/hold", "/hold2", "/third")]
        echo.release["/hold"].set()
        for _ in range(turns):
            await anyio.lowlevel.checkpoint()
        second.cancel_scope.cancel()
    assert third.status == 200
    assert app.guard.snapshot().caps["*"].in_flight == 0


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("turns", range(5))
async def test_the_same_with_asyncios_own_cancellation(turns):
    app = Guardrail(echo := Echo(), **QUEUE)
    async with anyio.create_task_group() as tasks:
        await arrive(app, tasks, "/hold")
        second = asyncio.create_task(Connection(app, "/hold2").run())
        await until(lambda: app.guard.snapshot().queued)
        third = await arrive(app, tasks)
        echo.release["/hold"].set()
        for _ in range(turns):
            await asyncio.sleep(0)
        second.cancel()
        await asyncio.wait([second])
    assert (second.cancelled(), third.status) == (True, 200)
    assert app.guard.snapshot().caps["*"].in_flight == 0


async def test_a_waiter_whose_client_leaves_never_runs(clock):
    app = Guardrail(echo := Echo(), clock=clock, **QUEUE)
    async with anyio.create_task_group() as tasks:
        await arrive(app, tasks, "/hold")
        waiter = await arrive(app, tasks, "/waiter")
        clock.advance(3)
        waiter.leave()
        await waiter.result()
        echo.release["/hold"].set()
    assert (echo.entered, waiter.sent) == (["/hold"], [])
    assert (route(app).outcomes["abandoned"], route(app).queueing_time.sum) == (1, 3)


@pytest.mark.parametrize(("size", "count"), [(10, 3), (1, 500), (40_000, 20)])
async def test_a_queued_post_gets_its_whole_body_and_little_is_buffered(size, count):
    app = Guardrail(echo := Echo(), **QUEUE)
    pieces = [bytes([n % 256]) * size for n in range(count)]
    async with anyio.create_task_group() as tasks:
        await arrive(app, tasks, "/hold")
        post = await arrive(app, tasks, "/", "POST", uploading=True)
        for piece in pieces:
            post.upload(piece)
        await anyio.wait_all_tasks_blocked()
        read_ahead = count - post.unread
        echo.release["/hold"].set()
        await until(lambda: len(echo.entered) == 2)
        post.upload(b"the end", more=False)
    assert post.sent[1]["body"] == b"".join(pieces) + b"the end"
    assert read_ahead <= 64 and read_ahead * size < 131_072


async def test_a_cancelled_probe_gives_its_place_back(clock):
    rule = Rule(breaker=Breaker(error_count=1, probes=1))
    app = Guardrail(Echo(), clock=clock, rules={"/{any:path}": rule})
    async with anyio.create_task_group() as tasks:
        failing = await arrive(app, tasks, uploading=True)
        mark_failure(failing.scope)
        failing.upload(b"", more=False)
        await failing.result()
        clock.advance(10)
        probe = await arrive(app, tasks, "/hold")
        assert (await Connection(app).run()).status == 503
        probe.cancel_scope.cancel()
    assert (await Connection(app).run()).status == 200


async def test_a_client_that_leaves_in_mid_upload_is_no_failure():
    app = Guardrail(Echo(), breaker=Breaker(error_count=1))
    connection = Connection(app, uploading=True)
    connection.leave()
    assert isinstance((await connection.run()).error, ConnectionError)
    assert (route(app).outcomes["abandoned"], route(app).breaker.calls) == (1, 0)


async def test_an_app_that_never_answers_has_failed():
    async def silent(scope, receive, send):
        pass

    await Connection(app := Guardrail(silent)).run()
    assert route(app).outcomes["failure"] == 1


@pytest.mark.parametrize(("release", "others"), [("end", 503), ("response", 200)])
async def test_a_stream_is_unbuffered_and_keeps_its_slot_unless_released(release, others, clock):
    go_on = anyio.Event()

    async def stream(scope, receive, send):
        await send(START)
        await send(chunk(b"first"))
        await go_on.wait()
        await send(END)

    app = Guardrail(stream, max_concurrency=1, release=release, breaker=SLOW, clock=clock)
    async with anyio.create_task_group() as tasks:
        first = await arrive(app, tasks)
        await until(lambda: first.sent == [START, chunk(b"first")])
        clock.advance(600)
        rest = [await arrive(app, tasks) for _ in range(4)]
        go_on.set()
    assert [each.status for each in rest] == [others] * 4
    assert (route(app).slow_calls, app.guard.snapshot().caps["*"].in_flight) == (0, 0)


async def test_an_error_in_mid_stream_is_one_failure_and_gets_no_fallback():
    async def stream(scope, receive, send):
        await send(START)
        await send(chunk(b"first"))
        raise KeyError

    app = Guardrail(stream, max_concurrency=1, breaker=Breaker())
    for _ in range(2):
        assert (await Connection(app).run()).sent == [START, chunk(b"first")]
    assert (route(app).breaker.calls, route(app).breaker.failures) == (2, 2)


@pytest.mark.parametrize("last", [END, {"type": "http.response.pathsend", "path": "/a/file"}])
async def test_background_work_holds_the_slot_and_changes_no_outcome(last, clock):
    async def inner(scope, receive, send):
        await send(START)
        await send(last)
        clock.advance(2)
        meanwhile.append((await Connection(app).run()).status)
        raise KeyError

    meanwhile, app = [], Guardrail(inner, max_concurrency=1, breaker=SLOW, clock=clock)
    await Connection(app).run()
    assert meanwhile == [503]
    assert (route(app).outcomes["success"], route(app).breaker.state) == (1, "closed")


async def test_a_slow_upload_is_neither_slow_nor_timed_out(clock):
    app = Guardrail(Echo(), breaker=SLOW, response_timeout=0.02, clock=clock)
    async with anyio.create_task_group() as tasks:
        post = await arrive(app, tasks, uploading=True)
        await anyio.sleep(0.05)
        clock.advance(60)
        assert route(app).breaker.slow_calls == 0
        post.upload(b"at last", more=False)
    assert (post.status, route(app).latency.sum) == (200, 0)


@pytest.mark.parametrize("kind", ["lifespan", "websocket"])
async def test_other_protocols_pass_a_full_cap(kind):
    async def inner(*arguments):
        seen.append(arguments)
        if arguments[0]["type"] == "http":
            await app(*other)

    seen, other = [], ({"type": kind, "path": "/"}, object(), object())
    await Connection(app := Guardrail(inner, max_concurrency=1)).run()
    untouched = 3 if kind == "lifespan" else 2  # a named limit must know if a socket is accepted
    assert seen[1][:untouched] == other[:untouched]


async def test_refusing_a_client_that_expects_100_closes_its_connection():
    app = Guardrail(Echo())
    app.guard.open("*")
    expecting = await Connection(app, "/", "PUT", headers=[(b"expect", b"100-continue")]).run()
    assert expecting.headers["connection"] == "close"
    assert "connection" not in (await Connection(app, "/", "PUT").run()).headers


async def test_a_timeout_cancels_the_handler_answers_504_and_is_a_failure():
    app = Guardrail(Echo(), response_timeout="10ms", max_concurrency=1)
    late = await Connection(app, "/hold").run()
    assert (late.status, late.headers["guardrail-reason"]) == (504, "response_timeout")
    assert "retry-after" not in late.headers and late.error is None
    assert (route(app).outcomes["failure"], route(app).in_flight) == (1, 0)


@pytest.mark.parametrize(
    "options", [{}, {"mode": "shadow"}, {"rules": {"/": Rule(response_timeout=False)}}]
)
async def test_a_timeout_spares_a_response_that_began_or_is_not_enforced(options):
    async def inner(scope, receive, send):
        if options:
            await anyio.sleep(0.03)
        await send(START)
        await anyio.sleep(0.03)
        await send(END)

    app = Guardrail(inner, response_timeout="10ms", **options)
    assert (await Connection(app).run()).sent == [START, END]


@pytest.mark.parametrize("release", ["end", "response"])
async def test_a_timed_out_thread_keeps_its_slot_until_it_ends(release):
    began, may_end = threading.Event(), threading.Event()

    async def inner(scope, receive, send):
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(lambda: began.set() or may_end.wait(30))
        await send(START)

    app = Guardrail(inner, response_timeout="10ms", max_concurrency=1, release=release)
    async with anyio.create_task_group() as tasks:
        late = await arrive(app, tasks)
        await until(lambda: began.is_set() and late.status)
        late.leave()
        second = await arrive(app, tasks)
        may_end.set()
    assert (late.status, len(late.sent), second.status) == (504, 2, 503)
    assert app.guard.snapshot().caps["*"].in_flight == 0


def test_one_guard_serves_one_event_loop_after_another():
    async def hand_over():
        echo.release.clear()
        async with anyio.create_task_group() as tasks:
            _, waiter = await arrive(app, tasks, "/hold"), await arrive(app, tasks)
            echo.release["/hold"].set()
        return waiter.status

    app = Guardrail(echo := Echo(), **QUEUE)
    assert [anyio.run(hand_over, backend=b) for b in ("asyncio", "trio", "asyncio")] == [200] * 3


class Unreadable:
    """A `receive` that raises when it is inspected."""

    def __getattr__(self, name):
        raise RuntimeError(name)


def with_an_unassigned_variable(receive):
    async def outer_receive():
        return received_at, await receive()

    if receive:
        received_at = 0
    return outer_receive


@pytest.mark.parametrize("wrap", [with_an_unassigned_variable, lambda receive: Unreadable()])
def test_a_receive_that_cannot_be_inspected_lifts_no_limit(wrap):
    async def app(scope, receive, send):
        await send(START)
        await send(END)

    async def send(message):
        statuses.extend([message["status"]] if "status" in message else [])

    clock, statuses = ManualClock(), []
    guarded = Guardrail(app, rate_limit=RateLimit("3/minute", per="all"), clock=clock)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        scope = {"type": "http", "method": "GET", "path": "/", "server": listener.getsockname()}
        for _ in range(10):
            clock.advance(1)  # so that each request's wait is read
            anyio.run(guarded, scope, wrap(None), send)
    assert guarded.guard._runtime.server
    assert statuses == [200] * 3 + [429] * 7


def test_a_servers_keep_alive_timer_does_not_keep_the_request():
    timers, afterwards = [], []

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body"})
        afterwards.append(current.get().path)  # as a background task needs

    async def send(message):
        timers.append(contextvars.copy_context())

    anyio.run(Guardrail(app), {"type": "http", "method": "GET", "path": "/a"}, None, send)
    assert (timers[-1].run(current.get), afterwards) == (None, ["/a"])
