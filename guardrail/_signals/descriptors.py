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
    """The descriptor of an ASGI request's connection, under uvicorn.

    Its `receive` is a method of an object that has the transport.
    Middleware wraps it in closures and objects, which keep it under a name with "receive" in it.
    """
    for _ in range(_DEEPEST):
        if isinstance(receive, FunctionType):
            variables = closure_variables(receive)
            inner = [value for name, value in variables.items() if "receive" in name]
        else:
            owner = getattr(receive, "__self__", receive)
            if extra_info := getattr(getattr(owner, "transport", None), "get_extra_info", None):
                return _fileno(extra_info("socket"))
            inner = [getattr(owner, name, None) for name in ("from_server", "_receive", "receive")]
        receive = next((each for each in inner if callable(each) and each != receive), None)
        if receive is None:
            break
    return None


def _fileno(found: Any) -> int | None:
    descriptor = found.fileno() if hasattr(found, "fileno") else None
    return descriptor if isinstance(descriptor, int) and descriptor >= 0 else None
