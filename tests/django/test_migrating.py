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
"""
TWIN = """
from guardrail.django import get_guard

MIDDLEWARE = ["guardrail.django.GuardrailMiddleware"]
GUARDRAIL = {"limits": {"logins": RateLimit("2/m")}, "rules": {
    "POST /sign-up": {"rate_limit": RateLimit("2/m", per="client")},
    "/items/{id}": {"rate_limit": RateLimit("2/m", per="header:X-API-Key")}}}

def sign_up(request):
    return HttpResponse()

def item(request, id):
    return HttpResponse()

@get_guard().limit("logins").protect(key=lambda request: request.POST.get("username"))
def log_in(request):
    return HttpResponse()
"""


def too_many(request, error):
    return HttpResponse(status=429)


def story(client):
    return [
        *(client.get("/sign-up") for _ in range(3)),
        *(client.post("/sign-up", REMOTE_ADDR=f"192.0.2.{n}") for n in (1, 1, 2, 1)),
        *(client.get(f"/items/{id}", HTTP_X_API_KEY=key) for id, key in enumerate("aaba")),
        *(client.post("/log-in", {"username": name}) for name in "aaba"),
    ]


@pytest.mark.parametrize("source", [ORIGINAL, TWIN], ids=["django-ratelimit", "guardrail"])
def test_both_refuse_the_same_requests(configure, monkeypatch, source):
    monkeypatch.setattr("django_ratelimit.core._get_window", lambda *_: 10**10)  # no edge passes
    cache.clear()
    names = {"__name__": __name__, "HttpResponse": HttpResponse, "RateLimit": RateLimit}
    imports, settings, views = source.split("\n\n", 2)
    exec(f"{imports}\n{settings}", names)
    configure(urls := [], [GUARDRAIL])
    with override_settings(**{name: value for name, value in names.items() if name.isupper()}):
        exec(views, names)
        routes = {"sign-up": "sign_up", "items/<int:id>": "item", "log-in": "log_in"}
        urls += [path(route, names[view]) for route, view in routes.items()]
        assert [each.status_code for each in story(Client())] == [200] * 3 + [
            200,
            200,
            200,
            429,
        ] * 3


def test_the_twin_takes_no_more_lines():
    assert len(TWIN.splitlines()) <= len(ORIGINAL.splitlines())
