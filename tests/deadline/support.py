"""Small helpers for tests of deadlines."""

from guardrail import time_left

HEADER = "X-Timeout-Ms"


def within(milliseconds):
    return {HEADER: str(milliseconds)}


def seen_by_a_handler(service, target="/", **details):
    seen = []
    assert service.call(target, lambda raw: seen.append(time_left()), **details).status == 200
    return seen[0]


def route_of(guard):
    return next(v for k, v in guard.snapshot().routes.items() if not k.startswith("dependency:"))
