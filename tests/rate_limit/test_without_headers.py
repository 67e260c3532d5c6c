"""`RateLimit(headers=False)`."""

from fastapi import FastAPI

from guardrail import Guard, RateLimit
from guardrail.openapi import describe

HIDDEN = RateLimit("1/hour", per="client", headers=False)


def rate_headers(reply):
    return {name: value for name, value in reply.headers.items() if "ratelimit" in name}


def test_neither_a_response_nor_a_refusal_has_them(guarded):
    service = guarded(rate_limit=HIDDEN)
    served, refused = service.call(), service.call()
    assert (served.status, refused.status, refused.retry_after > 0) == (200, 429, True)
    assert rate_headers(served) == rate_headers(refused) == {}


def test_a_named_limit_sends_none_either(guarded):
    service = guarded(limits={"a": HIDDEN})
    replies = [service.call(answer=lambda _: service.guard.limit("a").spend()) for _ in range(2)]
    assert [(each.status, rate_headers(each)) for each in replies] == [(200, {}), (429, {})]


def test_a_roomier_limit_still_sends_its_own(guarded):
    headers = guarded(rate_limit=[HIDDEN, RateLimit("9/minute", per="client")]).call().headers
    assert (headers["x-ratelimit-limit"], headers["x-ratelimit-remaining"]) == ("9", "8")


def test_openapi_promises_none():
    app = FastAPI()
    app.get("/a")(lambda: None)
    describe(app, Guard(rate_limit=HIDDEN))
    refusal = app.openapi()["paths"]["/a"]["get"]["responses"]["429"]
    assert refusal["headers"].keys() == {"Guardrail-Reason", "Retry-After"}
