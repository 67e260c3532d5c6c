import gc
import os
import queue
import runpy
import threading
from contextlib import ExitStack, closing

import pytest

from guardrail import Guard, Refused
from guardrail._runtime.rules_file import RulesFile
from guardrail._runtime.runtime import Runtime
from guardrail.events import ReloadFailed, RulesReloaded
from guardrail.testing import ManualClock
from tests.support.operating import save
from tests.support.redis_servers import new_name
from tests.support.service import Service
from tests.support.waiting import eventually

BREAKER = '[rules."/flaky"]\nbreaker = { error_count = 1 }\n'


def cap(number):
    return f'[rules."/a"]\nmax_concurrency = {number}\n'


@pytest.fixture
def path(tmp_path):
    return tmp_path / "guardrail.toml"


@pytest.fixture
def follow(path):
    """Starts a service on the file. Its `edit` returns the event that a change brings."""

    def start(text=None, adapter="wsgi"):
        if text:
            save(path, text)
        events, clock = queue.SimpleQueue(), ManualClock()

        def listen(event):
            if isinstance(event, RulesReloaded | ReloadFailed):
                events.put(event)

        def edit(text=None):
            if text is not None:
                save(path, text)
            return events.get(timeout=15)

        guard = Guard.from_file(path, on_event=listen, clock=clock)
        service = stack.enter_context(closing(Service(adapter, guard, clock=clock)))
        service.edit = edit
        return service

    with ExitStack() as stack:
        yield start


@pytest.mark.parametrize("adapter", ["asyncio", "wsgi"])
def test_requests_in_flight_and_in_the_queue_carry_over(follow, path, adapter):
    service = follow("max_queueing_time = 60\n" + cap(1), adapter)
    first, waiter = service.start("/a"), service.start("/a")
    assert not waiter.entered
    assert service.edit(cap(2)) == RulesReloaded(str(path), 1)
    eventually(lambda: waiter.entered)
    assert service.call("/a").reason == "concurrency"
    assert [first.finish().status, waiter.finish().status] == [200, 200]
    assert service.guard.snapshot().caps["/a"].in_flight == 0


def test_predicted_waiters_keep_nobody_back_once_the_cap_is_enforced(follow):
    rules = "max_queueing_time = 60\n" + cap(2)
    service = follow(rules + 'mode = "shadow"')
    still_running, *others = (service.start("/a") for _ in range(8))
    service.clock.advance(2)
    assert all(each.finish().status == 200 for each in others)
    service.edit(rules)
    counts = service.guard.snapshot().caps["/a"]
    assert (counts.in_flight, counts.queued) == (1, 0)
    assert [service.start("/a").entered for _ in range(2)] == [True, False]
    assert still_running.finish().status == 200


@pytest.mark.parametrize("scopes", [("server", "cluster"), ("cluster", "server")])
def test_a_cap_holds_through_a_change_of_scope(follow, redis_server, scopes):
    settings = f'name = "{new_name()}"\nredis = "{redis_server.url}"\nmax_queueing_time = 60\n'
    before, after = (settings + cap(f'{{ limit = 2, scope = "{each}" }}') for each in scopes)
    service = follow(before, "asyncio")
    requests = [service.start("/a") for _ in range(4)]
    assert isinstance(service.edit(after), RulesReloaded)
    requests.append(service.start("/a"))
    while requests:
        eventually(lambda: sum(each.entered for each in requests) >= min(2, len(requests)))
        running = [each for each in requests if each.entered]
        assert len(running) <= 2
        requests.remove(running[0].finish())


@pytest.mark.parametrize("limit", ["", "[limits.api]\nlimit = 2"])
def test_a_limit_that_code_spends_from_stays_a_rate_limit(follow, limit):
    service = follow('[limits.api]\nrate = "1/hour"')
    service.guard.limit("api").spend("a")
    assert "the app uses it" in service.edit(f"version = 1\n{limit}").problem
    with pytest.raises(Refused):
        service.guard.limit("api").spend("a")


def test_a_change_is_taken_back_once_a_handler_asks_for_a_limit_that_it_removed(follow):
    service = follow('[limits.api]\nrate = "1/hour"')
    service.call()
    assert isinstance(service.edit(cap(1)), RulesReloaded)

    def view(request):
        service.guard.limit("api").spend()

    assert [service.call(answer=view).status for _ in range(2)] == [200, 429]
    assert "the app uses it" in service.edit().problem


def test_an_open_breaker_and_a_spent_rate_carry_over(follow):
    rules = BREAKER + '[rules."/login"]\nrate_limit = { rate = "1/hour", per = "all" }\n'
    service = follow(rules)
    service.call("/flaky", 500), service.call("/login")
    service.clock.advance(4)
    service.edit(rules + cap(3))
    assert service.guard.snapshot().routes["/flaky"].breaker.retry_in == pytest.approx(6)
    assert [service.call(each).reason for each in ("/flaky", "/login")] == [
        "circuit_open",
        "rate_limit",
    ]


def test_rules_that_are_removed_or_exempted_leave_only_their_counts(follow):
    service = follow("max_queueing_time = 60\n" + cap(1) + BREAKER)
    service.call("/flaky", 500), service.start("/a")
    waiter = service.start("/a")
    service.edit('[rules."/flaky"]\nexempt = true')
    eventually(lambda: waiter.entered)
    assert service.call("/flaky").status == 200
    snapshot = service.guard.snapshot()
    assert snapshot.caps == {}
    assert snapshot.routes["/a"].max_concurrency is None
    assert snapshot.routes["/flaky"].breaker is None
    assert snapshot.routes["/flaky"].outcomes["failure"] == 1


def test_a_broken_file_keeps_the_last_good_rules_until_it_is_mended(follow, caplog):
    service = follow(cap(1))
    service.start("/a")
    assert "response_timeout" in service.edit("response_timeout = 1\n" + cap(5)).problem
    assert "keeping the last good rules" in caplog.text
    assert service.call("/a").reason == "concurrency"
    assert service.guard.snapshot().workers[0].stale_rules

    assert isinstance(service.edit(cap(2)), RulesReloaded)
    assert service.call("/a").status == 200
    assert not service.guard.snapshot().workers[0].stale_rules


def test_a_config_map_is_followed_through_its_symlinks(follow, path, tmp_path):
    def publish(folder, text):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / path.name).write_text(text)
        (tmp_path / "..new").symlink_to(folder)
        (tmp_path / "..new").replace(tmp_path / "..data")

    publish("..first", cap(1))
    path.symlink_to(f"..data/{path.name}")
    service = follow()
    service.start("/a")
    publish("..second", cap(2))
    assert isinstance(service.edit(), RulesReloaded)
    assert service.call("/a").status == 200


def test_the_first_request_meets_the_file_as_it_is_then(follow, path):
    service = follow(cap(1))
    save(path, cap(2))
    service.call("/a")
    assert service.guard.snapshot().caps["/a"].limit == 2


def test_an_override_outlasts_a_reload(follow):
    service = follow(cap(1))
    service.call("/a")
    service.guard.set("/a", max_concurrency=7)
    service.edit(cap(2))
    assert service.guard.snapshot().caps["/a"].limit == 7
    service.guard.reset("/a")
    assert service.guard.snapshot().caps["/a"].limit == 2


def test_the_thread_that_follows_the_file_ends_with_its_guard(path):
    save(path, cap(1))
    others = set(threading.enumerate())
    with closing(Service("wsgi", Guard.from_file(path))) as service:
        service.call("/a"), service.call("/a")
    [thread] = set(threading.enumerate()) - others
    del service

    def has_ended():
        gc.collect()
        return not thread.is_alive()

    eventually(has_ended)


class TestPolling:
    @pytest.fixture(autouse=True)
    def _file(self, path):
        path.write_text(cap(1))
        self.file = RulesFile(path, {})
        self.runtime = Runtime(self.file.settings)

    def poll(self, times):
        return [event for _ in range(times) if (event := self.file.poll(self.runtime.reconfigure))]

    @pytest.mark.parametrize(
        ("text", "problem"),
        [
            (None, "cannot be read"),
            ("", "is empty"),
            (cap(""), "line 2"),
            (cap(-1), "max_concurrency: -1"),
            ('[rules."GTE /a"]', "'GTE' is not an HTTP method"),
            ('name = "other"', "name: cannot change while running"),
        ],
    )
    def test_trouble_is_reported_once_and_changes_nothing(self, path, text, problem):
        good = self.runtime.settings
        path.unlink() if text is None else path.write_text(text)
        [event] = self.poll(5)
        assert isinstance(event, ReloadFailed)
        assert problem in event.problem
        assert self.runtime.settings is good
        path.write_text(cap(1))
        assert self.poll(5) == [RulesReloaded(str(path), 1)]

    def test_a_file_caught_while_it_is_written_is_not_used(self, path):
        for so_far in "", cap(2), cap(2) + BREAKER:
            path.write_text(so_far)
            assert self.poll(1) == []
        assert self.poll(5) == [RulesReloaded(str(path), 2)]

    def test_a_change_of_the_same_size_and_time_is_seen(self, path):
        before = path.stat()
        path.write_text(cap(2))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        self.poll(2)
        assert self.runtime.settings.rules["/a"].max_concurrency == 2

    def test_a_relative_path_survives_a_change_of_directory(self, path, monkeypatch):
        monkeypatch.chdir(path.parent)
        self.file = RulesFile(path.name, {})
        monkeypatch.chdir("/")
        assert self.poll(3) == []


def test_a_new_worker_keeps_a_limit_that_only_its_forerunner_has_used(tmp_path, monkeypatch):
    monkeypatch.setattr("guardrail._runtime.last_rules.supervisor", os.getppid)
    (rules := tmp_path / "rules.toml").write_text('version = 1\n[limits.api]\nrate = "1/hour"')
    (source := tmp_path / "views.py").write_text('guard.limit("api").spend("a")')
    old = Guard.from_file(rules)
    old._runtime._file.keep_for_new_workers()
    runpy.run_path(str(source), {"guard": old})
    rules.write_text("version = 1")
    assert "api" in Guard.from_file(rules)._runtime.settings.limits
    os.utime(source, (0, 0))  # new code, which may have no use for it
    assert not Guard.from_file(rules)._runtime.settings.limits
