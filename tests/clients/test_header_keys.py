"""No way of writing a key in a header gets it a new budget."""

import flask
import pytest
from starlette.responses import Response

from guardrail import Guardrail, RateLimit, WSGIGuardrail
from tests.support.raw_requests import call_asgi, call_wsgi


def twice(header):
    return RateLimit("2/day", per=f"header:{header}")


@pytest.mark.parametrize(
    "lines",
    [
        lambda n: [("x-api-key", "real!"), ("x-api-key", f"other{n}")],
        lambda n: [("x-api-key", f"other{n}"), ("x-api-key", "x"), ("x-api-key", "real!")],
        lambda n: [("x_api_key", f"a{n}"), ("x-api-key", "real!"), ("x_api_key", f"b{n}")],
        lambda n: [("x-api-key", ""), ("x-api-key", "real!")],
        lambda n: [("x_api_key" if n % 2 else "X-API-Key", "real!")],
        lambda n: [("x-api-key", "real!" + " " * n)],
    ],
)
def test_a_key_on_any_line_that_a_framework_reads_is_counted(lines):
    app = Guardrail(Response(), rate_limit=twice("X-API-Key"))
    assert [call_asgi(app, "GET /", headers=lines(n)).status for n in range(3)] == [200, 200, 429]


@pytest.mark.parametrize("joined", ["real,other{}", "real , other{}"])
def test_so_it_is_once_a_server_has_joined_the_lines(joined):
    app = WSGIGuardrail(flask.Response(), rate_limit=twice("X-API-Key"))
    replies = [call_wsgi(app, "GET /", headers=[("x-api-key", joined.format(n))]) for n in range(3)]
    assert [each.status for each in replies] == [200, 200, 429]


@pytest.mark.parametrize(
    "spellings",
    [
        ["Bearer abc", "bearer abc", "BEARER  \tabc"],
        ["Basic YTpi", "basic YT!pi", "Basic Y*Tpi"],
    ],
)
def test_credentials_count_as_an_app_reads_them(guarded, spellings):
    service = guarded(rate_limit=twice("Authorization"))
    replies = [service.call(headers={"Authorization": each}) for each in spellings]
    assert [each.status for each in replies] == [200, 200, 429]


def test_values_that_hold_commas_share_no_budget_through_a_common_part(guarded):
    service = guarded(rate_limit=twice("Authorization"))
    values = [f'Digest realm="shop", username="user{n}", qop=auth' for n in range(5)]
    values += [f"203.0.113.{n}, 10.0.0.1" for n in range(5)]
    assert {service.call(headers={"Authorization": each}).status for each in values} == {200}
