"""`WSGIGuardrail`, the WSGI middleware."""

import inspect
from collections.abc import Iterable
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from pydantic import Field

from guardrail._adapter.exchange import reset_current, set_current
from guardrail._config.errors import ConfigError, Problem
from guardrail._config.signatures import takes
from guardrail._core.drivers import drive
from guardrail._core.refusal import Refusal
from guardrail._isolation.servers import pool_of
from guardrail._middleware import Address, Middleware, is_same_path
from guardrail._overload.signals.servers import ServerCounts, counts_of
from guardrail._rules.rule import Limits
from guardrail._rules.settings import Settings
from guardrail._runtime.live_rules import GuardedApp
from guardrail._shared.discovery import Server
from guardrail.guard import Guard
from guardrail.wsgi._body import watched_body
from guardrail.wsgi._exchange import Exchange
from guardrail.wsgi._protocol import close_body, send_response
from guardrail.wsgi._upload import Upload
from guardrail.wsgi._waits import WsgiWaitReader


class _Arguments(Settings):
    """The signature of `WSGIGuardrail`, for type checkers."""

    app: WSGIApplication = Field(kw_only=False)
    guard: Guard | None = None


class WSGIGuardrail(Middleware):
    """Guards a WSGI app: `app.wsgi_app = WSGIGuardrail(app.wsgi_app)`.

    It takes `guard=`, or the arguments of `Guard`.
    """

    is_asgi = False
    _waits: WsgiWaitReader

    @takes(_Arguments)
    def __init__(self, app: WSGIApplication, *, guard: Guard | None = None, **options: Any) -> None:
        super().__init__(app, guard, options)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if (guarded := self._guarded) is None or self._runtime.server is None:
            guarded = self._get_ready(environ, self._address(environ))
        runtime, path = self._runtime, environ.get("PATH_INFO", "")
        if not path.isascii():
            path = path.encode("latin-1", "replace").decode(errors="replace")
        if runtime.metrics_path and is_same_path(path, runtime.metrics_path):
            return send_response(environ, start_response, self._metrics())
        method = environ.get("REQUEST_METHOD", "GET")
        name = names.of(environ) if (names := runtime.route_names) else None
        host = guarded.table.host_of(environ) if guarded.table.reads_host else ""
        if (route := guarded.router.find(method, path, name, "", host)) is None:
            result: Iterable[bytes] = self.app(environ, start_response)
            return result

        exchange = Exchange(route, method, path, environ, start_response, self._waits)
        permit, token = exchange.permit, set_current(exchange)
        try:
            if step := permit.admit():
                if isinstance(step := drive(permit, step), Refusal):
                    return exchange.refuse(step)
                if exchange.answer and (response := exchange.answer()):
                    permit.note_answer()
                    result = send_response(environ, exchange.start_response, response)
                    return watched_body(result, exchange, runtime.server is not None)
            length = environ.get("CONTENT_LENGTH")
            if (length and length != "0") or "HTTP_TRANSFER_ENCODING" in environ:
                environ["wsgi.input"] = Upload(environ["wsgi.input"], exchange, length)
            result = self.app(environ, exchange.start_response)
            if exchange.escaped:
                close_body(result)
                raise exchange.escaped
            result = watched_body(result, exchange, runtime.server is not None)
            return exchange.then_discard(result) if exchange.is_passed_on else result
        except BaseException as error:
            if (body := exchange.fail(error)) is not None:
                return body
            raise
        finally:
            reset_current(token)

    def _address(self, request: WSGIEnvironment) -> Address:
        names_itself = "SERVER_SOFTWARE" in request or "uwsgi.version" in request
        return request.get("SERVER_NAME"), request.get("SERVER_PORT"), names_itself

    def _first_request(self, request: WSGIEnvironment) -> GuardedApp:
        return self._read_routes(self.app)

    def _check_settings(self, settings: Settings) -> None:
        super()._check_settings(settings)
        problems = [
            *_asgi_only((), settings),
            *(
                p
                for text, rule in settings.rules.items()
                for p in _asgi_only(("rules", text), rule)
            ),
        ]
        if problems:
            raise ConfigError(*problems)

    def _adopt(self, guard: Guard) -> None:
        super()._adopt(guard)
        self._waits = WsgiWaitReader(self._runtime)

    def _join(self, server: Server, request: WSGIEnvironment) -> None:
        runtime = self._runtime
        runtime.watchdog.queued = queued = (counts_of(request) or ServerCounts()).queued

        def has_a_queue() -> bool:
            unaccepted = runtime.backlogs.longest()
            return bool(queued() or unaccepted) if queued else unaccepted != 0

        runtime.pool = pool_of(request)._replace(has_a_queue=has_a_queue)
        runtime.sharing.join(server, "", lambda: self._waits.read(request)[0])


def _asgi_only(path: tuple[str, ...], limits: Limits) -> Iterable[Problem]:
    if limits.response_timeout:
        yield Problem(
            (*path, "response_timeout"),
            f"{limits.response_timeout:g}s cannot work, as a WSGI handler cannot be cancelled; use "
            "Breaker(slow_call_duration=...) with max_concurrency, and the server's own time-out",
        )
    if limits.cancel_on_disconnect:
        yield Problem(
            (*path, "cancel_on_disconnect"),
            "True cannot work, as a WSGI handler cannot be cancelled; "
            "set client_timeout, and stop when guardrail.time_left() is 0",
        )
    values = {
        "rate_limit": [value for each in limits.rate_limit for value in each.given().values()],
        "priority": [limits.priority],
        "cache": [cache.per] if (cache := getattr(limits, "cache", None)) else [],
    }
    for setting, given in values.items():
        if any(map(inspect.iscoroutinefunction, given)):
            yield Problem((*path, setting), "WSGI cannot await; pass a plain function")
