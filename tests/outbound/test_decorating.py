import gc
import inspect
import subprocess
import sys

import pytest

from guardrail import Breaker, ConfigError, Dependency, Retry
from guardrail.testing import ManualClock
from tests.outbound.support import answer, attempt, outcomes
from tests.support.servers import ROOT


def plain(order: int, *, note: str = "") -> str:
    """Some words."""


async def coroutine(order: int) -> str: ...


def generator(order: int):
    yield order


async def async_generator(order: int):
    yield order


@pytest.mark.parametrize("function", [plain, coroutine, generator, async_generator])
def test_a_function_keeps_its_name_signature_and_kind(function):
    def described(f):
        kinds = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
        return f.__name__, f.__doc__, inspect.signature(f), [is_kind(f) for is_kind in kinds]

    assert described(Dependency("db").protect(function)) == described(function)


_TYPED = """
from typing import assert_type
from guardrail import Dependency

db = Dependency("db")

@db.protect
def plain(order: int) -> str: return ""

class Client:
    @db.protect(fallback=print, last_good="1m")
    async def method(self, order: int) -> bytes: return b""

@db.protect(fallback=lambda order: None)
def price(order: int) -> int: return 1

@db.protect(fallback=lambda order: [])
def names(order: int) -> list[str]: return []

async def spare(order: int) -> str: return ""

@db.protect(fallback=spare)
async def stock(order: int) -> int: return 1

async def use() -> int:
    assert_type(price(1), int | None)
    assert_type(await stock(1), int | str)
    assert_type(db.protect(plain, fallback=lambda order: 0)(1), str | int)
    listed: list[str] = names(1)
    price("1")  # type: ignore[arg-type]
    assert_type(plain(1), str)
    assert_type(await Client().method(order=1), bytes | None)
    plain("1")  # type: ignore[arg-type]
    async with db.guarded():
        return 1
"""


def test_a_type_checker_sees_the_original_types(tmp_path):
    (tmp_path / "typed.py").write_text(_TYPED)
    # Following imports into every library would take many times as long.
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nstrict = True\nfollow_imports = skip\ncache_dir = /dev/null\n"
        "[mypy-guardrail,guardrail.outbound._dependency,guardrail.outbound._block]\n"
        "follow_imports = silent\n"
        "[mypy-guardrail._config.*,guardrail._rules.*,guardrail.*.settings,guardrail.outbound._settings,guardrail.outbound._retry,pydantic,pydantic.main,pydantic.fields]\n"
        "follow_imports = silent\n"
    )
    command = ["-m", "mypy", "--config-file", tmp_path / "mypy.ini", tmp_path / "typed.py"]
    checked = subprocess.run([sys.executable, *command], cwd=ROOT, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


@pytest.mark.anyio
async def test_methods_of_every_sort_and_callable_objects_are_protected():
    db = Dependency("db")

    class Client:
        @db.protect
        def method(self, function):
            return self, function

        @db.protect
        @classmethod
        async def of_the_class(cls):
            return cls

        @db.protect
        @staticmethod
        def static(value):
            return value

        async def __call__(self):
            return db.snapshot().in_flight

    client = Client()
    assert client.method(function=1) == (client, 1)
    assert (await client.of_the_class(), client.static(2)) == (Client, 2)
    assert await db.protect(client)() == 1
    assert outcomes(db) == {"success": 4}


def test_a_generator_holds_its_slot_and_a_slow_reader_makes_no_slow_call():
    clock = ManualClock()
    db = Dependency("db", max_concurrency=1, breaker=Breaker(slow_call_duration=1), clock=clock)

    @db.protect
    def echo():
        try:
            yield (yield "first")
        except KeyError:
            return "caught"

    rows = echo()
    assert next(rows) == "first"
    clock.advance(5)
    assert attempt(next, echo()).reason == "concurrency"
    assert rows.send("sent") == "sent"
    assert attempt(rows.throw, KeyError()).value == "caught"
    assert (outcomes(db), db.snapshot().slow_calls) == ({"success": 1}, 0)


@pytest.mark.anyio
async def test_a_generator_that_breaks_off_has_failed():
    db = Dependency("db")

    @db.protect
    async def rows():
        yield 1
        raise OSError

    with pytest.raises(OSError):
        async for _ in rows():
            assert db.snapshot().in_flight == 1
    assert outcomes(db) == {"failure": 1}


def test_a_generator_that_is_collected_under_the_lock_still_frees_its_slot():
    db = Dependency("db", max_concurrency=1)
    cycle = [db.protect(generator)(1)]
    cycle.append(cycle)
    next(cycle[0])
    with db._binding.runtime().store.lock:
        del cycle
        gc.collect()
    assert db.protect(answer)() == "ok"


def test_a_block_serves_one_with_statement():
    block = Dependency("db").guarded()
    with block, pytest.raises(RuntimeError, match="call guarded"), block:
        pass


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Dependency("two words"), "name: 'two words' cannot be used"),
        (lambda: Dependency("db", timout=1), "did you mean 'timeout'"),
        (lambda: Dependency("db", max_concurrency=0), "^max_concurrency: 0"),
        (lambda: Dependency("db", max_queue_size=1), "add max_concurrency"),
        (lambda: Dependency("db", max_queueing_time=1), "add max_concurrency"),
        (lambda: Dependency("db", isolation="threads"), "did you mean 'thread'"),
        (lambda: Dependency("db", retry=3), r"retry: 3 is not a Retry"),
        (lambda: Dependency("db", ignore_exceptions=[OSError()]), "not a subclass of Exception"),
        (lambda: Dependency("db", record_result=coroutine), "pass a plain function"),
        (lambda: Dependency("db", breaker=False, health_check=plain), "remove breaker=False"),
        (lambda: Retry(attempts=0), "attempts: 0"),
        (lambda: Retry(budget=10), "write 0.1"),
        (lambda: Retry(backoff="1m"), "raise max_backoff"),
        (lambda: Dependency("db", timeout=1).protect(plain), 'add isolation="thread"'),
        (lambda: Dependency("db", timeout=1).guarded().__enter__(), "timeout=False"),
        (lambda: Dependency("db", timeout=1).protect(async_generator), "timeout=False"),
        (lambda: Dependency("db", health_check=coroutine).protect(plain), "cannot await"),
        (lambda: Dependency("db").protect(plain, fallback=coroutine), "cannot await"),
        (lambda: Dependency("db").protect(generator, fallback=plain), "no fallback"),
        (lambda: Dependency("db").protect(fallback=[]), "cannot be called"),
        (lambda: Dependency("db").protect(last_good=True), "not a duration"),
        (lambda: Dependency("db").protect("name"), "takes a function"),
        (lambda: Dependency("db").protect(lambda: coroutine(1))(), "protect an async def"),
    ],
)
def test_what_cannot_work_is_refused_with_a_remedy(build, message):
    with pytest.raises(ConfigError, match=message):
        build()
