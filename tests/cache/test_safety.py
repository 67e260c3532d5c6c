"""No user ever gets another's response, whatever the headers and the order."""

from contextlib import closing

import flask
import pytest
from django.core.handlers.wsgi import WSGIHandler
from django.http import HttpResponse, StreamingHttpResponse
from django.urls import path
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import PlainTextResponse, StreamingResponse
from starlette.routing import Route

from guardrail import Guard, Guardrail, WSGIGuardrail, time_left
from tests.cache.support import cached, says, start
from tests.support.django_site import django_urls, set_up_django
from tests.support.raw_requests import call_asgi, call_wsgi
from tests.support.service import Service
from tests.support.waiting import eventually

CREDENTIALS = "Authorization", "Cookie", "X-API-Key"
NAMES = *CREDENTIALS, "Host", "X-Forwarded-Host", "X-Plan", "Accept-Language"
requests = st.fixed_dictionaries(
    {
        "target": st.sampled_from(["/a", "/a", "/b"]),
        "client": st.sampled_from(["192.0.2.1", "192.0.2.1", "192.0.2.2"]),
        "headers": st.dictionaries(st.sampled_from(NAMES), st.sampled_from("xy"), max_size=2),
    }
)
responses = st.sampled_from(
    [
        *[{}] * 4,
        *[{"Cache_Control": "public"}] * 2,
        {"Cache_Control": 'public, PRIVATE="x'},
        {"Cache_Control": "no-store"},
        {"Cache_Control": 'x="public"'},
        {"Set_Cookie": "a=1", "Cache_Control": "public"},
        {"Vary": "accept-language"},
        {"Vary": "Accept-Language, *"},
        {"Vary": "Cookie", "Cache_Control": "public"},
    ]
)


def may_share(per, made_for, headers, asked):
    def differ(*names):
        return any(made_for["headers"].get(x) != asked["headers"].get(x) for x in names)

    control, vary = headers.get("Cache_Control", "").lower(), headers.get("Vary", "")
    is_signed_in = any(x in each["headers"] for x in CREDENTIALS[:2] for each in (made_for, asked))
    return not (
        made_for["target"] != asked["target"]
        or differ("Host", "X-Forwarded-Host", *(each.strip().title() for each in vary.split(",")))
        or "Set_Cookie" in headers
        or any(each in control + vary for each in ("private", "no-store", "*"))
        or (control != "public" and (differ(*CREDENTIALS) or (per == "all" and is_signed_in)))
        or (per == "client" and made_for["client"] != asked["client"])
        or (per == "header:X-Plan" and (differ("X-Plan") or "X-Plan" not in asked["headers"]))
    )


@pytest.mark.parametrize("adapter", ["asyncio", "wsgi"])
@settings(max_examples=60)
@given(
    per=st.sampled_from(["all", "all", "client", "header:X-Plan"]),
    steps=st.lists(
        st.tuples(requests, responses, st.sampled_from([200, 200, 500]), st.integers(0, 2)),
        min_size=4,
        max_size=10,
    ),
)
def test_a_response_goes_only_to_those_that_may_have_it(adapter, per, steps):
    with closing(Service(adapter, **cached(per, fresh_for=2, stale_for=60))) as service:
        sent = []
        for number, (asked, headers, status, then) in enumerate(steps):
            sent.append(request := start(service, **asked))
            request.answer = says(str(number), status, **headers)
            if then:  # or else it stays in flight, and the next may wait for it
                for each in sent:
                    each.may_answer.set()
                eventually(lambda: all(each.done for each in sent))
                service.clock.advance(3 * (then - 1))
    for number, request in enumerate(sent):
        if request.body.isdigit() and (source := int(request.body)) != number:
            made_for, headers, status, _ = steps[source]
            assert status == 200 and may_share(per, made_for, headers, steps[number][0])


@pytest.mark.parametrize("name", [None, "", object(), KeyError()])
def test_a_request_without_a_name_goes_past(guarded, name):
    def user(request):
        if isinstance(name, Exception):
            raise name
        return name

    service = guarded(**cached(user, fresh_for=60))
    assert all(service.call(answer=says("")).entered for _ in range(2))


def test_each_user_has_responses_of_their_own(guarded):
    service = guarded(**cached(lambda raw: raw["test.request"].sent_headers["N"], fresh_for=60))
    bodies = [
        service.call(answer=says(str(n)), headers={"N": x}).body for n, x in enumerate("abab")
    ]
    assert bodies == [b"0", b"1", b"0", b"1"]


def test_a_public_response_serves_those_that_are_signed_in_too(guarded):
    service = guarded(**cached(fresh_for=60))
    service.call(answer=says("one", Cache_Control="public"), headers={"Cookie": "a"})
    assert service.call(headers={"Authorization": "b"}).body == b"one"


@pytest.mark.parametrize(
    "other",
    [{"query_string": b"a=1"}, {"raw_path": b"/%61"}, {"scheme": "https"}, {"root": "/x"}],
)
def test_another_spelling_of_the_url_is_another_resource(other):
    app = Guardrail(PlainTextResponse("one"), **cached(fresh_for=60))
    ages = ["age" in call_asgi(app, "GET /a", **more).headers for more in ({}, other, {})]
    assert ages == [False, False, True]


def test_a_response_that_begins_a_session_further_out_is_not_shared():
    async def app(scope, receive, send):
        scope["session"]["csrf"] = "secret"
        await PlainTextResponse("secret")(scope, receive, send)

    app = Guardrail(app, **cached(fresh_for=60))
    assert not any("age" in call_asgi(app, "GET /", session={}).headers for _ in range(2))


@pytest.mark.parametrize("kind", ["in place", "dispatch"])
@pytest.mark.parametrize(("name", "value"), [("Set-Cookie", "csrf=1"), ("Vary", "Accept-Language")])
def test_the_headers_that_outer_middleware_adds_count_too(kind, name, value):
    inner = Guardrail(PlainTextResponse("mine"), **cached(fresh_for=60))

    async def dispatch(request, call_next):
        (response := await call_next(request)).headers[name] = value
        return response

    async def in_place(scope, receive, send):
        async def adding(message):
            if "status" in message:
                MutableHeaders(scope=message)[name] = value
            await send(message)

        await inner(scope, receive, adding)

    app = in_place if kind == "in place" else BaseHTTPMiddleware(inner, dispatch)
    replies = [call_asgi(app, "GET /", headers=[("accept-language", x)]) for x in "aba"]
    assert ["age" in each.headers for each in replies] == [False, False, name == "Vary"]


@pytest.mark.parametrize(
    "name", ["X-Forwarded-For", "X-Consumer-ID", "X-Amzn-Oidc-Data", "X-SSL-Client-DN", "X-Uid"]
)
def test_clients_at_one_address_are_told_apart_by_what_a_proxy_says(guarded, name):
    service = guarded(**cached("client", fresh_for=60))
    replies = [service.call(answer=says(x), headers={name: x}) for x in "aba"]
    assert [each.entered for each in replies] == [True, True, False]


def test_two_apps_under_one_guard_share_nothing():
    guard = Guard(**cached(fresh_for=60))
    apps = [Guardrail(PlainTextResponse(text), guard=guard) for text in ("admin", "public")]
    assert not any("age" in call_asgi(app, "GET /").headers for app in apps)


def test_what_a_handler_makes_in_haste_is_for_its_caller_alone(guarded):
    service = guarded(**cached(fresh_for=60), deadline_header="X-Timeout-Ms")

    def view(raw):
        return says("short" if (time_left() or 9) < 0.1 else "whole")(raw)

    assert service.call(answer=view, headers={"X-Timeout-Ms": "90"}).body == b"short"
    assert service.call(answer=view).body == b"whole"


def starlette(is_a_stream):
    body = "a" * 1000
    response = StreamingResponse([body, body]) if is_a_stream else PlainTextResponse(body)
    app = Starlette(routes=[Route("/", lambda request: response)])
    app.add_middleware(GZipMiddleware)
    app.add_middleware(BaseHTTPMiddleware, dispatch=lambda request, call_next: call_next(request))
    return Guardrail(app, **cached(fresh_for=60)), call_asgi


def in_flask(is_a_stream):
    app = flask.Flask(__name__)
    app.get("/")(lambda: iter("ab") if is_a_stream else "ab")
    return WSGIGuardrail(app, **cached(fresh_for=60)), call_wsgi


def django(is_a_stream):
    return WSGIGuardrail(WSGIHandler(), **cached(fresh_for=60)), call_wsgi


@pytest.mark.parametrize("is_a_stream", [False, True])
@pytest.mark.parametrize("build", [starlette, in_flask, django])
def test_a_frameworks_whole_response_is_shared_and_its_stream_is_not(build, is_a_stream):
    set_up_django()
    kind = StreamingHttpResponse if is_a_stream else HttpResponse
    with django_urls([path("", lambda request: kind(["a", "b"]))]):
        app, call = build(is_a_stream)
        replies = [call(app, "GET /") for _ in range(2)]
    assert [(each.status, "age" in each.headers) for each in replies] == [
        (200, False),
        (200, not is_a_stream),
    ]


def test_a_body_that_breaks_off_is_not_kept():
    def app(environ, start_response):
        start_response("200 OK", [("Content-Length", "2")])
        yield b"a"

    app = WSGIGuardrail(app, **cached(fresh_for=60))
    assert not any("age" in call_wsgi(app, "GET /").headers for _ in range(2))
