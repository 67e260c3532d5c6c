"""Exceptions that stand for an HTTP response, or for a client that has left."""

import sys
from http import HTTPStatus
from typing import Any

# By module. Quart raises Werkzeug's, and FastAPI's `HTTPException` is Starlette's.
_WITH_A_STATUS = {
    "starlette.exceptions": ["HTTPException"],
    "werkzeug.exceptions": ["HTTPException"],
    "rest_framework.exceptions": ["APIException"],
    "litestar.exceptions": ["HTTPException"],
    "falcon": ["HTTPError", "HTTPStatus"],
}
_ALWAYS_THE_CLIENTS = {
    "fastapi.exceptions": ["RequestValidationError", "WebSocketRequestValidationError"],
    "starlette.requests": ["ClientDisconnect"],
    "starlette.websockets": ["WebSocketDisconnect"],
    "litestar.exceptions": ["WebSocketDisconnect"],
    "django.http": ["Http404", "UnreadablePostError"],
    "django.http.multipartparser": ["MultiPartParserError"],
    "django.core.exceptions": ["BadRequest", "PermissionDenied", "SuspiciousOperation"],
}
_OVERLOADED = HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS


def is_about_the_client(error: Exception) -> bool:
    """Returns whether the app's framework makes a redirect or a 4xx of it, or its client left."""
    if not isinstance(error, _loaded(_WITH_A_STATUS)):
        return isinstance(error, _loaded(_ALWAYS_THE_CLIENTS))
    status = getattr(error, "status_code", None) or getattr(error, "code", None)
    return 0 < (status if isinstance(status, int) else _response_status(error)) < 500


def is_a_rejected_request(error: Exception) -> bool:
    """Returns whether it carries a provider's 4xx, as that of `raise_for_status` does."""
    status = _response_status(error)
    return 400 <= status < 500 and status not in _OVERLOADED


def _response_status(error: Exception) -> int:
    try:
        return int(error.response.status_code)  # type: ignore[attr-defined]
    except Exception:  # it has none, and may say so with an error of any kind
        return 0


def _loaded(names: dict[str, list[str]]) -> tuple[Any, ...]:
    """Returns the classes of those frameworks that the app has imported."""
    return tuple(
        getattr(sys.modules.get(module), name, ()) for module in names for name in names[module]
    )
