"""Sharing holds, and stays small, with many routes, many workers and little memory."""

import signal
import sys
import threading
from collections import Counter
from contextlib import contextmanager

import psutil
import pytest

from guardrail import Breaker, Guard, RateLimit
from guardrail._core.counters import claim_counters
from guardrail._shared.discovery import ListeningSocket, Server
from guardrail._shared.shared import SharedStore
from tests.support.stage import GUNICORN, WSGI, staged
from tests.support.tables import PatternTable

pytestmark = pytest.mark.usefixtures("state_dir")

MEGABYTE = 2**20
FAILED = "state cannot be shared"
WATCHFUL = {"breaker": Breaker(slow_call_duration=1), "rate_limit": RateLimit("9/s", per="client")}


def table_of(count):
    return PatternTable(f"GET /area{n}/items/{{id}}" for n in range(count))


def serve_all(router, count):
    for number in range(count):
        router.find("GET", f"/area{number}/items/7")


@pytest.mark.parametrize(("routes", "workers"), [(500, 8), (10, 32)])
def test_a_full_cap_and_a_spent_quota_hold_through_a_reload_under_load(routes, workers):
    rules = {f"/area{n}": {"breaker": {"slow_call_duration": 60}} for n in range(routes)}
    rules["/hold/*"] = {"max_concurrency": 2}
    rules["/quota"] = {"rate_limit": {"rate": "5/day", "per": "client"}}
    with staged(f"{GUNICORN} -w {workers} --preload", WSGI, rules) as stage:
        list(stage.pool.map(stage.get, [f"/area{n}" for n in range(routes)]))
        assert [stage.get("/quota").status_code for _ in range(6)] == [200] * 5 + [429]
        held = [stage.hold(name)[0] for name in "ab"]
        stage.release("late")
        old = {worker.pid for worker in psutil.Process(stage.server.process.pid).children()}
        statuses, done = Counter(), threading.Event()

        def load():
            while not done.is_set():
                for path in "/quota", "/hold/late":
                    statuses[path, stage.get(path).status_code] += 1

        clients = [stage.pool.submit(load) for _ in range(4)]
        try:
            stage.signal(signal.SIGHUP)
            stage.meet(workers // 2, but=old)
        finally:
            done.set()
        for client in clients:
            client.result()
        assert not any(each.done() for each in held)
        assert set(statuses) == {("/quota", 429), ("/hold/late", 503)}
        assert FAILED not in stage.log()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces this limit")
def test_workers_share_in_a_gigabyte_of_address_space_and_leave_most_to_the_app(tmp_path):
    config = tmp_path / "config.py"
    config.write_text("import resource\nresource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))\n")
    rules = {"/quota": {"rate_limit": {"rate": "3/hour", "per": "client"}}}
    with staged(f"{GUNICORN} -w 4 -c {config}", WSGI, rules) as stage:
        stage.meet(4)
        answers = stage.pool.map(stage.get, ["/quota"] * 20)
        assert Counter(each.status_code for each in answers) == {200: 3, 429: 17}
        assert stage.get("/allocate/700").status_code == 200
        assert len(stage.snapshot()["workers"]) == 4


def test_2000_routes_in_32_workers_fit_dockers_shared_memory_also_after_a_reload(join, root):
    """A tenth of the routes are served, and what they take is counted ten times."""

    def size():
        return next(root.glob("*/state")).stat().st_blocks * 512

    def serve_in(stores):
        for store in stores:
            for route, _ in runtime.binder.breakers._circuits:
                claim_counters(store, route)
            assert store.trouble is None
        return size()

    runtime, old = Guard(**WATCHFUL)._runtime, [join() for _ in range(32)]
    runtime.use(old[0], None)
    router = runtime.app(table_of(200)).router
    serve_all(router, 1)
    fixed = size()
    serve_all(router, 200)
    before = serve_in(old)
    assert fixed + 10 * (before - fixed) < 60 * MEGABYTE

    new = [join() for _ in range(32)]  # as on SIGHUP, they start before the old ones end
    for store in old:
        store.close()
    new[0].reap()
    assert serve_in(new) == before


@contextmanager
def counted_calls():
    """Counts Python's calls and C's, which unlike time is the same in every run."""
    calls = Counter()
    sys.setprofile(lambda frame, event, argument: calls.update([event]))
    try:
        yield calls
    finally:
        sys.setprofile(None)


def joined_runtime(routes):
    runtime = Guard(name=f"routes-{routes}", max_concurrency=9, **WATCHFUL)._runtime
    runtime.sharing.join(Server(ListeningSocket("127.0.0.1", 8000, 1)), "", lambda: "none")
    serve_all(runtime.app(table_of(routes)).router, routes)
    return runtime


def joining(runtime):
    SharedStore.join(runtime.sharing.store.identity, runtime.server.run_id(), 0).close()


def idling(runtime):
    runtime.background._due = dict.fromkeys(runtime.background._due, 0)
    runtime.sharing.store.workers.table.next_liveness_check = 0
    runtime.background.tick()


def forking(runtime):
    runtime.after_fork()


@pytest.mark.parametrize("work", [joining, idling, forking])
def test_the_work_is_the_same_for_2000_routes_as_for_10(work):
    calls = []
    for routes in 10, 2000:
        runtime = joined_runtime(routes)
        runtime.background.tick()
        with counted_calls() as counted:
            work(runtime)
        runtime.sharing.leave()
        calls.append(counted.total())
    assert calls[1] < 2 * calls[0]


def test_a_worker_binds_only_the_routes_that_it_serves():
    first, second = joined_runtime(50), Guard(**WATCHFUL)._runtime
    store = SharedStore.join(first.sharing.store.identity, first.sharing._rules.server.run_id(), 0)
    second.use(store, None)
    serve_all(second.app(table_of(50)).router, 3)
    assert (len(first.binder.breakers._circuits), len(second.binder.breakers._circuits)) == (50, 3)
    store.close()
    first.sharing.leave()
