import random

import pytest

from guardrail import ConfigError, Guard, RateLimit, Rule


@pytest.mark.parametrize(
    ("text", "rates"),
    [
        *[(each, [(100, 60)]) for each in ("100/minute", "100 per minute", "100/min", "100/m")],
        (" 100  PER\tMinutes ", [(100, 60)]),
        ("10/5 seconds", [(10, 5)]),
        ("10 per 1.5h", [(10, 5400)]),
        ("1/250ms", [(1, 0.25)]),
        ("10/second;100/hour", [(10, 1), (100, 3600)]),
        ("10 / s , 200 per day;", [(10, 1), (200, 86400)]),
        ("5/minute;5/60s", [(5, 60)]),
    ],
)
def test_rates_are_read_as_people_write_them(text, rates):
    assert list(RateLimit(text, per="all").rate) == rates


@pytest.mark.parametrize(
    "text",
    [
        *("1/minuet", "", ";", "100", "/minute", "0/minute", "-1/s", "1.5/s", "1/0s", "1/2", None),
        *("1,000/hour", "5/s 10/m", "5/s;;6/m", "1e3/s", "9999999999/s", "1/9 years", 100),
    ],
)
def test_anything_else_stops_start_up_and_names_the_field(text):
    with pytest.raises(ConfigError, match=r"^rules\['/a'\]\.rate_limit\.rate: .* is not a rate"):
        Guard(rules={"/a": {"rate_limit": {"rate": text, "per": "client"}}})


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"per": None}, "say who is counted"),
        ({"per": "clients"}, "did you mean 'client'"),
        ({"per": "header:"}, "not a header name"),
        ({"burst": 0}, "burst"),
        ({"cost": 6}, "nothing would pass"),
        ({"cost": 3, "burst": 2}, "nothing would pass"),
        ({"max_wait": -1}, "max_wait"),
        ({"rate": "1/s;5/m", "burst": 2}, "one RateLimit for each"),
        ({"brust": 2}, "did you mean 'burst'"),
    ],
)
def test_a_limit_that_cannot_work_says_why(options, remedy):
    with pytest.raises(ConfigError, match=remedy):
        Rule(rate_limit=RateLimit(**{"rate": "5/minute", "per": "client"} | options))


def test_a_bare_rate_is_told_to_say_who_is_counted():
    with pytest.raises(ConfigError, match="does not say who is counted"):
        Guard(rate_limit="5/minute")


def test_a_mangled_rate_is_refused_or_limits(guarded, caplog):
    chance, accepted = random.Random(5), 0
    pieces = [*"0123456789 /;,.-e\0\n\u0663\u212a", "per", "ms", "year", "9" * 9, ""]
    for _ in range(120):
        letters = list(chance.choice(["1/minute", "1 per 5 s", "1/ms;20/day", "1/.5h"]))
        for _ in range(chance.randint(1, 2)):
            letters[chance.randrange(len(letters))] = chance.choice(pieces)
        try:
            limit = RateLimit("".join(letters), per="all")
        except ConfigError:
            continue
        whole = min(rate.limit for rate in limit.rate)
        service = guarded(rate_limit=RateLimit("".join(letters), per="all", cost=whole))
        assert [service.call().status for _ in range(2)] == [200, 429]
        accepted += 1
    assert accepted > 5
    assert "unguarded" not in caplog.text
