"""Runs `app.py` on a real server, and steers it."""

import contextlib
import json
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support import servers
from tests.support.waiting import eventually

WSGI, ASGI = "tests.support.staged_app:wsgi", "tests.support.staged_app:asgi"
GUNICORN = f"{servers.GUNICORN} --no-control-socket"


class Stage:
    def __init__(self, server, folder, pool):
        self.server, self.folder, self.pool = server, folder, pool
        self.get, self.log = server.get, server.log

    def meet(self, count, but=()):
        """The pids of that many workers, each of which has then had a request."""
        pids = set()

        def enough():
            answers = self.pool.map(self.get, ["/stall"] * 2 * count)
            pids.update({answer.json() for answer in answers} - set(but))
            return len(pids) >= count

        eventually(enough, seconds=60)
        return pids

    def send(self, path):
        return self.pool.submit(self.get, path)

    def hold(self, name, path=None):
        """Returns the future answer, and the pid of the worker that the request is inside."""
        answer, entered = self._enter(name, path)
        assert entered.exists(), answer.result().text
        return answer, int(entered.read_text())

    def try_to_hold(self, name):
        """Returns the future answer, or None if the request is refused."""
        answer, entered = self._enter(name)
        return answer if entered.exists() else None

    def _enter(self, name, path=None):
        answer, entered = self.send(path or f"/hold/{name}"), self.folder / f"{name}.entered"
        eventually(lambda: entered.exists() or answer.done())
        return answer, entered

    def release(self, name):
        (self.folder / f"{name}.released").touch()

    def snapshot(self):
        return self.get("/snapshot").json()

    def configure(self, rules, **options):
        """For the workers that start from now on."""
        configure(self.folder, rules, options)

    def signal(self, number):
        os.kill(self.server.process.pid, number)


def configure(folder, rules, options):
    settings = {"adaptive": False, "rules": {"/snapshot": {"exempt": True}, **rules}, **options}
    (folder / "guard.new").write_text(json.dumps(settings))
    (folder / "guard.new").rename(folder / "guard.json")


@contextlib.contextmanager
def staged(command, app, rules, env=None, port=None, **options):
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(16) as pool:
        configure(Path(folder), rules, options)
        with servers.serve(command, app, {"STAGE": folder, **(env or {})}, port) as server:
            yield Stage(server, Path(folder), pool)
