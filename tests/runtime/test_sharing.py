"""When the file cannot be used, a guard says so once, counts per process, and comes back."""

import errno
import os
import shutil
import subprocess
import sys
import textwrap
from collections import Counter
from concurrent.futures import wait
from contextlib import ExitStack, closing, suppress

import httpx
import pytest

from guardrail import Guard
from guardrail._shared import discovery, file
from guardrail._shared.discovery import ListeningSocket, Server
from guardrail.events import StoreFailed, StoreRecovered
from tests.support.permits import From, admit, permit_for
from tests.support.servers import ROOT, UVICORN
from tests.support.service import Service
from tests.support.stage import ASGI, GUNICORN, WSGI, staged
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("state_dir")

SERVER = Server(ListeningSocket("127.0.0.1", 8000, inode=1))
FAILED = "state cannot be shared between workers"
CAP_OF_ONE = {"/hold/*": {"max_concurrency": 1}}


class Worker(Service):
    """A guard that has joined as one worker of `SERVER`."""

    def __init__(self, server=SERVER, **options):
        self.events = []
        guard = Guard(max_concurrency=1, on_event=self.events.append, **options)
        guard._runtime.background.start = lambda: None  # tests do its work, with `sharing.check()`
        self.sharing = guard._runtime.sharing
        super().__init__("wsgi", guard)
        self.sharing.join(server, "", lambda: "none")

    @property
    def news(self):
        return [type(e) for e in self.events if isinstance(e, StoreFailed | StoreRecovered)]

    def recovers(self):
        return eventually(lambda: self.sharing.check() or StoreRecovered in self.news)


@pytest.fixture
def worker(monkeypatch):
    with ExitStack() as stack:

        def start(same_process=False, **options):
            if not same_process:
                for counter in ("_built", "_joined"):
                    monkeypatch.setattr(f"guardrail._runtime.sharing.{counter}", Counter())
            worker = Worker(**options)
            stack.callback(worker.sharing.leave)
            return stack.enter_context(closing(worker))

        yield start


def share_a_cap(first, second):
    held = first.start()
    assert held.entered
    answer = second.call()
    held.finish()
    return answer.status == 503


def keeps_its_own_cap(worker):
    return share_a_cap(worker, worker)


@pytest.mark.parametrize("name", [None, "shop"])
def test_two_guards_in_one_process_count_apart_and_each_shares_with_its_twin(worker, name):
    options = {"name": name} if name else {}
    first, second = worker(**options), worker(same_process=True, **options)
    first_twin, second_twin = worker(**options), worker(same_process=True, **options)
    assert not share_a_cap(first, second)
    assert share_a_cap(first, first_twin) and share_a_cap(second, second_twin)
    assert not share_a_cap(first, second_twin)


def test_a_name_settles_a_server_whose_address_is_unknown(worker, caplog):
    unknown = Server(None)
    assert not share_a_cap(worker(server=unknown), worker(server=unknown))
    assert "the server's address is unknown; set name=" in caplog.text
    shop = worker(server=unknown, name="shop")
    assert share_a_cap(shop, worker(server=unknown, name="shop"))
    assert not share_a_cap(shop, worker(server=unknown, name="blog"))


def test_guards_under_test_clients_make_no_file_and_share_nothing(guarded, state_dir):
    first, second = (guarded(max_concurrency=1, name="shop", clock=None) for _ in range(2))
    assert not share_a_cap(first, second)
    assert not list(state_dir.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="start times are read from /proc")
def test_a_restarted_container_is_another_run_although_its_master_has_the_same_id(monkeypatch):
    before = SERVER.run_id()
    assert SERVER.run_id() == before
    monkeypatch.setattr(discovery, "started_at", lambda pid: "later")
    assert SERVER.run_id() != before


def test_a_missing_folder_is_reported_once_and_used_when_it_appears(worker, state_dir):
    state_dir.rmdir()
    first, second = worker(), worker()
    for _ in range(3):
        first.sharing.check()
    assert first.news == [StoreFailed] and str(state_dir) in first.events[0].problem
    assert keeps_its_own_cap(first) and not share_a_cap(first, second)
    state_dir.mkdir()
    assert first.recovers() and second.recovers() and share_a_cap(first, second)


def test_a_worker_that_stops_while_it_joins_delays_the_next_one_only_for_so_long(worker):
    first = worker()
    with first.sharing.store.folder.locked(exclusively=True):
        second = worker()
        assert second.news == [StoreFailed] and keeps_its_own_cap(second)
    assert second.recovers() and share_a_cap(first, second)


def test_a_disk_that_fills_up_later_keeps_new_caps_local_and_steady_until_there_is_room(
    worker, monkeypatch
):
    def no_space(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    first, second = worker(), worker()
    with monkeypatch.context() as patch:
        patch.setattr(file, "reserve", no_space)
        held = first.start()
        for _ in range(3):
            first.sharing.check()
            assert first.call().status == 503
        assert first.news == [StoreFailed]
        held.finish()
    assert first.recovers() and share_a_cap(first, second)


def overwrite(path, offset, size):
    with open(path, "r+b") as state:
        state.seek(offset)
        state.write(b"\xff" * size)


DAMAGE = {
    "header": lambda folder: overwrite(folder / "state", 0, 64),
    "records": lambda folder: overwrite(folder / "state", 4096, 300_000),
    "file-removed": lambda folder: (folder / "state").unlink(),
    "folder-removed": lambda folder: shutil.rmtree(folder.parent.rename(folder.parents[1] / "x")),
}


@pytest.fixture(scope="module")
def long_lived(tmp_path_factory):
    folder = tmp_path_factory.mktemp("state")
    env = {"GUARDRAIL_STATE_DIR": str(folder)}
    with staged(f"{GUNICORN} -w 2 --threads 4 --preload", WSGI, CAP_OF_ONE, env) as stage:
        yield stage, stage.meet(2), folder


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_under_load_kills_no_worker_and_they_share_again(long_lived, damage):
    stage, pids, state_dir = long_lived
    earlier = stage.log().count(FAILED)
    # After the last damage, a worker keeps the other's slot free for a moment.
    held = eventually(lambda: stage.try_to_hold(damage))
    load = [stage.send("/other") for _ in range(60)]
    load[10].result()
    DAMAGE[damage](next(state_dir.glob("*/*")))
    assert {answer.result().status_code for answer in load} == {200}

    eventually(lambda: stage.log().count("store is in use again") == earlier + 2)
    stage.release(damage)
    assert held.result().status_code == 200
    assert stage.log().count(FAILED) == earlier + 2
    assert {worker["pid"] for worker in stage.snapshot()["workers"]} == pids
    eventually(lambda: stage.snapshot()["in_flight"] == 0)


def run_python(code, *launcher):
    command = [*launcher, sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)


@pytest.mark.skipif(sys.platform != "linux", reason="signal handlers are read from /proc")
def test_joining_leaves_the_handling_of_bus_errors_alone():
    result = run_python("""
        import re
        from guardrail._shared.shared import SharedStore

        def caught():
            return re.search("SigCgt:.*", open("/proc/self/status").read())[0]

        before, store = caught(), SharedStore.join("shop", "run", 0)
        print(caught() == before)
    """)
    assert result.stdout == "True\n", result.stderr


@pytest.mark.parametrize("size", [0, 4096])
def test_a_file_that_is_cut_short_between_requests_is_left_before_it_is_touched(worker, root, size):
    first, second = worker(), worker()
    assert share_a_cap(first, second)
    os.truncate(next(root.glob("*/state")), size)
    for each in first, second:
        each.sharing.check()
    assert first.recovers() and second.recovers() and share_a_cap(first, second)


def test_a_file_that_is_cut_short_under_load_costs_at_most_the_workers(root):
    with staged(f"{GUNICORN} -w 2 --threads 4 --preload", WSGI, CAP_OF_ONE) as stage:
        stage.meet(2)
        load = [stage.send("/other") for _ in range(60)]
        load[10].result()
        os.truncate(next(root.glob("*/state")), 0)
        wait(load)

        def share_again():
            with suppress(httpx.TransportError):
                stage.meet(2)
                return len(stage.snapshot()["workers"]) == 2

        eventually(share_again, seconds=60)
        stage.hold("a")
        assert {stage.get("/hold/b").status_code for _ in range(10)} == {503}


@pytest.mark.parametrize(
    ("options", "problem"),
    [("ro", "Read-only"), ("size=4k", "No space")],
    ids=["read-only", "full"],
)
def test_a_real_disk_that_is_unfit_is_reported_once_and_limits_still_hold(options, problem):
    mount = f'mount -t tmpfs -o {options} tmpfs "$GUARDRAIL_STATE_DIR" && exec "$@"'
    launcher = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or run_python("", *launcher).returncode:
        pytest.skip("this user cannot mount a file system in a namespace of its own")
    code = """
        from guardrail import RateLimit
        from tests.runtime.test_sharing import Worker

        worker = Worker(rate_limit=RateLimit("2/hour", per="client"))
        for _ in range(4):
            print(worker.call().status, end=" ")
            worker.sharing.check()
    """
    result = run_python(code, *launcher)
    assert (result.stdout, result.returncode) == ("200 200 429 429 ", 0), result.stderr
    assert result.stderr.count(FAILED) == 1 and problem in result.stderr


def test_without_fcntl_the_package_imports_says_so_once_and_counts_per_process():
    result = run_python("""
        import os, socket, sys
        import asyncio, anyio, pydantic, subprocess  # these choose their ways by the real platform

        sys.modules["fcntl"] = sys.modules["resource"] = None
        for name in ("fork", "register_at_fork", "geteuid", "mkfifo", "pread", "O_NOFOLLOW"):
            delattr(os, name)
        import guardrail, guardrail.metrics, guardrail.testing

        def app(environ, start_response):
            start_response("200 OK", [])
            return [b""]

        app = guardrail.WSGIGuardrail(app, rate_limit=guardrail.RateLimit("2/hour", per="client"))
        for _ in range(3):
            environ = {"SERVER_SOFTWARE": "waitress", "PATH_INFO": "/", "REMOTE_ADDR": "192.0.2.1"}
            app(environ, lambda status, headers: print(status[:3], end=" "))
        print(app.guard.snapshot().shared)
    """)
    assert result.stdout == "200 200 429 False\n", result.stderr
    assert result.stderr.count(FAILED) == 1 and "no fcntl" in result.stderr
    assert "counts per process;" in result.stderr and "Traceback" not in result.stderr


def test_a_real_server_with_a_planted_folder_serves_and_says_why(root):
    root.mkdir()
    root.chmod(0o777)
    with staged(UVICORN, ASGI, CAP_OF_ONE) as stage:
        stage.hold("a")
        assert stage.get("/hold/b").status_code == 503
        assert stage.log().count(f"{FAILED}, so limits count per process: {root} is open") == 1
        assert not list(root.iterdir())


def test_waiters_and_slots_go_along_to_a_new_file(worker, root):
    first, second = worker(max_queueing_time=60), worker(max_queueing_time=60)
    second.sharing._worker_count = 3  # so that one is free, and a request may wait
    running, waiter = first.start(), second.start()
    os.remove(*root.glob("*/state"))
    for each in first, second:
        each.sharing.check()
    assert first.recovers() and second.recovers()
    cap = first.guard.snapshot().caps["*"]
    assert (cap.in_flight, cap.queued, waiter.entered) == (1, 1, False)
    running.finish()
    eventually(lambda: second.guard._runtime.binder.caps.update() or waiter.entered)


def test_a_cap_for_each_key_refuses_nobody_for_a_full_disk(worker, monkeypatch, caplog):
    guard = worker().guard
    guard.set("*", max_concurrency={"limit": 1, "per": "client"})

    def hold(number):
        permit = permit_for(guard, request=From(f"10.0.{number // 256}.{number % 256}"))
        return admit(permit) is None

    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    assert hold(0)
    with monkeypatch.context() as patch:
        patch.setattr(file, "reserve", full)
        assert all(map(hold, range(1, 150)))
        assert not any(map(hold, range(150)))
    assert "each worker counts those" in caplog.text
