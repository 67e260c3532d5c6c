"""`response_timeout`: sends a 504 on time, and cancels a handler that has not responded."""

from contextlib import suppress

import anyio

from guardrail._adapter.asgi import Message
from guardrail._core.counters import FAILURE
from guardrail._core.refusal import TIMED_OUT
from guardrail._introspection import is_waiting_in
from guardrail.asgi._exchange import Exchange

_LOOK_EVERY = 0.05


class ResponseTimeout:
    """One request's time limit.

    The 504 comes from a task of its own, because a handler in a thread cannot be cancelled. That
    handler keeps its slot until it really ends, and what it sends then is dropped.

    An app that listens for a disconnect is told of one instead. Django and Quart then cancel their
    handler and wait for it; cancelled themselves, they would leave it running without a slot.
    """

    def __init__(self, exchange: Exchange, seconds: float) -> None:
        self._exchange, self._task = exchange, anyio.get_current_task()
        self._due = anyio.current_time() + seconds
        self._upload_resumed: anyio.Event | None = None
        self._receiving: set[anyio.CancelScope] = set()
        self.handler = anyio.CancelScope()
        self.expired = self._is_responding = False
        if exchange.permit.route.options.times_first_chunk:
            exchange.keep_start_back()

    async def receive(self) -> Message:
        """Receives a message. Time spent waiting for an upload is not the handler's."""
        if self._exchange.is_uploaded:
            return await self._await_disconnect()
        self._upload_resumed = resumed = anyio.Event()
        began = anyio.current_time()
        try:
            return await self._exchange.receive()
        finally:
            self._due += anyio.current_time() - began
            self._upload_resumed = None
            resumed.set()

    async def send(self, message: Message) -> None:
        if not self.expired:
            # A refund may have to be awaited before the permit hears of the response.
            is_start = message["type"] == "http.response.start"
            self._is_responding |= bool(message.get("body")) or (
                is_start and self._exchange.kept_back is None
            )
            await self._exchange.send(message)

    async def watch(self) -> None:
        while self._upload_resumed or anyio.current_time() < self._due:
            if self._upload_resumed:
                await self._upload_resumed.wait()
            await anyio.sleep_until(self._due)
        if self._is_responding or self._exchange.permit.status:
            return
        permit, self.expired = self._exchange.permit, True
        permit.mark(FAILURE)
        permit.record(FAILURE)
        permit.is_complete = True
        is_in_a_thread = not self._receiving and self._is_in_a_thread()
        for scope in self._receiving or ([] if is_in_a_thread else [self.handler]):
            scope.cancel()
        with anyio.CancelScope(shield=True), suppress(OSError):
            await self._exchange.respond(TIMED_OUT)
        if is_in_a_thread:
            while self._is_in_a_thread():
                await anyio.sleep(_LOOK_EVERY)
            self.handler.cancel()

    def _is_in_a_thread(self) -> bool:
        """Whether it waits for asgiref's thread, as Django 4.2 does. That would run on unseen."""
        return is_waiting_in(self._task, "asgiref.sync")

    async def _await_disconnect(self) -> Message:
        with anyio.CancelScope() as scope:
            self._receiving.add(scope)
            try:
                return await self._exchange.receive()
            finally:
                self._receiving.remove(scope)
        return {"type": "http.disconnect"}
