"""One ASGI connection, with the test in the server's place."""

import math

import anyio

START = {"type": "http.response.start", "status": 200, "headers": []}
END = {"type": "http.response.body", "body": b""}


def chunk(body):
    return {"type": "http.response.body", "body": body, "more_body": True}


async def until(condition):
    with anyio.fail_after(30):
        while not condition():
            await anyio.sleep(0.001)


class Connection:
    def __init__(self, app, path="/", method="GET", uploading=False, **scope):
        self.app, self.sent, self.done, self.error = app, [], False, None
        self.scope = {
            "type": "http",
            "http_version": "1.1",
            "scheme": "http",
            "method": method,
            "path": path,
            "query_string": b"",
            "headers": [(b"host", b"testserver")],
            **scope,
        }
        self.cancel_scope = anyio.CancelScope()
        self._inbox, self._outbox = anyio.create_memory_object_stream(math.inf)
        if not uploading:
            self.upload(b"", more=False)

    @property
    def status(self):
        return self.sent[0]["status"] if self.sent else None

    @property
    def headers(self):
        return {name.decode(): value.decode() for name, value in self.sent[0]["headers"]}

    @property
    def unread(self):
        return self._outbox.statistics().current_buffer_used

    def upload(self, body, more=True):
        self._inbox.send_nowait({"type": "http.request", "body": body, "more_body": more})

    def leave(self):
        self._inbox.send_nowait({"type": "http.disconnect"})

    def start(self, tasks):
        tasks.start_soon(self.run)
        return self

    async def run(self):
        with self.cancel_scope, self._inbox, self._outbox:
            try:
                await self.app(self.scope, self._outbox.receive, self._send)
            except Exception as error:
                self.error = error
        self.done = True
        return self

    async def result(self):
        await until(lambda: self.done)
        return self

    async def _send(self, message):
        self.sent.append(message)
