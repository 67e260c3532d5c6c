"""One project, reached in each of the four ways in which Django can be called."""

import asyncio
from contextlib import ExitStack
from functools import partial

import pytest

from guardrail.testing import ManualClock
from tests.support.django_site import django_urls, set_up_django
from tests.support.raw_requests import Reply, call_asgi, call_wsgi

set_up_django()

GUARDRAIL = "guardrail.django.GuardrailMiddleware"


def _reply(response):
    headers = {name.lower(): value for name, value in response.items()}
    return Reply(
        response.status_code, headers | dict.fromkeys(["set-cookie"] * bool(response.cookies))
    )


def _caller(way):
    from django.core.handlers.asgi import ASGIHandler
    from django.core.handlers.wsgi import WSGIHandler
    from django.test import AsyncClient, Client

    if way == "wsgi":
        return partial(call_wsgi, WSGIHandler())
    if way == "asgi":
        return partial(call_asgi, ASGIHandler())
    client = (Client if way == "client" else AsyncClient)(raise_request_exception=False)

    def call(target, headers=()):
        client.cookies.clear()
        response = client.generic(*target.split(" "), headers=dict(headers))
        return _reply(response if way == "client" else asyncio.run(response))

    return call


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def configure(clock):
    """Sets the URLs, the middleware and the guard's arguments for this test."""
    with ExitStack() as stack:

        def configure(urls=(), middleware=(GUARDRAIL,), **options):
            options = {"adaptive": False, "clock": clock} | options
            stack.enter_context(django_urls(urls, MIDDLEWARE=middleware, GUARDRAIL=options))

        yield configure


@pytest.fixture(params=["wsgi", "asgi", "client", "async-client"])
def site(request, configure):
    """Takes the arguments of `configure`, and returns a function that makes a request."""

    def site(*arguments, **options):
        configure(*arguments, **options)
        return _caller(request.param)

    return site
