"""Configuration is checked when it is written, and its errors name the field and the remedy."""

import math
import os
from datetime import timedelta
from types import MappingProxyType

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guardrail import Breaker, ConfigError, Fallback, Guard, Guardrail, Rule
from guardrail._config.values import duration
from guardrail._rules.settings import Settings


@pytest.mark.parametrize(
    ("build", "options", "words"),
    [
        (Guard, {"max_concurency": 1}, "max_concurency: .*did you mean 'max_concurrency'"),
        (Guard, {"max_concurrency": -1}, "max_concurrency: -1 .* from 1"),
        (Guard, {"max_concurrency": "8"}, "without quotes"),
        (Guard, {"max_concurrency": True}, "max_concurrency: True"),
        (Guard, {"max_queue_size": 5}, "add max_concurrency"),
        (Guard, {"max_queueing_time": "2 secnds"}, "max_queueing_time: .*did you mean 'second'"),
        (Guard, {"max_queueing_time": math.nan}, "out of range"),
        (Guard, {"exempt": True}, "Guard has no such setting"),
        (Guard, {"mode": "shadwo"}, "did you mean 'shadow'"),
        (Guard, {"rate_limit": {"rate": "1/minuet", "per": "all"}}, "rate_limit.*minute"),
        (Guard, {"cors_origins": ["app.example"]}, "cors_origins: .*https://"),
        (Guard, {"rules": {"/a": {"breaker": {"probs": 1}}}}, r"rules\['/a'\].breaker.probs: "),
        (Guard, {"rules": {"/a": Breaker()}}, "is not a Rule"),
        (Guard, {"rules": {"users": Rule()}}, '"GET /path"'),
        (Guard, {"rules": {"GTE /a": Rule()}}, "did you mean 'GET'"),
        (Guard, {"rules": {"/a*": Rule()}}, r"/prefix/\*"),
        (Guard, {"rules": {"/*/a": Rule()}}, "can only end"),
        (Guard, {"rules": {"/a/:id": Rule()}}, "write {id}"),
        (Guard, {"rules": {"/a?b=1": Rule()}}, "leave out the query"),
        (Guard, {"rules": {"/{id:itn}": Rule()}}, "did you mean 'int'"),
        (Guard, {"rules": {"/{a}": Rule(), "/<b>/": Rule()}}, "merge the two"),
        (Rule, {"max_concurrency": False}, "exempt=True"),
        (Rule, {"exempt": True, "max_concurrency": 1}, "keep one of them"),
        (Breaker, {"error_rate": 50}, "error_rate: .*write 0.5"),
        (Breaker, {"error_rate": 0}, "above 0"),
        (Breaker, {"error_rate": None}, "could never open"),
        (Breaker, {"window_calls": 5, "min_calls": 6}, "min_calls=6 is above window_calls=5"),
        (Breaker, {"window_calls": 50, "window": 5}, "keep one of them"),
        (Breaker, {"max_open_for": 1}, "below open_for"),
        (Breaker, {"slow_call_rate": 0.5}, "add slow_call_duration"),
        (Breaker, {"failure_statuses": [5]}, "from 100 to 599"),
        (Fallback, {"json": {1, 2}}, "is not JSON"),
        (Fallback, {"json": 1, "body": ""}, "keep one of them"),
        (Fallback, {"content_type": "text/html"}, "add body or json"),
        (Fallback, {"headers": {"X-A": "b\r\nSet-Cookie: c"}}, "one line"),
        (Fallback, {"headers": {"Connection": "close"}}, "leave it out"),
        (Fallback, {"status": 204, "body": "x"}, "has no body"),
    ],
)
def test_a_mistake_is_explained(build, options, words):
    with pytest.raises(ConfigError, match=words):
        build(**options)


@pytest.mark.parametrize("field", ["redis", "secret"])
@pytest.mark.parametrize("value", ["hunter2", b"redis://:hunter2@localhost", ["hunter2"]])
def test_what_may_hold_a_password_is_never_quoted(field, value):
    with pytest.raises(ConfigError, match=f"^{field}: ") as caught:
        Settings(name="shop", **{field: value})
    assert "hunter2" not in str(caught.value)


def test_a_secret_from_the_environment_need_not_be_utf_8():
    secret = os.fsdecode(b"\xff" * 16)
    assert Settings(secret=secret).secret == secret


def test_a_nested_table_may_be_any_mapping():
    assert Rule(breaker=MappingProxyType({"probes": 1})) == Rule(breaker=Breaker(probes=1))
    with pytest.raises(ConfigError, match="Breaker has no such setting"):
        Rule(breaker={1: 1})


def test_a_middleware_takes_a_guard_or_its_arguments():
    async def app(scope, receive, send): ...

    with pytest.raises(ConfigError, match="max_concurrency: cannot go beside guard="):
        Guardrail(app, guard=Guard(), max_concurrency=1)
    with pytest.raises(ConfigError, match="is not a Guard"):
        Guardrail(app, guard=Rule())


def test_failure_statuses_may_be_any_collection():
    for statuses in [502, 503], range(502, 504), iter([502, 503]), {502: "", 503: ""}.keys():
        assert Breaker(failure_statuses=statuses).failure_statuses == {502, 503}
    assert Breaker(failure_statuses=None) == Breaker(failure_statuses=range(500, 600))


@pytest.mark.parametrize("value", [90, 90.0, "90", "90s", "1.5m", " 90000 MS ", timedelta(0, 90)])
def test_ways_to_write_a_duration(value):
    assert duration(value) == 90


@given(
    st.one_of(st.text(), st.text("0123456789.-e msh"), st.floats(), st.integers(), st.timedeltas())
)
def test_any_duration_is_usable_or_explained(value):
    try:
        seconds = duration(value)
    except ValueError as error:
        assert "duration" in str(error)
    else:
        assert 0 <= seconds < math.inf


plain = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
anything = plain | st.lists(plain, max_size=2) | st.dictionaries(plain, plain, max_size=2)


@pytest.mark.parametrize("model", [Settings, Rule, Breaker, Fallback])
@settings(max_examples=120)
@given(data=st.data())
def test_any_value_is_accepted_or_its_field_is_named(model, data):
    field = data.draw(st.sampled_from(model.setting_names()))
    try:
        model(**{field: data.draw(anything)})
    except ConfigError as error:
        assert field in str(error)
