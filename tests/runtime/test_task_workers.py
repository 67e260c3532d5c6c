"""A process that serves no requests shares with the host's others that have its guard's name."""

import subprocess
import sys

import pytest

from guardrail import Guard, RateLimit
from tests.support.servers import GUNICORN, serve
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("state_dir")

APP = """
import multiprocessing, os
from guardrail import Dependency, Guard, RateLimit, Refused, WSGIGuardrail

limits = {"hourly": RateLimit("5/hour", per="all"), "brief": RateLimit("5/10 minutes", per="all")}
guard = Guard(name=os.environ.get("NAME", "shop") or None, limits=limits)
mail = Dependency("mail", rate_limit="5/hour").protect(int)

def spend(name):
    try:
        mail() if name == "mail" else guard.limit(name).spend()
    except Refused:
        return 0
    return 1

def view(environ, start_response):
    start_response("200 OK", [])
    if environ["PATH_INFO"] == "/workers":
        return [b"%d" % len(guard.snapshot().workers)]
    return [b"%d" % spend(environ["PATH_INFO"][1:])]

app = WSGIGuardrail(view, guard=guard)

if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(3, maxtasksperchild=2) as pool:
        # A child closes sys.stdin, and would wait for ever if forked while that is being read.
        for line in open(os.dup(0)):
            name, jobs = line.split()
            print(sum(pool.map(spend, [name] * int(jobs), chunksize=1)), flush=True)
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    return tmp_path


@pytest.fixture
def queue(folder):
    """Returns how many of so many jobs were admitted."""
    pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "app.py"], cwd=folder, text=True, **pipes) as process:

        def run(name, jobs):
            print(name, jobs, file=process.stdin, flush=True)
            return int(process.stdout.readline())

        yield run


def served(server, name, count):
    return sum(server.get(f"/{name}").json() for _ in range(count))


def test_a_queues_children_count_together(queue):
    assert [queue(name, 15) for name in ("hourly", "brief", "mail")] == [5, 5, 5]


def test_they_count_with_a_server_that_runs_and_are_none_of_its_workers(folder, queue):
    with serve(GUNICORN, "app:app", cwd=folder) as server:
        for name in "hourly", "brief", "mail":
            assert [served(server, name, 2), queue(name, 7), served(server, name, 1)] == [2, 3, 0]
        assert server.get("/workers").json() == 1
    assert queue("hourly", 3) == 0


def test_a_server_that_starts_later_finds_their_quota_and_they_follow_it(folder, queue):
    assert queue("hourly", 3) == 3
    with serve(GUNICORN, "app:app", cwd=folder) as server:
        assert [served(server, "hourly", 5), served(server, "brief", 5)] == [2, 5]
        eventually(lambda: queue("brief", 6) == 0 and queue("hourly", 6) == 0)


def test_without_a_name_they_say_that_they_count_apart(folder, monkeypatch):
    monkeypatch.setenv("NAME", "")
    options = {"cwd": folder, "input": "hourly 3", "text": True, "capture_output": True}
    assert "give the guard a name" in subprocess.run([sys.executable, "app.py"], **options).stderr


def test_a_test_shares_with_nobody(state_dir):
    for _ in range(2):
        Guard(name="shop", limits={"api": RateLimit("1/hour")}).limit("api").spend("a")
    assert not list(state_dir.iterdir())
