"""An app with django-ratelimit, and its twin with guardrail."""

import pytest
from django.core.cache import cache
from django.http import HttpResponse
from django.test import Client, override_settings
from django.urls import path

from guardrail import RateLimit
from tests.django.conftest import GUARDRAIL

ORIGINAL = """
from django_ratelimit.decorators import ratelimit

MIDDLEWARE = ["django_ratelimit.middleware.RatelimitMiddleware"]
RATELIMIT_VIEW = f"{__name__}.too_many"

@ratelimit(key="ip", rate="2/m", method="POST")
def sign_up(request):
    return HttpResponse()

@ratelimit(key="header:x-api-key", rate="2/m")
def item(request, id):
    return HttpResponse()

@ratelimit(key="post:username", rate="2/m")
def log_in(request):
    return HttpResponse()

@ratelimit(key="post:username", rate="2/m")
@ratelimit(key="post:token", rate="1/m")
def recover(request):
    return HttpResponse()
"""
TWIN = """
from guardrail.django import get_guard

MIDDLEWARE = ["guardrail.django.GuardrailMiddleware"]
GUARDRAIL = {"limits": {"logins": RateLimit("2/m"), "tokens": RateLimit("1/m")}, "rules": {
    "POST /sign-up": {"rate_limit": RateLimit("2/m", per="client")},
    "/items/{id}": {"rate_limit": RateLimit("2/m", per="header:X-API-Key")}}}

def sign_up(request):
    return HttpResponse()

def item(request, id):
    return HttpResponse()

@get_guard().limit("logins").protect(key=lambda request: request.POST.get("username"))
def log_in(request):
    return HttpResponse()

@get_guard().limit("logins").protect(key=lambda request: request.POST.get("username"))
@get_guard().limit("tokens").protect(key=lambda request: request.POST.get("token"))
def recover(request):
    return HttpResponse()
"""
ROUTES = {"sign-up": "sign_up", "items/<int:id>": "item", "log-in": "log_in", "recover": "recover"}


def too_many(request, error):
    return HttpResponse(status=429)


def story(client):
    return [
        *(client.get("/sign-up") for _ in range(3)),
        *(client.post("/sign-up", REMOTE_ADDR=f"192.0.2.{n}") for n in (1, 1, 2, 1)),
        *(client.get(f"/items/{id}", HTTP_X_API_KEY=key) for id, key in enumerate("aaba")),
        *(client.post("/log-in", {"username": name}) for name in "aaba"),
    ]


@pytest.fixture(params=[ORIGINAL, TWIN], ids=["django-ratelimit", "guardrail"])
def is_ours(request, configure, monkeypatch):
    """Installs each of the two apps in turn."""
    monkeypatch.setattr("django_ratelimit.core._get_window", lambda *_: 10**10)  # no edge passes
    cache.clear()
    names = {"__name__": __name__, "HttpResponse": HttpResponse, "RateLimit": RateLimit}
    imports, settings, views = request.param.split("\n\n", 2)
    exec(f"{imports}\n{settings}", names)
    configure(urls := [], [GUARDRAIL])
    with override_settings(**{name: value for name, value in names.items() if name.isupper()}):
        exec(views, names)
        urls += [path(route, names[view]) for route, view in ROUTES.items()]
        yield request.param is TWIN


def statuses(responses):
    return [each.status_code for each in responses]


def test_both_refuse_the_same_requests(is_ours):
    assert statuses(story(Client())) == [200] * 3 + [200, 200, 200, 429] * 3


def test_only_guardrail_refuses_with_a_429_and_headers_by_default(is_ours):
    with override_settings(**{} if is_ours else {"MIDDLEWARE": []}):
        *_, last = (Client().post("/sign-up") for _ in range(3))
    assert (last.status_code, "Retry-After" in last) == ((429, True) if is_ours else (403, False))


def test_only_guardrail_counts_requests_without_a_key_by_address(is_ours):
    found = statuses(Client().get("/items/1", REMOTE_ADDR=f"192.0.2.{n}") for n in range(3))
    assert found == [200, 200, 200 if is_ours else 429]


def test_only_guardrail_counts_the_views_of_one_limit_together(is_ours):
    paths = "/log-in", "/log-in", "/recover"
    found = statuses(Client().post(each, {"username": "a", "token": "t"}) for each in paths)
    assert found == [200, 200, 429 if is_ours else 200]


def test_only_in_guardrail_does_a_refused_request_spend_nothing(is_ours):
    found = statuses(Client().post("/recover", {"username": "a", "token": x}) for x in "ttu")
    assert found == [200, 429, 200 if is_ours else 429]


def test_both_count_an_ipv6_network_as_one_client(is_ours):
    found = statuses(Client().post("/sign-up", REMOTE_ADDR=f"2001:db8::{n}") for n in range(3))
    assert found == [200, 200, 429]


def test_the_twin_takes_no_more_lines():
    assert len(TWIN.splitlines()) <= len(ORIGINAL.splitlines())
