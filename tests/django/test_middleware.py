import asyncio

import pytest
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.core.signals import request_started
from django.http import HttpResponse, StreamingHttpResponse
from django.middleware.csrf import get_token
from django.test import AsyncClient, Client, RequestFactory, override_settings
from django.urls import path

import guardrail
from guardrail import (
    Breaker,
    Cap,
    ConfigError,
    Fallback,
    Guard,
    Guardrail,
    RateLimit,
    Refused,
    ResponseCache,
    Rule,
    WSGIGuardrail,
)
from guardrail.django import GuardrailMiddleware, get_guard
from tests.django.conftest import GUARDRAIL
from tests.support.raw_requests import call_asgi, call_wsgi

TWICE = Rule(rate_limit=RateLimit("2/minute", per="client"))
SESSION = "django.contrib.sessions.middleware.SessionMiddleware"
CSRF = "django.middleware.csrf.CsrfViewMiddleware"


def ok(request, **named):
    return HttpResponse("ok")


def statuses(call, *paths, **details):
    return [call(f"GET {each}", **details).status for each in paths]


def test_a_rule_holds_for_its_route_and_sends_its_headers(site):
    call = site([path("a/<int:id>", lambda r, id: ok(r)), path("b", ok)], rules={"/a/{id}": TWICE})
    replies = [call(f"GET /a/{n}") for n in range(3)]
    assert [each.status for each in replies] == [200, 200, 429]
    assert [each.headers["x-ratelimit-remaining"] for each in replies] == ["1", "0", "0"]
    assert replies[2].headers["guardrail-reason"] == "rate_limit"
    assert statuses(call, "/b") == [200]


def test_a_redirect_to_add_a_slash_spends_nothing(site):
    middleware = ["django.middleware.common.CommonMiddleware", GUARDRAIL]
    call = site([path("a/", ok)], middleware, rate_limit=TWICE.rate_limit)
    assert statuses(call, *["/a"] * 3, *["/a/"] * 3) == [301, 301, 301, 200, 200, 429]


def test_an_error_opens_only_its_routes_breaker(site):
    call = site([path("a", lambda _: 1 / 0), path("b", ok)], breaker=Breaker(error_count=1))
    assert statuses(call, "/a", "/a", "/b") == [500, 503, 200]


def test_a_refusal_in_a_view_is_a_503_and_no_failure(site):
    def view(request):
        raise Refused("circuit_open", 7, "payments")

    call = site([path("a", view)], breaker=Breaker(error_count=1))
    replies = [call("GET /a") for _ in range(2)]
    assert [(x.status, x.headers["retry-after"]) for x in replies] == [(503, "7")] * 2


def test_only_failed_logins_lock_an_account(site):
    def log_in(request, status):
        get_guard().limit("logins").spend("ann")
        return HttpResponse(status=status)

    limits = {"logins": RateLimit("2/hour", count_statuses=[401])}
    call = site([path("<int:status>", log_in)], limits=limits)
    assert statuses(call, *["/200"] * 3, *["/401"] * 3) == [200, 200, 200, 401, 401, 429]


def test_a_view_knows_its_deadline(site):
    def view(request):
        return HttpResponse(headers={"left": guardrail.time_left()})

    call = site([path("a", view)], deadline_header="X-Timeout-Ms")
    assert float(call("GET /a", headers=[("x-timeout-ms", "1500")]).headers["left"]) == 1.5
    assert statuses(call, "/a", headers=[("x-timeout-ms", "0")]) == [504]


def test_metrics_are_served(site):
    assert statuses(site([path("a", ok)], metrics_path="/metrics"), "/metrics") == [200]


def test_a_response_is_reused_and_then_stands_in_for_an_error(site, clock):
    answers = [200, 500]
    cache = ResponseCache(per="all", fresh_for=5, stale_for=60)
    urls = [path("a", lambda _: HttpResponse("a", status=answers.pop(0)))]
    call = site(urls, rules={"/a": Rule(cache=cache)})
    assert (statuses(call, "/a", "/a"), answers) == ([200, 200], [500])
    clock.advance(10)
    reply = call("GET /a")
    assert (reply.status, reply.headers["age"], answers) == (200, "10", [])


@pytest.mark.parametrize("place", [0, 2], ids=["first", "last"])
@pytest.mark.parametrize("touch", [get_token, lambda request: request.session.update({"a": 1})])
def test_a_response_that_gets_a_cookie_is_never_shared(site, place, touch):
    runs, middleware = [], [SESSION, CSRF]
    middleware.insert(place, GUARDRAIL)
    urls = [path("a", lambda request: runs.append(touch(request)) or ok(request))]
    call = site(urls, middleware, rules={"/a": Rule(cache=ResponseCache(per="all", fresh_for=9))})
    assert ["set-cookie" in call("GET /a").headers for _ in range(2)] == [True, True]
    assert len(runs) == 2


def test_a_fallback_replaces_an_error(site):
    rule = Rule(fallback=Fallback(json=[], status=200, on_error=True))
    reply = site([path("a", lambda _: 1 / 0)], rules={"/a": rule})("GET /a")
    assert (reply.status, reply.headers["content-type"]) == (200, "application/json")


class Tenant:
    urlpatterns = [path("items/<slug:name>", lambda _, name: 1 / 0), path("fine", lambda r: ok(r))]


def with_tenants(get_response):
    def middleware(request):
        if request.META["HTTP_HOST"].endswith("tenant.test"):
            request.urlconf = Tenant
        return get_response(request)

    return middleware


def test_the_routes_of_a_requests_own_urlconf_are_told_apart(site):
    middleware = [GUARDRAIL, f"{__name__}.with_tenants"]
    urls = [path("<path:page>", ok)]
    call = site(urls, middleware, breaker=Breaker(error_count=2), rules={"/fine": TWICE})
    tenant = {"headers": [("host", "tenant.test")]}
    assert statuses(call, "/fine", **tenant) == [200]
    assert statuses(call, "/items/a", "/items/b", "/items/c", **tenant) == [500, 500, 503]
    assert statuses(call, "/fine", "/fine", **tenant) == [200, 429]


def test_each_host_goes_by_its_own_urlconf(configure):
    configure([path("<path:page>", ok)], [GUARDRAIL, f"{__name__}.with_tenants"])
    for host in ["www.test", "tenant.test"] * 2:
        Client(HTTP_HOST=host).get("/fine")
    routes = get_guard().snapshot().routes.items()
    served = {name: sum(route.outcomes.values()) for name, route in routes}
    assert served == {"/<path:page>": 3, "/fine": 1}  # the tenant's first is not yet known as such


def test_a_rule_holds_for_a_path_beyond_ascii(configure):
    configure(
        [path("é", lambda request: HttpResponse(request.META["PATH_INFO"]))], rules={"/é": TWICE}
    )
    assert Client().get("/é").content.decode() == "/é"
    assert [Client().get("/é").status_code for _ in range(2)] == [200, 429]


@pytest.mark.parametrize(
    ("call", "wrapper", "handler"),
    [(call_wsgi, WSGIGuardrail, WSGIHandler), (call_asgi, Guardrail, ASGIHandler)],
)
def test_an_app_that_is_wrapped_as_well_counts_once(configure, call, wrapper, handler):
    configure([path("a", ok)], rules={"/a": TWICE})
    app = wrapper(handler(), guard=get_guard())
    assert [call(app, "GET /a").status for _ in range(3)] == [200, 200, 429]
    under_another = wrapper(handler(), adaptive=False)
    assert call(under_another, "GET /a").status == 429


def test_a_request_that_a_view_makes_itself_is_not_counted_again(site):
    urls = [
        path("a", ok),
        path("preview", lambda _: HttpResponse(status=Client().get("/a").status_code)),
    ]
    assert statuses(site(urls, max_concurrency=1), "/preview") == [200]


def test_the_handler_is_still_the_sender_of_its_signals(configure):
    configure([path("a", ok)])
    heard = []
    request_started.connect(receiver := lambda **_: heard.append(1), sender=WSGIHandler)
    call_wsgi(WSGIHandler(), "GET /a")
    request_started.disconnect(receiver, sender=WSGIHandler)
    assert heard == [1]


def test_it_can_be_built_by_hand(configure):
    configure([path("a", ok)], rules={"/a": TWICE})
    middleware = GuardrailMiddleware(ok)
    assert [middleware(RequestFactory().get("/a")).status_code for _ in range(3)] == [200, 200, 429]


def test_overridden_settings_hold_at_once_and_the_old_counts_return(site):
    call = site([path("a", ok)], rules={"/a": TWICE})
    assert statuses(call, "/a", "/a", "/a") == [200, 200, 429]
    with override_settings(GUARDRAIL=(other := Guard(adaptive=False))):
        assert (get_guard(), statuses(call, "/a")) == (other, [200])
    assert statuses(call, "/a") == [429]


def test_a_handle_that_was_made_on_import_follows_overridden_settings(site):
    call = site(urls := [], limits={"a": RateLimit("1/hour")})
    urls.append(path("a", get_guard().limit("a").protect()(ok)))
    with override_settings(GUARDRAIL={"limits": {"a": RateLimit("2/hour")}}):
        assert statuses(call, "/a", "/a", "/a") == [200, 200, 429]
    assert statuses(call, "/a", "/a") == [200, 429]


@pytest.mark.parametrize("handler", [WSGIHandler, ASGIHandler])
def test_mistakes_stop_the_server_from_starting(configure, handler):
    for name in "Guardrail", "WSGIGuardrail":
        configure(middleware=[f"guardrail.{name}"])
        with pytest.raises(ConfigError, match=f'^{name} .* use "{GUARDRAIL}"'):
            handler()
    configure(max_concurency=1)
    with pytest.raises(ConfigError, match="max_concurrency"):
        handler()
    with override_settings(GUARDRAIL="rules.toml"), pytest.raises(ConfigError, match="not a Guard"):
        handler()


def test_the_client_gets_the_views_own_response(configure):
    (response := HttpResponse("ok")).set_cookie("a", "b")
    configure([path("a", lambda _: response)], rules={"/a": Rule(response_timeout=60)})
    assert Client().get("/a") is asyncio.run(AsyncClient().get("/a")) is response


def chunks():
    yield from (b"a", guardrail.time_left() and b"b")


async def async_chunks():
    for chunk in chunks():
        yield chunk


@pytest.mark.parametrize("stream", [chunks, async_chunks])
@pytest.mark.parametrize("client", [Client, AsyncClient])
def test_a_stream_keeps_its_slot_until_a_test_has_read_or_closed_it(configure, client, stream):
    cached = Rule(cache=ResponseCache(per="all", fresh_for=9))
    urls = [path("a", lambda _: StreamingHttpResponse(stream(), headers={"Content-Length": 2}))]
    configure(urls, max_concurrency=1, client_timeout=5, rules={"/a": cached})

    async def get():
        return await (
            AsyncClient().get("/a")
            if client is AsyncClient
            else asyncio.to_thread(Client().get, "/a")
        )

    async def story():
        content = (await get()).streaming_content
        assert (await get()).status_code == 503
        read = [x async for x in content] if stream is async_chunks else list(content)
        assert read == [b"a", b"b"]
        (await get()).close()
        assert (await get()).streaming

    asyncio.run(story())


@pytest.mark.parametrize("stream", [chunks, async_chunks])
def test_a_protected_generator_is_refused_before_its_response_starts(configure, stream):
    configure(urls := [], limits={"a": Cap(1)}, client_timeout=5)
    protected = get_guard().limit("a").protect()(stream)
    urls.append(path("a", lambda _: StreamingHttpResponse(protected())))

    async def story():
        content = (await AsyncClient().get("/a")).streaming_content
        assert (await AsyncClient().get("/a")).status_code == 503
        return [x async for x in content] if stream is async_chunks else list(content)

    assert asyncio.run(story()) == [b"a", b"b"]


def test_a_view_that_hangs_gets_a_504_under_the_async_client(configure):
    async def view(request):
        await asyncio.Event().wait()

    configure([path("a", view)], response_timeout="10ms")
    assert asyncio.run(AsyncClient().get("/a")).status_code == 504


def test_a_views_rule_outlasts_overridden_settings(site, monkeypatch):
    monkeypatch.setattr("guardrail.django._settings._handlers", [])
    call = site(urls := [])
    get_guard()
    with override_settings(GUARDRAIL={"adaptive": False}):  # under which the views are imported
        urls.append(path("a", get_guard().rule(rate_limit=TWICE.rate_limit)(lambda r: ok(r))))
        assert statuses(call, "/a", "/a", "/a") == [200, 200, 429]
    assert statuses(call, "/a", "/a", "/a") == [200, 200, 429]
    get_guard().clear()
    assert statuses(call, "/a") == [200]
