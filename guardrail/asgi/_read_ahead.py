"""Notices a client that leaves while its request waits, and loses none of the request's body."""

from collections import deque

import anyio
from anyio.abc import TaskGroup

from guardrail._adapter.asgi import Message, Receive

_MOST_BYTES = 65_536  # beyond this the body stays with the server, and the client goes unwatched
_MOST_MESSAGES = 64
_WHOLE_BODY = 128  # times those two: 8 MiB


class ReadAhead:
    """Buffers a waiting request's messages, since a disconnect comes only behind the body.

    A `receive` that has begun is never cancelled while the request lives, since a server or a
    middleware could drop the message that it was about to deliver. The app gets its result.
    """

    def __init__(self, receive: Receive, tasks: TaskGroup, outlasts_client: bool) -> None:
        """`outlasts_client` reads more, as a server drops the rest when the client leaves."""
        self._receive, self._scale = receive, _WHOLE_BODY if outlasts_client else 1
        self._read_ahead: deque[Message | Exception] = deque()
        self._stopping, self._stopped = False, anyio.Event()
        self.client_left = self.is_full = False
        self.interrupt = anyio.Event()
        tasks.start_soon(self._read)

    def stop(self) -> None:
        self._stopping = True

    async def receive(self) -> Message:
        if not self._read_ahead and not self._stopped.is_set():
            await self._stopped.wait()
        if not self._read_ahead:
            return await self._receive()
        if isinstance(message := self._read_ahead.popleft(), Exception):
            raise message
        return message

    async def _read(self) -> None:
        size, uploaded = 0, False
        try:
            while not self._stopping:
                self._read_ahead.append(message := await self._receive())
                if message["type"] in ("http.disconnect", "websocket.disconnect"):
                    self.client_left = True
                    self.interrupt.set()
                    break
                size += len(message.get("body", b""))
                more = message.get("more_body")
                used = max(size / _MOST_BYTES, len(self._read_ahead) / _MOST_MESSAGES)
                self.is_full = bool(more and used >= self._scale)
                if uploaded or self.is_full:
                    break
                uploaded = not more
        except Exception as error:  # the app's to see, when it reads this far
            self._read_ahead.append(error)
        finally:
            self._stopped.set()
