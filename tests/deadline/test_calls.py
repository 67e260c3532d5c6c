"""`use_deadline=True`. The guard's clock stands still, so only a call's own timer runs out."""

import socket
import threading

import anyio
import httpx
import pytest
import requests

from guardrail import (
    Breaker,
    Dependency,
    Fallback,
    Guard,
    Guardrail,
    RateLimit,
    Refused,
    ResponseCache,
    Retry,
    Rule,
    time_left,
)
from guardrail.outbound.httpx import AsyncGuardedTransport, GuardedTransport
from guardrail.outbound.requests import GuardedAdapter
from guardrail.testing import ManualClock
from tests.deadline.support import HEADER, route_of, within
from tests.outbound.support import answer, attempt, outcomes, touchy, trip
from tests.support.asgi_client import END, START, Connection, until

TOUCHY = {"deadline_header": HEADER, "breaker": Breaker(error_count=1)}


@pytest.fixture
def service(host):
    return host(**TOUCHY, clock=ManualClock())


def in_a_request(service, function, milliseconds, takes=0):
    """Returns what the function returns or raises."""
    results = []

    def handler(raw):
        service.guard._runtime.clock.advance(takes)
        results.append(attempt(function))

    service.call("/", handler, headers=within(milliseconds))
    return results[0]


def asgi_app(handler, **options):
    async def app(scope, receive, send):
        await handler()
        await send(START)
        await send(END)

    return Guardrail(app, guard=Guard(**TOUCHY, **options, clock=ManualClock()))


def request_to(app, milliseconds):
    return Connection(app, headers=[(HEADER.lower().encode(), b"%d" % milliseconds)])


@pytest.mark.parametrize(
    ("options", "refusals", "in_shadow"),
    [({}, 1, 0), ({"use_deadline": False}, 0, 0), ({"mode": "shadow"}, 0, 1)],
)
def test_no_call_starts_once_the_time_is_up(guarded, options, refusals, in_shadow):
    service, calls = guarded(**TOUCHY), []
    db, _ = touchy(**{"use_deadline": True} | options)
    late = service.call("/", db.protect(calls.append), takes=1, headers=within(1000))
    assert (late.status, late.reason) == ((504, "deadline") if refusals else (200, None))
    figures = db.snapshot()
    assert (len(calls), figures.refusals["deadline"]) == (1 - refusals, refusals)
    assert figures.shadow_refusals["deadline"] == in_shadow
    assert route_of(service.guard).breaker.state == "closed"


@pytest.mark.anyio
@pytest.mark.parametrize("form", ["function", "block"])
@pytest.mark.parametrize(
    ("timeout", "asked", "reason", "state"),
    [(60, 20, "deadline", "closed"), (0.02, 60_000, "dependency_timeout", "open")],
)
async def test_only_its_own_time_out_is_a_failure(form, timeout, asked, reason, state):
    db, _ = touchy(use_deadline=True, timeout=timeout)

    async def block():
        async with db.guarded():
            await anyio.sleep_forever()

    app = asgi_app(block if form == "block" else db.protect(anyio.sleep_forever))
    response = await request_to(app, asked).run()
    assert (response.status, response.headers["guardrail-reason"]) == (504, reason)
    assert (db.snapshot().breaker.state, route_of(app.guard).breaker.state) == (state, state)


@pytest.mark.parametrize("is_checked", [False, True])
def test_a_probe_or_a_health_check_that_is_cut_short_decides_nothing(service, is_checked):
    may_end = threading.Event()
    check = may_end.wait if is_checked else None
    db, clock = touchy(use_deadline=True, isolation="thread", health_check=check)
    trip(db)
    clock.advance(3600)
    wait = db.protect(may_end.wait)
    assert isinstance(in_a_request(service, wait, 100), Refused if is_checked else TimeoutError)
    assert db.snapshot().breaker.state == "half_open"
    may_end.set()
    assert (wait(), db.snapshot().breaker.state) == (True, "closed")


def test_queueing_and_pacing_end_at_the_deadline(service):
    capped, _ = touchy(use_deadline=True, max_concurrency=1, max_queueing_time="1h")
    with capped.guarded():
        assert in_a_request(service, capped.protect(answer), 20).reason == "deadline"
    paced, _ = touchy(use_deadline=True, rate_limit=RateLimit("1/minute", max_wait="1h"))
    assert paced.protect(answer)() == "ok"
    assert in_a_request(service, paced.protect(answer), 30_000).reason == "deadline"


def test_retries_end_at_the_deadline(service):
    db = Dependency("db", use_deadline=True, breaker=False, retry=Retry(backoff="1ms"))

    @db.protect
    def fail():
        service.guard._runtime.clock.advance(40)
        raise OSError

    assert isinstance(in_a_request(service, fail, 60_000), OSError)
    assert outcomes(db) == {"failure": 1, "abandoned": 1}


def test_code_that_keeps_to_time_left_by_itself_opens_no_breaker(service):
    db, _ = touchy()
    query = db.protect(lambda: time_left() or answer(TimeoutError()))
    assert isinstance(in_a_request(service, query, 1000, takes=1), TimeoutError)
    assert outcomes(db) == {"abandoned": 1}


@pytest.mark.anyio
async def test_a_short_deadline_does_not_fail_the_calls_that_have_joined():
    (db, _), calls, may_answer = touchy(use_deadline=True), [], anyio.Event()

    @db.protect(coalesce=True)
    async def read():
        calls.append(time_left())
        await may_answer.wait()

    app = asgi_app(read)
    async with anyio.create_task_group() as tasks:
        hasty = request_to(app, 100).start(tasks)
        await until(lambda: calls)
        patient = [request_to(app, 600_000).start(tasks) for _ in range(3)]
        await until(lambda: len(calls) == 2)
        assert (await request_to(app, 10).run()).status == 504
        may_answer.set()
    assert [each.status for each in (hasty, *patient)] == [504, 200, 200, 200]
    assert (calls, db.snapshot().breaker.state) == (pytest.approx([0.1, 600]), "closed")


@pytest.mark.anyio
@pytest.mark.parametrize(("timeout", "asked"), [(60, 20), (0.02, 60_000)])
async def test_a_fallback_for_errors_stands_in_for_either_time_out(timeout, asked):
    hang = touchy(use_deadline=True, timeout=timeout)[0].protect(anyio.sleep_forever)
    app = asgi_app(hang, fallback=Fallback(json=[], status=200, on_error=True))
    assert (await request_to(app, asked).run()).status == 200


@pytest.mark.anyio
async def test_a_short_deadline_fails_no_other_request_that_waits_in_the_cache():
    calls, may_answer = [], anyio.Event()

    @touchy(use_deadline=True)[0].protect
    async def read():
        calls.append(None)
        await may_answer.wait()

    app = asgi_app(read, rules={"/": Rule(cache=ResponseCache(per="all"))})
    async with anyio.create_task_group() as tasks:
        hasty = request_to(app, 100).start(tasks)
        await until(lambda: calls)
        patient = request_to(app, 600_000).start(tasks)
        await until(lambda: len(calls) == 2 or patient.done)
        assert (await request_to(app, 10).run()).headers["guardrail-reason"] == "deadline"
        may_answer.set()
    assert (hasty.status, patient.status) == (504, 200)


@pytest.mark.anyio
async def test_work_after_the_response_has_no_deadline():
    seen = []

    async def app(scope, receive, send):
        await send(START)
        await send(END)
        seen.append(time_left())

    await request_to(Guardrail(app, deadline_header=HEADER), 60_000).run()
    assert seen == [None]


@pytest.mark.parametrize("is_async", [False, True])
def test_httpx_passes_on_the_time_that_is_left(service, is_async):
    sent, db = [], Dependency("db", use_deadline=True)
    inner = httpx.MockTransport(lambda request: sent.append(request) or httpx.Response(200))
    request = httpx.Client(timeout=httpx.Timeout(500, connect=1)).build_request("GET", "http://db")

    def send():
        if not is_async:
            return httpx.Client(transport=GuardedTransport(db, inner)).send(request)
        client = httpx.AsyncClient(transport=AsyncGuardedTransport(db, inner))
        return anyio.run(client.send, request)

    assert in_a_request(service, send, 300_000, takes=100).status_code == send().status_code == 200
    inside, outside = sent
    assert 150_000 < int(inside.headers[HEADER]) <= 200_000
    timeouts = inside.extensions["timeout"]
    assert (timeouts["connect"], 150 < timeouts["read"] <= 200) == (1, True)
    assert (outside.headers.get(HEADER), outside.extensions["timeout"]["read"]) == (None, 500)


@pytest.mark.parametrize("library", ["httpx", "requests"])
def test_a_blocking_client_gives_up_at_the_deadline(host, library):
    service, (db, _) = host(**TOUCHY), touchy(use_deadline=True)
    client = httpx.Client(transport=GuardedTransport(db), timeout=None)
    if library == "requests":
        (client := requests.Session()).mount("http://", GuardedAdapter(db))
    with socket.create_server(("127.0.0.1", 0)) as silent, client:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        late = service.call("/", lambda raw: client.get(url), headers=within(200))
    assert (late.status, late.reason) == (504, "deadline")
    assert db.snapshot().breaker.state == route_of(service.guard).breaker.state == "closed"


def test_requests_passes_on_the_time_that_is_left(service, monkeypatch):
    sent = []

    def send(adapter, request, stream, timeout, **options):
        sent.append((int(request.headers[HEADER]), timeout))
        raise KeyError

    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", send)
    (session := requests.Session()).mount("http://", GuardedAdapter(touchy(use_deadline=True)[0]))
    in_a_request(service, lambda: session.get("http://db", timeout=(1, 500)), 200_000)
    [(header, timeout)] = sent
    assert 150_000 < header <= 200_000
    assert (timeout.connect_timeout, 150 < timeout.total <= 200) == (1, True)


@pytest.mark.parametrize(("timeout", "state"), [(None, "closed"), (30, "open")])
def test_the_next_guards_504_is_a_failure_only_if_the_calls_own_time_out_was_sent(
    service, timeout, state
):
    db, _ = touchy(use_deadline=True, timeout=timeout, isolation="thread", retry=True)
    headers = {"Guardrail-Reason": "deadline", "Retry-After": "1"}
    inner = httpx.MockTransport(lambda request: httpx.Response(504, headers=headers))
    client = httpx.Client(transport=GuardedTransport(db, inner))
    service.call(
        "/", lambda raw: client.get("http://db").raise_for_status(), headers=within(60_000)
    )
    assert (db.snapshot().breaker.state, route_of(service.guard).breaker.state) == (state, state)
    assert sum(outcomes(db).values()) == 1
