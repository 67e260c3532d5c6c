"""Requests that match none of the app's known routes. A handler may serve them all the same.

They share one name, so that made-up paths cost no memory. They must not share a breaker, so a path
becomes a route of its own once a call to it has failed or been slow. Only an app with no framework
at all is one route, as far as its rules do not divide it.
"""

from collections.abc import Callable
from copy import copy
from functools import partial
from http import HTTPStatus
from math import inf
from typing import Literal, Protocol
from urllib.parse import quote
from weakref import WeakSet

from guardrail._breaker.gate import BreakerGate
from guardrail._core.context import Feature, GuardContext
from guardrail._core.counters import FAILURE, IGNORED, REFUSED_INSIDE, SUCCESS
from guardrail._core.gate import Gate, Passage
from guardrail._core.grouping import without_ids
from guardrail._shared.shared_json import SharedJson

# Why a request has no route: no framework was found, its router has no match, or it has raised.
Unknown = Literal["unread", "missed", "failed"]

_MOST_PATHS = 100  # each is a route in shared memory, and a label of every metric
_LONGEST_NAME = 200
_LEAST_SERIOUS_FIRST = b"", b"unread", b"missed", b"failed"
_LEFT_BY_FRAMEWORKS = "werkzeug.request", "router", "litestar_app"
_BARE_AFTER = 1000  # calls without such a mark, as a middleware may answer the first itself
_UNREAD = "no framework's routes were found in the app, so rules go by the path alone"
_MISSED = (
    "the app has served a path that matches none of its known routes, so rules go by that path "
    "alone; if a middleware changes paths, mount the guard inside it"
)
_FULL = (
    f"{_MOST_PATHS} paths without a known route have failed, so further ones get no breaker; "
    "give their routes rules, or set route_name"
)


class _Router(Protocol):
    def adopt_paths(self) -> None: ...

    def forget_routes(self) -> None: ...


class UnknownRoutes(Feature):
    """Keeps the paths that have become routes, for all workers, and reports unknown routes."""

    def __init__(self, context: GuardContext) -> None:
        self.context, self.routers = context, WeakSet[_Router]()
        self._shared = SharedJson(context.store, "paths", size=_MOST_PATHS * (_LONGEST_NAME + 4))
        self._version, self._names, self._bare_calls = 0, frozenset[str](), 0.0
        context.status.unknown_routes = b""  # it may be an earlier worker's
        self.update()

    def keeps_paths_apart(self, why: Unknown | None) -> bool:
        """Returns False while an app whose routes were not read has shown no framework either."""
        return why != "unread" or bool(self._names)

    def may_hide_a_framework(self) -> bool:
        return self._bare_calls < _BARE_AFTER

    def note_call(self, is_bare: bool) -> None:
        """Records whether a framework has left its mark on a request that has no route."""
        self._bare_calls = self._bare_calls + 1 if is_bare else -inf
        if self._bare_calls == _BARE_AFTER:
            self.context.store.deferred.extend(each.forget_routes for each in self.routers)

    def name_of(self, path: str) -> str | None:
        """Returns the name of a path's own route, if it has one."""
        return name if self._names and (name := _name(path)) in self._names else None

    def add(self, path: str) -> str | None:
        """Makes a route of a path, and returns its name, or None if there are too many."""
        name = _name(path)
        with self.context.store.lock:
            names = self._shared.read()[1]
            if name not in names and len(names) < _MOST_PATHS:
                names.append(name)
                self._shared.write(names)
        if name not in names:
            self.context.reporter.once(_FULL)
            return None
        if self.context.status.unknown_routes == b"unread":
            self.context.reporter.once(_UNREAD)
        self._follow()
        return name

    def update(self) -> None:
        if self._shared.has_changed_since(self._version):
            self._follow()

    def report(self, why: Unknown) -> None:
        """Publishes that routes are unknown. Whoever catches a failure logs that."""
        status = self.context.status
        reasons = status.unknown_routes, why.encode()
        status.unknown_routes = max(reasons, key=_LEAST_SERIOUS_FIRST.index)
        if why == "missed" or (why == "unread" and self.context.is_serving):
            self.context.reporter.once(_MISSED if why == "missed" else _UNREAD)

    def _follow(self) -> None:
        self._version, names = self._shared.read()
        before, self._names = self._names, frozenset(names)
        for router in list(self.routers):
            router.adopt_paths() if before else router.forget_routes()


class MissGate(Gate):
    """Reports a response which shows that something serves a path that the router did not know."""

    def __init__(self, routes: UnknownRoutes, is_expected: Callable[[str], bool]) -> None:
        """`is_expected` tells the paths that are known to need no route, such as static files."""
        self._routes, self._is_expected = routes, is_expected

    def decided(self, permit: Passage, now: float) -> None:
        context, status = self._routes.context, permit.status
        # Middleware answers 4xx for made-up paths too, and OPTIONS for any.
        is_served = permit.outcome == FAILURE or 0 < status < HTTPStatus.BAD_REQUEST
        if context.status.unknown_routes or not is_served or permit.request.method == "OPTIONS":
            return
        if not self._is_expected(permit.request.path):
            context.store.deferred.append(partial(self._routes.report, "missed"))


class FirstTroubleGate(Gate):
    """Stands in for a breaker. A call that goes badly gets its path one, and counts there."""

    policy = "breaker"

    def __init__(
        self, routes: UnknownRoutes, breaker_of: Callable[[str], BreakerGate], slow: float | None
    ) -> None:
        """`slow` is the breaker's `slow_call_duration`."""
        self._routes, self._breaker_of, self._slow = routes, breaker_of, slow or inf
        self._uncounted: dict[Passage, None] = {}  # the calls that are running, oldest first

    def enter(self, permit: Passage, now: float) -> None:
        while oldest := next(iter(self._uncounted), None):
            if oldest.started is None or now - oldest.started <= self._slow:
                break
            self._count(oldest, SUCCESS, now - oldest.started)  # it may never end
        self._uncounted[permit] = None

    def undo(self, permit: Passage, now: float) -> None:
        self._uncounted.pop(permit, None)

    answered = undo

    def paused(self, permit: Passage, now: float) -> None:
        self._uncounted.pop(permit, None)

    def resumed(self, permit: Passage, now: float) -> None:
        self._uncounted[permit] = None

    def decided(self, permit: Passage, now: float) -> None:
        self._uncounted.pop(permit, None)
        outcome, latency = permit.outcome, permit.latency or 0.0
        if outcome == FAILURE or (
            latency > self._slow and outcome not in (IGNORED, REFUSED_INSIDE)
        ):
            self._count(permit, outcome, latency)

    def broke_off(self, permit: Passage, now: float) -> None:
        self.decided(permit, now)

    def _count(self, permit: Passage, outcome: int | None, latency: float) -> None:
        self._uncounted.pop(permit, None)
        if self not in permit.tokens:  # a call counts once
            permit.tokens[self], call = True, copy(permit)
            call.tokens, call.outcome, call.latency = {}, outcome, latency
            self._routes.context.store.deferred.append(partial(self._pass_on, call))

    def _pass_on(self, call: Passage) -> None:
        if (name := self._routes.add(call.request.path)) is None:
            return
        breaker, context = self._breaker_of(name), self._routes.context
        with context.store.lock:
            if breaker.enter(call, now := context.clock()) is not None:
                return
            # A call that a half-open breaker has not admitted is no probe.
            end = breaker.decided if breaker.probe_round(call) is None else breaker.undo
            end(call, now)


class HiddenFrameworkGate(FirstTroubleGate):
    """Stands beside the breaker of an app that seems to have no framework, in case it hides one."""

    unused_hooks = ("enter", "undo", "paused", "resumed")

    def decided(self, permit: Passage, now: float) -> None:
        is_bare = permit.request.raw.keys().isdisjoint(_LEFT_BY_FRAMEWORKS)
        self._routes.note_call(is_bare)
        if not is_bare:
            super().decided(permit, now)


def _name(path: str) -> str:
    """Returns a path as a pattern, with nothing in it that a log or a terminal would act on."""
    tidy = "/" + "/".join(filter(None, path[:_LONGEST_NAME].split("/")))
    return quote(without_ids(tidy), safe="/{}@", errors="replace")[:_LONGEST_NAME]
