"""`guardrail.sqlalchemy.watch`: on SQLite with the manual clock, and once on PostgreSQL."""

import gc
import os
import pickle
import subprocess
import sys
from contextlib import ExitStack

import flask
import pytest
from sqlalchemy import create_engine, exc
from sqlalchemy.orm import Session
from sqlalchemy.pool import NullPool, QueuePool, StaticPool

from guardrail import Breaker, Fallback, Rule, WSGIGuardrail
from guardrail.events import IsolationEnded, RouteIsolated
from guardrail.sqlalchemy import watch
from tests.isolation.database_site import KINDS, Site
from tests.support.postgres import locked, postgres
from tests.support.servers import GUNICORN, serve
from tests.support.waiting import eventually


@pytest.fixture
def build(tmp_path):
    with ExitStack() as stack:
        yield lambda kind, **options: stack.enter_context(Site(kind, tmp_path / "db", **options))


@pytest.fixture(params=KINDS)
def make(request, build):
    return lambda **options: build(request.param, **options)


def statuses(futures):
    return [each.result(30).status_code for each in futures]


def reason_of(response):
    return response.status_code, response.headers.get("guardrail-reason")


def test_a_burst_that_hangs_leaves_the_reserve_and_is_served_if_it_ends_in_time(make):
    site = make()
    site.warm_up("reports", "products")
    reports = site.start("reports", 12)
    assert site.get("products").status_code == 200
    site.clock.advance(3)
    assert site.get("products").status_code == 200
    assert site.isolation() is None
    eventually(lambda: (site.held(), site.waiting()) == (6, 6))
    site.unlocked["table"].set()
    assert statuses(reports) == [200] * 12


def test_a_route_that_hangs_past_its_clients_patience_is_isolated_until_it_recovers(make):
    site = make(client_timeout=4)
    site.warm_up("reports", "products")
    reports = site.start("reports", 8)
    site.clock.advance(4.5)
    assert [reason_of(each.result(30)) for each in reports[6:]] == [(503, "isolated")] * 2
    assert site.isolation().cause.startswith("holds 6 of 8 connections; its requests take over 4")
    assert reason_of(site.get("reports")) == (503, "isolated")
    assert site.get("products").status_code == 200
    assert site.guard.snapshot().routes["GET /reports"].refusals["isolated"] == 3

    site.unlocked["table"].set()
    assert statuses(reports[:6]) == [200] * 6
    site.clock.advance(30)
    eventually(lambda: site.isolation() is None)
    kinds = RouteIsolated, IsolationEnded
    eventually(lambda: tuple(type(x) for x in site.events if isinstance(x, kinds)) == kinds)


def test_waiters_for_a_connection_give_up_their_threads_once_another_route_needs_one(build):
    site = build("def")
    site.warm_up("products")
    site.clock.advance(60)
    reports = site.start("reports", 9)
    site.set_threads(9)
    site.clock.advance(2)
    assert site.isolation() is None
    assert site.get("products").status_code == 200
    assert statuses(reports[6:]) == [503] * 3


def test_a_lone_slow_route_has_the_whole_pool_and_is_never_refused(make):
    site = make()
    site.warm_up("reports")
    reports = site.start("reports", 12)
    eventually(lambda: site.held() == 8)
    site.clock.advance(20)
    assert site.isolation() is None
    site.unlocked["table"].set()
    assert statuses(reports) == [200] * 12


@pytest.mark.parametrize("seconds", [0.1, 2])
def test_a_route_that_is_on_time_has_the_whole_pool(make, seconds):
    site = make()
    site.warm_up("products")
    first = site.start("reports", 1, "first")
    site.clock.advance(seconds)
    site.unlocked["first"].set()
    assert statuses(first) == [200]
    site.start("reports", 8)
    eventually(lambda: site.held() == 8)


def test_a_route_that_has_turned_slow_leaves_the_reserve_though_its_requests_end(make):
    site = make()
    site.warm_up(*["reports"] * 4, "products")
    first = site.start("reports", 1, "first")
    site.clock.advance(3)
    site.unlocked["first"].set()
    assert statuses(first) == [200]
    site.start("reports", 8)
    assert site.get("products").status_code == 200
    eventually(lambda: (site.held(), site.waiting()) == (6, 2))


def test_a_freed_connection_goes_to_each_waiting_route_in_turn(make):
    site = make()
    site.start("reports", 2, "first")
    site.start("reports", 12)
    products = site.start("products", 1, "")
    site.unlocked["first"].set()
    assert statuses(products) == [200]


@pytest.mark.parametrize("options", [{"adaptive": False}, {"mode": "shadow"}], ids=str)
def test_without_enforced_isolation_no_request_is_kept_from_the_pool(make, options):
    site = make(**options)
    site.warm_up("reports", "products")
    reports = site.start("reports", 8)
    assert site.held() == 8
    eventually(lambda: len(site.connections().held()) == 8)
    site.clock.advance(6)
    reports_usage = site.connections().held()[0].usage
    products = site.submit("products")
    eventually(lambda: site.connections().is_shared(site.clock(), reports_usage, within=1))
    site.clock.advance(6)
    if "mode" in options:
        assert site.isolation().shadow
        assert site.isolation().cause.startswith("holds 8 of 8 connections")
    else:
        assert site.isolation() is None
    site.unlocked["table"].set()
    assert statuses([*reports, products]) == [200] * 9


@pytest.mark.parametrize("adaptive", [True, False])
def test_a_pool_time_out_is_a_503_and_no_failure(make, adaptive, caplog):
    rule = Rule(breaker=Breaker(), fallback=Fallback(json={"busy": True}))
    site = make(pool_timeout=0.05, adaptive=adaptive, rules={"/products": rule})
    site.start("reports", 8)
    response = site.get("products")
    assert (reason_of(response), response.json()) == ((503, "overload"), {"busy": True})
    route = site.guard.snapshot().routes["GET /products"]
    assert (route.outcomes["failure"], route.refusals["overload"]) == (0, 1)
    assert "Traceback" not in caplog.text
    site.catches = True
    assert "caught" in site.get("products").text


def test_it_outlasts_dispose_and_a_second_watch(make):
    site = make()
    watch(site.engine.execution_options(logging_token="a copy"))
    site.dispose()
    site.dispose()
    site.warm_up("reports", "products")
    site.start("reports", 8)
    assert site.get("products").status_code == 200
    assert site.waiting() == 2


def engine_of(tmp_path, size=1, name="db"):
    options = {"pool_size": size, "max_overflow": 0, "pool_timeout": 0.01}
    watch(engine := create_engine(f"sqlite:///{tmp_path / name}", **options))
    return engine


def client_of(view):
    app = flask.Flask(__name__)
    app.get("/", endpoint="view")(lambda: view() or "")
    app.wsgi_app = WSGIGuardrail(app.wsgi_app)
    return app.test_client()


def test_outside_a_request_a_time_out_is_sqlalchemys_own(tmp_path):
    engine = engine_of(tmp_path)
    with engine.connect(), pytest.raises(exc.TimeoutError) as raised:
        engine.connect()
    assert raised.type is exc.TimeoutError


def test_an_apps_own_error_handler_gets_the_time_out(tmp_path):
    engine = engine_of(tmp_path)
    client = client_of(engine.connect)
    client.application.errorhandler(exc.SQLAlchemyError)(
        lambda error: (str(pickle.loads(pickle.dumps(error))), 418)
    )
    with engine.connect():
        response = client.get("/")
    assert (response.status_code, response.text[:15]) == (418, "QueuePool limit")


@pytest.mark.parametrize("end", ["close", "invalidate", "detach", "collect"])
def test_a_connection_is_free_again_however_its_use_ends(tmp_path, end):
    engine = engine_of(tmp_path)

    def view():
        connection = engine.raw_connection()
        if end != "collect":
            getattr(connection, end)()
        del connection
        gc.collect(0)

    client = client_of(view)
    assert [client.get("/").status_code for _ in range(2)] == [200, 200]


def test_a_request_never_waits_for_the_reserve_behind_its_own_connections(build):
    site = build("flask", pool_timeout=0.05)
    site.warm_up("reports", "products")

    def view():
        with ExitStack() as stack:
            for _ in range(8):
                stack.enter_context(site.engine.connect())

    assert client_of(view).get("/").status_code == 200


def test_a_failure_to_connect_takes_no_connection(tmp_path):
    engine = engine_of(tmp_path, name="later/db")
    client = client_of(lambda: engine.connect().close())
    assert client.get("/").status_code == 500
    (tmp_path / "later").mkdir()
    assert client.get("/").status_code == 200


def test_each_engine_has_a_pool_of_its_own(tmp_path):
    full, free = engine_of(tmp_path), engine_of(tmp_path, name="other")
    kept = []
    assert client_of(lambda: kept.append(full.connect())).get("/").status_code == 200
    assert client_of(lambda: full.connect().close()).get("/").status_code == 503
    assert client_of(lambda: free.connect().close()).get("/").status_code == 200
    kept[0].close()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_inherit_a_held_lock(tmp_path):
    engine = engine_of(tmp_path)
    lock = engine.pool.connect._checkouts._lock
    with lock:
        if not (child := os.fork()):
            os._exit(engine.pool.connect._checkouts._lock.locked())
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    "options",
    [
        {"poolclass": NullPool},
        {"poolclass": StaticPool},
        {"poolclass": QueuePool, "max_overflow": -1},
        {"poolclass": QueuePool, "pool_size": 0},
    ],
)
def test_a_pool_with_no_bound_is_left_alone(options):
    watch(engine := create_engine("sqlite://", **options))
    assert client_of(lambda: [engine.connect() for _ in range(20)] and "").get("/").text == ""
    assert "connect" not in vars(engine.pool)


def test_anything_but_an_engine_gets_a_clear_error():
    with pytest.raises(TypeError, match="takes an Engine or an AsyncEngine, not Session"):
        watch(Session())


def test_guardrail_itself_does_not_import_sqlalchemy():
    code = "import sys, guardrail; sys.exit('sqlalchemy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_on_postgresql_a_locked_table_stops_only_its_own_route():
    with postgres() as url:
        env = {"GUARD": "watch", "DATABASE": url}
        with serve(f"{GUNICORN} --threads 24", "benchmarks.database_apps:wsgi", env) as server:
            assert {server.get("/products").status_code for _ in range(5)} == {200}
            with locked(url, "reports"), ExitStack() as stack:
                for _ in range(60):
                    client = stack.enter_context(server.connect())
                    client.sendall(b"GET /reports HTTP/1.1\r\nHost: test\r\n\r\n")

                def is_isolated():
                    assert server.get("/products").status_code == 200
                    return "GET /reports holds 12 of 15 connections" in server.log()

                eventually(is_isolated, seconds=40)
                assert reason_of(server.get("/reports")) == (503, "isolated")
            eventually(lambda: server.get("/reports").status_code == 200)
            assert "Traceback" not in server.log()
