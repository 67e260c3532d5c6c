"""One WSGI request. Its `start_response` is watched for its permit, and passed on unchanged."""

import inspect
from collections.abc import Callable
from typing import Any
from wsgiref.types import StartResponse, WSGIEnvironment

from guardrail._adapter.escaped import pass_on
from guardrail._adapter.waiting import is_in_gevent, pause_thread
from guardrail._admission.marks import PERMITS, mark_ignored
from guardrail._admission.permit import Permit
from guardrail._admission.refusal import RATE_HEADERS, Headers, Refusal
from guardrail._admission.steps import CallFunctions, Pause, Step
from guardrail._signals.wait import Wait
from guardrail._state.counters import FAILURE
from guardrail._state.workers import Workers
from guardrail.wsgi._protocol import header, send_response
from guardrail.wsgi._waits import WsgiWaitReader

_LIMIT, _REMAINING, _RESET = RATE_HEADERS


class Exchange:
    """The `Request` that the permit sees, and the `start_response` that the app gets."""

    blocks_a_thread = True

    def __init__(
        self, permit: Permit, environ: WSGIEnvironment, start: StartResponse, waits: WsgiWaitReader
    ) -> None:
        self.permit = permit
        self.environ = environ
        self.headers: Headers = ()  # the response's, once it has started
        self._to_server = start
        self._waits = waits
        self._occupied: Workers | None = None  # set while it has a whole worker to itself
        state = permit.route.state
        if state.lets_requests_wait and state.store.shared and _takes_the_whole_worker(environ):
            self._occupied = workers = state.store.workers
            workers.table.busy[workers.index] = True

    def header(self, name: str) -> str | None:
        return header(self.environ, name)

    def peer(self) -> str | None:
        return self.environ.get("REMOTE_ADDR")

    def wait(self) -> Wait | None:
        return self._waits.read(self.environ)[1]

    def has_left(self) -> bool:
        return self._waits.has_left(self.environ)

    def may_wait(self) -> bool:
        return not self._occupied or self.permit.route.state.another_worker_is_free()

    def take_steps(self, step: Refusal | Step | None) -> Refusal | None:
        """Takes the permit's steps until it has decided."""
        while not (step is None or isinstance(step, Refusal)):
            if isinstance(step, Pause):
                pause_thread(step, self.permit.route.state.store)
            elif isinstance(step, CallFunctions):
                step.results = [_result(each, self.environ) for each in step.functions]
            else:
                step.result = step.function()
            step = self.permit.admit(self, step)
        return step

    def start_response(self, status: str, headers: Any, *exc_info: Any, **named: Any) -> Any:
        self.headers = headers
        if (code := status[:3]).isdigit():
            self.permit.record(status=int(code))
        if self.permit.rate_values:
            limit, remaining, reset = self.permit.rate_values
            ours = (_LIMIT, f"{limit}"), (_REMAINING, f"{remaining}"), (_RESET, f"{reset}")
            headers = [*headers, *ours]
        return self._to_server(status, headers, *exc_info, **named)

    def refuse(self, refusal: Refusal) -> list[bytes]:
        if PERMITS in self.environ:
            mark_ignored(self.environ)  # it is no failure to the guards around this one
        self.close()
        cors = self.permit.route.state.cors
        headers = cors.headers(self.header("origin")) if cors else ()
        return send_response(self.environ, self._to_server, refusal.response, headers)

    def fail(self, error: BaseException) -> list[bytes] | None:
        """Ends the request on an error. Returns a body if that was a dependency's refusal."""
        if refusal := pass_on(error, self.permit):
            return self.refuse(refusal)
        # Anything else is the worker being stopped, which is no fault of the route's.
        if isinstance(error, Exception):
            self.permit.record(FAILURE)
        self.close()
        return None

    def close(self) -> None:
        if workers := self._occupied:
            self._occupied, workers.table.busy[workers.index] = None, False
        self.permit.release()


def _takes_the_whole_worker(environ: WSGIEnvironment) -> bool:
    # gevent's own server says that it is not multithreaded, and yet serves many requests at once.
    return not environ.get("wsgi.multithread") and not is_in_gevent()


def _result(function: Callable[[Any], object], environ: WSGIEnvironment) -> object:
    try:
        result = function(environ)
    except Exception as error:
        return error
    if inspect.iscoroutine(result):
        result.close()
        return TypeError("WSGI cannot await; pass a plain function")
    return result
