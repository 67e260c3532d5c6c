import os

import pytest

from guardrail import ConfigError, Guard, RateLimit, Rule

TIDY = """\
max_queueing_time = 0

[rules."GET /reports/{id}"]
max_concurrency = 1
fallback = { body = "später", status = 200 }
"""


@pytest.fixture
def read(tmp_path):
    def from_content(content, **options):
        path = tmp_path / "guardrail.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Guard.from_file(path, **options)

    return from_content


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(TIDY, id="tidy"),
        pytest.param(TIDY.replace("\n", "\r\n").encode("utf-8-sig"), id="notepad"),
        pytest.param(TIDY.replace("GET /reports/{id}", " get  /reports/{ id }/ "), id="loose"),
        pytest.param(TIDY.replace("{id}", "<report_id>"), id="flask-spelling"),
        pytest.param(TIDY.replace("\n", " \t\n\t").rstrip(), id="indented"),
        pytest.param(f"version = 1 # the format\n{TIDY}", id="versioned"),
    ],
)
def test_a_file_gives_the_same_rules_however_it_was_saved(guarded, read, content):
    service = guarded(guard=read(content))
    assert service.start("/reports/1").entered
    refused = service.call("/reports/2")
    assert (refused.status, refused.reason, refused.body.decode()) == (200, "concurrency", "später")
    assert service.call("POST /reports/2").reason is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("# only a comment\n", "is empty"),
        (TIDY.encode("utf-16"), "line 1 is not UTF-8"),
        (TIDY.encode("cp1252"), "line 5 is not UTF-8"),
        (b"\xef\xbb\xbf\n\n\xe4", "line 3 is not UTF-8"),
        (TIDY.replace("= 1", "= "), "line 4"),
        (TIDY.replace("= 1", "=\N{NO-BREAK SPACE}1"), "line 4.*NO-BREAK SPACE"),
        ("\r\nname = \N{LEFT DOUBLE QUOTATION MARK}shop", "line 2.*LEFT DOUBLE QUOTATION MARK"),
        (TIDY + '[rules."GET /reports/{id}"]\n', "line 6"),
        (TIDY + '[rules."get /reports/<n>"]\n', "same pattern as 'GET /reports/{id}'"),
        (TIDY.replace("max_conc", "max_konc"), r"reports/{id}'\].max_konc.*did you mean"),
        (TIDY.replace("= 1", '= "1"'), "max_concurrency: '1'.*without quotes"),
        ("version = 2", "version: 2 is unknown"),
        ('version = "1"', "version: '1'.*without quotes"),
        ("version = true", "version: True cannot be used"),
        ('on_event = "print"', "on_event.*in code"),
        pytest.param("a = " + "[" * 5000, "not valid TOML", id="deep"),
        pytest.param("#" * 1_000_001, "over 1 MB", id="large"),
        pytest.param(
            "".join(f'[rules."/{n}"]\n' for n in range(10_001)), "10,001 rules", id="many"
        ),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(read, content, message):
    with pytest.raises(ConfigError, match=f"guardrail.toml: .*{message}"):
        read(content)


def test_a_file_at_both_limits_is_read(read):
    rules = "".join(f'[rules."/{n}"]\nmax_concurrency = 1\n' for n in range(10_000))
    guard = read(rules.ljust(1_000_000, "#"))
    assert len(guard._runtime.settings.rules) == 10_000


def test_what_is_not_a_file_is_refused_without_waiting_for_it(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, message in ("pipe", "not a file"), (".", "not a file"), ("absent", "check the path"):
        with pytest.raises(ConfigError, match=message):
            Guard.from_file(tmp_path / name)


def test_code_adds_rules_that_a_file_cannot_hold(guarded, read):
    by_key = Rule(rate_limit=RateLimit("1/hour", per=lambda request: "key"))
    service = guarded(guard=read(TIDY, rules={"/search": by_key}))
    assert [service.call("/search").status for _ in range(2)] == [200, 429]
    assert service.start("/reports/1").entered
    assert service.call("/reports/2").reason == "concurrency"


def test_a_setting_has_one_source(read):
    with pytest.raises(ConfigError, match="max_queueing_time: is set in code too"):
        read(TIDY, max_queueing_time=1)
    with pytest.raises(ConfigError, match=r"reports/{id}'\]: is set in code too"):
        read(TIDY, rules={"GET /reports/{id}": Rule()})


def test_none_in_code_leaves_a_setting_to_the_file(read):
    assert read('name = "shop"', name=None).snapshot().name == "shop"
