"""A handle's arguments, its modes, and its use in each framework."""

import asyncio
import pickle
from decimal import Decimal

import flask
import pytest
from fastapi import BackgroundTasks, Depends, FastAPI
from starlette.responses import StreamingResponse
from starlette.testclient import TestClient

from guardrail import (
    Cap,
    ConfigError,
    Guard,
    Guardrail,
    RateLimit,
    Refused,
    Rule,
    WSGIGuardrail,
    client_address,
)
from guardrail.testing import ManualClock
from tests.routing.frameworks import FRAMEWORKS, Spec
from tests.support.django_site import django_urls, set_up_django
from tests.support.raw_requests import call_asgi, call_wsgi
from tests.support.waiting import eventually


@pytest.fixture
def guard():
    return Guard(limits={"api": RateLimit("2/minute"), "jobs": Cap(1)}, clock=ManualClock())


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda g: g.limit("apy"), ConfigError, "did you mean 'api'"),
        (lambda g: g.limit("api").spend("a", -1), ValueError, "0 or more"),
        (lambda g: g.limit("api").charge("a", float("nan")), ValueError, "0 or more"),
        (lambda g: g.limit("api").spend("a", "2"), TypeError, "not a number"),
        (lambda g: g.limit("api").spend("a", True), TypeError, "not a number"),
        (lambda g: g.limit("api").protect(cost=-1), ValueError, "0 or more"),
        (lambda g: g.limit("api").spend(), ValueError, "outside a request .* needs a key"),
        (lambda g: g.limit("api").spend(object()), TypeError, "cannot be a key"),
        (lambda g: g.limit("api").spend(client_address), TypeError, "cannot be a key"),
        (lambda g: g.limit("api").spend("a", Decimal("nan")), ValueError, "0 or more"),
        (lambda g: g.limit("api").protect()(FastAPI), TypeError, "is a class"),
        (lambda g: g.limit("api").hold("a"), TypeError, "is a rate limit"),
        (lambda g: g.limit("jobs").spend("a"), TypeError, "is a cap"),
    ],
)
def test_bad_input_gets_a_clear_error_and_spends_nothing(guard, use, error, message):
    with pytest.raises(error, match=message):
        use(guard)
    assert guard.limit("api").usage("a").remaining == 2


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Guard(limits={"api": "1/s"}, rules={"/": Rule(limits="apy")}), "mean 'api'"),
        (lambda: Guard(limits={"api": "1/s"}, rules={"/": Rule(limits="api")}), "who is counted"),
        (
            lambda: Guard(rate_limit=RateLimit("1/s", per="function:usr"), functions={"user": id}),
            "mean 'user'",
        ),
        (lambda: RateLimit(plans={"free": "1/minuet"}), "plans.free: "),
        (lambda: RateLimit("1/s", plans={"free": "1/s"}), "keep one"),
        (lambda: RateLimit("1/5 minutes", window="calendar"), "one minute, hour"),
        (lambda: RateLimit("1/day", window="calendar", timezone="Mars/Base"), "time zone"),
        (lambda: RateLimit("1/s", exempt=["office"]), "not networks"),
        (lambda: Rule(max_concurrency=[2, Cap(3)]), "keep the smaller"),
        (lambda: Cap(0), "whole number"),
        (lambda: Guard(client_address_header="X-Real-IP"), "add trusted_proxies"),
        (lambda: Guard().set("/a", limits=["api"]), "no limit named"),
    ],
)
def test_bad_settings_name_their_remedy(build, message):
    with pytest.raises(ConfigError, match=message):
        build()


def test_keys_of_any_length_or_script_count_apart_and_a_number_is_its_text(guard):
    api = guard.limit("api")
    keys = ["é" * 10**6, "é" * 10**6 + "\ud800", "用户", ("a", 1), 7]
    for key in keys:
        api.spend(key, Decimal("0.5"))
    assert {api.usage(key).remaining for key in [*keys, "7"]} == {1}


def test_a_refusal_says_which_limit_and_survives_a_task_queue(guard):
    with pytest.raises(Refused, match="'api' was reached") as raised:
        guard.limit("api").spend("a", 3)
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (copy.limit, copy.reason, copy.retry_after) == ("api", "rate_limit", 60)


@pytest.mark.parametrize("rules", [{}, {"/a": Rule(exempt=True)}], ids=["guarded", "exempt"])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_it_works_in_a_view_of_every_framework(framework, rules):
    guard = Guard(limits={"api": RateLimit("2/minute")}, rules=rules)
    spec, api = Spec("GET", ("a",), False, False), guard.limit("api")
    with FRAMEWORKS[framework]([spec], lambda spec: api.spend(), guard) as call:
        replies = [call("GET /a") for _ in range(3)]
    shown = [(each.status, each.headers["x-ratelimit-remaining"]) for each in replies]
    assert shown == [(200, "1"), (200, "0"), (429, "0")]


def test_it_works_in_dependencies_streams_and_background_tasks():
    guard, app = Guard(limits={"api": RateLimit("100/minute")}), FastAPI()
    api = guard.limit("api")

    def chunks():
        yield b"a"
        api.charge(cost=10)

    async def spend():
        await api.aspend()

    @app.get("/", dependencies=[Depends(spend), Depends(lambda: api.spend(cost=2))])
    def stream(tasks: BackgroundTasks):
        tasks.add_task(api.acharge, cost=20)
        return StreamingResponse(chunks())

    site = flask.Flask(__name__)
    site.get("/")(chunks)
    assert call_asgi(Guardrail(app, guard=guard), "GET /").headers["x-ratelimit-remaining"] == "97"
    call_wsgi(WSGIGuardrail(site, guard=guard), "GET /")
    assert asyncio.run(api.ausage("192.0.2.1")).remaining == 100 - 33 - 10


def test_protect_keeps_a_fastapi_views_signature_and_gives_it_to_its_functions(guard):
    app = FastAPI()

    async def owner(user, size):
        return user

    @app.get("/{user}")
    @guard.limit("api").protect(key=owner, cost=lambda user, size: size)
    async def view(user: str, size: int = 1):
        return size

    get = TestClient(Guardrail(app, guard=guard)).get
    assert [get(url).status_code for url in ("/a?size=2", "/a", "/b", "/b?size=x")] == [
        200,
        429,
        200,
        422,
    ]


def test_protect_works_on_djangos_class_based_views_and_rest_frameworks(guard):
    set_up_django()
    from django.core.handlers.wsgi import WSGIHandler
    from django.http import HttpResponse
    from django.urls import path
    from django.views import View
    from rest_framework.views import APIView

    @guard.limit("api").protect(key=lambda self, request, user: user)
    def get(self, request, user):
        return HttpResponse()

    urls = [
        path(f"{b.__name__}/<user>", type("V", (b,), {"get": get}).as_view())
        for b in (View, APIView)
    ]
    with django_urls(urls):
        app, paths = WSGIGuardrail(WSGIHandler(), guard=guard), ["/View/a", "/APIView/a"] * 2
        assert [call_wsgi(app, f"GET {each}").status for each in paths] == [200, 200, 429, 429]


def test_protect_holds_a_slot_for_as_long_as_a_generator_runs(guard):
    jobs = guard.limit("jobs")

    @jobs.protect(key="a")
    def items():
        yield jobs.usage("a").remaining

    @jobs.protect(key="a")
    async def async_items():
        yield (await jobs.ausage("a")).remaining

    async def collect():
        return [each async for each in async_items()]

    assert (list(items()), asyncio.run(collect()), jobs.usage("a").remaining) == ([0], [0], 1)


def test_protect_holds_a_slot_for_the_stream_that_a_view_returns(guard):
    jobs, app, site = guard.limit("jobs"), FastAPI(), flask.Flask(__name__)
    helper = jobs.protect(key="a")(lambda: None)

    def chunks():
        yield str(jobs.usage("a").remaining)

    def after_helpers(respond):
        helper(), helper()
        return jobs.protect(key="a")(lambda: respond(chunks()))()

    app.get("/")(lambda: after_helpers(StreamingResponse))
    site.get("/")(lambda: after_helpers(flask.Response))
    site.wsgi_app = WSGIGuardrail(site.wsgi_app, guard=guard)
    assert TestClient(Guardrail(app, guard=guard)).get("/").text == "0"
    assert site.test_client().get("/", buffered=True).text == "0"
    assert jobs.usage("a").remaining == 1


def test_protect_sees_that_djangos_as_view_is_async(guard):
    set_up_django()
    from django.http import HttpRequest, HttpResponse
    from django.views import View

    class Page(View):
        async def get(self, request):
            return HttpResponse(guard.limit("jobs").usage("a").remaining)

    (request := HttpRequest()).method = "GET"
    view = guard.limit("jobs").protect(key="a")(Page.as_view())
    assert asyncio.run(view(request)).content == b"0"


def test_a_generator_that_is_dropped_mid_response_frees_its_slot(guard):
    def chunks():
        with guard.limit("jobs").hold("a"):
            yield

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        next(never_closed)
        seen.append(guard.limit("jobs").usage("a").remaining)

    never_closed, seen = chunks(), []
    call_asgi(Guardrail(app, guard=guard), "GET /")
    assert (seen, guard.limit("jobs").usage("a").remaining) == ([0], 1)


def test_a_refusal_after_a_charge_has_only_its_own_headers():
    guard = Guard(limits={"api": RateLimit("1/minute"), "tokens": RateLimit("99/minute")})

    async def app(scope, receive, send):
        await guard.limit("tokens").acharge()
        await guard.limit("api").aspend(cost=2)

    assert TestClient(Guardrail(app, guard=guard)).get("/").headers["x-ratelimit-limit"] == "1"


def test_a_charge_with_no_plan_leaves_the_headers_of_the_plan_that_was_named(guarded):
    service = guarded(limits={"api": RateLimit(plans={"free": "1/minute", "paid": "9/minute"})})
    api = service.guard.limit("api")
    reply = service.call(answer=lambda request: api.spend(plan="paid") or api.charge(cost=2))
    assert reply.headers["x-ratelimit-limit"] == "9"


@pytest.mark.parametrize("cost", [3, lambda request: 3])
def test_the_cost_defaults_to_the_limits_own(guarded, cost):
    service = guarded(limits={"api": RateLimit("9/minute", cost=cost)})
    api = service.guard.limit("api")
    service.call(answer=lambda request: api.spend("a") or api.spend("a", 1))
    assert api.usage("a").remaining == 5


def test_an_exempt_operator_can_see_and_reset_a_client_that_was_counted_by_address(guarded):
    limit = RateLimit("1/minute", per="header:X-User", exempt=["10.0.0.1"])
    service, seen = guarded(limits={"api": limit}), []
    api = service.guard.limit("api")
    service.call(answer=lambda request: api.spend())

    def operator(request):
        seen.append(api.usage("192.0.2.1").remaining)
        api.reset("192.0.2.1")

    service.call(answer=operator, client="10.0.0.1")
    assert (seen, service.call(answer=lambda request: api.spend()).status) == ([0], 200)


def test_what_a_handler_spent_stays_spent_if_a_dependency_then_refuses(guarded):
    service = guarded(limits={"api": RateLimit("2/minute")})
    api = service.guard.limit("api")
    reply = service.call(answer=lambda request: api.spend("a") or Refused("circuit_open", 1))
    assert (reply.status, api.usage("a").remaining) == (503, 1)


def test_a_named_limit_can_be_tried_and_a_rule_that_is_tried_spends_none_of_one(guarded):
    limits = {
        "tried": RateLimit("1/minute", mode="shadow"),
        "api": RateLimit("1/minute", per="all"),
    }
    service = guarded(limits=limits, rules={"/a": Rule(limits="api", mode="shadow")})
    tried = service.guard.limit("tried")
    replies = [service.call("/a", answer=lambda request: tried.spend()) for _ in range(3)]
    assert {(each.status, "x-ratelimit-limit" in each.headers) for each in replies} == {
        (200, False)
    }
    assert service.guard.snapshot().routes["/a"].shadow_refusals["rate_limit"] == 4
    assert service.guard.limit("api").usage().remaining == 1


def test_a_handle_follows_the_rules_file_and_its_functions(tmp_path, guarded):
    def write(limit):
        file.write_text(f"version = 1\n{limit}")

    file = tmp_path / "rules.toml"
    write('[limits.api]\nrate = "1/minute"\nper = "function:user"\n[rules."/"]\nlimits = ["api"]')
    guard = Guard.from_file(file, functions={"user": lambda request: "a"})
    api = guard.limit("api")
    assert [guarded(guard=guard).call().status for _ in range(2)] == [200, 429]
    write('[limits.api]\nrate = "5/minute"')
    eventually(lambda: api.usage("a").remaining == 4)
    write("")
    eventually(lambda: guard.snapshot().workers[0].stale_rules)
    assert api.usage("a").limit == 5


@pytest.mark.parametrize(
    "exempt", [["10.0.0.0/8"], lambda r: r["test.request"].client == "10.0.0.1"]
)
def test_the_exempt_are_not_counted(guarded, exempt):
    limit = RateLimit("1/minute", per="all", exempt=exempt)
    service = guarded(rate_limit=limit, max_concurrency=Cap(1, per="client", exempt=exempt))
    assert [service.start(client="10.0.0.1").entered for _ in range(2)] == [True, True]
    assert [service.call().status for _ in range(2)] == [200, 429]


@pytest.mark.parametrize("rules", [{}, {"/": Rule(exempt=True)}])
@pytest.mark.parametrize(
    ("options", "address"),
    [
        ({}, "192.0.2.1"),
        ({"trusted_proxies": "192.0.2.1"}, "203.0.113.9"),
        ({"trusted_proxies": "192.0.2.1", "client_address_header": "X-Real-IP"}, "2001:db8::1"),
        ({"trusted_proxies": "10.0.0.1", "client_address_header": "X-Real-IP"}, "192.0.2.1"),
    ],
)
def test_the_app_can_ask_for_the_address_that_is_counted(guarded, options, address, rules):
    seen, headers = [], {"X-Forwarded-For": "1.1.1.1, 203.0.113.9", "X-Real-IP": "2001:db8::1"}
    service = guarded(rules=rules, **options)
    service.call(answer=lambda request: seen.append(client_address(request)), headers=headers)
    assert seen == [address]


@pytest.mark.parametrize("limit", [RateLimit("2/minute"), Cap(1)])
def test_a_key_that_cannot_be_printed_raises_and_lifts_nothing(limit):
    class Nameless:
        def __str__(self):
            return None

    @Guard(limits={"x": limit}).limit("x").protect(key=Nameless())
    def view():
        pytest.fail("it ran uncounted")

    with pytest.raises(TypeError, match="__str__"):
        view()
