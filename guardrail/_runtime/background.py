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

from guardrail._core.counters import REASONS
from guardrail._reporter import log
from guardrail._runtime.descriptions import describe, in_store, write_names
from guardrail._runtime.live_rules import LiveRules
from guardrail._runtime.questions import answer_questions
from guardrail._runtime.redis import RedisClient
from guardrail._runtime.rules_file import RulesFile
from guardrail._runtime.sharing import Sharing
from guardrail._runtime.watchdog import StallWatchdog
from guardrail.events import Event, ReloadFailed

_TICK = 0.1
_SUMMARY_EVERY = 10.0
_SWEEP_EVERY = 60.0
_MOST_IN_A_SUMMARY = 8
_LEAST_DEPARTURES = 10  # on one route; a few clients always leave


class Background:
    """The tasks that no request should wait for. An error in one ends neither it nor the others."""

    def __init__(
        self,
        rules: LiveRules,
        sharing: Sharing,
        watchdog: StallWatchdog,
        redis: RedisClient | None,
        file: RulesFile | None,
    ) -> None:
        self._rules, self._sharing, self._watchdog = rules, sharing, watchdog
        self._redis, self._file = redis, file
        self._threads: dict[int, threading.Thread] = {}  # by process
        self._due: dict[str, float] = {}
        self._described: object = None
        self._named: object = None

    def start(self) -> None:
        """Starts the thread, unless it runs, or has nothing to do, as under most test clients."""
        rules = self._rules
        is_needed = rules.server or self._file or rules.settings.max_cpu or self._redis
        if not (is_needed or self._sharing.is_a_member) or os.getpid() in self._threads:
            return
        thread = threading.Thread(target=_run, args=[weakref.ref(self)], name="guardrail")
        thread.daemon = True
        if self._threads.setdefault(os.getpid(), thread) is thread:
            self.attempt(self._catch_up_with_file)
            try:
                thread.start()
            except RuntimeError as error:
                rules.reporter.once("the background thread could not start", error)

    def use_redis(self, redis: RedisClient | None) -> None:
        self._redis, self._described = redis, None

    def tick(self) -> None:
        """Runs the tasks that are due."""
        rules, now = self._rules, time.monotonic()
        for task, every in (
            (self._sharing.check, 0.0),  # first, since a file cut short must not be touched
            (self._sharing.follow_server, 0.5),
            (self._update_features, 0.0),
            (rules.follow_overrides, _TICK / 2),
            (self._watch_workers, _TICK / 2),
            (rules.backlogs.look, _TICK / 2),
            (self._describe_limits, 0.0),
            (self._name_routes, 0.0),
            (self._start_redis, 0.0),
            (self._watchdog.check, 0.5),
            (self._answer_questions, 0.0),
            (self._follow_file, 0.3),
            (self._remove_expired_counts, _SWEEP_EVERY),
            (self._summarise_refusals, _SUMMARY_EVERY),
            (self._summarise_departures, _SUMMARY_EVERY),
        ):
            if now >= self._due.setdefault(task.__name__, now + every):
                self._due[task.__name__] = now + every
                self.attempt(task)

    def attempt(self, task: Callable[[], object]) -> None:
        """Runs a task, and logs its first error."""
        try:
            task()
        except Exception as error:
            self._rules.reporter.once(f"a background task failed: {task.__qualname__}", error)

    def _update_features(self) -> None:
        timeline = self._rules.context.timeline
        timeline.advance()
        for feature in self._rules.binder.features:
            self.attempt(feature.update)
        timeline.advance()  # shadow mode's waiters go on only there

    def _remove_expired_counts(self) -> None:
        if store := self._sharing.store:
            store.remove_expired_counts()

    def _watch_workers(self) -> None:
        if store := self._sharing.store:
            store.reap_if_due()
            if self._rules.binder.lets_requests_wait:
                self._sharing.count_workers()

    def _describe_limits(self) -> None:
        bound, settings = self._rules.binder.rules, self._rules.settings
        if self._described is not bound:
            self._described = bound
            limits = describe(bound.values(), bool(settings.redis), bool(settings.secret))
            if limits and self._redis:
                self._redis.describe(limits)
            if limits and (store := self._sharing.store):
                described = in_store(store)
                with store.lock:
                    described.write(limits)

    def _name_routes(self) -> None:
        rules, apps = self._rules, self._rules.apps()
        if self._named != (state := (rules.store, rules.settings, len(apps))):
            self._named = state
            routes = (name for app in apps for name in app.table.names())
            write_names(rules.store, [*rules.settings.rules, *routes])

    def _answer_questions(self) -> None:
        if store := self._sharing.store:
            answer_questions(self._rules, store)

    def _start_redis(self) -> None:
        if redis := self._redis:
            redis.start()

    def _follow_file(self) -> None:
        if self._file:
            self._report_reload(self._file.poll(self._rules.reconfigure))
            if self._rules.server:
                self._file.keep_for_new_workers()

    def _catch_up_with_file(self) -> None:
        if self._file:
            self._report_reload(self._file.catch_up(self._rules.reconfigure))

    def _report_reload(self, event: Event | None) -> None:
        if event:
            rules, is_stale = self._rules, isinstance(event, ReloadFailed)
            rules.has_stale_rules = rules.context.status.stale_rules = is_stale
            rules.reporter.emit(event)

    def _summarise_refusals(self) -> None:
        context = self._rules.context
        with context.store.thread_lock:
            refusals, context.recent_refusals = context.recent_refusals, Counter()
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

    def _summarise_departures(self) -> None:
        context = self._rules.context
        with context.store.thread_lock:
            left, context.recent_departures = context.recent_departures, Counter()
        most = {x: n for x, n in left.most_common(_MOST_IN_A_SUMMARY) if n >= _LEAST_DEPARTURES}
        if parts := ", ".join(f"{count} on {route!r}" for route, count in most.items()):
            facts = {
                "guardrail_event": "AbandonedSummary",
                "seconds": _SUMMARY_EVERY,
                "routes": most,
            }
            message = (
                f"in the last {_SUMMARY_EVERY:g} s, clients left before their responses: {parts}"
            )
            log(logging.WARNING, message, facts=facts)


def _run(reference: "weakref.ref[Background]") -> None:
    """Ticks until the guard is gone, which is why it holds the guard only during a tick."""
    while background := reference():
        background.tick()
        store, reporter = background._sharing.store, background._rules.reporter
        del background
        try:
            (store.wait_until_notified if store else time.sleep)(_TICK)
        except Exception as error:
            if not isinstance(error, OSError):  # that only means that the store has been closed
                reporter.once("other workers cannot wake this one; it polls instead", error)
            time.sleep(_TICK)
        del store, reporter
