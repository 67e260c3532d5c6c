"""Times requests in this process, as a server would make them, with all contenders interleaved."""

import asyncio
import gc
import io
import itertools
import socket
import statistics
import sys
import time
from types import SimpleNamespace

ROUNDS, SECONDS_A_ROUND = 41, 0.02


class Connection:
    """A real loopback connection, so that a guard finds a server, shares state and reads waits."""

    def __init__(self):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = self.listener.getsockname()
        self.client = socket.create_connection(self.address)
        self.client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket, _ = self.listener.accept()
        self.transport = self  # where uvicorn's `receive` keeps its socket
        # Where waitress keeps its threads, which a guard counts as it does any WSGI server's.
        self.server = SimpleNamespace(task_dispatcher=SimpleNamespace(threads=range(8), queue=()))

    def get_extra_info(self, name):
        return self.socket if name == "socket" else None

    def is_closing(self):
        return False

    async def receive(self):
        return {"type": "http.request", "body": b"", "more_body": False}

    def refresh(self):
        """The socket's age is every request's wait, so it must stay young."""
        self.client.send(b".")
        self.socket.recv(1)

    def scope(self, path="/", client="192.0.2.1"):
        return {
            "type": "http",
            "http_version": "1.1",
            "method": "GET",
            "scheme": "http",
            "path": path,
            "root_path": "",
            "query_string": b"",
            "headers": [(b"host", b"bench"), (b"accept", b"*/*"), (b"user-agent", b"bench")],
            "server": self.address,
            "client": (client, 50000),
        }

    def environ(self):
        return {
            "REQUEST_METHOD": "GET",
            "PATH_INFO": "/",
            "SERVER_NAME": "bench",
            "SERVER_PORT": str(self.address[1]),
            "SERVER_PROTOCOL": "HTTP/1.1",
            "SERVER_SOFTWARE": "bench",
            "REMOTE_ADDR": "192.0.2.1",
            "gunicorn.socket": self.socket,
            "waitress.client_disconnected": self.is_closing,
            "wsgi.url_scheme": "http",
            "wsgi.input": io.BytesIO(),
            "wsgi.errors": sys.stderr,
        }


async def empty_asgi(scope, receive, send):
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": b""})


def asgi_requests(connection, app, scopes=None, expect=200):
    """Returns a coroutine function that makes so many requests, and checks their status."""
    scopes = itertools.cycle(scopes or [connection.scope()])

    async def send(message):
        assert message.get("status", expect) == expect, message

    async def run(count):
        receive = connection.receive
        for scope in itertools.islice(scopes, count):
            await app(scope.copy(), receive, send)

    return run


def wsgi_requests(connection, app, differences=({},)):
    environs = itertools.cycle([connection.environ() | each for each in differences])

    def start_response(status, headers, exc_info=None):
        assert status == "200 OK", status

    async def run(count):
        for environ in itertools.islice(environs, count):
            body = app(environ.copy(), start_response)
            b"".join(body)
            if hasattr(body, "close"):
                body.close()

    return run


async def microseconds(connection, contenders):
    """The median time of a request, for each contender."""
    batch, samples = 50, {name: [] for name in contenders}
    gc.collect()
    gc.freeze()  # the cost of collecting the benchmark's own data is nobody's
    for _ in range(ROUNDS):
        for name, run in contenders.items():
            spent = count = 0
            while spent < SECONDS_A_ROUND:
                connection.refresh()
                began = time.perf_counter()
                await run(batch)
                spent, count = spent + time.perf_counter() - began, count + batch
            samples[name].append(spent / count * 1e6)
            await asyncio.sleep(0)
    return {name: statistics.median(times) for name, times in samples.items()}
