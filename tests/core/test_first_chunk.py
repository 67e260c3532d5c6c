"""`timed_until="first_chunk"`: a stream has not responded until it has yielded something."""

import anyio
import flask
import pytest

from guardrail import Breaker, Guardrail, WSGIGuardrail
from guardrail.testing import ManualClock
from tests.support.asgi_client import END, START, Connection, chunk
from tests.support.raw_requests import call_asgi, call_wsgi

SLOW = Breaker(slow_call_duration=1, min_calls=1)


async def silent_stream(scope, receive, send):
    await send(START)
    await send(chunk(b""))
    await anyio.sleep_forever()


@pytest.mark.parametrize(
    ("timed_until", "state"), [("response", "closed"), ("first_chunk", "open")]
)
def test_a_stream_that_never_yields_trips_the_breaker(timed_until, state):
    app = Guardrail(
        silent_stream, breaker=SLOW, timed_until=timed_until, clock=(clock := ManualClock())
    )

    async def scenario():
        async with anyio.create_task_group() as tasks:
            Connection(app).start(tasks)
            await anyio.wait_all_tasks_blocked()
            clock.advance(2)
            assert app.guard.snapshot().routes["(other)"].breaker.state == state
            tasks.cancel_scope.cancel()

    anyio.run(scenario)


@pytest.mark.parametrize("protocol", ["asgi", "wsgi", "write"])
def test_only_the_time_until_the_first_chunk_counts(protocol):
    options = {"timed_until": "first_chunk", "breaker": SLOW, "clock": (clock := ManualClock())}

    def chunks():
        for seconds in 0.5, 60:
            clock.advance(seconds)
            yield b"a"

    async def asgi(scope, receive, send):
        await send(START)
        for each in chunks():
            await send(chunk(each))
        await send(END)

    def writing(environ, start_response):
        list(map(start_response("200 OK", []), chunks()))
        return []

    if protocol == "asgi":
        call_asgi(app := Guardrail(asgi, **options), "GET /")
    elif protocol == "wsgi":
        call_wsgi(app := WSGIGuardrail(flask.Response(chunks()), **options), "GET /")
    else:
        app = WSGIGuardrail(writing, **options)
        app({}, lambda status, headers: len)
    route = app.guard.snapshot().routes["(other)"]
    assert (route.latency.sum, route.slow_calls, route.outcomes["success"]) == (0.5, 0, 1)


def test_response_timeout_then_ends_a_silent_stream_with_a_504_and_frees_its_slot():
    options = {"timed_until": "first_chunk", "response_timeout": "10ms", "max_concurrency": 1}
    app = Guardrail(silent_stream, **options)
    assert [call_asgi(app, "GET /").status for _ in range(2)] == [504, 504]
    assert app.guard.snapshot().routes["(other)"].outcomes["failure"] == 2


@pytest.mark.parametrize("messages", [[START, END], [START, chunk(b"a"), END]])
def test_a_response_in_time_arrives_whole(messages):
    async def app(scope, receive, send):
        for message in messages:
            await send(message)

    async def request():
        guarded = Guardrail(app, timed_until="first_chunk", response_timeout="1m")
        return await Connection(guarded).run()

    assert anyio.run(request).sent == messages
