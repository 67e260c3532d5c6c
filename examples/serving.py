"""Starts a server on a free loopback port, for the examples that run several."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).parents[1]


@contextmanager
def server(command, log=None, /, **env):
    """Runs `python -m COMMAND`, in which {fd} is the listening socket, and yields its URL."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        descriptor, port = listener.fileno(), listener.getsockname()[1]
        process = subprocess.Popen(
            [sys.executable, "-m", *command.format(fd=descriptor).split()],
            cwd=ROOT,
            env=os.environ | env,
            stdout=log,
            stderr=log,
            pass_fds=[descriptor],
            start_new_session=True,
        )
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # a drowned server is slow to stop politely
        process.wait()
