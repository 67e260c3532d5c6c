"""What the commands print is true, and can be given back to them."""

import re
import time

import pytest

from guardrail import Breaker, Dependency, RateLimit
from guardrail._routing.explanation import _plain
from guardrail._shared.folder import root_path
from guardrail.cli.facts import Facts
from guardrail.cli.formatting import describe_cause, toml
from guardrail.cli.override_commands import parse_settings
from guardrail.cli.report import report
from guardrail.cli.route_metrics import metrics_since
from guardrail.cli.sources import Seen
from guardrail.cli.terminal import console
from guardrail.events import BreakerChanged
from tests.cli.support import guardrail


def test_a_route_that_only_passes_on_refusals_has_served_nothing(guarded, capsys):
    service, payments = guarded(), Dependency("payments")
    service.guard.open("dependency:payments")
    charge = payments.protect(lambda _: 200)
    assert [service.call("/pay", answer=charge).status for _ in range(3)] == [503] * 3

    snapshot = service.guard.snapshot()
    metrics = metrics_since(snapshot.routes["(other)"])
    assert (metrics.served, metrics.ignored) == (0, 3)
    console().print(report(Facts(Seen("", "shop", snapshot), time.time())))
    assert re.search(
        r"Refused +Ignored.*\(other\) +- +0 +0 +0 +0 +3 ", capsys.readouterr().out, re.S
    )


@pytest.mark.parametrize(
    "setting",
    [
        Breaker(),
        Breaker(error_rate=None, error_count=3, window_calls=50, failure_statuses=[429, 503]),
        Breaker(slow_call_duration=1, slow_call_rate=None),
        RateLimit("5/second;100/year", per="client"),
    ],
)
def test_what_explain_prints_can_be_set(setting):
    given = parse_settings([f"it={toml(_plain(setting))}"])["it"]
    assert setting.read(given) == setting


def test_one_call_is_singular():
    change = BreakerChanged("/a", "closed", "open", "error_count", 1, 1, 0, 10.0, 0.0)
    assert describe_cause(change) == "1 call failed"


def test_with_no_server_it_says_where_it_looked(no_servers):
    assert str(root_path()) in guardrail("status", code=1).stderr


@pytest.mark.parametrize(
    "rate", ["5/15 minutes", "5/minute", "9/90 seconds", "2/12 hours;7/10 days", "1/0.25 seconds"]
)
def test_a_rate_is_shown_as_it_is_written(rate):
    assert RateLimit(rate, per="client").describe() == f"{rate} for each client"
