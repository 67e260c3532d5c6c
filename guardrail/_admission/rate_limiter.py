"""One route's rate limits: who is counted under each, and at what cost."""

from collections.abc import Iterator, Sequence
from typing import Any

from guardrail._admission.refusal import responses_for
from guardrail._admission.state import GuardState
from guardrail._admission.steps import Request
from guardrail._policies.rate_limit.algorithms import Algorithm, SlidingWindow, TokenBucket
from guardrail._policies.rate_limit.bucket import SIZE, Bucket
from guardrail._policies.rate_limit.check import Claim, Limit, RateCheck
from guardrail._policies.rate_limit.table import BucketTable
from guardrail._routing.rulebook import Budget
from guardrail._state.counters import RATE_LIMIT


class RateLimiter:
    """Makes the `RateCheck` of each request to one route."""

    def __init__(self, budgets: Sequence[Budget], method: str, state: GuardState) -> None:
        self._budgets = budgets
        self._limits = limits = [limit for budget in budgets for limit in _limits(budget, state)]
        self._clients, self._complain = state.clients, state.reporter.once
        self.responses = {
            limit: responses_for(method, limit.config.fallback)[RATE_LIMIT] for limit in limits
        }
        settings = [each for limit in limits for each in (limit.config.per, limit.config.cost)]
        self.functions = list({id(each): each for each in settings if callable(each)}.values())
        self._positions = {id(function): n for n, function in enumerate(self.functions)}
        self._same_for_all: RateCheck | None = None
        if not self.functions and all(limit.config.per == "all" for limit in limits):
            self._same_for_all = RateCheck([Claim(x, b"", self._cost(x, ())) for x in limits])

    def check_for(self, request: Request, results: Sequence[object] = ()) -> RateCheck:
        """`results` are those of `functions`."""
        if self._same_for_all:
            return self._same_for_all
        address, claims = None, []
        for limit in self._limits:
            client = None if limit.config.per == "client" else self._name(limit, request, results)
            if client is None:  # a missing name must not mean an unlimited one
                client = address = address or b"@" + self._clients.identify(request)
            claims.append(Claim(limit, client, self._cost(limit, results)))
        return RateCheck(claims)

    def _name(self, limit: Limit, request: Request, results: Sequence[object]) -> bytes | None:
        """Who is counted, by a header or a function. None if that gives no name."""
        per = limit.config.per
        if per == "all":
            return b""
        if isinstance(per, str):
            return _encoded((request.header(per.removeprefix("header:")) or "").strip())
        try:
            if isinstance(result := results[self._positions[id(per)]], Exception):
                raise result
            if _is_a_name(result):
                return _encoded(result)
            self._complain("a rate limit's per= function gave no name; counting by address", None)
        except Exception as error:
            self._complain("a rate limit's per= function failed; counting by address", error)
        return None

    def _cost(self, limit: Limit, results: Sequence[object]) -> int:
        if isinstance(cost := limit.config.cost, int):
            return cost
        result = results[self._positions[id(cost)]]
        if isinstance(result, int) and result >= 0:
            return min(int(result), limit.algorithm.capacity + 1)
        error = result if isinstance(result, Exception) else None
        self._complain("a rate limit's cost= function gave no whole number; counting 1", error)
        return 1


def _limits(budget: Budget, state: GuardState) -> Iterator[Limit]:
    names: set[str] = set()
    for config in budget.limits.rate_limit:
        per = config.per if isinstance(config.per, str) else "function"
        for count, period in config.rate:
            algorithm: Algorithm = SlidingWindow(count, period)
            if config.burst or config.max_wait:
                algorithm = TokenBucket(count, period, config.burst, config.max_wait)
            # Keys in Redis are made from this name, so it is part of a stored format. The number
            # is left out, so that changing it keeps what clients have spent.
            name = f"{type(algorithm).__name__} {period!r} {per} {budget.key}"
            while name in names:
                name += "+"
            names.add(name)
            buckets: Bucket | BucketTable  # the table is large, so totals do without it
            buckets = (
                state.store.buffer("Bucket", name, SIZE).cast("d")
                if per == "all"
                else state.buckets
            )
            yield Limit(name, config, algorithm, buckets, state.store.secret)


def _encoded(name: object) -> bytes | None:
    if not isinstance(name, bytes):
        name = b"" if name is None else str(name).encode(errors="backslashreplace")
    return b"=" + name if name else None


def _is_a_name(result: object) -> bool:
    """An object that prints as its address in memory would be a new client every time."""
    if isinstance(result, tuple | list):
        return all(map(_is_a_name, result))
    kind: Any = type(result)
    return kind.__str__ is not object.__str__ or kind.__repr__ is not object.__repr__
