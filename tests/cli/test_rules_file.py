import re

import pytest

from tests.cli.support import as_json, guardrail

RULES = """
max_concurrency = 100
max_queueing_time = "250ms"
breaker = { min_calls = 5 }

[rules."/reports/*"]
max_concurrency = 20
priority = "low"
rate_limit = { rate = "5/minute", per = "client" }

[rules."GET /reports/{id}"]
max_concurrency = 8
breaker = false
fallback = { json = { reports = ["[bold]"] }, status = 200 }

[rules."/static/*"]
exempt = true

[rules."/static/big file"]
max_concurrency = 1
"""


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "guardrail.toml").write_text(RULES)
    return path


def test_check_accepts_a_good_file(file):
    assert "is valid: 4 rules" in guardrail("check", file).stdout
    assert as_json("check", file) == {"valid": True, "problems": [], "rules": 4}


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("max_concurency = 1", "did you mean 'max_concurrency'?"),
        ("version = 1\nname = ", "not valid TOML"),
        ('[rules."reports"]\nexempt = true', "is not a pattern"),
        ('"\\u001b[2J" = 1', "\\x1b[2J"),
        ("", "is empty"),
    ],
)
def test_check_names_the_problem(file, content, problem):
    file.write_text(content)
    assert problem in guardrail("check", file, code=1).stderr
    report = as_json("check", file, code=1)
    assert not report["valid"] and problem in report["problems"][0]


def test_a_missing_file_is_an_error(tmp_path):
    assert "cannot be read" in guardrail("check", tmp_path / "none.toml", code=1).stderr
    assert "not a file" in guardrail("explain", tmp_path, "GET", "/", code=1).stderr


def test_explain_lists_every_budget_and_where_each_setting_comes_from(file):
    explanation = as_json("explain", file, "get", "http://shop.example/reports/7?page=2")

    caps = [(each["rule"], each["budgets"]["max_concurrency"]) for each in explanation["rules"]]
    assert caps == [("GET /reports/{id}", 8), ("/reports/*", 20), ("*", 100)]
    assert explanation["rules"][1]["budgets"]["rate_limit"][0]["rate"] == "5/60s"
    settings = explanation["settings"]
    assert settings["breaker"] == {"value": None, "from": "GET /reports/{id}"}
    assert settings["priority"] == {"value": "low", "from": "/reports/*"}
    assert settings["max_queueing_time"] == {"value": 0.25, "from": "*"}
    assert settings["mode"] == {"value": "enforce", "from": "default"}


def test_explain_prints_values_as_a_file_would_hold_them(file):
    report = guardrail("explain", file, "GET", "/reports/7").stdout
    assert '{ json = { reports = ["[bold]"] }, status = 200 }' in report
    assert re.search(r"min_calls = 5,.* \*", guardrail("explain", file, "POST", "/x").stdout)


def test_explain_follows_exemptions_and_health_checks(file):
    assert "never counted" in guardrail("explain", file, "GET", "/static/a.css").stdout
    narrower = as_json("explain", file, "GET", "/static/big%20file")
    assert narrower["guarded"]
    assert narrower["settings"]["exempt"] == {"value": False, "from": "a narrower rule's limits"}
    assert as_json("explain", file, "GET", "/healthz")["settings"]["adaptive"]["value"] is False


def test_explain_refuses_what_is_no_request(file):
    assert "did you mean 'GET'" in guardrail("explain", file, "GTE", "/a", code=2).stderr
    assert "does not start with /" in guardrail("explain", file, "GET", "a", code=2).stderr


def test_explain_tells_what_is_enforced_from_what_is_only_tried(tmp_path):
    (file := tmp_path / "rules.toml").write_text(
        'breaker = { probes = 1 }\n[rules."/a"]\nmode = "shadow"\nmax_concurrency = 2\n'
        "breaker = { probes = 5 }"
    )
    explanation = as_json("explain", file, "GET", "/a")
    assert [each["mode"] for each in explanation["rules"]] == ["shadow", "enforce"]
    assert explanation["settings"]["breaker"]["value"]["probes"] == 1
    assert explanation["shadow"]["breaker"]["probes"] == 5
    assert "max_concurrency = 2 (shadow)" in guardrail("explain", file, "GET", "/a").stdout
