"""One WSGI request: watches `start_response`, and changes nothing."""

from collections.abc import Callable
from typing import Any
from wsgiref.types import StartResponse, WSGIEnvironment

from guardrail._admission.marks import CALLS, excuse
from guardrail._admission.permit import Permit
from guardrail._admission.refusal import RATE_HEADERS, Headers, Refusal, Reply, refused_in
from guardrail._policies.overload.backlog import Wait
from guardrail._state.counters import FAILURE
from guardrail._state.store import Store
from guardrail._state.workers import Crew

_LIMIT, _REMAINING, _RESET = RATE_HEADERS
_GONE: WSGIEnvironment = {}


def header(environ: WSGIEnvironment, name: str) -> str | None:
    value: str | None = environ.get(f"HTTP_{name.upper().replace('-', '_')}")
    return value


def send_reply(
    environ: WSGIEnvironment, start_response: StartResponse, reply: Reply, extra: Headers = ()
) -> list[bytes]:
    start_response(reply.status_line, [*reply.headers, *extra])
    return [b"" if environ.get("REQUEST_METHOD") == "HEAD" else reply.body]


class Exchange(Permit):
    """The middleware sets these five."""

    __slots__ = ("environ", "to_server", "read_wait", "crew", "headers")
    blocks_a_thread = True

    environ: WSGIEnvironment
    to_server: StartResponse
    read_wait: Callable[[WSGIEnvironment], Wait | None]
    crew: Crew | None  # set while this request has a whole worker to itself
    headers: Headers  # the response's, once it has started

    def occupy_worker(self, store: Store) -> None:
        # gevent's workers say that they are multithreaded.
        if store.shared and not self.environ.get("wsgi.multithread"):
            self.crew = crew = store.crew
            crew.roster.busy[crew.row] = True

    def close(self) -> None:
        if crew := self.crew:
            self.crew = None
            crew.roster.busy[crew.row] = False
        self.finish()
        self.environ = _GONE  # it points back here, which would wait for the collector

    def header(self, name: str) -> str | None:
        return header(self.environ, name)

    def peer(self) -> str | None:
        return self.environ.get("REMOTE_ADDR")

    def wait(self) -> Wait | None:
        return self.read_wait(self.environ)

    def may_wait(self) -> bool:
        return not self.crew or self.route.ledger.another_worker_is_free()

    def start_response(self, status: str, headers: Any, *exc_info: Any, **named: Any) -> Any:
        self.headers = headers
        if (code := status[:3]).isdigit():
            self.answered(int(code))
        if self.rate_figures and not self.route.shadow:
            limit, remaining, reset = self.rate_figures
            ours = (_LIMIT, f"{limit}"), (_REMAINING, f"{remaining}"), (_RESET, f"{reset}")
            headers = [*headers, *ours]
        return self.to_server(status, headers, *exc_info, **named)

    def refuse(self, refusal: Refusal) -> list[bytes]:
        environ, headers = self.environ, self.cors_headers()
        excuse(environ.get(CALLS, ()))
        self.close()
        return send_reply(environ, self.to_server, refusal.reply, headers)

    def raised(self, error: BaseException) -> list[bytes] | None:
        """Ends the call. Returns a body if the error is a dependency's refusal, now answered."""
        if (refused := refused_in(error)) and (refusal := self.pass_on(refused)):
            return self.refuse(refusal)
        # Anything else is the worker being stopped, which is no fault of the route's.
        if isinstance(error, Exception):
            self.settle(FAILURE)
        self.close()
        return None
