"""`priority` as a function of the request."""

import pytest

from guardrail import ConfigError, Guard, Rule, WSGIGuardrail
from tests.overload.simulation import Traffic, constant, simulate, steps
from tests.support.waiting import eventually


def by_path(raw):
    return raw.get("path", raw.get("PATH_INFO")).strip("/") or None


@pytest.mark.parametrize("priority", [by_path, "function:rank"], ids=["itself", "by name"])
def test_a_queue_serves_by_what_it_returns(guarded, priority):
    options = {"max_concurrency": 1, "max_queueing_time": 60, "max_queue_size": 5}
    service = guarded(priority=priority, functions={"rank": by_path}, **options)
    first, low, normal, high = map(service.start, ["/", "/low", "/", "/high"])
    in_turn = [first, high, normal, low]
    for done, request in enumerate(in_turn):
        eventually(lambda request=request: request.entered)
        assert sum(each.entered for each in in_turn) == done + 1
        request.finish()


@pytest.mark.parametrize("function", [lambda raw: "urgent", lambda raw: 1 / 0])
def test_a_bad_result_is_logged_once_and_the_request_runs(guarded, caplog, function):
    service = guarded(priority=function)
    assert [service.call().status for _ in range(2)] == [200, 200]
    assert caplog.text.count("a priority function raised, or gave none") == 1


def test_an_unknown_name_stops_the_start():
    with pytest.raises(ConfigError, match="there is no function named 'rank'"):
        Guard(rules={"/a": Rule(priority="function:rank")})


def test_wsgi_takes_no_async_function():
    async def rank(environ):
        return "low"

    with pytest.raises(ConfigError, match="priority: WSGI cannot await"):
        WSGIGuardrail(lambda environ, start_response: [], priority=rank)


@pytest.mark.parametrize("where", ["threads", "pool"])
@pytest.mark.parametrize("seed", range(1, 4))
def test_anonymous_traffic_is_shed_before_members_on_the_same_route(where, seed):
    def rank(request):
        return "low" if request.route == "anonymous" else "normal"

    members, anonymous = (
        Traffic(
            steps((20, 3), (rate, 27)), constant(0.04), name, rank, path=lambda dice: "/members"
        )
        for name, rate in [("members", 70), ("anonymous", 70)]
    )
    result = simulate(where, 4, members, anonymous, timeout=1, seed=seed)
    assert result.refused(15, 30, "anonymous") > max(0.4, 5 * result.refused(15, 30, "members"))
