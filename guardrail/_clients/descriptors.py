"""Finds a request's socket. No specification offers it, so every step is checked and may fail."""

import sys
from collections.abc import Mapping
from types import FunctionType
from typing import Any

from guardrail._introspection import closure_variables

_DEEPEST = 24


def of_wsgi(environ: Mapping[str, Any]) -> int | None:
    """The descriptor of a WSGI request's connection, on the servers that show it."""
    found = environ.get("gunicorn.socket") or environ.get("werkzeug.socket")
    if found is None and (probe := environ.get("waitress.client_disconnected")):
        found = getattr(getattr(probe, "__self__", None), "socket", None)
    if found is None and "uwsgi.version" in environ:
        ask = getattr(sys.modules.get("uwsgi"), "connection_fd", None)
        return ask() if ask else None
    return _fileno(found)


def of_asgi(receive: object) -> int | None:
    """The descriptor of an ASGI request's connection, under uvicorn and while it is open."""
    transport = transport_of(receive)
    return None if transport is None or transport.is_closing() else of_transport(transport)


def is_multiplexed(raw: Mapping[str, Any]) -> bool:
    """Whether a request, by its scope or environ, may share its connection, as on HTTP/2."""
    version = raw.get("http_version") or raw.get("SERVER_PROTOCOL", "").removeprefix("HTTP/")
    return version[:1] in ("2", "3")


def has_tls(environ: Mapping[str, Any]) -> bool:
    """Whether the worker itself ends TLS. The scheme does not tell, since a proxy can set it."""
    return hasattr(environ.get("gunicorn.socket"), "cipher")


def transport_of(receive: object) -> Any:
    """The transport of an ASGI request's connection, under uvicorn.

    Its `receive` is a method of an object that has the transport.
    Middleware wraps it in closures and objects, which keep it under a name with "receive" in it.
    """
    for _ in range(_DEEPEST):
        if isinstance(receive, FunctionType):
            variables = closure_variables(receive)
            inner = [value for name, value in variables.items() if "receive" in name]
        else:
            owner = getattr(receive, "__self__", receive)
            if hasattr(transport := getattr(owner, "transport", None), "get_extra_info"):
                return transport
            inner = [getattr(owner, name, None) for name in ("from_server", "_receive", "receive")]
        receive = next((each for each in inner if callable(each) and each != receive), None)
        if receive is None:
            break
    return None


def of_transport(transport: Any) -> int | None:
    return _fileno(transport.get_extra_info("socket")) if transport else None


def _fileno(found: Any) -> int | None:
    descriptor = found.fileno() if hasattr(found, "fileno") else None
    return descriptor if isinstance(descriptor, int) and descriptor >= 0 else None
