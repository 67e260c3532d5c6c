import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from tests.cli.support import (
    APP,
    as_json,
    guardrail,
    snapshot_of,
    trip_breaker,
    workers_answering,
)
from tests.support.servers import UVICORN, free_port, serve
from tests.support.tools import require_tool
from tests.support.waiting import eventually


def answers(server, path, status):
    return eventually(lambda: server.get(path).status_code == status)


def test_open_and_reset_reach_all_four_workers(shop):
    result = guardrail("open", "GET /fast", "--for", "10m")
    assert "GET /fast: forced open, for 10 min" in result.stdout
    workers_answering(shop, "/fast", 503)
    assert shop.get("/fast").headers["Guardrail-Reason"] == "circuit_open"
    assert shop.get("/capped/1").status_code == 200

    guardrail("reset", "GET /fast")
    workers_answering(shop, "/fast", 200)
    assert snapshot_of(shop)["overrides"] == []


def test_an_override_ends_by_itself(shop):
    guardrail("open", "/fast", "--for", "200ms")
    eventually(lambda: not snapshot_of(shop)["overrides"])
    answers(shop, "/fast", 200)


def test_close_holds_a_failing_route_closed(shop):
    trip_breaker(shop)
    assert as_json("close", "/flaky")["warnings"] == []
    eventually(lambda: snapshot_of(shop)["routes"]["GET /flaky"]["forced"] == "close")
    eventually(lambda: {shop.get("/flaky?status=500").status_code for _ in range(12)} == {500})


def test_set_reads_numbers_text_tables_and_dotted_names(shop):
    fallback = "fallback={json={items=[]}, status=200}"
    guardrail("set", "/fast", "max_concurrency=7", "priority=low", "breaker.open_for=5s", fallback)
    assert snapshot_of(shop)["overrides"][0]["settings"] == {
        "max_concurrency": 7,
        "priority": "low",
        "breaker": {"open_for": "5s"},
        "fallback": {"json": {"items": []}, "status": 200},
    }
    eventually(lambda: snapshot_of(shop)["routes"]["GET /fast"]["max_concurrency"] == 7)
    assert 'max_concurrency = 7, priority = "low"' in guardrail("status").stdout


def test_a_rate_limit_that_is_set_holds_on_all_workers(shop):
    guardrail("set", "/fast", 'rate_limit={rate="1/hour", per="all"}')
    workers_answering(shop, "/fast", 429)


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["set", "/fast", "max_concurency=4"], 1, "did you mean 'max_concurrency'?"),
        (["set", "/fast", "max_concurrency=-1"], 1, "whole number"),
        (["set", "/fast", "max_concurrency"], 2, "write max_concurrency=4"),
        (["set", "/fast", "breaker=true", "breaker.probes=1"], 2, "given twice"),
        (["set", "/fast", "breaker={probes="], 2, "not valid TOML"),
        (["set", "/fast"], 2, "NAME=VALUE"),
        (["open", "fast"], 1, "is not a pattern"),
        (["open", "/fast", "--for", "soon"], 2, "is not a duration"),
        (["open", "/fast", "--for", "0"], 2, "no time at all"),
        (["open", "/fast", "--name", "shop"], 2, "--redis with --name"),
        (["open", "/fast", "--redis", "localhost", "--name", "shop"], 1, "not a Redis URL"),
    ],
)
def test_bad_input_changes_nothing_and_says_why(shop, arguments, code, message):
    assert message in guardrail(*arguments, code=code).stderr
    assert snapshot_of(shop)["overrides"] == []


def test_a_route_that_has_had_no_request_is_not_taken_for_a_typo(state_dir):
    with serve(UVICORN, APP) as server:
        server.get("/fast")
        eventually(
            lambda: "mean 'GET /slow'?" in guardrail("set", "GET /solw", "priority=low").stderr
        )
        for route in "/flaky", "GET /flaky", "/capped/{number}", "GET /slow":
            assert guardrail("set", route, "max_concurrency=1").stderr == ""
        assert "did you mean" not in guardrail("open", "GET /flaky").stderr
        assert "did you mean '/capped/{id}'" in guardrail("open", "/caped/{id}").stderr


def test_it_warns_of_an_override_that_will_not_do_what_it_seems_to(shop):
    shop.get("/fast"), shop.get("/capped/1")
    assert "did you mean 'GET /fast'?" in guardrail("open", "GET /fsat").stderr
    assert guardrail("reset", "GET /fsat").stderr == ""
    assert "no breaker to close" in guardrail("close", "/capped/*").stderr

    raised = guardrail("set", "GET /capped/{id}", "max_concurrency=9")
    assert "the cap of 2 on '/capped/{id}' still applies" in raised.stderr

    assert "an exempt route" in guardrail("open", "/exempt").stderr
    shop.get("/flaky")
    assert "the whole breaker" in guardrail("set", "/flaky", "breaker.open_for=30s").stderr
    assert guardrail("set", "/capped/*", "breaker.open_for=30s").stderr == ""

    guardrail("open", "/*")
    assert "'/*' has an override (forced open, until reset)" in guardrail("reset", "/fast").stderr


@contextmanager
def redis_server(folder):
    port = free_port()
    arguments = "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", str(folder)
    with subprocess.Popen(
        [require_tool("redis-server"), *arguments], stdout=subprocess.PIPE
    ) as process:
        try:
            assert any(b"Ready to accept" in line for line in process.stdout)
            yield f"redis://127.0.0.1:{port}"
        finally:
            process.kill()


def test_with_several_servers_a_change_must_say_which(shop):
    with serve(UVICORN, APP, {"GUARD_NAME": "till"}) as till:
        eventually(lambda: till.get("/fast") and len(as_json("status")["servers"]) == 2)
        refusal = guardrail("open", "/fast", code=1).stderr
        assert f"shop on 127.0.0.1:{shop.port}" in refusal and "till on" in refusal
        assert [each["overrides"] for each in as_json("status")["servers"]] == [[], []]

        for which in "till", till.port, f"127.0.0.1:{till.port}":
            guardrail("open", "/fast", "--server", which)
            answers(till, "/fast", 503)
            assert shop.get("/fast").status_code == 200
            guardrail("reset", "/fast", "--server", which)
            answers(till, "/fast", 200)
        till.process.terminate()
        till.process.wait()


def test_through_redis_it_reaches_a_host_that_it_cannot_see(no_servers, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    with redis_server(tmp_path) as url:
        env = {"GUARD_NAME": "till", "GUARD_REDIS": url, "GUARDRAIL_STATE_DIR": str(elsewhere)}
        with serve(UVICORN, APP, env) as till:
            answers(till, "/fast", 200)
            result = guardrail("open", "/fast", "--redis", url, "--name", "till", "--for", "1m")
            assert "every server of till" in result.stdout
            assert "unchecked" in guardrail("open", "/fast", "--redis", url, "--name", "tll").stderr
            answers(till, "/fast", 503)

    failure = guardrail("reset", "/fast", "--redis", url, "--name", "till", code=1)
    assert "Redis did not take the override" in failure.stderr


def test_status_shows_that_redis_is_down(no_servers, tmp_path):
    with ExitStack() as redis:
        url = redis.enter_context(redis_server(tmp_path))
        with serve(UVICORN, APP, {"GUARD_NAME": "till", "GUARD_REDIS": url}) as till:
            answers(till, "/fast", 200)
            eventually(lambda: "Redis down" not in guardrail("status").stdout)
            redis.close()
            eventually(lambda: "Redis down" in guardrail("status").stdout)


def test_reset_can_drop_one_override_and_leave_the_rest(shop):
    guardrail("set", "*", "max_concurrency=50")
    guardrail("set", "*", "priority=low")
    guardrail("open", "/fast")
    first, *others = snapshot_of(shop)["overrides"]
    assert f"id {first['id']}" in guardrail("status").stdout
    assert first["id"] in guardrail("reset", "*", "--only", "typo", code=1).stderr
    guardrail("reset", "*", "--only", first["id"])
    assert snapshot_of(shop)["overrides"] == others


def test_explain_asks_a_running_server_which_knows_its_routes_and_overrides(shop):
    guardrail("set", "/capped/{id}", "max_concurrency=7", "--for", "1h")
    guardrail("open", "/capped/*")
    guardrail("open", "/slow")
    explanation = as_json("explain", "GET", "/capped/3")
    assert (explanation["route"], explanation["has_handler"]) == ("GET /capped/{id}", True)
    assert explanation["rules"][0]["budgets"] == {"max_concurrency": 7}
    assert [each["action"] for each in explanation["overrides"]] == ["set", "open"]
    report = guardrail("explain", "GET", "/capped/3", "--server", shop.port).stdout
    assert "on /capped/*: forced open, until reset" in report
    assert "matches no known route" in guardrail("explain", "GET", "/nowhere").stdout
