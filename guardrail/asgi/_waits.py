"""How long an ASGI request waited, by the best means that its server allows."""

import time
from typing import Any

from guardrail._adapter.asgi import Receive, Scope, header
from guardrail._adapter.waits import Reading, WaitReader
from guardrail._clients import descriptors, libc
from guardrail._core.request import QueueWait
from guardrail._overload.shedding import QUIET
from guardrail._overload.signals import tcp
from guardrail._overload.signals.idle import LoopIdleness
from guardrail._overload.signals.lag import LoopLag
from guardrail._overload.signals.servers import ServerCounts
from guardrail._overload.signals.socket_table import CLOSED, SocketTable
from guardrail._overload.signals.wait import longest
from guardrail._runtime.runtime import Runtime

_RECENT = 0.1  # requests that arrive this close together have waited about as long


class AsgiWaitReader(WaitReader[tuple[Scope, Receive]]):
    """Reads the socket's age or, where that says too little, the backlog and the loop's lag."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._sockets, self._lag = SocketTable(), LoopLag()
        self._idleness = LoopIdleness(lambda: runtime.backlogs.longest() == 0)
        self._last_signal, self._stand_in, self._last_at = "socket", 0.0, 0.0

    def _header(self, request: tuple[Scope, Receive], name: str) -> str | None:
        return header(request[0], name)

    def _ask_server(self, request: tuple[Scope, Receive]) -> Reading:
        if not self.runtime.server:
            return "none", None
        scope, transport = request[0], descriptors.transport_of(request[1])
        if transport and transport.is_closing():  # its descriptor may be another's by now
            return self._of_closed()
        descriptor = age = None
        if libc.AVAILABLE:
            # Asking by address needs nothing private, but forwarded headers replace the address.
            descriptor = descriptors.of_transport(transport)
            if descriptor is None:
                age = self._sockets.wait_of(scope)
            else:
                age = tcp.wait_of_descriptor(descriptor)
        if age is CLOSED:
            return self._of_closed()
        if age and (seconds := self._idleness.cap(age.seconds)) < age.seconds:
            age = age._replace(seconds=seconds)
        wait: QueueWait | None
        if age and not _has_tls(scope, transport):
            signal, wait = "socket", age
        else:
            signal, wait = self._of_queues(scope, descriptor, age)
        if wait:
            self._note(signal, wait.seconds)
        return signal, wait

    def _of_queues(self, scope: Scope, descriptor: int | None, age: QueueWait | None) -> Reading:
        lag, backlogs = self._lag.wait(), self.runtime.backlogs
        if not lag:  # trio accepts at once, so its backlog shows nothing either
            return "socket" if age else "none", age
        queued = None
        if descriptor is not None:
            queued = backlogs.wait_of_descriptor(descriptor, ServerCounts())
        elif libc.AVAILABLE:
            host, port = scope.get("server") or ("", None)
            queued = backlogs.wait_at(host, port or None)
        has_left = descriptor is not None and libc.is_hung_up(descriptor)
        return "backlog" if queued else "loop_lag", longest(age, queued, lag, has_left=has_left)

    def _note(self, signal: str, seconds: float) -> None:
        """Keeps the wait that stands in for a closed connection's.

        While connections wait to be accepted it is the longest: kept-alive ones pass that queue by.
        """
        if self._stand_in < max(seconds, QUIET) or not self.runtime.backlogs.longest():
            self._stand_in = seconds
        self._last_signal, self._last_at = signal, time.monotonic()

    def _of_closed(self) -> Reading:
        """A closed connection has no age, so that of the requests before it stands in."""
        if time.monotonic() - self._last_at > _RECENT and not self.runtime.backlogs.longest():
            self._stand_in = 0.0
        seconds = self._stand_in
        return self._last_signal, QueueWait(seconds, left_after=seconds, needs_next=True)

    def _has_left(self, request: tuple[Scope, Receive]) -> bool:
        transport = descriptors.transport_of(request[1])
        if transport and transport.is_closing():
            return True
        if not (libc.AVAILABLE and self.runtime.server):
            return False
        if (descriptor := descriptors.of_transport(transport)) is not None:
            return tcp.has_left(descriptor)
        wait = self._sockets.wait_of(request[0])
        return wait is not None and wait.left_after is not None


def _has_tls(scope: Scope, transport: Any) -> bool:
    if transport:  # uvicorn takes the scheme from a proxy's header too
        return transport.get_extra_info("sslcontext") is not None
    return scope.get("scheme") == "https"
