"""One WSGI request. Its `start_response` is watched for its permit, and passed on unchanged."""

from collections.abc import Iterable
from typing import Any
from wsgiref.types import StartResponse, WSGIEnvironment

from guardrail._adapter.discarding import has_a_body_to_discard
from guardrail._adapter.escaped import note_own_answer, pass_on, tell_outer_guards
from guardrail._adapter.taking_steps import take
from guardrail._adapter.waiting import is_in_gevent, pause_thread
from guardrail._cap.stalls import Transfer
from guardrail._clients import descriptors
from guardrail._core.counters import FAILURE
from guardrail._core.permit import Permit
from guardrail._core.refusal import RATE_HEADERS, Refusal
from guardrail._core.response import Headers
from guardrail._core.waits import Pause, Step
from guardrail._overload.signals.wait import QueueWait
from guardrail._rate_limit.free_responses import Url, is_free
from guardrail._rate_limit.headers import with_rate_headers
from guardrail._shared.workers import Workers
from guardrail.wsgi._discarding import may_discard, then_discard
from guardrail.wsgi._protocol import header, send_response
from guardrail.wsgi._waits import WsgiWaitReader

_LIMIT, _REMAINING, _RESET = RATE_HEADERS
_URL_KEYS = "wsgi.url_scheme", "HTTP_HOST", "SCRIPT_NAME", "QUERY_STRING"


class Exchange:
    """The `Request` that the permit sees, and the `start_response` that the app gets."""

    blocks_a_thread = has_client = True
    transfer: Transfer | None = None
    escaped: BaseException | None = None
    _wait: QueueWait | None = None

    def __init__(
        self,
        permit: Permit,
        environ: WSGIEnvironment,
        start: StartResponse,
        waits: WsgiWaitReader,
        path: str,
    ) -> None:
        self.permit = permit
        self.environ, self._path = environ, path
        self.headers: Headers = ()  # the response's, once it has started
        self._to_server = start
        self._waits = waits
        self._occupied: Workers | None = None  # set while it has a whole worker to itself
        if permit.route.cuts_stalls:
            self.transfer = Transfer(*descriptors.finder_for_wsgi(environ))
        state = permit.route.state
        if state.store.shared and _takes_the_whole_worker(environ):
            self._occupied = workers = state.store.workers
            workers.table.busy[workers.index] = True

    @property
    def raw(self) -> WSGIEnvironment:
        return self.environ

    def target(self) -> tuple[str, str]:
        return self.environ.get("REQUEST_METHOD", "GET"), self._path

    def header(self, name: str) -> str | None:
        return header(self.environ, name)

    def header_lines(self, name: str) -> list[str]:
        return [] if (value := header(self.environ, name)) is None else [value]

    def peer(self) -> str | None:
        return self.environ.get("REMOTE_ADDR")

    def connected_peer(self) -> str | None:
        before_proxy_fix = self.environ.get("werkzeug.proxy_fix.orig", self.environ)
        peer: str | None = before_proxy_fix.get("REMOTE_ADDR")
        return peer

    def wait(self) -> QueueWait | None:
        self._wait = self._wait or self._waits.read(self.environ)[1]
        return self._wait

    def has_left(self) -> bool:
        return self._waits.has_left(self.environ)

    def may_wait(self) -> bool:
        return not self._occupied or self.permit.route.state.another_worker_is_free()

    def take_steps(self, step: Refusal | Step | None) -> Refusal | None:
        """Takes the permit's steps until it has decided."""
        while not (step is None or isinstance(step, Refusal)):
            if isinstance(step, Pause):
                pause_thread(step, self.permit.route.state.store)
            else:
                take(step, self.environ)
            step = self.permit.admit(self, step)
        return step

    def start_response(self, status: str, headers: Any, *exc_info: Any, **named: Any) -> Any:
        permit, self.headers = self.permit, headers
        if self.escaped:
            return len
        if (code := status[:3]).isdigit():
            if permit.saw_a_refusal:
                note_own_answer(permit, int(code))
            if int(code) in permit.route.free_statuses:
                self._refund_if_free(int(code))
            if permit.counts_by_status and (step := permit.refund(True, status=int(code))):
                take(step, self.environ)  # before the client can ask again
            permit.record(status=int(code))
        if permit.rate_values:
            limit, remaining, reset = permit.rate_values
            ours = (_LIMIT, f"{limit}"), (_REMAINING, f"{remaining}"), (_RESET, f"{reset}")
            headers = with_rate_headers(headers, ours)
        self._write = self._to_server(status, headers, *exc_info, **named)
        return self.write

    def write(self, chunk: bytes) -> object:
        """WSGI's old way to send a body."""
        if chunk:
            self.permit.first_chunk(self)
        return self._write(chunk)

    def refuse(self, refusal: Refusal) -> Iterable[bytes]:
        environ, state = self.environ, self.permit.route.state
        tell_outer_guards(environ)
        self.close()
        headers = state.cors.headers(self.header("origin")) if state.cors else ()
        return self.then_discard(send_response(environ, self._to_server, refusal.response, headers))

    def then_discard(self, body: Iterable[bytes]) -> Iterable[bytes]:
        """A refusal's body, which goes on to discard what is unread of the request's."""
        is_unread = may_discard(self.environ) and has_a_body_to_discard(self)
        return then_discard(body, self.environ, self.permit.route.state) if is_unread else body

    def fail(self, error: BaseException) -> Iterable[bytes] | None:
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

    def _refund_if_free(self, status: int) -> None:
        environ, permit = self.environ, self.permit
        scheme, host, root, query = (environ.get(key, "") for key in _URL_KEYS)
        url = Url(scheme, host, root, self._path, query)
        is_so = is_free(status, self.headers, url, permit.route.has_handler)
        if is_so and (step := permit.refund(is_awaited=True)):
            take(step, self.environ)


def _takes_the_whole_worker(environ: WSGIEnvironment) -> bool:
    # gevent's own server says that it is not multithreaded, and yet serves many requests at once.
    return not environ.get("wsgi.multithread") and not is_in_gevent()
