"""FastAPI, Starlette, Flask and Litestar under their own test clients."""

import io
import threading
from contextlib import suppress

import anyio
import flask
import litestar
import pytest
from fastapi import APIRouter, BackgroundTasks, FastAPI, HTTPException, Request, WebSocket
from litestar.middleware import DefineMiddleware
from starlette.applications import Starlette
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.routing import Mount, Route
from starlette.testclient import TestClient
from werkzeug.middleware.proxy_fix import ProxyFix

from guardrail import (
    Breaker,
    ConfigError,
    Guard,
    Guardrail,
    RateLimit,
    Rule,
    WSGIGuardrail,
    mark_failure,
)
from guardrail._routing.frameworks.starlette import mount_path
from guardrail._shared.discovery import Server
from guardrail.testing import ManualClock
from tests.support.asgi_client import Connection, until

ONCE = Rule(rate_limit=RateLimit("1/hour", per="all"))
TWICE = RateLimit("2/hour", per="all")


@pytest.fixture(params=["add_middleware", "wrapped"])
def mount(request):
    def mount(app, guard, **client_options):
        if request.param == "wrapped":
            app = Guardrail(app, guard=guard)
        else:
            app.add_middleware(Guardrail, guard=guard)
        return TestClient(app, raise_server_exceptions=False, **client_options)

    return mount


def guarded_flask(**options):
    app, guard = flask.Flask(__name__), Guard(**options)
    app.wsgi_app = WSGIGuardrail(ProxyFix(app.wsgi_app), guard=guard)
    return app, guard


def test_fastapi_routes_of_every_kind_have_their_rules_and_names(mount, caplog):
    app, sub_app = FastAPI(), FastAPI()
    included, prefixed, nested = APIRouter(), APIRouter(prefix="/own"), APIRouter()
    for number, owner in enumerate([app, included, prefixed, nested, sub_app]):
        owner.get(f"/r{number}/{{id}}")(lambda id: id)
    prefixed.include_router(nested, prefix="/nested")
    app.include_router(included)
    app.include_router(prefixed, prefix="/v1")
    app.mount("/sub", sub_app)
    app.mount("/plain", Starlette(routes=[Route("/r5/{id}", lambda _: JSONResponse(5))]))
    paths = ["/r0", "/r1", "/v1/own/r2", "/v1/own/nested/r3", "/sub/r4", "/plain/r5"]
    guard = Guard(rules={f"{path}/{{any_name}}": ONCE for path in [*paths, "/tpyo"]})
    client = mount(app, guard)
    for path in paths:
        assert [client.get(f"{path}/{id}").status_code for id in (1, 2)] == [200, 429]
    assert set(guard.snapshot().routes) == {f"GET {path}/{{id}}" for path in paths}
    assert caplog.text.count("matches no route") == 1 and "/tpyo" in caplog.text


@pytest.mark.filterwarnings("ignore:The `root_path` parameter is deprecated")
@pytest.mark.parametrize("prefix", ["", "/api"])
@pytest.mark.parametrize("set_by", ["server", "app"])
@pytest.mark.parametrize("joined", [False, True])
def test_root_path_is_not_part_of_a_rule(mount, prefix, set_by, joined):
    app = FastAPI(root_path="/api" if set_by == "app" else "")
    app.get("/apiary")(lambda: "bees")
    root = "/api" if set_by == "server" else ""
    guard = Guard(rules={"/apiary": ONCE})
    if joined:
        guard._runtime.sharing.join(Server(None), "", lambda: "none")
    client = mount(app, guard, root_path=root)
    assert [client.get(f"{prefix}/apiary").status_code for _ in range(2)] == [200, 429]


def test_every_way_for_fastapi_to_fail_opens_that_route_alone(mount):
    app = FastAPI()
    app.add_exception_handler(KeyError, lambda *_: JSONResponse("handled", 500))
    errors = {"/raw": OSError(), "/handled": KeyError(), "/http": HTTPException(500)}
    errors["/missing"] = HTTPException(404)

    async def fail(request: Request):
        if error := errors.get(request.url.path):
            raise error
        mark_failure(request)

    for path in [*errors, "/marked"]:
        app.get(path)(fail)
    client = mount(app, Guard(breaker=Breaker(min_calls=2), rules={"/*": Rule(priority="low")}))
    for path, status in {"/raw": 500, "/handled": 500, "/http": 500, "/marked": 200}.items():
        assert [client.get(path).status_code for _ in range(3)] == [status, status, 503]
    assert [client.get("/missing").status_code for _ in range(3)] == [404] * 3


def test_a_background_task_is_not_a_slow_call_but_is_in_flight(mount):
    app, clock, in_flight = FastAPI(), ManualClock(), []
    guard = Guard(breaker=Breaker(slow_call_duration=1, min_calls=1), clock=clock)

    @app.get("/")
    def index(tasks: BackgroundTasks):
        tasks.add_task(clock.advance, 2)
        tasks.add_task(lambda: in_flight.append(guard.snapshot().in_flight))

    client = mount(app, guard)
    assert [client.get("/").status_code for _ in range(2)] == [200, 200]
    assert in_flight == [1, 1]


def test_lifespan_and_websockets_work_while_everything_is_refused(mount):
    app, guard = FastAPI(), Guard()

    @app.websocket("/")
    async def greet(socket: WebSocket):
        await socket.accept()
        await socket.send_text("hello")

    guard.open("*")
    with mount(app, guard) as client, client.websocket_connect("/") as socket:
        assert (socket.receive_text(), client.get("/").status_code) == ("hello", 503)


def test_outer_middleware_cannot_pile_headers_onto_a_refusal():
    app, guard = FastAPI(), Guard()
    app.add_middleware(Guardrail, guard=guard)
    app.add_middleware(CORSMiddleware, allow_origins=["https://a.example"])
    guard.open("*")
    client = TestClient(app)
    assert (
        "access-control-allow-origin"
        in client.get("/", headers={"Origin": "https://a.example"}).headers
    )
    assert "access-control-allow-origin" not in client.get("/").headers


@pytest.mark.parametrize("timeout", [None, "200ms"])
def test_a_def_handler_is_never_overlapped_after_its_client_is_gone(timeout):
    app, began, may_end = FastAPI(), threading.Event(), threading.Event()
    app.get("/")(lambda: began.set() or may_end.wait(30))
    app.add_middleware(Guardrail, max_concurrency=1, response_timeout=timeout)

    async def scenario():
        async with anyio.create_task_group() as tasks:
            while not began.is_set():  # on a busy machine the time can be up before it begins
                first = Connection(app).start(tasks)
                await until(lambda first=first: began.is_set() or first.done)
            await until(lambda: not timeout or first.status == 504)
            first.leave()
            await anyio.wait_all_tasks_blocked()
            second = await Connection(app).run()
            may_end.set()
        return second.status

    assert anyio.run(scenario) == 503


@pytest.mark.parametrize("method", ["GET", "HEAD", "OPTIONS"])
@pytest.mark.parametrize("path", ["/", "/empty", "/stream", "/file", "/missing"])
def test_flasks_client_may_read_only_the_status(method, path):
    app, _ = guarded_flask(max_concurrency=1)
    app.add_url_rule("/", "text", lambda: "text")
    app.add_url_rule("/empty", "empty", lambda: ("", 204))
    app.add_url_rule("/stream", "stream", lambda: iter(["a", "b"]))
    app.add_url_rule("/file", "file", lambda: flask.send_file(io.BytesIO(bytes(20_000)), "a/b"))
    client = app.test_client()
    assert 503 not in {client.open(path, method=method).status_code for _ in range(100)}


@pytest.mark.parametrize("testing", [False, True])
def test_every_way_for_flask_to_fail_opens_that_route_alone(testing):
    app, guard = guarded_flask(breaker=Breaker(error_count=1))
    app.testing = testing
    app.register_error_handler(KeyError, lambda _: ("handled", 500))
    app.add_url_rule("/raw/<int:id>", "raw", lambda id: 1 / 0)
    app.add_url_rule("/handled/<int:id>", "handled", lambda id: {}[id])
    app.add_url_rule("/abort/<int:id>", "abort", lambda id: flask.abort(500))
    app.add_url_rule("/marked/<int:id>", "marked", lambda id: mark_failure(flask.request) or "")
    client = app.test_client()
    for name in ("raw", "handled", "abort", "marked"):
        with suppress(ZeroDivisionError):
            assert client.get(f"/{name}/1").status_code != 503
        assert client.get(f"/{name}/2").status_code == 503
        assert guard.snapshot().routes[f"GET /{name}/<int:id>"].breaker.failures == 1


@pytest.mark.parametrize(
    "environ",
    [
        {"PATH_INFO": "//café/2".encode().decode("latin-1")},
        {"PATH_INFO": "café/2".encode().decode("latin-1")},
        {"SCRIPT_NAME": "/shop"},
        {"REQUEST_METHOD": "get"},
        {"REQUEST_METHOD": "HEAD"},
    ],
)
def test_every_way_to_a_flask_view_meets_its_rule(environ):
    app, _ = guarded_flask(rules={"GET /café/{id}": ONCE})
    app.add_url_rule("/café/<int:id>", "view", lambda id: "served")
    client = app.test_client()
    statuses = [client.get("/café/1", environ_overrides=environ).status_code for _ in range(2)]
    assert statuses == [200, 429]


@pytest.mark.parametrize("wrapped", [False, True])
def test_litestars_handlers_share_budgets_but_not_breakers(wrapped):
    @litestar.get("/api/{id:int}")
    async def failing(request: litestar.Request) -> None:
        mark_failure(request)

    @litestar.get("/other")
    async def other() -> None: ...

    options = {
        "breaker": Breaker(error_count=1),
        "rules": {"/api/*": Rule(max_concurrency=1), "/*": Rule(rate_limit=TWICE)},
    }
    middleware = [] if wrapped else [DefineMiddleware(Guardrail, **options)]
    app = litestar.Litestar([failing, other], middleware=middleware, logging_config=None)
    client = TestClient(Guardrail(app, **options) if wrapped else app, root_path="/api")
    paths = ["/api/api/1", "/x/api/api/2", "/api/other", "/api/other"]
    assert [client.get(path).status_code for path in paths] == [200, 503, 200, 429]


def test_the_wrong_adapter_names_the_right_one():
    wsgi, asgi = flask.Flask(__name__), FastAPI()
    for app in wsgi, wsgi.wsgi_app, lambda environ, start_response: []:
        with pytest.raises(ConfigError, match="use WSGIGuardrail"):
            Guardrail(app)
    for app in asgi, asgi.router.app, litestar.Litestar(logging_config=None):
        with pytest.raises(ConfigError, match="use Guardrail"):
            WSGIGuardrail(app)
    asgi.add_middleware(WSGIGuardrail)
    with pytest.raises(ConfigError, match="use Guardrail"), TestClient(asgi):
        pass


def test_a_bad_setting_under_add_middleware_never_serves_unguarded():
    app = FastAPI()
    app.add_middleware(Guardrail, max_concurency=1)
    with pytest.raises(ConfigError, match="did you mean 'max_concurrency'"):
        TestClient(app).get("/docs")


def test_sub_apps_with_the_same_routes_are_told_apart_by_their_mounts():
    first, second = FastAPI(), FastAPI()
    app = Starlette(routes=[Mount("/v1", first), Mount("/{tenant}", routes=[Mount("/v2", second)])])
    found = [mount_path(app.router, each) for each in (first, second, app)]
    assert found == ["/v1", "/{tenant}/v2", None]


def test_a_test_client_sets_off_one_search_for_a_server_and_no_log_line(monkeypatch, own_log):
    searches = []
    monkeypatch.setattr("guardrail._middleware.find_server", lambda *a: searches.append(a))
    client = TestClient(Guardrail(FastAPI()))
    assert [client.get("/").status_code for _ in range(3)] == [404] * 3
    assert (len(searches), own_log.records) == (1, [])


def test_a_search_for_the_server_that_fails_lifts_no_limit(monkeypatch, caplog):
    monkeypatch.setattr("guardrail._middleware.find_server", lambda *address: 1 / 0)
    client = TestClient(Guardrail(FastAPI(), rate_limit=TWICE))
    assert [client.get("/").status_code for _ in range(3)] == [404, 404, 429]
    assert "serving goes on" in caplog.text
