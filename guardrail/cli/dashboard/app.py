"""The dashboard's web server, which serves the page and its metrics, and accepts overrides."""

import asyncio
import base64
import hashlib
import logging
import re
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.resources import files
from typing import Any

import uvicorn
from pydantic import BaseModel, ValidationError
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.requests import HTTPConnection, Request
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from guardrail._config.errors import ConfigError
from guardrail._routing.overrides import ONLY, Action
from guardrail.cli.dashboard.figures import figures
from guardrail.cli.dashboard.history import SAMPLE_INTERVAL, History
from guardrail.cli.overrides import Change, OverrideResult, is_own_rule
from guardrail.cli.server_discovery import ServerError
from guardrail.cli.sources import WHOLE_FLEET, Source

# Any port will do, since an SSH tunnel may change it. DNS rebinding cannot forge these names.
_LOOPBACK_HOST = re.compile(r"(?:127\.0\.0\.1|localhost|\[::1\])(?::[0-9]{1,5})?")
_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class _OverrideRequest(BaseModel):
    """The JSON body of POST /overrides."""

    server: str
    route: str
    action: Action
    lasting: str | None = None
    settings: dict[str, Any] = {}


class _AccessControlMiddleware:
    """Responds with 403 unless a request has a loopback host, no foreign origin, and the token.

    The token is in the URL because a cookie would be sent to every other port on the host.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        denial = scope["type"] != "lifespan" and self._denial_reason(scope)
        app = PlainTextResponse(denial, 403, _HEADERS) if denial else self._app
        await app(scope, receive, send)

    def _denial_reason(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        if not _LOOPBACK_HOST.fullmatch(host := headers.get("host", "")):
            return "This host name is not loopback."
        if headers.get("origin") not in (None, f"http://{host}"):
            return "This request comes from another origin."
        given = HTTPConnection(scope).query_params.get("token", "")
        if not secrets.compare_digest(given.encode(), self._token):
            return "The token is missing or wrong. Use the link that the command printed."
        return None


class Dashboard:
    """The dashboard's web server. It binds its port when created, and serves during `run`."""

    def __init__(self, source: Source, port: int = 0) -> None:
        self._source, self._history = source, History()
        self._socket = socket.create_server(("127.0.0.1", port))
        token = secrets.token_urlsafe(24)
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}/?token={token}"
        self._html, self._csp = _build_page()
        app = Starlette(
            routes=[
                Route("/", self._index),
                Route("/figures", self._metrics),
                Route("/overrides", self._override, methods=["POST"]),
            ],
            middleware=[Middleware(_AccessControlMiddleware, token=token)],
            lifespan=self._lifespan,
        )
        config = uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=1)
        self._uvicorn = uvicorn.Server(config)

    def run(self) -> None:
        with self._socket:
            self._uvicorn.run([self._socket])

    def stop(self) -> None:
        self._uvicorn.should_exit = True

    @asynccontextmanager
    async def _lifespan(self, app: Starlette) -> AsyncIterator[None]:
        """Samples the servers in the background for as long as the app runs."""

        async def keep_sampling() -> None:
            while True:
                await asyncio.sleep(SAMPLE_INTERVAL)
                try:
                    await self._sample()
                except Exception:  # the page says meanwhile that its metrics are old
                    logging.getLogger("guardrail").exception("the servers could not be read")

        await self._sample()
        sampler = asyncio.create_task(keep_sampling())
        yield
        sampler.cancel()

    async def _sample(self) -> None:
        try:
            self._history.add(await asyncio.to_thread(self._source.read))
        except ServerError as error:  # the page keeps the last sample, marked as old
            self._history.fail(str(error))

    async def _index(self, request: Request) -> Response:
        return HTMLResponse(self._html, 200, _HEADERS | {"Content-Security-Policy": self._csp})

    async def _metrics(self, request: Request) -> Response:
        after = request.query_params.get("after", "")
        since = int(after) if re.fullmatch("[0-9]{1,12}", after) else 0
        if since and since == self._history.tick:
            return _json({"tick": since, "problem": self._history.problem})
        return _json(figures(self._history, since))

    async def _override(self, request: Request) -> Response:
        try:
            body = _OverrideRequest.model_validate_json(await request.body())
            result = await asyncio.to_thread(self._apply, body)
        except ValidationError:
            return _json({"error": "give a server, a route and an action"}, 400)
        except (ConfigError, ServerError) as error:
            return _json({"error": str(error)}, 400)
        return _json(result._asdict())

    def _apply(self, body: _OverrideRequest) -> OverrideResult:
        """Applies an override. A reset also drops those on other spellings of the route."""
        override = self._source.override
        if body.action == "reset" and not body.settings:
            servers = (s for s in self._source.read().servers if body.server in (s.id, WHOLE_FLEET))
            found = {
                o.id: o for each in servers if not each.absence for o in each.snapshot.overrides
            }
            for each in found.values():
                if each.route != body.route and is_own_rule(each.route, body.route):
                    override(body.server, Change(each.route, "reset", None, {ONLY: each.id}))
        return override(body.server, Change(body.route, body.action, body.lasting, body.settings))


def _json(content: object, status: int = 200) -> Response:
    return JSONResponse(content, status, _HEADERS)


def _build_page() -> tuple[str, str]:
    """Returns the HTML with its CSS and scripts inlined, and a CSP that allows only those."""

    def read(*names: str) -> str:
        return "".join((files("guardrail.cli.dashboard") / n).read_text("utf-8") for n in names)

    def hash_source(source: str) -> str:
        digest = hashlib.sha256(source.encode()).digest()
        return f"'sha256-{base64.b64encode(digest).decode()}'"

    style, script = read("page.css"), read("charts.js", "overrides.js", "page.js")
    html = read("page.html").replace("/* style */", style).replace("/* script */", script)
    csp = (
        f"default-src 'none'; style-src {hash_source(style)}; script-src {hash_source(script)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    )
    return html, csp
