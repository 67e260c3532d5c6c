"""Requests with no client in between, which would tidy their paths and headers."""

import asyncio
import io
from typing import NamedTuple
from wsgiref.util import setup_testing_defaults


class Reply(NamedTuple):
    status: int
    headers: dict


def call_wsgi(app, target, root="", headers=(), **more):
    method, path = target.split(" ", 1)
    environ = {
        "REQUEST_METHOD": method,
        "SCRIPT_NAME": root,
        "PATH_INFO": path.encode().decode("latin-1"),
        "QUERY_STRING": "",
        "REMOTE_ADDR": "192.0.2.1",
        "wsgi.input": io.BytesIO(),
        **{f"HTTP_{name.upper().replace('-', '_')}": value for name, value in headers},
        **more,
    }
    setup_testing_defaults(environ)
    replies = []

    def start_response(status, headers, exc_info=None):
        replies.append(Reply(int(status[:3]), {name.lower(): value for name, value in headers}))

    body = app(environ, start_response)
    list(body)
    getattr(body, "close", lambda: None)()
    return replies[-1]


def call_asgi(app, target, root="", headers=(), **more):
    method, path = target.split(" ", 1)
    headers = [*headers, *([] if "host" in dict(headers) else [("host", "localhost")])]
    scope = {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": "1.1",
        "scheme": "http",
        "method": method,
        "root_path": root,
        "path": path,
        "raw_path": path.encode(),
        "query_string": b"",
        "client": ("192.0.2.1", 50000),
        "server": ("localhost", 80),
        "headers": [(name.encode(), value.encode()) for name, value in headers],
        "extensions": {},
        **more,
    }
    body, sent = [{"type": "http.request", "body": b""}], []

    async def receive():
        return body.pop() if body else await asyncio.Future()

    async def send(message):
        sent.append(message)

    asyncio.run(app(scope, receive, send))
    named = {name.decode().lower(): value.decode() for name, value in sent[0]["headers"]}
    return Reply(sent[0]["status"], named)
