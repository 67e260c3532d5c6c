"""Workers find each other on every server, and nobody else."""

import contextlib
import os
import signal

import httpx
import pytest

from guardrail._shared.shared import SharedStore
from tests.support.servers import GRANIAN, GRANIAN_WSGI, HYPERCORN, UVICORN
from tests.support.stage import ASGI, GUNICORN, WSGI, staged
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("state_dir")

GUNICORN_UNIX = GUNICORN.replace("127.0.0.1:{port}", "unix:{socket}")
CLASSES = {"sync": WSGI, "gthread --threads 4": WSGI, "gevent": WSGI, "asgi": ASGI}
SERVERS = {
    f"gunicorn-{kind.split()[0]}-{socket}{preload.strip()}": (f"{base} -k {kind} {preload}", app)
    for kind, app in CLASSES.items()
    for socket, base in (("tcp", GUNICORN), ("unix", GUNICORN_UNIX))
    for preload in ("", "--preload")
} | {
    "gunicorn-uvicorn": (f"{GUNICORN} -k uvicorn.workers.UvicornWorker --preload", ASGI),
    "gunicorn-reuse-port": (f"{GUNICORN} --reuse-port --preload", WSGI),
    "uvicorn-tcp": (UVICORN, ASGI),
    "uvicorn-unix": ("uvicorn {app} --uds {socket}", ASGI),
    "uvicorn-wsgi": (f"{UVICORN} --interface wsgi", WSGI),
    "uvicorn-wsgi-unix": ("uvicorn {app} --uds {socket} --interface wsgi", WSGI),
    "hypercorn-tcp": (HYPERCORN, ASGI),
    "hypercorn-trio-unix": ("hypercorn {app} -b unix:{socket} -k trio", ASGI),
    "granian-asgi": (GRANIAN, ASGI),
    "granian-wsgi": (GRANIAN_WSGI, WSGI),
    "granian-asgi-unix": ("granian {app} --uds {socket} --interface asgi", ASGI),
}
CAP_OF_ONE = {"/hold/*": {"max_concurrency": 1}}


@pytest.mark.parametrize("name", SERVERS)
def test_workers_share_one_cap_unaided(name):
    command, app = SERVERS[name]
    rules = CAP_OF_ONE | {"/alone": {"max_concurrency": 1, "max_queueing_time": 20}}
    rules["/alone"]["max_queue_size"] = 20
    with staged(f"{command} --workers 2", app, rules) as stage:
        pids = stage.meet(2)
        snapshot, server = stage.snapshot(), stage.server
        assert {worker["pid"] for worker in snapshot["workers"]} == pids
        address = f"unix:{server.socket_path}" if server.socket_path else f"127.0.0.1:{server.port}"
        assert stage.log().count(f"are shared by all workers on {address};") == 1

        statuses = {answer.status_code for answer in stage.pool.map(stage.get, ["/alone"] * 12)}
        # The last free sync worker does not wait.
        assert statuses <= {200, 503} if "sync" in name or "reuse" in name else statuses == {200}
        assert "Traceback" not in stage.log()


@pytest.mark.parametrize("workers", [1, 2])
def test_a_wsgi_server_that_does_not_name_itself_is_still_a_server(workers):
    rules = {"/quota": {"rate_limit": {"rate": "3/minute", "per": "all"}}}
    with staged(f"{UVICORN} --interface wsgi --workers {workers}", WSGI, rules) as stage:
        stage.meet(workers)
        statuses = [each.status_code for each in stage.pool.map(stage.get, ["/quota"] * 30)]
        assert statuses.count(200) == 3
        assert "are shared by all workers" in stage.log()


def test_two_servers_of_one_app_count_apart_even_with_one_name():
    with (
        staged(f"{GUNICORN} --threads 2", WSGI, CAP_OF_ONE, name="shop") as first,
        staged(f"{GUNICORN} --threads 2", WSGI, CAP_OF_ONE, name="shop") as second,
    ):
        first.hold("a")
        second.hold("a")
        assert first.get("/hold/b").status_code == second.get("/hold/b").status_code == 503
        assert first.snapshot()["in_flight"] == second.snapshot()["in_flight"] == 1
        assert "guard 'shop' are shared" in first.log()


def test_all_addresses_of_a_server_share_and_other_ports_in_its_workers_do_not_confuse(tmp_path):
    config = tmp_path / "config.py"
    config.write_text(
        "import socket\n"
        "metrics = socket.create_server(('127.0.0.1', 0))\n"  # older than the server's own
    )
    command = f"{GUNICORN} -b unix:{tmp_path}/second -w 2 -c {config}"
    with staged(command, WSGI, CAP_OF_ONE) as stage:
        stage.hold("a")
        with httpx.Client(transport=httpx.HTTPTransport(uds=f"{tmp_path}/second")) as client:
            assert client.get("http://shop/hold/b").status_code == 503
        assert f"all workers on 127.0.0.1:{stage.server.port};" in stage.log()


def test_guards_that_a_framework_builds_on_demand_find_their_own_counts_in_any_order():
    with staged(f"{GUNICORN} -k asgi --preload", "tests.shared.versions:app", {}) as stage:
        pid = stage.get("/v1/pid").json()
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: stage.log().count("Booting worker") == 2)
        assert [stage.get(f"/{version}/pid").status_code for version in ("v2", "v1")] == [200, 429]


def test_share_process_gives_each_worker_its_own_cap_and_makes_no_file(state_dir):
    with staged(f"{GUNICORN} -w 2 --preload", WSGI, CAP_OF_ONE, share="process") as stage:
        assert stage.hold("a")[1] != stage.hold("b")[1]
        assert "this guard counts per process" in stage.log()
        assert not list(state_dir.iterdir())


def is_closed(server):
    with contextlib.suppress(OSError), server.connect():
        return False
    return True


@pytest.mark.parametrize("command", [UVICORN, f"{HYPERCORN} --workers 2"], ids=["alone", "two"])
def test_a_server_that_is_killed_and_restarted_starts_clean(command, root):
    rules = {"/work/*": {"breaker": {"error_count": 1, "open_for": 600}}}
    with staged(command, ASGI, rules) as stage:
        assert [stage.get("/work/fail").status_code for _ in range(2)] == [500, 503]
    eventually(lambda: not list(SharedStore.running_servers()) and is_closed(stage.server))
    with staged(command, ASGI, rules, port=stage.server.port) as stage:
        assert stage.get("/work/well").status_code == 200
        assert len(list(root.iterdir())) == 1


def test_a_server_that_ends_in_good_order_leaves_no_files(root):
    with staged(UVICORN, ASGI, {}) as stage:
        stage.meet(1)
        assert list(root.iterdir())
        stage.signal(signal.SIGINT)
        eventually(lambda: stage.server.process.poll() is not None)
        assert not list(root.iterdir())
