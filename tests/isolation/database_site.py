"""An app on SQLite, whose requests keep their connections until the test lets them go."""

import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import anyio
import flask
import httpx
from fastapi import FastAPI
from fastapi.testclient import TestClient
from sqlalchemy import create_engine, exc
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.pool import AsyncAdaptedQueuePool

from guardrail import Guard, Guardrail, WSGIGuardrail
from guardrail.sqlalchemy import watch
from guardrail.testing import ManualClock
from tests.support.waiting import eventually

KINDS = "flask", "def", "async"


class Site(ExitStack):
    """It has the routes /reports and /products, and 8 connections, of which 2 are the reserve."""

    def __init__(self, kind, path, pool_timeout=60, **options):
        super().__init__()
        self.kind, self.clock, self.events = kind, ManualClock(), []
        self.guard = Guard(clock=self.clock, on_event=self.events.append, **options)
        self.unlocked = defaultdict(threading.Event, {"": threading.Event()})
        self.unlocked[""].set()
        self.catches, self._inside = False, []
        pool = {"pool_size": 3, "max_overflow": 5, "pool_timeout": pool_timeout}
        if kind == "async":
            pool["poolclass"] = AsyncAdaptedQueuePool  # the default only in later versions
            self.engine = create_async_engine(f"sqlite+aiosqlite:///{path}", **pool)
        else:
            self.engine = create_engine(f"sqlite:///{path}", **pool)
        watch(self.engine)
        self._client = self._flask() if kind == "flask" else self._fastapi()
        self.callback(self.dispose)
        self._threads = self.enter_context(ThreadPoolExecutor(64))
        self.callback(lambda: [each.set() for each in list(self.unlocked.values())])

    def get(self, route, lock=""):
        return self._client.get(f"/{route}", params={"lock": lock})

    def submit(self, route, lock=""):
        return self._threads.submit(self.get, route, lock)

    def start(self, route, count, lock="table"):
        """Returns once each of so many requests has a connection, waits for one, or has ended."""
        futures, _ = [], self.unlocked[lock]
        for _ in range(count):
            before = self._arrived()
            futures.append(self.submit(route, lock))
            eventually(lambda n=before: self._arrived() > n or futures[-1].done())
        return futures

    def warm_up(self, *routes):
        for route in routes:
            assert self.get(route).status_code == 200
        self.clock.advance(0.1)

    def set_threads(self, count):
        limiter = self._client.portal.call(anyio.to_thread.current_default_thread_limiter)
        self._client.portal.call(setattr, limiter, "total_tokens", count)

    def connections(self):
        return self.engine.pool.connect._checkouts._pool

    def held(self):
        return self.engine.pool.checkedout()

    def waiting(self):
        return sum(map(len, self.connections().queues.copy().values()))

    def isolation(self, route="reports"):
        return self.guard.snapshot().routes[f"GET /{route}"].isolation

    def dispose(self):
        if self.kind == "async":
            self._client.portal.call(self.engine.dispose)
        else:
            self.engine.dispose()

    def _arrived(self):
        """Leaves out those that are still connecting, whose use is yet to be timed."""
        with self.engine.pool.connect._checkouts._lock:
            queued = (each for queue in self.connections().queues.values() for each in queue)
            return len(self._inside) + sum(each.obstacle is not None for each in queued)

    def _query(self, lock=""):
        try:
            with self.engine.connect():
                self._inside.append(lock)
                return str(self.unlocked[lock].wait(60))
        except exc.TimeoutError:
            if self.catches:
                return "caught"
            raise

    async def _query_async(self, lock=""):
        try:
            async with self.engine.connect():
                self._inside.append(lock)
                while not self.unlocked[lock].is_set():
                    await anyio.sleep(0.005)
        except exc.TimeoutError:
            if self.catches:
                return "caught"
            raise

    def _flask(self):
        app = flask.Flask(__name__)
        for route in "reports", "products":
            app.get(f"/{route}", endpoint=route)(lambda: self._query(flask.request.args["lock"]))
        app.wsgi_app = WSGIGuardrail(app.wsgi_app, guard=self.guard)
        return httpx.Client(transport=httpx.WSGITransport(app), base_url="http://testserver")

    def _fastapi(self):
        app, is_async = FastAPI(), self.kind == "async"
        for route in "reports", "products":

            async def in_a_task(lock: str):
                return await self._query_async(lock)

            app.get(f"/{route}")(in_a_task if is_async else lambda lock: self._query(lock))
        app.add_middleware(Guardrail, guard=self.guard)
        return self.enter_context(TestClient(app))
