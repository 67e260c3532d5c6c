"""Real workers that contend, hang, die, stop, fork, and are replaced."""

import os
import signal
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

from guardrail.snapshot import CapSnapshot
from tests.cli.support import snapshot_of
from tests.support.servers import UVICORN
from tests.support.stage import ASGI, GUNICORN, WSGI, staged
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("state_dir")

FOUR_SYNC = f"{GUNICORN} -w 4 --preload"
PATIENT = {"max_queueing_time": 25, "max_queue_size": 50}


def reason(answer):
    return answer.headers.get("guardrail-reason")


def cap(stage, rule="/hold/*"):
    return stage.snapshot()["caps"][rule]


@pytest.mark.parametrize(
    ("command", "app"),
    [
        (f"{FOUR_SYNC} --threads 4", WSGI),
        (f"{FOUR_SYNC} -k gevent", WSGI),
        (FOUR_SYNC + " -k asgi", ASGI),
    ],
    ids=["threads", "gevent", "asgi"],
)
def test_four_workers_under_a_cap_of_one_never_run_two_and_serve_everybody(command, app):
    with staged(command, app, {"/alone": {"max_concurrency": 1, **PATIENT}}) as stage:
        stage.meet(4)
        served_by = set()
        for _ in range(50):
            answers = list(stage.pool.map(stage.get, ["/stall", *["/alone"] * 3] * 20))
            assert {answer.status_code for answer in answers} == {200}
            served_by |= {answer.json() for answer in answers if answer.url.path == "/alone"}
            if len(served_by) > 1:
                break
        assert len(served_by) > 1
        eventually(lambda: cap(stage, "/alone") == asdict(CapSnapshot(1, 0, 0)))


def test_a_waiter_gets_the_slot_that_another_worker_frees_or_dies_with():
    with staged(FOUR_SYNC, WSGI, {"/hold/*": {"max_concurrency": 1, **PATIENT}}) as stage:
        stage.meet(4)
        first, first_pid = stage.hold("a")
        stage.send("/hold/b")
        eventually(lambda: cap(stage)["queued"] == 1)
        stage.release("a")
        eventually((stage.folder / "b.entered").exists)
        second_pid = int((stage.folder / "b.entered").read_text())
        assert (first.result().status_code, second_pid != first_pid) == (200, True)

        stage.release("c")
        third = stage.send("/hold/c")
        eventually(lambda: cap(stage)["queued"] == 1)
        os.kill(second_pid, signal.SIGKILL)
        assert third.result().status_code == 200


def test_a_killed_workers_slot_comes_back_and_a_living_ones_does_not():
    with staged(FOUR_SYNC, WSGI, {"/hold/*": {"max_concurrency": 2}}) as stage:
        stage.release("quick")
        for _ in range(8):
            assert stage.get("/hold/quick").status_code == 200
        (long, _), (_, victim) = stage.hold("long"), stage.hold("victim")
        assert reason(stage.get("/hold/quick")) == "concurrency"
        before = stage.snapshot()["routes"]["/hold/*"]

        os.kill(victim, signal.SIGKILL)
        eventually(lambda: stage.get("/hold/quick").status_code == 200)
        last, _ = stage.hold("last")
        assert reason(stage.get("/hold/quick")) == "concurrency"

        stage.release("long")
        stage.release("last")
        assert long.result().status_code == last.result().status_code == 200
        after = stage.snapshot()["routes"]["/hold/*"]
        assert (before["in_flight"], after["in_flight"]) == (2, 0)
        assert after["outcomes"] == {"success": 11, "failure": 0, "ignored": 0, "abandoned": 1}
        assert after["refusals"]["concurrency"] > before["refusals"]["concurrency"]


def test_a_killed_workers_probe_comes_back():
    breaker = {"error_count": 1, "open_for": 0.05, "probes": 1, "probe_timeout": 600}
    with staged(FOUR_SYNC, WSGI, {"/hold/*": {"breaker": breaker}}) as stage:

        def state():
            return stage.snapshot()["routes"]["/hold/*"]["breaker"]["state"]

        stage.release("fail")
        stage.release("quick")
        assert stage.get("/hold/fail").status_code == 500
        eventually(lambda: state() == "half_open")
        _, prober = stage.hold("probe")
        assert reason(stage.get("/hold/quick")) == "circuit_open"
        os.kill(prober, signal.SIGKILL)
        eventually(lambda: stage.get("/hold/quick").status_code == 200)
        assert state() == "closed"


def stop(pid):
    """The signal takes effect later, and until then the worker could still take a slot."""
    os.kill(pid, signal.SIGSTOP)
    threads = list(Path(f"/proc/{pid}/task").glob("*/stat"))
    eventually(lambda: all(") T " in thread.read_text() for thread in threads))


@pytest.mark.skipif(sys.platform != "linux", reason="a process's state is read from /proc")
def test_a_stopped_waiter_does_not_keep_the_slot_from_the_others():
    with staged(FOUR_SYNC, WSGI, {"/hold/*": {"max_concurrency": 1, **PATIENT}}) as stage:
        pids = stage.meet(4)
        _, holder = stage.hold("a")
        stage.release("b")
        waiter = stage.send("/hold/b")
        eventually(lambda: cap(stage)["queued"] == 1)
        for pid in pids - {holder}:
            stop(pid)
        stage.signal(signal.SIGTTIN)  # a fifth worker, since the last free one would not wait
        stage.release("a")
        eventually(lambda: stage.get("/hold/a").status_code == 200)
        assert not waiter.done()
        for pid in pids - {holder}:
            os.kill(pid, signal.SIGCONT)
        assert waiter.result().status_code == 200


def test_a_route_that_hangs_takes_two_of_four_sync_workers_and_its_breaker_opens():
    breaker = {"slow_call_duration": 2, "open_for": 600}
    with staged(FOUR_SYNC, WSGI, {"/hold/*": {"max_concurrency": 2, "breaker": breaker}}) as stage:
        hung = [stage.hold(name)[0] for name in "ab"]
        answers = list(stage.pool.map(stage.get, ["/hold/c", "/other"] * 10))
        assert [answer.status_code for answer in answers] == [503, 200] * 10
        eventually(lambda: reason(stage.get("/hold/c")) == "circuit_open")
        assert not any(answer.done() for answer in hung)
        assert [each["cause"] for each in stage.snapshot()["transitions"]] == ["all_slots_hung"]


def test_the_last_free_sync_worker_never_waits(tmp_path):
    config = tmp_path / "config.py"
    config.write_text(  # the master's other children are not workers
        "import subprocess\ndef on_starting(server): subprocess.Popen(['sleep', '120'])\n"
    )
    rules = {"/hold/*": {"max_concurrency": 1, **PATIENT}}
    with staged(f"{FOUR_SYNC} -c {config}", WSGI, rules) as stage:
        eventually(lambda: stage.log().count("Booting worker") == 4)
        stage.hold("a")
        stage.release("b")
        waiters = [stage.send("/hold/b") for _ in range(2)]  # with workers yet to have a request
        # Read from outside: a request for the snapshot would take the last free worker.
        eventually(lambda: snapshot_of(stage.server)["queued"] == 2)
        assert reason(stage.get("/hold/b")) == "queue_full"
        assert stage.get("/other").status_code == 200
        stage.release("a")
        assert [waiter.result().status_code for waiter in waiters] == [200, 200]


@pytest.mark.parametrize("workers", [1, 3])
def test_failures_add_up_across_recycled_workers_which_leave_the_breaker_open(workers, root):
    rules = {"/work/*": {"breaker": {"error_count": 4, "window": 600, "open_for": 600}}}
    with staged(f"{GUNICORN} -w {workers} --preload --max-requests 1", WSGI, rules) as stage:
        answers = [stage.get("/work/fail") for _ in range(6)]
        assert [answer.status_code for answer in answers] == [500] * 4 + [503] * 2
        assert len({answer.json() for answer in answers[:4]}) == 4
        route = stage.snapshot()["routes"]["/work/*"]
        assert (route["outcomes"]["failure"], route["refusals"]["circuit_open"]) == (4, 2)
        assert route["in_flight"] == route["outcomes"]["abandoned"] == 0
        assert stage.log().count("are shared by all workers") == 1
        assert len(list(root.iterdir())) == 1


@pytest.mark.parametrize(
    ("command", "app"), [(f"{GUNICORN} --threads 4", WSGI), (UVICORN, ASGI)], ids=["wsgi", "asgi"]
)
def test_a_reload_with_changed_rules_keeps_the_counts(command, app):
    breaker = {"/work/*": {"breaker": {"error_count": 1, "open_for": 600}}}
    before = {"/gone": {"max_concurrency": 9}, "/hold/*": {"max_concurrency": 1}, **breaker}
    with staged(f"{command} --workers 2", app, before) as stage:
        old = stage.meet(2)
        assert [stage.get(path).status_code for path in ("/gone", "/work/fail")] == [200, 500]
        # uvicorn replaces one worker after the other, and would wait for a request that is held.
        held = stage.hold("old")[0] if app == WSGI else None

        stage.configure(
            {"/a": {"max_concurrency": 5}, **breaker, "/hold/*": {"max_concurrency": 2}}
        )
        stage.signal(signal.SIGHUP)
        eventually(lambda: len(old - living(old)) >= (1 if held else 2), seconds=60)
        stage.meet(2, but=old)
        held = held or stage.hold("old")[0]

        stage.hold("new")
        assert reason(stage.get("/hold/third")) == "concurrency"
        assert reason(stage.get("/work/well")) == "circuit_open"
        assert stage.snapshot()["caps"] == {"/hold/*": asdict(CapSnapshot(2, 2, 0, refusals=1))}
        stage.release("old")
        assert held.result().status_code == 200
        eventually(lambda: cap(stage)["in_flight"] == 1)


def living(pids):
    def is_alive(pid):
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            return False
        return True

    return set(filter(is_alive, pids))


@pytest.mark.parametrize("child", ["exit", "linger"])
def test_a_child_forked_in_a_handler_neither_frees_nor_keeps_its_parents_slot(child):
    with staged(f"{GUNICORN} -w 2 --preload", WSGI, {"/fork/*": {"max_concurrency": 1}}) as stage:
        _, parent = stage.hold("forked", f"/fork/{child}")
        assert cap(stage, "/fork/*")["in_flight"] == 1
        assert reason(stage.get("/fork/exit")) == "concurrency"
        os.kill(parent, signal.SIGKILL)
        stage.release("forked")
        eventually(lambda: stage.get("/fork/exit").status_code == 200)
