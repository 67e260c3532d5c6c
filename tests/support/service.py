"""A scripted app behind either adapter, so that one scenario drives both.

`service.call(...)` runs a request to its end. `service.start(...)` leaves it inside the app, in a
queue or refused, and `finish` lets it go on.
"""

import io
import json
import threading
from contextlib import ExitStack
from dataclasses import dataclass, field
from wsgiref.util import setup_testing_defaults

import anyio
from anyio.from_thread import start_blocking_portal

from guardrail import Guard, Guardrail, WSGIGuardrail
from guardrail.testing import ManualClock
from tests.support.waiting import eventually

ADAPTERS = ("asyncio", "trio", "wsgi")


@dataclass
class Request:
    method: str
    path: str
    sent_headers: dict
    client: str | None
    prefix: str
    answer: object = 200  # a status, an exception, or a function of the scope or environ
    may_answer: threading.Event = field(default_factory=threading.Event)
    entered: bool = False
    done: bool = False
    left: bool = False
    status: int | None = None
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    response: tuple = ((), b"from the app")  # what the app sends: further headers, and its body
    error: BaseException | None = None

    @property
    def reason(self):
        return self.headers.get("guardrail-reason")

    @property
    def retry_after(self):
        return int(self.headers["retry-after"])

    def json(self):
        return json.loads(self.body)

    def finish(self, answer=None):
        self.answer = answer or self.answer
        self.may_answer.set()
        return self.result()

    def result(self):
        eventually(lambda: self.done)
        return self

    def resolve(self, raw_request):
        answer = self.answer(raw_request) if callable(self.answer) else self.answer
        if isinstance(answer, BaseException):
            raise answer
        return answer or 200


class Service:
    """It runs on a `ManualClock`, unless it is given a `guard` or `clock=None`."""

    def __init__(self, adapter, guard=None, **options):
        self.adapter = adapter
        self.clock = options.setdefault("clock", ManualClock())
        self.guard = guard or Guard(**options)
        self._requests, self._stack = [], ExitStack()
        if adapter == "wsgi":
            self.app = WSGIGuardrail(self._wsgi_app, guard=self.guard)
        else:
            self.app = Guardrail(self._asgi_app, guard=self.guard)
            self._portal = self._stack.enter_context(start_blocking_portal(adapter))

    def call(self, target="/", answer=200, takes=0, **details):
        """`target` is "/path" or "POST /path". `takes` moves the clock while the app runs."""

        def answer_late(raw_request):
            if takes:
                self.clock.advance(takes)
            return answer(raw_request) if callable(answer) else answer

        request = self._request(target, answer_late, **details)
        request.may_answer.set()
        if self.adapter == "wsgi":
            self._run_wsgi(request)
        else:
            self._portal.call(self._run_asgi, request)
        return request

    def start(self, target="/", **details):
        request, queued = self._request(target, 200, **details), self.guard.snapshot().queued
        self._requests.append(request)
        if self.adapter == "wsgi":
            threading.Thread(target=self._run_wsgi, args=[request], daemon=True).start()
        else:
            self._portal.start_task_soon(self._run_asgi, request)
        eventually(lambda: request.entered or request.done or self._has_queued(request, queued))
        return request

    def close(self):
        for request in self._requests:
            request.left = True
            request.may_answer.set()
        for request in self._requests:
            request.result()
        self._stack.close()

    def _has_queued(self, request, before):
        return self.guard.snapshot().queued > before

    def _request(self, target, answer, headers=None, client="192.0.2.1", prefix=""):
        method, path = ("GET", target) if target.startswith("/") else target.split(" ", 1)
        return Request(method, path, headers or {}, client, prefix, answer)

    def _wsgi_app(self, environ, start_response):
        request = environ["test.request"]
        request.entered = True
        request.may_answer.wait()
        status, (headers, body) = request.resolve(environ), request.response
        start_response(f"{status} Whatever", [("Content-Type", "text/plain"), *headers])
        return iter([body])

    def _run_wsgi(self, request):
        environ = {
            "REQUEST_METHOD": request.method,
            "SCRIPT_NAME": request.prefix,
            "PATH_INFO": request.path.encode().decode("latin-1"),
            "REMOTE_ADDR": request.client or "",
            "wsgi.input": io.BytesIO(),
            "test.request": request,
        }
        for name, value in request.sent_headers.items():
            environ[f"HTTP_{name.upper().replace('-', '_')}"] = value
        setup_testing_defaults(environ)

        def start_response(status, headers, exc_info=None):
            request.status = int(status[:3])
            request.headers = {name.lower(): value for name, value in headers}

        try:
            body = self.app(environ, start_response)
            request.body = b"".join(body)
            getattr(body, "close", lambda: None)()
        except Exception as error:
            request.error = error
        request.done = True

    async def _asgi_app(self, scope, receive, send):
        request = scope["test.request"]
        request.entered = True
        while not request.may_answer.is_set():
            await anyio.sleep(0.002)
        status, (headers, body) = request.resolve(scope), request.response
        raw = [
            (k.lower().encode(), v.encode()) for k, v in [("Content-Type", "text/plain"), *headers]
        ]
        await send({"type": "http.response.start", "status": status, "headers": raw})
        await send({"type": "http.response.body", "body": body})

    async def _run_asgi(self, request):
        scope = {
            "type": "http",
            "http_version": "1.1",
            "method": request.method,
            "root_path": request.prefix,
            "path": request.prefix + request.path,
            "client": (request.client, 50000) if request.client else None,
            "headers": [
                (name.lower().encode(), value.encode("latin-1"))
                for name, value in request.sent_headers.items()
            ],
            "test.request": request,
        }
        body = [{"type": "http.request"}]

        async def receive():
            while not body and not request.left:
                await anyio.sleep(0.002)
            return body.pop() if body else {"type": "http.disconnect"}

        async def send(message):
            if message["type"] == "http.response.start":
                request.status = message["status"]
                request.headers = {k.decode(): v.decode() for k, v in message["headers"]}
            request.body += message.get("body", b"")

        try:
            await self.app(scope, receive, send)
        except Exception as error:
            request.error = error
        request.done = True
