"""How long an ASGI request waited, by the best means that its server allows."""

from guardrail._adapter.asgi import Receive, Scope, header
from guardrail._adapter.waits import Reading, WaitReader
from guardrail._policies.overload.backlog import Wait
from guardrail._runtime.runtime import Runtime
from guardrail._signals import descriptors, tcp
from guardrail._signals.lag import LoopLag


class AsgiWaitReader(WaitReader[tuple[Scope, Receive]]):
    """Reads the socket's age or, failing that, the event loop's lag."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._sockets, self._lag = tcp.SocketTable(), LoopLag()

    def _header(self, request: tuple[Scope, Receive], name: str) -> str | None:
        return header(request[0], name)

    def _ask_server(self, request: tuple[Scope, Receive]) -> Reading:
        if not self._runtime.sharing.server:
            return "none", None
        if tcp.AVAILABLE and (wait := self._of_socket(*request)):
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
