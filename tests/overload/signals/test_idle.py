import asyncio
from types import SimpleNamespace

import pytest

from guardrail._overload.signals import idle


class Loop:
    """An event loop on a manual clock."""

    def __init__(self):
        self.now, self.timers, self.backlog = 0.0, [], 0
        self.idleness = idle.LoopIdleness(lambda: not self.backlog)

    def call_later(self, delay, callback, *arguments, context):
        self.timers.append((self.now + delay, callback, arguments))

    def run(self, seconds, late=0.0):
        end = self.now + seconds
        while self.timers and self.timers[0][0] + late <= end:
            due, callback, arguments = self.timers.pop(0)
            self.now = max(self.now, due + late)
            callback(*arguments)
        self.now = end


@pytest.fixture
def loop(monkeypatch):
    loop = Loop()
    monkeypatch.setattr(idle, "time", SimpleNamespace(monotonic=lambda: loop.now))
    monkeypatch.setattr(asyncio, "get_running_loop", lambda: loop)
    return loop


def test_time_awaited_on_an_idle_loop_is_no_wait_even_after_a_pause(loop):
    loop.idleness.cap(0.2)
    for pause in 0.2, 60:
        loop.run(pause)
        assert loop.idleness.cap(0.2) < 0.01


def test_the_timer_runs_only_while_waits_are_long(loop):
    loop.idleness.cap(0.001)
    assert not loop.timers
    loop.idleness.cap(0.2)
    loop.run(3)
    assert not loop.timers


@pytest.mark.parametrize(("late", "backlog"), [(0.02, 0), (0, 5)], ids=["blocked", "starving"])
def test_a_queue_is_not_hidden(loop, late, backlog):
    loop.idleness.cap(0.2)
    loop.run(0.1)
    loop.backlog = backlog
    loop.run(0.5, late)
    assert loop.idleness.cap(0.45) == 0.45
