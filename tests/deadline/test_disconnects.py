"""`cancel_on_disconnect=True`."""

import anyio
import pytest

from guardrail import Breaker, ConfigError, Guardrail, Rule, WSGIGuardrail
from tests.deadline.support import route_of
from tests.support.asgi_client import END, START, Connection, chunk, until

pytestmark = pytest.mark.anyio


async def outcome_of_leaving(*messages, listens=False, **options):
    """Runs a handler that sends those and then works on, until its client has long left."""
    events = []

    async def app(scope, receive, send):
        await receive()
        for message in messages:
            await send(message)
        events.append("working")
        while listens and (await receive())["type"] != "http.disconnect":
            pass
        await until(lambda: "left" in events)
        for _ in range(5):  # in steps, so that a watcher that is due has its turn
            await anyio.sleep(0.02)
        events.append("finished")

    guarded = Guardrail(app, cancel_on_disconnect=True, breaker=Breaker(error_count=1), **options)
    async with anyio.create_task_group() as tasks:
        connection = Connection(guarded).start(tasks)
        await until(lambda: events)
        connection.leave()
        events.append("left")
    assert connection.error is None
    return events[-1], route_of(guarded.guard)


@pytest.mark.parametrize("sent", [(), (START, chunk(b"a"))])
@pytest.mark.parametrize("response_timeout", [None, "1h"])
async def test_the_handler_is_cancelled_and_that_is_no_failure(sent, response_timeout):
    last, route = await outcome_of_leaving(*sent, response_timeout=response_timeout)
    assert (last, route.in_flight, route.breaker.state) == ("left", 0, "closed")
    assert route.outcomes["failure"] == 0


@pytest.mark.parametrize(
    "sent", [(START, END), (START | {"headers": [(b"content-length", b"1")]}, chunk(b"a"))]
)
async def test_work_after_a_whole_response_runs_on(sent):
    assert (await outcome_of_leaving(*sent))[0] == "finished"


@pytest.mark.parametrize(
    "options",
    [{"listens": True}, {"mode": "shadow"}, {"rules": {"/": Rule(cancel_on_disconnect=False)}}],
)
async def test_an_app_that_listens_is_only_told_and_shadow_mode_cancels_nothing(options):
    assert (await outcome_of_leaving(**options))[0] == "finished"


async def test_a_large_upload_arrives_whole_and_is_not_read_far_ahead():
    may_read, parts = anyio.Event(), []

    async def app(scope, receive, send):
        await may_read.wait()
        while (message := await receive())["more_body"]:
            parts.append(message["body"])
        await send(START)
        await send(END)

    sent = [bytes([number]) * 40_000 for number in range(20)]
    async with anyio.create_task_group() as tasks:
        connection = Connection(Guardrail(app, cancel_on_disconnect=True), uploading=True)
        for part in sent:
            connection.upload(part)
        connection.upload(b"", more=False)
        connection.start(tasks)
        await anyio.wait_all_tasks_blocked()
        assert connection.unread == 19
        may_read.set()
    assert (connection.status, parts) == (200, sent)


def test_wsgi_cannot_cancel():
    with pytest.raises(ConfigError, match=r"cancel_on_disconnect.*cannot be cancelled"):
        WSGIGuardrail(lambda environ, start: [], rules={"/": Rule(cancel_on_disconnect=True)})
