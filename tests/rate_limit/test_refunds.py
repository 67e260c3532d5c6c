"""A client pays only for what it got, and is told one truth about what it has left."""

import asyncio
from contextlib import suppress

import flask
import flask_cors
import pytest
from fastapi import FastAPI
from starlette.middleware.httpsredirect import HTTPSRedirectMiddleware
from starlette.responses import Response, StreamingResponse
from starlette.testclient import TestClient

from guardrail import Breaker, Dependency, Guard, Guardrail, RateLimit, Refused, Rule, WSGIGuardrail
from guardrail.testing import ManualClock
from tests.support.raw_requests import call_asgi, call_wsgi
from tests.support.redis_servers import new_name

ONCE = RateLimit("1/minute", per="client")
PREFLIGHT = {"Origin": "https://a.example", "Access-Control-Request-Method": "POST"}
DATABASE_IS_AWAY = Refused("circuit_open", 5, "db")


@pytest.fixture(params=["local", "redis"])
def once_a_minute(request):
    redis = request.getfixturevalue("redis_server").url if request.param == "redis" else None
    return Guard(rules={"/codes/": Rule(rate_limit=ONCE)}, redis=redis, name=new_name())


@pytest.mark.parametrize("https", [False, True])
def test_fastapis_own_redirects_spend_nothing(once_a_minute, https):
    app = FastAPI()
    app.post("/codes/")(lambda: "sent")
    if https:
        app.add_middleware(HTTPSRedirectMiddleware)
    client = TestClient(Guardrail(app, guard=once_a_minute))
    reply = client.post("/codes?a=1")
    assert [each.status_code for each in (*reply.history, reply)] == [307] * (1 + https) + [200]
    assert "x-ratelimit-remaining" not in reply.history[0].headers
    assert client.post("/codes/").status_code == 429


def test_flasks_own_redirect_spends_nothing(once_a_minute):
    app = flask.Flask(__name__)
    app.post("/codes/")(lambda: "sent")
    app.wsgi_app = WSGIGuardrail(app.wsgi_app, guard=once_a_minute)
    post = app.test_client().post
    assert [post("/codes", follow_redirects=True).status_code for _ in range(2)] == [200, 429]


@pytest.mark.parametrize(
    ("status", "location"),
    [
        (302, "/codes/"),
        (303, "/codes"),
        (307, "/other"),
        (301, "/codes/?page=2"),
        (308, "//["),
        (307, "/codes/"),
        (307, "https://cdn.example/codes/"),
        (307, "https://localhost/codes/"),
    ],
)
def test_a_handlers_redirect_is_paid_for(status, location):
    app = FastAPI()
    app.post("/codes/")(lambda: Response(status_code=status, headers={"location": location}))
    app = Guardrail(app, rate_limit=ONCE)
    assert [call_asgi(app, "POST /codes/").status for _ in range(2)] == [status, 429]


def test_so_is_the_redirect_of_a_handler_for_missing_pages():
    app = FastAPI(exception_handlers={404: lambda *_: Response(None, 301, {"location": "/"})})
    app = Guardrail(app, rate_limit=ONCE)
    assert [call_asgi(app, "GET /missing").status for _ in range(2)] == [301, 429]


def test_an_apps_own_answer_to_a_refusal_is_no_failure(guarded):
    database = Dependency("db")

    def handler(request):
        try:
            database.protect(int)()
        except Refused:
            return 503

    service = guarded(breaker=Breaker(error_count=1))
    service.guard.open("dependency:db")
    replies = [service.call(answer=handler) for _ in range(3)]
    assert {(each.status, each.entered) for each in replies} == {(503, True)}


def test_a_504_has_the_headers_of_the_limit_that_counted_it():
    app = Guardrail(lambda *_: asyncio.Future(), rate_limit=ONCE, response_timeout="1ms")
    assert call_asgi(app, "GET /").headers["x-ratelimit-remaining"] == "0"


@pytest.mark.parametrize(("methods", "answered"), [(["POST", "OPTIONS"], 4), (["POST"], 20)])
def test_under_flask_cors_preflights_are_bounded_if_the_view_runs_for_them(methods, answered):
    flask_cors.CORS(app := flask.Flask(__name__))
    app.route("/", methods=methods)(lambda: "")
    app = WSGIGuardrail(app, rate_limit=RateLimit("1/minute", per="header:X-API-Key"))
    replies = [call_wsgi(app, "OPTIONS /", headers=PREFLIGHT.items()) for _ in range(20)]
    assert sum(each.status == 200 for each in replies) == answered


@pytest.mark.parametrize("is_caught", [False, True])
def test_a_dependencys_outage_lifts_no_limit(guarded, is_caught):
    audit = Dependency("audit").protect(int)

    def log_in(request):
        with suppress(*[Refused] * is_caught):
            audit()
        return 503

    service = guarded(rate_limit=RateLimit("5/minute", per="client"))
    service.guard.open("dependency:audit")
    assert [service.call(answer=log_in).status for _ in range(7)] == [503] * 5 + [429] * 2


def test_nor_does_it_where_the_framework_catches_it():
    def view():
        raise DATABASE_IS_AWAY

    app = flask.Flask(__name__)
    app.get("/")(view)
    app.wsgi_app = WSGIGuardrail(app.wsgi_app, rate_limit=ONCE)
    assert [call_wsgi(app, "GET /").status for _ in range(2)] == [503, 429]


@pytest.mark.parametrize(("counted", "then"), [(401, 503), (503, 429)])
def test_a_refusal_from_further_in_is_counted_by_its_status(guarded, counted, then):
    service = guarded(rate_limit=RateLimit("1/minute", per="all", count_statuses=[counted]))
    assert [service.call(answer=DATABASE_IS_AWAY).status for _ in range(2)] == [503, then]


@pytest.mark.parametrize(("counted", "then"), [(500, 504), (504, 429)])
def test_so_is_a_response_timeout(counted, then):
    limit = RateLimit("1/minute", per="all", count_statuses=[counted])
    app = Guardrail(lambda *_: asyncio.Future(), rate_limit=limit, response_timeout="1ms")
    assert [call_asgi(app, "GET /").status for _ in range(2)] == [504, then]


@pytest.mark.parametrize("work", [None, "time", "a dependency", "a charge"])
def test_a_named_limits_refusal_gives_back_only_what_no_work_has_followed(guarded, work):
    limits = {
        name: RateLimit("9/minute", per="all") for name in ("rule", "first", "second", "bill")
    }
    service = guarded(limits=limits, rules={"/": Rule(limits="rule")})
    rule, first, second, bill = map(service.guard.limit, limits)
    works = {
        "time": lambda: service.clock.advance(0.2),
        "a dependency": Dependency("users").protect(int),
        "a charge": bill.charge,
    }

    def handler(request):
        first.spend()
        works.get(work, int)()
        second.spend()
        bill.spend(cost=10)

    reply = service.call(answer=handler)
    assert (reply.status, reply.headers["x-ratelimit-remaining"]) == (429, "0")
    left = [each.usage().remaining for each in (rule, first, second)]
    assert left == ([8, 8, 9] if work else [9, 9, 9])


@pytest.mark.parametrize(("inside", "then"), [("named", 429), ("dependency", 503)])
def test_guards_in_one_another_go_by_the_same_rule(inside, then):
    guard = Guard(limits={"api": RateLimit("1/minute")}, clock=ManualClock())

    def view(environ, start_response):
        guard.limit("api").spend(cost=2) if inside == "named" else None
        raise DATABASE_IS_AWAY

    app = WSGIGuardrail(WSGIGuardrail(view, guard=guard), rate_limit=ONCE, clock=ManualClock())
    assert call_wsgi(app, "GET /").status == then
    assert call_wsgi(app, "GET /").status == 429
    [route] = app.guard.snapshot().routes.values()
    assert route.refusals["rate_limit"] == (inside == "dependency")


@pytest.mark.parametrize("protocol", ["asgi", "wsgi"])
def test_an_inner_guards_refusal_spends_nothing_of_an_outer_ones(protocol):
    kind, call = (Guardrail, call_asgi) if protocol == "asgi" else (WSGIGuardrail, call_wsgi)
    inner = kind(Response() if protocol == "asgi" else flask.Response())
    outer = kind(inner, rate_limit=ONCE)
    inner.guard.open("*")
    assert [call(outer, "GET /").status for _ in range(2)] == [503, 503]
    inner.guard.reset("*")
    assert [call(outer, "GET /").status for _ in range(2)] == [200, 429]


@pytest.mark.parametrize("options", [{"mode": "off"}, {"rules": {"/": Rule(exempt=True)}}])
def test_a_dependencys_refusal_is_a_503_where_nothing_is_guarded(guarded, options):
    reply = guarded(**options).call(answer=DATABASE_IS_AWAY)
    assert (reply.status, reply.retry_after, reply.error) == (503, 5, None)
    assert isinstance(guarded(**options).call(answer=KeyError()).error, KeyError)


def test_so_it_is_from_a_wsgi_app_that_is_a_generator():
    def app(environ, start_response):
        raise DATABASE_IS_AWAY
        yield

    assert call_wsgi(WSGIGuardrail(app, mode="off"), "GET /").status == 503


@pytest.mark.parametrize("window", [{}, {"window_calls": 20}])
@pytest.mark.parametrize("protocol", ["asgi", "wsgi"])
def test_a_stream_that_a_refusal_breaks_off_is_no_success(protocol, window):
    def chunks():
        yield b"a"
        raise DATABASE_IS_AWAY

    guard = Guard(breaker=Breaker(**window))
    with pytest.RaisesGroup(Refused, allow_unwrapped=True):  # older Starlettes raise a group
        if protocol == "asgi":
            call_asgi(Guardrail(StreamingResponse(chunks()), guard=guard), "GET /")
        else:
            call_wsgi(WSGIGuardrail(flask.Response(chunks()), guard=guard), "GET /")
    [route] = guard.snapshot().routes.values()
    assert (route.outcomes["success"], route.outcomes["ignored"], route.breaker.calls) == (0, 1, 0)


@pytest.mark.parametrize(
    ("apps_own", "shown"), [("7", ["7"]), ("500", ["99"]), ("many", ["99"]), (None, ["99"])]
)
def test_the_client_sees_one_value_of_the_limit_that_has_less_left(apps_own, shown):
    headers = {"X-RateLimit-Limit": "1000"} | (
        {"X-RateLimit-Remaining": apps_own} if apps_own else {}
    )
    limit = RateLimit("100/minute", per="all")
    asgi = TestClient(Guardrail(Response(headers=headers), rate_limit=limit)).get("/").headers
    site = flask.Flask(__name__)
    site.get("/")(lambda: ("", headers))
    site.wsgi_app = WSGIGuardrail(site.wsgi_app, rate_limit=limit)
    for values in asgi.get_list, site.test_client().get("/").headers.getlist:
        assert values("x-ratelimit-remaining") == shown
        assert values("x-ratelimit-limit") == ["1000" if apps_own == "7" else "100"]


def test_a_limit_that_a_request_does_not_spend_from_gives_it_no_headers(guarded):
    free = RateLimit("5/minute", per="client", cost=lambda request: 0)
    service = guarded(rate_limit=[free, RateLimit("1000/minute", per="client")])
    assert service.call().headers["x-ratelimit-limit"] == "1000"


@pytest.mark.parametrize("options", [{}, {"cors_origins": "*"}])
@pytest.mark.parametrize("per", ["client", "all", "header:X-API-Key"])
def test_preflights_have_a_bound_of_their_own(guarded, per, options):
    service = guarded(rate_limit=RateLimit("3/minute", per=per), **options)
    assert sum(service.call("OPTIONS /", headers=PREFLIGHT).entered for _ in range(30)) == 12
    assert [service.call("POST /").status for _ in range(4)] == [200, 200, 200, 429]


def test_users_who_share_an_address_but_not_a_key_do_not_run_out_of_preflights():
    answer = Response(headers={"Access-Control-Allow-Methods": "POST"})
    app = Guardrail(answer, rate_limit=RateLimit("1/minute", per="header:X-API-Key"))
    headers = [(name.lower(), value) for name, value in PREFLIGHT.items()]
    assert {call_asgi(app, "OPTIONS /", headers=headers).status for _ in range(20)} == {200}


@pytest.mark.parametrize(("work", "second"), [("none", True), ("time", False), ("call", False)])
def test_work_after_a_caught_refusal_is_paid_for(guarded, work, second):
    service = guarded(rate_limit=ONCE, limits={"api": RateLimit("1/hour")})

    def view(request):
        with suppress(Refused):
            service.guard.limit("api").spend(cost=2)
        service.clock.advance(0.07 if work == "time" else 0)
        if work == "call":
            Dependency("db").protect(int)()
        return 429

    assert [service.call(answer=view).entered for _ in range(2)] == [True, second]
