"""A browser that is refused gets a page, and other clients get what they always did."""

import pytest

from guardrail import ConfigError, Fallback, RateLimit, Refused, Rule

BROWSER = {"Accept": "text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,*/*;q=0.8"}


def refused(service, target="/<script>", **headers):
    service.guard.open("*")
    return service.call(target, headers=headers)


@pytest.mark.parametrize(
    ("accept", "is_html"),
    [
        (BROWSER["Accept"], True),
        ("TEXT/HTML", True),
        ("text/html, */*", True),
        ("application/json;q=0.5, text/html", True),
        ("*/*", False),
        ("", False),
        ("application/json, text/html", False),
        ("application/json, text/plain, */*", False),
        ("text/html;q=0", False),
        ("text/html;q=0.1, */*", False),
        ("text/html,;;,/", False),
    ],
)
def test_only_a_client_that_prefers_html_gets_the_page(guarded, accept, is_html):
    answer = refused(guarded(), Accept=accept)
    kind = "text/html; charset=utf-8" if is_html else "application/problem+json"
    assert (answer.status, answer.headers["content-type"], answer.reason) == (
        503,
        kind,
        "circuit_open",
    )
    assert int(answer.headers["content-length"]) == len(answer.body) < 500
    assert answer.retry_after and b"script" not in answer.body


def test_a_429_says_when_to_come_back_and_keeps_its_headers(guarded):
    service = guarded(rate_limit=RateLimit("1/day", per="client"))
    answer = [service.call(headers=BROWSER) for _ in range(2)][1]
    assert (answer.status, answer.headers["x-ratelimit-remaining"]) == (429, "0")
    assert b"Too many requests" in answer.body and b"in 24 hours" in answer.body
    assert service.call().json()["reason"] == "rate_limit"


def test_a_refusal_that_escapes_a_handler_has_a_page_too(guarded):
    answer = guarded().call(answer=Refused("circuit_open", 30), headers=BROWSER)
    assert (answer.status, b"in 30 seconds" in answer.body) == (503, True)


@pytest.mark.parametrize(
    ("fallback", "for_browsers", "for_others"),
    [
        (Fallback(html="<p>Später</p>"), "<p>Später</p>", '{"title"'),
        (Fallback(html="<p>Soon</p>", json=[], status=200), "<p>Soon</p>", "[]"),
        (Fallback(json=[]), "[]", "[]"),
        (Fallback(headers={"X-A": "b"}), "<!doctype html>", '{"title"'),
    ],
)
def test_a_fallback_replaces_the_page_the_json_or_both(guarded, fallback, for_browsers, for_others):
    service = guarded(rules={"/*": Rule(fallback=fallback)})
    assert refused(service, **BROWSER).body.decode().startswith(for_browsers)
    assert refused(service).body.decode().startswith(for_others)


def test_a_status_with_no_body_takes_no_page():
    with pytest.raises(ConfigError, match="has no body"):
        Fallback(html="<p>", status=204)
