"""How long an ASGI request waited, by the best means that its server allows."""

import time

from guardrail._adapter.asgi import Receive, Scope, header
from guardrail._policies.overload.backlog import Wait
from guardrail._runtime.runtime import Gate
from guardrail._runtime.sharing import Membership
from guardrail._signals import descriptors, tcp
from guardrail._signals.header import wait_from_stamp
from guardrail._signals.lag import LoopLag


class WaitReader:
    def __init__(self, gate: Gate, membership: Membership) -> None:
        self._gate, self._membership = gate, membership
        self._sockets, self._lag = tcp.SocketTable(), LoopLag()

    def read(self, scope: Scope, receive: Receive) -> Wait | None:
        signal, wait = self.best(scope, receive, on_a_server=bool(self._membership.server))
        if signal != self._membership.signal:
            self._membership.note_signal(signal)
        return wait

    def best(self, scope: Scope, receive: Receive, on_a_server: bool) -> tuple[str, Wait | None]:
        name = self._gate.settings.request_start_header
        if name and (wait := wait_from_stamp(header(scope, name.lower()) or "", time.time())):
            return "header", wait
        if not on_a_server:
            return "none", None
        if tcp.AVAILABLE and (wait := self._of_socket(scope, receive)):
            return "socket", wait
        wait = self._lag.wait()
        return "loop_lag" if wait else "none", wait

    def _of_socket(self, scope: Scope, receive: Receive) -> Wait | None:
        # Asking by address needs nothing private, but forwarded headers replace the address.
        if (descriptor := descriptors.of_asgi(receive)) is not None:
            return tcp.wait_of_descriptor(descriptor)
        server, client = scope.get("server"), scope.get("client")
        is_tcp = server and client and scope.get("http_version") != "3"
        return self._sockets.wait_of(scope["server"], scope["client"]) if is_tcp else None
