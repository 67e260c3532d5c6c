"""How long a WSGI request waited, on the servers that show its socket."""

from wsgiref.types import WSGIEnvironment

from guardrail._adapter.waits import Reading, WaitReader
from guardrail._signals import descriptors, tcp
from guardrail.wsgi._protocol import header


class WsgiWaitReader(WaitReader[WSGIEnvironment]):
    """Reads the socket's age."""

    def _header(self, request: WSGIEnvironment, name: str) -> str | None:
        return header(request, name)

    def _ask_server(self, request: WSGIEnvironment) -> Reading:
        descriptor = descriptors.of_wsgi(request) if tcp.AVAILABLE else None
        wait = None if descriptor is None else tcp.wait_of_descriptor(descriptor)
        return "socket" if wait else "none", wait
