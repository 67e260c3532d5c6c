"""One worker's overload control: the queue in front of it, the queues inside it, and the CPU."""

from math import inf

from guardrail._policies.overload.backlog import LEAST_PATIENCE, LIGHT_ROUTE, Backlog, Wait
from guardrail._policies.overload.limit import ConcurrencyLimit
from guardrail._policies.overload.load import QUICK, RouteLoad
from guardrail._policies.overload.samples import SampleWindow
from guardrail._policies.overload.watermark import Watermark

_SAMPLE_WAIT_EVERY = 0.01  # while waits are short: none can grow by more than the time that passes
_SAMPLE_WAIT_WHEN_CALM = (
    0.05  # beside quick answers a look is dear, and patience is 20 times as long
)
_SAMPLE_EVERY = 0.025  # of the quickest answers
_CPU_BOUND = 0.85  # of the one core that the GIL allows
_MANY = 6  # routes; simulated: fewer than that show their queue by themselves


class Overload:
    def __init__(self) -> None:
        self.backlog = Backlog()
        self.watermark = Watermark()
        self.routes: dict[str, RouteLoad] = {}
        self.cause: str | None = None  # why anything may be shed now
        self.next_sample = -inf
        self.cpu = 0.0  # the cores that this process has lately used
        self._limits: dict[RouteLoad, ConcurrencyLimit] = {}
        # A queue that is spread over many routes shows in none of them, only in all together.
        self._all_routes = RouteLoad(level=0)
        self._common_limit: ConcurrencyLimit | None = None

    def route(self, name: str, level: int) -> RouteLoad:
        if (load := self.routes.get(name)) is None:
            load = self.routes.setdefault(name, RouteLoad(level))
            self._share_common_limit(load)
        load.level = level
        return load

    def limits(self) -> dict[str, int]:
        """The concurrency limit of each route that has one."""
        limited = self._limits.copy()
        routes = self.routes.copy().items() if limited else ()
        return {name: limited[load].limit for name, load in routes if load in limited}

    def sheds(self, now: float, route: RouteLoad, wait: Wait | None) -> bool:
        """Needs asking only from `next_sample` on."""
        backlog = self.backlog
        shed = wait is not None and backlog.sheds(now, wait, route.demand, route.level)
        if not shed and self.cause and (shed := self._sheds_inside(now, route)):
            backlog.learn_no_cost()  # it does not run
        if self.cause or backlog.strict:
            self._name_cause()
        elif wait and backlog.needs_next_wait:
            self.next_sample = now
        elif route.last_latency < QUICK and backlog.is_calm(now):
            backlog.learn_no_cost()  # many requests may pass before the next is seen
            self.next_sample = now + _SAMPLE_WAIT_WHEN_CALM
        else:
            self.next_sample = now + _SAMPLE_WAIT_EVERY
        return shed

    def answered(self, now: float, route: RouteLoad, latency: float) -> bool:
        """Takes in a response's latency, and says whether `cause` has changed."""
        if route.passes_over(now, latency):
            return False
        route.in_flight -= 1
        if route.unsampled:
            count, route.unsampled = route.unsampled, 0
            self.backlog.answered(typical := min(latency, QUICK), count)
            route.span.add(now, typical, count)
        self.backlog.answered(latency)
        if limit := self._limits.get(route):
            limit.answered(now, latency)
        route.sample_at = now if limit else now + _SAMPLE_EVERY
        route.last_latency, before = latency, self.cause
        if route.span.add(now, latency):
            self._review_route(now, route)
        if (
            latency >= QUICK
            and len(self.routes) >= _MANY
            and self._all_routes.span.add(now, latency)
        ):
            self._review_all_routes(now)
        return self.cause != before

    def rest(self, now: float) -> None:
        """Ends what no request is left to end."""
        self.backlog.rest(now)
        for limit in self._limits.values():
            limit.rest(now)
        self._name_cause()

    def _sheds_inside(self, now: float, route: RouteLoad) -> bool:
        if (limit := self._limits.get(route)) and limit.refuses(now, route):
            return True
        return self.watermark.share < 1 and self.watermark.refuses(route.level)

    def _review_route(self, now: float, route: RouteLoad) -> None:
        is_limited = route in self._limits
        queue = route.close_span(now, is_limited, self.backlog.strict, self.cpu > _CPU_BOUND)
        if self._common_limit and not is_limited and route.is_delayed(now):
            self._share_common_limit(route)
        elif queue or (self._limits and not is_limited and route.is_delayed(now)):
            self._limit_queue(now, route, queue)
        self._name_cause()

    def _review_all_routes(self, now: float) -> None:
        routes, together = list(self.routes.values()), self._all_routes
        waiting = [route.in_flight for route in routes if route.in_flight]
        together.in_flight = sum(waiting)
        queue = together.close_span(now, bool(self._common_limit))
        if queue and len(waiting) >= _MANY and 2 * max(waiting) < together.in_flight:
            # One that is known to answer on time, and lately, stays out of it.
            members = [r for r in routes if r.is_delayed(now) is not False or _is_late(r)]
            self._common_limit = ConcurrencyLimit(now, members, {together: queue})
            self._limits = dict.fromkeys(members, self._common_limit)
            self._name_cause()

    def _share_common_limit(self, route: RouteLoad) -> None:
        if self._common_limit:
            self._common_limit.add(route)
            self._limits = self._limits | {route: self._common_limit}

    def _limit_queue(self, now: float, route: RouteLoad, queue: SampleWindow | None) -> None:
        """Routes that are delayed at the same time are taken to wait in the same queue."""
        delayed = [each for each in list(self.routes.values()) if each.is_delayed(now)]
        if self._common_limit:  # its routes stay with it
            delayed = [each for each in delayed if self._limits.get(each) is not self._common_limit]
        limited = [each for each in delayed if each in self._limits]
        if not (queue or limited):
            return
        delayed += [other for each in limited for other in self._limits[each].routes]
        queues = {each: span for each in delayed if (span := each.recent(3))}
        if queue:
            queues[route] = queue
        # Refusing a cheap or rare route would not shorten the queue: it is a victim.
        work = {each: span.throughput * each.baseline for each, span in queues.items()}
        heaviest = max(work, key=work.__getitem__)
        causes = {
            each: span
            for each, span in queues.items()
            if work[each] * LIGHT_ROUTE >= work[heaviest]
            or each.level > heaviest.level
            or each in self._limits
        }
        if not causes.keys() <= self._limits.keys():
            self._limits |= dict.fromkeys(causes, ConcurrencyLimit(now, causes, causes))

    def _name_cause(self) -> None:
        if any(limit.is_lifted for limit in set(self._limits.values())):
            self._limits = {key: each for key, each in self._limits.items() if not each.is_lifted}
        if self._common_limit and self._common_limit.is_lifted:
            self._common_limit = None
        if self.backlog.strict:
            self.cause = "queue"
        elif self._limits:
            self.cause = "concurrency"
        else:
            self.cause = "cpu" if self.watermark.share < 1 else None
        if self.cause:
            self.next_sample = -inf


def _is_late(route: RouteLoad) -> bool:
    """A rare route's latest span can be older than the queue."""
    return route.last_latency > route.baseline + LEAST_PATIENCE / 5
