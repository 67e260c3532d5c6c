"""An app and its guardrail twin answer alike, but for the differences that the manual lists."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.raw_requests import call_asgi, call_wsgi

HERE = Path(__file__).parent
LIBRARIES = "slowapi", "flask_limiter"


class App:
    def __init__(self, name, replacing=("", "")):
        source = (HERE / f"{name}.py").read_text()
        assert replacing[0] in source
        self.names = {"__name__": name}
        exec(source.replace(*replacing), self.names)
        self._is_asgi = name.startswith("slowapi")

    def call(self, target, client="192.0.2.1"):
        app, (target, _, query) = self.names["app"], target.partition("?")
        if self._is_asgi:
            return call_asgi(app, target, client=(client, 1), query_string=query.encode())
        return call_wsgi(app, target, REMOTE_ADDR=client)

    def statuses(self, *targets):
        return [self.call(each).status for each in targets]


def pair(library):
    return App(f"{library}_app"), App(f"{library}_twin")


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_twin_takes_no_more_lines(library):
    original, twin = ((HERE / f"{library}_{x}.py").read_text() for x in ("app", "twin"))
    assert twin.count("\n") <= original.count("\n")


TARGETS = "POST /login", "GET /search", "GET /items/1", "GET /news", "GET /ping", "GET /nothing"
BURSTS = st.tuples(
    st.sampled_from([*TARGETS, "POST /news"]),
    st.sampled_from(["192.0.2.1", "192.0.2.2"]),
    st.integers(1, 7),
)


@pytest.mark.parametrize("library", LIBRARIES)
@settings(max_examples=10)
@given(bursts=st.lists(BURSTS, min_size=4, max_size=10))
def test_both_give_the_same_statuses(library, bursts):
    theirs, ours = (
        [app.call(target, client).status for target, client, count in bursts for _ in range(count)]
        for app in pair(library)
    )
    assert ours == theirs


@pytest.mark.parametrize(
    ("library", "targets", "theirs", "ours"),
    [
        ("slowapi", ["GET /items/1"] * 3 + ["GET /items/2"], 200, 429),
        ("flask_limiter", ["GET /items/1"] * 3 + ["GET /items/2"], 429, 429),
        ("flask_limiter", ["GET /items/1"] * 3 + ["PUT /items/1"], 429, 200),
        ("slowapi", ["GET /healthz"] * 4, 429, 200),
        ("flask_limiter", ["GET /healthz"] * 4, 429, 200),
        ("slowapi", ["GET /search?page=x"] * 6, 422, 429),
    ],
)
def test_what_counts_together(library, targets, theirs, ours):
    assert [app.statuses(*targets)[-1] for app in pair(library)] == [theirs, ours]


def with_an_application_limit(library, rate):
    limit = f'rate_limit=RateLimit("{rate}", per="client")'
    return (
        App(f"{library}_app", ("default_limits", f'application_limits=["{rate}"], default_limits')),
        App(f"{library}_twin", ("default_rule", f"{limit}, default_rule")),
    )


@pytest.mark.parametrize(
    ("library", "target", "theirs"),
    [
        ("slowapi", "GET /nothing", 404),
        ("slowapi", "GET /search", 200),
        ("flask_limiter", "GET /nothing", 404),
        ("flask_limiter", "GET /search", 429),
    ],
)
def test_the_guards_limit_covers_404s_and_decorated_handlers(library, target, theirs):
    apps = with_an_application_limit(library, "1/hour")
    assert [app.statuses(target, target)[1] for app in apps] == [theirs, 429]


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_refused_request_spends_nothing(library):
    apps = with_an_application_limit(library, "4/hour")
    found = [app.statuses(*["GET /news"] * 5, "GET /items/1")[-1] for app in apps]
    assert found == [429, 200]


@pytest.mark.parametrize("library", LIBRARIES)
def test_only_guardrail_sends_headers_by_default(library):
    theirs, ours = ([app.call("POST /login") for _ in range(3)] for app in pair(library))
    assert "x-ratelimit-limit" in ours[0].headers.keys() - theirs[0].headers.keys()
    assert "retry-after" in ours[2].headers.keys() - theirs[2].headers.keys()


@pytest.mark.parametrize("library", LIBRARIES)
def test_only_guardrail_counts_an_ipv6_network_as_one_client(library):
    found = [
        [app.call("POST /login", f"2001:db8::{n}").status for n in (1, 2, 3)][-1]
        for app in pair(library)
    ]
    assert found == [200, 429]
