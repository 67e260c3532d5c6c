"""The dashboard's web server: one page, the figures, and the overrides."""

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
from guardrail._runtime.overrides import Action
from guardrail.cli.changes import change
from guardrail.cli.dashboard.history import STEP, History
from guardrail.cli.servers import ServerError, the_server

# Any port will do, since an SSH tunnel may change it. DNS rebinding cannot forge these names.
_LOOPBACK = re.compile(r"(?:127\.0\.0\.1|localhost|\[::1\])(?::[0-9]{1,5})?")
_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class _Order(BaseModel):
    server: str
    route: str
    action: Action
    lasting: str | None = None
    settings: dict[str, Any] = {}


class _Doorman:
    """The token is in the URL, not in a cookie, which every other port on the host would get."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        objection = scope["type"] != "lifespan" and self._objection(scope)
        app = PlainTextResponse(objection, 403, _HEADERS) if objection else self._app
        await app(scope, receive, send)

    def _objection(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        if not _LOOPBACK.fullmatch(host := headers.get("host", "")):
            return "This host name is not loopback."
        if headers.get("origin") not in (None, f"http://{host}"):
            return "This request comes from another origin."
        given = HTTPConnection(scope).query_params.get("token", "")
        if not secrets.compare_digest(given.encode(), self._token):
            return "The token is missing or wrong. Use the link that the command printed."
        return None


class Dashboard:
    """Listens from the moment it is made, and answers once it runs."""

    def __init__(self, port: int = 0, wanted: str | None = None) -> None:
        self._wanted, self._history = wanted, History(wanted)
        self._socket = socket.create_server(("127.0.0.1", port))
        token = secrets.token_urlsafe(24)
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}/?token={token}"
        self._html, self._policy = _page()
        app = Starlette(
            routes=[
                Route("/", self._index),
                Route("/figures", self._figures),
                Route("/overrides", self._override, methods=["POST"]),
            ],
            middleware=[Middleware(_Doorman, token=token)],
            lifespan=self._sampling,
        )
        config = uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=1)
        self._server = uvicorn.Server(config)

    def run(self) -> None:
        with self._socket:
            self._server.run([self._socket])

    def stop(self) -> None:
        self._server.should_exit = True

    @asynccontextmanager
    async def _sampling(self, app: Starlette) -> AsyncIterator[None]:
        async def keep_sampling() -> None:
            while True:
                await asyncio.sleep(STEP)
                try:
                    self._history.sample()
                except Exception:  # the page says meanwhile that its figures are old
                    logging.getLogger("guardrail").exception("the servers could not be read")

        self._history.sample()
        sampler = asyncio.create_task(keep_sampling())
        yield
        sampler.cancel()

    async def _index(self, request: Request) -> Response:
        return HTMLResponse(self._html, 200, _HEADERS | {"Content-Security-Policy": self._policy})

    async def _figures(self, request: Request) -> Response:
        after = request.query_params.get("after", "")
        since = int(after) if re.fullmatch("[0-9]{1,12}", after) else 0
        return JSONResponse(self._history.figures(since), 200, _HEADERS)

    async def _override(self, request: Request) -> Response:
        try:
            order = _Order.model_validate_json(await request.body())
            with the_server(order.server) as server:
                if self._wanted is not None and not server.goes_by(self._wanted):
                    raise ServerError("this dashboard was started for another server")
                result = change(server, order.route, order.action, order.lasting, order.settings)
        except ValidationError:
            return JSONResponse({"error": "give a server, a route and an action"}, 400, _HEADERS)
        except (ConfigError, ServerError) as error:
            return JSONResponse({"error": str(error)}, 400, _HEADERS)
        return JSONResponse(result._asdict(), 200, _HEADERS)


def _page() -> tuple[str, str]:
    """The page with its style and scripts inside, and a policy that lets only those run."""

    def read(*names: str) -> str:
        return "".join((files("guardrail.cli.dashboard") / n).read_text("utf-8") for n in names)

    def digest(source: str) -> str:
        return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"

    style, script = read("page.css"), read("charts.js", "overrides.js", "page.js")
    html = read("page.html").replace("/* style */", style).replace("/* script */", script)
    policy = (
        f"default-src 'none'; style-src {digest(style)}; script-src {digest(script)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    )
    return html, policy
