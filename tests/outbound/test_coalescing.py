"""Equal calls in flight share one result, and a key keeps no argument alive."""

import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import anyio
import pytest

from guardrail import ConfigError, Dependency
from guardrail.outbound import _coalescing
from tests.outbound.support import answer, attempt, outcomes
from tests.support.servers import ROOT
from tests.support.waiting import eventually


class Session:
    pass


class Callers:
    """Tasks that call one coalesced function, which answers once `may_answer` is set."""

    def __init__(self, tasks, dependency, **options):
        self.tasks, self.calls, self.results, self.scopes = tasks, [], {}, {}
        self.may_answer, self.answer = anyio.Event(), None

        @dependency.protect(coalesce=True, key=lambda name, item: item, **options)
        async def read(name, item):
            self.calls.append(name)
            await self.may_answer.wait()
            return answer(self.answer or f"{item} for {name}")

        self.read = read

    async def start(self, names, item=1):
        for name in names:
            self.tasks.start_soon(self._call, name, item)
            await anyio.wait_all_tasks_blocked()

    async def _call(self, name, item):
        with anyio.CancelScope() as self.scopes[name]:
            try:
                self.results[name] = await self.read(name, item)
            except Exception as error:
                self.results[name] = error


@pytest.mark.anyio
async def test_equal_calls_take_one_slot_and_one_unit_of_rate_and_others_are_not_held_up():
    db = Dependency("db", max_concurrency=2, rate_limit="3/hour")
    async with anyio.create_task_group() as tasks:
        await (callers := Callers(tasks, db)).start("abcd")
        await callers.start("e", item=2)
        assert (callers.calls, db.snapshot().in_flight) == (["a", "e"], 2)
        callers.may_answer.set()
    assert callers.results == dict.fromkeys("abcd", "1 for a") | {"e": "2 for e"}
    assert await callers.read("later", 1) == "1 for later"


@pytest.mark.anyio
async def test_a_failure_is_shared_and_counts_once_and_each_caller_has_its_own_fallback():
    db = Dependency("db")
    async with anyio.create_task_group() as tasks:
        await (callers := Callers(tasks, db, fallback=lambda name, item: name)).start("abc")
        callers.answer = OSError()
        callers.may_answer.set()
    assert (callers.calls, outcomes(db)) == (["a"], {"failure": 1})
    assert callers.results == {name: name for name in "abc"}


@pytest.mark.anyio
async def test_a_time_out_ends_all_of_them():
    db, errors = Dependency("db", timeout="20ms"), []
    read = db.protect(anyio.sleep_forever, coalesce=True)

    async def call():
        with pytest.raises(TimeoutError) as caught:
            await read()
        errors.append(caught.value)

    async with anyio.create_task_group() as tasks:
        for _ in range(5):
            tasks.start_soon(call)
    assert (len(errors), outcomes(db)) == (5, {"failure": 1})


@pytest.mark.anyio
@pytest.mark.parametrize(("cancelled", "calls"), [("a", "ab"), ("ab", "ac"), ("b", "a")])
async def test_the_oldest_caller_that_is_left_takes_over_from_a_cancelled_one(cancelled, calls):
    async with anyio.create_task_group() as tasks:
        await (callers := Callers(tasks, Dependency("db"))).start("abcd")
        for name in cancelled:
            callers.scopes[name].cancel()
        await anyio.wait_all_tasks_blocked()
        callers.may_answer.set()
    assert "".join(callers.calls) == calls
    assert callers.results == {x: f"1 for {calls[-1]}" for x in "abcd" if x not in cancelled}


@pytest.mark.parametrize("isolation", ["semaphore", "thread"])
@pytest.mark.parametrize("result", ["value", OSError()])
def test_threads_share_a_value_or_an_error(isolation, result, monkeypatch):
    calls, waiting, may_answer, pause = [], [], threading.Event(), _coalescing.Pause
    monkeypatch.setattr(_coalescing, "Pause", lambda *a: waiting.append(1) or pause(*a))

    @Dependency("db", isolation=isolation, max_concurrency=1).protect(coalesce=True)
    def read(item):
        calls.append(item)
        may_answer.wait(30)
        return answer(result)

    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda _: attempt(read, [1]), range(8))
        eventually(lambda: len(waiting) == 7)
        may_answer.set()
    assert (calls, list(results)) == ([[1]], [result] * 8)


_GREENLETS = """
import gevent.event
from guardrail import Dependency

calls, may_answer = [], gevent.event.Event()

@Dependency("db").protect(coalesce=True)
def read():
    calls.append(1)
    return may_answer.wait() and len(calls)

first, *others = [gevent.spawn(read) for _ in range(6)]
gevent.idle()
first.kill()
may_answer.set()
print([each.get() for each in others])
"""


@pytest.mark.parametrize("patch", ["", "from gevent import monkey; monkey.patch_all()"])
def test_greenlets_share_a_call_and_outlive_the_first(patch):
    command = [sys.executable, "-c", patch + _GREENLETS]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert ran.stdout == "[2, 2, 2, 2, 2]\n", ran.stderr


@pytest.mark.parametrize("isolation", ["semaphore", "thread"])
def test_a_call_does_not_wait_for_itself(isolation):
    @Dependency("db", isolation=isolation).protect(coalesce=True, key=lambda depth: "same")
    def read(depth):
        return depth and 1 + read(depth - 1)

    assert read(3) == 3


@pytest.mark.anyio
async def test_two_calls_do_not_wait_for_each_other():
    @Dependency("db").protect(coalesce=True, key=lambda item, then=None: item)
    async def read(item, then=None):
        await anyio.sleep(0.001)
        return then and await read(then)

    with anyio.fail_after(30):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(read, "a", "b")
            tasks.start_soon(read, "b", "a")


def test_a_key_lets_last_good_hit_whatever_the_session(style):
    db = Dependency("db", **style.options)
    read = style.protect(db, lambda session, x: answer(x), last_good="1h", key=lambda s, x: "k")
    assert (read(Session(), "good"), read(Session(), OSError())) == ("good", "good")


@pytest.mark.parametrize("key", [None, lambda session, item: item])
def test_arguments_are_not_kept_alive(style, key):
    db, session = Dependency("db", **style.options), Session()
    read = style.protect(db, lambda session, item: item, last_good="1h", coalesce=True, key=key)
    reference = weakref.ref(session)
    assert read([session], item=1) == 1
    del session
    eventually(lambda: gc.collect() >= 0 and reference() is None)


def test_an_argument_that_is_compared_by_value_still_hits_once_it_is_gone():
    @dataclass(frozen=True)
    class Query:
        text: str

    answers = ["good", OSError()]
    read = Dependency("db").protect(lambda query: answer(answers.pop(0)), last_good="1h")
    assert (read(Query("a")), read(Query("a"))) == ("good", "good")


def test_options_that_cannot_work_are_refused():
    db = Dependency("db")
    with pytest.raises(ConfigError, match="add coalesce=True or last_good"):
        db.protect(key=str)
    with pytest.raises(ConfigError, match="is async"):
        db.protect(coalesce=True, key=anyio.sleep)
    with pytest.raises(ConfigError, match="only one reader"):
        db.protect(lambda: (yield), coalesce=True)
