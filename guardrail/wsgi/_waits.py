"""How long a WSGI request waited, on the servers that show its socket."""

from wsgiref.types import WSGIEnvironment

from guardrail._adapter.waits import Reading, WaitReader
from guardrail._clients import descriptors, libc
from guardrail._overload.signals import servers, tcp
from guardrail._overload.signals.wait import longest
from guardrail.wsgi._protocol import header


class WsgiWaitReader(WaitReader[WSGIEnvironment]):
    """Reads the socket's age or, on a Unix socket and under TLS, the backlog."""

    _counts: servers.ServerCounts | None = None

    def _header(self, request: WSGIEnvironment, name: str) -> str | None:
        return header(request, name)

    def _ask_server(self, request: WSGIEnvironment) -> Reading:
        if not libc.AVAILABLE or (descriptor := descriptors.of_wsgi(request)) is None:
            return "none", None
        age = tcp.wait_of_descriptor(descriptor)
        if age and not descriptors.has_tls(request):
            return "socket", age
        self._counts = counts = self._counts or servers.counts_of(request)
        queued = self.runtime.backlogs.wait_of_descriptor(descriptor, counts) if counts else None
        has_left = libc.is_hung_up(descriptor)
        wait = longest(age, queued, has_left=has_left)
        return "backlog" if queued else "none", wait

    def _has_left(self, request: WSGIEnvironment) -> bool:
        if (probe := request.get("waitress.client_disconnected")) and probe():
            return True
        descriptor = descriptors.of_wsgi(request) if libc.AVAILABLE else None
        return descriptor is not None and tcp.has_left(descriptor)
