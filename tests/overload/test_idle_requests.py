"""Requests that are in flight without being work: open streams, and uploads that trickle in."""

import anyio
import pytest

from guardrail import Guard, Guardrail
from guardrail.testing import ManualClock


def is_a_growing_crowd_held(wait_in):
    """Three requests arrive for each that ends, oldest first, which is how a queue looks."""
    clock, statuses, gates, queued = ManualClock(), [], [], []

    async def app(scope, receive, send):
        await receive()
        if wait_in == "handler":
            await scope["gate"].wait()
        await send({"type": "http.response.start", "status": 200})
        if wait_in == "first chunk":
            await scope["gate"].wait()
        await send({"type": "http.response.body", "body": b"first", "more_body": True})
        await scope["gate"].wait()
        await send({"type": "http.response.body"})

    async def request(guarded):
        gates.append(gate := anyio.Event())

        async def receive():
            if wait_in == "upload":
                await gate.wait()
            return {"type": "http.request"}

        async def send(message):
            statuses.extend([message["status"]] if "status" in message else [])

        await guarded({"type": "http", "method": "POST", "path": "/", "gate": gate}, receive, send)

    async def crowd():
        guarded = Guardrail(app, guard=Guard(clock=clock))
        async with anyio.create_task_group() as tasks:
            for step in range(300):
                for _ in range(3):
                    tasks.start_soon(request, guarded)
                await anyio.sleep(0)
                clock.advance(0.01)
                gates[step].set()
                await anyio.sleep(0)
                queued.append(guarded.guard.snapshot().queued)
            for gate in gates:
                gate.set()

    anyio.run(crowd)
    assert statuses == [200] * 900
    return any(queued)


@pytest.mark.parametrize("wait_in", ["stream", "upload"])
def test_hundreds_of_streams_or_slow_uploads_are_no_queue(wait_in):
    assert not is_a_growing_crowd_held(wait_in)


@pytest.mark.parametrize("wait_in", ["handler", "first chunk"])
def test_the_same_crowd_waiting_for_responses_is_a_queue(wait_in):
    assert is_a_growing_crowd_held(wait_in)
