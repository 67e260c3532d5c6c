"""A route: the row of gates that one kind of request must pass, and its counters."""

from collections.abc import Callable, Container, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import lru_cache
from math import inf
from typing import Any

from guardrail._config.fallback import Fallback
from guardrail._config.values import SERVER_ERRORS
from guardrail._core.context import GuardContext
from guardrail._core.counters import REASONS, Counters
from guardrail._core.gate import Gate
from guardrail._core.refusal import SERVER_ERROR, Cause, Cors
from guardrail._core.request import Request
from guardrail._shared.store import view_of
from guardrail.events import RequestRefused

Hooks = tuple[Callable[..., Any], ...]


@dataclass(frozen=True, slots=True)
class RouteOptions:
    """The settings that belong to no gate: the permit and the adapters go by them."""

    is_inbound: bool = False  # the server calls it, so an arrival shows that the worker is free
    failure_statuses: frozenset[int] = SERVER_ERRORS
    times_first_chunk: bool = False  # a success is decided only by its first chunk
    response_timeout: float | None = None
    cancel_on_disconnect: bool = False
    may_cancel: bool = False  # by either of those
    client_timeout: float | None = None
    deadline_header: str | None = None
    stall_timeout: float | None = None
    fallback: Fallback | None = None
    cors: Cors | None = None
    has_handler: bool | None = None  # whether a view will run, if the framework has said
    free_statuses: frozenset[int] = frozenset()  # of responses that may be no handler's work
    counts_by_status: bool = False  # any status may give something back


class Route:
    """A name, its gates, and for each hook the methods to call and the lock that they need."""

    __slots__ = (
        *("context", "name", "gates", "options", "is_counted", "is_shadow", "deferred", "clock"),
        *("preflight", "shortcut", "shortcut_until", "observer", "plain_statuses", "awaits_chunk"),
        *("counters", "starts", "outcomes", "latencies", "latency_sum"),
        *("prepare", "enter", "waits", "after_a_wait", "undo", "paused", "resumed", "refund"),
        *("decided", "responded", "answered", "stand_in", "first_chunk", "broke_off", "left"),
        *("lock", "response_lock", "leave_lock", "whole"),
    )

    def __init__(
        self,
        context: GuardContext,
        name: str,
        gates: Sequence[Gate] = (),
        options: RouteOptions | None = None,
        is_counted: bool = False,
        is_shadow: bool = False,
    ) -> None:
        self.context, self.name, self.gates = context, name, gates
        self.options, self.is_counted = options or RouteOptions(), is_counted
        self.is_shadow, self.deferred = is_shadow, context.store.deferred
        self.preflight: Route | None = None  # for OPTIONS: what a CORS preflight gets instead
        self.counters = context.counters(name) if is_counted else Counters()
        self.observer = context.reporter.observer if is_counted else None
        # Until that time, requests take the same route without overload control: see `HoldGate`.
        self.shortcut = self
        self.shortcut_until = -inf
        self.whole = self  # of a shortcut: the route with all of its gates
        # What every request reads or writes, in the form that is quickest to reach.
        self.clock = context.clock
        self.starts, self.outcomes = (view_of(self.counters, x) for x in ("started", "outcomes"))
        self.latencies, self.latency_sum = (
            view_of(self.counters, x) for x in ("latency", "latency_sum")
        )

        hooks = self._hooks
        self.prepare, self.enter, self.stand_in = (
            hooks("prepare"),
            hooks("enter"),
            hooks("stand_in"),
        )
        # By each gate's `enter`: another look at the gates before it, and then itself and the rest.
        self.after_a_wait = {
            hook: self._hooks("recheck", gates.index(gate_of(hook))) + self.enter[number:]
            for number, hook in enumerate(self.enter)
        }
        self.waits, self.undo = hooks("waits"), hooks("undo")[::-1]
        self.answered = hooks("answered")
        self.paused, self.resumed, self.refund = hooks("paused"), hooks("resumed"), hooks("refund")
        self.decided, self.responded = hooks("decided"), hooks("responded")
        self.first_chunk, self.broke_off = hooks("first_chunk"), hooks("broke_off")
        self.awaits_chunk = bool(self.first_chunk) or self.options.times_first_chunk
        self.left = hooks("left")[::-1]
        # A response with one of these is a success, and nothing more need be done about it.
        self.plain_statuses: Container[int] = ()
        options = self.options
        if not (
            self.responded or self.observer or options.times_first_chunk or options.counts_by_status
        ):
            self.plain_statuses = _plain(options.failure_statuses, options.free_statuses)
        self.lock = self._lock_for(self.enter)
        self.response_lock = self._lock_for(self.decided + self.responded)
        self.leave_lock = self._lock_for(self.left)

    def report_refusal(
        self,
        request: Request,
        reason: int,
        retry_after: int,
        is_shadow: bool,
        cause: Cause,
        waited: float | None = None,
    ) -> None:
        """Tells the exporter and the listeners of a refusal. Call it with no lock held."""
        reporter = self.context.reporter
        if reporter.observer and (self.is_counted or self.is_shadow):
            waited = None if is_shadow else waited
            reporter.observer.refused(self.name, REASONS[reason], is_shadow, waited)
        if reporter.listeners:
            key = request.client_address() if cause.key is None else cause.key
            facts = self.name, REASONS[reason], retry_after, is_shadow, cause.rule, cause.limit
            reporter.emit(RequestRefused(*facts, key, request.method or None, request.path or None))

    def _hooks(self, name: str, end: int | None = None) -> Hooks:
        return tuple(
            getattr(gate, name)
            for gate in self.gates[:end]
            if getattr(type(gate), name) is not getattr(Gate, name)
            and name not in gate.unused_hooks
        )

    def _lock_for(self, hooks: Hooks) -> AbstractContextManager[object]:
        store = self.context.store
        return store.lock if any(gate_of(hook).is_shared for hook in hooks) else store.thread_lock


@lru_cache(maxsize=64)
def _plain(failures: frozenset[int], free: frozenset[int]) -> frozenset[int]:
    """Leaves out server errors too, as a 500 may have been made of a refusal."""
    return frozenset(range(200, SERVER_ERROR)) - failures - free


def gate_of(hook: Any) -> Gate:
    gate: Gate = hook.__self__
    return gate
