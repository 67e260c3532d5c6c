"""Cuts off one upload on HTTP/2, where closing the connection would end other requests too."""

import anyio

from guardrail._adapter.asgi import Message, Receive
from guardrail._core.threads import loop_scheduler


class StreamUpload:
    """A `receive` that reports a disconnect once it is cut, also to a call that is waiting."""

    def __init__(self, receive: Receive) -> None:
        self.from_server, self._schedule = receive, loop_scheduler()
        self._waiting: set[anyio.CancelScope] = set()
        self._is_cut = False

    async def receive(self) -> Message:
        if not self._is_cut:
            with anyio.CancelScope() as scope:
                self._waiting.add(scope)
                try:
                    return await self.from_server()
                finally:
                    self._waiting.remove(scope)
        return {"type": "http.disconnect"}

    def cut(self) -> None:
        """Ends the upload. Any thread may call it."""
        self._is_cut = True
        self._schedule(self._cancel)

    def _cancel(self) -> None:
        for scope in list(self._waiting):
            scope.cancel()
