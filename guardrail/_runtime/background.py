"""The one background thread of a guard in a process. It starts with the first request.

An idle tick costs the same however many routes there are.
"""

import logging
import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

from guardrail._core.counters import REASONS
from guardrail._overload.signals.cpu import CpuMeter, ProcessMeter
from guardrail._reporter import log
from guardrail._runtime.descriptions import describe, in_store
from guardrail._runtime.questions import answer_questions
from guardrail._runtime.rules_file import RulesFile
from guardrail._shared.processes import count_workers
from guardrail.events import Event, ReloadFailed

if TYPE_CHECKING:
    from guardrail._runtime.runtime import Runtime

_TICK = 0.1
_SUMMARY_EVERY = 10.0
_SWEEP_EVERY = 60.0
_MOST_IN_A_SUMMARY = 8


class Background:
    """The tasks that no request should wait for. An error in one ends neither it nor the others."""

    def __init__(self, runtime: "Runtime", file: RulesFile | None) -> None:
        self._runtime, self._file = runtime, file
        self._cpu, self._own_cpu = CpuMeter(), ProcessMeter()
        self._threads: dict[int, threading.Thread] = {}  # by process
        self._due: dict[str, float] = {}
        self._described: object = None
        self.has_stale_rules = False

    def start(self) -> None:
        """Starts the thread, unless it runs, or has nothing to do, as under most test clients."""
        runtime = self._runtime
        is_needed = (
            runtime.sharing.server or self._file or runtime.settings.max_cpu or runtime.redis
        )
        if not is_needed or os.getpid() in self._threads:
            return
        thread = threading.Thread(target=_run, args=[weakref.ref(self)], name="guardrail")
        thread.daemon = True
        if self._threads.setdefault(os.getpid(), thread) is thread:
            self.attempt(self._catch_up_with_file)
            try:
                thread.start()
            except RuntimeError as error:
                runtime.reporter.once("the background thread could not start", error)

    def tick(self) -> None:
        """Runs the tasks that are due."""
        runtime, now = self._runtime, time.monotonic()
        for task, every in (
            (runtime.sharing.check, 0.0),  # first, since a file cut short must not be touched
            (self._serve_waiters, 0.0),
            (self._review_stalls, _TICK / 2),
            (runtime.follow_overrides, _TICK / 2),
            (self._watch_workers, _TICK / 2),
            (runtime.backlogs.look, _TICK / 2),
            (self._describe_limits, 0.0),
            (self._start_redis, 0.0),
            (runtime.watchdog.check, 0.5),
            (self._answer_questions, 0.0),
            (self._update_overload, 0.25),
            (self._follow_file, 0.3),
            (self._remove_expired_counts, _SWEEP_EVERY),
            (self._summarise_refusals, _SUMMARY_EVERY),
        ):
            if now >= self._due.setdefault(task.__name__, now + every):
                self._due[task.__name__] = now + every
                self.attempt(task)

    def attempt(self, task: Callable[[], object]) -> None:
        """Runs a task, and logs its first error."""
        try:
            task()
        except Exception as error:
            self._runtime.reporter.once(f"a background task failed: {task.__name__}", error)

    def _serve_waiters(self) -> None:
        self._runtime.state.serve_waiters()

    def _review_stalls(self) -> None:
        self._runtime.state.stalls.review(self._runtime.clock())

    def _remove_expired_counts(self) -> None:
        if store := self._runtime.sharing.store:
            store.remove_expired_counts()

    def _watch_workers(self) -> None:
        if store := self._runtime.sharing.store:
            store.reap_if_due()
            if self._runtime.state.lets_requests_wait:
                self._runtime.state.worker_count = count_workers()

    def _describe_limits(self) -> None:
        runtime, state = self._runtime, self._runtime.state
        if self._described != (version := (id(state), state.config_version)):
            self._described, settings = version, runtime.settings
            limits = describe(state.budgets.values(), bool(settings.redis), bool(settings.secret))
            if limits and runtime.redis:
                runtime.redis.describe(limits)
            if limits and runtime.sharing.store:
                described = in_store(state.store)
                with state.store.lock:
                    described.write(limits)

    def _answer_questions(self) -> None:
        if store := self._runtime.sharing.store:
            answer_questions(self._runtime, store)

    def _start_redis(self) -> None:
        if self._runtime.redis:
            self._runtime.redis.start()

    def _update_overload(self) -> None:
        state, max_cpu = self._runtime.state, self._runtime.settings.max_cpu
        cpu = self._cpu.sample(time.monotonic()) if max_cpu else 0.0
        cores_used = self._own_cpu.sample(time.monotonic())
        with state.store.thread_lock:
            for overload in state.overloads.values():
                overload.holding.cores_used = cores_used
                if cpu is not None:
                    overload.watermark.sample(cpu, max_cpu or 1.0)
                overload.update(state.clock())
        state.store.run_deferred()
        state.publish_limits()
        state.note_overload()

    def _follow_file(self) -> None:
        if self._file:
            self._report_reload(self._file.poll(self._runtime.reconfigure))
            if self._runtime.sharing.server:
                self._file.keep_for_new_workers()

    def _catch_up_with_file(self) -> None:
        if self._file:
            self._report_reload(self._file.catch_up(self._runtime.reconfigure))

    def _report_reload(self, event: Event | None) -> None:
        if event:
            self.has_stale_rules = isinstance(event, ReloadFailed)
            self._runtime.state.status.stale_rules = self.has_stale_rules
            self._runtime.reporter.emit(event)

    def _summarise_refusals(self) -> None:
        state = self._runtime.state
        with state.store.thread_lock:
            refusals, state.recent_refusals = state.recent_refusals, Counter()
        most = [
            {"route": route, "reason": REASONS[reason], "shadow": is_shadow, "count": count}
            for (route, reason, is_shadow), count in refusals.most_common(_MOST_IN_A_SUMMARY)
        ]
        if parts := [
            f"{each['count']} {'would be ' if each['shadow'] else ''}refused "
            f"on {each['route']!r} ({each['reason']})"
            for each in most
        ]:
            more = ", and more" if len(refusals) > len(parts) else ""
            facts = {
                "guardrail_event": "RefusalsSummary",
                "seconds": _SUMMARY_EVERY,
                "refusals": most,
            }
            message = f"in the last {_SUMMARY_EVERY:g} s: {', '.join(parts)}{more}"
            log(logging.WARNING, message, facts=facts)


def _run(reference: "weakref.ref[Background]") -> None:
    """Ends only when the guard is gone, which is why it holds the guard only during a tick."""
    while background := reference():
        background.tick()
        store, reporter = background._runtime.sharing.store, background._runtime.reporter
        del background
        try:
            (store.wait_until_notified if store else time.sleep)(_TICK)
        except Exception as error:
            if not isinstance(error, OSError):  # that only means that the store has been closed
                reporter.once("other workers cannot wake this one; it polls instead", error)
            time.sleep(_TICK)
        del store, reporter
