"""`default_rule` gives each route that has no rule a budget of its own."""

import flask
import pytest
from fastapi import FastAPI
from starlette.staticfiles import StaticFiles

from guardrail import ConfigError, Guard, Rule
from tests.routing.frameworks import FRAMEWORKS, Spec
from tests.routing.test_decorator import asgi, hourly, wsgi

ONCE = Rule(rate_limit=hourly(1))


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_each_route_counts_apart_but_not_health_checks_or_404s(framework):
    paths = ("a", ":int"), ("b",), ("healthz",), ("ruled",)
    specs = [Spec("GET", each, False, False) for each in paths]
    guard = Guard(default_rule=ONCE, rules={"/ruled": Rule(priority="high")})
    with FRAMEWORKS[framework](specs, lambda spec: None, guard) as call:
        paths = "/a/1", "/a/2", "/b", "/b", *["/healthz", "/ruled", "/nothing"] * 2
        found = [call(f"GET {path}").status for path in paths]
    assert found == [200, 429, 200, 429, *[200, 200, 404] * 2]


def test_static_files_do_not_get_it(tmp_path):
    (tmp_path / "a.css").write_text("")
    app = FastAPI()
    app.mount("/static", StaticFiles(directory=tmp_path))
    in_flask = flask.Flask("app", static_folder=tmp_path, static_url_path="/static")
    for call in asgi(app, Guard(default_rule=ONCE)), wsgi(in_flask, Guard(default_rule=ONCE)):
        assert call("GET /static/a.css", "GET /static/a.css") == [200, 200]


def items(guard, decorate=lambda view: view):
    app = flask.Flask("app")
    app.get("/api/items")(decorate(lambda: ""))
    return lambda: wsgi(app, guard)("GET /api/items", "GET /api/items")


@pytest.mark.parametrize(
    ("rules", "second"),
    [
        ({"/api/*": Rule(max_concurrency=5)}, 429),
        ({"/api/*": Rule(exempt=True)}, 200),
        ({"/api/items": Rule(max_concurrency=5)}, 200),
        ({"/api/items": Rule(max_concurrency=5, mode="shadow")}, 429),
        ({"POST /api/items": Rule(max_concurrency=5)}, 429),
    ],
)
def test_only_an_enforced_rule_for_that_route_takes_its_place(rules, second):
    assert items(Guard(default_rule=ONCE, rules=rules))() == [200, second]


def test_a_decorator_takes_its_place():
    guard = Guard(default_rule=ONCE)
    assert items(guard, guard.rule(max_concurrency=5))() == [200, 200]


def test_an_override_changes_it_and_does_not_take_it_away():
    guard = Guard(default_rule=ONCE)
    guard.set("GET /api/items", priority="low")
    assert (call := items(guard))() == [200, 429]
    guard.set("GET /api/items", rate_limit={"rate": "2/hour", "per": "all"})
    assert call() == [200, 429]


def test_a_file_or_variables_can_hold_it(tmp_path, monkeypatch):
    path = tmp_path / "rules.toml"
    path.write_text('[default_rule]\nrate_limit = { rate = "1/hour", per = "all" }')
    assert items(Guard.from_file(path))() == [200, 429]
    monkeypatch.setenv("GUARDRAIL_DEFAULT_RULE__RATE_LIMIT", "1/hour")
    monkeypatch.setenv("GUARDRAIL_DEFAULT_RULE__RATE_LIMIT__PER", "all")
    assert items(Guard.from_env())() == [200, 429]


@pytest.mark.parametrize(
    "settings", [{"limits": "unknown"}, {"priority": "function:f"}, {"response_timeout": 1}]
)
def test_it_is_checked_as_any_rule_is(settings):
    with pytest.raises(ConfigError, match=rf"^default_rule\.{next(iter(settings))}: "):
        wsgi(flask.Flask("app"), Guard(default_rule=Rule(**settings)))


def test_an_app_without_known_routes_is_told(guarded, own_log):
    guarded(default_rule=ONCE).call("/a")
    assert "default_rule has no effect" in own_log.text
