"""One story on every real server and framework."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.servers import (
    GRANIAN,
    GRANIAN_WSGI,
    GUNICORN,
    HYPERCORN,
    UVICORN,
    UWSGI,
    WAITRESS,
    serve,
)
from tests.support.waiting import eventually

GTHREAD = f"{GUNICORN} --threads 8"
STACKS = {
    "fastapi-uvicorn": UVICORN,
    "fastapi-hypercorn": HYPERCORN,
    "fastapi-granian": GRANIAN,
    "flask-sync": f"{GUNICORN} --workers 4 --preload",
    "flask-gthread": GTHREAD,
    "flask-gevent": f"{GUNICORN} -k gevent --preload",
    "flask-waitress": WAITRESS,
    "flask-uwsgi": f"{UWSGI} --master --processes 2 --threads 4",
    "flask-granian": GRANIAN_WSGI,
    "django-gthread": GTHREAD,
    "django-uvicorn": UVICORN,
    "litestar-uvicorn": UVICORN,
    "quart-hypercorn": HYPERCORN,
}
DATA = random.Random(0).randbytes(300_000)


def only_on(*stacks):
    return pytest.mark.parametrize("server", stacks, indirect=True)


@pytest.fixture(scope="module")
def started():
    """Each server starts once, when it is first needed."""
    with ExitStack() as stack:
        yield {}, stack


@pytest.fixture(params=STACKS)
def server(request, started, tmp_path_factory):
    (servers, stack), name = started, request.param
    if name not in servers:
        folder = tmp_path_factory.mktemp(name)
        (folder / "file").write_bytes(DATA)
        env = {"SIGNALS": str(folder), "INTERFACE": "asgi" if "uvicorn" in name else "wsgi"}
        app = f"tests.adapter.apps.with_{name.partition('-')[0]}:app"
        servers[name] = stack.enter_context(serve(STACKS[name], app, env))
        servers[name].folder = folder
    yield servers[name]
    reaches(servers[name], in_flight=0)


@pytest.fixture
def pool():
    pool = ThreadPoolExecutor()
    yield pool
    pool.shutdown(wait=False)


def reaches(server, in_flight, queued=0):
    eventually(lambda: server.get("/ping").text == f"{in_flight} {queued}")


def hold(server, pool, name):
    answer = pool.submit(server.get, f"/capped/hold/{name}")
    eventually((server.folder / f"{name}.began").exists)
    return answer


def test_a_cap_refuses_queues_and_recovers(server, pool):
    holder = hold(server, pool, "holder")
    refused = server.get("/capped/file")
    assert (refused.status_code, refused.json()["reason"]) == (503, "concurrency")
    assert refused.headers["retry-after"] in ("1", "2", "3")

    def wait_in_the_queue():
        """A sync worker waits only once it knows of a free sibling, and they boot one by one."""
        post = pool.submit(server.client.post, "/capped/echo", content=DATA)
        eventually(lambda: post.done() or server.get("/ping").text == "1 1")
        return not post.done() and post

    queued = eventually(wait_in_the_queue)
    (server.folder / "holder").touch()
    assert (holder.result().status_code, queued.result().content) == (200, DATA)


def test_a_stream_is_not_buffered_and_holds_its_slot(server):
    with server.client.stream("GET", "/capped/stream") as response:
        chunks = response.iter_raw()
        assert next(chunks) == b"first"
        assert server.get("/capped/file").status_code == 503
        (server.folder / "stream").touch()
        assert b"".join(chunks) == b"released"


def test_a_file_arrives_whole(server):
    assert server.get("/capped/file").content == DATA


def test_a_breaker_opens_for_its_route_and_closes_by_itself(server):
    assert server.get("/broken").status_code == 500
    refused = eventually(lambda: (answer := server.get("/broken")).status_code == 503 and answer)
    assert refused.headers["guardrail-reason"] == "circuit_open"
    assert server.get("/status/200").status_code == 200
    eventually(lambda: server.get("/status/500").status_code == 503)
    eventually(lambda: server.get("/status/200").status_code == 200)
    assert [server.get(f"/status/{code}").status_code for code in (500, 200)] == [500, 200]


@only_on("fastapi-uvicorn", "fastapi-hypercorn", "fastapi-granian")
def test_a_waiter_is_dropped_when_its_client_leaves(server, pool):
    hold(server, pool, "stays")
    with server.connect() as client:
        client.sendall(b"POST /capped/echo HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\n\r\nx")
        reaches(server, in_flight=1, queued=1)
    reaches(server, in_flight=1, queued=0)
    (server.folder / "stays").touch()


@only_on("flask-sync", "flask-gthread")
def test_a_file_still_goes_by_sendfile(server):
    server.get("/capped/file")
    assert (server.folder / "sendfile").exists()


@only_on("flask-gthread", "flask-waitress")
def test_flasks_work_on_close_holds_the_slot(server):
    assert server.get("/capped/after").text == "done"
    eventually((server.folder / "after.began").exists)
    assert server.get("/capped/file").status_code == 503
    (server.folder / "after").touch()


@only_on("django-gthread", "django-uvicorn")
def test_djangos_routes_have_names(server):
    (server.folder / "free").touch()
    server.get("/capped/hold/free")
    assert "/capped/hold/<name>" in server.get("/routes").text.splitlines()


@only_on("django-uvicorn")
def test_a_timed_out_django_view_keeps_its_slot_until_it_ends(server):
    assert server.get("/capped/hold/late").status_code == 504
    # On a busy machine the time can be up before the view begins.
    while not (server.folder / "late.began").exists():
        server.get("/capped/hold/late")
    assert [server.get("/capped/file").status_code for _ in range(3)] == [503] * 3
    (server.folder / "late").touch()


@only_on("quart-hypercorn")
def test_an_absolute_url_meets_the_rules_of_its_path(server, pool):
    hold(server, pool, "absolute")
    with server.connect() as client:
        client.sendall(b"GET http://a/capped/file HTTP/1.1\r\nHost: a\r\n\r\n")
        assert client.recv(12) == b"HTTP/1.1 503"
    (server.folder / "absolute").touch()


@pytest.mark.parametrize("command", [UVICORN, HYPERCORN, GRANIAN], ids=lambda c: c.split()[0])
def test_a_bad_setting_under_add_middleware_stops_the_server(command):
    with serve(command, "tests.adapter.apps.misconfigured:app", wait=False) as server:
        server.process.wait(60)
        assert "max_concurency: Guard has no such setting; did you mean" in server.log()
