"""Flask turns an exception into a 500 before any middleware sees it, so it needs a handler."""

import sys
from contextlib import suppress
from typing import Any

from guardrail._adapter.escaped import response_to
from guardrail._admission.refusal import Refused


def add_refusal_handler(app: Any) -> None:
    """Makes a Flask app respond to `Refused` with a 503. The app's own handler comes first."""
    flask = sys.modules.get("flask")
    if flask is None or not isinstance(app, flask.Flask):
        return
    handlers = app.error_handler_spec[None][None]

    def handle(error: Exception) -> Any:
        if response := response_to(error, flask.request, flask.request.method):
            return response.body, response.status, list(response.headers)
        # A group with other errors in it goes where it would have gone.
        if general := handlers.get(Exception):
            return flask.current_app.ensure_sync(general)(error)
        raise error

    with suppress(AssertionError):  # Flask takes no handler after its first request
        for kind in (Refused, ExceptionGroup):
            if kind not in handlers:
                app.register_error_handler(kind, handle)
