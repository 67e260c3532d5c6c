"""`guardrail.openapi.describe`."""

import copy

from fastapi import APIRouter, FastAPI
from fastapi.testclient import TestClient
from openapi_spec_validator import validate

from guardrail import Breaker, Cap, Fallback, Guard, Guardrail, RateLimit, Rule
from guardrail.openapi import describe

RULES = {
    "POST /v1/login": Rule(rate_limit=RateLimit("1/hour", per="client"), response_timeout=5),
    "/v1/reports/{id}": Rule(
        max_concurrency=[Cap(4), Cap(1, per="client")],
        breaker=Breaker(),
        fallback=Fallback(json=[], status=200),
    ),
    "/v1/files/*": Rule(max_concurrency=1, max_queueing_time=1, adaptive=False),
    "/v1/trial": Rule(rate_limit=RateLimit("1/hour", per="all"), mode="shadow"),
    "/v1/open": Rule(exempt=True),
}


def described(**options):
    app, router, guard = FastAPI(), APIRouter(prefix="/v1"), Guard(**options)
    app.add_middleware(Guardrail, guard=guard)
    describe(app, guard)
    router.post("/login", name="log_in", responses={429: {"description": "Slow down."}})(
        lambda: None
    )
    router.delete("/reports/{id}", name="drop")(lambda id: None)
    for number, path in enumerate(
        ["/login", "/reports/{id}", "/files/{id:path}", "/trial", "/open"]
    ):
        router.get(path, name=f"get{number}")((lambda id: None) if "{" in path else lambda: None)
    app.include_router(router)
    return app


def reasons(schema):
    return {
        f"{method} {path}": {
            status: each["headers"]["Guardrail-Reason"]["schema"]["enum"]
            for status, each in operation["responses"].items()
            if "headers" in each
        }
        for path, operations in schema["paths"].items()
        for method, operation in operations.items()
    }


def test_each_operation_gets_its_own_refusals_and_the_schema_stays_valid():
    app = described(rules=RULES)
    schema = copy.deepcopy(TestClient(app).get("/openapi.json").json())
    validate(schema)
    busy = ["overload", "isolated", "circuit_open", "concurrency"]
    assert reasons(schema) == {
        "post /v1/login": {
            "429": ["rate_limit"],
            "503": ["overload", "isolated"],
            "504": ["response_timeout"],
        },
        "get /v1/login": {"503": ["overload", "isolated"]},
        "get /v1/reports/{id}": {"200": busy, "429": ["client_concurrency"]},
        "delete /v1/reports/{id}": {"503": busy, "429": ["client_concurrency"]},
        "get /v1/files/{id}": {"503": ["queue_full", "queue_timeout"]},
        "get /v1/trial": {"503": ["overload", "isolated"]},
        "get /v1/open": {},
    }
    assert schema["paths"]["/v1/login"]["post"]["responses"]["429"]["description"] == "Slow down."
    assert app.openapi() == schema


def test_a_real_refusal_is_as_described_and_any_handler_may_use_a_named_limit():
    app = described(limits={"api": RateLimit("1/hour")}, rate_limit=RateLimit("1/hour", per="all"))
    refusal = [TestClient(app).get("/v1/trial") for _ in range(2)][1]
    promised = app.openapi()["paths"]["/v1/trial"]["get"]["responses"]["429"]
    assert refusal.headers["content-type"] in promised["content"]
    assert all(name in refusal.headers for name in promised["headers"])
    assert [*refusal.json()] == app.openapi()["components"]["schemas"]["GuardrailRefusal"][
        "required"
    ]
    named = described(limits={"api": RateLimit("1/hour")}, rules=RULES)
    assert reasons(named.openapi())["get /v1/open"] == {"429": ["rate_limit"]}
