"""Named limits, plans and outcomes, with counts in a process, in workers' memory and in Redis."""

from datetime import UTC, datetime

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guardrail import RateLimit, Refused, Rule
from guardrail.limits import Usage

PLANS = {"free": "3/minute", "paid": "6/minute", "staff": "unlimited"}
DAY = 86_400


def handles(app, name="api"):
    return [each.guard.limit(name) for each in app.services]


def is_admitted(limit, *arguments, **named):
    try:
        limit.spend(*arguments, **named)
    except Refused:
        return False
    return True


def spending(app, *arguments, status=200, **named):
    """A handler, for whichever service has the next turn."""
    limit = handles(app)[(app._turn + 1) % 2]
    return {"answer": lambda request: limit.spend(*arguments, **named) or status}


actions = st.lists(
    st.tuples(
        st.sampled_from([0, 0, 4, 20, 56, 60]),  # whole slices, so that the model is exact
        st.sampled_from(["spend", "spend", "spend", "charge", "reset", "401", "200"]),
        st.sampled_from(["a", "b"]),
        st.integers(1, 4),
        st.sampled_from([*PLANS, None, "unknown"]),
    ),
    min_size=15,
    max_size=40,
)


@settings(max_examples=25)
@given(actions=actions)
def test_it_agrees_with_a_list_of_timestamps(new_fleet, actions):
    spent = {"a": [], "b": []}
    with new_fleet(limits={"api": RateLimit(plans=PLANS, count_statuses=[401])}) as app:
        for number, (pause, action, key, cost, plan) in enumerate(actions):
            app.clock.advance(pause)
            now, limit = app.clock(), handles(app)[number % 2]
            times = spent[key] = [each for each in spent[key] if each + 60 > now]
            most = {"paid": 6, "staff": None}.get(plan, 3)
            fits = most is None or len(times) + cost <= most
            if action == "spend":
                assert is_admitted(limit, key, cost, plan) == fits
            elif action == "charge":
                limit.charge(key, cost, plan)
            elif action == "reset":
                limit.reset(key)
                times.clear()
            else:
                reply = app.call(**spending(app, key, cost, plan, status=int(action)))
                assert reply.status == (int(action) if fits else 429)
            if action == "charge" or (fits and action in ("spend", "401")):
                times += [now] * cost
            usage = limit.usage(key, plan)
            assert (usage.limit, usage.remaining) == (most, most and max(0, most - len(times)))
            if most and times:
                frees_at = times[max(0, len(times) - most)] + 60
                assert usage.resets_in == pytest.approx(frees_at - now)


def test_a_refusal_is_the_429_with_its_headers_and_counts_as_a_refusal(fleet):
    events, limit = [], RateLimit("1/minute", fallback={"json": "slow down"})
    app = fleet(limits={"api": limit}, breaker={"error_count": 1}, on_event=events.append)
    served, refused = (app.call(**spending(app, "a")) for _ in range(2))
    assert (served.status, served.headers["x-ratelimit-remaining"]) == (200, "0")
    assert (refused.status, refused.retry_after, refused.json()) == (429, 60, "slow down")
    assert (refused.reason, refused.headers["x-ratelimit-limit"]) == ("rate_limit", "1")
    route = app.services[0].guard.snapshot().routes["(other)"]
    assert (route.refusals["rate_limit"], route.in_flight, route.breaker.state) == (1, 0, "closed")
    assert route.outcomes["failure"] == route.outcomes["ignored"] == 0
    assert [each.reason for each in events] == ["rate_limit"]


def test_a_change_of_plan_keeps_what_was_spent_though_their_periods_differ(fleet):
    plans = {"free": "3/day", "paid": "100/minute", "staff": "unlimited"}
    limit, other = handles(fleet(limits={"api": RateLimit(plans=plans)}))
    limit.spend("a", 2, "paid"), limit.spend("a", plan="staff")
    assert (is_admitted(other, "a", plan="free"), other.usage("a", "paid").remaining) == (False, 97)


def test_a_rules_plan_comes_from_the_request(fleet):
    def plan(request):
        return request["test.request"].sent_headers["plan"]

    app = fleet(rate_limit=RateLimit(plans=PLANS, plan=plan, per="client"))
    replies = [app.call(headers=each) for each in ({"plan": "paid"}, {}, {"plan": "staff"})]
    shown = [
        (r.headers.get("x-ratelimit-limit"), r.headers.get("x-ratelimit-remaining"))
        for r in replies
    ]
    assert shown == [("6", "5"), ("3", "1"), (None, None)]
    assert app.call(headers={"plan": "free"}).status == 429


def test_only_the_statuses_that_count_are_kept(fleet):
    failed = RateLimit("2/hour", per="client", count_statuses=[401])
    app = fleet(rate_limit=[failed, RateLimit("9/hour", per="client")])
    assert [app.call().headers["x-ratelimit-remaining"] for _ in range(3)] == ["2"] * 3
    assert app.statuses(3, answer=401) == [401, 401, 429]


def test_rules_and_the_apps_own_code_share_one_budget(fleet):
    rules = dict.fromkeys(["/signup", "/invite"], Rule(limits=["api"]))
    app = fleet(limits={"api": RateLimit("3/hour", per="client")}, rules=rules)
    assert [app.call(path).status for path in rules] == [200, 200]
    assert app.call("/other", **spending(app)).headers["x-ratelimit-remaining"] == "0"
    assert app.call("/invite").status == 429
    handles(app)[0].reset("::ffff:192.0.2.1")
    assert app.call("/invite").status == 200


def test_an_overdrawn_token_bucket_refuses_until_it_has_refilled(fleet):
    app = fleet(limits={"api": RateLimit("1/second", burst=5)})
    limit, other = handles(app)
    limit.charge("a", 20)
    assert (other.usage("a").remaining, round(other.usage("a").resets_in)) == (0, 16)
    app.clock.advance(15)
    assert not is_admitted(other, "a")
    app.clock.advance(1)
    assert is_admitted(other, "a")


def at(*moment):
    return datetime(*moment, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    ("rate", "zone", "now", "refills"),
    [
        ("2/minute", "UTC", at(1970, 1, 1, 0, 0, 50), at(1970, 1, 1, 0, 1)),
        ("2/hour", "Asia/Kolkata", at(1970, 1, 1, 0, 10), at(1970, 1, 1, 0, 30)),
        ("2/day", "UTC", at(1970, 1, 1, 23), at(1970, 1, 2)),
        ("2/day", "America/New_York", at(1970, 4, 26, 5), at(1970, 4, 27, 4)),  # 23 hours
        ("2/week", "UTC", at(1970, 1, 1), at(1970, 1, 5)),
        ("2/month", "UTC", at(1970, 2, 1), at(1970, 3, 1)),
        ("2/month", "UTC", at(1970, 12, 31), at(1971, 1, 1)),
    ],
)
def test_a_calendar_window_refills_on_the_dot(fleet, rate, zone, now, refills):
    app = fleet(rate_limit=RateLimit(rate, per="client", window="calendar", timezone=zone))
    app.clock.advance(now)
    assert app.statuses(2) == [200, 200]
    assert app.call().retry_after == refills - now
    app.clock.advance(refills - now - 1)
    assert app.call().status == 429
    app.clock.advance(1)
    assert app.statuses(3) == [200, 200, 429]


def test_a_calendar_window_gives_back_and_tells_what_is_left(fleet):
    app = fleet(limits={"api": RateLimit("5/day", window="calendar", count_statuses=[401])})
    app.call(**spending(app, "a")), app.call(**spending(app, "a", status=401))
    assert handles(app)[1].usage("a") == Usage(5, 4, DAY)


def test_a_limits_own_refusal_gives_back_nothing_of_it(new_fleet):
    with new_fleet(limits={"api": RateLimit("3/minute")}) as app:
        limit = handles(app)[(app._turn + 1) % 2]
        assert app.call(answer=lambda request: [limit.spend("a") for _ in range(4)]).status == 429
        assert limit.usage("a").remaining == 0


def test_a_refund_after_a_reset_takes_nothing_from_later_attempts(new_fleet):
    with new_fleet(limits={"api": RateLimit("3/minute", count_statuses=[401])}) as app:
        limit = handles(app)[(app._turn + 1) % 2]
        app.call(answer=lambda r: limit.spend("a") or limit.reset("a") or limit.charge("a", 3))
        assert limit.usage("a").remaining == 0


def test_a_cancelled_task_still_charges(new_fleet):
    async def stream(limit):
        with anyio.CancelScope() as scope:
            scope.cancel()
            await limit.acharge("a", 2)

    with new_fleet(limits={"api": RateLimit("3/minute")}) as app:
        anyio.run(stream, handles(app)[0])
        assert handles(app)[1].usage("a").remaining == 1
