"""One WSGI request. Its `start_response` is watched for its permit, and passed on unchanged."""

from collections.abc import Hashable, Iterable
from typing import Any
from wsgiref.types import StartResponse, WSGIEnvironment

from guardrail._adapter.discarding import has_a_body_to_discard
from guardrail._adapter.exchange import EXCHANGE, BaseExchange
from guardrail._cap.stalls import STALLED
from guardrail._clients import descriptors
from guardrail._core.counters import FAILURE
from guardrail._core.permit import Permit
from guardrail._core.refusal import RATE_HEADERS, SERVER_ERROR, Refusal
from guardrail._core.response import Headers, Response
from guardrail._core.route import Route
from guardrail._introspection import is_in_gevent
from guardrail._rate_limit.free_responses import Url
from guardrail._rate_limit.headers import SHOWN, rate_values, with_rate_headers
from guardrail._shared.workers import Workers
from guardrail.wsgi._discarding import may_discard, then_discard
from guardrail.wsgi._protocol import header, send_response
from guardrail.wsgi._waits import WsgiWaitReader

_LIMIT, _REMAINING, _RESET = RATE_HEADERS
_CODES = {str(code): code for code in range(100, 1000)}
_TARGET = "wsgi.url_scheme", "SCRIPT_NAME", "PATH_INFO", "QUERY_STRING", "RAW_URI", "REQUEST_URI"
_AS_HEADERS = "CONTENT_LENGTH", "REMOTE_USER", "SSL_CLIENT_CERT"
_URL_KEYS = "wsgi.url_scheme", "HTTP_HOST", "SCRIPT_NAME", "QUERY_STRING"


class Exchange(BaseExchange):
    """The `start_response` that the app gets."""

    raw: WSGIEnvironment
    blocks_a_thread = True
    response_headers: Headers = ()  # the response's, once it has started
    replacement: list[bytes] | None = None  # a stand-in's body
    _occupied: Workers | None = None  # set while it has a whole worker to itself
    _descriptor: int | None = None
    _has_started = False

    def __init__(
        self,
        route: Route,
        method: str,
        path: str,
        environ: WSGIEnvironment,
        start: StartResponse,
        waits: WsgiWaitReader,
    ) -> None:
        self.raw, self.method, self.path = environ, method, path
        self._to_server, self.waits = start, waits
        self.permit = Permit(self.choose_route(route) if route.preflight else route, self)
        self.is_special = self.is_watched = self.is_cut = False
        self.sending_since = None
        self.outer, self.inner = environ.get(EXCHANGE), ()
        environ[EXCHANGE] = self
        store = route.context.store
        # gevent's own server says that it is not multithreaded, and yet serves many at once.
        if store.shared and not environ.get("wsgi.multithread") and not is_in_gevent():
            self._occupied = workers = store.workers
            workers.table.busy[workers.index] = True

    def header(self, name: str) -> str | None:
        return header(self.raw, name)

    def header_lines(self, name: str) -> list[str]:
        return [] if (value := header(self.raw, name)) is None else [value]

    def headers(self) -> list[tuple[str, str]]:
        given = self.raw.items()
        lines = [(key[5:], value) for key, value in given if key.startswith("HTTP_")]
        return lines + [(key, self.raw[key]) for key in _AS_HEADERS if key in self.raw]

    def target(self) -> Hashable:
        return self.waits.site, *map(self.raw.get, _TARGET)

    def peer(self) -> str | None:
        return self.raw.get("REMOTE_ADDR")

    def connected_peer(self) -> str | None:
        before_proxy_fix = self.raw.get("werkzeug.proxy_fix.orig", self.raw)
        peer: str | None = before_proxy_fix.get("REMOTE_ADDR")
        return peer

    def connection(self) -> WSGIEnvironment:
        return self.raw

    def watch_transfer(self) -> "Exchange":
        if "uwsgi.version" in self.raw and not self.is_watched:
            self._descriptor = self.descriptor()  # uWSGI tells only the request's own thread
        self.is_watched = True
        return self

    def descriptor(self) -> int | None:
        if descriptors.is_multiplexed(self.raw):
            return None
        return descriptors.of_wsgi(self.raw) if self._descriptor is None else self._descriptor

    def url(self) -> Url:
        scheme, host, root, query = (self.raw.get(key, "") for key in _URL_KEYS)
        return Url(scheme, host, root, self.path, query)

    def may_wait(self) -> bool:
        return not self._occupied or self.waits.runtime.sharing.is_another_worker_free()

    def start_response(self, status: str, headers: Any, *exc_info: Any, **named: Any) -> Any:
        permit = self.permit
        code = _CODES.get(status[:3], 0)
        if self.is_special:
            if code == SERVER_ERROR and not permit.status:
                self.note_error()
            if self.escaped:
                return _write_nothing
        if code in permit.route.plain_statuses and not self.is_special:
            permit.status = code
            permit.record()
        elif code:
            if wait := self.settle(code, headers):
                wait.block()  # before the client can ask again
            permit.respond(code)
            if permit.route.stand_in and self._is_replaced(code, headers):
                return _write_nothing
        if (self.inner or SHOWN in permit.tokens) and (values := rate_values(permit, self.inner)):
            limit, left, reset = values
            ours = (_LIMIT, f"{limit}"), (_REMAINING, f"{left}"), (_RESET, f"{reset}")
            headers = with_rate_headers(headers, ours)
        self.response_headers = headers
        self._write = self._to_server(status, headers, *exc_info, **named)
        return self.write

    def write(self, chunk: bytes) -> object:
        """Sends a part of the body, in WSGI's old way."""
        if self.recorder:
            self.recorder.add(None, is_last=False)
        if chunk:
            self.permit.first_chunk()
        return self._write(chunk)

    def refuse(self, refusal: Refusal) -> Iterable[bytes]:
        self.tell_outer_guards(refusal)
        stand_in = self.stand_in_for(refusal.response.status, refusal.response.headers)
        extra = () if stand_in else self.own_headers()
        self.close()
        return self.then_discard(self.respond(stand_in or refusal.response, extra))

    def respond(self, response: Response, extra: Headers = ()) -> list[bytes]:
        """Starts a response of the guard's own, and returns its body."""
        return send_response(self.raw, self._to_server, response, extra)

    def then_discard(self, body: Iterable[bytes]) -> Iterable[bytes]:
        """Returns a refusal's body, which goes on to discard what is unread of the request's."""
        is_unread = may_discard(self.raw) and has_a_body_to_discard(self)
        return then_discard(body, self.raw, self.permit.route.context) if is_unread else body

    def fail(self, error: BaseException) -> Iterable[bytes] | None:
        """Ends the request on an error. Returns a body if that was a refusal."""
        if refusal := self.pass_on(error):
            return self.refuse(refusal)
        # Anything else is the worker being stopped, which is no fault of the route's.
        if isinstance(error, Exception):
            self.permit.record(FAILURE)
            if not self.is_cut and (stand_in := self.stand_in_for_error(error)):
                self.replacement = self.respond(stand_in)
        self.close()
        if self.replacement and isinstance(error, Exception):
            return self.replacement
        if self.is_cut and not self.permit.status and descriptors.is_multiplexed(self.raw):
            return send_response(self.raw, self._to_server, STALLED)
        return None

    def close(self) -> None:
        if workers := self._occupied:
            self._occupied, workers.table.busy[workers.index] = None, False
        BaseExchange.close(self)

    def _is_replaced(self, status: int, headers: Headers) -> bool:
        if self.is_replaced:
            return True
        if self._has_started:  # a second start, after an error, can only go to the server
            if self.recorder:
                self.recorder.add(None, is_last=True)
        elif response := self.stand_in_for(status, headers):
            self.replacement = self.respond(response)
        elif self.recorder:
            self.recorder.start(status, [*headers])
        self._has_started = True
        return self.is_replaced


def _write_nothing(chunk: bytes) -> None:
    """Stands in for the server's `write` while the app's response is dropped."""
