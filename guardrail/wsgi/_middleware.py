"""`WSGIGuardrail`, the WSGI middleware."""

import inspect
import time
from collections.abc import Callable, Iterable
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from pydantic import Field

from guardrail._adapter.middleware import Joining, Mount, takes_arguments
from guardrail._adapter.waiting import pause_thread
from guardrail._admission.marks import CALLS
from guardrail._admission.refusal import Refusal
from guardrail._admission.steps import Ask, Pause, Step
from guardrail._config.errors import ConfigError, Problem
from guardrail._config.rule import Limits
from guardrail._config.settings import Settings
from guardrail._config.signatures import takes
from guardrail._policies.overload.backlog import Wait
from guardrail._routing.tables import find_framework
from guardrail._runtime.runtime import Door
from guardrail._signals import descriptors, tcp
from guardrail._signals.header import wait_from_stamp
from guardrail._state.discovery import wsgi_server
from guardrail.guard import Guard
from guardrail.wsgi._body import guarded
from guardrail.wsgi._exchange import Exchange, header, send_reply
from guardrail.wsgi._flask import teach_flask
from guardrail.wsgi._upload import Upload


class _Arguments(Settings):
    """The signature of `WSGIGuardrail`, for type checkers."""

    app: WSGIApplication = Field(kw_only=False)
    guard: Guard | None = None


class WSGIGuardrail(Mount):
    """Guards a WSGI app: `app.wsgi_app = WSGIGuardrail(app.wsgi_app)`.

    It takes `guard=`, or the arguments of `Guard`.
    """

    @takes(_Arguments)
    def __init__(self, app: WSGIApplication, *, guard: Guard | None = None, **options: Any) -> None:
        super().__init__(app, guard, options)
        teach_flask(find_framework(app))

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        door, path = self._door, environ.get("PATH_INFO", "")
        if not path.isascii():
            path = path.encode("latin-1", "replace").decode(errors="replace")
        if door is None or not door.is_plain:
            door = (self._membership.server and door) or self._arrive(environ)
            if self._gate.is_scrape(path):
                return send_reply(environ, start_response, self._metrics())
        if (route := door.router.find(environ.get("REQUEST_METHOD", "GET"), path)) is None:
            result: Iterable[bytes] = self.app(environ, start_response)
            return result

        exchange = Exchange()
        exchange.begin(route)
        exchange.environ = environ
        exchange.to_server = start_response
        exchange.read_wait = self._read_wait
        exchange.crew = None
        exchange.headers = ()
        if route.ledger.lets_requests_wait:
            exchange.occupy_worker(route.ledger.store)
        try:
            if (step := exchange.enter()) and (refusal := _follow(exchange, step)):
                return exchange.refuse(refusal)
            environ[CALLS] = environ.get(CALLS, ()) + (exchange,)  # noqa: RUF005 - it is faster
            length = environ.get("CONTENT_LENGTH")
            if (length and length != "0") or "HTTP_TRANSFER_ENCODING" in environ:
                environ["wsgi.input"] = Upload(environ["wsgi.input"], exchange, length)
            result = self.app(environ, exchange.start_response)
            return guarded(result, exchange, self._membership.server is not None)
        except BaseException as error:
            if answer := exchange.raised(error):
                return answer
            raise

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

    def _arrive(self, environ: WSGIEnvironment) -> Door:
        """Until a real server has been joined."""
        door = self._door or self._open_door(self.app)
        # Test clients do not name their software.
        is_real = "SERVER_SOFTWARE" in environ or "uwsgi.version" in environ
        if is_real or not self._is_prepared():
            self._prepare(lambda: self._find_server(environ) if is_real else None)
        return door

    def _find_server(self, environ: WSGIEnvironment) -> Joining:
        return wsgi_server(environ.get("SERVER_PORT")), "", self._best_wait(environ)[0]

    def _read_wait(self, environ: WSGIEnvironment) -> Wait | None:
        signal, wait = self._best_wait(environ)
        if signal != self._membership.signal:
            self._membership.note_signal(signal)
        return wait

    def _best_wait(self, environ: WSGIEnvironment) -> tuple[str, Wait | None]:
        name = self._gate.settings.request_start_header
        if name and (wait := wait_from_stamp(header(environ, name) or "", time.time())):
            return "header", wait
        descriptor = descriptors.of_wsgi(environ) if tcp.AVAILABLE else None
        wait = None if descriptor is None else tcp.wait_of_descriptor(descriptor)
        return "socket" if wait else "none", wait


def _asgi_only(path: tuple[str, ...], limits: Limits) -> Iterable[Problem]:
    if limits.response_timeout:
        yield Problem(
            (*path, "response_timeout"),
            f"{limits.response_timeout:g}s cannot work, as a WSGI handler cannot be cancelled; use "
            "Breaker(slow_call_duration=...) with max_concurrency, and the server's own time-out",
        )
    for limit in limits.rate_limit:
        if inspect.iscoroutinefunction(limit.per) or inspect.iscoroutinefunction(limit.cost):
            yield Problem((*path, "rate_limit"), "WSGI cannot await; pass a plain function")


def _follow(exchange: Exchange, step: Step) -> Refusal | None:
    while True:
        if step is None or isinstance(step, Refusal):
            return step
        if isinstance(step, Pause):
            pause_thread(step, exchange.route.ledger.store)
            step = step.then()
        elif isinstance(step, Ask):
            step = step.then([_answer(each, exchange.environ) for each in step.functions])
        else:
            step = step.then(step.function())


def _answer(function: Callable[[Any], object], environ: WSGIEnvironment) -> object:
    try:
        answer = function(environ)
    except Exception as error:
        return error
    if inspect.iscoroutine(answer):
        answer.close()
        return TypeError("WSGI cannot await; pass a plain function")
    return answer
