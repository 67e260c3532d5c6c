"""The address at the other end of a connection, where the server has put a forwarded one first."""

from contextlib import suppress

from guardrail._adapter.asgi import Receive, Scope, Send, header
from guardrail._clients.addresses import A_PROXY
from guardrail._clients.descriptors import transport_of
from guardrail._overload.signals.socket_table import SocketTable


def connected_peer(scope: Scope, receive: Receive, send: Send) -> str | None:
    if transport := transport_of(receive):  # uvicorn
        peer = transport.get_extra_info("peername")
        return str(peer[0]) if isinstance(peer, tuple) else None
    with suppress(AttributeError, IndexError):  # daphne's `send` is bound to Twisted's request
        return getattr(send.args[0].getClientAddress(), "host", None)  # type: ignore[attr-defined]
    host, port = scope.get("client") or (None, None)
    if port and f":{port}" not in (header(scope, "x-forwarded-for") or ""):
        return host  # a forwarded address has port 0, or the one in the header
    return host if port and SocketTable().wait_of(scope) else A_PROXY
