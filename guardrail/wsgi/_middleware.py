"""`WSGIGuardrail`, the WSGI middleware."""

import inspect
from collections.abc import Iterable
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from pydantic import Field

from guardrail._adapter.marks import PERMITS
from guardrail._adapter.middleware import Middleware, is_same_path, takes_arguments
from guardrail._config.errors import ConfigError, Problem
from guardrail._config.signatures import takes
from guardrail._core.current import current
from guardrail._core.permit import Permit
from guardrail._overload.signals.servers import ServerCounts, counts_of
from guardrail._rules.rule import Limits
from guardrail._rules.settings import Settings
from guardrail._shadow.gate import ShadowedPermit
from guardrail._shared.discovery import Server
from guardrail.guard import Guard
from guardrail.wsgi._body import watched_body
from guardrail.wsgi._exchange import Exchange
from guardrail.wsgi._protocol import send_response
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

    @takes(_Arguments)
    def __init__(self, app: WSGIApplication, *, guard: Guard | None = None, **options: Any) -> None:
        super().__init__(app, guard, options)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        guarded, path = self._guarded, environ.get("PATH_INFO", "")
        if guarded is None or self._runtime.sharing.server is None:
            names_itself = "SERVER_SOFTWARE" in environ or "uwsgi.version" in environ
            address = environ.get("SERVER_NAME"), environ.get("SERVER_PORT"), names_itself
            guarded = self._get_ready(environ, address, self.app)
        if not path.isascii():
            path = path.encode("latin-1", "replace").decode(errors="replace")
        if (scraped := self._runtime.settings.metrics_path) and is_same_path(path, scraped):
            return send_response(environ, start_response, self._metrics())
        name = names.of(environ) if (names := self._runtime.route_names) else None
        host = environ.get("HTTP_HOST", "") if guarded.table.reads_host else ""
        route = guarded.router.find(environ.get("REQUEST_METHOD", "GET"), path, name, "", host)
        if route is None:
            result: Iterable[bytes] = self.app(environ, start_response)
            return result

        permit = (ShadowedPermit if route.shadow else Permit)(route, path)
        exchange = Exchange(permit, environ, start_response, self._waits, path)
        token = current.set(exchange)
        try:
            if (step := permit.admit(exchange)) and (refusal := exchange.take_steps(step)):
                return exchange.refuse(refusal)
            environ[PERMITS] = (*environ.get(PERMITS, ()), permit)
            length = environ.get("CONTENT_LENGTH")
            if (length and length != "0") or "HTTP_TRANSFER_ENCODING" in environ:
                environ["wsgi.input"] = Upload(
                    environ["wsgi.input"], permit, exchange.transfer, length
                )
            result = self.app(environ, exchange.start_response)
            if exchange.escaped:
                getattr(result, "close", bool)()
                raise exchange.escaped
            result = watched_body(result, exchange, self._runtime.sharing.server is not None)
            return exchange.then_discard(result) if permit.is_passed_on else result
        except BaseException as error:
            if (body := exchange.fail(error)) is not None:
                return body
            raise
        finally:
            current.reset(token)

    def _check_app(self, app: Any) -> None:
        if not takes_arguments(app, 2) or inspect.iscoroutinefunction(app):
            raise ConfigError(
                "WSGIGuardrail guards WSGI apps, and this is not one; for FastAPI, Starlette or "
                "Django's ASGI handler use Guardrail"
            )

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
        self._runtime.watchdog.queued = (counts_of(request) or ServerCounts()).queued or int
        self._runtime.sharing.join(server, "", lambda: self._waits.read(request)[0])


def _asgi_only(path: tuple[str, ...], limits: Limits) -> Iterable[Problem]:
    if limits.response_timeout:
        yield Problem(
            (*path, "response_timeout"),
            f"{limits.response_timeout:g}s cannot work, as a WSGI handler cannot be cancelled; use "
            "Breaker(slow_call_duration=...) with max_concurrency, and the server's own time-out",
        )
    for limit in limits.rate_limit:
        if any(map(inspect.iscoroutinefunction, limit.given().values())):
            yield Problem((*path, "rate_limit"), "WSGI cannot await; pass a plain function")
