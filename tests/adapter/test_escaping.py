"""A dependency's refusal is a 503 in every framework, however it is mounted, with nothing added."""

from contextlib import contextmanager

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount, Route

from guardrail import Breaker, Guard, Guardrail, RateLimit, Refused
from tests.routing.frameworks import FRAMEWORKS, Spec
from tests.support.raw_requests import call_asgi


@contextmanager
def in_a_sub_app(specs, ran, guard):
    app = Starlette(routes=[Mount("", Starlette(routes=[Route("/a", ran)]))])
    app.add_middleware(Guardrail, guard=guard)
    yield lambda target: call_asgi(app, target)


@pytest.mark.parametrize("mode", ["enforce", "off"])
@pytest.mark.parametrize(
    "error", [Refused("concurrency", 7), ExceptionGroup("", [Refused("concurrency", 7)])]
)
@pytest.mark.parametrize(
    "build", [*FRAMEWORKS.values(), in_a_sub_app], ids=[*FRAMEWORKS, "sub-app"]
)
def test_it_is_no_failure_and_spends_nothing(build, error, mode):
    def refuse(spec):
        raise error

    once = RateLimit("1/hour", per="all")
    guard = Guard(breaker=Breaker(error_count=1), rate_limit=once, mode=mode)
    with build([Spec("GET", ("a",), False, False)], refuse, guard) as call:
        replies = [call("GET /a") for _ in range(2)]
    assert [(each.status, each.headers.get("retry-after")) for each in replies] == [(503, "7")] * 2
    assert {each.headers["guardrail-reason"] for each in replies} == {"concurrency"}
