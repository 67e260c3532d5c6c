"""`cancel_on_disconnect`: cancels a handler whose client leaves before it has its response."""

from collections import deque
from math import inf

import anyio

from guardrail._adapter.asgi import BODIES, Message, Send
from guardrail._introspection import is_waiting_in
from guardrail.asgi._exchange import Exchange

_MOST_BYTES, _MOST_MESSAGES = 65_536, 64  # of the body, read before the app asks for it
_LOOK_EVERY = 0.02


class DisconnectWatch:
    """Reads a request's messages for the app, since a disconnect comes only behind the body.

    An app that takes the disconnect is left to act on it: see `ResponseTimeout`.
    """

    def __init__(self, exchange: Exchange) -> None:
        self._exchange, self._task = exchange, anyio.get_current_task()
        self._receive, exchange.from_server = exchange.from_server, self.receive
        self._unread: deque[Message | Exception] = deque()
        self._changed = anyio.Event()
        self._is_reading, self._is_told, self._left_to_send = True, False, inf
        self.handler = anyio.CancelScope()

    async def receive(self) -> Message:
        while self._is_reading and not self._unread:
            await self._changed.wait()
        if not self._unread:
            return await self._receive()
        self._note_change()
        if isinstance(message := self._unread[0], Exception):
            raise message
        # A disconnect stays, as not every server would repeat it.
        if message["type"] == "http.disconnect":
            self._is_told = True
        else:
            self._unread.popleft()
        return message

    async def send(self, send: Send, message: Message) -> None:
        """Notes the response's end first. A disconnect is normal then, and background tasks run."""
        if message["type"] == "http.response.start":
            message = {**message, "headers": list(message.get("headers", ()))}
            for name, value in message["headers"]:
                if name.lower() == b"content-length" and value.isdigit():
                    self._left_to_send = int(value)
            if self._exchange.method == "HEAD" or message["status"] in (204, 304):
                self._left_to_send = 0
        elif message["type"] in BODIES:
            is_last = not message.get("more_body")
            self._left_to_send = 0 if is_last else self._left_to_send - len(message.get("body", ""))
        await send(message)

    async def watch(self) -> None:
        if not await self._read_to_disconnect() or self._left_to_send <= 0:
            return
        permit = self._exchange.permit
        if permit.is_complete:  # `response_timeout` has responded
            return
        permit.client_left = True
        await anyio.sleep(_LOOK_EVERY)
        while is_waiting_in(self._task, "asgiref.sync"):  # its thread would run on with no slot
            await anyio.sleep(_LOOK_EVERY)
        if not self._is_told:
            self.handler.cancel()

    async def _read_to_disconnect(self) -> bool:
        try:
            while True:
                while self._is_full():
                    await self._changed.wait()
                self._unread.append(message := await self._receive())
                if message["type"] == "http.disconnect":
                    return True
                self._note_change()
        except Exception as error:  # the app's to see, when it reads this far
            self._unread.append(error)
            return False
        finally:
            self._is_reading = False
            self._note_change()

    def _is_full(self) -> bool:
        unread = [each for each in self._unread if not isinstance(each, Exception)]
        is_large = sum(len(each.get("body", b"")) for each in unread) >= _MOST_BYTES
        return len(unread) >= _MOST_MESSAGES or (is_large and bool(unread[-1].get("more_body")))

    def _note_change(self) -> None:
        self._changed.set()
        self._changed = anyio.Event()
