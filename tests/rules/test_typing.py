"""A type checker accepts settings as the docs write them, and finds the mistakes in them."""

import subprocess
import sys
from importlib.metadata import version

from packaging.version import Version

from tests.support.servers import ROOT

# Strict mode reports an unused `type: ignore`, so each one asserts that a mistake is found.
_PROGRAM = """
from datetime import timedelta
from typing import Any, assert_type
from starlette.applications import Starlette
from guardrail import (
    Breaker, Dependency, Fallback, Guard, Guardrail, RateLimit, Retry, Rule, WSGIGuardrail
)

inner: Any = None
app = Starlette()
breaker = Breaker(open_for="10s", window=timedelta(minutes=1), failure_statuses=[502])
limit = RateLimit("5/minute", per="client", fallback=Fallback(json=[], headers={"A": "b"}))
rule = Rule(rate_limit=[limit], breaker=False, priority="low")
guard = Guard(max_queueing_time="250ms", rules={"/a": rule}, trusted_proxies="unix")
app.add_middleware(Guardrail, guard=guard)
Guardrail(app=inner, max_concurrency=8)
WSGIGuardrail(inner, guard=guard)
db = Dependency("db", timeout="2s", retry=Retry(backoff="1s"), ignore_exceptions=KeyError)

assert_type(guard, Guard)
assert_type(Guard.from_file("guardrail.toml", on_event=print), Guard)
assert_type(breaker.window, float)
assert_type(breaker.error_rate, float | None)
assert_type(rule.rate_limit, tuple[RateLimit, ...])

Breaker(open_fro="10s")  # type: ignore[call-arg]
Breaker(open_for=[10])  # type: ignore[arg-type]
Rule(priority="lwo")  # type: ignore[arg-type]
RateLimit("5/minute", brust=2)  # type: ignore[call-arg]
Fallback(jsno=[])  # type: ignore[call-arg]
Guard(exempt=True)  # type: ignore[call-arg]
Guard(max_concurrency="8")  # type: ignore[arg-type]
Guard.from_file("guardrail.toml", nmae="shop")  # type: ignore[call-arg]
WSGIGuardrail(inner, guard=rule)  # type: ignore[arg-type]
Dependency("db", timeuot="2s")  # type: ignore[call-arg]
db.protect(last_good=[1])  # type: ignore[call-overload]
"""
if Version(version("starlette")).major >= 1:  # the oldest that is allowed checks no keyword
    _PROGRAM += "app.add_middleware(Guardrail, gaurd=guard)  # type: ignore[call-arg]\n"

# Following imports into every module would take many times as long.
_CONFIG = """
[mypy]
strict = True
follow_imports = skip
cache_dir = /dev/null
[mypy-guardrail,guardrail._config.*,guardrail.guard,guardrail.asgi,guardrail.wsgi]
follow_imports = silent
[mypy-guardrail._rules.*,guardrail.*.settings,guardrail.outbound._settings,guardrail.outbound._retry]
follow_imports = silent
[mypy-guardrail.*._middleware,guardrail.outbound,guardrail.outbound._dependency]
follow_imports = silent
[mypy-pydantic,pydantic.main,pydantic.fields,starlette.applications,starlette.middleware]
follow_imports = silent
"""


def test_a_type_checker_knows_what_each_setting_takes_and_stores(tmp_path):
    (tmp_path / "program.py").write_text(_PROGRAM)
    (tmp_path / "mypy.ini").write_text(_CONFIG)
    command = ["-m", "mypy", "--config-file", tmp_path / "mypy.ini", tmp_path / "program.py"]
    checked = subprocess.run([sys.executable, *command], cwd=ROOT, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout
