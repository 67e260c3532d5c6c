"""Real servers on a free loopback port, or a Unix socket, that stop with the test."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import httpx
from packaging.version import Version

from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]

# {app} is "module:attribute".
UVICORN = "uvicorn {app} --port {port} --no-access-log"
if Version(version("uvicorn")) >= Version("0.37"):
    UVICORN += " --timeout-worker-healthcheck 60"  # or a busy machine's workers are restarted
HYPERCORN = "hypercorn {app} -b 127.0.0.1:{port}"
GRANIAN = "granian {app} --port {port} --interface asgi"
GRANIAN_WSGI = "granian {app} --port {port} --interface wsgi --blocking-threads 8"
GUNICORN = "gunicorn {app} -b 127.0.0.1:{port}"
DAPHNE = "daphne -b 127.0.0.1 -p {port} {app}"
WAITRESS = "waitress --listen=127.0.0.1:{port} --threads=8 {app}"
UWSGI = "uwsgi --module {app} --http-socket 127.0.0.1:{port}"
UWSGI_ROUTER = UWSGI.replace("--http-socket", "--http")


_used_ports = set()


def free_port():
    """Never the same one twice: a server would find the counts that the last one there left."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            if (port := probe.getsockname()[1]) not in _used_ports:
                _used_ports.add(port)
                return port


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    socket_path: str | None
    log_path: Path
    _threads: threading.local = field(default_factory=threading.local)

    @property
    def client(self):
        """This thread's own, since threads that share one sometimes read from a closed socket.

        It makes a new connection for each request, so that all workers get some.
        """
        if not hasattr(self._threads, "client"):
            limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
            transport = httpx.HTTPTransport(uds=self.socket_path, limits=limits, verify=False)
            self._threads.client = httpx.Client(base_url=self.url, transport=transport, timeout=30)
        return self._threads.client

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def get(self, path, **options):
        return self.client.get(path, **options)

    def log(self):
        return self.log_path.read_text(errors="replace")

    def connect(self):
        if not self.socket_path:
            return socket.create_connection(("127.0.0.1", self.port), timeout=15)
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(15)
        try:
            connection.connect(self.socket_path)
        except OSError:
            connection.close()
            raise
        return connection

    def is_listening(self):
        assert self.process.poll() is None, f"the server ended:\n{self.log()}"
        with contextlib.suppress(OSError), self.connect():
            return True
        return False


def _program(name, *arguments):
    if name != "uwsgi":
        return [sys.executable, "-m", name, *arguments]
    quiet = "--need-app", "--disable-logging"
    return [Path(sys.executable).with_name(name), "--home", sys.prefix, *quiet, *arguments]


@contextlib.contextmanager
def serve(command, app, env=None, port=None, wait=True, cwd=ROOT):
    """Runs `python -m COMMAND`, in which {socket} asks for a Unix socket in place of {port}."""
    port = port or free_port()
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w") as log:
        socket_path = f"{folder}/s.sock" if "{socket}" in command else None
        process = subprocess.Popen(
            _program(*command.format(app=app, port=port, socket=socket_path).split()),
            cwd=cwd,
            env=os.environ | {"PYTHONPATH": str(ROOT), "XDG_RUNTIME_DIR": folder} | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            server = Server(process, port, socket_path, Path(log.name))
            if wait:
                eventually(server.is_listening, seconds=60)
            yield server
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
