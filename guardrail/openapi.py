"""`describe(app, guard)` adds each operation's possible refusals to a FastAPI app's schema."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from guardrail._cap.settings import Cap
from guardrail._core import counters
from guardrail._core.refusal import RATE_HEADERS, TIMED_OUT, responses_for
from guardrail._core.response import Response
from guardrail._rate_limit.settings import RateLimit
from guardrail._routing.frameworks import table_of
from guardrail._routing.modes import is_guarded
from guardrail._routing.rulebook import Match, ResolvedRules, Rulebook, parse_rules
from guardrail._runtime.runtime import Runtime
from guardrail.guard import Guard

__all__ = ["describe"]

_Json = dict[str, Any]
_CONVERTER = re.compile(r":\w+(?=\})")
_PROBLEM_TYPE = "application/problem+json"
_PROBLEM = {
    "type": "object",
    "required": ["title", "status", "reason"],
    "properties": {
        "title": {"type": "string"},
        "status": {"type": "integer"},
        "reason": {
            "type": "string",
            "enum": [*counters.REASONS, "response_timeout", "dependency_timeout"],
        },
    },
}
_MEANINGS = {
    "Retry-After": "The seconds to wait before trying again.",
    RATE_HEADERS[0]: "The number that the rate limit allows.",
    RATE_HEADERS[1]: "How much of that is left.",
    RATE_HEADERS[2]: "The Unix time at which the request would be allowed.",
}


def describe(app: Any, guard: Guard) -> None:
    """Call it at any time before the schema is first asked for.

    A response that an operation declares itself is kept, and gains only the headers.
    """
    generate = app.openapi

    def openapi() -> _Json:
        schema: _Json = generate()
        _add_refusals(schema, app, guard._runtime)
        return schema

    app.openapi = openapi


def _add_refusals(schema: _Json, app: Any, runtime: Runtime) -> None:
    settings = runtime.settings
    rulebook = Rulebook(settings, parse_rules(settings).values(), table_of(app), runtime.handlers)
    # Any handler may use a named limit that no rule does.
    on_rules = {name for rule in runtime.every_rule().values() for name in rule.limits}
    in_code = [
        limit
        for name, limit in settings.limits.items()
        if name not in on_rules and (limit.mode or settings.mode) == "enforce"
    ]
    for route in rulebook.table.routes:
        path = _CONVERTER.sub("", route.pattern.path)
        for method in sorted(route.pattern.methods):
            if operation := schema.get("paths", {}).get(path, {}).get(method.lower()):
                match = Match(method, None, route, (rulebook.matcher.find(path),), None)
                by_status = defaultdict[int, list[Response]](list)
                policy = rulebook.policy_at(match)
                limits = [*in_code, *_limits(policy)]
                has_headers = any(isinstance(x, RateLimit) and x.headers for x in limits)
                for response in _refusals(policy, method, limits):
                    by_status[response.status].append(response)
                for status, responses in sorted(by_status.items()):
                    _add(operation.setdefault("responses", {}), str(status), responses, has_headers)
                    schema.setdefault("components", {}).setdefault("schemas", {})
                    schema["components"]["schemas"].setdefault("GuardrailRefusal", _PROBLEM)


def _limits(policy: ResolvedRules) -> Iterator[RateLimit | Cap]:
    for budget in policy.budgets if is_guarded(policy.settings) else ():
        yield from budget.rate_limits("enforce")
        yield from budget.keyed_caps("enforce")


def _refusals(
    policy: ResolvedRules, method: str, limits: list[RateLimit | Cap]
) -> Iterator[Response]:
    yield from _for_lack_of_room(policy, method) if is_guarded(policy.settings) else ()
    for limit in limits:
        reason = counters.CLIENT_CONCURRENCY if isinstance(limit, Cap) else counters.RATE_LIMIT
        is_total = isinstance(limit, Cap) and limit.per == "all" and "per" in limit.given()
        yield responses_for(method, limit.fallback)[counters.CONCURRENCY if is_total else reason]


def _for_lack_of_room(policy: ResolvedRules, method: str) -> Iterator[Response]:
    settings = policy.settings
    caps = any(each.has_cap("enforce") for each in policy.budgets)
    reasons = {
        counters.DEADLINE: settings.deadline_header,
        counters.OVERLOAD: settings.adaptive,
        counters.ISOLATED: settings.adaptive,
        counters.CIRCUIT_OPEN: settings.breaker,
        counters.CONCURRENCY: caps and not settings.max_queueing_time,
        counters.QUEUE_FULL: caps and settings.max_queueing_time,
        counters.QUEUE_TIMEOUT: caps and settings.max_queueing_time,
    }
    usual = responses_for(method, settings.fallback)
    yield from (usual[reason] for reason, is_possible in reasons.items() if is_possible)
    if settings.response_timeout:
        yield TIMED_OUT


def _add(declared: _Json, status: str, responses: list[Response], has_rate_headers: bool) -> None:
    reasons = [*dict.fromkeys(dict(each.headers)["Guardrail-Reason"] for each in responses)]
    content: _Json = {}
    for response in responses:
        if media_type := dict(response.headers).get("Content-Type", "").partition(";")[0]:
            is_problem = media_type == _PROBLEM_TYPE
            content[media_type] = {
                "schema": {"$ref": "#/components/schemas/GuardrailRefusal"} if is_problem else {}
            }
        if response.page:
            content["text/html"] = {"schema": {"type": "string"}}
    description = f"Refused, to protect the service: {', '.join(reasons)}."
    entry = declared.setdefault(status, {"description": description, "content": content})
    if "$ref" in entry:
        return
    headers = entry.setdefault("headers", {})
    why = {"description": "Why it was refused.", "schema": {"type": "string", "enum": reasons}}
    headers.setdefault("Guardrail-Reason", why)
    names = ["Retry-After"] if reasons != ["response_timeout"] else []
    for name in [*names, *(RATE_HEADERS if has_rate_headers and "rate_limit" in reasons else ())]:
        headers.setdefault(name, {"description": _MEANINGS[name], "schema": {"type": "integer"}})
